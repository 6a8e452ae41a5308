"""Reading a tensor or a column of another machine's table a little at a time.

The first few reads fetch exactly their rows. Each costs a transfer and an object, so later ones
fetch the blocks around their rows. Every process cuts the same blocks, and so shares them.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from .._column import local_column
from .._core.columns import ArrowData, NumpyData, as_slice
from .._core.dtype import Array
from .._core.errors import StoreFull
from .._core.handle import Place
from .._core.layout import span
from .._core.limits import KIB
from .._core.nodes import ColumnNode, TensorNode
from .._core.parts import MOST_ROWS
from .._rows import reader_of
from .._tensor import Tensor, wrap

RowsNode: TypeAlias = TensorNode | ColumnNode

EXACT_READS = 4  # for each block that a read would fetch
_LEAST_BYTES = 256 * KIB  # about what crosses in the time that a request takes
_MOST_BLOCKS = 256  # each is a mapping


def whole_member(node: RowsNode) -> RowsNode:
    if isinstance(node, ColumnNode):
        return node.with_rows(range(node.spec.length))
    return TensorNode(node.manifest, node.raw, node.path)


class Blocks:
    """The rows of one node. It holds the blocks that it has read.

    `look` gives the value at a place if this machine has it, and `fetch` does in any case.
    """

    def __init__(
        self, node: RowsNode, look: Callable[[Place], Any], fetch: Callable[..., Any]
    ) -> None:
        self._node, self._look, self._fetch = node, look, fetch
        if isinstance(node, ColumnNode):
            self._length = len(node.rows)
            self._nbytes = node.entry.nbytes * self._length // max(node.spec.length, 1)
        else:
            self._length, self._nbytes = (*node.layout.shape, 1)[0], node.nbytes
        # A small view is better loaded as a whole, through the blocks of its member.
        is_small_view = node.place.view is not None and self._nbytes <= _LEAST_BYTES
        self.are_worthwhile = self._length > 1 and not is_small_view
        count = min(self._nbytes // _LEAST_BYTES, _MOST_BLOCKS) or 1
        if isinstance(node, TensorNode) and node.entry.column_major:
            count = 1  # its rows do not lie together
        self._size = -(-self._length // count) or 1
        self.let_go()

    def let_go(self) -> None:
        """Begin again with nothing held, so that the store can evict the blocks."""
        self._held: dict[int, Any] = {}
        self._readers: dict[int, Callable[[int], Any]] = {}
        self._all: Any = None  # once this machine has every row in one copy
        self._exact_reads = self._fetched_bytes = 0

    def read(self, row: int) -> Any:
        number, within = divmod(row, self._size)
        if (read := self._readers.get(number)) is None:
            if self._goes_alone([number]):
                return reader_of(self._piece(self._place(slice(row, row + 1))))(0)
            read = self._readers[number] = reader_of(self._block(number))
        return read(within)

    def take(self, rows: Array) -> Any:
        distinct, order = np.unique(rows if len(rows) else [0], return_inverse=True)
        numbers, firsts = np.unique(distinct // self._size, return_index=True)
        is_sparse = 2 * len(distinct) < len(numbers) * self._size
        if is_sparse and self._goes_alone(numbers.tolist()):
            groups = np.split(distinct, range(MOST_ROWS, len(distinct), MOST_ROWS))
            pieces = [self._piece(self._node.place, tuple(each.tolist())) for each in groups]
        else:
            groups = np.split(distinct % self._size, firsts[1:])
            blocks = map(self._block, numbers.tolist())
            pieces = [block.take(each) for block, each in zip(blocks, groups, strict=True)]
        return _joined(pieces).take(order[: len(rows)])

    def load(self, view: RowsNode) -> Any:
        """A view of the node, which must be a whole member."""
        if isinstance(view, ColumnNode):
            ends, per_block = [*view.rows[:1], *view.rows[-1:]], self._size
        else:
            first, end = span(view.layout)
            ends = [first, end - 1] if end else []
            per_block = view.entry.layout.size // max(self._length, 1) * self._size
        numbers = list({end // per_block for end in ends})
        if len(numbers) != 1 or view.place.view is None:
            return self._fetch(view.place)
        if self._goes_alone(numbers):
            return self._piece(view.place)
        block, shift = self._block(numbers[0]), numbers[0] * per_block
        if isinstance(view, ColumnNode):
            rows = view.rows
            return block[as_slice(range(rows.start - shift, rows.stop - shift, rows.step))]
        (source, place), layout = block.__tensorlib_part__(), view.layout
        offset = layout.offset - shift + block.layout.offset
        return source.load(place._replace(view=(layout.shape, layout.strides, offset)))

    def _goes_alone(self, numbers: list[int]) -> bool:
        """Whether to fetch just the rows of a read that touches these blocks."""
        missing = sum(number not in self._held for number in numbers)
        if self._is_wasteful() or self._exact_reads >= EXACT_READS * missing:
            return False
        if all(self._find(number) is not None for number in numbers):
            return False  # another process has fetched them
        self._exact_reads += 1
        return True

    def _rows(self, number: int) -> slice:
        return slice(number * self._size, (number + 1) * self._size)

    def _place(self, rows: slice) -> Place:
        node = self._node
        if isinstance(node, ColumnNode):
            return node.with_rows(node.rows[rows]).place
        if not node.layout.shape:
            return node.place
        return TensorNode(node.manifest, node.raw, node.path, node.layout[rows]).place

    def _find(self, number: int) -> Any:
        """A block, or None if it would have to be fetched."""
        if (block := self._held.get(number)) is not None:
            return block
        if (whole := self._all) is None:  # read once, as another thread may let go of it
            whole = self._all = self._look(self._node.place)
        if whole is None:
            block = self._look(self._place(self._rows(number)))
        else:
            block = whole[self._rows(number)] if self._length > 1 else whole
        if block is not None:
            self._held[number] = block
        return block

    def _block(self, number: int) -> Any:
        if self._all is None and number not in self._held and self._is_wasteful():
            with suppress(StoreFull):  # a block may still fit
                self._all = self._fetch(self._node.place)
        if (block := self._find(number)) is None:
            block = self._piece(self._place(self._rows(number)))
            self._held[number] = block
        return block

    def _piece(self, place: Place, rows: tuple[int, ...] = ()) -> Any:
        piece = self._fetch(place, rows)
        self._fetched_bytes += piece.nbytes
        return piece

    def _is_wasteful(self) -> bool:
        """Each piece of a dictionary column brings the dictionary, so they can outgrow it."""
        return self._fetched_bytes > 1.5 * self._nbytes


def _joined(pieces: list[Any]) -> Any:
    if len(pieces) == 1:
        return pieces[0]
    if isinstance(first := pieces[0], Tensor):
        return wrap(np.concatenate([piece.numpy() for piece in pieces]))
    if isinstance(data := first.__tensorlib_data__(), NumpyData):
        arrays = [piece.numpy() for piece in pieces]
        return local_column(NumpyData(np.concatenate(arrays, dtype=arrays[0].dtype)))
    chunks = [chunk for piece in pieces for chunk in piece.arrow().chunks]
    return local_column(ArrowData.of(data.field, chunks))
