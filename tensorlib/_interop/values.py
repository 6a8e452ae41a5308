"""Turning whatever a user hands over into a NumPy array of the same values."""

import array as array_module
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from .. import _dlpack
from .._dtype import Array, kind_of, resolve
from .._errors import InvalidInput, TensorlibError, UnsupportedType
from .._tensor import Tensor, wrap
from . import arrow, jax, pandas, tensorflow, torch

_FLAT = (str, bytes, bytearray, memoryview, range, array_module.array)  # of one dtype each
_EXACT = 2**53  # float64 holds every integer up to here
_IMPORTERS: dict[str, Callable[[Any, bool], Array]] = {
    "jax": jax.to_array,
    "jaxlib": jax.to_array,
    "pandas": pandas.to_array,
    "pyarrow": arrow.to_array,
    "tensorflow": tensorflow.to_array,
    "torch": torch.to_array,
}


@lru_cache(maxsize=256)
def framework_of(kind: type) -> str | None:
    """The framework that a type comes from, found without importing any."""
    for base in kind.__mro__:
        package = base.__module__.partition(".")[0]
        if package in _IMPORTERS and (package != "torch" or base.__name__ == "Tensor"):
            return package
    return None


def unpack_table(value: Any) -> Any:
    """A table or a data frame as the dict of its columns, and anything else with its values."""
    framework = framework_of(type(value))  # type: ignore[arg-type]
    if framework is None and hasattr(value, "__arrow_c_stream__"):
        value, framework = arrow.from_stream(value), "pyarrow"
    if framework not in ("pandas", "pyarrow"):
        return value
    columns = (pandas if framework == "pandas" else arrow).columns(value)
    return value if columns is None else columns


def to_array(value: Any, may_copy: bool = True) -> Array:
    """The values as an array of a supported dtype, sharing memory wherever that is possible."""
    if type(value) is np.ndarray:
        array = value
    elif isinstance(value, Tensor):
        array = value.numpy()
    elif isinstance(value, np.ndarray):
        if hasattr(value, "mask"):
            raise UnsupportedType(
                "masked arrays are not supported, as the mask would be lost; "
                "use .filled(), or put {'data': a.data, 'mask': a.mask}"
            )
        array = np.asarray(value)
    elif framework := framework_of(type(value)):  # type: ignore[arg-type]
        array = _IMPORTERS[framework](value, may_copy)
        if array.dtype == object and array.ndim:  # as pandas keeps a column of embeddings
            array = _from_array_like(array.tolist())
    elif _dlpack.is_capsule(value):
        array = _dlpack.from_capsule(value)
    elif hasattr(value, "__dlpack__"):
        array = _dlpack.from_capsule(_dlpack.request_capsule(value))
    elif may_copy and hasattr(value, "__arrow_c_stream__"):
        array = arrow.to_array(arrow.from_stream(value), may_copy)
    elif may_copy:
        array = _from_array_like(value)
    else:
        raise UnsupportedType(
            f"{type(value).__name__} does not support DLPack; for a buffer use from_buffer"
        )
    kind_of(array.dtype)
    return array


def _from_array_like(value: Any) -> Array:
    if type(value) is bytes:  # NumPy would see one string
        return np.frombuffer(value, np.uint8)
    if value is None:
        raise UnsupportedType("None is not a tensor; to mark the end of a queue, put {}")
    parts: list[int | Array] = []
    try:
        array: Array = np.asarray(_readable(value, parts) if _is_nested(value) else value)
    except TensorlibError:
        raise
    except (ValueError, TypeError, RuntimeError) as error:
        raise InvalidInput(
            f"cannot make one array of this {type(value).__name__} ({error}); "
            "if its parts differ in shape, put them in a dict"
        ) from None
    if array.dtype == object and not array.ndim:
        raise UnsupportedType(
            f"a value of type {type(value).__name__} is not a tensor, and objects are never "
            "pickled; pass an array or a dict of arrays, such as model.state_dict()"
        )
    if array.dtype.kind in "fc" and (rounded := next(_rounded(parts), None)):
        raise InvalidInput(
            f"the integer {rounded} would be rounded to go with floats; make the array "
            "yourself, or put a dict with an array for each dtype"
        )
    return array


def _rounded(parts: list[int | Array]) -> Iterator[int]:
    """The integers among them that float64 cannot hold."""
    for part in parts:
        if isinstance(part, int):
            large = [part]
        elif part.dtype.kind in "iu" and part.itemsize == 8:
            large = part[(part > _EXACT) | (part < -_EXACT)].tolist()
        else:
            continue
        yield from (number for number in large if float(number) != number)


def _readable(item: Any, parts: list[int | Array]) -> Any:
    """A nested list with its tensors as arrays. ``parts`` gets what NumPy may round.

    NumPy alone would drop a mask, and could not read parameters or bfloat16.
    """
    if type(item) is float:
        return item
    if isinstance(item, (int, np.integer)):
        if abs(int(item)) > _EXACT:
            parts.append(int(item))
    elif _is_nested(item):
        return [_readable(part, parts) for part in item]
    elif not (item is None or np.isscalar(item) or isinstance(item, Mapping)):
        parts.append(item := to_array(item))
    return item


def _is_nested(value: Any) -> bool:
    return type(value) is list or (isinstance(value, Sequence) and not isinstance(value, _FLAT))


def from_dlpack(value: Any, dtype: object = None) -> Tensor:
    """View a DLPack producer or capsule, with no copy. The tensor keeps that memory alive.

    ``dtype`` is a check, not a conversion: a tensor of any other dtype is refused.
    """
    expected = None if dtype is None else resolve(dtype)
    if _dlpack.is_capsule(value):
        return wrap(_dlpack.from_capsule(value, expected))
    tensor = value if isinstance(value, Tensor) else wrap(to_array(value, may_copy=False))
    _dlpack.check_dtype(tensor.dtype, expected)
    return tensor
