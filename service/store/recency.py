"""The order in which objects were last used, which is the order for evicting and spilling them."""

import ctypes
import logging
import os
import struct
from collections.abc import Iterator
from functools import cache
from itertools import islice

from sortedcontainers import SortedDict

from tensorlib._text import name_of_file

from .record import Record

log = logging.getLogger("tensorlib")

_IN_OPEN = 0x20
_EVENT = struct.Struct("12xI")  # the length of the name that follows


class Candidates:
    """Objects in memory, the least recently used first."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._clock = 0
        self._by_time = SortedDict()

    def __contains__(self, record: Record) -> bool:
        return self._by_time.get(record.used) is record

    def __bool__(self) -> bool:
        return bool(self._by_time)

    def add(self, record: Record) -> None:
        record.used = self._clock = self._clock + 1
        self._by_time[record.used] = record
        self.nbytes += record.size

    def discard(self, record: Record) -> None:
        """Call it before the record's size changes."""
        if record in self:
            del self._by_time[record.used]
            self.nbytes -= record.size

    def touch(self, record: Record) -> None:
        if record in self:
            self.discard(record)
            self.add(record)

    def __iter__(self) -> Iterator[Record]:
        """The caller may await between steps. What is added or touched meanwhile is left out."""
        time, last = 0, self._clock
        while batch := list(islice(self._by_time.irange(time + 1, last), 16)):
            for time in batch:
                if (record := self._by_time.get(time)) is not None:
                    yield record


class Reads:
    """The names that clients have opened, as inotify tells them.

    A reader sends nothing, and may have the store on a read-only mount, where access times do
    not change. The kernel queues a bounded number of events, so heavy reading is sampled.
    """

    def __init__(self, names: int) -> None:
        self._names = names
        self._fd = -1

    def start(self) -> None:
        """It costs every ``get`` a little, so it waits until something depends on it."""
        if self._fd >= 0:
            return
        libc = ctypes.CDLL(None, use_errno=True)
        fd = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if fd >= 0 and libc.inotify_add_watch(fd, b"/proc/self/fd/%d" % self._names, _IN_OPEN) >= 0:
            self._fd = fd
            return
        _warn_once(ctypes.get_errno())
        if fd >= 0:
            os.close(fd)

    def take(self) -> list[str]:
        """The next few hundred, oldest first."""
        try:
            events = os.read(self._fd, 16384) if self._fd >= 0 else b""
        except BlockingIOError:
            return []
        entries, position = [], 0
        while position < len(events):
            start = position + _EVENT.size
            position = start + _EVENT.unpack_from(events, position)[0]
            entries.append(events[start:position])
        newest_first = dict.fromkeys(reversed(entries))
        return [name_of_file(entry.rstrip(b"\0")) for entry in reversed(newest_first)]


@cache
def _warn_once(code: int) -> None:
    log.warning(
        "cannot watch for reads (%s), so eviction and spilling go by age alone; raise the sysctls "
        "fs.inotify.max_user_instances and max_user_watches",
        os.strerror(code),
    )
