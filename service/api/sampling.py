"""A picture and a histogram of an array of any size, from a bounded number of its elements."""

from typing import Any

import numpy as np

from tensorlib._core.dtype import Array

from .schemas import Picture, Statistics

EXACT_UP_TO = 1 << 18
SAMPLE = 1 << 14  # each may cost a page fault
BINS = 64
_LEAST_SIDE = 8  # a smaller plane with three channels is more likely a table, or a kernel


def preview(array: Array, side: int) -> tuple[Picture, Statistics] | tuple[None, None]:
    if not array.size:
        return None, None
    with np.errstate(all="ignore"):
        return _picture(array, side), _statistics(array.squeeze())


def _numbers(array: Array) -> Array:
    if array.dtype.kind == "c":
        array = np.abs(array.astype(np.complex128))
    return np.array(array, np.float64)  # a copy, which a writer cannot change between passes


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
    return np.linspace(0, length - 1, min(length, most)).round().astype(np.int64)


def _picture(array: Array, side: int) -> Picture:
    drawn, colours = _axes(array.shape)
    kept = drawn if colours is None else [*drawn, colours]
    index = [slice(None) if axis in kept else 0 for axis in range(array.ndim)]
    plane = array[(*index, ...)].transpose([sorted(kept).index(axis) for axis in kept])
    plane = np.atleast_2d(plane)
    rows = _spread(plane.shape[0], side)
    columns = _spread(plane.shape[1], side if len(drawn) == 2 else 4 * side)
    numbers = _numbers(plane[rows[:, None], columns]).ravel()
    whole = array.dtype.kind in "bui" and array.itemsize < 8
    values: list[Any] = (numbers.astype(np.int64) if whole else numbers).tolist()
    for at in np.flatnonzero(~np.isfinite(numbers)).tolist():
        values[at] = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}[str(values[at])]
    return Picture(
        kind="image" if colours is not None else "line" if len(drawn) == 1 else "heatmap",
        plane=", ".join(":" if axis in kept else "0" for axis in range(array.ndim)),
        axes=drawn,
        rows=rows.tolist(),
        columns=columns.tolist(),
        channels=1 if colours is None else array.shape[colours],
        values=values,
    )


def _whole_bins(integers: int) -> int:
    """Bins that hold unequal numbers of integers would draw a comb that the data does not have."""
    if integers <= BINS or integers > BINS**2:
        return min(integers, BINS)
    return min(range(BINS, BINS // 3, -1), key=lambda bins: integers % bins)


def _statistics(array: Array) -> Statistics:
    if sampled := array.size > EXACT_UP_TO:
        # At random, as a stride could fall in step with the data; seeded, so that it holds still.
        places = np.sort(np.random.default_rng(0).integers(0, array.size, SAMPLE))
        array = array[np.unravel_index(places, array.shape)]
    numbers = _numbers(array).ravel()
    finite = numbers[np.isfinite(numbers)]
    nan = int(np.isnan(numbers).sum())
    counts = sampled, numbers.size, nan, numbers.size - finite.size - nan
    if not finite.size:
        return Statistics(*counts, min=None, max=None, mean=None, std=None, histogram=[])
    low, high = float(finite.min()), float(finite.max())
    scale = max(-low, high) or 1.0  # sums and ranges of huge values would overflow
    unit = finite / scale
    bins = _whole_bins(int(high - low) + 1) if array.dtype.kind in "bui" else BINS
    width = float(unit.max() - unit.min())
    places = ((unit - unit.min()) / (width or 1) * bins).astype(np.int64).clip(0, bins - 1)
    return Statistics(
        *counts,
        min=low,
        max=high,
        mean=float(unit.mean()) * scale,
        std=min(float(unit.std()), 1.0) * scale,
        histogram=np.bincount(places, minlength=bins if width else 1).tolist(),
    )
