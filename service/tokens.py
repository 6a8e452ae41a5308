"""The HTTP tokens, which are kept in the store for its owner alone."""

import os
import re
import secrets
from contextlib import suppress
from typing import NamedTuple

from tensorlib._core.errors import AccessDenied, InvalidInput, NotFound
from tensorlib._core.text import quoted

_SOURCES = {False: ("TENSORLIB_TOKEN", "token"), True: ("TENSORLIB_READ_TOKEN", "read-token")}


class Tokens(NamedTuple):
    full: str
    read_only: str

    def __repr__(self) -> str:
        return "Tokens(...)"


def file_of(read_only: bool) -> str:
    return _SOURCES[read_only][1]


def find_token(store: str, read_only: bool = False) -> str:
    """The token in the environment, else the one in the store."""
    variable, file = _SOURCES[read_only]
    token = os.environ.get(variable, "").strip()
    try:
        if not token:
            with open(os.path.join(store, file), encoding="latin-1") as saved:
                token = saved.read().strip()
    except FileNotFoundError:
        raise NotFound(
            f"the store {quoted(store)} has no token yet; run `tensorlib serve` first"
        ) from None
    except PermissionError:
        raise AccessDenied(f"only the owner of {quoted(store)} may read its token") from None
    if not re.fullmatch(r"[!-~]+", token):
        raise InvalidInput(f"a token is printable ASCII with no spaces; change {variable}")
    return token


def find_or_make(store: str, read_only: bool) -> str:
    with suppress(NotFound):
        return find_token(store, read_only)
    return secrets.token_urlsafe(32)
