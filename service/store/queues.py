"""Queues. An item is a link named by its version, and a maxsize is an empty file.

A claimed item keeps its link until it is acknowledged, so a restart finds it in its queue again.
"""

import asyncio
import logging
import os
import sys
from bisect import bisect
from collections import Counter, deque
from typing import NamedTuple

from sortedcontainers import SortedDict

from tensorlib._core import limits
from tensorlib._core.directory import queue_entry
from tensorlib._core.errors import Busy, Damaged, NotFound, QueueEmpty, QueueFull
from tensorlib._core.inventory import QueueInfo
from tensorlib._core.objectfile import Header
from tensorlib._core.protocol import NO_TOKEN
from tensorlib._core.text import quoted

from .journal import REMOVES, Journal
from .lifecycle import Record
from .linux.files import new_id
from .listings import names_after
from .pacing import Pacer
from .ranking import Ranking
from .reclaim import Reclaimer
from .space import Space
from .waiters import Waiters

log = logging.getLogger("tensorlib")


class _Claim(NamedTuple):
    queue: str
    item: Record
    timer: asyncio.TimerHandle


class Queues:
    def __init__(
        self, space: Space, journal: Journal, waiters: Waiters, reclaimer: Reclaimer
    ) -> None:
        self.maxsizes: dict[str, int] = {}
        self.ranking = Ranking[str]()
        # Of each queue that has items or a maxsize: their memory and number, with claimed ones.
        self._loads: dict[str, tuple[int, int]] = SortedDict()
        self._space = space
        self._files = space.files
        self._journal = journal
        self._waiters = waiters
        self._reclaimer = reclaimer
        self._items: dict[str, deque[Record]] = {}
        self._count = 0
        self._reserved: Counter[str] = Counter()  # places whose items are being written
        self._claims: dict[str, _Claim] = {}

    def __len__(self) -> int:
        return self._count

    def length(self, name: str) -> int:
        return len(self._items.get(name, ()))

    def claims(self, name: str) -> list[str]:
        return [key for key, claim in self._claims.items() if claim.queue == name]

    def info(self, name: str) -> QueueInfo:
        (size, count), items = self._loads.get(name, (0, 0)), self._items.get(name, ())
        created, maxsize = items[0].created if items else None, self.maxsizes.get(name, 0)
        return QueueInfo(name, size, len(items), count - len(items), maxsize, created)

    def listing(self, prefix: str, after: str, count: int) -> list[QueueInfo]:
        return [*map(self.info, names_after(self._loads, prefix, after, count))]

    def largest(self, count: int) -> list[QueueInfo]:
        return [*map(self.info, self.ranking.largest(count))]

    def _count_in(self, name: str, size: int, count: int) -> None:
        if old := self._loads.get(name):
            self.ranking.remove(name, old[0])
            size, count = old[0] + size, old[1] + count
        if count or name in self.maxsizes:
            self._loads[name] = size, count
            self.ranking.add(name, size)
        elif old:
            del self._loads[name]

    def enter_maxsize(self, name: str, maxsize: int) -> None:
        self.maxsizes[name] = maxsize
        self._count_in(name, 0, 0)

    def set_maxsize(self, name: str, maxsize: int) -> None:
        folder, old = self._files.queues, self.maxsizes.get(name, 0)
        before, after = queue_entry(name, f"max={old}"), queue_entry(name, f"max={maxsize}")
        if not maxsize:
            self._files.remove(before, folder)
            self.maxsizes.pop(name, None)
        else:
            if old:
                os.rename(before, after, src_dir_fd=folder, dst_dir_fd=folder)
            else:
                os.close(os.open(after, os.O_CREAT, 0o400, dir_fd=folder))
            self.maxsizes[name] = maxsize
        self._count_in(name, 0, 0)
        self._waiters.wake(("place", name))

    def has_place(self, name: str) -> bool:
        return not 0 < self.maxsizes.get(name, 0) <= self.length(name) + self._reserved[name]

    async def wait_for_place(self, name: str, timeout: float | None) -> None:
        if not await self._waiters.until(("place", name), lambda: self.has_place(name), timeout):
            raise QueueFull(
                f"the queue {quoted(name)} stayed at its maxsize of {self.maxsizes[name]}; "
                "wait longer, or check that its consumers are running"
            )

    def reserve_place(self, name: str) -> None:
        self._reserved[name] += 1

    def release_place(self, name: str) -> None:
        self._reserved[name] -= 1
        if not self._reserved[name]:
            del self._reserved[name]
        self._waiters.wake(("place", name))

    def append(self, name: str, record: Record, header: Header) -> None:
        self._link(name, record.id, header.version)
        self._space.ledger.seal(record, "enqueue", header)
        self.enter(name, record)

    def _link(self, name: str, oid: str, version: int) -> None:
        files = self._files
        files.link(oid, files.objects, queue_entry(name, str(version)), files.queues)

    def enter(self, name: str, record: Record) -> None:
        self._count_in(name, record.size, 1)
        self._space.ledger.set_origin(record, sys.intern(name))
        self._line_up(name, record)

    def _line_up(self, name: str, record: Record) -> None:
        items = self._items.setdefault(name, deque())
        if items and record.version < items[-1].version:  # it has come back
            items.insert(bisect(items, record.version, key=lambda item: item.version), record)
        else:
            items.append(record)
        self._count += 1
        self._waiters.wake(("item", name))

    async def _oldest(self, name: str, timeout: float | None) -> Record:
        if not await self._waiters.until(("item", name), lambda: name in self._items, timeout):
            raise QueueEmpty(f"no item came into the queue {quoted(name)} in time")
        return self._items[name][0]

    async def take(
        self, name: str, token: bytes, timeout: float | None, format: int
    ) -> tuple[Record, int]:
        """Remove the oldest item, and give it with the descriptor that now holds it.

        ``format`` is the newest that the consumer reads.
        """
        record = await self._oldest(name, timeout)
        if record.format > format:
            raise Damaged(
                f"the next item of the queue {quoted(name)} has format {record.format}, and this "
                f"release reads {format}; upgrade tensorlib. The item stays in the queue"
            )
        fd = self._files.open_read(record.id)
        try:
            self._pop(name, token)
        except OSError:
            os.close(fd)
            raise
        return record, fd

    def put_back(self, name: str, record: Record) -> None:
        """Undo a take whose item did not reach its consumer. It may pass the maxsize."""
        try:
            self._link(name, record.id, record.version)
        except OSError as error:
            log.error(
                "an item is back in the queue %s, but will not outlive the service (%s)",
                quoted(name),
                error.strerror,
            )
        self._reclaimer.revive(record, "put back")
        self.enter(name, record)

    async def claim(self, name: str, timeout: float, seconds: float) -> tuple[str, Record, int]:
        """As ``take``, but the item comes back after so many seconds. Gives the claim's id too."""
        record = await self._oldest(name, timeout)
        if len(self._claims) >= limits.QUEUE_CLAIMS:
            raise Busy(f"{limits.QUEUE_CLAIMS} items are already claimed; acknowledge some")
        fd, key = self._files.open_read(record.id), new_id()
        timer = asyncio.get_running_loop().call_later(seconds, self.settle, key, False)
        self._claims[key] = _Claim(name, record, timer)
        self._leave(name)
        return key, record, fd

    def settle(self, key: str, is_done: bool) -> None:
        """End a claim: remove its item, or else let it wait in its old place."""
        if (claim := self._claims.get(key)) is None:
            raise NotFound(
                "there is no such claim: it has ended already, or its item went back to the queue "
                "as its time ran out or the service restarted"
            )
        if is_done:
            self._remove(claim.queue, claim.item, NO_TOKEN)
        else:
            self._line_up(claim.queue, claim.item)
        self._claims.pop(key).timer.cancel()

    def _pop(self, name: str, token: bytes) -> None:
        self._remove(name, self._items[name][0], token)
        self._leave(name)

    def _remove(self, name: str, item: Record, token: bytes) -> None:
        self._journal.begin(REMOVES, item.id, token)
        self._files.remove(queue_entry(name, str(item.version)), self._files.queues)
        self._count_in(name, -item.size, -1)
        self._reclaimer.retire(item, "take")

    def _leave(self, name: str) -> None:
        (items := self._items[name]).popleft()
        self._count -= 1
        if not items:
            del self._items[name]
        self._waiters.wake(("place", name))

    async def delete(self, name: str) -> None:
        """Drop the items that are there now, and those that are claimed."""
        newest, pace = self._journal.version, Pacer()
        for key in self.claims(name):
            if key in self._claims:
                self.settle(key, True)
                await pace()
        while name in self._items and self._items[name][0].version <= newest:
            self._pop(name, NO_TOKEN)
            await pace()
        self.set_maxsize(name, 0)
