"""The eddy's routing policies, in a simulation of two filters with known costs and selectivities."""

from typing import NamedTuple

import pytest

from fedopt.engines.eddy.lottery_routing import LOTTERY_ROUTERS
from fedopt.engines.eddy.routing import RankRouter
from fedopt.engines.eddy.spec import ROUTINGS
from fedopt.engines.eddy.steps import EddyStep

BATCH_ROWS = 16_384
SECONDS_PER_COST_UNIT = 1e-7


class RoutingOutcome(NamedTuple):
    first_filter_fraction: float
    """The fraction of the rows that were routed to the first filter first."""
    cost_per_row: float


class RoutingSimulation:
    """Routes rows through two filters, and reports simulated times to the router."""

    def __init__(self, routing):
        router_class = RankRouter if routing == "rank" else LOTTERY_ROUTERS[routing]
        self._router = router_class(lambda step: 0, lambda step, done: 1)
        self._filters = [EddyStep("first", 1, (), 0), EddyStep("second", 2, (), 0)]

    def run(self, costs, selectivities, row_count=2_000_000):
        """Route `row_count` rows. `costs` and `selectivities` have one value for each filter."""
        remaining_row_count = row_count
        first_filter_row_count = 0
        total_cost = 0
        while remaining_row_count:
            available_row_count = min(remaining_row_count, BATCH_ROWS)
            step, max_row_count = self._router.choose(0, self._filters, available_row_count)
            routed_row_count = min(max_row_count, available_row_count)
            remaining_row_count -= routed_row_count
            if step is self._filters[0]:
                first_filter_row_count += routed_row_count
                filter_order = (0, 1)
            else:
                filter_order = (1, 0)
            total_cost += self._apply_filters(filter_order, routed_row_count, costs, selectivities)
        return RoutingOutcome(first_filter_row_count / row_count, total_cost / row_count)

    def _apply_filters(self, filter_order, row_count, costs, selectivities):
        """Pass `row_count` rows through the filters with the indexes `filter_order`. Return the cost."""
        done_bits = 0
        total_cost = 0
        for index in filter_order:
            step = self._filters[index]
            cost = row_count * costs[index]
            output_row_count = row_count * selectivities[index]
            self._router.observe(done_bits, step, row_count, output_row_count, cost * SECONDS_PER_COST_UNIT)
            done_bits |= step.bit
            total_cost += cost
            row_count = output_row_count
        return total_cost


@pytest.mark.parametrize(("second_selectivity", "optimal_cost"), [(0.1, 1.1), (0.9, 1.5)])
@pytest.mark.parametrize("routing", ROUTINGS)
def test_misrouted_fraction_is_bounded_and_determines_the_cost(routing, second_selectivity, optimal_cost):
    outcome = RoutingSimulation(routing).run(costs=(1, 1), selectivities=(0.5, second_selectivity))
    if second_selectivity < 0.5:
        misrouted_fraction = outcome.first_filter_fraction
    else:
        misrouted_fraction = 1 - outcome.first_filter_fraction
    assert outcome.cost_per_row == pytest.approx(optimal_cost + 0.4 * misrouted_fraction)
    assert misrouted_fraction < {"rank": 0.02, "naive": 0.6}.get(routing, 0.45)
    if routing == "naive":  # This policy ignores selectivity.
        assert misrouted_fraction > 0.4


@pytest.mark.parametrize("routing", ROUTINGS)
def test_cheaper_of_two_equally_selective_filters_is_preferred(routing):
    outcome = RoutingSimulation(routing).run(costs=(1, 9), selectivities=(0.5, 0.5))
    assert outcome.first_filter_fraction > 0.8


def test_only_policies_that_discard_old_observations_adapt_to_swapped_selectivities():
    def measure_misrouted_fraction(routing):
        simulation = RoutingSimulation(routing)
        simulation.run(costs=(1, 1), selectivities=(0.01, 0.99), row_count=8_000_000)
        return simulation.run(costs=(1, 1), selectivities=(0.99, 0.01)).first_filter_fraction

    assert measure_misrouted_fraction("rank") < 0.05
    assert 0.05 < measure_misrouted_fraction("windowed") < 0.5
    assert measure_misrouted_fraction("lottery") > 0.5
