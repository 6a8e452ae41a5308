"""A channel's ring file, which its members and the service share. See docs/internals/channels.md.

Every field is an aligned 64-bit word, which one instruction reads or writes. Positions here count
words, unless their name says bytes.
"""

import errno
import fcntl
import os
import platform
import socket
import struct
import threading
import time
from collections.abc import Container, Iterator
from contextlib import closing
from enum import IntEnum

from . import limits
from .errors import Damaged
from .mapping import Mapping
from .objectfile import NewerFormat

MAGIC = int.from_bytes(b"\x89TLRNG\r\n", "little")
FORMAT = 1
FOLDER = "channels"

# The header. HEAD counts the messages that were ever sent, and has a cache line to itself.
_MAGIC, _FORMAT, _DEPTH, ENTRIES_USED, FINISHED, DELETED, HEAD = 0, 1, 2, 3, 4, 5, 8
CREATED = 6  # in microseconds of Unix time, or 0
NAME = 16

# A byte for each entry: whether it sleeps until there is a message, or until there is room.
FOR_MESSAGE_BYTES, FOR_ROOM_BYTES = 512, 768
ASLEEP = 1
ALWAYS = 2  # of a subscriber that cannot write to the ring

# A byte for each entry: the lock that it has or is trying for, or 0.
LOCKS_BYTES = 1024
SENDERS_LOCK, FIRST_BLOCK_LOCK = 1, 2

# An entry for each member and each named subscription.
ENTRY, ENTRY_WORDS = 160, 8
ID, KIND, CURSOR, PID, BLOCK = range(5)
# What a lossy subscriber reports, for people. It counts only while REPORTER is the entry's id.
POSITION, MISSED, REPORTER = range(5, 8)
NO_CURSOR = (1 << 64) - 1

# A block for each named subscription: its name, and its table of claims.
BLOCKS = ENTRY + limits.CHANNEL_MEMBERS * ENTRY_WORDS
MAX_ATTEMPTS, DROPPED, OWNERS, PINS = 32, 33, 40, 40 + limits.CLAIMS
BLOCK_WORDS = PINS + limits.CLAIMS
RETURNED = 1  # the owner of a claim that is to go out again

# A slot has a header, and then a message's data and manifest, or as much of them as fits.
SLOTS = BLOCKS + limits.NAMED_SUBSCRIPTIONS * BLOCK_WORDS
NUMBER, FILE, DATA_SIZE, MANIFEST_SIZE, ATTEMPTS = range(5)
SLOT_HEADER_BYTES = 64
INLINE_BYTES = 16 * limits.KIB + 448
SLOT_WORDS = (SLOT_HEADER_BYTES + INLINE_BYTES) // 8

# A message file begins with the time of its last use, in Unix seconds.
FILE_HEADER_BYTES = 64


class Kind(IntEnum):
    FREE = 0
    SENDER = 1
    LOSSLESS = 2
    LOSSY = 3
    NAMED = 4  # the subscription itself, which outlives its workers
    WORKER = 5
    LEFT = 6  # its entry is not free yet, as a process may still write to it


def rounded(size: int) -> int:
    """The size of a message file to ask for, so that like sizes share files."""
    return size + -size % (1 << max(size.bit_length() - 5, 0))


def file_name(channel: str, what: str, number: int = 0) -> str:
    """``what`` is ring, bell, claims or message."""
    return f"{channel}.{what}.{number:x}"


def ring_bytes(depth: int) -> int:
    return 8 * (SLOTS + depth * SLOT_WORDS)


def entry_of(member: int) -> int:
    """The position of a member's entry. Its id is random, but for the last byte."""
    return ENTRY + (member & 0xFF) * ENTRY_WORDS


# x86 keeps stores in order, and loads too. Other processors need a fence between them.
IS_ORDERED = platform.machine() in ("x86_64", "i686")


def fence() -> None:
    """Python has no fence of its own, but to release a lock and then acquire one is one."""
    lock = threading.Lock()
    for _ in range(2):
        lock.acquire()
        lock.release()


# Locks on a file's first byte. They belong to the open file, so they last as long as any descriptor
# or mapping of it, and the kernel releases them at death. Unlike flock, an exclusive one needs a
# writable descriptor.
SHARED, EXCLUSIVE, UNLOCK = (
    struct.pack("hhqqi4x", kind, os.SEEK_SET, 0, 1, 0)
    for kind in (fcntl.F_RDLCK, fcntl.F_WRLCK, fcntl.F_UNLCK)
)


def try_lock(fd: int, request: bytes) -> bool:
    try:
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, request)
    except BlockingIOError:
        return False
    return True


def bell_address(folder: int, channel: str, member: int) -> str:
    """Through the folder's descriptor, as an address has room for only 108 bytes."""
    return f"/proc/self/fd/{folder}/{file_name(channel, 'bell', member)}"


def connect_bell(address: str) -> socket.socket | None:
    """A socket that wakes a member, or None if the member has ended."""
    bell = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    try:
        bell.connect(address)
    except OSError as error:
        bell.close()
        if error.errno not in (errno.ECONNREFUSED, errno.ENOENT):
            raise
        return None
    return bell


class Area:
    """A mapped file. Other processes write to it, so whatever is read from it is checked."""

    def __init__(self, fd: int, least: int, writable: bool) -> None:
        size = os.fstat(fd).st_size
        if size < least or size % 8:
            raise Damaged("a file of the channel is cut short; delete the channel")
        # A private mapping follows its file for as long as it is never written to.
        mapping = Mapping(fd, size, shared=writable, copy_on_write=False)
        self.memory = mapping.array(writable=writable)
        self.bytes = self.memory.data
        self.words = self.bytes.cast("Q")


class Ring(Area):
    def __init__(self, channel: str, folder: int, fd: int, writable: bool) -> None:
        self.id = channel
        self._folder = folder
        super().__init__(fd, ring_bytes(1), writable)
        magic, revision, self.depth = self.words[: _DEPTH + 1]
        if magic == MAGIC and revision > FORMAT:
            raise NewerFormat(
                f"the channel has format {revision}, and this release reads {FORMAT}; "
                "upgrade tensorlib"
            )
        if magic != MAGIC or not self.depth or ring_bytes(self.depth) > len(self.bytes):
            raise Damaged("the channel's ring was overwritten; delete the channel")

    @staticmethod
    def first_bytes(name: str, depth: int) -> bytes:
        """What a new ring begins with. The rest is zeros."""
        header = struct.pack("3Q24xQ", MAGIC, FORMAT, depth, time.time_ns() // 1000)
        return header.ljust(8 * NAME, b"\0") + name.encode()

    def text(self, position: int) -> str:
        raw = self.bytes[8 * position :][: limits.NAME_BYTES].tobytes()
        return raw.partition(b"\0")[0].decode(errors="replace")

    def entries(self) -> range:
        used = min(self.words[ENTRIES_USED], limits.CHANNEL_MEMBERS)
        return range(ENTRY, ENTRY + used * ENTRY_WORDS, ENTRY_WORDS)

    def of_kind(self, *kinds: Kind) -> Iterator[int]:
        return (entry for entry in self.entries() if self.words[entry + KIND] in kinds)

    def has_any(self, kind: Kind) -> bool:
        return kind in self.words[ENTRY + KIND : self.entries().stop : ENTRY_WORDS].tolist()

    def block_of(self, entry: int) -> int:
        return BLOCKS + self.words[entry + BLOCK] % limits.NAMED_SUBSCRIPTIONS * BLOCK_WORDS

    def slot_of(self, number: int) -> int:
        return SLOTS + number % self.depth * SLOT_WORDS

    def has_bell(self, member: int) -> bool:
        """Whether any process still has the member's own socket."""
        if (bell := connect_bell(bell_address(self._folder, self.id, member))) is None:
            return False
        with closing(bell):
            return True

    def is_alive(self, member: int) -> bool:
        entry = entry_of(member)
        is_there = self.words[entry + ID] == member and self.words[entry + KIND] != Kind.LEFT
        return is_there and self.has_bell(member)

    def oldest_unread(self, ended: Container[int] = ()) -> int:
        """The number of the first message that a subscription still waits for.

        The head is read first. A subscription that begins after that starts no earlier.
        """
        words = self.words
        oldest = words[HEAD]
        if not IS_ORDERED:
            fence()
        for entry in self.entries():
            cursor = words[entry + CURSOR]
            if cursor < oldest and words[entry + KIND] in _HOLD_BACK and words[entry] not in ended:
                oldest = cursor
        if not IS_ORDERED:
            fence()
        return oldest

    def drop_oldest(self, ended: Container[int] = ()) -> bool:
        """With the senders' lock: free the file of a message that only lossy subscribers want."""
        words, head = self.words, self.words[HEAD]
        numbers = range(max(head - self.depth, 0), min(self.oldest_unread(ended), head))
        for slot in map(self.slot_of, numbers):
            if words[slot + FILE]:
                words[slot] = 0
                fence()
                words[slot + FILE] = 0
                return True
        return False

    def needed_files(self) -> set[int]:
        """The message files that an unread slot or a claim names.

        Slots are read before claims, since a message moves from one to the other.
        """
        words, head = self.words, self.words[HEAD]
        first = max(self.oldest_unread(), head - self.depth)
        if self.has_any(Kind.LOSSY):  # how far it has read is not known for sure
            needed = set(words[SLOTS + FILE : SLOTS + self.depth * SLOT_WORDS : SLOT_WORDS])
        else:
            needed = {words[self.slot_of(number) + FILE] for number in range(first, head)}
        if not self.has_any(Kind.NAMED):
            return needed
        for block in map(self.block_of, self.of_kind(Kind.NAMED)):
            fence()
            owners = words[block + OWNERS : block + PINS].tolist()
            fence()
            needed.update(words[block + PINS + i] for i, owner in enumerate(owners) if owner)
        return needed


_HOLD_BACK = (Kind.LOSSLESS.value, Kind.NAMED.value)
