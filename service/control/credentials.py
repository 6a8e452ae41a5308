"""What a peer of the control socket may do, by the credentials that the kernel gives for it."""

import ctypes
import os
import socket
import struct
from contextlib import suppress
from pathlib import Path

from tensorlib._core.errors import InvalidInput

from ..settings import Settings

READER, WRITER, OWNER = 1, 2, 3

_SO_PEERGROUPS = 59
_ALL_IDS = 2**32 - 1


def check(settings: Settings) -> None:
    """Raise if these settings cannot be enforced here."""
    if settings.read_group is None and settings.write_group is None:
        return  # the directory's mode admits only those who may do everything
    if fault := find_fault(settings.write_group):
        cause, remedy = fault
        raise InvalidInput(f"access by group cannot be enforced here: {cause}; {remedy}")


def find_fault(write_group: int | None = None) -> tuple[str, str] | None:
    """Why a reader could pass for a writer or for the owner here, and the remedy."""
    if not _names_the_peer():
        return (
            "the kernel does not tell who is at the other end of a socket, as under gVisor",
            "leave out --read-group and --write-group and run the clients as the service's user, "
            "or use another container runtime",
        )
    if os.geteuid() == _unmapped("uid"):
        return (
            f"every user from outside this user namespace appears as {os.geteuid()}, "
            "which is the service's own",
            "run the service as another user",
        )
    if write_group is not None and write_group == _unmapped("gid"):
        return (
            f"every group from outside this user namespace appears as {write_group}",
            "give --write-group another group",
        )
    return None


def _unmapped(kind: str) -> int | None:
    """The id that stands for all those that this user namespace lacks, if it lacks any."""
    try:
        counts = Path(f"/proc/self/{kind}_map").read_text().split()[2::3]
    except FileNotFoundError:  # a kernel without user namespaces
        return None
    if sum(map(int, counts)) >= _ALL_IDS:
        return None
    try:
        return int(Path(f"/proc/sys/kernel/overflow{kind}").read_text())
    except OSError:
        return 65534


def _names_the_peer() -> bool:
    """Have a child connect. Some sandboxes answer with the credentials of whoever asks.

    Only its pid can differ from ours without privileges. Real peers are never judged by theirs,
    which is 0 for one in another PID namespace.
    """
    address = f"\0tensorlib-{os.urandom(16).hex()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address)
        listener.listen()
        listener.settimeout(30)
        if not (child := os.fork()):
            try:
                listener.close()
                peer = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
                peer.connect(address)
                peer.recv(1)  # some kernels forget the pid of a peer that has ended
            finally:
                os._exit(0)
        try:
            with listener.accept()[0] as connection:
                return _peer(connection) == (child, os.geteuid(), os.getegid())
        finally:
            listener.close()
            with suppress(ChildProcessError):  # where SIGCHLD is ignored
                os.waitpid(child, 0)


def _peer(connection: socket.socket) -> tuple[int, int, int]:
    return struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))


def role_of(connection: socket.socket, settings: Settings) -> int:
    _, uid, gid = _peer(connection)
    if uid in (0, os.geteuid()):
        return OWNER
    # Through libc, as Python's getsockopt stops at 256 groups.
    others, size = (ctypes.c_uint32 * 65536)(), ctypes.c_uint32(4 * 65536)
    failed = ctypes.CDLL(None).getsockopt(
        connection.fileno(), socket.SOL_SOCKET, _SO_PEERGROUPS, others, ctypes.byref(size)
    )
    groups = {gid, *others[: 0 if failed else size.value // 4]}
    if settings.write_group in groups:
        return WRITER
    return READER if settings.read_group in groups else 0
