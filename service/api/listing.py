"""A page of names, made a little at a time so that other requests go on."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncGenerator
from contextlib import suppress
from io import FileIO

from fastapi import Request, Response
from msgspec.json import encode
from msgspec.structs import astuple

from tensorlib._core.errors import Damaged
from tensorlib._core.objectfile import read_manifest_size
from tensorlib._formats.structure import Segment

from ..store.engine import Engine, ListingQuery, Record
from ..work import workers
from . import queries, streaming
from .descriptors import select, summary, summary_of_file
from .download import light_header, view_of
from .exchange import engine_of
from .schemas import Listed, Listing, Summary

_CACHED_SUMMARIES = 1000

# Of large headers, by id. The console asks for the same page again and again.
_summaries: OrderedDict[str, Summary] = OrderedDict()


async def respond(request: Request, query: queries.Page) -> Response:
    engine, headers = engine_of(request), {"Content-Type": "application/json"}
    page = await engine.page_of_names(ListingQuery(**dict(query)))
    body = streaming.pieces(_page(engine, page.names, Listing([], page.next, page.total)), headers)
    return await streaming.reply(request, body, headers, waits=True)


async def _page(engine: Engine, names: list[str], empty: Listing) -> AsyncGenerator[Segment]:
    start, end = encode(empty).split(b"[]", 1)
    yield start + b"["
    separator = b""
    for name in names:
        if record := engine.current(name):
            with suppress(Damaged):  # the next start sets it aside
                state = record.spilled, engine.is_held(record)
                yield separator + encode(Listed(*astuple(await _summary(engine, record)) + state))
                separator = b","
        await asyncio.sleep(0)
    yield b"]" + end


async def _summary(engine: Engine, record: Record) -> Summary:
    if found := _summaries.get(oid := record.id):
        return found
    view = view_of(engine)
    if header := light_header(engine, record):
        return summary(header, view, select(header, view))
    with FileIO(engine.open_as_is(record)) as file:
        brief = read_manifest_size(file.fileno()) <= workers.BRIEF_BYTES
        found = await workers.run(summary_of_file, view, fds=[file.fileno()], brief=brief)
    _summaries[oid] = found
    if len(_summaries) > _CACHED_SUMMARIES:
        _summaries.popitem(last=False)
    return found
