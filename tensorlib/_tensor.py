"""Tensor: a typed, strided view of memory that something else owns."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from ._core.dtype import Array, DType, kind_of
from ._core.errors import CopyRequired, InvalidInput, UnsupportedType
from ._core.index import Index, Shape, parse_index, positions
from ._core.layout import Integers, Layout, span, trusted
from ._core.memory import address_of, bytes_at
from ._core.native import native
from ._core.text import format_size
from ._elements import Element, Elements
from ._exports import Exports
from ._interop.dlpack import aligned_copy
from ._operators import Operators
from ._source import Source
from ._view import INTEGERS, index_array

_new = object.__new__


class Tensor(Exports, Operators):
    """An array's shape, dtype and strides, over memory that is shared rather than copied.

    Tensors come from a store, from `from_dlpack` or from `from_buffer`. A tensor keeps its memory
    alive, even after its name is replaced or deleted, and so does every view and array made from
    it. A stored tensor is read-only unless it is an open draft, or is mutable and was shared or
    taken with `writable=True`.

    Operators work on the values and give NumPy's results, so `==` compares by element. In place,
    as in `t += 1`, they need a writable tensor. A tensor hashes by identity. A stored tensor
    pickles as its handle, and any other as its values.

    Example:
        >>> _ = store.put("grid", np.arange(6).reshape(2, 3))
        >>> grid = store.get("grid")
        >>> grid[:, ::2].tolist()
        [[0, 2], [3, 5]]
        >>> (grid + 1).tolist()
        [[1, 2, 3], [4, 5, 6]]
    """

    __slots__ = ()
    _loaded: Tensor | None

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise UnsupportedType("make a Tensor with from_dlpack, from_buffer or Store.get")

    @property
    def layout(self) -> Layout:
        """Its shape, strides and offset, counted in elements."""
        return self._layout

    @property
    def dtype(self) -> DType:
        """The NumPy dtype of its elements. `bfloat16` and the float8 types are ml_dtypes'."""
        return self._dtype

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return self._array.shape if self._known is None else self._known.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._array.size if self._known is None else self._known.size

    @property
    def nbytes(self) -> int:
        """The bytes of its elements. A view keeps all of its object alive, which may be more."""
        return self.size * self._dtype.itemsize

    @property
    def writable(self) -> bool:
        """Whether it, its views and its `numpy()` can be written to."""
        return self.numpy().flags.writeable

    def latest(self) -> Tensor:
        """This tensor if its version is still current, else the same view of the newest version.

        The check is one system call and needs no service, so it can precede every use. A tensor
        that shows the whole object follows it to any new shape, or to a bundle. One that has no
        name is always current. The result is writable if this tensor is, and this one stays valid.

        Raises:
            NotFound: The name was deleted, or has expired.
            VersionConflict: This is a view or a member, and the newest version has another shape,
                another memory order or no such member.
            InvalidInput: This is a copy from another machine, or it is writable and the newest
                version is immutable.

        Example:
            >>> _ = store.put("weights", [1, 2, 3])
            >>> tail = store.get("weights")[1:]
            >>> _ = store.put("weights", [4, 5, 6])
            >>> tail.tolist(), tail.latest().tolist()
            ([2, 3], [5, 6])
        """
        latest: Tensor = self._source.latest(self)
        return latest

    def _view(self, change: Callable[..., Layout], *args: Any) -> Tensor:
        if self._loaded is not None:
            self = self._loaded
        layout = change(self._layout, *args)
        return self._make(self._source, self._member, self._start, self._dtype, layout)

    def __getitem__(self, index: Index) -> Tensor:
        """A view by NumPy's basic indexing, writable if this tensor is.

        One element, `t[i]`, is a view too, with no axes. It shows later writes, and writing to it
        changes this tensor. Use `t[i].item()` to keep its number.

        There is one exception, so that `t[i], t[j] = t[j], t[i]` and `random.shuffle(t)` work as in
        NumPy. If this process overwrites an element and then assigns the view that it took
        earlier, the number from before is assigned. A view from `t[i, ...]` has no such exception.

        Args:
            index: Integers, slices, `...` and `None`. For a list of rows, use `take`. For a mask,
                index `numpy()`.

        Raises:
            IndexError: The index is out of range, or is not a basic one.
        """
        source = self._source
        if (memory := self._memory) is not source.memory:
            if source.memory is not None:
                with suppress(ValueError):  # a layout may be past NumPy's limits
                    self._make_array(source.memory)
                    return self[index]
            return self._by_layout(index)
        array: Array | None
        try:
            if type(index) in INTEGERS and self._array.ndim > 1:
                array = self._array[index]
            else:
                array = index_array(self._array, index)
        except (IndexError, TypeError, ValueError, OverflowError):
            array = None  # the layout says what is wrong
        if array is None or not array.size:  # an empty array does not tell its offset
            return self._by_layout(index)
        view: Tensor = _new(Tensor)
        view._source = source
        view._member = self._member
        view._start = self._start
        view._dtype = self._dtype
        view._memory = memory
        view._array = array
        view._known = view._element = view._loaded = None
        if not array.ndim and array.flags.writeable:
            view._track(index)
        return view

    def _by_layout(self, index: Index) -> Tensor:
        if self._loaded is not None:
            return self._loaded[index]
        layout = self._layout[index]
        view: Tensor = make_tensor(self._source, self._member, self._start, self._dtype, layout)
        if not layout.shape:
            view._track(index)
        return view

    def _track(self, index: Index) -> None:
        """Note an element that NumPy would have copied, if this process can overwrite it."""
        source = self._source
        if source.memory is None or not source.memory.flags.writeable:
            return
        if index is ... or (isinstance(index, tuple) and any(part is ... for part in index)):
            return
        if source.elements is None:
            source.elements = Elements()
        position = self._start + self._layout.offset * self._dtype.itemsize
        self._element = source.elements.setdefault(position, Element())

    def __setitem__(self, index: Index, value: Any) -> None:
        """Write in place. Every process that holds a mutable tensor sees the change at once.

        Args:
            index: As for reading.
            value: A number, an array or a tensor, which NumPy broadcasts and casts.

        Raises:
            InvalidInput: The tensor is read-only.
        """
        value = self._assigned(value)
        target: Tensor = self._view(Layout.__getitem__, index)
        target._for_writing()[...] = value
        self._element = None

    @classmethod
    def _assigned(cls, value: Any) -> Any:
        """A value to assign, with a copy of each element in it as that was taken."""
        if type(value) in (list, tuple) and not {cls, list, tuple}.isdisjoint(map(type, value)):
            return [cls._assigned(item) for item in value]
        tensor: Tensor = value
        if type(value) is cls and tensor._element:
            return np.array(tensor) if tensor._element.saved is None else tensor._element.saved
        return value

    def _for_writing(self) -> Array:
        array = self.numpy()
        if not array.flags.writeable:
            raise InvalidInput(
                "the tensor is read-only; write to a .copy(), or put it with mutable=True "
                "and get it with writable=True"
            )
        self._element = None  # what is written through an element is its value from now on
        if (source := self._source).elements and source.memory is not None:
            first, end = (self._start + n * array.itemsize for n in span(self._layout))
            source.elements.save(source.memory, self._dtype, first, end)
        return array

    def slice(self, text: str) -> Tensor:
        """The view for an index that is given as text, writable if this tensor is.

        Args:
            text: What would stand between the brackets, such as `"1000:2000, ::2"`.

        Raises:
            InvalidInput: `parse_index` cannot read the text.
            IndexError: The index is out of range.
        """
        return self[parse_index(text)]

    def transpose(self, *axes: Any) -> Tensor:
        """A view with its axes in another order, writable if this tensor is.

        Args:
            *axes: Every axis once, as separate arguments or one sequence. With none, the order is
                reversed.

        Raises:
            ValueError: An axis is missing, repeated or out of range.
        """
        return self._view(Layout.transpose, *axes)

    @property
    def T(self) -> Tensor:
        """A view with its axes reversed, writable if this tensor is."""
        return self.transpose()

    def reshape(self, *shape: Any) -> Tensor:
        """A view of the same elements, in row-major order, writable if this tensor is.

        Args:
            *shape: The new lengths, as separate arguments or one sequence. One may be -1.

        Raises:
            CopyRequired: No strides give that shape, so NumPy would copy. Call `copy()` first.
            InvalidInput: The shape has another number of elements.
        """
        return self._view(Layout.reshape, *shape)

    def squeeze(self, axis: Integers | None = None) -> Tensor:
        """A view without axes of length 1, writable if this tensor is.

        Args:
            axis: The axis or axes to remove. By default, all whose length is 1.

        Raises:
            ValueError: An axis is out of range, or its length is not 1.
        """
        return self._view(Layout.squeeze, axis)

    def unsqueeze(self, axis: Integers) -> Tensor:
        """A view with new axes of length 1, writable if this tensor is.

        Args:
            axis: The position of each new axis in the result.

        Raises:
            ValueError: A position is repeated or out of range.
        """
        return self._view(Layout.unsqueeze, axis)

    def broadcast_to(self, shape: Integers) -> Tensor:
        """A view that repeats the elements by NumPy's rules, and takes no more memory.

        It is writable if this tensor is, and a write then shows in every repeat.

        Args:
            shape: The shape of the result.

        Raises:
            InvalidInput: This tensor's shape does not broadcast to it.
        """
        view = self._view(Layout.broadcast_to, shape)
        view.layout.check(span(view.layout)[1] * self._dtype.itemsize, self._dtype.itemsize)
        return view

    def numpy(self, copy: bool | None = None) -> Array:
        """A NumPy array over the same memory, which keeps that memory alive.

        NumPy can share every view. The array is writable if this tensor is.

        Args:
            copy: `True` gives a private, writable, row-major copy instead.

        Raises:
            NotFound: The tensor came from a pickle, and its version was gone by then.

        Example:
            >>> array = store.share(np.arange(3)).numpy()
            >>> array.tolist(), array.flags.writeable
            ([0, 1, 2], False)
        """
        memory = self._source.memory
        if self._memory is memory and not copy:
            return self._array.view()
        if memory is None:
            if self._loaded is None:
                self._loaded = self._source.load(self.__tensorlib_part__()[1])
            return self._loaded.numpy(copy)
        array = self._array if self._memory is memory else self._make_array(memory)
        return aligned_copy(array) if copy else array.view()

    def _is_copy_on_write(self) -> bool:
        if self._loaded is not None:
            self = self._loaded
        return self._source.copy_on_write

    def copy(self) -> Tensor:
        """A writable, row-major copy in this process's own memory, which holds nothing stored."""
        return wrap(self.numpy(copy=True))

    def take(self, indices: Any, axis: int = 0) -> Tensor:
        """A writable copy of some rows, or of some positions on another axis.

        Args:
            indices: A sequence or array of integers, in any order. Negative ones count from the
                end.
            axis: The axis that they index.

        Raises:
            IndexError: An index or the axis is out of range, or an index is not an integer.

        Example:
            >>> store.share(np.arange(6).reshape(3, 2)).take([2, 0]).tolist()
            [[4, 5], [0, 1]]
        """
        if not -self.ndim <= axis < self.ndim:
            raise IndexError(f"a tensor of shape {self.shape} has no axis {axis}")
        rows = positions(indices, self.shape[axis])
        if self._source.memory is None and self._loaded is None and not axis % self.ndim:
            taken: Tensor = self._source.take(self.__tensorlib_part__()[1], rows)
            return taken
        # NumPy's own take would first copy all of a strided array.
        index: Any = (*[slice(None)] * (axis % self.ndim), rows)
        return wrap(np.ascontiguousarray(self.numpy()[index]))

    def __copy__(self) -> Tensor:
        return self.copy()

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return self._source.reduce(self) or (wrap, (self.numpy(copy=True),))

    def tolist(self) -> Any:
        """A copy of the values as nested lists of Python numbers; one number if it has no axes."""
        return self.numpy().tolist()

    def __len__(self) -> int:
        if not self.shape:
            raise UnsupportedType("a 0-d tensor has no length; use .item()")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __str__(self) -> str:
        return repr(self) if self.shape else str(self.numpy())

    def __repr__(self) -> str:
        facts = [f"shape={self.shape}", f"dtype={self._dtype.name}", self._layout.order]
        if self.version is not None:
            facts.insert(0, f"version={self.version}")
        if self.name is not None:
            facts.insert(0, repr(self.name))
        head = f"Tensor({', '.join(facts)}, {format_size(self.nbytes)})"
        if self._source.memory is None and self._loaded is None:
            return head
        if self.ndim > 4:  # NumPy's summary still grows with the rank
            return head
        return f"{head}\n{np.array2string(self.numpy(), threshold=50, edgeitems=2)}"


make_tensor = Tensor._make
if native:
    native.know_tensor(Tensor)


def wrap(array: Array) -> Tensor:
    """A tensor over an array's memory. Pickles name this function."""
    kind_of(array.dtype)
    size = array.itemsize
    axes = zip(array.shape, array.strides, strict=True)
    # The stride of an axis of length 1 is never used, nor is any of an empty array.
    split = array.size > 0 and any(length > 1 and stride % size for length, stride in axes)
    if split or not array.dtype.isnative:
        raise CopyRequired(
            "the array is big-endian or has strides that split its elements; "
            "convert it with .astype(), or let Store.put do so"
        )
    strides = tuple(stride // size for stride in array.strides)
    first, end = span(trusted(array.shape, strides, 0))
    layout = trusted(array.shape, strides, -first)
    nbytes = (end - first) * size
    layout.check(nbytes, size)
    address = address_of(array) + first * size
    memory = bytes_at(address, nbytes, array, writable=array.flags.writeable)
    return make_tensor(Source(memory), 0, 0, array.dtype, layout)
