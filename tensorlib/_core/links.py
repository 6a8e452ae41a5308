"""The manifest of a link: an object with no data, whose tensors lie in other objects, its bases.

A reader maps the bases one after another behind the link's own file. Decoding gives each tensor
its offset in that range, so the rest of the package reads a link as it does any object.
"""

from typing import Annotated, Any

import msgspec

from . import limits
from .errors import InvalidInput
from .handle import Count, ObjectId
from .layout import Layout, compact, span, trusted
from .manifest import Entry, Manifest, check_tree, itemsize_of, unpacked
from .mapping import HUGE_PAGE, PAGE
from .specs import Length


class Base(msgspec.Struct, frozen=True, array_like=True, gc=False):
    id: ObjectId
    size: Annotated[int, msgspec.Meta(ge=1, le=1 << 55)]  # of its header and its data


Bases = Annotated[list[Base], msgspec.Meta(max_length=limits.BASES)]


class Pointer(Entry, frozen=True):
    """A link's tensor as it is stored. `offset` is that of its first element in a base's file."""

    offset: Length
    base: Count = 0
    strides: Annotated[tuple[int, ...], msgspec.Meta(max_length=limits.RANK)] = ()


class StoredLink(Manifest, frozen=True):
    entries: Annotated[list[Pointer], msgspec.Meta(max_length=limits.MEMBERS)]  # type: ignore[assignment]
    bases: Bases = msgspec.field(default_factory=list)
    moved: ObjectId | None = None  # for a rename: the object whose name goes


class Linked(Entry, frozen=True, kw_only=True):
    """A link's tensor as it is read. `offset` and `position` are those of its lowest byte."""

    base: Base
    position: int  # in the base's file
    view: Layout | None  # None if it is compact

    @property
    def layout(self) -> Layout:
        return self.view or compact(self.shape, self.column_major)

    @property
    def extent(self) -> int:
        return span(self.layout)[1] * self.itemsize

    @property
    def is_strided(self) -> bool:
        return self.view is not None


class Needs(msgspec.Struct, frozen=True, array_like=True):
    """The end of a link's manifest, for those who need not decode the rest."""

    entries: msgspec.Raw
    tree: msgspec.Raw
    metadata: msgspec.Raw
    device: msgspec.Raw
    origin: msgspec.Raw
    module_metadata: msgspec.Raw
    tables: msgspec.Raw
    bases: Bases
    moved: ObjectId | None


_decode_link = msgspec.msgpack.Decoder(StoredLink).decode
_decode_needs = msgspec.msgpack.Decoder(Needs).decode


def needs_of(packed: bytes) -> tuple[list[Base], str | None]:
    """A link's bases, and the object that it is the new name of."""
    needs = unpacked(_decode_needs, packed)
    return needs.bases, needs.moved


def places(start: int, bases: list[Base]) -> list[int]:
    """Where each base is mapped behind a link's `start` bytes, and last where they all end."""
    found = []
    for base in bases:
        found.append(start := start + -start % (HUGE_PAGE if base.size >= HUGE_PAGE else PAGE))
        start += base.size
    return [*found, start]


def decode_link(packed: bytes, start: int) -> Manifest:
    """Check each tensor against its base. Offsets then count from the end of the header."""
    link = unpacked(_decode_link, packed)
    shifts = [place - start for place in places(start, link.bases)]
    entries: list[Entry] = [_linked(pointer, link.bases, shifts) for pointer in link.entries]
    rest: tuple[Any, ...] = msgspec.structs.astuple(link)[1:-2]
    return check_tree(Manifest(entries, *rest))


def _linked(pointer: Pointer, bases: list[Base], shifts: list[int]) -> Linked:
    shape, strides, size = pointer.shape, pointer.strides, itemsize_of(pointer.dtype)
    if pointer.base >= len(bases) or len(strides) != len(shape) or pointer.offset % size:
        raise InvalidInput("a tensor of the link is malformed")
    base, layout = bases[pointer.base], trusted(shape, strides, pointer.offset // size)
    layout.check(base.size if layout.size else 0, size)
    order = layout.order
    lowest = span(layout)[0] if layout.size else 0
    view = trusted(shape, strides, layout.offset - lowest) if order == "non-contiguous" else None
    position = lowest * size
    facts = pointer.dtype, shape, shifts[pointer.base] + position, order == "column-major"
    return Linked(*facts, base=base, position=position, view=view)
