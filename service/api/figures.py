"""The statistics of an array and the envelope of a plane, a block at a time in bounded memory.

A mutable tensor may change between two passes, so no pass relies on what another has seen.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from tensorlib._core.dtype import Array

from .schemas import Statistics

BINS = 64
BLOCK = 1 << 16  # elements; its doubles stay in a core's cache

Block = tuple[Array, Array | None]  # values, and how often each occurs if not once


def numbers(array: Array) -> Array:
    """A copy in a type that NumPy computes with quickly. Only a complex number loses anything."""
    if array.dtype.kind == "c":
        return np.abs(array.astype(np.complex128))
    if array.dtype.kind in "iu":
        return np.array(array)
    return np.array(array, "u1" if array.dtype == bool else "f8" if array.itemsize == 8 else "f4")


def _blocks(array: Array) -> Iterator[Any]:
    return np.nditer(array, ("external_loop", "buffered"), order="K", buffersize=BLOCK)


def _each(array: Array) -> Iterator[Block]:
    return ((numbers(block), None) for block in _blocks(array))


def _counted(array: Array) -> list[Block]:
    """A narrow type has few values, and counting them is several times quicker."""
    bits = f"u{array.itemsize}"
    counts = np.zeros(1 << 8 * array.itemsize, np.int64)
    for block in _blocks(array.view(bits)):
        counts += np.bincount(block, minlength=len(counts))
    present = np.flatnonzero(counts)
    return [(numbers(present.astype(bits).view(array.dtype)), counts[present])]


def _total(values: Array, weights: Array | None) -> Any:
    return (values if weights is None else values * weights).sum().item()


def _finite(values: Array, weights: Array | None) -> Block:
    if (kept := np.isfinite(values)).all():
        return values, weights
    return values[kept], None if weights is None else weights[kept]


def _whole_bins(integers: int) -> int:
    """Bins that hold unequal numbers of integers would draw a comb that the data does not have."""
    if integers <= BINS or integers > BINS**2:
        return min(integers, BINS)
    return min(range(BINS, BINS // 3, -1), key=lambda bins: integers % bins)


def statistics(array: Array, sampled: bool) -> Statistics:
    blocks: Callable[[], Any] = partial(_each, array)
    if array.itemsize <= 2 and array.size > BLOCK:
        blocks = _counted(array).copy
    found = Statistics(sampled, array.size, 0, 0, None, None, None, None, [])
    low, high = math.inf, -math.inf
    for values, weights in blocks():
        finite, _ = _finite(values, weights)
        if finite is not values:
            found.nan += _total(np.isnan(values), weights)
            found.infinite += _total(np.isinf(values), weights)
        if finite.size:
            low, high = min(low, finite.min().item()), max(high, finite.max().item())
    if low <= high:
        found.min, found.max = low, high
        found.mean, found.std, found.histogram = _distribution(blocks(), low, high)
    return found


def _distribution(
    blocks: Iterator[Block], low: float, high: float
) -> tuple[float, float, list[int]]:
    is_whole = isinstance(low, int)
    # Doubles cannot tell large integers apart, but they can their distances from the least.
    origin = low if is_whole and max(-low, high) > 2**53 and high - low < 2**63 else 0
    # Squares of huge or tiny values leave a double's range, and a power of two scales exactly.
    power = exponent if abs(exponent := math.frexp(max(-low, high))[1]) > 200 else 0
    first, last = math.ldexp(low - origin, -power), math.ldexp(high - origin, -power)
    bins = 1 if low == high else _whole_bins(int(high - low) + 1) if is_whole else BINS
    histogram, count, mean, squares = np.zeros(bins, np.int64), 0, 0.0, 0.0
    for block in blocks:
        values, weights = _finite(*block)
        if not values.size:
            continue
        values = (values - values.dtype.type(origin) if origin else values).astype(np.float64)
        values = (np.ldexp(values, -power) if power else values).clip(first, last)
        places = ((values - first) * (bins / (last - first or 1))).astype(np.intp)
        counts = np.bincount(np.minimum(places, bins - 1), weights, bins).astype(np.int64)
        histogram += counts
        added = int(counts.sum())
        own = min(max(_total(values, weights) / added, first), last)
        values -= own
        count += added
        squares += _total(values * values, weights)
        squares += (own - mean) ** 2 * added * (count - added) / count
        mean += (own - mean) * (added / count)
    std = min(math.sqrt(squares / (count or 1)), (last - first) / 2)
    mean = math.ldexp(min(max(mean, first), last), power)
    return origin + mean, math.ldexp(std, power), histogram.tolist()


def _cuts(starts: Array, first: int, length: int) -> tuple[slice, Array]:
    """The cells that a tile overlaps along one axis, and where in the tile each begins."""
    cells = slice(starts.searchsorted(first, "right") - 1, starts.searchsorted(first + length))
    return cells, np.maximum(starts[cells] - first, 0)


def envelope(plane: Array, rows: Array, columns: Array) -> tuple[Array, Array, Array]:
    """For cells that begin at these positions: the least and the greatest finite value of each,
    or NaN, and whether it has any other."""
    if min(plane.shape) > 1 and abs(plane.strides[0]) < abs(plane.strides[1]):
        low, high, odd = envelope(plane.T, columns, rows)
        return low.T, high.T, odd.T
    low = numbers(plane[rows[:, None], columns])
    odd = ~np.isfinite(low)
    if odd.any():
        low[odd] = np.nan
    high, width = low.copy(), min(plane.shape[1], BLOCK)
    height = BLOCK // width
    for top, left in product(range(0, len(plane), height), range(0, plane.shape[1], width)):
        tile = numbers(plane[top : top + height, left : left + width])
        down, row_cuts = _cuts(rows, top, len(tile))
        across, column_cuts = _cuts(columns, left, tile.shape[1])
        steps: list[tuple[Any, Array, Array]] = [(np.fmin, tile, low), (np.fmax, tile, high)]
        if (others := ~np.isfinite(tile)).any():
            tile[others] = np.nan
            steps.append((np.logical_or, others, odd))
        for step, source, result in steps:
            found = step.reduceat(step.reduceat(source, column_cuts, 1), row_cuts, 0)
            result[down, across] = step(result[down, across], found)
    return low, high, odd
