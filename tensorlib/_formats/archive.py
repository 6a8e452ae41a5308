"""Zip files: .npz, and a zipped folder of safetensors."""

import json
import os
import posixpath
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any, TypeAlias

import numpy as np

from .._core import limits
from .._core.dtype import Array
from .._core.errors import InvalidInput, LimitExceeded, UnsupportedType
from .._core.packing import Packed
from .._core.payload import Region, Stream
from .._core.text import quoted
from . import jsontext, npy, safetensors, shards
from .structure import (
    CHUNK,
    PICKLE_ADVICE,
    Encoded,
    Loaded,
    Metadata,
    ReadOptions,
    Segment,
    Sink,
    Unsupported,
    explained,
    flatten,
    unflatten,
)

_Members: TypeAlias = tuple[dict[str, Stream | Packed | Unsupported], dict[str, str]]

_END = struct.Struct("<4s6xH8xH")
_explained = partial(
    explained, (zipfile.BadZipFile, zlib.error, struct.error, RuntimeError, OverflowError)
)


def _check_end(file: IO[bytes], archive: zipfile.ZipFile) -> None:
    """zipfile overlooks lost members, and a cut in the comment, where the nesting is kept."""
    file.seek(-_END.size - len(archive.comment), os.SEEK_END)
    magic, members, comment = _END.unpack(file.read(_END.size))
    counted = members in (len(archive.infolist()), 0xFFFF)
    if magic == b"PK\x05\x06" and not (counted and comment == len(archive.comment)):
        raise ValueError("part of its directory is missing")


def read(file: IO[bytes], options: ReadOptions) -> Loaded:
    return unflatten(*_members(file), options.columns)


def _members(file: IO[bytes]) -> _Members:
    with _explained("the zip file"):
        archive = zipfile.ZipFile(file)
        _check_end(file, archive)
    # Archivers on macOS add a folder of their own.
    names = [n for n in archive.namelist() if not n.endswith("/") and not n.startswith("__MACOSX/")]
    if len(names) > limits.MEMBERS:
        raise LimitExceeded(f"the zip file has more than {limits.MEMBERS} members; split it")
    weights = shards.weights_among(names)
    keys = names if weights else [name.removesuffix(".npy") for name in names]
    if len(set(keys)) < len(keys):
        raise InvalidInput("the zip file is inconsistent: two members have one name")
    if weights:
        return _model(archive, weights)
    if any(name.endswith(".pkl") for name in names):
        raise UnsupportedType(f"the file is a PyTorch checkpoint, a pickle; {PICKLE_ADVICE}")
    streams = {key: _array(archive, name) for key, name in zip(keys, names, strict=True)}
    try:
        return streams, {
            str(k): v for k, v in json.loads(archive.comment).items() if type(v) is str
        }
    except (ValueError, AttributeError, RecursionError):  # somebody else's comment, or none
        return streams, {}


def _array(archive: zipfile.ZipFile, name: str) -> Stream | Packed | Unsupported:
    try:
        with _explained("member", name):
            if not name.endswith(".npy"):
                raise UnsupportedType("it is not a .npy file, as all members of an .npz are")
            region = npy.describe(
                _head(archive, name, npy.header_size), archive.getinfo(name).file_size
            )
    except UnsupportedType as error:
        return Unsupported(str(error))
    return npy.streamed(region, partial(_stream, _Member(archive, name)))


def _open(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    # zipfile inflates bzip2 and LZMA without a bound on memory.
    if archive.getinfo(name).compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise UnsupportedType("only stored and deflated members are read; zip it again")
    return archive.open(name)


def _head(archive: zipfile.ZipFile, name: str, header_size: Callable[[bytes], int]) -> bytes:
    with _open(archive, name) as member:
        head = member.read(12)
        return head + member.read(max(0, header_size(head) - len(head)))


def _model(archive: zipfile.ZipFile, found: list[str]) -> _Members:
    if len(found) > 1:
        raise InvalidInput(f"the zip file has {quoted(found)}; keep one, or one index of them")
    folder, first = posixpath.split(found[0])

    def read_shard(shard: str) -> _Members:
        name = found[0] if shard == first else posixpath.join(folder, shard)
        if name not in archive.NameToInfo:
            raise shards.missing(shard)
        with _explained("member", name):
            head = _head(archive, name, safetensors.header_size)
            regions, texts = safetensors.describe(head, archive.getinfo(name).file_size)
        member = _Member(archive, name)
        return {
            key: region if isinstance(region, Unsupported) else _stream(member, region)
            for key, region in regions.items()
        }, texts

    if not first.endswith(shards.SUFFIX):
        return read_shard(first)
    with _explained("member", found[0]), _open(archive, found[0]) as index:
        document = jsontext.parse(index.read(limits.JSON_BYTES + 1))
    return shards.gather(document, read_shard)


class _Member:
    """A zip member, which stays open between its tensors. Reading to its end checks its CRC."""

    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        self._archive = archive
        self._name = name
        self.position = archive.getinfo(name).header_offset
        self._file: IO[bytes] | None = None

    def chunks(self, region: Region) -> Iterator[Array]:
        if not region.nbytes:  # it starts where the next tensor does, so it may be asked for late
            return
        with _explained("member", self._name):
            file, self._file = self._file, None
            if file is None or file.tell() > region.position:
                file = _open(self._archive, self._name)
            while file.tell() < region.position and file.read(
                min(CHUNK, region.position - file.tell())
            ):
                continue  # seek would skip the CRC
            for first in range(0, region.nbytes, CHUNK):
                yield np.frombuffer(file.read(min(CHUNK, region.nbytes - first)), region.dtype)
            if file.tell() < self._archive.getinfo(self._name).file_size:
                self._file = file


def _stream(member: _Member, region: Region) -> Stream:
    # A step backwards would inflate the member again from its start.
    order = (member.position << 64) + region.position
    chunks = partial(member.chunks, region)
    return Stream(region.dtype, region.shape, chunks, region.column_major, order)


def write(value: Any, metadata: Metadata, immutable: bool) -> Encoded:
    arrays, texts = flatten(value, metadata)
    for name, member in arrays.items():
        npy.header_of(member, "npz", name)
    comment = json.dumps(texts).encode() if texts else b""
    if len(comment) > 65535 or any("\0" in name or len(name) > 16000 for name in arrays):
        raise UnsupportedType("an .npz cannot hold these keys, values or metadata; use safetensors")

    def segments() -> Iterator[Segment]:
        sink = Sink()
        with zipfile.ZipFile(sink, "w") as archive:
            archive.comment = comment
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    for chunk in npy.write(array, {}, immutable).chunks:
                        # The checksum and the file must see the same bytes of a mutable tensor.
                        member.write(chunk if immutable else bytes(chunk))
                        yield from sink.take()
        yield from sink.take()

    return Encoded(segments(), None)
