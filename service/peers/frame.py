"""The form in which an object crosses the network. docs/internals/format.md describes it."""

import struct
from collections.abc import Callable
from typing import NamedTuple
from zlib import crc32

from tensorlib._core import limits
from tensorlib._core.directory import file_name
from tensorlib._core.errors import InvalidInput
from tensorlib._core.objectfile import FORMAT

MEDIA_TYPE = "application/vnd.tensorlib.object"
# Not a parameter, as release 1 refuses those that it does not know.
OUTLINE_HEADER = "Tensorlib-Outline"

_MAGIC = b"\x89TLNET\r\n"
_VIEW, _OUTLINE, _LINK = 1, 2, 4
_PREFIX = struct.Struct("<8sHH16sQQII")
_CHECKSUM = struct.Struct("<I")
_PIECE = 64 * limits.KIB


class Head(NamedTuple):
    id: str
    version: int
    name: bytes
    data_size: int
    is_view: bool = False  # the data is one view, made compact, and not the whole object
    is_outline: bool = False  # the data is the object's own manifest
    format: int = 1  # the object format that the frame's manifest needs
    is_link: bool = False  # the view is all of a link, whose tensors had other strides


def encode_head(head: Head, manifest: bytes) -> tuple[list[bytes], int]:
    """All that comes before the data, and the size of the whole frame."""
    flags = _VIEW * head.is_view | _OUTLINE * head.is_outline | _LINK * head.is_link
    facts = (head.format, flags, bytes.fromhex(head.id), head.version, head.data_size)
    lead = _PREFIX.pack(_MAGIC, *facts, len(head.name), len(manifest)) + head.name
    size = len(lead) + len(manifest) + head.data_size + 2 * _CHECKSUM.size
    return [lead, manifest, _CHECKSUM.pack(crc32(manifest, crc32(lead)))], size


class DataChecksum:
    """The end of a frame, from all that comes before it. The first piece holds the sizes."""

    def __init__(self) -> None:
        self._value = 0
        self._skip: int | None = None

    def add(self, piece: bytes | memoryview) -> None:
        if self._skip is None:
            self._skip = _PREFIX.size + sum(_PREFIX.unpack_from(piece)[-2:]) + _CHECKSUM.size
        self._value = crc32(piece[self._skip :], self._value)
        self._skip = max(0, self._skip - len(piece))

    def pack(self) -> bytes:
        return _CHECKSUM.pack(self._value)


def read_head(read: Callable[[int], bytes], keep: Callable[[bytes], object]) -> Head:
    """All that comes before the data. The manifest goes to ``keep`` in pieces, not yet decoded.

    ``read`` gives exactly so many bytes.
    """
    prefix = read(_PREFIX.size)
    magic, revision, flags, oid, version, size, name_size, manifest_size = _PREFIX.unpack(prefix)
    if magic != _MAGIC:
        raise InvalidInput("it is not a tensorlib object")
    if not 0 < revision <= FORMAT or flags not in (0, _VIEW, _OUTLINE, _VIEW | _LINK):
        raise InvalidInput("it is in the format of a later release, so upgrade this service")
    if name_size > limits.NAME_BYTES or manifest_size > limits.HEADER_BYTES or size >= 1 << 62:
        raise InvalidInput("its sizes are past the limits")
    name = read(name_size)
    checksum = crc32(prefix + name)
    for done in range(0, manifest_size, _PIECE):
        keep(piece := read(min(_PIECE, manifest_size - done)))
        checksum = crc32(piece, checksum)
    check(read, checksum, "header")
    if not 0 < version < 1 << 63:
        raise InvalidInput("it has no version")
    if name:
        file_name(name.decode(errors="surrogateescape"))
    kind = bool(flags & _VIEW), flags == _OUTLINE, revision, bool(flags & _LINK)
    return Head(oid.hex(), version, name, size, *kind)


def check(read: Callable[[int], bytes], checksum: int, part: str) -> None:
    if read(_CHECKSUM.size) != _CHECKSUM.pack(checksum):
        raise InvalidInput(f"its {part} fails its checksum")
