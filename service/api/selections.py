"""Reading the body of a query, which a helper process does if it is long."""

import codecs
import os
from typing import TypeAlias

import msgspec

from tensorlib._core import limits
from tensorlib._core.errors import InvalidInput, LimitExceeded
from tensorlib._core.handle import parse_handle, place_of
from tensorlib._core.text import format_size, quoted

from .descriptors import View
from .schemas import Selection

Asked: TypeAlias = Selection | list[Selection]

_decode = msgspec.json.Decoder(Asked).decode
_EXAMPLE = 'send {"name": "emb", "take": [7, 0, 3]}, or a list of such objects'


def check_size(size: int) -> None:
    if size > limits.JSON_BYTES:
        raise LimitExceeded(f"a query is limited to {format_size(limits.JSON_BYTES)}; split it")


def parse(text: bytes) -> Asked:
    if text.count(b",") > limits.JSON_VALUES + 8 * limits.QUERY_NAMES:  # beside the other fields
        raise LimitExceeded(f"a query has at most {limits.JSON_VALUES} rows; send it in parts")
    try:
        asked: Asked = _decode(text.removeprefix(codecs.BOM_UTF8))
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidInput(f"cannot read the query: {quoted(str(error))}; {_EXAMPLE}") from None
    if len(each_of(asked)) > limits.QUERY_NAMES:
        raise LimitExceeded(f"a query has at most {limits.QUERY_NAMES} names; send it in parts")
    if not asked or any(each.name is each.handle is None for each in each_of(asked)):
        raise InvalidInput(f"the query lacks a name or a handle; {_EXAMPLE}")
    if isinstance(asked, Selection):
        if asked.key is not None:
            raise InvalidInput('"key" is for a list, whose reply is a bundle; put [] around this')
        return asked
    keys = list(map(key_of, asked))
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise InvalidInput(
            f'two parts of the reply would be called {quoted(repeated[0])}; give each a "key"'
        )
    return asked


def parse_file(fd: int) -> Asked:
    return parse(os.pread(fd, os.fstat(fd).st_size, 0))


def sources_in(fd: int) -> list[Selection]:
    """A job: only the names and handles of a long query, so that its rows stay in the file."""
    return [Selection(each.name, each.handle) for each in each_of(parse_file(fd))]


def each_of(asked: Asked) -> list[Selection]:
    return asked if isinstance(asked, list) else [asked]


def key_of(selection: Selection) -> str:
    """Its key in a reply that is a bundle."""
    if selection.key is not None:
        return selection.key
    handle = selection.handle and parse_handle(selection.handle)
    return (handle.name or handle.id) if handle else selection.name or ""


def view_in(selection: Selection) -> View:
    """For values, which need neither the store's path nor its address."""
    place = None if selection.handle is None else place_of(parse_handle(selection.handle))
    return View("", None, selection.member, selection.slice, selection.take, place)
