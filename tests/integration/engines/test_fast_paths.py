"""Optimized code paths that only large or specially shaped inputs reach return the oracle's results."""

import numpy as np
import pyarrow as pa
import pytest
from support.datasets import make_timestamps
from support.oracle import assert_matches_oracle, run_query

import fedopt


def generate_keyed_events(key_counts, max_delay_seconds=0):
    """Return five minutes of events. Row `i` has a random key below `key_counts[i]`."""
    random = np.random.default_rng(0)
    row_count = len(key_counts)
    seconds = np.linspace(-60, 240, row_count) + random.random(row_count) * max_delay_seconds
    return pa.table(
        {
            "ts": make_timestamps(seconds.astype(int)),
            "key": random.integers(0, key_counts),
            "x": pa.array(random.integers(-50, 50, row_count), mask=random.random(row_count) < 0.1),
            "y": random.random(row_count),
        }
    )


@pytest.mark.parametrize("max_delay_seconds", [0, 30, 3_000])
@pytest.mark.parametrize("batch_rows", [700, 20_000])
def test_out_of_order_rows_with_growing_key_cardinality(max_delay_seconds, batch_rows):
    events = generate_keyed_events(np.geomspace(1, 200_000, 60_000).astype(int), max_delay_seconds)
    sql = "SELECT window_end, key, sum(x), max(y) FROM TUMBLE(t, ts, INTERVAL 10 SECONDS) GROUP BY ALL"
    assert_matches_oracle(sql, {"t": events}, placements=["spe"], batch_rows=batch_rows)


@pytest.mark.parametrize(
    "sql_template",
    [
        "SELECT window_end, count(x), sum(x), sum(y), min(x), max(y), var_pop(y) FROM {} GROUP BY ALL",
        "SELECT window_end, y FROM {} QUALIFY row_number() OVER (PARTITION BY window_end ORDER BY x, y) <= 5",
        "SELECT window_end, y FROM {} QUALIFY row_number() OVER (PARTITION BY window_end ORDER BY -y) = 1",
    ],
)
def test_large_windows_without_a_grouping_key(sql_template):
    events = generate_keyed_events(np.ones(50_000, int))
    sql = sql_template.format("TUMBLE(t, ts, INTERVAL 1 MINUTE)")
    assert_matches_oracle(sql, {"t": events}, placements=["spe"])


@pytest.mark.parametrize(
    ("text", "options", "expected_batch_rows"),
    [
        ("a", {}, 262_144),
        ("a" * 100, {}, 65_536),
        ("a", {"memory_limit": "100MB"}, 65_536),
        ("a", {"rates": {"t": 1e6}}, 65_536),
        ("a", {"batch_rows": 65_536}, 65_536),
    ],
)
def test_only_an_unconstrained_backfill_of_narrow_rows_uses_large_batches(text, options, expected_batch_rows):
    plan = fedopt.optimize("FROM t", {"t": pa.table({"s": pa.repeat(text, 300_000)})}, **options)
    assert max(batch.num_rows for batch in plan.execute()) == expected_batch_rows


def test_out_of_order_last_row_of_a_large_table_counts_in_its_window():
    seconds = np.append(np.arange(1_500_000) // 1_000, 5)
    timestamps = pa.chunked_array(np.array_split(seconds.astype("datetime64[s]"), 7)).cast("timestamp[us]")
    sql = "SELECT count(*) AS n FROM TUMBLE(t, ts, INTERVAL 10 MINUTES) GROUP BY window_end"
    actual = run_query(sql, {"t": pa.table({"ts": timestamps})})
    assert actual["n"].to_pylist() == [600_001, 600_000, 300_000]


@pytest.mark.parametrize("join_type", ["", "LEFT", "SEMI", "ANTI"])
@pytest.mark.parametrize("right_keys", ["k", "k, v > 0"])
@pytest.mark.parametrize("has_null_key", [False, True])
def test_window_join_of_aggregates_with_the_same_key_order(join_type, right_keys, has_null_key):
    indexes = np.arange(400)
    keys = pa.array(indexes % 4, mask=(indexes % 4 == 3) & has_null_key)
    events = pa.table({"ts": (indexes // 4).astype("datetime64[s]"), "k": keys, "v": indexes // 390})
    hop_template = "FROM HOP(t, ts, INTERVAL 10 SECONDS, INTERVAL {} SECONDS)"
    left_sql = f"SELECT window_end, k, sum(v) AS a {hop_template.format(30)} GROUP BY ALL"
    right_sql = (
        f"SELECT window_end, k, count(*) AS b {hop_template.format(20)} GROUP BY window_end, {right_keys}"
    )
    sql = f"FROM ({left_sql}) {join_type} JOIN ({right_sql}) USING (window_end, k)"
    assert_matches_oracle(sql, {"t": events}, placements=["spe"], batch_rows=8, join_order="written")


@pytest.mark.parametrize("delay_bound_seconds", [1, 90])
def test_bounds_of_large_windows_are_passed_to_duckdb_with_their_rows(delay_bound_seconds):
    random = np.random.default_rng(0)
    seconds = np.arange(-5_000, 5_000) // 20 + random.integers(delay_bound_seconds, size=10_000)
    events = pa.table({"ts": seconds.astype("datetime64[s]"), "v": random.random(10_000)})
    sql = "SELECT window_start, window_time, median(v) FROM TUMBLE(t, ts, INTERVAL 1 MINUTE) GROUP BY ALL"
    assert_matches_oracle(sql, {"t": events}, placements=["db"])


@pytest.mark.parametrize("other_aggregates", ["", "count(*), avg(v), stddev_samp(v), max(v),", "median(v),"])
@pytest.mark.parametrize(
    "windows",
    [
        "TUMBLE(t, ts, INTERVAL 20 SECONDS)",
        "HOP(t, ts, INTERVAL 10 SECONDS, INTERVAL 30 SECONDS)",
        "CUMULATE(t, ts, INTERVAL 10 SECONDS, INTERVAL 30 SECONDS)",
    ],
)
@pytest.mark.parametrize(
    "distinct_count", ["count(DISTINCT s)", "count(DISTINCT v) FILTER (k > 0)", "count(DISTINCT k)"]
)
def test_windowed_count_distinct_as_two_level_aggregate(other_aggregates, windows, distinct_count):
    random = np.random.default_rng(0)

    def generate_nullable_integers():
        return pa.array(random.integers(9, size=300), mask=random.random(300) < 0.4)

    texts = generate_nullable_integers().cast(pa.string())
    values = generate_nullable_integers()
    timestamps = (np.arange(300) // 3).astype("datetime64[s]")
    events = pa.table({"ts": timestamps, "k": random.integers(3, size=300), "s": texts, "v": values})
    sql = f"SELECT window_end, k, {other_aggregates} {distinct_count} FROM {windows} GROUP BY window_end, k"
    assert_matches_oracle(sql, {"t": events}, batch_rows=32)
    assert_matches_oracle(sql, {"t": events}, placements=["auto"], parts=2)


def test_large_nearly_ordered_batches_are_split_at_window_boundaries():
    seconds = np.arange(400_000) // 100 + np.random.default_rng(0).integers(3, size=400_000)
    events = pa.table({"ts": seconds.astype("datetime64[s]"), "v": np.arange(400_000)})
    sql = "SELECT window_end, median(v) FROM TUMBLE(t, ts, INTERVAL 7 MINUTES) WHERE v % 5 > 0 GROUP BY ALL"
    assert_matches_oracle(sql, {"t": events}, placements=["db"], batch_rows=40_000)


@pytest.mark.parametrize("quantifier", ["EXISTS", "NOT EXISTS"])
def test_time_bounded_subquery_below_a_window_becomes_an_interval_join(quantifier):
    random = np.random.default_rng(0)
    timestamps = np.arange(300).astype("datetime64[s]")
    inputs = {name: pa.table({"ts": timestamps, "k": random.integers(9, size=300)}) for name in ("a", "b")}
    sql = f"""WITH filtered AS (FROM a WHERE {quantifier} (
            FROM b WHERE b.k = a.k AND b.k > 1 AND b.ts BETWEEN a.ts AND a.ts + INTERVAL 5 SECONDS))
        SELECT window_end, count(*) FROM TUMBLE(filtered, ts, INTERVAL 1 MINUTE) GROUP BY ALL"""
    assert_matches_oracle(sql, inputs, batch_rows=32)
    assert "loaded once" not in str(fedopt.optimize(sql, inputs))
