"""Reading single rows of an Arrow array. Strings, bytes and lists go by their offsets directly,
which takes a fraction of pyarrow's time."""

from collections.abc import Callable
from typing import Any, TypeAlias

import msgspec
import numpy as np

from .chunks import bits, is_list, number_dtype
from .dtype import Array, DType, numpy_dtype
from .errors import Damaged

Reader: TypeAlias = Callable[[int], Any]

# Keys in the metadata of a binary field. Being Arrow's own metadata, they survive in files.
RECORDS = b"tensorlib.records"  # each row is MessagePack
ARRAYS = b"tensorlib.arrays"  # each row is an array, of a dtype that Arrow lacks: [dtype, shape]


def encoding_of(field: Any) -> bytes | None:
    import pyarrow as pa

    is_binary = pa.types.is_binary(field.type) or pa.types.is_large_binary(field.type)
    return next(filter((field.metadata or {}).__contains__, (RECORDS, ARRAYS) * is_binary), None)


def reader(field: Any, chunk: Any) -> Reader:
    """A function from a row's number to its value. It does not check that number."""
    import pyarrow as pa

    kind, encoding = field.type, encoding_of(field)
    if encoding == RECORDS:
        read = _records(chunk)
    elif encoding == ARRAYS:
        read = _arrays(chunk, field.metadata[ARRAYS])
    elif kind in (pa.string(), pa.large_string()):
        read = _strings(chunk)
    elif kind in (pa.binary(), pa.large_binary()):
        read = _binaries(chunk)
    elif is_list(kind) and _element_dtype(kind.value_type) is not None:
        read = _lists(chunk)
    else:
        return lambda row: chunk[row].as_py()
    if not chunk.null_count:
        return read
    valid, shift = memoryview(chunk.buffers()[0]).cast("B"), chunk.offset
    return lambda row: read(row) if valid[(row + shift) >> 3] >> ((row + shift) & 7) & 1 else None


def _offsets(chunk: Any) -> tuple[memoryview, memoryview]:
    """Where each row starts, and where it ends."""
    code = "q" if str(chunk.type).startswith("large_") else "i"
    size = 8 if code == "q" else 4
    raw = memoryview(chunk.buffers()[1])[chunk.offset * size :][: (len(chunk) + 1) * size]
    offsets = raw.cast("B").cast(code)  # type: ignore[call-overload]
    return offsets, offsets[1:]


def _data(chunk: Any) -> memoryview:
    return memoryview(chunk.buffers()[2] or b"").cast("B").toreadonly()


def _strings(chunk: Any) -> Reader:
    (starts, ends), data = _offsets(chunk), _data(chunk)
    return lambda row: data[starts[row] : ends[row]].tobytes().decode()


def _binaries(chunk: Any) -> Reader:
    (starts, ends), data = _offsets(chunk), _data(chunk)
    return lambda row: data[starts[row] : ends[row]].tobytes()


def _records(chunk: Any) -> Reader:
    (starts, ends), data, decode = _offsets(chunk), _data(chunk), msgspec.msgpack.Decoder().decode

    def read(row: int) -> Any:
        try:
            return decode(data[starts[row] : ends[row]])
        except (ValueError, TypeError, msgspec.DecodeError, RecursionError) as error:
            raise Damaged(f"a row is marked as a record, but is none: {error}") from None

    return read


def _arrays(chunk: Any, described: bytes) -> Reader:
    (starts, ends), data = _offsets(chunk), _data(chunk)

    def read(row: int) -> Array:
        try:
            dtype, shape = msgspec.json.decode(described, type=tuple[str, list[int]])
            flat = np.frombuffer(data[starts[row] : ends[row]], numpy_dtype(dtype))
            return flat.reshape(-1, *shape)
        except (ValueError, KeyError, msgspec.DecodeError) as error:
            raise Damaged(f"a row is marked as an array, but is none: {error}") from None

    return read


def _element_dtype(kind: Any) -> DType | None:
    """That of the numbers or booleans in lists of a fixed size; None if they are neither."""
    import pyarrow as pa

    while pa.types.is_fixed_size_list(kind):
        kind = kind.value_type
    return number_dtype(kind)


def _numbers(values: Any) -> Array:
    """pyarrow's `to_numpy` would import pandas, which costs each worker 30 MiB."""
    dtype, count, data = number_dtype(values.type), len(values), values.buffers()[1] or b""
    assert dtype is not None
    first = values.offset if count else 0
    if dtype == np.bool_:
        return bits(data, first, count)
    return np.frombuffer(data, dtype, count, first * dtype.itemsize)


def _dense(values: Any) -> Array | None:
    """The elements of lists as one array, unless some are null. Only booleans are copied."""
    import pyarrow as pa

    shape = [len(values)]
    while pa.types.is_fixed_size_list(values.type) and not values.null_count:
        shape.append(values.type.list_size)
        values = values.flatten()
    if values.null_count:
        return None
    dense = _numbers(values).reshape(shape)
    dense.flags.writeable = False
    return dense


def _lists(chunk: Any) -> Reader:
    import pyarrow as pa

    is_bits = _element_dtype(chunk.type.value_type) == np.bool_
    dense = None if is_bits else _dense(chunk.values)
    if dense is None:

        def read(row: int) -> Any:
            array = _dense(chunk[row].values)
            return chunk[row].as_py() if array is None else array

        return read
    if pa.types.is_fixed_size_list(chunk.type):
        size, shift = chunk.type.list_size, chunk.offset
        return lambda row: dense[(row + shift) * size : (row + shift + 1) * size]
    starts, ends = _offsets(chunk)
    return lambda row: dense[starts[row] : ends[row]]
