"""What the routes make of a channel's message, on the event loop or in a helper process."""

import os
from typing import Annotated, Any

from msgspec import Meta, Struct

from tensorlib._core import limits
from tensorlib._core.errors import Damaged
from tensorlib._core.manifest import format_of
from tensorlib._core.nodes import TensorNode, row_count
from tensorlib._core.objectfile import Header
from tensorlib._core.ring import FILE_HEADER_BYTES
from tensorlib._core.selection import namer

from . import contents
from .descriptors import View, choose
from .gathering import Opened
from .schemas import Preview

_LISTED_MEMBERS = 100


class MessagePreview(Struct):
    number: Annotated[int, Meta(description="Counted from 1; pass as `newer_than`")]
    metadata: dict[str, Any]
    members: Annotated[list[str], Meta(description="A bundle's first 100; pass one as `member`")]
    preview: Annotated[
        Preview | None, Meta(description="Null for what is no tensor, column or table")
    ]


def header_of(
    fd: int, name: str, number: int, data_size: int, manifest_size: int, manifest: bytes | None
) -> Header:
    end = FILE_HEADER_BYTES + data_size
    beside = manifest_size if manifest is None else 0
    if manifest_size > limits.HEADER_BYTES or os.fstat(fd).st_size < end + beside:
        raise Damaged("the channel's newest message is larger than its file; send another")
    manifest = os.pread(fd, manifest_size, end) if manifest is None else manifest
    return Header("", number, name.encode(), manifest, data_size, 0.0)


def produce(
    fd: int, store: str, facts: tuple[Any, ...], producer: contents.Producer, *args: Any
) -> contents.Content:
    """``facts`` are for ``header_of``."""
    stored = Opened(store, fd, header_of(fd, *facts))
    stored.start, stored.header.format = FILE_HEADER_BYTES, format_of(stored.manifest.tree)
    return producer(stored, *args)


def preview(stored: Opened, view: View, drawing: contents.Drawing) -> contents.Content:
    whole, node = (choose(stored.header, v, stored.manifest).node for v in (View("", None), view))
    members = zip(whole.members(), range(_LISTED_MEMBERS), strict=False)
    name_of = namer(whole)
    names = [name_of(each.path) for each, _ in members if each.path]
    found = MessagePreview(stored.header.version, stored.metadata, names, None)
    if isinstance(node, TensorNode) or row_count(node) is not None:
        found.preview = contents.preview_of(stored, view, drawing)
    return contents.as_json(found)
