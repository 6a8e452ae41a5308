"""What the routes make of a stored object: headers, and the segments of a body.

Each of these runs on the event loop if the work is light, and else in a helper process. It raises
before it returns, as a reply that has begun cannot be refused.
"""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import quote

import msgspec

from tensorlib._core import nodes
from tensorlib._core.dtype import Array
from tensorlib._core.errors import InvalidInput, LimitExceeded, UnsupportedType
from tensorlib._core.manifest import dotted
from tensorlib._core.mapped import MappedObject
from tensorlib._core.nodes import BundleNode, ColumnNode, TensorNode
from tensorlib._core.objectfile import MUTABLE
from tensorlib._core.parts import Wanted
from tensorlib._core.selection import Part, all_rows, checked_row_count, values_of, values_of_all
from tensorlib._core.tables import indexed
from tensorlib._core.text import quoted
from tensorlib._formats import files
from tensorlib._formats.registry import FORMATS, WITH_INDEX
from tensorlib._formats.structure import Encoded, Segment

from ..peers import frame as frames
from ..peers import sending
from . import descriptors, sampling, selections
from .descriptors import View, choose, select
from .gathering import Opened, Taken, read_sparse
from .grid import grid
from .ranges import cut
from .schemas import Preview

Content: TypeAlias = tuple[dict[str, str], Iterable[Segment]]
Producer: TypeAlias = Callable[..., Content]  # takes an `Opened` first, or several

# These are a header and then the values as they are, so their work does not grow with the data.
PLAIN = ("npy", "raw", "safetensors")


class Drawing(NamedTuple):
    """How a preview is made. ``queries.Preview`` explains the fields."""

    side: int
    rows: int | None
    start: int
    exact: bool | None


def _headers(stored: MappedObject, media_type: str) -> dict[str, str]:
    return {"ETag": f'"{stored.version}"', "Content-Type": media_type}


def _default_format(parts: list[tuple[Opened, Part]], keys: list[str] | None) -> str:
    """The plainest one that holds all of it, whichever rows are wanted."""
    for at, (stored, part) in enumerate(parts):
        has_tables = stored.manifest.tables and isinstance(part.node, BundleNode)
        for path in indexed(all_rows(stored, part, True)) if has_tables else ():
            if path := (keys[at], *path) if keys else path:
                raise UnsupportedType(
                    f"{quoted(dotted(path))} is a table with an index, which no format keeps "
                    "within a bundle; get it alone, or give format= to do without the index"
                )
            return "arrow"
    node = parts[0][1].node
    members = (each for _, part in parts for each in part.node.members())
    columns = [each for each in members if isinstance(each, ColumnNode)]
    is_bundle = keys or isinstance(node, BundleNode)
    if not columns:
        return "safetensors" if is_bundle else "npy"
    if all(column.spec.descr for column in columns):
        return "npz" if is_bundle else "npy"
    return "json" if keys or nodes.row_count(node) is None else "arrow"


def _values(parts: list[tuple[Opened, Part]], kind: str, is_whole: bool = True) -> list[Any]:
    objects = [stored for stored, _ in parts]

    def take(source: Array, rows: Array) -> Array:
        if is_whole and (found := read_sparse(objects, source, rows)) is not None:
            return found
        return Taken.of(source, rows) if kind in PLAIN else source[rows]

    return values_of_all(parts, kind in WITH_INDEX, take)


def _file(name: str, kind: str, encoded: Encoded, span: slice | None = None) -> Content:
    """The reply for a whole file, or for a span of its bytes if the format allows that."""
    disposition = f"attachment; filename*=UTF-8''{quote(f'{name}.{kind}', safe='')}"
    headers = {"Content-Type": FORMATS[kind].media_type, "Content-Disposition": disposition}
    if (size := encoded.size) is None:
        return headers, encoded.segments
    start, stop, _ = (span or slice(None)).indices(size)
    if span and (size or span.start >= 0):  # the end of an empty file is all of it
        sent = f"{start}-{stop - 1}" if start < stop else "*"
        headers["Content-Range"] = f"bytes {sent}/{size}"
    headers["Content-Length"] = str(max(stop - start, 0))
    return headers, cut(encoded.segments, start, stop)


def values(stored: Opened, view: View, format: str | None, span: slice | None = None) -> Content:
    part = choose(stored.header, view, stored.manifest)
    kind = format or _default_format([(stored, part)], None)
    (value,) = _values([(stored, part)], kind, span is None)
    metadata = {} if kind in ("npy", "raw", "json") else stored.metadata
    encoded = files.encode(value, metadata, kind, immutable=not stored.header.flags & MUTABLE)
    name = (stored.name or stored.header.id).rpartition("/")[2]
    headers, segments = _file(name, kind, encoded, span)
    headers["ETag"] = f'"{stored.version}"'
    if kind in PLAIN:
        headers["Accept-Ranges"] = "bytes"
    if isinstance(part.node, TensorNode):
        headers["Tensorlib-Dtype"] = part.node.entry.dtype
        headers["Tensorlib-Shape"] = ",".join(map(str, value.shape))
    return headers, segments


def queried(*given: Any) -> Content:
    """Takes an object for each selection, then the query or its file, and then the format."""
    *objects, asked, format = given
    asked = selections.parse_file(asked) if isinstance(asked, int) else asked
    if not isinstance(asked, list):
        headers, segments = values(objects[0], selections.view_in(asked), format)
        headers.pop("Accept-Ranges", None)  # only a GET has them
        return headers, segments
    views, keys = map(selections.view_in, asked), list(map(selections.key_of, asked))
    parts = [(o, choose(o.header, v, o.manifest)) for o, v in zip(objects, views, strict=True)]
    kind = format or _default_format(parts, keys)
    bundle = dict(zip(keys, _values(parts, kind), strict=True))
    immutable = not any(each.header.flags & MUTABLE for each in objects)
    headers, segments = _file("query", kind, files.encode(bundle, {}, kind, immutable=immutable))
    headers["Tensorlib-Versions"] = ",".join(str(each.version) for each in objects)
    return headers, segments


def descriptor(stored: MappedObject, view: View) -> Content:
    node = select(stored.header, view, stored.manifest)
    pieces = descriptors.descriptor(stored.header, view, node)
    return _headers(stored, "application/json"), chain([next(pieces)], pieces)


def preview_of(stored: MappedObject, view: View, drawing: Drawing) -> Preview:
    side, page_rows, start, exact = drawing
    part = choose(stored.header, view, stored.manifest)
    node, rows, _ = part
    facts = stored.name or "", stored.header.version, node.path
    if isinstance(node, TensorNode):
        if start:
            raise InvalidInput("the preview of a tensor has no pages; use slice= and not start=")
        array = values_of(stored, part)
        if exact and array.nbytes > max(sampling.EXACT_BYTES, stored.memory.size):
            raise LimitExceeded("this broadcast view is too large to read whole; take a slice")
        drawn = sampling.preview(array, side, exact)
        found = Preview(*facts, node.entry.dtype, array.shape, *drawn)
    else:
        count = checked_row_count(node, stored.name, "member=")
        page = grid(stored, node, range(count) if rows is None else rows, start, page_rows or side)
        dtype = node.dtype if isinstance(node, ColumnNode) else "table"
        found = Preview(*facts, dtype, (page.count,), None, None, page)
    return found


def preview(stored: MappedObject, view: View, drawing: Drawing) -> Content:
    return as_json(preview_of(stored, view, drawing))


def as_json(found: msgspec.Struct) -> Content:
    text = msgspec.json.encode(found)
    return {"Content-Type": "application/json", "Content-Length": str(len(text))}, [text]


def frame(stored: MappedObject, wanted: Wanted | None) -> Content:
    """All of a frame but the checksum of its data, which the route adds as the data passes."""
    head, manifest, data = sending.contents(stored, wanted)
    lead, size = frames.encode_head(head, manifest)
    return {"Content-Type": frames.MEDIA_TYPE, "Content-Length": str(size)}, chain(lead, data)
