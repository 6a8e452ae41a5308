"""The origin's side: what to send for a request."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, TypeAlias

import msgspec
import numpy as np
from msgspec.structs import replace

from tensorlib._core.columns import ArrowData, ColumnData
from tensorlib._core.dtype import Array, as_bits
from tensorlib._core.errors import InvalidInput
from tensorlib._core.handle import place_of
from tensorlib._core.limits import MIB
from tensorlib._core.manifest import Entry, Manifest, format_of
from tensorlib._core.mapped import MappedObject
from tensorlib._core.nodes import (
    BundleNode,
    ColumnNode,
    PackedNode,
    Selected,
    TensorNode,
    locate,
    node_of,
    root,
    row_count,
    table_columns,
)
from tensorlib._core.objectfile import LINK, SMALL, Header
from tensorlib._core.packing import Packed, pack_arrow
from tensorlib._core.parts import Wanted
from tensorlib._core.payload import Part, Region, Stream
from tensorlib._core.specs import Spec, encode_spec, spec_of

from .frame import Head

# A manifest, the size of its data, and that data.
_Part: TypeAlias = tuple[Manifest, int, Iterable[Array]]

_COPIED_AT_ONCE = 16 * MIB


def cuts_rows(header: Header, wanted: Wanted | None) -> bool:
    """Whether it may need pyarrow, or a step for each row. That is work for a helper process."""
    if header.flags & LINK and _windows(header.decode()):
        return True
    if wanted is None:
        return False
    place = place_of(wanted.handle)
    is_column = place.member is None and place.view is not None and not wanted.outline
    is_small = header.data_size < SMALL and not header.flags & LINK
    return not is_small and (is_column or bool(wanted.rows))


def is_brief(wanted: Wanted) -> bool:
    """Only a column's rows with a step are copied in any number."""
    place = place_of(wanted.handle)
    return place.member is not None or place.view is None or place.view[1] == (1,)


def contents(stored: MappedObject, wanted: Wanted | None) -> tuple[Head, bytes, Iterable[Array]]:
    """The head, manifest and data: of the part that is wanted if that saves enough, else of all.

    A whole copy is worth more than its size says: it serves every later view too.
    """
    header = stored.header
    head = Head(header.id, header.version, header.name, header.data_size, format=header.format)
    part = None if wanted is None else _part(stored, wanted)
    if part is None and not header.flags & LINK:
        return head, header.manifest, [stored.memory[stored.start :][: header.data_size]]
    manifest, size, data = part or _compact(stored)
    is_outline = bool(part and wanted and wanted.outline and _comes_in_parts(stored))
    is_link = bool(wanted and not part and _is_strided(stored))
    head = head._replace(
        data_size=size,
        is_view=is_link or bool(part and not is_outline),
        is_link=is_link,
        is_outline=is_outline,
        format=format_of(manifest.tree),
    )
    return head, msgspec.msgpack.encode(manifest), data


def _is_strided(stored: MappedObject) -> bool:
    """The views in handles would not fit a copy of such a link, so none may have its id."""
    return bool(stored.header.flags & LINK) and any(e.is_strided for e in stored.manifest.entries)


def _comes_in_parts(stored: MappedObject) -> bool:
    """Whether the object is worth an outline. Of the older kinds, only a table of tensors is."""
    top = root(stored.manifest)
    if _is_strided(stored):
        return False
    if format_of(top.raw) > 1 or not isinstance(top, BundleNode):
        return isinstance(top, (BundleNode, ColumnNode))
    return all(isinstance(each, TensorNode) for each in table_columns(top)) and bool(row_count(top))


def _part(stored: MappedObject, wanted: Wanted) -> _Part | None:
    header, place = stored.header, place_of(wanted.handle)
    node, is_strided = locate(stored.manifest, place), _is_strided(stored)
    if wanted.rows and max(wanted.rows) >= _length(node):
        raise InvalidInput("rows= has a row that the view lacks")
    is_link = header.flags & LINK
    size = sum(each.nbytes for each in stored.manifest.entries) if is_link else header.data_size
    if size < SMALL and not is_strided:
        return None
    if wanted.outline and _comes_in_parts(stored):
        outline = msgspec.msgpack.encode(_outline(stored.manifest)) if is_link else header.manifest
        return _tensor(np.frombuffer(outline, np.uint8), "uint8", b"")
    if isinstance(node, TensorNode) and place.member is not None:
        if node.entry.is_strided and place.view is None:
            raise InvalidInput("the handle of a link's strided member must have its view")
        array, metadata = as_bits(stored.numpy(node)), stored.manifest.metadata
        part = _tensor(array, node.entry.dtype, metadata, wanted.rows)
    elif isinstance(node, PackedNode):
        part = _packed(_cut(stored, node, wanted.rows), stored.manifest.metadata)
    else:
        return None
    # Columns are read on their own far more often than the tensors of a model are.
    share = 0.5 if format_of(stored.manifest.tree) == 1 else 0.9
    return part if is_strided or part[1] <= size * share else None


def _outline(link: Manifest) -> Manifest:
    """A link's manifest as an ordinary object would have it. Tied tensors stay so."""
    entries, offsets, size = [], dict[object, int](), 0
    for i, each in enumerate(link.entries):
        key = i if each.is_strided else (each.offset, each.nbytes)
        offset = offsets.setdefault(key, size + -size % 64)
        entries.append(Entry(each.dtype, each.shape, offset, each.column_major))
        size = max(size, offset + each.nbytes)
    return replace(link, entries=entries)


def _windows(link: Manifest) -> list[ColumnNode]:
    """Its columns that are some of the rows of a base's."""
    nodes = node_of(link, [link.tree, link.tables], ()).members()
    return [*{n.spec: n for n in nodes if isinstance(n, ColumnNode) and n.spec.window}.values()]


def _respecified(raw: Any, specs: dict[Spec, Spec]) -> Any:
    if type(raw) is dict:
        return {key: _respecified(item, specs) for key, item in raw.items()}
    if type(raw) is list:
        return [_respecified(item, specs) for item in raw]
    spec = spec_of(raw)
    return encode_spec(specs[spec]) if spec in specs and spec else raw


def _compact(stored: MappedObject) -> _Part:
    """A link as an ordinary object that has only the link's own elements and rows."""
    link, array = stored.manifest, stored.arrays()
    entries, specs, cut = list(link.entries), dict[Spec, Spec](), dict[int, Part]()
    for node in _windows(link):
        packed, data, index = _cut(stored, node, ()), node.spec.data, node.spec.index
        specs[node.spec] = replace(packed.spec, data=data, index=index)
        for i, part in (data, packed.data), (index, packed.chunks):
            # An offset that no other has, so that it is tied to none.
            cut[i], entries[i] = part, Entry(entries[i].dtype, part.shape, -1 - i)
    tree, tables = _respecified([link.tree, link.tables], specs)
    manifest = _outline(replace(link, entries=entries, tree=tree, tables=tables))

    def pieces() -> Iterator[Array]:
        end = 0
        for i, entry in enumerate(manifest.entries):
            if entry.offset >= end:
                yield np.zeros(entry.offset - end, np.uint8)
                part, end = cut[i] if i in cut else array(i), entry.offset + entry.nbytes
                if isinstance(part, np.ndarray):
                    yield as_bits(part.T if entry.column_major else part)
                elif isinstance(part, Stream):
                    yield from part.chunks()

    size = max((each.offset + each.nbytes for each in manifest.entries), default=0)
    return manifest, size, (piece for piece in pieces() if piece.size)


def _length(node: Selected) -> int:
    if isinstance(node, TensorNode) and node.layout.shape:
        return node.layout.shape[0]
    return len(node.rows) if isinstance(node, ColumnNode) else 0


def _tensor(array: Array, dtype: str, metadata: bytes, rows: tuple[int, ...] = ()) -> _Part:
    data: Iterable[Array]
    if rows:
        entry = Entry(dtype, (len(rows), *array.shape[1:]), 0)
        data = (array[row, ...] for row in rows)
    else:
        # A view that runs down columns is read, and kept, in that order.
        strides = [abs(step) for step, n in zip(array.strides, array.shape, strict=True) if n > 1]
        by_column = len(strides) > 1 and strides == sorted(strides)
        entry, data = Entry(dtype, array.shape, 0, by_column), [array.T if by_column else array]
    return Manifest([entry], 0, metadata), entry.nbytes, data


def _cut(stored: MappedObject, node: PackedNode, rows: tuple[int, ...]) -> Packed:
    if not isinstance(node, ColumnNode) or not (node.place.view or rows or node.spec.window):
        return Packed(node.spec, *stored.parts(node))
    column: ColumnData = stored.column(node)
    if rows:
        chosen: range | Array = np.array([node.rows[row] for row in rows], np.int64)
    elif node.rows.step * node.spec.rows.step == 1 or not node.rows:
        return column.slice(node.rows).pack()
    else:
        chosen = node.rows
    if not isinstance(column, ArrowData):
        return column.take(np.asarray(chosen)).pack()
    step = _COPIED_AT_ONCE * node.spec.stored // node.entry.nbytes or 1
    starts = range(0, len(chosen), step)

    def chunks() -> Iterable[object]:
        for start in starts:
            yield from column.take(np.asarray(chosen[start : start + step])).arrow().chunks

    return pack_arrow(column.field, chunks, node.spec.type)


def _packed(packed: Packed, metadata: bytes) -> _Part:
    spec, data, index = packed.spec, packed.data, packed.chunks
    assert not isinstance(data, Region)
    gap = np.zeros(-index.nbytes % 64, np.uint8)
    entries = [Entry("uint8", data.shape, index.nbytes + len(gap)), Entry("int64", index.shape, 0)]
    tree = encode_spec(replace(spec, data=0, index=1))
    pieces = chain([index, gap], data.chunks() if isinstance(data, Stream) else [data])
    return Manifest(entries, tree, metadata), entries[0].offset + entries[0].nbytes, pieces
