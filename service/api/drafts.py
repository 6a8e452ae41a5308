"""The routes for drafts, which are filled in parts or through their files and then sealed."""

from contextlib import ExitStack
from io import FileIO
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response

from tensorlib._core.errors import InvalidInput, NotFound
from tensorlib._core.fill import write_all
from tensorlib._core.protocol import Target

from ..store.engine import Engine, OpenDraft, Record
from ..work import background
from . import blanks, documents, download, parts, queries, upload
from .conditions import Condition, expected_version
from .exchange import engine_of
from .openapi import DESCRIPTOR, error, header, json_body, json_request, responses
from .upload import UPLOAD

router = APIRouter(prefix="/v1", tags=["drafts"])

Id = Annotated[str, Path(description="From the draft's descriptor")]
NoQuery = Annotated[queries.Parameters, Query()]

_CREATED = json_body(blanks.DraftDescriptor, {"Location": header("The draft's own path")})
_COPIED = {"Tensorlib-Copied": header("`true` if a process could still write to the file")}
_SEALING = json_request(documents.Sealing, {"metadata": {"rows": 2}})
_SEALING["requestBody"]["required"] = False


def _refuse_conditions(request: Request) -> None:
    if "if-match" in request.headers or "if-none-match" in request.headers:
        raise InvalidInput("a draft has no version; send If-Match or If-None-Match with its seal")


async def _described(engine: Engine, draft: OpenDraft) -> Response:
    with engine.drafts.opened(draft) as fd:
        body = await parts.job(blanks.describe, fd, draft.id, draft.idle, engine.path, draft.file)
    return Response(body, media_type="application/json")


@router.post(
    "/drafts",
    status_code=201,
    responses={201: _CREATED, 429: error("Too many drafts are open")}
    | responses(None, 408, 415, 507),
    openapi_extra=json_request(
        documents.NewDraft, {"name": "out", "shape": [2, 3], "dtype": "float32"}
    ),
)
async def create_draft(request: Request, query: NoQuery) -> Response:
    """Reserve a tensor, or a bundle of them, that is all zeros. Its name appears at the seal."""
    _refuse_conditions(request)
    engine = engine_of(request)
    planned = await upload.document(request, documents.NewDraft, blanks.plan)
    draft = await engine.drafts.create(*planned)
    try:
        response = await _described(engine, draft)
    except BaseException:
        engine.drafts.abort(draft)
        raise
    response.status_code, response.headers["Location"] = 201, f"/v1/drafts/{draft.id}"
    return response


@router.get("/drafts/{id}", responses=responses(json_body(blanks.DraftDescriptor), 404))
async def get_draft(request: Request, id: Id, query: NoQuery) -> Response:
    """Describe an open draft. Like every request for it, this starts its idle time again."""
    engine = engine_of(request)
    async with engine.drafts.locked(id) as draft:
        return await _described(engine, draft)


@router.put(
    "/drafts/{id}",
    status_code=204,
    response_description="Written",
    responses=responses(None, 404, 408, 415, 507),
    openapi_extra=UPLOAD,
)
async def write_draft(request: Request, id: Id, query: Annotated[parts.Write, Query()]) -> None:
    """Write part of a draft, once all of the body has come. Parts may be sent side by side."""
    _refuse_conditions(request)
    drafts = engine_of(request).drafts
    with ExitStack() as held:  # so that it does not expire while the body comes
        async with drafts.locked(id) as draft:
            held.enter_context(FileIO(engine_of(request).open_as_is(draft.record)))
            with drafts.opened(draft) as fd:
                target = await parts.locate(fd, query)
        async with parts.received(request, query, target) as part, drafts.locked(id):
            with drafts.opened(draft, writable=True) as fd:
                await part.write(fd)


async def _seal(request: Request, draft: OpenDraft, sealing: documents.Sealing) -> Record:
    engine, old = engine_of(request), b""
    with engine.drafts.opened(draft, writable=True) as fd:
        version = expected_version(request, draft.name, engine.current(draft.name))
        if sealing.metadata:
            old = await parts.job(blanks.add_metadata, fd, sealing)
    target = Target(draft.name, True, version, sealing.ttl, sealing.evictable, sealing.mutable)
    try:
        return await engine.drafts.seal(draft, target)
    except BaseException:
        if old and draft.record.is_draft:
            with engine.drafts.opened(draft, writable=True) as fd:
                await background.in_thread(write_all, fd, old, 0)
        raise


@router.post(
    "/drafts/{id}/seal",
    responses=responses(DESCRIPTOR | {"headers": DESCRIPTOR["headers"] | _COPIED}, 404, 408, 412)
    | responses(None, 415, 507)
    | {429: error("A process can still write to the file, and there is no room for a copy")},
    openapi_extra=_SEALING,
)
async def seal_draft(
    request: Request,
    id: Id,
    query: NoQuery,
    if_match: Condition = None,
    if_none_match: Condition = None,
) -> Response:
    """Publish a draft under its name. Sealing it again describes the same version."""
    engine, is_copy = engine_of(request), False
    sealing = await upload.document(request, documents.Sealing, documents.checked_sealing)
    try:
        async with engine.drafts.locked(id) as draft:
            record = await _seal(request, draft, sealing)
            is_copy = record is not draft.record
    except NotFound:
        if (sealed := engine.lookup(id)) is None:
            raise
        await engine.restore(record := sealed)
    response = await download.described(request, record, 200)
    if is_copy:
        response.headers["Tensorlib-Copied"] = "true"
    return response


@router.delete("/drafts/{id}", status_code=204, responses=responses(None, 404))
async def delete_draft(request: Request, id: Id, query: NoQuery) -> None:
    """Discard a draft. Its memory is freed once no process has its file open or mapped."""
    drafts = engine_of(request).drafts
    async with drafts.locked(id) as draft:
        drafts.abort(draft)
