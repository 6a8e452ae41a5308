"""The routes that read a stored value: its descriptor, and its values."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from . import download, queries
from .conditions import Condition
from .download import view_of
from .exchange import Name, engine_of, readable
from .openapi import DESCRIPTOR, VALUES, responses

router = APIRouter(prefix="/v1", tags=["tensors"])


@router.get("/tensors/{name:path}", responses=responses(DESCRIPTOR, 404, 412, 429, 507))
async def get_descriptor(
    request: Request,
    name: Name,
    query: Annotated[queries.Read, Query()],
    if_match: Condition = None,
) -> Response:
    """Describe a stored value or a view of it, with all that is needed to map it."""
    record = await readable(request, query.wait)
    view = view_of(engine_of(request), query.member, query.slice)
    return await download.described(request, record, 200, view)


@router.get(
    "/data/{name:path}", response_class=Response, responses=responses(VALUES, 404, 412, 429, 507)
)
async def get_data(
    request: Request,
    name: Name,
    query: Annotated[queries.Download, Query()],
    if_match: Condition = None,
) -> Response:
    """Stream the values of a tensor, a column or a bundle, or some rows of one."""
    record = await readable(request, query.wait)
    view = view_of(engine_of(request), query.member, query.slice, query.take)
    return await download.values(request, record, view, query.format)
