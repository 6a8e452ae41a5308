"""Which processes hold an object, as far as /proc shows them to this user in this container.

This is for people to read. What may be freed is decided by leases, which see every process.
"""

import os
from contextlib import suppress
from typing import NamedTuple

from tensorlib._core.directory import NAMES, OBJECTS, object_file

_COMMAND_BYTES = 300


class Holder(NamedTuple):
    pid: int
    command: str


def holders_of(store: str, oid: str) -> list[Holder]:
    try:
        file = os.stat(os.path.join(store, object_file(oid)))
        pids = sorted(int(entry) for entry in os.listdir("/proc") if entry.isdigit())
    except FileNotFoundError:  # spilled or freed; or there is no /proc
        return []
    found = []
    for pid in pids:
        with suppress(OSError):  # another user's, or gone by now
            if _maps(pid, file) or _has_open(pid, file):
                found.append(Holder(pid, _command(pid)))
    return found


def _maps(pid: int, file: os.stat_result) -> bool:
    # By device and inode, as the path depends on the link that was opened, and on the mount.
    mark = b" %02x:%02x %d " % (os.major(file.st_dev), os.minor(file.st_dev), file.st_ino)
    with open(f"/proc/{pid}/maps", "rb") as maps:
        # In whole lines, as a process can have many megabytes of them.
        return any(mark in b"".join(lines) for lines in iter(lambda: maps.readlines(1 << 14), []))


def _has_open(pid: int, file: os.stat_result) -> bool:
    for number in os.listdir(f"/proc/{pid}/fd"):
        link = f"/proc/{pid}/fd/{number}"
        with suppress(OSError):
            # The path is looked at first, as a stat could hang on some dead network mount.
            folder = os.path.basename(os.path.dirname(os.readlink(link)))
            if folder in (OBJECTS, NAMES) and os.path.samestat(os.stat(link), file):
                return True
    return False


def _command(pid: int) -> str:
    with open(f"/proc/{pid}/cmdline", "rb") as file:
        raw = file.read(_COMMAND_BYTES + 1)
    text = raw[:_COMMAND_BYTES].rstrip(b"\0").replace(b"\0", b" ").decode(errors="replace")
    return text + ("..." if len(raw) > _COMMAND_BYTES else "")
