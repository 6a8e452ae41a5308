"""Names, sizes and users' text, as messages and paths need them."""

import inspect
import math
import re
import warnings
from functools import lru_cache

from . import limits
from .errors import InvalidInput, LimitExceeded, UnsupportedType

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_SIZE = re.compile(r"\s*([0-9]{1,20}(?:\.[0-9]+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def quoted(value: object, limit: int = 220) -> str:
    """Users' text for a message: in quotes, with control characters escaped, and cut short."""
    if isinstance(value, str) and len(value) > limit:
        return repr(value[:limit]) + "..."
    text = repr(value)
    return text if isinstance(value, str) or len(text) <= limit else text[:limit] + "..."


def warn(message: str) -> None:
    """Warn at the line that called this package, however deep in it we are."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(("tensorlib.", "torch.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, level)


def file_name(name: str) -> bytes:
    """Check a tensor's or a queue's name, and give its entry in a flat directory."""
    if not isinstance(name, str):
        raise UnsupportedType(f"a name must be a str, not {type(name).__name__}")
    return _file_name(name)


@lru_cache(maxsize=1024)
def _file_name(name: str) -> bytes:
    if _CONTROL.search(name):
        raise InvalidInput(f"the name {quoted(name)} has a control character; remove it")
    encoded = name.encode()
    if len(encoded) > limits.NAME_BYTES:
        raise LimitExceeded(
            f"the name {quoted(name, 40)} has {len(encoded)} bytes of UTF-8; "
            f"shorten it to {limits.NAME_BYTES}"
        )
    if not {"", ".", ".."}.isdisjoint(name.split("/")):
        raise InvalidInput(
            f"the name {quoted(name)} has an empty, '.' or '..' part; use one like 'models/base'"
        )
    return encoded.replace(b"/", b"\x1f")


def name_of_file(entry: bytes) -> str:
    return entry.replace(b"\x1f", b"/").decode(errors="replace")


def format_size(nbytes: int) -> str:
    if nbytes < 1024:
        return f"{nbytes} B"
    power = min(int(math.log2(nbytes)) // 10, 6)
    return f"{nbytes / 1024**power:.1f} {'KMGTPE'[power - 1]}iB"


def parse_size(size: int | str) -> int:
    """Bytes from '8GiB', '500MB' or '4096'. As in Docker, a bare '8g' is binary."""
    match = _SIZE.fullmatch(str(size))
    if not match:
        raise InvalidInput(f"{quoted(size)} is not a size; write it like 8GiB, 500MB or 4096")
    number, unit, binary = match.groups()
    if not unit:
        return int(float(number))
    base: int = 1024 if binary or not str(size).strip().lower().endswith("b") else 1000
    return int(float(number) * base ** ("kmgt".index(unit.lower()) + 1))
