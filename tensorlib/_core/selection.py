"""Choosing rows in text, as HTTP and the command line do, and getting their values.

Choosing needs only the manifest, so the service can do it without loading pyarrow.
"""

import operator
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import msgspec
import numpy as np

from . import limits, nodes, tables
from .columns import ArrowData, NumpyData
from .dtype import Array, import_pyarrow
from .errors import BadIndexText, InvalidInput, LimitExceeded, NotFound, TensorlibError
from .handle import Path, Place
from .index import parse_index, parse_take, positions
from .manifest import Manifest, dotted, leaves, path_key
from .mapped import MappedObject
from .nodes import BundleNode, ColumnNode, PickledNode, Selected, TensorNode
from .ranges import with_labels
from .text import format_size, quoted

_SORTING_BYTES = 64  # that it takes to find each row's chunk, however small the row is
_VIEW_BYTES = 16  # of one of Arrow's string views, which begins with its length


class Part(NamedTuple):
    """A node, and the rows that are wanted of it. A tensor's slice is in the node itself."""

    node: Selected
    rows: range | Array | None = None
    # If several members were chosen: those, by key. The node is then a dict of only them.
    members: dict[Any, Selected] | None = None

    @property
    def share(self) -> float:
        """How many rows are wanted for each one that the node has."""
        return 1 if self.rows is None else len(self.rows) / (nodes.row_count(self.node) or 1)


def choose(
    manifest: Manifest,
    name: str | None,
    member: str | list[str] | None,
    index: str | None,
    take: str | list[int] | None,
    option: str,
    place: Place | None = None,
    *,
    list_hint: str = "",
) -> Part:
    """The part that a user asks for. Each of `place`, `member`, `index` and `take` counts within
    the one before.

    `option` is how that user gives a member, such as `--member`.
    """
    whole, members = nodes.root(manifest) if place is None else _located(manifest, place), None
    node: Selected
    if isinstance(member, list):
        members = _members(whole, name, member)
        node = BundleNode(manifest, {key: each.raw for key, each in members.items()}, whole.path)
    else:
        node = whole if member is None else _member(whole, name, member)
    list_hint = list_hint or f"for a list of rows use {option.replace('member', 'take')}"
    if index and isinstance(node, TensorNode):
        node, index = _view(node, index, list_hint), None
    if isinstance(node, ColumnNode) and node.place.view:  # a handle's rows, which may be a copy
        node, rows = node.with_rows(range(node.spec.length)), node.rows
    elif take is None and not index:
        return Part(node, None, members)
    else:
        rows = range(checked_row_count(node, name, option))
    rows = _sliced(rows, index, list_hint) if index else rows
    wanted = parse_take(take) if isinstance(take, str) else take
    return Part(node, rows if wanted is None else _among(rows, wanted), members)


def _located(manifest: Manifest, place: Place) -> Selected:
    node = nodes.locate(manifest, place)
    if place.member is None or not isinstance(node, TensorNode):
        return node
    if not (paths := node.paths()):  # the bytes of a column or a pickled object
        raise NotFound("the handle names a member that the object does not have")
    return TensorNode(manifest, node.raw, paths[0], node.view)


def checked_row_count(node: Selected, name: str | None, option: str) -> int:
    """As `nodes.row_count`, but it says why a node has no rows."""
    if (count := nodes.row_count(node)) is not None:
        return count
    what = f"{quoted(dotted(node.path))} of {quoted(name)}" if node.path else quoted(name)
    if isinstance(node, PickledNode):
        raise InvalidInput(f"{what} is a pickled object, which only Python's .unpickle() can open")
    if isinstance(node, TensorNode):
        raise InvalidInput(f"this view of {what} has no axes, so it has no rows")
    reason, found = "it is empty", dict[int | None, str]()
    for column in nodes.table_columns(node):
        length = nodes.length_of(column)
        words = "no" if length is None else length
        found.setdefault(length, f"{quoted(dotted(column.path))} has {words}")
        if length is None or len(found) > 1:
            reason = f"{found.get(None) or ' rows and '.join(found.values())} rows"
            break
    raise InvalidInput(
        f"{what} is a bundle but not a table, as {reason}; "
        f"choose a tensor or a column with {option}"
    )


def _members(whole: Selected, name: str | None, members: list[str]) -> dict[Any, Selected]:
    """One of the dict's own keys stays as it is, since it may be a number."""
    if not members:
        raise InvalidInput("the list of members is empty; leave it out to get them all")
    if len(members) > limits.CHOSEN_MEMBERS:
        raise LimitExceeded(f"choose at most {limits.CHOSEN_MEMBERS} members at a time")
    found = ((text, _member(whole, name, text)) for text in dict.fromkeys(members))
    return {node.path[-1] if node.path[:-1] == whole.path else text: node for text, node in found}


def _member(whole: Selected, name: str | None, member: str) -> Selected:
    node = whole.find(member)
    if node is None:
        with suppress(msgspec.DecodeError, UnicodeError):
            keys = msgspec.json.decode(member, type=tuple[str | int, ...])
            node = nodes.descend(whole.manifest, whole.path + keys) if keys else None
    if isinstance(node, Selected):
        return node
    known = "it is not a bundle"
    if isinstance(whole, BundleNode):
        known = f"its keys begin {quoted(list(islice(whole.raw, 10)))}"
    raise NotFound(
        f"{quoted(name)} has no tensor or dict named {quoted(member)}, and no such column; {known}"
    )


def namer(whole: nodes.Node) -> Callable[[Path], str]:
    """Gives the `member` that chooses a path: dotted, or a JSON list where that fits several."""
    if not _may_be_ambiguous(whole.raw):
        return dotted
    counts = Counter(map(hash, _all_dotted(whole.raw, "")))  # the texts can be long

    def name_of(path: Path) -> str:
        if counts[hash(text := dotted(path))] > 1:
            text = msgspec.json.encode(path).decode()
            while hash(text) in counts:  # a key that looks like a list comes first
                text += " "
        return text

    return name_of


def _may_be_ambiguous(raw: Any) -> bool:
    if type(raw) not in (dict, list):
        return False
    items = raw.values() if type(raw) is dict else raw
    branches = [item for item in items if type(item) in (dict, list)]
    if type(raw) is dict:
        has_dots = branches and any("." in str(key) for key in raw)
        if has_dots or any(type(key) is int and str(key) in raw for key in raw):
            return True
    return any(map(_may_be_ambiguous, branches))


def _all_dotted(raw: Any, prefix: str) -> Iterator[str]:
    for key, item in raw.items() if type(raw) is dict else enumerate(raw):
        yield f"{prefix}{key}"
        if type(item) in (dict, list):
            yield from _all_dotted(item, f"{prefix}{key}.")


def _parsed(index: str, list_hint: str) -> tuple[Any, ...]:
    if "[" in index.strip()[1:]:  # NumPy's way to write a list; Python's remedy is no use here
        raise BadIndexText(f"the slice {quoted(index)} has a list within it; {list_hint}")
    return parse_index(index)


def _view(node: TensorNode, index: str, list_hint: str) -> TensorNode:
    parts = _parsed(index, list_hint)
    try:
        return TensorNode(node.manifest, node.raw, node.path, node.layout[parts])
    except TensorlibError:
        raise
    except (IndexError, ValueError) as error:
        is_like_list = len(parts) > 1 and all(type(part) is int for part in parts)
        raise InvalidInput(
            f"cannot take {quoted(index)} of the shape {node.layout.shape}: {error}"
            + f"; {list_hint}" * is_like_list
        ) from None


def _sliced(rows: range, index: str, list_hint: str) -> range:
    """Of a column or a table. A number gives a range too, so that one row is still a table."""
    part, *more = [part for part in _parsed(index, list_hint) if part is not ...] or [slice(None)]
    if more or part is None:
        raise InvalidInput(
            f"rows are chosen by one number or one start:stop:step, not {quoted(index)}; "
            + list_hint
        )
    if not isinstance(part, slice):
        (row,) = _among(rows, [operator.index(part)]).tolist()
        return range(row, row + 1)
    if part.step == 0:
        raise InvalidInput(f"cannot take {quoted(index)}: a slice's step cannot be zero")
    rows = rows[part]
    # A step that is never taken may be too large for NumPy.
    return rows if len(rows) > 1 else range(rows[0], rows[0] + 1) if rows else range(0)


def _among(rows: range, wanted: list[int]) -> Array:
    for extreme in (min(wanted), max(wanted)) if wanted else ():
        if not -len(rows) <= extreme < len(rows):
            raise InvalidInput(f"there is no row {str(extreme)[:40]} among {len(rows)} rows")
    found: Array = rows.start + rows.step * positions(wanted, len(rows))
    return found


def values_of(stored: MappedObject, part: Part, with_index: bool = True) -> Any:
    """What a file is written from, as `MappedObject.numpy` gives it. A list of rows is a copy.

    Keeping a frame's index takes pyarrow, which a format that has no index can do without.
    """
    return values_of_all([(stored, part)], with_index)[0]


def values_of_all(
    parts: Iterable[tuple[MappedObject, Part]],
    with_index: bool,
    take: Callable[[Array, Array], Array] = operator.getitem,
) -> list[Any]:
    """As `values_of`, with one limit for all their copies. `take` gives the rows of a tensor."""
    found = [(all_rows(stored, part, with_index), part) for stored, part in parts]
    if (size := sum(_added_bytes(value, part) for value, part in found)) > limits.TAKE_BYTES:
        raise LimitExceeded(
            f"these rows would be a copy of {format_size(size)}, and the limit is "
            f"{format_size(limits.TAKE_BYTES)}; take fewer at a time, or a slice with no step"
        )

    def chosen(value: Any, rows: range | Array | None) -> Any:
        result = tables.select(value, rows, None, take)
        if with_index and rows is not None and isinstance(value, tables.Table):
            return with_labels(result, rows, value.description.rows)
        return result

    return [chosen(value, part.rows) for value, part in found]


def all_rows(stored: MappedObject, part: Part, with_index: bool) -> Any:
    """The value from which a part's rows are taken, which copies nothing."""
    if part.members is None:
        return stored.numpy(part.node)
    path, members = part.node.path, part.members
    is_table = with_index and path_key(path) in (stored.manifest.tables or ())
    if is_table and all(each.path[:-1] == path for each in members.values()):
        table = nodes.locate(stored.manifest, Place(path))
        return tables.select(stored.numpy(table), None, members)
    return {key: stored.numpy(each) for key, each in members.items()}


def _added_bytes(value: Any, part: Part) -> int:
    node, rows = part.node, part.rows
    if rows is None and isinstance(node, TensorNode):  # a handle's view may be a broadcast
        return node.nbytes if node.nbytes > node.entry.nbytes else 0
    is_view = rows is None or (isinstance(rows, range) and rows.step == 1)
    return 0 if is_view else _copied_bytes(value, rows)


def _copied_bytes(value: Any, rows: Any) -> int:
    """Found before copying, since a list may ask for the largest row again and again."""
    if isinstance(value, dict):
        members = *value.values(), *(value.hidden if isinstance(value, tables.Table) else ())
        return sum(_copied_bytes(member, rows) for member in members)
    if isinstance(value, ArrowData):
        if len(rows) * _SORTING_BYTES > limits.TAKE_BYTES:
            return len(rows) * _SORTING_BYTES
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
    if kind in (pa.string_view(), pa.binary_view()):
        if count * _VIEW_BYTES > limits.TAKE_BYTES:
            return count * _VIEW_BYTES
        runs = stops - starts
        rows = np.arange(count) + np.repeat(stops - np.cumsum(runs), runs) + array.offset
        lengths = np.ndarray(array.offset + len(array), "i4", array.buffers()[1], 0, _VIEW_BYTES)
        return count * _VIEW_BYTES + int(lengths[rows].sum(dtype=np.int64))
    with suppress(ValueError):  # a dictionary has a width too, that of its indices
        return int(count * kind.bit_width // 8)
    # A rarer type: an average share for each row, and at worst all of it for each repeat.
    repeats = int(np.unique(starts, return_counts=True)[1].max()) - 1
    return int(array.get_total_buffer_size() * (count / len(array) + repeats))
