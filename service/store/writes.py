"""The life of a new object: create, seal or abort; or all in one step for a small one."""

import asyncio
import errno
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tensorlib._core import objectfile
from tensorlib._core.directory import file_name
from tensorlib._core.errors import Busy, InvalidInput, NotFound, StoreFull
from tensorlib._core.fill import write_all
from tensorlib._core.objectfile import PREFIX_SIZE, SMALL, Header, data_start
from tensorlib._core.protocol import NO_TOKEN, Target
from tensorlib._core.text import quoted

from ..failures import NO_ROOM
from ..work import background
from . import manifests
from .allocator import Allocator
from .catalogue import Catalogue, OnCommit
from .journal import ADDS, SHARES, Journal
from .lifecycle import Record
from .linux import pages
from .linux.files import new_id
from .manifests import Checked, Form
from .queues import Queues
from .reclaim import Reclaimer
from .space import Space
from .spill import copy_file

# Pauses while another process lets go of a draft; a quarter of a second in all.
_PAUSES = (0.001, 0.002, 0.004, 0.008, 0.015, 0.03, 0.06, 0.13)
_MOST_VERSION = 1 << 52  # so that no snapshot takes the counter past what JSON can hold


class Successor(Target):
    """Where an update or a rename goes. With no ``ttl`` it expires when its source would have."""

    source: Record | None = None


class Reinstated(Target):
    """Where an object from a snapshot goes, and what it keeps of its header."""

    former_name: str = ""  # of a base, whose links count from the start of its file
    version: int = 0
    created: float = 0.0
    expires: float = 0.0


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
        self._ledger = space.ledger
        self._journal = journal
        self._allocator = allocator
        self._reclaimer = reclaimer
        self._catalogue = catalogue
        self._queues = queues
        self._places: dict[Record, str] = {}  # the queue in which each draft has a place reserved

    def check(self, target: Target) -> bytes:
        """Raise unless the target would take an object now. Gives the name for its header."""
        if target.link:
            self._check_link(target)
        if target.name is None:
            if target.queue is not None:
                file_name(target.queue)
            return target.former_name.encode() if isinstance(target, Reinstated) else b""
        if target.queue is not None:
            raise InvalidInput("an object goes under a name or into a queue, not both")
        file_name(target.name)
        if not target.replace or target.if_version is not None:
            self._catalogue.check(target.name, target.replace, target.if_version)
        return target.name.encode()

    def _check_link(self, target: Target) -> None:
        if target.name is None:
            raise InvalidInput("a link needs a name")
        source = target.source if isinstance(target, Successor) else None
        if source and self._catalogue.current(source.name) is not source:
            raise NotFound(f"{quoted(source.name)} was replaced or deleted meanwhile")

    def _bases(self, target: Target, form: Form) -> tuple[Record, ...]:
        """Raise unless a link can point into its bases now."""
        found = []
        for base in form.bases or ():
            record = self._ledger.records.get(base.id)
            if record is None or not record.version or record.spilled:
                raise NotFound("a part of the link is no longer in the store; get it again")
            if record.flags & objectfile.LINK or base.size > record.end:
                raise InvalidInput(f"the link does not fit its base {base.id}")
            if bool(record.flags & objectfile.MUTABLE) != target.mutable:
                raise _mixed(record, target.mutable)
            found.append(record)
        source = target.source if isinstance(target, Successor) else None
        if form.moved and not (source and source.id == form.moved):
            raise InvalidInput("only a rename can take the name of another object away")
        return tuple(found)

    async def put(
        self,
        target: Target,
        manifest_size: int,
        data_size: int,
        body: bytes,
        token: bytes,
        on_commit: OnCommit = None,
    ) -> Record:
        """Write and commit a small object in one step."""
        manifest = body[:manifest_size]
        form = await manifests.check(manifest, data_size, target.link)
        name = self.check(target)
        end = data_start(len(name), manifest_size) + data_size
        if not manifest_size <= len(body) <= end - PREFIX_SIZE - len(name) or end > SMALL:
            raise InvalidInput("the request's sizes do not match its body")
        record = Record(new_id(), pages.file_size(end, False), end)
        short = self._space.over(record.size) > 0
        for _ in range(3):
            # Either wait can undo what the other achieved.
            while short or not self._has_place(target):
                if target.queue is not None:
                    await self._queues.wait_for_place(target.queue, target.timeout)
                with self._holding_expected(target):
                    await self._allocator.make_room(record.size)
                self.check(target)
                short = False
            bases = self._bases(target, form) if target.link else ()
            header = self._begin(record, target, Header("", 0, name, manifest, data_size, 0), token)
            header.format = form.format
            content = (header.pack() + body[manifest_size:]).ljust(end, b"\0")
            self._ledger.add(record)
            try:
                fd = self._files.create(record.id, self._files.sealed_mode)
                try:
                    write_all(fd, content, 0)
                finally:
                    os.close(fd)
                return self._commit(record, target, header, bases, on_commit)
            except OSError as error:
                self._space.free(record)
                if error.errno not in NO_ROOM:
                    raise
                record, short = Record(new_id(), record.size, end), True
        raise self._allocator.refusal(record.size)

    def _has_place(self, target: Target) -> bool:
        return target.queue is None or self._queues.has_place(target.queue)

    async def create(
        self, target: Target, manifest_size: int, data_size: int, *, zeroed: bool = False
    ) -> tuple[Record, int]:
        """A draft, and a writable descriptor that must be closed before it is sealed."""
        if (queue := target.queue) is None:
            return await self._create(target, manifest_size, data_size, zeroed)
        # The place comes first, so that producers who wait take no memory.
        self.check(target)
        await self._queues.wait_for_place(queue, target.timeout)
        self._queues.reserve_place(queue)
        try:
            record, fd = await self._create(target, manifest_size, data_size, zeroed)
        except BaseException:
            self._queues.release_place(queue)
            raise
        self._places[record] = queue
        return record, fd

    async def _create(
        self, target: Target, manifest_size: int, data_size: int, zeroed: bool
    ) -> tuple[Record, int]:
        name = self.check(target)
        try:
            with self._holding_expected(target):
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
    def _holding_expected(self, target: Target) -> Iterator[None]:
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
        try:
            os.pwrite(fd, objectfile.pack_draft(name, manifest_size, data_size), 0)
        except OSError:
            self._space.free(record, fd)
            raise
        return record, fd

    def draft(self, oid: str) -> Record:
        record = self._ledger.records.get(oid)
        if record is None or not record.is_draft:
            raise NotFound("the draft is no longer open: it was sealed, aborted or lost")
        return record

    def abort(self, record: Record) -> None:
        self._release_place(record)
        if record.is_draft:
            self._reclaimer.retire(record, "abort")

    def abandon(self, record: Record) -> None:
        """Its writer is gone. While the draft is held, the writer may yet return to seal it."""
        self._release_place(record)
        if record.state == "writing":
            self._reclaimer.retire(record, "disconnect")

    def _release_place(self, draft: Record) -> None:
        if (queue := self._places.pop(draft, None)) is not None:
            self._queues.release_place(queue)

    async def _wait_for_place(self, draft: Record, target: Target) -> None:
        if target.queue is not None and target.queue != self._places.get(draft):
            await self._queues.wait_for_place(target.queue, target.timeout)
        self._still_open(draft)

    async def _checked(self, draft: Record, is_link: bool = False) -> Checked:
        fd = self._files.open_read(draft.id)
        try:
            return await manifests.check_draft(fd, draft.size, is_link)
        finally:
            os.close(fd)

    async def seal(
        self, record: Record, target: Target, token: bytes = NO_TOKEN, *, by_user: bool = False
    ) -> Record:
        """Commit a draft, or a copy if others can still write to it. On failure it stays open.

        ``by_user`` says that the user had the draft's memory, and may have passed it on.
        """
        self._still_open(record)
        checked = await self._checked(record, target.link)
        for pause in (*_PAUSES, None):
            await self._wait_for_place(record, target)
            written = self._files.is_held(record.id, by_writer=True)
            if not written and (written is False or not by_user):
                return self._seal_file(record, checked, target, token)
            if pause is None or written is None:
                break
            self.check(target)  # so that a seal that must fail is not first waited for or copied
            await asyncio.sleep(pause)
        copy = await self._copy(record)
        try:
            await self._wait_for_place(record, target)
            self.check(target)
            self._exchange(copy, record)  # the draft's id is in handles already
            try:
                self._seal_file(copy, checked, target, token)
            except BaseException:
                self._exchange(record, copy)
                raise
        except BaseException:
            self.abort(copy)
            raise
        self.abort(record)
        return copy

    def _still_open(self, record: Record) -> None:
        if self.draft(record.id).state == "abandoned":
            self._reclaimer.revive(record, "reconnect")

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

    def _seal_file(self, record: Record, checked: Checked, target: Target, token: bytes) -> Record:
        name = self.check(target)
        if checked.name != name:
            raise InvalidInput("a draft is sealed under the name that it was created with")
        bases = self._bases(target, checked.form) if target.link else ()
        fd = self._files.open_draft(record.id)
        try:
            header = self._begin(
                record, target, Header("", 0, name, b"", checked.data_size, 0), token
            )
            self._write_header(fd, header, checked)
            self._commit(record, target, header, bases)
        except OSError as error:
            with suppress(OSError):
                os.fchmod(fd, objectfile.DRAFT_MODE)
                os.pwrite(
                    fd, objectfile.pack_draft(name, checked.manifest_size, checked.data_size), 0
                )
            if error.errno == errno.ENOSPC:
                raise self._allocator.refusal(0, "the tmpfs has no free inode") from None
            raise
        finally:
            os.close(fd)
        self._release_place(record)
        return record

    def _write_header(self, fd: int, header: Header, checked: Checked) -> None:
        header.format = checked.form.format
        os.fchmod(fd, self._files.sealed_mode)
        # The manifest is in place, and one short write cannot be torn by a kill.
        os.pwrite(fd, header.pack_prefix(checked.manifest_size, checked.extend), 0)

    async def seal_copy(self, draft: Record, oid: str, version: int) -> None:
        """Seal another machine's object under its own id and version. It stays until evicted."""
        checked = await self._checked(draft)
        if oid in self._ledger.records:  # a third machine's copy of the same view came first
            return
        flags = objectfile.CACHED | objectfile.EVICTABLE
        header = Header(oid, version, checked.name, b"", checked.data_size, time.time(), 0, flags)
        fd = self._files.open_draft(draft.id)
        try:
            self._write_header(fd, header, checked)
        finally:
            os.close(fd)
        self._files.rename(draft.id, oid)
        self._ledger.rename(draft, oid)
        self._ledger.seal(draft, "store", header)
        self._catalogue.enter(draft)

    def _exchange(self, record: Record, owner: Record) -> None:
        """Give a record the id of ``owner``, which gets a new one. The id always has a file."""
        files, oid, spare = self._files, owner.id, new_id()
        files.link(oid, files.objects, spare, files.objects)
        try:
            files.rename(record.id, oid)
        except OSError:
            files.discard(spare, files.objects)
            raise
        self._ledger.rename(owner, spare)
        self._ledger.rename(record, oid)

    def _begin(self, record: Record, target: Target, header: Header, token: bytes) -> Header:
        shared = target.name is None and target.queue is None
        header.id = record.id
        step = _step(target, self._journal.version) if isinstance(target, Reinstated) else 1
        header.version = self._journal.begin(SHARES if shared else ADDS, record.id, token, step)
        header.created = time.time()
        header.flags = objectfile.SHARED * shared | objectfile.MUTABLE * target.mutable
        if target.name is not None:
            header.flags |= objectfile.EVICTABLE * target.evictable
            header.expires = header.created + target.ttl if target.ttl else 0.0
        if target.link:
            header.flags |= objectfile.LINK
            if isinstance(target, Successor) and target.source and target.ttl is None:
                header.expires = target.source.expires
        if isinstance(target, Reinstated):
            header.created, header.expires = target.created, 0.0 if shared else target.expires
        return header

    def _bind(self, link: Record, target: Target, bases: tuple[Record, ...]) -> None:
        self._ledger.bind(link, bases)
        if isinstance(target, Successor) and target.source and target.source.name != link.name:
            self._catalogue.finish_rename(target.source)
        for base in bases:
            self._reclaimer.probe(base)  # which finds that one with no name is kept now

    def _commit(
        self,
        record: Record,
        target: Target,
        header: Header,
        bases: tuple[Record, ...],
        on_commit: OnCommit = None,
    ) -> Record:
        if target.name is not None:
            self._catalogue.publish(target.name, record, header, on_commit)
            if target.link:
                self._bind(record, target, bases)
        elif target.queue is not None:
            self._queues.append(target.queue, record, header)
        else:
            self._ledger.seal(record, "share", header)
            self._reclaimer.watch(record)
            if not self._files.leases:  # nothing can tell who holds it
                self._reclaimer.pin(record, NO_TOKEN)
        return record


def _step(target: Reinstated, counter: int) -> int:
    """How far the counter goes: to the version that a name had, if that was never given here."""
    if target.name is None:  # a base takes no number that a name may want
        return int(not counter)
    return target.version - counter if counter < target.version <= _MOST_VERSION else 1


def _mixed(base: Record, mutable: bool) -> InvalidInput:
    what = quoted(base.name) if base.name else "a part of the link"
    if mutable:
        return InvalidInput(
            f"{what} is immutable, so a link to it cannot be mutable; leave out mutable=True, "
            "or use put, which copies"
        )
    return InvalidInput(
        f"{what} is mutable, so a link to it would change too; pass mutable=True, or use put, "
        "which copies"
    )
