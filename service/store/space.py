"""Object files as memory: making, pooling and freeing them."""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from tensorlib._core.limits import MIB
from tensorlib._core.mapping import HUGE_PAGE
from tensorlib._core.objectfile import DRAFT_MODE, SMALL

from ..work import background
from .lifecycle import Ledger, Record
from .linux import pages
from .linux.cgroups import Budget
from .linux.files import Files, new_id

T = TypeVar("T")

# The most that is done without a thread. A request reserves one file, but may free many.
_RESERVED_ON_THE_LOOP = 2 * MIB - 1
_FREED_ON_THE_LOOP = MIB // 4
_POOL_FILES = 64
_POOL_SECONDS = 3.0


class Space:
    def __init__(self, files: Files, ledger: Ledger, budget: Budget, huge: bool) -> None:
        self.files = files
        self.ledger = ledger
        self.budget = budget
        self.capacity = budget.capacity
        self.huge = huge
        self.reuses = 0
        self._pool: dict[Record, float] = {}  # oldest first, with the time at which each is freed
        self._reserving: dict[asyncio.Future[None], tuple[int, int]] = {}  # descriptor, size
        self._freeing: set[asyncio.Future[None]] = set()

    def over(self, size: int) -> int:
        """By how much a new file would pass the capacity or the memory limit."""
        reserving = 0
        for fd, promised in self._reserving.values():
            reserving += max(0, promised - os.fstat(fd).st_blocks * 512)
        used = self.ledger.used
        shortfall = self.budget.shortfall(size, used, len(self.ledger.records), reserving)
        return max(used + size - self.capacity, shortfall)

    def missing(self, size: int) -> int:
        """The bytes to free before a new file fits, with other users of the tmpfs counted."""
        return max(self.over(size), size - self.files.free_bytes())

    async def new(self, size: int, end: int) -> tuple[Record, int]:
        """A zeroed file with every page reserved, and a writable descriptor of it."""
        record = Record(new_id(), size, end, reusable=size > SMALL and self.files.leases)
        fd = self.files.create(record.id)
        self.ledger.add(record)
        self.ledger.set_huge(record, await self._prepare(record, fd, pages.reserve, self.huge))
        return record, fd

    async def _prepare(
        self, record: Record, fd: int, work: Callable[..., T], *args: object, slow: bool = False
    ) -> T:
        """Do work on all the pages of a file, which is freed if that fails."""
        done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._reserving[done] = fd, record.size
        try:
            if record.size <= _RESERVED_ON_THE_LOOP and not slow:
                return work(fd, record.size, *args)
            return await background.in_thread(work, fd, record.size, *args)
        except BaseException:
            self.free(record, fd)
            raise
        finally:
            del self._reserving[done]
            done.set_result(None)

    async def reserved(self) -> None:
        """Wait for the reservations under way. One whose writer has gone is given back then."""
        if self._reserving:
            await asyncio.wait(self._reserving)

    def pooled(self, size: int) -> Record | None:
        for record in reversed(self._pool):  # the newest is likeliest to be in the CPU's cache
            if record.size == size:
                return record
        return None

    async def reuse(self, record: Record, end: int, zeroed: bool) -> tuple[Record, int]:
        """Take a file from the pool. If not zeroed, its writer overwrites it up to ``end``."""
        fd, dirty = self.files.open_draft(record.id), record.end
        del self._pool[record]
        self.ledger.reuse(record, end)
        if self._is_worth_merging(record):
            await self._prepare(record, fd, pages.merge_tail, slow=True)
        if zeroed:
            await self._prepare(record, fd, pages.wipe)
        elif end < dirty:
            try:
                pages.wipe(fd, dirty, end)
            except OSError:
                self.free(record, fd)
                raise
        self.reuses += 1
        return record, fd

    def _is_worth_merging(self, record: Record) -> bool:
        """Once for each file, when its small pages have cost about as much as merging them will.

        Merging in every new file would break up the machine's huge pages for values written once.
        """
        tail = record.size % HUGE_PAGE
        is_due = tail >= HUGE_PAGE // 8 and record.reuses == 2 * HUGE_PAGE // tail
        return is_due and self.huge and self.missing((len(self._reserving) + 1) * HUGE_PAGE) <= 0

    def release(self, record: Record, fd: int) -> None:
        """Pool or free a file that nobody holds. Takes over ``fd``, which has the lease."""
        if not record.reusable or record.size > self.capacity // 2:
            self.free(record, fd)
            return
        pooled = new_id()
        try:
            # From here no old path leads to the file, so a late reader's check must fail.
            self.files.rename(record.id, pooled)
            os.fchmod(fd, DRAFT_MODE)
        except OSError:
            self.files.discard(pooled, self.files.objects)
            self.free(record, fd)
            return
        os.close(fd)
        self._pool[self.ledger.pool(record, pooled)] = time.monotonic() + _POOL_SECONDS
        while len(self._pool) > _POOL_FILES or self.ledger.bytes["pooled"] > self.capacity // 2:
            self._free_pooled(next(iter(self._pool)))

    def drain(self, *, only_idle: bool = False) -> None:
        for record, due in list(self._pool.items()):
            if not only_idle or due <= time.monotonic():
                self._free_pooled(record)

    def _free_pooled(self, record: Record) -> None:
        del self._pool[record]
        self.free(record)

    def free(self, record: Record, fd: int | None = None) -> None:
        """Unlink a file, which is safe even if it is mapped. Takes over ``fd``."""
        if fd is None and record.size > _FREED_ON_THE_LOOP:
            with suppress(OSError):  # the unlink then frees it, on the loop
                fd = self.files.open_read(record.id)
        self.files.discard(record.id, self.files.objects)
        self.ledger.apply(record, "free")
        if fd is not None:
            self.close_last(fd, record.size)

    def close_last(self, fd: int, size: int) -> None:
        """Close an unlinked file. That frees its pages, which count as used until it is done."""
        if size <= _FREED_ON_THE_LOOP:
            os.close(fd)
            return
        dying = self.ledger.add(Record(new_id(), size, size, "retired"))
        future = background.start(os.close, fd)
        self._freeing.add(future)
        future.add_done_callback(self._freeing.discard)
        future.add_done_callback(lambda _: self.ledger.apply(dying, "free"))

    async def settled(self) -> None:
        if self._freeing:
            await asyncio.wait(self._freeing)
