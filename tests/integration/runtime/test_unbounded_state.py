"""Over unbounded input, results are emitted while the source is open, and operator state stays bounded."""

import itertools
import threading
import time

import numpy as np
import pyarrow as pa
import pytest
from support.datasets import make_timestamps
from support.live_runs import TIMEOUT_SECONDS
from support.oracle import run_query

import fedopt
from fedopt.runtime.memory_tracker import MemoryTracker
from fedopt.state import compaction

DECLARATION = "CREATE TABLE t (WATERMARK FOR ts AS ts);"
WINDOW_COUNTS_SQL = DECLARATION + "SELECT count(*) AS n FROM TUMBLE(t, ts, '10s') GROUP BY window_end"
INTERVAL_CONDITION = "a.k = b.k AND b.ts BETWEEN a.ts - INTERVAL 5 SECONDS AND a.ts + INTERVAL 5 SECONDS"
UNIQUE_KEYS = 10**9
"""A key count so large that no key repeats."""


def build_events(seconds, keys):
    return pa.record_batch({"ts": make_timestamps(seconds), "k": keys, "v": np.ones(len(keys), np.int64)})


@pytest.mark.parametrize("placement", ["spe", "db"])
@pytest.mark.parametrize(
    "sql",
    [
        "SELECT k FROM SESSION(t PARTITION BY k, ts, '5s') GROUP BY k, window_end",
        "SELECT k, lag(v) OVER (PARTITION BY k ORDER BY ts) FROM t",
        f"SELECT a.k FROM t a ANTI JOIN t b ON {INTERVAL_CONDITION} AND b.v > 1",
        "SELECT k FROM t a ASOF JOIN t b USING (k, ts)",
        "SELECT k FROM TUMBLE(t, ts, '10s') GROUP BY window_end, GROUPING SETS (k)",
        "SELECT k FROM TUMBLE(t, ts, '10s') QUALIFY row_number() OVER (PARTITION BY window_end"
        " ORDER BY v) = 1",
    ],
)
def test_result_of_an_inactive_key_is_emitted_before_the_source_ends(sql, placement):
    result_event = threading.Event()
    wait_outcomes = []

    def generate_batches():
        yield build_events([0, 20], ["a", "b"])
        wait_outcomes.append(result_event.wait(TIMEOUT_SECONDS))

    for batch in fedopt.optimize(DECLARATION + sql, {"t": generate_batches()}, placement=placement).execute():
        if not result_event.is_set():
            assert batch["k"].to_pylist() == ["a"]
        result_event.set()
    assert wait_outcomes == [True]


def test_source_pause_without_idle_timeout_closes_no_window():
    def generate_batches():
        for second in (1, 2, 3):
            yield build_events([second], ["a"])
            time.sleep(0.05)  # The source pauses for much longer than the latency target.

    assert run_query(WINDOW_COUNTS_SQL, {"t": generate_batches()}, latency=0.001).to_pylist() == [{"n": 3}]


def test_limit_ends_an_unbounded_run():
    batches = (build_events([second], ["a"]) for second in itertools.count())
    assert run_query(f"{WINDOW_COUNTS_SQL} LIMIT 3", {"t": batches})["n"].to_pylist() == [10, 10, 10]


@pytest.mark.parametrize("batch_rows", [1, 10, 1000])
def test_windows_closed_before_a_bad_row_are_emitted(batch_rows):
    valid_rows = build_events(np.arange(100) * 10, ["a"] * 100)
    null_row = valid_rows.take(pa.array([None], pa.int64()))
    inputs = {"t": iter([pa.concat_batches([valid_rows, null_row])])}
    plan = fedopt.optimize(DECLARATION + "FROM TUMBLE(t, ts, '10s')", inputs, batch_rows=batch_rows)
    batches = []
    with pytest.raises(fedopt.InputError, match="row 101"):
        batches.extend(plan.execute())
    assert sum(batch.num_rows for batch in batches) == 99


@pytest.mark.parametrize("placement", ["spe", "db"])
@pytest.mark.parametrize(
    ("sql", "key_count"),
    [
        (f"SELECT a.v, b.v FROM t a JOIN t b ON {INTERVAL_CONDITION}", UNIQUE_KEYS),
        (f"SELECT a.v, b.v FROM t a FULL JOIN t b ON {INTERVAL_CONDITION}", UNIQUE_KEYS),
        ("SELECT a.v, b.v FROM t a ASOF JOIN t b USING (k, ts)", 10),
        ("SELECT lag(v, 2) OVER (PARTITION BY k ORDER BY ts) FROM t", 10),
        (
            "SELECT sum(v) OVER (PARTITION BY k ORDER BY ts RANGE INTERVAL 5 SECONDS PRECEDING) FROM t",
            UNIQUE_KEYS,
        ),
        ("SELECT sum(v) FROM SESSION(t PARTITION BY k, ts, '5s') GROUP BY k, window_end", UNIQUE_KEYS),
        ("SELECT median(v) FROM SESSION(t PARTITION BY k, ts, '5s') GROUP BY k, window_end", UNIQUE_KEYS),
        ("FROM t QUALIFY row_number() OVER (PARTITION BY k ORDER BY ts) = 1", 10),
    ],
)
def test_state_size_does_not_grow_with_input_length(sql, key_count, placement, monkeypatch):
    state_sizes = []

    def record_state_size(tracker, name, get_memory_usage, stats):
        state_sizes.append(get_memory_usage())
        return 0  # The time of the next measurement, so that every step is measured.

    monkeypatch.setattr(MemoryTracker, "measure_memory", record_state_size)
    monkeypatch.setattr(compaction, "MIN_COMPACTION_SIZE", 16)
    peak_sizes = []
    for row_count in (2_000, 10_000):
        seconds = np.arange(row_count)
        inputs = {"t": pa.Table.from_batches([build_events(seconds, seconds % key_count)])}
        plan = fedopt.optimize(DECLARATION + sql, inputs, placement=placement, batch_rows=64, workers=1)
        expected_row_count = key_count if "QUALIFY" in sql else row_count
        assert plan.execute(as_live=True).run().output_rows == expected_row_count
        peak_sizes.append(max(state_sizes))
    short_run_peak, long_run_peak = peak_sizes
    assert 0 < long_run_peak < 1.5 * short_run_peak


@pytest.mark.parametrize(
    ("sql", "placement", "expected_message"),
    [
        ("SELECT k FROM TUMBLE(t, ts, '1 day') GROUP BY k, window_end", "spe", "aggregate_1 holds"),
        ("SELECT a.k, b.k FROM t a, t b", "db", "table_1 holds"),
        (
            "SELECT list(k) FROM TUMBLE(t, ts, '1d'), range(1000) GROUP BY window_end",
            "db",
            "verbatim_1 failed",
        ),
    ],
)
def test_memory_limit_error_names_the_operator(sql, placement, expected_message):
    table = pa.Table.from_batches([build_events(np.zeros(1_000_000), np.arange(1_000_000))])
    with pytest.raises(fedopt.ExecutionError, match=f"{expected_message}.* memory limit"):
        run_query(sql, {"t": table}, memory_limit="30MB", placement=placement)
