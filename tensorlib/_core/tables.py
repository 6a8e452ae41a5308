"""A table as a value: the dict of its columns, with what it takes to build the original again."""

import io
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from operator import getitem
from typing import Any

import msgspec
import numpy as np

from .chunks import contains
from .columns import as_slice
from .dtype import Array, import_pyarrow
from .errors import Damaged, NotFound
from .specs import Length
from .text import quoted

_FLOATS = ("float16", "float32", "float64")


def encode_schema(schema: Any) -> bytes:
    """An IPC message, or else an empty Parquet file.

    pyarrow's Parquet reader names the entries of a map after its field. Nothing else can make
    such a type again, and without the name two schemas are not equal in their metadata.
    """
    pa, message = import_pyarrow(), bytes(schema.serialize())
    has_maps = any(contains(kind, pa.types.is_map) for kind in schema.types)
    if has_maps and not decode_schema(message).equals(schema, check_metadata=True):
        import pyarrow.parquet as pq

        for is_standard in (True, False):  # older files name the items of lists otherwise
            with suppress(pa.ArrowException, OSError):
                file = io.BytesIO()
                pq.write_metadata(schema, file, use_compliant_nested_type=is_standard)
                if decode_schema(file.getvalue()).equals(schema, check_metadata=True):
                    return file.getvalue()
    return message


def decode_schema(data: bytes) -> Any:
    pa = import_pyarrow()
    if not data.startswith(b"PAR1"):
        return pa.ipc.read_schema(pa.py_buffer(data))
    import pyarrow.parquet as pq

    return pq.ParquetFile(pa.BufferReader(data)).schema_arrow


class Field(msgspec.Struct, frozen=True, array_like=True):
    """Where the values of one field of the schema are."""

    key: str | int | None  # of its member; None if it has none, like a frame's index
    hidden: bool = False  # whether they are in a hidden member, even if there is a key too
    nan_is_null: bool = False
    in_table: bool = True  # or only in the frame, like the index of some chosen columns
    recipe: Any = None  # how to make a frame's column again; see _interop/frames.py
    label: Length | None = None  # its position among the frame's labels; None for the index


class Axis(msgspec.Struct, frozen=True, array_like=True):
    """A frame's index, or its labels."""

    # For each level: the start, stop and step of a range, or else None for the next field of the
    # index. Those of the labels are a recipe, and an Arrow IPC stream of the values.
    levels: list[Any]
    names: list[Any]
    is_multi: bool
    frequency: str | None


class Frame(msgspec.Struct, frozen=True, array_like=True):
    index: Axis
    labels: Axis
    attributes: str  # JSON


class Description(msgspec.Struct, frozen=True, array_like=True):
    schema: bytes  # from `encode_schema`
    fields: list[Field]
    rows: Length
    frame: Frame | None = None  # unless pyarrow gives the frame back as it was

    def arrow_schema(self) -> Any:
        pa = import_pyarrow()
        try:
            schema = decode_schema(self.schema)
        except (pa.ArrowException, OSError, ValueError) as error:
            raise Damaged(f"the table's schema cannot be read: {error}") from None
        if len(schema) != len(self.fields):
            raise Damaged("the table's schema does not match its columns")
        return schema


class Table(dict[Any, Any]):
    """Its members by key. `hidden` has one more for each field that is marked so, in order."""

    def __init__(
        self, members: Mapping[Any, Any], description: Description, hidden: list[Any]
    ) -> None:
        super().__init__(members)
        self.description = description
        self.hidden = hidden

    @classmethod
    def decode(cls, members: Mapping[Any, Any], parts: list[Any]) -> "Table":
        """From its members, and the values of what `encode` gave."""
        try:
            description = msgspec.msgpack.decode(parts[0].tobytes(), type=Description)
        except (ValueError, LookupError, AttributeError, msgspec.DecodeError, RecursionError):
            raise Damaged("the table's description cannot be read") from None
        keys = [field.key for field in description.fields if field.key is not None]
        hidden = sum(field.hidden for field in description.fields)
        is_placed = all(field.hidden or field.key is not None for field in description.fields)
        if not is_placed or keys != list(members) or hidden != len(parts) - 1:
            raise Damaged("the table's description does not match its columns")
        return cls(members, description, parts[1:])

    def encode(self) -> list[Any]:
        """What is stored beside the members: the description as bytes, then the hidden ones."""
        return [np.frombuffer(msgspec.msgpack.encode(self.description), np.uint8), *self.hidden]

    def sources(self) -> list[Any]:
        """The member that has the values of each field."""
        hidden = iter(self.hidden)
        return [next(hidden) if f.hidden else self[f.key] for f in self.description.fields]


def select(
    value: Any,
    rows: range | Array | None = None,
    keys: Iterable[Any] | None = None,
    take: Callable[[Array, Array], Array] = getitem,
) -> Any:
    """Some rows, or some members, of a value as `MappedObject.numpy` gives it.

    A table stays one, with its schema and its index. `rows` must be in range and not negative,
    and every member must have rows. A range with no step copies nothing. `take` gives a list of
    rows of a tensor.
    """
    if keys is not None:
        value = _with_keys(value, list(dict.fromkeys(keys)))
    if rows is None:
        return value
    if isinstance(value, dict):
        members = {key: select(member, rows, None, take) for key, member in value.items()}
        if not isinstance(value, Table):
            return members
        description = msgspec.structs.replace(value.description, rows=len(rows))
        return Table(members, description, [select(member, rows) for member in value.hidden])
    if isinstance(value, list):
        return [value[row] for row in rows]
    if isinstance(value, np.ndarray):
        return value[as_slice(rows)] if isinstance(rows, range) else take(value, rows)
    return value.slice(rows) if isinstance(rows, range) else value.take(rows)


def _with_keys(value: dict[Any, Any], keys: list[Any]) -> dict[Any, Any]:
    for key in keys:
        if key not in value:
            raise NotFound(f"there is no column {quoted(key)}; there are {quoted(list(value))}")
    members = {key: value[key] for key in keys}
    if not isinstance(value, Table):
        return members
    fields, sources = value.description.fields, value.sources()
    schema, places = value.description.arrow_schema(), {f.key: i for i, f in enumerate(fields)}
    kept = {places[key]: fields[places[key]] for key in keys}
    index = set(index_names(schema))
    for i, name in enumerate(schema.names):
        if name in index and i not in kept:
            kept[i] = msgspec.structs.replace(fields[i], key=None, hidden=True, in_table=False)
    schema = import_pyarrow().schema(map(schema.field, kept), schema.metadata)
    description = msgspec.structs.replace(
        value.description, schema=encode_schema(schema), fields=list(kept.values())
    )
    return Table(members, description, [sources[i] for i, field in kept.items() if field.hidden])


class _PandasColumn(msgspec.Struct):
    name: Any = None
    field_name: Any = None
    numpy_type: Any = None


class _Pandas(msgspec.Struct):
    index_columns: list[str | dict[str, Any]] = []  # a dict stands for a range
    columns: list[_PandasColumn] = []


def _pandas_note(schema: Any) -> _Pandas:
    try:
        # Not msgspec's parser, as a label that is NaN is written bare.
        return msgspec.convert(schema.pandas_metadata or {}, _Pandas)
    except (ValueError, msgspec.ValidationError, RecursionError):
        return _Pandas()


def index_names(schema: Any) -> list[str]:
    """The fields in which pandas wrote a frame's index."""
    return [name for name in _pandas_note(schema).index_columns if isinstance(name, str)]


def has_own_index(table: Table) -> bool:
    """Whether it has an index that is neither a member nor just the numbers of its rows."""
    if any(field.key is None for field in table.description.fields):
        return True
    levels = _pandas_note(table.description.arrow_schema()).index_columns
    ranges = (level for level in levels if isinstance(level, dict))
    return any([*map(level.get, ("name", "start", "step"))] != [None, 0, 1] for level in ranges)


def indexed(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    """The keys that lead to each table in a value that has an index of its own."""
    if isinstance(value, Table):
        if has_own_index(value):
            yield path
    elif isinstance(value, (dict, list)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from indexed(item, (*path, key))


def nulls_are_nan(schema: Any) -> list[bool]:
    """For each field, whether pandas wrote it from NumPy's floats, whose NaN it turns into null."""
    dtypes = {str(c.field_name or c.name): c.numpy_type for c in _pandas_note(schema).columns}
    return [
        dtypes.get(field.name) in (("object",) if field.type.num_fields else _FLOATS)
        for field in schema
    ]
