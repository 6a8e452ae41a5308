"""Plasma's identifiers and errors, and how its objects are named and described in a store."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress

from pyarrow import ArrowException

import tensorlib as tl

# What comes before an object's identifier in a name.
SEALED = "plasma/"
CLAIMED = "plasma-unsealed/"  # held by the client that is filling the object
ANNOUNCED = "plasma-sizes/"  # followed by the sizes, for subscribers
SUBSCRIBED = "plasma-subscribed"  # a whole name, which asks writers for such announcements

ID_BYTES = 20


class PlasmaObjectExists(ArrowException):  # type: ignore[misc]
    """An object with this identifier is in the store, or is being created."""


class PlasmaObjectNotFound(ArrowException):  # type: ignore[misc]
    """The store has no such object, or this client is not creating it."""


class PlasmaStoreFull(ArrowException):  # type: ignore[misc]
    """There is no room, even after evicting every object that no process holds."""


class ObjectNotAvailable:
    """`get` returns this class itself in place of an object that did not arrive in time."""


class ObjectID:
    """The identifier of an object. It can be compared, hashed and pickled.

    Args:
        object_id: Any 20 bytes.
    """

    __slots__ = ("__weakref__", "_binary")

    def __init__(self, object_id: bytes) -> None:
        if not isinstance(object_id, bytes) or len(object_id) != ID_BYTES:
            raise tl.InvalidInput(f"an ObjectID is made of 20 bytes, not {object_id!r:.100}")
        self._binary = bytes(object_id)

    @staticmethod
    def from_random() -> ObjectID:
        """A new identifier, which does not depend on `random.seed`."""
        return ObjectID(os.urandom(ID_BYTES))

    def binary(self) -> bytes:
        """The 20 bytes."""
        return self._binary

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ObjectID) and self._binary == other._binary

    def __hash__(self) -> int:
        return hash(self._binary)

    def __reduce__(self) -> tuple[type[ObjectID], tuple[bytes]]:
        return ObjectID, (self._binary,)

    def __repr__(self) -> str:
        return f"ObjectID({self._binary.hex()})"


def name_of(object_id: ObjectID, prefix: str = SEALED) -> str:
    if not isinstance(object_id, ObjectID):
        raise tl.UnsupportedType(
            f"expected an ObjectID, not {type(object_id).__name__}; "
            "make one with ObjectID(twenty_bytes)"
        )
    return prefix + object_id.binary().hex()


def id_of(name: str) -> ObjectID:
    return ObjectID(bytes.fromhex(name.split("/")[1]))


def sizes_of(info: tl.Info) -> tuple[int, int]:
    """The sizes of an object's data and of its metadata. Only a buffer records them."""
    data_size, metadata_size = info.metadata.get("sizes", (info.nbytes, 0))
    return data_size, metadata_size


def is_held(store: tl.Store, name: str) -> bool:
    try:
        return name in store and bool(store.info(name).held)
    except tl.NotFound:
        return False


def infos(store: tl.Store, prefix: str) -> Iterator[tl.Info]:
    for name in store.list(prefix):
        with suppress(tl.NotFound):  # gone since the listing
            yield store.info(name)


def oldest_first(store: tl.Store) -> list[tl.Info]:
    """The sealed objects."""
    found = sorted(infos(store, SEALED), key=lambda info: info.version)
    # Looking at an object counts as using it, so the store would now evict in the order of the
    # names, which is random. Another look, from the oldest on, makes that the order of age.
    return [info for info in found if info.name in store]
