"""The state of updating queries: how `explain` describes it, and when it is evicted."""

import numpy as np
import pyarrow as pa
import pytest
from support.changelogs import accumulate_changes
from support.datasets import make_timestamps
from support.oracle import run_oracle, to_sorted_rows

import fedopt
from fedopt.runtime.memory_tracker import MemoryTracker
from fedopt.state import compaction

WATERMARK_DECLARATION = "CREATE TABLE t (WATERMARK FOR ts AS ts);"
MINUTE = "date_trunc('minute', ts)"
LIVE_ROW_COUNT = 50


def generate_inputs(row_count):
    """Return `t`, where key i arrives at second i, and `retracted`, which retracts all but its last rows."""
    table = pa.table({"ts": make_timestamps(np.arange(row_count)), "k": np.arange(row_count)})
    row_indices = list(range(LIVE_ROW_COUNT))
    weights = [1] * LIVE_ROW_COUNT
    for row_index in range(LIVE_ROW_COUNT, row_count):
        row_indices += [row_index, row_index - LIVE_ROW_COUNT]
        weights += [1, -1]
    return {"t": table, "retracted": table.take(row_indices).append_column("_diff", pa.array(weights))}


@pytest.mark.parametrize(
    ("sql", "annotation"),
    [
        ("SELECT k, count(*) FROM t GROUP BY k", "[unbounded state: all keys]"),
        ("SELECT count(DISTINCT k) FROM t", "[unbounded state: all distinct values]"),
        ("FROM t a JOIN t b USING (k)", "[unbounded state: all rows]"),
        ("SELECT k, median(v) FROM t GROUP BY k", "[re-evaluates by k; unbounded state: all rows]"),
        ("SELECT k FROM t EXCEPT SELECT k + 0 AS j FROM t", "[re-evaluates by k;"),
        ("SELECT DISTINCT ON (k) * FROM t ORDER BY ts DESC", "[re-evaluates by k;"),
        ("FROM t WHERE k NOT IN (SELECT k FROM t WHERE v > 0)", "[re-evaluates everything;"),
        ("SELECT ts::DATE AS day, k, count(*) FROM t GROUP BY ALL", "[the watermark evicts by day]"),
    ],
)
def test_explain_describes_state_retention(sql, annotation):
    declaration = "CREATE TABLE t (ts TIMESTAMP, k INT, v INT, WATERMARK FOR ts AS ts);"
    assert annotation in str(fedopt.optimize(declaration + sql, changes=True, placement="spe"))


@pytest.mark.parametrize("placement", ["spe", "db"])
@pytest.mark.parametrize(
    "sql",
    [
        f"SELECT {MINUTE}, k, count(*) FROM t GROUP BY ALL",
        "SELECT time_bucket(INTERVAL 70 SECONDS, ts), count(DISTINCT k), max(k::TEXT) FROM t GROUP BY ALL",
        f"SELECT m, min(n) FROM (SELECT {MINUTE} AS m, k % 7, sum(k) AS n FROM t GROUP BY ALL) GROUP BY m",
        f"FROM t QUALIFY row_number() OVER (PARTITION BY {MINUTE} ORDER BY k DESC) <= 2",
        f"WITH u AS (SELECT {MINUTE} AS m, k FROM t) FROM u a LEFT JOIN u b USING (m, k)",
        "SELECT k, count(*), max(ts::TEXT) FROM retracted GROUP BY k",
        "SELECT k FROM retracted a JOIN retracted b USING (k)",
    ],
)
def test_state_size_is_independent_of_input_length(sql, placement, monkeypatch):
    state_sizes = []

    def record_state_size(tracker, name, get_memory_usage, stats):
        state_sizes.append(get_memory_usage())
        return 0  # The time of the next measurement, so that every step is measured.

    def run_to_completion(inputs):
        options = {"changes": True, "placement": placement, "batch_rows": 256}
        return list(fedopt.optimize(WATERMARK_DECLARATION + sql, inputs, **options).execute(as_live=True))

    monkeypatch.setattr(compaction, "MIN_COMPACTION_SIZE", 16)
    monkeypatch.setattr(MemoryTracker, "measure_memory", record_state_size)

    inputs = generate_inputs(row_count=2_000)
    expected = run_oracle(sql, {"t": inputs["t"], "retracted": inputs["t"][-LIVE_ROW_COUNT:]})
    assert accumulate_changes(run_to_completion(inputs)) == to_sorted_rows(expected)
    short_input_peak = max(state_sizes)

    run_to_completion(generate_inputs(row_count=10_000))
    assert 0 < max(state_sizes) < 1.5 * short_input_peak


@pytest.mark.parametrize("key", ["date_trunc('minute', ts)", "date_trunc('hour', ts)", "ts::DATE"])
def test_eviction_is_correct_across_the_end_of_daylight_saving_time(key, monkeypatch):
    monkeypatch.setattr(compaction, "MIN_COMPACTION_SIZE", 0)
    # The range includes 2024-11-03 06:00 UTC, when New York's clocks go back one hour.
    timestamps = make_timestamps(np.arange(80_000, 100_000, 20), start=1_730_527_200)
    inputs = {"t": pa.table({"ts": timestamps.cast(pa.timestamp("us", "UTC"))})}
    setting = "SET TimeZone = 'America/New_York';"
    sql = f"SELECT {key}, count(*) FROM t GROUP BY 1"
    plan = fedopt.optimize(setting + WATERMARK_DECLARATION + sql, inputs, changes=True, batch_rows=50)
    assert "evicts" in str(plan)
    expected = to_sorted_rows(run_oracle(setting + sql, inputs))
    assert accumulate_changes(plan.execute(as_live=True)) == expected
