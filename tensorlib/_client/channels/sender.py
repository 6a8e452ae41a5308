"""The sending end of a channel."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np

from ..._core import mapping, protocol, ring
from ..._core.control import Connection, fork_lock
from ..._core.dtype import Array
from ..._core.errors import (
    Damaged,
    EndOfStream,
    LimitExceeded,
    QueueFull,
    ServiceUnavailable,
    StoreFull,
)
from ..._core.fill import BYTES_PER_THREAD, fill_mapped
from ..._core.native import native
from ..._core.payload import Payload
from ..._core.ring import (
    DELETED,
    FILE_HEADER_BYTES,
    FINISHED,
    FOR_MESSAGE_BYTES,
    HEAD,
    INLINE_BYTES,
    IS_ORDERED,
    SENDERS_LOCK,
    SLOT_WORDS,
    SLOTS,
    Kind,
)
from ..._core.text import quoted
from ..connection import Link
from .member import Member, Steps, unshared
from .messages import encode, plain_slot

_PROBE_SECONDS = 0.02
_SPARE_FILES = 8
_MOST_FILES = 256  # each takes a descriptor, and many processes may have only 1,024


class MessageFile:
    """A file that a sender keeps open. While it has a lock on it, nobody else reuses it."""

    __slots__ = ("__dict__", "__weakref__", "fd", "number", "size")  # C reads the last three

    def __init__(self, number: int, fd: int) -> None:
        self.number, self.fd = number, fd
        self.size = os.fstat(fd).st_size
        self._mapping: mapping.Mapping | None = None
        unshared.add(self)

    @cached_property
    def memory(self) -> Array:
        with fork_lock:
            self._mapping = mapping.Mapping(self.fd, self.size, shared=True)
        return self._mapping.array(writable=True)

    def drop(self) -> None:
        if self._mapping:
            with suppress(LimitExceeded):  # the rest must be dropped all the same
                mapping.blank(self._mapping.address, self.size)
        self.__del__()

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        fd, self.fd = getattr(self, "fd", -1), -1
        if fd >= 0:
            close(fd)


class Sender(Member):
    def __init__(self, link: Link, channel: str) -> None:
        super().__init__(link, protocol.Join(channel, "sender", os.getpid()), ring.FOR_ROOM_BYTES)
        self._limit = 0  # there is room for every message with a lower number
        self._ended: set[int] = set()
        self._next_probe = 0.0
        self._files: list[MessageFile] = []  # those with no lock, the last used at the end
        self._alone = bytes(SENDERS_LOCK * (n == self._number) for n in range(len(self._locks)))

    def check(self) -> None:
        super().check()
        if self.words[ring.FINISHED]:
            raise EndOfStream("the channel was finished; to send again, delete it and open it anew")

    def has_room(self, is_last: bool = False) -> bool | None:
        self.check()
        table, head = self.ring, self.words[HEAD]
        if head >> 63:
            raise Damaged("the channel's ring was overwritten; delete the channel")
        if head >= self._limit:
            self._limit = table.oldest_unread(self._ended) + table.depth
        if head >= self._limit and (is_last or time.monotonic() >= self._next_probe):
            self._next_probe = time.monotonic() + _PROBE_SECONDS
            members = [self.words[entry + ring.ID] for entry in table.of_kind(Kind.LOSSLESS)]
            self._ended = {member for member in members if not table.has_bell(member)}
            self._limit = table.oldest_unread(self._ended) + table.depth
        return head < self._limit or None

    def commit(
        self, file: int, data_size: int, data: bytes, manifest: bytes, is_last: bool = False
    ) -> bool | None:
        """Put a message into the next slot, if there is room. Advancing the head sends it."""
        if file and self.commit_now(file, data_size, manifest):
            return True
        if self.words[HEAD] >= self._limit and not self.has_room(is_last):
            return None
        if not self.locked(self._write, file, data_size, data, manifest, is_last):
            return None
        self.wake(ring.FOR_MESSAGE_BYTES)
        return True

    def _write(self, file: int, size: int, data: bytes, manifest: bytes, is_last: bool) -> bool:
        words, table = self.words, self.ring
        head = words[HEAD]
        is_over = words[ring.FINISHED] or words[ring.DELETED] or not self.is_open
        if (head >= self._limit or is_over) and not self.has_room(is_last):
            return False
        slot = ring.SLOTS + head % table.depth * ring.SLOT_WORDS
        words[slot] = 0  # first, for a lossy subscriber that is reading it
        if not IS_ORDERED:
            ring.fence()
        words[slot + ring.FILE] = file
        words[slot + ring.DATA_SIZE] = size
        words[slot + ring.MANIFEST_SIZE] = len(manifest)
        start = 8 * slot + ring.SLOT_HEADER_BYTES
        table.bytes[start : (end := start + len(data))] = data
        if len(manifest) <= INLINE_BYTES:
            table.bytes[end : end + len(manifest)] = manifest
        words[slot] = head + 1
        if not IS_ORDERED:
            ring.fence()
        words[HEAD] = head + 1
        return True

    if not native:

        def send_now(self, value: Any, metadata: Any) -> Any:
            """`commit`, `locked` and `_write` in one, for a small array with no rival in sight."""
            if metadata is not None or type(value) is not np.ndarray or self.mutex.locked():
                return False
            if not (plain := plain_slot(value.dtype, value.shape, value.flags.fnc)):
                return False
            size, before, after = plain
            words, locks = self.words, self._locks
            _ = True in self.acquiring
            try:
                if not self.is_open:
                    return False
                try:
                    locks[self._number] = SENDERS_LOCK
                    threading.Lock().acquire()
                    if locks.tobytes() != self._alone or words[FINISHED] or words[DELETED]:
                        return False
                    if (head := words[HEAD]) >= self._limit or head >> 63:
                        return False
                    slot = SLOTS + head % self._depth * SLOT_WORDS
                    words[slot] = 0
                    start = 8 * slot + 8
                    self._bytes[start : start + size] = b"".join(
                        (before, value.tobytes("A"), after)
                    )
                    words[slot] = words[HEAD] = head + 1
                finally:
                    locks[self._number] = 0
            finally:
                self.mutex.release()
            self.wake(FOR_MESSAGE_BYTES)
            if head + 1 >= self._limit:  # now, while no message waits for it
                self._limit = self.ring.oldest_unread(self._ended) + self._depth
            return True

    def succeed(self, attempt: Callable[[bool], bool | None], deadline: float) -> Steps[None]:
        if not (yield from self.until(attempt, deadline)):
            raise self._full()

    def _full(self) -> QueueFull:
        table, words = self.ring, self.words
        waiting = table.of_kind(Kind.LOSSLESS, Kind.NAMED)
        alive = (entry for entry in waiting if words[entry + ring.ID] not in self._ended)
        entry = min(alive, key=lambda entry: words[entry + ring.CURSOR], default=None)
        if entry is None:
            who, remedy = "a subscriber that has just left", "try again"
        elif words[entry + ring.KIND] == Kind.NAMED:
            who = f"the subscription {quoted(table.text(table.block_of(entry)))}"
            remedy = "give it more workers, or remove it with unsubscribe"
        else:
            who = f"the subscriber in process {words[entry + ring.PID]}"
            remedy = "make it read faster, or let it subscribe with lossy=True"
        return QueueFull(
            f"the channel {quoted(table.text(ring.NAME))} is full, as {who} is {table.depth} "
            f"messages behind; {remedy}"
        )

    def finish(self, is_last: bool) -> bool:
        Member.check(self)
        # Under the lock, so that no message comes after it.
        self.locked(self.words.__setitem__, ring.FINISHED, 1)
        self.wake(ring.FOR_MESSAGE_BYTES)
        self.wake(ring.FOR_ROOM_BYTES)
        return True

    def send(self, value: Any, metadata: Any, deadline: float) -> Steps[None]:
        if result := self.send_now(value, metadata):
            if result is not True:
                yield from self.send_file(deadline, *result)
        elif isinstance(encoded := encode(value, metadata), Payload):
            yield from self.send_large(encoded, deadline)
        else:
            yield from self.succeed(partial(self.commit, 0, *encoded), deadline)

    # Large messages

    def send_large(self, payload: Payload, deadline: float) -> Steps[None]:
        manifest, end = payload.manifest, FILE_HEADER_BYTES + payload.data_size
        beside = manifest if len(manifest) > INLINE_BYTES else b""
        file = yield from self.take_file(end + len(beside), deadline)
        # If this is interrupted the file is dropped, as a thread may still be copying into it.
        fill_mapped(file.fd, file.memory, FILE_HEADER_BYTES, payload)
        file.memory.data[end : end + len(beside)] = beside
        yield from self.send_file(deadline, file, payload.data_size, manifest)

    def send_file(
        self, deadline: float, file: MessageFile, data_size: int, manifest: bytes
    ) -> Steps[None]:
        try:
            commit = partial(self.commit, file.number, data_size, b"", manifest)
            yield from self.succeed(commit, deadline)
        finally:
            self.give_back(file)

    def take_file(self, size: int, deadline: float) -> Steps[MessageFile]:
        """It waits for room first, as the message that makes room may free a file too."""
        if not self.has_room():
            yield from self.succeed(self.has_room, deadline)
        size = ring.rounded(size)
        give_up = min(deadline, time.monotonic() + self.link.timeout)
        while (file := self._reuse(size)) is None:
            try:
                file = yield partial(self._ask_for_file, size)
                break
            except ServiceUnavailable:  # a subscriber may let go of a file meanwhile
                if time.monotonic() >= give_up:
                    raise
                yield partial(time.sleep, 0.005)
            except StoreFull:
                drop = partial(self.locked, lambda _: self.ring.drop_oldest(self._ended))
                if not (yield from self.until(drop, deadline)):
                    raise
        os.pwrite(file.fd, int(time.time()).to_bytes(8, "little"), 0)
        return file

    def _reuse(self, size: int) -> MessageFile | None:
        fitting = [file for file in self._files if size <= file.size <= 2 * size]
        needed = self.ring.needed_files() if fitting else set()
        for file in reversed(fitting):
            if file.number in needed:
                continue
            try:
                self._files.remove(file)
            except ValueError:  # another thread has it
                continue
            try:
                if self._seize(file):
                    return file
            except BaseException:  # a traceback may keep the file, and subscribers out of it
                ring.try_lock(file.fd, ring.UNLOCK)
                raise
        return None

    def _seize(self, file: MessageFile) -> bool:
        if not ring.try_lock(file.fd, ring.EXCLUSIVE):
            self._files.insert(0, file)
        elif os.fstat(file.fd).st_size != file.size:  # the service has freed it
            ring.try_lock(file.fd, ring.UNLOCK)
        elif file.number in self.ring.needed_files():  # another sender has just sent it
            self.give_back(file)
        else:
            return ring.try_lock(file.fd, ring.SHARED)  # which lets subscribers in once it is sent
        return False

    def _ask_for_file(self, size: int) -> MessageFile:
        now = time.monotonic()

        def exchange(connection: Connection) -> MessageFile:
            number = connection.call(protocol.MessageFile(self.ring.id, size), deadline=now)
            with fork_lock:
                connection.fd()
                return MessageFile(number, connection.fds.pop())

        return self.link.run(exchange, now, grace=0)

    def give_back(self, file: MessageFile) -> None:
        if file.fd >= 0:
            ring.try_lock(file.fd, ring.UNLOCK)
            self._files.append(file)
            del self._files[: -min(self.ring.depth + _SPARE_FILES, _MOST_FILES)]


if native:
    native.know_files(MessageFile, 2 * BYTES_PER_THREAD)
