"""Where the record batches of an Arrow file lie, and their sizes, without decoding them.

pyarrow tells none of this until it has decompressed a batch, which is too late to refuse one. It
does verify the FlatBuffers headers, so the few fields that are needed are safe to look up.
"""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .._core import limits
from .._core.dtype import Array
from .._interop import arrow

pa = arrow.import_pyarrow()

_END_MARK = b"\xff\xff\xff\xff\0\0\0\0"
# The positions of fields in their tables, from the format's File.fbs and Message.fbs.
_FOOTER_SCHEMA, _FOOTER_DICTIONARIES, _FOOTER_BATCHES = 1, 2, 3
_MESSAGE_HEADER = 2
_DICTIONARY_BATCH = 1
_BATCH_LENGTH, _BATCH_BUFFERS, _BATCH_COMPRESSION, _BATCH_VIEW_BUFFERS = 0, 2, 3, 4


class Batch(NamedTuple):
    start: int
    end: int
    rows: int
    decompressed: int  # the bytes of all its columns; 0 if it is not compressed
    is_dictionary: bool  # the values of one, rather than rows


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


def _next_batch(source: Any) -> Batch:
    """Step over one message."""
    start, message = source.tell(), pa.ipc.read_message(source)
    is_dictionary = message.type == "dictionary"
    if not is_dictionary and message.type != "record batch":
        raise ValueError("a message is of no kind that a table has")
    header, body, decompressed = _header(message.metadata), memoryview(message.body or b""), 0
    batch = _child(header, _number(header, 0), _MESSAGE_HEADER)
    batch = _child(header, batch, _DICTIONARY_BATCH) if is_dictionary else batch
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
    return Batch(start, source.tell(), rows, decompressed, is_dictionary)


def _footer(data: Any) -> bytes:
    end = len(data) - 10
    return _header(data[end - _number(data[end:].to_pybytes(), 0) : end])


def in_file(data: Any) -> Iterator[Batch]:
    """The batches that the footer of an Arrow file lists. pyarrow must have opened it first."""
    footer, source = _footer(data), pa.BufferReader(data)
    for kind in (_FOOTER_DICTIONARIES, _FOOTER_BATCHES):
        for offset, _, _ in _vector(footer, _number(footer, 0), kind, 3).tolist():
            source.seek(offset)
            if (batch := _next_batch(source)).is_dictionary != (kind == _FOOTER_DICTIONARIES):
                raise ValueError("a batch is not where the footer says")
            yield batch


def schema_message(data: Any, is_file: bool) -> bytes:
    """The schema as a stream begins with it, with the ids that the file gave its dictionaries.

    Writers differ in what follows a file's magic, so this one points at the schema in the footer.
    """
    if not is_file:
        return bytes(pa.ipc.read_message(data).serialize())
    footer = _footer(data)
    schema = _child(footer, _number(footer, 0), _FOOTER_SCHEMA)
    # The root's position; a layout of three fields; and a table with the header's position, the
    # format's version (5, counted from 0) and the kind of header.
    message = struct.pack("<I5H2xiIHB5x", 16, 10, 12, 8, 10, 4, 12, 12 + schema, 4, 1) + footer
    message += bytes(-len(message) % 8)
    return struct.pack("<ii", -1, len(message)) + message


def in_stream(data: Any) -> Iterator[Batch]:
    """The batches of an Arrow stream, which must end with the mark that its writer leaves."""
    source = pa.BufferReader(data)
    _header(pa.ipc.read_message(source).metadata)  # the schema
    while (mark := source.read_at(8, source.tell())) != _END_MARK:
        if not mark:  # the format allows it, but lost batches would go unnoticed
            raise ValueError("the stream has no end mark; close its writer")
        yield _next_batch(source)
    if source.tell() + 8 != len(data):
        raise ValueError("there are bytes after the end of the stream")
