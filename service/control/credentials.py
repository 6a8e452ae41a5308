"""What a peer of the control socket may do, by the credentials that the kernel gives for it."""

import ctypes
import os
import socket
import struct

from ..settings import Settings

READER, WRITER, OWNER = 1, 2, 3

_SO_PEERGROUPS = 59


def check(settings: Settings) -> None:
    """Raise if these settings cannot be enforced here."""


def role_of(connection: socket.socket, settings: Settings) -> int:
    _, uid, gid = struct.unpack(
        "iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    )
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
