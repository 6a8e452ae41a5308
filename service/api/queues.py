"""The routes for queues. Taking an item makes a claim on it, which must be acknowledged in time."""

from contextlib import suppress
from operator import attrgetter
from typing import Annotated, Literal

from fastapi import APIRouter, Path, Query, Request, Response
from msgspec import Struct
from pydantic import Field

from tensorlib._core.directory import file_name
from tensorlib._core.errors import NotFound, QueueEmpty
from tensorlib._core.inventory import QueueInfo
from tensorlib._core.protocol import NO_TOKEN, Target
from tensorlib._formats.registry import FORMATS

from ..store.engine import ListingQuery
from . import download, queries, schemas, upload
from .documents import QueueSettings
from .exchange import Name, engine_of, json_reply, name_in, while_connected
from .openapi import DESCRIPTOR, VALUES, error, header, json_body, json_request, responses
from .upload import UPLOAD, Body

router = APIRouter(prefix="/v1", tags=["queues"])


class Enqueue(upload.Value):
    wait: float = Field(0, ge=0, le=3600, description="Seconds to wait for a place")


class Take(queries.Parameters):
    queue: str = Field(description="The queue's name")
    wait: float = Field(0, ge=0, le=3600, description="Seconds to wait for an item")
    ttl: float = Field(30, gt=0, le=86400, description="Seconds until the item goes back")
    format: Literal[*FORMATS] | None = Field(  # type: ignore[valid-type]
        None, description="Gives the item's values, and not its descriptor"
    )


class Settle(queries.Parameters):
    requeue: bool = Field(False, description="Send the item back to its queue now")


class QueueListing(Struct):
    queues: list[QueueInfo]
    next: schemas.Next
    total: schemas.Total


_STATE = json_body(QueueInfo)
_JSON = [each["content"]["application/json"]["schema"] for each in (DESCRIPTOR, VALUES)]
_ITEM = {
    "content": VALUES["content"] | {"application/json": {"schema": {"anyOf": _JSON}}},
    "headers": VALUES["headers"] | {"Tensorlib-Claim": header("The id to acknowledge")},
}


@router.post(
    "/queues/{name:path}",
    status_code=204,
    response_description="Added",
    responses=responses(None, 404, 408, 415, 507) | {429: error("The queue stayed full")},
    openapi_extra=UPLOAD,
)
async def put_item(request: Request, name: Name, query: Annotated[Enqueue, Query()]) -> None:
    """Add the body to the end of a queue. It may be anything that a put of a tensor takes."""
    engine, name = engine_of(request), name_in(request.scope)
    options, body = upload.options_of(request, query), Body(request, engine.settings.stall_timeout)
    with engine.session() as session:
        # First, so that a producer that waits takes neither memory nor a helper process.
        place = session.keep_place(name, query.wait)
        await (body.after(place) if query.wait else place)
        await upload.store(request, session, body, options, lambda: Target(queue=name, timeout=0))


@router.get("/queues", responses=responses(json_body(QueueListing)))
async def list_queues(request: Request, query: Annotated[queries.Page, Query()]) -> Response:
    """List the queues that have items or a maxsize, a page at a time."""
    engine = engine_of(request)
    page = await engine.page_of_queues(ListingQuery(**dict(query)))
    return json_reply(QueueListing([*map(engine.queue_info, page.names)], page.next, page.total))


@router.get("/queues/{name:path}", responses=responses(_STATE))
async def get_queue(
    request: Request, name: Name, query: Annotated[queries.Parameters, Query()]
) -> Response:
    """Count a queue's items. Every name is a queue, which is empty at first."""
    return json_reply(engine_of(request).queue_info(name_in(request.scope)))


@router.patch(
    "/queues/{name:path}",
    responses=responses(_STATE, 408, 415),
    openapi_extra=json_request(QueueSettings, {"maxsize": 8}),
)
async def update_queue(
    request: Request, name: Name, query: Annotated[queries.Parameters, Query()]
) -> Response:
    """Set how many items may wait in a queue."""
    maxsize = await upload.document(request, QueueSettings, attrgetter("maxsize"))
    with engine_of(request).session() as session:
        session.set_maxsize(NO_TOKEN, name_in(request.scope), maxsize)
    return await get_queue(request, name, query)


@router.delete("/queues/{name:path}", status_code=204, responses=responses(None))
async def delete_queue(
    request: Request, name: Name, query: Annotated[queries.Parameters, Query()]
) -> None:
    """Drop a queue's items, whether they wait or are claimed, and its maxsize."""
    file_name(name := name_in(request.scope))
    with engine_of(request).session() as session:
        await session.delete_queue(NO_TOKEN, name)


@router.post(
    "/claims",
    response_class=Response,
    responses={204: {"description": "No item came in time"}} | responses(_ITEM, 429),
)
async def take_item(request: Request, query: Annotated[Take, Query()]) -> Response:
    """Take the oldest item of a queue. It goes back unless its claim is deleted within `ttl`."""
    engine = engine_of(request)
    with engine.session() as session:
        try:
            taking = session.claim(query.queue, query.wait, query.ttl)
            claim, item = await while_connected(request.receive, taking)
        except QueueEmpty:
            return Response(status_code=204)
        try:
            if query.format is None:
                response = await download.described(request, item, 200)
            else:
                response = await download.values(
                    request, item, download.view_of(engine), query.format
                )
        except BaseException:
            with suppress(NotFound):  # it has gone back already
                session.settle(claim, is_done=False)
            raise
    response.headers["Tensorlib-Claim"] = claim
    return response


@router.delete("/claims/{id}", status_code=204, responses=responses(None, 404))
async def acknowledge_item(
    request: Request,
    id: Annotated[str, Path(description="The `Tensorlib-Claim` of the item's reply")],
    query: Annotated[Settle, Query()],
) -> None:
    """Say that an item is dealt with, which removes it for good."""
    with engine_of(request).session() as session:
        session.settle(id, is_done=not query.requeue)
