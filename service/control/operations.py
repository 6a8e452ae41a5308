"""What each control request does: it is decoded, the engine is called, and the reply is made.

A handler's name is its label in the metrics.
"""

import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias

from tensorlib._core import protocol as p
from tensorlib._core.errors import NotFound
from tensorlib._core.fill import write_all
from tensorlib._core.handle import parse_handle
from tensorlib._core.inventory import ChannelInfo, QueueInfo, Totals
from tensorlib._core.objectfile import Header, read_header
from tensorlib._core.parts import Wanted
from tensorlib._core.ring import Kind

from ..store.engine import Engine, ListingQuery, Record, Written
from ..work import workers
from .credentials import OWNER, READER, WRITER

if TYPE_CHECKING:
    from ..peers import Peers


@cache
def _peers_of(engine: Engine) -> "Peers":
    from ..peers import Peers  # brings in an HTTP client, which most services never need

    return Peers(engine)


class Operations:
    """The requests of one connection. The descriptors in ``session.fds`` go with the reply."""

    def __init__(
        self, engine: Engine, stop: Callable[[], None], answer: Callable[[object], None]
    ) -> None:
        self.session = engine.session()
        self._engine = engine
        self._stop = stop
        self._answer = answer  # sends the reply before its handler has returned it

    async def _attach(self, record: Record, writable: bool = False) -> None:
        self.session.fds.append(await self._engine.open(record, writable=writable))

    async def _sealed(self, target: p.Target, written: Written) -> p.Sealed:
        if target.hold:
            await self._attach(self._engine.find(written.id))
        return p.Sealed(written.id, written.version, self._engine.settings.advertise)

    async def put(self, r: p.Put) -> p.Sealed:
        target = r.target
        on_commit = None if target.hold or target.link else self._committed
        written = await self.session.put(
            r.token, target, r.manifest_size, r.data_size, r.body, on_commit
        )
        return await self._sealed(target, written)

    def _committed(self, header: Header) -> None:
        self._answer(p.Sealed(header.id, header.version, self._engine.settings.advertise))

    async def create(self, r: p.Create) -> p.Created:
        if written := self.session.already_written(r.token, r.target):
            return p.Created(written.id, done=await self._sealed(r.target, written))
        zeroed = r.draft and not r.wipes
        draft = await self.session.create(r.target, r.manifest_size, r.data_size, zeroed=zeroed)
        if r.draft:
            self.session.fds.append(self._engine.open_as_is(draft))
        return p.Created(draft.id, draft.size, draft.huge, dirty=draft.reuses > 0 and not zeroed)

    async def seal(self, r: p.Seal) -> p.Sealed:
        copied = False

        async def write() -> Record:
            nonlocal copied
            if sealed := self._engine.lookup(r.id):  # so long ago that its receipt is gone
                return sealed
            draft = self._engine.draft(r.id)
            record = await self.session.seal(draft, r.target, r.token, by_user=r.draft)
            copied = record is not draft and self._engine.has_leases
            return record

        written = await self.session.write_once(r.token, r.target, write)
        if written.id != r.id:  # a second draft, made for a retry that was not needed
            self.session.abort(r.id)
        reply = await self._sealed(r.target, written)
        reply.copied = copied
        return reply

    async def abort(self, r: p.Abort) -> None:
        if r.id not in (drafts := self._engine.drafts):
            return self.session.abort(r.id)
        with suppress(NotFound):  # made over HTTP, so a second link keeps its file
            async with drafts.locked(r.id) as draft:
                drafts.abort(draft)

    async def delete(self, r: p.Delete) -> None:
        self.session.delete(r.name, r.if_version, r.token)

    def _metadata_of(self, oid: str) -> bytes:
        with open(self._engine.open_as_is(self._engine.find(oid)), "rb") as file:
            header = read_header(file.fileno(), os.fstat(file.fileno()).st_size)
        return header.decode().metadata if header else b""

    async def update(self, r: p.Update) -> p.Sealed:
        written = await self.session.update(
            r.name,
            r.to,
            metadata=self._metadata_of(r.metadata_of) if r.metadata_of else r.metadata,
            ttl=r.ttl,
            replace=r.replace,
            if_version=r.if_version,
            token=r.token,
        )
        return await self._sealed(p.Target(), written)

    async def link(self, r: p.LinkPart) -> p.Sealed:
        metadata = self._metadata_of(r.metadata_of) if r.metadata_of else r.metadata
        written = await self.session.link(
            r.target, r.name, r.member, r.index, metadata=metadata, option="--member", token=r.token
        )
        return await self._sealed(r.target, written)

    async def wait(self, r: p.Wait) -> None:
        await self._engine.wait(r.name, r.timeout)

    async def open_writable(self, r: p.OpenWritable) -> None:
        await self._attach(self._engine.find(r.id), writable=True)

    async def open_draft(self, r: p.OpenDraft) -> None:
        self.session.fds.append(self._engine.open_draft(r.id))

    async def restore(self, r: p.Restore) -> None:
        await self._attach(self._engine.find(r.id))

    async def pin(self, r: p.Pin) -> None:
        self._engine.pin(r.id, r.token)

    async def unpin(self, r: p.Unpin) -> None:
        self._engine.unpin(r.id, r.token)

    async def lock(self, r: p.Lock) -> bool:
        return await self.session.lock(r.name, r.timeout)

    async def events(self, r: p.Events) -> p.EventPage:
        if r.cursor is None:
            return p.EventPage(self._engine.cursor, [])
        return p.EventPage(*await self._engine.events(r.prefix, r.cursor, r.timeout))

    async def names(self, r: p.List) -> list[str]:
        return await self._engine.names(r.prefix, r.after, p.PAGE_ITEMS)

    async def sized_names(self, r: p.ListSized) -> list[p.Sized]:
        return await self._engine.sized_names(r.prefix, r.after, p.PAGE_ITEMS)

    async def totals(self, r: p.GetTotals) -> Totals | None:
        return (await self._engine.page_of_names(ListingQuery(r.prefix, totals=True))).total

    async def list_queues(self, r: p.ListQueues) -> list[QueueInfo]:
        return self._engine.queues(r.prefix, r.after, p.PAGE_ITEMS)

    async def list_channels(self, r: p.ListChannels) -> list[ChannelInfo]:
        room = p.MESSAGE_BYTES - 64

        def has_room(info: ChannelInfo) -> bool:
            nonlocal room
            return (room := room - len(p.encode(info))) >= 0

        page = await self._engine.page_of_channels(ListingQuery(r.prefix, r.after, p.PAGE_ITEMS))
        return await self._engine.inventory.channels(page.names, has_room)

    async def usage(self, r: p.GetUsage) -> int:
        encoded = p.encode(await self._engine.inventory.usage(r.limit))
        self.session.fds.append(fd := os.memfd_create("usage"))
        write_all(fd, encoded, 0)
        return len(encoded)

    async def is_held(self, r: p.IsHeld) -> bool | None:
        return self._engine.is_held(self._engine.find(r.id))

    async def stats(self, r: p.GetStats) -> p.Stats:
        return self._engine.stats()

    async def open_queue(self, r: p.OpenQueue) -> int:
        if r.maxsize is not None:
            self.session.set_maxsize(r.token, r.name, r.maxsize)
        return self._engine.queue_length(r.name)

    async def take(self, r: p.Take) -> bool | None:
        await self.session.take(r.token, r.name, r.timeout, r.format, keep=r.confirm)
        return r.confirm or None

    async def confirm(self, r: p.Confirm) -> None:
        self.session.confirm(r.token)

    async def put_back(self, r: p.PutBack) -> None:
        self.session.put_back(r.token, r.name)

    async def delete_queue(self, r: p.DeleteQueue) -> None:
        await self.session.delete_queue(r.token, r.name)

    async def open_channel(self, r: p.OpenChannel) -> p.Joined:
        return await self._engine.channels.open(r.name, r.depth)

    async def find_channel(self, r: p.FindChannel) -> p.Joined:
        return self._engine.channels.find(r.name, r.depth)

    async def join_channel(self, r: p.Join) -> p.Joined:
        channels, fds = self._engine.channels, self.session.fds
        if r.kind == "worker":
            return await channels.join_named(r.channel, r.subscription, r.max_attempts, r.pid, fds)
        return await channels.join(r.channel, Kind[r.kind.upper()], r.pid, True, fds)

    async def listen_to_channel(self, r: p.Listen) -> p.Joined:
        channels = self._engine.channels
        return await channels.join(r.channel, Kind.LOSSY, r.pid, False, self.session.fds)

    async def grow_channel(self, r: p.MessageFile) -> int:
        return await self._engine.channels.message_file(r.channel, r.size, self.session.fds)

    async def delete_channel(self, r: p.DeleteChannel) -> None:
        self.session.delete_channel(r.token, r.channel, r.subscription)

    async def fetch(self, r: p.Fetch) -> None:
        wanted = Wanted(parse_handle(r.handle), r.rows, r.outline)
        await self._attach(await _peers_of(self._engine).fetch(wanted, r.via))

    async def pull(self, r: p.Pull) -> p.Sealed:
        pull = _peers_of(self._engine).pull
        written = await self.session.write_once(
            r.token, r.target, lambda: pull(r.url, r.name, r.target, r.token)
        )
        return await self._sealed(r.target, written)

    async def snapshot(self, r: p.Capture) -> p.Captured:
        lineages = self._engine.lineages()
        return p.Captured(self.session.capture(r.prefix), self._engine.without_names(), lineages)

    async def list_for_snapshot(self, r: p.NextCaptured) -> list[tuple[str, str]] | None:
        page = self.session.next_captured()
        return None if page is None else [(record.id, record.name) for record in page]

    async def open_for_snapshot(self, r: p.OpenCaptured) -> int | None:
        return self.session.open_captured(r.id)

    async def prepare_restore(self, r: p.Existing) -> list[str]:
        return [name for name in r.names if self._engine.current(name)]

    async def restore_from_snapshot(self, r: p.Reinstate) -> str:
        if r.draft and r.has_columns:
            from ..peers.receiving import check_restored

            brief = not r.target.link and r.manifest_size + r.data_size <= workers.BRIEF_BYTES
            facts = self._engine.path, r.draft, r.target.link
            self.session.fds.append(self._engine.open_as_is(self._engine.draft(r.draft)))
            await workers.run(check_restored, *facts, fds=self.session.fds[:], brief=brief)
        return (await self.session.reinstate(r)).id

    async def restore_each(self, r: p.ReinstateEach) -> list[str]:
        return await self.session.reinstate_each(r.requests)

    async def finish_restore(self, r: p.Inherit) -> None:
        self._engine.inherit(r.lineage)

    async def stop(self, r: p.Stop) -> None:
        self._stop()


Handler: TypeAlias = Callable[[Operations, Any], Awaitable[object]]

# Each request, with the least role that may make it.
TABLE: dict[type[p.Request[object]], tuple[Handler, int]] = {
    p.Wait: (Operations.wait, READER),
    p.Restore: (Operations.restore, READER),
    p.Pin: (Operations.pin, READER),
    p.Unpin: (Operations.unpin, READER),
    p.Events: (Operations.events, READER),
    p.List: (Operations.names, READER),
    p.IsHeld: (Operations.is_held, READER),
    p.GetStats: (Operations.stats, READER),
    p.GetUsage: (Operations.usage, READER),
    p.GetTotals: (Operations.totals, READER),
    p.ListSized: (Operations.sized_names, READER),
    p.ListQueues: (Operations.list_queues, READER),
    p.ListChannels: (Operations.list_channels, READER),
    p.Fetch: (Operations.fetch, READER),
    p.FindChannel: (Operations.find_channel, READER),
    p.Listen: (Operations.listen_to_channel, READER),
    p.Capture: (Operations.snapshot, READER),
    p.NextCaptured: (Operations.list_for_snapshot, READER),
    p.OpenCaptured: (Operations.open_for_snapshot, READER),
    p.Existing: (Operations.prepare_restore, WRITER),
    p.Reinstate: (Operations.restore_from_snapshot, WRITER),
    p.ReinstateEach: (Operations.restore_each, WRITER),
    p.Inherit: (Operations.finish_restore, WRITER),
    p.OpenChannel: (Operations.open_channel, WRITER),
    p.Join: (Operations.join_channel, WRITER),
    p.MessageFile: (Operations.grow_channel, WRITER),
    p.DeleteChannel: (Operations.delete_channel, WRITER),
    p.Pull: (Operations.pull, WRITER),
    p.Put: (Operations.put, WRITER),
    p.Create: (Operations.create, WRITER),
    p.Seal: (Operations.seal, WRITER),
    p.Abort: (Operations.abort, WRITER),
    p.Update: (Operations.update, WRITER),
    p.LinkPart: (Operations.link, WRITER),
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
