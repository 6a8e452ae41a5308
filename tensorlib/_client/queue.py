"""Queues of tensors between processes."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from .._core import protocol
from .._core.arguments import count, deadline_after, plain_name
from .._core.control import Connection, Lost, seconds_left
from .._core.errors import Damaged, QueueEmpty, ServiceUnavailable, TensorlibError
from .._ingest import plan
from .connection import Link, link_to
from .opening import from_reply
from .put import store_payload

_KEPT = bool | None  # None from a service of release 1

# By process, store and queue: the tokens of failed gets that may have removed an item. The next
# get sends the same token, and so is given that item.
_unsettled: dict[tuple[int, str, str], list[bytes]] = {}


class Queue:
    """First in, first out, for any number of producers and consumers. Made by ``Store.queue``.

    Each item goes to at most one consumer. Items outlive their producer and a service restart.
    """

    def __init__(self, link: Link, name: str) -> None:
        self._link = link
        self._name = name

    @property
    def name(self) -> str:
        return self._name

    def put(
        self,
        value: Any,
        *,
        timeout: float | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        """Copy a tensor or a nested dict in. At maxsize, wait; then raise QueueFull."""
        deadline = deadline_after(timeout)
        target = protocol.Target(queue=self._name)
        store_payload(self._link, plan(value, metadata), target, lambda *_: None, deadline)

    def get(self, *, timeout: float | None = None) -> Any:
        """The oldest item, with no copy, valid for as long as it is held. Raises QueueEmpty.

        If the call fails or is interrupted, the item stays at the head of the queue.
        """
        deadline, key = (
            deadline_after(timeout),
            (os.getpid(), self._link.directory.path, self._name),
        )
        try:
            token = _unsettled[key].pop()
        except LookupError:
            token = os.urandom(16)
        put_back = protocol.PutBack(token, self._name)
        received = returned = False

        def exchange(connection: Connection) -> Any:
            nonlocal received, returned
            request = protocol.Take(token, self._name, seconds_left(deadline), confirm=True)
            kept = connection.call(request, _KEPT, deadline)
            try:
                received = True
                item = from_reply(self._link, connection).root()
            except Damaged:  # at the head again, it would block the rest
                raise
            except BaseException:
                # On this connection, as the process may have no descriptor for another.
                connection.close_fds()
                with suppress(Lost, TensorlibError):
                    connection.call(put_back, None)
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
        size: int = self._link.call(protocol.OpenQueue(self._name, None), int)
        return size

    def delete(self) -> None:
        """Drop the waiting items and the maxsize."""
        self._link.call(protocol.DeleteQueue(self._name, os.urandom(16)))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._link.directory.path, self._name, *self._link.settings)

    def __repr__(self) -> str:
        return f"Queue({self._name!r})"


def _unpickle(path: str, name: str, *settings: Any) -> Queue:
    return Queue(link_to(path, *settings), name)


def open_queue(link: Link, name: str, maxsize: int | None) -> Queue:
    name = plain_name(name)
    if maxsize is not None:
        link.call(protocol.OpenQueue(name, count(maxsize, "maxsize"), os.urandom(16)), int)
    return Queue(link, name)
