"""A picture and the figures of an array: from all its elements, or from a bounded sample."""

from typing import Any

import numpy as np

from tensorlib._core.dtype import Array
from tensorlib._core.limits import MIB

from . import figures
from .schemas import Envelope, Picture, Statistics

EXACT_BYTES = 512 * MIB  # what is read whole unless a request says otherwise
ALWAYS_EXACT = 1 << 18  # elements
SAMPLE = 1 << 14  # each may cost a page fault
_LEAST_SIDE = 8  # a smaller plane with three channels is more likely a table, or a kernel
_SPELLED_OUT = 256  # complex numbers


def reads_all(size: int, nbytes: int, exact: bool | None) -> bool:
    return size <= ALWAYS_EXACT or (nbytes <= EXACT_BYTES if exact is None else exact)


def preview(
    array: Array, side: int, exact: bool | None = None
) -> tuple[Picture, Statistics] | tuple[None, None]:
    if not array.size:
        return None, None
    exact = reads_all(array.size, array.nbytes, exact)
    with np.errstate(all="ignore"):
        values = np.atleast_1d(array.squeeze())
        statistics = figures.statistics(values if exact else _sample(values), not exact)
        return _picture(array, side, exact), statistics


def _sample(array: Array) -> Array:
    """At random, as a stride could fall in step with the data; seeded, so that it holds still."""
    places = np.sort(np.random.default_rng(0).integers(0, array.size, SAMPLE))
    return array[np.unravel_index(places, array.shape)]


def _axes(shape: tuple[int, ...]) -> tuple[list[int], int | None]:
    """The axes to draw, which are the last long ones, and the axis of colours if there is one."""
    long = [axis for axis, length in enumerate(shape) if length > 1]
    if len(long) >= 3:
        a, b, c = long[-3:]
        if shape[c] in (3, 4) and min(shape[a], shape[b]) >= _LEAST_SIDE:
            return [a, b], c
        if shape[a] == 3 and min(shape[b], shape[c]) >= _LEAST_SIDE:
            return [b, c], a
    return long[-2:], None


def _spread(length: int, most: int) -> Array:
    count = min(length, most)
    return np.array([i * length // count for i in range(count)], np.int64)


def _listed(numbers: Array) -> list[Any]:
    values: list[Any] = numbers.ravel().tolist()
    for at in np.flatnonzero(~np.isfinite(numbers)).tolist():
        values[at] = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}[str(values[at])]
    return values


def _envelope(plane: Array, rows: Array, columns: Array, exact: bool) -> Envelope | None:
    # An image of bytes has nothing to hide: every value is finite, and between black and white.
    if plane.shape[:2] == (len(rows), len(columns)) or (plane.ndim > 2 and plane.dtype == "u1"):
        return None
    if sampled := not (exact or plane.size <= ALWAYS_EXACT):
        if len(plane) > 1:
            return None
        each, ends = SAMPLE // len(columns), np.append(columns[1:], plane.size)
        places = np.random.default_rng(0).integers(columns, ends, (each, len(columns)))
        plane, columns = plane[:, places.T.ravel()], each * np.arange(len(columns))
    if plane.ndim > 2 and plane.strides[1] == plane.shape[2] * plane.strides[2]:  # in one pass
        plane, columns = plane.reshape(len(plane), -1), columns * plane.shape[-1]
    channels = np.moveaxis(np.atleast_3d(plane), 2, 0)
    lows, highs, odds = zip(*(figures.envelope(c, rows, columns) for c in channels), strict=True)
    low, high, odd = np.fmin.reduce(lows), np.fmax.reduce(highs), np.any(odds, 0)
    return Envelope(sampled, _listed(low), _listed(high), np.flatnonzero(odd).tolist())


def _picture(array: Array, side: int, exact: bool) -> Picture:
    drawn, colours = _axes(array.shape)
    kept = drawn if colours is None else [*drawn, colours]
    index = [slice(None) if axis in kept else 0 for axis in range(array.ndim)]
    plane = array[(*index, ...)].transpose([sorted(kept).index(axis) for axis in kept])
    plane = np.atleast_2d(plane)
    rows = _spread(plane.shape[0], side)
    columns = _spread(plane.shape[1], side if len(drawn) == 2 else 4 * side)
    values = plane[rows[:, None], columns]
    is_spelled = array.dtype.kind == "c" and values.size <= _SPELLED_OUT
    return Picture(
        kind="image" if colours is not None else "line" if len(drawn) == 1 else "heatmap",
        plane=", ".join(":" if axis in kept else "0" for axis in range(array.ndim)),
        axes=drawn,
        rows=rows.tolist(),
        columns=columns.tolist(),
        channels=1 if colours is None else array.shape[colours],
        values=_listed(figures.numbers(values)),
        envelope=_envelope(plane, rows, columns, exact),
        complex=[str(each).strip("()") for each in values.flat] if is_spelled else None,
    )
