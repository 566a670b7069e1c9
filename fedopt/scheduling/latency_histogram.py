"""Histograms of the response time and the slowdown of a query's results."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from fedopt.errors import OptionError

_BUCKETS_PER_DOUBLING = 32
_MIN_VALUE = 1e-9


@dataclass(slots=True)
class Histogram:
    """A histogram with logarithmic buckets, in constant memory. Without values, all its statistics are 0."""

    count: int = 0
    max: float = 0
    _sum: float = field(default=0, repr=False)
    _sum_of_squares: float = field(default=0, repr=False)
    _counts_by_bucket: dict[int, int] = field(default_factory=lambda: defaultdict(int), repr=False)

    def add(self, value: float, count: int = 1) -> None:
        """Record `count` occurrences of `value`."""
        self._counts_by_bucket[math.floor(_BUCKETS_PER_DOUBLING * math.log2(max(value, _MIN_VALUE)))] += count
        self.count += count
        self._sum += value * count
        self._sum_of_squares += value * value * count
        if value > self.max:
            self.max = value

    @classmethod
    def merge(cls, histograms: Iterable[Histogram]) -> Histogram:
        """Return the histogram of all values in `histograms`, to which other threads may be adding."""
        merged = cls()
        for histogram in histograms:
            merged.count += histogram.count
            merged.max = max(merged.max, histogram.max)
            merged._sum += histogram._sum
            merged._sum_of_squares += histogram._sum_of_squares
            for bucket, count in list(histogram._counts_by_bucket.items()):
                merged._counts_by_bucket[bucket] += count
        return merged

    @property
    def mean(self) -> float:
        """The mean of the recorded values, or 0 if there are none."""
        return self._sum / (self.count or 1)

    @property
    def l2(self) -> float:
        """The square root of the sum of squares."""
        return math.sqrt(self._sum_of_squares)

    def percentile(self, percent: float) -> float:
        """Return the value that `percent` of all values do not exceed, within about 1%."""
        if not isinstance(percent, int | float) or not 0 <= percent <= 100:
            raise OptionError(f"percent must be a number from 0 to 100, not {percent!r}.")
        remaining_count = percent / 100 * self.count
        for bucket, count in sorted(self._counts_by_bucket.items()):
            remaining_count -= count
            if remaining_count <= 0:
                return min(math.exp2((bucket + 0.5) / _BUCKETS_PER_DOUBLING), self.max)
        return self.max

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(count={self.count}, mean={self.mean:.4g}, p50={self.percentile(50):.4g},"
            f" p99={self.percentile(99):.4g}, max={self.max:.4g})"
        )


@dataclass(kw_only=True)
class LatencyStats:
    """Two histograms with one value for each result row."""

    response: Histogram = field(default_factory=Histogram)
    """The seconds from the arrival of the input that completed a result until its output."""
    slowdown: Histogram = field(default_factory=Histogram)
    """That time as a multiple of the result's processing time."""

    def record_latency(self, row_count: int, response_seconds: float, processing_seconds: float) -> None:
        """Record the response time and the slowdown of `row_count` result rows.

        The slowdown is `response_seconds / processing_seconds`, where only `response_seconds` includes
        waiting.
        """
        self.response.add(response_seconds, row_count)
        self.slowdown.add(response_seconds / max(processing_seconds, _MIN_VALUE), row_count)
