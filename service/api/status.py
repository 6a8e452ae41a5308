"""The routes that tell how the store is doing."""

from time import monotonic
from typing import Annotated

import msgspec
from fastapi import APIRouter, Header, Query, Request, Response

import tensorlib as tl

from ..store.engine import Engine
from . import queries, schemas
from .exchange import engine_of, json_reply
from .openapi import error, json_body, responses, schema_of
from .streaming import Pieces, Streamed

router = APIRouter(tags=["status"])

_EVENT_HEADERS = {"Content-Type": "text/event-stream; charset=utf-8"}
_HEARTBEAT = 15.0
# Other names' events move a quiet prefix's id on, or it would fall out of the log and be `missed`.
_CATCH_UP = 1.0


@router.get(
    "/healthz",
    responses={
        200: json_body(schemas.Health),
        422: error("It takes no parameters"),
        503: error("The store was removed under the service"),
    },
    openapi_extra={"security": []},
)
async def get_health(request: Request, query: Annotated[queries.Parameters, Query()]) -> Response:
    """Liveness. Needs no token."""
    engine_of(request).check_intact()
    return json_reply(schemas.Health("ok", tl.__version__))


@router.get("/v1/stats", responses=responses(json_body(schemas.Stats)))
async def get_stats(request: Request, query: Annotated[queries.Parameters, Query()]) -> Response:
    """The use of memory, in bytes, and counts since the service began."""
    return json_reply(engine_of(request).stats().to_dict())


@router.get("/v1/usage", responses=responses(json_body(tl.Usage)))
async def get_usage(request: Request, query: Annotated[queries.Usage, Query()]) -> Response:
    """Who has the memory: the largest owners of each kind, and totals for the rest."""
    return json_reply(await engine_of(request).usage_with_holders(query.limit))


@router.get(
    "/v1/events",
    response_class=Response,
    responses=responses({"content": {"text/event-stream": {"schema": schema_of(tl.Event)}}}),
)
async def get_events(
    request: Request,
    query: Annotated[queries.Events, Query()],
    last_event_id: Annotated[str | None, Header(description="The `id` to go on from")] = None,
) -> Response:
    """Server-sent events: put, delete, expire, evict, and missed for a reader that fell behind.

    The schema is that of each event's `data`.
    """
    engine = engine_of(request)
    chunks = _events(engine, query.prefix, last_event_id or engine.cursor)
    return Streamed(chunks, _EVENT_HEADERS)


async def _events(engine: Engine, prefix: str, cursor: str) -> Pieces:
    # An id with no data is no event, but it is where a client that reconnects goes on from.
    yield b": connected\n" + _id(cursor)
    sent, sent_at = cursor, monotonic()
    timeout = _CATCH_UP if prefix else _HEARTBEAT
    while True:
        try:
            cursor, events = await engine.events(prefix, cursor, timeout)
        except tl.Busy:  # too many wait; the client reconnects
            return
        if prefix and cursor == sent and not events and monotonic() - sent_at < _HEARTBEAT:
            continue
        lines = [
            b"event: %s\ndata: %s\n" % (e.kind.encode(), msgspec.json.encode(e)) for e in events
        ]
        # The id goes with the last event, as it stands for the whole batch.
        yield (b"\n".join(lines) or b": alive\n") + _id(cursor)
        sent, sent_at = cursor, monotonic()


def _id(cursor: str) -> bytes:
    return b"id: %s\n\n" % cursor.encode("latin-1")
