"""The life of a new object: create, seal or abort; or all in one step for a small one."""

import asyncio
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

from tensorlib._client.protocol import Target
from tensorlib._errors import Busy, InvalidInput, NotFound, StoreFull
from tensorlib._manifest import decode_manifest
from tensorlib._shm import objectfile
from tensorlib._shm.fill import write_all
from tensorlib._shm.objectfile import PREFIX_SIZE, SMALL, Header, data_start
from tensorlib._text import file_name, quoted

from . import background, pages
from .allocator import NO_ROOM, Allocator
from .catalogue import Catalogue
from .files import new_id
from .journal import ADDS, NO_TOKEN, SHARES, Journal
from .queues import Queues
from .reclaim import Reclaimer
from .record import Record
from .space import Space
from .spill import copy_file

# Pauses while another process lets go of a draft; a quarter of a second in all.
_PAUSES = (0.001, 0.002, 0.004, 0.008, 0.015, 0.03, 0.06, 0.13)

_decode_once = lru_cache(maxsize=256)(decode_manifest)


def _check_manifest(manifest: bytes, data_size: int) -> None:
    """A stream of frames or batches sends the same few short manifests again and again."""
    (_decode_once if len(manifest) <= 256 else decode_manifest)(manifest, data_size)


class Writes:
    def __init__(
        self,
        space: Space,
        journal: Journal,
        allocator: Allocator,
        reclaimer: Reclaimer,
        catalogue: Catalogue,
        queues: Queues,
    ) -> None:
        self._space = space
        self._files = space.files
        self._journal = journal
        self._allocator = allocator
        self._reclaimer = reclaimer
        self._catalogue = catalogue
        self._queues = queues

    def check(self, target: Target) -> bytes:
        """Raise unless the target would take an object now. Gives the name for its header."""
        if target.name is None:
            if target.queue is not None:
                file_name(target.queue)
            return b""
        if target.queue is not None:
            raise InvalidInput("an object goes under a name or into a queue, not both")
        file_name(target.name)
        if not target.replace or target.if_version is not None:
            self._catalogue.check(target.name, target.replace, target.if_version)
        return target.name.encode()

    async def put(
        self, target: Target, manifest_size: int, data_size: int, body: bytes, token: bytes
    ) -> Record:
        """Write and commit a small object in one step."""
        name, manifest = self.check(target), body[:manifest_size]
        end = data_start(len(name), manifest_size) + data_size
        if not manifest_size <= len(body) <= end - PREFIX_SIZE - len(name) or end > SMALL:
            raise InvalidInput("the request's sizes do not match its body")
        _check_manifest(manifest, data_size)
        record = Record(new_id(), pages.file_size(end, False), end)
        short = self._space.over(record.size) > 0
        for _ in range(3):
            # Either wait can undo what the other achieved.
            while short or not self._has_place(target):
                if target.queue is not None:
                    await self._queues.wait_for_place(target.queue, target.timeout)
                with self._sparing(target):
                    await self._allocator.make_room(record.size)
                self.check(target)
                short = False
            header = self._begin(record, target, Header("", 0, name, manifest, data_size, 0), token)
            content = (header.pack() + body[manifest_size:]).ljust(end, b"\0")
            self._space.add(record, "drafts")
            try:
                fd = self._files.create(record.id, self._files.sealed_mode)
                try:
                    write_all(fd, content, 0)
                finally:
                    os.close(fd)
                return self._commit(record, target, header)
            except OSError as error:
                self._space.free(record)
                if error.errno not in NO_ROOM:
                    raise
                short = True
        raise self._allocator.refusal(record.size)

    def _has_place(self, target: Target) -> bool:
        return target.queue is None or self._queues.has_place(target.queue)

    async def create(
        self, target: Target, manifest_size: int, data_size: int, *, zeroed: bool = False
    ) -> tuple[Record, int]:
        """A draft, and a writable descriptor that must be closed before it is sealed."""
        name = self.check(target)
        if target.queue is not None and target.timeout == 0:
            await self._queues.wait_for_place(target.queue, 0)
        try:
            with self._sparing(target):
                return await self.reserve(name, manifest_size, data_size, zeroed=zeroed)
        except StoreFull as error:
            old = self._catalogue.current(target.name or "")
            if old and self._space.missing(data_size) <= old.size:
                raise StoreFull(
                    f"{error}. A version keeps its room until the next is in place, so deleting "
                    f"{quoted(old.name)} first may be enough"
                ) from None
            raise

    @contextmanager
    def _sparing(self, target: Target) -> Iterator[None]:
        """Hold the version that a put expects, so that making room for the put cannot evict it."""
        expected = self._catalogue.current(target.name or "") if target.if_version else None
        evictable = expected is not None and expected.flags & objectfile.EVICTABLE
        fd = self._files.open_read(expected.id) if expected and evictable else None
        try:
            yield
        finally:
            if fd is not None:
                os.close(fd)

    async def reserve(
        self, name: bytes, manifest_size: int, data_size: int, *, zeroed: bool = False
    ) -> tuple[Record, int]:
        end = data_start(len(name), manifest_size) + data_size
        record, fd = await self._allocator.allocate(end, zeroed=zeroed)
        os.pwrite(fd, objectfile.pack_draft(name, manifest_size, data_size), 0)
        return record, fd

    def draft(self, oid: str) -> Record:
        record = self._space.records.get(oid)
        if record is None or not record.open:
            raise NotFound("the draft is no longer open: it was sealed, aborted or lost")
        return record

    def abort(self, record: Record) -> None:
        self.abandon(record)
        record.open = False

    def abandon(self, record: Record) -> None:
        """Its writer is gone. While the draft is held, the writer may yet return to seal it."""
        if record.open and record.state == "drafts":
            self._reclaimer.retire(record)

    async def seal(
        self, record: Record, target: Target, token: bytes = NO_TOKEN, *, lent: bool = False
    ) -> Record:
        """Commit a draft, or a copy if others can still write to it. On failure it stays open.

        ``lent`` says that the user had the draft's memory, and may have passed it on.
        """
        self._still_open(record)
        for pause in (*_PAUSES, None):
            if target.queue is not None:
                await self._queues.wait_for_place(target.queue, target.timeout)
            self._still_open(record)
            written = self._files.is_held(record.id, by_writer=True)
            if not written and (written is False or not lent):
                return self._seal_file(record, record, target, token)
            if pause is None or written is None:
                break
            self.check(target)  # so that a seal that must fail is not first waited for or copied
            await asyncio.sleep(pause)
        copy = await self._copy(record)
        try:
            if target.queue is not None:
                await self._queues.wait_for_place(target.queue, target.timeout)
            self._still_open(record)
            return self._seal_file(copy, record, target, token)
        except BaseException:
            self.abort(copy)
            raise

    def _still_open(self, record: Record) -> None:
        if self.draft(record.id).state != "drafts":
            self._reclaimer.revive(record)

    async def _copy(self, record: Record) -> Record:
        source = self._files.open_read(record.id)
        try:
            copy, fd = await self._allocator.allocate(record.end)
            try:
                await background.in_thread(copy_file, source, fd, record.end)
            except BaseException:
                self.abort(copy)
                raise
            finally:
                os.close(fd)
        except StoreFull:
            raise Busy(
                "another process can still write to the draft, and there is no room to seal a "
                "copy; close the pools that were forked since create(), then seal it again"
            ) from None
        finally:
            os.close(source)
        return copy

    def _seal_file(self, record: Record, draft: Record, target: Target, token: bytes) -> Record:
        name = self.check(target)
        fd = self._files.open_draft(record.id)
        try:
            header = objectfile.read_draft(fd, draft.id, record.size)
            if header.name != name:
                raise InvalidInput("a draft is sealed under the name that it was created with")
            _check_manifest(header.manifest, header.data_size)
            if record is not draft:
                self._exchange(record, draft)
            self._begin(record, target, header, token)
            os.fchmod(fd, self._files.sealed_mode)
            # The manifest is in place, and one short write cannot be torn by a kill.
            os.pwrite(fd, header.pack()[:PREFIX_SIZE], 0)
            try:
                return self._commit(record, target, header)
            except OSError as error:
                os.pwrite(
                    fd, objectfile.pack_draft(name, len(header.manifest), header.data_size), 0
                )
                os.fchmod(fd, objectfile.DRAFT_MODE)
                record.open = True
                if error.errno in NO_ROOM:
                    raise self._allocator.refusal(0, "the tmpfs has no free inode") from None
                raise
        finally:
            os.close(fd)

    def keep_copy(self, draft: Record, oid: str, version: int) -> Record:
        """Seal another machine's object under its own id and version. It stays until evicted."""
        fd = self._files.open_draft(draft.id)
        try:
            header = objectfile.read_draft(fd, oid, draft.size)
            _check_manifest(header.manifest, header.data_size)
            header.version, header.created = version, time.time()
            header.flags = objectfile.CACHED | objectfile.EVICTABLE
            os.fchmod(fd, self._files.sealed_mode)
            os.pwrite(fd, header.pack()[:PREFIX_SIZE], 0)
        finally:
            os.close(fd)
        self._files.rename(draft.id, oid)
        self._space.records[oid] = self._space.records.pop(draft.id)
        draft.id = oid
        draft.adopt(header)
        self._catalogue.enter(draft)
        return draft

    def _exchange(self, copy: Record, draft: Record) -> None:
        """Give the copy the draft's id, which is in handles already."""
        oid, spare, records = draft.id, new_id(), self._space.records
        self._files.rename(oid, spare)
        self._files.rename(copy.id, oid)
        del records[copy.id]
        copy.id, draft.id = oid, spare
        records[oid], records[spare] = copy, draft
        self.abort(draft)

    def _begin(self, record: Record, target: Target, header: Header, token: bytes) -> Header:
        shared = target.name is None and target.queue is None
        header.id = record.id
        header.version = self._journal.begin(SHARES if shared else ADDS, record.id, token)
        header.created = time.time()
        header.flags = objectfile.SHARED * shared | objectfile.MUTABLE * target.mutable
        if target.name is not None:
            header.flags |= objectfile.EVICTABLE * target.evictable
            header.expires = header.created + target.ttl if target.ttl else 0.0
        return header

    def _commit(self, record: Record, target: Target, header: Header) -> Record:
        record.adopt(header)
        if target.name is not None:
            self._catalogue.publish(record)
        elif target.queue is not None:
            self._queues.append(target.queue, record)
        else:
            if not self._files.leases:  # nothing can tell who holds it
                self._reclaimer.pin(record, NO_TOKEN)
            self._reclaimer.retire(record, "shared")
        return record
