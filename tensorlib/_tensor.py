"""Tensor: a typed, strided view of memory that something else owns."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from pickle import PickleBuffer
from typing import Any

import numpy as np

from . import _dlpack
from ._core.dtype import Array, DType, as_bits, check_axes, kind_of, resolve
from ._core.errors import CopyRequired, InvalidInput, UnsupportedType
from ._core.handle import Handle
from ._core.index import Index, Shape, parse_index
from ._core.layout import Integers, Layout, span, trusted
from ._core.memory import address_of, bytes_at
from ._core.text import format_size, warn
from ._elements import Element, Elements
from ._operators import Operators

# Filled by the interop layer, which stands above this one.
EXPORTERS: dict[str, Callable[[Array, bool | None], Any]] = {}

# NumPy makes an array that it is given as a buffer the ``base`` of every later view, and SciPy
# copies a view that is much smaller than its base. Behind a plain buffer, each tensor is its own.
as_buffer: Callable[[Any], Any] = PickleBuffer


class Source:
    """The memory behind some tensors. Subclasses know of stores; this one is plain memory."""

    elements: Elements | None = None
    # Whether a write that ignores the read-only flag lands in private pages.
    copy_on_write = False

    def __init__(self, memory: Array | None) -> None:
        self.memory = memory  # bytes; None when ``load`` must supply the tensor

    @property
    def name(self) -> str | None:
        return None

    @property
    def version(self) -> int | None:
        return None

    @property
    def metadata(self) -> dict[str, Any]:
        return {}

    def handle(self, value: Any) -> Handle:
        raise InvalidInput("this tensor is in no store, so it has no handle; put or share it first")

    def latest(self, value: Any) -> Any:
        return value

    def load(self, value: Any) -> Any:
        return value

    def reduce(self, value: Any) -> tuple[Any, ...]:
        return wrap, (value.numpy(copy=True),)


class Sourced:
    """What tensors and bundles have in common: where they are stored, if anywhere."""

    __slots__ = ("__weakref__", "_source")
    _source: Source

    @property
    def name(self) -> str | None:
        """The name that this was stored under; None if it has none."""
        return self._source.name

    @property
    def version(self) -> int | None:
        """The stored version; None for a draft or a local tensor."""
        return self._source.version

    @property
    def metadata(self) -> dict[str, Any]:
        """A copy of the metadata given to ``put``."""
        return self._source.metadata

    @property
    def handle(self) -> Handle:
        """A plain value from which any process on the machine can attach this very view."""
        return self._source.handle(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._source.reduce(self)


class Tensor(Sourced, Operators):
    """A view that keeps its memory alive, as does every view and array made from it.

    Tensors come from a store, from ``from_dlpack`` or from ``from_buffer``. Operators work on
    the values, as NumPy's do, and give NumPy's arrays and scalars.
    """

    __slots__ = ("_dtype", "_element", "_layout", "_loaded", "_member", "_start")
    _dtype: DType
    _element: Element | None
    _layout: Layout
    _loaded: Tensor | None
    _member: int
    _start: int

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise UnsupportedType("make a Tensor with from_dlpack, from_buffer or Store.get")

    @property
    def layout(self) -> Layout:
        return self._layout

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def shape(self) -> Shape:
        return self._layout.shape

    @property
    def ndim(self) -> int:
        return self._layout.ndim

    @property
    def size(self) -> int:
        return self._layout.size

    @property
    def nbytes(self) -> int:
        return self._layout.size * self._dtype.itemsize

    @property
    def writable(self) -> bool:
        return self.numpy().flags.writeable

    def latest(self) -> Tensor:
        """This tensor if its version is still current, else the same view of the newest one."""
        latest: Tensor = self._source.latest(self)
        return latest

    def _view(self, change: Callable[..., Layout], *args: Any) -> Tensor:
        base = self if self._loaded is None else self._loaded
        layout = change(base._layout, *args)
        return make_tensor(base._source, base._member, base._start, base._dtype, layout)

    def __getitem__(self, index: Index) -> Tensor:
        view = self._view(Layout.__getitem__, index)
        if not view._layout._shape:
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
        value = self._assigned(value)
        self._view(Layout.__getitem__, index)._for_writing()[...] = value
        self._element = None

    def _assigned(self, value: Any) -> Any:
        """A value to assign, with each element in it as it was taken."""
        if isinstance(value, Tensor) and value._element:
            return np.array(value) if value._element.saved is None else value._element.saved
        if type(value) in (list, tuple) and not {Tensor, list, tuple}.isdisjoint(map(type, value)):
            return [self._assigned(item) for item in value]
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
        """The view for an index in text, such as ``"1000:2000, ::2"``."""
        return self[parse_index(text)]

    def transpose(self, *axes: Any) -> Tensor:
        return self._view(Layout.transpose, *axes)

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def reshape(self, *shape: Any) -> Tensor:
        """A view with another shape. Raises CopyRequired where NumPy would copy."""
        return self._view(Layout.reshape, *shape)

    def squeeze(self, axis: Integers | None = None) -> Tensor:
        return self._view(Layout.squeeze, axis)

    def unsqueeze(self, axis: Integers) -> Tensor:
        return self._view(Layout.unsqueeze, axis)

    def broadcast_to(self, shape: Integers) -> Tensor:
        view = self._view(Layout.broadcast_to, shape)
        view._layout.check(span(view._layout)[1] * self._dtype.itemsize, self._dtype.itemsize)
        return view

    def numpy(self, copy: bool | None = None) -> Array:
        """An array over the same memory, read-only unless the tensor is writable."""
        memory = self._source.memory
        if memory is None:
            if self._loaded is None:
                self._loaded = self._source.load(self)
            return self._loaded.numpy(copy)
        layout, size = self._layout, self._dtype.itemsize
        try:
            if 0 in layout._shape:
                array: Array = np.ndarray(layout._shape, self._dtype, memory)
            else:
                start = self._start + layout._offset * size
                strides = [stride * size for stride in layout._strides]
                array = np.ndarray(layout._shape, self._dtype, as_buffer(memory), start, strides)
        except ValueError:
            check_axes(layout.ndim)
            raise
        return _dlpack.aligned_copy(array) if copy else array

    def torch(self, copy: bool | None = None) -> Any:
        """A torch.Tensor. Writes to a read-only stored tensor stay private to this reader."""
        return EXPORTERS["torch"](self.numpy(), copy)

    def jax(self, copy: bool | None = None) -> Any:
        """A jax.Array. Raises rather than let JAX narrow a 64-bit type."""
        return EXPORTERS["jax"](self.numpy(), copy)

    def tensorflow(self, copy: bool | None = None) -> Any:
        """A tf.Tensor."""
        return EXPORTERS["tensorflow"](self.numpy(), copy)

    def arrow(self, copy: bool | None = None) -> Any:
        """A pyarrow array with a row for each index of the first axis."""
        return EXPORTERS["arrow"](self.numpy(), copy)

    def copy(self) -> Tensor:
        """A writable, row-major copy in this process's own memory."""
        return wrap(self.numpy(copy=True))

    def __copy__(self) -> Tensor:
        return self.copy()

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.copy()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __len__(self) -> int:
        if not self.shape:
            raise UnsupportedType("a 0-d tensor has no length; use .item()")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False and dtype is not None and np.dtype(dtype) != self._dtype:
            raise CopyRequired(f"converting {self._dtype} to {np.dtype(dtype)} takes a copy")
        return (np.array if copy else np.asarray)(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _dlpack.CPU

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if stream is not None or (dl_device is not None and tuple(dl_device) != _dlpack.CPU):
            raise CopyRequired("the tensor is in host memory; import it with no stream or device")
        versioned = max_version is not None and max_version[0] >= 1
        flagged = versioned and _dlpack.EXPORTS_VERSIONED  # whether it can say "read-only"
        array = self.numpy()
        source = self._source if self._loaded is None else self._loaded._source
        obstacle = None
        if _dlpack.runs_backwards(array):
            # A producer cannot tell who is asking, and torch aborts on these.
            obstacle = "negative strides cannot be shared by DLPack, though .numpy() shares them"
        elif not (flagged or array.flags.writeable or source.copy_on_write):
            obstacle = "a legacy DLPack capsule cannot mark this memory as read-only"
        elif not versioned and array.size and address_of(array) % _dlpack.ALIGNMENT:
            # TensorFlow aborts on these. A byte offset is no way out: older torch ignores it.
            obstacle = "a legacy DLPack capsule must start on a 64-byte boundary"
        if obstacle and array.flags.writeable and not copy:
            # torch ignores the read-only flag of a copy, and a legacy capsule has none.
            consumer = _likely_consumer(versioned)
            if consumer == "torch" and array.flags.aligned and not _dlpack.runs_backwards(array):
                obstacle = None
            elif copy is None and (consumer == "torch" or not (consumer or flagged)):
                warn(
                    f"{obstacle}; the importer gets a copy, so writes to its result will not reach "
                    "this tensor. If a copy is what you want, call .copy() first"
                )
        result = _dlpack.shared_or_copied(array, copy, obstacle)
        if result is not array and not copy:
            result.flags.writeable = False
        return _dlpack.to_capsule(result, versioned=versioned, copied=result is not array)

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


def _likely_consumer(versioned: bool) -> str | None:
    """The framework for which ``__dlpack__`` was called, if that can be told.

    DLPack does not say. A legacy capsule that is asked for by hand is taken to be for torch or for
    TensorFlow if just one of them is imported.
    """
    caller: str = sys._getframe(2).f_globals.get("__name__", "").partition(".")[0]
    if caller in ("torch", "jax"):
        return caller
    imported = [name for name in ("torch", "tensorflow") if name in sys.modules]
    return imported[0] if len(imported) == 1 and not versioned else None


def make_tensor(source: Source, member: int, start: int, dtype: DType, layout: Layout) -> Tensor:
    """A view whose layout has been checked, or was derived from one that has."""
    tensor = object.__new__(Tensor)
    tensor._source = source
    tensor._member = member
    tensor._start = start
    tensor._dtype = dtype
    tensor._layout = layout
    tensor._loaded = tensor._element = None
    return tensor


def wrap(array: Array) -> Tensor:
    """A tensor over an array's memory."""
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


def from_buffer(buffer: Any, dtype: object, shape: Integers | Layout | None = None) -> Tensor:
    """View a contiguous buffer, with no copy. ``shape`` may be a Layout; without one it is flat.

    The tensor keeps the buffer alive, and is writable if the buffer is.
    """
    element = resolve(dtype)
    if not element.isnative:
        raise CopyRequired("big-endian data cannot be viewed in place; swap its bytes first")
    try:
        if isinstance(buffer, np.ndarray):
            kind_of(buffer.dtype)
            buffer = as_bits(buffer)
        memory = np.frombuffer(buffer, np.uint8)  # holds an export, so a mmap cannot be closed
    except (TypeError, ValueError, BufferError) as error:
        raise UnsupportedType(f"from_buffer needs a contiguous buffer: {error}") from None
    if shape is None:
        if memory.size % element.itemsize:
            raise InvalidInput(
                f"{memory.size} bytes are not a whole number of {element} elements; give a shape"
            )
        shape = memory.size // element.itemsize
    layout = shape if isinstance(shape, Layout) else Layout(shape)
    layout.check(memory.size, element.itemsize)
    return make_tensor(Source(memory), 0, 0, element, layout)
