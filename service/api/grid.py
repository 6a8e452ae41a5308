"""A page of a table's rows as short texts, whose size is bounded however large the rows are."""

from itertools import islice

from tensorlib._core import nodes
from tensorlib._core.dtype import Array
from tensorlib._core.manifest import dotted
from tensorlib._core.mapped import MappedObject
from tensorlib._core.nodes import ColumnNode, ListNode, Node, PackedNode, TensorNode, ValueNode
from tensorlib._core.specs import label
from tensorlib._formats import rendering

from .schemas import Grid, GridColumn

MOST_ROWS = 100
MOST_COLUMNS = 50
CELL_CHARS = 200
LONE_CELL_CHARS = 2000  # where just one row was chosen


def _beginning(array: Array, most: int) -> Array:
    """Each row with only so many of its first values, which is more than its cell can show."""
    index: list[slice] = []
    for length in reversed(array.shape[1:] if array.size else ()):
        index.insert(0, slice(most))
        most = -(-most // length)
    return array[:, *index]


def _item(stored: MappedObject, node: Node, most: int) -> str:
    """A row of a plain list, which can be any member."""
    if isinstance(node, (ValueNode, TensorNode)):
        value = node.value if isinstance(node, ValueNode) else stored.numpy(node)
        return rendering.cell([value], 0, most)
    if isinstance(node, PackedNode):
        return label(node.dtype)
    return "[...]" if isinstance(node, ListNode) else "{...}"


def _column(stored: MappedObject, node: Node, depth: int, rows: list[int], most: int) -> GridColumn:
    if isinstance(node, ListNode):
        kind, cells = "list", [_item(stored, node.at(row), most) for row in rows]
    else:
        assert isinstance(node, (TensorNode, ColumnNode))
        data = stored.numpy(node)
        if isinstance(node, ColumnNode):
            kind = node.spec.type
        else:
            kind = node.entry.dtype + "".join(f"[{length}]" for length in data.shape[1:])
            data = _beginning(data, most)
        cells = [rendering.cell(data, row, most) for row in rows]
    name = dotted(node.path[depth:] or node.path[-1:]) if node.path else stored.name or ""
    return GridColumn(label(name), label(kind), [None if c == "null" else c for c in cells])


def grid(stored: MappedObject, table: Node, chosen: range | Array, start: int, most: int) -> Grid:
    """Of a column or a table. ``start`` counts within the rows that were chosen."""
    rows = [int(row) for row in chosen[start : start + min(most, MOST_ROWS)]]
    columns, depth = nodes.table_columns(table), len(table.path)
    chars = LONE_CELL_CHARS if len(chosen) == 1 else CELL_CHARS
    shown = [_column(stored, node, depth, rows, chars) for node in islice(columns, MOST_COLUMNS)]
    return Grid(len(chosen), rows, shown, sum(1 for _ in columns))
