"""A dict of tensors and columns as a pandas frame.

pyarrow gives many frames back with other dtypes, labels or objects. So each column of a frame that
was put has a recipe, which is a list that begins with one of the words in `_series`.
"""

import json
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from .._core.chunks import cast, without_views
from .._core.columns import ArrowData, NumpyData
from .._core.dtype import import_pyarrow, kind_of
from .._core.errors import TensorlibError, UnsupportedType
from .._core.rowreaders import RECORDS, encoding_of
from .._core.tables import Axis, Table, index_names
from .._core.text import quoted
from .tables import build_table, schema_of, to_column

pa = import_pyarrow()
pa.array(pd.array([], "period[D]"))  # makes pandas register its Arrow types, as its readers do

_MARKERS = np.array([None, np.nan, pd.NA, pd.NaT], object)


def to_frame(value: dict[Any, Any], rows: int) -> Any:
    try:
        if not isinstance(value, Table):
            return _joined(list(map(_plain, value.values())), pd.RangeIndex(rows), pd.Index(value))
        return _as_it_was(value) if value.description.frame else _as_pandas_reads(value)
    except (TensorlibError, MemoryError):
        raise
    except (pa.ArrowException, ValueError, TypeError, LookupError, AttributeError) as error:
        raise UnsupportedType(
            f"pandas cannot hold this table ({quoted(str(error))}); use .table()"
        ) from None


def _to_pandas(table: Any) -> Any:
    """As pandas' readers do it: pyarrow 18 does not know that pandas 3 has a dtype for text."""
    for i, field in enumerate(table.schema):
        if field.type.num_fields and (plain := without_views(field)).type != field.type:
            table = table.set_column(i, plain, cast(table.column(i), plain.type))
    text = pd.Index([""]).dtype
    if isinstance(text, pd.StringDtype) and pa.cpp_version_info.major < 19:
        kinds = pa.string(), pa.large_string(), pa.string_view()
        return table.to_pandas(types_mapper=dict.fromkeys(kinds, text).get)
    return table.to_pandas()


def _joined(columns: list[Any], index: Any, labels: Any) -> Any:
    frame = pd.DataFrame(dict(enumerate(columns)), pd.RangeIndex(len(index)), copy=False)
    frame.index, frame.columns = index, labels
    return frame


def _objects(rows: Any, count: int) -> Any:
    return pd.Series(np.fromiter(rows, object, count), dtype=object)


def _rows(member: Any) -> Any:
    """A copy of each row, as the member gives it."""
    if isinstance(member, np.ndarray):
        return _objects(member.copy(), len(member))
    rows = map(member.read, range(len(member)))
    return _objects((r.copy() if isinstance(r, np.ndarray) else r for r in rows), len(member))


def _plain(member: Any) -> Any:
    if isinstance(member, NumpyData):
        array = np.atleast_1d(member.numpy(None))
        if array.ndim == 1 and array.dtype.kind in "MmU":
            return pd.Series(array, copy=True)
    elif isinstance(member, np.ndarray):
        is_number = member.ndim == 1 and not kind_of(member.dtype).extended
        return pd.Series(member, copy=True) if is_number else _rows(member)
    if encoding_of(member.field):
        return _rows(member)
    return _to_pandas(pa.table({"": member.arrow()}))[""]


def _as_pandas_reads(table: Table) -> Any:
    schema = schema_of(table)
    frame = _to_pandas(build_table(table, schema))
    for field, member in zip(schema, table.sources(), strict=True):
        if encoding_of(field) and field.name in frame:
            frame[field.name] = _rows(member).set_axis(frame.index)
    if attributes := (schema.metadata or {}).get(b"PANDAS_ATTRS"):
        frame.attrs = json.loads(attributes)
    return frame


def _as_it_was(table: Table) -> Any:
    description, schema = table.description, table.description.arrow_schema()
    assert description.frame
    index, labels = description.frame.index, description.frame.labels
    columns, positions, levels = [], [], {}
    for how, field, member in zip(description.fields, schema, table.sources(), strict=True):
        series = _series(how.recipe, field, member, how.nan_is_null)
        if how.label is None:
            levels[field.name] = series
        else:
            columns.append(series)
            positions.append(how.label)
    stored = [levels[name] for name in reversed(index_names(schema))]
    rows = [_range(level, description.rows) if level else stored.pop() for level in index.levels]
    names = _index(labels, list(map(_labels, labels.levels)))
    names = names if positions == list(range(len(names))) else names.take(positions)
    frame = _joined(columns, _index(index, rows), names)
    frame.attrs = json.loads(description.frame.attributes)
    return frame


def _range(level: list[int], rows: int) -> Any:
    """As in pyarrow, some of the rows are numbered anew."""
    return pd.RangeIndex(*level) if len(range(*level)) == rows else pd.RangeIndex(rows)


def _labels(level: list[Any]) -> Any:
    if isinstance(level[0], int):
        return pd.RangeIndex(*level)
    recipe, streams = level
    table = pa.concat_tables(pa.ipc.open_stream(stream).read_all() for stream in streams)
    table.validate(full=True)  # they may come from the note in a file
    return _series(recipe, table.field(0), ArrowData.of(table.field(0), table.column(0).chunks))


def _hashable(name: Any) -> Any:
    return tuple(map(_hashable, name)) if isinstance(name, list) else name


def _index(axis: Axis, levels: list[Any]) -> Any:
    levels = [pd.Index(level, dtype=level.dtype, tupleize_cols=False) for level in levels]
    names = list(map(_hashable, axis.names))
    if axis.is_multi:
        return pd.MultiIndex.from_arrays(levels, names=names)
    index = levels[0].set_names(names)
    if axis.frequency and isinstance(index, (pd.DatetimeIndex, pd.TimedeltaIndex)):
        with suppress(ValueError):  # some of the rows may not have it
            return type(index)(index, freq=axis.frequency)
    return index


def _series(recipe: list[Any], field: Any, member: Any, nan_is_null: bool = False) -> Any:
    word, *details = recipe
    if word == "sparse":
        dense = _series(details[0], field, member)
        return dense.astype(pd.SparseDtype(dense.dtype, details[1]))
    if word == "objects":
        return _object_series(*details, field=field, member=member)
    if word == "numpy" and isinstance(member, np.ndarray):
        return pd.Series(member, copy=True)
    column = to_column(member, field, nan_is_null)
    if word == "category":
        array = column.unify_dictionaries().combine_chunks()
        inner = pa.field("", array.type.value_type)
        categories = _series(details[0], inner, ArrowData.of(inner, [array.dictionary]))
        dtype = pd.CategoricalDtype(pd.Index(categories, tupleize_cols=False), array.type.ordered)
        return pd.Series(pd.Categorical.from_codes(array.indices.fill_null(-1), dtype=dtype))
    if word == "arrow":
        dtype = pd.ArrowDtype(field.type)
    elif word == "string":
        dtype = pd.StringDtype(details[0], np.nan) if details[1] else pd.StringDtype(details[0])
    elif word == "numpy" or pa.types.is_timestamp(field.type) or pa.types.is_duration(field.type):
        return column.to_pandas().copy()
    else:
        dtype = pd.api.types.pandas_dtype(details[0])
    return pd.Series(dtype.__from_arrow__(column), dtype=dtype)


def _object_series(how: str, markers: bytes, *, field: Any, member: Any) -> Any:
    if how in ("records", "tuple records"):  # a dictionary does not keep the mark of its values
        member = ArrowData.of(field.with_metadata({RECORDS: b""}), member.arrow().chunks)
    if how == "rows":
        series = _rows(member)
    else:
        rows = member.arrow().to_pandas() if how == "pandas" else member.tolist()
        if kind := {"bool": bool, "int": int}.get(how):
            rows = (row if np.isnan(row) else kind(row) for row in rows)
        elif how.startswith("tuple"):
            rows = (row if row is None else tuple(row) for row in rows)
        series = _objects(rows, len(member))
    if not markers:
        return series
    values = series.to_numpy(copy=True)
    is_missing = pd.isna(values)
    values[is_missing] = _MARKERS[np.resize(np.frombuffer(markers, np.uint8), is_missing.sum())]
    return pd.Series(values, dtype=object)
