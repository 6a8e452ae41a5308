"""Writing a table, or any tensors and columns of one length, as Arrow or Parquet."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .._core.chunks import cast, has_dictionary, size_of, trimmed
from .._core.columns import ArrowData, NumpyData
from .._core.dtype import import_pyarrow
from .._core.errors import UnsupportedType
from .._core.tables import Field, Table, index_names, nulls_are_nan, select
from .._core.text import quoted
from .._interop.dense import Dense
from .._interop.tables import count_rows, schema_of, to_column
from . import structure, table_note
from .structure import CHUNK, Encoded, Metadata, Segment
from .table_note import Note, NumpyColumn

pa = import_pyarrow()

_OURS = (structure.NOTE.encode(), table_note.KEY)  # in a table that was read from one of our files


class Output:
    """A value that has been found to be a table. A format may adjust it before `encode`."""

    def __init__(self, value: Any, metadata: Metadata) -> None:
        is_table = isinstance(value, Table)
        flat, self._texts = structure.flatten({} if is_table else value, metadata)
        self._value: Any = value if is_table else flat
        self.schema = schema_of(self._value)
        self.members = value.sources() if is_table else list(flat.values())
        if not self.members:
            raise UnsupportedType("a table needs a column, and this has none; use safetensors")
        self.rows = count_rows(self._value, "use safetensors or npz")
        if len(set(self.schema.names)) < len(self.members):
            raise UnsupportedType("two columns would be saved under one name; rename one")
        self.given = list(self.schema)  # the fields as the writer gets them
        self.written = list(pa.ipc.read_schema(self.schema.serialize()))  # and as they are read
        self.dictionaries: dict[int, Any] = {}  # those that a reader will not find

    def _column(self, position: int, rows: range, copy: bool = False) -> Any:
        member, field = select(self.members[position], rows), self.schema.field(position)
        member = member.copy() if copy and isinstance(member, np.ndarray) else member
        is_table = isinstance(self._value, Table)
        nan_is_null = is_table and self._value.description.fields[position].nan_is_null
        column, kind = to_column(member, field, nan_is_null), self.given[position].type
        if kind != field.type:
            return cast(column, kind)
        return pa.chunked_array(list(map(trimmed, column.chunks)), kind)

    def sample(self, position: int) -> Any:
        """The first row of a column, or none of a tensor, whose rows may be of any size."""
        is_tensor = isinstance(self.members[position], np.ndarray)
        return self._column(position, range(0 if is_tensor else min(1, self.rows)))

    def unify(self, position: int) -> Any:
        """Give all chunks of a column the same dictionaries."""
        member, name = self.members[position], self.schema.names[position]
        column = member.arrow()
        first = getattr(column.chunk(0), "dictionary", None)
        if first is not None and all(chunk.dictionary.equals(first) for chunk in column.chunks):
            return column
        try:
            column = column.unify_dictionaries()
        except pa.ArrowException as error:
            raise UnsupportedType(
                f"column {quoted(name)} has several dictionaries, which cannot be made one "
                f"({quoted(str(error))}); use arrows, the stream format"
            ) from None
        self.members[position] = ArrowData.of(member.field, column.chunks)
        return column

    def _note(self) -> Note:
        note, nan = Note(), nulls_are_nan(self.schema)
        for i, member in enumerate(self.members):
            if isinstance(member, NumpyData):
                array = member.numpy(None)
                descr = repr(np.lib.format.dtype_to_descr(array.dtype))
                note.columns[i] = NumpyColumn(descr, array.shape[1:] if array.ndim else None)
            elif isinstance(member, ArrowData):
                dense = Dense.of(member.field.type, nan[i])
                if dense and all(map(dense.accepts, member.arrow().chunks)):
                    note.columns[i] = None
        if not pa.schema(self.written).equals(pa.schema(list(self.schema)), check_metadata=True):
            note.original = table_note.serialized(list(self.schema))
        note.dictionaries = {i: table_note.write_array(d) for i, d in self.dictionaries.items()}
        if not isinstance(self._value, Table):
            # As a table, pandas would be given each of these rows flat.
            note.is_dict = any(getattr(member, "ndim", 0) > 2 for member in self.members)
        elif self._value.description.frame or not self._loads_as_it_is(nan):
            note.fields, note.frame = self._value.description.fields, self._value.description.frame
        return note

    def _loads_as_it_is(self, nan: list[bool]) -> bool:
        index, fields = set(index_names(self.schema)), self._value.description.fields
        for name, how, member, may in zip(
            self.schema.names, fields, self.members, nan, strict=True
        ):
            is_hidden = name in index and not isinstance(member, np.ndarray)
            if how != Field(None if is_hidden else name, is_hidden, how.nan_is_null and may):
                return False
        return True

    def _step(self) -> int:
        """The rows in a batch, which should outweigh the dictionaries that it may repeat."""
        size = repeated = 0
        for member in self.members:
            if isinstance(member, ArrowData):
                chunks = member.arrow().chunks
                size += sum(map(size_of, chunks))
                if has_dictionary(member.field.type):
                    whole = (getattr(chunk, "dictionary", chunk) for chunk in chunks)
                    repeated += max(map(size_of, whole))
            else:
                size += member.nbytes
        return max(1, self.rows * max(CHUNK, repeated) // max(size, self.rows, 1))

    def encode(self, new_writer: Callable[..., Any], copy: bool = False) -> Encoded:
        """``new_writer`` makes one of pyarrow's writers from a file and a schema."""
        metadata = {key.encode(): text.encode() for key, text in self._texts.items()}
        theirs = self.schema.metadata or {}
        metadata |= {k: v for k, v in theirs.items() if k not in _OURS}
        if (note := self._note()) != Note():
            note.written = table_note.serialized(self.written)
            metadata[table_note.KEY] = note.encode()
        schema, step = pa.schema(self.given, metadata), self._step()

        def segments() -> Iterator[Segment]:
            sink = structure.Sink()
            with new_writer(sink, schema) as writer:
                for first in range(0, self.rows, step):
                    rows = range(self.rows)[first : first + step]
                    columns = [self._column(i, rows, copy) for i in range(len(schema))]
                    writer.write_table(pa.Table.from_arrays(columns, schema=schema))
                    yield b"".join(sink.take())
            yield b"".join(sink.take())

        return Encoded(segments(), None)
