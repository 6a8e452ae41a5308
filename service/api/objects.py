"""The routes by which other services copy objects."""

from contextlib import aclosing
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response

from tensorlib._core.errors import InvalidInput
from tensorlib._core.handle import Handle, parse_handle
from tensorlib._core.objectfile import MUTABLE
from tensorlib._core.text import quoted

from ..peers import frame
from ..store.engine import Record
from ..work import background
from . import contents, download, queries, streaming
from .exchange import engine_of, resident
from .openapi import BINARY, responses

router = APIRouter(prefix="/v1", tags=["peers"], default_response_class=Response)

_FRAME = {
    "description": "One frame: sizes, manifest, data and checksums",
    "content": {frame.MEDIA_TYPE: BINARY},
}
_RESPONSES = responses(_FRAME, 404, 429, 507)


@router.get("/objects/{id}", responses=_RESPONSES)
async def get_object(
    request: Request,
    id: Annotated[str, Path(pattern="^[0-9a-f]{32}$", description="The id in a handle")],
    query: Annotated[queries.ObjectById, Query()],
) -> Response:
    """Stream one exact version to another service."""
    record = engine_of(request).find(id)
    wanted = None if query.view is None else parse_handle(query.view)
    if wanted is not None and wanted.id != id:
        raise InvalidInput("view= is the handle of another object")
    return await _send(request, record, wanted)


@router.get("/objects", responses=_RESPONSES)
async def get_named_object(
    request: Request, query: Annotated[queries.ObjectByName, Query()]
) -> Response:
    """Stream the current version of a name to another service."""
    return await _send(request, await resident(request, name=query.name), None)


async def _send(request: Request, record: Record, wanted: Handle | None) -> Response:
    if record.flags & MUTABLE:
        raise InvalidInput(
            f"{quoted(record.name or record.id)} is mutable, so a copy on another machine would "
            "go stale; put it without mutable=True"
        )
    engine, headers = engine_of(request), dict[str, str]()
    await engine.restore(record)
    header = download.light_header(engine, record)
    pieces = download.produce(engine, record, header, headers, contents.frame, wanted)
    return await streaming.reply(request, _with_checksum(pieces), headers, header is None)


async def _with_checksum(pieces: streaming.Pieces) -> streaming.Pieces:
    checksum = frame.DataChecksum()
    async with aclosing(pieces):
        async for piece in pieces:
            await background.in_thread(checksum.add, piece)
            yield piece
    yield checksum.pack()
