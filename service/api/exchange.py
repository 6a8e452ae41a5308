"""What routes share: the engine, the name in the path and its record, and JSON replies."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from time import monotonic
from typing import Annotated, Any, TypeVar
from urllib.parse import unquote_to_bytes

import msgspec
from fastapi import HTTPException, Path, Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope

from tensorlib._core.directory import file_name
from tensorlib._core.errors import InvalidInput, NotFound
from tensorlib._core.handle import Place, parse_handle, place_of
from tensorlib._core.text import quoted

from ..store.engine import Engine, Record
from .conditions import check_read

T = TypeVar("T")

# For the OpenAPI document. Routes take the name from ``name_in``.
Name = Annotated[str, Path(description="Up to 200 bytes of UTF-8; may hold slashes")]


def engine_of(request: Request) -> Engine:
    engine: Engine = request.app.state.engine
    return engine


def name_in(scope: Scope) -> str:
    """The rest of /v1/<route>/. The router's own drops a final newline and mends bad UTF-8."""
    try:
        return unquote_to_bytes(scope["raw_path"]).split(b"/", 3)[3].decode()
    except UnicodeError:
        raise InvalidInput("the name in the path is not UTF-8") from None


def json_reply(body: object) -> Response:
    return Response(msgspec.json.encode(body), media_type="application/json")


async def resident(request: Request, wait: float = 0, name: str | None = None) -> Record:
    """The record of a name, by default the path's. It is in memory until the caller awaits."""
    engine, name = engine_of(request), name_in(request.scope) if name is None else name
    if wait and engine.current(name) is None:
        await while_connected(request.receive, engine.wait(name, wait))
    while True:
        record = engine.named(name)
        with suppress(NotFound):  # replaced while it was coming back from disk
            await engine.restore(record)
            if engine.current(name) is record:
                return record


async def readable(request: Request, wait: float = 0) -> Record:
    """The resident record of the path's name, if the request's conditions hold for it."""
    record = await resident(request, wait)
    check_read(request, record)
    return record


async def find(
    request: Request, name: str, handle: str | None, wait: float
) -> tuple[Record, Place | None]:
    """The resident record of a name, or that of a handle with the part that it names."""
    if handle is None:
        return await resident(request, wait, name), None
    # Only its id is looked up, among our own records. Its path and its origin are never used.
    engine, parsed = engine_of(request), parse_handle(handle)
    if (record := engine.lookup(parsed.id)) is None:
        raise NotFound(
            "this store does not have that version: it is gone, is not sealed yet, or belongs to "
            "another store; read the name instead, or ask the service that made the handle"
        )
    if name and name != record.name:
        raise InvalidInput(f"the handle is not one of {quoted(name)}; leave out the name")
    await engine.restore(record)
    return record, place_of(parsed)


async def wait_for_newer(request: Request, name: str, version: int, wait: float) -> None:
    """Return when the name has a later version. If the time runs out, reply with 304 or 404."""
    engine, deadline = engine_of(request), monotonic() + wait
    file_name(name)
    while (record := engine.current(name)) is None or record.version <= version:
        if (left := deadline - monotonic()) <= 0:
            raise HTTPException(304, headers={"ETag": f'"{engine.named(name).version}"'})
        await while_connected(request.receive, engine.events(name, engine.cursor, left))


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        continue


async def while_connected(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """Do some work, which is cancelled if the client goes away."""
    task, watcher = asyncio.create_task(work), asyncio.create_task(_disconnection(receive))
    try:
        await asyncio.wait((task, watcher), return_when=asyncio.FIRST_COMPLETED)
    finally:
        task.cancel()
        watcher.cancel()
    await asyncio.wait((task,))
    try:
        return task.result()
    except asyncio.CancelledError:
        raise ClientDisconnect from None
