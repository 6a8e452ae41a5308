"""Describing objects and views of them, from their headers alone."""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from tensorlib._bundle import tensor_bytes
from tensorlib._core.directory import object_file
from tensorlib._core.errors import Damaged, InvalidInput, NotFound, TensorlibError
from tensorlib._core.handle import Handle
from tensorlib._core.index import parse_index
from tensorlib._core.layout import Layout
from tensorlib._core.limits import KIB
from tensorlib._core.manifest import (
    Entry,
    Manifest,
    Path,
    decode_metadata,
    descend,
    dotted,
    leaves,
    unpack_tree,
)
from tensorlib._core.objectfile import EVICTABLE, MUTABLE, Header, read_header, read_manifest_size
from tensorlib._core.text import quoted
from tensorlib._formats.jsontext import plain
from tensorlib._stored import handle_of, with_view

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
    """A tensor's view, with its entry and layout, or else a bundle."""

    header: Header
    manifest: Manifest
    handle: Handle
    entry: Entry | None = None
    layout: Layout | None = None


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


def _path_to(node: Any, member: str) -> Path | None:
    """Keys may hold dots themselves, so each one that fits is tried; an exact one first."""
    if type(node) not in (dict, list):
        return None
    if type(node) is dict and member in node:
        return (member,)
    for key in node if type(node) is dict else range(len(node)):
        if member == str(key):
            return (key,)
        if member.startswith(f"{key}.") and (rest := _path_to(node[key], member[len(f"{key}.") :])):
            return (key, *rest)
    return None


def select(header: Header, view: View, manifest: Manifest | None = None) -> Selection:
    manifest, member, index = manifest or header.decode(), view.member, view.slice
    whole = handle_of(view.store, header, view.origin)
    path = () if member is None else _path_to(manifest.tree, member)
    node = None if path is None else descend(manifest.tree, path)
    if type(node) is int:
        entry = manifest.entries[node]
        layout = _sliced(entry.layout, index) if index else entry.layout
        return Selection(header, manifest, with_view(whole, node, layout, manifest), entry, layout)
    if path is None or type(node) is not dict:
        known = "its descriptor lists them" if manifest.is_bundle else "it is not a bundle"
        raise NotFound(
            f"{quoted(whole.name)} has no tensor or dict named {quoted(member)}; {known}"
        )
    if index:
        raise InvalidInput(
            f"{quoted(whole.name)} is a bundle; choose a tensor to slice with member="
        )
    handle = Handle(whole.store, whole.id, whole.name, whole.version, whole.origin, path)
    return Selection(header, manifest, handle)


def _sliced(layout: Layout, index: str) -> Layout:
    try:
        return layout[parse_index(index)]
    except TensorlibError:
        raise
    except (IndexError, ValueError) as error:
        raise InvalidInput(
            f"cannot take {quoted(index)} of the shape {layout.shape}: {error}"
        ) from None


def summary(chosen: Selection) -> dict[str, Any]:
    header, manifest, handle, entry, layout = chosen
    if entry and layout:
        nbytes = layout.size * entry.itemsize
    else:
        nbytes = tensor_bytes(manifest, descend(manifest.tree, handle._path))
    return {
        "name": handle.name,
        "version": header.version,
        "kind": "tensor" if entry else "bundle",
        "dtype": entry and entry.dtype,
        "shape": layout and layout.shape,
        "nbytes": nbytes,
        "handle": str(handle),
        "created": header.created,
        "expires": header.expires or None,
        "evictable": bool(header.flags & EVICTABLE),
        "mutable": bool(header.flags & MUTABLE),
    }


def _placement(header: Header, entry: Entry, layout: Layout) -> dict[str, Any]:
    itemsize = entry.itemsize
    return {
        "order": layout.order,
        "byte_offset": header.data_start + entry.offset + layout.offset * itemsize,
        "byte_strides": [stride * itemsize for stride in layout.strides],
    }


def descriptor(chosen: Selection) -> Iterator[bytes]:
    """The JSON in pieces: a bundle's can be many times the size of its header."""
    header, manifest, handle, entry, layout = chosen
    body = summary(chosen)
    body["metadata"] = decode_metadata(manifest.metadata)
    body["store"], body["file"] = handle.store, object_file(header.id)
    if entry and layout:
        yield _encode(body | _placement(header, entry, layout) | {"members": None, "values": None})
        return
    unplaced = {"order": None, "byte_offset": None, "byte_strides": None}
    yield _encode(body | unplaced)[:-1] + b',"members":['
    tree, separator, has_values = descend(manifest.tree, handle._path), b"", False
    for path, node in leaves(tree, handle._path):
        if type(node) is not int:
            has_values = True
            continue
        entry = manifest.entries[node]
        facts = {"name": dotted(path), "dtype": entry.dtype}
        sizes = {"shape": entry.shape, "nbytes": entry.nbytes}
        yield separator + _encode(facts | sizes | _placement(header, entry, entry.layout))
        separator = b","
    yield b'],"values":{'
    separator = b""
    for path, node in leaves(tree, handle._path) if has_values else ():
        if type(node) is not int:
            yield separator + _encode({dotted(path): plain(unpack_tree(node, int))})[1:-1]
            separator = b","
    yield b"}}"
