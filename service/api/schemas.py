"""The JSON bodies of replies. Routes encode these, and the OpenAPI document is made from them."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

import tensorlib as tl
from tensorlib._core import limits
from tensorlib._core.index import Shape
from tensorlib._core.layout import Order

_MEMBER = "Its keys, joined with dots, or as a JSON list if that is ambiguous; pass as `member`"
MemberFile = Annotated[str, Meta(description="The file that has it, relative to the store")]
Next = Annotated[str | None, Meta(description="Pass as `after` for the next page")]
Total = Annotated[tl.Totals | None, Meta(description="Of all the pages, if `totals` is set")]


class Problem(Struct):
    type: str
    title: str
    status: int
    detail: Annotated[str, Meta(description="The cause, and the remedy")]


class Summary(Struct):
    name: str
    version: int
    kind: Literal["tensor", "bundle", "column", "pickled"]
    dtype: Annotated[
        str | None, Meta(description="A tensor's, `column<TYPE>` or `pickled<TYPE>`; else null")
    ]
    shape: Shape | None
    nbytes: int
    handle: Annotated[str, Meta(description="For tensorlib.attach")]
    created: Annotated[float, Meta(description="Unix time")]
    expires: float | None
    evictable: bool
    mutable: bool
    type: Annotated[
        str | None, Meta(description="A column's type or a pickled object's class, for people")
    ]
    rows: Annotated[int | None, Meta(description="Of a column, or of a bundle that is a table")]
    link: Annotated[bool, Meta(description="Whether its bytes are in other objects")]
    keeps: Annotated[int, Meta(description="The bytes of those objects, which a link keeps whole")]


class Listed(Summary):
    spilled: bool
    held: Annotated[
        bool | None, Meta(description="Whether any process has it open; null if unknown")
    ]


class Listing(Struct):
    tensors: list[Listed]
    next: Next
    total: Total


class Member(Struct):
    name: Annotated[str, Meta(description=_MEMBER)]
    dtype: str
    shape: Shape
    nbytes: int
    order: Order
    byte_offset: int
    byte_strides: list[int]
    file: MemberFile


class Storage(Struct):
    """Where the bytes of a whole column are in the file, and which of its rows are meant."""

    encoding: Literal["arrow", "numpy"]
    byte_offset: int
    nbytes: int
    first_row: int
    row_step: int
    chunks: Annotated[int | None, Meta(description="arrow: how many IPC streams the bytes are")]
    index_offset: Annotated[
        int | None,
        Meta(description="arrow: of chunks + 1 pairs of int64, a first row and a first byte each"),
    ]
    descr: Annotated[str | None, Meta(description="numpy: the dtype, as in a .npy header")]
    shape: Annotated[Shape | None, Meta(description="numpy: of the array")]
    order: Order | None
    file: MemberFile


class PackedMember(Struct):
    """A column or a pickled object in a bundle."""

    name: Annotated[str, Meta(description=_MEMBER)]
    position: Annotated[int, Meta(description="Among the tensors, columns and pickled objects")]
    type: str
    nbytes: int


class ColumnMember(PackedMember):
    rows: int
    storage: Storage


class Descriptor(Summary):
    keys: Annotated[tuple[str | int, ...], Meta(description="That lead to it in its bundle")]
    metadata: dict[str, Any]
    store: Annotated[str, Meta(description="The store's directory, as the service sees it")]
    file: Annotated[
        str,
        Meta(description="The file to map, relative to the store; empty if there are several"),
    ]
    order: Order | None
    byte_offset: Annotated[int | None, Meta(description="Of the view's first element, in the file")]
    byte_strides: list[int] | None
    storage: Annotated[Storage | None, Meta(description="A column's")]
    members: Annotated[list[Member] | None, Meta(description="A bundle's tensors")]
    columns: Annotated[list[ColumnMember] | None, Meta(description="A bundle's columns")]
    pickled: Annotated[list[PackedMember] | None, Meta(description="A bundle's pickled objects")]
    values: Annotated[
        dict[str, Any] | None, Meta(description="A bundle's plain values, by dotted path")
    ]


class Selection(Struct, forbid_unknown_fields=True):
    """What is wanted of one name or handle. The fields are the parameters of `get_data`."""

    name: Annotated[str, Meta(max_length=limits.HANDLE_CHARS)] | None = None
    handle: Annotated[str, Meta(max_length=limits.HANDLE_CHARS)] | None = None
    member: Annotated[str | list[str] | None, Meta(description="A list gives a bundle")] = None
    slice: Annotated[
        str | None, Meta(description="A basic index. For a list of rows, use `take`")
    ] = None
    take: Annotated[list[int] | None, Meta(description="Rows by number, within any slice")] = None
    key: Annotated[
        str | None, Meta(description="In a list: its key in the reply, if not its name")
    ] = None


class Values(Struct):
    """A tensor or a column as JSON."""

    dtype: str
    shape: Shape
    data: Annotated[
        list[Any] | float | bool | str | dict[str, Any] | None,
        Meta(description="Nested lists, or one value. NaN and the infinities are strings"),
    ]


Numbers = list[int | float | Literal["NaN", "Infinity", "-Infinity"]]


class Envelope(Struct):
    """By row and column, of all the elements from one sampled position up to the next."""

    sampled: Annotated[bool, Meta(description="Whether only some of them were read, at random")]
    low: Annotated[Numbers, Meta(description="The least finite value; NaN if there is none")]
    high: Numbers
    not_finite: Annotated[list[int], Meta(description="The cells that have a NaN or an infinity")]


class Picture(Struct):
    kind: Literal["line", "heatmap", "image"]
    plane: Annotated[str, Meta(description="The part of the view that is drawn, as an index")]
    axes: Annotated[list[int], Meta(description="The view's axes that run down and across")]
    rows: Annotated[list[int], Meta(description="The positions that were sampled")]
    columns: list[int]
    channels: int
    values: Annotated[
        Numbers, Meta(description="By row, column and channel; magnitudes of complex numbers")
    ]
    envelope: Annotated[
        Envelope | None, Meta(description="If the values leave some out, but for an image of bytes")
    ] = None
    complex: Annotated[
        list[str] | None, Meta(description="Up to 256 complex values themselves, such as `1+2j`")
    ] = None


class Statistics(Struct):
    """Of the whole view. The four figures and the histogram are of its finite values."""

    sampled: bool
    count: Annotated[int, Meta(description="How many elements were looked at")]
    nan: int
    infinite: int
    min: int | float | None
    max: int | float | None
    mean: float | None
    std: float | None
    histogram: Annotated[list[int], Meta(description="Counts in equal bins from min to max")]


class GridColumn(Struct):
    name: str
    member: Annotated[str | None, Meta(description="The `member=` that opens it alone, if any")]
    type: str
    cells: Annotated[
        list[str | None], Meta(description="Each is null, or JSON text that may be cut with `...`")
    ]


class Grid(Struct):
    count: Annotated[int, Meta(description="How many rows were chosen, on this page or not")]
    rows: Annotated[list[int], Meta(description="The numbers of the rows on this page")]
    columns: list[GridColumn]
    more_columns: Annotated[int, Meta(description="How many columns are left out")]


class Preview(Struct):
    name: str
    version: int
    keys: Annotated[
        tuple[str | int, ...], Meta(description="That lead to the member in its bundle")
    ]
    dtype: Annotated[str, Meta(description="A tensor's, `column<TYPE>` or `table`")]
    shape: Shape
    picture: Annotated[Picture | None, Meta(description="Of a tensor that is not empty")]
    statistics: Statistics | None
    grid: Annotated[Grid | None, Meta(description="Of a column or a table")] = None


class Inspection(Struct):
    """All of it is of one version."""

    whole: Annotated[Descriptor | None, Meta(description="Null if its handle was `known`")]
    view: Annotated[
        Descriptor | None, Meta(description="Of the member or the tensor's slice, if there is one")
    ]
    member: Annotated[
        str | None, Meta(description="As asked for, or else the first of a bundle that is no table")
    ]
    is_table: Annotated[bool, Meta(description="Whether it has rows, and a column or a vector")]
    preview: Annotated[Preview | None, Meta(description="Of a tensor, a column or a table")]
    fault: Annotated[str | None, Meta(description="Why that member, slice or take cannot be shown")]


class LinkBase(Struct):
    name: Annotated[str | None, Meta(description="Its current or former name")]
    version: int
    size: Annotated[int, Meta(description="In bytes of whole pages")]
    current: Annotated[bool, Meta(description="Whether the name still leads to it")]
    links: Annotated[int, Meta(description="How many links keep it")]


class Holders(Struct):
    name: str
    version: int
    held: Annotated[
        bool | None, Meta(description="By any process, visible or not; null if unknown")
    ]
    holders: Annotated[list[tl.Holder], Meta(description="Those that the service can see in /proc")]
    bases: Annotated[list[LinkBase], Meta(description="The objects that a link keeps")] = []


class Health(Struct):
    status: Literal["ok"]
    version: str


# What ``tensorlib.Stats.to_dict`` gives: the fields, and one property.
Stats = msgspec.defstruct(
    "Stats",
    [*((field.name, field.type) for field in msgspec.structs.fields(tl.Stats)), ("free", int)],
    namespace={"__doc__": "Memory in bytes of whole pages, and counts since the service began."},
)
