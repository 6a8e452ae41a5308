"""The part of Store that tells where the memory is."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar, get_args

import msgspec

from .._core import limits, protocol
from .._core.arguments import count, plain_text
from .._core.control import Connection
from .._core.directory import Directory, is_folder, name_of_file
from .._core.errors import (
    InvalidInput,
    LimitExceeded,
    ServiceUnavailable,
    TensorlibError,
    UnsupportedType,
)
from .._core.holders import with_holders
from .._core.info import kept_by
from .._core.inventory import ChannelInfo, QueueInfo, Sort, Totals, Usage
from .._core.protocol import Sized
from .._core.text import quoted
from .connection import Link

T = TypeVar("T", Sized, QueueInfo, ChannelInfo)


class _Inventory:
    _link: Link

    def usage(self, limit: int = 10) -> Usage:
        """Tell who has the store's memory: the largest owners of each kind, and the rest in sum.

        The holders are those that this process can see in `/proc`: its own user's, or all of them
        for root, and only in its own container. `Owner.held` tells of the others too.

        Args:
            limit: How many owners of each kind to describe, up to 100.

        Raises:
            ServiceUnavailable: No service answers.
            UnsupportedType: The service is too old.

        Example:
            >>> handle = store.put("weights", np.ones(10_000_000))
            >>> held = store.get("weights")
            >>> store.delete("weights")
            >>> old = store.usage().retired.largest[0]
            >>> old.name, old.state, old.holder_count
            ('weights', 'deleted', 1)
        """
        most = count(limit, "limit")
        if most is None or most > limits.USAGE_OWNERS:
            raise LimitExceeded(
                f"limit can be at most {limits.USAGE_OWNERS}, not {quoted(limit)}; list, queues "
                'and channels give them all, with sort="size"'
            )

        def exchange(connection: Connection) -> Usage:
            size = connection.call(protocol.GetUsage(most))
            return msgspec.msgpack.decode(os.pread(connection.fd(), size, 0), type=Usage)

        with _newer_service():
            return with_holders(self._link.directory.path, self._link.run(exchange))

    def totals(self, prefix: str = "") -> Totals:
        """Count the names that `list` would give, and add up their memory.

        Args:
            prefix: Count only the names that start with this text.

        Raises:
            ServiceUnavailable: No service answers.
            UnsupportedType: The service is too old.

        Example:
            >>> handles = [store.put(name, 0) for name in ("runs/a", "runs/b", "other")]
            >>> store.totals("runs/")
            Totals(count=2, size=8192, spilled=0)
        """
        with _newer_service():
            return self._link.call(protocol.GetTotals(plain_text(prefix, "a prefix")))

    def queues(
        self, prefix: str = "", *, sort: Sort = "name", reverse: bool = False
    ) -> list[QueueInfo]:
        """List the queues that have items or a `maxsize`. `queue(name).delete()` removes one.

        Args:
            prefix: List only those whose names start with this text.
            sort: `name`; `size`, for the largest first; or `age`, by their oldest items.
            reverse: Give the opposite order.

        Raises:
            ServiceUnavailable: No service answers.
            UnsupportedType: The service is too old.

        Example:
            >>> store.queue("todo").put([1, 2])
            >>> [(each.name, each.length, each.size) for each in store.queues("todo")]
            [('todo', 1, 4096)]
            >>> store.queue("todo").delete()
        """
        prefix, key = plain_text(prefix, "a prefix"), _key(sort)
        found = _pages(lambda after: self._link.call(protocol.ListQueues(prefix, after)))
        return sorted(found, key=key, reverse=bool(reverse))

    def channels(
        self, prefix: str = "", *, sort: Sort = "name", reverse: bool = False
    ) -> list[ChannelInfo]:
        """List the channels, with their subscriptions. `channel(name).delete()` removes one.

        Args:
            prefix: List only those whose names start with this text.
            sort: `name`; `size`, for the largest first; or `age`, for the oldest first.
            reverse: Give the opposite order.

        Raises:
            ServiceUnavailable: No service answers.
            UnsupportedType: The service is too old.

        Example:
            >>> ticks = store.channel("ticks", depth=2)
            >>> display = ticks.subscribe(lossy=True)
            >>> for step in range(5):
            ...     ticks.send(step)
            >>> [(each.lag, each.missed) for each in store.channels("ticks")[0].subscriptions]
            [(2, 3)]
            >>> ticks.delete()
        """
        prefix, key = plain_text(prefix, "a prefix"), _key(sort)
        found = _pages(lambda after: self._link.call(protocol.ListChannels(prefix, after)))
        return sorted(found, key=key, reverse=bool(reverse))


@contextmanager
def _newer_service() -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        if "newer than this service" not in str(error):
            raise
        raise UnsupportedType(
            "the service is too old for the inventory and for sorted listings; upgrade and restart "
            "it, which keeps its tensors"
        ) from None


def _key(sort: Sort) -> Callable[[Any], Any]:
    if sort not in get_args(Sort):
        raise InvalidInput(f"sort is name, size or age, not {quoted(sort)}")
    if sort == "size":
        return lambda item: (-item.size, item.name)
    if sort == "age":
        return lambda item: (item.created or math.inf, item.name)
    return lambda item: item.name


def _pages(page_after: Callable[[str], list[T]]) -> list[T]:
    found: list[T] = []
    with _newer_service():
        while page := page_after(found[-1].name if found else ""):
            found += page
    return found


def sorted_names(link: Link, prefix: str, sort: Sort, reverse: bool) -> list[str]:
    """With no service, they are read from the directory."""
    key = _key(sort)
    try:
        found = _pages(lambda after: link.call_if_up(protocol.ListSized(prefix, after)))
    except ServiceUnavailable:
        if not is_folder(link.directory.names):
            raise
        found = list(in_directory(link.directory, prefix))
    return [each.name for each in sorted(found, key=key, reverse=reverse)]


def in_directory(directory: Directory, prefix: str) -> Iterator[Sized]:
    for name in map(name_of_file, os.listdir(directory.names)):
        with suppress(TensorlibError):  # a damaged file, which the next service sets aside
            if name.startswith(prefix) and (header := directory.current(name)):
                yield Sized(name, kept_by(header) or header.data_size, header.created)
