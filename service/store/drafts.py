"""Drafts that outlive their request, for writers that have no control connection.

Each has a second link, ``drafts/<id>.<idle seconds>``. That is the path which its writer opens, and
the record by which a restart keeps it. The seal takes that path away, so that not even root can
open the sealed file by it.
"""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from io import FileIO

from tensorlib._core import limits
from tensorlib._core.errors import Busy, Damaged, InvalidInput, NotFound
from tensorlib._core.fill import write_frame
from tensorlib._core.objectfile import MAGIC, PREFIX_SIZE, SMALL, draft_sizes
from tensorlib._core.payload import Payload
from tensorlib._core.protocol import Target

from ..work import background
from .lifecycle import Record
from .linux.files import DRAFTS
from .reclaim import Reclaimer
from .space import Space
from .writes import Writes

_SEALING = ".sealing"
_LEAST_PAUSE = 0.1  # between two looks at whether a draft is in use


@dataclass(eq=False)
class OpenDraft:
    record: Record
    id: str  # the record's own changes if a copy is sealed
    idle: float
    name: str = ""  # as of the last time that it was opened
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    used: float = field(default_factory=time.monotonic)
    modified: int = 0
    timer: asyncio.TimerHandle | None = None

    @property
    def entry(self) -> str:
        return f"{self.id}.{self.idle!r}"

    @property
    def file(self) -> str:
        return f"{DRAFTS}/{self.entry}"


class Drafts:
    def __init__(
        self, space: Space, writes: Writes, reclaimer: Reclaimer, group: int | None
    ) -> None:
        self._files = files = space.files
        self._ledger = space.ledger
        self._writes = writes
        self._group = group
        self._open: dict[str, OpenDraft] = {}
        for entry in os.listdir(files.drafts):
            if draft := self._recover(entry):
                reclaimer.revive(draft.record, "reconnect")
                self._enter(draft)
            else:
                files.discard(entry, files.drafts)

    def _recover(self, entry: str) -> OpenDraft | None:
        files, (oid, _, idle) = self._files, entry.removesuffix(_SEALING).partition(".")
        if (record := self._ledger.records.get(oid)) is None or record.state != "abandoned":
            return None
        with suppress(ValueError, OSError):
            draft = OpenDraft(record, oid, float(idle))
            self._rename(entry, draft.entry)
            own = os.stat(draft.entry, dir_fd=files.drafts)
            if not os.path.samestat(own, os.stat(oid, dir_fd=files.objects)):
                # A copy was about to be sealed. The writer's own file is the draft again.
                files.link_over(draft.entry, files.drafts, oid, files.objects)
            return draft
        return None

    def _rename(self, old: str, new: str) -> None:
        os.rename(old, new, src_dir_fd=self._files.drafts, dst_dir_fd=self._files.drafts)

    def _enter(self, draft: OpenDraft) -> None:
        if self._group is not None:
            with suppress(OSError):  # only a service that is in the group can give it a file
                os.chown(draft.entry, -1, self._group, dir_fd=self._files.drafts)
                os.chmod(draft.entry, 0o660, dir_fd=self._files.drafts)
        self._open[draft.id] = draft
        self._expire(draft)

    def __contains__(self, oid: str) -> bool:
        return oid in self._open

    @property
    def nbytes(self) -> int:
        return sum(draft.record.size for draft in self._open.values())

    def _check_count(self) -> None:
        if len(self._open) >= limits.HTTP_DRAFTS:
            raise Busy(f"{limits.HTTP_DRAFTS} drafts are open; seal or delete some")

    async def create(self, name: str, payload: Payload, idle: float) -> OpenDraft:
        """Of zeros, with the payload's manifest."""
        self._check_count()
        files, sizes = self._files, (len(payload.manifest), payload.data_size)
        record, fd = await self._writes.create(Target(name), *sizes, zeroed=True)
        draft = OpenDraft(record, record.id, idle, name)
        try:
            with FileIO(fd, "r+"):
                if len(payload.manifest) > SMALL:
                    await background.in_thread(write_frame, fd, payload, len(name.encode()))
                else:
                    write_frame(fd, payload, len(name.encode()))
            self._check_count()
            self._ledger.forbid_reuse(record)
            files.link(record.id, files.objects, draft.entry, files.drafts)
        except BaseException:
            self._writes.abort(record)
            raise
        self._enter(draft)
        return draft

    def find(self, oid: str) -> OpenDraft:
        if (draft := self._open.get(oid)) is None or not draft.record.is_draft:
            raise NotFound(
                "there is no such draft: it was sealed or deleted, or was idle for too long; "
                "make a new one, with a longer idle if need be"
            )
        draft.used = time.monotonic()
        return draft

    @contextmanager
    def opened(self, draft: OpenDraft, *, writable: bool = False) -> Iterator[int]:
        """A descriptor. Its writer has had the whole file, and may have spoiled the header."""
        files = self._files
        with FileIO((files.open_draft if writable else files.open_read)(draft.id)) as file:
            fd, size = file.fileno(), draft.record.size
            try:
                if os.fstat(fd).st_size != size or any(os.pread(fd, len(MAGIC), 0)):
                    raise Damaged
                name = os.pread(fd, draft_sizes(fd, size)[0], PREFIX_SIZE)
                draft.name = name.decode()
                yield fd
            except (Damaged, UnicodeDecodeError):
                raise InvalidInput(
                    "the draft's file was resized, or its header was overwritten; delete the "
                    "draft, open the next one without truncating it, and write from byte_offset"
                ) from None
            finally:
                draft.used = time.monotonic()

    @asynccontextmanager
    async def locked(self, oid: str) -> AsyncIterator[OpenDraft]:
        """For a change, so that a part is either in the sealed version whole or refused."""
        async with self.find(oid).lock:
            yield self.find(oid)

    async def seal(self, draft: OpenDraft, target: Target) -> Record:
        """Of a locked draft. It stays open if this fails."""
        with suppress(FileNotFoundError):  # its writer has removed it
            self._rename(draft.entry, draft.entry + _SEALING)
        try:
            record = await self._writes.seal(draft.record, target, by_user=True)
        except BaseException as error:
            with suppress(OSError):
                self._rename(draft.entry + _SEALING, draft.entry)
            if isinstance(error, Busy):
                raise Busy(
                    "a process can still write to the draft, and there is no room to seal a copy; "
                    "close and unmap its file, then seal it again"
                ) from None
            raise
        self._forget(draft)
        return record

    def abort(self, draft: OpenDraft) -> None:
        self._files.remove(draft.entry, self._files.drafts)
        self._forget(draft)
        self._writes.abort(draft.record)

    def _forget(self, draft: OpenDraft) -> None:
        for entry in (draft.entry, draft.entry + _SEALING):
            self._files.discard(entry, self._files.drafts)
        del self._open[draft.id]
        if draft.timer:
            draft.timer.cancel()

    def _expire(self, draft: OpenDraft) -> None:
        """It may have been let go just before any look, so it gets one more pause than ``idle``."""
        now, pause = time.monotonic(), max(draft.idle / 8, _LEAST_PAUSE)
        with suppress(OSError):  # which is tried again
            if draft.lock.locked() or self._is_in_use(draft):
                draft.used = now
            elif now - draft.used >= draft.idle + pause:
                return self.abort(draft)
        draft.timer = asyncio.get_running_loop().call_later(pause, self._expire, draft)

    def _is_in_use(self, draft: OpenDraft) -> bool:
        """Whether it is open or mapped, or was written since the last look."""
        if not draft.record.is_draft:  # sealed or aborted over the control socket
            return False
        before = draft.modified
        draft.modified = os.stat(draft.id, dir_fd=self._files.objects).st_mtime_ns
        return draft.modified != before or bool(self._files.is_held(draft.id))
