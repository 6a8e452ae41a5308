"""Column: rows that are not dense numbers, such as text, ragged arrays and records."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import Any, SupportsIndex, overload

import msgspec
import numpy as np

from ._core.columns import ColumnData, column_data
from ._core.dtype import Array
from ._core.errors import CopyRequired, UnsupportedType
from ._core.handle import Path, Place
from ._core.index import positions
from ._core.nodes import rows_of_view, view_of_rows
from ._core.packing import Packed, in_memory
from ._core.rowreaders import Reader
from ._core.specs import ColumnSpec
from ._core.text import quoted
from ._source import Source, Sourced


class Column(Sourced, Sequence[Any]):
    """A read-only sequence of rows of any Arrow type, or of NumPy strings, times or records.

    A stored column keeps no Python object for its rows, so any number of processes can read it
    and still share one copy. It keeps its object's memory alive, and so does every slice, array
    and Arrow array that is taken from it. It pickles as its handle. A column from
    `tensorlib.column` or `take` is in no store, and pickles as its values.

    Example:
        >>> _ = store.put("paths", ["a.png", "b.png", None])
        >>> paths = store.get("paths")
        >>> len(paths), paths[0], paths[1:].tolist()
        (3, 'a.png', ['b.png', None])
    """

    __slots__ = ("_data", "_direct", "_loaded", "_path", "_read", "_rows")
    _data: ColumnData | None  # the whole column; None if it could not be attached when unpickled
    _loaded: Column | None  # its stand-in then
    _direct: int  # below this, an index can go to `_read` as it is
    _path: Path
    _read: Reader | None  # made by the first read of a row
    _rows: range

    __hash__ = object.__hash__

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise UnsupportedType("make a Column with tensorlib.column, or get one from a store")

    @classmethod
    def _make(cls, source: Source, path: Path, rows: range, data: ColumnData | None) -> Column:
        self = object.__new__(cls)
        if len(rows) < 2:  # a step that is never taken may be too large for NumPy
            rows = rows_of_view(view_of_rows(rows))
        self._source, self._path, self._rows, self._data = source, path, rows, data
        self._read = self._loaded = None
        self._direct = 0
        return self

    def __tensorlib_part__(self) -> tuple[Source, Place]:
        return self._source, Place(self._path, None, view_of_rows(self._rows))

    def __tensorlib_data__(self) -> ColumnData:
        """Just its own rows."""
        data, rows = self._open()
        return data.slice(rows)

    def __tensorlib_packed__(self) -> Packed:
        return self.__tensorlib_data__().pack()

    def _open(self) -> tuple[ColumnData, range]:
        if self._data is None and self._loaded is None:
            self._loaded, self._read = self._source.load(self.__tensorlib_part__()[1]), None
        if self._loaded is not None:
            self = self._loaded
        assert self._data is not None
        return self._data, self._rows

    @overload
    def __getitem__(self, index: SupportsIndex) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> Column: ...
    def __getitem__(self, index: Any) -> Any:
        """One row as a Python value, or a slice of the rows as a column over the same memory.

        A list of numbers is a read-only NumPy view, a null is `None`, and any other Arrow value is
        what pyarrow's `as_py()` gives. A row of a NumPy array is what NumPy gives.

        Args:
            index: An integer or a slice. For a list of rows, use `take`.

        Raises:
            IndexError: The index is out of range, or is neither an integer nor a slice.
        """
        read = self._read
        if type(index) is int and index >= 0 and index < self._direct:  # faster than a range
            return read(index)  # type: ignore[misc]
        try:
            row = self._rows[index]
        except IndexError:
            raise IndexError(f"there is no row {index} in a column of {len(self)} rows") from None
        except TypeError:
            raise IndexError(
                f"a column's index is an integer or a slice, not {quoted(index)}; "
                "for a list of rows, use .take()"
            ) from None
        if read is not None and type(row) is int:
            return read(row)
        return self._slice_or_first_read(index)

    def _slice_or_first_read(self, index: Any) -> Any:
        if self._loaded is not None:
            return self._loaded[index]
        if isinstance(index, slice):  # before any loading, so that only these rows are fetched
            return self._make(self._source, self._path, self._rows[index], self._data)
        if self._data is not None:
            self._read = read = self._data.read
            self._direct = len(self._rows) if self._rows == range(len(self._rows)) else 0
        else:
            fetch, find = self._source.reader(self.__tensorlib_part__()[1]), self._rows.index
            self._read = read = lambda row: fetch(find(row))
        return read(self._rows[index])  # another thread may have cleared `_read` by now

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Any]:
        data, rows = self._open()
        return map(data.read, rows)

    def __contains__(self, value: object) -> bool:
        return _comparable(value) in map(_comparable, self)

    def index(self, value: Any, start: int = 0, stop: int | None = None) -> int:
        """The number of the first row that equals a value, as for a list.

        Args:
            value: What to look for. An array or a list equals a row with the same numbers.
            start: The first row to look at.
            stop: The row at which to stop, which is not looked at.

        Raises:
            ValueError: There is no such row.
        """
        found = operator.indexOf(map(_comparable, self[start:stop]), _comparable(value))
        return range(len(self))[start:stop][found]

    def count(self, value: Any) -> int:
        """How many rows equal a value.

        Args:
            value: What to look for, as for `index`.
        """
        return operator.countOf(map(_comparable, self), _comparable(value))

    def __eq__(self, other: object) -> bool:
        """By the rows, against a column or a list."""
        if isinstance(other, (Column, list)):
            if self is other or len(self) != len(other):
                return self is other
            return all(map(operator.eq, map(_comparable, self), map(_comparable, other)))
        if np.isscalar(other) or isinstance(other, np.ndarray):
            raise UnsupportedType("a column does not compare row by row; compare its .numpy()")
        return NotImplemented

    @property
    def type(self) -> str:
        """The name of its Arrow type or NumPy dtype, such as `large_string`, or `records`."""
        if self._data is None and self._rows:
            return self[:0].type  # so that no rows are fetched
        return self._open()[0].type

    @property
    def nbytes(self) -> int:
        """The bytes of its rows. A slice keeps all of its object alive, which may be more."""
        return self.__tensorlib_data__().nbytes

    def latest(self) -> Column:
        """This column if its version is still current, else the same rows of the newest version.

        A whole column follows its name to any length. This one stays valid.

        Raises:
            NotFound: The name was deleted, or has expired.
            VersionConflict: The newest version has no such column, or this is a slice and that
                version has another length.
        """
        latest: Column = self._source.latest(self)
        return latest

    def take(self, indices: Any) -> Column:
        """A copy of some rows, in this process's own memory.

        The values of a dictionary or of a list view may still be shared, and keep their memory.

        Args:
            indices: A sequence or array of row numbers, in any order. Negative ones count from
                the end.

        Raises:
            IndexError: One is out of range, or is not an integer.

        Example:
            >>> tl.column(["a", "b", "c"]).take([2, 0, -1]).tolist()
            ['c', 'a', 'c']
        """
        if self._data is None and self._loaded is None:
            place, numbers = self.__tensorlib_part__()[1], positions(indices, len(self))
            taken: Column = self._source.take(place, numbers)
            return taken
        data, rows = self._open()
        return local_column(data.take(rows.start + rows.step * positions(indices, len(rows))))

    def tolist(self) -> list[Any]:
        """A copy of the rows as plain Python values. Arrays become nested lists.

        A NumPy array gives its own `tolist()`, in which times of nanoseconds are integers.
        """
        return self.__tensorlib_data__().tolist()

    def arrow(self) -> Any:
        """A `pyarrow.ChunkedArray` over the same memory, which it keeps alive and cannot write to.

        A slice with a step, and a column that was a NumPy array, are copied. Records are binary
        values that hold MessagePack, and arrays of a dtype that Arrow lacks are their bytes.

        Raises:
            UnsupportedType: Arrow cannot hold the values of a NumPy array.
        """
        return self.__tensorlib_data__().arrow()

    def numpy(self, copy: bool | None = None) -> Array:
        """The rows as a NumPy array.

        A column that was a NumPy array of strings, times or records gives that array again, over
        the same memory and read-only. Any other is copied. Floats and times then have NaN and NaT
        for their nulls, lists of a fixed size add axes, and what NumPy has no dtype for becomes an
        array of objects.

        Args:
            copy: `True` always gives a private copy, and `False` never does.

        Raises:
            CopyRequired: `copy` is `False`, and the column was not a NumPy array.
        """
        return self.__tensorlib_data__().numpy(copy)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        array = self.numpy(copy)
        if copy is False and dtype is not None and dtype != array.dtype:
            raise CopyRequired(f"the column is {array.dtype}, so {dtype} needs a copy")
        return np.asarray(array, dtype)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.arrow().__arrow_c_stream__(requested_schema)

    def __tensorlib_by_value__(self) -> tuple[Any, ...]:
        spec, data, index = in_memory(self.__tensorlib_packed__())
        return _from_bytes, (msgspec.structs.astuple(spec), data, index)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._source.reduce(self) or self.__tensorlib_by_value__()

    def __copy__(self) -> Column:
        return self

    def __deepcopy__(self, memo: object) -> Column:
        spec, data, index = self.__tensorlib_by_value__()[1]
        return _from_bytes(spec, data if data.flags.owndata else data.copy(), index)

    def __repr__(self) -> str:
        facts = [] if self.name is None else [repr(self.name)]
        facts += [] if self.version is None else [f"version={self.version}"]
        facts.append(f"rows={len(self)}")
        if self._data is None and self._loaded is None:
            return f"Column({', '.join(facts)})"
        return f"Column({', '.join(facts)}, type={quoted(self.type, 120)})"


make_column = Column._make


def _comparable(row: Any) -> Any:
    """Arrays and NumPy's records as Python's values, which compare as a whole."""
    if isinstance(row, (np.ndarray, np.void)):
        return row.tolist() if row.dtype.names is None else _comparable(row.tolist())
    if type(row) in (list, tuple):
        return type(row)(map(_comparable, row))
    return row


def local_column(data: ColumnData) -> Column:
    return make_column(Source(None), (), range(len(data)), data)


def _from_bytes(spec: tuple[Any, ...], data: Array, index: Array) -> Column:
    """Pickles name this function."""
    return local_column(column_data(ColumnSpec(*spec), data, index))
