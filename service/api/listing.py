"""A page of names, made a little at a time so that other requests go on."""

import asyncio
import os
from collections import OrderedDict
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any

import msgspec
from fastapi import Request, Response

from tensorlib._core.errors import Damaged
from tensorlib._core.objectfile import read_manifest_size
from tensorlib._formats.structure import Segment

from ..store.engine import Engine, Record
from ..work import workers
from . import contents, queries, streaming
from .descriptors import quick_header, select, summary, view_of
from .exchange import engine_of

_SEARCHED_AT_ONCE = 500
_CACHED_SUMMARIES = 1000

# Of large headers, by id. The console asks for the same page again and again.
_summaries: OrderedDict[str, dict[str, Any]] = OrderedDict()


async def respond(request: Request, query: queries.Page) -> Response:
    engine, headers, limit = engine_of(request), {"Content-Type": "application/json"}, query.limit
    names = await _names(engine, query.prefix, query.after, limit + 1, query.search.casefold())
    following = names[limit - 1] if len(names) > limit else None
    body = streaming.pieces(_page(engine, names[:limit], following), headers)
    return await streaming.reply(request, body, headers, waits=True)


async def _names(engine: Engine, prefix: str, after: str, count: int, wanted: str) -> list[str]:
    found: list[str] = []
    while True:
        step = _SEARCHED_AT_ONCE if wanted else min(_SEARCHED_AT_ONCE, count - len(found))
        names = await engine.names(prefix, after, step)
        found += [name for name in names if wanted in name.casefold()]
        if len(names) < step or len(found) >= count:
            return found[:count]
        after = names[-1]
        await asyncio.sleep(0)


async def _page(engine: Engine, names: list[str], following: str | None) -> AsyncGenerator[Segment]:
    yield b'{"tensors":['
    separator = b""
    for name in names:
        if record := engine.current(name):
            with suppress(Damaged):  # the next start sets it aside
                state = {"spilled": record.spilled, "held": engine.is_held(record)}
                yield separator + msgspec.json.encode(await _summary(engine, record) | state)
                separator = b","
        await asyncio.sleep(0)
    yield b'],"next":%s}' % msgspec.json.encode(following)


async def _summary(engine: Engine, record: Record) -> dict[str, Any]:
    if found := _summaries.get(oid := record.id):
        return found
    if header := quick_header(engine, record):
        return summary(select(header, view_of(engine)))
    fd = engine.open_as_is(record)
    try:
        brief = read_manifest_size(fd) <= workers.BRIEF_BYTES
        found = await workers.run(contents.summary, view_of(engine), fds=[fd], brief=brief)
    finally:
        os.close(fd)
    _summaries[oid] = found
    if len(_summaries) > _CACHED_SUMMARIES:
        _summaries.popitem(last=False)
    return found
