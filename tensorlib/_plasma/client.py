"""PlasmaClient."""

from __future__ import annotations

import builtins
import hashlib
import operator
import socket
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

import tensorlib as tl

from .claims import claim, give_up
from .eviction import Evictor, Quota
from .names import (
    CLAIMED,
    ObjectID,
    ObjectNotAvailable,
    PlasmaObjectExists,
    PlasmaObjectNotFound,
    PlasmaStoreFull,
    id_of,
    infos,
    is_held,
    name_of,
    oldest_first,
    sizes_of,
)
from .notifications import Subscription, announce, decode
from .values import to_data, to_metadata, to_stored, to_value

_NEW: dict[str, Any] = {"replace": False, "evictable": True}
_JOINED_BELOW = 1 << 20  # joining data and metadata copies them, but spares a draft


class _Unsealed(NamedTuple):
    draft: tl.Draft
    claim: tl.Value  # which counts for as long as it is held


class PlasmaClient:
    """The client of one store, from `connect`. Threads and forked children may share it.

    The buffers and arrays that it returns stay valid for as long as anything refers to them, and
    their object is not evicted meanwhile. Once the client has disconnected, or the store has
    ended, its calls raise an `OSError`.
    """

    def __init__(self, store_socket_name: str, store: tl.Store, capacity: int) -> None:
        self._socket_name = store_socket_name
        self._connected: tl.Store | None = store
        self._capacity = capacity
        self._unsealed: dict[ObjectID, _Unsealed] = {}
        self._subscription: Subscription | None = None
        self._quota: Quota | None = None
        self._evictor = Evictor()

    @property
    def _store(self) -> tl.Store:
        if self._connected is None:
            raise tl.ServiceUnavailable("this client has disconnected; call connect() again")
        return self._connected

    @property
    def store_socket_name(self) -> str:
        """The path that was given to `connect`."""
        return self._socket_name

    def put(
        self,
        value: Any,
        object_id: ObjectID | None = None,
        memcopy_threads: int = 6,
        serialization_context: None = None,
    ) -> ObjectID:
        """Store any value that can be pickled, and return its identifier.

        Args:
            value: The value. Its arrays are copied once.
            object_id: The identifier to give it, in place of a random one.
            memcopy_threads: Has no effect, as tensorlib chooses the number.
            serialization_context: Must be `None`. A class's `__reduce__` takes its place.

        Raises:
            PlasmaObjectExists: The identifier is taken.
            PlasmaStoreFull: There is no room.
        """
        _refuse_context(serialization_context)
        object_id, stored = _or_random(object_id), to_stored(value)
        with self._writing(object_id, (stored.nbytes, 0)) as name:
            self._store.put(name, stored, **_NEW)
        return object_id

    def put_raw_buffer(
        self,
        value: Any,
        object_id: ObjectID | None = None,
        metadata: bytes = b"",
        memcopy_threads: int = 6,
    ) -> ObjectID:
        """Store the bytes of a buffer, and return their identifier. It raises as `put` does.

        Args:
            value: Any contiguous buffer.
            object_id: The identifier to give it, in place of a random one.
            metadata: Bytes to keep with it.
            memcopy_threads: Has no effect, as tensorlib chooses the number.
        """
        object_id = _or_random(object_id)
        self.create_and_seal(object_id, value, metadata)
        return object_id

    def create_and_seal(self, object_id: ObjectID, data: bytes, metadata: bytes = b"") -> None:
        """Store bytes in one step. It raises as `put` does.

        Args:
            object_id: The identifier to give them.
            data: The bytes.
            metadata: More bytes to keep with them.
        """
        parts = _as_bytes(data), _as_bytes(metadata)
        sizes = len(parts[0]), len(parts[1])
        options: dict[str, Any] = _NEW | {"metadata": {"sizes": sizes}}
        with self._writing(object_id, sizes) as name:
            if sizes[1] and sum(sizes) >= _JOINED_BELOW:
                with self._store.create(name, (sum(sizes),), "uint8", **options) as whole:
                    np.concatenate(parts, out=whole.numpy())
            else:
                self._store.put(name, np.concatenate(parts) if sizes[1] else parts[0], **options)

    def create(self, object_id: ObjectID, data_size: int, metadata: bytes = b"") -> Any:
        """Make an object, and return a `pyarrow.Buffer` of zeros to fill until `seal`.

        It raises as `put` does. The object is dropped if this client ends before it is sealed.

        Args:
            object_id: The identifier to give it.
            data_size: The size of the buffer in bytes.
            metadata: Bytes to keep with it.
        """
        tail = _as_bytes(metadata)
        sizes = operator.index(data_size), len(tail)
        if data_size < 0:
            raise tl.InvalidInput(f"data_size must be 0 or more, not {data_size}")
        facts = {"sizes": sizes, "began": time.time()}
        with self._writing(object_id, sizes) as name:
            held = claim(self._store, object_id, facts)
            try:
                draft = self._store.create(name, (sum(sizes),), "uint8", metadata=facts, **_NEW)
            except BaseException:
                give_up(self._store, object_id)
                raise
        self._unsealed[object_id] = _Unsealed(draft, held)
        whole = draft.tensor.numpy()
        whole[sizes[0] :] = tail
        return pa.py_buffer(whole[: sizes[0]])

    def seal(self, object_id: ObjectID) -> None:
        """Publish an object from `create`. Later writes to its buffer reach no other process.

        Args:
            object_id: The object's identifier.

        Raises:
            PlasmaObjectNotFound: This client is not creating that object.
        """
        store = self._store
        if (unsealed := self._unsealed.get(object_id)) is None:
            raise PlasmaObjectNotFound(
                f"this client has no unsealed {object_id}; seal an object once, "
                "with the client that created it"
            )
        try:
            unsealed.draft.seal()
        except tl.AlreadyExists:  # from a put that began just before the claim was made
            del self._unsealed[object_id]
            raise _exists(object_id) from None
        del self._unsealed[object_id]
        give_up(store, object_id)

    @contextmanager
    def _writing(self, object_id: ObjectID, sizes: tuple[int, int]) -> Iterator[str]:
        """Gives the name to write, and turns the store's errors into Plasma's."""
        store, name, size = self._store, name_of(object_id), sum(sizes)
        if name in store or is_held(store, name_of(object_id, CLAIMED)):
            raise _exists(object_id)
        limit = self._quota.limit if self._quota else self._capacity
        if size > limit:
            remedy = "set_client_options" if self._quota else "plasma_store -m"
            raise PlasmaStoreFull(
                f"the object has {size} bytes, and {remedy} allows {limit}; raise that limit"
            )
        try:
            if self._quota:
                self._quota.make_room(store, size)
            announce(store, name, sizes)
            yield name
        except tl.AlreadyExists:
            raise _exists(object_id) from None
        except tl.StoreFull as error:
            raise PlasmaStoreFull(
                f"there is no room for {size} bytes, as processes hold the objects that would be "
                "evicted; let go of their buffers and arrays, or raise plasma_store -m"
            ) from error
        if self._quota:
            self._quota.add(name, size)

    def get(
        self,
        object_ids: ObjectID | Sequence[ObjectID],
        timeout_ms: int = -1,
        serialization_context: None = None,
    ) -> Any:
        """Get a value, or a list of them. **This unpickles, and so runs the writer's code.**

        Arrays come back as read-only views of shared memory. A value that does not arrive in
        time comes back as the class `ObjectNotAvailable`.

        Args:
            object_ids: An identifier, or a sequence of them.
            timeout_ms: How long to wait for all of them, or -1 for ever.
            serialization_context: Must be `None`.
        """
        _refuse_context(serialization_context)
        if not isinstance(object_ids, Sequence):
            return self.get([object_ids], timeout_ms)[0]
        found = self._open(object_ids, timeout_ms)
        return [ObjectNotAvailable if each is None else to_value(each) for each in found]

    def get_buffers(
        self, object_ids: Iterable[ObjectID], timeout_ms: int = -1, with_meta: bool = False
    ) -> builtins.list[Any]:
        """Get a read-only `pyarrow.Buffer` for each object, or `None` if it is not there in time.

        Args:
            object_ids: The identifiers.
            timeout_ms: How long to wait for all of them, or -1 for ever.
            with_meta: Give pairs of the metadata, as bytes, and the buffer.
        """
        found = self._open(object_ids, timeout_ms)
        buffers = [None if each is None else to_data(each) for each in found]
        if not with_meta:
            return buffers
        metadata = (None if each is None else to_metadata(each).to_pybytes() for each in found)
        return builtins.list(zip(metadata, buffers, strict=True))

    def get_metadata(
        self, object_ids: Iterable[ObjectID], timeout_ms: int = -1
    ) -> builtins.list[Any]:
        """Get each object's metadata as `get_buffers` gets its data.

        Args:
            object_ids: The identifiers.
            timeout_ms: How long to wait for all of them, or -1 for ever.
        """
        found = self._open(object_ids, timeout_ms)
        return [None if each is None else to_metadata(each) for each in found]

    def _open(self, object_ids: Iterable[ObjectID], timeout_ms: int) -> builtins.list[Any]:
        store, names = self._store, [name_of(each) for each in object_ids]
        # First hold all that are there, or they could be evicted during the wait for the others.
        found = [_get(store, name, 0) for name in names]
        end = time.monotonic() + timeout_ms / 1000
        for position, name in enumerate(names):
            if timeout_ms and found[position] is None:
                left = None if timeout_ms < 0 else max(0, end - time.monotonic())
                found[position] = _get(store, name, left)
        return found

    def contains(self, object_id: ObjectID) -> bool:
        """Whether an object is sealed and in the store, or is being created by this client.

        Args:
            object_id: The object's identifier.
        """
        # Unlike `in`, a get raises if the store has ended, so that a loop which polls ends too.
        return _get(self._store, name_of(object_id), 0) is not None or object_id in self._unsealed

    def hash(self, object_id: ObjectID) -> bytes:
        """A digest of an object's data and metadata, in 8 bytes.

        Args:
            object_id: The object's identifier.

        Raises:
            PlasmaObjectNotFound: There is no such sealed object.
        """
        ((metadata, data),) = self.get_buffers([object_id], 0, with_meta=True)
        if data is None:
            raise PlasmaObjectNotFound(f"the store has no sealed {object_id}")
        digest = hashlib.sha256(data)
        digest.update(hashlib.sha256(metadata).digest())
        return digest.digest()[:8]

    def list(self) -> dict[ObjectID, dict[str, Any]]:
        """Describe every object, sealed or not, by its identifier.

        Each has `data_size`, `metadata_size`, `create_time`, `construct_duration`, a `state` of
        `"created"` or `"sealed"`, and a `ref_count`, which is 1 if any process holds it.
        """
        claims = (info for info in infos(self._store, CLAIMED) if info.held)
        return {id_of(info.name): _entry(info) for info in (*claims, *oldest_first(self._store))}

    def delete(self, object_ids: Iterable[ObjectID]) -> None:
        """Remove those of the objects that exist. A process that holds one keeps its data.

        Args:
            object_ids: The identifiers.
        """
        for name in [name_of(each) for each in object_ids]:
            self._store.delete(name, missing_ok=True)
            if self._quota:
                self._quota.discard(name)

    def evict(self, num_bytes: int) -> int:
        """Remove the oldest objects that no process holds, and return how many bytes they had.

        Args:
            num_bytes: Stop once this many bytes are removed.
        """
        return self._evictor.evict(self._store, num_bytes)

    def store_capacity(self) -> int:
        """The store's capacity in bytes."""
        return self._capacity

    def set_client_options(self, client_name: str, limit_output_memory: int) -> None:
        """Name this client, and limit the memory of the objects that it writes from now on.

        Args:
            client_name: The name to show in `debug_string`.
            limit_output_memory: Past this many bytes, a write evicts this client's oldest objects.

        Raises:
            PlasmaStoreFull: The limit is over the store's capacity, or one is set already.
        """
        if self._quota or limit_output_memory > self._capacity:
            raise PlasmaStoreFull(
                f"a client's limit can be set once, to at most the store's {self._capacity} bytes"
            )
        self._quota = Quota(client_name, limit_output_memory)

    def debug_string(self) -> str:
        """The store's use of memory, as text for a person."""
        return f"{self._store.stats()}\n{self._quota or ''}"

    def subscribe(self) -> None:
        """Start notifications: one for each object that exists, and then one for each change."""
        if self._subscription:
            self._subscription.close()
        self._subscription = Subscription(self._store)
        weakref.finalize(self, self._subscription.close)

    @property
    def _notifications(self) -> Subscription:
        if self._subscription is None:
            raise tl.ServiceUnavailable("this client has no notifications; call subscribe() first")
        return self._subscription

    def get_next_notification(self) -> tuple[ObjectID, int, int]:
        """Wait for an object to be sealed, deleted or evicted.

        Returns:
            Its identifier and the sizes of its data and metadata, which are -1 if it was removed.
        """
        return self._notifications.next()

    def get_notification_socket(self) -> socket.socket:
        """A socket with the notifications. Each is its length, in 8 bytes, and then its content."""
        return self._notifications.socket.dup()

    def decode_notifications(
        self, buf: bytes
    ) -> tuple[builtins.list[ObjectID], builtins.list[int], builtins.list[int]]:
        """Decode a notification into lists of identifiers, of data sizes and of metadata sizes.

        Args:
            buf: The notification's content, from the socket.
        """
        object_id, data_size, metadata_size = decode(buf)
        return [object_id], [data_size], [metadata_size]

    def disconnect(self) -> None:
        """Drop this client's unsealed objects and close it. Its buffers and arrays stay valid."""
        store, self._connected = self._connected, None
        if store is None:
            return
        while self._unsealed:
            self._unsealed.popitem()[1].draft.abort()
        if self._subscription:
            self._subscription.close()
            self._subscription = None
        store.close()


def _get(store: tl.Store, name: str, timeout: float | None) -> Any:
    try:
        return store.get(name, timeout=timeout)
    except tl.NotFound:
        return None


def _or_random(object_id: ObjectID | None) -> ObjectID:
    return ObjectID.from_random() if object_id is None else object_id


def _as_bytes(buffer: Any) -> Any:
    return np.frombuffer(pa.py_buffer(buffer), np.uint8)


def _exists(object_id: ObjectID) -> PlasmaObjectExists:
    return PlasmaObjectExists(f"{object_id} exists already; delete it, or use another identifier")


def _refuse_context(context: object) -> None:
    if context is not None:
        raise tl.InvalidInput(
            "serialization_context is not supported; leave it out, as values are pickled"
        )


def _entry(info: tl.Info) -> dict[str, Any]:
    data_size, metadata_size = sizes_of(info)
    began, sealed = info.metadata.get("began", info.created), not info.name.startswith(CLAIMED)
    return {
        "data_size": data_size,
        "metadata_size": metadata_size,
        "ref_count": int(bool(info.held)),
        "create_time": int(began),
        "construct_duration": int(info.created) - int(began) if sealed else -1,
        "state": "sealed" if sealed else "created",
    }
