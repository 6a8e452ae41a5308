"""Taking a snapshot. New data goes into new files, and a new index then replaces the old one."""

import errno
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from io import FileIO

from msgspec.structs import replace

from ..._core import protocol
from ..._core.directory import Directory
from ..._core.errors import Damaged, InvalidInput
from ..._core.fill import write_all
from ..._core.limits import MIB
from ..._core.links import needs_of
from ..._core.objectfile import EVICTABLE, LINK, MUTABLE, Header, read_header
from ..._core.text import quoted
from . import Service, Snapshot
from .folder import PIECE, Folder, Index, Saved, Unreadable, crc32, locked, reading

# Smaller objects share files, since each file costs a sync.
_OWN_FILE = 4 * MIB
_SHARED_FILE = 32 * MIB


def take_snapshot(
    service: Service, directory: Directory, path: str, prefix: str, overwrite: bool
) -> Snapshot:
    try:
        with locked(path, to_write=True) as folder:
            return _take(service, directory, folder, prefix, overwrite)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise OSError(
            error.errno,
            f"{os.strerror(error.errno)}; any earlier snapshot here is whole. A new one needs "
            "room for what has changed, beside it, so free or enlarge this disk",
            path,
        ) from None


def _check_successor(folder: Folder, earlier: Index, prefix: str, lineages: list[str]) -> None:
    """Raise if the new snapshot would lack names that nobody has deleted or replaced."""
    if not earlier.prefix.startswith(prefix):
        had = f"the prefix {quoted(earlier.prefix)}" if earlier.prefix else "all names"
        raise InvalidInput(
            f"{quoted(folder.path)} has a snapshot of {had}, which one of {quoted(prefix)} would "
            "replace; give each prefix a folder of its own"
        )
    if earlier.objects and earlier.lineage not in lineages:
        raise InvalidInput(
            f"{quoted(folder.path)} has the snapshot of another store, or of this one before a "
            "reboot, and not all of it was restored here; restore it first, use another folder, "
            "or discard it with overwrite=True or --overwrite"
        )


def _take(
    service: Service, directory: Directory, folder: Folder, prefix: str, overwrite: bool
) -> Snapshot:
    earlier, begun = folder.index(), service.call(protocol.Capture(prefix))
    if earlier and not overwrite:
        _check_successor(folder, earlier, prefix, begun.lineages)
    lineage = earlier.lineage if earlier and earlier.lineage in begun.lineages else None
    folder.keep_only(earlier)
    try:
        with ExitStack() as stack:
            writer = _Writer(service, directory, folder, earlier, stack)
            while (page := service.call(protocol.NextCaptured())) is not None:
                for oid, name in page:
                    writer.add(oid, name)
            index = writer.finish(begun.taken, prefix)
        index.lineage = lineage or begun.lineages[0]
        folder.commit(index)
    except BaseException:
        with suppress(OSError):  # by the index that is there, as the commit may have happened
            folder.keep_only(folder.index())
        raise
    folder.keep_only(index)
    if writer.lost:
        name, why = next(iter(writer.lost.items()))
        more = f" and {len(writer.lost) - 1} more" * (len(writer.lost) > 1)
        raise Damaged(
            f"the snapshot is written without {quoted(name)}{more}, damaged in the store ({why}); "
            "put or delete what is damaged, and take it again"
        )
    names, nbytes = sum(s.named for s in index.objects), sum(s.size for s in index.objects)
    return Snapshot(begun.taken, names, nbytes, writer.written, begun.left_out)


def _likeness(saved: Saved) -> tuple[object, ...]:
    """What an object has in common with its restored self, whose id is new."""
    return saved.name, saved.created, saved.manifest_size, saved.data_size


def _pieces(fd: int, start: int, size: int, checksum: int | None = None) -> Iterator[bytes]:
    """Copies, so that a checksum is of what is written even while a mutable tensor changes.

    `checksum` is that of a spilled object's whole file.
    """
    found = 0 if checksum is None else crc32(os.pread(fd, start, 0))
    for done in range(0, size, PIECE):
        with reading():
            piece = os.pread(fd, wanted := min(PIECE, size - done), start + done)
        if len(piece) < wanted:
            raise Unreadable("is shorter than it was")
        if checksum is not None:
            found = crc32(piece, found)
        yield piece
    if checksum is not None and found != checksum:
        raise Unreadable("fails its checksum")


class _Writer:
    def __init__(
        self,
        service: Service,
        directory: Directory,
        folder: Folder,
        earlier: Index | None,
        stack: ExitStack,
    ) -> None:
        self.written = 0
        self.lost: dict[str, str] = {}  # names, and what is wrong with each
        self._service, self._directory, self._folder = service, directory, folder
        self._objects: dict[str, Saved] = {}
        before, stamps = (earlier.objects, earlier.files) if earlier else ([], {})
        untouched = {file for file, stamp in stamps.items() if folder.stamp(file) == stamp}
        self._unchanged = {s.id: s for s in before if s.file in untouched and not s.flags & MUTABLE}
        self._untouched = untouched
        self._alike = {_likeness(saved): saved for saved in before}
        self._shared: FileIO | None = None  # the file that small objects are going into
        self._shared_name, self._shared_size = "", 0
        stack.callback(lambda: self._shared.close() if self._shared else None)

    def add(self, oid: str, name: str) -> None:
        try:
            saved = self._object(oid)
            for base in saved.bases:
                self._object(base)
            saved.named = True
        except Unreadable as fault:
            self.lost[name] = f"its file {fault}"
        except Damaged as error:
            self.lost[name] = str(error)

    def _object(self, oid: str) -> Saved:
        if oid not in self._objects:
            same = self._unchanged.get(oid)
            self._objects[oid] = replace(same, named=False) if same else self._save(oid)
        return self._objects[oid]

    def _save(self, oid: str) -> Saved:
        opened = self._directory.open(self._directory.objects + oid.encode())
        if opened is not None:
            with FileIO(opened[0]):
                return self._copy(oid, opened[0], opened[1], None)
        checksum = self._service.call(protocol.OpenCaptured(oid))
        try:
            fd = self._service.fd()
            with reading():
                header = read_header(fd, os.fstat(fd).st_size)
            return self._copy(oid, fd, header, checksum)
        finally:
            self._service.close_fds()

    def _copy(self, oid: str, fd: int, header: Header | None, checksum: int | None) -> Saved:
        if header is None or header.id != oid:
            raise Unreadable("has lost its header")
        bases = needs_of(header.manifest)[0] if header.flags & LINK else []
        flags = header.flags & (MUTABLE | EVICTABLE | LINK)
        facts = header.version, header.created, header.expires, flags, header.format
        sizes, ids = (len(header.manifest), header.data_size), tuple(base.id for base in bases)
        saved = Saved(oid, header.name.decode(), False, *facts, *sizes, ids, "", 0, ())
        source, alike = (fd, saved.start, saved.size, checksum), self._alike.get(_likeness(saved))
        if not alike or not self._is_on_disk(alike, _pieces(*source)):
            try:
                place = self._write(_pieces(*source), saved.size)
                return replace(saved, file=place[0], offset=place[1], checksums=place[2])
            except Unreadable:  # in the store, so the folder may have the last sound copy
                if not alike or flags & (LINK | MUTABLE) or alike.file not in self._untouched:
                    raise
        return replace(saved, file=alike.file, offset=alike.offset, checksums=alike.checksums)

    def _is_on_disk(self, saved: Saved, pieces: Iterable[bytes]) -> bool:
        with suppress(Unreadable, ValueError), self._folder.open(saved.file) as file:
            there = _pieces(file.fileno(), saved.offset, saved.size)
            trios = zip(pieces, there, saved.checksums, strict=True)
            return all(new == old and crc32(new) == checksum for new, old, checksum in trios)
        return False

    def _write(self, pieces: Iterable[bytes], size: int) -> tuple[str, int, tuple[int, ...]]:
        if size >= _OWN_FILE:
            with self._folder.create(name := _new_name()) as file:
                checksums = self._write_at(file, 0, pieces)
                _sync(file)
            return name, 0, checksums
        if self._shared_size >= _SHARED_FILE:
            self._end_shared()
        if self._shared is None:
            self._shared_name = _new_name()
            self._shared = self._folder.create(self._shared_name)
        offset, self._shared_size = self._shared_size, self._shared_size + size
        return self._shared_name, offset, self._write_at(self._shared, offset, pieces)

    def _write_at(self, file: FileIO, position: int, pieces: Iterable[bytes]) -> tuple[int, ...]:
        checksums = []
        for piece in pieces:
            checksums.append(crc32(piece))
            write_all(file.fileno(), piece, position)
            position += len(piece)
            self.written += len(piece)
        return tuple(checksums)

    def _end_shared(self) -> None:
        if self._shared:
            with self._shared:
                _sync(self._shared)
        self._shared, self._shared_size = None, 0

    def finish(self, taken: float, prefix: str) -> Index:
        """It moves what is left in a file that is mostly unused, so that the file can go."""
        objects, used = list(self._objects.values()), Counter[str]()
        for saved in objects:
            used[saved.file] += saved.size
        sparse = {file for file in used if used[file] < self._stamp(file)[0] / 2}
        for saved in objects:
            if saved.file in sparse and saved.file != self._shared_name:
                # The checksums stay, so that any damage moves with the bytes and is still found.
                with suppress(Unreadable), self._folder.open(saved.file) as file:
                    pieces = _pieces(file.fileno(), saved.offset, saved.size)
                    saved.file, saved.offset, _ = self._write(pieces, saved.size)
        self._end_shared()
        files = {saved.file for saved in objects}
        return Index(taken, prefix, {file: self._stamp(file) for file in sorted(files)}, objects)

    def _stamp(self, file: str) -> tuple[int, int]:
        if (stamp := self._folder.stamp(file)) is None:
            raise Damaged(f"{self._folder.named(file)} was removed meanwhile; take it again")
        return stamp


def _new_name() -> str:
    return f"{os.urandom(16).hex()}.tldata"


def _sync(file: FileIO) -> None:
    os.fsync(file.fileno())
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # it is not read until a reboot
