"""The JSON bodies of requests that change the store. A long one is parsed in a helper process."""

import os
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from tensorlib._core.errors import InvalidInput
from tensorlib._core.text import quoted
from tensorlib._formats import jsontext

T = TypeVar("T")


class QueueSettings(Struct, forbid_unknown_fields=True):
    maxsize: Annotated[int, Meta(ge=0, le=1 << 53, description="0 for no limit")]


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
