"""The names as they were at one moment, for a client that is writing a snapshot.

A capture copies nothing when it begins. It goes through the names in order, and passes by those
with a later version than its moment. A version that loses its name before the client has read it
is kept, and handed out next, so that its room is soon free again.
"""

import asyncio
import errno
import math
import os
import time
from collections import OrderedDict
from itertools import islice

from tensorlib._core import limits
from tensorlib._core.errors import Busy, Damaged, InvalidInput
from tensorlib._core.objectfile import read_data_checksum
from tensorlib._core.protocol import PAGE_ITEMS

from .catalogue import Catalogue
from .journal import Journal
from .lifecycle import Record
from .pacing import in_slices
from .reclaim import Reclaimer
from .space import Space
from .spill import Spill

_LOST = errno.ENOENT, errno.EIO, errno.EBADMSG, errno.EUCLEAN
_PAGE_BYTES = 16 * limits.MIB  # so that a write which waits for a kept version waits briefly


class Capture:
    def __init__(self, prefix: str, version: int) -> None:
        self.prefix, self.version, self.taken = prefix, version, time.time()
        self.token = os.urandom(16)  # of its pins
        self.passed = ""  # the names up to this one have been handed out
        self.page: dict[str, Record] = {}  # what the client is reading now, by id
        self.kept = OrderedDict[Record, Record | None]()  # with a stand-in, if it was spilled
        self.in_memory = 0  # how many of those take room
        self.advanced = asyncio.Event()

    def had(self, record: Record) -> bool:
        """Whether a version that has its name, or is just losing it, had it at the moment."""
        was_live = record.version <= self.version and not 0 < record.expires <= self.taken
        return was_live and record.name.startswith(self.prefix)

    def needs(self, record: Record) -> bool:
        return self.had(record) and (record.name > self.passed or record.id in self.page)


class Captures:
    def __init__(
        self,
        space: Space,
        journal: Journal,
        catalogue: Catalogue,
        reclaimer: Reclaimer,
        spill: Spill | None,
        stall_timeout: float,
    ) -> None:
        self._files = space.files
        self._ledger = space.ledger
        self._journal = journal
        self._catalogue = catalogue
        self._reclaimer = reclaimer
        self._spill = spill
        self._stall_timeout = stall_timeout
        self._open: set[Capture] = set()

    def begin(self, prefix: str) -> Capture:
        if len(self._open) >= limits.SNAPSHOTS:
            raise Busy(f"{limits.SNAPSHOTS} snapshots are being taken; wait for one to end")
        self._open.add(capture := Capture(prefix, self._journal.version))
        return capture

    def keep(self, record: Record) -> None:
        """A record is losing its name."""
        for capture in self._open:
            if capture.needs(record):
                if record.spilled:
                    capture.kept[record] = self._ledger.stand_in((record,), "spilled")
                else:
                    capture.kept[record] = None
                    capture.in_memory += 1
                    self._reclaimer.pin(record, capture.token, math.inf)

    def _release(self, capture: Capture, record: Record, stand_in: Record | None) -> None:
        if stand_in is None:
            capture.in_memory -= 1
            self._reclaimer.unpin(record, capture.token)
            self._reclaimer.probe(record)
        else:
            self._reclaimer.let_go(stand_in)

    def _check(self, capture: Capture | None) -> Capture:
        if capture is None:
            raise InvalidInput("no snapshot was begun on this connection")
        if capture not in self._open:
            raise Busy(
                "the snapshot was given up, as a write needed the room of old versions that it "
                f"had not copied after {self._stall_timeout:g} s; any earlier one is whole. Take "
                "it again, or raise the service's --capacity or --stall-timeout"
            )
        return capture

    def next(self, capture: Capture | None) -> list[Record] | None:
        """The client has read the last page. None when it has read all, which ends the capture."""
        capture = self._check(capture)
        for record in capture.page.values():
            if record in capture.kept:
                self._release(capture, record, capture.kept.pop(record))
        capture.advanced.set()
        capture.advanced, capture.page, size = asyncio.Event(), {}, 0
        # Fewer of the kept ones, as releasing each may free a file.
        found = list(islice(capture.kept, PAGE_ITEMS // 4))
        found = found or self._catalogue.listing(capture.prefix, capture.passed, PAGE_ITEMS)
        if not found:
            self.end(capture)
            return None
        for record in found:
            if capture.had(record):
                if capture.page and size + record.end > _PAGE_BYTES:
                    break
                capture.page[record.id] = record
                size += record.end
            if not capture.kept:
                capture.passed = record.name
        return list(capture.page.values())

    def open(self, capture: Capture | None, oid: str) -> tuple[int, int | None]:
        """A descriptor of an object on the page or a base, and its checksum if it is on disk."""
        files, page, record = self._files, self._check(capture).page, self._ledger.records.get(oid)
        if record is None or not (oid in page or record.links):
            raise Damaged(f"the file of object {oid} is missing")
        try:
            if not record.spilled:
                return files.open_read(oid), None
            if self._spill is None:
                raise InvalidInput("a name is spilled; start the service with its --spill-dir")
            with open(files.open_read(oid, files.stubs), "rb", buffering=0) as stub:
                checksum = read_data_checksum(stub.fileno())
            return self._spill.open(record), checksum
        except OSError as error:
            if error.errno not in _LOST:  # the snapshot must fail, and not go on without the name
                raise
            raise Damaged(f"the file of object {oid} cannot be read: {error.strerror}") from None

    def end(self, capture: Capture) -> None:
        self._open.discard(capture)
        capture.advanced.set()
        kept, capture.kept, capture.page = capture.kept, OrderedDict(), {}
        in_slices(lambda record: self._release(capture, record, kept[record]), kept)

    async def give_way(self) -> bool:
        """For a write that needs room: wait until a capture has let some go. False if none can."""
        steps = {capture: capture.advanced for capture in self._open if capture.in_memory}
        if not steps:
            return False

        def give_up() -> None:  # on all at once, or the write would wait that long for each
            for capture, step in steps.items():
                if not step.is_set():
                    self.end(capture)

        stalled = asyncio.get_running_loop().call_later(self._stall_timeout, give_up)
        try:
            await next(iter(steps.values())).wait()
        finally:
            stalled.cancel()
        return True
