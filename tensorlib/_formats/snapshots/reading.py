"""Restoring a snapshot. Each object is checked before it is sealed, and a bad one is passed by."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import lru_cache, partial
from io import FileIO

import msgspec

from ..._core import protocol
from ..._core.directory import file_name
from ..._core.errors import (
    AlreadyExists,
    Busy,
    Damaged,
    InvalidInput,
    LimitExceeded,
    NotFound,
    StoreFull,
)
from ..._core.fill import BYTES_PER_THREAD, mapped_for_writing, write_all
from ..._core.links import Base, Needs, decode_link
from ..._core.manifest import Manifest, decode_manifest, format_of, unpacked
from ..._core.objectfile import EVICTABLE, LINK, MUTABLE, SMALL
from ..._core.parallel import run_all, thread_count
from ..._core.protocol import NO_TOKEN, PAGE_ITEMS, Reinstate, Target
from ..._core.text import quoted
from . import Restored, Service
from .folder import PIECE, Folder, Saved, Unreadable, crc32, locked, reading

_decode_needs = msgspec.msgpack.Decoder(Needs).decode
_READ_AHEAD = 36 * PIECE  # all of a shared file
_BATCH_BYTES = protocol.MESSAGE_BYTES - 64
_MOST_TOLD = 20  # files in the error's message, and names for each


class Incomplete(Damaged):
    """All else was restored. `faults` has a sentence for each damaged file."""

    faults: list[str]


def restore_snapshot(service: Service, path: str, prefix: str, replace: bool) -> Restored:
    missing = NotFound(f"there is no snapshot in {quoted(path)}; `tensorlib snapshot` writes one")
    try:
        with suppress(PermissionError):  # which opening it explains
            os.lstat(path)
    except FileNotFoundError:
        raise missing from None
    with locked(path, to_write=False) as folder, ExitStack() as stack:
        if (index := folder.index()) is None:
            raise missing
        now = time.time()
        chosen = [s for s in index.objects if s.named and s.name.startswith(prefix)]
        live = [saved for saved in chosen if not 0 < saved.expires <= now]
        # This is asked even for no names, so that an old service refuses before it changes.
        names, existing = [] if replace else [saved.name[:200] for saved in live], set[str]()
        for first in range(0, len(names) or 1, PAGE_ITEMS // 2):
            existing.update(service.call(protocol.Existing(names[first : first + PAGE_ITEMS // 2])))
        wanted = [saved for saved in live if saved.name not in existing]
        reader = _Reader(service, folder, index.objects, wanted, replace, stack)
        # In the order of their puts, which is also the order in which a full store lets them go.
        for saved in reader.not_in_batches(sorted(wanted, key=lambda saved: saved.version)):
            try:
                reader.restore(saved)
            except StoreFull as error:
                raise StoreFull(
                    f"{reader.names} of {len(wanted)} names are restored, and {quoted(saved.name)} "
                    f"does not fit: {error}"
                ) from None
        if index.prefix.startswith(prefix):
            service.call(protocol.Inherit(index.lineage))
    faults = [f"{folder.named(f)} {why}, which lost nothing" for f, why in folder.faults.items()]
    for (file, why), lost in reader.lost.items():
        more = f" and {len(lost) - _MOST_TOLD} more" * (len(lost) > _MOST_TOLD)
        told = ", ".join(map(quoted, lost[:_MOST_TOLD]))
        faults.append(f"{folder.named(file)} {why}, which lost {told}{more}")
    if faults:
        more = f"; and so on, {len(faults)} in all" * (len(faults) > _MOST_TOLD)
        incomplete = Incomplete(
            f"{reader.names} of {len(wanted)} names are restored, but the snapshot is damaged: "
            f"{'; '.join(faults[:_MOST_TOLD])}{more}. Put those files back from a backup and "
            "restore again, or put the lost names; the next snapshot here forgets them"
        )
        incomplete.faults = faults
        raise incomplete
    kept = len(existing) + reader.existing
    return Restored(index.taken, reader.names, reader.nbytes, len(chosen) - len(live), kept)


class _Reader:
    def __init__(
        self,
        service: Service,
        folder: Folder,
        objects: list[Saved],
        wanted: list[Saved],
        replace: bool,
        stack: ExitStack,
    ) -> None:
        self.names = self.nbytes = self.existing = 0
        self.lost = defaultdict[tuple[str, str], list[str]](list)  # by the file and its fault
        self._service, self._folder, self._replace = service, folder, replace
        self._by_id = {saved.id: saved for saved in objects}
        self._links = Counter(base for saved in wanted for base in saved.bases)
        self._new_ids: dict[str, str] = {}
        self._faults: dict[str, tuple[str, str]] = {}  # by the object's id
        self._open: tuple[str, FileIO, int] | None = None  # the last data file, and its size
        self._buffer = memoryview(bytearray(PIECE))  # a new one would cost a fault for each page
        self._announced: set[str] = set()  # the files that the kernel was told to read
        stack.callback(self._close)

    def _close(self) -> None:
        if self._open:
            self._open[1].close()
        self._open = None

    def not_in_batches(self, objects: list[Saved]) -> Iterator[Saved]:
        """Restore runs of small objects with one request each. The others are given in their turn,
        and so is any that fails, for `restore` to find out why."""
        batch: list[tuple[Saved, Reinstate]] = []
        room = _BATCH_BYTES
        for saved in objects:
            request = None
            if not saved.flags & LINK and not saved.bases and _is_small(saved, saved.size):
                with suppress(Unreadable, InvalidInput, Damaged):
                    request = self._request(saved, True)[0]
            size = len(request.body) + 2 * saved.start + 100 if request and request.body else None
            if size is None or size > room or len(batch) == PAGE_ITEMS:
                yield from self._send(batch)
                batch, room = [], _BATCH_BYTES
            if request and size:
                batch.append((saved, request))
                room -= size
            else:
                yield saved
        yield from self._send(batch)

    def _send(self, batch: list[tuple[Saved, Reinstate]]) -> list[Saved]:
        """Gives those that were not restored."""
        ids = self._service.call(protocol.ReinstateEach([r for _, r in batch])) if batch else []
        for (saved, _), oid in zip(batch, ids, strict=False):
            self._new_ids[saved.id] = oid
            self.names += 1
            self.nbytes += saved.size
        return [saved for saved, _ in batch[len(ids) :]]

    def restore(self, saved: Saved) -> None:
        try:
            fault = next(filter(None, map(self._base, saved.bases)), None) or self._try(saved, True)
        except AlreadyExists:  # put meanwhile. A link that needs it gets it with no name.
            self.existing += 1
            return
        if fault:
            self.lost[fault].append(saved.name)
        else:
            self.names += 1

    def _base(self, oid: str) -> tuple[str, str] | None:
        base = self._by_id.get(oid)
        if base is None or oid in self._new_ids:  # the link's own check finds the first
            return None
        return self._faults.get(oid) or self._try(base, False)

    def _try(self, saved: Saved, named: bool) -> tuple[str, str] | None:
        """The file at fault and what is wrong with it, if the object cannot be restored."""
        try:
            self._new_ids[saved.id] = self._store(saved, named)
            self.nbytes += saved.size
            return None
        except Unreadable as fault:
            why = str(fault)
        except (InvalidInput, NotFound, Damaged) as error:
            why = f"has an object that is malformed ({quoted(str(error), 200)})"
        self._faults[saved.id] = saved.file, why
        return saved.file, why

    def _file_of(self, saved: Saved) -> int:
        if not self._open or self._open[0] != saved.file:
            self._close()
            file = self._folder.open(saved.file)
            self._open = saved.file, file, os.fstat(file.fileno()).st_size
            if saved.file not in self._announced:
                # The disk works while the service reserves. And a shared file is in the order of
                # the names, so it would otherwise be read a few pages at a time.
                self._announced.add(saved.file)
                for at in range(0, min(self._open[2], _READ_AHEAD), PIECE):
                    os.posix_fadvise(file.fileno(), at, PIECE, os.POSIX_FADV_WILLNEED)
        if saved.offset + saved.size > self._open[2]:  # before any room is made for it
            raise Unreadable("is shorter than it was")
        if len(saved.checksums) != -(-saved.size // PIECE):
            raise Unreadable("does not match the index")
        return self._open[1].fileno()

    def _request(self, saved: Saved, named: bool) -> tuple[Reinstate, memoryview, int]:
        """With its body if that fits. Also the body's first pieces, and its whole size."""
        if named or saved.name:
            file_name(saved.name)
        fd, size, flags = self._file_of(saved), saved.size, saved.flags
        # The pieces with the manifest, which are all that a small object or a link has.
        length = min(size, saved.manifest_size + -saved.manifest_size % PIECE)
        head = self._buffer[:length] if length <= PIECE else memoryview(bytearray(length))
        for done in range(0, len(head), PIECE):
            _read(fd, saved, done, head[done : done + PIECE])
        packed = bytes(head[: saved.manifest_size])
        if flags & LINK:
            if saved.data_size:
                raise InvalidInput("a link has no data of its own")
            head = memoryview(packed := self._relinked(saved, packed))
            size, has_columns = len(packed), _columns_in(decode_link(packed, 0))
        else:
            check = _has_columns_once if len(packed) <= 256 else _has_columns
            has_columns = check(packed, saved.data_size)
        target = Target(saved.name if named else None, self._replace, link=bool(flags & LINK))
        target.mutable, target.evictable = bool(flags & MUTABLE), bool(flags & EVICTABLE)
        facts = saved.name, saved.version, saved.created, saved.expires, self._links[saved.id]
        request = Reinstate(target, *facts, len(packed), saved.data_size)
        request.has_columns = has_columns
        if _is_small(saved, size) and not has_columns:
            request.body = bytes(head)
        return request, head, size

    def _store(self, saved: Saved, named: bool) -> str:
        request, head, size = self._request(saved, named)
        if request.body:
            return self._service.call(request)
        # A base's file needs the name that it had, as links count from the start of the file.
        place = Target(saved.name or None, self._replace or not named)
        fd, sizes = self._file_of(saved), (request.manifest_size, saved.data_size)
        draft = self._service.call(protocol.Create(NO_TOKEN, place, *sizes))
        try:
            try:
                write_all(out := self._service.fd(), head, saved.start)
                _copy(fd, saved, range(len(head), size, PIECE), out, draft, self._buffer)
            except LimitExceeded as error:  # this process's limits say nothing of the file
                raise Busy(str(error)) from None
            finally:
                self._service.close_fds()
            request.draft = draft.id
            return self._service.call(request)
        except (Unreadable, InvalidInput, NotFound, Damaged, AlreadyExists):
            self._service.call(protocol.Abort(draft.id))
            raise

    def _relinked(self, saved: Saved, packed: bytes) -> bytes:
        """A link's manifest, with the ids that its bases have now. Its rename is long finished."""
        needs = unpacked(_decode_needs, packed)
        if not all(base.id in saved.bases and base.id in self._new_ids for base in needs.bases):
            raise InvalidInput("it links to an object that is not in the snapshot")
        bases = [Base(self._new_ids[base.id], base.size) for base in needs.bases]
        return msgspec.msgpack.encode(msgspec.structs.replace(needs, bases=bases, moved=None))


def _is_small(saved: Saved, size: int) -> bool:
    return saved.start + size + 64 <= SMALL


def _columns_in(manifest: Manifest) -> bool:
    return format_of([manifest.tree, manifest.tables]) > 1


def _has_columns(packed: bytes, data_size: int) -> bool:
    return _columns_in(decode_manifest(packed, data_size))


_has_columns_once = lru_cache(maxsize=256)(_has_columns)  # many small objects have one manifest


def _read(fd: int, saved: Saved, done: int, piece: memoryview) -> None:
    with reading():
        count = os.preadv(fd, [piece], saved.offset + done)
    if count < len(piece) or crc32(piece) != saved.checksums[done // PIECE]:
        raise Unreadable("fails its checksum")


def _copy(
    fd: int, saved: Saved, starts: range, out: int, draft: protocol.Created, buffer: memoryview
) -> None:
    """The pieces of a body that begin at `starts`, into a draft."""
    if not draft.huge:  # where a mapping would cost a fault for each page
        for done in starts:
            _read(fd, saved, done, piece := buffer[: starts.stop - done])
            write_all(out, piece, saved.start + done)
        return
    with mapped_for_writing(out, draft.size) as memory:
        body = memory[saved.start : saved.start + starts.stop].data
        tasks = [partial(_read, fd, saved, done, body[done : done + PIECE]) for done in starts]
        run_all(tasks, thread_count(starts.stop, BYTES_PER_THREAD // 2))
