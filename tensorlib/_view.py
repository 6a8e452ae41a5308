"""What a Tensor is made of: a NumPy array, a Layout, and the way from either to the other."""

from __future__ import annotations

from typing import Any, Self

import numpy as np

from ._core.dtype import Array, DType
from ._core.handle import Place
from ._core.layout import Layout, fields, trusted
from ._core.memory import address_of, array_at
from ._elements import Element
from ._source import Source, Sourced

INTEGERS = frozenset({int, *(np.dtype(code).type for code in np.typecodes["AllInteger"])})


class View(Sourced):
    """It starts with its array or its layout, and works out the other when that is needed.

    NumPy indexes far faster than Python can, and most views are never asked for their layout.
    `_c/tensors.c` fills these slots too.
    """

    __slots__ = (
        "_array",
        "_dtype",
        "_element",
        "_known",
        "_loaded",
        "_member",
        "_memory",
        "_start",
    )
    _array: Array  # users get only views of it, so they cannot change its shape or its flags
    _dtype: DType
    _element: Element | None
    _known: Layout | None
    _loaded: Self | None  # its stand-in, if it could not be attached when it was unpickled
    _member: int  # its position in its object's table
    # `_array` is valid while this is the source's memory, which a seal replaces. False at first.
    _memory: Array | bool
    _start: int  # the byte of the source's memory at which the layout has position 0

    @classmethod
    def _make(cls, source: Source, member: int, start: int, dtype: DType, layout: Layout) -> Self:
        """A view whose layout has been checked, or was derived from one that has."""
        self = object.__new__(cls)
        self._source = source
        self._member = member
        self._start = start
        self._dtype = dtype
        self._known = layout
        self._memory = False
        self._element = self._loaded = None
        return self

    def __tensorlib_part__(self) -> tuple[Source, Place]:
        return self._source, Place((), self._member, fields(self._layout))

    @property
    def _layout(self) -> Layout:
        if self._known is None:
            array, size = self._array, self._dtype.itemsize
            assert isinstance(self._memory, np.ndarray)
            offset = address_of(array) - address_of(self._memory) - self._start
            strides = tuple(stride // size for stride in array.strides)
            self._known = trusted(array.shape, strides, offset // size)
        return self._known

    def _make_array(self, memory: Array) -> Array:
        self._array = array = array_at(memory, self._start, self._dtype, self._layout)
        self._memory = memory
        return array


def index_array(array: Array, index: Any) -> Array | None:
    """NumPy's view for a basic index, if it has the strides that the layout would give."""
    parts = index if type(index) is tuple else (index,)
    has_step = False
    last: tuple[Any, ...] = (...,)  # without which NumPy gives a single element as a copy
    for part in parts:
        if type(part) is slice:
            has_step, last = has_step or part.step is not None, ()
        elif part is ...:
            last = ()
        elif type(part) not in INTEGERS and part is not None:
            return None
    found: Array = array[parts + last if last else index]
    # NumPy multiplies even by a step that is never taken, and may overflow.
    return None if has_step and 1 in found.shape else found
