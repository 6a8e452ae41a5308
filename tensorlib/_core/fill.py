"""Copying a payload into a reserved object file, once."""

import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from . import mapping
from .dtype import Array, as_bits, native, numpy_dtype
from .errors import InvalidInput
from .limits import MIB
from .manifest import Entry
from .memory import address_of, bytes_at
from .objectfile import PREFIX_SIZE, data_start
from .parallel import run_all, thread_count
from .payload import Payload, Region, Stream

BYTES_PER_THREAD = 4 * MIB
_PIECE = 4 * MIB
_MADV_POPULATE_READ = 22  # Linux 5.14
_ZERO = np.uint8(0)


def write_all(fd: int, data: Any, position: int) -> None:
    while (written := os.pwrite(fd, data, position)) < len(data):
        data, position = memoryview(data)[written:], position + written


def flat_bytes(array: Array) -> Array:
    """The elements as native, row-major bytes; a copy only if they are not that already."""
    return np.ascontiguousarray(array, native(array.dtype)).reshape(-1).view(np.uint8)


def pieces(array: Array, nbytes: int) -> Iterator[tuple[Any, ...]]:
    """Indexes that cut an array, in row-major order, into pieces of at most `nbytes`."""
    if array.nbytes <= nbytes or not array.ndim:
        yield (...,)
        return
    rows = nbytes // (array.nbytes // len(array))
    for first in range(0, len(array), rows or 1):
        if rows:
            yield (slice(first, first + rows),)
        else:
            yield from ((first, *rest) for rest in pieces(array[first, ...], nbytes))


def inline_body(payload: Payload, name_size: int) -> bytes | None:
    """All that follows the name in a small file; None if a part is not an array."""
    position = PREFIX_SIZE + name_size + len(payload.manifest)
    start = (position + 63) & -64
    body = [payload.manifest]
    for entry, part in payload.parts:
        if not isinstance(part, np.ndarray):
            return None
        if not part.dtype.isnative:
            part = part.astype(native(part.dtype))
        data = part.tobytes("F" if entry.column_major else "C")
        body += (bytes(start + entry.offset - position), data)
        position = start + entry.offset + len(data)
    return b"".join(body)


def write_frame(fd: int, payload: Payload, name_size: int) -> int:
    """Write the manifest and zero every gap, as the file may be reused. Gives the data's start."""
    position = PREFIX_SIZE + name_size
    start = data_start(name_size, len(payload.manifest))
    write_all(fd, payload.manifest.ljust(start - position, b"\0"), position)
    for entry, _ in payload.parts[:-1]:
        if gap := -entry.nbytes % 64:
            write_all(fd, bytes(gap), start + entry.offset + entry.nbytes)
    return start


def wipe_mapped(memory: Array, start: int, end: int, huge: bool) -> None:
    """Zero part of a file that the caller keeps mapped as `memory`."""
    if not huge:  # where the kernel can, it spares a fault for each page
        mapping.advise(address_of(memory), end, _MADV_POPULATE_READ)
    data = memory[start:end]
    tasks = [partial(np.copyto, data[index], _ZERO) for index in pieces(data, 2 * _PIECE)]
    run_all(tasks, thread_count(len(data), 2 * _PIECE))


class _Window:
    """A writable mapping for the length of one fill. A forked child does not inherit it."""

    address = 0

    def __init__(self, fd: int, size: int) -> None:
        self._size = size
        self._pid = os.getpid()
        self.address = mapping.map_file(fd, size, mapping.SHARED)
        mapping.advise(self.address, size, mmap.MADV_DONTFORK)

    def close(self) -> None:
        address, self.address = self.address, 0
        if address and self._pid == os.getpid():
            mapping.unmap(address, self._size)

    __del__ = close


@contextmanager
def mapped_for_writing(fd: int, size: int) -> Iterator[Array]:
    """A file's bytes. After the block they hold it no longer, and must not be used."""
    window = _Window(fd, size)
    try:
        yield bytes_at(window.address, size, window, writable=True)
    except BaseException:
        # The traceback's arrays, and after an interrupt a thread, still use these addresses.
        mapping.blank(window.address, size)
        raise
    window.close()


def fill(
    fd: int,
    payload: Payload,
    name_size: int,
    file_size: int,
    huge: bool,
    advance: Callable[[int], object] | None = None,
) -> None:
    """Write everything but the fixed part of the header, which the service writes at seal.

    `advance` is called, on any thread, with the size of each piece once it is copied.
    """
    start = write_frame(fd, payload, name_size)
    threads = thread_count(payload.data_size, BYTES_PER_THREAD)
    # The kernel serializes writes to one file. A mapping allows threads, but costs a fault a page.
    in_parallel = huge and threads > 1
    mapped: list[tuple[Entry, Array | Region]] = []
    for entry, part in sorted(payload.parts, key=lambda item: getattr(item[1], "order", 0)):
        if isinstance(part, Stream):
            _write_stream(fd, part, start + entry.offset, entry.nbytes, advance)
        elif in_parallel or isinstance(part, Region) or not _is_plain(part):
            mapped.append((entry, part))
        else:
            data = flat_bytes(part.T if entry.column_major else part)
            write_all(fd, data, start + entry.offset)
            if advance:
                advance(data.nbytes)
    if not mapped:
        return
    piece = min(_PIECE, payload.data_size // threads + 64)
    with mapped_for_writing(fd, file_size) as memory:
        tasks = [
            partial(_reported, copy, advance) if advance else copy
            for entry, part in mapped
            for copy in _copies(entry, part, memory[start:], piece)
        ]
        run_all(tasks, threads)


def fill_mapped(fd: int, memory: Array, start: int, payload: Payload) -> None:
    """Write only the data, at `start` in a file that the caller keeps mapped as `memory`."""
    threads = thread_count(payload.data_size, BYTES_PER_THREAD)
    piece = payload.data_size // threads + 64
    tasks: list[Callable[[], None]] = []
    for entry, part in sorted(payload.parts, key=lambda item: getattr(item[1], "order", 0)):
        if isinstance(part, Stream):
            _write_stream(fd, part, start + entry.offset, entry.nbytes, None)
        elif threads == 1 and isinstance(part, np.ndarray) and part.dtype.isbuiltin == 1:
            source = part.T if entry.column_major else part
            np.ndarray(source.shape, source.dtype, memory, start + entry.offset)[...] = source
        else:
            tasks += _copies(entry, part, memory[start:], piece)
    if tasks:
        run_all(tasks, threads)


def _reported(copy: "partial[None]", advance: Callable[[int], object]) -> None:
    copy()
    advance(copy.args[0].nbytes)


def _is_plain(array: Array) -> bool:
    return array.flags.forc and array.dtype.isnative


def _copies(
    entry: Entry, part: Array | Region, data: Array, piece: int
) -> Iterator["partial[None]"]:
    """Calls that each fill their first argument, a piece of the tensor."""
    flat = data[entry.offset : entry.offset + entry.nbytes].view(numpy_dtype(entry.dtype))
    if isinstance(part, Region):
        step = piece // flat.itemsize
        for first in range(0, flat.size, step):
            position = part.position + first * flat.itemsize
            yield partial(_read_into, flat[first : first + step], part, position)
        return
    source = as_bits(part.T if entry.column_major else part)
    target = as_bits(flat).reshape(source.shape)
    for index in pieces(source, piece):
        yield partial(np.copyto, target[index], source[index])


def _read_into(target: Array, region: Region, position: int) -> None:
    view = target.view(np.uint8).data
    while view:
        count = os.preadv(region.fd, [view], position)
        if not count:
            raise InvalidInput("the file became shorter while it was being read; load it again")
        view, position = view[count:], position + count
    if not region.dtype.isnative:
        target.byteswap(inplace=True)


def _write_stream(
    fd: int, stream: Stream, position: int, nbytes: int, advance: Callable[[int], object] | None
) -> None:
    done = 0
    for chunk in stream.chunks():
        if done + chunk.nbytes <= nbytes:
            for index in pieces(chunk, _PIECE):
                data = flat_bytes(chunk[index])
                write_all(fd, data, position)
                position += data.nbytes
                if advance:
                    advance(data.nbytes)
        done += chunk.nbytes
        if done > nbytes:
            break
    if done != nbytes:
        raise InvalidInput(
            f"the file is inconsistent: a tensor of shape {stream.shape} needs {nbytes} bytes, "
            f"but the file has {'more' if done > nbytes else done}"
        )
