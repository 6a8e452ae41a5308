"""A store's directory: the rules for its paths and names, and reading it with no service."""

import errno
import os
import re
import stat
import time
from contextlib import suppress
from functools import lru_cache

import msgspec

from . import limits
from .errors import AccessDenied, Busy, Damaged, InvalidInput, LimitExceeded, UnsupportedType
from .objectfile import SMALL, Header, NewerFormat, read_header
from .text import quoted

STORE_FORMAT = 1
DESCRIPTION = "store.json"
SOCKET = "control.sock"
FOLDERS = OBJECTS, NAMES, STUBS, QUEUES, DAMAGED = "objects", "names", "stubs", "queues", "damaged"

# The folders are flat, so a name's "/" is stored as a control character, which no name may hold.
_SLASH = b"\x1f"
_SUFFIX = b"\x1e"
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")

_READ = os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW
_NO_SUCH_PATH = (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ELOOP, errno.ENAMETOOLONG)
_LEASE_TIMEOUT = 5.0


class Description(msgspec.Struct):
    """What store.json says of a store, and of the service that last ran on it."""

    format: int
    id: str = ""
    url: str | None = None
    origin: str | None = None
    spill_dir: str | None = None


def file_name(name: str) -> bytes:
    """Check a tensor's or a queue's name, and give its entry in a flat directory."""
    if not isinstance(name, str):
        raise UnsupportedType(f"a name must be a str, not {type(name).__name__}")
    return _file_name(name)


@lru_cache(maxsize=1024)
def _file_name(name: str) -> bytes:
    if _CONTROL.search(name):
        raise InvalidInput(f"the name {quoted(name)} has a control character; remove it")
    encoded = name.encode()
    if len(encoded) > limits.NAME_BYTES:
        raise LimitExceeded(
            f"the name {quoted(name, 40)} has {len(encoded)} bytes of UTF-8; "
            f"shorten it to {limits.NAME_BYTES}"
        )
    if not {"", ".", ".."}.isdisjoint(name.split("/")):
        raise InvalidInput(
            f"the name {quoted(name)} has an empty, '.' or '..' part; use one like 'models/base'"
        )
    return encoded.replace(b"/", _SLASH)


def raw_name(entry: bytes) -> bytes:
    """The name that a directory entry stands for, in the bytes that a header has."""
    return entry.replace(_SLASH, b"/")


def name_of_file(entry: bytes) -> str:
    return raw_name(entry).decode(errors="replace")


def queue_entry(queue: str, suffix: str) -> bytes:
    """The entry in `queues/` of an item, whose suffix is a number, or of a limit: `max=N`."""
    return file_name(queue) + _SUFFIX + suffix.encode()


def parse_queue_entry(entry: bytes) -> tuple[str, str]:
    """The queue's name and the suffix, both unchecked."""
    queue, _, suffix = entry.partition(_SUFFIX)
    return name_of_file(queue), name_of_file(suffix)


def object_file(oid: str) -> str:
    """The path of an object's file within its store."""
    return f"{OBJECTS}/{oid}"


def own_default_path() -> str:
    return f"/dev/shm/tensorlib-{os.geteuid()}"


def resolve_path(path: str | os.PathLike[str] | None) -> str:
    return os.path.abspath(path or os.environ.get("TENSORLIB_STORE") or own_default_path())


def check_default_owner(path: str) -> None:
    """Anyone can create the default directory, as /dev/shm is open to all."""
    if path != own_default_path() or not os.path.lexists(path):
        return
    found = os.lstat(path)
    if found.st_uid != os.geteuid() or not stat.S_ISDIR(found.st_mode) or found.st_mode & 0o022:
        raise AccessDenied(
            f"{path} is not a directory that only you can change (its owner is user "
            f"{found.st_uid}); remove it, or set TENSORLIB_STORE to another place"
        )


def _denied(path: str) -> AccessDenied:
    return AccessDenied(
        f"user {os.geteuid()} may not read the store {quoted(path)}; start its service with "
        "--read-group or --write-group, and run this program in that group"
    )


def read_description(path: str) -> Description | None:
    """None where there is no store."""
    try:
        with open(os.path.join(path, DESCRIPTION), "rb", buffering=0) as file:
            description = msgspec.json.decode(file.read(1 << 16), type=Description)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except PermissionError:
        raise _denied(path) from None
    except (msgspec.DecodeError, ValueError) as error:
        raise Damaged(f"{DESCRIPTION} in {quoted(path)} is damaged ({error}); remove it") from None
    if description.format > STORE_FORMAT:
        raise NewerFormat(
            f"the store {quoted(path)} has format {description.format}, and this release reads "
            f"{STORE_FORMAT}; upgrade tensorlib, or use another store"
        )
    return description


class Directory:
    """The paths of one store, and the safe way to open its files."""

    __slots__ = ("copy_on_write", "names", "objects", "path", "stubs")

    def __init__(self, path: str, copy_on_write: bool = True) -> None:
        self.path = path
        self.copy_on_write = copy_on_write  # else sealed objects are mapped read-only
        self.names, self.objects, self.stubs = (
            os.fsencode(f"{path}/{folder}/") for folder in (NAMES, OBJECTS, STUBS)
        )

    def origin(self) -> str | None:
        description = read_description(self.path)
        return description.origin if description else None

    def path_of(self, name: bytes) -> bytes:
        """The link of a name as a header has it."""
        return self.names + name.replace(b"/", _SLASH)

    def mark_read(self, name: bytes) -> None:
        """Open a name's link, which is how the service learns that it is in use."""
        with suppress(OSError):
            os.close(os.open(self.path_of(name), _READ))

    def open(
        self, path: bytes, timeout: float | None = None
    ) -> tuple[int, Header | None, os.stat_result] | None:
        """Open a file and read its header; None if there is no file. The caller closes it."""
        deadline, denials = 0.0, 0
        while True:
            try:
                fd = os.open(path, _READ)
            except (FileNotFoundError, NotADirectoryError):
                return None
            except PermissionError:
                if (denials := denials + 1) < 8:
                    continue  # a file that was just taken for reuse is closed to other users
                raise _denied(self.path) from None
            except BlockingIOError:
                # The service holds a lease for microseconds, unless it was stopped just then.
                wait = min(timeout + 1, _LEASE_TIMEOUT) if timeout else _LEASE_TIMEOUT
                deadline = deadline or time.monotonic() + wait
                if time.monotonic() > deadline:
                    raise Busy(
                        "the service holds a lease on this tensor and does not let go; "
                        "if it is stopped, continue or kill it"
                    ) from None
                time.sleep(0.0001)
                continue
            except OSError as error:
                if error.errno != errno.ELOOP:
                    raise
                raise Damaged(
                    f"{quoted(os.fsdecode(path))} is a symbolic link; remove it"
                ) from None
            try:
                found = os.fstat(fd)
                # Between the look-up and the open the file may have been freed and reused.
                # Now that it is open it cannot be, so the path is checked before the header.
                if found.st_size <= SMALL or is_at(found.st_ino, path):
                    return fd, read_header(fd, found.st_size), found
            except Damaged as error:
                os.close(fd)
                raise type(error)(f"{quoted(os.fsdecode(path))}: {error}") from None
            except BaseException:
                os.close(fd)
                raise
            os.close(fd)

    def current(self, name: str) -> Header | None:
        """The header of a name's current version, unless that has expired."""
        header = self.header(self.names + file_name(name))
        return None if header is None or has_expired(header) else header

    def header(self, path: bytes) -> Header | None:
        opened = self.open(path)
        if opened is None:
            return None
        os.close(opened[0])
        return opened[1]


def is_at(inode: int, path: bytes) -> bool:
    try:
        return os.stat(path).st_ino == inode
    except FileNotFoundError:
        return False


def is_folder(path: str | bytes) -> bool:
    """Unlike `os.path.isdir`, it does not take a passing failure to mean that a store is gone."""
    try:
        return stat.S_ISDIR(os.stat(path).st_mode)
    except OSError as error:
        if error.errno in _NO_SUCH_PATH:
            return False
        raise
    except ValueError:  # a null byte
        return False


def has_expired(header: Header) -> bool:
    return 0 < header.expires <= time.time()
