"""Copying a list of a tensor's rows for a reply, in the way that costs least."""

import os
from bisect import bisect_right
from collections.abc import Iterator
from io import FileIO
from typing import Any

import numpy as np

from tensorlib._core.bases import open_base
from tensorlib._core.directory import Directory
from tensorlib._core.dtype import Array
from tensorlib._core.limits import KIB, MIB
from tensorlib._core.links import needs_of, places
from tensorlib._core.mapped import MappedObject
from tensorlib._core.memory import address_of
from tensorlib._core.objectfile import LINK, Header

_AT_ONCE = MIB  # bytes of small rows that are copied at a time
_LARGE_ROW = 128 * KIB  # is sent from where it lies
_FAULT = 64 * KIB  # what the kernel maps at each page fault


class Opened(MappedObject):
    """A read-only object with its descriptor, which is open only until a producer returns."""

    def __init__(self, store: str, fd: int, header: Header) -> None:
        super().__init__(Directory(store, copy_on_write=False), fd, header, os.fstat(fd).st_size)
        self.fd = fd

    def file_at(self, offset: int) -> tuple[FileIO, int]:
        """The file that has a byte of `memory`, and where in it. A link's are in its bases."""
        if not self.header.flags & LINK:
            return FileIO(self.fd, closefd=False), offset
        bases, _ = needs_of(self.header.manifest)
        starts = places(self.start, bases)
        at = bisect_right(starts, offset) - 1
        return FileIO(open_base(self.directory, bases[at])), offset - starts[at]


def read_sparse(objects: list[Opened], source: Array, rows: Array) -> Array | None:
    """`source[rows]`, if they are few and far apart; else None.

    Each request has a new mapping, where such a row costs a page fault. A read is several times
    quicker.
    """
    if not len(rows) or not source.size or not source[0, ...].flags.c_contiguous:
        return None
    size, step = source.nbytes // len(source), source.strides[0]
    if size * len(rows) > _AT_ONCE or int(np.ptp(rows)) * abs(step) < _FAULT * len(rows) // 4:
        return None
    for stored in objects:
        if 0 <= (offset := address_of(source) - address_of(stored.memory)) < stored.memory.size:
            file, first = stored.file_at(offset)
            with file:
                found = [os.pread(file.fileno(), size, at) for at in (first + rows * step).tolist()]
            return np.ndarray((len(rows), *source.shape[1:]), source.dtype, b"".join(found))
    return None


class Taken(np.ndarray[Any, Any]):
    """Stands in for `source[rows]` while a header is made. Rows are copied as they are sent."""

    source: Array
    rows: Array

    @classmethod
    def of(cls, source: Array, rows: Array) -> "Taken":
        shape = (len(rows), *source.shape[1:])
        taken = cls(shape, source.dtype, bytes(source.itemsize), 0, (0,) * len(shape))
        taken.source, taken.rows = source, rows
        return taken

    def gather(self, first: int, stop: int) -> Iterator[Array]:
        rows, size = self.rows[first:stop], self.nbytes // len(self)
        if size >= _LARGE_ROW:
            return (self.source[row, ...] for row in rows)
        step = _AT_ONCE // size
        return (self.source[rows[at : at + step]] for at in range(0, len(rows), step))
