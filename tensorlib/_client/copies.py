"""An object that was read into this process's own memory."""

import os
import threading
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from .._bundle import Bundle
from .._core.dtype import Array, as_bits, numpy_dtype
from .._core.errors import Damaged, InvalidInput
from .._core.fill import flat_bytes
from .._core.handle import Handle, Place
from .._core.manifest import format_of
from .._core.memory import aligned_bytes
from .._core.native import native
from .._core.objectfile import LINK, Header
from .._core.payload import Stream
from .._core.text import quoted
from .._ingest import plan
from .._interop.dlpack import aligned_copy
from .._source import Sourced
from .connection import Link
from .opening import Attached, Opened

_reading: dict[int, int] = {}  # the descriptors that are being copied from, and by which thread


def _close_after_fork() -> None:
    # A copy can take seconds, and a child forked meanwhile would hold the file for all its life.
    for fd, thread in list(_reading.items()):
        if thread != threading.get_ident():
            del _reading[fd]
            with suppress(OSError):  # one that came from the service went with its connection
                os.close(fd)


os.register_at_fork(after_in_child=_close_after_fork)


class Copied(Opened):
    """Its memory is the object's data alone, and is writable. It holds nothing in the store."""

    __slots__ = ()
    copy_on_write = True
    is_shared = False
    mapping = None
    start = 0

    def __init__(
        self, link: Link, fd: int, header: Header, found: os.stat_result, writable: bool = False
    ) -> None:
        """The open descriptor holds the file, so the service cannot reuse it during the copy."""
        self.link = link
        if header.flags & LINK:
            mapped = Attached(link, fd, header, found)
            self.header, self.memory = _gather(mapped.root(), mapped.metadata, header)
        else:
            self.header, self.manifest = header, header.decode()
            self.memory = _read(fd, header.data_start, header.data_size)

    def is_current(self) -> bool:
        current = self.directory.current(self.name or "")
        return current is not None and current.id == self.header.id

    def whole(self) -> Handle:
        raise InvalidInput("a copy has no handle; get the name without copy=True, or share it")

    def reduce(self, value: Sourced) -> tuple[Any, ...] | None:
        """A view or a member is pickled alone. The whole keeps its name and its metadata."""
        if self.node_at(value.__tensorlib_part__()[1]).place == Place():
            return _unpickle, (self.header.pack(), self.memory.tobytes())
        if not isinstance(value, Bundle):
            return None
        header, memory = _gather(value, None, Header(self.header.id, 0, b"", b"", 0, 0.0))
        return _unpickle, (header.pack(), memory.tobytes())


class _Unpickled(Copied):
    __slots__ = ()

    def is_current(self) -> bool:
        if self.name is None:
            return True
        raise InvalidInput(f"a copy that was pickled knows no store; get {quoted(self.name)} again")


def _unpickle(packed: bytes, data: bytes) -> Any:
    """Pickles name this function. The header says which format they have."""
    source = object.__new__(_Unpickled)
    source.packed, source.memory = packed, aligned_copy(np.frombuffer(data, np.uint8))
    return source.root()


def _read(fd: int, position: int, size: int) -> Array:
    memory = aligned_bytes(size)
    left = memory.data
    try:
        _reading[fd] = threading.get_ident()
        while left:
            if not (count := os.preadv(fd, [left], position)):
                raise Damaged("the object's file is shorter than its data")
            left, position = left[count:], position + count
    finally:
        _reading.pop(fd, None)
    return memory


def _gather(value: Any, metadata: dict[str, Any] | None, like: Header) -> tuple[Header, Array]:
    """A value as `put` would lay it out, so a link has no more of its bases than it shows."""
    payload = plan(value, metadata)
    memory = aligned_bytes(payload.data_size)
    for entry, part in payload.parts:
        position = entry.offset
        if isinstance(part, Stream):
            for data in map(flat_bytes, part.chunks()):
                memory[position : position + len(data)] = data
                position += len(data)
        else:
            assert isinstance(part, np.ndarray)
            values = as_bits(part.T if entry.column_major else part)
            np.ndarray(values.shape, values.dtype, memory, position)[...] = values
        end = entry.offset + entry.nbytes
        memory[end : end + -end % 64] = 0  # a pickle would show what was in the gap
    header = msgspec.structs.replace(like, manifest=payload.manifest, data_size=payload.data_size)
    header.flags &= ~LINK
    header.format = format_of(header.decode().tree)
    return header, memory


if native:
    native.know_sources(Attached, Copied, numpy_dtype)
