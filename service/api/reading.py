"""The routes that read stored values: a descriptor, the values, and a query for several."""

from contextlib import ExitStack, closing
from io import FileIO
from typing import Annotated

from fastapi import APIRouter, Header, Query, Request, Response

from tensorlib._core.errors import StoreFull
from tensorlib._core.handle import Place
from tensorlib._core.limits import JSON_BYTES, KIB

from ..store.engine import Record
from ..work import background, workers
from ..work.scratch import Scratch
from . import download, queries, selections
from .conditions import Condition, check_read, range_of
from .download import view_of
from .exchange import Name, engine_of, find, name_in, wait_for_newer
from .openapi import DESCRIPTOR, ETAG, VALUES, error, header, json_request, responses
from .schemas import Selection
from .upload import Body

router = APIRouter(prefix="/v1", tags=["tensors"])

_LIGHT_QUERY_BYTES = 64 * KIB

_Range = Annotated[
    str | None, Header(description="Such as `bytes=100-199`; for npy, raw and safetensors")
]
_IfRange = Annotated[
    str | None, Header(description="An ETag. With any other version, the reply is the whole")
]
_NOT_NEWER = {304: {"description": "No version is newer than `newer_than`", "headers": ETAG}}
_RANGE = {"Content-Range": header("Such as `bytes 100-199/4096`; `bytes */4096` with 416")}
_DATA = responses(VALUES, 404, 412, 429, 507) | {
    206: VALUES | {"description": "The range", "headers": VALUES["headers"] | _RANGE},
    416: error("The range is malformed, or begins past the end", _RANGE),
}
_VERSIONS = {"Tensorlib-Versions": header("For a list: the version of each item, such as `7,9`")}


async def _found(
    request: Request, name: str, handle: str | None, wait: float = 0, newer_than: int | None = None
) -> tuple[Record, Place | None]:
    if newer_than is not None:
        await wait_for_newer(request, name, newer_than, wait)
    record, place = await find(request, name, handle, wait if newer_than is None else 0)
    check_read(request, record)
    return record, place


@router.get(
    "/tensors/{name:path}", responses=responses(DESCRIPTOR, 404, 412, 429, 507) | _NOT_NEWER
)
async def get_descriptor(
    request: Request,
    name: Name,
    query: Annotated[queries.Describe, Query()],
    if_match: Condition = None,
) -> Response:
    """Describe a stored value or a view of it, with all that is needed to map it."""
    name = name_in(request.scope)
    record, place = await _found(request, name, query.handle, query.wait, query.newer_than)
    view = view_of(engine_of(request), query.member, query.slice, None, place)
    return await download.described(request, record, 200, view)


async def _values(
    request: Request, query: queries.Values, record: Record, place: Place | None
) -> Response:
    view = view_of(engine_of(request), query.chosen, query.slice, query.take, place)
    return await download.values(request, record, view, query.format, range_of(request, record))


@router.get("/data/{name:path}", response_class=Response, responses=_DATA | _NOT_NEWER)
async def get_data(
    request: Request,
    name: Name,
    query: Annotated[queries.Download, Query()],
    if_match: Condition = None,
    range: _Range = None,
    if_range: _IfRange = None,
) -> Response:
    """Stream the values of a tensor, a column or a bundle, or some rows of one."""
    name = name_in(request.scope)
    found = await _found(request, name, query.handle, query.wait, query.newer_than)
    return await _values(request, query, *found)


@router.get("/data", response_class=Response, responses=_DATA)
async def get_by_handle(
    request: Request,
    query: Annotated[queries.DownloadByHandle, Query()],
    if_match: Condition = None,
    range: _Range = None,
    if_range: _IfRange = None,
) -> Response:
    """Stream the values of the version, or the view of it, that a handle names."""
    return await _values(request, query, *await _found(request, "", query.handle))


@router.post(
    "/query",
    response_class=Response,
    responses=responses(
        VALUES | {"headers": VALUES["headers"] | _VERSIONS}, 404, 408, 412, 415, 429, 507
    ),
    openapi_extra=json_request(selections.Asked, {"name": "emb", "take": [7, 0, 3]}),
)
async def query_data(
    request: Request, query: Annotated[queries.Format, Query()], if_match: Condition = None
) -> Response:
    """Stream a long list of rows; or, for a list of selections, one bundle that has them all.

    It changes nothing, so the read-only token may use it.
    """
    engine = engine_of(request)
    body = Body(request, engine.settings.stall_timeout)
    selections.check_size(body.size or 0)
    with ExitStack() as stack:
        if len(text := await body.peek(_LIGHT_QUERY_BYTES + 1)) <= _LIGHT_QUERY_BYTES:
            asked = selections.parse(text)
            records = await _held(request, selections.each_of(asked), stack)
            return await download.queried(request, records, asked, query.format)
        del text
        file = stack.enter_context(closing(Scratch(engine.spill_path, or_memory=True)))
        while data := await body.read(JSON_BYTES):
            selections.check_size(file.size + len(data))
            await background.in_thread(file.write, data)
        fd, brief = file.fileno(), file.size <= workers.BRIEF_BYTES
        sources = await workers.run(selections.sources_in, fds=[fd], brief=brief)
        records = await _held(request, sources, stack)
        return await download.queried(request, records, fd, query.format)


async def _held(request: Request, sources: list[Selection], stack: ExitStack) -> list[Record]:
    """Each is held, so that it stays while the next one comes back from disk."""
    engine, records = engine_of(request), []
    for each in sources:
        record, _ = await _found(request, each.name or "", each.handle)
        stack.enter_context(FileIO(engine.open_as_is(record)))
        records.append(record)
    if any(engine.find(record.id).spilled for record in records):  # if the kernel has no leases
        raise StoreFull("these do not fit in memory together; ask for fewer at a time")
    return records
