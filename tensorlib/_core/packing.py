"""Laying out columns and pickled objects as bytes and an index."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from .chunks import has_dictionary, size_of, trimmed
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
_CHUNK_HEADER = 256  # about what a stored chunk takes beyond its values
_OUTWEIGH = 4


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
    options = pa.ipc.IpcWriteOptions(allow_64bit=True)  # for lists of very many tokens
    with pa.ipc.new_stream(pa.PythonFile(pieces, "w"), schema, options=options) as writer:
        writer.write_batch(pa.RecordBatch.from_arrays([chunk], schema=schema))
    size = sum(map(len, pieces))
    return [*pieces, bytes(-size % _ALIGNMENT)], size + -size % _ALIGNMENT


class _Joiner:
    """Makes chunks that are worth storing: none that is empty, and few that are small.

    There is at least one, as it carries the type. Each stores its own dictionary, so neighbours
    that share one are joined until they outweigh it.
    """

    def __init__(self, kind: Any, least: int) -> None:
        import pyarrow as pa

        self._kind, self._is_dictionary = kind, pa.types.is_dictionary(kind)
        self._least = 0 if has_dictionary(kind) and not self._is_dictionary else least
        self._run: list[Any] = []
        self._size = 0
        self._empty: Any = None
        self._has_rows = False

    def add(self, chunk: Any) -> Iterator[Any]:
        if not len(chunk):
            self._empty = chunk if self._is_dictionary else None  # it may have categories
            return
        self._has_rows, chunk, least = True, trimmed(chunk), self._least
        size, differs = size_of(chunk) + _CHUNK_HEADER, False
        if self._is_dictionary:
            least = max(least, _OUTWEIGH * size_of(chunk.dictionary))
            differs = bool(self._run) and not chunk.dictionary.equals(self._run[0].dictionary)
        if differs or size >= least:
            yield from self._flush()
        self._run.append(chunk)
        self._size += size
        if self._size >= least:
            yield from self._flush()

    def finish(self) -> Iterator[Any]:
        import pyarrow as pa

        yield from self._flush()
        if not self._has_rows:
            yield pa.nulls(0, self._kind) if self._empty is None else self._empty

    def _flush(self) -> list[Any]:
        import pyarrow as pa

        run, self._run, self._size = self._run, [], 0
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):  # such as too narrow run ends
            return [pa.concat_arrays(run)] if len(run) > 1 else run
        return run


class Measure:
    """Takes the chunks of a column in turn, to lay it out before they are read again."""

    def __init__(self, field: Any, join_below: int = _JOIN_BELOW) -> None:
        self._field, self._join_below = field.with_name(""), join_below
        self._joiner = _Joiner(field.type, join_below)
        self._index = [(0, 0)]

    @property
    def nbytes(self) -> int:
        return self._index[-1][1]

    def add(self, chunk: Any) -> None:
        self._count(self._joiner.add(chunk))

    def _count(self, chunks: Iterable[Any]) -> None:
        for chunk in chunks:
            rows, size = self._index[-1]
            self._index.append((rows + len(chunk), size + _serialized(self._field, chunk)[1]))

    def _joined_again(self, chunks: Iterable[Any]) -> Iterator[Any]:
        joiner = _Joiner(self._field.type, self._join_below)
        for chunk in chunks:
            yield from joiner.add(chunk)
            del chunk  # before the next is decoded
        yield from joiner.finish()

    def _pieces(self, chunks: Iterable[Any]) -> Iterator[Any]:
        rows = size = 0
        expected = iter(self._index[1:])
        for chunk in self._joined_again(chunks):
            found, count = _serialized(self._field, chunk)
            rows, size = rows + len(chunk), size + count
            if (rows, size) != next(expected, None):
                raise InvalidInput("the column changed while it was being read; try again")
            yield from found
            del chunk, found

    def pack(self, chunks: Callable[[], Iterable[Any]], kind: str, order: int = 0) -> Packed:
        """`chunks` gives the same ones again. It is not called until the bytes are stored."""
        self._count(self._joiner.finish())
        spec = ColumnSpec(label(kind), self._index[-1][:1])
        data = Stream(_BYTE, (self.nbytes,), lambda: _joined(self._pieces(chunks())), False, order)
        return Packed(spec, data, np.array(self._index, np.int64))


def pack_arrow(field: Any, chunks: Callable[[], Iterable[Any]], kind: str = "") -> Packed:
    """A column of pyarrow arrays. `chunks` is called once to measure them, and once to write."""
    measure = Measure(field)
    for chunk in chunks():
        measure.add(chunk)
    packed = measure.pack(chunks, kind or str(field.type))
    # A small one becomes an array, which can travel in one control message.
    return Packed(*in_memory(packed)) if measure.nbytes < _JOIN_BELOW else packed
