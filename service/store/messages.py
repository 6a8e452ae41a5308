"""The service as a member of a channel, on behalf of clients that cannot map its ring.

docs/internals/channels.md gives the steps. Waiting is by polling, so that a request that waits
takes none of the channel's entries.
"""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from io import FileIO
from typing import NamedTuple, TypeVar

from tensorlib._core import limits, ring
from tensorlib._core.errors import Busy, Damaged, EndOfStream, LimitExceeded, QueueFull, StoreFull
from tensorlib._core.fill import write_all
from tensorlib._core.objectfile import PREFIX_SIZE, data_start, draft_sizes
from tensorlib._core.ring import FILE_HEADER_BYTES, HEAD, ID, INLINE_BYTES, Kind, Ring
from tensorlib._core.text import quoted

from ..work import background
from . import channel_table as table
from .channels import Channels

T = TypeVar("T")

WATCH_SECONDS = 30.0
_LOCK_SECONDS = 1.0
_TRIES = 32  # in one step, at what another process changes within microseconds


class Message(NamedTuple):
    """Its file has the layout of a message file, and is not reused while it is open or mapped."""

    number: int  # counted from 1
    file: FileIO
    data_size: int
    manifest_size: int
    manifest: bytes | None  # None if it follows the data in the file


class Messages:
    def __init__(self, channels: Channels) -> None:
        self._channels = channels
        self._waiting = 0
        # By channel: the first message that is kept for the service, and the end of that.
        self._watches: dict[str, tuple[int, asyncio.TimerHandle]] = {}

    async def _until(self, attempt: Callable[[], T | None], deadline: float) -> T | None:
        began = time.monotonic()
        while (result := attempt()) is None and (now := time.monotonic()) < deadline:
            if self._waiting >= limits.CHANNEL_WAITERS:
                raise Busy(f"{self._waiting} requests are waiting on channels already; try again")
            self._waiting += 1
            try:
                pause = min((now - began) / 8, 0.02) + 0.001 + 0.0002 * self._waiting
                await asyncio.sleep(min(pause, deadline - now))
            finally:
                self._waiting -= 1
        return result

    # Sending

    def _behind(self, channel: str) -> int | None:
        """The entry of a subscription that leaves no room for another message."""
        found = self._channels.ring_of(channel)
        if found.words[ring.FINISHED]:
            raise EndOfStream("the channel was finished; to send again, delete it first")
        if (head := found.words[HEAD]) >> 63:
            raise Damaged("the channel's ring was overwritten; delete the channel")
        ring.fence()
        for entry in found.of_kind(Kind.LOSSLESS, Kind.NAMED):
            is_named = found.words[entry + ring.KIND] == Kind.NAMED
            is_behind = found.words[entry + ring.CURSOR] + found.depth <= head
            if is_behind and (is_named or found.has_bell(found.words[entry + ID])):
                return entry
        return None

    async def wait_for_room(self, channel: str, deadline: float) -> None:
        """By the time that it returns, another sender may have taken the room."""
        has_room = await self._until(lambda: self._behind(channel) is None or None, deadline)
        if not has_room and (entry := self._behind(channel)) is not None:
            found = self._channels.ring_of(channel)
            who = f"the subscriber in process {found.words[entry + ring.PID]}"
            if found.words[entry + ring.KIND] == Kind.NAMED:
                who = f"the subscription {quoted(found.text(found.block_of(entry)))}"
            raise QueueFull(
                f"the channel {quoted(found.text(ring.NAME))} is full, as {who} is {found.depth} "
                "messages behind; give a longer wait=, or make it read faster"
            )

    async def _locked(self, channel: str, work: Callable[[Ring], bool]) -> bool:
        """Join, do some work under the senders' lock, and leave, all in one step."""

        def attempt() -> bool | None:
            with self._channels.sender(channel) as (found, member):
                for _ in range(_TRIES):
                    try:
                        if table.try_lock(found, member):
                            return work(found)
                    finally:
                        table.unlock(found, member)
            return None

        await self._channels.find_entry(channel)
        if (result := await self._until(attempt, time.monotonic() + _LOCK_SECONDS)) is None:
            raise Busy(
                "another process holds a lock of the channel and does not let go; if it is "
                "stopped, continue or kill it"
            )
        return result

    async def send(self, channel: str, draft: int, deadline: float) -> int:
        """Copy what a draft holds into a channel. Gives the message's number, counted from 1."""
        name_size, manifest_size, size = draft_sizes(draft, os.fstat(draft).st_size)
        data = data_start(name_size, manifest_size), size
        manifest = PREFIX_SIZE + name_size, manifest_size
        in_slot, in_file, file, number = [data, manifest], [], 0, 0
        if size + manifest_size > INLINE_BYTES:
            in_slot, in_file = in_slot[1:], in_slot[:1]
        if manifest_size > INLINE_BYTES:
            in_slot, in_file = [], [data, manifest]
        body = b"".join(os.pread(draft, count, start) for start, count in in_slot)

        def write(found: Ring) -> bool:
            nonlocal number
            if self._behind(channel) is None:
                number = _write(found, (file, size, manifest_size), body)
            return bool(number)

        with ExitStack() as held:
            if in_file:
                await self.wait_for_room(channel, deadline)
                with suppress(LimitExceeded):
                    await self._watch(channel)  # so that it can be read back
                file, fd = await self._file(channel, sum(count for _, count in in_file), held)
                await background.in_thread(_fill, fd, draft, in_file)
            while not await self._locked(channel, write):
                await self.wait_for_room(channel, deadline)
        self._channels.wake(self._channels.ring_of(channel), ring.FOR_MESSAGE_BYTES)
        return number

    async def _file(self, channel: str, size: int, held: ExitStack) -> tuple[int, int]:
        size = ring.rounded(FILE_HEADER_BYTES + size)
        fds: list[int] = []
        while True:
            try:
                number = await self._channels.message_file(channel, size, fds)
            except StoreFull:
                if not await self._locked(channel, Ring.drop_oldest):
                    raise
            else:
                return number, held.enter_context(FileIO(fds[0])).fileno()

    async def finish(self, channel: str) -> None:
        def mark(found: Ring) -> bool:
            found.words[ring.FINISHED] = 1
            return True

        await self._locked(channel, mark)
        found = self._channels.ring_of(channel)
        self._channels.wake(found, ring.FOR_MESSAGE_BYTES, ring.FOR_ROOM_BYTES)

    # Reading

    async def _watch(self, channel: str) -> None:
        """Be a lossy subscriber for a while. Without one, a message's file may be written over as
        soon as it has been received, though its slot still names it."""
        if channel not in self._watches:
            await self._channels.find_entry(channel, False)
        self._renew(channel)

    def _renew(self, channel: str) -> int:
        if channel in self._watches:
            first, timer = self._watches[channel]
            timer.cancel()
        else:
            first = self._channels.watch(channel)
        timer = asyncio.get_running_loop().call_later(WATCH_SECONDS, self._end_watch, channel)
        self._watches[channel] = first, timer
        return first

    def _end_watch(self, channel: str) -> None:
        del self._watches[channel]
        self._channels.end_watch(channel)

    async def newest(self, channel: str, seen: int, deadline: float) -> Message | None:
        """The last message, unless its number is ``seen``. The caller closes its file."""
        await self._watch(channel)
        return await self._until(partial(self._newest, channel, seen), deadline)

    def _newest(self, channel: str, seen: int) -> Message | None:
        found = self._channels.ring_of(channel)
        words, first = found.words, self._renew(channel)
        is_finished = words[ring.FINISHED]
        for _ in range(_TRIES):
            ring.fence()
            if (head := words[HEAD]) in (0, seen):
                break
            ring.fence()
            if words[slot := found.slot_of(head - 1)] != head:
                continue
            ring.fence()
            file, size, manifest_size = words[
                slot + ring.FILE : slot + ring.MANIFEST_SIZE + 1
            ].tolist()
            if file and head <= first and words[slot] == head:
                break
            with ExitStack() as held:
                message = self._read(found, head, file, size, manifest_size)
                if message:
                    held.enter_context(message.file)
                ring.fence()
                if message and words[slot] == head:
                    held.pop_all()
                    return message
        if is_finished:
            raise EndOfStream("the channel was finished, and has no further message to read")
        return None

    def _read(
        self, found: Ring, head: int, file: int, size: int, manifest_size: int
    ) -> Message | None:
        """The slot may be changing, so nothing that is read here counts until it is checked."""
        body = found.bytes[8 * found.slot_of(head - 1) + ring.SLOT_HEADER_BYTES :][:INLINE_BYTES]
        if file:
            manifest = body[:manifest_size].tobytes() if manifest_size <= INLINE_BYTES else None
            opened = self._channels.hold_message(found.id, file)
            return Message(head, opened, size, manifest_size, manifest) if opened else None
        with ExitStack() as held:
            copy = held.enter_context(FileIO(os.memfd_create("tensorlib-message")))
            write_all(copy.fileno(), bytes(FILE_HEADER_BYTES) + body[:size], 0)
            held.pop_all()
        return Message(head, copy, size, manifest_size, body[size:][:manifest_size].tobytes())


def _write(found: Ring, fields: tuple[int, int, int], body: bytes) -> int:
    words, head = found.words, found.words[HEAD]
    words[slot := found.slot_of(head)] = 0  # first, for a lossy subscriber that is reading it
    ring.fence()
    words[slot + ring.FILE], words[slot + ring.DATA_SIZE], words[slot + ring.MANIFEST_SIZE] = fields
    found.bytes[8 * slot + ring.SLOT_HEADER_BYTES :][: len(body)] = body
    ring.fence()
    words[slot] = head + 1
    ring.fence()
    words[HEAD] = head + 1
    return head + 1


def _fill(fd: int, source: int, spans: list[tuple[int, int]]) -> None:
    os.pwrite(fd, int(time.time()).to_bytes(8, "little"), 0)
    os.lseek(fd, FILE_HEADER_BYTES, os.SEEK_SET)
    for start, count in spans:
        end = start + count
        while start < end:
            if not (sent := os.sendfile(fd, source, start, end - start)):
                raise Damaged("the upload's file was cut short; send it again")
            start += sent
