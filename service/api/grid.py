"""A table's rows as short texts, for the console and the command line.

The work for a cell is bounded, however large its row is.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from tensorlib._core.dtype import Array
from tensorlib._core.handle import Path
from tensorlib._core.manifest import dotted
from tensorlib._core.mapped import MappedObject
from tensorlib._core.nodes import (
    BundleNode,
    ColumnNode,
    ListNode,
    Node,
    PickledNode,
    ValueNode,
    root,
)
from tensorlib._core.selection import namer
from tensorlib._core.specs import label
from tensorlib._formats import rendering

from .schemas import Grid, GridColumn

MOST_ROWS = 100
MOST_COLUMNS = 50
CELL_CHARS = 200
LONE_CELL_CHARS = 2000  # where just one row was chosen


class Shown(NamedTuple):
    name: str
    member: str | None  # if it can be opened alone
    type: str
    cell: Callable[[int, int], str]  # takes a row, and the most characters


def columns_of(stored: MappedObject, node: Node) -> Iterator[Shown]:
    """Those of a column or a table. A frame's index comes first."""
    return _columns(stored, node, (), namer(root(stored.manifest)))


def _columns(
    stored: MappedObject, node: Node, keys: Path, name_of: Callable[[Path], str]
) -> Iterator[Shown]:
    if isinstance(node, BundleNode):
        if (table := stored.as_table(node.raw, node.path)) is not None:
            for field, data in zip(table.description.fields, table.sources(), strict=True):
                if field.key is None:
                    yield _shown(dotted((*keys, "(index)")), None, data)
        for key in node.raw:
            yield from _columns(stored, node.at(key), (*keys, key), name_of)
    elif isinstance(node, ListNode):
        yield Shown(dotted(keys), None, "list", lambda row, most: _item(stored, node.at(row), most))
    else:
        name = dotted(keys or node.path[-1:]) if node.path else stored.name or ""
        kind = node.spec.type if isinstance(node, ColumnNode) else ""  # spares parsing a chunk
        if (member := name_of(node.path)) != dotted(node.path):
            name = member
        yield _shown(name, member if keys else None, stored.numpy(node), kind)


def _shown(name: str, member: str | None, data: Any, kind: str = "") -> Shown:
    if not isinstance(data, np.ndarray):
        return Shown(name, member, kind or data.type, partial(rendering.cell, data))
    kind = data.dtype.name + "".join(f"[{length}]" for length in data.shape[1:])
    return Shown(
        name, member, kind, lambda row, most: rendering.cell(_beginning(data, most), row, most)
    )


def _beginning(array: Array, most: int) -> Array:
    """Each row with only so many of its first values, which is more than its cell can show."""
    index: list[slice] = []
    for length in reversed(array.shape[1:] if array.size else ()):
        index.insert(0, slice(most))
        most = -(-most // length)
    return array[:, *index]


def _item(stored: MappedObject, node: Node, most: int) -> str:
    """A row of a plain list, which can be any member."""
    if isinstance(node, PickledNode):
        return label(node.dtype)
    if any(isinstance(each, PickledNode) for each in node.members()):
        return "[...]" if isinstance(node, ListNode) else "{...}"
    value = node.value if isinstance(node, ValueNode) else stored.numpy(node)
    return rendering.cell([value], 0, most)


def grid(stored: MappedObject, table: Node, chosen: range | Array, start: int, most: int) -> Grid:
    """A page of a column or a table. ``start`` counts within the rows that were chosen."""
    rows = [int(row) for row in chosen[start : start + min(most, MOST_ROWS)]]
    chars = LONE_CELL_CHARS if len(chosen) == 1 else CELL_CHARS

    def page(column: Shown) -> GridColumn:
        member = column.member if len(column.member or "") <= LONE_CELL_CHARS else None
        cells = [None if (text := column.cell(row, chars)) == "null" else text for row in rows]
        return GridColumn(label(column.name), member, label(column.type), cells)

    columns = columns_of(stored, table)
    shown = list(map(page, islice(columns, MOST_COLUMNS)))
    return Grid(len(chosen), rows, shown, sum(1 for _ in columns))
