"""Sample-based cardinality estimates on skewed, correlated and drifting data, in memory and in files."""

import gzip

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from support.datasets import make_timestamps

import fedopt

ROW_COUNT = 300_000
RANDOM = np.random.default_rng(0)
INDICES = np.arange(ROW_COUNT)
UNIFORM_KEYS = RANDOM.integers(0, 20_000, ROW_COUNT)
EVENTS = pa.table(
    {
        "ts": make_timestamps(INDICES / 1_000),
        "uniform": UNIFORM_KEYS,
        "derived": UNIFORM_KEYS // 10,
        "skewed": RANDOM.zipf(1.3, ROW_COUNT) % 1_000_000,
        "drifting": INDICES // 30 + RANDOM.integers(0, 500, ROW_COUNT),
        "clustered": INDICES // 50,
        "cyclic": INDICES % 4_000,
        "is_late": INDICES > ROW_COUNT / 4,
    }
)


def compute_estimate_ratio(sql, inputs):
    """Return the estimated output row count of `sql` divided by the actual one."""
    root = fedopt.optimize(sql, inputs).analyze().operators[-1]
    return root.predicted.rows / root.measured.rows


@pytest.mark.parametrize("seconds", [1, 20, 300])
@pytest.mark.parametrize("keys", ["uniform", "uniform, derived", "skewed", "drifting", "clustered", "cyclic"])
def test_group_count_is_estimated_within_a_factor(keys, seconds):
    sql = f"SELECT window_end, {keys}, count(*) FROM TUMBLE(t, ts, '{seconds}s') GROUP BY ALL"
    assert 1 / 1.6 < compute_estimate_ratio(sql, {"t": EVENTS}) < 1.6


def test_join_estimate_accounts_for_skewed_keys():
    sql = "SELECT a.ts FROM TUMBLE(t, ts, '100ms') a JOIN TUMBLE(t, ts, '100ms') b USING (window_end, skewed)"
    assert compute_estimate_ratio(sql, {"t": EVENTS}) == pytest.approx(1, rel=0.25)


def test_lookup_join_estimates_its_matches_and_their_distinct_values():
    inputs = {"t": EVENTS, "d": pa.table({"skewed": range(5, 1_000), "team": np.arange(5, 1_000) % 7})}
    from_clause = "FROM TUMBLE(t, ts, '1s') JOIN d USING (skewed)"
    assert compute_estimate_ratio(f"SELECT ts {from_clause}", inputs) == pytest.approx(1, rel=0.1)
    aggregate_sql = f"SELECT window_end, team, count(*) {from_clause} GROUP BY ALL"
    assert compute_estimate_ratio(aggregate_sql, inputs) == pytest.approx(1, rel=0.1)


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl", "t.csv.gz", "t.parquet", "directory"])
def test_sample_is_not_limited_to_the_start_of_the_input(name, tmp_path):
    rows = duckdb.from_arrow(EVENTS.select(["ts", "is_late"]))
    path = tmp_path / name
    if name == "directory":
        path.mkdir()
        for index in range(3):
            rows.limit(ROW_COUNT // 3, index * ROW_COUNT // 3).write_csv(str(path / f"{index}.csv"))
    else:
        rows.query("rows", f"COPY rows TO '{path}'")
    sql = "CREATE TABLE t (WATERMARK FOR ts AS ts); SELECT ts FROM t WHERE is_late"
    assert compute_estimate_ratio(sql, {"t": path}) == pytest.approx(1, rel=0.1)


@pytest.mark.parametrize("encode", [bytes, gzip.compress])
def test_sample_may_start_inside_a_quoted_value(encode, tmp_path):
    lines = (f'2026-01-01 00:00:{n // 1_000:02},"one\ntwo, three\nfour",{n % 2}\n' for n in range(50_000))
    path = tmp_path / ("t.csv" if encode is bytes else "t.csv.gz")
    path.write_bytes(encode(f"ts,note,v\n{''.join(lines)}".encode()))
    sql = "SELECT window_end, sum(v) FROM TUMBLE(t, ts, '1 minute') GROUP BY ALL"
    assert fedopt.optimize(sql, {"t": path}).execute().to_arrow_table()[1].to_pylist() == [25_000]


def test_selectivity_that_matches_no_condition_is_refused():
    sql = "CREATE TABLE t (ts TIMESTAMP, v INT); FROM TUMBLE(t, ts, '1s') WHERE v > 5"
    with pytest.raises(fedopt.OptionError, match=r"It has: \(v > 5\)"):
        fedopt.optimize(sql, statistics={"t": {"selectivity": {"v >= 6": 0.1}}})


def test_startup_cost_does_not_affect_feasibility():
    rows = pa.table({"ts": pa.array(range(0, 200_000, 1_000), pa.timestamp("us")), "k": [1] * 200})
    sql = "SELECT window_end, median(k) FROM TUMBLE(t, ts, '1s') JOIN names USING (k) GROUP BY ALL"
    assert fedopt.optimize(sql, {"t": rows, "names": [{"k": 1}]}, rates={"t": 1e5}).cost.feasible
