"""The cost of a plan, in CPU seconds per second of input."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

type WorkUnits = Mapping[str, float]
"""Units of work per second, by the cost feature under which a profile has their unit cost."""

type SortKey = tuple[float, float]
"""Orders plans by cost. Lower is better."""


def is_overhead(feature: str) -> bool:
    """Return whether the units of the cost `feature` are runs, calls or batches, rather than rows."""
    return feature.endswith((".start", ".call", ".batch"))


class OperatorCost(NamedTuple):
    """The CPU seconds per second of one operator, and the threads over which it can spread them."""

    seconds: float
    parallelism: float


@dataclass(frozen=True, slots=True)
class Cost:
    """The estimated or measured cost of a plan on one machine."""

    bottleneck: float
    """The greatest cost of an operator, divided by the threads that it can use."""
    utilization: float
    """The cost of all operators together."""
    workers: float = math.inf
    overlap: float = 1
    """Threads contend, so where they could be `n` times as fast as one, they are `n ** overlap` times."""
    seconds: float | None = field(default=None, compare=False)
    """The predicted time to completion, if the input is bounded and read at full speed."""

    @classmethod
    def from_operators(
        cls, operators: Iterable[tuple[float, float]], workers: float = math.inf, overlap: float = 1
    ) -> Cost:
        """Return the cost whose `bottleneck` is the maximum of `seconds / parallelism` over `operators`.

        Its `utilization` is the sum of `seconds`. `operators` is not empty, and each is an `OperatorCost` or
        a `(seconds, parallelism)` pair. `workers` is the number of cores, and `overlap` models their
        contention: an ideal speedup of `n` becomes `n ** overlap`.
        """
        operators = list(operators)
        bottleneck = max(seconds / parallelism for seconds, parallelism in operators)
        utilization = sum(seconds for seconds, _ in operators)
        return cls(bottleneck, utilization, workers, overlap)

    @property
    def ideal_load(self) -> float:
        """The load if threads did not contend: `max(bottleneck, utilization / workers)`."""
        return max(self.bottleneck, self.utilization / self.workers)

    @property
    def load(self) -> float:
        """The wall-clock seconds per second of input: `ideal_load**overlap * utilization**(1 - overlap)`."""
        return math.pow(self.ideal_load, self.overlap) * math.pow(self.utilization, 1 - self.overlap)

    @property
    def feasible(self) -> bool:
        """Whether the plan sustains its input rate: `load <= 1`."""
        return self.load <= 1

    def get_sort_key(self, *, is_rate_limited: bool) -> SortKey:
        """Return `(load, utilization)`, with 0 for `load` if the plan is `feasible` and `is_rate_limited`.

        Feasible plans are thus ordered by CPU time, and all others by throughput. Lower is better.
        """
        return (0 if is_rate_limited and self.feasible else self.load, self.utilization)
