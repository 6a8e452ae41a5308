"""Rows: a bundle of columns, read across."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, SupportsIndex, overload

from ._column import Column
from ._core.dtype import kind_of
from ._core.errors import InvalidInput, UnsupportedType
from ._core.handle import Path
from ._core.index import positions
from ._core.manifest import dotted
from ._core.text import quoted
from ._source import Sourced
from ._tensor import Tensor


class Rows(Sequence[dict[Any, Any]]):
    """The rows of a bundle whose members all have one length, as `Bundle.rows` gives them.

    It is a dataset for torch's `DataLoader` as it stands. Rows that are ragged, or have nulls or
    times, need a `collate_fn`. It keeps the bundle's memory alive, and pickles as its handle.

    Example:
        >>> _ = store.put("pets", {"name": tl.column(["Rex", "Tom"]), "age": np.array([3, 5])})
        >>> rows = store.get("pets").rows
        >>> len(rows), rows[1]["name"], int(rows[1]["age"])
        (2, 'Tom', 5)
    """

    __slots__ = ("_bundle", "_length", "_members", "_read")

    def __init__(self, bundle: Mapping[Any, Any]) -> None:
        self._bundle = bundle
        # Found on first use, so that unpickling never raises.
        self._members: dict[Any, Any] | None = None
        self._length = 0
        self._read: Callable[[int], dict[Any, Any]] | None = None

    def _open(self) -> dict[Any, Any]:
        if self._members is None:
            lengths: dict[int, Path] = {}
            bundle = self._bundle
            if isinstance(bundle, Sourced):
                source, place = bundle.__tensorlib_part__()
                bundle = source.outline(place, for_rows=True) if source.memory is None else bundle
            members = _columns(bundle, (), lengths)
            if len(lengths) > 1:
                found = (f"{quoted(dotted(path))} has {n}" for n, path in list(lengths.items())[:2])
                raise InvalidInput(
                    f"the bundle is not a table, as {' rows and '.join(found)}; put the columns "
                    "in a dict of their own"
                )
            self._length, self._members = next(iter(lengths), 0), members
        return self._members

    def __len__(self) -> int:
        self._open()
        return self._length

    @overload  # type: ignore[override]
    def __getitem__(self, index: SupportsIndex) -> dict[Any, Any]: ...
    @overload
    def __getitem__(self, index: slice) -> dict[Any, Any]: ...
    def __getitem__(self, index: Any) -> Any:
        """One row, or a slice of the rows, as a dict with the bundle's keys.

        In one row, a column gives what its own index gives, a tensor of one axis gives a NumPy
        number, and any other tensor gives a view, as do uint64, bfloat16 and float8. In a slice
        each member is a `Column` or a `Tensor` over the same memory, so the dict can be put, or
        sent to another process.

        Args:
            index: An integer or a slice. For a list of rows, use `take`.

        Raises:
            IndexError: The index is out of range, or is neither an integer nor a slice.
            InvalidInput: The members differ in length.
            UnsupportedType: A member is a plain value, which has no rows.
        """
        if isinstance(index, slice):
            return _each(self._open(), lambda member: member[index])
        if self._read is None:
            self._read = _reader(self._open())
        try:
            row = range(self._length)[index]
        except (IndexError, TypeError):
            raise IndexError(
                f"there is no row {quoted(index)} in a table of {self._length} rows; "
                "for a list of rows, use .take()"
            ) from None
        return self._read(row)

    def __iter__(self) -> Iterator[dict[Any, Any]]:
        return map(self.__getitem__, range(len(self)))

    def take(self, indices: Any) -> dict[Any, Any]:
        """A dict with a private copy of some rows of each member: a `Column` or a `Tensor`.

        Args:
            indices: A sequence or array of row numbers, in any order. Negative ones count from
                the end.

        Raises:
            IndexError: One is out of range, or is not an integer.
        """
        rows = positions(indices, len(self))
        return _each(
            self._open(),
            lambda member: [member[i] for i in rows] if type(member) is list else member.take(rows),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows, (self._bundle,)

    def __repr__(self) -> str:
        return f"Rows({self._bundle!r})"


def _columns(bundle: Mapping[Any, Any], path: Path, lengths: dict[int, Path]) -> dict[Any, Any]:
    found = {}
    for key, member in bundle.items():
        if isinstance(member, Mapping):
            member = _columns(member, (*path, key), lengths)
        elif isinstance(member, (Column, list)) or (isinstance(member, Tensor) and member.ndim):
            member = list(member) if isinstance(member, list) else member
            lengths.setdefault(len(member), (*path, key))
        else:
            raise UnsupportedType(
                f"the bundle is not a table, as {quoted(dotted((*path, key)))} has no rows; "
                "put the columns in a dict of their own, or that member in the metadata"
            )
        found[key] = member
    return found


def _each(members: dict[Any, Any], change: Callable[[Any], Any]) -> dict[Any, Any]:
    return {
        key: _each(member, change) if type(member) is dict else change(member)
        for key, member in members.items()
    }


def _reader(member: Any) -> Callable[[int], Any]:
    if type(member) is dict:
        readers = [(key, _reader(each)) for key, each in member.items()]
        return lambda row: {key: read(row) for key, read in readers}
    if isinstance(member, Tensor):
        source, place = member.__tensorlib_part__()
        if source.memory is None:  # on another machine
            return source.reader(place)
    return reader_of(member)


def reader_of(member: Any) -> Callable[[int], Any]:
    """A number is NumPy's, which is quicker than a view, unless torch could not collate that."""
    is_numbers = isinstance(member, Tensor) and member.ndim == 1
    is_numbers = is_numbers and member.dtype != "uint64" and not kind_of(member.dtype).extended
    read: Callable[[int], Any] = (member.numpy() if is_numbers else member).__getitem__
    return read
