"""Arrow columns that are tensors: numbers, or lists of one shape, with no nulls.

Values are read straight from the buffers: pyarrow's own tensor conversions give wrong values for
permuted, sliced and null-holding columns.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._core import limits
from .._core.chunks import bits, is_list, number_dtype, offsets_of, storage_of, unwrapped
from .._core.dtype import Array, DType, check_axes, import_pyarrow
from .._core.errors import Damaged, InvalidInput
from .._core.index import Shape

_STEP = 1 << 19  # elements that are looked at in one go, which bounds the temporary arrays
_MOST_OFFSET = 2**31 - 1


def _nesting(kind: Any) -> list[Any]:
    """A type, then the type of the elements of each list."""
    kinds = [kind]
    while is_list(storage_of(kinds[-1])):
        kinds.append(storage_of(kinds[-1]).value_type)
    return kinds


class Dense:
    """Learns from the chunks of a column whether it is a tensor, and then reads them as one."""

    def __init__(self, kinds: list[Any], dtype: DType, nulls_are_nan: bool) -> None:
        self.dtype = dtype
        self.has_nulls = False
        self._has_nan = False
        self._nulls_are_nan = nulls_are_nan and dtype.kind == "f"
        self._widths = [getattr(storage_of(kind), "list_size", None) for kind in kinds[:-1]]
        is_tensor = isinstance(kinds[0], import_pyarrow().FixedShapeTensorType)
        self._shape: list[int] | None = kinds[0].shape if is_tensor else None
        order = (kinds[0].permutation if is_tensor else None) or []
        self._axes = (0, *(axis + 1 for axis in order)) if order != sorted(order) else None
        if self._shape is not None and math.prod(self._shape) != self._widths[0]:
            raise InvalidInput("its rows do not have the shape that it says")  # pyarrow 18 lets it

    @classmethod
    def of(cls, kind: Any, nulls_are_nan: bool = False) -> Dense | None:
        """None for a type that is never a tensor."""
        kinds = _nesting(kind)
        dtype = number_dtype(kinds[-1])
        return (
            None if dtype is None or len(kinds) > limits.RANK else cls(kinds, dtype, nulls_are_nan)
        )

    @property
    def _row_shape(self) -> Shape:
        """As its values lie."""
        return tuple(self._shape if self._shape is not None else (w or 0 for w in self._widths))

    def shape(self, rows: int) -> Shape:
        shape = (rows, *self._row_shape)
        return tuple(shape[axis] for axis in self._axes) if self._axes else shape

    def _elements(self, chunk: Any) -> Any:
        """None if there are null lists, or lists of another length."""
        for depth, width in enumerate(self._widths):
            if (chunk := unwrapped(chunk)).null_count:
                return None
            if not len(chunk):
                return chunk
            if hasattr(chunk.type, "list_size"):
                start = chunk.offset * chunk.type.list_size
            else:
                offsets = offsets_of(chunk)
                start = int(offsets[0])
                width = self._widths[depth] = int(offsets[1]) - start if width is None else width
                steps = range(0, len(chunk), _STEP)
                if any((np.diff(offsets[i : i + _STEP + 1]) != width).any() for i in steps):
                    return None
            assert width is not None
            if min(start, width) < 0 or start + len(chunk) * width > len(chunk.values):
                raise InvalidInput("its Arrow data is damaged: it has fewer values than it says")
            chunk = chunk.values.slice(start, len(chunk) * width)
        return chunk

    def accepts(self, chunk: Any) -> bool:
        """Whether the column is still a tensor, with this chunk after the earlier ones."""
        if (elements := self._elements(chunk)) is None:
            return False
        if not self._nulls_are_nan:
            return not elements.null_count
        self.has_nulls |= elements.null_count > 0
        for first in range(0, 0 if self._has_nan else len(elements), _STEP):
            values, valid = self._read(elements, first, _STEP)
            is_nan = np.isnan(values)
            self._has_nan |= bool((is_nan if valid is None else is_nan & valid).any())
        return not (self._has_nan and self.has_nulls)  # they could not be told apart again

    def _read(self, elements: Any, first: int, most: int) -> tuple[Array, Array | None]:
        count, first = min(most, len(elements) - first), first + elements.offset
        valid, data = elements.buffers()
        valid = bits(valid, first, count) if elements.null_count else None
        if self.dtype == np.bool_:
            return bits(data, first, count), valid
        values = np.frombuffer(data, self.dtype, count, first * self.dtype.itemsize)
        values.flags.writeable = False
        return values, valid

    def pieces(self, chunk: Any, most: int = 0) -> Iterator[Array]:
        """The values of a chunk in their logical order, about so many at a time."""
        elements, most = self._elements(chunk), most or _STEP
        if elements is None or (elements.null_count and not self.has_nulls):
            raise InvalidInput("the column changed while it was being read; try again")
        if self._axes:  # only whole rows can be put in their logical order
            check_axes(len(self._axes))
            width = max(1, math.prod(self._row_shape))
            most = max(1, most // width) * width
        for first in range(0, len(elements), most):
            values, valid = self._read(elements, first, most)
            if valid is not None:
                values = np.where(valid, values, self.dtype.type("nan"))
            yield self._logical(values) if self._axes else values

    def _logical(self, values: Array) -> Array:
        return values.reshape(-1, *self._row_shape).transpose(self._axes)

    def array(self, chunks: list[Any]) -> Array:
        """All of the chunks: a view, if there is only one, and it is of numbers with no nulls."""
        shape = self.shape(sum(map(len, chunks)))
        check_axes(len(shape))
        parts = [part for chunk in chunks for part in self.pieces(chunk, sys.maxsize)]
        if len(parts) != 1:
            parts = [np.concatenate(parts) if parts else np.empty(0, self.dtype)]
        return parts[0].reshape(shape)


def from_tensor(array: Array, kind: Any, nan_is_null: bool) -> list[Any]:
    """The chunks that `Dense` read a tensor from, over its memory if that is row-major."""
    pa, kinds, widths = import_pyarrow(), _nesting(kind), list(array.shape[1:])
    if isinstance(kind, pa.FixedShapeTensorType):
        if kind.permutation and len(kind.permutation) == len(widths):
            array = array.transpose(0, *(np.argsort(kind.permutation) + 1))
        widths = [math.prod(widths)]
    sizes = [getattr(storage_of(each), "list_size", None) for each in kinds[:-1]]
    fits = len(sizes) == len(widths) and all(
        a in (None, b) for a, b in zip(sizes, widths, strict=True)
    )
    dtype = number_dtype(storage_of(kinds[-1]))
    if not fits or dtype is None or dtype != array.dtype:
        raise Damaged("the table's schema does not match its columns")

    def build(kind: Any, length: int, buffers: list[Any], children: Any = None) -> Any:
        buffers = [None if buffer is None else pa.py_buffer(buffer) for buffer in buffers]
        built = pa.Array.from_buffers(storage_of(kind), length, buffers, children=children)
        is_extension = isinstance(kind, pa.BaseExtensionType)
        return pa.ExtensionArray.from_storage(kind, built) if is_extension else built

    def chunk(rows: Array) -> Any:
        flat, valid = np.ascontiguousarray(rows).reshape(-1), None
        if nan_is_null and (is_nan := np.isnan(flat)).any():
            valid = np.packbits(~is_nan, bitorder="little")
        data = np.packbits(flat, bitorder="little") if flat.dtype == np.bool_ else flat
        built = build(kinds[-1], flat.size, [valid, data])
        for depth in reversed(range(len(widths))):
            length, buffers = len(rows) * math.prod(widths[:depth]), [None]
            if sizes[depth] is None:
                code = "i8" if pa.types.is_large_list(storage_of(kinds[depth])) else "i4"
                buffers += [np.arange(length + 1, dtype=code) * widths[depth]]
            built = build(kinds[depth], length, buffers, [built])
        return built

    step = max(1, _MOST_OFFSET // math.prod(filter(None, widths)) if None in sizes else len(array))
    return [chunk(array[first : first + step]) for first in range(0, max(1, len(array)), step)]
