"""The routes that put, delete and list tensors."""

import re
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from tensorlib._core.directory import file_name
from tensorlib._core.errors import InvalidInput
from tensorlib._core.index import Shape
from tensorlib._core.layout import checked_shape
from tensorlib._core.manifest import decode_metadata
from tensorlib._core.protocol import Target
from tensorlib._core.text import quoted

from . import download, listing, queries, schemas
from .conditions import Condition, check_write
from .exchange import Name, engine_of, name_in
from .ingest import Options
from .openapi import BINARY, DESCRIPTOR, json_body, responses
from .upload import Body, Upload

router = APIRouter(prefix="/v1", tags=["tensors"])

_JSON_TENSOR = {
    "type": "object",
    "required": ["data"],
    "properties": {
        "data": {"description": "Nested lists of numbers, or one number"},
        "dtype": {"type": "string"},
        "shape": {"type": "array", "items": {"type": "integer"}},
        "metadata": {"type": "object"},
    },
    "additionalProperties": False,
    "examples": [{"data": [[1, 2], [3, 4]], "dtype": "float32"}],
}
_UPLOAD = {
    "required": True,
    "content": {"application/octet-stream": BINARY, "application/json": {"schema": _JSON_TENSOR}},
}


def _parse_shape(text: str) -> Shape:
    body = text.strip().strip("[]()").strip().removesuffix(",")
    if not re.fullmatch(r"([0-9]{1,20}( *[,x] *[0-9]{1,20})*)?", body):
        raise InvalidInput(f"{quoted(text)} is not a shape; write it like 1080,1920,3")
    return checked_shape([int(length) for length in re.findall("[0-9]+", body)])


@router.put(
    "/tensors/{name:path}",
    response_description="Replaced",
    responses={201: DESCRIPTOR} | responses(DESCRIPTOR, 404, 408, 412, 415, 507),
    openapi_extra={"requestBody": _UPLOAD},
)
async def put_tensor(
    request: Request,
    name: Name,
    query: Annotated[queries.Put, Query()],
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

    options = Options(
        query.dtype,
        None if query.shape is None else _parse_shape(query.shape),
        query.columns,
        (query.metadata or "").encode(),
        request.headers.get("content-type", "").lower().startswith("application/json"),
    )
    decode_metadata(options.metadata)  # refused before the body is read
    body = Body(request, engine.settings.stall_timeout)
    record = await Upload(engine, body, make_target).run(options)
    return await download.described(request, record, 200 if replaced else 201)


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
