"""The store, put together from its parts. This is all of it that a transport imports."""

import asyncio
import logging
import os

from tensorlib._core.directory import file_name
from tensorlib._core.errors import InvalidInput, NotFound, ServiceUnavailable, StoreFull
from tensorlib._core.holders import holders_of, with_holders
from tensorlib._core.inventory import Holder, QueueInfo, Usage
from tensorlib._core.objectfile import MUTABLE
from tensorlib._core.protocol import NO_TOKEN, Event, Sized, Stats, Target
from tensorlib._core.text import quoted

from ..settings import Settings
from ..tally import Tally
from ..work import background
from . import listings
from .allocator import LARGEST, Allocator
from .captures import Captures
from .catalogue import Catalogue
from .channels import Channels
from .drafts import Drafts, OpenDraft
from .inventory import Inventory
from .journal import Journal
from .lifecycle import Ledger, Record, State
from .links import Links
from .linux import cgroups, pages
from .linux.files import Files
from .listings import ListingQuery, Page
from .messages import Messages
from .queues import Queues
from .receipts import Receipts
from .reclaim import Reclaimer
from .recovery import Recovery
from .restore import Restorer
from .session import Parts, Session, Written
from .space import Space
from .spill import Spill
from .waiters import Locks, Waiters
from .writes import Writes

__all__ = ["LARGEST", "Engine", "ListingQuery", "OpenDraft", "Record", "Session", "Written"]

log = logging.getLogger("tensorlib")


class Engine:
    """Reading and waiting are here. Whatever changes the store goes through a ``session()``.

    The exceptions are ``channels``, ``messages`` and ``drafts``, whose state outlives a client.
    """

    def __init__(self, settings: Settings) -> None:
        """Lock the store and recover it. Needs a running event loop."""
        self.settings = settings
        self.path = settings.store
        self.tally = Tally()
        self._files = files = Files(settings)
        self._ledger = ledger = Ledger()
        found = Recovery(files, ledger)
        budget = cgroups.budget(files.path, settings.capacity)
        self.capacity, self.warnings = budget.capacity, budget.warnings
        journal = Journal(files.root)
        receipts = Receipts(files.root, journal)
        found.repair(journal, receipts.undelivered())

        huge = settings.huge_pages and pages.can_collapse(files.objects)
        self._space = space = Space(files, ledger, budget, huge)
        spilled = [record for record in ledger.records.values() if record.spilled]
        spill_dir = settings.spill_dir or (files.description.spill_dir if spilled else None)
        files.description.spill_dir = spill_dir
        self._spill = spill = Spill(space, spill_dir, spilled) if spill_dir else None
        self.spill_path = spill.path if spill else None  # where temporary files go too

        waiters = Waiters()
        self._reclaimer = reclaimer = Reclaimer(space, spill, settings.grace)
        self._catalogue = catalogue = Catalogue(space, journal, waiters, reclaimer, spill)
        self._queues = queues = Queues(space, journal, waiters, reclaimer)
        captures = Captures(space, journal, catalogue, reclaimer, spill, settings.stall_timeout)
        catalogue.keep = captures.keep
        self._allocator = allocator = Allocator(space, reclaimer, catalogue, captures, spill)
        self._restorer = Restorer(space, allocator, catalogue, reclaimer, spill, waiters)
        self._writes = writes = Writes(space, journal, allocator, reclaimer, catalogue, queues)
        self.channels = channels = Channels(space, allocator)
        self.messages = Messages(channels)
        links, locks = Links(files, catalogue, writes, self.restore), Locks(waiters)
        self._parts = Parts(
            *(files, ledger, catalogue, queues, channels, writes, reclaimer, receipts, locks),
            *(links, captures),
        )
        background.start(int)  # so that there is always a thread
        for record in found.stored:
            catalogue.enter(record)
        for name, maxsize in found.maxsizes.items():
            queues.enter_maxsize(name, maxsize)
        for name, record in found.queued:
            queues.enter(name, record)
        for record, token in found.loose:
            reclaimer.watch(record)
            if record.state == "shared":
                reclaimer.pin(record, token or NO_TOKEN)
        self.drafts = Drafts(space, writes, reclaimer, settings.write_group)
        self.inventory = Inventory(space, reclaimer, catalogue, queues, channels, self.drafts)
        allocator.largest = self.inventory.largest
        self._one_scan = asyncio.Lock()  # several threads would take the loop's GIL too often

    def session(self) -> Session:
        return Session(self._parts)

    # Finding objects

    def lookup(self, oid: str) -> Record | None:
        """A sealed object, by id."""
        record = self._ledger.records.get(oid)
        return record if record and record.version else None

    def find(self, oid: str) -> Record:
        if (record := self.lookup(oid)) is None:
            raise NotFound("that version is gone: it was deleted or replaced, and nothing held it")
        return record

    def draft(self, oid: str) -> Record:
        return self._writes.draft(oid)

    def current(self, name: str) -> Record | None:
        return self._catalogue.current(name)

    def named(self, name: str) -> Record:
        return self._catalogue.named(name)

    def check(self, target: Target) -> None:
        """Raise unless the target would take an object now."""
        self._writes.check(target)

    # Listing them

    async def names(self, prefix: str, after: str, count: int) -> list[str]:
        await self._catalogue.expire()
        return [record.name for record in self._catalogue.listing(prefix, after, count)]

    async def sized_names(self, prefix: str, after: str, count: int) -> list[Sized]:
        await self._catalogue.expire()
        records = self._catalogue.listing(prefix, after, count)
        return [Sized(each.name, listings.listed_size(each), each.created) for each in records]

    async def page_of_names(self, query: ListingQuery) -> Page:
        await self._catalogue.expire()
        return await listings.page(query, self._catalogue.listing, listings.listed_size)

    def queues(self, prefix: str, after: str, count: int) -> list[QueueInfo]:
        return self._queues.listing(prefix, after, count)

    async def page_of_queues(self, query: ListingQuery) -> Page:
        return await listings.page(query, self._queues.listing)

    async def page_of_channels(self, query: ListingQuery) -> Page:
        return await listings.page(query, self.channels.listing)

    # Opening them. The caller closes each descriptor, which holds its object until then.

    async def restore(self, record: Record) -> None:
        """Count a read. On return the object is in memory, until the caller awaits."""
        if record.spilled:
            await self._restorer.restore(record)
        self._catalogue.mark_read(self.find(record.id))

    async def open(self, record: Record, *, writable: bool = False) -> int:
        if writable and not record.flags & MUTABLE:
            raise InvalidInput("the object is immutable; put it with mutable=True")
        await self.restore(record)
        if not writable:
            return self.open_as_is(record)
        if self._spill:
            self._spill.interrupt(record)
        return self._files.open_sealed_for_writing(record.id)

    def open_base_for_writing(self, oid: str) -> int:
        """A base of a mutable link that the caller holds. It is in memory, so nothing waits."""
        if self._spill:
            self._spill.interrupt(self.find(oid))
        return self._files.open_sealed_for_writing(oid)

    def open_as_is(self, record: Record) -> int:
        """For reading. A spilled object gives its stub, which has the header alone."""
        return self._files.open_read(record.id, self._files.stubs if record.spilled else None)

    def open_draft(self, oid: str) -> int:
        return self._files.open_draft(self.draft(oid).id)

    def expose(self, record: Record) -> None:
        """Note that an object's path goes out to someone who will not check what is in the file."""
        for each in (record, *record.bases):
            self._ledger.forbid_reuse(each)

    def note_origin(self, record: Record, origin: str) -> None:
        self._ledger.set_origin(record, origin)

    def pin(self, oid: str, token: bytes) -> None:
        """Keep an object that has no name for the grace time, or until ``unpin``."""
        self._reclaimer.pin(self.find(oid), token)

    def unpin(self, oid: str, token: bytes) -> None:
        self._reclaimer.unpin(self.find(oid), token)

    # Waiting

    async def wait(self, name: str, timeout: float | None) -> None:
        """Return when the name exists, or when the time is up."""
        file_name(name)
        await self._catalogue.wait(name, timeout)

    @property
    def cursor(self) -> str:
        """The present place among the events."""
        return self._catalogue.events.cursor

    async def events(
        self, prefix: str, cursor: str, timeout: float | None
    ) -> tuple[str, list[Event]]:
        """The events after a cursor, and the cursor after them; none if the time runs out."""
        return await self._catalogue.events.read(prefix, cursor, timeout)

    # How the store is doing

    @property
    def has_leases(self) -> bool:
        return self._files.leases

    def is_held(self, record: Record) -> bool | None:
        return False if record.spilled else self._files.is_held(record.id)

    async def holders(self, oid: str) -> list[Holder]:
        async with self._one_scan:
            return await background.in_thread(holders_of, self.path, oid)

    async def usage_with_holders(self, limit: int) -> Usage:
        async with self._one_scan:
            usage = await self.inventory.usage(limit)
            return await background.in_thread(with_holders, self.path, usage)

    def queue_length(self, name: str) -> int:
        file_name(name)
        return self._queues.length(name)

    def queue_info(self, name: str) -> QueueInfo:
        file_name(name)
        return self._queues.info(name)

    def without_names(self) -> list[str]:
        """The kinds of thing in the store that no snapshot holds."""
        self._reclaimer.probe_recent()
        found = {
            "queues": len(self._queues) or self._queues.maxsizes,
            "channels": self._ledger.bytes["channel"],
            "nameless objects": self._ledger.bytes["shared"],
        }
        return [kind for kind, some in found.items() if some]

    def refusal(self, size: int) -> StoreFull:
        return self._allocator.refusal(size)

    def stats(self) -> Stats:
        self._reclaimer.probe_recent()
        by_state, allocator = self._ledger.bytes, self._allocator
        return Stats(
            store=self.path,
            capacity=self.capacity,
            used=self._ledger.used,
            stored=by_state["stored"] + by_state["spilled"],
            queued=by_state["queued"],
            shared=by_state["shared"],
            retired=by_state["retired"] + by_state["abandoned"],
            drafts=by_state["writing"],
            pooled=by_state["pooled"],
            spilled=self._spill.bytes if self._spill else 0,
            objects=len(self._catalogue),
            queue_items=len(self._queues),
            evictions=allocator.evictions,
            spills=allocator.spills,
            restores=self._restorer.count,
            refusals=allocator.refusals,
            reuses=self._space.reuses,
            damaged=len(os.listdir(self._files.damaged)),
            huge_pages=self._space.huge,
            leases=self._files.leases,
            pid=os.getpid(),
            channels=by_state["channel"],
            linked=by_state["linked"] + by_state["shelved"],
        )

    def check_intact(self) -> None:
        if not self._files.is_intact():
            raise ServiceUnavailable(
                f"the store {quoted(self.path)} was removed under the service, and its "
                "tensors with it. If that came with a logout, it was systemd's RemoveIPC: run the "
                "service as a system unit, or enable lingering"
            )

    # The service's own life

    @property
    def directory(self) -> int:
        """A descriptor of the store's directory, for the service's socket."""
        return self._files.root

    @property
    def awaits_restore(self) -> bool:
        """Whether the store is new, and is to be filled from ``settings.restore``."""
        return self._files.awaits_restore

    def lineages(self) -> list[str]:
        """Those of the snapshots that this store was restored from, and then its own id."""
        return [*self._files.inherited(), self._files.description.id]

    def inherit(self, lineage: str) -> None:
        if lineage not in self.lineages():
            self._files.inherit(lineage)

    def announce(self, url: str | None) -> None:
        """Write store.json, whose presence tells clients that the store is there."""
        self._files.description.url, self._files.description.origin = url, self.settings.advertise
        self._files.describe()

    def write_secret(self, name: str, content: bytes) -> None:
        self._files.write_whole(name, content, 0o600)

    def drain(self) -> int:
        """Free the pool, and say how many bytes stay in use once the service has stopped."""
        self._space.drain()
        named: tuple[State, ...] = "stored", "spilled", "queued", "channel"
        kept: tuple[State, ...] = *named, "linked", "shelved", "shared"
        return sum(self._ledger.bytes[state] for state in kept) + self.drafts.nbytes

    def __len__(self) -> int:
        return len(self._catalogue)

    async def run_housekeeping(self) -> None:
        """Expire names and drain the pool, until the store vanishes or its parent process ends."""
        while self.settings.temporary_for in (None, os.getppid()):
            self.check_intact()
            self._files.sweep()
            self._space.drain(only_idle=True)
            try:
                await self._catalogue.expire()
                await self._catalogue.note_reads(batches=64)
                await self.channels.tidy()
            except OSError as error:
                log.error("housekeeping failed (%s), and will be tried again", error.strerror)
            await asyncio.sleep(0.5)
