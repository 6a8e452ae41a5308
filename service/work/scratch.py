"""Bytes that wait for a slow client or for a helper process, kept out of memory."""

import os
import tempfile

from tensorlib._core.errors import StoreFull
from tensorlib._core.fill import write_all
from tensorlib._core.limits import KIB

from . import background

_HELD_BYTES = 16 * KIB


def temporary_file(folder: str | None) -> int:
    """A descriptor of a new file with no name, in ``folder`` or else $TMPDIR."""
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        return os.dup(file.fileno())


def discard(fd: int) -> None:
    """Close a temporary file. Freeing a large one is too slow for the event loop."""
    background.start(os.close, fd)


class Scratch:
    """Starts as ``held``, and moves to the temporary file ``fd`` when it grows.

    ``or_memory`` is for contents of bounded size, which are kept in a file in memory if no disk
    will take them. Its methods block, except ``close``.
    """

    def __init__(self, folder: str | None, *, or_memory: bool) -> None:
        self.held = b""
        self.fd: int | None = None
        self.size = 0
        self._folder = folder
        self._or_memory = or_memory

    def write(self, data: bytes | memoryview) -> None:
        if self.fd is None and self.size + len(data) <= _HELD_BYTES:
            self.held += data
        else:
            self._write(data)
        self.size += len(data)

    def fileno(self) -> int:
        if self.fd is None:
            self._write(b"")
        assert self.fd is not None
        return self.fd

    def _write(self, data: bytes | memoryview) -> None:
        try:
            if self.fd is None:
                self.fd = temporary_file(self._folder)
            self._append(self.fd, data)
        except OSError as error:
            if not self._or_memory:
                raise StoreFull(
                    f"this format needs a temporary file, which failed ({error.strerror}); set "
                    "TMPDIR or --spill-dir to a disk with room, or send .npy or safetensors"
                ) from None
            self._append(self._move_to_memory(), data)

    def _append(self, fd: int, data: bytes | memoryview) -> None:
        if self.held:
            write_all(fd, self.held, 0)
            self.held = b""
        write_all(fd, data, self.size)

    def _move_to_memory(self) -> int:
        on_disk, self.fd = self.fd, os.memfd_create("tensorlib-scratch")
        if on_disk is not None:
            try:
                done = 0
                while count := os.sendfile(self.fd, on_disk, done, self.size - done):
                    done += count
            finally:
                os.close(on_disk)
        return self.fd

    def close(self) -> None:
        fd, self.fd = self.fd, None
        if fd is not None:
            discard(fd)
