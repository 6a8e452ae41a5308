"""Turning whatever a user hands over into a NumPy array of the same values."""

import array as array_module
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ._core import limits
from ._core.dtype import KINDS, Array, DType, as_bits, kind_of, resolve
from ._core.errors import CopyRequired, InvalidInput, LimitExceeded, TensorlibError, UnsupportedType
from ._core.layout import Integers, Layout
from ._core.text import format_size, warn
from ._interop import arrow, dlpack, jax, pandas, tensorflow, torch
from ._source import Source
from ._tensor import Tensor, make_tensor, wrap

_FLAT = (str, bytes, bytearray, memoryview, range, array_module.array)  # of one dtype each
_EXACT = 2**53  # float64 holds every integer up to here
_MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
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
    elif dlpack.is_capsule(value):
        array = dlpack.from_capsule(value)
    elif hasattr(value, "__dlpack__"):
        array = dlpack.from_capsule(dlpack.request_capsule(value))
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
    dtypes: set[DType] = set()
    try:
        _check_fits_memory(value)
        readable = _readable(value, parts, dtypes) if _is_nested(value) else value
        array: Array = np.asarray(readable)
    except TensorlibError:
        raise
    except (ValueError, TypeError, RuntimeError, OverflowError) as error:
        raise InvalidInput(
            f"cannot make one array of this {type(value).__name__} ({error}); "
            "if its parts differ in shape, put them in a dict or a tl.column"
        ) from None
    if array.dtype == object and not array.ndim:
        raise UnsupportedType(
            f"a value of type {type(value).__name__} is not a tensor; pass an array or a "
            "dict of arrays, such as model.state_dict(), or wrap it in tl.pickled"
        )
    rounded = next(_rounded(parts), None) if array.dtype.kind in "fc" else None
    if len(dtypes) > 1 and array.dtype.name.startswith("float8"):  # which takes in 8-bit integers
        exact = np.asarray(readable, np.float64)
        lost = exact[(exact != array.astype(np.float64)) & ~np.isnan(exact)]
        rounded = int(lost[0]) if lost.size else None
    if rounded is not None:
        raise InvalidInput(
            f"the integer {rounded} would be rounded to go with floats; make the array "
            "yourself, or put a dict with an array for each dtype"
        )
    dtypes.discard(array.dtype)
    changed = sorted({dtype.name for dtype in dtypes if dtype.name != array.dtype.name})
    if changed and array.dtype.name in KINDS:
        warn(
            f"this {type(value).__name__} is stored as one array, which converts its "
            f"{' and '.join(changed)} values to {array.dtype.name}; to keep each dtype, put a dict"
        )
    return array


def _check_fits_memory(value: Any) -> None:
    """A range, or a list that repeats its rows, can stand for an array of any size.

    The first element on each level tells that size, since NumPy refuses rows that differ.
    """
    count, first = 1, value
    for _ in range(limits.RANK):
        if not (_is_nested(first) or isinstance(first, range)) or not len(first):
            break
        count, first = count * len(first), first[0]
    size = 8 if isinstance(first, (int, float, complex)) else _nbytes(first)
    if count > 1 and count * max(size, 1) > _MEMORY:
        raise LimitExceeded(
            f"as one array this {type(value).__name__} takes more than this machine's "
            f"{format_size(_MEMORY)} of memory; put it in parts"
        )


def _nbytes(value: Any) -> int:
    """The size of an array of any framework, with no conversion; 0 if it does not tell."""
    nbytes = getattr(value, "nbytes", 0)
    return nbytes if isinstance(nbytes, int) else 0


def large_rows(value: Any) -> list[Array] | None:
    """The members of a list or tuple, if they are large arrays of one shape and dtype."""
    if not (isinstance(value, (list, tuple)) and value and _nbytes(value[0]) >= limits.MIB):
        return None
    if len(set(map(type, value))) > 1 or isinstance(value[0], Mapping):
        return None
    rows = [to_array(item) for item in value]
    return rows if len({(row.shape, row.dtype) for row in rows}) == 1 else None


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


def _readable(item: Any, parts: list[int | Array], dtypes: set[DType]) -> Any:
    """A nested list with its tensors as arrays.

    `parts` gets what NumPy may round, and `dtypes` the type of all that has one.
    NumPy alone would drop a mask, and could not read parameters or bfloat16.
    """
    if type(item) is float:
        return item
    if isinstance(item, np.generic):
        dtypes.add(item.dtype)
    if isinstance(item, (int, np.integer)):
        if abs(int(item)) > _EXACT:
            parts.append(int(item))
    elif _is_nested(item):
        return [_readable(part, parts, dtypes) for part in item]
    elif isinstance(item, Mapping):  # NumPy would read a TensorDict's rows, or a mapping's keys
        raise UnsupportedType(
            "a list of dicts is not one array; use tl.column, or put it in a dict, such as "
            "{'items': [...]}"
        )
    elif not (item is None or np.isscalar(item)):
        parts.append(item := to_array(item))
        dtypes.add(item.dtype)
    return item


def _is_nested(value: Any) -> bool:
    return type(value) is list or (isinstance(value, Sequence) and not isinstance(value, _FLAT))


def from_dlpack(value: Any, dtype: object = None) -> Tensor:
    """View another library's array as a tensor, with no copy and no store.

    The tensor keeps that memory alive, and is writable unless the producer marks it read-only. A
    torch tensor can no longer be resized afterwards, and must not be moved while the view lives,
    as `share_memory_()` would.

    Args:
        value: An array of NumPy, torch, JAX, TensorFlow or pyarrow, any other DLPack producer, or
            a DLPack capsule, which is consumed.
        dtype: The dtype that the value must have. It is a check, and converts nothing.

    Raises:
        UnsupportedType: The value is not a dense array in host memory, or has another dtype.
        CopyRequired: Its values cannot be viewed where they are. `Store.put` takes those.
        InvalidInput: The capsule is malformed, or was already consumed.

    Example:
        >>> array = np.zeros(3)
        >>> tl.from_dlpack(array)[1:] = 7
        >>> array.tolist()
        [0.0, 7.0, 7.0]
    """
    expected = None if dtype is None else resolve(dtype)
    if dlpack.is_capsule(value):
        return wrap(dlpack.from_capsule(value, expected))
    tensor = value if isinstance(value, Tensor) else wrap(to_array(value, may_copy=False))
    dlpack.check_dtype(tensor.dtype, expected)
    return tensor


def from_buffer(buffer: Any, dtype: object, shape: Integers | Layout | None = None) -> Tensor:
    """View the bytes of a buffer as a tensor, with no copy and no store.

    The tensor keeps the buffer alive, so an `mmap` cannot be closed while it or a view of it
    exists. It is writable if the buffer is.

    Args:
        buffer: A contiguous buffer, such as `bytes`, a `bytearray`, an `mmap` or an array.
        dtype: The type of the elements: a name, or a dtype of NumPy or of a framework.
        shape: A row-major shape, or a `Layout` for other strides or an offset. By default the
            tensor has one axis and covers the buffer.

    Raises:
        InvalidInput: The shape does not fit in the buffer.
        UnsupportedType: The buffer is not contiguous, or the dtype is not supported.
        CopyRequired: The dtype is big-endian.

    Example:
        >>> tl.from_buffer(bytes(range(6)), "uint8", tl.Layout.column_major((2, 3))).tolist()
        [[0, 2, 4], [1, 3, 5]]
    """
    element = resolve(dtype)
    if not element.isnative:
        raise CopyRequired("big-endian data cannot be viewed in place; swap its bytes first")
    try:
        if isinstance(buffer, np.ndarray):
            kind_of(buffer.dtype)
            buffer = as_bits(buffer)
        memory = np.frombuffer(buffer, np.uint8)  # holds an export, so a mmap cannot be closed
    except (TypeError, ValueError, BufferError) as error:
        raise UnsupportedType(f"from_buffer needs a contiguous buffer: {error}") from None
    if shape is None:
        if memory.size % element.itemsize:
            raise InvalidInput(
                f"{memory.size} bytes are not a whole number of {element} elements; give a shape"
            )
        shape = memory.size // element.itemsize
    layout = shape if isinstance(shape, Layout) else Layout(shape)
    layout.check(memory.size, element.itemsize)
    return make_tensor(Source(memory), 0, 0, element, layout)
