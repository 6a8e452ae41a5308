"""What the routes make of a stored object: headers, and the segments of a body.

Each of these runs on the event loop if the work is light, and else in a helper process. It raises
before it returns, as a reply that has begun cannot be refused.
"""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import TypeAlias
from urllib.parse import quote

import msgspec

from tensorlib._core.errors import InvalidInput
from tensorlib._core.mapped import MappedObject
from tensorlib._core.nodes import TensorNode
from tensorlib._core.objectfile import MUTABLE
from tensorlib._core.parts import Wanted
from tensorlib._core.text import quoted
from tensorlib._formats import files
from tensorlib._formats.registry import FORMATS
from tensorlib._formats.structure import Segment

from ..peers import frame as frames
from ..peers import sending
from . import descriptors, sampling, schemas
from .descriptors import View, select

Content: TypeAlias = tuple[dict[str, str], Iterable[Segment]]
Producer: TypeAlias = Callable[..., Content]  # takes a MappedObject first


def _headers(stored: MappedObject, media_type: str) -> dict[str, str]:
    return {"ETag": f'"{stored.version}"', "Content-Type": media_type}


def values(stored: MappedObject, view: View, format: str | None) -> Content:
    node = select(stored.header, view, stored.manifest)
    kind = format or ("npy" if isinstance(node, TensorNode) else "safetensors")
    headers = _headers(stored, FORMATS[kind].media_type)
    file_name = quote(f"{(stored.name or '').rpartition('/')[2]}.{kind}", safe="")
    headers["Content-Disposition"] = f"attachment; filename*=UTF-8''{file_name}"
    if isinstance(node, TensorNode):
        headers["Tensorlib-Dtype"] = node.entry.dtype
        headers["Tensorlib-Shape"] = ",".join(map(str, node.layout.shape))
    metadata = {} if kind in ("npy", "raw", "json") else stored.metadata
    immutable = not stored.header.flags & MUTABLE
    encoded = files.encode(stored.numpy(node), metadata, kind, immutable=immutable)
    if encoded.size is not None:
        headers["Content-Length"] = str(encoded.size)
    return headers, encoded.segments


def descriptor(stored: MappedObject, view: View) -> Content:
    node = select(stored.header, view, stored.manifest)
    pieces = descriptors.descriptor(stored.header, view, node)
    return _headers(stored, "application/json"), chain([next(pieces)], pieces)


def preview(stored: MappedObject, view: View, side: int) -> Content:
    node = select(stored.header, view, stored.manifest)
    if not isinstance(node, TensorNode):
        raise InvalidInput(f"{quoted(stored.name)} is a bundle; choose a tensor with member=")
    array = stored.numpy(node)
    facts = stored.name or "", stored.header.version, node.path, node.entry.dtype, array.shape
    text = msgspec.json.encode(schemas.Preview(*facts, *sampling.preview(array, side)))
    return {"Content-Type": "application/json", "Content-Length": str(len(text))}, [text]


def frame(stored: MappedObject, wanted: Wanted | None) -> Content:
    """All of a frame but the checksum of its data, which the route adds as the data passes."""
    head, manifest, data = sending.contents(stored, wanted)
    lead, size = frames.encode_head(head, manifest)
    return {"Content-Type": frames.MEDIA_TYPE, "Content-Length": str(size)}, chain(lead, data)
