"""Moving named objects to disk and back. A stub, the header alone, keeps the name meanwhile."""

import logging
import os
from contextlib import suppress
from zlib import crc32

import msgspec

from tensorlib._errors import AccessDenied, Damaged
from tensorlib._limits import MIB
from tensorlib._shm.fill import write_all
from tensorlib._shm.objectfile import SPILLED, Header, read_header
from tensorlib._text import file_name, quoted

from . import background, pages
from .leases import lease
from .record import Record
from .space import Space

log = logging.getLogger("tensorlib")


class Spill:
    def __init__(self, space: Space, directory: str) -> None:
        self.bytes = 0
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

    def _file(self, oid: str) -> str:
        return os.path.join(self.path, oid)

    def keep_only(self, records: list[Record]) -> None:
        self.bytes = sum(record.disk_size for record in records)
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
        with suppress(OSError):
            fd = os.open(self._file(oid), os.O_PATH | os.O_NOFOLLOW)
            try:
                os.unlink(self._file(oid))
            finally:
                background.start(os.close, fd)

    async def write(self, record: Record) -> bool:
        """Spill an object, unless it is taken or changed meanwhile. A failure changes nothing."""
        files, size = self._files, record.size
        if files.is_held(record.id):  # taken since it was chosen, perhaps for writing
            return False
        fd = files.open_read(record.id)
        record.spilling = True  # cleared by whoever is given write access
        try:
            checksum = await background.in_thread(self._to_disk, fd, record)
            header = read_header(fd, size)
            unheld = (
                record.state == "stored" and record.spilling and (not files.leases or lease(fd))
            )
            if header and unheld:
                flags = header.flags | SPILLED
                self._stub(
                    record, msgspec.structs.replace(header, flags=flags, data_checksum=checksum)
                )
        finally:
            record.spilling = False
            if record.spilled:
                self._space.close_last(fd, size)
            else:
                os.close(fd)
                self._remove(record.id)
        return record.spilled

    def _to_disk(self, fd: int, record: Record) -> int:
        out = os.open(self._file(record.id), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        try:
            checksum = copy_file(fd, out, record.end)
            os.fsync(out)  # a full or failing disk may say so only now
            os.posix_fadvise(out, 0, 0, os.POSIX_FADV_DONTNEED)
        finally:
            os.close(out)
        return checksum

    def _stub(self, record: Record, header: Header) -> None:
        files, packed = self._files, header.pack()
        stub = files.create(record.id, files.sealed_mode, files.stubs)
        try:
            write_all(stub, packed, 0)
            files.link_over(record.id, files.stubs, file_name(record.name), files.names)
        except OSError:
            files.remove(record.id, files.stubs)
            raise
        finally:
            os.close(stub)
        files.remove(record.id, files.objects)
        record.flags |= SPILLED
        record.disk_size = record.end
        self.bytes += record.disk_size
        self._space.resize(record, pages.file_size(len(packed), False))

    async def read(self, record: Record, fd: int) -> None:
        """Fill a reserved file from disk, and check every byte."""
        stub = self._files.open_read(record.id, self._files.stubs)
        try:
            header = read_header(stub, 0)
        finally:
            os.close(stub)
        try:
            checksum = await background.in_thread(self._from_disk, record, fd)
            problem = None if header and checksum == header.data_checksum else "fails its checksum"
        except OSError as error:
            problem = f"cannot be read ({error.strerror})"
        if problem:
            raise Damaged(
                f"{quoted(record.name)} was spilled to {quoted(self._file(record.id))}, which "
                f"{problem}; restore that file, or put the tensor again"
            )

    def _from_disk(self, record: Record, fd: int) -> int:
        with open(self._file(record.id), "rb", buffering=0) as file:
            return copy_file(file.fileno(), fd, record.end)

    def discard(self, record: Record) -> None:
        """Remove the stub and the disk file of an object that was restored or lost its name."""
        self._files.remove(record.id, self._files.stubs)
        self.bytes -= record.disk_size
        record.disk_size = 0
        record.flags &= ~SPILLED
        self._remove(record.id)


def copy_file(source: int, target: int, size: int) -> int:
    """Copy the first ``size`` bytes, and give their checksum."""
    position = checksum = 0
    while position < size:
        chunk = os.pread(source, min(MIB, size - position), position)
        if not chunk:
            raise OSError(0, "it is shorter than it was")
        checksum = crc32(chunk, checksum)
        write_all(target, chunk, position)
        position += len(chunk)
    return checksum
