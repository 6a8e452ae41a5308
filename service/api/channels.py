"""The routes for channels: sending, and looking at the newest message."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from operator import attrgetter
from time import monotonic
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from msgspec import Struct
from pydantic import Field

from tensorlib._core import limits
from tensorlib._core.errors import InvalidInput, NotFound
from tensorlib._core.inventory import ChannelInfo
from tensorlib._core.objectfile import Header
from tensorlib._core.protocol import NO_TOKEN

from ..store.engine import Engine, ListingQuery
from . import contents, download, messages, queries, schemas, streaming, upload
from .documents import ChannelChange
from .exchange import Name, engine_of, json_reply, name_in, while_connected
from .openapi import VALUES, error, header, json_body, json_request, responses
from .previews import plan_preview
from .relay import Relay
from .upload import UPLOAD, Body

router = APIRouter(prefix="/v1", tags=["channels"])

NoQuery = Annotated[queries.Parameters, Query()]


class Opening(queries.Parameters):
    depth: int | None = Field(
        None, ge=1, le=limits.CHANNEL_DEPTH, description="8 if it is new. Another is refused"
    )


class Send(upload.Value, Opening):
    wait: float = Field(0, ge=0, le=3600, description="Seconds to wait for room")


class Newest(queries.Parameters):
    wait: float = Field(0, ge=0, le=3600, description="Seconds to wait for a message")
    newer_than: int = Field(0, ge=0, description="The number of the last message that was seen")


class NewestValues(Newest, queries.Values):
    pass


class NewestPreview(Newest, queries.Preview):
    pass


class Deleting(queries.Parameters):
    subscription: str | None = Field(None, description="Remove only this named subscription")


class ChannelListing(Struct):
    channels: list[ChannelInfo]
    next: schemas.Next
    total: schemas.Total


_STATE = json_body(ChannelInfo)
_NUMBER = {"ETag": header('The message\'s number in quotes, such as `"7"`')}
_FINISHED = {410: error("The channel was finished")}
_NEWEST = {204: {"description": "No message came in time"}} | _FINISHED
_VALUES = {key: each for key, each in VALUES["headers"].items() if key != "Accept-Ranges"}


async def _state(engine: Engine, name: str) -> ChannelInfo:
    engine.channels.find(name, None)
    return (await engine.inventory.channels([name]))[0]


@router.get("/channels", responses=responses(json_body(ChannelListing)))
async def list_channels(request: Request, query: Annotated[queries.Page, Query()]) -> Response:
    """List the channels with their subscriptions, a page at a time."""
    engine = engine_of(request)
    page = await engine.page_of_channels(ListingQuery(**dict(query)))
    found = await engine.inventory.channels(page.names)
    return json_reply(ChannelListing(found, page.next, page.total))


@router.get("/channels/{name:path}", responses=responses(_STATE, 404))
async def get_channel(request: Request, name: Name, query: NoQuery) -> Response:
    """Count a channel's messages, and tell how far each subscription is behind."""
    return json_reply(await _state(engine_of(request), name_in(request.scope)))


@router.put("/channels/{name:path}", responses=responses(_STATE, 507))
async def open_channel(
    request: Request, name: Name, query: Annotated[Opening, Query()]
) -> Response:
    """Make a channel, unless it exists. This takes no body; a message is sent with POST."""
    engine, name = engine_of(request), name_in(request.scope)
    if await Body(request, engine.settings.stall_timeout).peek(1):
        raise InvalidInput("a PUT only makes the channel; send a message with POST")
    await engine.channels.open(name, query.depth)
    return json_reply(await _state(engine, name))


@router.post(
    "/channels/{name:path}",
    status_code=204,
    response_description="Sent",
    responses={204: {"headers": _NUMBER}, 429: error("A subscription stayed behind")}
    | responses(None, 404, 408, 415, 507)
    | _FINISHED,
    openapi_extra=UPLOAD,
)
async def send_message(request: Request, name: Name, query: Annotated[Send, Query()]) -> Response:
    """Send the body, which may be anything that a put takes. The channel is made if need be."""
    engine, name, channel = engine_of(request), name_in(request.scope), None
    options, body = upload.options_of(request, query), Body(request, engine.settings.stall_timeout)
    deadline = monotonic() + query.wait
    with suppress(NotFound):
        channel = engine.channels.find(name, query.depth).channel
    if channel:  # first, so that a sender that waits takes neither memory nor a helper process
        room = engine.messages.wait_for_room(channel, deadline)
        await (body.after(room) if query.wait else room)
    async with upload.staged(request, options, body=body) as staged:
        channel = channel or (await engine.channels.open(name, query.depth)).channel
        sending = engine.messages.send(channel, staged, deadline)
        # With no wait, a whole request counts even if its client does not stay for the reply.
        number = await (while_connected(request.receive, sending) if query.wait else sending)
    return Response(status_code=204, headers={"ETag": f'"{number}"'})


@router.patch(
    "/channels/{name:path}",
    responses=responses(_STATE, 404, 408, 415, 429),
    openapi_extra=json_request(ChannelChange, {"finished": True}),
)
async def finish_channel(request: Request, name: Name, query: NoQuery) -> Response:
    """End the stream for all senders. Subscribers still get what was sent before."""
    engine, name = engine_of(request), name_in(request.scope)
    if not await upload.document(request, ChannelChange, attrgetter("finished")):
        raise InvalidInput('send {"finished": true}; to undo that, delete the channel')
    await engine.messages.finish(engine.channels.find(name, None).channel)
    return json_reply(await _state(engine, name))


@router.delete("/channels/{name:path}", status_code=204, responses=responses(None, 404))
async def delete_channel(request: Request, name: Name, query: Annotated[Deleting, Query()]) -> None:
    """Remove a channel and its unread messages. Messages that are held stay valid."""
    engine = engine_of(request)
    with engine.session() as session:
        channel = engine.channels.find(name_in(request.scope), None).channel
        session.delete_channel(NO_TOKEN, channel, query.subscription)


async def _from_newest(
    request: Request, query: Newest, plan: Callable[[Header], tuple[bool, bool]], *job: Any
) -> Response:
    """``job`` is a producer and its arguments. ``plan`` says if it is light, and if it is brief."""
    engine, name = engine_of(request), name_in(request.scope)
    channel, headers = engine.channels.find(name, None).channel, dict[str, str]()
    newest = engine.messages.newest(channel, query.newer_than, monotonic() + query.wait)
    if (message := await while_connected(request.receive, newest)) is None:
        return Response(status_code=204)
    with ExitStack() as held:
        fd, facts = held.enter_context(message.file).fileno(), (name, message.number, *message[2:])
        is_here, brief, job = False, False, (engine.path, facts, *job)
        if message.manifest and download.has_few_nodes(found := messages.header_of(fd, *facts)):
            is_here, brief = plan(found)
        if is_here:
            made, segments = messages.produce(fd, *job)
            headers, source = made, streaming.each(segments)
        else:
            relay = Relay(engine.spill_path, brief, streaming.piece_size)
            work = 0, engine.path, messages.produce, job
            source = relay.segments(held.pop_all(), [fd], [], headers, *work)
    body = streaming.pieces(source, headers, (), bool(engine.settings.tls_cert))
    response = await streaming.reply(request, body, headers, not is_here)
    del response.headers["Accept-Ranges"]  # the next request would be of another message
    response.headers["ETag"] = f'"{message.number}"'
    return response


@router.get(
    "/messages/{name:path}",
    response_class=Response,
    responses=responses(VALUES | {"headers": _VALUES | _NUMBER}, 404, 429) | _NEWEST,
)
async def get_message(
    request: Request, name: Name, query: Annotated[NewestValues, Query()]
) -> Response:
    """Stream a channel's newest message. No subscriber loses it, and no sender waits for it."""
    view = download.view_of(engine_of(request), query.chosen, query.slice, query.take)
    plan = partial(download.plan, view=view, format=query.format)
    return await _from_newest(request, query, plan, contents.values, view, query.format)


@router.get(
    "/message-previews/{name:path}",
    responses=responses(json_body(messages.MessagePreview, _NUMBER), 404, 429) | _NEWEST,
)
async def preview_message(
    request: Request, name: Name, query: Annotated[NewestPreview, Query()]
) -> Response:
    """The metadata, the members and a bounded picture of a channel's newest message."""
    view = download.view_of(engine_of(request), query.member, query.slice, query.take)
    job = messages.preview, view, query.drawing
    return await _from_newest(request, query, lambda h: plan_preview(h, view, query.exact), *job)
