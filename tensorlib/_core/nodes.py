"""Typed nodes of a manifest's tree, made on demand.

The tree itself stays as it was decoded, since a `get` has no time to convert it. `node_of` alone
decides what kind of value a part of it is.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeAlias

import msgspec

from .errors import InvalidInput, NotFound
from .handle import Path, Place, View
from .layout import Layout, fields
from .manifest import Entry, Manifest, leaves, unpack_tree
from .specs import ColumnSpec, PickleSpec, Spec, spec_of


class Node(msgspec.Struct, frozen=True):
    """A part of an object: `raw` is its part of the tree, and `path` the keys that lead there."""

    manifest: Manifest
    raw: Any
    path: Path

    def walk(self) -> Iterator[Node]:
        """Everything at or below this node that is neither a dict nor a list, in order."""
        return (node_of(self.manifest, raw, path) for path, raw in leaves(self.raw, self.path))

    def tensors(self) -> Iterator[TensorNode]:
        return (node for node in self.walk() if isinstance(node, TensorNode))

    def members(self) -> Iterator[TensorNode | PackedNode]:
        """Those that have bytes: its tensors, columns and pickled objects."""
        return (node for node in self.walk() if isinstance(node, (TensorNode, PackedNode)))

    @property
    def nbytes(self) -> int:
        """The bytes of its members. Tied ones count once."""
        entries = (node.entry for node in self.members())
        return sum(nbytes for _, nbytes in {(entry.offset, entry.nbytes) for entry in entries})

    def child(self, key: str | int) -> Node | None:
        return None

    def find(self, dotted: str) -> Node | None:
        """The member at keys that are joined by dots, as in `"layers.0.weight"`."""
        return None


class TensorNode(Node, frozen=True):
    """A tensor, or a view of one. `raw` is its position in the manifest's table."""

    view: Layout | None = None

    @property
    def entry(self) -> Entry:
        entry: Entry = self.manifest.entries[self.raw]
        return entry

    @property
    def layout(self) -> Layout:
        return self.view or self.entry.layout

    @property
    def nbytes(self) -> int:
        return self.layout.size * self.entry.itemsize

    @property
    def place(self) -> Place:
        """How a handle names it. A whole tensor needs no layout there."""
        is_view = self.layout != self.entry.layout
        if not is_view and isinstance(root(self.manifest), TensorNode):
            return Place()
        # Another machine takes views from its compact copy of a member that has no layout here.
        return Place(
            (), self.raw, fields(self.layout) if is_view or self.entry.is_strided else None
        )

    def paths(self) -> list[Path]:
        """The keys of each member that is this tensor: more than one if it is tied."""
        return [node.path for node in root(self.manifest).tensors() if node.raw == self.raw]


class PackedNode(Node, frozen=True):
    """A value that is kept as bytes and an index."""

    spec: Spec

    @property
    def entry(self) -> Entry:
        """Of all its bytes."""
        return self.manifest.entries[self.spec.data]

    @property
    def dtype(self) -> str:
        """What a listing shows in the place of a tensor's dtype."""
        return f"{'column' if isinstance(self, ColumnNode) else 'pickled'}<{self.spec.type}>"

    @property
    def place(self) -> Place:
        """How a handle names it."""
        return Place(self.path)


class ColumnNode(PackedNode, frozen=True):
    """A column, or some of its rows."""

    spec: ColumnSpec
    rows: range

    @property
    def place(self) -> Place:
        is_whole = self.rows == range(self.spec.length)
        return Place(self.path, None, None if is_whole else view_of_rows(self.rows))

    def with_rows(self, rows: range) -> ColumnNode:
        return msgspec.structs.replace(self, rows=rows)


class PickledNode(PackedNode, frozen=True):
    """A pickled object, which the service never unpickles."""

    spec: PickleSpec


def view_of_rows(rows: range) -> View:
    return (len(rows),), (rows.step if len(rows) > 1 else 1,), rows.start if rows else 0


def rows_of_view(view: View) -> range:
    (length,), (step,), start = view
    return range(start, start + length * step, step)


class _Branch(Node, frozen=True):
    def _keys(self) -> Any:
        return self.raw if type(self.raw) is dict else range(len(self.raw))

    def child(self, key: str | int) -> Node | None:
        return self.at(key) if key in self._keys() else None

    def at(self, key: str | int) -> Node:
        return node_of(self.manifest, self.raw[key], (*self.path, key))

    def find(self, dotted: str) -> Node | None:
        # Keys may hold dots themselves, so each one that fits is tried; an exact one first.
        if type(self.raw) is dict and dotted in self.raw:
            return self.child(dotted)
        for key in self._keys():
            if dotted == str(key):
                return self.child(key)
            prefix = f"{key}."
            child = self.child(key) if dotted.startswith(prefix) else None
            if child and (found := child.find(dotted.removeprefix(prefix))):
                return found
        return None


class BundleNode(_Branch, frozen=True):
    """A dict of members."""

    @property
    def place(self) -> Place:
        """How a handle names it."""
        return Place(self.path)


class ListNode(_Branch, frozen=True):
    """A list of members, within a bundle."""

    def items(self) -> Iterator[Node]:
        return (node_of(self.manifest, raw, (*self.path, i)) for i, raw in enumerate(self.raw))


class ValueNode(Node, frozen=True):
    """A number, a string, a boolean or None, within a bundle."""

    @property
    def value(self) -> Any:
        return unpack_tree(self.raw, int)


# What an object can be as a whole, and what a handle can name.
Selected: TypeAlias = TensorNode | BundleNode | ColumnNode | PickledNode

_KINDS: dict[type, type[Node]] = {int: TensorNode, dict: BundleNode, list: ListNode}


def node_of(manifest: Manifest, raw: Any, path: Path) -> Node:
    if kind := _KINDS.get(type(raw)):
        return kind(manifest, raw, path)
    spec = spec_of(raw)
    if isinstance(spec, ColumnSpec):
        return ColumnNode(manifest, raw, path, spec, range(spec.length))
    return (
        ValueNode(manifest, raw, path) if spec is None else PickledNode(manifest, raw, path, spec)
    )


def root(manifest: Manifest) -> Selected:
    return node_of(manifest, manifest.tree, ())  # type: ignore[return-value]  # checked on decoding


def has_at_most(manifest: Manifest, most: int) -> bool:
    """Whether its tree has no more than so many nodes. It makes no typed ones."""
    level, count = [manifest.tree], 0
    while level and (count := count + len(level)) <= most:
        nested = (node for node in level if type(node) in (dict, list))
        level = [
            item for node in nested for item in (node.values() if type(node) is dict else node)
        ]
    return not level


def descend(manifest: Manifest, path: Path) -> Node | None:
    """The node at a path, or None if the path leads nowhere."""
    node: Node | None = root(manifest)
    for key in path:
        node = node and node.child(key)
    return node


def locate(manifest: Manifest, place: Place) -> Selected:
    """The part that a handle names. A handle is untrusted, so its view is checked."""
    path, member, view = place
    if member is None:
        node = descend(manifest, path)
    else:
        node = TensorNode(manifest, member, ()) if member < len(manifest.entries) else None
    if not isinstance(node, Selected):
        raise NotFound("the handle names a member that the object does not have")
    if view is not None and isinstance(node, ColumnNode):
        return _rows_in(node, view)
    if view is None or not isinstance(node, TensorNode):
        return node
    try:
        layout = Layout(*view)
        layout.check(node.entry.extent, node.entry.itemsize)
    except InvalidInput as error:
        raise InvalidInput(f"the handle's view does not fit its tensor: {error}") from None
    return TensorNode(manifest, node.raw, node.path, layout)


def _rows_in(node: ColumnNode, view: View) -> ColumnNode:
    with suppress(ValueError, OverflowError):
        rows = rows_of_view(view)
        if len(rows) == view[0][0] and all(end in node.rows for end in (*rows[:1], *rows[-1:])):
            return node.with_rows(rows)
    raise InvalidInput("the handle's rows do not fit its column")


def table_columns(node: Node) -> Iterator[Node]:
    """What would be a table's columns: all below a node but dicts. A list counts as one."""
    if isinstance(node, BundleNode):
        for key in node.raw:
            yield from table_columns(node.at(key))
    else:
        yield node


def length_of(node: Node) -> int | None:
    if isinstance(node, TensorNode):
        return next(iter(node.layout.shape), None)
    if isinstance(node, ColumnNode):
        return len(node.rows)
    return len(node.raw) if isinstance(node, ListNode) else None


def row_count(node: Node) -> int | None:
    """The rows of a column or a tensor, or of a table: a bundle whose members have one length."""
    lengths = map(length_of, table_columns(node))
    first = next(lengths, None)
    return first if first is not None and all(length == first for length in lengths) else None


def counterpart(node: Selected, newer: Manifest) -> Selected | None:
    """The same part of a newer version; None if that has no such part."""
    # A tied tensor does not know by which of its keys it was taken, so all must agree.
    paths = node.paths() if isinstance(node, TensorNode) else [node.path]
    is_view = isinstance(node, TensorNode) and node.layout != node.entry.layout
    if paths == [()] and node.place.view is None:
        return root(newer)  # a whole object may change its kind
    found, *others = (descend(newer, path) for path in paths)
    if not isinstance(found, type(node)):
        return None
    if not all(isinstance(other, TensorNode) and other.raw == found.raw for other in others):
        return None
    if isinstance(found, ColumnNode) and isinstance(node, ColumnNode) and node.place.view:
        return found.with_rows(node.rows) if found.spec.length == node.spec.length else None
    if is_view and isinstance(found, TensorNode) and isinstance(node, TensorNode):
        same = found.entry.layout == node.entry.layout
        return TensorNode(newer, found.raw, found.path, node.layout) if same else None
    return found
