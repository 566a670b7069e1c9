"""The interface of an eddy's routing policy, and the default policy, which orders steps by rank."""

import functools
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fedopt.engines.eddy.steps import EddyStep, SymmetricJoinStep

TRIAL_ROWS = 256
"""The rows with which a step is tried, to learn its cost and selectivity."""
_TRIAL_TIME_FRACTION = 0.01
"""The fraction of time that is spent on trying the steps that seem worse."""
_MAX_SELECTIVITY_DRIFT = 0.15
"""Once a step's overall selectivity has changed by this much, its earlier trials are forgotten."""
_MAX_DECISION_SECONDS = 0.1
"""One routing decision commits about this much work at most."""

type RoutingDecision = tuple[EddyStep, int]
"""The next step, and the maximum number of rows to send through it."""


@dataclass(slots=True)
class _MovingAverage:
    """An exponentially weighted mean per row. Each `TRIAL_ROWS` rows halve the weight of all before."""

    total: float = 0
    row_count: float = 0
    mean: float = 0

    def add(self, amount: float, row_count: int) -> None:
        """Decay the earlier observations, add `amount` as the total of `row_count` rows, and update `mean`.

        The decay factor is `0.5 ** min(row_count / TRIAL_ROWS, 1)`.
        """
        decay = 0.5 if row_count >= TRIAL_ROWS else 0.5 ** (row_count / TRIAL_ROWS)
        self.total = self.total * decay + amount
        self.row_count = self.row_count * decay + row_count
        self.mean = self.total / self.row_count


@dataclass(slots=True)
class _ConditionalSelectivity(_MovingAverage):
    """The output rows per input row of one step, among the batches that have the same done bits."""

    last_observation: int = 0
    overall_selectivity: float = 0
    """The step's selectivity over all batches, as of `last_observation`."""

    def has_drifted(self, overall_selectivity: float) -> bool:
        """Return whether this estimate is stale, given the step's `overall_selectivity` on all routes.

        It is stale if that differs by more than `_MAX_SELECTIVITY_DRIFT` from its value at the last
        `observe`.
        """
        return abs(overall_selectivity - self.overall_selectivity) > _MAX_SELECTIVITY_DRIFT

    def observe(
        self, output_row_count: int, row_count: int, overall: _MovingAverage, observation: int
    ) -> None:
        """Record that one call of a step turned `row_count` rows into `output_row_count`.

        Updates `self`, the selectivity for one set of done bits, and `overall`, the step's selectivity on all
        routes. If `overall` has drifted, the earlier calls are first discarded from `self`. `observation` is
        the call's sequence number, stored as `last_observation`.
        """
        if self.has_drifted(overall.mean):
            self.total = self.row_count = 0
        overall.add(output_row_count, row_count)
        self.add(output_row_count, row_count)
        self.last_observation = observation
        self.overall_selectivity = overall.mean


class Router(ABC):
    """A routing policy, which chooses among the steps that a batch is ready for."""

    def __init__(
        self,
        get_call_overhead: Callable[[EddyStep], float],
        get_active_fraction: Callable[[EddyStep, int], float],
    ) -> None:
        """Create a router that has observed nothing.

        Args:
            get_call_overhead: Returns the seconds that a call of a step takes without any row.
            get_active_fraction: Takes a join and the done bits of a batch, and returns the fraction of the
                run in which the join's other side has received rows.
        """
        self._get_call_overhead = functools.cache(get_call_overhead)
        self._get_active_fraction = get_active_fraction
        self._row_seconds: dict[EddyStep, _MovingAverage] = defaultdict(_MovingAverage)

    @abstractmethod
    def choose(self, done: int, ready_steps: Sequence[EddyStep], row_count: int) -> RoutingDecision:
        """Return one of `ready_steps` for `row_count` rows with the `done` bits, and the maximum rows to
        send.

        The maximum may exceed `row_count`. A call may change the router's state.
        """

    def observe(
        self, done: int, step: EddyStep, row_count: int, output_row_count: int, seconds: float
    ) -> None:
        """Record that `step` turned `row_count` rows with the `done` bits into `output_row_count` in
        `seconds`.
        """
        self._row_seconds[step].add(max(seconds - self._get_call_overhead(step), seconds / 10), row_count)

    def _get_row_cost(self, step: EddyStep) -> float:
        """Return the moving average of the seconds per row of `step` without call overhead, above 0."""
        return max(self._row_seconds[step].mean, 1e-12)

    def _get_max_rows(self, step: EddyStep) -> int:
        """Return how many rows `step` processes in `_MAX_DECISION_SECONDS`, and at least 1."""
        return max(int(_MAX_DECISION_SECONDS / self._get_row_cost(step)), 1)

    def _find_untried_step(self, steps: Sequence[EddyStep]) -> EddyStep | None:
        """Return the first of `steps` that has never been observed, or None if all have."""
        for step in steps:
            if not self._row_seconds[step].row_count:
                return step
        return None


class RankRouter(Router):
    """Chooses the step that drops the most rows per second, among rows with the same done bits.

    A join is judged by what it will emit once its other side catches up.
    """

    def __init__(
        self,
        get_call_overhead: Callable[[EddyStep], float],
        get_active_fraction: Callable[[EddyStep, int], float],
    ) -> None:
        super().__init__(get_call_overhead, get_active_fraction)
        self._overall_selectivities: dict[EddyStep, _MovingAverage] = defaultdict(_MovingAverage)
        self._selectivities: dict[tuple[int, EddyStep], _ConditionalSelectivity] = defaultdict(
            _ConditionalSelectivity
        )
        self._join_row_seconds = _MovingAverage()
        """Over all symmetric joins together."""
        self._min_call_seconds: dict[EddyStep, float] = {}
        self._trial_budgets: dict[int, float] = defaultdict(float)
        """By done bits: the seconds that may be spent on a trial."""
        self._observation_count = 0

    def choose(self, done: int, ready_steps: Sequence[EddyStep], row_count: int) -> RoutingDecision:
        """Return the step of `ready_steps` with the highest rank, and the maximum rows to send through it.

        A step that has never been observed comes first. If the trial budget of `done` suffices, reset it and
        send at most `TRIAL_ROWS` rows through the least recently observed other step instead.
        """
        if untried_step := self._find_untried_step(ready_steps):
            return untried_step, TRIAL_ROWS if len(ready_steps) > 1 else row_count
        if len(ready_steps) == 1:
            return ready_steps[0], self._get_max_rows(ready_steps[0])
        ranks = [self._compute_rank(done, step) for step in ready_steps]
        best_step = ready_steps[ranks.index(max(ranks))]
        # Rows that are split from their batch cost one more call of each step, and of what follows the eddy.
        split_seconds = 2 * sum([self._min_call_seconds[step] for step in ready_steps])
        if split_seconds <= self._trial_budgets[done]:
            other_steps = (step for step in ready_steps if step is not best_step)
            stalest_step = min(other_steps, key=lambda step: self._selectivities[done, step].last_observation)
            trial_rows = max(min(TRIAL_ROWS, self._get_max_rows(stalest_step) // 10), 1)
            trial_seconds = split_seconds + min(trial_rows, row_count) * self._get_row_cost(stalest_step)
            if trial_seconds <= self._trial_budgets[done]:
                self._trial_budgets[done] = 0
                return stalest_step, trial_rows
        return best_step, self._get_max_rows(best_step)

    def observe(
        self, done: int, step: EddyStep, row_count: int, output_row_count: int, seconds: float
    ) -> None:
        """Update the cost and the selectivities of `step` from one call on rows with the `done` bits.

        Also adds `_TRIAL_TIME_FRACTION * seconds` to the trial budget of `done`.
        """
        super().observe(done, step, row_count, output_row_count, seconds)
        if isinstance(step, SymmetricJoinStep):
            self._join_row_seconds.add(seconds, row_count)
        if seconds < self._min_call_seconds.get(step, math.inf):
            self._min_call_seconds[step] = seconds
        self._trial_budgets[done] += _TRIAL_TIME_FRACTION * seconds
        self._observation_count += 1
        self._selectivities[done, step].observe(
            output_row_count, row_count, self._overall_selectivities[step], self._observation_count
        )

    def _compute_rank(self, done: int, step: EddyStep) -> float:
        """Return `(1 - selectivity) / seconds per row` of `step` for rows with the `done` bits.

        The rank is negative if `step` multiplies rows. For a symmetric join, the selectivity is extrapolated
        to when its other side has caught up, and the cost is the mean over all symmetric joins.
        """
        selectivity = self._overall_selectivities[step].mean
        conditional = self._selectivities[done, step]
        if conditional.row_count and not conditional.has_drifted(selectivity):
            selectivity = conditional.mean
        if not isinstance(step, SymmetricJoinStep):
            return (1 - selectivity) / self._get_row_cost(step)
        # A row stays in a join, so its later matches outweigh the cost of inserting it.
        active_fraction = self._get_active_fraction(step, done)
        fanout = max(selectivity / (active_fraction or 1), 1 - active_fraction)
        return (1 - fanout) / self._join_row_seconds.mean
