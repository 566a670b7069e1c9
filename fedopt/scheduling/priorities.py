"""The scheduling groups between which a policy chooses, their statistics, and their static priorities."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

_DECAY_FACTOR = 0.985
"""The fraction of the measurements that remains from one computation of priorities to the next."""
_SMOOTHING_FACTOR = 0.125
"""The weight of the latest sample in the moving average `ideal_seconds`."""
_MIN_SECONDS = 1e-9
_SHORT_STEP_SECONDS = 1e-3


@dataclass(eq=False, slots=True)
class SchedulingGroup:
    """The operators that serve the same set of queries, which are scheduled together.

    The estimates are for one arrival of input, and count as one more sample beside the measurements.
    """

    estimated_seconds: float
    estimated_result_count: float = 0
    ideal_seconds: float = math.inf
    """T in Sharaf et al.: the processing time of one result, including that in upstream groups."""
    consumers: list[SchedulingGroup] = field(default_factory=list)
    measured_seconds: float = 0
    measured_result_count: float = 0
    static_priority: float = 1
    """The factor of its priority that does not change while it waits."""
    index: int = 0
    """Its position in the policy's list of groups, which breaks ties."""
    arrival_time: float = 0
    """The time at which its oldest queued input entered the system."""
    enqueued_at: float | None = None
    """The time at which it was enqueued in a policy, or None if it is not queued."""

    def record_step(self, seconds: float) -> None:
        """Add one step's `seconds` to `measured_seconds`, capped at about half of the total so far.

        The cap keeps a garbage collection pause from starving the group in which it occurs.
        """
        max_seconds = (self.measured_seconds + self.estimated_seconds) / 2 + _SHORT_STEP_SECONDS
        self.measured_seconds += seconds if seconds < max_seconds else max_seconds

    def record_exact_seconds(self, seconds: float) -> None:
        """Add the `seconds` of a simulated step, which has no noise to cap."""
        self.measured_seconds += seconds

    def record_results(self, result_count: int, processing_seconds: float) -> None:
        """Count `result_count` results, and update the moving average `ideal_seconds`.

        `processing_seconds` is the time that each result took from source to output, without waiting.
        """
        sample_weight = _SMOOTHING_FACTOR if self.measured_result_count else 1
        self.ideal_seconds += (processing_seconds - self.ideal_seconds) * sample_weight
        self.measured_result_count += result_count

    def decay_measurements(self) -> None:
        """Scale down the measured totals, so that recent steps weigh more than old ones."""
        self.measured_seconds *= _DECAY_FACTOR
        self.measured_result_count *= _DECAY_FACTOR


def assign_rate_priorities(groups: Sequence[SchedulingGroup], exponent: int) -> None:
    """Set the `static_priority` of each of `groups` to S / (C · T^exponent).

    S is the group's result count, C its cost in seconds, and T its `ideal_seconds`. `groups` must be in
    topological order. A shared group takes on the benefit and cost of its consumers, best first, for as long
    as that raises its priority.
    """
    benefits: dict[SchedulingGroup, float] = {}
    costs: dict[SchedulingGroup, float] = {}
    for group in reversed(groups):
        result_count = group.estimated_result_count + group.measured_result_count
        benefit = result_count / max(group.ideal_seconds, _MIN_SECONDS) ** exponent
        cost = max(group.estimated_seconds + group.measured_seconds, _MIN_SECONDS)
        for consumer in sorted(group.consumers, key=lambda consumer: -consumer.static_priority):
            if consumer.static_priority <= benefit / cost:
                break
            benefit += benefits[consumer]
            cost += costs[consumer]
        benefits[group] = benefit
        costs[group] = cost
        group.static_priority = benefit / cost


def assign_shortest_first_priorities(groups: Sequence[SchedulingGroup]) -> None:
    """Set each group's `static_priority` to `1 / ideal_seconds` of the shortest query that it serves.

    `groups` must be in topological order.
    """
    for group in reversed(groups):
        consumer_priorities = [consumer.static_priority for consumer in group.consumers]
        group.static_priority = max([1 / max(group.ideal_seconds, _MIN_SECONDS), *consumer_priorities])
