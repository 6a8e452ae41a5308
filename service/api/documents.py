"""The JSON bodies of requests that change the store. A long one is parsed in a helper process."""

import os
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from tensorlib._core import limits
from tensorlib._core.errors import InvalidInput, LimitExceeded
from tensorlib._core.manifest import encode_metadata
from tensorlib._core.text import quoted
from tensorlib._formats import jsontext

T = TypeVar("T")


class QueueSettings(Struct, forbid_unknown_fields=True):
    maxsize: Annotated[int, Meta(ge=0, le=1 << 53, description="0 for no limit")]


class ChannelChange(Struct, forbid_unknown_fields=True):
    finished: Annotated[bool, Meta(description="Must be true")]


_Ttl = Annotated[float, Meta(gt=0, le=1e10)]


class Change(Struct, forbid_unknown_fields=True):
    """What is left out stays as it is."""

    metadata: Annotated[dict[str, Any], Meta(description="Replaces all of it")] | UnsetType = UNSET
    ttl: Annotated[
        _Ttl | UnsetType | None, Meta(description="Seconds to live from now; null for no expiry")
    ] = UNSET
    name: Annotated[str, Meta(description="The name to move it to")] | UnsetType = UNSET
    replace: Annotated[bool, Meta(description="Whether that name may be taken already")] = False


class Update(NamedTuple):
    """A `Change`, as the session takes it."""

    to: str | None
    metadata: bytes | None
    ttl: float | None
    replace: bool


def update_of(change: Change) -> Update:
    return Update(
        None if change.name is UNSET else change.name,
        None if change.metadata is UNSET else encode_metadata(change.metadata),
        None if change.ttl is UNSET else change.ttl or 0,
        change.replace,
    )


class Blank(Struct, forbid_unknown_fields=True, kw_only=True):
    """A tensor has a shape and a dtype, and a bundle has members."""

    shape: list[Annotated[int, Meta(ge=0)]] | None = None
    dtype: str | None = None
    order: Literal["row-major", "column-major"] | None = None
    members: "dict[str, Blank] | None" = None


class NewDraft(Blank, kw_only=True):
    """A tensor has a shape and a dtype, and a bundle has members."""

    name: str
    metadata: dict[str, Any] = {}
    idle: Annotated[
        float, Meta(gt=0, le=86400, description="Seconds after which it expires, if it is not used")
    ] = 300.0


class Sealing(Struct, forbid_unknown_fields=True):
    metadata: Annotated[dict[str, Any], Meta(description="Is added to the draft's own")] = {}
    ttl: Annotated[_Ttl | None, Meta(description="Seconds to live")] = None
    evictable: bool = False
    mutable: bool = False


def checked_sealing(sealing: Sealing) -> Sealing:
    if len(encode_metadata(sealing.metadata)) > limits.SEAL_METADATA_BYTES:
        raise LimitExceeded(
            f"a seal can add {limits.SEAL_METADATA_BYTES} bytes of metadata; give it when the "
            "draft is made, or PATCH it after the seal"
        )
    return sealing


def parse(text: bytes, kind: type[Struct], then: Callable[[Any], T]) -> T:
    """What ``then`` makes of the document. An empty body has no fields."""
    document = jsontext.parse(text or b"{}")
    try:
        found = msgspec.convert(document, kind)
    except (msgspec.ValidationError, ValueError, RecursionError) as error:
        fields = ", ".join(kind.__struct_fields__)
        raise InvalidInput(
            f"the body does not fit this route: {quoted(str(error))}; its fields are {fields}"
        ) from None
    return then(found)


def parse_file(fd: int, kind: type[Struct], then: Callable[[Any], T]) -> T:
    return parse(os.pread(fd, os.fstat(fd).st_size, 0), kind, then)
