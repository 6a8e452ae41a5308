"""The routes for looking into one tensor: a sampled preview, and who holds it."""

import asyncio
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from . import contents, queries
from .conditions import Condition, check_read
from .descriptors import quick_header, select, view_of
from .download import is_light, respond
from .exchange import Name, engine_of, json_reply, name_in, resident
from .problems import documented

_LIGHT_ELEMENTS = 4096
_one_scan = asyncio.Lock()  # several threads would take the GIL from the event loop in turn

router = APIRouter(prefix="/v1", tags=["tensors"])


class Picture(BaseModel):
    kind: Literal["line", "heatmap", "image"]
    plane: str = Field(description="The part of the view that is drawn, as an index")
    axes: list[int] = Field(description="The view's axes that run down and across")
    rows: list[int] = Field(description="The positions that were sampled")
    columns: list[int]
    channels: int
    values: list[float | Literal["NaN", "Infinity", "-Infinity"]] = Field(
        description="By row, column and channel, as doubles; magnitudes of complex numbers"
    )


class Statistics(BaseModel):
    """Of the whole view. The four figures and the histogram are of its finite values."""

    sampled: bool
    count: int = Field(description="How many elements were looked at")
    nan: int
    infinite: int
    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    histogram: list[int] = Field(description="Counts in equal bins from min to max")


class Preview(BaseModel):
    name: str
    version: int
    keys: list[str | int] = Field(description="That lead to the tensor in its bundle")
    dtype: str
    shape: list[int]
    picture: Picture | None = Field(description="Null if the view is empty")
    statistics: Statistics | None


class Holder(BaseModel):
    pid: int = Field(description="As the service sees it")
    command: str


class Holders(BaseModel):
    name: str
    version: int
    held: bool | None = Field(description="By any process, visible or not; null if unknown")
    holders: list[Holder] = Field(description="Those that the service can see in /proc")


@router.get(
    "/preview/{name:path}", response_model=Preview, responses=documented(404, 412, 429, 507)
)
async def get_preview(
    request: Request,
    name: Name,
    query: Annotated[queries.Preview, Query()],
    if_match: Condition = None,
) -> Response:
    """A picture and a histogram of a view, from a sample whose size is bounded."""
    engine, record = engine_of(request), await resident(request)
    check_read(request, record)
    view, header = view_of(engine, query.member, query.slice), quick_header(engine, record)
    if header and not is_light(select(header, view), _LIGHT_ELEMENTS):
        header = None
    return await respond(request, record, header, contents.preview, view, query.side)


@router.get("/holders/{name:path}", response_model=Holders, responses=documented(404, 412))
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
    facts = {"name": record.name, "version": record.version, "held": engine.is_held(record)}
    if facts["held"] is False:
        return json_reply(facts | {"holders": []})
    oid = record.id
    async with _one_scan:
        found = await engine.holders(oid)
    return json_reply(facts | {"holders": [holder._asdict() for holder in found]})
