"""The receiving ends of a channel: a lone subscriber, and a worker of a named subscription."""

import os
import time
from collections import deque
from typing import Any, NamedTuple

from ..._core import limits, protocol, ring
from ..._core.dtype import NUMPY_AXES
from ..._core.errors import AccessDenied, Damaged, EndOfStream, NotFound
from ..._core.native import native
from ..._core.ring import HEAD, IS_ORDERED, Area, Kind
from ..connection import Link
from ..opening import of_kind
from .member import Locked, Member
from .messages import Form, blank_message, damaged, form_of, open_message, read_slot

_PROBE_SECONDS = 0.05
_LOOKS = 32
_STAYS = "it stays in the channel, so "


class Receiver(Member):
    def __init__(self, link: Link, request: protocol.Join | protocol.Listen) -> None:
        self.unread: deque[Any] = deque()  # taken for a batch that was interrupted
        self._packed = b""  # the last manifest
        self._usual: Form | None = None  # its form, if it is of a small tensor and came twice
        self._copy_on_write = link.directory.copy_on_write
        super().__init__(link, request, ring.FOR_MESSAGE_BYTES)

    def take(self, newest: bool, kind: object, is_last: bool = False) -> Any:
        """The next message, or None. After any error but `Damaged` it is still the next."""
        raise NotImplementedError

    def _take_unread(self, kind: object) -> Any:
        _ = True in self.acquiring
        try:
            if not self.unread:
                return None
            of_kind(self.unread[0], kind, _STAYS)
            return self.unread.popleft()
        finally:
            self.mutex.release()

    def _read(self, area: Area, slot: int, number: int) -> Any:
        """None if the slot does not have that message, from before the read until after it."""
        words = area.words
        if not IS_ORDERED:
            ring.fence()
        if words[slot] != number + 1:
            return None
        try:
            packed, memory = read_slot(self, area, slot)
        except (Damaged, Locked):
            self.check()
            if words[slot] != number + 1:
                return None
            raise
        if not IS_ORDERED:
            ring.fence()
        if words[slot] != number + 1:
            return None
        message = open_message(packed, memory, self._copy_on_write)
        if not native and IS_ORDERED:
            is_repeat = packed == self._packed and not words[slot + ring.FILE]
            form = form_of(packed, len(memory)) if is_repeat else None
            is_array = form and form.tensor and len(form.tensor[4]) <= NUMPY_AXES
            self._usual, self._packed = form if is_array else None, packed
        return message

    def _taken(self) -> None:
        if self.is_writer:
            self.wake(ring.FOR_ROOM_BYTES)
        if self.must_ring:
            self.must_ring = False
            self.ring_bell(self.id)


def _end() -> EndOfStream:
    return EndOfStream("the channel was finished, and all of its messages have been received")


def _overwritten() -> Damaged:
    return damaged("something other than a sender wrote to the ring")


class Subscriber(Receiver):
    def __init__(self, link: Link, channel: str, lossy: bool) -> None:
        self.lossy, pid = lossy, os.getpid()
        try:
            super().__init__(link, protocol.Join(channel, "lossy" if lossy else "lossless", pid))
        except AccessDenied:
            if not lossy:
                raise AccessDenied(
                    "a subscriber that can hold senders back must be in the service's "
                    "--write-group; subscribe with lossy=True"
                ) from None
            super().__init__(link, protocol.Listen(channel, pid))
        self.reports = lossy and self.is_writer
        if self.reports:
            self._report()
            ring.fence()
            self.words[self.entry + ring.REPORTER] = self.id

    def _report(self) -> None:
        """Let the inventory see how far a lossy subscriber has come. No member reads this."""
        self.words[self.entry + ring.POSITION] = self._next
        self.words[self.entry + ring.MISSED] = self.missed % 2**64

    def _entered(self, joined: protocol.Joined, fds: list[int]) -> None:
        self._next = joined.start

    if not native:

        def take_now(self, newest: bool, may_wait: bool) -> Any:
            """Make the next message while it is on its way, in the hope that it is as usual."""
            words, number = self.words, self._next
            if not (form := self._usual) or newest or (words[HEAD] == number and not may_wait):
                return None
            message, target = blank_message(form, self._copy_on_write)
            slot, packed = ring.SLOTS + number % self._depth * ring.SLOT_WORDS, form.header.manifest
            start = 8 * slot + ring.SLOT_HEADER_BYTES
            data = self._bytes[start : (end := start + len(target))]
            manifest = self._bytes[end : end + len(packed)]
            header = words[slot : slot + ring.ATTEMPTS]
            usual = [number + 1, 0, len(target), len(packed)]
            for _ in range(0 if self._spins_to_skip else _LOOKS):
                if words[HEAD] != number:
                    break
                os.sched_yield()
            _ = True in self.acquiring
            try:
                if words[HEAD] == number or self._next != number or header.tolist() != usual:
                    return None
                target[:] = data
                if manifest.tobytes() != packed or words[slot] != number + 1:
                    return None
                if self.unread or words[ring.DELETED] or not self.is_open:
                    return None
                self._next = number + 1
                if not self.lossy:
                    words[self.entry + ring.CURSOR] = number + 1
                elif self.reports:
                    words[self.entry + ring.POSITION] = number + 1
            finally:
                self.mutex.release()
            self._taken()
            return message

    def take(self, newest: bool, kind: object, is_last: bool = False) -> Any:
        if native and kind is None and (message := self.take_now(newest, False)) is not None:
            return message
        words = self.words
        if self.unread and not newest:
            return self._take_unread(kind)
        if words[HEAD] == self._next and not self.unread:
            self.check()
            if words[ring.FINISHED]:
                ring.fence()
                if words[HEAD] == self._next:
                    raise _end()
            return None
        _ = True in self.acquiring
        try:
            if words[ring.DELETED] or not self.is_open:
                self.check()
            try:
                message = self._next_kept(newest, kind) if self.lossy else self._next_of_all(kind)
            finally:
                if self.reports:
                    self._report()
        finally:
            self.mutex.release()  # the fence before the look for sleepers
        self._taken()
        return message

    def _next_of_all(self, kind: object) -> Any:
        words, number, depth = self.words, self._next, self.ring.depth
        if (head := words[HEAD]) == number:
            return None
        try:
            slot = ring.SLOTS + number % depth * ring.SLOT_WORDS
            if (message := self._read(self.ring, slot, number)) is None:
                self.check()  # once the channel is deleted, this subscriber holds nobody back
                raise _overwritten()
        except Damaged:
            self._next = words[self.entry + ring.CURSOR] = min(max(number + 1, head - depth), head)
            raise
        if kind is not None:
            of_kind(message, kind, _STAYS)
        self._next = words[self.entry + ring.CURSOR] = number + 1
        return message

    def _next_kept(self, newest: bool, kind: object) -> Any:
        table = self.ring
        while (head := self.words[HEAD]) != self._next:
            if head < self._next or head >> 63:
                self._next = head
                raise _overwritten()
            number = max(self._next, head - (1 if newest else table.depth))
            self.missed = (self.missed + number - self._next) % 2**63  # C keeps it in a word
            self._next = number
            try:
                message = self._read(table, table.slot_of(number), number)
            except Damaged:
                self._next += 1
                raise
            if message is not None:
                of_kind(message, kind, _STAYS)
            self._next += 1
            if message is not None:
                self.missed += len(self.unread) * newest
                self.unread = deque() if newest else self.unread
                return message
            self.missed += 1
        if not (newest and self.unread):
            return None
        of_kind(message := self.unread[-1], kind, _STAYS)
        self.missed, self.unread = self.missed + len(self.unread) - 1, deque()
        return message


class Claimed(NamedTuple):
    message: Any
    place: int  # in the table of claims
    is_again: bool


class Worker(Receiver):
    """The workers of one subscription share its cursor and its claims, under one lock."""

    def __init__(self, link: Link, channel: str, name: str, max_attempts: int | None) -> None:
        super().__init__(link, protocol.Join(channel, "worker", os.getpid(), name, max_attempts))
        self._cursor = ring.entry_of(self._named) + ring.CURSOR
        self._block = block = self.ring.block_of(ring.entry_of(self._named))
        self.lock = ring.FIRST_BLOCK_LOCK + (block - ring.BLOCKS) // ring.BLOCK_WORDS
        self._owners = self.words[block + ring.OWNERS : block + ring.PINS]
        self._ended = {ring.RETURNED}
        self._next_probe = 0.0

    def _entered(self, joined: protocol.Joined, fds: list[int]) -> None:
        self._named = joined.subscription
        self._claims = Area(fds[2], 8 * limits.CLAIMS * ring.SLOT_WORDS, writable=True)

    @property
    def dropped(self) -> int:
        return self.words[self._block + ring.DROPPED]

    def check(self) -> None:
        super().check()
        if self.words[ring.entry_of(self._named) + ring.KIND] != Kind.NAMED:
            raise NotFound("the subscription was removed with unsubscribe; subscribe again")

    def take(self, newest: bool, kind: object, is_last: bool = False) -> Any:
        if self.unread:
            return self._take_unread(kind)
        found = self._next(None, True, kind, is_last)
        return None if found is None else found.message

    def claim(
        self, held: list[Claimed], may_repeat: bool, kind: object, is_last: bool = False
    ) -> Claimed | None:
        """The claim joins `held` as it is made, so that no interruption can mislay it."""
        return self._next(held, may_repeat, kind, is_last)

    def _next(
        self, held: list[Claimed] | None, may_repeat: bool, kind: object, is_last: bool
    ) -> Claimed | None:
        words, is_finished = self.words, self.words[ring.FINISHED]
        self.check()
        if not IS_ORDERED:
            ring.fence()
        is_drained = words[self._cursor] == words[HEAD]
        if not IS_ORDERED:
            ring.fence()
        others = set(self._owners) - {0, self.id}  # after the cursor, which moves after a claim
        has_repeats = may_repeat and others and self._any_ended(others, is_last)
        if is_drained and not has_repeats:
            if is_finished and not others:
                raise _end()
            return None
        found = self.locked(self._repeat if has_repeats else self._fresh, held, kind)
        if found:
            self._taken()
        elif has_repeats:  # they were dropped, which may have been all that the end waited for
            return self._next(held, may_repeat, kind, is_last)
        return found

    def _any_ended(self, owners: set[int], is_last: bool) -> bool:
        if is_last or time.monotonic() >= self._next_probe:
            self._next_probe = time.monotonic() + _PROBE_SECONDS
            self._ended = {ring.RETURNED, *(o for o in owners if not self.ring.is_alive(o))}
        return not self._ended.isdisjoint(owners)

    def _checked(self, area: Area, slot: int, number: int, kind: object) -> Any:
        message = self._read(area, slot, number)
        self.check()  # once the subscription is removed, nothing keeps senders from its messages
        if message is None:
            raise _overwritten()
        return of_kind(message, kind, _STAYS)

    def _repeat(self, held: list[Claimed] | None, kind: object) -> Claimed | None:
        self.check()
        owners, claims, words = self._owners, self._claims.words, self.words
        places = [place for place, owner in enumerate(owners) if owner in self._ended]
        for place in sorted(places, key=lambda place: claims[place * ring.SLOT_WORDS]):
            slot = place * ring.SLOT_WORDS
            if claims[slot + ring.ATTEMPTS] >= words[self._block + ring.MAX_ATTEMPTS]:
                owners[place] = 0
                words[self._block + ring.DROPPED] = (words[self._block + ring.DROPPED] + 1) % 2**64
                continue
            try:
                message = self._checked(self._claims, slot, claims[slot] - 1, kind)
            except Damaged:
                owners[place] = 0
                raise
            found = Claimed(message, place, True)
            claims[slot + ring.ATTEMPTS] += 1
            owners[place] = 0 if held is None else self.id
            if held is not None:
                held.append(found)
            return found
        return self._fresh(held, kind)

    def _fresh(self, held: list[Claimed] | None, kind: object) -> Claimed | None:
        words, table = self.words, self.ring
        owners = [0] if held is None else self._owners.tolist()
        number, head = words[self._cursor], words[HEAD]
        if number == head or 0 not in owners:
            return None
        slot, place = table.slot_of(number), owners.index(0)
        try:
            found = Claimed(self._checked(table, slot, number, kind), place, False)
        except Damaged:
            words[self._cursor] = min(max(number + 1, head - table.depth), head)
            raise
        if held is not None:
            # In this order, a worker that dies at any point leaves the message somewhere.
            size = 8 * ring.SLOT_WORDS
            self._claims.bytes[size * place :][:size] = table.bytes[8 * slot :][:size]
            self._claims.words[place * ring.SLOT_WORDS + ring.ATTEMPTS] = 1
            words[self._block + ring.PINS + place] = words[slot + ring.FILE]
            ring.fence()
            self._owners[place] = self.id
            held.append(found)
            ring.fence()
        words[self._cursor] = number + 1
        return found

    def settle(self, held: list[Claimed], is_done: bool, was_tried: bool = True) -> None:
        """Empty `held`. After `close`, or in a forked child, its claims are no longer ours.

        It takes no lock, as the garbage collector may call it. Python changes threads only at a
        call or a loop, so `close` cannot come between the test and the write.
        """
        was_full, owner = 0 not in self._owners, 0 if is_done else ring.RETURNED
        while held and self.is_open:
            place = held[-1].place
            attempts = place * ring.SLOT_WORDS + ring.ATTEMPTS
            if not was_tried and self._claims.words[attempts]:
                self._claims.words[attempts] -= 1
            self._owners[place] = owner
            del held[-1]
        held.clear()
        if self.is_open and (was_full or not is_done or self.words[ring.FINISHED]):
            self.wake(ring.FOR_MESSAGE_BYTES)
