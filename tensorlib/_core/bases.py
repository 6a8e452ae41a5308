"""Mapping a link together with its bases."""

import mmap
import os
from collections.abc import Callable

from . import mapping
from .directory import Directory
from .errors import Damaged, NotFound
from .links import Base, needs_of, places
from .objectfile import LINK, Header, read_flags, read_header


class BaseGone(NotFound):
    """The link was freed just as it was opened, unless its name still leads to it."""


def open_base(directory: Directory, base: Base) -> int:
    """Ids are never used twice, and the file cannot be freed or reused once it is open."""
    fd, header, _ = directory.open(directory.objects + base.id.encode()) or (None, None, None)
    if fd is not None:
        if header is not None and header.id == base.id:
            return fd
        os.close(fd)
    raise BaseGone("that version is gone: it was deleted or replaced, and nothing held it")


class LinkMapping(mapping.Mapping):
    """One range of addresses: the link's own file, which holds it, and then each base.

    With `open_writable`, which gives a descriptor for a base's id, all processes see its writes.
    """

    __slots__ = ("_bases",)

    def __init__(
        self,
        directory: Directory,
        fd: int,
        header: Header,
        open_writable: Callable[[str], int] | None = None,
    ) -> None:
        self.address = 0
        self._bases: list[int] = []
        bases, _ = needs_of(header.manifest)
        *starts, self.size = places(header.data_start, bases)
        self.address = mapping.map_file(-1, self.size, mapping.ZEROS, mmap.PROT_READ)
        self.live.add(self.address)
        try:
            mapping.map_over(self.address, fd, header.data_start, False, False)
            for base, start in zip(bases, starts, strict=True):
                self._map_base(directory, base, self.address + start, open_writable)
        except BaseException:
            self.__del__()  # now, as the traceback would keep the bases
            self.address = 0
            raise

    def _map_base(
        self, directory: Directory, base: Base, at: int, open_writable: Callable[[str], int] | None
    ) -> None:
        fd = open_writable(base.id) if open_writable else open_base(directory, base)
        try:
            if os.fstat(fd).st_size < base.size:
                raise Damaged(f"object {base.id} is shorter than a link to it says")
            mapping.map_over(at, fd, base.size, bool(open_writable), directory.copy_on_write)
        finally:
            os.close(fd)
        self._bases += (at, at + 1)  # it and the gap before it count against the kernel's limit
        self.live.update(self._bases[-2:])

    def __del__(self) -> None:  # type: ignore[override]
        if self.address:
            self.live.difference_update(self._bases)
            super().__del__()


def read_only(store: str, fd: int) -> mapping.Mapping:
    """What a `MappedObject` of this file has as its memory, without decoding the manifest."""
    size = os.fstat(fd).st_size
    header = read_header(fd, size) if read_flags(fd) & LINK else None
    if header is None:
        return mapping.Mapping(fd, size, copy_on_write=False)
    return LinkMapping(Directory(store, copy_on_write=False), fd, header)
