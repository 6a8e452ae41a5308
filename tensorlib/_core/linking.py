"""Making the manifest of a link from parts of stored objects.

A part of another link is followed to its base here, so a base is never itself a link.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from . import limits
from .columns import as_slice
from .errors import LimitExceeded
from .handle import Path
from .layout import Layout, compact
from .links import Base, Linked, Pointer, StoredLink
from .manifest import Entry, path_key
from .nodes import BundleNode, ColumnNode, ListNode, Node, PackedNode, TensorNode, node_of
from .objectfile import Header
from .specs import encode_spec
from .text import format_size


class Piece(NamedTuple):
    """A node of a stored object, or some rows of each member below it."""

    header: Header
    node: Node
    rows: range | None = None


def table_of(node: Node) -> list[Node]:
    """What is stored beside a dict that is a table: its description, then its hidden members."""
    stored = (node.manifest.tables or {}).get(path_key(node.path), [])
    return [node_of(node.manifest, raw, node.path) for raw in stored]


class Linker:
    """`others` take the places of the nodes at their paths in the link.

    `cut` has, by its path in the source, what changes in a table of which some rows are linked:
    its description, and any further hidden members.
    """

    def __init__(
        self,
        others: Mapping[Path, Piece] | None = None,
        cut: Mapping[str, list[Piece]] | None = None,
    ) -> None:
        self._others = dict(others or {})
        self._cut = cut or {}
        self._bases: dict[Base, int] = {}
        self._positions: dict[tuple[Pointer, object], int] = {}
        self._module_metadata: dict[str, bytes] = {}
        self._tables: dict[str, list[Any]] = {}

    def manifest(self, piece: Piece, metadata: bytes, moved: str | None = None) -> bytes:
        tree = self._node(piece, ())
        if len(self._bases) > limits.BASES:
            raise LimitExceeded(
                f"this link would point into {len(self._bases)} objects, and the limit is "
                f"{limits.BASES}; use put, which makes one compact copy"
            )
        entries = [pointer for pointer, _ in self._positions]
        beside = self._module_metadata, self._tables or None, list(self._bases), moved
        packed = msgspec.msgpack.encode(StoredLink(entries, tree, metadata, "cpu", None, *beside))
        if len(packed) > limits.HEADER_BYTES or len(entries) > limits.MEMBERS:
            raise LimitExceeded(
                f"a link has at most {limits.MEMBERS} tensors, and at most "
                f"{format_size(limits.HEADER_BYTES)} of keys, shapes and strides; split it"
            )
        return packed

    def _node(self, piece: Piece, path: Path) -> Any:
        header, node, rows = self._others.pop(path, piece)
        if isinstance(node, TensorNode):
            layout = node.layout if rows is None else node.layout[as_slice(rows)]
            return self._tensor(header, node.entry, layout)
        if isinstance(node, PackedNode):
            return self._packed(header, node, rows)
        if isinstance(node, ListNode):
            keys = range(len(node.raw)) if rows is None else rows
            return [self._node(Piece(header, node.at(k)), (*path, i)) for i, k in enumerate(keys)]
        if not isinstance(node, BundleNode):
            return node.raw
        tree = {
            key: self._node(Piece(header, node.at(key), rows), (*path, key)) for key in node.raw
        }
        if versions := node.manifest.module_metadata.get(path_key(node.path)):
            self._module_metadata[path_key(path)] = versions
        if beside := [Piece(header, each, rows) for each in table_of(node)]:
            if rows is not None:
                description, *labels = self._cut[path_key(node.path)]
                beside = [description, *beside[1:], *labels]
            self._tables[path_key(path)] = [self._node(each, path) for each in beside]
        return tree

    def _packed(self, header: Header, node: PackedNode, rows: range | None) -> Any:
        spec, window = node.spec, None
        if isinstance(node, ColumnNode):
            spec = node.spec.narrowed(node.rows if rows is None else node.rows[as_slice(rows)])
            window = spec.window
        # Each window has entries of its own, so that a copy can replace them with just its rows.
        entries = (node.manifest.entries[i] for i in (spec.data, spec.index))
        data, index = (self._tensor(header, entry, entry.layout, window) for entry in entries)
        return encode_spec(replace(spec, data=data, index=index))

    def _tensor(self, header: Header, entry: Entry, layout: Layout, window: object = None) -> int:
        base, position = place_in_file(header, entry)
        order, strides = layout.order, layout.strides
        if order != "non-contiguous":
            strides = compact(layout.shape, order == "column-major").strides
        offset = position + layout.offset * entry.itemsize if layout.size else 0
        number = self._bases.setdefault(base, len(self._bases))
        pointer = Pointer(entry.dtype, layout.shape, offset, False, number, strides)
        return self._positions.setdefault((pointer, window), len(self._positions))


def place_in_file(header: Header, entry: Entry) -> tuple[Base, int]:
    """The file that has a tensor's bytes, and the byte there from which its layout counts."""
    if isinstance(entry, Linked):
        return entry.base, entry.position
    start = header.data_start
    return Base(header.id, start + header.data_size), start + entry.offset
