"""Transfer scheduling: the worked examples of Viswanathan et al. (OSDI 2016), and the optimality gap."""

import itertools
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest

import fedopt
from fedopt.cluster.batch.distributed_plan import (
    DistributedOperator,
    DistributedScan,
    GatherAt,
    estimate_plan,
)
from fedopt.cluster.batch.link_model import DistributedData, LinkModel, Shuffle
from fedopt.cluster.batch.milp_scheduler import find_optimal_schedule
from fedopt.cluster.batch.transfer_scheduler import (
    Activity,
    BatchJob,
    enumerate_schedules,
    schedule_k_shortest_first,
    schedule_shortest_first,
)
from fedopt.cluster.batch.workload_planner import PlanTrial, choose_shortest_first, simulate_activities


class ExampleJoinOrder(NamedTuple):
    """Joins the tables at `first_site` and `second_site`, then the result and the table at `third_site`."""

    first_site: int
    second_site: int
    third_site: int
    intermediate_gigabytes: float


GBPS = np.array([[np.inf, 80, 100], [80, np.inf, 40], [100, 40, np.inf]])
LINKS = LinkModel(8 / GBPS, np.zeros((3, 3)))
"""The links in seconds per GB. A row has 1 GB in these tests."""
TABLE_GIGABYTES = 200
JOIN_ORDERS = {
    "A": ExampleJoinOrder(1, 2, 0, 10),
    "B": ExampleJoinOrder(0, 1, 2, 12),
    "C": ExampleJoinOrder(0, 2, 1, 16),
}
FIRST_LINK = (0, 1)
SECOND_LINK = (1, 2)
THIRD_LINK = (2, 0)


def create_sizes(*table_sites):
    """Return the GB at each site, if there is one table at each of `table_sites`."""
    sizes = np.zeros(3)
    sizes[list(table_sites)] = TABLE_GIGABYTES
    return sizes


def create_scan(site):
    return DistributedScan({}, create_sizes(site), 1, np.zeros(3))


def build_plan(order_name, first_join_site):
    order = JOIN_ORDERS[order_name]
    scans = [create_scan(order.first_site), create_scan(order.second_site)]
    first_join = DistributedOperator(
        None, scans, order.intermediate_gigabytes, 1, 0, GatherAt(first_join_site)
    )
    inputs = [first_join, create_scan(order.third_site)]
    return DistributedOperator(None, inputs, 1, 1, 0, GatherAt(order.third_site))


def compute_shuffle_seconds(sizes, shares):
    shuffle = Shuffle(np.outer(sizes, shares), np.zeros(3))
    return LINKS.simulate_shuffles(LINKS.create_free_times(), [shuffle]).arrival_times.max()


def find_best_shares(sizes, free_times=None):
    if free_times is None:
        free_times = LINKS.create_free_times()
    return LINKS.find_best_shares(free_times, [DistributedData(sizes, np.zeros(3))])


@pytest.mark.parametrize(
    ("order_name", "first_join_site", "gather_seconds", "even_split_seconds", "best_split_seconds"),
    [("A", 1, 41, 20.5, 10.2433), ("B", 0, 20.96, 11.2, 8.8864), ("C", 0, 17.6, 9.6, 7.8802)],
)
def test_three_table_join_has_the_durations_of_the_worked_example(
    order_name, first_join_site, gather_seconds, even_split_seconds, best_split_seconds
):
    estimate = estimate_plan(build_plan(order_name, first_join_site), LINKS, LINKS.create_free_times())
    assert estimate.finish_time == pytest.approx(gather_seconds)

    order = JOIN_ORDERS[order_name]
    first_input_sizes = create_sizes(order.first_site, order.second_site)
    third_table_sizes = create_sizes(order.third_site)
    even_shares = first_input_sizes / first_input_sizes.sum()
    first_seconds = compute_shuffle_seconds(first_input_sizes, even_shares)
    intermediate_sizes = order.intermediate_gigabytes * even_shares
    second_seconds = compute_shuffle_seconds(intermediate_sizes, third_table_sizes / TABLE_GIGABYTES)
    assert first_seconds + second_seconds == pytest.approx(even_split_seconds)

    best_shares = find_best_shares(first_input_sizes)
    first_seconds = compute_shuffle_seconds(first_input_sizes, best_shares)
    second_input_sizes = order.intermediate_gigabytes * best_shares + third_table_sizes
    second_seconds = compute_shuffle_seconds(second_input_sizes, find_best_shares(second_input_sizes))
    assert first_seconds + second_seconds == pytest.approx(best_split_seconds, abs=1e-4)


def test_rows_at_a_single_site_are_not_shuffled():
    assert find_best_shares(create_sizes(1))[1] == pytest.approx(1)


def test_site_behind_a_busy_link_gets_a_smaller_share():
    sizes = create_sizes(0, 1)
    free_times = LINKS.create_free_times()
    free_times[0, 2] = 7
    assert find_best_shares(sizes, free_times)[2] < find_best_shares(sizes)[2]


def test_second_query_avoids_the_links_of_the_first():
    def try_plan(order_name, first_join_site, free_times):
        estimate = estimate_plan(build_plan(order_name, first_join_site), LINKS, free_times)
        outcome = (order_name, pytest.approx(estimate.finish_time))
        return PlanTrial(estimate.finish_time, estimate.free_times, lambda: outcome)

    def choose_for_two_queries(candidates):
        choices = choose_shortest_first(
            {"first": candidates, "second": candidates}, LINKS.create_free_times()
        )
        return list(choices.values())

    candidates = [partial(try_plan, "A", 1), partial(try_plan, "B", 0), partial(try_plan, "C", 0)]
    assert choose_for_two_queries(candidates) == [("C", 17.6), ("B", 20.96)]
    assert choose_for_two_queries(candidates[2:]) == [("C", 17.6), ("C", 33.6)]


def create_chain(*transfers):
    """Return an activity for each (link, seconds) of `transfers`, which depends on the previous one."""
    activities = []
    for link, seconds in transfers:
        activities.append(Activity(link, seconds, activities[-1:]))
    return activities


def choose_plans(plans_by_query, fairness=0):
    """Return the chosen plan of each query, in scheduling order. A plan is a list of activities."""
    candidates = {}
    for name, plans in plans_by_query.items():
        candidates[name] = [partial(simulate_activities, plan, plan, {}, 0) for plan in plans]
    return choose_shortest_first(candidates, LINKS.create_free_times(), fairness)


def test_shortest_job_is_scheduled_first():
    plans = {
        "A": [
            create_chain((FIRST_LINK, 2), (SECOND_LINK, 8)),
            create_chain((SECOND_LINK, 18)),
            create_chain((FIRST_LINK, 12)),
        ],
        "B": [create_chain((FIRST_LINK, 5)), create_chain((SECOND_LINK, 8))],
        "C": [create_chain((FIRST_LINK, 20)), create_chain((THIRD_LINK, 30))],
    }
    chosen_plans = choose_plans(plans)
    assert list(chosen_plans.items()) == [(name, plans[name][0]) for name in "BAC"]
    start_times = schedule_shortest_first(list(map(BatchJob, chosen_plans.values())))
    assert [start_times[activity] for activity in (*plans["B"][0], *plans["A"][0])] == [0, 5, 7]


def test_k_shortest_first_uses_idle_links():
    jobs = [
        BatchJob(create_chain((FIRST_LINK, 10))),
        BatchJob(create_chain((FIRST_LINK, 2), (SECOND_LINK, 10))),
    ]
    shortest_first_schedule = schedule_shortest_first(jobs)
    for start_times, expected_durations in (
        (shortest_first_schedule, [10, 22]),
        (schedule_k_shortest_first(jobs, 2, shortest_first_schedule), [12, 12]),
        (find_optimal_schedule(jobs), [12, 12]),
    ):
        assert [job.compute_duration(start_times) for job in jobs] == expected_durations


def test_fairness_prioritizes_a_delayed_query():
    plans = {
        "first": [create_chain((FIRST_LINK, 3))],
        "delayed": [create_chain((FIRST_LINK, 3), (SECOND_LINK, 1))],
        "other": [create_chain((SECOND_LINK, 6))],
    }
    assert list(choose_plans(plans)) == ["first", "other", "delayed"]
    assert list(choose_plans(plans, fairness=0.9)) == ["first", "delayed", "other"]


def assert_schedule_is_valid(jobs, start_times):
    """Assert that each activity starts after its dependencies, and that none overlap on a link."""
    activities = [activity for job in jobs for activity in job.activities]
    end_times = {activity: start_times[activity] + activity.seconds for activity in activities}
    for activity in activities:
        for dependency in activity.dependencies:
            assert start_times[activity] >= end_times[dependency] - 1e-9
    for first, second in itertools.combinations(sorted(activities, key=start_times.get), 2):
        assert first.resource != second.resource or start_times[second] >= end_times[first] - 1e-9


def draw_job(random):
    activities = []
    for _ in range(3):
        dependencies = [activity for activity in activities if random.random() < 0.6]
        link = (0, int(random.integers(3)))
        activities.append(Activity(link, float(random.integers(1, 10)), dependencies))
    return BatchJob(activities)


def test_list_schedules_are_valid_and_close_to_optimal():
    ratios = []
    for random in map(np.random.default_rng, range(25)):
        jobs = [draw_job(random) for _ in range(3)]
        jobs.sort(key=lambda job: job.compute_duration(schedule_shortest_first([job])))
        total_durations = []
        for start_times in (find_optimal_schedule(jobs), *enumerate_schedules(jobs)):
            assert_schedule_is_valid(jobs, start_times)
            total_durations.append(sum(job.compute_duration(start_times) for job in jobs))
        optimal_duration, *list_durations = total_durations
        ratios.append(min(list_durations) / optimal_duration)
    assert 1 - 1e-9 <= min(ratios) <= np.mean(ratios) < 1.04
    assert max(ratios) < 1.25


def estimate_workload_seconds(**options):
    """Return the response times of a 10-second and a 1-second transfer over one link."""
    sites = {
        "home": "b",
        "sites": {"a": {"tables": {"large": {"bytes": "80MB"}, "small": {"bytes": "8MB"}}}, "b": {}},
        "links": [{"between": ["a", "b"], "mbps": 64}],
    }
    queries = {name: f"CREATE TABLE {name} (n BIGINT); FROM {name}" for name in ("large", "small")}
    return fedopt.optimize_workload(queries, sites=sites, **options).seconds


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"small": 1, "large": 11}),
        ({"arrivals": {"small": 0.001}}, {"small": 1, "large": 11}),
        ({"arrivals": {"small": 4}}, {"small": 7, "large": 10}),
        ({"arrivals": {"small": 40}}, {"small": 1, "large": 10}),
    ],
)
def test_arrival_reschedules_only_transfers_that_have_not_started(options, expected):
    assert estimate_workload_seconds(**options) == pytest.approx(expected, abs=0.3)


@pytest.mark.parametrize(
    "options",
    [{"k": 0}, {"fairness": 2}, {"arrivals": {"big": 1}}, {"arrivals": {"small": -1}}, {"siting": "near"}],
)
def test_invalid_workload_option_is_refused(options):
    with pytest.raises(fedopt.OptionError):
        estimate_workload_seconds(**options)
