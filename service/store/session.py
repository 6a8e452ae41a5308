"""One client's dealings with the store, over any transport: its drafts, locks, retries and undo."""

import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Self

import msgspec

from tensorlib._core.directory import file_name
from tensorlib._core.errors import TensorlibError
from tensorlib._core.objectfile import SHARED
from tensorlib._core.protocol import NO_TOKEN, Reinstate, Target

from .captures import Capture, Captures
from .catalogue import Catalogue, OnCommit
from .channels import Channels
from .lifecycle import Ledger, Record
from .links import Change, Links
from .linux.files import Files
from .pacing import Pacer, in_slices
from .queues import Queues
from .receipts import DONE, TAKEN, UNDONE, Receipts
from .reclaim import Reclaimer
from .waiters import Locks
from .writes import Reinstated, Writes

_DELIVERY_SECONDS = 10.0  # the least that a taken item is kept for its consumer to confirm
_HANG_UP_SECONDS = 1.0


class Parts(NamedTuple):
    """What all sessions share."""

    files: Files
    ledger: Ledger
    catalogue: Catalogue
    queues: Queues
    channels: Channels
    writes: Writes
    reclaimer: Reclaimer
    receipts: Receipts
    locks: Locks
    links: Links
    captures: Captures


class Written(msgspec.Struct, frozen=True, gc=False):
    id: str
    version: int


class Session:
    """It lasts as long as a control connection or an HTTP request, and ends with ``close``.

    A request that changes the store may have a token. With the token of one that has taken
    effect, it gets that outcome and changes nothing. Nothing may be awaited between a commit and
    its receipt, as the journal covers only one commit that has none.
    """

    def __init__(self, parts: Parts) -> None:
        self.fds: list[int] = []  # opened for the client, until ``close_fds``
        self._parts = parts
        self._drafts: set[Record] = set()
        self._locks: set[str] = set()
        self._place: str | None = None  # the queue that keeps a place for its next draft
        self._slot: int | None = None  # among the receipts
        self._capture: Capture | None = None
        # For each base that was restored, a stand-in for the links to come, and their number.
        self._bases: dict[Record, tuple[Record, int]] = {}
        self._last_take: tuple[bytes, str] | None = None
        self._unconfirmed: Record | None = None  # its item, if the consumer sends no confirmation

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close_fds(self) -> None:
        while self.fds:
            os.close(self.fds.pop())

    def close(self) -> None:
        """Let go of all that belongs to the client."""
        self.close_fds()
        self._release_place()
        while self._drafts:
            self._parts.writes.abandon(self._drafts.pop())
        while self._locks:
            self._parts.locks.release(self._locks.pop())
        if self._capture:
            self._parts.captures.end(self._capture)
        if self._bases:
            bases, self._bases = self._bases, {}
            in_slices(self._parts.reclaimer.let_go, (link for link, _ in bases.values()))
        if self._slot is not None:
            self._parts.receipts.close_slot(self._slot)
            self._slot = None

    # Retries

    def _remember(self, token: bytes, oid: str = "", version: int = 0, outcome: int = DONE) -> None:
        if token != NO_TOKEN:
            if self._slot is None:
                self._slot = self._parts.receipts.open_slot()
            self._parts.receipts.write(self._slot, token, outcome, oid, version)

    def already_written(self, token: bytes, target: Target) -> Written | None:
        """What an earlier try of this write stored, if it took effect."""
        if (done := self._parts.receipts.recall(token)) is None:
            return None
        # A shared object whose reply was lost had no holder. Nobody saw it, so it is made again.
        is_shared = target.name is None and target.queue is None
        if is_shared and done[0] not in self._parts.ledger.records:
            return None
        self._remember(token, *done)
        return Written(*done)

    async def write_once(
        self, token: bytes, target: Target, write: Callable[[], Awaitable[Record]]
    ) -> Written:
        if written := self.already_written(token, target):
            return written
        record = await write()
        self._remember(token, record.id, record.version)
        return Written(record.id, record.version)

    # Objects

    def put(
        self,
        token: bytes,
        target: Target,
        manifest_size: int,
        data_size: int,
        body: bytes,
        on_commit: OnCommit = None,
    ) -> Awaitable[Written]:
        """Write and commit a small object in one step."""
        put = self._parts.writes.put
        return self.write_once(
            token, target, partial(put, target, manifest_size, data_size, body, token, on_commit)
        )

    async def create(
        self, target: Target, manifest_size: int, data_size: int, *, zeroed: bool = False
    ) -> Record:
        """A draft, whose writable descriptor is then ``fds[0]``."""
        self._release_place()  # which the draft takes over in this same step
        create = self._parts.writes.create
        return self._own(*await create(target, manifest_size, data_size, zeroed=zeroed))

    async def create_copy(self, name: bytes, manifest_size: int, data_size: int) -> Record:
        """Likewise, for another machine's object. Its name is not one of this store's."""
        return self._own(*await self._parts.writes.reserve(name, manifest_size, data_size))

    def _own(self, draft: Record, fd: int) -> Record:
        self._drafts.add(draft)
        self.fds.append(fd)
        return draft

    async def seal(
        self, draft: Record, target: Target, token: bytes = NO_TOKEN, *, by_user: bool = False
    ) -> Record:
        """Commit a draft, or a copy of it; see ``Writes.seal``. It may be another session's."""
        self.close_fds()  # a file that is open for writing cannot be sealed
        self._drafts.add(draft)
        record = await self._parts.writes.seal(draft, target, token, by_user=by_user)
        self._drafts.discard(draft)
        return record

    async def seal_copy(self, draft: Record, oid: str, version: int) -> None:
        self.close_fds()
        await self._parts.writes.seal_copy(draft, oid, version)

    async def update(
        self,
        name: str,
        to: str | None = None,
        *,
        metadata: bytes | None = None,
        ttl: float | None = None,
        replace: bool = False,
        if_version: int | None = None,
        token: bytes = NO_TOKEN,
    ) -> Written:
        """A new version over the same bytes; see ``protocol.Update``. The metadata is JSON."""
        update, how = self._parts.links.update, (metadata, ttl, replace, if_version, token)
        return await self.write_once(token, Target(name), lambda: update(name, to, *how))

    async def link(
        self,
        target: Target,
        name: str,
        member: str | None = None,
        index: str | None = None,
        *,
        metadata: bytes = b"",
        option: str = "member=",
        token: bytes = NO_TOKEN,
    ) -> Written:
        """Link to the current version of a name, or to a member or a slice of it."""
        link, change = self._parts.links.link, Change(metadata, member, index, option=option)
        return await self.write_once(token, target, lambda: link(target, name, change, token))

    def abort(self, oid: str) -> None:
        if record := self._parts.ledger.records.get(oid):
            self._drafts.discard(record)
            self._parts.writes.abort(record)

    def delete(self, name: str, if_version: int | None = None, token: bytes = NO_TOKEN) -> None:
        if not self._parts.receipts.recall(token):
            self._parts.catalogue.delete(name, if_version, token)
        self._remember(token)

    async def lock(self, name: str, timeout: float | None) -> bool:
        """Wait to be the only one that loads a name. The lock ends with the session."""
        file_name(name)
        if locked := await self._parts.locks.acquire(name, timeout):
            self._locks.add(name)
        return locked

    def delete_channel(self, token: bytes, channel_id: str, subscription: str | None) -> None:
        if not self._parts.receipts.recall(token):
            self._parts.channels.delete(channel_id, subscription)
        self._remember(token)

    # Snapshots

    def capture(self, prefix: str) -> float:
        """Keep the names as they are, for ``next_captured``. Gives the time of that moment."""
        if self._capture:
            self._parts.captures.end(self._capture)
        self._capture = self._parts.captures.begin(prefix)
        return self._capture.taken

    def next_captured(self) -> list[Record] | None:
        return self._parts.captures.next(self._capture)

    def open_captured(self, oid: str) -> int | None:
        """Its descriptor is then ``fds[0]``. Gives the checksum of one that is on disk."""
        fd, checksum = self._parts.captures.open(self._capture, oid)
        self.fds.append(fd)
        return checksum

    async def reinstate_each(self, requests: list[Reinstate]) -> list[str]:
        """The ids of those before the first that fails or has a draft."""
        ids, pace = [], Pacer()
        with suppress(TensorlibError, OSError):
            for request in requests:
                if request.draft:
                    break
                ids.append((await self.reinstate(request)).id)
                await pace()
        return ids

    async def reinstate(self, r: Reinstate) -> Record:
        """A base is neither spilled nor freed until its links have come, or the session ends."""
        parts, given = self._parts, r.target
        target = Reinstated(given.name, given.replace, link=given.link)
        target.evictable, target.mutable = given.evictable, given.mutable
        target.former_name, target.version = r.name, r.version
        target.created, target.expires = r.created, r.expires
        if r.name:
            file_name(r.name)
        if r.draft:
            record = await self.seal(parts.writes.draft(r.draft), target)
        else:
            record = await parts.writes.put(target, r.manifest_size, r.data_size, r.body, NO_TOKEN)
        if r.links:
            self._bases[record] = parts.ledger.stand_in((record,)), r.links
        for base in [base for base in set(record.bases) if base in self._bases]:
            stand_in, links = self._bases.pop(base)
            if links > 1:
                self._bases[base] = stand_in, links - 1
            else:
                parts.reclaimer.let_go(stand_in)
        return record

    # Queues

    def set_maxsize(self, token: bytes, queue: str, maxsize: int) -> None:
        if not self._parts.receipts.recall(token):
            self._parts.queues.set_maxsize(queue, maxsize)
        self._remember(token)

    async def delete_queue(self, token: bytes, queue: str) -> None:
        if not self._parts.receipts.recall(token):
            await self._parts.queues.delete(queue)
        self._remember(token)

    async def keep_place(self, queue: str, timeout: float) -> None:
        """Wait for a place in a queue, for an item whose size is not known yet."""
        file_name(queue)
        await self._parts.queues.wait_for_place(queue, timeout)
        self._parts.queues.reserve_place(queue)
        self._place = queue

    def _release_place(self) -> None:
        if self._place is not None:
            self._parts.queues.release_place(self._place)
            self._place = None

    async def claim(self, queue: str, timeout: float, seconds: float) -> tuple[str, Record]:
        """The oldest item, and the id of a claim on it that outlives the session."""
        file_name(queue)
        claim, item, fd = await self._parts.queues.claim(queue, timeout, seconds)
        self.fds.append(fd)
        return claim, item

    def settle(self, claim: str, *, is_done: bool) -> None:
        self._parts.queues.settle(claim, is_done)

    async def take(
        self, token: bytes, queue: str, timeout: float | None, format: int, keep: bool
    ) -> None:
        """Remove the oldest item, whose descriptor is then ``fds[0]``.

        With ``keep`` the item is not freed until ``confirm`` or ``put_back``, or for a while.
        """
        file_name(queue)
        if item := self._taken(token):
            fd = self._parts.files.open_read(item.id)
        else:
            item, fd = await self._parts.queues.take(queue, token, timeout, format)
        self.fds.append(fd)
        self._remember(token, item.id, item.version, TAKEN)
        self._last_take = token, queue
        # Even without ``keep``, it must last until a hang-up with the reply unread is noticed.
        reclaimer = self._parts.reclaimer
        seconds = max(reclaimer.grace, _DELIVERY_SECONDS) if keep else _HANG_UP_SECONDS
        reclaimer.pin(item, token, seconds)
        self._unconfirmed = None if keep else item

    def _taken(self, token: bytes) -> Record | None:
        """The item that an earlier request took, unless it has been freed or put back."""
        done = self._parts.receipts.recall(token)
        item = self._parts.ledger.records.get(done[0]) if done else None
        is_item = item and item.version and not item.name and not item.flags & SHARED
        return item if item and is_item and item.state in ("shared", "linked", "retired") else None

    def confirm(self, token: bytes) -> None:
        if item := self._taken(token):
            self._parts.reclaimer.unpin(item, token)
            self._remember(token, item.id, item.version)  # so that a restart does not keep it

    def put_back(self, token: bytes, queue: str) -> None:
        file_name(queue)
        if item := self._taken(token):
            self._remember(token, outcome=UNDONE)
            self._parts.queues.put_back(queue, item)

    def reply_was_read(self) -> None:
        if self._last_take and self._unconfirmed:
            self._parts.reclaimer.unpin(self._unconfirmed, self._last_take[0])
        self._last_take = self._unconfirmed = None

    def reply_was_lost(self) -> None:
        """Put back the item that the last reply carried, if any."""
        if self._last_take:
            receipt = self._parts.receipts.by_token.get(self._last_take[0])
            if receipt and receipt.slot == self._slot:  # else another session has asked for it
                self.put_back(*self._last_take)
