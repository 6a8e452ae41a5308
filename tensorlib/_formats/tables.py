"""What Arrow and Parquet share: a table is a bundle of columns."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from .._core.dtype import Array, DType
from .._core.errors import InvalidInput, UnsupportedType
from .._core.index import Shape
from .._core.layout import checked_shape
from .._core.limits import MIB
from .._core.payload import Stream
from .._core.text import quoted
from .._interop import arrow
from . import structure
from .structure import CHUNK, NOTE, Columns, Encoded, Loaded, Metadata, Segment

pa = arrow.import_pyarrow()

explained = partial(structure.explained, (pa.ArrowException, OverflowError))

# A table is read in one pass for each group of columns of this size, which is held in memory. A
# pass for each column would take time that grows with the square of the table's width.
_GROUP_BYTES = 16 * MIB


class Column(NamedTuple):
    """A column that can be a tensor. All but its name comes from `arrow.row_format`."""

    name: str
    dtype: DType
    row_shape: Shape
    axes: Shape

    @property
    def width(self) -> int:
        return math.prod(self.row_shape)

    @property
    def row_bytes(self) -> int:
        return self.width * self.dtype.itemsize


class Table(Protocol):
    """An open file. Its methods raise ValueError, or an error of pyarrow's, if it is damaged."""

    schema: Any
    rows: int

    def list_widths(self, names: list[str]) -> list[int]:
        """The length of the first row of each of these plain lists. `chunks` checks the others."""

    def chunks(self, columns: list[Column]) -> Iterator[tuple[Column, Array]]:
        """The values of some columns in one pass, those of each in their logical order."""


def read(open_table: Callable[[], Table], what: str, wanted: Columns) -> Loaded:
    with explained(what):
        table = open_table()
        columns = _columns(table, wanted)
        # Only our own note: what pandas and others keep there describes their own types.
        note = (table.schema.metadata or {}).get(NOTE.encode())
        texts = {NOTE: note.decode()} if note else {}
    streams: dict[str, Stream] = {}
    for members in structure.split(columns, lambda c: table.rows * c.row_bytes, _GROUP_BYTES):
        group = _Group(table, members, what)
        for column in members:
            shape = checked_shape([(table.rows, *column.row_shape)[axis] for axis in column.axes])
            chunks = partial(group.chunks, column)
            streams[column.name] = Stream(column.dtype, shape, chunks, False, len(streams))
    return structure.unflatten(streams, texts, wanted)


def _columns(table: Table, wanted: Columns) -> list[Column]:
    present = Counter(table.schema.names)
    columns: dict[str, Column] = {}
    lists, refused = [], []
    for name in present if wanted is None else structure.choose(present, wanted):
        if present[name] > 1:
            raise InvalidInput(
                f"two columns are named {quoted(name)}; choose others, or rename one"
            )
        kind = table.schema.field(name).type
        try:
            columns[name] = Column(name, *arrow.row_format(kind))
        except UnsupportedType as error:
            refused.append(f"column {quoted(name)}: {error}")
        if arrow.is_plain_list(kind):
            lists.append(name)
    if refused:
        raise structure.refusal(refused, list(columns))
    for name, width in zip(lists, table.list_widths(lists) if lists else (), strict=True):
        columns[name] = columns[name]._replace(row_shape=(width,))
    return list(columns.values())


class _Group:
    """Columns that are read together, and kept until each is asked for."""

    def __init__(self, table: Table, columns: list[Column], what: str) -> None:
        self._table = table
        self._columns = columns
        self._what = what
        self._held: dict[str, bytearray] = {}

    def chunks(self, column: Column) -> Iterator[Array]:
        if column.name not in self._held:
            self._held = {each.name: bytearray() for each in self._columns}
            with explained(self._what):
                for each, chunk in self._table.chunks(self._columns):
                    if len(self._columns) == 1:  # it may be of any size
                        yield chunk
                    else:
                        self._held[each.name] += chunk.tobytes()
        yield np.frombuffer(self._held.pop(column.name), column.dtype)


def write(
    value: Any, metadata: Metadata, new_writer: Callable[..., Any], copy: bool | None = None
) -> Encoded:
    """``new_writer`` makes one of pyarrow's writers from a file and a schema."""
    arrays, texts = structure.flatten(value, metadata)
    fields = []
    for name, array in arrays.items():
        try:
            fields.append(pa.field(name, arrow.column_type(array.dtype, array.shape)))
        except UnsupportedType as error:
            raise UnsupportedType(f"column {quoted(name)}: {error}") from None
    lengths = {len(array) for array in arrays.values()}
    if len(lengths) != 1:
        raise UnsupportedType(
            f"a table needs columns of one length, and these have {quoted(sorted(lengths))} rows; "
            "use safetensors"
        )
    schema = pa.schema(fields, metadata=texts)
    step = max(1, CHUNK // sum(math.prod(a.shape[1:]) * a.itemsize for a in arrays.values()))

    def segments() -> Iterator[Segment]:
        sink = structure.Sink()
        with new_writer(sink, schema) as writer:
            for first in range(0, min(lengths), step):
                columns = [arrow.export(a[first : first + step], copy) for a in arrays.values()]
                writer.write_batch(pa.record_batch(columns, schema=schema))
                yield b"".join(sink.take())
        yield b"".join(sink.take())

    return Encoded(segments(), None)
