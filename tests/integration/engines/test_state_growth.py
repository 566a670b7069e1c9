"""Window operators stay correct while their state grows and is compacted, and on extreme values and times."""

import numpy as np
import pyarrow as pa
import pytest
from support.datasets import make_timestamps
from support.oracle import assert_matches_oracle, run_oracle, run_query

from fedopt.engines.spe import window_assigner
from fedopt.engines.spe.aggregate import slice_store
from fedopt.engines.spe.aggregate.window_aggregate import WindowAggregate
from fedopt.state import compaction

HOP = "HOP(t, ts, INTERVAL 2 SECONDS, INTERVAL 6 SECONDS)"


@pytest.mark.parametrize("key_sql", ["k", "'key ' || k"])
@pytest.mark.parametrize("disorder_rows", [0, 30, 10_000])
def test_short_lived_keys_are_aggregated_across_compactions(key_sql, disorder_rows, monkeypatch):
    monkeypatch.setattr(compaction, "MIN_COMPACTION_SIZE", 8)
    monkeypatch.setattr(slice_store, "_MIN_SORTED_ENTRIES", 8)
    random = np.random.default_rng(0)
    indexes = np.arange(3_000)
    arrival_order = np.argsort(indexes + random.normal(0, disorder_rows, len(indexes)))
    keys = indexes // 4 + random.integers(0, 40, len(indexes))
    values = pa.array(indexes % 17, mask=(indexes > 1_500) & (indexes % 3 == 0))
    table = pa.table({"ts": make_timestamps(indexes / 20), "k": keys, "v": values})
    sql = f"SELECT window_end, {key_sql} AS key, sum(v), min(v), count(*) FROM {HOP} GROUP BY ALL"
    assert_matches_oracle(sql, {"t": table.take(arrival_order)}, placements=["spe"], batch_rows=16)


def test_expired_keys_are_evicted(monkeypatch):
    key_counts = []
    process_watermark = WindowAggregate.process_watermark

    def record_key_count(operator, port, watermark):
        key_counts.append(operator._key_table.key_count)
        return process_watermark(operator, port, watermark)

    monkeypatch.setattr(WindowAggregate, "process_watermark", record_key_count)
    monkeypatch.setattr(compaction, "MIN_COMPACTION_SIZE", 100)
    table = pa.table({"ts": make_timestamps(np.arange(10_000)), "k": np.arange(10_000)})
    sql = f"SELECT window_end, k, count(*) FROM {HOP} GROUP BY ALL"
    assert run_query(sql, {"t": table}, placement="spe", batch_rows=8).num_rows == 30_000
    assert max(key_counts) < 300


@pytest.mark.parametrize("placement", ["spe", "db"])
@pytest.mark.parametrize("window_seconds", [2, 100])
def test_expired_large_value_leaves_no_rounding_error(placement, window_seconds):
    table = pa.table({"ts": make_timestamps([0, 1, 2]), "v": [1e16, 1.0, 1.0]})
    windows = f"HOP(t, ts, '1 second', '{window_seconds} seconds')"
    sql = f"SELECT window_start, sum(v) AS s FROM {windows} GROUP BY ALL"
    assert run_query(sql, {"t": table}, placement=placement)["s"].to_pylist()[-2:] == [2, 1]


def test_integer_sums_do_not_wrap_around():
    table = pa.table(
        {"ts": make_timestamps([0] * 4), "v": [2**63 - 1] * 4, "w": pa.array([2**64 - 1] * 4, pa.uint64())}
    )
    sql = f"SELECT sum(v) AS v, sum(-v) AS u, sum(w) AS w FROM {HOP} GROUP BY window_end"
    sums = assert_matches_oracle(sql, {"t": table})
    assert sums.to_pylist()[0] == {"v": 2**65 - 4, "u": 4 - 2**65, "w": 2**66 - 4}


def test_variance_is_numerically_stable_for_a_large_mean():
    table = pa.table({"ts": make_timestamps(np.arange(12)), "v": 1e9 + np.arange(12) % 5})
    assert_matches_oracle(f"SELECT window_end, var_samp(v) FROM {HOP} GROUP BY ALL", {"t": table})


@pytest.mark.parametrize("join_type", ["", "LEFT", "SEMI", "ANTI"])
@pytest.mark.parametrize(
    "right_sql", ["SELECT window_end, max(v) AS m FROM w GROUP BY ALL", "SELECT window_end FROM w"]
)
def test_join_of_large_windows_matches_oracle(join_type, right_sql, monkeypatch):
    monkeypatch.setattr(window_assigner, "LARGE_WINDOW_ROWS", 1)
    table = pa.table({"ts": make_timestamps(np.arange(30)), "v": np.arange(30) % 11})
    later_windows = f"(FROM ({right_sql}) WHERE second(window_end) > 9)"
    sql = f"WITH w AS (FROM {HOP}) FROM w {join_type} JOIN {later_windows} USING (window_end)"
    expected = assert_matches_oracle(sql, {"t": table})
    assert expected.num_rows > 0


@pytest.mark.parametrize("placement", ["spe", "db"])
@pytest.mark.parametrize("sql_template", ["SELECT window_end, sum(v) FROM {} GROUP BY ALL", "FROM {}"])
def test_empty_windows_in_a_gap_of_centuries_are_skipped(placement, sql_template):
    inputs = {"t": pa.table({"ts": make_timestamps([-6e9, 0, 6e9]), "v": [1, 2, 3]})}
    sql = sql_template.format("HOP(t, ts, INTERVAL 1 MILLISECOND, INTERVAL 60 MILLISECONDS)")
    assert run_query(sql, inputs, placement=placement) == run_oracle(sql, inputs).sort_by("window_end")
