"""The store's parts, put together and kept in order."""

import asyncio
import logging
import os

from tensorlib._core.errors import Damaged, InvalidInput, NotFound, ServiceUnavailable
from tensorlib._core.objectfile import CACHED, MUTABLE
from tensorlib._core.protocol import NO_TOKEN, Stats
from tensorlib._core.text import file_name, quoted

from ..settings import Settings
from ..tally import Tally
from ..work import background
from .allocator import Allocator
from .catalogue import Catalogue
from .journal import Journal
from .lifecycle import Record
from .linux import cgroups, pages
from .linux.files import Files
from .queues import Queues
from .receipts import TAKEN, Receipts
from .reclaim import Reclaimer
from .recovery import Recovery
from .space import Space
from .spill import Spill
from .waiters import Waiters
from .writes import Writes

log = logging.getLogger("tensorlib")


class Engine:
    def __init__(self, settings: Settings) -> None:
        """Lock the store and recover it. Needs a running event loop."""
        self.settings = settings
        self.files = files = Files(settings)
        found = Recovery(files)
        self.budget = cgroups.budget(files.path, settings.capacity)
        huge = settings.huge_pages and pages.can_collapse(files.objects)
        self.space = space = Space(files, self.budget, huge)
        self.receipts = Receipts(files.root)
        self.journal = journal = Journal(files.root)
        found.repair(journal)

        spilled = [record for record in found.named if record.spilled]
        spill_dir = settings.spill_dir or (files.description.spill_dir if spilled else None)
        self.spill = Spill(space, spill_dir) if spill_dir else None
        self.waiters = Waiters()
        self.reclaimer = Reclaimer(space, settings.grace)
        self.catalogue = Catalogue(space, journal, self.waiters, self._retire, bool(spill_dir))
        self.queues = Queues(space, journal, self.waiters, self.reclaimer)
        self.allocator = Allocator(space, self.reclaimer, self.catalogue, self.spill)
        self.writes = Writes(
            space, journal, self.allocator, self.reclaimer, self.catalogue, self.queues
        )
        self.tally = Tally()
        self.restores = 0
        self._restoring: set[Record] = set()
        background.start(int)  # so that the first large put need not wait for a thread
        self._adopt(found)
        if self.spill:
            self.spill.keep_only(spilled)
        files.description.spill_dir = spill_dir
        files.description.origin = settings.advertise

    def _adopt(self, found: Recovery) -> None:
        for record in found.named:
            self.catalogue.enter(self.space.add(record, "stored"))
        self.queues.maxsizes.update(found.maxsizes)
        for name, record in found.queued:
            self.queues.enter(name, self.space.add(record, "queued"))
        # An item on its way to a consumer is kept under the token that will ask for it again.
        taken = {r.id: token for token, r in self.receipts.by_token.items() if r.outcome == TAKEN}
        for record in found.loose:
            if record.flags & CACHED:
                self.catalogue.enter(self.space.add(record, "stored"))
                continue
            awaited = record.id in found.awaited or record.id in taken
            if awaited:
                self.reclaimer.pin(record, taken.get(record.id, NO_TOKEN))
            self.reclaimer.retire(
                self.space.add(record, "retired"), "shared" if awaited else "retired"
            )

    def _retire(self, record: Record) -> None:
        if not record.spilled:
            self.reclaimer.retire(record)
            return
        if self.spill:
            self.spill.discard(record)
        self.files.discard(record.id, self.files.stubs)
        self.space.forget(record)

    def find(self, oid: str) -> Record:
        """A sealed object, by id."""
        record = self.space.records.get(oid)
        if record is None or not record.version:
            raise NotFound("that version is gone: it was deleted or replaced, and nothing held it")
        return record

    def named(self, name: str) -> Record:
        file_name(name)
        record = self.catalogue.current(name)
        if record is None:
            raise NotFound(f"no tensor is named {quoted(name)}")
        return record

    def is_held(self, record: Record) -> bool | None:
        return False if record.spilled else self.files.is_held(record.id)

    def delete(self, name: str, if_version: int | None = None, token: bytes = NO_TOKEN) -> None:
        record = self.named(name)
        self.catalogue.check(name, True, if_version)
        self.catalogue.remove(record, "delete", token)

    async def open(self, record: Record, *, writable: bool = False) -> int:
        """A descriptor that holds the object, which is first restored if it was spilled."""
        if writable and not record.flags & MUTABLE:
            raise InvalidInput("the object is immutable; put it with mutable=True")
        await self.bring_back(record)
        self.catalogue.mark_read(record)
        if not writable:
            return self.files.open_read(record.id)
        record.spilling = False
        return self.files.open_sealed_for_writing(record.id)

    async def bring_back(self, record: Record) -> None:
        """On return the object is in memory, for as long as the caller does not await."""
        if record.spilled:
            await self.waiters.until(record, lambda: record not in self._restoring, None)
        if self.find(record.id).spilled:
            self._restoring.add(record)
            try:
                await self._restore(record)
            finally:
                self._restoring.discard(record)
                self.waiters.wake(record)

    async def _restore(self, record: Record) -> None:
        if self.spill is None:
            raise Damaged(
                f"{quoted(record.name)} is spilled; start the service with its --spill-dir"
            )
        files = self.files
        copy, fd = await self.allocator.allocate(record.end)
        copy.open = False
        try:
            self.find(record.id)
            try:
                await self.spill.read(record, fd)
            finally:
                self.find(record.id)  # if it was deleted meanwhile, that is the error
            os.fchmod(fd, files.sealed_mode)
            files.link(copy.id, files.objects, record.id, files.objects)
            files.link_over(copy.id, files.objects, file_name(record.name), files.names)
        except BaseException:
            files.discard(record.id, files.objects)
            self.space.free(copy, fd)
            raise
        os.close(fd)
        files.discard(copy.id, files.objects)
        self.space.forget(copy)
        self.space.resize(record, copy.size)
        self.spill.discard(record)
        record.huge = copy.huge
        record.reusable &= copy.reusable
        self.catalogue.add_candidate(record)
        self.restores += 1

    def check_intact(self) -> None:
        if not self.files.is_intact():
            raise ServiceUnavailable(
                f"the store {quoted(self.files.path)} was removed under the service, and its "
                "tensors with it. If that came with a logout, it was systemd's RemoveIPC: run the "
                "service as a system unit, or enable lingering"
            )

    async def keep_house(self) -> None:
        """Expire names and drain the pool, until the store vanishes or its parent process ends."""
        while self.settings.temporary_for in (None, os.getppid()):
            self.check_intact()
            self.files.sweep()
            self.space.drain(only_idle=True)
            try:
                await self.catalogue.expire()
                await self.catalogue.note_reads(batches=64)
            except OSError as error:
                log.error("housekeeping failed (%s), and will be tried again", error.strerror)
            await asyncio.sleep(0.5)

    def stats(self) -> Stats:
        space, allocator = self.space, self.allocator
        return Stats(
            store=self.files.path,
            capacity=space.capacity,
            used=space.used,
            stored=space.bytes["stored"],
            queued=space.bytes["queued"],
            shared=space.bytes["shared"],
            retired=space.bytes["retired"],
            drafts=space.bytes["drafts"],
            pooled=space.bytes["pooled"],
            spilled=self.spill.bytes if self.spill else 0,
            objects=len(self.catalogue),
            queue_items=len(self.queues),
            evictions=allocator.evictions,
            spills=allocator.spills,
            restores=self.restores,
            refusals=allocator.refusals,
            reuses=space.reuses,
            damaged=len(os.listdir(self.files.damaged)),
            huge_pages=space.huge,
            leases=self.files.leases,
            pid=os.getpid(),
        )
