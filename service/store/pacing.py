"""Cutting a long loop on the event loop into slices, between which other requests are served."""

import asyncio
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import TypeVar

T = TypeVar("T")

SLICE = 0.001


class Pacer:
    """Await it at each step of the loop. It yields once a slice's time is up."""

    __slots__ = ("_end", "has_yielded")

    def __init__(self) -> None:
        self.has_yielded = False  # if so, what the loop saw earlier may have changed
        self._end = perf_counter() + SLICE

    async def __call__(self) -> None:
        if perf_counter() >= self._end:
            self.has_yielded = True
            await asyncio.sleep(0)
            self._end = perf_counter() + SLICE


def in_slices(step: Callable[[T], object], items: Iterable[T]) -> None:
    """For a caller that cannot await: do one slice now, and the others soon."""
    rest, end = iter(items), perf_counter() + SLICE
    for item in rest:
        step(item)
        if perf_counter() >= end:
            asyncio.get_running_loop().call_soon(in_slices, step, rest)
            return
