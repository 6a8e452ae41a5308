"""The form in which an object crosses the network. docs/cluster.md gives the format."""

import struct
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple
from zlib import crc32

import msgspec

from tensorlib import _limits
from tensorlib._errors import InvalidInput
from tensorlib._manifest import Manifest, decode_manifest, decode_metadata
from tensorlib._text import file_name

MEDIA_TYPE = "application/vnd.tensorlib.object"

_MAGIC = b"\x89TLNET\r\n"
_FORMAT = 1
_VIEW = 1
_PREFIX = struct.Struct("<8sHH16sQQII")
_CHECKSUM = struct.Struct("<I")


class Head(NamedTuple):
    id: str
    version: int
    name: bytes
    manifest: Manifest
    data_size: int
    is_view: bool = False  # the data is one view, made compact, and not the whole object


def encode(
    head: Head, data: Iterable[bytes | memoryview]
) -> tuple[int, Iterator[bytes | memoryview]]:
    """A frame's size, and its pieces."""
    manifest = msgspec.msgpack.encode(head.manifest)
    facts = (_VIEW * head.is_view, bytes.fromhex(head.id), head.version, head.data_size)
    lead = _PREFIX.pack(_MAGIC, _FORMAT, *facts, len(head.name), len(manifest))
    lead += head.name + manifest

    def pieces() -> Iterator[bytes | memoryview]:
        yield lead + _CHECKSUM.pack(crc32(lead))
        checksum = 0
        for piece in data:
            checksum = crc32(piece, checksum)
            yield piece
        yield _CHECKSUM.pack(checksum)

    return len(lead) + head.data_size + 2 * _CHECKSUM.size, pieces()


def read_head(read: Callable[[int], bytes]) -> Head:
    """All that comes before the data, checked. ``read`` gives exactly so many bytes."""
    prefix = read(_PREFIX.size)
    magic, revision, flags, oid, version, size, name_size, manifest_size = _PREFIX.unpack(prefix)
    if magic != _MAGIC:
        raise InvalidInput("it is not a tensorlib object")
    if revision != _FORMAT or flags & ~_VIEW:
        raise InvalidInput("it is in the format of a later release, so upgrade this service")
    if name_size > _limits.NAME_BYTES or manifest_size > _limits.HEADER_BYTES or size >= 1 << 62:
        raise InvalidInput("its sizes are past the limits")
    name, packed = read(name_size), read(manifest_size)
    check(read, crc32(prefix + name + packed), "header")
    if not 0 < version < 1 << 63:
        raise InvalidInput("it has no version")
    if name:
        file_name(name.decode(errors="surrogateescape"))
    manifest = decode_manifest(packed, size)
    decode_metadata(manifest.metadata)
    return Head(oid.hex(), version, name, manifest, size, bool(flags))


def check(read: Callable[[int], bytes], checksum: int, part: str) -> None:
    if read(_CHECKSUM.size) != _CHECKSUM.pack(checksum):
        raise InvalidInput(f"its {part} fails its checksum")
