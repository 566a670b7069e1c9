"""Runs over an `Inlet`: concurrent producers, stopping, idle timeouts, table refresh, status and metrics."""

import socket
import threading
import time
import urllib.request
from pathlib import Path

import pytest
from support.live_runs import TUMBLING_SUMS_SQL, declare_table, parse_rows, run_in_background, to_json_lines

import fedopt

pytestmark = pytest.mark.usefixtures("working_directory")
SQL = declare_table() + TUMBLING_SUMS_SQL


@pytest.fixture
def inlet():
    return fedopt.Inlet()


def test_concurrent_pushes_lose_no_row(inlet):
    def push_rows():
        for _ in range(2_000):
            inlet.push({"n": 1})

    with inlet:
        inlet.push({"n": 0})
        result = fedopt.optimize("SELECT n FROM t", {"t": inlet}).execute()
        threads = [threading.Thread(target=push_rows) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert sum(result.to_arrow_table()["n"].to_pylist()) == 8_000
    with pytest.raises(fedopt.InputError, match="takes no more rows"):
        inlet.push({"n": 1})


def test_producer_error_fails_the_run_and_closes_no_window(inlet):
    def push_row_and_fail():
        with inlet:
            inlet.push(parse_rows("a@1=1"))
            raise KeyError

    with run_in_background(SQL, inlet) as run:
        with pytest.raises(KeyError):
            push_row_and_fail()
        with pytest.raises(fedopt.InputError, match="raised KeyError"):
            run.wait_for_end()
    assert not run.rows


def test_stop_emits_only_closed_windows(inlet):
    with run_in_background(SQL, inlet) as run:
        inlet.push(parse_rows("a@1=1 a@11=2"))
    run.wait_for_results("a@10=1")


@pytest.mark.parametrize("placement", ["spe", "db"])
@pytest.mark.parametrize("is_file", [False, True])
def test_idle_input_closes_its_last_window_by_processing_time(inlet, placement, is_file):
    path = Path("t.jsonl")
    path.touch()
    sql = declare_table(idle_timeout="100 ms", path=path, follow=True) + TUMBLING_SUMS_SQL
    rows_text = "a@1=1 a@9.4=2"
    with run_in_background(sql, None if is_file else inlet, placement=placement) as run:
        started_at = time.monotonic()
        path.write_text(to_json_lines(rows_text))
        inlet.push(parse_rows(rows_text))
        run.wait_for_results("a@10=3")
        assert time.monotonic() - started_at >= 0.6


def test_backpressure_from_a_slow_sink_does_not_count_as_idleness(inlet):
    def push_row_and_stall(batch):
        inlet.push(parse_rows("a@19.9=4"))
        time.sleep(0.3)  # The sink blocks for much longer than the idle timeout.

    sql = declare_table(idle_timeout="20 ms") + TUMBLING_SUMS_SQL
    with run_in_background(sql, inlet, sink=push_row_and_stall) as run:
        inlet.push(parse_rows("a@1=1 a@19.5=2"))
        run.wait_for_results("a@10=1 a@20=6")


def replace_names_file(name):
    """Atomically replace `names.csv` by a file that maps the key `a` to `name`."""
    temporary_path = Path("names.tmp")
    temporary_path.write_text(f"k,name\na,{name}\n")
    temporary_path.replace("names.csv")


@pytest.mark.parametrize("placement", ["spe", "db"])
def test_table_refresh_applies_to_later_rows_and_survives_a_failure(inlet, placement, caplog):
    replace_names_file("old")
    sql = f"""{declare_table()} CREATE TABLE names WITH (path = 'names.csv', refresh = '30 ms');
        SELECT epoch(window_end)::INT AS until, name AS k, sum(v)::INT AS v
        FROM TUMBLE(t, ts, INTERVAL 10 SECONDS) JOIN names USING (k) GROUP BY window_end, name"""
    with run_in_background(sql, inlet, placement=placement) as run:
        run.wait_until(lambda: run.result.stats.refreshes)
        Path("names.csv").unlink()
        run.wait_until(lambda: "A refresh failed" in caplog.text)
        inlet.push(parse_rows("a@1=1"))
        run.wait_for_input_rows(1)
        refresh_count = run.result.stats.refreshes
        replace_names_file("new")
        run.wait_until(lambda: run.result.stats.refreshes > refresh_count + 1)
        inlet.push(parse_rows("a@2=2 a@11=4"))
        run.wait_for_results("new@10=2 old@10=1")


def test_join_of_a_refreshed_table_with_retractions_is_rejected():
    replace_names_file("old")
    sql = f"""{declare_table()} CREATE TABLE names WITH (path = 'names.csv', refresh = '1 hour');
        SELECT name, n FROM (SELECT k, count(*) AS n FROM t GROUP BY k) JOIN names USING (k)"""
    with pytest.raises(fedopt.UnsupportedError, match="never retracted"):
        fedopt.optimize(sql, {"t": iter(parse_rows("a@1=1"))})


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def fetch_metrics(port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/metrics") as response:
        return response.read().decode()


def test_status_and_metrics_endpoint_describe_the_run(inlet):
    port = find_free_port()
    with run_in_background(SQL, inlet, checkpoint="state", metrics_port=port) as run:
        inlet.push(parse_rows("a@1=1 a@11=2 a@2=4"))
        run.wait_for_results("a@10=1")
        run.wait_until(lambda: run.result.stats.checkpoints > 1)
        status = run.result.status()
        metrics = fetch_metrics(port)
        with pytest.raises(fedopt.OptionError, match="Cannot serve metrics"):
            fedopt.optimize("SELECT 1").execute(metrics_port=port).run()
    input_status = status.inputs["t"]
    assert (input_status.rows, input_status.late_rows, input_status.backlog) == (3, 1, 0)
    assert input_status.watermark_lag == pytest.approx(time.time() - 11, abs=60)
    assert input_status.rate > 0
    assert status.output_rows == 1
    assert status.checkpoint_age is not None
    assert any(operator.state_bytes and operator.utilization for operator in status.operators.values())
    assert 'fedopt_input_late_rows_total{input="t"} 1.0' in metrics
    assert "fedopt_checkpoint_age_seconds" in metrics
