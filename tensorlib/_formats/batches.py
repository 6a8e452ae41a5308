"""Where the record batches of an Arrow file lie, and their sizes, without decoding them.

pyarrow tells none of this until it has decompressed a batch, which is too late to refuse one. It
does verify the FlatBuffers headers, so the few fields that are needed are safe to look up.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .._core import limits
from .._core.dtype import Array
from .._interop import arrow

pa = arrow.import_pyarrow()

_END_MARK = b"\xff\xff\xff\xff\0\0\0\0"
# The positions of fields in their tables, from the format's File.fbs and Message.fbs.
_FOOTER_BATCHES = 3
_MESSAGE_HEADER = 2
_BATCH_LENGTH, _BATCH_BUFFERS, _BATCH_COMPRESSION, _BATCH_VIEW_BUFFERS = 0, 2, 3, 4


class Batch(NamedTuple):
    start: int
    end: int
    rows: int
    decompressed: int  # the bytes of all its columns; 0 if it is not compressed


def _number(data: bytes | memoryview, at: int, size: int = 4, signed: bool = False) -> int:
    return int.from_bytes(data[at : at + size], "little", signed=signed)


def _field(data: bytes, table: int, index: int) -> int:
    """The position of a table's field, or 0 if the table or the field is absent."""
    layout, entry = table - _number(data, table, signed=True), 4 + 2 * index
    offset = table and entry < _number(data, layout, 2) and _number(data, layout + entry, 2)
    return offset and table + offset


def _child(data: bytes, table: int, index: int) -> int:
    at = _field(data, table, index)
    return at and at + _number(data, at)


def _vector(data: bytes, table: int, index: int, words: int) -> Array:
    """A vector of structs, each of so many 64-bit words."""
    at = _child(data, table, index)
    structs = np.frombuffer(data, "<i8", at and words * _number(data, at), at + 4)
    return structs.reshape(-1, words)


def _header(data: Any) -> bytes:
    if len(data) > limits.HEADER_BYTES:
        raise ValueError("a header is too long")
    return bytes(data)


def _next_batch(source: Any) -> Batch | None:
    """Step over one message. Gives None for the values of a dictionary."""
    start, message = source.tell(), pa.ipc.read_message(source)
    if message.type == "dictionary":
        return None
    if message.type != "record batch":
        raise ValueError("a message is of no kind that a table has")
    header, body, decompressed = _header(message.metadata), memoryview(message.body or b""), 0
    batch = _child(header, _number(header, 0), _MESSAGE_HEADER)
    rows = (at := _field(header, batch, _BATCH_LENGTH)) and _number(header, at, 8)
    buffers = _vector(header, batch, _BATCH_BUFFERS, 2)
    # pyarrow 18 makes room for as many as a column of views claims, and aborts if it cannot.
    if sum(map(abs, _vector(header, batch, _BATCH_VIEW_BUFFERS, 1)[:, 0].tolist())) > len(buffers):
        raise ValueError("a batch has fewer buffers than it says")
    # Arrow 0.17 named the codec in the message's metadata, and pyarrow still honours that.
    if _field(header, batch, _BATCH_COMPRESSION) or b"ARROW:experimental_compression" in header:
        for offset, length in buffers.tolist():
            if length:  # it begins with its decompressed size, or -1 if it was left as it was
                decompressed += max(0, _number(body, offset, 8, signed=True))
    return Batch(start, source.tell(), rows, decompressed)


def in_file(data: Any) -> Iterator[Batch]:
    """The batches that the footer of an Arrow file lists. pyarrow must have opened it first."""
    end, source = len(data) - 10, pa.BufferReader(data)
    footer = _header(data[end - _number(data[end:].to_pybytes(), 0) : end])
    for offset, _, _ in _vector(footer, _number(footer, 0), _FOOTER_BATCHES, 3).tolist():
        source.seek(offset)
        if (batch := _next_batch(source)) is None:
            raise ValueError("a batch is not where the footer says")
        yield batch


def in_stream(data: Any) -> Iterator[Batch]:
    """The batches of an Arrow stream, which must end with the mark that its writer leaves."""
    source = pa.BufferReader(data)
    _header(pa.ipc.read_message(source).metadata)  # the schema
    while (mark := source.read_at(8, source.tell())) != _END_MARK:
        if not mark:  # the format allows it, but lost batches would go unnoticed
            raise ValueError("the stream has no end mark; close its writer")
        if batch := _next_batch(source):
            yield batch
    if source.tell() + 8 != len(data):
        raise ValueError("there are bytes after the end of the stream")
