"""The rows of a column, in a store's memory or in this process's own.

Nothing here refers to itself, so a column lets go of its mapping without the garbage collector.
"""

from __future__ import annotations

import ast
import math
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np

from .chunks import trimmed
from .descr import dtype_of
from .dtype import Array, DType, import_pyarrow
from .errors import CopyRequired, Damaged, UnsupportedType
from .fill import pieces
from .index import Shape
from .limits import MIB
from .packing import Packed, pack_array, pack_arrow
from .payload import Region, Stream
from .rowreaders import RECORDS, Reader, encoding_of, reader
from .specs import ColumnSpec

_BYTE = np.dtype(np.uint8)
_PIECE = 4 * MIB


def is_column_dtype(dtype: DType) -> bool:
    """Whether arrays of it are stored as they are, as a column: strings, times and records."""
    return dtype.kind in "USMm" or dtype.names is not None


def bytes_of(region: Region) -> Region:
    return Region(_BYTE, (region.nbytes,), region.position, False, region.fd)


def as_slice(rows: range) -> slice:
    if not rows:
        return slice(0, 0)
    return slice(rows.start, rows.stop if rows.stop >= 0 else None, rows.step)


def type_name(field: Any) -> str:
    if encoding := encoding_of(field):
        described = field.metadata[encoding].decode(errors="replace")
        return "records" if encoding == RECORDS else f"arrays{described}"
    return str(field.type)


class ArrowData:
    """Arrow arrays of one field. `chunk` gives each one with that field, when it is needed."""

    def __init__(self, starts: list[int], chunk: Callable[[int], tuple[Any, Any]]) -> None:
        self._starts = starts  # the first row of each chunk, and last the length
        self._chunk = chunk

    @staticmethod
    def of(field: Any, chunks: list[Any]) -> ArrowData:
        chunks = list(filter(len, chunks)) or chunks[:1] or [import_pyarrow().nulls(0, field.type)]
        starts = [0, *accumulate(map(len, chunks))]
        return ArrowData(starts, lambda number: (field, chunks[number]))

    @classmethod
    def of_shape(cls, values: Any, shape: Shape) -> ArrowData:
        """Flat values as rows that are nested lists of a fixed size."""
        rows = _nested(values, shape)
        return cls.of(import_pyarrow().field("", rows.type), [rows])

    def __len__(self) -> int:
        return self._starts[-1]

    @property
    def field(self) -> Any:
        return self._chunk(0)[0]

    @property
    def type(self) -> str:
        return type_name(self.field)

    @property
    def nbytes(self) -> int:
        return sum(map(_nbytes, self._chunks()))

    def _chunks(self) -> Iterator[Any]:
        return (self._chunk(number)[1] for number in range(len(self._starts) - 1))

    @cached_property
    def read(self) -> Reader:
        starts, chunk = self._starts, self._chunk
        if len(starts) == 2 and starts[1]:
            return reader(*chunk(0))
        size, ends, readers = starts[1], starts[1:], list[Reader | None]([None]) * len(starts)

        def opened(number: int) -> Reader:
            found = readers[number] = reader(*chunk(number))
            return found

        # A search takes a tenth of a microsecond, and most columns have chunks of one length.
        if size and starts == [min(number * size, starts[-1]) for number in range(len(starts))]:
            return lambda row: (readers[row // size] or opened(row // size))(row % size)

        def read(row: int) -> Any:
            number = bisect_right(ends, row)
            return (readers[number] or opened(number))(row - starts[number])

        return read

    def slice(self, rows: range) -> ArrowData:
        """The same memory, unless the rows have a step."""
        if rows == range(len(self)):
            return self
        if rows.step != 1 and len(rows) > 1:
            return self.take(np.arange(rows.start, rows.stop, rows.step))
        parts, row, stop = [], rows.start, rows.start + len(rows)
        while row < stop:
            number = bisect_right(self._starts, row) - 1
            count = min(stop, self._starts[number + 1]) - row
            parts.append(self._chunk(number)[1].slice(row - self._starts[number], count))
            row += count
        return self.of(self.field, parts)

    def by_chunk(self, rows: Array) -> Iterator[tuple[Any, Array, Array]]:
        """Each chunk that has some of the rows, their numbers in it, and their places in `rows`."""
        numbers = np.searchsorted(self._starts, rows, "right") - 1
        order = np.argsort(numbers, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1) if len(rows) else []
        for group in groups:
            number = int(numbers[group[0]])
            yield self._chunk(number)[1], rows[group] - self._starts[number], group

    def take(self, rows: Array) -> ArrowData:
        """A copy. It goes chunk by chunk, as pyarrow would first join all of them."""
        pa, groups = import_pyarrow(), list(self.by_chunk(rows))
        try:
            taken = [chunk.take(inner) for chunk, inner, _ in groups]
            if len(taken) > 1:
                order = np.concatenate([places for _, _, places in groups])
                taken = [pa.concat_arrays(taken).take(np.argsort(order))]
        except (pa.ArrowNotImplementedError, pa.ArrowInvalid, pa.ArrowCapacityError):
            # Some types have no take, and some no concatenation or too narrow offsets for it.
            taken = [self.slice(range(row, row + 1)).arrow().chunk(0) for row in rows.tolist()]
            with suppress(pa.ArrowException):
                taken = [pa.concat_arrays(taken)]
        return self.of(self.field, list(map(trimmed, taken)))

    def arrow(self) -> Any:
        return import_pyarrow().chunked_array(list(self._chunks()), self.field.type)

    def tolist(self) -> list[Any]:
        if not encoding_of(self.field):
            rows: list[Any] = self.arrow().to_pylist()
            return rows
        rows = list(map(self.read, range(len(self))))
        return [row.tolist() if isinstance(row, np.ndarray) else row for row in rows]

    def numpy(self, copy: bool | None) -> Array:
        types, column = import_pyarrow().types, self.arrow()
        if copy is False:
            raise CopyRequired("NumPy cannot share the memory of this column; use .arrow()")
        kind = column.type
        has_own_null = types.is_floating(kind) or types.is_duration(kind) or types.is_date(kind)
        is_exact = (types.is_integer(kind) or types.is_boolean(kind)) and not column.null_count
        if has_own_null or is_exact or types.is_timestamp(kind):
            return np.array(column.to_numpy())
        shape = [len(self)]
        while types.is_fixed_size_list(column.type) and not column.null_count:
            shape.append(column.type.list_size)
            inner = [chunk.flatten() for chunk in column.chunks]
            column = import_pyarrow().chunked_array(inner, column.type.value_type)
        if len(shape) > 1:
            flat = self.of(import_pyarrow().field("", column.type), column.chunks)
            return flat.numpy(copy).reshape(shape)
        rows: Iterator[Any] = map(self.read, range(len(self)))
        if copy:
            rows = (row.copy() if isinstance(row, np.ndarray) else row for row in rows)
        return np.fromiter(rows, object, len(self))

    def pack(self) -> Packed:
        return pack_arrow(self.field, self._chunks, self.type)


class _Window(ArrowData):
    """Some rows of a column, as a link names them. Nothing is parsed or copied until it is used."""

    def __init__(self, whole: ArrowData, rows: range) -> None:
        self._whole, self._rows = whole, rows

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def field(self) -> Any:
        return self._whole.field

    def _chunks(self) -> Iterator[Any]:
        yield from self._whole.slice(self._rows).arrow().chunks

    @cached_property
    def read(self) -> Reader:
        read, rows = self._whole.read, self._rows
        return lambda row: read(rows[row])

    def slice(self, rows: range) -> ArrowData:
        return self._whole.slice(self._rows[as_slice(rows)])

    def by_chunk(self, rows: Array) -> Iterator[tuple[Any, Array, Array]]:
        return self._whole.by_chunk(self._rows.start + self._rows.step * rows)


class NumpyData:
    """An array of strings, times or records, as NumPy has it. One of no axes is one row."""

    def __init__(self, array: Array) -> None:
        self._array = array.view()
        self._array.flags.writeable = False
        self._rows = np.atleast_1d(self._array)
        self.type = str(array.dtype)
        self.nbytes = array.nbytes
        is_text = array.dtype.kind in "US" and array.ndim < 2
        self.read: Reader = self._rows.item if is_text else self._rows.__getitem__

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def field(self) -> Any:
        return import_pyarrow().field("", numpy_to_arrow(self._rows[:0]).type)

    def slice(self, rows: range) -> NumpyData:
        return self if rows == range(len(self)) else NumpyData(self._rows[as_slice(rows)])

    def take(self, rows: Array) -> NumpyData:
        return NumpyData(self._rows[rows])

    def arrow(self) -> Any:
        return import_pyarrow().chunked_array([numpy_to_arrow(self._rows)])

    def tolist(self) -> list[Any]:
        rows: list[Any] = self._rows.tolist()
        return rows

    def numpy(self, copy: bool | None) -> Array:
        return self._array.copy("K") if copy else self._array.view()

    def pieces(self) -> Iterator[Array]:
        """Its bytes, in Fortran order if it is so: in place, or else a small copy at a time."""
        if self.nbytes:
            array = self._array.T if self._array.flags.fnc else self._array
            # As plain bytes, since a copy by fields would leave old memory in their gaps.
            array = array.view(f"V{array.itemsize}")
            for index in [...] if array.flags.c_contiguous else pieces(array, _PIECE):
                yield np.ascontiguousarray(array[index]).reshape(-1).view(_BYTE)

    def pack(self) -> Packed:
        array, data = self._array, Stream(_BYTE, (self.nbytes,), self.pieces)
        if array.dtype.hasobject or not (array.flags.forc or self.nbytes <= _PIECE):
            return pack_array(array.dtype, array.shape, data, array.flags.fnc)
        whole = next(self.pieces(), np.empty(0, _BYTE))
        return pack_array(array.dtype, array.shape, whole, array.flags.fnc)


ColumnData: TypeAlias = ArrowData | NumpyData


def _nbytes(chunk: Any) -> int:
    try:
        return int(chunk.nbytes)
    except import_pyarrow().ArrowTypeError:  # older releases cannot tell it for views
        return int(chunk.get_total_buffer_size())


def _nested(values: Any, shape: Shape) -> Any:
    pa = import_pyarrow()
    for axis in reversed(range(1, len(shape))):
        kind = pa.list_(values.type, shape[axis])
        values = pa.Array.from_buffers(kind, math.prod(shape[:axis]), [None], children=[values])
    return values


def _in_arrow_units(times: Array) -> Array:
    """pyarrow lacks most of NumPy's units, and would read ten seconds as one."""
    kind, (unit, _) = times.dtype.kind, np.datetime_data(times.dtype)
    if unit not in ("s", "ms", "us", "ns"):
        is_date = kind == "M" and unit in ("Y", "M", "W", "D")
        unit = "D" if is_date else "ns" if unit in ("ps", "fs", "as") else "s"
    converted = times.astype(f"{kind}8[{unit}]", casting="same_kind")
    known = converted[~np.isnat(converted)].view(np.int64)
    if unit == "D" and (known != known.astype(np.int32)).any():
        raise ValueError("a date is out of its range")
    if not np.array_equal(converted.astype(times.dtype), times, equal_nan=True):
        raise ValueError(f"they do not fit its unit, {unit}")
    return converted


def numpy_to_arrow(array: Array) -> Any:
    pa = import_pyarrow()
    if array.ndim > 1:
        return _nested(numpy_to_arrow(array.reshape(array.size)), array.shape)
    if (names := array.dtype.names) is not None:
        fields = [numpy_to_arrow(array[name]) for name in names]
        kind = pa.struct(zip(names, (field.type for field in fields), strict=True))
        return pa.Array.from_buffers(kind, len(array), [None], children=fields)
    try:
        if array.dtype.kind in "US":  # pyarrow would end each one at its first zero
            kind = pa.large_string() if array.dtype.kind == "U" else pa.large_binary()
            return pa.array(array.tolist(), kind)
        array = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
        return pa.array(_in_arrow_units(array) if array.dtype.kind in "Mm" else array)
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise UnsupportedType(
            f"Arrow cannot hold these {array.dtype} values ({error}); use .numpy(), or .npy"
        ) from None


def column_data(spec: ColumnSpec, data: Array, index: Array) -> ColumnData:
    """The rows in a column's bytes, which must be read-only."""
    try:
        if spec.descr:
            dtype = dtype_of(ast.literal_eval(spec.descr))
            if dtype.hasobject:
                raise ValueError("its dtype has objects")
            order: Any = "F" if spec.column_major else "C"
            return NumpyData(np.ndarray(spec.shape, dtype, data.data, order=order)).slice(spec.rows)
        starts, positions = index.T.tolist()
        if len(starts) < 2 or (starts[0], starts[-1]) != (0, spec.stored):
            raise ValueError("its index does not match its length")
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError) as error:
        raise Damaged(f"the column cannot be read: {error}") from None
    pa = import_pyarrow()

    @cache
    def chunk(number: int) -> tuple[Any, Any]:
        stream = pa.py_buffer(data[positions[number] : positions[number + 1]])
        try:
            batch = pa.ipc.open_stream(stream).read_next_batch()
        except (pa.ArrowException, OSError, StopIteration) as error:
            raise Damaged(f"the column cannot be read: {error}") from None
        if (batch.num_columns, len(batch)) != (1, starts[number + 1] - starts[number]):
            raise Damaged("the column cannot be read: a chunk does not match its index")
        return batch.schema.field(0), batch.column(0)

    whole = ArrowData(starts, chunk)
    return _Window(whole, spec.rows) if spec.window else whole
