"""Pickled: any Python object, whose arrays come back as views of shared memory."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from typing import Any

from ._core.dtype import Array
from ._core.errors import Damaged, UnsupportedType
from ._core.handle import Path, Place
from ._core.memory import address_of, bytes_at
from ._core.packing import Packed, in_memory, pack_pickle
from ._core.text import format_size, quoted
from ._interop.dlpack import aligned_copy
from ._interop.pickles import Pickler
from ._source import Source, Sourced
from ._tensor import Tensor, wrap


class Pickled(Sourced):
    """A Python object in pickled form, made by `tensorlib.pickled`. Getting it runs no code.

    A stored one keeps its object's memory alive, cannot be changed, and pickles as its handle.

    Example:
        >>> _ = store.put("state", tl.pickled({"seen": {1, 2}, "mean": np.zeros(2)}))
        >>> store.get("state").unpickle()
        {'seen': {1, 2}, 'mean': array([0., 0.])}
    """

    __slots__ = ("_packed", "_path")
    _packed: Packed | None  # None if it could not be attached when it was unpickled
    _path: Path

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise UnsupportedType("make a Pickled with tensorlib.pickled, or get one from a store")

    @classmethod
    def _make(cls, source: Source, path: Path, packed: Packed | None) -> Pickled:
        self = object.__new__(cls)
        self._source, self._path, self._packed = source, path, packed
        return self

    def __tensorlib_part__(self) -> tuple[Source, Place]:
        return self._source, Place(self._path)

    def __tensorlib_packed__(self) -> Packed:
        if self._packed is None:
            loaded: Pickled = self._source.load(Place(self._path))
            # A copy of one member from another machine is an object of its own.
            self._source, self._path = loaded._source, loaded._path
            self._packed = loaded.__tensorlib_packed__()
        return self._packed

    @property
    def type(self) -> str:
        """The module and name of the object's class, as its writer recorded them."""
        return self.__tensorlib_packed__().spec.type

    @property
    def nbytes(self) -> int:
        """The bytes of the pickle, with those of the object's arrays."""
        return self.__tensorlib_packed__().data.shape[0]

    def latest(self) -> Pickled:
        """This object if its version is still current, else the newest one. This one stays valid.

        Raises:
            NotFound: The name was deleted, or has expired.
            VersionConflict: This is a member of a bundle, and the newest version lacks it.
        """
        latest: Pickled = self._source.latest(self)
        return latest

    def unpickle(self) -> Any:
        """Build the object. **This runs code that was chosen by whoever stored it.**

        Call it only if you trust everyone who can write to the store, and every machine that the
        store fetches from. An upload over HTTP cannot make a `Pickled`.

        The object's NumPy arrays and torch tensors are views of shared memory, unless its class
        copies them, and they keep that memory alive. They can be written to, but a write goes to a
        private page that only this result sees. After `connect(copy_on_write=False)` they are
        read-only. Each call gives a new object.

        Raises:
            Exception: Whatever `pickle.loads` raises, such as `ModuleNotFoundError`.
        """
        self.__tensorlib_packed__()
        # A mapping of its own, so that writes to one result cannot show in the next.
        again: Pickled | None = self._source.load_again(Place(self._path))
        _, data, index = in_memory((again or self).__tensorlib_packed__())
        data = data if again else aligned_copy(data)
        writable = not again or self._source.copy_on_write
        if not len(index) or index.min() < 0 or (index[:, 1] > len(data) - index[:, 0]).any():
            raise Damaged("the pickled object's index does not match its bytes")
        start = address_of(data)
        stream, *buffers = (
            bytes_at(start + position, size, data, writable=writable).data
            for position, size in index.tolist()
        )
        return pickle.loads(stream, buffers=buffers)

    def __array__(self, *args: object, **options: object) -> Array:
        raise UnsupportedType("a pickled object is not an array; call .unpickle()")

    def __tensorlib_by_value__(self) -> tuple[Any, ...]:
        spec, data, index = in_memory(self.__tensorlib_packed__())
        return _from_buffers, (spec.type, [data[at : at + size] for at, size in index.tolist()])

    def __reduce__(self) -> tuple[Any, ...]:
        return self._source.reduce(self) or self.__tensorlib_by_value__()

    def __copy__(self) -> Pickled:
        return self

    def __deepcopy__(self, memo: object) -> Pickled:
        return _from_buffers(
            self.type, list(map(aligned_copy, self.__tensorlib_by_value__()[1][1]))
        )

    def __repr__(self) -> str:
        facts = [] if self.name is None else [repr(self.name)]
        facts += [] if self.version is None else [f"version={self.version}"]
        if self._packed is not None:
            facts += [f"type={quoted(self.type, 120)}", format_size(self.nbytes)]
        return f"Pickled({', '.join(facts)})"


make_pickled = Pickled._make


def _from_buffers(kind: str, buffers: list[Any]) -> Pickled:
    """Pickles name this function."""
    return make_pickled(Source(None), (), pack_pickle(kind, [memoryview(each) for each in buffers]))


class _ByValue(Pickler):
    """A handle would hold nothing, so stored values inside an object are stored with it."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Sourced):
            return super().reducer_override(value)
        if isinstance(value, Tensor):
            return wrap, (value.numpy(),)
        if isinstance(value, Mapping):
            return dict, (list(value.items()),)
        return value.__tensorlib_by_value__()  # type: ignore[attr-defined]


def pickled(value: object) -> Pickled:
    """Pickle any object, so that it can be put: alone, in a dict, or into a queue.

    The memory of its NumPy arrays and torch tensors is not copied until the put, so do not change
    them in between. Tensors on a GPU are copied to the host, and come back on the CPU. A stored
    bundle inside the object comes back as a dict.

    Args:
        value: What `pickle` can pickle. Readers must be able to import its classes.

    Raises:
        UnsupportedType: A part of it cannot be pickled.

    Example:
        >>> from fractions import Fraction
        >>> store.get_or_put("third", lambda: tl.pickled(Fraction(1, 3))).unpickle()
        Fraction(1, 3)
    """
    kind = type(value)
    return _from_buffers(f"{kind.__module__}.{kind.__qualname__}", _ByValue().dumps(value))
