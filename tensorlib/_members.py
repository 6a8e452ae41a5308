"""Deciding whether a user's value is stored as a tensor, a column or a pickled object."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ._bundle import Bundle
from ._column import Column, local_column
from ._convert import framework_of, to_array
from ._core.columns import ColumnData, NumpyData, bytes_of, is_column_dtype
from ._core.dtype import import_pyarrow
from ._core.errors import UnsupportedType
from ._core.packing import Packed, pack_array
from ._core.payload import Part, Region, Stream
from ._from_frame import from_frame, from_series, is_pandas_column
from ._from_rows import from_rows, from_strings, is_text
from ._from_table import checked_column, from_arrow, from_table, refuse_pointers
from ._pickled import Pickled
from ._source import Sourced


def unpack_table(value: Any) -> Any:
    """A table of any library as a `Table`, and anything else with its values."""
    if isinstance(value, Bundle):
        return value if (table := value.__tensorlib_table__()) is None else table
    if isinstance(value, (Mapping, Sourced)):  # some answer to any attribute, or raise KeyError
        return value
    framework = framework_of(type(value))  # type: ignore[arg-type]
    if framework == "pandas":
        return from_frame(value) if isinstance(value, sys.modules["pandas"].DataFrame) else value
    return value if framework not in (None, "pyarrow") else from_table(value)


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
        return to_member(from_arrow(import_pyarrow().field("", value.type), value))
    if is_pandas_column(value):
        return to_member(from_series(value))
    data = _unless_numbers(value)
    return to_array(value) if data is None else data.pack()


def _is_arrow(value: Any) -> bool:
    if framework_of(type(value)) != "pyarrow":  # type: ignore[arg-type]
        return False
    pa = import_pyarrow()
    return isinstance(value, (pa.Array, pa.ChunkedArray))


def _from_arrow(value: Any) -> ColumnData:
    return checked_column(import_pyarrow().field("", value.type), value)


def _unless_numbers(value: Any) -> ColumnData | None:
    """A column for text, and for NumPy's times and records."""
    if isinstance(value, (np.datetime64, np.timedelta64, np.void)):
        value = np.asarray(value)
    if isinstance(value, (list, tuple)):
        return from_rows(value) if _is_text(value) else None
    if not isinstance(value, np.ndarray) or hasattr(type(value), "mask"):
        return None
    array = np.asarray(value)
    if is_column_dtype(array.dtype):
        return NumpyData(array)
    is_strings = array.dtype.kind == "T" or (array.dtype.kind == "O" and _is_text(array.ravel()))
    return from_strings(array) if is_strings else None


def _is_text(values: Any) -> bool:
    # The first row spares a pass over every list of numbers.
    return bool(len(values)) and isinstance(values[0], str | bytes | None) and is_text(values)


def _from_pandas(values: Any) -> Any:
    if isinstance(getattr(values, "dtype", None), np.dtype) and values.dtype.kind in "Ofc":
        return values.to_numpy()  # pyarrow would guess at objects, and make NaN a null
    pa = import_pyarrow()
    try:
        return pa.array(values)
    except (pa.ArrowException, TypeError) as error:
        raise UnsupportedType(f"Arrow cannot hold these values ({error}); convert them") from None


def column(values: Iterable[Any]) -> Column:
    """Pack rows into a column, which can be put alone or in a dict.

    Rows may be strings, bytes, arrays, or JSON-like records, and any of them may be `None`. Arrays
    and torch tensors share one dtype and differ only in their first axis. Lists of only integers,
    or only floats, count as arrays. Dicts and mixed values come back as they were, except that
    tuples become lists, and NumPy's numbers and subclasses, such as enums, become the plain type.

    The result is read-only and in this process's own memory. An Arrow array, and a NumPy array of
    strings, times or records, is not copied until the put. An iterator is read many rows at a time,
    so it must give a new object for each.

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
    if hasattr(type(values), "columns"):
        raise UnsupportedType("this is a table, not a column; put it on its own, or in a dict")
    is_one_value = isinstance(values, (str, bytes, bytearray, Mapping))
    if is_one_value or not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0:
        remedy = "make a column of each member" if isinstance(values, Mapping) else "wrap it in []"
        raise UnsupportedType(
            f"a column is made from a list or an iterator of rows, not from a "
            f"{type(values).__name__} that is one value; {remedy}"
        )
    if framework_of(type(values)) == "pandas":
        values = _from_pandas(values)
    elif hasattr(values, "__arrow_c_stream__") and not _is_arrow(values):
        refuse_pointers(values)
        values = import_pyarrow().chunked_array(values)
    if _is_arrow(values):
        return local_column(_from_arrow(values))
    data = _unless_numbers(values) if isinstance(values, np.ndarray) else None
    return local_column(from_rows(values) if data is None else data)
