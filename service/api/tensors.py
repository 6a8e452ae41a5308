"""The routes that put, change, delete and list tensors."""

from io import FileIO
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from tensorlib._core.directory import file_name
from tensorlib._core.errors import VersionConflict
from tensorlib._core.protocol import Target
from tensorlib._core.text import quoted

from . import download, listing, parts, queries, schemas, upload
from .conditions import Condition, check_write
from .exchange import Name, engine_of, name_in, resident
from .openapi import DESCRIPTOR, ETAG, json_body, responses
from .upload import UPLOAD, Body

router = APIRouter(prefix="/v1", tags=["tensors"])


class Put(upload.Value):
    ttl: float | None = Field(None, gt=0, le=1e10, description="Seconds to live")
    evictable: bool = False
    mutable: bool = False


@router.put(
    "/tensors/{name:path}",
    response_description="Replaced",
    responses={201: DESCRIPTOR} | responses(DESCRIPTOR, 404, 408, 412, 415, 507),
    openapi_extra=UPLOAD,
)
async def put_tensor(
    request: Request,
    name: Name,
    query: Annotated[Put, Query()],
    if_match: Condition = None,
    if_none_match: Condition = None,
) -> Response:
    """Stream a file, JSON or raw bytes into shared memory. A file's content tells its format."""
    engine, name = engine_of(request), name_in(request.scope)
    replaced = False

    def make_target() -> Target:
        nonlocal replaced
        file_name(name)
        target = Target(name, True, None, query.ttl, query.evictable, query.mutable)
        current = engine.current(name)
        check_write(request, name, current)
        replaced = current is not None
        if if_match is not None or if_none_match is not None:
            target.if_version = current.version if current else 0
        return target

    options, body = upload.options_of(request, query), Body(request, engine.settings.stall_timeout)
    with engine.session() as session:
        record = await upload.store(request, session, body, options, make_target)
    return await download.described(request, record, 200 if replaced else 201)


@router.put(
    "/data/{name:path}",
    status_code=204,
    response_description="Written",
    responses={204: {"headers": ETAG}} | responses(None, 404, 408, 412, 415, 507),
    openapi_extra=UPLOAD,
)
async def put_data(
    request: Request,
    name: Name,
    query: Annotated[parts.Write, Query()],
    if_match: Condition = None,
    if_none_match: Condition = None,
) -> Response:
    """Write over part of a mutable tensor, once all of the body has come. Its version stays."""
    engine, record = engine_of(request), await resident(request)
    check_write(request, record.name, record)
    with FileIO(await engine.open(record, writable=True), "r+") as file:
        async with parts.received(request, query, file.fileno()) as part:
            if engine.current(record.name) is not record:
                raise VersionConflict(
                    f"{quoted(record.name)} was replaced or deleted while the body came, so "
                    "nothing was written; look at it again"
                )
            base = part.target.base
            with FileIO(engine.open_base_for_writing(base), "r+") if base else file as target:
                await part.write(target.fileno())
    return Response(status_code=204, headers={"ETag": f'"{record.version}"'})


@router.delete("/tensors/{name:path}", status_code=204, responses=responses(None, 404, 412))
async def delete_tensor(
    request: Request,
    name: Name,
    query: Annotated[queries.Parameters, Query()],
    if_match: Condition = None,
    if_none_match: Condition = None,
) -> None:
    """Remove a name. Those who hold the tensor keep their bytes."""
    engine, name = engine_of(request), name_in(request.scope)
    check_write(request, name, engine.named(name))
    with engine.session() as session:
        session.delete(name)


@router.get("/tensors", responses=responses(json_body(schemas.Listing)))
async def list_tensors(request: Request, query: Annotated[queries.Page, Query()]) -> Response:
    """List names in order, a page at a time."""
    return await listing.respond(request, query)
