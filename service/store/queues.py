"""Queues. An item is a link named by its version, and a maxsize is an empty file."""

import os
from collections import deque

from tensorlib._errors import QueueEmpty, QueueFull
from tensorlib._text import file_name, quoted

from .journal import REMOVES, Journal
from .reclaim import Reclaimer
from .record import Record
from .space import Space
from .waiters import Waiters


def entry_name(queue: str, suffix: str) -> bytes:
    return b"%s\x1e%s" % (file_name(queue), suffix.encode())


class Queues:
    def __init__(
        self, space: Space, journal: Journal, waiters: Waiters, reclaimer: Reclaimer
    ) -> None:
        self.maxsizes: dict[str, int] = {}
        self._space = space
        self._files = space.files
        self._journal = journal
        self._waiters = waiters
        self._reclaimer = reclaimer
        self._items: dict[str, deque[Record]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._items.values()))

    def length(self, name: str) -> int:
        return len(self._items.get(name, ()))

    def set_maxsize(self, name: str, maxsize: int) -> None:
        folder, old = self._files.queues, self.maxsizes.get(name, 0)
        before, after = entry_name(name, f"max={old}"), entry_name(name, f"max={maxsize}")
        if not maxsize:
            self._files.remove(before, folder)
            self.maxsizes.pop(name, None)
        else:
            if old:
                os.rename(before, after, src_dir_fd=folder, dst_dir_fd=folder)
            else:
                os.close(os.open(after, os.O_CREAT, 0o400, dir_fd=folder))
            self.maxsizes[name] = maxsize
        self._waiters.wake(("place", name))

    def has_place(self, name: str) -> bool:
        return not 0 < self.maxsizes.get(name, 0) <= self.length(name)

    async def wait_for_place(self, name: str, timeout: float | None) -> None:
        if not await self._waiters.until(("place", name), lambda: self.has_place(name), timeout):
            raise QueueFull(
                f"the queue {quoted(name)} stayed at its maxsize of {self.maxsizes[name]}; "
                "wait longer, or check that its consumers are running"
            )

    def append(self, name: str, record: Record) -> None:
        files = self._files
        files.link(record.id, files.objects, entry_name(name, str(record.version)), files.queues)
        self.enter(name, record)
        self._waiters.wake(("item", name))

    def enter(self, name: str, record: Record) -> None:
        self._space.move(record, "queued")
        self._items.setdefault(name, deque()).append(record)

    async def take(self, name: str, token: bytes, timeout: float | None) -> tuple[Record, int]:
        """Remove the oldest item, and give it with the descriptor that now holds it."""
        if not await self._waiters.until(("item", name), lambda: name in self._items, timeout):
            raise QueueEmpty(f"no item came into the queue {quoted(name)} in time")
        record = self._items[name][0]
        fd = self._files.open_read(record.id)
        self._pop(name, token)
        return record, fd

    def put_back(self, name: str, record: Record) -> None:
        """Undo a take whose reply could not be sent."""
        self.append(name, record)
        self._items[name].rotate(1)
        self._reclaimer.revive(record, "queued")

    def _pop(self, name: str, token: bytes) -> None:
        items = self._items[name]
        self._journal.begin(REMOVES, items[0].id, token)
        self._files.remove(entry_name(name, str(items[0].version)), self._files.queues)
        self._reclaimer.retire(items.popleft(), "shared")
        if not items:
            del self._items[name]
        self._waiters.wake(("place", name))

    def delete(self, name: str) -> None:
        while name in self._items:
            self._pop(name, bytes(16))
        self.set_maxsize(name, 0)
