"""Channel."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from ..._core import limits, protocol, ring
from ..._core.arguments import count as whole_number
from ..._core.arguments import deadline_after, plain_name, positive
from ..._core.errors import AccessDenied, Busy, Damaged, InvalidInput, UnsupportedType
from ..._core.layout import Integers
from ..._core.payload import Payload
from ..._core.ring import Kind
from ..._core.text import quoted
from ..connection import Link, link_to
from .loan import Loan
from .member import Locked
from .messages import encode
from .receivers import Subscriber, Worker
from .sender import Sender
from .subscription import Subscription


class Channel:
    """A bounded stream of values between processes. Get one from `Store.channel`.

    Senders and subscribers use its shared memory directly, so messages go on flowing while the
    service is away. Any number of each may use it, and each sender's messages arrive in order. A
    message is stored once, however many subscribe, and with no subscriber it is dropped.

    A channel lasts until it is deleted. It can be pickled, shared by threads, and used after a
    fork. Every call raises `NotFound` once it has been deleted.

    Example:
        >>> camera = store.channel("camera/0", depth=4)
        >>> recorder, display = camera.subscribe(), camera.subscribe(lossy=True)
        >>> for step in range(3):
        ...     camera.send(np.full((2, 2), step), metadata={"step": step})
        >>> recorder.receive().metadata, display.receive(newest=True).metadata
        ({'step': 0}, {'step': 2})
        >>> camera.delete()
    """

    def __init__(
        self, link: Link, name: str, channel_id: str, depth: int, sender: Sender | None = None
    ) -> None:
        self._link, self._name, self._id, self._depth = link, name, channel_id, depth
        self._sender = sender

    def _open(self) -> Sender:
        if (sender := self._sender) is None or not sender.is_open:
            sender = self._sender = Sender(self._link, self._id)
        return sender

    @property
    def name(self) -> str:
        """The channel's name."""
        return self._name

    @property
    def depth(self) -> int:
        """How many messages a subscription can be behind before senders wait for it."""
        return self._depth

    def send(
        self, value: Any, metadata: Mapping[str, Any] | None = None, timeout: float | None = None
    ) -> None:
        """Copy a value into the channel, first waiting for room if a subscription is behind.

        Args:
            value: Anything that `Store.put` takes.
            metadata: JSON values to send with it.
            timeout: How many seconds to wait for room, or `None` for ever.

        Raises:
            QueueFull: A subscription, which the message names, stayed `depth` messages behind.
            StoreFull: The store has no room for a large message. Those that are held count too.
            EndOfStream: The channel was finished.
            ServiceUnavailable: A large message needed new memory, and no service answered.
            Busy: Another sender was stopped in the middle of a send.
        """
        sender = self._sender
        if sender is None or not sender.is_open:
            sender = self._open()
        deadline = math.inf if timeout is None else deadline_after(timeout)
        if result := sender.send_now(value, metadata):
            return None if result is True else sender.run(sender.send_file(deadline, *result))
        if type(encoded := encode(value, metadata)) is Payload:
            return sender.run(sender.send_large(encoded, deadline))
        try:
            if sender.commit(0, *encoded):
                return
        except Locked:
            pass
        attempt = partial(sender.commit, 0, *encoded)
        if not sender.spin(attempt, deadline):
            sender.run(sender.succeed(attempt, deadline))

    async def send_async(
        self, value: Any, metadata: Mapping[str, Any] | None = None, timeout: float | None = None
    ) -> None:
        """As `send`, but it waits without blocking the event loop. The copy is made on the loop.

        If it is cancelled, nothing was sent. Do not change the value until it has returned.

        Args:
            value: Anything that `Store.put` takes.
            metadata: JSON values to send with it.
            timeout: How many seconds to wait for room, or `None` for ever.
        """
        if (sender := self._sender) is None or not sender.is_open:
            import asyncio

            sender = await asyncio.to_thread(self._open)  # which asks the service
        await sender.run_async(sender.send(value, metadata, deadline_after(timeout)))

    def loan(
        self,
        shape: Integers | Mapping[Any, Any],
        dtype: object = None,
        *,
        timeout: float | None = None,
    ) -> Loan:
        """Get the memory of a message, to fill in place and send with no copy.

        It waits for room, and raises, as `send` does.

        Args:
            shape: The shape of a tensor, or for a bundle a dict of `(shape, dtype)` pairs.
            dtype: The type of a tensor's elements.
            timeout: How many seconds to wait for room, or `None` for ever.

        Example:
            >>> camera = store.channel("camera/1")
            >>> subscription = camera.subscribe()
            >>> with camera.loan((1080, 1920, 3), "uint8") as frame:
            ...     frame.numpy()[:] = 255
            >>> subscription.receive()[0, 0].tolist()
            [255, 255, 255]
            >>> camera.delete()
        """
        return Loan(self._open(), shape, dtype, timeout)

    def subscribe(
        self, name: str | None = None, *, lossy: bool = False, max_attempts: int | None = None
    ) -> Subscription:
        """Begin to receive the messages that are sent from now on.

        By default the subscription gets every message, makes senders wait when it is `depth`
        behind, and ends with its process.

        Args:
            name: Join the subscription of this name, or make it. Each of its messages goes to one
                of its workers. It lasts until `unsubscribe`, and holds senders back even while it
                has no worker.
            lossy: Never hold senders back, but lose the messages that are more than `depth`
                behind. Users who may only read the store can subscribe in this way.
            max_attempts: How many times a named subscription lets a message be claimed before it
                drops it. It applies to all the workers. `None` leaves it as it is, which is 3 at
                first.

        Raises:
            AccessDenied: This user may only read, and the subscription is not lossy.
            LimitExceeded: The channel has too many members or named subscriptions.
        """
        link = self._link
        if name is None:
            if max_attempts is not None:
                raise InvalidInput("max_attempts is for claims; give the subscription a name")
            return Subscription(link, self._id, None, Subscriber(link, self._id, bool(lossy)))
        if lossy:
            raise InvalidInput("a named subscription cannot be lossy; leave out one of the two")
        name = plain_name(name)
        attempts = None if max_attempts is None else positive(max_attempts, "max_attempts")
        return Subscription(link, self._id, name, Worker(link, self._id, name, attempts))

    def wait_for_subscribers(self, count: int = 1, timeout: float | None = None) -> None:
        """Wait until there are so many subscribers, so that none of them misses the start.

        Args:
            count: How many to wait for. Each worker of a named subscription counts as one.
            timeout: How many seconds to wait, or `None` for ever.

        Raises:
            Busy: There were still too few.
        """
        wanted, deadline = whole_number(count, "count") or 0, deadline_after(timeout)
        sender, pause = self._open(), 0.001
        while True:
            sender.check()
            entries = sender.ring.of_kind(Kind.LOSSLESS, Kind.LOSSY, Kind.WORKER)
            found = sum(sender.ring.is_alive(sender.words[entry + ring.ID]) for entry in entries)
            if found >= wanted:
                return
            if (left := deadline - time.monotonic()) <= 0:
                raise Busy(
                    f"the channel {quoted(self._name)} has {found} of {wanted} subscribers; "
                    "wait longer, or check that they have started"
                )
            time.sleep(min(pause := min(2 * pause, 0.05), left))

    def finish(self) -> None:
        """End the stream for all senders. Subscribers still get what was sent before."""
        sender = self._open()
        sender.run(sender.until(sender.finish, deadline_after(self._link.timeout)))

    def unsubscribe(self, name: str) -> None:
        """Remove a named subscription, if there is one, with its unread and claimed messages.

        Args:
            name: The subscription's name.
        """
        self._link.call(protocol.DeleteChannel(os.urandom(16), self._id, plain_name(name)))

    def delete(self) -> None:
        """Remove the channel and its unread messages. Messages that are held stay valid.

        Its last memory is freed once every process has dropped its channel and subscriptions.
        """
        self._link.call(protocol.DeleteChannel(os.urandom(16), self._id))
        self._sender = None

    def __reduce__(self) -> tuple[Any, ...]:
        link = self._link
        return _unpickle, (link.directory.path, self._name, self._id, self._depth, *link.settings)

    def __repr__(self) -> str:
        return f"Channel({self._name!r}, depth={self._depth})"


def open_channel(link: Link, name: str, depth: int | None) -> Channel:
    name = plain_name(name)
    depth = None if depth is None else positive(depth, "depth", limits.CHANNEL_DEPTH)
    try:
        found = link.call(protocol.OpenChannel(name, depth))
    except AccessDenied:
        found = link.call(protocol.FindChannel(name, depth))
        return Channel(link, name, found.channel, found.depth)
    except InvalidInput as error:
        if "newer than this service" not in str(error):
            raise
        raise UnsupportedType(
            "the service is too old for channels; upgrade and restart it, which keeps its tensors"
        ) from None
    sender = None
    with suppress(Damaged):  # its first use says so, and it can still be deleted
        sender = Sender(link, found.channel)
    return Channel(link, name, found.channel, found.depth, sender)


def _unpickle(path: str, name: str, channel_id: str, depth: int, *settings: Any) -> Channel:
    return Channel(link_to(path, *settings), name, channel_id, depth)
