"""What `show` prints: a tensor as NumPy would, and the rows of a column or a table as a grid."""

import math
import shutil
import sys
from typing import Any

import numpy as np
from rich.cells import cell_len

from tensorlib._core.dtype import Array, kind_of
from tensorlib._core.mapped import MappedObject
from tensorlib._core.nodes import (
    BundleNode,
    ColumnNode,
    PickledNode,
    TensorNode,
    row_count,
    table_columns,
)
from tensorlib._core.selection import Part, values_of
from tensorlib._core.text import format_size
from tensorlib._formats import files

from ..api.grid import Shown, columns_of
from .output import Cell, count, cut, facts, shape_text, table
from .reports import contents, member_table, table_rows

_EDGE = 3  # the elements shown at each end of a long axis
_MOST_SHOWN = 1500
_ROWS, _CHOSEN_ROWS = 20, 1000
_NARROWEST = 24  # to which a column's cells are cut, before columns are left out


def show(stored: MappedObject, part: Part, as_json: bool) -> None:
    node, version = part.node, f"version {stored.version}"
    if as_json:
        sys.stdout.buffer.writelines(files.encode(values_of(stored, part), {}, "json").chunks)
        sys.stdout.buffer.write(b"\n")
    elif isinstance(node, TensorNode):
        _tensor(values_of(stored, part), version)
    elif isinstance(node, PickledNode):
        _remark(f"{node.dtype}, {format_size(node.nbytes)}, {version}")
        print("a pickled object is not opened here, as that runs code; use .unpickle() in Python")
    elif isinstance(node, BundleNode) and part.rows is None and table_rows(node) is None:
        print(f"a bundle of {contents(node)}; choose one with --member")
        member_table(node)
    else:
        length = row_count(node) or 0
        is_table = isinstance(node, BundleNode)
        what = f"{node.dtype}, " if isinstance(node, ColumnNode) else ""
        columns = list(columns_of(stored, node))
        width = f", {count(sum(1 for _ in table_columns(node)), 'column')}" if is_table else ""
        _remark(f"{what}{count(length, 'row')}{width}, {version}")
        if part.rows is None:
            _grid(columns, range(length), _ROWS)
        elif len(part.rows) == 1 and is_table:
            _record(columns, int(part.rows[0]))
        else:
            _grid(columns, part.rows, _CHOSEN_ROWS)


def _remark(text: str) -> None:
    table([[(text, "dim")]])


def _width() -> int:
    return max(shutil.get_terminal_size((100, 24)).columns, 2 * _NARROWEST)


def _tensor(whole: Array, version: str) -> None:
    title, array = f"{whole.dtype.name} {shape_text(whole.shape)}, {version}", whole
    # NumPy shortens each long axis, which does not help when there are many short ones.
    while array.size > 1000 and math.prod(min(n, 2 * _EDGE) for n in array.shape) > _MOST_SHOWN:
        array = array[0]
    if dropped := whole.ndim - array.ndim:
        title += f"; showing [{'0, ' * dropped}...]"
    _remark(title)
    # NumPy does not line up the types that it knows only through ml_dtypes.
    own: Any = {"all": lambda x: f"{float(x):9.4g}"} if kind_of(array.dtype).extended else None
    print(np.array2string(array, _width(), formatter=own, threshold=1000, edgeitems=_EDGE))


def _record(columns: list[Shown], row: int) -> None:
    names = [cut(column.name, _NARROWEST) for column in columns]
    most = _width() - max(3, *map(cell_len, names)) - 2
    cells = (cut(column.cell(row, most), most) for column in columns)
    facts([("ROW", str(row)), *zip(names, cells, strict=True)])


def _grid(columns: list[Shown], rows: range | Array, most_rows: int) -> None:
    """Only the cells that are printed are read."""
    half = most_rows // 2
    shown = [*rows] if len(rows) <= most_rows else [*rows[:half], None, *rows[-half:]]
    labels = ["ROW", *("..." if row is None else str(row) for row in shown)]
    room = _width() - max(map(len, labels))
    printed = [labels]
    for i, column in enumerate(columns):
        most = max(_NARROWEST, room // (len(columns) - i) - 2)
        texts = [column.name, *("" if r is None else column.cell(int(r), most) for r in shown)]
        cells = [cut(text, most) for text in texts]
        if (room := room - max(map(cell_len, cells)) - 2) < 0:
            break
        printed.append(cells)
    header, *lines = zip(*printed, strict=True)
    styled: list[list[Cell]] = [[(label, "dim"), *cells] for label, *cells in lines]
    table(styled, header, ">")
    if left_out := len(columns) + 1 - len(printed):
        _remark(f"and {count(left_out, 'more column')}; see them with --slice ROW or --member")
