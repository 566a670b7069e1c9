"""Watermarks, late rows and invalid event times, and how errors and consumers end a windowed run."""

import datetime as dt
import itertools
import queue
import threading
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.datasets import make_timestamps
from support.live_runs import EPOCH
from support.oracle import assert_tables_equal, run_oracle, run_query

import fedopt

SUMS_SQL = """
SELECT window_start, sum(v) AS total FROM TUMBLE(t, ts, INTERVAL 10 SECONDS) WHERE v > 0 GROUP BY ALL
"""
for_each_placement = pytest.mark.parametrize("placement", ["spe", "db"])


def declare_stream(delay_seconds=0):
    return f"CREATE TABLE t (ts TIMESTAMP, v INT, WATERMARK FOR ts AS ts - INTERVAL {delay_seconds} SECONDS);"


def build_row(second, value):
    return {"ts": EPOCH + dt.timedelta(seconds=second), "v": value}


def build_ordered_table(row_count=20_000):
    """Return one row per second, each with the value 1."""
    return pa.table({"ts": make_timestamps(np.arange(row_count)), "v": np.ones(row_count, np.int32)})


def list_sums(results):
    """Return the window's start in seconds and the total of each row of `results`, a table or batch."""
    return [(int((row["window_start"] - EPOCH).total_seconds()), row["total"]) for row in results.to_pylist()]


@pytest.fixture(autouse=True)
def assert_no_worker_thread_leaks():
    yield
    assert "fedopt" not in [thread.name for thread in threading.enumerate()]


@for_each_placement
def test_window_is_emitted_when_the_watermark_reaches_its_end(placement):
    input_queue = queue.Queue()
    input_queue.put(build_row(1, 1))
    sql = declare_stream(delay_seconds=2) + SUMS_SQL
    batches = iter(fedopt.optimize(sql, {"t": iter(input_queue.get, None)}, placement=placement).execute())
    for second, value in ((11, 2), (9, 4), (12, 0)):  # The filter drops the row that closes the window.
        input_queue.put(build_row(second, value))
    assert list_sums(next(batches)) == [(0, 5)]
    input_queue.put(None)
    assert [list_sums(batch) for batch in batches] == [[(10, 2)]]


@for_each_placement
@pytest.mark.parametrize("batch_rows", [1, 2, 100])
def test_late_rows_are_dropped_and_reported(placement, batch_rows, caplog):
    rows = [build_row(1, 1), build_row(25, 2), build_row(2, 4), build_row(21, 8), build_row(19, 16)]
    options = {"placement": placement, "batch_rows": batch_rows}
    result = fedopt.optimize(declare_stream() + SUMS_SQL, {"t": iter(rows)}, **options).execute()
    assert list_sums(pa.table(result)) == [(0, 1), (20, 10)]
    assert result.stats.late_rows == 2
    assert "row 3: this row is 23 s behind" in caplog.text
    assert "A delay of 23 s would have kept them" in caplog.text


def test_bounded_input_has_late_rows_only_with_as_live():
    rows = [build_row(1, 1), build_row(25, 2), build_row(2, 4)]
    plan = fedopt.optimize(declare_stream() + SUMS_SQL, {"t": rows}, batch_rows=1)
    assert list_sums(pa.table(plan.execute())) == [(0, 5), (20, 2)]
    assert list_sums(pa.table(plan.execute(as_live=True))) == [(0, 1), (20, 2)]


def test_row_counts_in_all_of_its_hopping_windows_or_in_none():
    sql = declare_stream() + SUMS_SQL.replace("TUMBLE(t, ts,", "HOP(t, ts, INTERVAL 5 SECONDS,")
    rows = [build_row(6, 1), build_row(4, 2), build_row(5, 4)]
    assert list_sums(run_query(sql, {"t": iter(rows)})) == [(0, 5), (5, 5)]


def test_stateless_query_has_no_late_rows():
    rows = [build_row(9, 1), build_row(0, 2)]
    actual = run_query(declare_stream() + "SELECT v FROM t", {"t": iter(rows)})
    assert actual["v"].to_pylist() == [1, 2]


def test_event_time_far_in_the_future_is_an_error():
    rows = [build_row(1, 1), build_row(4e9, 2), build_row(3, 4)]
    with pytest.raises(fedopt.InputError, match=r"row 2: ts is 2096.*more than a day ahead"):
        run_query(declare_stream() + SUMS_SQL, {"t": iter(rows)})


def test_window_over_unbounded_input_requires_a_watermark():
    with pytest.raises(fedopt.UnsupportedError, match=r"CREATE TABLE t \(WATERMARK FOR ts AS ts - INTERVAL"):
        fedopt.optimize(SUMS_SQL, {"t": iter([build_row(1, 1)])})


def test_null_event_time_is_an_error_unless_a_filter_excludes_its_row():
    def run_with_filter(where_clause):
        view = f"CREATE VIEW u AS SELECT ts::TIMESTAMP AS ts, v FROM t {where_clause};"
        table = pa.table({"ts": ["1970-01-01", None, "soon"], "v": [1, 2, 4]})
        return run_query(view + SUMS_SQL.replace("(t,", "(u,"), {"t": table})

    with pytest.raises(fedopt.InputError, match="row 2: the event time ts is NULL"):
        run_with_filter("")
    with pytest.raises(fedopt.InputError, match="row 2: the event time ts is NULL"):
        run_with_filter("WHERE v < 4")
    assert list_sums(run_with_filter("WHERE ts LIKE '1%'")) == [(0, 1)]


@pytest.mark.parametrize("batch_rows", [1, 100])
@pytest.mark.parametrize("to_input", [list, iter])
def test_filtered_rows_with_null_event_time_change_no_window(to_input, batch_rows):
    sql = """CREATE TABLE t (ts TIMESTAMP, v INT, WATERMARK FOR ts AS ts);
        CREATE VIEW u AS FROM t WHERE v > 0;
        SELECT window_start, sum(v) AS total FROM TUMBLE(u, ts, INTERVAL 1 MINUTE) GROUP BY window_start"""
    filtered_row = {"ts": None, "v": 0}
    rows = [filtered_row, build_row(70, 1), filtered_row, build_row(80, 1), build_row(130, 1)]
    for placement in ("spe", "db"):
        actual = run_query(sql, {"t": to_input(rows)}, batch_rows=batch_rows, placement=placement)
        assert list_sums(actual) == [(60, 2), (120, 1)]


@pytest.mark.parametrize("is_file", [False, True])
def test_ordered_bounded_input_emits_windows_early_and_obeys_backpressure(is_file, tmp_path):
    table = build_ordered_table()
    path = tmp_path / "t.parquet"
    pq.write_table(table, path, row_group_size=100)
    result = fedopt.optimize(SUMS_SQL, {"t": path if is_file else table}, batch_rows=10).execute()
    batches = iter(result)
    assert list_sums(next(batches))[0] == (0, 10)
    time.sleep(0.1)  # The consumer stalls. Without backpressure, the source would keep reading meanwhile.
    assert result.stats.input_rows < 2_000
    batches.close()


def test_watermarks_from_parquet_statistics_drop_no_row(tmp_path):
    table = build_ordered_table(500).take(np.roll(np.arange(500), -7))
    path = tmp_path / "t.parquet"
    pq.write_table(table, path, row_group_size=20)
    assert_tables_equal(run_query(SUMS_SQL, {"t": path}, batch_rows=3), run_oracle(SUMS_SQL, {"t": table}))


def test_sampling_a_record_batch_reader_drops_no_row():
    table = build_ordered_table(100).take(np.arange(100)[::-1])
    actual = run_query(SUMS_SQL, {"t": table.to_reader(7)}, batch_rows=2)
    assert_tables_equal(actual, run_oracle(SUMS_SQL, {"t": table}))


@for_each_placement
def test_operator_error_fails_the_run(placement):
    sql = "SELECT v + 2147483647 FROM TUMBLE(t, ts, INTERVAL 1 HOUR)"
    with pytest.raises(fedopt.ExecutionError, match=r"(?i)row 1: cannot compute .*overflow"):
        run_query(sql, {"t": build_ordered_table()}, placement=placement, batch_rows=100)


def test_source_error_fails_the_run():
    def generate_rows():
        yield build_row(1, 1)
        raise OSError("connection lost")

    with pytest.raises(fedopt.InputError, match="connection lost"):
        run_query(declare_stream() + SUMS_SQL, {"t": generate_rows()})


@for_each_placement
def test_breaking_out_of_the_iteration_stops_an_unbounded_run(placement):
    rows = (build_row(second, 1) for second in itertools.count())
    for batch in fedopt.optimize(declare_stream() + SUMS_SQL, {"t": rows}, placement=placement).execute():
        assert list_sums(batch)[0] == (0, 10)
        break
