"""Describing objects and views of them, from their headers alone."""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec.json import encode
from msgspec.structs import astuple

from tensorlib._core import nodes
from tensorlib._core.directory import object_file
from tensorlib._core.errors import Damaged
from tensorlib._core.handle import narrow
from tensorlib._core.layout import Order
from tensorlib._core.manifest import Manifest, decode_metadata, dotted
from tensorlib._core.nodes import Selected, TensorNode, ValueNode
from tensorlib._core.objectfile import EVICTABLE, MUTABLE, Header, handle_of, read_header
from tensorlib._formats.jsontext import plain

from .schemas import Descriptor, Member, Summary


class View(NamedTuple):
    """The part of an object that a request wants, and where its handle says that it is."""

    store: str
    origin: str | None
    member: str | None = None
    slice: str | None = None


def header_in(fd: int) -> Header:
    header = read_header(fd, os.fstat(fd).st_size)
    if header is None:
        raise Damaged("the object's header was erased; put it again")
    return header


def select(header: Header, view: View, manifest: Manifest | None = None) -> Selected:
    """The tensor, view or bundle that is wanted. ``manifest`` spares decoding it again."""
    name = header.name.decode(errors="replace")
    return nodes.select(manifest or header.decode(), name, view.member, view.slice, "member=")


def summary(header: Header, view: View, node: Selected) -> Summary:
    handle = narrow(handle_of(view.store, header, view.origin), node.place)
    tensor = node if isinstance(node, TensorNode) else None
    return Summary(
        name=handle.name or "",
        version=header.version,
        kind="tensor" if tensor else "bundle",
        dtype=tensor.entry.dtype if tensor else None,
        shape=tensor.layout.shape if tensor else None,
        nbytes=node.nbytes,
        handle=str(handle),
        created=header.created,
        expires=header.expires or None,
        evictable=bool(header.flags & EVICTABLE),
        mutable=bool(header.flags & MUTABLE),
    )


def summary_of_file(fd: int, view: View) -> Summary:
    """A job for a helper process. The file may be a spilled object's stub, so it is not mapped."""
    header = header_in(fd)
    return summary(header, view, select(header, view))


def _placement(header: Header, tensor: TensorNode) -> tuple[Order, int, list[int]]:
    entry, layout = tensor.entry, tensor.layout
    offset = header.data_start + entry.offset + layout.offset * entry.itemsize
    return layout.order, offset, [stride * entry.itemsize for stride in layout.strides]


def _member(header: Header, tensor: TensorNode) -> Member:
    entry, name = tensor.entry, dotted(tensor.path)
    return Member(name, entry.dtype, entry.shape, entry.nbytes, *_placement(header, tensor))


def descriptor(header: Header, view: View, node: Selected) -> Iterator[bytes]:
    """The JSON in pieces: a bundle's can be many times the size of its header."""
    metadata, file = decode_metadata(node.manifest.metadata), object_file(header.id)
    common: tuple[Any, ...] = *astuple(summary(header, view, node)), metadata, view.store, file
    if isinstance(node, TensorNode):
        yield encode(Descriptor(*common + _placement(header, node) + (None, None)))
        return
    # A bundle has no placement. The last two nulls mark where its members and values go.
    start, middle, end = encode(Descriptor(*common + (None,) * 5)).rsplit(b"null", 2)
    yield start + b"["
    separator, has_values = b"", False
    for member in node.walk():
        if isinstance(member, TensorNode):
            yield separator + encode(_member(header, member))
            separator = b","
        else:
            has_values = True
    yield b"]" + middle + b"{"
    separator = b""
    for member in node.walk() if has_values else ():
        if isinstance(member, ValueNode):
            yield separator + encode({dotted(member.path): plain(member.value)})[1:-1]
            separator = b","
    yield b"}" + end
