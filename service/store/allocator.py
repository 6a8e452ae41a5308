"""Finding room: reuse, reclaim, evict, spill, and at last refuse."""

import asyncio
import logging
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable
from itertools import chain

from tensorlib._core.errors import StoreFull
from tensorlib._core.mapping import PAGE
from tensorlib._core.objectfile import LINK, MUTABLE, SMALL
from tensorlib._core.text import format_size, quoted

from ..failures import NO_ROOM, TRANSIENT
from .captures import Captures
from .catalogue import Catalogue
from .lifecycle import Record
from .linux import pages
from .pacing import Pacer
from .recency import Candidates
from .reclaim import Reclaimer
from .space import Space
from .spill import Spill

log = logging.getLogger("tensorlib")

LARGEST = ". The largest owners: "  # where the part of a refusal that has names begins


class Allocator:
    def __init__(
        self,
        space: Space,
        reclaimer: Reclaimer,
        catalogue: Catalogue,
        captures: Captures,
        spill: Spill | None,
    ) -> None:
        self.evictions = self.spills = self.refusals = 0
        self.sweeps: list[Callable[[], Awaitable[None]]] = []  # others that can give room back
        self.largest: Callable[[], list[str]] = list  # the owners that a refusal names
        self._space = space
        self._reclaimer = reclaimer
        self._catalogue = catalogue
        self._captures = captures
        self._spill = spill
        self._planning = asyncio.Lock()

    async def allocate(self, end: int, *, zeroed: bool = False) -> tuple[Record, int]:
        """A draft of at least ``end`` bytes, with a writable descriptor for the caller to close."""
        space = self._space
        size = pages.file_size(end, space.huge)
        if size > space.capacity:
            size = pages.file_size(end, False)
        for _ in range(3):  # another program may take the room that was just made
            if not space.pooled(size):
                self._reclaimer.probe_recent(size)
            if not self._has_room(size):
                await self.make_room(size)
            try:
                if pooled := space.pooled(size):
                    return await space.reuse(pooled, end, zeroed)
                return await space.new(size, end)
            except OSError as error:
                if error.errno not in NO_ROOM:
                    raise
                await space.settled()
        raise self.refusal(size)

    def _has_room(self, size: int) -> bool:
        return bool(self._space.pooled(size)) or self._space.missing(size) <= 0

    async def make_room(self, size: int) -> None:
        """On return there is room, for as long as the caller does not await."""
        if size > self._space.capacity:
            raise self.refusal(size)
        # A large request may evict for seconds. Those plan one at a time, and a small one goes by.
        if size <= SMALL + PAGE and await self._evict(size) <= 0:
            return
        async with self._planning:
            probed_all = False
            while (missing := await self._evict(size)) > 0:
                if probed_all:
                    await self._spill_some(size, missing)
                else:
                    await self._space.reserved()
                    await self._reclaimer.probe_all()
                    for sweep in self.sweeps:
                        await sweep()
                    probed_all = True

    async def _evict(self, size: int) -> int:
        """Make room by expiring and evicting; or evict nothing, and say what else must be found."""
        catalogue, pace = self._catalogue, Pacer()
        self._reclaimer.probe_recent()
        while not await self._reclaimed(size):
            if expired := catalogue.expire_one():
                self._reclaimer.probe(expired)
                await pace()
                continue
            await catalogue.note_reads(batches=4)
            missing = self._space.missing(size)
            linked = self._space.ledger.bytes["linked"]  # which may go with evictable links
            if missing > catalogue.evictable.nbytes + catalogue.durable.nbytes + linked:
                return missing
            chosen, missing = await self._choose(catalogue.evictable, missing, 0, pace)
            if missing > 0:
                return missing
            while chosen:
                # One at a time, as freeing all the records at the end would be one long step.
                record = chosen.popleft()
                is_due = record in catalogue.evictable and not record.links
                if is_due and not (pace.has_yielded and self._space.files.is_held(record.id)):
                    catalogue.remove(record, "evict")
                    self._reclaimer.probe(record)
                    self.evictions += 1
                await pace()
        return 0

    async def _reclaimed(self, size: int) -> bool:
        while not self._has_room(size):
            self._space.drain()
            await self._space.settled()
            # What a snapshot keeps is soon free, so nothing more is evicted in its place.
            if not self._has_room(size) and not await self._captures.give_way():
                return False
        return True

    async def _choose(
        self, candidates: Candidates, missing: int, kept: int, pace: Pacer
    ) -> tuple[deque[Record], int]:
        """The least recently used that free ``missing`` bytes, and what is then still missing.

        ``kept`` is what stays of each that is spilled. A base comes after all of its links.
        """
        chosen, passed = deque[Record](), set[Record]()
        leaving = defaultdict[Record, list[Record]](list)  # for each base, its links that can go
        for record in chain(list(self._space.ledger.idle) if kept else (), candidates):
            if missing <= 0:
                break
            can_go = self._can_go(record, kept)
            if not can_go or record.links:
                candidates.touch(record)  # so that the next request need not pass it again
            if can_go:
                passed.add(record)
                for base in record.bases:
                    leaving[base].append(record)
                for each in dict.fromkeys((record, *record.bases)):
                    links = leaving.get(each, [])
                    if len(links) != (each.links_in_memory if kept else each.links):
                        continue
                    if kept and each.flags & LINK:  # only a header, which goes to let a base go
                        continue
                    if each in passed or (each.state == "linked" and self._can_go(each, kept)):
                        chosen += [*links, each] if kept else [each]
                        missing -= each.size - kept
            await pace()
        return chosen, missing

    def _can_go(self, record: Record, kept: int) -> bool:
        files = self._space.files
        if kept:
            # Without leases, nothing tells whether a mutable tensor is being written.
            may_change = record.flags & MUTABLE and not files.leases
            is_pinned = record.state == "linked" and self._reclaimer.pinned_until(record)
            if may_change or is_pinned or (record.size <= kept and not record.bases):
                return False
        return record.state in ("stored", "linked") and not files.is_held(record.id)

    async def _spill_some(self, size: int, missing: int) -> None:
        durable, ledger = self._catalogue.durable, self._space.ledger
        if self._spill is None or missing > durable.nbytes + ledger.bytes["linked"]:
            raise self.refusal(size)
        chosen, missing = await self._choose(durable, missing, PAGE, Pacer())
        if missing > 0:
            raise self.refusal(size)
        for record in chosen:
            try:
                is_there = record in durable or record in ledger.idle
                if is_there and await self._spill.write(record):
                    durable.discard(record)
                    self.spills += 1
            except OSError as error:
                if error.errno in TRANSIENT:
                    raise
                problem = (
                    f"spilling to {quoted(self._spill.path)} failed ({error.strerror or error})"
                )
                log.error("%s; the tensor stays in memory", problem)
                raise self.refusal(size, f"{problem}; free or repair that disk") from None

    def refusal(self, size: int, remedy: str | None = None) -> StoreFull:
        self.refusals += 1
        space, used, by_state = self._space, self._space.ledger.used, self._space.ledger.bytes
        free = max(0, size - space.missing(size))
        held = by_state["retired"] + by_state["abandoned"] + by_state["shared"]
        if remedy is not None:
            pass
        elif size > space.capacity:
            remedy = "raise --capacity, and the tmpfs size and memory limit with it"
        elif space.over(size) <= 0:
            remedy = "other programs fill the store's file system; free or enlarge it (--shm-size)"
        elif used + size <= space.capacity:
            remedy = space.budget.remedy
        elif by_state["queued"] > used // 2:
            remedy = "give the queues a maxsize, check their consumers, or raise --capacity"
        elif by_state["channel"] > used // 2:
            remedy = "let go of received messages, give channels less depth, or raise --capacity"
        elif by_state["linked"] > used // 2:
            remedy = "delete links, put compact copies in their place, or raise --capacity"
        elif by_state["writing"] > used // 2:
            remedy = "wait for the other writers, abort unwanted drafts, or raise --capacity"
        elif held > used // 2:
            remedy = "let go of held tensors, end the processes that hold them, or raise --capacity"
        else:
            more = "let go of held tensors" if self._spill else "set --spill-dir"
            remedy = f"delete tensors, put them as evictable, {more}, or raise --capacity"
        uses = {
            "named tensors": by_state["stored"] + by_state["spilled"],
            "the bases of links": by_state["linked"] + by_state["shelved"],
            "queues": by_state["queued"],
            "channels": by_state["channel"],
            "unsealed writes": by_state["writing"],
        }
        taken = "".join(f"{use} take {format_size(n)}, " for use, n in uses.items() if n)
        largest = ", ".join(self.largest())
        return StoreFull(
            f"no room for {format_size(size)} ({size} bytes): {format_size(free)} of "
            f"{format_size(space.capacity)} is free, {taken}and readers hold "
            f"{format_size(held)} that has no name; {remedy}"
            + (f"{LARGEST}{largest}; `tensorlib du` shows more" if largest else "")
        )
