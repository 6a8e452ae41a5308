"""Deciding whether a user's value is stored as a tensor, a column or a pickled object."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ._column import Column, local_column
from ._convert import framework_of, to_array
from ._core.columns import ArrowData, ColumnData, NumpyData, bytes_of, is_column_dtype
from ._core.dtype import import_pyarrow
from ._core.errors import InvalidInput, UnsupportedType
from ._core.packing import Packed, pack_array
from ._core.payload import Part, Region, Stream
from ._from_rows import from_rows, is_text
from ._pickled import Pickled


def to_member(value: Any) -> Part | Packed:
    """Whatever can be a tensor is one."""
    if isinstance(value, Region) and is_column_dtype(value.dtype):
        return pack_array(value.dtype, value.shape, bytes_of(value), value.column_major)
    if isinstance(value, (Region, Stream, Packed)):
        return value
    if isinstance(value, ColumnData):
        return value.pack()
    if isinstance(value, (Column, Pickled)):
        return value.__tensorlib_packed__()
    if _is_arrow(value):
        try:
            return to_array(value)
        except (InvalidInput, UnsupportedType):
            return _from_arrow(value).pack()
    data = _unless_numbers(value)
    return to_array(value) if data is None else data.pack()


def _is_arrow(value: Any) -> bool:
    if framework_of(type(value)) != "pyarrow":  # type: ignore[arg-type]
        return False
    pa = import_pyarrow()
    return isinstance(value, (pa.Array, pa.ChunkedArray))


def _from_arrow(value: Any) -> ArrowData:
    chunks = getattr(value, "chunks", [value])
    return ArrowData.of(import_pyarrow().field("", value.type), chunks)


def _unless_numbers(value: Any) -> ColumnData | None:
    """A column for text, and for NumPy's times and records."""
    if isinstance(value, (np.datetime64, np.timedelta64)):
        value = np.asarray(value)
    if isinstance(value, np.ndarray) and not hasattr(value, "mask"):
        if value.dtype.kind in "USMm" or value.dtype.names:
            return NumpyData(np.asarray(value))
        if value.dtype.kind not in "OT" or value.ndim != 1:
            return None
    elif not isinstance(value, (list, tuple)):
        return None
    # The first row spares a pass over every list of numbers.
    may_be_text = len(value) and (value[0] is None or isinstance(value[0], (str, bytes)))
    return from_rows(value) if may_be_text and is_text(value) else None


def column(values: Iterable[Any]) -> Column:
    """Pack rows into a column, which can be put alone or in a dict.

    Rows may be strings, bytes, arrays, or JSON-like records, and any of them may be `None`. Arrays
    and torch tensors share one dtype and differ only in their first axis. Lists of only integers,
    or only floats, count as arrays. Dicts and mixed values come back as they were, except that
    tuples become lists and NumPy's numbers become Python's.

    The result is read-only and in this process's own memory.

    Args:
        values: A list, an iterator, a NumPy array, or an array of pyarrow, pandas or Polars.

    Raises:
        InvalidInput: The arrays differ in dtype or in a later axis. The message names the row.
        UnsupportedType: A record holds a value that is not JSON-like or bytes.

    Example:
        >>> tokens = tl.column(np.arange(n) for n in (1, 3))
        >>> _ = store.put("data", {"tokens": tokens, "tags": tl.column([{"cat": 1}, {}])})
        >>> data = store.get("data")
        >>> data["tokens"][1], data["tags"][0]
        (array([0, 1, 2]), {'cat': 1})
    """
    if isinstance(values, Column):
        return values
    if isinstance(values, (str, bytes, Mapping)) or not isinstance(values, Iterable):
        raise UnsupportedType(
            f"a column is made from a list or an iterator of rows, not from a "
            f"{type(values).__name__}; for a dict, make a column of each member"
        )
    is_pandas = framework_of(type(values)) == "pandas"
    if hasattr(values, "__arrow_c_stream__") and not is_pandas:
        values = import_pyarrow().chunked_array(values)
    elif is_pandas and getattr(values, "dtype", object) != np.dtype(object):
        values = import_pyarrow().array(values)
    elif is_pandas and not hasattr(values, "dtype"):
        raise UnsupportedType("a data frame is a table, not a column; put it on its own")
    data: ColumnData | None = _from_arrow(values) if _is_arrow(values) else None
    if isinstance(values, np.ndarray):
        data = _unless_numbers(values)
    return local_column(from_rows(values) if data is None else data)
