"""Streaming a request's body into the store."""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, closing
from typing import Annotated, Any, TypeAlias, TypeVar

import numpy as np
from fastapi import HTTPException, Request
from msgspec import Meta, Struct
from pydantic import Field
from starlette.requests import ClientDisconnect

from tensorlib._core.dtype import resolve
from tensorlib._core.errors import InvalidInput, LimitExceeded
from tensorlib._core.fill import write_all
from tensorlib._core.index import Shape
from tensorlib._core.layout import checked_shape
from tensorlib._core.limits import DOCUMENT_BYTES, JSON_BYTES, KIB
from tensorlib._core.manifest import decode_metadata
from tensorlib._core.objectfile import SMALL, data_start, pack_draft
from tensorlib._core.payload import Payload, Region
from tensorlib._core.protocol import Target
from tensorlib._core.text import format_size, quoted
from tensorlib._formats import jsontext, npy, safetensors
from tensorlib._formats.registry import HEAD_BYTES, detect
from tensorlib._formats.structure import check_length, refuse_columns

from ..store.engine import Engine, Record, Session
from ..work import background, workers
from ..work.scratch import Scratch
from . import documents, ingest, queries
from .exchange import engine_of, while_connected
from .ingest import COPY, Options
from .openapi import BINARY, json_request

T = TypeVar("T")
# From the sizes of a manifest and of its data, to a writable descriptor of a draft for them.
Create: TypeAlias = Callable[[int, int], Awaitable[int]]

# With a dtype and no shape any body would fit, so one that is unlikely to be raw is refused.
_FILE = re.compile(rb'\x93NUMPY|PK\x03\x04|ARROW1|PAR1|.{4}\0{4}\{"', re.DOTALL)
_JSON = re.compile(rb"(\xef\xbb\xbf)?\s*[\[{][\s -~]{2,}")

# The event loop parses text within both bounds in a few milliseconds. A value in a header or in
# metadata counts as four.
_LIGHT_BYTES = 64 * KIB
_LIGHT_VALUES = 4096
_LIGHT_DOCUMENT_BYTES = 4 * KIB
_COPIES_AT_ONCE = 256 * COPY.size
_NOTHING = memoryview(b"")


class JsonUpload(Struct, forbid_unknown_fields=True):
    """A small tensor."""

    # The first release's document allows any value, and clients were generated from that.
    data: Annotated[Any, Meta(description="Nested lists of numbers, or one number")]
    dtype: str | None = None
    shape: list[int] | None = None
    metadata: dict[str, Any] | None = None


UPLOAD = json_request(JsonUpload, {"data": [[1, 2], [3, 4]], "dtype": "float32"})
UPLOAD["requestBody"]["content"]["application/octet-stream"] = BINARY


class Raw(queries.Parameters):
    dtype: str | None = Field(None, description="Marks the body as raw bytes")
    shape: str | None = Field(None, description="Of raw bytes, such as `2,3`")


class Value(Raw):
    columns: list[str] | None = Field(None, description="Keep only these; repeatable")
    metadata: str | None = Field(None, description="A JSON object")


def options_of(request: Request, query: Raw) -> Options:
    """How to read the body. What is wrong with that is refused before it is read."""
    columns, text = (query.columns, query.metadata) if isinstance(query, Value) else (None, None)
    shape = None if query.shape is None else _parse_shape(query.shape)
    decode_metadata(metadata := (text or "").encode())
    is_json = request.headers.get("content-type", "").lower().startswith("application/json")
    return Options(query.dtype, shape, columns, metadata, is_json)


def _parse_shape(text: str) -> Shape:
    body = text.strip().strip("[]()").strip().removesuffix(",")
    if not re.fullmatch(r"([0-9]{1,20}( *[,x] *[0-9]{1,20})*)?", body):
        raise InvalidInput(f"{quoted(text)} is not a shape; write it like 1080,1920,3")
    return checked_shape([int(length) for length in re.findall("[0-9]+", body)])


def _values_in(text: bytes) -> int:
    return sum(map(text.count, (b",", b"[", b"{")))


def _refuse_partial_or_encoded(request: Request) -> None:
    if "content-range" in request.headers:
        raise InvalidInput(
            "an upload cannot have a Content-Range; send all of it, or write parts of a mutable "
            "tensor or a draft with slice="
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

    async def after(self, wait: Coroutine[Any, Any, T]) -> T:
        """Wait with the body unused. A long one is left to the kernel, which hides a hang-up."""
        with closing(wait):
            await self._gather(_LIGHT_BYTES)
            return await (wait if self._has_more else while_connected(self._receive, wait))

    async def skip_to(self, position: int) -> None:
        while self.position < position:
            if not await self.read(position - self.position):
                raise self.truncated(position)

    async def spool(self, file: Scratch, most: int) -> None:
        while file.size < most and (data := await self.read(most - file.size)):
            await background.in_thread(file.write, data)
            del data  # before waiting for the client

    def truncated(self, needed: int) -> InvalidInput:
        found = self.position + len(self._held)
        return InvalidInput(f"the upload is truncated: it needs {needed} bytes, and has {found}")


async def store(
    request: Request, session: Session, body: Body, options: Options, target: Callable[[], Target]
) -> Record:
    """Commit a body. ``target`` is called at each step, and raises if it can no longer be had."""

    async def create(manifest_size: int, data_size: int) -> int:
        drafts.append(await session.create(target(), manifest_size, data_size))
        return session.fds[0]

    drafts: list[Record] = []
    name_size = len((target().name or "").encode())
    await _Upload(engine_of(request), body, create, name_size).fill(options)
    return await session.seal(drafts[0], target())


@asynccontextmanager
async def staged(
    request: Request,
    options: Options,
    check: Callable[[int, int], None] | None = None,
    body: Body | None = None,
) -> AsyncIterator[int]:
    """All of a body as a draft with no name, so that a bad or cut one is never used.

    ``check`` may refuse the sizes of its manifest and its data. A small one needs no room.
    """

    async def create(manifest_size: int, data_size: int) -> int:
        if check:
            check(manifest_size, data_size)
        if (end := data_start(0, manifest_size) + data_size) > SMALL:
            await session.create(Target(), manifest_size, data_size)
        else:
            session.fds.append(os.memfd_create("tensorlib-staged"))
            write_all(
                session.fds[0], pack_draft(b"", manifest_size, data_size).ljust(end, b"\0"), 0
            )
        return session.fds[0]

    engine = engine_of(request)
    with engine.session() as session:
        await _Upload(engine, body or Body(request, engine.settings.stall_timeout), create).fill(
            options
        )
        yield session.fds[0]


async def document(request: Request, kind: type[Struct], then: Callable[[Any], T]) -> T:
    """What ``then`` makes of a JSON body. It runs in a helper process if that is long."""
    engine = engine_of(request)
    body = Body(request, engine.settings.stall_timeout)
    if (body.size or 0) <= DOCUMENT_BYTES:
        if len(text := await body.peek(_LIGHT_DOCUMENT_BYTES + 1)) <= _LIGHT_DOCUMENT_BYTES:
            return documents.parse(text, kind, then)
        with closing(Scratch(engine.spill_path, or_memory=True)) as file:
            await body.spool(file, DOCUMENT_BYTES + 1)
            if file.size <= DOCUMENT_BYTES:
                fds, brief = (
                    [await background.in_thread(file.fileno)],
                    file.size <= workers.BRIEF_BYTES,
                )
                return await workers.run(documents.parse_file, kind, then, fds=fds, brief=brief)
    raise LimitExceeded(f"this body is limited to {format_size(DOCUMENT_BYTES)}; shorten it")


class _Upload:
    def __init__(self, engine: Engine, body: Body, create: Create, name_size: int = 0) -> None:
        self._engine = engine
        self._body = body
        self._make_draft = create
        self._name_size = name_size

    async def _create(self, manifest_size: int, data_size: int) -> int:
        self._fd = await self._make_draft(manifest_size, data_size)
        return self._fd

    async def _create_for(self, payload: Payload) -> int:
        return await self._create(len(payload.manifest), payload.data_size)

    async def fill(self, options: Options) -> None:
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
            await self._body.spool(file, JSON_BYTES + 1)
            jsontext.check_size(file.size)
            await self._job(file, ingest.load, options)

    async def _from_file(self, options: Options) -> None:
        """These must be read from their end, or twice, so they go to disk first."""
        limit, refusal = ingest.FILE_TO_CAPACITY * self._engine.capacity, self._engine.refusal
        if (self._body.size or 0) > limit:
            raise refusal(self._body.size or 0)
        with closing(self._scratch(or_memory=False)) as file:
            await self._body.spool(file, limit + 1)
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
                await self._body.spool(file, header_size)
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
                write_all(self._fd, data, position)
                position += len(data)
                del data  # before waiting for the client

    def _scratch(self, *, or_memory: bool) -> Scratch:
        return Scratch(self._engine.spill_path, or_memory=or_memory)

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
    if shape is None and options.part:
        shape = options.part[1]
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
