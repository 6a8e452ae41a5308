"""Cutting a range of bytes out of a body, at a cost that does not depend on where it begins."""

import re
from collections.abc import Iterable, Iterator

import numpy as np

from tensorlib._core.dtype import Array
from tensorlib._core.fill import flat_bytes
from tensorlib._formats.structure import Segment

from .gathering import Taken

_RANGE = re.compile(r"([0-9]+)-([0-9]*)|-([0-9]+)")
_UNSATISFIABLE = slice(0, 0)


def _number(digits: str) -> int:
    """Any that is cut short here is past the end all the same."""
    return int(digits.lstrip("0")[:30] or 0)


def parse(header: str) -> slice | None:
    """A Range as a slice of the body. RFC 9110 lets another unit, or several ranges, be ignored."""
    unit, _, text = header.partition("=")
    text = text.strip(", \t")
    if unit.lower() != "bytes" or "," in text:
        return None
    if not (match := _RANGE.fullmatch(text)):
        return _UNSATISFIABLE
    first, last, suffix = match.groups()
    if suffix:
        return slice(-_number(suffix), None) if _number(suffix) else _UNSATISFIABLE
    return slice(_number(first), _number(last) + 1 if last else None)


def cut(segments: Iterable[Segment], start: int, stop: int) -> Iterator[Segment]:
    """The bytes from `start` to `stop`. Those of arrays stay views."""
    for segment in segments:
        size = segment.nbytes if isinstance(segment, np.ndarray) else len(segment)
        if max(start, 0) < min(stop, size):
            yield from _part(segment, max(start, 0), min(stop, size))
        start, stop = start - size, stop - size
        if stop <= 0:
            return


def _part(segment: Segment, start: int, stop: int) -> Iterable[Segment]:
    if not isinstance(segment, np.ndarray):
        return [segment[start:stop]]
    if not isinstance(segment, Taken):
        if stop - start == segment.nbytes:
            return [segment]
        if segment.flags.c_contiguous:
            return [flat_bytes(segment)[start:stop]]
    size = segment.nbytes // len(segment)
    first, last = start // size, (stop - 1) // size
    rows: Iterable[Array]
    if isinstance(segment, Taken):
        rows = segment.gather(first, last + 1)
    else:  # only the rows at its ends can be cut
        rows = segment[first, ...], segment[first + 1 : last], segment[last, ...]
    return cut(rows, start - first * size, stop - first * size)
