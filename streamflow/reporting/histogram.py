"""Percentiles of any number of values, and an even sample of them, in bounded memory."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Generic, Self, TypeVar

from msgspec import Struct

T = TypeVar("T")

# Multiplying by this and subtracting twice rounds a float to 9 significant bits (Veltkamp's splitting).
_SPLIT = 2.0**44 + 1
_LARGEST = 1e290


class Histogram:
    """Counts values in 256 buckets to each doubling, so a percentile is within 0.2%, and exact for integers to 512.

    The count, total, least and greatest are exact.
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


class Distribution(Struct, frozen=True):
    """The figures by which a histogram is reported. With a `count` of 0, the rest are None."""

    count: int
    mean: float | None = None
    min: float | None = None
    p50: float | None = None
    p90: float | None = None
    p95: float | None = None
    p99: float | None = None
    p999: float | None = None
    max: float | None = None

    @classmethod
    def of(cls, values: Histogram) -> Self:
        if not values.count:
            return cls(0)
        figures = (values.total / values.count, *map(values.percentile, (0, 50, 90, 95, 99, 99.9, 100)))
        return cls(values.count, *(round(figure, 6) for figure in figures))


class Thinned(Generic[T]):
    """Keeps every item, then every second, every fourth and so on, so that it holds `most` at most."""

    def __init__(self, most: int = 800) -> None:
        self.items: list[T] = []
        self._most, self._seen, self._stride = most, 0, 1

    def add(self, item: T) -> None:
        self.add_some(1, lambda _: item)

    def add_some(self, count: int, make: Callable[[int], T]) -> None:
        """Offer `count` items. Only those that are kept are made, from their place among these."""
        while (place := len(self.items) * self._stride - self._seen) < count:
            self.items.append(make(place))
            if len(self.items) > self._most:
                del self.items[1::2]
                self._stride *= 2
        self._seen += count
