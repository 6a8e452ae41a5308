"""Making a reply's body in a helper process, and reading it from there.

It comes through a pipe at the client's pace. A tensor's values are sent as their place in the
object's file, so they are not copied. When the helper is wanted for another job, the rest goes to
a temporary file, so that a slow client keeps nobody waiting.
"""

import asyncio
import fcntl
import os
import struct
from collections.abc import AsyncGenerator, Callable
from contextlib import ExitStack, suppress
from typing import IO, Any

import msgspec
import numpy as np

from tensorlib._core.dtype import as_bits
from tensorlib._core.fill import flat_bytes, write_all
from tensorlib._core.limits import KIB, MIB
from tensorlib._core.mapping import Mapping
from tensorlib._core.memory import address_of
from tensorlib._formats.structure import Segment

from ..work import background, scratch, workers
from .descriptors import header_in
from .gathering import Opened

_RECORD = struct.Struct("<BQ")  # its kind, and the size of what follows
_BYTES, _PLACE, _HEADERS = range(3)
_SENT_AS_BYTES = 4 * KIB  # a smaller array costs the event loop less that way
_BATCH = 64 * KIB
_PIPE_BYTES = MIB
_GRACE_SECONDS = 0.02  # a client that keeps up has often finished by then


def _write(pipe: IO[bytes], kind: int, data: bytes | bytearray | memoryview) -> None:
    if data:
        pipe.write(_RECORD.pack(kind, len(data)))
        pipe.write(data)


def _record(segment: Segment, objects: list[Opened]) -> tuple[int, bytes | memoryview]:
    if not isinstance(segment, np.ndarray):
        return _BYTES, segment
    for number, stored in enumerate(objects if segment.nbytes >= _SENT_AS_BYTES else ()):
        if np.may_share_memory(segment, stored.memory):
            offset = address_of(segment) - address_of(stored.memory)
            place = (number, segment.shape, as_bits(segment).dtype.str, offset, segment.strides)
            return _PLACE, msgspec.msgpack.encode(place)
    return _BYTES, flat_bytes(segment).data


def _job(*given: Any) -> None:
    """The first ``count`` descriptors are of objects. The producer gets any others as they are."""
    *fds, count, store, producer, args = given
    objects = [Opened(store, fd, header_in(fd)) for fd in fds[:count]]
    headers, segments = producer(*objects, *fds[count:], *args)
    with open(workers.request_file(), "wb", closefd=False) as pipe:
        _write(pipe, _HEADERS, msgspec.msgpack.encode(headers))
        batch = bytearray()
        for segment in segments:
            kind, data = _record(segment, objects)
            if kind == _BYTES and len(batch) + len(data) < _BATCH:
                batch += data
            else:
                _write(pipe, _BYTES, batch)
                _write(pipe, kind, data)
                batch = bytearray()
        _write(pipe, _BYTES, batch)


class Relay:
    """The service's end of one job's pipe. ``folder`` is for its temporary file."""

    def __init__(self, folder: str | None, brief: bool, piece_size: Callable[[], int]) -> None:
        self._piece_size = piece_size
        self._folder = folder
        self._brief = brief
        self._pipe: tuple[int, ...] = ()
        self._changed = asyncio.Event()  # the pipe has opened or has bytes, or the job has ended
        self._reading = asyncio.Lock()
        self._tasks: list[asyncio.Task[None]] = []
        # What has left the pipe, oldest first: the buffer, part of the file, and the unwritten.
        self._buffer = memoryview(b"")
        self._file: int | None = None
        self._start = self._end = 0
        self._unwritten = b""

    async def segments(
        self,
        files: ExitStack,
        fds: list[int],
        mapped: list[Mapping],
        headers: dict[str, str],
        *job: Any,
    ) -> AsyncGenerator[Segment]:
        """Run a producer on the objects in ``fds``. ``files`` closes those afterwards."""
        memories = [each.array(writable=False) for each in mapped]
        running = workers.run(_job, *job, fds=fds, brief=self._brief, opener=self._open)
        self._tasks.append(asyncio.create_task(running))
        self._tasks[0].add_done_callback(lambda _: self._changed.set())
        try:
            while record := await self._read_all(_RECORD.size):
                kind, size = _RECORD.unpack(record)
                if kind == _HEADERS:
                    headers.update(msgspec.msgpack.decode(await self._read_all(size)))
                elif kind == _PLACE:
                    number, shape, dtype, offset, strides = msgspec.msgpack.decode(
                        await self._read_all(size)
                    )
                    yield np.ndarray(shape, dtype, memories[number], offset, strides)
                while kind == _BYTES and size:
                    data = await self._read(min(size, self._piece_size()))
                    size -= len(data)
                    yield data
        finally:
            await self._close()
            files.close()

    async def _open(self) -> int:
        self._pipe = reader, writer = os.pipe()
        os.set_blocking(reader, False)
        with suppress(OSError):  # past the user's allowance for pipes, it is only slower
            fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._tasks.append(asyncio.create_task(self._overflow_to_file()))
        self._changed.set()
        return writer

    async def _read_all(self, size: int) -> bytes:
        data = b""
        while len(data) < size and (more := await self._read(size - len(data))):
            data += more
        return data

    async def _read(self, most: int) -> memoryview:
        """Up to ``most`` bytes. At the end it gives none, or raises the job's error."""
        if not self._buffer:
            async with self._reading:
                self._buffer = memoryview(await self._next(max(most, 4 * KIB)))
            if not self._buffer:
                self._tasks[0].result()
        data, self._buffer = self._buffer[:most], self._buffer[most:] or memoryview(b"")
        return data

    async def _next(self, most: int) -> bytes:
        if self._file is not None and self._start < self._end:
            size = min(most, self._end - self._start)
            data = await background.in_thread(os.pread, self._file, size, self._start)
            self._start += len(data)
            return data
        self._start = self._end = 0
        data, self._unwritten = self._unwritten, b""
        return data or await self._from_pipe(most)

    async def _from_pipe(self, most: int) -> bytes:
        loop = asyncio.get_running_loop()
        while True:
            self._changed.clear()
            if pipe := self._pipe:
                with suppress(BlockingIOError):
                    return os.read(pipe[0], most)
            if self._tasks[0].done():
                return b""
            if pipe:
                loop.add_reader(pipe[0], self._changed.set)
            try:
                await self._changed.wait()
            finally:
                if pipe:
                    loop.remove_reader(pipe[0])

    async def _overflow_to_file(self) -> None:
        """Empty the pipe into a file. Where no disk has room, the next job has to wait."""
        await self._wait_until_helper_needed()
        await asyncio.sleep(_GRACE_SECONDS)
        with suppress(OSError):
            while await self._move_piece_to_file():
                await self._wait_until_helper_needed()

    async def _wait_until_helper_needed(self) -> None:
        """Until a job waits, or this one has ended and leaves only the memory of its pipe."""
        wanted = asyncio.create_task(workers.wanted(self._brief))
        try:
            await asyncio.wait([self._tasks[0], wanted], return_when=asyncio.FIRST_COMPLETED)
        finally:
            wanted.cancel()

    async def _move_piece_to_file(self) -> bool:
        async with self._reading:
            self._unwritten = await self._from_pipe(_PIPE_BYTES)
            if not self._unwritten:
                self._close_pipe()
                return False
            return await background.in_thread(self._write_file)

    def _write_file(self) -> bool:
        if self._file is None:
            self._file = scratch.temporary_file(self._folder)
        disk = os.fstatvfs(self._file)
        if disk.f_blocks and self._end > disk.f_bavail * disk.f_frsize:  # half is for others
            return False
        write_all(self._file, self._unwritten, self._end)
        self._end, self._unwritten = self._end + len(self._unwritten), b""
        return True

    def _close_pipe(self) -> None:
        pipe, self._pipe = self._pipe, ()
        for fd in pipe:
            os.close(fd)

    async def _close(self) -> None:
        for task in self._tasks:
            task.cancel()
        while running := [task for task in self._tasks if not task.done()]:
            with suppress(asyncio.CancelledError):
                await asyncio.wait(running)
        for task in self._tasks:
            if not task.cancelled():
                task.exception()  # reported by a read, or nobody is left to tell
        self._tasks.clear()
        self._close_pipe()
        if self._file is not None:
            scratch.discard(self._file)
