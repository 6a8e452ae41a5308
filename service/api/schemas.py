"""The bodies of responses, for the OpenAPI document. Routes encode plain dicts, which is faster."""

from typing import Any, Literal

import msgspec
from pydantic import BaseModel, Field, create_model

import tensorlib as tl

Order = Literal["row-major", "column-major", "non-contiguous"]


class Problem(BaseModel):
    type: str
    title: str
    status: int
    detail: str = Field(description="The cause, and the remedy")


class Summary(BaseModel):
    name: str
    version: int
    kind: Literal["tensor", "bundle"]
    dtype: str | None = Field(description="Null for a bundle")
    shape: list[int] | None
    nbytes: int
    handle: str = Field(description="For tensorlib.attach")
    created: float = Field(description="Unix time")
    expires: float | None
    evictable: bool
    mutable: bool


class Listed(Summary):
    spilled: bool
    held: bool | None = Field(description="Whether any process has it open; null if unknown")


class Listing(BaseModel):
    tensors: list[Listed]
    next: str | None = Field(description="Pass as `after` for the next page")


class Member(BaseModel):
    name: str = Field(description="Its keys, joined with dots; pass as `member`")
    dtype: str
    shape: list[int]
    order: Order
    nbytes: int
    byte_offset: int
    byte_strides: list[int]


class Descriptor(Summary):
    order: Order | None
    metadata: dict[str, Any]
    store: str = Field(description="The store's directory, as the service sees it")
    file: str = Field(description="The file to map, relative to the store")
    byte_offset: int | None = Field(description="Of the view's first element, in the file")
    byte_strides: list[int] | None
    members: list[Member] | None = Field(description="A bundle's tensors")
    values: dict[str, Any] | None = Field(description="A bundle's plain values, by dotted path")


class Health(BaseModel):
    status: Literal["ok"]
    version: str


_stats: dict[str, Any] = {f.name: (f.type, ...) for f in msgspec.structs.fields(tl.Stats)}
Stats = create_model("Stats", __doc__=tl.Stats.__doc__, free=(int, ...), **_stats)
