"""NumPy's basic indexing: reading an index from text, and applying one to shape and strides."""

import operator
import re
from types import EllipsisType
from typing import Any, SupportsIndex, TypeAlias

import msgspec
import numpy as np

from . import limits
from .dtype import Array
from .errors import BadIndexText, LimitExceeded, UnsupportedType
from .text import quoted

Part: TypeAlias = SupportsIndex | slice | EllipsisType | None
Index: TypeAlias = Part | tuple[Part, ...]
Shape: TypeAlias = tuple[int, ...]

_INTEGER = re.compile(r"[+-]?[0-9]{1,100}")
_WORDS: dict[str, Part] = {
    "...": ...,
    "Ellipsis": ...,
    "None": None,
    "newaxis": None,
    "np.newaxis": None,
    ":::": slice(None),
}
_ADVANCED = (
    "advanced indexing (lists, arrays, booleans) cannot give a view; "
    "use take for a list of rows, or index the array instead, which copies: .numpy()[...]"
)


def parse_index(text: str) -> tuple[Part, ...]:
    """Read a basic index from text, into the tuple that would index a tensor or an array.

    The text is never evaluated, so it may come from anyone.

    Args:
        text: Integers, `start:stop:step`, `...` and `None`, between commas. Brackets and spaces
            are optional, and `:::` is a whole axis.

    Raises:
        InvalidInput: The text is not a basic index. This error is also an `IndexError`.
        LimitExceeded: The text has more than 4096 characters.

    Example:
        >>> tl.parse_index("1:10:2, ..., -1")
        (slice(1, 10, 2), Ellipsis, -1)
    """
    if not isinstance(text, str):
        raise UnsupportedType(f"an index in text must be a str, not {type(text).__name__}")
    if len(text) > limits.INDEX_CHARS:
        raise LimitExceeded(
            f"the index has {len(text)} characters; shorten it to {limits.INDEX_CHARS}"
        )
    body = text.strip()
    for opening, closing in ("[]", "()"):
        if body.startswith(opening) and body.endswith(closing):
            body = body[1:-1].strip()
    if not body:
        return ()
    return tuple(_parse_part(part.strip(), text) for part in body.removesuffix(",").split(","))


def _parse_part(part: str, text: str) -> Part:
    if part in _WORDS:
        return _WORDS[part]
    if _INTEGER.fullmatch(part):
        return int(part)
    bounds = [bound.strip() for bound in part.split(":")]
    if len(bounds) in (2, 3) and all(b in ("", "None") or _INTEGER.fullmatch(b) for b in bounds):
        return slice(*(None if b in ("", "None") else int(b) for b in bounds))
    if "".join(bounds) == "" and len(bounds) == 4:
        return slice(None)
    if part in ("True", "False") or part.startswith("[") or part.endswith("]"):
        raise BadIndexText(f"in the index {quoted(text)}: {_ADVANCED}")
    raise BadIndexText(
        f"cannot read {quoted(part)} in the index {quoted(text)}; between commas write "
        "an integer, start:stop:step, ... or None"
    )


def parse_take(text: str) -> list[int]:
    """Read a list of rows from text such as `7,0,3`. Brackets and spaces are optional."""
    body = text.strip()
    if body.startswith("[") and body.endswith("]"):
        body = body[1:-1].strip()
    body = body.removesuffix(",")
    if body.count(",") >= limits.TAKE_ROWS:
        raise LimitExceeded(
            f"the list has {body.count(',') + 1} rows; take at most {limits.TAKE_ROWS} at a time"
        )
    try:
        return msgspec.json.decode(f"[{body}]", type=list[int])
    except (ValueError, msgspec.DecodeError):
        raise BadIndexText(
            f"cannot read {quoted(text, 60)} as a list of rows; write integers between commas, "
            "such as 7,0,3"
        ) from None


def _integer(part: object) -> int:
    if isinstance(part, (bool, np.bool_, list, tuple, range)) or getattr(part, "ndim", 0) != 0:
        raise IndexError(_ADVANCED)
    if "bool" in str(getattr(part, "dtype", "")):
        raise IndexError(_ADVANCED)
    try:
        return operator.index(part)  # type: ignore[arg-type]
    except TypeError:
        hint = "; for an index in text use .slice()" if isinstance(part, str) else ""
        raise IndexError(
            "only integers, slices (`:`), ellipsis (`...`) and None are valid indices, "
            f"not {type(part).__name__}{hint}"
        ) from None


def apply_index(shape: Shape, strides: Shape, index: Index) -> tuple[Shape, Shape, int]:
    """The shape, strides and change of offset that an index selects. Raises as NumPy does."""
    parts = [
        part if part is None or part is ... or type(part) in (int, slice) else _integer(part)
        for part in (index if isinstance(index, tuple) else (index,))
    ]
    ellipses, added = parts.count(...), parts.count(None)
    if ellipses > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    indexed = len(parts) - ellipses - added
    if indexed > len(shape):
        raise IndexError(
            f"too many indices for tensor: tensor is {len(shape)}-dimensional, "
            f"but {indexed} were indexed"
        )
    if added and (rank := len(shape) + added - sum(type(p) is int for p in parts)) > limits.RANK:
        raise IndexError(
            f"number of dimensions must be within [0, {limits.RANK}], "
            f"indexing result would have {rank}"
        )

    new_shape: list[int] = []
    new_strides: list[int] = []
    offset = axis = 0
    for part in parts:
        if part is None:
            new_shape.append(1)
            new_strides.append(0)
        elif part is ...:
            end = axis + len(shape) - indexed
            new_shape += shape[axis:end]
            new_strides += strides[axis:end]
            axis = end
        elif isinstance(part, slice):
            chosen = range(*part.indices(shape[axis]))
            length = len(chosen)
            new_shape.append(length)
            # A step that is never taken may be too large for a C stride.
            new_strides.append(strides[axis] * chosen.step if length > 1 else strides[axis])
            offset += chosen.start * strides[axis] if length else 0
            axis += 1
        else:
            position = operator.index(part)
            if not -shape[axis] <= position < shape[axis]:
                raise IndexError(
                    f"index {position} is out of bounds for axis {axis} with size {shape[axis]}"
                )
            offset += position % shape[axis] * strides[axis]
            axis += 1
    return (*new_shape, *shape[axis:]), (*new_strides, *strides[axis:]), offset


def positions(indices: Any, length: int) -> Array:
    """A list of indices as checked positions, none of them negative."""
    try:
        found = np.asarray(indices)
    except ValueError:  # ragged
        found = np.asarray(indices, object)
    if found.ndim != 1 or (found.size and found.dtype.kind not in "iu"):
        raise IndexError(
            f"take needs a sequence of integers, not {found.dtype} of shape {found.shape}; "
            "for a mask, pass numpy.flatnonzero(mask)"
        )
    for extreme in (int(found.min()), int(found.max())) if found.size else ():
        if not -length <= extreme < length:
            raise IndexError(f"the index {extreme} is out of range for a length of {length}")
    found = found.astype(np.int64)
    return np.where(found < 0, found + length, found)
