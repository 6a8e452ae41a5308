"""Things by their size, so that the largest are found without a look at the others."""

import heapq
from itertools import chain, islice
from typing import Generic, TypeVar

T = TypeVar("T")


class Ranking(Generic[T]):
    """Sizes are whole pages, so few differ: a terabyte has room for no more than 23,200."""

    __slots__ = ("_by_size",)

    def __init__(self) -> None:
        self._by_size: dict[int, dict[T, None]] = {}

    def add(self, item: T, size: int) -> None:
        if (alike := self._by_size.get(size)) is None:
            self._by_size[size] = {item: None}
        else:
            alike[item] = None

    def remove(self, item: T, size: int) -> None:
        del (alike := self._by_size[size])[item]
        if not alike:
            del self._by_size[size]

    def largest(self, count: int) -> list[T]:
        sizes = heapq.nlargest(count, self._by_size)
        return list(islice(chain.from_iterable(map(self._by_size.__getitem__, sizes)), count))

    def totals(self) -> tuple[int, int]:
        """How many there are, and the sum of their sizes."""
        counts = list(map(len, self._by_size.values()))
        return sum(counts), sum(map(int.__mul__, self._by_size, counts))
