"""Checking users' arguments, and turning them into the plain types that messages carry."""

import math
import numbers
import time
from typing import Protocol, TypedDict

from .directory import file_name
from .errors import InvalidInput, LimitExceeded, UnsupportedType
from .protocol import Target
from .text import quoted


def plain_text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise UnsupportedType(f"{what} must be a str, not {type(value).__name__}")
    return str.__str__(value)  # str() would give an Enum's label, not its value


def plain_name(name: str) -> str:
    file_name(name)
    return str.__str__(name)


def count(value: object, what: str) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 0:
        raise InvalidInput(f"{what} must be a whole number from 0 up, not {quoted(value)}")
    return min(int(value), (1 << 63) - 1)


def positive(value: object, what: str, most: int = 1 << 62) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
        raise InvalidInput(f"{what} must be a whole number from 1 up, not {quoted(value)}")
    if int(value) > most:
        raise LimitExceeded(f"{what} can be at most {most}, not {quoted(value)}")
    return int(value)


def seconds(timeout: object) -> float:
    if timeout is None:
        return math.inf
    if not isinstance(timeout, numbers.Real) or not float(timeout) >= 0:
        raise InvalidInput(f"a timeout is seconds from 0 up, or None; not {quoted(timeout)}")
    return float(timeout)


def deadline_after(timeout: float | None) -> float:
    return time.monotonic() + seconds(timeout)


def time_left(deadline: float) -> float:
    """What is left of a timeout. It stays above 0, which would stand for the client's timeout."""
    return max(deadline - time.monotonic(), 1e-9)


class Readable(Protocol):
    """A file that is open in binary mode."""

    def read(self, size: int, /) -> bytes: ...


class PutOptions(TypedDict, total=False):
    """The options of `Store.put`, for the calls that take them as `**options`.

    Use it to annotate a dict of them, as in `options: tl.PutOptions = {"ttl": 60}`.
    """

    replace: bool
    if_version: int | None
    ttl: float | None
    evictable: bool
    mutable: bool


def make_target(
    name: str,
    replace: bool = True,
    if_version: int | None = None,
    ttl: float | None = None,
    evictable: bool = False,
    mutable: bool = False,
    **unknown: object,
) -> Target:
    if unknown:
        raise UnsupportedType(
            f"{quoted(min(unknown))} is not an option; there are metadata, replace, if_version, "
            "ttl, evictable and mutable"
        )
    if ttl is not None:
        if not isinstance(ttl, numbers.Real) or not 0 < float(ttl) <= 1e10:
            raise InvalidInput(f"ttl must be a positive number of seconds, not {quoted(ttl)}")
        ttl = float(ttl)
    if if_version is not None:
        if_version = count(if_version, "if_version")
    return Target(plain_name(name), bool(replace), if_version, ttl, bool(evictable), bool(mutable))
