"""Failing one system call, in this process or, run as a script, in the real service.

``close`` is left out, as Linux releases the descriptor whatever it returns. So is unlocking a
whole file, which takes no resource.
"""

import ctypes
import fcntl
import mmap
import os
import socket
import struct
import sys
import threading
from pathlib import Path

from tensorlib._client import attach, pickling, reader
from tensorlib._core import mapping, ring

CALLS = {
    os: """chmod fchmod fstat fstatvfs fsync ftruncate link listdir open posix_fadvise
        posix_fallocate pread preadv pwrite pwritev read rename stat unlink""",
    fcntl: "fcntl",
    socket.socket: "__init__ accept bind connect getsockopt recv_into recvmsg_into send sendmsg",
}


class Fuse:
    """Fails the Nth call from now. It lives in a file, so that another process can set it."""

    _FIELDS = struct.Struct("ii24p")

    def __init__(self, path):
        with open(path, "a+b") as file:
            file.truncate(self._FIELDS.size)
            self._memory = mmap.mmap(file.fileno(), 0)
        self._lock = threading.Lock()

    def set(self, calls, code=0):
        self._FIELDS.pack_into(self._memory, 0, calls, code, b"")

    @property
    def failed(self):
        """The name of the call that it failed, if any."""
        return self._FIELDS.unpack_from(self._memory)[2].decode()

    def step(self, name):
        with self._lock:
            calls, code, _ = self._FIELDS.unpack_from(self._memory)
            if calls:
                self._FIELDS.pack_into(
                    self._memory, 0, calls - 1, code, name.encode() * (calls == 1)
                )
        return code if calls == 1 else 0

    def install(self, patch=setattr, applies=lambda: True):
        def failing(name, function):
            def call(*args, **options):
                wraps = "fileno" in options  # a socket made from a descriptor is no system call
                unlocks = name == "fcntl" and args[-1] is ring.UNLOCK
                if not (wraps or unlocks) and applies() and (code := self.step(name)):
                    raise OSError(code, os.strerror(code))
                return function(*args, **options)

            return call

        def map_or_fail(*args, real=mapping._mmap):
            if applies() and (code := self.step("mmap")):
                ctypes.set_errno(code)
                return mapping._FAILED
            return real(*args)

        for owner, names in CALLS.items():
            for name in names.split():
                patch(owner, name, failing(name, getattr(owner, name)))
        patch(mapping, "_mmap", map_or_fail)
        for module in (attach, pickling, reader):  # the extension leaves any failure to these
            patch(module, "native", None)


if __name__ == "__main__":
    import tensorlib_service.peers.transfer  # noqa: F401  (an import must not be what fails)
    from tensorlib_service.cli import main
    from tensorlib_service.store import writes

    writes._PAUSES = (0.001,)  # before a draft is sealed as a copy, hundreds of times
    Fuse(Path(sys.argv[sys.argv.index("--store") + 1]).with_name("fuse")).install()
    main()
