"""`execute(paced=True)` reads bounded input at the declared rates, and changes no result."""

import time

import numpy as np
import pyarrow as pa
import pytest
from support.datasets import make_timestamps
from support.oracle import assert_tables_equal

import fedopt

HOPPING_SUMS_SQL = """CREATE TABLE t (WATERMARK FOR ts AS ts - INTERVAL '2' SECOND);
SELECT window_end, sum(v) AS v FROM HOP(t, ts, '5s', '10s') GROUP BY ALL"""
ROW_COUNT = 1_000
EVENT_SECONDS = np.arange(ROW_COUNT) / 10 + np.random.default_rng(0).normal(0, 3, ROW_COUNT)
EVENTS = pa.table({"ts": make_timestamps(EVENT_SECONDS), "v": range(ROW_COUNT)})


@pytest.mark.parametrize("as_live", [False, True])
@pytest.mark.parametrize("placement", ["spe", "db"])
@pytest.mark.parametrize("batch_rows", [7, 65_536])
def test_rate_limit_is_respected_and_preserves_results(as_live, placement, batch_rows):
    rate = 2_500
    plan = fedopt.optimize(
        HOPPING_SUMS_SQL, {"t": EVENTS}, rates={"t": rate}, placement=placement, batch_rows=batch_rows
    )
    result = plan.execute(as_live=as_live, paced=True)
    started_at = time.monotonic()
    actual = pa.Table.from_batches(list(result))
    elapsed_seconds = time.monotonic() - started_at
    assert_tables_equal(actual, plan.execute(as_live=as_live).to_arrow_table())
    stats = result.stats.inputs["t"]
    assert elapsed_seconds >= (ROW_COUNT - 1 - stats.late_rows) / rate
    assert 0 < stats.rate <= rate
    assert stats.rows == ROW_COUNT


def test_windows_close_before_rate_limited_input_ends():
    result = fedopt.optimize(HOPPING_SUMS_SQL, {"t": EVENTS}, rates={"t": 200}).execute(paced=True)
    next(iter(result))
    assert result.stats.input_rows < ROW_COUNT


def test_slow_consumer_is_reported_as_lag():
    sql = "CREATE TABLE t (WATERMARK FOR ts AS ts); FROM t"
    result = fedopt.optimize(sql, {"t": EVENTS}, rates={"t": 1e6}, batch_rows=20).execute(paced=True)
    for _ in result:
        time.sleep(0.01)  # The elapsed time causes the lag.
    stats = result.stats.inputs["t"]
    assert stats.greatest_lag >= stats.lag > 0.1
    assert stats.rate < 1e4


def test_paced_execution_requires_rates():
    with pytest.raises(fedopt.OptionError, match="needs rates"):
        fedopt.optimize(HOPPING_SUMS_SQL, {"t": EVENTS}).execute(paced=True)


def test_queueing_delay_is_reported_as_lag_and_by_analyze():
    def delay_row(value: int) -> int:
        time.sleep(
            0.004
        )  # The UDF blocks without using a core, which limits the rate to 250 rows per second.
        return value

    sql = "SELECT window_end, sum(delay_row(v)) FROM TUMBLE(t, ts, '1s') GROUP BY ALL"
    plan = fedopt.optimize(sql, {"t": EVENTS[:250]}, functions=[delay_row], rates={"t": 2_500})
    stats = plan.execute(paced=True).run().inputs["t"]
    assert stats.lag > 0.8
    assert stats.rate <= 250
    analysis = plan.analyze()
    assert "FALLS BEHIND" in str(analysis)
    assert "waited without using a core" in analysis.advice[0]
