"""Rebuilding the service's state from the directory, which is the truth."""

import logging
import os
import stat

import msgspec

from tensorlib._core.directory import file_name, name_of_file, parse_queue_entry, raw_name
from tensorlib._core.errors import Damaged, InvalidInput, TensorlibError
from tensorlib._core.links import Base, needs_of
from tensorlib._core.objectfile import (
    CACHED,
    DRAFT_MODE,
    LINK,
    SHARED,
    SPILLED,
    Header,
    NewerFormat,
    data_start,
    pack_draft,
    read_header,
)
from tensorlib._core.text import quoted

from .journal import ADDS, REMOVES, Journal
from .lifecycle import Ledger, Record, State
from .linux import pages
from .linux.files import Files, new_id

log = logging.getLogger("tensorlib")


class Found(msgspec.Struct, gc=False):
    """What is kept of one file. That leaves out its manifest, which can be 16 MiB."""

    mode: int
    size: int
    header: Header | None = None
    manifest_size: int = 0
    problem: str | None = None
    needs: list[Base] | None = None  # a link's bases
    moved: str | None = None


class Recovery:
    """Reads the whole store first, so that one in a newer format is refused untouched."""

    def __init__(self, files: Files, ledger: Ledger) -> None:
        self.stored: list[Record] = []  # each list oldest first
        self.queued: list[tuple[str, Record]] = []
        # Those with no name. One that a retry or a pickle may yet ask for is "shared", and has
        # the token of that retry if it is known.
        self.loose: list[tuple[Record, bytes | None]] = []
        self.maxsizes: dict[str, int] = {}
        self._files = files
        self._ledger = ledger
        self._by_inode: dict[int, Found] = {}
        self._names = self._scan(files.names)
        self._queues = self._scan(files.queues)
        self._objects = self._scan(files.objects)
        self._stubs = self._scan(files.stubs)

    def _scan(self, folder: int) -> dict[str, Found]:
        found = {}
        with os.scandir(folder) as entries:
            for entry in entries:
                known = self._by_inode.get(entry.inode())
                if known is None:
                    known = self._by_inode[entry.inode()] = self._read(entry, folder)
                found[entry.name] = known
        return found

    def _read(self, entry: os.DirEntry[str], folder: int) -> Found:
        status = entry.stat(follow_symlinks=False)
        found = Found(status.st_mode, status.st_size)
        if not stat.S_ISREG(found.mode):
            found.problem = "it is not a regular file"
            return found
        try:
            fd = self._files.open_read(entry.name, folder)
            try:
                found.header = read_header(fd, found.size)
            finally:
                os.close(fd)
            if found.header and found.header.flags & LINK:
                found.needs, found.moved = needs_of(found.header.manifest)
        except NewerFormat as error:
            raise NewerFormat(f"{quoted(entry.name)} in the store: {error}") from None
        except (Damaged, InvalidInput, PermissionError) as error:
            found.problem, found.header = str(error), None
        if found.header:
            found.manifest_size, found.header.manifest = len(found.header.manifest), b""
        return found

    def repair(self, journal: Journal, undelivered: dict[str, bytes]) -> None:
        """Mend the directory, and enter its objects in the ledger."""
        files, awaited = self._files, dict[str, bytes | None](undelivered)
        self._check_links()
        for entry, found in self._names.items():
            expected = raw_name(os.fsencode(entry))
            if record := self._linked(entry, files.names, found, expected):
                self.stored.append(record)
        for entry, found in self._queues.items():
            self._queue_entry(entry, found)
        self.stored.sort(key=lambda record: record.version)
        self.queued.sort(key=lambda item: item[1].version)
        live = {record.id: record for record in self.stored}
        live.update((record.id, record) for _, record in self.queued)

        def landed(action: int, oid: str) -> bool:
            found = self._objects.get(oid)
            if action == REMOVES:
                if oid not in live and found and found.header and not found.header.name:
                    awaited.setdefault(oid)  # a queue's item on its way to its consumer
                return oid not in live
            if action == ADDS and oid not in live and found and found.header:
                self._unseal(oid, found, found.header)
                return False
            return oid in live or bool(found and found.header)

        headers = (found.header for found in self._by_inode.values())
        own = (header for header in headers if header and not header.flags & CACHED)
        journal.settle(max((header.version for header in own), default=0), landed)
        needed = {base.id for found in self._names.values() for base in found.needs or ()}
        for oid, stub in self._stubs.items():
            if oid in needed and oid not in live and oid not in self._objects and stub.header:
                os.chmod(oid, files.sealed_mode, dir_fd=files.stubs)
                self._record(oid, stub, "shelved")
            elif oid not in live or not live[oid].spilled:
                files.remove(oid, files.stubs)
        for oid, found in self._objects.items():
            if oid not in live:
                self._loose(oid, found, awaited)
            elif live[oid].spilled:
                files.remove(oid, files.objects)
        # A link that has lost its name may still be held, so it keeps its bases too.
        records = self._ledger.records
        for link in self._by_inode.values():
            if link.header and link.needs and (record := records.get(link.header.id)):
                bases = (records.get(base.id) for base in link.needs)
                usable = (base for base in bases if base and (record.spilled or not base.spilled))
                self._ledger.bind(record, tuple(usable))

    def _check_links(self) -> None:
        """Set aside the links that lack a base, and finish a rename that was cut."""
        headers = (found.header for found in self._by_inode.values())
        present = {header.id for header in headers if header and not header.flags & SPILLED}
        stubs, moved = {oid for oid, found in self._stubs.items() if found.header}, set()
        for entry, found in list(self._names.items()):
            on_disk = stubs if found.header and found.header.flags & SPILLED else ()
            if all(base.id in present or base.id in on_disk for base in found.needs or ()):
                moved.add(found.moved)
            else:
                self._set_aside(entry, self._files.names, "it links to an object that is missing")
                del self._names[entry]
        for entry, found in list(self._names.items()):
            if found.header and found.header.id in moved:
                self._files.remove(entry, self._files.names)
                del self._names[entry]

    def _linked(self, entry: str, folder: int, found: Found, name: bytes) -> Record | None:
        files, header = self._files, found.header
        if header is None or header.name != name or not _is_name(name):
            self._set_aside(entry, folder, found.problem or "its header does not match its link")
            return None
        state: State = "spilled" if header.flags & SPILLED else "stored" if name else "queued"
        record = self._record(header.id, found, state)
        home, there = (
            (files.stubs, self._stubs) if record.spilled else (files.objects, self._objects)
        )
        if there.get(header.id) is not found:
            files.link_over(entry, folder, header.id, home)
        if stat.S_IMODE(found.mode) != files.sealed_mode:
            os.chmod(entry, files.sealed_mode, dir_fd=folder)
        return record

    def _queue_entry(self, entry: str, found: Found) -> None:
        name, suffix = parse_queue_entry(os.fsencode(entry))
        limit = suffix.removeprefix("max=")
        if not name or not _is_name(name.encode()) or not (limit.isascii() and limit.isdigit()):
            self._set_aside(entry, self._files.queues, "it is not a queue's entry")
        elif limit != suffix:
            self.maxsizes[name] = int(limit)
        elif record := self._linked(entry, self._files.queues, found, b""):
            self.queued.append((name, record))

    def _set_aside(self, entry: str, folder: int, problem: str) -> None:
        kept = new_id()
        os.rename(entry, kept, src_dir_fd=folder, dst_dir_fd=self._files.damaged)
        log.error(
            "%s is damaged: %s. It is set aside as damaged/%s in the store; put it again, "
            "and remove that file to free its memory",
            quoted(name_of_file(os.fsencode(entry))),
            problem,
            kept,
        )

    def _unseal(self, oid: str, found: Found, header: Header) -> None:
        """The crash came between header and link: it is a draft, whose writer will retry."""
        fd = self._files.open_sealed_for_writing(oid)
        try:
            os.pwrite(fd, pack_draft(header.name, found.manifest_size, header.data_size), 0)
        finally:
            os.close(fd)
        self._objects[oid] = msgspec.structs.replace(found, header=None)

    def _loose(self, oid: str, found: Found, awaited: dict[str, bytes | None]) -> None:
        files, header = self._files, found.header
        if not stat.S_ISREG(found.mode):
            self._set_aside(oid, files.objects, "it is not a regular file")
        elif found.problem or (header and (header.id != oid or header.flags & SPILLED)):
            files.remove(oid, files.objects)  # half made, pooled, or the twin of one set aside
        else:
            os.chmod(oid, files.sealed_mode if header else DRAFT_MODE, dir_fd=files.objects)
            if header is None:
                self.loose.append((self._record(oid, found, "abandoned"), None))
            elif header.flags & CACHED:
                self.stored.append(self._record(oid, found, "stored"))
            else:
                state: State = "shared" if header.flags & SHARED or oid in awaited else "retired"
                self.loose.append((self._record(oid, found, state), awaited.get(oid)))

    def _record(self, oid: str, found: Found, state: State) -> Record:
        """Never reusable: its path may have gone out over HTTP before the restart."""
        header, end = found.header, found.size
        if header:
            end = data_start(len(header.name), found.manifest_size) + header.data_size
        return self._ledger.add(Record(oid, pages.file_size(found.size, False), end, state), header)


def _is_name(name: bytes) -> bool:
    try:
        return not name or bool(file_name(name.decode()))
    except (TensorlibError, UnicodeError):
        return False
