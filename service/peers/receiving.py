"""Checking what an origin sent. A helper process does it, except for a small manifest."""

import os

import msgspec

from tensorlib._core import limits
from tensorlib._core.chunks import Checker
from tensorlib._core.columns import ArrowData
from tensorlib._core.directory import Directory
from tensorlib._core.dtype import import_pyarrow
from tensorlib._core.errors import Damaged, InvalidInput
from tensorlib._core.fill import write_frame
from tensorlib._core.handle import place_of
from tensorlib._core.linking import place_in_file
from tensorlib._core.manifest import Manifest, decode_manifest, decode_metadata, format_of
from tensorlib._core.mapped import MappedObject
from tensorlib._core.nodes import ColumnNode, PackedNode, TensorNode, node_of, root
from tensorlib._core.objectfile import LINK, read_draft
from tensorlib._core.parts import Wanted
from tensorlib._core.payload import Payload
from tensorlib._core.text import quoted

from ..work import workers
from .frame import Head

_restored: set[object] = set()  # the columns that this helper has found sound, by their places


def checked(
    packed: bytes, head: Head, came_from: str | None, wanted: Wanted | None
) -> tuple[bytes, bool]:
    """The manifest for the local copy, and whether its data needs ``check_data``."""
    manifest = decode_manifest(packed, head.data_size)
    decode_metadata(manifest.metadata)
    if (head.is_view or head.is_outline) and not (wanted and _answers(head, manifest, wanted)):
        raise InvalidInput("it is not what the handle names")
    packed = msgspec.msgpack.encode(msgspec.structs.replace(manifest, origin=came_from))
    if len(packed) > limits.HEADER_BYTES:
        raise InvalidInput("its header is too large")
    return packed, format_of([manifest.tree, manifest.tables]) > 1


def _answers(head: Head, manifest: Manifest, wanted: Wanted) -> bool:
    """Whether a part has the kind and the size that were asked for."""
    place, sent = place_of(wanted.handle), root(manifest)
    if head.is_link:
        return place.member is None and place.view is None and not wanted.rows
    if head.is_outline:
        is_bytes = isinstance(sent, TensorNode) and sent.entry.dtype == "uint8"
        return wanted.outline and is_bytes and [len(each.shape) for each in manifest.entries] == [1]
    if place.member is not None and isinstance(sent, TensorNode) and len(manifest.entries) == 1:
        shape = sent.entry.shape
    elif place.member is None and isinstance(sent, ColumnNode):
        shape = (len(sent.rows),)
    else:
        is_whole_member = place.member is None and place.view is None and not wanted.rows
        return is_whole_member and isinstance(sent, PackedNode)
    if wanted.rows:
        rest = place.view[0][1:] if place.view else shape[1:]
        return shape == (len(wanted.rows), *rest)
    return place.view is None or shape == place.view[0]


def write(draft: int, manifest: bytes, name_size: int) -> int:
    """Put a manifest into a draft. Gives the data's start."""
    return write_frame(draft, Payload(manifest, 0, []), name_size)


def check_and_write(
    sent: int, name_size: int, head: Head, came_from: str | None, wanted: Wanted | None
) -> tuple[int, bool]:
    packed = os.pread(sent, os.fstat(sent).st_size, 0)
    manifest, has_offsets = checked(packed, head, came_from, wanted)
    return write(workers.request_file(len(manifest)), manifest, name_size), has_offsets


def check_data(draft: int) -> None:
    """Check every offset in a copy's columns, since readers and pyarrow follow them unchecked.

    A pickled object is left as the bytes that it is.
    """
    _check_columns(draft, "", "", False, set())


def check_restored(draft: int, store: str, oid: str, is_link: bool) -> None:
    """Likewise for an object from a snapshot. A column is checked once for all links to it."""
    if len(_restored) > limits.MEMBERS:
        _restored.clear()
    _check_columns(draft, store, oid, is_link, _restored)


def _check_columns(draft: int, store: str, oid: str, is_link: bool, sound: set[object]) -> None:
    size = os.fstat(draft).st_size
    header = read_draft(draft, oid, size)
    header.flags = LINK * is_link
    stored = MappedObject(Directory(store, copy_on_write=False), draft, header, size)
    manifest = stored.manifest
    hidden = (raw for nodes in (manifest.tables or {}).values() for raw in nodes)
    for node in (*root(manifest).walk(), *(node_of(manifest, raw, ()) for raw in hidden)):
        if not isinstance(node, ColumnNode):
            continue
        entries = (manifest.entries[i] for i in (node.spec.data, node.spec.index))
        places = ((place_in_file(header, entry), entry.layout) for entry in entries)
        column = (msgspec.structs.replace(node.spec, data=0, index=0, window=None), *places)
        if column in sound:
            continue
        pa = import_pyarrow()
        try:
            if isinstance(data := stored.column(node), ArrowData):
                checker = Checker()
                for chunk in data.arrow().chunks:
                    checker.check(chunk)
        except (Damaged, InvalidInput, pa.ArrowException, TypeError, OverflowError) as error:
            raise InvalidInput(f"a column is malformed ({quoted(str(error), 200)})") from None
        sound.add(column)
