"""Turning the tables of pyarrow, of exporters of Arrow streams and of `datasets` into a `Table`."""

import sys
from itertools import chain
from typing import Any

import numpy as np

from ._core.chunks import Checker, contains
from ._core.columns import ArrowData
from ._core.dtype import Array, import_pyarrow
from ._core.errors import InvalidInput, TensorlibError, UnsupportedType
from ._core.limits import MIB
from ._core.payload import Stream
from ._core.tables import Description, Field, Table, encode_schema, index_names, nulls_are_nan
from ._core.text import quoted
from ._interop import arrow
from ._interop.dense import Dense

_TAKEN_ROWS = 1 << 16  # at a time, so that 32-bit offsets are enough for them


def _is_coded_extension(kind: Any) -> bool:
    pa = import_pyarrow()
    return pa.types.is_dictionary(kind) and isinstance(kind.value_type, pa.BaseExtensionType)


def checked_column(field: Any, column: Any) -> ArrowData:
    if contains(field.type, _is_coded_extension):
        raise UnsupportedType(
            "Arrow cannot store a dictionary of an extension type; decode it, or if it came from "
            "pandas, put the frame itself"
        )
    chunks, checker = getattr(column, "chunks", [column]), Checker()
    for chunk in chunks:
        checker.check(chunk)
    return ArrowData.of(field, chunks)


def _member(field: Any, column: Any, nan: bool) -> tuple[Array | Stream | ArrowData, bool]:
    """A tensor if it can be one, and whether its NaN stand for nulls."""
    nan = nan and bool(column.null_count or field.type.num_fields)  # spares the search for NaN
    chunks, dense = getattr(column, "chunks", [column]), Dense.of(field.type, nan)
    if dense is None or not all(map(dense.accepts, chunks)):
        return checked_column(field, column), False
    is_view = len(chunks) == 1 and not dense.has_nulls and dense.dtype != np.bool_
    if is_view or column.get_total_buffer_size() < MIB:
        return dense.array(chunks), dense.has_nulls
    shape = dense.shape(len(column))
    stream = Stream(dense.dtype, shape, lambda: chain.from_iterable(map(dense.pieces, chunks)))
    return stream, dense.has_nulls


def from_arrow(field: Any, column: Any) -> Array | Stream | ArrowData:
    return _member(field, column, False)[0]


def from_table(value: Any) -> Any:
    """A `Table`, or else the value with the same contents."""
    # By its own module, since many programs have another one that is called `datasets`.
    if isinstance(value, getattr(sys.modules.get("datasets.arrow_dataset"), "Dataset", ())):
        value = _rows_of_dataset(value)
    elif not hasattr(value, "__arrow_c_stream__"):
        return value
    pa = import_pyarrow()
    if not isinstance(value, (pa.Table, pa.RecordBatch, pa.ChunkedArray)):
        refuse_pointers(value)
        is_reader = isinstance(value, pa.RecordBatchReader)
        value = value.read_all() if is_reader else arrow.from_stream(value)
    if isinstance(value, pa.ChunkedArray):
        return value
    schema, members, fields, hidden = value.schema, {}, [], []
    names, index = set[str](), set(index_names(schema))
    for field, column, nan in zip(schema, value.columns, nulls_are_nan(schema), strict=True):
        if field.name in names:
            raise InvalidInput(f"the table has two columns named {quoted(field.name)}; rename one")
        names.add(field.name)
        try:
            member, nan_is_null = _member(field, column, nan)
        except TensorlibError as error:
            raise type(error)(f"column {quoted(field.name)}: {error}") from None
        if field.name in index and isinstance(member, ArrowData):
            fields.append(Field(None, True))
            hidden.append(member)
        else:
            fields.append(Field(field.name, False, nan_is_null))
            members[field.name] = member
    return Table(members, Description(encode_schema(schema), fields, len(value)), hidden)


def refuse_pointers(value: Any) -> None:
    """Polars exports a column of Python objects as their addresses."""
    if type(value).__module__.partition(".")[0] == "polars":
        for series in value.get_columns() if hasattr(value, "get_columns") else [value]:
            if series.dtype.is_object():
                raise UnsupportedType(
                    f"column {quoted(series.name)} holds Python objects; convert it, or give "
                    "its .to_list() to tl.column or tl.pickled"
                )


def _rows_of_dataset(dataset: Any) -> Any:
    """Its rows as they are stored, in the order that `select` or `shuffle` gave them.

    Its own way to do that makes a table of each row first, which takes many times as long.
    """
    table, order = dataset.data.table, dataset._indices  # noqa: SLF001
    if order is None:
        return table
    pa, rows = import_pyarrow(), order.column(0).to_numpy().astype(np.int64)
    blocks = np.split(rows, range(_TAKEN_ROWS, len(rows), _TAKEN_ROWS))
    columns = []
    for field, column in zip(table.schema, table.columns, strict=True):
        data = checked_column(field, column)
        chunks = [chunk for block in blocks for chunk in data.take(block).arrow().chunks]
        columns.append(pa.chunked_array(chunks, field.type))
    return pa.Table.from_arrays(columns, schema=table.schema)
