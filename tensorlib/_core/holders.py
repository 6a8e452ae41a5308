"""Which processes hold a store's files, as far as /proc shows them to this user in this container.

This is for people to read. What may be freed is decided by leases, which see every process.
"""

import os
import re
from collections.abc import Set
from contextlib import suppress

from msgspec.structs import replace

from .directory import NAMES, OBJECTS, object_file
from .inventory import SHOWN, Holder, Owner, Usage
from .ring import FOLDER

_COMMAND_BYTES = 300
_FOLDERS = OBJECTS, NAMES, "drafts"


def holders_of(store: str, oid: str) -> list[Holder]:
    try:
        inode = os.stat(os.path.join(store, object_file(oid))).st_ino
    except FileNotFoundError:  # spilled or freed
        return []
    return _scan(store, {inode}).get(inode, [])


def with_holders(store: str, usage: Usage) -> Usage:
    """The same inventory, with the holders that one pass over /proc finds."""
    owners = (owner for part in usage.parts.values() for owner in part.largest)
    found = _scan(store, {_key(owner) for owner in owners if owner.held is not False} - {None})

    def filled(owner: Owner) -> Owner:
        if not (holders := found.get(_key(owner))):
            return owner
        return replace(owner, held=True, holders=holders[:SHOWN], holder_count=len(holders))

    parts = usage.parts.items()
    return replace(usage, **{k: replace(p, largest=[*map(filled, p.largest)]) for k, p in parts})


def _key(owner: Owner) -> object:
    return owner.inode or owner.id


def _scan(store: str, wanted: Set[object]) -> dict[object, list[Holder]]:
    """By an object's inode, or by a channel's id."""
    found: dict[object, list[Holder]] = {}
    try:
        lock = os.stat(os.path.join(store, "lock"))
        pids = sorted(int(entry) for entry in os.listdir("/proc") if entry.isdigit())
    except FileNotFoundError:  # the store is gone, or there is no /proc
        return found
    for pid in pids if wanted else ():
        with suppress(OSError):  # another user's, or gone by now
            inodes, channels = _mapped(pid, lock.st_dev)
            inodes |= _opened(pid, lock.st_dev)
            # The service, which has the lock open, maps every ring without using it.
            if keys := wanted & (inodes if lock.st_ino in inodes else inodes | channels):
                holder = Holder(pid, _command(pid))
                for key in keys:
                    found.setdefault(key, []).append(holder)
    return found


def _mapped(pid: int, device: int) -> tuple[set[object], set[object]]:
    # By device and inode, as the path depends on the link that was opened, and on the mount.
    numbers = b" %02x:%02x " % (os.major(device), os.minor(device))
    of_file = re.compile(numbers + rb"(\d+) ")
    of_channel = re.compile(rb"/%s/([0-9a-f]{32})\." % FOLDER.encode())
    inodes, channels = set[object](), set[object]()
    with open(f"/proc/{pid}/maps", "rb") as maps:
        # In whole lines, as a process can have many megabytes of them.
        while lines := b"".join(maps.readlines(1 << 14)):
            inodes.update(map(int, of_file.findall(lines)))
            channels.update(map(bytes.decode, of_channel.findall(lines)))
    return inodes, channels


def _opened(pid: int, device: int) -> set[int]:
    inodes = set()
    for number in os.listdir(f"/proc/{pid}/fd"):
        link = f"/proc/{pid}/fd/{number}"
        with suppress(OSError):
            # The path is looked at first, as a stat could hang on some dead network mount.
            folder, name = os.path.split(os.readlink(link))
            is_likely = name == "lock" or os.path.basename(folder) in _FOLDERS
            if is_likely and (file := os.stat(link)).st_dev == device:
                inodes.add(file.st_ino)
    return inodes


def _command(pid: int) -> str:
    with open(f"/proc/{pid}/cmdline", "rb") as file:
        raw = file.read(_COMMAND_BYTES + 1)
    text = raw[:_COMMAND_BYTES].rstrip(b"\0").replace(b"\0", b" ").decode(errors="replace")
    return text + ("..." if len(raw) > _COMMAND_BYTES else "")
