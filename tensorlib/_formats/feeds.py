"""Files that may be readable only forwards: those that a caller has opened, and downloads.

The tensors of .npy and safetensors go straight into the store. The other binary formats have their
directory at the end or are read twice, so they are first copied to a temporary file.
"""

import errno
import io
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import IO, Any, TypeAlias

import numpy as np

from .._core.dtype import Array
from .._core.errors import InvalidInput, LimitExceeded, ServiceUnavailable, UnsupportedType
from .._core.fill import write_all
from .._core.payload import Region, Stream
from .._core.text import format_size, quoted
from . import npy, safetensors
from .registry import HEAD_BYTES, detect
from .structure import CHUNK, Columns, Unsupported, check_length

Read: TypeAlias = Callable[[int], bytes]  # gives at most so many bytes, and none only at the end
# Begins at the start of the file each time, and gives its size too if that is known.
Opener: TypeAlias = Callable[[], AbstractContextManager[tuple[Read, int | None]]]
Progress: TypeAlias = Callable[[int, int], object]


def changed() -> InvalidInput:
    return InvalidInput("it changed while it was being read; load it again")


class Feed:
    """One file. To go back, as a put does when the service has restarted, it is opened again."""

    def __init__(self, opener: Opener, name: str | None) -> None:
        self._opener, self._name = opener, name
        self._opened = ExitStack()
        self._read: Read | None = None
        self._head, self._position = b"", 0
        self.size: int | None = None

    def close(self) -> None:
        self._read = None
        self._opened.close()

    def _take(self, count: int) -> bytes:
        pieces = []
        while count and self._read and (piece := self._read(min(count, CHUNK))):
            pieces.append(piece)
            count -= len(piece)
            self._position += len(piece)
        if count:
            self._read = lambda _: b""  # a terminal would wait for more
        return b"".join(pieces)

    def _between(self, start: int, end: int) -> bytes:
        """Fewer bytes only at the end of the file."""
        known = self._head[start:end]
        if (start := start + len(known)) == end:
            return known
        if self._read is None or self._position > start:
            self.close()
            self._read, self.size = self._opened.enter_context(self._opener())
            self._position = 0
            if self._take(len(self._head)) != self._head:
                raise changed()
        while self._position < start and self._take(min(CHUNK, start - self._position)):
            continue
        return known + self._take(end - start)

    def head(self, count: int) -> bytes:
        """The first bytes, which are kept."""
        if count > len(self._head):
            self._head = self._between(0, count)
        return self._head[:count]

    def format(self) -> str:
        return detect(self.head(HEAD_BYTES), self._name, is_local=False)

    def npy(self) -> Any:
        region = npy.describe(self.head(npy.header_size(self.head(12))), self.size)
        end = region.position + region.nbytes
        if not region.nbytes:
            self._finish(end)
        return npy.streamed(region, partial(self._stream, end, end, 0))

    def safetensors(self, columns: Columns, order: int = 0) -> tuple[dict[str, Any], Any]:
        """Its tensors and its metadata. Of several files, `order` says which is read first."""
        start = safetensors.header_size(self.head(8))
        regions, texts = safetensors.describe(self.head(start), self.size)
        end = start + sum(region.nbytes for region in regions.values())
        chosen = regions.keys() if columns is None else regions.keys() & columns
        filled = [regions[name] for name in chosen if regions[name].nbytes]
        if (chosen or columns is None) and not filled:
            self._finish(end)
        last = max((region.position + region.nbytes for region in filled), default=start)
        stream = partial(self._stream, last, end, order)
        return {
            k: r if isinstance(r, Unsupported) else stream(r) for k, r in regions.items()
        }, texts

    def _stream(self, last: int, end: int, order: int, region: Region) -> Stream:
        """`last` is where the wanted tensors end, and `end` where the file must."""

        def chunks() -> Iterator[Array]:
            stop = region.position + region.nbytes
            for start in range(region.position, stop, CHUNK):
                data = self._between(start, min(start + CHUNK, stop))
                if len(data) < min(CHUNK, stop - start):
                    check_length("the file", end, self._position)
                yield np.frombuffer(data, region.dtype)
            if region.nbytes and stop == last:
                self._finish(end)

        place = (order << 64) + region.position
        return Stream(region.dtype, region.shape, chunks, region.column_major, place)

    def _finish(self, end: int) -> None:
        """Before the seal, as a source checks its checksum or its version only at its end."""
        if self._between(end, end + 1):
            raise InvalidInput(f"the file is inconsistent: it goes on after byte {end}")
        check_length("the file", end, self._position)
        self.close()

    def copy_to(self, file: IO[bytes], advance: Callable[[int], object]) -> None:
        folder, done = tempfile.gettempdir(), 0
        self.head(HEAD_BYTES)
        fits = (self.size or 0) <= shutil.disk_usage(folder).free
        while fits and (data := self._between(done, done + CHUNK)):
            try:
                write_all(file.fileno(), data, done)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    raise
                fits = False
            done += len(data)
            advance(len(data))
        self.close()
        if not fits:
            raise LimitExceeded(
                f"this format is read from a temporary copy, and {quoted(folder)} has no room for "
                f"{format_size(self.size or done)}; set TMPDIR to a folder that has"
            )


class Given:
    """What a caller has opened, from its position to its end. It is left open."""

    def __init__(self, file: Any) -> None:
        if not callable(getattr(file, "read", None)):
            raise UnsupportedType(
                f"load takes a path, a URL or an open file, not {type(file).__name__}; give it "
                "bytes in an io.BytesIO, or use put for a value"
            )
        self._file, self._was_read = file, False
        self._start: int | None = None  # stays so if it cannot seek
        name = getattr(file, "name", None)
        self.name = (
            name if isinstance(name, str) and name not in ("<stdin>", "/dev/stdin") else None
        )

    def as_ordinary(self, stack: ExitStack) -> IO[bytes] | None:
        """A file for the readers of paths, if this is all of an ordinary one. Call it first."""
        file = self._file
        if isinstance(file, io.TextIOBase):
            raise _is_text()
        if getattr(file, "closed", False) or not getattr(file, "readable", lambda: True)():
            raise InvalidInput("it is not open for reading; open it with the mode 'rb'")
        with suppress(AttributeError, OSError):
            self._start = file.tell() if file.seekable() else None
        # Having a descriptor is not enough: that of a GzipFile has other bytes than it gives.
        raw = getattr(file, "raw", file)
        if self._start != 0 or type(raw) is not io.FileIO:
            return None
        if not stat.S_ISREG(os.fstat(raw.fileno()).st_mode):
            return None
        file.flush()
        stack.callback(file.seek, 0, os.SEEK_END)  # the two share a position
        own = io.FileIO(os.dup(raw.fileno()))
        own.name = self.name
        return stack.enter_context(io.BufferedReader(own))

    @contextmanager
    def open(self) -> Iterator[tuple[Read, int | None]]:
        if self._was_read and self._start is None:
            raise ServiceUnavailable(
                "the service restarted during the load, and this file cannot be read twice; "
                "open it anew and load it again"
            )
        if self._was_read:
            self._file.seek(self._start)
        yield self._read, None

    def _read(self, count: int) -> bytes:
        data = self._file.read(count)
        if isinstance(data, str):
            raise _is_text()
        if data is None:
            raise InvalidInput("it is in non-blocking mode; call os.set_blocking on it first")
        if not data and self._start and not self._was_read:
            raise InvalidInput(f"it is at its end, byte {self._start}; call seek(0) on it first")
        self._was_read = True
        return bytes(data)


def _is_text() -> UnsupportedType:
    return UnsupportedType("it is open as text; open it with the mode 'rb', or pass its .buffer")
