"""The files of channels: making them, counting them and freeing them. See also messages.py."""

import asyncio
import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import FileIO

from sortedcontainers import SortedDict

from tensorlib._core import limits, ring
from tensorlib._core.directory import file_name
from tensorlib._core.errors import Damaged, InvalidInput, LimitExceeded, NotFound
from tensorlib._core.fill import write_all
from tensorlib._core.objectfile import NewerFormat
from tensorlib._core.protocol import Joined
from tensorlib._core.ring import ID, KIND, Kind, Ring
from tensorlib._core.text import quoted

from ..work import background
from . import channel_table as table
from .allocator import Allocator
from .lifecycle import Record
from .linux import bells, pages
from .linux.files import new_id
from .listings import names_after
from .pacing import Pacer
from .space import Space

log = logging.getLogger("tensorlib")

DEFAULT_DEPTH = 8
_IDLE_SECONDS = 3.0
_TIDY_SECONDS = 0.003  # of processor time, for each round of housekeeping
_MOST_TRIED = 64  # held files, before a new one is made


class Channel:
    def __init__(self, channel_id: str) -> None:
        self.id = channel_id
        self.name = ""
        self.ring: Ring | None = None  # None once it is deleted, when only held files stay
        self.files: dict[tuple[str, int], Record] = {}  # by what they are, and their number
        self.size = 0  # of those files
        self.created: float | None = None
        self.bells: set[int] = set()
        self.watcher = 0  # the id of the service's own lossy entry

    def begin(self, found: Ring) -> None:
        """The name is kept here too, as a member could overwrite the one in the ring."""
        self.name, self.created = found.text(ring.NAME), found.words[ring.CREATED] / 1e6 or None
        self.ring = None if found.words[ring.DELETED] else found

    def add(self, what: str, number: int, record: Record) -> None:
        self.files[what, number] = record
        self.size += record.size

    def pop(self, what: str, number: int) -> Record:
        self.size -= self.files[what, number].size
        return self.files.pop((what, number))


class Channels:
    """A file is made as a draft, and joins its channel by a rename. The ring comes last."""

    def __init__(self, space: Space, allocator: Allocator) -> None:
        self._space = space
        self._files = space.files
        self._folder = space.files.channels
        self._by_id: dict[str, Channel] = {}
        self._by_name: dict[str, Channel] = SortedDict()
        self._changing = asyncio.Lock()  # for making a channel or a named subscription
        self._sweeping = asyncio.Lock()
        self._allocator = allocator
        self._time_left = 0.0
        allocator.sweeps.append(self.make_room)
        self._recover()

    def _recover(self) -> None:
        for entry in os.scandir(self._folder):
            try:
                channel_id, what, text = entry.name.split(".")
                number = int(text, 16)
            except ValueError:
                continue
            channel = self._by_id.setdefault(channel_id, Channel(channel_id))
            if what == "bell":
                channel.bells.add(number)
            else:
                size = pages.file_size(entry.stat().st_size, False)
                record = Record(new_id(), size, size, "channel")
                channel.add(what, number, self._space.ledger.add(record))
        for channel in self._by_id.values():
            try:
                self._publish(channel)
            except NewerFormat:
                raise
            except (Damaged, FileNotFoundError) as error:
                log.error("a channel is dropped, as it is damaged or half made: %s", error)

    def _publish(self, channel: Channel) -> None:
        with self._open(channel, "ring") as file:
            found = Ring(channel.id, self._folder, file.fileno(), writable=True)
        if not found.words[ring.DELETED] and found.text(ring.NAME) in self._by_name:
            raise Damaged("it has the name of another")
        channel.begin(found)
        if channel.ring:
            self._by_name[channel.name] = channel

    def _open(self, channel: Channel, what: str, number: int = 0, write: bool = True) -> FileIO:
        flags = os.O_NOFOLLOW | (os.O_RDWR if write else os.O_RDONLY)
        name = ring.file_name(channel.id, what, number)
        return FileIO(os.open(name, flags, dir_fd=self._folder), "r+" if write else "r")

    def _held(self, channel: Channel, what: str, number: int = 0, write: bool = True) -> int:
        """A descriptor for a member, which holds the file for as long as it is mapped."""
        with self._open(channel, what, number, write) as file:
            ring.try_lock(file.fileno(), ring.SHARED)
            return os.dup(file.fileno())

    def _discard(self, channel: Channel, what: str, number: int = 0) -> None:
        self._files.discard(ring.file_name(channel.id, what, number), self._folder)

    def _discard_bell(self, channel: Channel, member: int) -> None:
        self._discard(channel, "bell", member)
        channel.bells.discard(member)

    async def _add(
        self, channel: Channel, what: str, number: int, size: int, first: bytes = b""
    ) -> None:
        record, fd = await self._allocator.allocate(size, zeroed=True)
        try:
            if what != "ring":
                self._live(channel.id)
            write_all(fd, first, 0)
            os.fchmod(fd, 0o644)
            name = ring.file_name(channel.id, what, number)
            os.rename(record.id, name, src_dir_fd=self._files.objects, dst_dir_fd=self._folder)
        except BaseException:
            self._space.free(record, fd)
            raise
        self._space.ledger.apply(record, "join")
        channel.add(what, number, record)
        self._by_id[channel.id] = channel
        os.close(fd)

    def _live(self, channel_id: str) -> tuple[Channel, Ring]:
        channel = self._by_id.get(channel_id)
        if channel is None or channel.ring is None:
            raise NotFound("the channel was deleted; open it again with Store.channel")
        return channel, channel.ring

    # Requests. Those that give descriptors add them to ``fds``, whose owner closes them.

    def find(self, name: str, depth: int | None) -> Joined:
        file_name(name)
        if name not in self._by_name:
            raise NotFound(
                f"no channel is named {quoted(name)}, and only a writer can make one; start the "
                "sender first"
            )
        channel, found = self._live(self._by_name[name].id)
        if depth not in (None, found.depth):
            raise InvalidInput(
                f"the channel {quoted(name)} has depth {found.depth}, not {depth}; leave the "
                "depth out, or delete the channel first"
            )
        return Joined(channel.id, found.depth)

    async def open(self, name: str, depth: int | None) -> Joined:
        file_name(name)
        if name not in self._by_name:
            async with self._changing:
                if name not in self._by_name:
                    await self._create(name, depth or DEFAULT_DEPTH)
        return self.find(name, depth)

    async def _create(self, name: str, depth: int) -> None:
        if len(self._by_name) >= limits.CHANNELS:
            raise LimitExceeded(f"the store has {limits.CHANNELS} channels; delete some")
        channel = Channel(new_id())
        await self._add(channel, "ring", 0, ring.ring_bytes(depth), Ring.first_bytes(name, depth))
        try:
            self._publish(channel)
        except BaseException:  # else the next start would find two of one name
            self._discard(channel, "ring")
            self._space.ledger.apply(channel.pop("ring", 0), "free")
            raise

    async def join(
        self, channel_id: str, kind: Kind, pid: int, write: bool, fds: list[int]
    ) -> Joined:
        """The descriptors are the member's bell and the ring."""
        await self.find_entry(channel_id, write)
        return self._join(channel_id, kind, pid, write, fds)

    def _join(self, channel_id: str, kind: Kind, pid: int, write: bool, fds: list[int]) -> Joined:
        channel, found = self._live(channel_id)
        member = table.free_id(found, not write)
        channel.bells.add(member)
        try:
            fds.append(bells.new_bell(ring.bell_address(self._folder, channel.id, member)))
            fds.append(self._held(channel, "ring", write=write))
        except BaseException:
            self._discard_bell(channel, member)
            raise
        start = table.enter(found, member, kind, max(pid, 1), not write)
        return Joined(channel.id, found.depth, member, start)

    async def find_entry(self, channel_id: str, write: bool = True) -> None:
        channel, found = self._live(channel_id)
        if table.free_number(found, not write) is None:
            await self._drop_ended(channel, Pacer())

    async def join_named(
        self, channel_id: str, name: str, max_attempts: int | None, pid: int, fds: list[int]
    ) -> Joined:
        """A third descriptor is that of the subscription's claims."""
        file_name(name)
        async with self._changing:
            await self.find_entry(channel_id)
            channel, found = self._live(channel_id)
            existing = table.find_named(found, name)
            entry = existing or await self._create_named(channel, found, name)
            named = found.words[entry + ID]
            if ("claims", named) not in channel.files:
                raise Damaged("the subscription was overwritten; remove it with unsubscribe")
            try:
                fds.append(self._held(channel, "claims", named))  # which keeps its entry from reuse
                joined = await self.join(channel_id, Kind.WORKER, pid, True, fds)
            except BaseException:
                if not existing:  # it would hold senders back, with no worker
                    found.words[entry + KIND] = Kind.LEFT
                raise
        fds.append(fds.pop(0))
        if max_attempts:
            found.words[found.block_of(entry) + ring.MAX_ATTEMPTS] = max_attempts
        joined.subscription = found.words[ring.entry_of(joined.member) + ring.BLOCK] = named
        return joined

    async def _create_named(self, channel: Channel, found: Ring, name: str) -> int:
        # Its entry is chosen only once the file is there, as other members join meanwhile.
        unused = int.from_bytes(os.urandom(7))  # less than any id
        await self._add(channel, "claims", unused, 8 * limits.CLAIMS * ring.SLOT_WORDS)
        named = table.free_id(found)
        old, new = (ring.file_name(channel.id, "claims", number) for number in (unused, named))
        os.rename(old, new, src_dir_fd=self._folder, dst_dir_fd=self._folder)
        channel.files["claims", named] = channel.files.pop(("claims", unused))
        table.enter_named(found, named, name)
        return ring.entry_of(named)

    async def message_file(self, channel_id: str, size: int, fds: list[int]) -> int:
        """The number of a file that nobody needs, or of a new one. Its descriptor holds it."""
        channel, found = self._live(channel_id)
        needed, pace, tried = found.needed_files(), Pacer(), 0
        for what, number in list(channel.files):
            await pace()
            record = channel.files.get((what, number))
            if what != "message" or not record or number in needed:
                continue
            if size <= record.size <= 2 * size:
                channel.files[what, number] = channel.files.pop((what, number))  # last, next time
                with suppress(FileNotFoundError), self._open(channel, what, number) as file:
                    if self._seize(channel, what, number, file) and file.seek(0, os.SEEK_END):
                        ring.try_lock(file.fileno(), ring.SHARED)
                        fds.append(os.dup(file.fileno()))
                        return number
                if (tried := tried + 1) == _MOST_TRIED:
                    break
        number = int.from_bytes(os.urandom(8)) | 1
        await self._add(channel, "message", number, size)
        fds.append(self._held(channel, "message", number))
        return number

    def delete(self, channel_id: str, subscription: str | None) -> None:
        """Delete a channel or one of its named subscriptions, if it is there."""
        channel = self._by_id.get(channel_id)
        if channel is None or (found := channel.ring) is None:
            return
        if subscription is None:
            found.words[ring.DELETED], channel.ring = 1, None
            del self._by_name[channel.name]
        elif (entry := table.find_named(found, subscription)) is not None:
            found.words[entry + KIND] = Kind.LEFT
        self.wake(found, ring.FOR_MESSAGE_BYTES, ring.FOR_ROOM_BYTES)

    def named(self, name: str) -> Channel | None:
        return self._by_name.get(name)

    def listing(self, prefix: str, after: str, count: int) -> list[Channel]:
        return [self._by_name[name] for name in names_after(self._by_name, prefix, after, count)]

    def every(self) -> list[Channel]:
        """All that have memory, deleted or not."""
        return [channel for channel in self._by_id.values() if channel.size]

    # For the service as a member

    def ring_of(self, channel_id: str) -> Ring:
        return self._live(channel_id)[1]

    def wake(self, found: Ring, *flags: int) -> None:
        ring.fence()
        for number in range(len(found.entries())):
            if any(found.bytes[at + number] for at in flags):
                member = found.words[ring.entry_of(number) + ID]
                bells.ring_bell(ring.bell_address(self._folder, found.id, member))

    @contextmanager
    def sender(self, channel_id: str) -> Iterator[tuple[Ring, int]]:
        """An entry for one step. Its bell shows other senders that its lock still counts."""
        (channel, found), fds, member = self._live(channel_id), list[int](), 0
        try:
            member = self._join(channel_id, Kind.SENDER, os.getpid(), True, fds).member
            yield found, member
        finally:
            if member:
                table.free(found, ring.entry_of(member))
                self._discard_bell(channel, member)
            for fd in fds:
                os.close(fd)

    def watch(self, channel_id: str) -> int:
        """Take a lossy entry, and give the number of the first message whose file is intact.

        It has no bell, so nobody counts it as a subscriber, and the next service frees it.
        """
        channel, found = self._live(channel_id)
        channel.watcher = table.free_id(found, True)
        start = table.enter(found, channel.watcher, Kind.LOSSY, os.getpid())
        return min(start, found.oldest_unread())

    def end_watch(self, channel_id: str) -> None:
        if channel := self._by_id.get(channel_id):
            channel.watcher = 0  # the next sweep frees its entry

    def hold_message(self, channel_id: str, number: int) -> FileIO | None:
        """None if the file is gone, or is being reused."""
        with suppress(FileNotFoundError), ExitStack() as held:
            file = self._open(self._live(channel_id)[0], "message", number, write=False)
            if ring.try_lock(held.enter_context(file).fileno(), ring.SHARED):
                held.pop_all()
                return file
        return None

    # Freeing

    def _seize(self, channel: Channel, what: str, number: int, file: FileIO) -> bool:
        """Lock a file, if nobody holds it. A sender may have named it until the lock was ours."""
        return ring.try_lock(file.fileno(), ring.EXCLUSIVE) and not (
            what == "message" and channel.ring and number in channel.ring.needed_files()
        )

    async def _drop_ended(self, channel: Channel, pace: Pacer) -> None:
        for entry in channel.ring.entries() if channel.ring else ():
            await pace()
            if (found := channel.ring) is None:
                break
            member, kind = found.words[entry + ID], found.words[entry + KIND]
            if kind in (Kind.FREE, Kind.NAMED) or ("claims", member) in channel.files:
                continue
            if member != channel.watcher and not found.has_bell(member):
                table.free(found, entry)
        for member in list(channel.bells):
            words, entry = channel.ring and channel.ring.words, ring.entry_of(member)
            if not words or words[entry + ID] != member or words[entry + KIND] == Kind.FREE:
                self._discard_bell(channel, member)
                await pace()

    def _spare(self, channel: Channel) -> list[tuple[str, int]]:
        """The files that the ring has no use for. Processes may still hold them."""
        if (found := channel.ring) is None:
            return list(channel.files)
        wanted = {("ring", 0), *(("message", number) for number in found.needed_files())}
        wanted.update(("claims", found.words[entry + ID]) for entry in found.of_kind(Kind.NAMED))
        return [key for key in channel.files if key not in wanted]

    async def make_room(self) -> None:
        """Free all the files that nobody needs."""
        pace = Pacer()
        for channel in list(self._by_id.values()):
            if len(channel.files) > 1 or not channel.ring:
                await self._sweep(channel, 0, pace)

    async def tidy(self) -> None:
        """Sweep the channels in turn. Sweeps that free no file are rationed, to keep the cost flat.

        Nothing waits for this. Members notice each other's end, and a full store sweeps at once.
        """
        pace, self._time_left = Pacer(), min(self._time_left, 0) + _TIDY_SECONDS
        for channel in list(self._by_id.values()):
            if self._time_left <= 0:
                break
            if channel.id in self._by_id:
                self._by_id[channel.id] = self._by_id.pop(channel.id)
                began, files = time.thread_time(), len(channel.files)
                await self._sweep(channel, _IDLE_SECONDS, pace)
                if len(channel.files) >= files:
                    # Other requests are served meanwhile, so the debt has a bound.
                    self._time_left -= min(time.thread_time() - began, 10 * _TIDY_SECONDS)

    async def _sweep(self, channel: Channel, idle: float, pace: Pacer) -> None:
        """Free the entries of members that have ended, and the files that nobody needs."""
        async with self._sweeping:
            await self._drop_ended(channel, pace)
            for what, number in self._spare(channel):
                await pace()
                await self._free(channel, what, number, idle if channel.ring else 0)
            if not (channel.files or channel.bells) and channel.id in self._by_id:
                del self._by_id[channel.id]
        await pace()

    async def _free(self, channel: Channel, what: str, number: int, idle: float) -> None:
        last = None
        with ExitStack() as stack, suppress(FileNotFoundError):  # removed by hand
            file = stack.enter_context(self._open(channel, what, number))
            last_use = int.from_bytes(os.pread(file.fileno(), 8, 0), "little")
            is_recent = what == "message" and abs(time.time() - last_use) < idle
            if is_recent or not self._seize(channel, what, number, file):
                return
            if what == "message":  # senders keep it mapped, and look at its size when they lock it
                await background.in_thread(file.truncate, 0)
            else:
                last = os.dup(file.fileno())
        self._discard(channel, what, number)
        self._space.ledger.apply(record := channel.pop(what, number), "free")
        if last is not None:
            self._space.close_last(last, record.size)
