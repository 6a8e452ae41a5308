"""The store's directory, as its one service sees it.

Every path is relative to a descriptor, so a service whose directory was removed can never touch
a new store at the same path.
"""

import fcntl
import logging
import os
import signal
from contextlib import suppress

import msgspec

from tensorlib._core import directory, ring
from tensorlib._core.directory import FOLDERS
from tensorlib._core.errors import AccessDenied, Busy, InvalidInput
from tensorlib._core.objectfile import DRAFT_MODE
from tensorlib._core.text import quoted

from ...failures import NO_ROOM, TRANSIENT
from ...settings import Settings
from .access import admit
from .leases import lease, leases_work

log = logging.getLogger("tensorlib")

DRAFTS = "drafts"
_LINEAGES, _MOST_LINEAGES = "lineages", 1000
_RESTORING = "restoring"  # has the id of a store that is being filled, until store.json does
_FILES = ("lock", "journal", "receipts", "staging", "service.log", "token", "read-token")
_OWN = {*FOLDERS, ring.FOLDER, DRAFTS, _LINEAGES, _RESTORING, *_FILES, "lost+found"}
_FOLDER = os.O_RDONLY | os.O_DIRECTORY
_READ = os.O_RDONLY | os.O_NOFOLLOW
_WRITE = os.O_RDWR | os.O_NOFOLLOW


def new_id() -> str:
    return os.urandom(16).hex()


def already_served(path: str) -> Busy:
    return Busy(
        f"another service is running on {quoted(path)}; use it, stop it with "
        "`tensorlib stop`, or give --store another directory"
    )


class Files:
    def __init__(self, settings: Settings) -> None:
        self.path = settings.store
        self.groups = {g for g in (settings.read_group, settings.write_group) if g is not None}
        self.sealed_mode = 0o444 if self.groups else 0o400
        self._leftovers: set[tuple[str | bytes, int]] = set()
        # The modes below must hold whatever the caller's umask is, and nothing that the service
        # or Python makes may be open for others to write.
        os.umask(0o022)
        signal.signal(signal.SIGIO, signal.SIG_IGN)  # sent when an open meets one of our leases
        self.root = _claim(self.path)
        found = directory.read_description(self.path)
        if found is None and (foreign := set(os.listdir(self.root)) - _OWN - {directory.SOCKET}):
            raise InvalidInput(
                f"{quoted(self.path)} is not a store and has other files, such as "
                f"{quoted(min(foreign))}; give --store a new or empty directory"
            )
        self.description = found or directory.Description(directory.STORE_FORMAT, new_id())
        self._lock = os.open("lock", os.O_RDWR | os.O_CREAT, 0o600, dir_fd=self.root)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise already_served(self.path) from None
        admit(self.root, self.groups)
        self.objects, self.names, self.stubs, self.queues, self.damaged = map(self._folder, FOLDERS)
        self.channels, self.drafts = self._folder(ring.FOLDER), self._folder(DRAFTS)
        self.leases = leases_work(self.root)
        self.awaits_restore = found is None and self._begin(bool(settings.restore))

    def _begin(self, restores: bool) -> bool:
        """For a store that no service has announced. Says whether it is to be restored."""
        was_cut = _RESTORING in os.listdir(self.root)
        if was_cut:  # its id is kept, as its spilled files are found and removed by that
            with open(os.open(_RESTORING, _READ, dir_fd=self.root), "rb") as file:
                self.description = msgspec.json.decode(file.read(), type=directory.Description)
        if not restores:
            if was_cut:
                log.warning("a restore of this store was cut short, so it has only some names")
            return False
        if was_cut:  # no client has had the store, so all that is in it came from the snapshot
            for folder in (self.names, self.stubs, self.objects):
                for entry in os.listdir(folder):
                    self.remove(entry, folder)
            self.remove("journal", self.root)
            self.remove(_LINEAGES, self.root)
        elif os.listdir(self.objects) or os.listdir(self.names):  # only store.json was removed
            return False
        self.write_whole(_RESTORING, msgspec.json.encode(self.description), 0o600)
        return True

    def _folder(self, name: str) -> int:
        with suppress(FileExistsError):
            os.mkdir(name, 0o700 if name == "damaged" else 0o755, dir_fd=self.root)
        return os.open(name, _FOLDER | os.O_NOFOLLOW, dir_fd=self.root)

    def describe(self) -> None:
        """Write store.json, whose presence tells clients that the store is there."""
        self.write_whole(directory.DESCRIPTION, msgspec.json.encode(self.description), 0o644)
        self.remove(_RESTORING, self.root)

    def inherited(self) -> list[str]:
        with suppress(FileNotFoundError), open(os.open(_LINEAGES, _READ, dir_fd=self.root)) as file:
            return file.read().split()
        return []

    def inherit(self, lineage: str) -> None:
        lineages = [*self.inherited(), lineage][-_MOST_LINEAGES:]
        self.write_whole(_LINEAGES, "\n".join(lineages).encode(), 0o600)

    def write_whole(self, name: str, content: bytes, mode: int) -> None:
        with suppress(FileNotFoundError), open(os.open(name, _READ, dir_fd=self.root), "rb") as old:
            if old.read() == content:  # so that a restart needs no room on a full tmpfs
                return
        self.remove("staging", self.root)
        fd = os.open("staging", _WRITE | os.O_CREAT | os.O_EXCL, mode, dir_fd=self.root)
        try:
            with open(fd, "wb") as file:
                file.write(content)
            os.rename("staging", name, src_dir_fd=self.root, dst_dir_fd=self.root)
        finally:
            self.remove("staging", self.root)

    def is_intact(self) -> bool:
        try:
            return all(
                os.path.samestat(os.stat(os.path.join(self.path, name)), os.fstat(fd))
                for name, fd in (("names", self.names), ("objects", self.objects))
            )
        except OSError as error:
            return error.errno in (*TRANSIENT, *NO_ROOM)

    def free_bytes(self) -> int:
        volume = os.fstatvfs(self.root)
        if volume.f_files and volume.f_favail < 4:  # out of inodes; links count too
            return 0
        return volume.f_bavail * volume.f_frsize if volume.f_blocks else 1 << 62

    def create(self, oid: str, mode: int = DRAFT_MODE, folder: int | None = None) -> int:
        folder = self.objects if folder is None else folder
        self._clear(oid, folder)
        return os.open(oid, _WRITE | os.O_CREAT | os.O_EXCL, mode, dir_fd=folder)

    def open_read(self, oid: str, folder: int | None = None) -> int:
        return os.open(oid, _READ, dir_fd=self.objects if folder is None else folder)

    def open_draft(self, oid: str) -> int:
        return os.open(oid, _WRITE, dir_fd=self.objects)

    def open_sealed_for_writing(self, oid: str) -> int:
        os.chmod(oid, self.sealed_mode | 0o200, dir_fd=self.objects)
        try:
            return self.open_draft(oid)
        finally:
            with suppress(OSError):  # the bit is the owner's alone, and the next start clears it
                os.chmod(oid, self.sealed_mode, dir_fd=self.objects)

    def rename(self, old: str, new: str) -> None:
        os.rename(old, new, src_dir_fd=self.objects, dst_dir_fd=self.objects)

    def link(self, source: str | bytes, folder: int, entry: str | bytes, into: int) -> None:
        self._clear(entry, into)
        os.link(source, entry, src_dir_fd=folder, dst_dir_fd=into)

    def link_over(self, source: str | bytes, folder: int, entry: str | bytes, into: int) -> None:
        """Link in one step over whatever is there, so that readers never see a gap."""
        self.link(source, folder, "staging", self.root)
        try:
            os.rename("staging", entry, src_dir_fd=self.root, dst_dir_fd=into)
        except OSError:
            self.discard("staging", self.root)
            raise

    def remove(self, entry: str | bytes, folder: int) -> None:
        try:  # noqa: SIM105 (on every delete)
            os.unlink(entry, dir_fd=folder)
        except FileNotFoundError:
            pass

    def discard(self, entry: str | bytes, folder: int) -> None:
        """``remove`` for cleaning up, which must not fail its request: it is tried again later."""
        try:
            self.remove(entry, folder)
        except OSError:
            self._leftovers.add((entry, folder))

    def sweep(self) -> None:
        for leftover in list(self._leftovers):
            with suppress(OSError):
                self._clear(*leftover)

    def _clear(self, entry: str | bytes, folder: int) -> None:
        """Before an entry is made, so that a later sweep cannot take it for the leftover."""
        if self._leftovers and (entry, folder) in self._leftovers:
            self.remove(entry, folder)
            self._leftovers.remove((entry, folder))

    def is_held(self, oid: str, *, by_writer: bool = False) -> bool | None:
        """Whether any process has the file open or mapped. None where leases cannot tell."""
        if not self.leases:
            return None
        fd = self.open_read(oid)  # a fresh one: a lease does not see its own description
        try:
            return not lease(fd, fcntl.F_RDLCK if by_writer else fcntl.F_WRLCK)
        finally:
            os.close(fd)


def _claim(path: str) -> int:
    directory.check_default_owner(path)
    try:
        os.makedirs(os.path.dirname(path), 0o755, exist_ok=True)
        with suppress(FileExistsError):
            os.mkdir(path, 0o700)
        fd = os.open(path, _FOLDER)
    except OSError as error:
        raise AccessDenied(
            f"cannot make a store at {quoted(path)}: {error.strerror}; give --store a directory "
            "on a writable tmpfs"
        ) from None
    if (owner := os.fstat(fd).st_uid) != os.geteuid():
        raise AccessDenied(
            f"{quoted(path)} belongs to user {owner}; run the service as that user, or give "
            "--store a new directory inside it"
        )
    return fd
