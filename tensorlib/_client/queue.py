"""Queues of tensors between processes."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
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
from .put import put_exchange
from .steps import Exchange, Steps, carry_out, carry_out_async, on_thread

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
        exchange = self._put(value, metadata, deadline)
        self._link.run(partial(carry_out, exchange, deadline), deadline)

    async def put_async(
        self,
        value: Any,
        *,
        timeout: float | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        """As `put`, without blocking the event loop. A large value is copied on a thread.

        If the call is cancelled, the item is in the queue either once or not at all. Do not change
        the value until the call has returned.

        Args:
            value: A tensor or a nested dict of them, as for `Store.put`.
            timeout: How many seconds to wait for a place, or `None` for ever.
            metadata: JSON values to keep with the item.

        Raises:
            QueueFull: The queue stayed at its `maxsize`.
            StoreFull: The store has no room for the item.
        """
        deadline = deadline_after(timeout)
        exchange = self._put(value, metadata, deadline)
        await self._link.run_async(partial(carry_out_async, exchange, deadline), deadline)

    def _put(
        self, value: Any, metadata: Mapping[str, Any] | None, deadline: float
    ) -> Exchange[None]:
        target = protocol.Target(queue=self._name)
        return put_exchange(plan(value, metadata), target, lambda *_: None, deadline)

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
        get = _Get(self._link, self._name, kind, deadline)
        try:
            return self._link.run(partial(carry_out, get.exchange, deadline), deadline)
        except (QueueEmpty, Damaged):
            raise
        except BaseException as error:
            get.undo(isinstance(error, ServiceUnavailable))
            raise

    @overload
    async def get_async(self, *, timeout: float | None = None, kind: None = None) -> Value: ...
    @overload
    async def get_async(self, *, timeout: float | None = None, kind: type[Kind]) -> Kind: ...
    async def get_async(self, *, timeout: float | None = None, kind: Any = None) -> Any:
        """As `get`, without blocking the event loop.

        If the call fails or is cancelled, the item stays at the head of the queue.

        Args:
            timeout: How many seconds to wait for an item, or `None` for ever.
            kind: The class of the result, if you know what to expect, as for `Store.get`.

        Returns:
            A read-only `Tensor`, `Bundle`, `Column` or `Pickled`, as from `get`.

        Raises:
            QueueEmpty: No item came in time.
            UnsupportedType: The oldest item is not of the given `kind`.
            Damaged: The item failed its checks, as for `get`.

        Example:
            >>> import asyncio
            >>> async def echo(queue):
            ...     await queue.put_async([1, 2])
            ...     return await queue.get_async(timeout=1)
            >>> asyncio.run(echo(store.queue("echoes"))).tolist()
            [1, 2]
        """
        deadline = deadline_after(timeout)
        get = _Get(self._link, self._name, kind, deadline)
        exchange = partial(carry_out_async, get.exchange, deadline)
        try:
            return await self._link.run_async(exchange, deadline)
        except (QueueEmpty, Damaged, GeneratorExit):  # a coroutine that is closed cannot await
            raise
        except BaseException as error:
            await on_thread(partial(get.undo, isinstance(error, ServiceUnavailable)))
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


class _Get:
    """One call of `get`, which may take several tries, and the undoing of it."""

    def __init__(self, link: Link, queue: str, kind: Any, deadline: float) -> None:
        self._link, self._queue, self._kind, self._deadline = link, queue, kind, deadline
        self._key = os.getpid(), link.directory.path, queue
        try:
            self._token = _unsettled[self._key].pop()
        except LookupError:
            self._token = os.urandom(16)
        self._is_received = self._is_returned = False

    def exchange(self, connection: Connection) -> Steps[Any]:
        left = seconds_left(self._deadline)
        kept = yield protocol.Take(self._token, self._queue, left, confirm=True, format=FORMAT)
        try:
            self._is_received = True
            item = from_reply(self._link, connection).root()
            if self._kind is not None:
                of_kind(item, self._kind, "it stays in the queue, so " if kept else "")
        except Damaged:  # at the head again, it would block the rest
            raise
        except BaseException:
            # On this connection, as the process may have no descriptor for another.
            connection.close_fds()
            with suppress(Lost, TensorlibError):
                yield partial(self._put_back, connection.call)
            raise
        if kept:
            connection.notify(protocol.Confirm(self._token))
        return item

    def _put_back(self, call: Callable[[protocol.PutBack], object]) -> None:
        """It is never cancelled, as it could then come late and undo the token's next get."""
        call(protocol.PutBack(self._token, self._queue))
        self._is_returned = True

    def undo(self, is_service_away: bool) -> None:
        if not self._is_returned and (self._is_received or not is_service_away):
            with suppress(TensorlibError, OSError):
                # Only an item that is known to be out is worth waiting for a restart.
                self._put_back(self._link.call if self._is_received else self._link.call_if_up)
        if not self._is_returned:
            _unsettled.setdefault(self._key, []).append(self._token)


def _unpickle(path: str, name: str, *settings: Any) -> Queue:
    return Queue(link_to(path, *settings), name)
