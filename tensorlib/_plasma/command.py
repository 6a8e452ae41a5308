"""The plasma_store command: a temporary store, and a socket that tells clients where it is.

The store's service is a child of this process. Whichever of the two outlives the other removes
the store, so its memory goes even after kill -9.
"""

import argparse
import errno
import fcntl
import glob
import json
import mmap
import os
import shutil
import signal
import socket
import stat
import struct
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, NoReturn

import tensorlib as tl

# Room for a header and for the layer's own names, so that one object can have all of -m.
_HEADROOM = 5 * mmap.PAGESIZE
_MARK = "plasma_store.lock"
_CREDENTIALS = struct.Struct("iII")  # process, user and group
_START_SECONDS = 60
_STOPS = signal.SIGTERM, signal.SIGINT


def _socket() -> socket.socket:
    # Plasma's own socket is a stream, so each side refuses the other's at once.
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def ask(path: str) -> tuple[str, int] | None:
    """The directory and capacity of the store at a socket; None if nothing listens there."""
    with _socket() as connection:
        connection.setblocking(True)  # or a full backlog would be an error
        try:
            connection.connect(path)
            peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            # Anyone can listen at a free path in /tmp, and `get` runs what the store holds.
            if _CREDENTIALS.unpack(peer)[1] != os.geteuid():
                raise PermissionError
            connection.settimeout(_START_SECONDS)
            answer = connection.recv(8192)
        except (FileNotFoundError, ConnectionError):
            return None
        except PermissionError:
            raise tl.AccessDenied(
                f"the socket {path!r} is another user's; run the store and its clients as one user"
            ) from None
        except OSError as error:
            other = error.errno == errno.EPROTOTYPE
            raise tl.ServiceUnavailable(
                f"another program, such as pyarrow's Plasma, listens at {path!r}; "
                "stop it, and run tensorlib's plasma_store"
                if other
                else f"cannot use the socket {path!r}: {error}"
            ) from None
    if not answer:  # it ended while it was starting
        return None
    directory, capacity = json.loads(answer)
    return directory, capacity


@contextmanager
def _listening(path: str) -> Iterator[socket.socket]:
    with suppress(FileNotFoundError):
        found = os.lstat(path)
        if not stat.S_ISSOCK(found.st_mode) or found.st_uid != os.geteuid():
            raise tl.InvalidInput(f"{path!r} is not a socket of yours; give -s another path")
        if ask(path):
            raise tl.Busy(f"a store is running at {path!r}; stop it, or give -s another path")
        os.unlink(path)
    with _socket() as listener:
        os.fchmod(listener.fileno(), 0o600)  # the file is then never open to others
        try:
            listener.bind(path)
        except OSError as error:
            raise tl.InvalidInput(
                f"cannot listen at {path!r} ({error.strerror or error}); give -s another path"
            ) from None
        own = os.lstat(path)
        try:
            listener.listen(socket.SOMAXCONN)
            yield listener
        finally:
            with suppress(FileNotFoundError):
                if os.path.samestat(own, os.lstat(path)):
                    os.unlink(path)


def _mark(directory: str) -> BinaryIO:
    """Leave a file in a store that is locked for as long as this process lives."""
    path = os.path.join(directory, _MARK)
    file = open(f"{path}.new", "xb")  # noqa: SIM115
    fcntl.flock(file, fcntl.LOCK_EX)
    os.rename(file.name, path)
    return file


def _sweep(folder: str) -> None:
    """Remove this user's stores whose command and service were both killed at once."""
    for path in glob.glob(f"{folder}/*/{_MARK}"):
        with suppress(OSError):
            found = os.lstat(directory := os.path.dirname(path))
            if found.st_uid == os.geteuid() and found.st_mode == stat.S_IFDIR | 0o700:
                with open(path, "rb") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(directory)


def _answer(listener: socket.socket, answer: bytes) -> None:
    while listener.fileno() >= 0:
        try:
            with listener.accept()[0] as connection:
                connection.send(answer)
        except OSError:  # the client has left, or descriptors have run out for now
            time.sleep(0.001)


def _stop(*_: object) -> NoReturn:
    for number in _STOPS:
        signal.signal(number, signal.SIG_IGN)  # a second one must not cut the clean-up short
    sys.exit(0)


def _serve(path: str, memory: int) -> NoReturn:
    with (
        _listening(path) as listener,
        tl.temporary_store(capacity=memory + _HEADROOM) as store,
        _mark(store.path),
    ):
        _sweep(os.path.dirname(store.path))
        stats = store.stats()
        # The service gives less than it is asked for if /dev/shm or a memory limit is smaller.
        capacity = memory if stats.capacity > memory else stats.capacity - _HEADROOM
        if capacity < memory:
            _say(f"there is room for only {capacity} bytes; enlarge /dev/shm or the memory limit")
        _say(f"serving {capacity} bytes at {path!r}, from the store {store.path}")
        answer = json.dumps([store.path, capacity]).encode()
        threading.Thread(target=_answer, args=(listener, answer), daemon=True).start()
        os.waitid(os.P_PID, stats.pid, os.WEXITED | os.WNOWAIT)
        raise tl.ServiceUnavailable("the store's service has ended, and its objects are gone")


def _say(text: str) -> None:
    print(f"plasma_store: {text}", file=sys.stderr, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="plasma_store",
        description="Run a store for tensorlib.plasma. Its objects go when this command ends.",
        add_help=False,  # -h meant huge pages
    )
    add = parser.add_argument
    add("-m", metavar="BYTES", type=int, required=True, help="the store's capacity")
    add("-s", metavar="SOCKET", required=True, help="the path that clients connect to")
    add("-d", metavar="DIR", help="has no effect: the memory is always in /dev/shm")
    add("-h", action="store_true", help="has no effect: huge pages are used where they can be")
    add("--help", action="help", help="show this help")
    given = parser.parse_args()
    if given.m <= 0 or not given.s:
        parser.error("-m needs a number of bytes above 0, and -s needs a path")
    if given.d and os.path.normpath(given.d) != "/dev/shm":
        _say(f"the memory is in /dev/shm, not in {given.d!r}, as -d has no effect")
    for number in _STOPS:
        signal.signal(number, _stop)
    try:
        _serve(given.s, given.m)
    except (tl.TensorlibError, OSError) as error:
        _say(f"error: {error}")
        sys.exit(1)


if __name__ == "__main__":
    main()
