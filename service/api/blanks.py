"""Laying out and describing a draft. Each is a job for a helper process if its input is long."""

import os
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from tensorlib._core.blank import regions_of, with_metadata, with_room
from tensorlib._core.errors import InvalidInput, LimitExceeded
from tensorlib._core.fill import write_all
from tensorlib._core.index import Shape
from tensorlib._core.layout import Layout, Order
from tensorlib._core.nodes import TensorNode, root
from tensorlib._core.objectfile import Header, handle_of, read_draft
from tensorlib._core.payload import Payload
from tensorlib._core.selection import namer
from tensorlib._formats import files

from .descriptors import member_of, placement
from .documents import Blank, NewDraft, Sealing
from .schemas import Member


class DraftDescriptor(Struct):
    """The fields that a `Descriptor` has too mean the same here."""

    id: str
    name: str
    kind: Literal["tensor", "bundle"]
    idle: Annotated[float, Meta(description="Seconds after which it expires, if it is not used")]
    handle: Annotated[str, Meta(description="For tensorlib.attach, which gives a writable value")]
    store: str
    file: Annotated[str, Meta(description="Relative to the store. Never truncate it")]
    nbytes: int
    dtype: str | None = None
    shape: Shape | None = None
    order: Order | None = None
    byte_offset: int | None = None
    byte_strides: list[int] | None = None
    members: list[Member] | None = None


def _shapes(blank: Blank) -> Any:
    """As `Store.create` takes them."""
    if blank.members is not None and (blank.shape, blank.dtype, blank.order) == (None,) * 3:
        return {key: _shapes(member) for key, member in blank.members.items()}
    if blank.members is not None or blank.shape is None or blank.dtype is None:
        raise InvalidInput('give a tensor a "shape" and a "dtype", and a bundle only "members"')
    is_column_major = blank.order == "column-major"
    return Layout.column_major(blank.shape) if is_column_major else blank.shape, blank.dtype


def plan(draft: NewDraft) -> tuple[str, Payload, float]:
    shapes = _shapes(draft)
    regions = regions_of(shapes, None) if isinstance(shapes, dict) else regions_of(*shapes)
    payload = with_room(files.payload_of((regions, {}), draft.metadata))
    return draft.name, payload._replace(parts=[]), draft.idle


def _header(fd: int, oid: str = "") -> Header:
    return read_draft(fd, oid, os.fstat(fd).st_size)


def describe(fd: int, oid: str, idle: float, store: str, file: str) -> bytes:
    node = root((header := _header(fd, oid)).decode())
    facts = idle, str(handle_of(store, header, None)), store, file, node.nbytes
    found = DraftDescriptor(oid, header.name.decode(), "bundle", *facts)
    if isinstance(node, TensorNode):
        found.kind, found.dtype, found.shape = "tensor", node.entry.dtype, node.entry.shape
        found.order, found.byte_offset, found.byte_strides = placement(header, node)
    else:
        tensors = (each for each in node.walk() if isinstance(each, TensorNode))
        name_of = namer(root(header.decode()))
        found.members = [member_of(header, each, name_of(each.path), file) for each in tensors]
    return msgspec.json.encode(found)


def add_metadata(fd: int, sealing: Sealing) -> bytes:
    """Gives the bytes that it has overwritten at the start of the file."""
    header = _header(fd)
    front = with_metadata(header, sealing.metadata)
    # There is less room than at first if an earlier seal was cut off after this step.
    offsets = (entry.offset for entry in header.decode().entries)
    end = header.data_start + min(offsets, default=header.data_size)
    if any(front[end:]):
        raise LimitExceeded("the draft has no room for that metadata; PATCH it after the seal")
    old = os.pread(fd, end, 0)
    write_all(fd, front[:end], 0)
    return old
