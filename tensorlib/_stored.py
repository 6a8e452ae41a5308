"""A mapped object as the source of tensors and bundles."""

from typing import Any

from ._bundle import make_bundle
from ._column import make_column
from ._core.dtype import Array, numpy_dtype
from ._core.handle import Handle, Place, narrow, place_of
from ._core.layout import Layout, trusted
from ._core.mapped import MappedObject
from ._core.nodes import (
    BundleNode,
    ColumnNode,
    ListNode,
    Node,
    PickledNode,
    Selected,
    TensorNode,
    ValueNode,
    locate,
    root,
)
from ._core.objectfile import handle_of
from ._core.packing import Packed
from ._pickled import make_pickled
from ._source import Source, Sourced
from ._tensor import Tensor, make_tensor


class Stored(MappedObject, Source):
    memory: Array

    @property
    def copy_on_write(self) -> bool:
        return self.directory.copy_on_write

    def value(self, node: Node) -> Any:
        if isinstance(node, TensorNode):
            return self.tensor(node.raw, node.view)
        if isinstance(node, BundleNode):
            return make_bundle(self, node.path, node)
        if isinstance(node, ColumnNode):
            return make_column(self, node.path, node.rows, self.column(node))
        if isinstance(node, PickledNode):
            return make_pickled(self, node.path, Packed(node.spec, *self.parts(node)))
        if isinstance(node, ListNode):
            return [self.value(item) for item in node.items()]
        assert isinstance(node, ValueNode)
        return node.value

    def tensor(self, member: int, view: Layout | None = None) -> Tensor:
        entry = self.manifest.entries[member]
        start, dtype = self.start + entry.offset, numpy_dtype(entry.dtype)
        return make_tensor(self, member, start, dtype, view or entry.layout)

    def root(self) -> Any:
        if type(tree := self.manifest.tree) is int:  # the usual case, which needs no node
            return self.tensor(tree)
        return self.value(root(self.manifest))

    def load(self, place: Place) -> Any:
        return self.value(locate(self.manifest, place))

    def select(self, handle: Handle) -> Any:
        """The part of this object that a handle names."""
        return self.load(place_of(handle))

    def node_at(self, place: Place) -> Selected:
        """As `locate`, for the place of an existing view, which needs no check."""
        if place.member is None or place.view is None:
            return locate(self.manifest, place)
        return TensorNode(self.manifest, place.member, (), trusted(*place.view))

    def whole(self) -> Handle:
        origin = self.manifest.origin or self.directory.origin()
        return handle_of(self.directory.path, self.header, origin)

    def handle(self, place: Place) -> Handle:
        return narrow(self.whole(), self.node_at(place).place)


def to_arrays(value: Any) -> Any:
    """What a file is written from: a view's `.numpy()`, with the `_metadata` of state dicts."""
    if not isinstance(value, Sourced):
        return value
    source, place = value.__tensorlib_part__()
    assert isinstance(source, Stored)
    return source.numpy(source.node_at(place))
