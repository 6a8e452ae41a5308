"""Where a tensor's elements lie in a flat buffer."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import islice
from typing import Any, Literal, SupportsIndex, TypeAlias

from numpy.exceptions import AxisError

from . import limits
from .errors import CopyRequired, InvalidInput, LimitExceeded, UnsupportedType
from .index import Index, Shape, apply_index
from .text import quoted

Integers: TypeAlias = SupportsIndex | Iterable[SupportsIndex]
Order: TypeAlias = Literal["row-major", "column-major", "non-contiguous"]


def _integers(value: Any, what: str) -> Shape:
    try:
        if type(value) is tuple and len(value) <= limits.RANK:  # as each unpickled view has
            return tuple(map(operator.index, value))
        if isinstance(value, Iterable) and getattr(value, "ndim", 1) != 0:
            integers = tuple(map(operator.index, islice(value, limits.RANK + 1)))
        else:
            integers = (operator.index(value),)
    except TypeError:
        raise UnsupportedType(f"{what} must be integers, not {quoted(value)}") from None
    if len(integers) > limits.RANK:
        raise LimitExceeded(f"a tensor has at most {limits.RANK} axes; {what} cannot have more")
    return integers


def checked_shape(value: Integers) -> Shape:
    shape = _integers(value, "a shape")
    if any(length < 0 for length in shape):
        raise InvalidInput(f"the shape {quoted(shape)} has a negative length")
    if math.prod(filter(None, shape)) > sys.maxsize:
        raise LimitExceeded("the shape has more elements than this machine can address")
    return shape


def compact_strides(shape: Shape, column_major: bool = False) -> Shape:
    strides = []
    step = 1
    for length in shape if column_major else reversed(shape):
        strides.append(step)
        step *= length or 1
    return tuple(strides if column_major else reversed(strides))


def _axes(value: Integers, rank: int) -> Shape:
    axes = _integers(value, "axes")
    for axis in axes:
        if not -rank <= axis < rank:
            raise AxisError(axis, rank)
    axes = tuple(axis % rank for axis in axes)
    if len(set(axes)) < len(axes):
        raise InvalidInput(f"the axes {axes} name one axis twice")
    return axes


def _is_compact(axes: Iterable[tuple[int, int]]) -> bool:
    """Whether (length, stride) pairs, fastest first, leave no gap. Unit axes never do."""
    step = 1
    for length, stride in axes:
        if length != 1 and stride != step:
            return False
        step *= length
    return True


class Layout:
    """Where the elements of a tensor lie in a flat buffer, counted in elements rather than bytes.

    A layout is an immutable value that holds no memory. It can be compared, hashed and pickled.
    Indexing it, as NumPy's basic indexing does, gives the layout of that view.

    Args:
        shape: The length of each axis.
        strides: How far apart the neighbours along each axis are. They may be zero or negative. By
            default the layout is compact and row-major.
        offset: The position of the element at index zero.

    Raises:
        InvalidInput: A length or the offset is negative, or there is not one stride for each axis.
        LimitExceeded: There are more than 64 axes, or too many elements to address.
        UnsupportedType: An argument is not made of integers.

    Example:
        >>> tl.Layout((10, 10))[1::2, 2::3]
        Layout((5, 3), strides=(20, 3), offset=12)
    """

    __slots__ = ("_offset", "_shape", "_strides")
    __iter__ = None  # __getitem__ alone would make a layout look like a sequence

    def __init__(self, shape: Integers, strides: Integers | None = None, offset: int = 0) -> None:
        self._shape = checked_shape(shape)
        if strides is None:
            self._strides = compact_strides(self._shape)
        else:
            self._strides = _integers(strides, "strides")
        if len(self._strides) != len(self._shape):
            raise InvalidInput(
                f"the shape {self._shape} needs {len(self._shape)} strides, "
                f"not {len(self._strides)}"
            )
        (self._offset,) = _integers((offset,), "an offset")
        if self._offset < 0:
            raise InvalidInput(f"the offset {offset} is negative")

    @classmethod
    def _make(cls, shape: Shape, strides: Shape, offset: int) -> Layout:
        """A layout from parts that are already known to be sound."""
        self = object.__new__(cls)
        self._shape = shape
        self._strides = strides
        self._offset = offset
        return self

    @classmethod
    def column_major(cls, shape: Integers, offset: int = 0) -> Layout:
        """A compact layout whose first axis varies fastest, as in Fortran.

        Args:
            shape: The length of each axis.
            offset: The position of the first element.

        Raises:
            InvalidInput: A length or the offset is negative.
        """
        lengths = checked_shape(shape)
        return cls(lengths, compact_strides(lengths, column_major=True), offset)

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return self._shape

    @property
    def strides(self) -> Shape:
        """How many elements apart the neighbours along each axis are."""
        return self._strides

    @property
    def offset(self) -> int:
        """The position of the element at index zero."""
        return self._offset

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._shape)

    @property
    def is_row_major(self) -> bool:
        """Whether it has no gaps and its last axis varies fastest: NumPy's `C_CONTIGUOUS`."""
        axes = zip(reversed(self._shape), reversed(self._strides), strict=True)
        return 0 in self._shape or _is_compact(axes)

    @property
    def is_column_major(self) -> bool:
        """Whether it has no gaps and its first axis varies fastest: NumPy's `F_CONTIGUOUS`."""
        return 0 in self._shape or _is_compact(zip(self._shape, self._strides, strict=True))

    @property
    def order(self) -> Order:
        """`"row-major"`, `"column-major"` or `"non-contiguous"`; the first if it is both."""
        if self.is_row_major:
            return "row-major"
        return "column-major" if self.is_column_major else "non-contiguous"

    def check(self, nbytes: int, itemsize: int) -> None:
        """Check that every element lies within a buffer.

        Args:
            nbytes: The size of the buffer.
            itemsize: The size of one element, in bytes.

        Raises:
            InvalidInput: An element lies outside the buffer.
            LimitExceeded: The layout spans more bytes than this machine can address.
        """
        # Python's integers cannot overflow; the first test keeps C's from doing so later.
        largest = max((math.prod(filter(None, self._shape)), *map(abs, self._strides)))
        if largest * itemsize > sys.maxsize:
            raise LimitExceeded("the layout spans more bytes than this machine can address")
        first, end = span(self)
        if first < 0 or end * itemsize > nbytes:
            raise InvalidInput(
                f"{self!r} needs bytes {first * itemsize} to {end * itemsize}, "
                f"but the buffer has {nbytes}"
            )

    def __getitem__(self, index: Index) -> Layout:
        shape, strides = self._shape, self._strides
        if type(index) is int and shape and 0 <= index < shape[0]:  # as iteration does
            shape, strides, shift = shape[1:], strides[1:], index * strides[0]
        else:
            shape, strides, shift = apply_index(shape, strides, index)
        return trusted(shape, strides, self._offset if 0 in shape else self._offset + shift)

    def transpose(self, *axes: Any) -> Layout:
        """The layout with its axes in another order.

        Args:
            *axes: Every axis once, as separate arguments or one sequence. With none, the order is
                reversed.

        Raises:
            ValueError: An axis is missing, repeated or out of range.
        """
        if not axes or axes[0] is None:
            return self._pick(range(self.ndim - 1, -1, -1))
        order = _axes(axes[0] if len(axes) == 1 else axes, self.ndim)
        if len(order) != self.ndim:
            raise InvalidInput(f"transposing needs all {self.ndim} axes, not {order}")
        return self._pick(order)

    def squeeze(self, axis: Integers | None = None) -> Layout:
        """The layout without axes of length 1.

        Args:
            axis: The axis or axes to remove. By default, all whose length is 1.

        Raises:
            ValueError: An axis is out of range, or its length is not 1.
        """
        units = [i for i, length in enumerate(self._shape) if length == 1]
        dropped = units if axis is None else _axes(axis, self.ndim)
        if not set(dropped) <= set(units):
            raise InvalidInput(f"cannot squeeze axis {axis} of {self._shape}: its length is not 1")
        return self._pick([i for i in range(self.ndim) if i not in dropped])

    def unsqueeze(self, axis: Integers) -> Layout:
        """The layout with new axes of length 1.

        Args:
            axis: The position of each new axis in the result.

        Raises:
            ValueError: A position is repeated or out of range.
        """
        added = _integers(axis, "axes")
        rank = self.ndim + len(added)
        added = _axes(added, rank)
        return self[tuple(None if i in added else slice(None) for i in range(rank))]

    def broadcast_to(self, shape: Integers) -> Layout:
        """The layout that repeats this one by NumPy's rules, with strides of zero.

        Args:
            shape: The shape of the result.

        Raises:
            InvalidInput: This layout's shape does not broadcast to it.
        """
        target = checked_shape(shape)
        extra = len(target) - self.ndim
        tail = target[extra:]
        if extra < 0 or any(old not in (1, n) for old, n in zip(self._shape, tail, strict=True)):
            raise InvalidInput(f"cannot broadcast the shape {self._shape} to {target}")
        kept = zip(self._shape, tail, self._strides, strict=True)
        strides = (0,) * extra + tuple(stride if old == new else 0 for old, new, stride in kept)
        return trusted(target, strides, self._offset)

    def reshape(self, *shape: Any) -> Layout:
        """The layout of the same elements, in row-major order, under another shape.

        Args:
            *shape: The new lengths, as separate arguments or one sequence. One may be -1.

        Raises:
            CopyRequired: No strides give that shape, so NumPy would copy.
            InvalidInput: The shape has another number of elements.
        """
        target = self._complete(_integers(shape[0] if len(shape) == 1 else shape, "a shape"))
        if self.size <= 1:
            return trusted(target, compact_strides(target), self._offset)
        # Axes that step through memory evenly merge into runs, fastest first.
        # A new axis may divide a run, but cannot cross from one run into the next.
        runs: list[tuple[int, int]] = []
        for length, stride in zip(reversed(self._shape), reversed(self._strides), strict=True):
            if runs and stride == runs[-1][0] * runs[-1][1]:
                runs[-1] = (runs[-1][0] * length, runs[-1][1])
            elif length != 1:
                runs.append((length, stride))
        strides = []
        left, step = runs.pop(0)
        for length in reversed(target):
            if left == 1 and runs:
                left, step = runs.pop(0)
            if left % length:
                raise CopyRequired(
                    f"cannot reshape {self!r} to {target} without a copy; call .copy() first"
                )
            strides.append(step)
            left, step = left // length, step * length
        return trusted(target, tuple(reversed(strides)), self._offset)

    def _complete(self, shape: Shape) -> Shape:
        known = math.prod(length for length in shape if length != -1)
        filled = shape
        if shape.count(-1) == 1 and known > 0:
            filled = tuple(self.size // known if length == -1 else length for length in shape)
        if math.prod(filled) != self.size or any(length < 0 for length in filled):
            raise InvalidInput(f"cannot reshape {self.size} elements to {quoted(shape)}")
        return checked_shape(filled)

    def _pick(self, axes: Iterable[int]) -> Layout:
        order = list(axes)
        shape = tuple(self._shape[i] for i in order)
        return trusted(shape, tuple(self._strides[i] for i in order), self._offset)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and fields(self) == fields(other)

    def __hash__(self) -> int:
        return hash(fields(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, fields(self)

    def __repr__(self) -> str:
        return f"Layout({self._shape}, strides={self._strides}, offset={self._offset})"


trusted = Layout._make
fields: Callable[[Layout], tuple[Shape, Shape, int]] = operator.attrgetter(
    "_shape", "_strides", "_offset"
)


@lru_cache(maxsize=1024)
def compact(shape: Shape, column_major: bool) -> Layout:
    """The layout of a stored tensor, whose shape has been checked."""
    return trusted(shape, compact_strides(shape, column_major), 0)


def span(layout: Layout) -> tuple[int, int]:
    """The lowest position that a layout touches, and one past the highest."""
    shape, strides, first = fields(layout)
    if 0 in shape:
        return 0, 0
    last = first
    for length, stride in zip(shape, strides, strict=True):
        if stride < 0:
            first += (length - 1) * stride
        else:
            last += (length - 1) * stride
    return first, last + 1
