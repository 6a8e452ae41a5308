"""The routes by which other services copy objects."""

import os
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response

from tensorlib._errors import InvalidInput, NotFound
from tensorlib._handle import Handle, parse_handle
from tensorlib._shm.directory import Directory
from tensorlib._shm.objectfile import MUTABLE
from tensorlib._shm.stored import Stored
from tensorlib._text import quoted

from ..peers import frame, sending
from ..store.engine import Engine
from ..store.record import Record
from .download import paced
from .exchange import Streamed, engine_of
from .problems import documented

router = APIRouter(prefix="/v1", tags=["peers"], default_response_class=Response)

_RESPONSES = documented(404, 429, 507) | {
    200: {
        "description": "One frame: sizes, manifest, data and checksums",
        "content": {frame.MEDIA_TYPE: {"schema": {"type": "string", "format": "binary"}}},
    }
}


@router.get("/objects/{id}", responses=_RESPONSES)
async def get_object(
    request: Request,
    id: Annotated[str, Path(pattern="^[0-9a-f]{32}$", description="The id in a handle")],
    view: Annotated[
        str | None, Query(description="The handle of a view, which is sent alone if it is small")
    ] = None,
) -> Response:
    """Stream one exact version to another service."""
    engine = engine_of(request)
    record, wanted = engine.find(id), None if view is None else parse_handle(view)
    if wanted is not None and wanted.id != id:
        raise InvalidInput("view= is the handle of another object")
    return await _send(engine, record, wanted)


@router.get("/objects", responses=_RESPONSES)
async def get_named_object(
    request: Request, name: Annotated[str, Query(description="A tensor's or a bundle's name")]
) -> Response:
    """Stream the current version of a name to another service."""
    engine = engine_of(request)
    while True:
        record = engine.named(name)
        try:
            return await _send(engine, record, None)
        except NotFound:  # replaced while it was coming back from disk
            if engine.catalogue.current(name) is record:
                raise


async def _send(engine: Engine, record: Record, wanted: Handle | None) -> Response:
    if record.flags & MUTABLE:
        raise InvalidInput(
            f"{quoted(record.name or record.id)} is mutable, so a copy on another machine would "
            "go stale; put it without mutable=True"
        )
    fd = await engine.open(record)
    try:
        stored = Stored(
            Directory(engine.files.path), fd, engine.header(record), os.fstat(fd).st_size
        )
    finally:
        os.close(fd)
    size, pieces = frame.encode(*sending.contents(stored, wanted))
    return Streamed(paced(pieces, stored), {"Content-Length": str(size)}, frame.MEDIA_TYPE)
