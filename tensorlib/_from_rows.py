"""Turning Python values, one for each row, into Arrow arrays that give the same values back."""

import array as array_module
import datetime as dt
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import accumulate, chain, islice
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ._convert import to_array
from ._core import limits
from ._core.columns import ArrowData, is_column_dtype
from ._core.dtype import Array, import_pyarrow, kind_of, native
from ._core.errors import InvalidInput, LimitExceeded, TensorlibError, UnsupportedType
from ._core.rowreaders import ARRAYS, RECORDS

_FIRST_BATCH = 16
_BATCH = 1 << 16
_BATCH_BYTES = 32 * limits.MIB
_NONE = type(None)
_SEQUENCES = {list, tuple}
_NUMBERS: dict[type, str] = {bool: "bool", int: "int64", float: "float64"}
_BASES: dict[type, Callable[[Any], Any]] = {
    str: str.__str__,
    bytes: bytes.__bytes__,
    bytearray: bytes,
    int: int.__int__,
    float: float.__float__,
}
_HELD_BY_ARROW = dt.date, dt.time, dt.timedelta, Decimal, np.datetime64, np.timedelta64

_encode = msgspec.msgpack.Encoder().encode


def is_text(values: Iterable[Any]) -> bool:
    """Whether they are all strings or all bytes, apart from some that are None."""
    kinds = set(map(type, values)) - {_NONE}
    return bool(kinds) and any(all(issubclass(k, base) for k in kinds) for base in (str, bytes))


def from_strings(array: Array) -> ArrowData:
    """An array of any rank, of NumPy's StringDType or of objects that `is_text` accepts."""
    pa, flat = import_pyarrow(), array.reshape(-1).tolist()
    if array.dtype.kind == "T":  # whose missing value may be any object
        flat = [text if isinstance(text, str) else None for text in flat]
    kind = pa.large_binary() if any(isinstance(v, bytes) for v in flat) else pa.large_string()
    try:
        values = pa.array(flat, kind)
    except UnicodeError:
        _records(flat, 0)  # which says where
        raise
    return ArrowData.of_shape(values, array.shape)


class _Batch(NamedTuple):
    start: int
    field: Any
    chunk: Any
    has_arrays: bool


def _batch(rows: Sequence[Any], start: int) -> _Batch:
    kinds = set(map(type, rows)) - {_NONE}
    if any(map(_is_array, kinds)):
        return _Batch(start, *_arrays(rows, start), True)
    return _Batch(start, *(_plain(rows, kinds) or _records(rows, start)), False)


def _batches(values: Iterable[Any]) -> Iterator[_Batch]:
    """A list makes one chunk, which is quickest to read.

    An iterator's rows are never all Python objects at once: the size of each batch tells how many
    to take for the next.
    """
    if isinstance(values, (list, tuple)):
        yield _batch(values, 0)
        return
    rows, start, count = iter(values), 0, min(_FIRST_BATCH, _BATCH)
    while taken := list(islice(rows, count)):
        batch = _batch(taken, start)
        start += len(taken)
        fitting = _BATCH_BYTES * len(taken) // (batch.chunk.get_total_buffer_size() + 1)
        count = max(1, min(fitting, _BATCH, start * (_FIRST_BATCH - 1)))
        del taken
        yield batch


def from_rows(values: Iterable[Any]) -> ArrowData:
    pa = import_pyarrow()
    batches = list(_batches(values)) or [_batch([], 0)]
    # A batch that is all None, or all empty lists, fits more than its own type.
    vagueness = {pa.null(): 2, pa.large_list(pa.null()): 1}
    model = min(batches, key=lambda b: (not b.has_arrays, vagueness.get(b.field.type, 0)))
    odd = next((batch for batch in batches if not _fits(batch.field, model.field)), None)
    if odd is None:
        return _joined(model.field, [_converted(b.chunk, model.field) for b in batches])
    if model.has_arrays:
        found, wanted = (ArrowData.of(b.field, []).type for b in (odd, model))
        raise InvalidInput(
            f"the rows from {odd.start} on are {found}, and those from {model.start} on are "
            f"{wanted}; {_SAME}"
        )
    chunks = [
        batch.chunk if batch.field.metadata else _records(batch.chunk.to_pylist(), batch.start)[1]
        for batch in batches
    ]
    return _joined(_records([], 0)[0], chunks)


def _joined(field: Any, chunks: list[Any]) -> ArrowData:
    """An iterator's first few batches make up one whole one. Even chunks are quicker to read."""
    count = bisect_right(list(accumulate(map(len, chunks))), _BATCH)
    if count > 1 and sum(c.get_total_buffer_size() for c in chunks[:count]) <= _BATCH_BYTES:
        chunks = [import_pyarrow().concat_arrays(chunks[:count]), *chunks[count:]]
    return ArrowData.of(field, chunks)


def _fits(field: Any, wanted: Any) -> bool:
    pa = import_pyarrow()
    if field.type == pa.large_list(pa.null()):
        return bool(pa.types.is_large_list(wanted.type) or ARRAYS in (wanted.metadata or {}))
    return bool(field.type == pa.null() or field.equals(wanted, check_metadata=True))


def _converted(chunk: Any, field: Any) -> Any:
    if chunk.type == field.type:
        return chunk
    empty = b"" if field.metadata else []
    rows = [None if row is None else empty for row in chunk.to_pylist()]
    return import_pyarrow().array(rows, field.type)


def _is_array(kind: type) -> bool:
    has_protocol = hasattr(kind, "__array__") or hasattr(kind, "__dlpack__")
    return has_protocol and not issubclass(kind, np.generic) and not hasattr(kind, "keys")


def _plain(rows: Sequence[Any], kinds: set[type]) -> tuple[Any, Any] | None:
    """Values of one kind, or lists of them. Arrow's own inference would turn ints into floats."""
    pa = import_pyarrow()
    lengths: list[set[int]] = []
    level = [row for row in rows if row is not None]
    if kinds <= _SEQUENCES and _is_too_deep(next(filter(None, level), None)):
        return None
    while kinds and kinds <= _SEQUENCES:
        lengths.append(set(map(len, level)))
        if len(lengths) > 1 and (len(lengths[-1]) > 1 or 0 in lengths[-1]):
            return None
        level = list(chain.from_iterable(level))
        kinds = set(map(type, level))
    names = set(map(_arrow_type, kinds))
    if len(names) > 1 or None in names:
        return None
    kind = pa.type_for_alias(names.pop() if names else "null")
    for (length,) in reversed(lengths[1:]):
        kind = pa.list_(kind, length)
    kind = pa.large_list(kind) if lengths else kind
    with suppress(OverflowError, UnicodeError, pa.ArrowInvalid):  # records say which row
        return pa.field("", kind), pa.array(rows, kind)
    return None


def _arrow_type(kind: type) -> str | None:
    if issubclass(kind, (str, bytes, bytearray)):
        return "large_string" if issubclass(kind, str) else "large_binary"
    return _NUMBERS.get(kind) or _number_type(kind)


def _is_too_deep(row: Any) -> bool:
    """By its first items, as the levels of a list that contains itself can double without end."""
    for _ in range(limits.NESTING):
        if type(row) not in _SEQUENCES or not row:
            return False
        row = row[0]
    return True


def _number_type(kind: type) -> str | None:
    is_plain = issubclass(kind, np.generic) and np.dtype(kind).char in "?bBhHiIlLqQefd"
    return np.dtype(kind).name if is_plain else None


_SAME = "the arrays of a column have one dtype, and differ only in their first axis"


def _arrays(rows: Sequence[Any], start: int) -> tuple[Any, Any]:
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


def _checked_arrays(rows: Sequence[Any], start: int) -> Iterator[Array | None]:
    def convert(row: Any, number: int) -> Array:
        try:
            return _as_array(row)
        except TensorlibError as error:
            raise type(error)(f"row {number}: {error}") from None

    at = next(i for i, row in enumerate(rows) if _is_array(type(row)))
    model = convert(rows[at], start + at)
    dtype, shape = model.dtype, model.shape[1:]
    for number, row in enumerate(rows, start):
        if row is None or (type(row) in _SEQUENCES and not row):
            yield None if row is None else np.empty((0, *shape), dtype)
            continue
        array = row if type(row) is np.ndarray and row.dtype == dtype else convert(row, number)
        if not array.ndim or 0 in array.shape[1:]:
            raise InvalidInput(
                f"row {number} has the shape {array.shape}; a column's arrays need a first "
                "axis, and only that one may be empty"
            )
        if array.shape[1:] != shape or (array.dtype != dtype and array.dtype.name != dtype.name):
            raise InvalidInput(
                f"row {number} is {array.dtype} of shape {array.shape}, and row {start + at} is "
                f"{dtype} of shape {model.shape}; {_SAME}"
            )
        yield array


def _as_array(row: Any) -> Array:
    if isinstance(row, np.ndarray) and (is_column_dtype(row.dtype) or row.dtype.kind in "TO"):
        raise UnsupportedType(
            f"an array of {row.dtype} is not numbers; give each such row as a list, with "
            ".tolist(), or give all of them as a pyarrow.array"
        )
    kind = type(row)
    if not _is_array(kind) and not (kind in _SEQUENCES and _plain([row], {kind})):
        raise UnsupportedType(
            f"among arrays, a row is an array, a list of one type of number or None, and this "
            f"{kind.__name__} is not; convert it with numpy.asarray"
        )
    return to_array(row)


def _records(rows: Sequence[Any], start: int) -> tuple[Any, Any]:
    pa = import_pyarrow()
    field = pa.field("", pa.large_binary(), metadata={RECORDS: b""})
    data, offsets = bytearray(), array_module.array("q", [0])
    for number, row in enumerate(rows, start):
        if row is not None:
            data += _encoded(row, number)
        offsets.append(len(data))
    present = np.diff(offsets) > 0
    valid = None if present.all() else pa.py_buffer(np.packbits(present, bitorder="little"))
    buffers = [valid, pa.py_buffer(offsets), pa.py_buffer(data)]
    return field, pa.Array.from_buffers(field.type, len(rows), buffers)


def _encoded(row: Any, number: int) -> bytes:
    # The encoder turns sets, dates and much else into other types, so only a row that is equal to
    # its plain form is taken at once. The rest is looked at value by value.
    try:
        if msgspec.to_builtins(row, builtin_types=(bytes,)) == row:
            return _encode(row)
    except Exception:  # contextlib.suppress would add a third to the time of a record
        pass
    try:
        return _encode(_record(row))
    except TensorlibError as error:
        raise type(error)(f"row {number}: {error}") from None
    except RecursionError:
        raise LimitExceeded(f"row {number} is nested too deeply, or contains itself") from None
    except OverflowError:
        raise InvalidInput(
            f"row {number} has an integer of more than 64 bits; store it as a string"
        ) from None
    except UnicodeError as error:
        raise InvalidInput(
            f"row {number} has a string that is not Unicode ({error}); store it as bytes, which "
            "os.fsencode gives for the name of a file"
        ) from None


def _record(value: Any, sequence: type = list) -> Any:
    if _number_type(type(value)):
        return value.item()
    if isinstance(value, (list, tuple)):
        return sequence(_record(item, sequence) for item in value)
    if isinstance(value, Mapping):
        return {_record(key, tuple): _record(item) for key, item in value.items()}
    if value is None or type(value) is bool:
        return value
    # The base's own method, as a subclass such as an enum may have another.
    for base, method in _BASES.items():
        if isinstance(value, base):
            return method(value)
    remedy = "convert it, or use tl.pickled"
    if _is_array(type(value)):
        remedy = "convert it with .tolist(), or give such arrays a column of their own"
    elif isinstance(value, _HELD_BY_ARROW):
        remedy = "convert it to a string, or make a column of such values with pyarrow.array"
    raise UnsupportedType(
        f"a record holds dicts, lists, strings, bytes, numbers and None, not a "
        f"{type(value).__name__}; {remedy}"
    )
