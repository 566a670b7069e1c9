"""Queries with the default `jit_cost` and threading threshold, which `conftest.py` lowers elsewhere."""

import threading

import numpy as np
import pyarrow as pa
import pytest
from support.changelogs import accumulate_changes
from support.datasets import make_timestamps
from support.live_runs import TUMBLING_SUMS_SQL, declare_table, parse_rows, run_and_format, wait_until
from support.multi_query_runs import QueryCollector, assert_queries_match_oracle
from support.oracle import assert_matches_oracle, get_operator_engines, run_oracle, to_sorted_rows

import fedopt
from fedopt.execution.batch_config import MIN_THREADED_BATCH_ROWS

TUMBLE_SQL = "SELECT window_end, k, sum(v) FROM TUMBLE(t, ts, INTERVAL 1 MINUTE) GROUP BY ALL"
WINDOWED_QUERIES = {
    "tumble": TUMBLE_SQL,
    "hop": "SELECT window_end, max(v) FROM HOP(t, ts, INTERVAL 1 MINUTE, INTERVAL 3 MINUTES) GROUP BY ALL",
    "lookup_join": """SELECT window_end, label, count(*)
        FROM TUMBLE(t, ts, INTERVAL 1 MINUTE) JOIN labels USING (k) WHERE v > 2 GROUP BY ALL""",
}
JIT_NOTE = "too short to be worth loading the SPE's kernels"


@pytest.fixture(autouse=True)
def default_settings(monkeypatch, tmp_path):
    """Undo the patches of `conftest.py`, except that a saved cost profile is still ignored."""
    monkeypatch.undo()
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))


def build_inputs(row_count):
    """Return `row_count` events over ten minutes as `t`, and the dimension table `labels`."""
    indexes = np.arange(row_count)
    events = pa.table({"ts": make_timestamps(indexes * 600 // row_count), "k": indexes % 3, "v": indexes % 7})
    return {"t": events, "labels": pa.table({"k": [0, 1], "label": ["zero", "one"]})}


@pytest.mark.parametrize("row_count", [100, 300_000])
@pytest.mark.parametrize("query_name", WINDOWED_QUERIES)
def test_windowed_query_matches_oracle(query_name, row_count):
    assert_matches_oracle(WINDOWED_QUERIES[query_name], build_inputs(row_count), placements=["auto"])


def test_small_bounded_query_avoids_jit_startup_unless_jit_cost_is_zero():
    inputs = build_inputs(100)
    default_plan = fedopt.optimize(TUMBLE_SQL, inputs)
    assert get_operator_engines(default_plan)["aggregate_1"] == "db"
    assert JIT_NOTE in str(default_plan)
    zero_cost_plan = fedopt.optimize(TUMBLE_SQL, inputs, jit_cost=0)
    assert get_operator_engines(zero_cost_plan)["aggregate_1"] == "spe"
    assert JIT_NOTE not in str(zero_cost_plan)


@pytest.mark.parametrize(
    ("batch_rows", "expected"), [(MIN_THREADED_BATCH_ROWS - 1, 1), (MIN_THREADED_BATCH_ROWS, 3)]
)
def test_batches_below_the_threading_threshold_use_one_worker(batch_rows, expected):
    worker_counts = []
    earlier_threads = set(threading.enumerate())

    def get_worker_count():
        return sum(thread.name == "fedopt" for thread in set(threading.enumerate()) - earlier_threads)

    def has_started_workers():
        return get_worker_count() >= expected

    def count_workers(value: pa.Int64Array) -> pa.Int64Array:
        if threading.current_thread().name == "fedopt":  # Planning calls it too, on a sample.
            wait_until(has_started_workers)  # The first worker could finish before the last one starts.
            worker_counts.append(get_worker_count())
        return value

    inputs = build_inputs(20_000)
    sql = TUMBLE_SQL.replace("sum(v)", "sum(count_workers(v))")
    plan = fedopt.optimize(sql, inputs, functions=[count_workers], batch_rows=batch_rows, workers=3)
    actual = plan.execute().to_arrow_table()
    assert to_sorted_rows(actual) == to_sorted_rows(run_oracle(TUMBLE_SQL, inputs))
    assert max(worker_counts) == expected


def test_updating_query_matches_oracle():
    inputs = build_inputs(1_000)
    sql = "SELECT k, sum(v) FROM t GROUP BY k"
    result = fedopt.optimize(sql, inputs, changes=True, batch_rows=100).execute()
    assert accumulate_changes(result) == to_sorted_rows(run_oracle(sql, inputs))


def test_queries_in_one_runtime_match_oracle():
    inputs = build_inputs(1_000)
    runtime = fedopt.Runtime(inputs, batch_rows=100)
    collectors = [QueryCollector(runtime, sql) for sql in WINDOWED_QUERIES.values()]
    runtime.run()
    assert_queries_match_oracle(collectors, inputs, is_changelog=False)


def test_unbounded_run_resumes_from_the_checkpoint_of_a_small_backfill(tmp_path):
    sql = declare_table() + TUMBLING_SUMS_SQL
    checkpoint = tmp_path / "state"
    assert run_and_format(sql, parse_rows("a@1=1 a@11=2"), checkpoint=checkpoint, keep_open=True) == "a@10=1"
    assert run_and_format(sql, iter(parse_rows("a@12=4 a@21=8")), checkpoint=checkpoint) == "a@20=6 a@30=8"
