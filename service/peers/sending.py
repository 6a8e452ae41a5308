"""The origin's side: what to send for a request."""

from collections.abc import Iterable
from itertools import chain
from typing import TypeAlias

import msgspec
import numpy as np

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
    root,
    row_count,
    table_columns,
)
from tensorlib._core.objectfile import SMALL, Header
from tensorlib._core.packing import Packed, pack_arrow
from tensorlib._core.parts import Wanted
from tensorlib._core.payload import Region, Stream
from tensorlib._core.specs import encode_spec

from .frame import Head

# A manifest, the size of its data, and that data.
_Part: TypeAlias = tuple[Manifest, int, Iterable[Array]]

_COPIED_AT_ONCE = 16 * MIB


def cuts_rows(header: Header, wanted: Wanted) -> bool:
    """Whether it may need pyarrow, or a step for each row. That is work for a helper process."""
    place = place_of(wanted.handle)
    is_column = place.member is None and place.view is not None and not wanted.outline
    return header.data_size >= SMALL and (is_column or bool(wanted.rows))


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
    if wanted is None or part is None:
        return head, header.manifest, [stored.memory[stored.start :][: header.data_size]]
    manifest, size, data = part
    is_outline = wanted.outline and _comes_in_parts(stored)
    head = head._replace(
        data_size=size,
        is_view=not is_outline,
        is_outline=is_outline,
        format=format_of(manifest.tree),
    )
    return head, msgspec.msgpack.encode(manifest), data


def _comes_in_parts(stored: MappedObject) -> bool:
    """Whether the object is worth an outline. Of the older kinds, only a table of tensors is."""
    top = root(stored.manifest)
    if stored.header.format > 1 or not isinstance(top, BundleNode):
        return isinstance(top, (BundleNode, ColumnNode))
    return all(isinstance(each, TensorNode) for each in table_columns(top)) and bool(row_count(top))


def _part(stored: MappedObject, wanted: Wanted) -> _Part | None:
    header, place = stored.header, place_of(wanted.handle)
    node = locate(stored.manifest, place)
    if wanted.rows and max(wanted.rows) >= _length(node):
        raise InvalidInput("rows= has a row that the view lacks")
    if header.data_size < SMALL:
        return None
    if wanted.outline and _comes_in_parts(stored):
        return _tensor(np.frombuffer(header.manifest, np.uint8), "uint8", b"")
    # Columns are read on their own far more often than the tensors of a model are.
    most = header.data_size * (0.5 if header.format == 1 else 0.9)
    if isinstance(node, TensorNode) and place.member is not None:
        array, metadata = as_bits(stored.numpy(node)), stored.manifest.metadata
        part = _tensor(array, node.entry.dtype, metadata, wanted.rows)
    elif isinstance(node, PackedNode):
        part = _packed(_cut(stored, node, wanted.rows), stored.manifest.metadata)
    else:
        return None
    return part if part[1] <= most else None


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
    if not isinstance(node, ColumnNode) or (node.place.view is None and not rows):
        return Packed(node.spec, *stored.parts(node))
    column: ColumnData = stored.column(node)
    if rows:
        chosen: range | Array = np.array([node.rows[row] for row in rows], np.int64)
    elif node.rows.step == 1 or not node.rows:
        return column.slice(node.rows).pack()
    else:
        chosen = node.rows
    if not isinstance(column, ArrowData):
        return column.take(np.asarray(chosen)).pack()
    step = _COPIED_AT_ONCE * node.spec.length // node.entry.nbytes or 1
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
    tree = encode_spec(msgspec.structs.replace(spec, data=0, index=1))
    pieces = chain([index, gap], data.chunks() if isinstance(data, Stream) else [data])
    return Manifest(entries, tree, metadata), entries[0].offset + entries[0].nbytes, pieces
