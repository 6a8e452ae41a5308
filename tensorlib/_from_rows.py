"""Turning Python values, one for each row, into Arrow arrays that give the same values back."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import msgspec
import numpy as np

from ._convert import to_array
from ._core import limits
from ._core.columns import ArrowData
from ._core.dtype import Array, import_pyarrow, kind_of, native
from ._core.errors import InvalidInput, LimitExceeded, TensorlibError, UnsupportedType
from ._core.rowreaders import ARRAYS, RECORDS

_BATCH = 1 << 16
_NONE = type(None)
_SEQUENCES = {list, tuple}
_SCALARS: dict[type, str] = {
    str: "large_string",
    np.str_: "large_string",
    bytes: "large_binary",
    np.bytes_: "large_binary",
    bytearray: "large_binary",
    bool: "bool",
    int: "int64",
    float: "float64",
}


def is_text(values: Iterable[Any]) -> bool:
    """Whether they are all strings or all bytes, apart from some that are None."""
    kinds = {_SCALARS.get(kind) for kind in set(map(type, values)) - {_NONE}}
    return kinds in ({"large_string"}, {"large_binary"})


def from_rows(values: Iterable[Any]) -> ArrowData:
    """It takes a batch at a time, so an iterator's rows are never all Python objects at once."""
    pa, rows = import_pyarrow(), iter(values)
    batches: list[tuple[Any, Any]] = []
    first_array: tuple[int, Any] | None = None
    while batch := list(islice(rows, _BATCH)):
        start = len(batches) * _BATCH
        kinds = set(map(type, batch)) - {_NONE}
        if any(map(_is_array, kinds)):
            batches.append(_arrays(batch, start))
            first_array = first_array or (start, batches[-1][0])
        else:
            batches.append(_plain(batch, kinds) or _records(batch, start))
    # A batch that is all None, or all empty lists, fits more than its own type.
    fields = [field for field, _ in batches] or [pa.field("", pa.null())]
    vagueness = {pa.null(): 2, pa.large_list(pa.null()): 1}
    field = min(fields, key=lambda field: vagueness.get(field.type, 0))
    if all(_fits(other, field) for other in fields):
        return ArrowData.of(field, [_converted(chunk, field) for _, chunk in batches])
    if first_array:
        start, field = first_array
        other = next(i for i, other in enumerate(fields) if not _fits(other, field)) * _BATCH
        raise InvalidInput(f"the rows from {other} on differ from those from {start} on; {_SAME}")
    chunks = [
        chunk if field.metadata else _records(chunk.to_pylist(), number * _BATCH)[1]
        for number, (field, chunk) in enumerate(batches)
    ]
    return ArrowData.of(_records([], 0)[0], chunks)


def _fits(field: Any, wanted: Any) -> bool:
    pa = import_pyarrow()
    if field.type == pa.large_list(pa.null()):
        return bool(pa.types.is_large_list(wanted.type))
    return bool(field.type == pa.null() or field.equals(wanted, check_metadata=True))


def _converted(chunk: Any, field: Any) -> Any:
    return (
        chunk if chunk.type == field.type else import_pyarrow().array(chunk.to_pylist(), field.type)
    )


def _is_array(kind: type) -> bool:
    has_protocol = hasattr(kind, "__array__") or hasattr(kind, "__dlpack__")
    return has_protocol and not issubclass(kind, np.generic) and not hasattr(kind, "keys")


def _plain(rows: list[Any], kinds: set[type]) -> tuple[Any, Any] | None:
    """Values of one kind, or lists of them. Arrow's own inference would turn ints into floats."""
    pa = import_pyarrow()
    lengths: list[set[int]] = []
    level = [row for row in rows if row is not None]
    while kinds and kinds <= _SEQUENCES and len(lengths) < limits.NESTING:
        lengths.append(set(map(len, level)))
        if len(lengths) > 1 and (len(lengths[-1]) > 1 or 0 in lengths[-1]):
            return None
        level = list(chain.from_iterable(level))
        kinds = set(map(type, level))
    names = {_SCALARS.get(kind) or _number_type(kind) for kind in kinds}
    if len(names) > 1 or None in names:
        return None
    kind = pa.type_for_alias(names.pop() if names else "null")
    for (length,) in reversed(lengths[1:]):
        kind = pa.list_(kind, length)
    kind = pa.large_list(kind) if lengths else kind
    with suppress(OverflowError, UnicodeError, pa.ArrowInvalid):  # records say which row
        return pa.field("", kind), pa.array(rows, kind)
    return None


def _number_type(kind: type) -> str | None:
    is_plain = issubclass(kind, np.generic) and np.dtype(kind).char in "?bBhHiIlLqQefd"
    return np.dtype(kind).name if is_plain else None


_SAME = "the arrays of a column have one dtype, and differ only in their first axis"


def _arrays(rows: list[Any], start: int) -> tuple[Any, Any]:
    pa = import_pyarrow()
    arrays = list(_checked_arrays(rows, start))
    present = [array for array in arrays if array is not None]
    dtype, shape = native(present[0].dtype), present[0].shape[1:]
    flat = np.concatenate(present, dtype=dtype).reshape(-1)
    offsets = np.cumsum([0, *(0 if array is None else len(array) for array in arrays)])
    valid = np.packbits([array is not None for array in arrays], bitorder="little")
    buffers = [pa.py_buffer(valid) if len(present) < len(arrays) else None]
    if dtype.kind == "c" or kind_of(dtype).extended:
        offsets *= dtype.itemsize * int(np.prod(shape))
        buffers += [pa.py_buffer(offsets), pa.py_buffer(flat.view(np.uint8))]
        described = {ARRAYS: msgspec.json.encode([kind_of(dtype).name, shape])}
        field = pa.field("", pa.large_binary(), metadata=described)
        return field, pa.Array.from_buffers(field.type, len(rows), buffers)
    values = pa.array(flat)
    for length in reversed(shape):
        values = pa.FixedSizeListArray.from_arrays(values, length)
    kind, buffers = pa.large_list(values.type), [*buffers, pa.py_buffer(offsets)]
    return pa.field("", kind), pa.Array.from_buffers(kind, len(rows), buffers, children=[values])


def _checked_arrays(rows: list[Any], start: int) -> Iterator[Array | None]:
    first: Array | None = None
    for number, row in enumerate(rows, start):
        if row is None:
            yield None
            continue
        try:
            array = to_array(row)
        except TensorlibError as error:
            raise type(error)(f"row {number}: {error}") from None
        first = array if first is None else first
        if not array.ndim or 0 in array.shape[1:]:
            raise InvalidInput(
                f"row {number} has the shape {array.shape}; a column's arrays need a first "
                "axis, and only that one may be empty"
            )
        if (array.dtype.name, array.shape[1:]) != (first.dtype.name, first.shape[1:]):
            raise InvalidInput(
                f"row {number} is {array.dtype} of shape {array.shape}, after {first.dtype} of "
                f"shape {first.shape}; {_SAME}"
            )
        yield array


def _records(rows: list[Any], start: int) -> tuple[Any, Any]:
    pa = import_pyarrow()
    field = pa.field("", pa.large_binary(), metadata={RECORDS: b""})
    encoded = [
        None if row is None else _encode(row, number) for number, row in enumerate(rows, start)
    ]
    return field, pa.array(encoded, field.type)


def _encode(row: Any, number: int) -> bytes:
    # The encoder turns sets, dates and much else into other types, so only what comes back
    # equal is taken at once. The rest is looked at value by value.
    with suppress(Exception):
        if msgspec.msgpack.decode(encoded := msgspec.msgpack.encode(row)) == row:
            return encoded
    try:
        return msgspec.msgpack.encode(_record(row, limits.NESTING))
    except TensorlibError as error:
        raise type(error)(f"row {number}: {error}") from None
    except (OverflowError, UnicodeError) as error:
        raise InvalidInput(f"row {number}: {error}; store that value as bytes") from None


def _record(value: Any, depth: int) -> Any:
    if not depth:
        raise LimitExceeded(f"it is nested more than {limits.NESTING} deep, or contains itself")
    if type(value) in (np.str_, np.bytes_) or _number_type(type(value)):
        return value.item()
    if isinstance(value, (list, tuple)):
        return [_record(item, depth - 1) for item in value]
    if isinstance(value, dict):
        return {_record(key, 1): _record(item, depth - 1) for key, item in value.items()}
    if value is None or type(value) in _SCALARS:
        return value
    raise UnsupportedType(
        f"a record holds dicts, lists, strings, bytes, numbers and None, not a "
        f"{type(value).__name__}; convert it, give it a column of its own, or use tl.pickled"
    )
