"""The order in which objects were last used, which is the order for evicting and spilling them."""

import ctypes
import logging
import os
import struct
from collections.abc import Iterator
from functools import cache
from itertools import islice

from sortedcontainers import SortedDict

from tensorlib._core.directory import name_of_file

from .lifecycle import Record
from .linux.files import Files

log = logging.getLogger("tensorlib")

_IN_ACCESS, _IN_OPEN = 0x01, 0x20
_EVENT = struct.Struct("4xI4xI")  # what happened, and the length of the entry's name


class _Scan:
    """How far an iteration has come, and the records that it has passed and would meet again."""

    def __init__(self) -> None:
        self.time = 0
        self.passed: set[Record] = set()


class Candidates:
    """Objects in memory, the least recently used first."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._clock = 0
        self._by_time = SortedDict()
        self._entries: dict[Record, tuple[int, int]] = {}  # its time, and its size then
        self._scans: set[_Scan] = set()

    def __contains__(self, record: Record) -> bool:
        return record in self._entries

    def add(self, record: Record) -> None:
        self._clock += 1
        self._by_time[self._clock] = record
        self._entries[record] = self._clock, record.size
        self.nbytes += record.size

    def discard(self, record: Record) -> None:
        if entry := self._entries.pop(record, None):
            del self._by_time[entry[0]]
            self.nbytes -= entry[1]

    def touch(self, record: Record) -> None:
        if entry := self._entries.get(record):
            for scan in self._scans:
                if entry[0] <= scan.time:
                    scan.passed.add(record)
            self.discard(record)
            self.add(record)

    def __iter__(self) -> Iterator[Record]:
        """Each one once, even if the caller awaits between steps and the order changes."""
        # A set of all that it has passed would take too long to grow and to free in one step.
        self._scans.add(scan := _Scan())
        try:
            while batch := list(islice(self._by_time.irange(scan.time + 1), 16)):
                for scan.time in batch:
                    record = self._by_time.get(scan.time)
                    if record is not None and record not in scan.passed:
                        yield record
        finally:
            self._scans.remove(scan)


class Reads:
    """What clients have read, as inotify tells it.

    A reader sends nothing, and may have the store on a read-only mount, where access times do
    not change. The kernel queues a bounded number of events, so heavy reading is sampled.
    """

    def __init__(self, files: Files) -> None:
        self._files = files
        self._fd = -1
        self._watched: set[bool] = set()

    def watch(self, by_id: bool) -> None:
        """It costs every ``get`` a little, so it waits until something depends on it."""
        if by_id in self._watched:
            return
        # The service opens files by id all the time, to probe them, but it does not read them.
        folder, mask = (self._files.objects, _IN_ACCESS) if by_id else (self._files.names, _IN_OPEN)
        libc = ctypes.CDLL(None, use_errno=True)
        if self._fd < 0:
            self._fd = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._fd < 0 or libc.inotify_add_watch(self._fd, b"/proc/self/fd/%d" % folder, mask) < 0:
            _warn_once(ctypes.get_errno())
        else:
            self._watched.add(by_id)

    def take(self) -> list[tuple[bool, str]]:
        """The next few hundred, oldest first: whether each is an id or a name, and which."""
        try:
            events = os.read(self._fd, 16384) if self._fd >= 0 else b""
        except BlockingIOError:
            return []
        reads, position = [], 0
        while position < len(events):
            mask, length = _EVENT.unpack_from(events, position)
            position += _EVENT.size + length
            reads.append((mask == _IN_ACCESS, events[position - length : position]))
        last_reads = reversed(dict.fromkeys(reversed(reads)))
        return [(by_id, name_of_file(entry.rstrip(b"\0"))) for by_id, entry in last_reads]


@cache
def _warn_once(code: int) -> None:
    log.warning(
        "cannot watch for reads (%s), so eviction and spilling go by age alone; raise the sysctls "
        "fs.inotify.max_user_instances and max_user_watches",
        os.strerror(code),
    )
