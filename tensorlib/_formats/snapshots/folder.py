"""A snapshot's folder: its lock, its index and its data files. Nothing read from it is trusted."""

import errno
import fcntl
import os
import re
import stat
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import FileIO
from typing import Annotated

import msgspec

from ..._core import limits, objectfile
from ..._core.errors import AccessDenied, Damaged, InvalidInput
from ..._core.fill import write_all
from ..._core.handle import Count, ObjectId
from ..._core.objectfile import PREFIX_SIZE, NewerFormat, data_start
from ..._core.protocol import ManifestSize, Moment, Size
from ..._core.text import quoted

try:  # the same checksum, many times as fast. A worker's installation does not have it.
    from zlib_ng.zlib_ng import crc32 as crc32
except ModuleNotFoundError:
    from zlib import crc32 as crc32

FORMAT = 1
PIECE = limits.MIB  # each has a checksum of its own, so that threads can share an object
# The same bytes twice, as without an index no data file could be used. The first is the commit.
INDEXES = "snapshot.index", "snapshot.index-copy"

_LOCK = "snapshot.lock"
_MAGIC = b"\x89TLSNP\r\n"
_LEAD = struct.Struct("<8sIIQ")
_INDEX_BYTES = 1024 * limits.MIB
_DATA = r"\A[0-9a-f]{32}\.tldata\Z"
_SCRATCH = re.compile(rf"{_DATA}|\Asnapshot\.index(-copy)?\.new\Z")
_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # opening a FIFO must not wait
_UNREADABLE = errno.ENOENT, errno.ELOOP, errno.ENXIO, errno.EIO, errno.EBADMSG, errno.EUCLEAN

DataFile = Annotated[str, msgspec.Meta(pattern=_DATA)]


class Saved(msgspec.Struct, array_like=True, gc=False):
    """One object. Its body, which is all that follows the name in its file, is in a data file."""

    id: ObjectId
    name: str
    named: bool  # else it is only a base, which may have had that name once
    version: Count
    created: Moment
    expires: Moment
    flags: Count
    format: Count
    manifest_size: ManifestSize
    data_size: Size
    bases: Annotated[tuple[ObjectId, ...], msgspec.Meta(max_length=limits.BASES)]
    file: DataFile
    offset: Size
    checksums: tuple[int, ...]

    @property
    def start(self) -> int:
        """Where the body begins in the object's file."""
        return PREFIX_SIZE + len(self.name.encode())

    @property
    def size(self) -> int:
        start = self.start
        return data_start(start - PREFIX_SIZE, self.manifest_size) + self.data_size - start


class Index(msgspec.Struct, array_like=True):
    taken: Moment
    prefix: str
    files: dict[DataFile, tuple[int, int]]  # the size and the st_mtime_ns of each
    objects: list[Saved]
    # The id of the store that began the folder. A restore hands it on to the next store.
    lineage: ObjectId = "0" * 32


class Unreadable(Exception):
    """What is wrong with a file, to follow its name."""


@contextmanager
def reading() -> Iterator[None]:
    """Tells a file's own faults from those that say nothing of it, which end the whole call."""
    try:
        yield
    except OSError as error:
        if error.errno not in _UNREADABLE:
            raise
        raise Unreadable(f"cannot be read ({error.strerror})") from None


class Folder:
    def __init__(self, path: str, fd: int) -> None:
        self.path = path
        self.faults: dict[str, str] = {}  # of the copies of the index
        self._fd = fd

    def named(self, file: str) -> str:
        return quoted(os.path.join(self.path, file), 4096)

    def open(self, file: str) -> FileIO:
        with reading():
            fd = os.open(file, _READ, dir_fd=self._fd)
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            os.close(fd)
            raise Unreadable("is not a regular file")
        return FileIO(fd)

    def stamp(self, file: str) -> tuple[int, int] | None:
        """What shows that a file has not been touched; None if it is missing."""
        with suppress(FileNotFoundError):
            found = os.stat(file, dir_fd=self._fd, follow_symlinks=False)
            return found.st_size, found.st_mtime_ns
        return None

    def index(self) -> Index | None:
        """None if no snapshot was ever finished here."""
        present, index = [file for file in INDEXES if self.stamp(file)], None
        for file in present:
            try:
                packed = self._read_index(file)
                index = index or msgspec.msgpack.decode(packed, type=Index)
            except Unreadable as fault:
                self.faults[file] = str(fault)
            except (msgspec.DecodeError, ValueError, RecursionError) as error:
                self.faults[file] = f"is malformed ({quoted(str(error), 100)})"
        if present and index is None:
            raise Damaged(
                "; ".join(f"{self.named(file)} {fault}" for file, fault in self.faults.items())
                + "; put the index back from a backup, or use another folder"
            )
        if index and INDEXES[0] not in present:
            self.faults[INDEXES[0]] = "is missing"
        if index and any(saved.format > objectfile.FORMAT for saved in index.objects):
            raise self._newer()
        return index

    def _newer(self) -> NewerFormat:
        return NewerFormat(
            f"the snapshot in {quoted(self.path)} is in a newer format than this release reads; "
            "upgrade tensorlib"
        )

    def _read_index(self, file: str) -> bytes:
        with self.open(file) as opened, reading():
            lead = opened.read(_LEAD.size).ljust(_LEAD.size, b"\0")
            magic, revision, checksum, size = _LEAD.unpack(lead)
            if magic != _MAGIC:
                raise Unreadable("is not a snapshot's index")
            if size > _INDEX_BYTES or os.fstat(opened.fileno()).st_size != _LEAD.size + size:
                raise Unreadable("has the wrong size")
            packed = opened.readall()
        # The checksum covers the format, so that a flipped bit is not taken for a later release.
        if crc32(packed, crc32(lead[:12])) != checksum:
            raise Unreadable("fails its checksum")
        if revision > FORMAT:
            raise self._newer()
        return packed

    def create(self, file: str) -> FileIO:
        """For its owner alone, and for the folder's group if the folder passes that on."""
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
        made, folder = FileIO(os.open(file, flags, 0o600, dir_fd=self._fd), "r+"), os.stat(self._fd)
        with suppress(OSError):  # some file systems have neither owners nor modes
            if folder.st_mode & stat.S_ISGID:
                os.fchmod(made.fileno(), 0o600 | folder.st_mode & 0o060)
            if not os.geteuid():  # so that a service can restore what root wrote into its folder
                os.fchown(made.fileno(), folder.st_uid, -1)
        return made

    def commit(self, index: Index) -> None:
        """Its data files are synced already. On return it is the snapshot, through a power cut."""
        packed = msgspec.msgpack.encode(index)
        if len(packed) > _INDEX_BYTES:
            raise InvalidInput("the snapshot's index would pass 1 GiB; take one for each prefix")
        checksum = crc32(packed, crc32(_MAGIC + struct.pack("<I", FORMAT)))
        for file in INDEXES:
            with self.create(f"{file}.new") as made:
                write_all(made.fileno(), _LEAD.pack(_MAGIC, FORMAT, checksum, len(packed)), 0)
                write_all(made.fileno(), packed, _LEAD.size)
                os.fsync(made.fileno())
        os.fsync(self._fd)
        for file in INDEXES:
            os.rename(f"{file}.new", file, src_dir_fd=self._fd, dst_dir_fd=self._fd)

    def keep_only(self, index: Index | None) -> None:
        """Remove what earlier snapshots and cut ones left. Other people's files stay."""
        os.fsync(self._fd)  # first, so that no power cut brings back an index that needs them
        for file in os.listdir(self._fd):
            if _SCRATCH.match(file) and not (index and file in index.files):
                os.unlink(file, dir_fd=self._fd)

    @contextmanager
    def lock(self, to_write: bool) -> Iterator[None]:
        if to_write:
            with suppress(FileExistsError):
                self.create(_LOCK).close()
        elif not self.stamp(_LOCK):  # a copy, perhaps on a read-only mount
            yield
            return
        # NFS gives an exclusive lock only on a file that is open for writing.
        fd = os.open(_LOCK, _READ | os.O_RDWR * to_write, dir_fd=self._fd)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX if to_write else fcntl.LOCK_SH)
            yield
        finally:
            with suppress(OSError):  # closing is not enough if another thread has forked
                fcntl.flock(fd, fcntl.LOCK_UN)
            os.close(fd)


def _make(path: str) -> None:
    if os.path.lexists(path):
        return
    _make(parent := os.path.dirname(path))
    with suppress(FileExistsError):
        os.mkdir(path, 0o700)
    fd = os.open(parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


@contextmanager
def locked(path: str, to_write: bool) -> Iterator[Folder]:
    """It waits for a snapshot that is being written there, and a writer waits for readers too."""
    try:
        with ExitStack() as stack:
            if to_write:
                _make(path)
            stack.callback(os.close, fd := os.open(path, os.O_RDONLY | os.O_DIRECTORY))
            folder = Folder(path, fd)
            stack.enter_context(folder.lock(to_write))
            yield folder
    except PermissionError as error:
        if isinstance(error, AccessDenied):
            raise
        raise AccessDenied(
            f"user {os.geteuid()} may not {'write' if to_write else 'read'} the snapshot in "
            f"{quoted(path)}; give that user the folder and its files, or use another folder"
        ) from None
