"""Describing objects and views of them, from their headers alone."""

from typing import Any, NamedTuple

import msgspec

from tensorlib._bundle import tensor_bytes
from tensorlib._errors import InvalidInput, NotFound, TensorlibError
from tensorlib._formats.jsontext import plain
from tensorlib._handle import Handle
from tensorlib._index import parse_index
from tensorlib._layout import Layout
from tensorlib._limits import KIB
from tensorlib._manifest import (
    Entry,
    Manifest,
    Path,
    decode_metadata,
    descend,
    dotted,
    leaves,
    unpack_tree,
)
from tensorlib._shm.objectfile import EVICTABLE, MUTABLE, Header
from tensorlib._shm.stored import handle_of, with_view
from tensorlib._text import quoted

from ..store.engine import Engine
from ..store.record import Record


class Selection(NamedTuple):
    """A tensor's view, with its entry and layout, or else a bundle."""

    header: Header
    manifest: Manifest
    handle: Handle
    entry: Entry | None = None
    layout: Layout | None = None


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


def select(
    engine: Engine, header: Header, member: str | None = None, index: str | None = None
) -> Selection:
    manifest = header.decode()
    whole = handle_of(engine.files.path, header, engine.settings.advertise)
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


def expose(engine: Engine, record: Record) -> Header:
    """The header of an object whose path is about to go out."""
    # Whoever opens that path will not check what is in the file, so it must never change.
    record.reusable = False
    return engine.header(record)


def is_quick(header: Header) -> bool:
    """Whether describing it is brief enough for the event loop."""
    return len(header.manifest) <= 16 * KIB


def encoded_descriptor(
    engine: Engine, header: Header, member: str | None = None, index: str | None = None
) -> bytes:
    return msgspec.json.encode(_descriptor(select(engine, header, member, index)))


def _descriptor(chosen: Selection) -> dict[str, Any]:
    header, manifest, handle, entry, layout = chosen
    body = summary(chosen)
    body["metadata"] = decode_metadata(manifest.metadata)
    body["store"], body["file"] = handle.store, f"objects/{header.id}"
    if entry and layout:
        return body | _placement(header, entry, layout) | {"members": None, "values": None}
    members, values = [], {}
    for path, node in leaves(descend(manifest.tree, handle._path), handle._path):
        if type(node) is int:
            entry = manifest.entries[node]
            facts = {"dtype": entry.dtype, "shape": entry.shape, "nbytes": entry.nbytes}
            members.append({"name": dotted(path)} | facts | _placement(header, entry, entry.layout))
        else:
            values[dotted(path)] = plain(unpack_tree(node, int))
    unplaced = {"order": None, "byte_offset": None, "byte_strides": None}
    return body | unplaced | {"members": members, "values": values}
