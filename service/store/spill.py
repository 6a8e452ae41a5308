"""Moving objects to disk and back. A stub, the header alone, keeps the name meanwhile.

A link goes before its bases and comes back after them, so one that is in memory has them all.
"""

import logging
import mmap
import os
from contextlib import suppress
from zlib import crc32

from tensorlib._core.directory import file_name
from tensorlib._core.errors import AccessDenied, Damaged
from tensorlib._core.fill import write_all
from tensorlib._core.limits import MIB
from tensorlib._core.objectfile import SPILLED, read_header
from tensorlib._core.text import quoted

from ..failures import NO_ROOM, TRANSIENT
from ..work import background
from .lifecycle import Record
from .linux import pages
from .linux.leases import lease
from .space import Space

log = logging.getLogger("tensorlib")

_SPILLABLE = "stored", "linked"


class Spill:
    def __init__(self, space: Space, directory: str, spilled: list[Record]) -> None:
        self.bytes = sum(record.end for record in spilled)
        self._under_way: set[Record] = set()
        # Stores may share a spill directory, and never touch each other's files.
        self.path = os.path.join(directory, space.files.description.id)
        self._space = space
        self._files = space.files
        try:
            os.makedirs(directory, 0o700, exist_ok=True)
            os.makedirs(self.path, 0o700, exist_ok=True)
            others = len(os.listdir(directory)) - 1
        except OSError as error:
            raise AccessDenied(
                f"cannot use {quoted(directory)} for spilling: {error.strerror}; "
                "give --spill-dir a writable directory on disk"
            ) from None
        if others:
            log.warning(
                "%s has %d entries that are not this store's. A store that is gone, as after a "
                "reboot, leaves one behind, which can be removed",
                quoted(directory),
                others,
            )
        self._keep_only(spilled)

    def _file(self, oid: str) -> str:
        return os.path.join(self.path, oid)

    def _keep_only(self, records: list[Record]) -> None:
        present = set(os.listdir(self.path))
        wanted = {record.id for record in records}
        for entry in present - wanted:
            self._remove(entry)
        if lost := len(wanted - present):
            log.error(
                "%d spilled tensors are not in %s; start with their --spill-dir, or delete them",
                lost,
                quoted(self.path),
            )

    def _remove(self, oid: str) -> None:
        # The path is free at once, should it be spilled again; the slow part is the last close.
        fd = None
        with suppress(OSError):
            fd = os.open(self._file(oid), os.O_PATH | os.O_NOFOLLOW)
        self._files.discard(self._file(oid), self._files.root)
        if fd is not None:
            background.start(os.close, fd)

    def interrupt(self, record: Record) -> None:
        """The object is about to be written to, so a copy that is being made is of no use."""
        self._under_way.discard(record)

    async def write(self, record: Record) -> bool:
        """Spill an object, unless it is taken or changed meanwhile. A failure changes nothing."""
        files, size = self._files, record.size
        if record.links_in_memory or files.is_held(record.id):  # taken since it was chosen
            return False
        fd = files.open_read(record.id)
        self._under_way.add(record)
        try:
            out = files.create(self._file(record.id), 0o600, files.root)
            checksum = await background.in_thread(_to_disk, fd, out, record.end)
            if record.state in _SPILLABLE:
                stub_size = await self._stub(record, fd, checksum)
                if self._switch(record, fd):
                    self._space.ledger.spill(record, pages.file_size(stub_size, False))
                    self.bytes += record.end
        finally:
            self._under_way.discard(record)
            if record.spilled:
                self._space.close_last(fd, size)
            else:
                os.close(fd)
                files.discard(record.id, files.stubs)
                self._remove(record.id)
        return record.spilled

    async def _stub(self, record: Record, fd: int, checksum: int) -> int:
        """Write the header alone into a file that has no name yet. Gives its size."""
        stub = self._files.create(record.id, self._files.sealed_mode, self._files.stubs)
        try:
            return await background.in_thread(_write_stub, fd, stub, checksum)
        finally:
            os.close(stub)

    def _switch(self, record: Record, fd: int) -> bool:
        """Give its place to the stub, if nobody has taken or changed the object."""
        files = self._files
        unchanged = record.state in _SPILLABLE and record in self._under_way
        if not unchanged or record.links_in_memory or (files.leases and not lease(fd)):
            return False
        if record.state == "stored":
            files.link_over(record.id, files.stubs, file_name(record.name), files.names)
        files.discard(record.id, files.objects)
        return True

    async def read(self, record: Record, fd: int) -> None:
        """Fill a reserved file from disk, and check every byte."""
        stub = self._files.open_read(record.id, self._files.stubs)
        try:
            header = await background.in_thread(read_header, stub, 0)
        finally:
            os.close(stub)
        try:
            checksum = await background.in_thread(self._from_disk, record, fd)
            problem = None if header and checksum == header.data_checksum else "fails its checksum"
        except OSError as error:
            if error.errno in (*TRANSIENT, *NO_ROOM):
                raise
            problem = f"cannot be read ({error.strerror})"
        if problem:
            raise Damaged(
                f"{quoted(record.name)} was spilled to {quoted(self._file(record.id))}, which "
                f"{problem}; restore that file, or put the tensor again"
            )

    def _from_disk(self, record: Record, fd: int) -> int:
        with open(self._file(record.id), "rb", buffering=0) as file:
            return copy_file(file.fileno(), fd, record.end)

    def open(self, record: Record) -> int:
        """Its whole file, for reading. That stays as it is, even once the object is restored."""
        return self._files.open_read(self._file(record.id), self._files.root)

    def discard(self, record: Record) -> None:
        """Remove the disk file of an object that was restored or lost its name."""
        self.bytes -= record.end
        self._remove(record.id)


def _to_disk(fd: int, out: int, size: int) -> int:
    """Takes over ``out``, whose close may be slow too."""
    try:
        checksum = copy_file(fd, out, size)
        os.fsync(out)  # a full or failing disk may say so only now
        os.posix_fadvise(out, 0, 0, os.POSIX_FADV_DONTNEED)
    finally:
        os.close(out)
    return checksum


def _write_stub(fd: int, stub: int, checksum: int) -> int:
    header = read_header(fd, os.fstat(fd).st_size)
    if header is None:
        raise Damaged("its header was erased")
    header.flags |= SPILLED
    header.data_checksum = checksum
    write_all(stub, packed := header.pack(), 0)
    return len(packed)


def copy_file(source: int, target: int, size: int) -> int:
    """Copy the first ``size`` bytes, and give their checksum."""
    position = checksum = 0
    # Not from malloc, which would keep the memory in each thread that has ever made a copy.
    buffer = memoryview(mmap.mmap(-1, MIB, mmap.MAP_PRIVATE))
    while position < size:
        chunk = buffer[: os.preadv(source, [buffer[: size - position]], position)]
        if not chunk:
            raise OSError(0, "it is shorter than it was")
        checksum = crc32(chunk, checksum)
        write_all(target, chunk, position)
        position += len(chunk)
    return checksum
