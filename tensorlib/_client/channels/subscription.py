"""Subscription and Claim."""

from __future__ import annotations

import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, Generic, Self, TypeVar, cast, overload

from ..._core import limits
from ..._core.arguments import deadline_after, positive, seconds
from ..._core.errors import EndOfStream, InvalidInput, QueueEmpty, UnsupportedType
from ..._value import Value
from ..connection import Link, link_to
from ..opening import Kind
from .member import Locked, Member, Steps
from .receivers import Claimed, Receiver, Subscriber, Worker

T = TypeVar("T")


class Subscription:
    """A place in a channel's stream, from which to receive. Get one from `Channel.subscribe`.

    A loop over it, with `for` or `async for`, receives until the channel is finished. As a context
    manager it closes on exit, and it also closes when it is dropped or its process ends. Threads
    and tasks may share it, and each message then goes to one of them.

    A message is read-only. It stays valid for as long as anything refers to it, through a fork
    too. It has no handle, and pickles as its values.

    A named subscription can be pickled or inherited by a forked child, and is then one more worker
    of that subscription. One with no name belongs to the process that subscribed.

    Besides the errors that each method lists, a call that receives raises `EndOfStream` once the
    channel is finished and nothing is left, and `NotFound` if the channel or the subscription was
    deleted.

    Example:
        >>> numbers = store.channel("numbers")
        >>> with numbers.subscribe() as subscription:
        ...     numbers.send([1, 2], metadata={"step": 0})
        ...     numbers.finish()
        ...     [(each.tolist(), each.metadata) for each in subscription]
        [([1, 2], {'step': 0})]
        >>> numbers.delete()
    """

    def __init__(
        self, link: Link, channel: str, name: str | None, receiver: Receiver | None
    ) -> None:
        self._link, self._channel, self._name = link, channel, name
        self._receiver = receiver
        self._is_closed, self._missed = False, 0

    def _open(self) -> Receiver:
        receiver = self._receiver
        if receiver is None or not receiver.is_open:
            if self._is_closed:
                raise InvalidInput("the subscription was closed; subscribe again")
            if self._name is None:
                raise InvalidInput(
                    "a subscription with no name belongs to the process that subscribed; "
                    "subscribe in this one, or give the subscription a name"
                )
            joined = Worker(self._link, self._channel, self._name, None)
            if self._receiver is receiver and not self._is_closed:  # else a thread came between
                self._receiver = joined
            return self._open()
        return receiver

    async def _join(self) -> None:
        """One that was unpickled or inherited asks the service first, which may take long."""
        if self._receiver is None or not self._receiver.is_open:
            import asyncio

            await asyncio.to_thread(self._open)

    @property
    def name(self) -> str | None:
        """The name of a subscription that workers share, or `None`."""
        return self._name

    @property
    def missed(self) -> int:
        """How many messages a lossy subscription has lost or skipped so far."""
        return self._missed if self._receiver is None else self._receiver.missed

    @property
    def dropped(self) -> int:
        """How many messages a named subscription has given up on, after `max_attempts` claims."""
        receiver = self._open()
        return receiver.dropped if isinstance(receiver, Worker) else 0

    def _for_receiving(self, newest: bool) -> Receiver:
        receiver = self._open()
        if newest and not (isinstance(receiver, Subscriber) and receiver.lossy):
            raise InvalidInput("newest=True skips messages; subscribe with lossy=True for that")
        return receiver

    @overload
    def receive(
        self, timeout: float | None = None, *, newest: bool = False, kind: None = None
    ) -> Value: ...
    @overload
    def receive(
        self, timeout: float | None = None, *, newest: bool = False, kind: type[Kind]
    ) -> Kind: ...
    def receive(
        self, timeout: float | None = None, *, newest: bool = False, kind: Any = None
    ) -> Any:
        """Take the next message, first waiting for one if there is none.

        Args:
            timeout: How many seconds to wait, or `None` for ever.
            newest: Skip to the last message that was sent. The subscription must be lossy.
            kind: The class of the result, if you know what to expect, as for `Store.get`.

        Returns:
            The value, with the `metadata` that it was sent with.

        Raises:
            QueueEmpty: No message came in time.
            UnsupportedType: The message is not of the given `kind`. It is still the next.
            Damaged: The message failed its checks. It is skipped, so that the rest can follow.
        """
        receiver = self._receiver
        if newest or receiver is None or not receiver.is_open:
            receiver, newest = self._for_receiving(newest), bool(newest)
        deadline = math.inf if timeout is None else deadline_after(timeout)
        if kind is None:
            message = receiver.take_now(newest, timeout != 0)
            if message is not None:
                return message
        try:
            if (message := receiver.take(newest, kind)) is not None:
                return message
        except Locked:
            pass
        attempt = partial(receiver.take, newest, kind)
        if (message := receiver.spin(attempt, deadline)) is not None:
            return message
        return receiver.run(_first(receiver, attempt, deadline))

    @overload
    async def receive_async(
        self, timeout: float | None = None, *, newest: bool = False, kind: None = None
    ) -> Value: ...
    @overload
    async def receive_async(
        self, timeout: float | None = None, *, newest: bool = False, kind: type[Kind]
    ) -> Kind: ...
    async def receive_async(
        self, timeout: float | None = None, *, newest: bool = False, kind: Any = None
    ) -> Any:
        """As `receive`, without blocking the event loop. If it is cancelled, no message is lost.

        Args:
            timeout: How many seconds to wait, or `None` for ever.
            newest: Skip to the last message that was sent. The subscription must be lossy.
            kind: The class of the result, if you know what to expect.
        """
        await self._join()
        receiver = self._for_receiving(newest)
        attempt = partial(receiver.take, bool(newest), kind)
        return await receiver.run_async(_first(receiver, attempt, deadline_after(timeout)))

    def receive_many(
        self, count: int, *, wait: float = 0, timeout: float | None = None
    ) -> list[Value]:
        """Take a batch of at least one message. If it is interrupted, no message is lost.

        Args:
            count: The most messages to take.
            wait: How many seconds to go on waiting for more, once the first has come.
            timeout: How many seconds to wait for the first, or `None` for ever.

        Raises:
            QueueEmpty: No message came in time.
        """
        receiver = self._open()
        return receiver.run(_batch(receiver, count, wait, timeout))

    async def receive_many_async(
        self, count: int, *, wait: float = 0, timeout: float | None = None
    ) -> list[Value]:
        """As `receive_many`, without blocking the event loop.

        Args:
            count: The most messages to take.
            wait: How many seconds to go on waiting for more, once the first has come.
            timeout: How many seconds to wait for the first, or `None` for ever.
        """
        await self._join()
        receiver = self._open()
        return await receiver.run_async(_batch(receiver, count, wait, timeout))

    @overload
    def claim(self, timeout: float | None = None, *, kind: None = None) -> Claim[Value]: ...
    @overload
    def claim(self, timeout: float | None = None, *, kind: type[Kind]) -> Claim[Kind]: ...
    def claim(self, timeout: float | None = None, *, kind: Any = None) -> Claim[Any]:
        """Take a message for the length of a `with` or `async with` block.

        If the block raises or the process dies, the message goes out again, to any worker of the
        subscription. So it is handled at least once, unless `max_attempts` claims of it fail.

        Args:
            timeout: How many seconds the start of the block waits for a message, or `None` for
                ever. It then raises `QueueEmpty`.
            kind: The class of the message, if you know what to expect, as for `Store.get`.

        Raises:
            InvalidInput: The subscription has no name.
            UnsupportedType: The message is not of the given `kind`. It is still the next.

        Example:
            >>> jobs = store.channel("jobs")
            >>> workers = jobs.subscribe("workers")
            >>> jobs.send([7])
            >>> with workers.claim() as job:
            ...     job.tolist()
            [7]
            >>> jobs.delete()
        """
        return self._claim(1, 0, timeout, lambda messages: messages[0], kind)

    def claim_many(
        self, count: int, *, wait: float = 0, timeout: float | None = None
    ) -> Claim[list[Value]]:
        """As `claim`, for a batch. If the block fails, all of its messages go out again.

        A message that goes out again comes in a batch of its own. So one that makes its worker
        fail does not use up the attempts of the others.

        Args:
            count: The most messages to take, up to 128.
            wait: How many seconds to go on waiting for more, once the first has come.
            timeout: How many seconds to wait for the first, or `None` for ever.
        """
        count = positive(count, "count", limits.CLAIMS)
        return self._claim(count, seconds(wait), timeout, list, None)

    def _claim(self, *terms: Any) -> Claim[Any]:
        if self._name is None:
            raise InvalidInput(
                "only a named subscription outlives its process, so only it has claims; "
                "use subscribe(name)"
            )
        return Claim(self._open, self._join, *terms)

    def fileno(self) -> int:
        """A descriptor for `select` and event loops, which is readable while a message may wait.

        It can also be readable for nothing, as it is ten times a second. So receive with
        `timeout=0`, and expect `QueueEmpty`. Do not read from it or close it.
        """
        return self._open().fileno()

    def close(self) -> None:
        """Stop receiving. Messages stay valid, and a named subscription keeps its place."""
        receiver, self._receiver, self._is_closed = self._receiver, None, True
        if receiver is not None:
            self._missed = receiver.missed
            receiver.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Value:
        try:
            return self.receive()
        except EndOfStream:
            raise StopIteration from None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Value:
        try:
            return await self.receive_async()
        except EndOfStream:
            raise StopAsyncIteration from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._name is None:
            raise UnsupportedType(
                "a subscription with no name belongs to its process; pickle the channel, and "
                "subscribe in the other process"
            )
        link = self._link
        return _unpickle, (link.directory.path, self._channel, self._name, *link.settings)

    def __repr__(self) -> str:
        return f"Subscription({'' if self._name is None else repr(self._name)})"


def _unpickle(path: str, channel: str, name: str, *settings: Any) -> Subscription:
    return Subscription(link_to(path, *settings), channel, name, None)


def _first(member: Member, attempt: Callable[[bool], T | None], deadline: float) -> Steps[T]:
    if (found := (yield from member.until(attempt, deadline))) is None:
        raise QueueEmpty("no message came in time; wait longer, or check the channel's senders")
    return found


def _more(
    member: Member, attempt: Callable[[bool], T | None], found: list[T], count: int, wait: float
) -> Steps[None]:
    end = time.monotonic() + wait
    with suppress(EndOfStream):
        while len(found) < count and (one := (yield from member.until(attempt, end))) is not None:
            found.append(one)


def _batch(receiver: Receiver, count: int, wait: float, timeout: float | None) -> Steps[list[Any]]:
    count, wait, take = positive(count, "count"), seconds(wait), partial(receiver.take, False, None)
    found = [(yield from _first(receiver, take, deadline_after(timeout)))]
    try:
        yield from _more(receiver, take, found, count, wait)
    except BaseException:
        receiver.unread.extendleft(reversed(found))
        raise
    return found


class Claim(Generic[T]):
    """A context manager, from `Subscription.claim` or `claim_many`, for `with` or `async with`.

    Entering it waits for the messages and gives them. Leaving it normally marks them as done, and
    leaving it by an exception sends them out again. The messages stay valid after the block.
    """

    def __init__(
        self,
        open_worker: Callable[[], Receiver],
        join: Callable[[], Awaitable[None]],
        count: int,
        wait: float,
        timeout: float | None,
        result: Callable[[list[Any]], T],
        kind: object,
    ) -> None:
        self._open_worker, self._join, self._count, self._wait = open_worker, join, count, wait
        self._timeout, self._result, self._kind = timeout, result, kind
        self._held: list[Claimed] = []

    def _open(self) -> Worker:
        if self._held:
            raise InvalidInput("this claim is in use; call claim() for each block")
        self._worker = cast(Worker, self._open_worker())
        return self._worker

    def _steps(self) -> Steps[T]:
        worker, deadline, kind = self._worker, deadline_after(self._timeout), self._kind
        held = self._held = []
        try:
            first = yield from _first(worker, partial(worker.claim, held, True, kind), deadline)
            if not first.is_again:
                more = partial(worker.claim, held, False, kind)
                yield from _more(worker, more, [first], self._count, self._wait)
        except BaseException:
            worker.settle(held, is_done=False, was_tried=False)
            raise
        return self._result([each.message for each in held])

    def __enter__(self) -> T:
        return self._open().run(self._steps())

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        self._worker.settle(self._held, is_done=kind is None)

    def __del__(self) -> None:
        if getattr(self, "_held", None):  # KeyboardInterrupt came just outside the block
            self._worker.settle(self._held, is_done=False)

    async def __aenter__(self) -> T:
        await self._join()
        return await self._open().run_async(self._steps())

    async def __aexit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        self.__exit__(kind)
