"""Reserving a file's pages, so that no later write or read of it can fail with SIGBUS."""

import errno
import mmap
import os
from functools import partial

from tensorlib._core import mapping
from tensorlib._core.limits import KIB, MIB
from tensorlib._core.mapping import HUGE_PAGE, PAGE
from tensorlib._core.parallel import run_all, thread_count

_MADV_COLLAPSE = 25  # Linux 6.1; works without privileges, whatever the mount's huge= says
_STEP = 16 * MIB
_ZEROS = memoryview(bytes(32 * KIB))
# A collapse compacts and zeroes a whole huge page in one call that cannot be interrupted. Larger
# ones, as on arm64 with 64 KiB pages, would stall the service for long and gain little.
LARGEST_HUGE_PAGE = 32 * MIB
_SHORT_FOR_NOW = (errno.EAGAIN, errno.EBUSY, errno.ENOMEM)


def file_size(nbytes: int, huge: bool) -> int:
    """Round up to whole pages; to whole huge pages if that wastes little."""
    if huge and (waste := -nbytes % HUGE_PAGE) <= min(nbytes // 16, HUGE_PAGE // 2):
        return nbytes + waste
    return nbytes + -nbytes % PAGE


def reserve(fd: int, size: int, huge: bool) -> bool:
    """Give an empty file all its pages, zeroed. Says whether most of them are huge."""
    os.ftruncate(fd, size)
    collapsed = _collapse(fd, size) if huge and size >= HUGE_PAGE else 0
    # In steps, as fallocate holds the file's lock and cannot be interrupted.
    start = collapsed if collapsed == size - size % HUGE_PAGE else 0
    for offset in range(start, size, _STEP):
        os.posix_fallocate(fd, offset, min(_STEP, size - offset))
    return collapsed > size // 2


def merge_tail(fd: int, size: int) -> None:
    """Move the small pages at the end of a file into one huge page, and cut that back to size.

    Linux 6.15 keeps what is left in a few large folios, which are about three times as quick to
    write and to map as small pages. The file takes up to a huge page more meanwhile.
    """
    start = size - size % HUGE_PAGE
    os.ftruncate(fd, start + HUGE_PAGE)
    _collapse(fd, start + HUGE_PAGE, start)
    os.ftruncate(fd, size)
    if os.fstat(fd).st_blocks * 512 > size:  # the kernel cannot split a page that is in use
        _drop_page(fd, start)
        os.posix_fallocate(fd, start, size - start)


def _drop_page(fd: int, start: int) -> None:
    """Free a huge page but keep the file's size, by which a late reader knows a pooled file."""
    address = mapping.map_file(fd, start + HUGE_PAGE, mapping.SHARED)
    try:
        if code := mapping.advise(address + start, HUGE_PAGE, mmap.MADV_REMOVE):
            raise OSError(code, os.strerror(code))
    finally:
        mapping.unmap(address, start + HUGE_PAGE)


def wipe(fd: int, end: int, start: int = 0) -> None:
    """Write zeros over reserved pages. One small source stays in the processor's cache."""
    while start < end:
        whole, rest = divmod(min(end - start, _STEP), len(_ZEROS))
        start += os.pwritev(fd, [*[_ZEROS] * whole, _ZEROS[:rest]], start)


def _collapse(fd: int, size: int, start: int = 0) -> int:
    address = mapping.map_file(fd, size, mapping.SHARED)
    outcomes: list[int] = []

    def collapse(offset: int) -> None:
        if errno.EINVAL in outcomes[:1]:  # this kernel, or this process, has no huge pages
            return
        os.pwrite(fd, b"\0", offset)  # the kernel collapses only a range that has a page
        # One a call: it takes this process's memory map, which the event loop needs too.
        for _ in range(3):
            outcome = mapping.advise(address + offset, HUGE_PAGE, _MADV_COLLAPSE)
            if outcome != errno.EAGAIN:
                break
        mapping.advise(address + offset, HUGE_PAGE, mmap.MADV_DONTNEED)  # out of our resident set
        outcomes.append(outcome)

    try:
        tasks = [partial(collapse, at) for at in range(start, size - HUGE_PAGE + 1, HUGE_PAGE)]
        run_all(tasks, thread_count(size - start, _STEP))
    finally:
        mapping.unmap(address, size)
    return outcomes.count(0) * HUGE_PAGE


def can_collapse(folder: int) -> bool:
    """Whether a file in this directory can get huge pages. No room to try counts as yes."""
    if HUGE_PAGE > LARGEST_HUGE_PAGE:
        return False
    try:
        fd = os.open(".", os.O_RDWR | os.O_TMPFILE, 0o600, dir_fd=folder)
    except OSError:
        return False
    try:
        volume = os.fstatvfs(fd)
        if volume.f_bavail * volume.f_frsize < HUGE_PAGE <= volume.f_blocks * volume.f_frsize:
            return True  # the kernel would refuse with EINVAL, as if it had no huge pages
        os.ftruncate(fd, HUGE_PAGE)
        address = mapping.map_file(fd, HUGE_PAGE, mapping.SHARED)
        try:
            os.pwrite(fd, b"\0", 0)
            return mapping.advise(address, HUGE_PAGE, _MADV_COLLAPSE) in (0, *_SHORT_FOR_NOW)
        finally:
            mapping.unmap(address, HUGE_PAGE)
    except OSError as error:
        return error.errno == errno.ENOSPC
    finally:
        os.close(fd)
