"""File leases, by which the kernel tells whether anyone else has a file open or mapped."""

import fcntl
import os
from contextlib import suppress

from tensorlib._core.mapping import Mapping


def lease(fd: int, kind: int = fcntl.F_WRLCK) -> bool:
    """Take a lease, which the kernel grants only if nobody else has the file. Closing ends it."""
    try:
        fcntl.fcntl(fd, fcntl.F_SETLEASE, kind)
    except BlockingIOError:
        return False
    return True


def leases_work(folder: int, scratch: str = "staging") -> bool:
    """Whether leases work in a directory and see mappings, which some sandboxes' do not."""
    with suppress(FileNotFoundError):
        os.unlink(scratch, dir_fd=folder)
    fd = os.open(scratch, os.O_RDWR | os.O_NOFOLLOW | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
    try:
        os.ftruncate(fd, 1)
        with open(os.open(scratch, os.O_RDONLY, dir_fd=folder), "rb") as other:
            mapped = Mapping(other.fileno(), 1)  # not mmap.mmap, which keeps a descriptor
        refused = not lease(fd)
        del mapped
        return refused and lease(fd)
    except OSError:
        return False
    finally:
        os.close(fd)
        os.unlink(scratch, dir_fd=folder)
