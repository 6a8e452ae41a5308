"""Bringing spilled objects back into memory."""

import os

from tensorlib._core.directory import file_name
from tensorlib._core.errors import Damaged, NotFound
from tensorlib._core.text import quoted

from .allocator import Allocator
from .catalogue import Catalogue
from .lifecycle import Record
from .reclaim import Reclaimer
from .space import Space
from .spill import Spill
from .waiters import Locks, Waiters


class Restorer:
    def __init__(
        self,
        space: Space,
        allocator: Allocator,
        catalogue: Catalogue,
        reclaimer: Reclaimer,
        spill: Spill | None,
        waiters: Waiters,
    ) -> None:
        self.count = 0
        self._space = space
        self._allocator = allocator
        self._catalogue = catalogue
        self._reclaimer = reclaimer
        self._spill = spill
        self._locks = Locks(waiters)

    async def restore(self, record: Record) -> None:
        """Of the requests for one object, the first does the work and the others wait for it."""
        await self._locks.acquire(record, None)
        # So that making room for one base does not spill another.
        stand_in = self._space.ledger.stand_in(record.bases)
        try:
            for base in stand_in.bases:
                await self.restore(base)
            if record.spilled:
                await self._read_back(record)
        finally:
            self._reclaimer.let_go(stand_in)
            self._locks.release(record)

    async def _read_back(self, record: Record) -> None:
        if self._spill is None:
            raise Damaged(
                f"{quoted(record.name)} is spilled; start the service with its --spill-dir"
            )
        files = self._space.files
        copy, fd = await self._allocator.allocate(record.end)
        try:
            _check_kept(record)
            try:
                await self._spill.read(record, fd)
            finally:
                _check_kept(record)  # if it was deleted meanwhile, that is the error
            os.fchmod(fd, files.sealed_mode)
            files.link(copy.id, files.objects, record.id, files.objects)
            if record.state == "spilled":
                files.link_over(copy.id, files.objects, file_name(record.name), files.names)
        except BaseException:
            files.discard(record.id, files.objects)
            self._space.free(copy, fd)
            raise
        os.close(fd)
        files.discard(copy.id, files.objects)
        self._space.ledger.restore(record, copy)
        files.discard(record.id, files.stubs)
        self._spill.discard(record)
        if record.state == "stored":
            self._catalogue.add_candidate(record)
        self.count += 1


def _check_kept(record: Record) -> None:
    if not record.spilled:
        raise NotFound("that version is gone: it was deleted or replaced, and nothing held it")
