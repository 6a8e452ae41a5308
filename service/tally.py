"""Counts and latencies of operations, cheap enough for the hot path."""

from bisect import bisect_left
from collections import Counter, defaultdict

BOUNDS = (0.00005, 0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.01, 0.05, 0.25, 1.0, 5.0, 30.0)


class Timings:
    __slots__ = ("buckets", "seconds")

    def __init__(self) -> None:
        self.buckets = [0] * (len(BOUNDS) + 1)
        self.seconds = 0.0


class Tally:
    def __init__(self) -> None:
        self.timings: defaultdict[tuple[str, str], Timings] = defaultdict(Timings)
        self.errors: Counter[tuple[str, str, str]] = Counter()

    def add(self, transport: str, operation: str, seconds: float, error: str | None = None) -> None:
        timings = self.timings[transport, operation]
        timings.buckets[bisect_left(BOUNDS, seconds)] += 1
        timings.seconds += seconds
        if error:
            self.errors[transport, operation, error] += 1
