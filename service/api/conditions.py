"""Conditional requests, as RFC 9110 defines them. A name's entity tag is its version."""

import re
from typing import Annotated

from fastapi import Header, Request

from tensorlib._core.errors import AlreadyExists, VersionConflict
from tensorlib._core.objectfile import MUTABLE
from tensorlib._core.text import quoted

from ..store.engine import Record
from . import ranges

# For the OpenAPI document. FastAPI gives only the first line of a header, and all of them count.
Condition = Annotated[str | None, Header(description='`*`, or versions such as `"7"`')]

_TAG = re.compile(r'(?:W/)?"[^"]*"|[^\s,"]+')


def _matches(request: Request, header: str, record: Record | None, *, weakly: bool) -> bool | None:
    """None if the request has no such header."""
    if not (lines := request.headers.getlist(header)):
        return None
    if record is None:
        return False
    tags = [f'"{record.version}"', str(record.version)]  # a shell easily eats the quotes
    accepted = {"*", *tags, *(f"W/{tag}" for tag in tags if weakly)}
    return not accepted.isdisjoint(_TAG.findall(",".join(lines)))


def _state(name: str, record: Record | None) -> str:
    return f"{quoted(name)} " + (f"is at version {record.version}" if record else "does not exist")


def _check_match(request: Request, name: str, record: Record | None) -> None:
    if _matches(request, "if-match", record, weakly=False) is False:
        is_weak = _matches(request, "if-match", record, weakly=True)
        remedy = (
            "a weak tag never matches, so leave out W/" if is_weak else "get it again and retry"
        )
        raise VersionConflict(f"{_state(name, record)}, which If-Match does not allow; {remedy}")


def check_read(request: Request, record: Record) -> None:
    # If-None-Match is left alone: a cache would take a new store's version 1 for the old one's.
    _check_match(request, record.name, record)


def range_of(request: Request, record: Record) -> slice | None:
    """The bytes that are wanted; None for all. A mutable tensor changes under one tag."""
    if "range" not in request.headers or "head_only" in request.scope:
        return None
    tags = [] if record.flags & MUTABLE else [f'"{record.version}"', str(record.version)]
    if any(line.strip() not in tags for line in request.headers.getlist("if-range")):
        return None
    return ranges.parse(",".join(request.headers.getlist("range")))


def check_write(request: Request, name: str, record: Record | None) -> None:
    _check_match(request, name, record)
    if _matches(request, "if-none-match", record, weakly=True):
        raise AlreadyExists(f"{_state(name, record)}, which If-None-Match does not allow")


def expected_version(request: Request, name: str, record: Record | None) -> int | None:
    """As ``check_write``. Gives the ``if_version`` with which they still hold at a commit."""
    check_write(request, name, record)
    if "if-match" in request.headers or "if-none-match" in request.headers:
        return record.version if record else 0
    return None
