"""Streaming a request's body into the store."""

import asyncio
import os
import re
from collections.abc import Callable
from contextlib import closing
from typing import Any, TypeVar

import numpy as np
from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

from tensorlib._core.dtype import resolve
from tensorlib._core.errors import InvalidInput
from tensorlib._core.fill import write_all
from tensorlib._core.limits import JSON_BYTES, KIB
from tensorlib._core.payload import Payload, Region
from tensorlib._core.protocol import Target
from tensorlib._formats import jsontext, npy, safetensors
from tensorlib._formats.registry import HEAD_BYTES, detect
from tensorlib._formats.structure import check_length, refuse_columns

from ..store.engine import Engine, Record
from ..work import background, workers
from ..work.scratch import Scratch
from . import ingest
from .ingest import COPY, Options

T = TypeVar("T")

# With a dtype and no shape any body would fit, so one that is unlikely to be raw is refused.
_FILE = re.compile(rb'\x93NUMPY|PK\x03\x04|ARROW1|PAR1|.{4}\0{4}\{"', re.DOTALL)
_JSON = re.compile(rb"(\xef\xbb\xbf)?\s*[\[{][\s -~]{2,}")

# The event loop parses text within both bounds in a few milliseconds. A value in a header or in
# metadata counts as four.
_LIGHT_BYTES = 64 * KIB
_LIGHT_VALUES = 4096
_COPIES_AT_ONCE = 256 * COPY.size
_NOTHING = memoryview(b"")


def _values_in(text: bytes) -> int:
    return sum(map(text.count, (b",", b"[", b"{")))


def _refuse_partial_or_encoded(request: Request) -> None:
    if "content-range" in request.headers:
        raise InvalidInput(
            "a PUT replaces the whole tensor, so it cannot have a Content-Range; send all of it, "
            "or write to a mutable tensor in place"
        )
    codings = ",".join(request.headers.getlist("content-encoding")).lower().split(",")
    if {coding.strip() for coding in codings} - {"", "identity"}:
        detail = "a Content-Encoding is not undone; send the bytes as they are"
        raise HTTPException(415, detail, {"Accept-Encoding": "identity"})


class Body:
    """A request's body, read no faster than it is used. What was used is not kept."""

    def __init__(self, request: Request, stall_timeout: float) -> None:
        _refuse_partial_or_encoded(request)
        length = request.headers.get("content-length")
        self.size = None if length is None else int(length)
        self.position = 0
        self._receive = request.receive
        self._has_more = True
        self._stall_timeout = stall_timeout
        self._held = _NOTHING

    async def _next(self) -> bytes:
        try:
            async with asyncio.timeout(self._stall_timeout):
                message = await self._receive()
        except TimeoutError:
            detail = f"the upload sent nothing for {self._stall_timeout:g} s; send it again"
            raise HTTPException(408, detail, {"Connection": "close"}) from None
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        self._has_more = message.get("more_body", False)
        chunk: bytes = message.get("body", b"")
        return chunk

    async def _gather(self, size: int) -> None:
        while len(self._held) < size and self._has_more:
            self._held = memoryview(bytes(self._held))  # not the whole chunk that it was cut from
            self._held = memoryview(bytes(self._held) + await self._next())

    async def peek(self, size: int) -> bytes:
        await self._gather(size)
        return bytes(self._held[:size])

    async def read(self, most: int, unit: int = 1) -> memoryview:
        """Some whole units, up to ``most`` bytes; nothing at the end."""
        await self._gather(unit)
        count = min(most, len(self._held))
        count -= count % unit
        data, self._held = self._held[:count], self._held[count:] or _NOTHING
        self.position += count
        return data

    async def skip_to(self, position: int) -> None:
        while self.position < position:
            if not await self.read(position - self.position):
                raise self.truncated(position)

    def truncated(self, needed: int) -> InvalidInput:
        found = self.position + len(self._held)
        return InvalidInput(f"the upload is truncated: it needs {needed} bytes, and has {found}")


class Upload:
    """One PUT. ``target`` is called at each step, and raises if its preconditions do not hold."""

    def __init__(self, engine: Engine, body: Body, target: Callable[[], Target]) -> None:
        self._engine = engine
        self._session = engine.session()
        self._body = body
        self._target = target
        self._name_size = len((target().name or "").encode())

    async def run(self, options: Options) -> Record:
        with self._session as session:
            await self._fill(options)
            return await session.seal(self._draft, self._target())

    async def _create(self, manifest_size: int, data_size: int) -> int:
        self._draft = await self._session.create(self._target(), manifest_size, data_size)
        return self._session.fds[0]

    async def _create_for(self, payload: Payload) -> int:
        return await self._create(len(payload.manifest), payload.data_size)

    async def _fill(self, options: Options) -> None:
        head = await self._body.peek(HEAD_BYTES)
        is_raw = (options.dtype is not None or options.shape is not None) and not options.is_json
        kind = "raw" if is_raw else detect(head)
        if kind in ("raw", "npy", "json"):
            refuse_columns(options.columns)
        if kind == "raw":
            await self._from_stream(_raw(options, head, self._body.size), 0, options)
        elif kind in ("npy", "safetensors"):
            header_size = (npy if kind == "npy" else safetensors).header_size(head)
            await self._from_stream(kind, header_size, options)
        elif kind == "json":
            await self._from_json(options)
        else:
            await self._from_file(options)

    async def _light_text(self, size: int, weight: int, options: Options) -> bytes | None:
        """The first ``size`` bytes, if the event loop may parse them."""
        if size > _LIGHT_BYTES:
            return None
        text = await self._body.peek(size)
        values = weight * _values_in(text) + 4 * _values_in(options.metadata)
        return text if values <= _LIGHT_VALUES else None

    async def _from_json(self, options: Options) -> None:
        size = self._body.size
        jsontext.check_size(size or 0)
        size = len(await self._body.peek(_LIGHT_BYTES + 1)) if size is None else size
        text = await self._light_text(size, 1, options)
        # Making a column would load pyarrow here.
        if text is not None and not jsontext.is_column(document := jsontext.parse(text)):
            payload = ingest.plan_json(document, options)
            ingest.fill_draft(await self._create_for(payload), payload, self._name_size)
            return
        with closing(self._scratch(or_memory=True)) as file:
            await self._spool(file, JSON_BYTES + 1)
            jsontext.check_size(file.size)
            await self._job(file, ingest.load, options)

    async def _from_file(self, options: Options) -> None:
        """These must be read from their end, or twice, so they go to disk first."""
        limit, refusal = ingest.FILE_TO_CAPACITY * self._engine.capacity, self._engine.refusal
        if (self._body.size or 0) > limit:
            raise refusal(self._body.size or 0)
        with closing(self._scratch(or_memory=False)) as file:
            await self._spool(file, limit + 1)
            if file.size > limit:
                raise refusal(file.size)
            options = options._replace(capacity=self._engine.capacity)
            try:
                await self._job(file, ingest.load_compressed, options, may_be_brief=False)
            except workers.Ended as error:
                raise ingest.refusal(error.signal) or error from None

    async def _from_stream(self, kind: str | Region, header_size: int, options: Options) -> None:
        body = self._body
        if (head := await self._light_text(header_size, 4, options)) is not None:
            payload, end = ingest.plan_stream(head, kind, body.size, options)
            copies = ingest.begin_draft(await self._create_for(payload), payload, self._name_size)
            del head, payload
            await self._copy(copies)
        else:
            with closing(self._scratch(or_memory=True)) as file:
                await self._spool(file, header_size)
                size, end = await self._job(file, ingest.begin_stream, kind, body.size, options)
                for at in range(0, size, _COPIES_AT_ONCE):
                    count = min(_COPIES_AT_ONCE, size - at)
                    await self._copy(await background.in_thread(os.pread, file.fileno(), count, at))
        await body.skip_to(end)
        if await body.peek(1):
            raise InvalidInput(f"the upload is inconsistent: it goes on after byte {end}")

    async def _copy(self, copies: bytes) -> None:
        for source, position, size, unit in COPY.iter_unpack(copies):
            await self._body.skip_to(source)
            end = position + size
            while position < end:
                data = await self._body.read(end - position, unit)
                if not data:
                    raise self._body.truncated(source + size)
                if unit > 1:
                    data = np.frombuffer(data, f"u{unit}").byteswap().view(np.uint8).data
                # One socket read's worth, into reserved pages.
                write_all(self._session.fds[0], data, position)
                position += len(data)
                del data  # before waiting for the client

    def _scratch(self, *, or_memory: bool) -> Scratch:
        return Scratch(self._engine.spill_path, or_memory=or_memory)

    async def _spool(self, file: Scratch, most: int) -> None:
        while file.size < most and (data := await self._body.read(most - file.size)):
            await background.in_thread(file.write, data)
            del data  # before waiting for the client

    async def _job(
        self, file: Scratch, function: Callable[..., T], *args: Any, may_be_brief: bool = True
    ) -> T:
        fd = await background.in_thread(file.fileno) if file.fd is None else file.fd
        brief = may_be_brief and file.size <= workers.BRIEF_BYTES
        args = (*args, self._name_size)
        return await workers.run(function, *args, fds=[fd], brief=brief, opener=self._create)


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
