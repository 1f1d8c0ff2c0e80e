"""Percentiles of any number of values, in bounded memory."""

import math
from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate

from msgspec import Struct

# Multiplying by this and subtracting twice rounds a float to 9 significant bits (Veltkamp's splitting).
_SPLIT = 2.0**44 + 1
_LARGEST = 1e290


class Distribution(Struct, frozen=True):
    """The figures by which a histogram is reported."""

    count: int
    mean: float
    min: float
    p50: float
    p90: float
    p95: float
    p99: float
    p999: float
    max: float


class Histogram:
    """Counts values in 256 buckets to each doubling, so a percentile is within 0.2%, and exact for integers to 512.

    The count, total, least and greatest are exact. It can be pickled, and merged with no further loss.
    """

    __slots__ = ("_counts", "count", "max", "min", "total")

    def __init__(self, values: Iterable[float] = ()) -> None:
        self._counts: dict[float, int] = {}
        self.count = 0
        self.total = 0.0
        self.min = math.inf
        self.max = -math.inf
        for value in values:
            self.add(value)

    def add(self, value: float, times: int = 1) -> None:
        if not -_LARGEST < value < _LARGEST:
            raise ValueError(f"a histogram cannot hold {value}")
        scaled = value * _SPLIT
        bucket = scaled - (scaled - value)
        self._counts[bucket] = self._counts.get(bucket, 0) + times
        self.count += times
        self.total += value * times
        if value < self.min:
            self.min = value
        if value > self.max:
            self.max = value

    def merge(self, other: "Histogram") -> None:
        """Add all of `other`'s values."""
        for bucket, times in other._counts.items():
            self._counts[bucket] = self._counts.get(bucket, 0) + times
        self.count += other.count
        self.total += other.total
        self.min, self.max = min(self.min, other.min), max(self.max, other.max)

    def buckets(self) -> list[tuple[float, int]]:
        """Each rounded value with its count, ascending."""
        return [(min(max(bucket, self.min), self.max), times) for bucket, times in sorted(self._counts.items())]

    def percentile(self, percent: float) -> float:
        """The least value that `percent` of them do not exceed (the nearest rank). There must be values."""
        if not self.count or not 0 <= percent <= 100:
            raise ValueError(f"there is no percentile {percent} of {self.count} values")
        rank = math.ceil(round(self.count * percent / 100, 6))
        if not 1 < rank < self.count:
            return self.max if rank > 1 else self.min
        buckets = self.buckets()
        return buckets[bisect_left(list(accumulate(times for _, times in buckets)), rank)][0]

    def distribution(self) -> Distribution | None:
        """The usual figures, or None if there are no values."""
        if not self.count:
            return None
        return Distribution(self.count, self.total / self.count, *map(self.percentile, (0, 50, 90, 95, 99, 99.9, 100)))
