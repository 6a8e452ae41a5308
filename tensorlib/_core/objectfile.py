"""The header of an object file. docs/internals/format.md gives the format."""

import os
import struct
from collections.abc import Callable
from functools import lru_cache, partial
from zlib import crc32

import msgspec

from . import limits
from .errors import Damaged, InvalidInput
from .handle import Handle
from .links import decode_link
from .manifest import Manifest, decode_manifest

MAGIC = b"\x89TLOBJ\r\n"
FORMAT = 2  # the newest. An object has the oldest that can hold it.

MUTABLE = 1
EVICTABLE = 2
SPILLED = 4  # a stub: the header alone, with the data on disk
SHARED = 8  # nameless, kept while held
CACHED = 16  # a copy from another machine, kept until room is needed
LINK = 32  # it has no data, and its manifest points into other objects

# A file has this mode until it is sealed, and no write bit afterwards.
DRAFT_MODE = 0o600

# Files up to this size travel inside one control message, and are never reused.
SMALL = 96 * limits.KIB

_LEAD = struct.Struct("<8sII")
_FIELDS = struct.Struct("<16sQQddIHHI4x")
_PREFIX = struct.Struct(_LEAD.format + _FIELDS.format[1:])
PREFIX_SIZE = _PREFIX.size
_FIRST_READ = 448  # the most that Python's small-object allocator serves

# Tensors of one shape have one manifest, and nobody changes a decoded one.
_SHORT = 128
_decode_short: Callable[[bytes, int], Manifest] = lru_cache(maxsize=256)(decode_manifest)


class NewerFormat(Damaged):
    """Written by a later release, and therefore left alone."""


class Header(msgspec.Struct, gc=False):
    id: str
    version: int
    name: bytes  # UTF-8; empty for a nameless object
    manifest: bytes
    data_size: int
    created: float
    expires: float = 0.0  # Unix time; 0 for never
    flags: int = 0
    data_checksum: int = 0  # only in a stub
    format: int = 1

    @property
    def data_start(self) -> int:
        return data_start(len(self.name), len(self.manifest))

    def decode(self) -> Manifest:
        try:
            if self.flags & LINK:
                return decode_link(self.manifest, self.data_start)
            decode = decode_manifest if len(self.manifest) > _SHORT else _decode_short
            return decode(self.manifest, self.data_size)
        except InvalidInput as error:
            raise Damaged(f"object {self.id} cannot be read: {error}") from None

    def pack(self) -> bytes:
        prefix = self.pack_prefix(len(self.manifest), partial(crc32, self.manifest))
        return prefix + self.name + self.manifest

    def pack_prefix(self, manifest_size: int, extend: Callable[[int], int]) -> bytes:
        """All before the name. `extend` continues a CRC-32 over the manifest."""
        fields = _FIELDS.pack(
            bytes.fromhex(self.id),
            self.version,
            self.data_size,
            self.created,
            self.expires,
            manifest_size,
            len(self.name),
            self.flags,
            self.data_checksum,
        )
        return _LEAD.pack(MAGIC, self.format, extend(crc32(fields + self.name))) + fields


def handle_of(store: str, header: Header, origin: str | None) -> Handle:
    """The handle of a whole object."""
    name = header.name.decode(errors="replace") or None
    return Handle(store, header.id, name, header.version, origin)


def data_start(name_size: int, manifest_size: int) -> int:
    return (PREFIX_SIZE + name_size + manifest_size + 63) & -64


def pack_draft(name: bytes, manifest_size: int, data_size: int) -> bytes:
    """The start of a file that is not sealed: no magic, but the sizes that writers need."""
    fields = _FIELDS.pack(b"", 0, data_size, 0, 0, manifest_size, len(name), 0, 0)
    return bytes(_LEAD.size) + fields + name


def read_manifest_size(fd: int) -> int:
    """Unchecked; for deciding where to read the header."""
    size: int = _FIELDS.unpack(os.pread(fd, _FIELDS.size, _LEAD.size).ljust(_FIELDS.size, b"\0"))[5]
    return size


def read_flags(fd: int) -> int:
    """Unchecked, as that is."""
    raw = os.pread(fd, _FIELDS.size, _LEAD.size).ljust(_FIELDS.size, b"\0")
    flags: int = _FIELDS.unpack(raw)[7]
    return flags


def read_data_checksum(fd: int) -> int:
    """Of a stub. Unchecked, as that is."""
    raw = os.pread(fd, _FIELDS.size, _LEAD.size).ljust(_FIELDS.size, b"\0")
    checksum: int = _FIELDS.unpack(raw)[8]
    return checksum


def read_format(fd: int) -> int:
    """Unchecked, as that is."""
    revision: int = _LEAD.unpack(os.pread(fd, _LEAD.size, 0).ljust(_LEAD.size, b"\0"))[1]
    return revision


def draft_sizes(fd: int, file_size: int) -> tuple[int, int, int]:
    """The sizes of an open draft's name, manifest and data."""
    fields = _FIELDS.unpack(os.pread(fd, _FIELDS.size, _LEAD.size))
    data_size, manifest_size, name_size = fields[2], fields[5], fields[6]
    if manifest_size > limits.HEADER_BYTES or (
        data_start(name_size, manifest_size) + data_size > file_size
    ):
        raise Damaged("the draft's header was overwritten")
    return name_size, manifest_size, data_size


def read_draft(fd: int, oid: str, file_size: int) -> Header:
    """The header that an open draft will have, at version 0."""
    name_size, manifest_size, data_size = draft_sizes(fd, file_size)
    raw = os.pread(fd, name_size + manifest_size, PREFIX_SIZE)
    return Header(oid, 0, raw[:name_size], raw[name_size:], data_size, 0.0)


def read_header(fd: int, file_size: int) -> Header | None:
    """The checked header of a sealed file; None for one that is not sealed."""
    return parse_header(os.pread(fd, _FIRST_READ, 0), file_size, fd)


def parse_header(raw: bytes, file_size: int, fd: int = -1) -> Header | None:
    """Likewise from the file's first bytes. It needs `fd` only if they end within the header."""
    if len(raw) < PREFIX_SIZE:
        raise Damaged("the file is shorter than an object header")
    fields = _PREFIX.unpack_from(raw)
    magic, revision, checksum, oid, version, size, created, expires = fields[:8]
    manifest_size, name_size, flags, data_checksum = fields[8:]
    if magic != MAGIC:
        if not any(magic):
            return None
        raise Damaged("the file is not a tensorlib object")
    if not 0 < revision <= FORMAT:
        raise (NewerFormat if revision > FORMAT else Damaged)(
            f"the object has format {revision}, and this release reads up to {FORMAT}; "
            "upgrade tensorlib"
        )
    if manifest_size > limits.HEADER_BYTES:
        raise Damaged("the object's header is larger than any that is written")
    name_end = PREFIX_SIZE + name_size
    end = name_end + manifest_size
    if end > len(raw):
        raw = os.pread(fd, end, 0)
    if len(raw) < end or crc32(raw[_LEAD.size : end]) != checksum:
        raise Damaged("the object's header fails its checksum")
    if not flags & SPILLED and file_size < data_start(name_size, manifest_size) + size:
        raise Damaged("the object's file is shorter than its data")
    name, manifest = raw[PREFIX_SIZE:name_end], raw[name_end:end]
    return Header(
        oid.hex(), version, name, manifest, size, created, expires, flags, data_checksum, revision
    )
