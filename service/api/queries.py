"""The query parameters of each route.

Whatever a route would pass over is refused: a DELETE with ``member=``, or a PUT with
``replace=false``, would destroy what it meant to keep.
"""

from functools import cache
from typing import Annotated, Any, Literal, Self, get_args, get_origin, get_type_hints

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field, WithJsonSchema, model_validator

from tensorlib._core.inventory import Sort
from tensorlib._core.limits import USAGE_OWNERS
from tensorlib._formats.registry import FORMATS

from .contents import Drawing

# Options of the Python client that are headers here.
_HEADERS = {"if_version": 'If-Match: "VERSION"', "replace": "If-None-Match: *"}


def refusal(key: str, reason: str) -> RequestValidationError:
    return RequestValidationError([{"loc": ("query", key), "msg": reason}])


@cache
def _lists_of(route: Any) -> set[str]:
    fields = get_type_hints(route).get("query", Parameters).model_fields
    kinds = {key: (field.annotation, *get_args(field.annotation)) for key, field in fields.items()}
    return {key for key in kinds if any(get_origin(kind) is list for kind in kinds[key])}


async def refuse_repeats(request: Request) -> None:
    """A model is given only the last value of a parameter, so it cannot check this itself."""
    seen = set()
    for key, _ in request.query_params.multi_items():
        if key in seen and key not in _lists_of(request.scope["endpoint"]):
            raise refusal(key, "the parameter is repeated; give it once")
        seen.add(key)


class Parameters(BaseModel, extra="forbid"):
    """The base of every route's model, and the model of a route that has no parameters."""

    @model_validator(mode="before")
    @classmethod
    def _explain_unknown(cls, given: dict[str, Any]) -> dict[str, Any]:
        """pydantic's own refusal would give no remedy."""
        known = list(cls.model_fields)
        for key in given:
            if key not in known:
                remedy = f"it takes {', '.join(known) or 'none'}"
                if key in _HEADERS:
                    remedy = f"send the header {_HEADERS[key]}"
                if key == "take" and "slice" in known:
                    remedy = "a list of rows is a copy, so get it from /v1/data"
                if key == "handle":
                    remedy = "give it to /v1/data, or to /v1/tensors/ with that last slash"
                raise refusal(key, f"this route has no such parameter; {remedy}")
        return given


_SLICE = (
    "A basic index, such as `1:10:2, ..., None`. `[0,2]` is one element; for a list of rows, use "
    "`take` on /v1/data"
)
_MEMBER = "A part of a bundle: its keys, dotted or as a JSON list"
_TAKE = "Rows by number, such as `7,0,3`, within any slice. For long lists, use /v1/query"
_TEXT = {"type": "string"}
# FastAPI makes a list of one, which clients may go on giving as a string.
_ONE_OR_MORE = WithJsonSchema({"anyOf": [{"type": "array", "items": _TEXT}, _TEXT]})


class Part(Parameters):
    slice: str | None = Field(None, description=_SLICE)
    member: str | None = Field(None, description=_MEMBER)


class Rows(Part):
    take: str | None = Field(None, description=_TAKE)


class Version(Parameters):
    wait: float = Field(
        0, ge=0, le=3600, description="Seconds to wait for the name, or for a newer version"
    )
    newer_than: int | None = Field(None, ge=0, description="Only a version after this one")
    handle: str | None = Field(
        None, description="The version and view that this names. The name may then be empty"
    )

    @model_validator(mode="after")
    def _refuse_both(self) -> Self:
        if self.handle is not None and (self.wait or self.newer_than is not None):
            raise refusal("handle", "it names one version, so leave out wait and newer_than")
        return self


class Describe(Version, Part):
    pass


class Format(Parameters):
    format: Literal[*FORMATS] | None = Field(  # type: ignore[valid-type]
        None,
        description="npy; safetensors for a bundle; arrow for a column, or for a table that has "
        "one or an index",
    )


class Values(Format):
    slice: str | None = Field(None, description=_SLICE)
    member: Annotated[list[str] | None, _ONE_OR_MORE] = Field(
        None, description=f"{_MEMBER}. Repeat it for a bundle of several"
    )
    take: str | None = Field(None, description=_TAKE)

    @property
    def chosen(self) -> str | list[str] | None:
        """One member is itself, and several are a bundle."""
        return self.member[0] if self.member and len(self.member) == 1 else self.member


class Download(Version, Values):
    pass


class DownloadByHandle(Values):
    handle: str = Field(description="From a descriptor, or from `str(tensor.handle)`")


class Preview(Rows):
    side: int = Field(
        256, ge=1, le=512, description="The most rows and columns of a picture, or rows of a grid"
    )
    rows: int | None = Field(None, ge=1, le=100, description="The rows of a grid, if not `side`")
    start: int = Field(0, ge=0, description="How many of the chosen rows a grid passes over")
    exact: bool | None = Field(
        None, description="Read every element, or only a sample. By default, all of up to 512 MiB"
    )

    @property
    def drawing(self) -> Drawing:
        return Drawing(self.side, self.rows, self.start, self.exact)


class Inspect(Preview):
    known: str | None = Field(None, description="The `handle` of a `whole` that the client has")


class Page(Parameters):
    prefix: str = ""
    after: str = Field("", description="The `next` of the page before")
    limit: int = Field(100, ge=1, le=1000)
    search: str = Field("", description="Only names that hold this, in any case")
    sort: Sort = Field("name", description="size gives the largest first, and age the oldest")
    reverse: bool = False
    totals: bool = Field(False, description="Add up all that match, on this page or not")


class Usage(Parameters):
    limit: int = Field(10, ge=0, le=USAGE_OWNERS, description="How many owners of each kind")


class Events(Parameters):
    prefix: str = ""


class ObjectById(Parameters):
    view: str | None = Field(
        None, description="The handle of a view, which is sent alone if it is small"
    )
    rows: str | None = Field(
        None,
        pattern=r"^[0-9]{1,18}(,[0-9]{1,18})*$",
        description="Only these rows of the view, in rising order, such as `0,3,7`",
    )


class ObjectByName(Parameters):
    name: str = Field(description="A tensor's or a bundle's name")
