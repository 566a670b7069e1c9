"""The routing policies of Avnur and Hellerstein's paper, as baselines for the default policy.

This module is imported only when the `routing` option names one of them.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Sequence

from fedopt.engines.eddy.routing import TRIAL_ROWS, Router, RoutingDecision
from fedopt.engines.eddy.steps import EddyStep

_MAX_ROWS_PER_DRAW = 8_192
_DRAWS_PER_WINDOW = 16


class NaiveRouter(Router):
    """Draws a step with a probability proportional to its speed, as a thread and a short queue each would."""

    def __init__(
        self,
        get_call_overhead: Callable[[EddyStep], float],
        get_active_fraction: Callable[[EddyStep, int], float],
    ) -> None:
        super().__init__(get_call_overhead, get_active_fraction)
        self._random = random.Random(0)
        self._tickets: dict[EddyStep, float] = defaultdict(float)

    def choose(self, done: int, ready_steps: Sequence[EddyStep], row_count: int) -> RoutingDecision:
        """Return a random one of `ready_steps`, and the maximum rows to send through it.

        A step's weight is `max(tickets, 1) / seconds per row`. A step that has never been observed comes
        first, with `TRIAL_ROWS` rows.
        """
        if untried_step := self._find_untried_step(ready_steps):
            return untried_step, TRIAL_ROWS
        weights = [max(self._tickets[step], 1) / self._get_row_cost(step) for step in ready_steps]
        (drawn_step,) = self._random.choices(ready_steps, weights)
        return drawn_step, min(_MAX_ROWS_PER_DRAW, *map(self._get_max_rows, ready_steps))


class LotteryRouter(NaiveRouter):
    """Also weights each step by its tickets. It gains one per input row, and loses one per output row."""

    def observe(
        self, done: int, step: EddyStep, row_count: int, output_row_count: int, seconds: float
    ) -> None:
        """Record that `step` turned `row_count` rows into `output_row_count` in `seconds`.

        The step gains one lottery ticket per input row and loses one per output row, so selective steps are
        drawn more often.
        """
        super().observe(done, step, row_count, output_row_count, seconds)
        self._tickets[step] += row_count - output_row_count


class WindowedLotteryRouter(NaiveRouter):
    """A lottery in which the tickets that are won in one window of draws count only in the next."""

    def __init__(
        self,
        get_call_overhead: Callable[[EddyStep], float],
        get_active_fraction: Callable[[EddyStep, int], float],
    ) -> None:
        super().__init__(get_call_overhead, get_active_fraction)
        self._escrow_tickets: dict[EddyStep, float] = defaultdict(float)
        self._draw_count = 0

    def choose(self, done: int, ready_steps: Sequence[EddyStep], row_count: int) -> RoutingDecision:
        """Return one of `ready_steps`, drawn by lottery tickets per cost, and the maximum rows to send.

        Every `_DRAWS_PER_WINDOW` calls, the tickets are first replaced by the escrow tickets, which are those
        earned since the last replacement.
        """
        self._draw_count += 1
        if self._draw_count % _DRAWS_PER_WINDOW == 0:
            self._tickets = self._escrow_tickets
            self._escrow_tickets = defaultdict(float)
        return super().choose(done, ready_steps, row_count)

    def observe(
        self, done: int, step: EddyStep, row_count: int, output_row_count: int, seconds: float
    ) -> None:
        """Record that `step` turned `row_count` rows into `output_row_count` in `seconds`.

        The step earns `row_count - output_row_count` escrow tickets, which count only in the next window of
        lottery draws.
        """
        super().observe(done, step, row_count, output_row_count, seconds)
        self._escrow_tickets[step] += row_count - output_row_count


LOTTERY_ROUTERS: dict[str, type[Router]] = {
    "naive": NaiveRouter,
    "lottery": LotteryRouter,
    "windowed": WindowedLotteryRouter,
}
