"""Streaming a stored object's values out."""

import mmap
import os
from collections.abc import AsyncGenerator, Iterator
from typing import Any
from urllib.parse import quote

from fastapi import Response

from tensorlib._formats import files
from tensorlib._limits import KIB, MIB
from tensorlib._shm import mapping
from tensorlib._shm.directory import Directory
from tensorlib._shm.stored import Stored

from ..store import background
from ..store.engine import Engine
from ..store.record import Record
from .descriptors import Selection
from .exchange import Streamed

MEDIA_TYPES = dict.fromkeys(files.FORMATS, "application/octet-stream") | {
    "json": "application/json",
    "npz": "application/zip",
    "arrow": "application/vnd.apache.arrow.file",
    "arrows": "application/vnd.apache.arrow.stream",
    "parquet": "application/vnd.apache.parquet",
}

_AT_ONCE = 64 * KIB


def open_selection(engine: Engine, record: Record, chosen: Selection) -> tuple[Stored, Any]:
    """Map a resident object. Gives the mapping's owner, and the chosen Tensor or Bundle."""
    fd = engine.files.open_read(record.id)
    try:
        stored = Stored(Directory(engine.files.path), fd, chosen.header, os.fstat(fd).st_size)
    finally:
        os.close(fd)
    return stored, stored.select(chosen.handle)


async def respond(
    engine: Engine, record: Record, chosen: Selection, format: str | None
) -> Response:
    stored, value = open_selection(engine, record, chosen)
    kind = format or ("npy" if chosen.entry else "safetensors")
    headers = {
        "ETag": f'"{record.version}"',
        "Content-Disposition": "attachment; filename*=UTF-8''"
        + quote(f"{record.name.rpartition('/')[2]}.{kind}", safe=""),
    }
    if chosen.entry:
        headers["Tensorlib-Dtype"] = chosen.entry.dtype
        headers["Tensorlib-Shape"] = ",".join(map(str, value.shape))
        if kind in ("npy", "raw") and value.nbytes <= _AT_ONCE:
            body = b"".join(files.encode(value.numpy(), {}, kind).chunks)
            return Response(body, headers=headers, media_type=MEDIA_TYPES[kind])
    encoded = await background.in_thread(lambda: files.encode(value.numpy(), value.metadata, kind))
    if encoded.size is not None:
        headers["Content-Length"] = str(encoded.size)
    return Streamed(paced(encoded.chunks, stored), headers, MEDIA_TYPES[kind])


async def paced(
    chunks: Iterator[bytes | memoryview], stored: Stored
) -> AsyncGenerator[bytes | memoryview]:
    """Make each chunk on a thread, and keep the pages that were sent out of our resident set."""
    sent = 0
    while (chunk := await background.in_thread(next, chunks, None)) is not None:
        if chunk:
            yield chunk
        sent += len(chunk)
        if sent >= 16 * MIB and stored.mapping:
            mapping.advise(stored.mapping.address, stored.mapping.size, mmap.MADV_DONTNEED)
            sent = 0
