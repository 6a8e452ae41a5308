"""The table of a channel's members and subscriptions, whose entries only the service hands out.

It waits for no lock that a member takes, so a stopped member cannot hold the service up.
"""

import os

from tensorlib._core import limits, ring
from tensorlib._core.errors import LimitExceeded
from tensorlib._core.ring import CURSOR, HEAD, ID, KIND, Kind, Ring

_DEFAULT_ATTEMPTS = 3
_KEPT_FOR_WRITERS = 32


def free_number(table: Ring, is_read_only: bool) -> int | None:
    """Readers never get the last entries, or they could keep every sender out."""
    numbers = range(limits.CHANNEL_MEMBERS - _KEPT_FOR_WRITERS * is_read_only)
    return next((n for n in numbers if table.words[ring.entry_of(n) + KIND] == Kind.FREE), None)


def free_id(table: Ring, is_read_only: bool = False) -> int:
    """An id for a new entry, whose last byte is the entry's number."""
    if (number := free_number(table, is_read_only)) is not None:
        return (int.from_bytes(os.urandom(7)) | 1 << 54) << 8 | number
    most = limits.CHANNEL_MEMBERS - _KEPT_FOR_WRITERS * is_read_only
    raise LimitExceeded(
        f"the channel has {most} senders, subscribers and named subscriptions; "
        "close some, and keep one Channel in each process"
    )


def enter(table: Ring, member: int, kind: Kind, pid: int = 0, is_read_only: bool = False) -> int:
    """Fill in an entry, and give the number of the first message that it will see."""
    words, entry, number = table.words, ring.entry_of(member), member & 0xFF
    table.bytes[ring.LOCKS_BYTES + number] = 0  # first, or it would pass for the new member's
    ring.fence()
    words[entry + ID], words[entry + ring.PID] = member, pid
    words[entry + CURSOR] = words[HEAD] if kind in (Kind.LOSSLESS, Kind.NAMED) else ring.NO_CURSOR
    table.bytes[ring.FOR_MESSAGE_BYTES + number] = ring.ALWAYS * is_read_only
    table.bytes[ring.FOR_ROOM_BYTES + number] = 0
    words[ring.ENTRIES_USED] = max(words[ring.ENTRIES_USED], number + 1)
    ring.fence()
    words[entry + KIND] = kind
    ring.fence()
    # A sender that has not seen the entry may overwrite what is older than the head is now.
    start = words[HEAD]
    if words[entry + CURSOR] != ring.NO_CURSOR:
        words[entry + CURSOR] = start
    return start


def free(table: Ring, entry: int) -> None:
    table.words[entry + KIND] = Kind.FREE
    for flags in (ring.FOR_MESSAGE_BYTES, ring.LOCKS_BYTES):
        table.bytes[flags + (entry - ring.ENTRY) // ring.ENTRY_WORDS] = 0


def find_named(table: Ring, name: str) -> int | None:
    named = table.of_kind(Kind.NAMED)
    return next((entry for entry in named if table.text(table.block_of(entry)) == name), None)


def enter_named(table: Ring, member: int, name: str) -> None:
    """The block of one that has left is still taken, as its workers may yet write to it."""
    words, entry = table.words, ring.entry_of(member)
    owners = table.of_kind(Kind.NAMED, Kind.LEFT)
    taken = {table.block_of(each) for each in owners if not words[each + ring.PID]}
    for words[entry + ring.BLOCK] in range(limits.NAMED_SUBSCRIPTIONS):
        if (block := table.block_of(entry)) not in taken:
            size = 8 * ring.BLOCK_WORDS
            table.bytes[8 * block : 8 * block + size] = name.encode().ljust(size, b"\0")
            words[block + ring.MAX_ATTEMPTS] = _DEFAULT_ATTEMPTS
            enter(table, member, Kind.NAMED)
            return
    raise LimitExceeded(
        f"the channel has {limits.NAMED_SUBSCRIPTIONS} named subscriptions; unsubscribe one"
    )


def try_lock(table: Ring, member: int) -> bool:
    """Try for the senders' lock. Whatever the outcome, ``unlock`` must follow."""
    table.bytes[ring.LOCKS_BYTES + (member & 0xFF)] = ring.SENDERS_LOCK
    ring.fence()
    flags = table.bytes[ring.LOCKS_BYTES :][: limits.CHANNEL_MEMBERS].tobytes().rstrip(b"\0")
    ring.fence()
    numbers = (n for n, flag in enumerate(flags) if flag == ring.SENDERS_LOCK)
    rivals = {table.words[ring.entry_of(number) + ID] for number in numbers} - {member}
    return not any(map(table.has_bell, rivals))


def unlock(table: Ring, member: int) -> None:
    ring.fence()
    table.bytes[ring.LOCKS_BYTES + (member & 0xFF)] = 0
