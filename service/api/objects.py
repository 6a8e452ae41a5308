"""The routes by which other services copy objects."""

from contextlib import aclosing
from typing import Annotated

from fastapi import APIRouter, Header, Path, Query, Request, Response

from tensorlib._core.errors import InvalidInput
from tensorlib._core.handle import Handle, parse_handle
from tensorlib._core.objectfile import MUTABLE
from tensorlib._core.parts import MOST_ROWS, Wanted
from tensorlib._core.text import quoted

from ..peers import frame, sending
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
    outline: Annotated[
        bool, Header(alias=frame.OUTLINE_HEADER, description="Of a large table, only the manifest")
    ] = False,
) -> Response:
    """Stream one exact version to another service."""
    record = engine_of(request).find(id)
    handle = Handle("", id, None, 0) if query.view is None else parse_handle(query.view)
    if handle.id != id:
        raise InvalidInput("view= is the handle of another object")
    rows = tuple(map(int, query.rows.split(","))) if query.rows else ()
    # With no repeats, the reply is never more work than the whole member.
    if len(rows) > MOST_ROWS or list(rows) != sorted(set(rows)):
        raise InvalidInput(f"rows= takes at most {MOST_ROWS} different rows, in rising order")
    return await _send(request, record, Wanted(handle, rows, outline))


@router.get("/objects", responses=_RESPONSES)
async def get_named_object(
    request: Request, query: Annotated[queries.ObjectByName, Query()]
) -> Response:
    """Stream the current version of a name to another service."""
    return await _send(request, await resident(request, name=query.name), None)


async def _send(request: Request, record: Record, wanted: Wanted | None) -> Response:
    if record.flags & MUTABLE:
        raise InvalidInput(
            f"{quoted(record.name or record.id)} is mutable, so a copy on another machine would "
            "go stale; put it without mutable=True"
        )
    engine, headers = engine_of(request), dict[str, str]()
    await engine.restore(record)
    header = download.light_header(engine, record)
    if header and sending.cuts_rows(header, wanted):
        header = None
    brief = wanted is None or sending.is_brief(wanted)
    pieces = download.produce(engine, record, header, headers, contents.frame, wanted, brief=brief)
    return await streaming.reply(request, _with_checksum(pieces), headers, header is None)


async def _with_checksum(pieces: streaming.Pieces) -> streaming.Pieces:
    checksum = frame.DataChecksum()
    async with aclosing(pieces):
        async for piece in pieces:
            await background.in_thread(checksum.add, piece)
            yield piece
    yield checksum.pack()
