"""Checking the manifest that a client wrote, without holding up other requests."""

import os
from functools import lru_cache
from typing import NamedTuple
from zlib import crc32

from tensorlib._core import objectfile
from tensorlib._core.errors import InvalidInput
from tensorlib._core.limits import KIB
from tensorlib._core.links import Base, decode_link, needs_of
from tensorlib._core.manifest import decode_manifest, format_of

from ..work import background, workers

# Decoding takes up to half a microsecond a byte, and the GIL for part of that.
_ON_THE_LOOP = 8 * KIB
_ON_A_THREAD = objectfile.SMALL
_ONE = 1 << 31  # the polynomial 1, in CRC-32's order of bits
_POLYNOMIAL = 0xEDB88320


class Form(NamedTuple):
    format: int  # the object format that a manifest needs
    bases: list[Base] | None = None  # if it is a link's
    moved: str | None = None


def _format(manifest: bytes, data_size: int, is_link: bool) -> Form:
    if not is_link:
        return Form(format_of(decode_manifest(manifest, data_size).tree))
    if data_size:
        raise InvalidInput("a link has no data of its own")
    decode_link(manifest, 0)
    return Form(2, *needs_of(manifest))


_format_once = lru_cache(maxsize=256)(_format)


class Checked(NamedTuple):
    """What a draft's header needs of a manifest, which may be too long to read again."""

    name: bytes
    manifest_size: int
    data_size: int
    form: Form
    short: bytes  # the manifest, if it is short
    checksum: int = 0  # of a long one
    shift: int = 0  # the polynomial by which a long one multiplies the checksum before it

    def extend(self, checksum: int) -> int:
        """``crc32(manifest, checksum)``."""
        if self.short:
            return crc32(self.short, checksum)
        result, term = self.checksum, self.shift
        for bit in range(32):
            if checksum & _ONE >> bit:
                result ^= term
            term = term >> 1 ^ _POLYNOMIAL * (term & 1)
        return result


def _check(manifest: bytes, data_size: int, is_link: bool) -> Form:
    """A stream of frames or batches sends the same few short manifests again and again."""
    return (_format_once if len(manifest) <= 256 else _format)(manifest, data_size, is_link)


async def check(manifest: bytes, data_size: int, is_link: bool) -> Form:
    """For one that came in a control message."""
    if len(manifest) <= _ON_THE_LOOP:
        return _check(manifest, data_size, is_link)
    return await background.in_thread(_check, manifest, data_size, is_link)


def _read(fd: int, name_size: int, manifest_size: int, data_size: int, is_link: bool) -> Checked:
    raw = os.pread(fd, name_size + manifest_size, objectfile.PREFIX_SIZE)
    name, manifest = raw[:name_size], raw[name_size:]
    facts = name, manifest_size, data_size, _check(manifest, data_size, is_link)
    if manifest_size <= _ON_THE_LOOP:
        return Checked(*facts, manifest)
    checksum = crc32(manifest)
    return Checked(*facts, b"", checksum, crc32(manifest, _ONE) ^ checksum)


async def check_draft(fd: int, file_size: int, is_link: bool) -> Checked:
    sizes = *objectfile.draft_sizes(fd, file_size), is_link
    if sizes[1] <= _ON_THE_LOOP:
        return _read(fd, *sizes)
    if sizes[1] <= _ON_A_THREAD:
        return await background.in_thread(_read, fd, *sizes)
    return await workers.run(_read, *sizes, fds=[fd], brief=sizes[1] <= workers.BRIEF_BYTES)
