"""File leases, by which the kernel tells whether anyone else has a file open or mapped."""

import fcntl
import os
from contextlib import suppress

from tensorlib._shm.mapping import Mapping


def lease(fd: int, kind: int = fcntl.F_WRLCK) -> bool:
    """Take a lease, which the kernel grants only if nobody else has the file. Closing ends it."""
    try:
        fcntl.fcntl(fd, fcntl.F_SETLEASE, kind)
    except BlockingIOError:
        return False
    return True


def leases_work(folder: int) -> bool:
    """Whether leases work in a directory and see mappings, which some sandboxes' do not."""
    with suppress(FileNotFoundError):
        os.unlink("staging", dir_fd=folder)
    fd = os.open("staging", os.O_RDWR | os.O_NOFOLLOW | os.O_CREAT, 0o600, dir_fd=folder)
    try:
        os.ftruncate(fd, 1)
        with open(os.open("staging", os.O_RDONLY, dir_fd=folder), "rb") as other:
            mapped = Mapping(other.fileno(), 1)
        refused = not lease(fd)
        del mapped
        return refused and lease(fd)
    except OSError:
        return False
    finally:
        os.close(fd)
        os.unlink("staging", dir_fd=folder)
