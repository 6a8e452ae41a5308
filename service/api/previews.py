"""The routes for looking into one value: a sampled preview, and who holds it."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from tensorlib._core.nodes import TensorNode, row_count
from tensorlib._core.objectfile import Header

from . import contents, queries, schemas
from .conditions import Condition, check_read
from .descriptors import View, choose
from .download import is_light, light_header, respond, view_of
from .exchange import Name, engine_of, json_reply, name_in, readable
from .openapi import json_body, responses

_LIGHT_ELEMENTS = 4096

router = APIRouter(prefix="/v1", tags=["tensors"])


def is_light_preview(header: Header, view: View) -> bool:
    part = choose(header, view)
    is_grid = not isinstance(part.node, TensorNode) and row_count(part.node) is not None
    return not is_grid and is_light(part, _LIGHT_ELEMENTS)


@router.get(
    "/preview/{name:path}", responses=responses(json_body(schemas.Preview), 404, 412, 429, 507)
)
async def get_preview(
    request: Request,
    name: Name,
    query: Annotated[queries.Preview, Query()],
    if_match: Condition = None,
) -> Response:
    """A picture and a histogram of a view, or a page of a table's rows. Both are bounded."""
    engine, record = engine_of(request), await readable(request)
    view = view_of(engine, query.member, query.slice, query.take)
    if (header := light_header(engine, record)) and not is_light_preview(header, view):
        header = None
    return await respond(request, record, header, contents.preview, view, query.side, query.start)


@router.get("/holders/{name:path}", responses=responses(json_body(schemas.Holders), 404, 412))
async def get_holders(
    request: Request,
    name: Name,
    query: Annotated[queries.Parameters, Query()],
    if_match: Condition = None,
) -> Response:
    """The processes that have the current version mapped or open."""
    engine = engine_of(request)
    record = engine.named(name_in(request.scope))
    check_read(request, record)
    body = schemas.Holders(record.name, record.version, engine.is_held(record), [])
    if body.held is not False:
        body.holders = await engine.holders(record.id)
    return json_reply(body)
