"""Sizes and users' text for messages, and warnings."""

import inspect
import math
import re
import warnings

from .errors import InvalidInput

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
