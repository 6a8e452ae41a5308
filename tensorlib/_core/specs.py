"""How a manifest describes the values of object format 2: columns and pickled objects.

Each takes two tensors of the manifest's table: its bytes, and an index of the pieces in them.
So the manifest, and with it the time of a `get`, does not grow with the value.
"""

import sys
from typing import Annotated, Any, TypeAlias

import msgspec

from . import limits
from .handle import Count

_LABEL_CHARS = 200
Length = Annotated[int, msgspec.Meta(ge=0, le=sys.maxsize)]
Label = Annotated[str, msgspec.Meta(max_length=_LABEL_CHARS)]


class ColumnSpec(msgspec.Struct, frozen=True, array_like=True):
    """Chunks that are each an Arrow IPC stream, or, if there is a `descr`, one NumPy array.

    A row of the index has a chunk's first row and first byte. The last has the totals.
    """

    type: Label  # for people to read
    shape: Annotated[tuple[Length, ...], msgspec.Meta(max_length=limits.RANK)]
    descr: str = ""  # as in the header of a .npy file
    column_major: bool = False
    data: Count = 0
    index: Count = 0
    # In a link: the first, the count and the step of the stored rows that are the column's own.
    window: tuple[Length, Length, int] | None = None

    def __post_init__(self) -> None:
        if self.window and not all(0 <= row < self.stored for row in _ends(*self.window)):
            raise ValueError("a column's window is not within its rows")

    @property
    def stored(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def length(self) -> int:
        return self.window[1] if self.window else self.stored

    @property
    def rows(self) -> range:
        """Its own rows, among those that are stored."""
        first, count, step = self.window or (0, self.stored, 1)
        return range(first, first + count * step, step)

    def narrowed(self, rows: range) -> "ColumnSpec":
        """The column of some of its own rows."""
        own, count = self.rows, len(rows)
        window = own[rows[0]] if rows else 0, count, own.step * rows.step if count > 1 else 1
        is_whole = window == (0, self.stored, 1)
        return msgspec.structs.replace(self, window=None if is_whole else window)


def _ends(first: int, count: int, step: int) -> tuple[int, ...]:
    if not step:
        raise ValueError("a column's window has a step of zero")
    return (first, first + (count - 1) * step) if count else ()


class PickleSpec(msgspec.Struct, frozen=True, array_like=True):
    """A pickle of protocol 5, then its buffers. A row of the index has a start and a size."""

    type: Label
    data: Count = 0
    index: Count = 0


Spec: TypeAlias = ColumnSpec | PickleSpec

_CODES: dict[type, int] = {ColumnSpec: 2, PickleSpec: 3}
_DECODERS: dict[int, Any] = {
    code: msgspec.msgpack.Decoder(kind).decode for kind, code in _CODES.items()
}


def label(text: str) -> str:
    return text if len(text) <= _LABEL_CHARS else text[: _LABEL_CHARS - 3] + "..."


def encode_spec(spec: Spec) -> msgspec.msgpack.Ext:
    return msgspec.msgpack.Ext(_CODES[type(spec)], msgspec.msgpack.encode(spec))


def spec_of(raw: Any) -> Spec | None:
    """What a node of the tree describes, if it is a column or a pickled object."""
    if type(raw) is msgspec.msgpack.Ext and (decode := _DECODERS.get(raw.code)):
        spec: Spec = decode(raw.data)
        return spec
    return None
