"""The routes for looking into one value: its preview, and who holds it."""

from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from tensorlib._core.limits import MIB
from tensorlib._core.nodes import TensorNode, row_count
from tensorlib._core.objectfile import Header

from . import contents, inspection, queries, sampling, schemas
from .conditions import Condition, check_read
from .descriptors import View, choose
from .download import is_light, light_header, respond, view_of
from .exchange import Name, engine_of, json_reply, name_in, readable
from .openapi import json_body, responses

_LIGHT_ELEMENTS = 4096
_BRIEF_ELEMENTS = 8 * MIB

router = APIRouter(prefix="/v1", tags=["tensors"])


def plan_preview(header: Header, view: View, exact: bool | None) -> tuple[bool, bool]:
    """Of a light header: whether the event loop may make the preview, and if the job is brief."""
    part = choose(header, view)
    if not isinstance(node := part.node, TensorNode):
        return row_count(node) is None and is_light(part, _LIGHT_ELEMENTS), True
    size, nbytes = int(node.layout.size * part.share), int(node.nbytes * part.share)
    is_brief = size <= _BRIEF_ELEMENTS or not sampling.reads_all(size, nbytes, exact)
    return is_light(part, _LIGHT_ELEMENTS), is_brief


@router.get(
    "/preview/{name:path}", responses=responses(json_body(schemas.Preview), 404, 412, 429, 507)
)
async def get_preview(
    request: Request,
    name: Name,
    query: Annotated[queries.Preview, Query()],
    if_match: Condition = None,
) -> Response:
    """A picture and the figures of a view, or a page of a table's rows."""
    engine, record = engine_of(request), await readable(request)
    view = view_of(engine, query.member, query.slice, query.take)
    is_here, brief = False, query.exact is False
    if header := light_header(engine, record):
        is_here, brief = plan_preview(header, view, query.exact)
    job = contents.preview, view, query.drawing
    return await respond(request, record, header if is_here else None, *job, brief=brief)


@router.get(
    "/inspections/{name:path}",
    responses=responses(json_body(schemas.Inspection), 404, 412, 429, 507),
)
async def get_inspection(
    request: Request,
    name: Name,
    query: Annotated[queries.Inspect, Query()],
    if_match: Condition = None,
) -> Response:
    """The descriptors of a value and of a view of it, and the view's preview, of one version."""
    engine, record = engine_of(request), await readable(request)
    engine.expose(record)
    view = view_of(engine, query.member, query.slice, query.take)
    is_here, brief = False, query.exact is False
    if header := light_header(engine, record):
        view, is_here = inspection.with_member(header.decode(), view), True
        with suppress(*inspection.FAULTS):  # which the reply reports
            is_here, brief = plan_preview(header, view, query.exact)
    job = inspection.inspect, view, query.known, query.drawing
    return await respond(request, record, header if is_here else None, *job, brief=brief)


@router.get("/holders/{name:path}", responses=responses(json_body(schemas.Holders), 404, 412))
async def get_holders(
    request: Request,
    name: Name,
    query: Annotated[queries.Parameters, Query()],
    if_match: Condition = None,
) -> Response:
    """The processes that have the current version mapped or open, and a link's bases."""
    engine = engine_of(request)
    record = engine.named(name_in(request.scope))
    check_read(request, record)
    body = schemas.Holders(record.name, record.version, engine.is_held(record), [])
    for base in record.bases:
        facts = base.name or None, base.version, base.size, engine.current(base.name) is base
        body.bases.append(schemas.LinkBase(*facts, base.links))
    if body.held is not False:
        body.holders = await engine.holders(record.id)
    return json_reply(body)
