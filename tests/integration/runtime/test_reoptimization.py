"""Running queries switch plans, adaptively or when forced to, without losing or duplicating a row."""

import math
import os
import threading

import numpy as np
import pyarrow as pa
import pytest
from support.datasets import make_timestamps
from support.multi_query_runs import QueryCollector, assert_queries_match_oracle
from support.oracle import assert_tables_equal, run_oracle
from support.plan_switching import (
    SMALL_BATCH_OPTIONS,
    check_forced_switches,
    draw_events_query,
    force_random_switches,
    generate_nearly_ordered_events,
)
from support.query_grammar import WindowedQueryGenerator
from support.updating_grammar import UpdatingQueryGenerator

import fedopt
from fedopt.connectors.python.table_source import TableSource
from fedopt.optimizer import reoptimization
from fedopt.optimizer.reoptimization import OperatorMeasurement, RuntimeStatistics
from fedopt.runtime import checkpoint_coordinator
from fedopt.runtime.adaptive import monitor

SEEDS = range(int(os.environ.get("FEDOPT_TEST_QUERIES", "40")))
STREAM_NAMES = ("a", "b", "c")
DECLARATIONS = "".join(f"CREATE TABLE {name} (WATERMARK FOR ts AS ts);" for name in STREAM_NAMES)
THREE_WAY_JOIN_SQL = """
SELECT a.window_end, count(*) AS n, sum(b.v + c.v) AS v FROM TUMBLE(a, ts, INTERVAL 1 SECOND) a
JOIN TUMBLE(b, ts, INTERVAL 1 SECOND) b ON a.window_end = b.window_end AND a.x = b.x
JOIN TUMBLE(c, ts, INTERVAL 1 SECOND) c ON a.window_end = c.window_end AND a.y = c.y
GROUP BY ALL
"""
ROWS_PER_WINDOW = 1_500
FIRST_SWAPPED_WINDOW = 3
MAX_WINDOW_COUNT = 4_000
MAX_PENDING_WINDOWS = 8
WINDOW_COUNT_AFTER_SWITCH = 31


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("has_checkpoints", [False, True])
def test_forced_switches_preserve_results(seed, has_checkpoints, names_database, monkeypatch, tmp_path):
    check_forced_switches(seed, names_database, monkeypatch, tmp_path if has_checkpoints else None)


def test_forced_switches_include_immediate_and_deferred_ones(names_database, monkeypatch, caplog):
    switch_counts = [check_forced_switches(seed, names_database, monkeypatch) for seed in range(1, 9)]
    assert sum(switch_counts) > 12
    assert "to a new plan at once, with" in caplog.text
    assert "to a new plan after the windows due by 19" in caplog.text


@pytest.mark.parametrize("seed", SEEDS)
def test_forced_switches_preserve_results_of_queries_that_share_operators(seed, names_database, monkeypatch):
    random = np.random.default_rng(seed + 4_000_000)
    is_changelog = seed % 3 == 0
    queries = [draw_events_query(random, WindowedQueryGenerator) for _ in range(2)]
    queries.append(queries[0].replace("max(", "min("))
    updating_sql = draw_events_query(random, UpdatingQueryGenerator)
    if is_changelog:
        queries.append(updating_sql)
    inputs = {
        "events": generate_nearly_ordered_events(random, 80),
        "others": generate_nearly_ordered_events(random, 30),
    }
    force_random_switches(monkeypatch, random)
    runtime = fedopt.Runtime(
        inputs, database=names_database, paced=True, adapt=True, changes=is_changelog, **SMALL_BATCH_OPTIONS
    )
    collectors = [QueryCollector(runtime, sql) for sql in queries]
    runtime.run()
    assert_queries_match_oracle(collectors, inputs, is_changelog=is_changelog)


def generate_window(second, *, is_swapped):
    """Return the rows of each stream of `THREE_WAY_JOIN_SQL` in the window that starts at `second`.

    The join with `b` is highly selective, and that with `c` has a fan-out of 500, unless `is_swapped`.
    """
    indexes = np.arange(ROWS_PER_WINDOW)
    timestamps = make_timestamps(second + indexes / ROWS_PER_WINDOW)
    repeated_keys = indexes % 3
    rarely_matching_keys = np.where(indexes < 2, indexes, indexes + 10_000)
    if is_swapped:
        return {
            "a": pa.table({"ts": timestamps, "x": repeated_keys, "y": indexes}),
            "b": pa.table({"ts": timestamps, "x": repeated_keys, "v": indexes}),
            "c": pa.table({"ts": timestamps, "y": rarely_matching_keys, "v": indexes}),
        }
    return {
        "a": pa.table({"ts": timestamps, "x": indexes, "y": repeated_keys}),
        "b": pa.table({"ts": timestamps, "x": rarely_matching_keys, "v": indexes}),
        "c": pa.table({"ts": timestamps, "y": repeated_keys, "v": indexes}),
    }


class DriftingProducer:
    """Pushes windows to `inlets`. The selectivities of the joins swap at `FIRST_SWAPPED_WINDOW`."""

    def __init__(self):
        self.inlets = {name: fedopt.Inlet() for name in STREAM_NAMES}
        self.window_count = 0
        self.stop_event = threading.Event()
        for _ in range(FIRST_SWAPPED_WINDOW):
            self._push_window()

    def produce_until_switched(self, result):
        """Push windows until `result` has run a new plan for a while, and then close the inlets."""
        remaining_window_count = WINDOW_COUNT_AFTER_SWITCH
        while (
            remaining_window_count and self.window_count < MAX_WINDOW_COUNT and not self.stop_event.is_set()
        ):
            if self.window_count > result.stats.output_rows + MAX_PENDING_WINDOWS:
                self.stop_event.wait(0.001)
                continue
            if result.stats.switches:
                remaining_window_count -= 1
            self._push_window()
        for inlet in self.inlets.values():
            inlet.close()

    def _push_window(self):
        tables = generate_window(self.window_count, is_swapped=self.window_count >= FIRST_SWAPPED_WINDOW)
        for name, table in tables.items():
            self.inlets[name].push(table)
        self.window_count += 1


@pytest.mark.parametrize("has_checkpoints", [False, True])
def test_join_order_adapts_when_selectivities_swap(has_checkpoints, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(monitor, "POLL_INTERVAL_SECONDS", 0.15)
    monkeypatch.setattr(monitor, "MAX_PLANNING_FRACTION", 1)
    monkeypatch.setattr(checkpoint_coordinator, "MIN_INTERVAL_SECONDS", 0.3)
    monkeypatch.setattr(reoptimization, "_MIN_SAVED_CORES", 0.01)  # Other tests may occupy the cores.
    producer = DriftingProducer()
    plan = fedopt.optimize(DECLARATIONS + THREE_WAY_JOIN_SQL, producer.inlets, latency=0.01)
    result = plan.execute(checkpoint=tmp_path if has_checkpoints else None)
    threading.Thread(target=producer.produce_until_switched, args=[result]).start()
    try:
        actual = result.to_arrow_table()
    finally:
        producer.stop_event.set()

    assert result.stats.switches == 1
    assert "query moves to a new plan after the windows due by" in caplog.text
    assert "with another join order" in caplog.text
    window_ends = actual["window_end"].cast(pa.int64()).to_pylist()
    assert window_ends == [(second + 1) * 10**6 for second in range(producer.window_count)]

    # All swapped windows have the same result, so the oracle needs to compute only the first and the last.
    seconds = [*range(FIRST_SWAPPED_WINDOW + 1), producer.window_count - 1]
    windows = [generate_window(second, is_swapped=second >= FIRST_SWAPPED_WINDOW) for second in seconds]
    oracle_inputs = {name: pa.concat_tables(window[name] for window in windows) for name in STREAM_NAMES}
    assert_tables_equal(actual.take(seconds), run_oracle(THREE_WAY_JOIN_SQL, oracle_inputs))
    assert actual.slice(FIRST_SWAPPED_WINDOW).group_by(["n", "v"]).aggregate([]).num_rows == 1


def build_statistics(job_graph, *, is_swapped, join_busy_fraction, scan_busy_fraction=0.002):
    """Return the statistics that `job_graph` would report while it reads windows of `generate_window`."""
    first_join, second_join = (fragment for fragment in job_graph.fragments if len(fragment.inputs) > 1)
    measurements = dict.fromkeys(job_graph.fragments, OperatorMeasurement(3e4, 0.002))
    measurements[job_graph.fragments[0]] = OperatorMeasurement(3e4, scan_busy_fraction)
    measurements[first_join] = OperatorMeasurement(1.5e7 if is_swapped else 40, join_busy_fraction)
    measurements[second_join] = OperatorMeasurement(2e4, join_busy_fraction)
    tables = generate_window(0, is_swapped=is_swapped)
    samples = {name: TableSource(name, table, pa.schema([])) for name, table in tables.items()}
    densities = dict.fromkeys(STREAM_NAMES, ROWS_PER_WINDOW)
    return RuntimeStatistics(job_graph, measurements, densities, samples, {}, 2)


def test_no_plan_is_proposed_for_a_burst_an_idle_plan_or_a_small_gain():
    plan = fedopt.optimize(THREE_WAY_JOIN_SQL, generate_window(0, is_swapped=False), rates={"a": 3e4})

    def list_decisions(*observations):
        """Return whether a new reoptimizer proposes a plan after each of `observations`."""
        reoptimizer = plan._compiled.planner.create_reoptimizer()
        return [
            reoptimizer.should_search(statistics) and bool(reoptimizer.propose_plans(statistics))
            for statistics in observations
        ]

    job_graph = plan.execute().dataflow.job_graph
    normal = build_statistics(job_graph, is_swapped=False, join_busy_fraction=0.01, scan_busy_fraction=0.5)
    saturated = build_statistics(job_graph, is_swapped=True, join_busy_fraction=0.9)
    idle = build_statistics(job_graph, is_swapped=True, join_busy_fraction=0.01)
    assert list_decisions(normal, saturated, saturated) == [False, False, True]
    assert list_decisions(normal, saturated, normal, saturated, normal, normal) == [False] * 6
    assert list_decisions(idle, idle, idle) == [False] * 3


@pytest.mark.parametrize(
    ("optimize_options", "execute_options", "expected"),
    [({}, {}, True), ({}, {"adapt": False}, False), ({"placement": {"scan_1": "spe"}}, {}, False)],
)
def test_reoptimization_is_enabled_unless_disabled_or_pinned(optimize_options, execute_options, expected):
    plan = fedopt.optimize("FROM t", {"t": iter([{"n": 1}])}, **optimize_options)
    plan_monitor = plan.execute(**execute_options)._create_executor()._plan_monitor
    assert math.isfinite(plan_monitor.deadline) == expected
