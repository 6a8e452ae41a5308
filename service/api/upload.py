"""Streaming a request's body into the store."""

import asyncio
import os
import re
import tempfile
from collections.abc import Awaitable, Callable
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np
from fastapi import HTTPException, Request

from tensorlib._client.protocol import Target
from tensorlib._dtype import resolve
from tensorlib._errors import InvalidInput, StoreFull
from tensorlib._formats import files, jsontext, npy, safetensors
from tensorlib._formats.detect import HEAD_BYTES, check_length, detect
from tensorlib._formats.structure import unflatten
from tensorlib._index import Shape
from tensorlib._limits import JSON_BYTES, MIB
from tensorlib._shm.fill import fill, write_all, write_frame
from tensorlib._shm.payload import Payload, Region, plan

from ..store import background
from ..store.engine import Engine
from ..store.record import Record

# With a dtype and no shape any body would fit, so one that is unlikely to be raw is refused.
_FILE = re.compile(rb'\x93NUMPY|PK\x03\x04|ARROW1|PAR1|.{4}\0{4}\{"', re.DOTALL)
_JSON = re.compile(rb"(\xef\xbb\xbf)?\s*[\[{][\s -~]{2,}")


class Body:
    """A request's body, read no faster than it is used."""

    def __init__(self, request: Request, stall_timeout: float) -> None:
        if request.headers.get("content-encoding", "").lower() not in ("", "identity"):
            raise HTTPException(415, "a Content-Encoding is not undone; send the bytes as they are")
        length = request.headers.get("content-length")
        self.size = None if length is None else int(length)
        self.position = 0
        self._chunks = request.stream()
        self._stall_timeout = stall_timeout
        self._held = memoryview(b"")

    async def _gather(self, size: int) -> None:
        parts, count = [self._held] if self._held else [], len(self._held)
        try:
            while count < size:
                async with asyncio.timeout(self._stall_timeout):
                    chunk = await anext(self._chunks, None)
                if chunk is None:
                    break
                parts.append(memoryview(chunk))
                count += len(chunk)
        except TimeoutError:
            detail = f"the upload sent nothing for {self._stall_timeout:g} s; send it again"
            raise HTTPException(408, detail, {"Connection": "close"}) from None
        self._held = parts[0] if len(parts) == 1 else memoryview(b"".join(parts))

    async def peek(self, size: int) -> bytes:
        await self._gather(size)
        return bytes(self._held[:size])

    async def read(self, most: int, unit: int = 1) -> memoryview:
        """Some whole units, up to ``most`` bytes; nothing at the end."""
        await self._gather(unit)
        count = min(most, len(self._held))
        count -= count % unit
        data, self._held = self._held[:count], self._held[count:]
        self.position += count
        return data

    async def skip_to(self, position: int) -> None:
        while self.position < position:
            if not await self.read(position - self.position):
                raise self.truncated(position)

    def truncated(self, needed: int) -> InvalidInput:
        found = self.position + len(self._held)
        return InvalidInput(f"the upload is truncated: it needs {needed} bytes, and has {found}")


class Options(NamedTuple):
    dtype: str | None
    shape: Shape | None
    columns: list[str] | None
    metadata: dict[str, Any]
    is_json: bool


class Upload:
    """One PUT. ``terms`` gives its target, and raises if its preconditions do not hold now."""

    def __init__(self, engine: Engine, body: Body, terms: Callable[[], Target]) -> None:
        self._engine = engine
        self._body = body
        self._terms = terms
        self._name_size = len((terms().name or "").encode())

    async def run(self, options: Options) -> Record:
        body, columns = self._body, options.columns
        head = await body.peek(HEAD_BYTES)
        if (options.dtype is not None or options.shape is not None) and not options.is_json:
            files.refuse_columns(columns)
            region = _raw(options, head, body.size)
            return await self._streamed((region, {}), options, region.nbytes)
        kind = detect(head)
        if kind == "npy":
            files.refuse_columns(columns)
            region = npy.describe(await body.peek(npy.header_size(head)), body.size)
            return await self._streamed((region, {}), options, region.position + region.nbytes)
        if kind == "safetensors":
            head = await body.peek(safetensors.header_size(head))
            regions, texts = await background.in_thread(safetensors.describe, head, body.size)
            end = len(head) + sum(region.nbytes for region in regions.values())
            return await self._streamed(unflatten(regions, texts, columns), options, end)
        if kind == "json":
            files.refuse_columns(columns)
            jsontext.check_size(body.size or 0)
            text = await body.peek(JSON_BYTES + 1)
            return await self._filled(lambda: _from_json(text, options), options)
        # The others must be read from their end, or twice, so they go to disk first.
        with await self._spooled() as file:
            return await self._filled(partial(files.describe, file, columns), options)

    async def _store(
        self, payload: Payload, write: Callable[[Record, int], Awaitable[None]]
    ) -> Record:
        writes = self._engine.writes
        draft, fd = await writes.create(self._terms(), len(payload.manifest), payload.data_size)
        try:
            try:
                await write(draft, fd)
            finally:
                os.close(fd)
            return await writes.seal(draft, self._terms())
        except BaseException:
            writes.abort(draft)
            raise

    async def _filled(self, describe: Callable[[], files.Loaded], options: Options) -> Record:
        payload = await background.in_thread(lambda: _plan(describe(), options))

        async def write(draft: Record, fd: int) -> None:
            await background.in_thread(fill, fd, payload, self._name_size, draft.size, False)

        return await self._store(payload, write)

    async def _streamed(self, loaded: files.Loaded, options: Options, end: int) -> Record:
        payload = await background.in_thread(_plan, loaded, options)
        regions = [(part, entry) for entry, part in payload.parts if isinstance(part, Region)]
        regions.sort(key=lambda item: item[0].position)

        async def write(draft: Record, fd: int) -> None:
            start = await background.in_thread(write_frame, fd, payload, self._name_size)
            for region, entry in regions:
                await self._body.skip_to(region.position)
                await self._copy(region, fd, start + entry.offset)
            await self._body.skip_to(end)
            if await self._body.peek(1):
                raise InvalidInput(f"the upload is inconsistent: it goes on after byte {end}")

        return await self._store(payload, write)

    async def _copy(self, region: Region, fd: int, position: int) -> None:
        left = region.nbytes
        while left:
            data = await self._body.read(left, region.dtype.itemsize)
            if not data:
                raise self._body.truncated(region.position + region.nbytes)
            if not region.dtype.isnative:
                data = np.frombuffer(data, region.dtype).byteswap().view(np.uint8).data
            write_all(fd, data, position)  # one socket read's worth, into reserved pages
            position, left = position + len(data), left - len(data)

    async def _spooled(self) -> IO[bytes]:
        engine, body = self._engine, self._body
        # A file may hold more than the columns that are wanted, but not without bound.
        limit = 4 * engine.space.capacity
        if (body.size or 0) > limit:
            raise engine.allocator.refusal(body.size or 0)
        file = None
        try:
            file = tempfile.TemporaryFile(dir=engine.spill.path if engine.spill else None)  # noqa: SIM115
            while await body.peek(4 * MIB):
                position, data = body.position, await body.read(4 * MIB)
                if body.position > limit:
                    raise engine.allocator.refusal(body.position)
                await background.in_thread(write_all, file.fileno(), data, position)
            return file
        except BaseException as error:
            if file:
                file.close()
            if not isinstance(error, OSError):
                raise
            raise StoreFull(
                f"this format needs a temporary file, which failed ({error.strerror}); set TMPDIR "
                "or --spill-dir to a disk with room, or send .npy or safetensors"
            ) from None


def _plan(loaded: files.Loaded, options: Options) -> Payload:
    return plan(loaded[0], loaded[1] | options.metadata)


def _from_json(text: bytes, options: Options) -> files.Loaded:
    return files.from_json(jsontext.parse(text), options.dtype, options.shape)


def _raw(options: Options, head: bytes, size: int | None) -> Region:
    if options.dtype is None:
        raise InvalidInput("raw bytes need dtype= as well as shape=; a file needs neither")
    dtype, shape = resolve(options.dtype), options.shape
    if shape is None:
        if _FILE.match(head):
            raise InvalidInput(
                "dtype= is for raw bytes, and this begins like a file; leave it out, or add shape="
            )
        if _JSON.fullmatch(head):
            raise InvalidInput(
                "dtype= is for raw bytes, and this looks like JSON; send it with Content-Type: "
                "application/json, or add shape= if it is raw"
            )
        if size is None:
            raise InvalidInput("raw bytes need shape=, or else a Content-Length")
        shape = (-(-size // dtype.itemsize),)
    region = Region(dtype, shape, 0)
    check_length(f"the body for {dtype} of shape {shape}", region.nbytes, size)
    return region
