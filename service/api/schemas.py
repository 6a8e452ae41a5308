"""The JSON bodies of replies. Routes encode these, and the OpenAPI document is made from them."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

import tensorlib as tl
from tensorlib._core.index import Shape
from tensorlib._core.layout import Order

# msgspec lists the choices of a Literal but not their type, which generators of clients need.
_TEXT = Meta(extra_json_schema={"type": "string"})


class Problem(Struct):
    type: str
    title: str
    status: int
    detail: Annotated[str, Meta(description="The cause, and the remedy")]


class Summary(Struct):
    name: str
    version: int
    kind: Annotated[Literal["tensor", "bundle"], _TEXT]
    dtype: Annotated[str | None, Meta(description="Null for a bundle")]
    shape: Shape | None
    nbytes: int
    handle: Annotated[str, Meta(description="For tensorlib.attach")]
    created: Annotated[float, Meta(description="Unix time")]
    expires: float | None
    evictable: bool
    mutable: bool


class Listed(Summary):
    spilled: bool
    held: Annotated[
        bool | None, Meta(description="Whether any process has it open; null if unknown")
    ]


class Listing(Struct):
    tensors: list[Listed]
    next: Annotated[str | None, Meta(description="Pass as `after` for the next page")]


class Member(Struct):
    name: Annotated[str, Meta(description="Its keys, joined with dots; pass as `member`")]
    dtype: str
    shape: Shape
    nbytes: int
    order: Annotated[Order, _TEXT]
    byte_offset: int
    byte_strides: list[int]


class Descriptor(Summary):
    metadata: dict[str, Any]
    store: Annotated[str, Meta(description="The store's directory, as the service sees it")]
    file: Annotated[str, Meta(description="The file to map, relative to the store")]
    order: Annotated[Order, _TEXT] | None
    byte_offset: Annotated[int | None, Meta(description="Of the view's first element, in the file")]
    byte_strides: list[int] | None
    members: Annotated[list[Member] | None, Meta(description="A bundle's tensors")]
    values: Annotated[
        dict[str, Any] | None, Meta(description="A bundle's plain values, by dotted path")
    ]


class Picture(Struct):
    kind: Annotated[Literal["line", "heatmap", "image"], _TEXT]
    plane: Annotated[str, Meta(description="The part of the view that is drawn, as an index")]
    axes: Annotated[list[int], Meta(description="The view's axes that run down and across")]
    rows: Annotated[list[int], Meta(description="The positions that were sampled")]
    columns: list[int]
    channels: int
    values: Annotated[
        list[float | Annotated[Literal["NaN", "Infinity", "-Infinity"], _TEXT]],
        Meta(description="By row, column and channel, as doubles; magnitudes of complex numbers"),
    ]


class Statistics(Struct):
    """Of the whole view. The four figures and the histogram are of its finite values."""

    sampled: bool
    count: Annotated[int, Meta(description="How many elements were looked at")]
    nan: int
    infinite: int
    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    histogram: Annotated[list[int], Meta(description="Counts in equal bins from min to max")]


class Preview(Struct):
    name: str
    version: int
    keys: Annotated[
        tuple[str | int, ...], Meta(description="That lead to the tensor in its bundle")
    ]
    dtype: str
    shape: Shape
    picture: Annotated[Picture | None, Meta(description="Null if the view is empty")]
    statistics: Statistics | None


class Holder(Struct):
    pid: Annotated[int, Meta(description="As the service sees it")]
    command: str


class Holders(Struct):
    name: str
    version: int
    held: Annotated[
        bool | None, Meta(description="By any process, visible or not; null if unknown")
    ]
    holders: Annotated[list[Holder], Meta(description="Those that the service can see in /proc")]


class Health(Struct):
    status: Annotated[Literal["ok"], _TEXT]
    version: str


# What ``tensorlib.Stats.to_dict`` gives: the fields, and one property.
Stats = msgspec.defstruct(
    "Stats",
    [*((field.name, field.type) for field in msgspec.structs.fields(tl.Stats)), ("free", int)],
    namespace={"__doc__": "Memory in bytes of whole pages, and counts since the service began."},
)
