"""Arrow IPC files and streams, read one column at a time and in small pieces.

pyarrow reads the schema. It cannot read part of a batch, nor tell a batch's rows or uncompressed
size without decompressing it, so the batches' own FlatBuffers headers are followed here.
"""

import math
import os
import struct
from collections.abc import Iterator
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np

from .._core import limits
from .._core.dtype import Array, check_axes
from .._core.errors import InvalidInput, UnsupportedType
from .._interop import arrow
from . import tables
from .structure import CHUNK, Columns, Encoded, Loaded, Metadata

pa = arrow.import_pyarrow()

_SCHEMA, _DICTIONARY, _RECORD_BATCH = 1, 2, 3
_VERSION_5 = 4
_END = b"\xff\xff\xff\xff\0\0\0\0"
_CODECS = ("lz4", "zstd")
# Each column needs every batch's header. Those of a wide table are kept, since reading them again
# for each column would take time that grows with the square of the width.
_WIDE_HEADER = 16 * limits.KIB


def read(file: IO[bytes], columns: Columns) -> Loaded:
    return tables.read(partial(_Batches, file), "the Arrow file", columns)


def write_file(value: Any, metadata: Metadata, immutable: bool) -> Encoded:
    return tables.write(value, metadata, pa.ipc.new_file)


def write_stream(value: Any, metadata: Metadata, immutable: bool) -> Encoded:
    return tables.write(value, metadata, pa.ipc.new_stream)


class _Table:
    """A FlatBuffers table. Any read out of bounds raises ValueError."""

    def __init__(self, data: bytes, at: int | None = None) -> None:
        self._data = data
        self._at = self._read("<I", 0) if at is None else at

    def _read(self, code: str, at: int) -> int:
        if not 0 <= at <= len(self._data) - struct.calcsize(code):
            raise ValueError("a header points outside itself")
        value: int = struct.unpack_from(code, self._data, at)[0]
        return value

    def _field(self, slot: int) -> int | None:
        layout = self._at - self._read("<i", self._at)
        present = 4 + 2 * slot < self._read("<H", layout)
        offset = self._read("<H", layout + 4 + 2 * slot) if present else 0
        return self._at + offset if offset else None

    def number(self, slot: int, code: str) -> int:
        at = self._field(slot)
        return 0 if at is None else self._read(code, at)

    def table(self, slot: int) -> "_Table | None":
        at = self._field(slot)
        return None if at is None else _Table(self._data, at + self._read("<I", at))

    def structs(self, slot: int, code: str) -> Any:
        """A vector as an array, so that a wide table's is not unpacked again for each column."""
        at = self._field(slot)
        if at is None:
            return np.empty(0, code)
        at += self._read("<I", at)
        return np.frombuffer(self._data, code, self._read("<I", at), at + 4)


class _Message(NamedTuple):
    kind: int
    version: int
    header: _Table
    body: int  # its position in the file
    end: int


def _shape_of(kind: Any, old: bool) -> tuple[int, int, int]:
    """How many nodes, buffers and counts of further buffers a type takes in a batch."""
    if isinstance(kind, pa.BaseExtensionType):
        return _shape_of(kind.storage_type, old)
    if pa.types.is_dictionary(kind):
        return 1, 2, 0
    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):
        return 1, 2, 1
    new_union = pa.types.is_union(kind) and not old  # before Arrow 1.0 it had a validity buffer
    no_validity = new_union or pa.types.is_null(kind) or pa.types.is_run_end_encoded(kind)
    total = np.array([1, kind.num_buffers - no_validity, 0])
    for i in range(kind.num_fields):
        total += _shape_of(kind.field(i).type, old)
    return int(total[0]), int(total[1]), int(total[2])


class _Batches:
    def __init__(self, file: IO[bytes]) -> None:
        self._fd = file.fileno()
        self._size = os.fstat(self._fd).st_size
        self._wide: dict[int, _Message] = {}
        file.seek(0)
        if self._read(0, 6) == b"ARROW1":
            self.schema = pa.ipc.open_file(file).schema
            length = int.from_bytes(self._read(self._size - 10, 4), "little")
            footer = _Table(self._read(self._size - 10 - length, length))
            schema = footer.table(1)
            self._positions = footer.structs(3, "(3,)<i8")[:, 0].tolist()
        else:
            messages = [(at, message.kind) for at, message in self._stream()]
            self.schema = pa.ipc.open_stream(file).schema
            schema = self._message(0).header
            self._positions = [at for at, kind in messages if kind == _RECORD_BATCH]
        if schema is None or schema.number(0, "<h"):
            raise UnsupportedType("it is big-endian; rewrite it with pyarrow")
        self.rows = sum(self._batch(at).header.number(0, "<q") for at in self._positions)
        old = any(self._batch(at).version < _VERSION_5 for at in self._positions[:1])
        shapes = [(0, 0, 0), *(_shape_of(field.type, old) for field in self.schema)]
        self._shapes = np.cumsum(shapes, axis=0).tolist()

    def _read(self, position: int, size: int) -> bytes:
        if not (position >= 0 and 0 <= size <= min(self._size - position, limits.HEADER_BYTES)):
            raise ValueError("it ends too soon, or a header is too long")
        return os.pread(self._fd, size, position)

    def _stream(self) -> Iterator[tuple[int, _Message]]:
        position = 0
        while (mark := os.pread(self._fd, 8, position)) != _END:
            if not mark:  # the format allows it, but lost batches would go unnoticed
                raise ValueError("the stream has no end mark; close its writer")
            message = self._message(position)
            if message.kind not in ((_DICTIONARY, _RECORD_BATCH) if position else (_SCHEMA,)):
                raise ValueError("a message is of no kind that a table has")
            yield position, message
            position = message.end
        if position + 8 != self._size:
            raise ValueError("there are bytes after the end of the stream")

    def _message(self, position: int) -> _Message:
        position += 4 * (self._read(position, 4) == b"\xff\xff\xff\xff")  # absent before 0.15
        length = int.from_bytes(self._read(position, 4), "little")
        root = _Table(self._read(position + 4, length))
        header, body = root.table(2), position + 4 + length
        end = body + root.number(3, "<q")
        if header is None or not body <= end <= self._size:
            raise ValueError("a batch ends after the end of the file")
        return _Message(root.number(1, "<B"), root.number(0, "<h"), header, body, end)

    def _batch(self, position: int) -> _Message:
        if position in self._wide:
            return self._wide[position]
        message = self._message(position)
        if message.kind != _RECORD_BATCH or message.header.number(0, "<q") < 0:
            raise ValueError("a batch has a malformed header")
        if (message.header.structs(1, "(2,)<i8")[:1, 0] != message.header.number(0, "<q")).any():
            raise ValueError("a batch and its first column differ in length")
        if message.body - position > _WIDE_HEADER:
            self._wide[position] = message
        return message

    def list_width(self, name: str) -> int:
        column = self.schema.get_field_index(name)
        for position in self._positions:
            for ends in self._offsets(self._batch(position), column):
                return max(0, int(ends[1]) - int(ends[0]))
        return 0

    def _offsets(self, batch: _Message, column: int) -> Iterator[Array]:
        """Where a plain list's rows begin and end. Each piece repeats the end of the last."""
        dtype = np.dtype("i8" if pa.types.is_large_list(self.schema.field(column).type) else "i4")
        rows, step = batch.header.number(0, "<q"), CHUNK // 8
        stream = self._buffer(batch, column, 0, -3)
        last = _exactly(stream, dtype.itemsize) if rows else b""
        for first in range(0, rows, step):
            raw = last + _exactly(stream, min(step, rows - first) * dtype.itemsize)
            yield np.frombuffer(raw, dtype)
            last = raw[-dtype.itemsize :]

    def _check_lists(self, batch: _Message, column: int, width: int) -> None:
        for i, ends in enumerate(self._offsets(batch, column)):
            if (np.diff(ends) != width).any():
                raise InvalidInput(arrow.RAGGED)
            if not i and ends[0]:
                raise UnsupportedType("its lists begin at an offset; rewrite it with pyarrow")

    def chunks(self, name: str, list_width: int) -> Iterator[Array]:
        column = self.schema.get_field_index(name)
        kind = self.schema.field(column).type
        dtype, shape, axes = arrow.row_format(kind, list_width)
        width = math.prod(shape)
        permuted = list(axes) != sorted(axes)
        if permuted:
            check_axes(len(axes))
        # Only whole rows can be put in their logical order, and only whole bytes unpacked.
        unit = math.lcm(width if permuted else 1, 8 if dtype == np.bool_ else 1)
        for position in self._positions:
            batch = self._batch(position)
            if arrow.is_plain_list(kind):
                self._check_lists(batch, column, width)
            if not width:
                continue
            total = batch.header.number(0, "<q") * width
            values = self._buffer(batch, column, total, -1)
            step = max(1, CHUNK // dtype.itemsize // unit) * unit
            for first in range(0, total, step):
                count = min(step, total - first)
                nbytes = (count + 7) // 8 if dtype == np.bool_ else count * dtype.itemsize
                flat: Array = np.frombuffer(_exactly(values, nbytes), np.uint8)
                if dtype == np.bool_:
                    flat = np.unpackbits(flat, count=count, bitorder="little")
                flat = flat.view(dtype)
                yield flat.reshape(-1, *shape).transpose(axes) if permuted else flat

    def _buffer(self, batch: _Message, column: int, count: int, which: int) -> Any:
        """A stream of one buffer of a column of ``count`` values, which are in buffer -1."""
        nodes, buffers = batch.header.structs(1, "(2,)<i8"), batch.header.structs(2, "(2,)<i8")
        further = batch.header.structs(4, "<i8")
        first, last, total = self._shapes[column], self._shapes[column + 1], self._shapes[-1]
        if (len(nodes), len(buffers) - int(further.sum()), len(further)) != tuple(total):
            raise ValueError("a batch does not match the schema")
        if nodes[first[0] : last[0], 1].any():
            raise InvalidInput(arrow.NULLS)
        offset, size = buffers[last[1] + which + int(further[: last[2]].sum())].tolist()
        start = batch.body + offset
        if nodes[last[0] - 1][0] < count or not batch.body <= start <= start + size <= batch.end:
            raise ValueError("a batch has fewer values than it says")
        compression = batch.header.table(3)
        if compression is None or not size:
            return _Window(self._fd, start, size)
        window = _Window(self._fd, start + 8, size - 8)
        if self._read(start, 8) == b"\xff" * 8:  # left as it was, since it did not shrink
            return window
        return pa.CompressedInputStream(
            pa.PythonFile(window, "r"), _CODECS[compression.number(0, "<B")]
        )


def _exactly(stream: Any, size: int) -> bytes:
    data: bytes = stream.read(size)
    if len(data) < size:
        raise ValueError("a batch has fewer values than it says")
    return data


class _Window:
    """Part of a file, as a file."""

    closed = False

    def __init__(self, fd: int, position: int, size: int) -> None:
        self._fd = fd
        self._position = position
        self._end = position + max(0, size)

    def read(self, size: int) -> bytes:
        data = os.pread(self._fd, min(size, self._end - self._position), self._position)
        self._position += len(data)
        return data

    def close(self) -> None:
        return
