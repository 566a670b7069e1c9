"""What a `Runtime` reports about a shared live input, and how it continues after such an input fails."""

import contextlib
import datetime as dt
import threading
import time

import pytest
from support.live_runs import wait_until

import fedopt

TIMEOUT_SECONDS = 30
WITHOUT_EVENT_TIME = "SELECT v FROM t"
WITH_EVENT_TIME = "SELECT window_end, sum(v) FROM TUMBLE(t, ts, INTERVAL 10 SECONDS) GROUP BY ALL"


def declare_stream(name):
    return f"CREATE TABLE {name} (ts TIMESTAMP, v INT, WATERMARK FOR ts AS ts);"


def create_row(second):
    return {"ts": dt.datetime(1970, 1, 1) + dt.timedelta(seconds=second), "v": 1}


def create_inlet():
    """Return an inlet with one row, so that planning does not wait for a sample."""
    inlet = fedopt.Inlet()
    inlet.push(create_row(0))
    return inlet


@contextlib.contextmanager
def run_until_exit(runtime):
    """Run `runtime` on another thread for the duration of the block, and check that `stop` ends it."""
    thread = threading.Thread(target=runtime.run, kwargs={"until_stopped": True}, daemon=True)
    thread.start()
    try:
        yield
    finally:
        runtime.stop()
        thread.join(TIMEOUT_SECONDS)
    assert not thread.is_alive()


@pytest.mark.parametrize("is_windowed_query_first", [False, True])
def test_event_time_metrics_survive_a_query_without_event_time(is_windowed_query_first):
    inlet = create_inlet()
    runtime = fedopt.Runtime({"t": inlet}, latency=0.02)
    queries = [WITHOUT_EVENT_TIME, WITH_EVENT_TIME]
    for sql in reversed(queries) if is_windowed_query_first else queries:
        runtime.add(declare_stream("t") + sql)
    with run_until_exit(runtime):
        inlet.push([create_row(1_000), create_row(1)])
        wait_until(lambda: all(query.stats.input_rows == 3 for query in runtime.queries))
        wait_until(lambda: all(query.stats.output_rows for query in runtime.queries))
        status = runtime.status().inputs["t"]
    assert (status.rows, status.late_rows) == (3, 1)
    assert status.watermark_lag == pytest.approx(time.time() - 1_000, abs=100)


def test_watermark_lag_ignores_a_cancelled_query():
    inlet = create_inlet()
    runtime = fedopt.Runtime({"t": inlet}, latency=0.02)
    cancelled = runtime.add(declare_stream("t") + WITH_EVENT_TIME)
    with run_until_exit(runtime):
        inlet.push([create_row(second) for second in range(1, 20)])
        wait_until(lambda: cancelled.stats.input_rows == 20)
        cancelled.cancel()
        running = runtime.add(declare_stream("t") + WITH_EVENT_TIME)
        inlet.push(create_row(1_000))
        wait_until(lambda: running.status().inputs["t"].watermark_lag is not None)
        watermark_lag = runtime.status().inputs["t"].watermark_lag
    assert watermark_lag == pytest.approx(time.time() - 1_000, abs=100)


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_failed_input_blocks_neither_other_queries_nor_stop(has_checkpoint, tmp_path):
    should_fail = threading.Event()

    def generate_rows():
        yield create_row(0)
        should_fail.wait(TIMEOUT_SECONDS)
        yield create_row(1)
        raise ValueError("The device was unplugged.")

    inlet = create_inlet()
    checkpoint = tmp_path / "state" if has_checkpoint else None
    runtime = fedopt.Runtime({"broken": generate_rows(), "t": inlet}, latency=0.02, checkpoint=checkpoint)
    broken_sql = declare_stream("broken") + "SELECT v FROM broken"
    failed = runtime.add(broken_sql, sink=lambda batch: should_fail.set())
    healthy = runtime.add(declare_stream("t") + WITHOUT_EVENT_TIME)
    with run_until_exit(runtime):
        assert failed.wait(TIMEOUT_SECONDS)
        refused = runtime.add(declare_stream("broken") + "SELECT v + 1 FROM broken")
        inlet.push(create_row(1))
        wait_until(lambda: healthy.stats.output_rows == 2)
    assert (failed.state, refused.state, healthy.state) == ("failed", "failed", "stopped")
    assert "unplugged" in str(failed.error)
    assert "has failed, so no query can join it" in str(refused.error)
