"""Pickled: any Python object, whose arrays come back as views of shared memory."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from typing import Any

from ._core.dtype import Array
from ._core.errors import Damaged, InvalidInput, UnsupportedType
from ._core.handle import Path, Place
from ._core.memory import address_of, bytes_at
from ._core.packing import Packed, in_memory, pack_pickle
from ._core.specs import PickleSpec
from ._core.text import format_size, quoted
from ._interop.dlpack import aligned_copy
from ._interop.pickles import Pickler
from ._source import Source, Sourced
from ._tensor import Tensor, wrap


class Pickled(Sourced):
    """A Python object in pickled form, made by `tensorlib.pickled`. Getting it runs no code.

    Only `unpickle` does, and that trusts everyone who can write to the store.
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

        The object's NumPy arrays, torch tensors and Arrow arrays are views of shared memory, unless
        its class copies them, and they keep that memory alive. What could be written to still can,
        but a write goes to a private page that only this result sees. After
        `connect(copy_on_write=False)` arrays are read-only, and a write through torch ends the
        process. Each call gives a new object.

        Raises:
            Exception: Whatever `pickle.loads` raises, such as `ModuleNotFoundError`.
        """
        _, data, index = in_memory(self.__tensorlib_packed__())
        if not len(index) or index.min() < 0 or (index[:, 1] > len(data) - index[:, 0]).any():
            raise Damaged("the pickled object's index does not match its bytes")
        writable = False
        if len(index) > 1:
            data, writable = self._own_memory(data)
        memory = bytes_at(address_of(data), len(data), data, writable=writable).data
        stream, *buffers = (memory[start : start + size] for start, size in index.tolist())
        try:
            return pickle.loads(stream, buffers=buffers)
        except (ImportError, AttributeError) as error:
            error.add_note(
                f"To unpickle {quoted(self.type, 120)}, this process must be able to import each "
                "of its classes, from the same module and version as the process that stored it."
            )
            raise

    def _own_memory(self, data: Array) -> tuple[Array, bool]:
        """The bytes anew, so that a write shows in no other result, and if they are writable."""
        again: Pickled | None = self._source.load_again(Place(self._path))
        if again is None:
            return aligned_copy(data), True
        return in_memory(again.__tensorlib_packed__())[1], self._source.copy_on_write

    def __array__(self, *args: object, **options: object) -> Array:
        raise UnsupportedType("a pickled object is not an array; call .unpickle()")

    def __tensorlib_by_value__(self) -> tuple[Any, ...]:
        return _from_bytes, (self.type, *in_memory(self.__tensorlib_packed__())[1:])

    def __reduce__(self) -> tuple[Any, ...]:
        return self._source.reduce(self) or self.__tensorlib_by_value__()

    def __copy__(self) -> Pickled:
        return self

    def __deepcopy__(self, memo: object) -> Pickled:
        _, data, index = in_memory(self.__tensorlib_packed__())
        return _from_bytes(self.type, data.copy(), index.copy())

    def __repr__(self) -> str:
        facts = [] if self.name is None else [repr(self.name)]
        facts += [] if self.version is None else [f"version={self.version}"]
        if self._packed is not None:
            facts += [f"type={quoted(self.type, 120)}", format_size(self.nbytes)]
        return f"Pickled({', '.join(facts)})"


make_pickled = Pickled._make


def _from_bytes(kind: str, data: Array, index: Array) -> Pickled:
    """Pickles name this function."""
    return make_pickled(Source(None), (), Packed(PickleSpec(kind), data, index))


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

    The memory of its arrays and torch tensors is not copied until the put, so do not change them
    in between. Tensors on a GPU are copied to the host, and come back on the CPU. A small view of a
    large array or tensor is stored without the rest. A stored bundle inside the object comes back
    as a dict.

    Args:
        value: What `pickle` can pickle. Readers must be able to import its classes.

    Raises:
        UnsupportedType: A part of it cannot be pickled, or is a torch tensor that has no values.

    Example:
        >>> from fractions import Fraction
        >>> store.get_or_put("third", lambda: tl.pickled(Fraction(1, 3))).unpickle()
        Fraction(1, 3)
    """
    buffers = (pickler := _ByValue()).dumps(value)
    # torch pickles all of a view's storage, and only the end shows how much of that is used.
    if barely_used := {key for key, each in pickler.storages.items() if each.is_barely_used()}:
        buffers = (pickler := _ByValue(barely_used)).dumps(value)
    storages = pickler.storages.values()

    def check() -> None:
        if any(storage.has_moved() for storage in storages):
            raise InvalidInput("a torch tensor was resized after tl.pickled; call tl.pickled again")

    kind = f"{type(value).__module__}.{type(value).__qualname__}"
    return make_pickled(Source(None), (), pack_pickle(kind, buffers, check))
