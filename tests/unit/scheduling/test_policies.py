"""Scheduling policies in the simulator, starting with the worked examples of Sharaf et al."""

import math
from typing import NamedTuple

import numpy as np
import pytest

import fedopt
from fedopt import Step, simulate
from fedopt.scheduling.latency_histogram import Histogram
from fedopt.scheduling.policies import CLUSTER_COUNT, POLICY_NAMES, create_policy
from fedopt.scheduling.priorities import SchedulingGroup, assign_rate_priorities

EXAMPLES = {
    1: ([[Step(1)], [Step(1, [False, False, True, False, False])]], [0] * 5),
    2: ([[Step(5)], [Step(2, [False, True, False])]], [0] * 3),
}
"""The queries and the arrival times of each worked example."""


class PolicyMetrics(NamedTuple):
    mean_response: float
    mean_slowdown: float
    max_slowdown: float
    l2_slowdown: float


def compute_metrics(outcomes):
    response = Histogram.merge(outcome.response for outcome in outcomes)
    slowdown = Histogram.merge(outcome.slowdown for outcome in outcomes)
    return PolicyMetrics(response.mean, slowdown.mean, slowdown.max, slowdown.l2)


@pytest.mark.parametrize(
    ("example", "policy", "expected"),
    [
        (1, "hr", (23 / 6, 23 / 6, 8, 10.909)),
        (1, "hnr", (23 / 6, 23 / 6, 8, 10.909)),
        (1, "rr", (31 / 6, 31 / 6, 9, 14.177)),
        (2, "hr", (12.25, 3.875, 9.5, 10.210)),
        (2, "rr", (12.5, 3.55, 7, 8.379)),
        (2, "hnr", (13, 2.9, 4.2, 6.060)),
        (2, "srpt", (13, 2.9, 4.2, 6.060)),
    ],
)
def test_metrics_match_the_worked_example(example, policy, expected):
    assert compute_metrics(simulate(*EXAMPLES[example], policy)) == pytest.approx(expected, abs=1e-3)


def test_metrics_match_the_first_example_in_its_worst_order():
    queries, arrivals = EXAMPLES[1]
    actual = compute_metrics(simulate(queries[::-1], arrivals, "srpt"))
    assert actual == pytest.approx((43 / 6, 43 / 6, 10, 18.412), abs=1e-3)


def test_fcfs_runs_the_oldest_arrival_first():
    slow, fast = simulate([[Step(3)], [Step(1)]], [0, 1], "fcfs")
    assert (slow.response.max, fast.response.mean) == (7 - 1, (4 + 8 - 1) / 2)


def draw_workload(query_count, utilization, arrival_count):
    """Return queries of three steps each, and bursty arrival times that load one core to `utilization`."""
    random = np.random.default_rng(0)
    costs = 2.0 ** random.integers(5, size=query_count)
    selectivities = random.uniform(0.1, 1, query_count)
    queries = [
        [Step(cost, selectivity), Step(cost, selectivity), Step(cost)]
        for cost, selectivity in zip(costs, selectivities, strict=True)
    ]
    gaps = random.exponential(size=arrival_count) * np.where(random.random(arrival_count) < 0.1, 8, 0.2)
    cost_per_arrival = (costs * (1 + selectivities + selectivities**2)).sum()
    return queries, np.cumsum(gaps / gaps.mean() * cost_per_arrival / utilization).tolist()


def test_each_policy_is_best_on_the_metric_that_it_optimizes():
    metrics = {name: compute_metrics(simulate(*draw_workload(40, 0.9, 600), name)) for name in POLICY_NAMES}
    assert min(metrics, key=lambda name: metrics[name].mean_response) == "hr"
    assert min(metrics, key=lambda name: metrics[name].mean_slowdown) == "hnr"
    assert min(metrics, key=lambda name: metrics[name].max_slowdown) == "lsf"
    assert min(metrics, key=lambda name: metrics[name].l2_slowdown) == "bsd"


def test_measured_costs_override_planned_costs():
    def simulate_first_query(queries):
        return simulate(queries, range(0, 20_000, 20), "hnr")[0].response

    accurate_response = simulate_first_query([[Step(1)], [Step(9)]])
    misestimated_response = simulate_first_query(
        [[Step(1, planned=Step(50, 0.01))], [Step(9, planned=Step(1))]]
    )
    assert (accurate_response.max, misestimated_response.max) == (1, 10)
    assert misestimated_response.percentile(95) == pytest.approx(1, rel=0.02)


def test_bsd_starves_no_query():
    """The first query alone saturates the core, and the second has a selectivity of 0.001."""
    queries = [[Step(1)], [Step(20, [True] + [False] * 999)]]
    starved, served = (
        simulate(queries, np.arange(1_000) / 2, name, patience=50)[1] for name in ("hnr", "bsd")
    )
    assert (starved.response.max, served.response.max) == (1_020, 51 + 20)


def test_shared_operator_has_the_priority_of_its_best_consumers():
    good, fair, poor = (
        SchedulingGroup(cost, 1, ideal_seconds) for cost, ideal_seconds in ((1, 5), (2, 6), (100, 104))
    )
    shared = SchedulingGroup(4, consumers=[poor, fair, good])
    assign_rate_priorities([shared, good, fair, poor], exponent=1)
    assert shared.static_priority == pytest.approx((1 / 5 + 1 / 6) / (4 + 1 + 2))


def test_shared_step_runs_once_with_the_combined_priority_of_its_queries():
    shared = Step(4)
    *sharing_queries, other_query = simulate(
        [*([shared, Step(0.5)] for _ in range(3)), [Step(4)]], [0], "hnr"
    )
    assert [query.response.max for query in (*sharing_queries, other_query)] == [4.5, 5, 5.5, 9.5]


def test_priority_clustering_error_is_at_most_one_cluster():
    random = np.random.default_rng(0)
    groups = [SchedulingGroup(cost, 1, cost) for cost in 10 ** random.uniform(0, 2, 200)]
    policy = create_policy("bsd")
    policy.set_groups(groups)
    for group in groups:
        policy.enqueue(group, -random.uniform(0, 100), 0)
    static_priorities = [group.static_priority for group in groups]
    cluster_ratio = (max(static_priorities) / min(static_priorities)) ** (1 / CLUSTER_COUNT)
    while groups:
        dequeued = policy.dequeue(0)
        groups.remove(dequeued)
        priority_bound = cluster_ratio * dequeued.static_priority * -dequeued.arrival_time
        assert all(group.static_priority * -group.arrival_time <= priority_bound for group in groups)


def test_histogram_reports_moments_and_percentiles():
    histogram = Histogram()
    for value in range(1, 101):
        histogram.add(value / 1_000, count=2)
    assert (histogram.count, histogram.mean, histogram.max) == (200, pytest.approx(0.0505), 0.1)
    assert histogram.l2 == pytest.approx(math.sqrt(2 * 338_350) / 1_000)
    assert [histogram.percentile(percent) for percent in (0, 50, 99, 100)] == pytest.approx(
        [0.001, 0.05, 0.099, 0.1], rel=0.012
    )


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: simulate([[Step(1)]], [0], "bsdd"), "no policy 'bsdd'. Did you mean bsd"),
        (lambda: simulate([[]], [0]), "non-empty lists of steps"),
        (lambda: Step(1, 2), "probability from 0 to 1"),
        (lambda: Histogram().percentile(101), "from 0 to 100"),
    ],
)
def test_invalid_argument_is_refused_with_its_cause(invalid_call, message):
    with pytest.raises(fedopt.OptionError, match=message):
        invalid_call()


def test_measured_cost_is_robust_to_one_outlier():
    paused, costly = SchedulingGroup(0.001), SchedulingGroup(0.001)
    for seconds in [0.001] * 50 + [1]:
        paused.record_step(seconds)
    for _ in range(50):
        costly.record_step(1)
    assert paused.measured_seconds < 0.08
    assert costly.measured_seconds > 30


@pytest.mark.parametrize(
    "invalid_call",
    [
        lambda: simulate([[Step(1)]], [0, math.nan]),
        lambda: simulate([[Step(1)]], 10),
        lambda: simulate([Step(1)], [0]),
        lambda: simulate([[1, 2]], [0]),
        lambda: Step("1"),
    ],
)
def test_malformed_simulation_input_is_refused(invalid_call):
    with pytest.raises(fedopt.OptionError):
        invalid_call()
