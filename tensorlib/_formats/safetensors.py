"""safetensors. The reference library cannot stream, and its NumPy side lacks bfloat16."""

import json
import os
from typing import IO, Any

import msgspec

from .._core import limits
from .._core.dtype import KINDS, Array, kind_of, numpy_dtype
from .._core.errors import InvalidInput, LimitExceeded, UnsupportedType
from .._core.handle import Count
from .._core.layout import checked_shape
from .._core.payload import Region
from .._core.text import format_size, quoted
from .jsontext import unique
from .structure import (
    Encoded,
    Loaded,
    Metadata,
    ReadOptions,
    Segment,
    Unsupported,
    check_length,
    flatten,
    refuse_column,
    unflatten,
)

_NAMES = {kind.safetensors: kind.name for kind in KINDS.values() if kind.safetensors}
_METADATA = "__metadata__"


class _Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: list[Count]
    data_offsets: tuple[Count, Count]


def header_size(head: bytes) -> int:
    length = int.from_bytes(head[:8], "little")
    if length > limits.HEADER_BYTES:
        raise LimitExceeded(
            f"the safetensors header claims {format_size(length)}, over the limit of "
            f"{format_size(limits.HEADER_BYTES)}"
        )
    return 8 + length


def describe(
    head: bytes, size: int | None, fd: int = -1
) -> tuple[dict[str, Region | Unsupported], dict[str, str]]:
    """The tensors and metadata of a file that begins with ``head``."""
    start = header_size(head)
    if len(head) < start:
        raise InvalidInput("the safetensors file is truncated within its header")
    try:
        header = json.loads(head[8:start].decode(), object_pairs_hook=unique)
        if not isinstance(header, dict):
            raise ValueError("it is not a JSON object")
        texts = msgspec.convert(header.pop(_METADATA, None) or {}, dict[str, str])
        entries = msgspec.convert(header, dict[str, _Entry])
        del header
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InvalidInput(f"the safetensors header is malformed: {quoted(str(error))}") from None
    regions = {name: _region(name, entry, start, fd) for name, entry in entries.items()}
    end = start
    for name, region in sorted(
        regions.items(), key=lambda item: (item[1].position, item[1].nbytes)
    ):
        if region.position != end:
            raise InvalidInput(
                f"the safetensors file is inconsistent: {quoted(name)} overlaps the tensor before "
                "it, or leaves a hole"
            )
        end += region.nbytes
    check_length("the safetensors file", end, size)
    return regions, texts


def describe_file(fd: int) -> tuple[dict[str, Region | Unsupported], dict[str, str]]:
    return describe(os.pread(fd, header_size(os.pread(fd, 8, 0)), 0), os.fstat(fd).st_size, fd)


def read(file: IO[bytes], options: ReadOptions) -> Loaded:
    return unflatten(*describe_file(file.fileno()), options.columns)


def write(value: Any, metadata: Metadata, immutable: bool) -> Encoded:
    return encode(*flatten(value, metadata))


def _region(name: str, entry: _Entry, start: int, fd: int) -> Region | Unsupported:
    first, end = entry.data_offsets
    if entry.dtype not in _NAMES:
        reason = f"{quoted(name)} has the dtype {quoted(entry.dtype)}, which is not supported"
        return Unsupported(f"{reason}; store it as U8", start + first, max(0, end - first))
    dtype = numpy_dtype(_NAMES[entry.dtype])
    region = Region(dtype, checked_shape(entry.shape), start + first, False, fd)
    if region.nbytes != end - first:
        raise InvalidInput(
            f"the safetensors file is inconsistent: {quoted(name)} of shape {region.shape} needs "
            f"{region.nbytes} bytes, and its offsets give it {end - first}"
        )
    return region


def encode(arrays: dict[str, Array], texts: dict[str, str]) -> Encoded:
    if _METADATA in arrays:
        raise InvalidInput(f"safetensors reserves the name {_METADATA}; rename that member")
    for name, member in arrays.items():
        refuse_column(member, "safetensors", name)
    header: dict[str, Any] = dict.fromkeys(arrays)
    widest_first = sorted(arrays, key=lambda name: -arrays[name].itemsize)  # keeps all aligned
    end = 0
    for name in widest_first:
        array = arrays[name]
        dtype = kind_of(array.dtype).safetensors
        if dtype is None:
            raise UnsupportedType(
                f"safetensors cannot hold {array.dtype}, the dtype of {quoted(name)}; convert it, "
                "or use another format"
            )
        header[name] = _Entry(dtype, list(array.shape), (end, end + array.nbytes))
        end += array.nbytes
    text = msgspec.json.encode({_METADATA: texts, **header} if texts else header)
    padding = b" " * (-len(text) % 8)
    length = len(text) + len(padding)
    segments: list[Segment] = [length.to_bytes(8, "little"), text, padding]
    return Encoded(iter(segments + [arrays[name] for name in widest_first]), 8 + length + end)
