"""The names. A link or an unlink in the names directory is the commit."""

import time
from collections.abc import Callable
from typing import Literal, TypeAlias

from sortedcontainers import SortedDict, SortedList

from tensorlib._core.directory import Directory, file_name
from tensorlib._core.errors import AlreadyExists, NotFound, VersionConflict
from tensorlib._core.objectfile import CACHED, EVICTABLE, Header
from tensorlib._core.protocol import NO_TOKEN, Event
from tensorlib._core.text import quoted

from .events import EventLog
from .journal import REMOVES, Journal
from .lifecycle import Record
from .listings import names_after
from .pacing import Pacer
from .recency import Candidates, Reads
from .reclaim import Reclaimer
from .space import Space
from .spill import Spill
from .waiters import Waiters

# To start a watch the kernel walks the folder, and holds up every write to it for 0.1 ms a thousand
# entries. So a store of this many objects is watched in case it has something to evict later.
_WATCH_FROM = 20_000

# Called the moment that a version has its name, ahead of the bookkeeping. It must not raise.
OnCommit: TypeAlias = Callable[[Header], None] | None


class Catalogue:
    def __init__(
        self,
        space: Space,
        journal: Journal,
        waiters: Waiters,
        reclaimer: Reclaimer,
        spill: Spill | None,
    ) -> None:
        self.events = EventLog(waiters)
        # What pressure may drop, and what it may spill.
        self.evictable = Candidates()
        self.durable = Candidates()
        self.keep: Callable[[Record], None] = lambda _: None  # see ``Captures.keep``
        self._spill = spill
        self._reads = Reads(space.files)
        self._space = space
        self._files = space.files
        self._journal = journal
        self._waiters = waiters
        self._reclaimer = reclaimer
        self._names: dict[str, Record] = SortedDict()
        self._expiries = SortedList()

    def __len__(self) -> int:
        return len(self._names)

    def current(self, name: str) -> Record | None:
        record = self._names.get(name)
        if record is not None and 0 < record.expires <= time.time():
            self.remove(record, "expire")
            return None
        return record

    def named(self, name: str) -> Record:
        file_name(name)
        if (record := self.current(name)) is None:
            raise NotFound(f"no tensor is named {quoted(name)}")
        return record

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def listing(self, prefix: str, after: str, count: int) -> list[Record]:
        """The next records in order of name. Those that have just expired are among them."""
        return [*map(self._names.__getitem__, names_after(self._names, prefix, after, count))]

    def check(self, name: str, replace: bool, if_version: int | None) -> None:
        record = self.current(name)
        if record is not None and not replace:
            raise AlreadyExists(
                f"{quoted(name)} exists, at version {record.version}; delete it, or allow replacing"
            )
        if if_version is not None and if_version != (record.version if record else 0):
            found = f"is at version {record.version}" if record else "does not exist"
            raise VersionConflict(
                f"{quoted(name)} {found}, and version {if_version} was expected; "
                "get it again and retry"
            )

    async def wait(self, name: str, timeout: float | None) -> bool:
        return await self._waiters.until(("name", name), lambda: self.current(name), timeout)

    def publish(self, name: str, record: Record, header: Header, on_commit: OnCommit) -> None:
        files, old = self._files, self._names.get(name)
        link = files.link if old is None else files.link_over
        link(record.id, files.objects, file_name(name), files.names)
        if on_commit:
            on_commit(header)
        self._space.ledger.seal(record, "store", header)
        if old is not None:
            self._drop(old)
        self.enter(record)
        self.events.add(Event("put", record.name, record.version))
        self._waiters.wake(("name", record.name))

    def enter(self, record: Record) -> None:
        """Index a record whose link is in place."""
        if not record.flags & CACHED:  # its name belongs to another machine
            self._names[record.name] = record
        if record.expires:
            self._expiries.add((record.expires, record.name))
        if not record.spilled:
            self.add_candidate(record)
        if len(self._space.ledger.records) >= _WATCH_FROM:
            self._reads.watch(by_id=False)
            self._reads.watch(by_id=True)

    def _candidates(self, record: Record) -> Candidates:
        return self.evictable if record.flags & EVICTABLE else self.durable

    def add_candidate(self, record: Record) -> None:
        if record.flags & EVICTABLE or self._spill:
            self._reads.watch(by_id=bool(record.flags & CACHED))
            self._candidates(record).add(record)

    def mark_read(self, record: Record) -> None:
        """Count a read that the service makes. It goes the way of the clients', to keep order."""
        if record in self._candidates(record) and not record.flags & CACHED:
            Directory(self._files.path).mark_read(record.name.encode())

    async def note_reads(self, batches: int) -> None:
        pace = Pacer()
        for _ in range(batches):
            if not (reads := self._reads.take()):
                return
            for by_id, key in reads:
                record = (self._space.ledger.records if by_id else self._names).get(key)
                # A listing reads headers by id too, but those of named objects alone.
                if record and by_id == bool(record.flags & CACHED):
                    self._candidates(record).touch(record)
            await pace()

    def delete(self, name: str, if_version: int | None, token: bytes) -> None:
        record = self.named(name)
        self.check(name, True, if_version)
        self.remove(record, "delete", token)

    def remove(
        self, record: Record, why: Literal["delete", "expire", "evict"], token: bytes = NO_TOKEN
    ) -> None:
        if record.flags & CACHED:
            self._drop(record)
            return
        self._journal.begin(REMOVES, record.id, token)
        self._files.remove(file_name(record.name), self._files.names)
        self._removed(record, why)

    def finish_rename(self, record: Record) -> None:
        """Remove the old name. The new one was the commit, so this must not fail."""
        try:
            self._files.remove(file_name(record.name), self._files.names)
        except OSError:
            self._space.ledger.forbid_reuse(record)  # as the name may lead to its file for a while
            self._files.discard(file_name(record.name), self._files.names)
        self._removed(record, "delete")

    def _removed(self, record: Record, why: Literal["delete", "expire", "evict"]) -> None:
        del self._names[record.name]
        self._drop(record)
        self.events.add(Event(why, record.name, record.version))

    def _drop(self, record: Record) -> None:
        if record.expires:
            self._expiries.discard((record.expires, record.name))
        self._candidates(record).discard(record)
        if not record.flags & CACHED:
            self.keep(record)
        if record.spilled:
            self._reclaimer.drop_spilled(record)
        else:
            self._reclaimer.retire(record, "remove")

    def expire_one(self) -> Record | None:
        if not self._expiries or self._expiries[0][0] > time.time():
            return None
        self.remove(record := self._names[self._expiries[0][1]], "expire")
        return record

    async def expire(self) -> None:
        pace = Pacer()
        while self.expire_one():
            await pace()
