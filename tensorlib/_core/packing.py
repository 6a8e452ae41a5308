"""Laying out columns and pickled objects as bytes and an index."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec
import numpy as np

from .descr import dtype_of
from .dtype import Array, DType
from .errors import InvalidInput, UnsupportedType
from .limits import MIB
from .payload import Part, Region, Stream
from .specs import ColumnSpec, PickleSpec, Spec, label
from .text import quoted

_BYTE = np.dtype(np.uint8)
_ALIGNMENT = 64
_JOIN_BELOW = MIB  # so that small pieces do not take a system call each
_JOINED_ROWS = 1 << 22


class Packed(msgspec.Struct, frozen=True):
    """A column or a pickled object on its way into the store."""

    spec: Spec
    data: Part
    chunks: Array  # the index


def _joined(pieces: Iterable[Any]) -> Iterator[Array]:
    gathered = bytearray()
    for piece in (memoryview(each) for each in pieces):
        if piece.nbytes < _JOIN_BELOW:
            gathered += piece
        if gathered and max(len(gathered), piece.nbytes) >= _JOIN_BELOW:
            yield np.frombuffer(gathered, _BYTE)
            gathered = bytearray()
        if piece.nbytes >= _JOIN_BELOW:
            yield np.frombuffer(piece, _BYTE)
    yield np.frombuffer(gathered, _BYTE)


def _bytes(size: int, pieces: Callable[[], Iterable[Any]]) -> Part:
    if size < _JOIN_BELOW:  # an array, which can travel in one control message
        return np.concatenate(list(_joined(pieces())))
    return Stream(_BYTE, (size,), lambda: _joined(pieces()))


def in_memory(packed: Packed) -> tuple[Spec, Array, Array]:
    spec, data, index = packed.spec, packed.data, packed.chunks
    assert not isinstance(data, Region)
    return spec, np.concatenate(list(data.chunks())) if isinstance(data, Stream) else data, index


def pack_pickle(kind: str, buffers: list[memoryview], check: Callable[[], None]) -> Packed:
    """`buffers` begins with the pickle itself. `check` raises if they can no longer be read."""
    sizes = np.array([buffer.nbytes for buffer in buffers], np.int64)
    gaps = -sizes % _ALIGNMENT
    ends = np.cumsum(sizes + gaps)

    def pieces() -> Iterator[Any]:
        check()
        for buffer, gap in zip(buffers, gaps.tolist(), strict=True):
            yield from (buffer, bytes(gap))

    index = np.stack([ends - sizes - gaps, sizes], axis=1)
    return Packed(PickleSpec(label(kind)), _bytes(int(ends[-1]), pieces), index)


def pack_array(dtype: DType, shape: tuple[int, ...], data: Part, column_major: bool) -> Packed:
    """A NumPy array of strings, times or records, whose bytes are `data`."""
    try:
        # Metadata, such as h5py's note of an encoding, is no part of a dtype's equality.
        descr = np.lib.format.dtype_to_descr(np.lib.format.drop_metadata(dtype))
    except ValueError:
        raise UnsupportedType(
            f"the fields of the dtype {quoted(str(dtype))} overlap or are out of order; pack them "
            "with numpy.lib.recfunctions.repack_fields"
        ) from None
    try:
        comes_back = not dtype.hasobject and dtype_of(descr) == dtype
    except ValueError:
        comes_back = False
    if not comes_back:
        raise UnsupportedType(
            f"the dtype {quoted(str(dtype))} has fields that are not plain NumPy values; "
            "put a dict with a member for each field"
        )
    spec = ColumnSpec(label(str(dtype)), shape, repr(descr), column_major)
    return Packed(spec, data, np.empty((0, 2), np.int64))


class _Pieces(list[Any]):
    """A file for pyarrow, which hands it the buffers of an array and does not copy them."""

    closed = False
    write = list.append


def _serialized(field: Any, chunk: Any) -> tuple[list[Any], int]:
    import pyarrow as pa

    pieces, schema = _Pieces(), pa.schema([field])
    with pa.ipc.new_stream(pa.PythonFile(pieces, "w"), schema) as writer:
        writer.write_batch(pa.RecordBatch.from_arrays([chunk], schema=schema))
    size = sum(map(len, pieces))
    return [*pieces, bytes(-size % _ALIGNMENT)], size + -size % _ALIGNMENT


def _worth_storing(field: Any, chunks: Iterable[Any]) -> Iterator[Any]:
    """No empty chunks, but at least one, as it carries the type.

    Each chunk stores its own dictionary, so neighbours that share one are joined.
    """
    import pyarrow as pa

    run: list[Any] = []
    rows, is_dictionary = 0, pa.types.is_dictionary(field.type)
    for chunk in filter(len, chunks):
        if run and not (
            is_dictionary and rows < _JOINED_ROWS and chunk.dictionary.equals(run[0].dictionary)
        ):
            yield run[0] if len(run) == 1 else pa.concat_arrays(run)
            run, rows = [], 0
        run.append(chunk)
        rows += len(chunk)
    yield pa.concat_arrays(run) if len(run) > 1 else run[0] if run else pa.nulls(0, field.type)


def pack_arrow(field: Any, chunks: Callable[[], Iterable[Any]], kind: str = "") -> Packed:
    """A column of pyarrow arrays. `chunks` is called once to measure them, and once to write.

    So a file can be read twice, a chunk at a time, and is never in memory whole.
    """
    field, index = field.with_name(""), [(0, 0)]
    for chunk in _worth_storing(field, chunks()):
        rows, size = index[-1]
        index.append((rows + len(chunk), size + _serialized(field, chunk)[1]))

    def pieces() -> Iterator[Any]:
        rows = size = 0
        expected = iter(index[1:])
        for chunk in _worth_storing(field, chunks()):
            found, count = _serialized(field, chunk)
            rows, size = rows + len(chunk), size + count
            if (rows, size) != next(expected, None):
                raise InvalidInput("the column changed while it was being read; try again")
            yield from found

    spec = ColumnSpec(label(kind or str(field.type)), index[-1][:1])
    return Packed(spec, _bytes(index[-1][1], pieces), np.array(index, np.int64))
