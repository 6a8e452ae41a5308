"""Freeing the files that have no name, once nobody holds them."""

import asyncio
import heapq
import os
import time
from itertools import count, islice

from .lifecycle import Event, Record
from .linux.leases import lease
from .pacing import SLICE, Pacer
from .space import Space
from .spill import Spill

_FIRST_DELAY = 0.002
_PROBES_A_SECOND = 200  # at rest, however many files are held


class Reclaimer:
    def __init__(self, space: Space, spill: Spill | None, grace: float) -> None:
        self.grace = grace
        self._spill = spill
        self._space = space
        self._files = space.files
        self._loop = asyncio.get_running_loop()
        self._waiting: dict[Record, float] = {}  # when each is probed next
        self._pins: dict[Record, dict[bytes, float]] = {}  # deadlines, by token
        self._fresh: list[Record] = []
        self._schedule: list[tuple[float, int, float, Record]] = []  # due, order, last delay
        self._order = count()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = 0.0

    def retire(self, record: Record, event: Event) -> None:
        """Apply an event after which only holders and pins keep the file."""
        self._space.ledger.apply(record, event)
        self.watch(record)

    def watch(self, record: Record) -> None:
        """Free a file when it can be. The first probe comes after the reply has gone out."""
        self._waiting[record] = 0.0
        if not self._fresh:
            self._loop.call_soon(self._probe_fresh)
        self._fresh.append(record)

    def revive(self, record: Record, event: Event) -> None:
        """Take back a draft whose writer has reconnected, or an item that was not delivered."""
        self._space.ledger.apply(record, event)
        self.forget(record)

    def forget(self, record: Record) -> None:
        self._waiting.pop(record, None)
        self._pins.pop(record, None)

    def pin(self, record: Record, token: bytes, seconds: float | None = None) -> None:
        """Keep a file for so long, or else for the grace time."""
        self._is_pinned(record)
        seconds = self.grace if seconds is None else seconds
        self._pins.setdefault(record, {})[token] = time.monotonic() + seconds

    def unpin(self, record: Record, token: bytes) -> None:
        self._pins.get(record, {}).pop(token, None)

    def pinned_until(self, record: Record) -> float | None:
        """When its latest pin ends, in Unix time."""
        if not self._is_pinned(record):
            return None
        return next(reversed(self._pins[record].values())) - time.monotonic() + time.time()

    def is_watching(self, record: Record) -> bool:
        return record in self._waiting

    def _is_pinned(self, record: Record) -> bool:
        """It drops the pins that have expired."""
        pins, now = self._pins.get(record, {}), time.monotonic()
        while pins and pins[oldest := next(iter(pins))] <= now:
            del pins[oldest]
        return bool(pins)

    def probe(self, record: Record) -> bool:
        """Release the file if nothing keeps it. True if it no longer waits."""
        if record not in self._waiting:
            return True
        if record.links:  # the last of them to be freed sends it back here
            del self._waiting[record]
            self._space.ledger.apply(record, "keep")
            return True
        if record in self._pins and self._is_pinned(record):
            return False
        try:
            fd = self._files.open_read(record.id)
        except FileNotFoundError:  # removed by hand
            self.forget(record)
            self._space.ledger.apply(record, "free")
            self.let_go(record)
            return True
        except OSError:  # out of descriptors, for now
            return False
        try:
            held = self._files.leases and not lease(fd)
        except OSError:  # out of kernel memory, for now
            held = True
        if held:
            os.close(fd)
            return False
        self.forget(record)
        self._space.release(record, fd)
        if record.bases:
            self.let_go(record)
        return True

    def let_go(self, link: Record) -> None:
        """A link needs its bases no longer."""
        bases = link.bases
        self._space.ledger.bind(link, ())
        for base in bases:
            if base.state == "linked" and not base.links:
                self.retire(base, "remove" if base.name else "share")
                self.probe(base)
            elif base.state == "shelved" and not base.links:
                self.drop_spilled(base)

    def drop_spilled(self, record: Record) -> None:
        """It has no name. Nobody can hold it, so only links keep it."""
        if record.links:
            self._space.ledger.apply(record, "keep")
            return
        self.let_go(record)
        self._files.discard(record.id, self._files.stubs)
        if self._spill:
            self._spill.discard(record)
        self._space.ledger.apply(record, "remove")
        self.forget(record)

    def probe_recent(self, size: int | None = None) -> None:
        """Look among the latest to retire, which are the likeliest to have been let go."""
        for record in list(islice(reversed(self._waiting), 16)):
            if size is None:
                self.probe(record)
            elif record.size == size and record.reusable and self.probe(record):
                return

    async def probe_all(self) -> None:
        pace = Pacer()
        for record in list(self._waiting):
            self.probe(record)
            await pace()

    def _probe_fresh(self) -> None:
        end = time.monotonic() + SLICE
        while self._fresh and time.monotonic() < end:
            self._probe_or_defer(self._fresh.pop(), _FIRST_DELAY)
        if self._fresh:
            self._loop.call_soon(self._probe_fresh)

    def _probe_or_defer(self, record: Record, delay: float) -> None:
        if self.probe(record):
            return
        due = self._waiting[record] = time.monotonic() + delay
        heapq.heappush(self._schedule, (due, next(self._order), delay, record))
        self._arm()

    def _arm(self) -> None:
        if not self._schedule or (self._timer and self._timer_due <= self._schedule[0][0]):
            return
        if self._timer:
            self._timer.cancel()
        self._timer_due = self._schedule[0][0]
        wait = max(self._timer_due - time.monotonic(), 0.001)
        self._timer = self._loop.call_later(wait, self._probe_due)

    def _probe_due(self) -> None:
        now = time.monotonic()
        try:
            while self._schedule and time.monotonic() < now + SLICE:
                due, _, delay, record = self._schedule[0]
                delay = min(delay * 4, max(1.0, len(self._waiting) / _PROBES_A_SECOND))
                # Probes that are nearly due go now, so that many files share one wake-up.
                if due > now + delay / 8:
                    break
                heapq.heappop(self._schedule)
                if self._waiting.get(record) == due:
                    self._probe_or_defer(record, delay)
        finally:
            self._timer = None
            self._arm()
