"""Mappings made through libc, since mmap.mmap keeps a descriptor before Python 3.13."""

import ctypes
import errno
import mmap
import os
import sys
from collections.abc import Callable
from functools import cache
from typing import ClassVar

from .dtype import Array
from .errors import LimitExceeded
from .memory import bytes_at
from .native import native
from .text import format_size

PAGE = mmap.PAGESIZE
try:
    with open("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size", "rb") as _file:
        HUGE_PAGE = int(_file.read())
except OSError:  # what one page of 8-byte page-table entries covers
    HUGE_PAGE = PAGE * (PAGE // 8)

_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x40 if os.uname().machine.startswith("ppc") else 0x4000
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_FAILED = ctypes.c_size_t(-1).value

# A writable private mapping turns a stray write into a private copy of one page.
# MAP_POPULATE must never be added: it would copy them all.
PRIVATE = mmap.MAP_PRIVATE | _MAP_NORESERVE
SHARED = mmap.MAP_SHARED
ZEROS = PRIVATE | mmap.MAP_ANONYMOUS

_libc = ctypes.CDLL(None, use_errno=True)
_size, _int = ctypes.c_size_t, ctypes.c_int
_mmap, _munmap, _madvise = _libc.mmap, _libc.munmap, _libc.madvise
_mmap.argtypes, _mmap.restype = (_size, _size, _int, _int, _int, ctypes.c_long), _size
_munmap.argtypes = (_size, _size)
_madvise.argtypes = (_size, _size, _int)

# The place of the last large mapping, by size. Mapping there again spares three system calls.
_vacated: dict[int, int] = {}


def _map(address: int, size: int, protection: int, flags: int, fd: int) -> int:
    mapped: int = _mmap(address, size, protection, flags, fd, 0)
    if mapped != _FAILED:
        return mapped
    code = ctypes.get_errno()
    if code == errno.ENOMEM:
        raise LimitExceeded(
            f"cannot map {format_size(size)}: this process is at vm.max_map_count or at its "
            "limit on address space; hold fewer tensors, or put many in one bundle. Under "
            "ulimit -d or strict overcommit, use connect(copy_on_write=False)"
        )
    raise OSError(code, os.strerror(code))


def map_file(fd: int, size: int, flags: int, protection: int = _READ_WRITE) -> int:
    """Map a file. A large one goes on a huge-page boundary, or it would get small pages."""
    if size < HUGE_PAGE:
        return _map(0, size, protection, flags, fd)
    size += -size % PAGE
    # Without MAP_FIXED an address is only a hint, so it does no harm if it was taken meanwhile.
    if hint := _vacated.pop(size, 0):
        address = _map(hint, size, protection, flags, fd)
        if not address % HUGE_PAGE:
            return address
        _munmap(address, size)
    area = _map(0, size + HUGE_PAGE, 0, PRIVATE | mmap.MAP_ANONYMOUS, -1)
    lead = -area % HUGE_PAGE
    try:
        address = _map(area + lead, size, protection, flags | _MAP_FIXED, fd)
    except BaseException:
        _munmap(area, size + HUGE_PAGE)
        raise
    if lead:
        _munmap(area, lead)
    _munmap(address + size, HUGE_PAGE - lead)
    return address


def map_over(address: int, fd: int, size: int, shared: bool, copy_on_write: bool) -> None:
    """Map a file in place of addresses that this process has mapped already."""
    protection = _READ_WRITE if shared or copy_on_write else mmap.PROT_READ
    _map(address, size, protection, (SHARED if shared else PRIVATE) | _MAP_FIXED, fd)


def blank(address: int, size: int) -> None:
    """Let go of a mapped file, but keep its addresses valid."""
    _map(address, size, _READ_WRITE, PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED, -1)


def unmap(address: int, size: int) -> None:
    _munmap(address, size)
    if size >= HUGE_PAGE:
        _vacated.clear()
        _vacated[size + -size % PAGE] = address


def advise(address: int, size: int, advice: int) -> int:
    """Call madvise, and return its errno or 0."""
    return ctypes.get_errno() if _madvise(address, size, advice) else 0


@cache
def _budget() -> int:
    """How many mappings tensors may take, leaving some for threads, libraries and malloc."""
    try:
        with open("/proc/sys/vm/max_map_count") as file:
            limit = int(file.read())
    except OSError:
        limit = 65530
    return limit - min(8192, limit // 2)


def nearly_exhausted() -> bool:
    return len(Mapping.live) >= _budget()


class Mapping:
    """Owns one mapping. The arrays made from it keep it alive, and the last one unmaps it.

    One that is not shared is copy-on-write, or else read-only. The kernel counts the first kind
    as this process's own memory under RLIMIT_DATA and strict overcommit, and mlockall copies it.
    """

    __slots__ = ("_private", "address", "size")

    live: ClassVar[set[int]] = set()

    def __init__(
        self, fd: int, size: int, *, shared: bool = False, copy_on_write: bool = True
    ) -> None:
        self.address = 0
        self.size = size
        self._private = _READ_WRITE if copy_on_write else mmap.PROT_READ
        self.address = (
            map_file(fd, size, SHARED) if shared else map_file(fd, size, PRIVATE, self._private)
        )
        self.live.add(self.address)

    def array(self, *, writable: bool) -> Array:
        return bytes_at(self.address, self.size, self, writable=writable)

    def replace(self, fd: int, *, shared: bool) -> None:
        """Map a file over this mapping in one step, so that existing arrays stay valid."""
        protection, flags = (_READ_WRITE, SHARED) if shared else (self._private, PRIVATE)
        _map(self.address, self.size, protection, flags | _MAP_FIXED, fd)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # This runs on any thread and inside garbage collection, so it takes no lock.
        # At exit the module's globals may be gone, and the kernel unmaps everything anyway.
        if self.address and not is_finalizing():
            self.live.discard(self.address)
            unmap(self.address, self.size)


if native:
    native.know_mappings(Mapping.live, _budget(), PAGE, HUGE_PAGE)
