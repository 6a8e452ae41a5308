"""What each control request does, for one connection."""

import os
from collections.abc import Awaitable, Callable
from functools import cache, partial
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeAlias

from tensorlib._core import protocol as p
from tensorlib._core.handle import parse_handle
from tensorlib._core.objectfile import SHARED
from tensorlib._core.text import file_name

from ..store.engine import Engine
from ..store.lifecycle import Record
from ..store.receipts import DONE, TAKEN, UNDONE
from .credentials import OWNER, READER, WRITER

if TYPE_CHECKING:
    from ..peers import Peers

_DELIVERY_SECONDS = 10.0  # the least that a taken item is kept for its consumer to confirm


@cache
def _peers_of(engine: Engine) -> "Peers":
    from ..peers import Peers  # brings in an HTTP client, which most services never need

    return Peers(engine)


class Operations:
    """Nothing may wait between a commit and its receipt: the journal relies on that."""

    def __init__(self, engine: Engine, loading: set[str], stop: Callable[[], None]) -> None:
        self.fds: list[int] = []  # sent with the reply, then closed
        self.undo: Callable[[], None] | None = None  # called if the reply was never read
        self._engine = engine
        self._loading = loading
        self._stop = stop
        self._drafts: set[Record] = set()
        self._turns: set[str] = set()
        self._slot: int | None = None  # among the receipts

    def end(self) -> None:
        """Let go of all that belongs to the connection."""
        while self._drafts:
            self._engine.writes.abandon(self._drafts.pop())
        while self._turns:
            self._loading.discard(name := self._turns.pop())
            self._engine.waiters.wake(("turn", name))
        if self._slot is not None:
            self._engine.receipts.close_slot(self._slot)
            self._slot = None

    def _remember(self, token: bytes, oid: str = "", version: int = 0, outcome: int = DONE) -> None:
        if token != p.NO_TOKEN:
            if self._slot is None:
                self._slot = self._engine.receipts.open_slot()
            self._engine.receipts.write(self._slot, token, outcome, oid, version)

    def _recall(self, token: bytes) -> tuple[str, int] | None:
        """The object and version of an earlier try of this request, if it took effect."""
        receipt = self._engine.receipts.by_token.get(token)
        if receipt is None:
            return self._engine.journal.recall(token)
        return None if receipt.outcome == UNDONE else (receipt.id, receipt.version)

    def _recall_put(self, token: bytes, target: p.Target) -> tuple[str, int] | None:
        done = self._recall(token)
        # A shared object whose reply was lost had no holder. Nobody saw it, so it is made again.
        if done and target.name is None and target.queue is None:
            return done if done[0] in self._engine.space.records else None
        return done

    async def _sealed(self, token: bytes, target: p.Target, oid: str, version: int) -> p.Sealed:
        self._remember(token, oid, version)
        if target.hold:
            self.fds.append(await self._engine.open(self._engine.find(oid)))
        return p.Sealed(oid, version, self._engine.settings.advertise)

    async def put(self, r: p.Put) -> p.Sealed:
        if done := self._recall_put(r.token, r.target):
            return await self._sealed(r.token, r.target, *done)
        writes = self._engine.writes
        record = await writes.put(r.target, r.manifest_size, r.data_size, r.body, r.token)
        return await self._sealed(r.token, r.target, record.id, record.version)

    async def create(self, r: p.Create) -> p.Created:
        if done := self._recall_put(r.token, r.target):
            return p.Created(done[0], done=await self._sealed(r.token, r.target, *done))
        writes = self._engine.writes
        record, fd = await writes.create(r.target, r.manifest_size, r.data_size, zeroed=r.draft)
        self._drafts.add(record)
        self.fds.append(fd)
        if r.draft:  # its connection is its own, and ends if this fails
            self.fds.append(self._engine.files.open_read(record.id))
        return p.Created(record.id, record.size, record.huge)

    async def seal(self, r: p.Seal) -> p.Sealed:
        if done := self._recall_put(r.token, r.target):
            await self.abort(p.Abort(r.id))  # if it is a second draft, made for this retry
            return await self._sealed(r.token, r.target, *done)
        if (known := self._engine.space.records.get(r.id)) and known.version:
            return await self._sealed(r.token, r.target, known.id, known.version)  # long ago
        draft = self._engine.writes.draft(r.id)
        self._drafts.add(draft)
        record = await self._engine.writes.seal(draft, r.target, r.token, lent=r.draft)
        self._drafts.discard(draft)
        sealed = await self._sealed(r.token, r.target, record.id, record.version)
        sealed.copied = record is not draft and self._engine.files.leases
        return sealed

    async def abort(self, r: p.Abort) -> None:
        if record := self._engine.space.records.get(r.id):
            self._drafts.discard(record)
            self._engine.writes.abort(record)

    async def delete(self, r: p.Delete) -> None:
        if not self._recall(r.token):
            self._engine.delete(r.name, r.if_version, r.token)
        self._remember(r.token)

    async def wait(self, r: p.Wait) -> None:
        file_name(r.name)
        await self._engine.catalogue.wait(r.name, r.timeout)

    async def open_writable(self, r: p.OpenWritable) -> None:
        self.fds.append(await self._engine.open(self._engine.find(r.id), writable=True))

    async def open_draft(self, r: p.OpenDraft) -> None:
        self.fds.append(self._engine.files.open_draft(self._engine.writes.draft(r.id).id))

    async def restore(self, r: p.Restore) -> None:
        self.fds.append(await self._engine.open(self._engine.find(r.id)))

    async def pin(self, r: p.Pin) -> None:
        self._engine.reclaimer.pin(self._engine.find(r.id), r.token)

    async def unpin(self, r: p.Unpin) -> None:
        self._engine.reclaimer.unpin(self._engine.find(r.id), r.token)

    async def lock(self, r: p.Lock) -> bool:
        file_name(r.name)
        waiters = self._engine.waiters
        if not await waiters.until(
            ("turn", r.name), lambda: r.name not in self._loading, r.timeout
        ):
            return False
        self._loading.add(r.name)
        self._turns.add(r.name)
        return True

    async def events(self, r: p.Events) -> p.EventPage:
        log = self._engine.catalogue.events
        if r.cursor is None:
            return p.EventPage(log.cursor, [])
        return p.EventPage(*await log.read(r.prefix, r.cursor, r.timeout))

    async def names(self, r: p.List) -> list[str]:
        await self._engine.catalogue.expire()  # else the listing would pass them all in one step
        records = self._engine.catalogue.listing(r.prefix, r.after)
        return [record.name for record in islice(records, p.PAGE_ITEMS)]

    async def is_held(self, r: p.IsHeld) -> bool | None:
        return self._engine.is_held(self._engine.find(r.id))

    async def stats(self, r: p.GetStats) -> p.Stats:
        self._engine.reclaimer.probe_recent()
        return self._engine.stats()

    async def open_queue(self, r: p.OpenQueue) -> int:
        file_name(r.name)
        if r.maxsize is not None and not self._recall(r.token):
            self._engine.queues.set_maxsize(r.name, r.maxsize)
            self._remember(r.token)
        return self._engine.queues.length(r.name)

    def _taken(self, token: bytes) -> Record | None:
        """The item that an earlier request took, unless it has been freed or put back."""
        done = self._recall(token)
        item = self._engine.space.records.get(done[0]) if done else None
        is_item = item and item.version and not item.name and not item.flags & SHARED
        return item if item and is_item and item.state in ("shared", "retired") else None

    async def take(self, r: p.Take) -> bool | None:
        file_name(r.name)
        if item := self._taken(r.token):
            fd = self._engine.files.open_read(item.id)
        else:
            item, fd = await self._engine.queues.take(r.name, r.token, r.timeout)
        self.fds.append(fd)
        self._remember(r.token, item.id, item.version, TAKEN)
        self.undo = partial(self._undo_take, r.token, r.name)
        if not r.confirm:
            return None
        self._engine.reclaimer.pin(item, r.token, _DELIVERY_SECONDS)
        return True

    def _undo_take(self, token: bytes, queue: str) -> None:
        receipt = self._engine.receipts.by_token.get(token)
        if receipt and receipt.slot == self._slot:  # else it was asked for on another connection
            self._put_back(token, queue)

    def _put_back(self, token: bytes, queue: str) -> None:
        if item := self._taken(token):
            self._remember(token, outcome=UNDONE)
            self._engine.queues.put_back(queue, item)

    async def confirm(self, r: p.Confirm) -> None:
        if item := self._taken(r.token):
            self._engine.reclaimer.unpin(item, r.token)

    async def put_back(self, r: p.PutBack) -> None:
        file_name(r.name)
        self._put_back(r.token, r.name)

    async def delete_queue(self, r: p.DeleteQueue) -> None:
        if not self._recall(r.token):
            await self._engine.queues.delete(r.name)
        self._remember(r.token)

    async def fetch(self, r: p.Fetch) -> None:
        self.fds.append(
            await self._engine.open(await _peers_of(self._engine).fetch(parse_handle(r.handle)))
        )

    async def pull(self, r: p.Pull) -> p.Sealed:
        if done := self._recall_put(r.token, r.target):
            return await self._sealed(r.token, r.target, *done)
        record = await _peers_of(self._engine).pull(r.url, r.name, r.target, r.token)
        return await self._sealed(r.token, r.target, record.id, record.version)

    async def stop(self, r: p.Stop) -> None:
        self._stop()

    def close_fds(self) -> None:
        while self.fds:
            os.close(self.fds.pop())


Handler: TypeAlias = Callable[[Operations, Any], Awaitable[object]]

# Each request, with the least role that may make it.
TABLE: dict[type[p.Request], tuple[Handler, int]] = {
    p.Wait: (Operations.wait, READER),
    p.Restore: (Operations.restore, READER),
    p.Pin: (Operations.pin, READER),
    p.Unpin: (Operations.unpin, READER),
    p.Events: (Operations.events, READER),
    p.List: (Operations.names, READER),
    p.IsHeld: (Operations.is_held, READER),
    p.GetStats: (Operations.stats, READER),
    p.Fetch: (Operations.fetch, READER),
    p.Pull: (Operations.pull, WRITER),
    p.Put: (Operations.put, WRITER),
    p.Create: (Operations.create, WRITER),
    p.Seal: (Operations.seal, WRITER),
    p.Abort: (Operations.abort, WRITER),
    p.Delete: (Operations.delete, WRITER),
    p.OpenWritable: (Operations.open_writable, WRITER),
    p.OpenDraft: (Operations.open_draft, WRITER),
    p.Lock: (Operations.lock, WRITER),
    p.OpenQueue: (Operations.open_queue, WRITER),
    p.Take: (Operations.take, WRITER),
    p.Confirm: (Operations.confirm, WRITER),
    p.PutBack: (Operations.put_back, WRITER),
    p.DeleteQueue: (Operations.delete_queue, WRITER),
    p.Stop: (Operations.stop, OWNER),
}
