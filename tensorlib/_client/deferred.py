"""An object that is not mapped here, usually as it is on another machine.

Its parts are fetched as they are used. A table's outline, which is its manifest, says what they
are.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any
from weakref import WeakMethod

from .._bundle import make_bundle
from .._column import make_column
from .._core.dtype import Array, numpy_dtype
from .._core.errors import Damaged, InvalidInput, StoreFull
from .._core.handle import Handle, Place, narrow
from .._core.manifest import Manifest, decode_manifest, decode_metadata, format_of
from .._core.nodes import (
    BundleNode,
    ColumnNode,
    ListNode,
    Node,
    PickledNode,
    TensorNode,
    ValueNode,
    locate,
)
from .._core.parts import Wanted
from .._pickled import make_pickled
from .._rows import reader_of
from .._source import Source, Sourced
from .._tensor import make_tensor
from .attach import copy_in, fetch, find, part_of, receiver
from .blocks import EXACT_READS, Blocks, whole_member
from .connection import Link
from .opening import Attached, has_no_versions


class Deferred(Source):
    """Making one looks for nothing, so it cannot fail. Its first use does, and raises."""

    def __init__(self, whole: Handle, writable: bool, link: Link | None = None) -> None:
        super().__init__(None)
        self._origin = Origin(whole, writable, link)
        self._blocks: dict[Place, Blocks] = {}
        self._views = 0  # of tensors, that were loaded without the outline

    @property
    def name(self) -> str | None:
        return self._origin.whole.name

    @property
    def version(self) -> int | None:
        return self._origin.whole.version or None

    @property
    def metadata(self) -> dict[str, Any]:
        if (value := self.outline(Place())).__tensorlib_part__()[0] is not self:
            return dict(value.metadata)
        return decode_metadata(self._origin.manifest.metadata)

    def handle(self, place: Place) -> Handle:
        return narrow(self._origin.whole, place)

    def attach(self, place: Place) -> Any:
        """What a handle names. All of it is fetched, unless it is a bundle that has columns."""
        origin = self._origin
        if place.member is None and place.view is None:
            if (value := origin.value_or_outline(place)) is not None:
                return value
            node = locate(origin.manifest, place)
            columns = (each for each in node.walk() if isinstance(each, ColumnNode))
            if isinstance(node, BundleNode) and any(columns):
                return self.value(node)
        return origin.fetch(place)

    def outline(self, place: Place, for_rows: bool = False) -> Any:
        origin = self._origin
        if (value := origin.value_or_outline(place)) is not None:
            return value
        if for_rows or origin.is_later_format:
            return self.value(locate(origin.manifest, place))
        # Programs rely on it that a dict of tensors needs its origin only for its first use.
        return origin.fetch(place)

    def value(self, node: Node) -> Any:
        if isinstance(node, TensorNode):
            return make_tensor(self, node.raw, 0, numpy_dtype(node.entry.dtype), node.layout)
        if isinstance(node, BundleNode):
            return make_bundle(self, node.path, node)
        if isinstance(node, ColumnNode):
            return make_column(self, node.path, node.rows, None)
        if isinstance(node, PickledNode):
            return make_pickled(self, node.path, None)
        if isinstance(node, ListNode):
            return [self.value(item) for item in node.items()]
        assert isinstance(node, ValueNode)
        return node.value

    def load(self, place: Place) -> Any:
        origin = self._origin
        if place.member is not None and not origin.has_outline:
            self._views += 1
            if self._views <= EXACT_READS:  # most are used once, and need no outline
                return origin.fetch(place)
        if place.view is None:
            return origin.fetch(place)
        if (value := origin.value_or_outline(place)) is not None:
            return value
        node = self._node(place)
        return self._blocks_of(whole_member(node)).load(node)

    def reader(self, place: Place) -> Callable[[int], Any]:
        if (value := self._origin.value_or_outline(place)) is None:
            blocks = self._blocks_of(self._node(place))
            if blocks.are_worthwhile:
                return blocks.read
        return reader_of(self.load(place) if value is None else value)

    def take(self, place: Place, rows: Array) -> Any:
        if (value := self._origin.value_or_outline(place)) is None:
            blocks = self._blocks_of(self._node(place))
            if blocks.are_worthwhile:
                return blocks.take(rows)
        return (self.load(place) if value is None else value).take(rows)

    def _node(self, place: Place) -> TensorNode | ColumnNode:
        node = locate(self._origin.manifest, place)
        if not isinstance(node, (TensorNode, ColumnNode)):
            raise InvalidInput("the handle has a view of a member that has no rows")
        return node

    def _blocks_of(self, node: TensorNode | ColumnNode) -> Blocks:
        if (blocks := self._blocks.get(place := node.place)) is None:
            blocks = Blocks(node, self._origin.look, self._origin.fetch)
            if blocks.are_worthwhile or place.view is None:  # not one for each batch of a loop
                self._blocks[place] = blocks
                self._origin.when_full.append(WeakMethod(blocks.let_go))
        return blocks

    def latest(self, value: Sourced) -> Any:
        loaded = self._origin.value_or_outline(value.__tensorlib_part__()[1])
        if loaded is None and self.name is not None:
            raise has_no_versions(self.name)
        return value if loaded is None else loaded.latest()

    def reduce(self, value: Sourced) -> tuple[Any, ...]:
        from .pickling import reduce_value  # which imports this module

        return reduce_value(value)

    def __reduce__(self) -> tuple[Any, ...]:
        from .pickling import reduce_handle

        origin = self._origin
        # Release 1 can unpickle a bundle of tensors, and would not know the other form.
        receiver = origin.here if origin.has_outline and origin.is_later_format else None
        return reduce_handle(origin.whole, origin.writable, receiver)


class Origin:
    """The way to an object's parts. It holds none of them."""

    manifest: Manifest  # once it has the outline

    def __init__(self, whole: Handle, writable: bool, link: Link | None) -> None:
        self.whole = whole
        self.writable = writable
        self.has_outline = False
        # What to call when the store is full. Unlike a WeakSet, a list may grow during a loop.
        self.when_full: list[WeakMethod[Callable[[], None]]] = []
        self._link = link

    @cached_property
    def here(self) -> Link:
        return receiver(self._link, self.whole, self.writable)

    @cached_property
    def is_later_format(self) -> bool:
        """Whether its outline has a column or a pickled object."""
        return format_of(self.manifest.tree) > 1

    def look(self, place: Place) -> Any:
        """The value at a place, or None if it would have to be fetched."""
        handle = narrow(self.whole, place)
        source = find(handle, self.writable and bool(handle.version), self._link)
        return copy_in(self.here, handle) if source is None else source.select(handle)

    def fetch(self, place: Place, rows: tuple[int, ...] = ()) -> Any:
        """The value at a place, or just some of its rows."""
        if (value := self.look(place)) is not None:
            return value.take(rows) if rows else value
        wanted = Wanted(narrow(self.whole, place), rows)
        try:
            return part_of(fetch(self.here, wanted), wanted)
        except StoreFull:
            if not self.when_full:
                raise
        for method in self.when_full:
            if let_go := method():
                let_go()
        return part_of(fetch(self.here, wanted), wanted)

    def value_or_outline(self, place: Place) -> Any:
        """None if there is an outline now. Else it is not worth having, and this is the value."""
        if self.has_outline:
            return None
        if (value := self.look(place)) is not None:
            return value
        wanted = Wanted(narrow(self.whole, place), outline=True)
        source = fetch(self.here, wanted)
        if source.header.id != wanted.outline_id:
            return part_of(source, wanted)
        self.manifest, self.has_outline = _decode_outline(source), True
        return None


def _decode_outline(source: Attached) -> Manifest:
    try:
        return decode_manifest(source.arrays()(0).data, 1 << 62)
    except InvalidInput as error:
        raise Damaged(f"the outline of a table cannot be read: {error}") from None
