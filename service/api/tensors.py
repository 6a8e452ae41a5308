"""The routes that put, change, delete and list tensors."""

from io import FileIO
from typing import Annotated, Any, Self

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field, create_model, model_validator

from tensorlib._core.directory import file_name
from tensorlib._core.errors import InvalidInput, VersionConflict
from tensorlib._core.manifest import decode_metadata, encode_metadata
from tensorlib._core.protocol import Target
from tensorlib._core.text import quoted

from . import documents, download, listing, parts, queries, schemas, upload
from .conditions import Condition, check_write, expected_version
from .exchange import Name, engine_of, name_in, resident
from .openapi import DESCRIPTOR, ETAG, json_body, json_request, responses
from .upload import UPLOAD, Body

router = APIRouter(prefix="/v1", tags=["tensors"])


_NEEDS_FROM = "it chooses a part of from=; to write part of a mutable tensor, PUT to /v1/data"
_NEEDS_BODY = "it describes a body, and a link has none; leave out this or from="
_UPLOAD_OR_LINK = {"requestBody": UPLOAD["requestBody"] | {"required": False}}


# It is a keyword, and older versions of FastAPI lose the alias of a query's field.
_FROM = Field(None, description="In place of a body: link to this name, with no copy")
_FIELDS: dict[str, Any] = {"from": (str | None, _FROM)}
_From: Any = create_model("_From", __base__=queries.Parameters, **_FIELDS)


class Put(_From, upload.Value, queries.Part):  # type: ignore[misc]
    ttl: float | None = Field(None, gt=0, le=1e10, description="Seconds to live")
    evictable: bool = False
    mutable: bool = False

    @property
    def source(self) -> str | None:
        name: str | None = getattr(self, "from")
        return name

    @model_validator(mode="after")
    def _refuse_unused(self) -> Self:
        unused = ("slice", "member") if self.source is None else ("dtype", "shape", "columns")
        for key in unused:
            if getattr(self, key) is not None:
                raise queries.refusal(key, _NEEDS_FROM if self.source is None else _NEEDS_BODY)
        return self


@router.put(
    "/tensors/{name:path}",
    response_description="Replaced",
    responses={201: DESCRIPTOR} | responses(DESCRIPTOR, 404, 408, 412, 415, 507),
    openapi_extra=_UPLOAD_OR_LINK,
)
async def put_tensor(
    request: Request,
    name: Name,
    query: Annotated[Put, Query()],
    if_match: Condition = None,
    if_none_match: Condition = None,
) -> Response:
    """Stream a file, JSON or raw bytes into shared memory. A file's content tells its format.

    With `from`, give the name to bytes that are stored already, or to a view of them.
    """
    engine, name = engine_of(request), name_in(request.scope)
    replaced = False

    def make_target() -> Target:
        nonlocal replaced
        file_name(name)
        current = engine.current(name)
        replaced, version = current is not None, expected_version(request, name, current)
        return Target(name, True, version, query.ttl, query.evictable, query.mutable)

    options, body = upload.options_of(request, query), Body(request, engine.settings.stall_timeout)
    with engine.session() as session:
        if query.source is None:
            record = await upload.store(request, session, body, options, make_target)
        elif await body.peek(1):
            raise InvalidInput("from= takes the place of a body; send only one of the two")
        else:
            metadata = encode_metadata(decode_metadata(options.metadata))
            part = query.source, query.member, query.slice
            record = engine.find((await session.link(make_target(), *part, metadata=metadata)).id)
    return await download.described(request, record, 200 if replaced else 201)


@router.patch(
    "/tensors/{name:path}",
    responses=responses(DESCRIPTOR, 404, 408, 412, 415, 507),
    openapi_extra=json_request(documents.Change, {"metadata": {"stage": "live"}, "ttl": None}),
)
async def update_tensor(
    request: Request,
    name: Name,
    query: Annotated[queries.Parameters, Query()],
    if_match: Condition = None,
    if_none_match: Condition = None,
) -> Response:
    """Change the metadata, the expiry or the name, in one new version over the same bytes."""
    engine, name = engine_of(request), name_in(request.scope)
    to, metadata, ttl, replace = await upload.document(
        request, documents.Change, documents.update_of
    )
    version = expected_version(request, name, engine.named(name))
    with engine.session() as session:
        written = await session.update(
            name, to, metadata=metadata, ttl=ttl, replace=replace, if_version=version
        )
    return await download.described(request, engine.find(written.id), 200)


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
        target = await parts.locate(file.fileno(), query)
        async with parts.received(request, query, target) as part:
            if engine.current(record.name) is not record:
                raise VersionConflict(
                    f"{quoted(record.name)} was replaced or deleted while the body came, so "
                    "nothing was written; look at it again"
                )
            base = target.base
            with FileIO(engine.open_base_for_writing(base), "r+") if base else file as written:
                await part.write(written.fileno())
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
    """List names by name, size or age, a page at a time."""
    return await listing.respond(request, query)
