"""Queues of tensors between processes."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, overload

from .._core import protocol
from .._core.arguments import deadline_after
from .._core.control import Connection, Lost, seconds_left
from .._core.errors import Damaged, QueueEmpty, ServiceUnavailable, TensorlibError
from .._core.objectfile import FORMAT
from .._ingest import plan
from .._value import Value
from .connection import Link, link_to
from .opening import Kind, from_reply, of_kind
from .put import store_payload

# By process, store and queue: the tokens of failed gets that may have removed an item. The next
# get sends the same token, and so is given that item.
_unsettled: dict[tuple[int, str, str], list[bytes]] = {}


class Queue:
    """A first-in, first-out queue of tensors or bundles. Get one from `Store.queue`.

    Any number of producers and consumers may use it, and each item goes to at most one consumer.
    Items outlive their producer and a restart of the service. A queue can be pickled, and keeps
    its client's settings then. Every call raises `ServiceUnavailable` if no service answers in
    time; `connect` describes how long that is.

    Example:
        >>> frames = store.queue("frames", maxsize=8)
        >>> frames.put(np.zeros((480, 640, 3), "uint8"), metadata={"camera": 2})
        >>> frame = frames.get(timeout=1, kind=tl.Tensor)
        >>> frame.shape, frame.metadata
        ((480, 640, 3), {'camera': 2})
    """

    def __init__(self, link: Link, name: str) -> None:
        self._link = link
        self._name = name

    @property
    def name(self) -> str:
        """The queue's name."""
        return self._name

    def put(
        self,
        value: Any,
        *,
        timeout: float | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        """Copy a value to the end of the queue, first waiting for a place if the queue is full.

        Args:
            value: A tensor or a nested dict of them, as for `Store.put`.
            timeout: How many seconds to wait for a place, or `None` for ever.
            metadata: JSON values to keep with the item.

        Raises:
            QueueFull: The queue stayed at its `maxsize`.
            StoreFull: The store has no room for the item.
        """
        deadline = deadline_after(timeout)
        target = protocol.Target(queue=self._name)
        store_payload(self._link, plan(value, metadata), target, lambda *_: None, deadline)

    @overload
    def get(self, *, timeout: float | None = None, kind: None = None) -> Value: ...
    @overload
    def get(self, *, timeout: float | None = None, kind: type[Kind]) -> Kind: ...
    def get(self, *, timeout: float | None = None, kind: Any = None) -> Any:
        """Remove the oldest item and return it, with no copy.

        If the call fails or is interrupted, the item stays at the head of the queue.

        Args:
            timeout: How many seconds to wait for an item, or `None` for ever.
            kind: The class of the result, if you know what to expect, as for `Store.get`.

        Returns:
            A read-only `Tensor`, `Bundle`, `Column` or `Pickled`. It stays valid for as long as
                anything refers to it, and its memory is freed after that.

        Raises:
            QueueEmpty: No item came in time.
            UnsupportedType: The oldest item is not of the given `kind`.
            Damaged: The item failed its checks. It is dropped, so that it does not block the rest.
                One in the format of a later release stays in the queue.
        """
        deadline = deadline_after(timeout)
        key = os.getpid(), self._link.directory.path, self._name
        try:
            token = _unsettled[key].pop()
        except LookupError:
            token = os.urandom(16)
        put_back = protocol.PutBack(token, self._name)
        received = returned = False

        def exchange(connection: Connection) -> Any:
            nonlocal received, returned
            left = seconds_left(deadline)
            request = protocol.Take(token, self._name, left, confirm=True, format=FORMAT)
            kept = connection.call(request, deadline=deadline)
            try:
                received = True
                item = from_reply(self._link, connection).root()
                if kind is not None:
                    of_kind(item, kind, "it stays in the queue, so " if kept else "")
            except Damaged:  # at the head again, it would block the rest
                raise
            except BaseException:
                # On this connection, as the process may have no descriptor for another.
                connection.close_fds()
                with suppress(Lost, TensorlibError):
                    connection.call(put_back)
                    returned = True
                raise
            if kept:
                connection.notify(protocol.Confirm(token))
            return item

        try:
            return self._link.run(exchange, deadline)
        except (QueueEmpty, Damaged):
            raise
        except BaseException as error:
            if not returned and (received or not isinstance(error, ServiceUnavailable)):
                with suppress(TensorlibError, OSError):
                    # Only an item that is known to be out is worth waiting for a restart.
                    (self._link.call if received else self._link.call_if_up)(put_back)
                    returned = True
            if not returned:
                _unsettled.setdefault(key, []).append(token)
            raise

    def qsize(self) -> int:
        """The number of items that are waiting."""
        return self._link.call(protocol.OpenQueue(self._name, None))

    def delete(self) -> None:
        """Drop the waiting items and the `maxsize`. The queue can still be used afterwards."""
        self._link.call(protocol.DeleteQueue(self._name, os.urandom(16)))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._link.directory.path, self._name, *self._link.settings)

    def __repr__(self) -> str:
        return f"Queue({self._name!r})"


def _unpickle(path: str, name: str, *settings: Any) -> Queue:
    return Queue(link_to(path, *settings), name)
