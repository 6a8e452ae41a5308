"""Describing objects and views of them, from their headers alone."""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from tensorlib._core import nodes
from tensorlib._core.directory import object_file
from tensorlib._core.errors import Damaged
from tensorlib._core.handle import Handle, narrow
from tensorlib._core.limits import KIB
from tensorlib._core.manifest import (
    Manifest,
    decode_metadata,
    dotted,
)
from tensorlib._core.nodes import TensorNode, ValueNode
from tensorlib._core.objectfile import (
    EVICTABLE,
    MUTABLE,
    Header,
    handle_of,
    read_header,
    read_manifest_size,
)
from tensorlib._formats.jsontext import plain

from ..store.engine import Engine, Record

# The event loop handles a header within both bounds in a few milliseconds.
_QUICK_BYTES = 16 * KIB
_QUICK_NODES = 300

_encode = msgspec.json.Encoder().encode


class View(NamedTuple):
    """What a request wants of an object, and what its handle needs besides."""

    store: str
    origin: str | None
    member: str | None = None
    slice: str | None = None


class Selection(NamedTuple):
    """The tensor's view or the bundle that a request names."""

    header: Header
    handle: Handle
    node: nodes.Selected


def view_of(engine: Engine, member: str | None = None, index: str | None = None) -> View:
    return View(engine.path, engine.settings.advertise, member, index)


def header_in(fd: int, size: int) -> Header:
    header = read_header(fd, size)
    if header is None:
        raise Damaged("the object's header was erased; put it again")
    return header


def quick_header(engine: Engine, record: Record) -> Header | None:
    """An object's header; None if it is too large for the event loop."""
    fd = engine.open_as_is(record)
    try:
        if read_manifest_size(fd) > _QUICK_BYTES:
            return None
        header = header_in(fd, record.size)
    finally:
        os.close(fd)
    return header if len(header.manifest) <= _QUICK_NODES or _is_small(header.decode()) else None


def _is_small(manifest: Manifest) -> bool:
    level, count = [manifest.tree], 0
    while level and (count := count + len(level)) <= _QUICK_NODES:
        nested = (node for node in level if type(node) in (dict, list))
        level = [
            item for node in nested for item in (node.values() if type(node) is dict else node)
        ]
    return not level


def select(header: Header, view: View, manifest: Manifest | None = None) -> Selection:
    whole = handle_of(view.store, header, view.origin)
    node = nodes.select(manifest or header.decode(), whole.name, view.member, view.slice, "member=")
    return Selection(header, narrow(whole, node.place), node)


def summary(chosen: Selection) -> dict[str, Any]:
    header, handle, node = chosen
    tensor = node if isinstance(node, TensorNode) else None
    return {
        "name": handle.name,
        "version": header.version,
        "kind": "tensor" if tensor else "bundle",
        "dtype": tensor and tensor.entry.dtype,
        "shape": tensor and tensor.layout.shape,
        "nbytes": node.nbytes,
        "handle": str(handle),
        "created": header.created,
        "expires": header.expires or None,
        "evictable": bool(header.flags & EVICTABLE),
        "mutable": bool(header.flags & MUTABLE),
    }


def _placement(header: Header, tensor: TensorNode) -> dict[str, Any]:
    entry, layout = tensor.entry, tensor.layout
    itemsize = entry.itemsize
    return {
        "order": layout.order,
        "byte_offset": header.data_start + entry.offset + layout.offset * itemsize,
        "byte_strides": [stride * itemsize for stride in layout.strides],
    }


def descriptor(chosen: Selection) -> Iterator[bytes]:
    """The JSON in pieces: a bundle's can be many times the size of its header."""
    header, handle, node = chosen
    body = summary(chosen)
    body["metadata"] = decode_metadata(node.manifest.metadata)
    body["store"], body["file"] = handle.store, object_file(header.id)
    if isinstance(node, TensorNode):
        yield _encode(body | _placement(header, node) | {"members": None, "values": None})
        return
    unplaced = {"order": None, "byte_offset": None, "byte_strides": None}
    yield _encode(body | unplaced)[:-1] + b',"members":['
    separator, has_values = b"", False
    for member in node.walk():
        if not isinstance(member, TensorNode):
            has_values = True
            continue
        facts = {"name": dotted(member.path), "dtype": member.entry.dtype}
        sizes = {"shape": member.entry.shape, "nbytes": member.entry.nbytes}
        yield separator + _encode(facts | sizes | _placement(header, member))
        separator = b","
    yield b'],"values":{'
    separator = b""
    for member in node.walk() if has_values else ():
        if isinstance(member, ValueNode):
            yield separator + _encode({dotted(member.path): plain(member.value)})[1:-1]
            separator = b","
    yield b"}}"
