"""A dict of tensors and columns as a pyarrow table."""

from typing import Any

import numpy as np

from .._core.chunks import storage_of, unwrapped
from .._core.columns import ColumnData
from .._core.dtype import import_pyarrow
from .._core.errors import Damaged, UnsupportedType
from .._core.tables import Table
from .._core.text import quoted
from . import arrow
from .dense import from_tensor

_OWN_DICT = "put the columns in a dict of their own"


def _has_rows(member: Any) -> bool:
    return isinstance(member, ColumnData) or (isinstance(member, np.ndarray) and member.ndim > 0)


def count_rows(value: dict[Any, Any], remedy: str = _OWN_DICT) -> int:
    """The length that all members have, or the reason why they are not a table."""
    if isinstance(value, Table):
        if any(not _has_rows(m) or len(m) != value.description.rows for m in value.sources()):
            raise Damaged("the table's description does not match its columns")
        return value.description.rows
    lengths: dict[int, Any] = {}
    for key, member in value.items():
        if not _has_rows(member):
            if isinstance(member, (dict, list)):
                remedy = "take an inner dict" if isinstance(member, dict) else "use tl.column"
            raise UnsupportedType(
                f"the bundle is not a table, as {quoted(key)} is neither a column nor a tensor "
                f"with rows; {remedy}"
            )
        lengths.setdefault(len(member), key)
    if len(lengths) > 1:
        found = (f"{quoted(key)} has {length}" for length, key in list(lengths.items())[:2])
        raise UnsupportedType(
            f"a table needs columns of one length, and {' rows and '.join(found)}; {remedy}"
        )
    return next(iter(lengths), 0)


def to_column(member: Any, field: Any, nan_is_null: bool = False) -> Any:
    """A member as the chunked array of its field."""
    pa = import_pyarrow()
    if isinstance(member, np.ndarray):
        return pa.chunked_array(from_tensor(member, field.type, nan_is_null), field.type)
    column = member.arrow()
    if column.type == field.type:
        return column
    try:  # an extension type was registered after the chunks were read
        chunks = [unwrapped(chunk).view(storage_of(field.type)) for chunk in column.chunks]
        if isinstance(field.type, pa.BaseExtensionType):
            chunks = list(map(field.type.wrap_array, chunks))
        return pa.chunked_array(chunks, field.type)
    except pa.ArrowException:
        raise Damaged("the table's schema does not match its columns") from None


def schema_of(value: dict[Any, Any]) -> Any:
    """Of all its fields, even those that only a frame has. It raises if Arrow lacks a dtype."""
    pa = import_pyarrow()

    def field_of(name: str, member: Any) -> Any:
        try:
            if isinstance(member, np.ndarray):
                return pa.field(name, arrow.column_type(member.dtype, member.shape))
            return member.field.with_name(name)
        except UnsupportedType as error:
            raise UnsupportedType(f"column {quoted(name)}: {error}") from None

    if not isinstance(value, Table):
        return pa.schema([field_of(str(key), member) for key, member in value.items()])
    schema = value.description.arrow_schema()
    for field, member in zip(schema, value.sources(), strict=True):
        if isinstance(member, np.ndarray) and field.type == pa.null():  # it stands for any dtype
            field_of(field.name, member)
    return schema


def build_table(value: dict[Any, Any], schema: Any) -> Any:
    pa, rows = import_pyarrow(), count_rows(value)
    if not len(schema):
        return pa.table({"": pa.nulls(rows)}, metadata=schema.metadata).select([])
    if isinstance(value, Table):
        flags = [field.nan_is_null for field in value.description.fields]
        columns = map(to_column, value.sources(), schema, flags)
    else:
        columns = map(to_column, value.values(), schema)
    return pa.Table.from_arrays(list(columns), schema=schema)


def to_table(value: dict[Any, Any]) -> Any:
    """The pyarrow table of a `Table`, or of a flat dict of arrays and `ColumnData`."""
    count_rows(value)
    table = build_table(value, schema_of(value))
    if isinstance(value, Table):
        return table.select([i for i, f in enumerate(value.description.fields) if f.in_table])
    return table
