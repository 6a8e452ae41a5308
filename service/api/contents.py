"""What the routes make of a stored object: headers, and the segments of a body.

Each of these runs on the event loop if the work is light, and else in a helper process. It raises
before it returns, as a reply that has begun cannot be refused.
"""

import os
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any, TypeAlias
from urllib.parse import quote

import msgspec

from tensorlib._core.errors import InvalidInput
from tensorlib._core.handle import Handle
from tensorlib._core.manifest import members
from tensorlib._core.objectfile import MUTABLE
from tensorlib._core.text import quoted
from tensorlib._formats import files
from tensorlib._formats.structure import Segment
from tensorlib._stored import Stored

from ..peers import frame as frames
from ..peers import sending
from . import descriptors, sampling, schemas
from .descriptors import View, header_in, select

Content: TypeAlias = tuple[dict[str, str], Iterable[Segment]]
Producer: TypeAlias = Callable[..., Content]  # takes a Stored first

MEDIA_TYPES = dict.fromkeys(files.FORMATS, "application/octet-stream") | {
    "json": "application/json",
    "npz": "application/zip",
    "arrow": "application/vnd.apache.arrow.file",
    "arrows": "application/vnd.apache.arrow.stream",
    "parquet": "application/vnd.apache.parquet",
}


def _headers(stored: Stored, media_type: str) -> dict[str, str]:
    return {"ETag": f'"{stored.version}"', "Content-Type": media_type}


def values(stored: Stored, view: View, format: str | None) -> Content:
    chosen = select(stored.header, view, stored.manifest)
    value = stored.select(chosen.handle)
    kind = format or ("npy" if chosen.entry else "safetensors")
    headers = _headers(stored, MEDIA_TYPES[kind])
    file_name = quote(f"{(stored.name or '').rpartition('/')[2]}.{kind}", safe="")
    headers["Content-Disposition"] = f"attachment; filename*=UTF-8''{file_name}"
    if chosen.entry:
        headers["Tensorlib-Dtype"] = chosen.entry.dtype
        headers["Tensorlib-Shape"] = ",".join(map(str, value.shape))
    metadata = {} if kind in ("npy", "raw", "json") else value.metadata
    immutable = not stored.header.flags & MUTABLE
    encoded = files.encode(value, metadata, kind, immutable=immutable)
    if encoded.size is not None:
        headers["Content-Length"] = str(encoded.size)
    return headers, encoded.segments


def descriptor(stored: Stored, view: View) -> Content:
    pieces = descriptors.descriptor(select(stored.header, view, stored.manifest))
    return _headers(stored, "application/json"), chain([next(pieces)], pieces)


def preview(stored: Stored, view: View, side: int) -> Content:
    chosen = select(stored.header, view, stored.manifest)
    if chosen.entry is None:
        raise InvalidInput(f"{quoted(stored.name)} is a bundle; choose a tensor with member=")
    tensor = stored.select(chosen.handle)
    keys = next(path for path, at in members(chosen.manifest.tree) if at == tensor._member)
    facts = stored.name or "", stored.header.version, keys, chosen.entry.dtype, tensor.shape
    text = msgspec.json.encode(schemas.Preview(*facts, *sampling.preview(tensor.numpy(), side)))
    return {"Content-Type": "application/json", "Content-Length": str(len(text))}, [text]


def frame(stored: Stored, wanted: Handle | None) -> Content:
    """All of a frame but the checksum of its data, which the route adds as the data passes."""
    head, manifest, data = sending.contents(stored, wanted)
    lead, size = frames.encode_head(head, manifest)
    return {"Content-Type": frames.MEDIA_TYPE, "Content-Length": str(size)}, [*lead, data]


def summary(fd: int, view: View) -> dict[str, Any]:
    """For a listing. The file may be a stub, so it is not mapped."""
    return descriptors.summary(select(header_in(fd, os.fstat(fd).st_size), view))
