"""Choosing rows in text, as HTTP and the command line do, and getting their values.

Choosing needs only the manifest, so the service can do it without loading pyarrow.
"""

import sys
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from . import limits, nodes, tables
from .columns import ArrowData, NumpyData
from .dtype import Array, import_pyarrow
from .errors import InvalidInput, LimitExceeded
from .index import parse_take, positions
from .manifest import Manifest, leaves
from .mapped import MappedObject
from .nodes import BundleNode, ColumnNode, Selected
from .text import format_size

_SHARING_ROW_BYTES = 16  # of a row that only points to its value, as those of a dictionary do


class Part(NamedTuple):
    """A node, and the rows that are wanted of it. A tensor's slice is in the node itself."""

    node: Selected
    rows: range | Array | None = None

    @property
    def share(self) -> float:
        """How many rows are wanted for each one that the node has."""
        return 1 if self.rows is None else len(self.rows) / (nodes.row_count(self.node) or 1)


def choose(
    manifest: Manifest,
    name: str | None,
    member: str | None,
    index: str | None,
    take: str | None,
    option: str,
) -> Part:
    """As `nodes.select`, with the rows of a table and lists of rows. `take` follows the slice."""
    node = nodes.select(manifest, name, member, None, option)
    if index and not isinstance(node, (BundleNode, ColumnNode)):
        node, index = nodes.select(manifest, name, member, index, option), None
    if take is None and not index:
        return Part(node)
    if (count := nodes.row_count(node)) is None:
        remedy = f"; choose a tensor or a column with {option}" * isinstance(node, BundleNode)
        raise InvalidInput(
            f"cannot take rows: {nodes.label_of(name, node)} {nodes.why_no_rows(node)}{remedy}"
        )
    rows = nodes.rows_in_text(range(count), index, option) if index else range(count)
    return Part(node, rows if take is None else _among(rows, parse_take(take)))


def _among(rows: range, wanted: list[int]) -> Array:
    for extreme in (min(wanted), max(wanted)) if wanted else ():
        if not -len(rows) <= extreme < len(rows):
            raise InvalidInput(f"there is no row {str(extreme)[:40]} among {len(rows)} rows")
    return rows.start + rows.step * positions(wanted, len(rows))


def values_of(stored: MappedObject, part: Part) -> Any:
    """What a file is written from, as `MappedObject.numpy` gives it. A list of rows is a copy."""
    value, rows = stored.numpy(part.node), part.rows
    is_view = rows is None or (isinstance(rows, range) and rows.step == 1)
    if not is_view and (size := _copied_bytes(value, rows)) > limits.TAKE_BYTES:
        raise LimitExceeded(
            f"these rows would be a copy of {format_size(size)}, and the limit is "
            f"{format_size(limits.TAKE_BYTES)}; take fewer at a time, or a slice with no step"
        )
    return tables.select(value, rows)


def _copied_bytes(value: Any, rows: Any) -> int:
    """Found before copying, since a list may ask for the largest row again and again."""
    if isinstance(value, dict):
        members = *value.values(), *(value.hidden if isinstance(value, tables.Table) else ())
        return sum(_copied_bytes(member, rows) for member in members)
    if isinstance(value, ArrowData):
        if isinstance(rows, range):
            rows = np.arange(rows.start, rows.stop, rows.step)
        return sum(_arrow_bytes(chunk, at, at + 1) for chunk, at, _ in value.by_chunk(rows))
    if isinstance(value, (np.ndarray, NumpyData)) and not isinstance(rows, range):
        return value.nbytes // (len(value) or 1) * len(rows)
    if isinstance(value, list):
        counts = Counter(rows).items()
        return sum(n * _leaf_bytes(leaf) for row, n in counts for _, leaf in leaves(value[row]))
    return 0


def _leaf_bytes(leaf: Any) -> int:
    return leaf.nbytes + 64 if hasattr(leaf, "nbytes") else sys.getsizeof(leaf)


def _arrow_bytes(array: Any, starts: Array, stops: Array) -> int:
    """The bytes of some runs of an array's rows, from its offsets alone."""
    pa, kind = import_pyarrow(), array.type
    count = int((stops - starts).sum(dtype=float))
    if not count:
        return 0
    if isinstance(array, pa.ExtensionArray):
        return _arrow_bytes(array.storage, starts, stops)
    if pa.types.is_struct(kind):
        return sum(_arrow_bytes(array.field(i), starts, stops) for i in range(kind.num_fields))
    if pa.types.is_fixed_size_list(kind):
        first, size = array.offset, kind.list_size
        return _arrow_bytes(array.values, (first + starts) * size, (first + stops) * size)
    is_list = isinstance(array, (pa.ListArray, pa.LargeListArray))
    if is_list or kind in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()):
        width = 8 if str(kind).startswith("large_") else 4
        offsets = np.ndarray(len(array) + 1, f"i{width}", array.buffers()[1], array.offset * width)
        starts, stops = offsets[starts].astype(np.int64), offsets[stops].astype(np.int64)
        below = _arrow_bytes(array.values, starts, stops) if is_list else (stops - starts).sum()
        return count * width + int(below)
    is_fixed = pa.types.is_primitive(kind) or isinstance(kind, pa.FixedSizeBinaryType)
    return count * (kind.bit_width // 8 if is_fixed and kind != pa.null() else _SHARING_ROW_BYTES)
