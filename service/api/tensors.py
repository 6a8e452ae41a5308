"""The routes for tensors and their data."""

import asyncio
import re
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Annotated, Literal

from fastapi import APIRouter, Header, Path, Query, Request, Response

from tensorlib._client.arguments import make_target
from tensorlib._client.protocol import Target
from tensorlib._errors import AlreadyExists, Damaged, InvalidInput, VersionConflict
from tensorlib._index import Shape
from tensorlib._layout import checked_shape
from tensorlib._manifest import decode_metadata
from tensorlib._text import quoted

from ..store import background
from ..store.record import Record
from . import download, schemas
from .descriptors import encoded_descriptor, expose, is_quick, select, summary
from .exchange import engine_of, json_reply, name_in, resident
from .problems import documented
from .upload import Body, Options, Upload

router = APIRouter(prefix="/v1", tags=["tensors"])

Name = Annotated[str, Path(description="Up to 200 bytes of UTF-8; may hold slashes")]
Slice = Annotated[str | None, Query(description="A basic index, such as `1:10:2, ..., None`")]
Member = Annotated[str | None, Query(description="A bundle's tensor or dict: its keys, dotted")]
Wait = Annotated[float, Query(ge=0, le=3600, description="Seconds to wait for the name")]
Condition = Annotated[str | None, Header(description='`*`, or versions such as `"7"`')]
Format = Literal["npy", "raw", "json", "arrow", "arrows", "safetensors", "npz", "parquet"]

_BINARY = {"schema": {"type": "string", "format": "binary"}}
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
    "content": {"application/octet-stream": _BINARY, "application/json": {"schema": _JSON_TENSOR}},
}


def _matches(condition: str, record: Record | None) -> bool:
    tags = {tag.strip().removeprefix("W/").strip('"') for tag in condition.split(",")}
    return record is not None and not tags.isdisjoint(("*", str(record.version)))


def _check(name: str, record: Record | None, match: str | None, none_match: str | None) -> None:
    found = f"{quoted(name)} " + (f"is at version {record.version}" if record else "does not exist")
    if match is not None and not _matches(match, record):
        raise VersionConflict(f"{found}, which If-Match does not allow; get it again and retry")
    if none_match is not None and _matches(none_match, record):
        raise AlreadyExists(f"{found}, which If-None-Match does not allow")


def _parse_shape(text: str) -> Shape:
    body = text.strip().strip("[]()").strip().removesuffix(",")
    if not re.fullmatch(r"([0-9]{1,20}( *[,x] *[0-9]{1,20})*)?", body):
        raise InvalidInput(f"{quoted(text)} is not a shape; write it like 1080,1920,3")
    return checked_shape([int(length) for length in re.findall("[0-9]+", body)])


async def _described(request: Request, record: Record, status: int, *view: str | None) -> Response:
    engine = engine_of(request)
    header = expose(engine, record)
    describe = partial(encoded_descriptor, engine, header, *view)
    body = describe() if is_quick(header) else await background.in_thread(describe)
    return Response(body, status, {"ETag": f'"{header.version}"'}, "application/json")


async def _to_read(request: Request, wait: float, if_match: str | None) -> Record:
    # If-None-Match is left alone: a cache would take a new store's version 1 for the old one's.
    record = await resident(request, wait)
    _check(record.name, record, if_match, None)
    return record


@router.get(
    "/tensors/{name:path}",
    response_model=schemas.Descriptor,
    responses=documented(404, 412, 429, 507),
)
async def get_descriptor(
    request: Request,
    name: Name,
    slice: Slice = None,
    member: Member = None,
    wait: Wait = 0,
    if_match: Condition = None,
) -> Response:
    """Describe a tensor or a view of it, with all that is needed to map it."""
    return await _described(request, await _to_read(request, wait, if_match), 200, member, slice)


@router.put(
    "/tensors/{name:path}",
    response_model=schemas.Descriptor,
    response_description="Replaced",
    responses={201: {"model": schemas.Descriptor}} | documented(404, 408, 412, 415, 507),
    openapi_extra={"requestBody": _UPLOAD},
)
async def put_tensor(
    request: Request,
    name: Name,
    dtype: Annotated[str | None, Query(description="Marks the body as raw bytes")] = None,
    shape: Annotated[str | None, Query(description="Of raw bytes, such as `2,3`")] = None,
    columns: Annotated[list[str] | None, Query(description="Keep only these; repeatable")] = None,
    metadata: Annotated[str | None, Query(description="A JSON object")] = None,
    ttl: Annotated[float | None, Query(gt=0, le=1e10, description="Seconds to live")] = None,
    evictable: bool = False,
    mutable: bool = False,
    if_match: Condition = None,
    if_none_match: Condition = None,
) -> Response:
    """Stream a file, JSON or raw bytes into shared memory. A file's content tells its format."""
    engine, name = engine_of(request), name_in(request.scope)
    replaced = False

    def terms() -> Target:
        nonlocal replaced
        target = make_target(name, True, None, ttl, evictable, mutable)
        current = engine.catalogue.current(name)
        _check(name, current, if_match, if_none_match)
        replaced = current is not None
        if if_match is not None or if_none_match is not None:
            target.if_version = current.version if current else 0
        return target

    options = Options(
        dtype,
        None if shape is None else _parse_shape(shape),
        columns,
        decode_metadata((metadata or "").encode()),
        request.headers.get("content-type", "").startswith("application/json"),
    )
    record = await Upload(engine, Body(request, engine.settings.stall_timeout), terms).run(options)
    return await _described(request, record, 200 if replaced else 201)


@router.delete("/tensors/{name:path}", status_code=204, responses=documented(404, 412))
async def delete_tensor(request: Request, name: Name, if_match: Condition = None) -> None:
    """Remove a name. Those who hold the tensor keep their bytes."""
    engine, name = engine_of(request), name_in(request.scope)
    _check(name, engine.named(name), if_match, None)
    engine.delete(name)


@router.get("/tensors", response_model=schemas.Listing, responses=documented())
async def list_tensors(
    request: Request,
    prefix: str = "",
    after: Annotated[str, Query(description="The `next` of the page before")] = "",
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    search: Annotated[str, Query(description="Only names that hold this, in any case")] = "",
) -> Response:
    """List names in order, a page at a time."""
    engine, wanted = engine_of(request), search.casefold()
    found = (r for r in engine.catalogue.listing(prefix, after) if wanted in r.name.casefold())
    records = list(islice(found, limit + 1))
    tensors = []
    for record in records[:limit]:
        if current := engine.catalogue.current(record.name):
            with suppress(Damaged):  # the next start sets it aside
                state = {"spilled": current.spilled, "held": engine.is_held(current)}
                tensors.append(summary(select(engine, engine.header(current))) | state)
        await asyncio.sleep(0)
    following = records[limit - 1].name if len(records) > limit else None
    return json_reply({"tensors": tensors, "next": following})


@router.get(
    "/data/{name:path}",
    response_class=Response,
    responses={
        200: {
            "content": dict.fromkeys(download.MEDIA_TYPES.values(), _BINARY)
            | {"application/json": {}}
        }
    }
    | documented(404, 412, 429, 507),
)
async def get_data(
    request: Request,
    name: Name,
    slice: Slice = None,
    member: Member = None,
    format: Annotated[Format | None, Query(description="npy; safetensors for a bundle")] = None,
    wait: Wait = 0,
    if_match: Condition = None,
) -> Response:
    """Stream the values of a tensor, a view of it, or a bundle."""
    engine, record = engine_of(request), await _to_read(request, wait, if_match)
    chosen = select(engine, engine.header(record), member, slice)
    return await download.respond(engine, record, chosen, format)
