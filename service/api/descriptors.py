"""Describing objects and views of them, from their headers alone."""

import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from msgspec.json import encode
from msgspec.structs import astuple

from tensorlib._core import nodes, selection
from tensorlib._core.directory import object_file
from tensorlib._core.errors import Damaged, InvalidInput
from tensorlib._core.handle import Place, narrow
from tensorlib._core.info import dtype_and_shape, kept_by
from tensorlib._core.layout import Order
from tensorlib._core.linking import place_in_file
from tensorlib._core.manifest import Entry, Manifest, decode_metadata
from tensorlib._core.nodes import (
    BundleNode,
    ColumnNode,
    PackedNode,
    PickledNode,
    Selected,
    TensorNode,
    ValueNode,
)
from tensorlib._core.objectfile import EVICTABLE, LINK, MUTABLE, Header, handle_of, read_header
from tensorlib._core.selection import Part
from tensorlib._formats.rendering import plain

from .schemas import ColumnMember, Descriptor, Member, PackedMember, Storage, Summary

_KINDS: dict[type, Any] = {
    TensorNode: "tensor",
    BundleNode: "bundle",
    ColumnNode: "column",
    PickledNode: "pickled",
}
_PACKED: tuple[type[PackedNode], ...] = ColumnNode, PickledNode


class View(NamedTuple):
    """The part of an object that a request wants, and where its handle says that it is."""

    store: str
    origin: str | None
    member: str | list[str] | None = None
    slice: str | None = None
    take: str | list[int] | None = None
    place: Place | None = None  # from a handle


def header_in(fd: int) -> Header:
    header = read_header(fd, os.fstat(fd).st_size)
    if header is None:
        raise Damaged("the object's header was erased; put it again")
    return header


def select(header: Header, view: View, manifest: Manifest | None = None) -> Selected:
    """What a descriptor is wanted of. ``manifest`` spares decoding it again."""
    node, rows, _ = choose(header, view, manifest)
    if not isinstance(rows, range):
        return node
    if isinstance(node, ColumnNode):
        return node.with_rows(rows)
    raise InvalidInput(
        "the rows of a table have no one descriptor; choose a column with member=, "
        "or get the rows from /v1/data"
    )


def choose(header: Header, view: View, manifest: Manifest | None = None) -> Part:
    """What values are wanted of, which may be rows that no handle can name."""
    name, text = header.name.decode(errors="replace"), (view.member, view.slice, view.take)
    return selection.choose(manifest or header.decode(), name, *text, "member=", view.place)


def summary(header: Header, view: View, node: Selected) -> Summary:
    handle = narrow(handle_of(view.store, header, view.origin), node.place)
    dtype, shape = dtype_and_shape(node)
    return Summary(
        name=handle.name or "",
        version=header.version,
        kind=_KINDS[type(node)],
        dtype=dtype,
        shape=shape,
        nbytes=node.nbytes,
        handle=str(handle),
        created=header.created,
        expires=header.expires or None,
        evictable=bool(header.flags & EVICTABLE),
        mutable=bool(header.flags & MUTABLE),
        type=node.spec.type if isinstance(node, PackedNode) else None,
        rows=None if isinstance(node, TensorNode) else nodes.row_count(node),
        link=bool(header.flags & LINK),
        keeps=kept_by(header),
    )


def summary_of_file(fd: int, view: View) -> Summary:
    """A job for a helper process. The file may be a spilled object's stub, so it is not mapped."""
    header = header_in(fd)
    return summary(header, view, select(header, view))


def _file(header: Header, entry: Entry) -> str:
    return object_file(place_in_file(header, entry)[0].id)


def _only_file(header: Header, node: Selected) -> str:
    """None fits a link that has members in several, and a wrong one would give wrong bytes."""
    members = node.members() if header.flags & LINK else ()
    file, *others = {_file(header, each.entry) for each in members} or [object_file(header.id)]
    return "" if others else file


def placement(header: Header, tensor: TensorNode) -> tuple[Order, int, list[int]]:
    entry, layout = tensor.entry, tensor.layout
    offset = place_in_file(header, entry)[1] + layout.offset * entry.itemsize
    return layout.order, offset, [stride * entry.itemsize for stride in layout.strides]


def member_of(header: Header, tensor: TensorNode, name: str, file: str | None = None) -> Member:
    entry = tensor.entry
    facts = name, entry.dtype, entry.shape, entry.nbytes
    return Member(*facts, *placement(header, tensor), file or _file(header, entry))


def _storage(header: Header, column: ColumnNode) -> Storage:
    spec, data, rows = column.spec, column.entry, column.rows
    first, step = spec.rows.start + rows.start * spec.rows.step, rows.step * spec.rows.step
    common, file = (place_in_file(header, data)[1], data.nbytes, first, step), _file(header, data)
    if spec.descr:
        order: Order = "column-major" if spec.column_major else "row-major"
        return Storage("numpy", *common, None, None, spec.descr, spec.shape, order, file)
    index = column.manifest.entries[spec.index]
    chunks = index.shape[0] - 1, place_in_file(header, index)[1]
    return Storage("arrow", *common, *chunks, None, None, None, file)


def _packed_member(header: Header, node: PackedNode, name: str, position: int) -> PackedMember:
    common = name, position, node.spec.type, node.entry.nbytes
    if isinstance(node, ColumnNode):
        return ColumnMember(*common, len(node.rows), _storage(header, node))
    return PackedMember(*common)


def _joined(items: Iterable[bytes], brackets: bytes = b"[]") -> Iterator[bytes]:
    yield brackets[:1]
    for i, item in enumerate(items):
        yield b"," + item if i else item
    yield brackets[1:]


def descriptor(header: Header, view: View, node: Selected) -> Iterator[bytes]:
    """The JSON in pieces: a bundle's can be many times the size of its header."""
    metadata, file = decode_metadata(node.manifest.metadata), _only_file(header, node)
    fields: tuple[Any, ...] = *astuple(summary(header, view, node)), node.path
    fields += metadata, view.store, file
    fields += placement(header, node) if isinstance(node, TensorNode) else (None,) * 3
    fields += (_storage(header, node) if isinstance(node, ColumnNode) else None, *(None,) * 4)
    text = encode(Descriptor(*fields))
    if not isinstance(node, BundleNode):
        yield text
        return
    # The last four nulls mark where a bundle's tensors, columns, pickled objects and values go.
    start, *between, end = text.rsplit(b"null", 4)
    kinds: set[type] = set()  # found in the first pass, which spares most bundles the others
    name_of = selection.namer(nodes.root(node.manifest))

    def tensors() -> Iterator[bytes]:
        for each in node.walk():
            kinds.add(type(each))
            if isinstance(each, TensorNode):
                yield encode(member_of(header, each, name_of(each.path)))

    yield start
    yield from _joined(tensors())
    for key, kind in zip(between, _PACKED, strict=False):
        members = enumerate(node.members() if kind in kinds else ())
        yield key
        yield from _joined(
            encode(_packed_member(header, each, name_of(each.path), i))
            for i, each in members
            if isinstance(each, kind)
        )
    leaves = node.walk() if ValueNode in kinds else ()
    values = ({name_of(v.path): plain(v.value)} for v in leaves if isinstance(v, ValueNode))
    yield between[-1]
    yield from _joined((encode(pair)[1:-1] for pair in values), b"{}")
    yield end
