"""What the routes make of a stored object: headers, and the segments of a body.

Each of these runs on the event loop if the work is light, and else in a helper process. It raises
before it returns, as a reply that has begun cannot be refused.
"""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import TypeAlias
from urllib.parse import quote

import msgspec

from tensorlib._core import nodes
from tensorlib._core.errors import InvalidInput
from tensorlib._core.mapped import MappedObject
from tensorlib._core.nodes import BundleNode, ColumnNode, Selected, TensorNode
from tensorlib._core.objectfile import MUTABLE
from tensorlib._core.parts import Wanted
from tensorlib._core.selection import checked_row_count, values_of
from tensorlib._formats import files
from tensorlib._formats.registry import FORMATS
from tensorlib._formats.structure import Segment

from ..peers import frame as frames
from ..peers import sending
from . import descriptors, sampling
from .descriptors import View, choose, select
from .grid import grid
from .schemas import Preview

Content: TypeAlias = tuple[dict[str, str], Iterable[Segment]]
Producer: TypeAlias = Callable[..., Content]  # takes a MappedObject first


def _headers(stored: MappedObject, media_type: str) -> dict[str, str]:
    return {"ETag": f'"{stored.version}"', "Content-Type": media_type}


def _default_format(node: Selected) -> str:
    """The plainest one that holds all of it, whichever rows are wanted."""
    columns = [each for each in node.members() if isinstance(each, ColumnNode)]
    if not columns:
        return "safetensors" if isinstance(node, BundleNode) else "npy"
    if all(column.spec.descr for column in columns):
        return "npz" if isinstance(node, BundleNode) else "npy"
    return "json" if nodes.row_count(node) is None else "arrow"


def values(stored: MappedObject, view: View, format: str | None) -> Content:
    part = choose(stored.header, view, stored.manifest)
    kind = format or _default_format(part.node)
    value = values_of(stored, part, with_index=kind in ("arrow", "arrows", "parquet"))
    headers = _headers(stored, FORMATS[kind].media_type)
    file_name = quote(f"{(stored.name or '').rpartition('/')[2]}.{kind}", safe="")
    headers["Content-Disposition"] = f"attachment; filename*=UTF-8''{file_name}"
    if isinstance(part.node, TensorNode):
        headers["Tensorlib-Dtype"] = part.node.entry.dtype
        headers["Tensorlib-Shape"] = ",".join(map(str, value.shape))
    metadata = {} if kind in ("npy", "raw", "json") else stored.metadata
    immutable = not stored.header.flags & MUTABLE
    encoded = files.encode(value, metadata, kind, immutable=immutable)
    if encoded.size is not None:
        headers["Content-Length"] = str(encoded.size)
    return headers, encoded.segments


def descriptor(stored: MappedObject, view: View) -> Content:
    node = select(stored.header, view, stored.manifest)
    pieces = descriptors.descriptor(stored.header, view, node)
    return _headers(stored, "application/json"), chain([next(pieces)], pieces)


def preview(stored: MappedObject, view: View, side: int, start: int) -> Content:
    part = choose(stored.header, view, stored.manifest)
    node, rows = part
    facts = stored.name or "", stored.header.version, node.path
    if isinstance(node, TensorNode):
        if start:
            raise InvalidInput("the preview of a tensor has no pages; use slice= and not start=")
        array = values_of(stored, part)
        found = Preview(*facts, node.entry.dtype, array.shape, *sampling.preview(array, side))
    else:
        count = checked_row_count(node, stored.name, "member=")
        page = grid(stored, node, range(count) if rows is None else rows, start, side)
        dtype = node.dtype if isinstance(node, ColumnNode) else "table"
        found = Preview(*facts, dtype, (page.count,), None, None, page)
    text = msgspec.json.encode(found)
    return {"Content-Type": "application/json", "Content-Length": str(len(text))}, [text]


def frame(stored: MappedObject, wanted: Wanted | None) -> Content:
    """All of a frame but the checksum of its data, which the route adds as the data passes."""
    head, manifest, data = sending.contents(stored, wanted)
    lead, size = frames.encode_head(head, manifest)
    return {"Content-Type": frames.MEDIA_TYPE, "Content-Length": str(size)}, chain(lead, data)
