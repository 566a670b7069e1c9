"""Writing to a DuckDB file that another thread, connection or process has locked."""

import contextlib
import subprocess
import sys
import threading

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.datasets import make_timestamps
from support.live_runs import BackgroundRun, wait_until

import fedopt
from fedopt.connectors.duckdb_table import locks
from fedopt.connectors.duckdb_table.database import Database

pytestmark = pytest.mark.usefixtures("working_directory")

READER_SCRIPT = """
import duckdb, sys
connection = duckdb.connect("db.duckdb", read_only=True)
print("locked", flush=True)
sys.stdin.read()
"""
COUNTING_SCRIPT = """
import duckdb, sys
connection = duckdb.connect("db.duckdb")
print(*connection.sql("SELECT count(*) FROM o").fetchall()[0], flush=True)
sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def warn_at_first_retry(monkeypatch):
    monkeypatch.setattr(locks, "_FIRST_WARNING_SECONDS", 0)


@contextlib.contextmanager
def lock_in_other_process():
    command = [sys.executable, "-c", READER_SCRIPT]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "locked\n"
        yield


def start_insert(inlet, **options):
    """Return the run once it has committed the row 1, and so has released the file."""
    inlet.push({"n": 1})
    plan = fedopt.optimize("CREATE TABLE t (n INT); INSERT INTO o FROM t", {"t": inlet}, database="db.duckdb")
    run = BackgroundRun(plan.execute(**options))
    run.wait_until(lambda: run.rows and fetch_values() == [1])
    return run


def fetch_values():
    with Database("db.duckdb").connect(fedopt.InputError, "read") as connection:
        return [value for (value,) in connection.sql("FROM o ORDER BY n").fetchall()]


def test_writer_waits_for_a_refresh_on_another_thread():
    duckdb.connect("db.duckdb").close()
    plan = fedopt.optimize("INSERT INTO o SELECT 1 AS n", database="db.duckdb")
    with Database("./db.duckdb").connect(fedopt.InputError, "read"):
        run = BackgroundRun(plan.execute())
        run.thread.join(0.3)  # A blocked writer has no event to wait for, so this join must time out.
        assert run.thread.is_alive()
    run.wait_for_end()
    assert fetch_values() == [1]


def test_commit_waits_for_a_reader_in_the_same_process(caplog):
    inlet = fedopt.Inlet()
    run = start_insert(inlet)
    with duckdb.connect("db.duckdb", read_only=True), inlet:
        inlet.push({"n": 2})
        run.wait_until(lambda: "Waiting for another connection of this process" in caplog.text)
    run.wait_for_end()
    assert fetch_values() == [1, 2]


def test_other_process_reads_during_a_run_and_delays_the_last_commit(caplog):
    sql = """CREATE TABLE clicks (WATERMARK FOR ts AS ts);
             INSERT INTO o SELECT sum(ms) AS n FROM TUMBLE(clicks, ts, '10s') GROUP BY window_end, page"""
    inlet = fedopt.Inlet()
    inlet.push(pa.table({"ts": make_timestamps([1, 2, 11]), "page": [1, 2, 1], "ms": [10, 20, 40]}))
    run = BackgroundRun(fedopt.optimize(sql, {"clicks": inlet}, database="db.duckdb").execute())
    with inlet:
        run.wait_until(lambda: run.rows and fetch_values() == [10, 20])
        command = [sys.executable, "-c", COUNTING_SCRIPT]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout.readline() == "2\n"
            inlet.close()
            run.wait_until(lambda: "Waiting for another process" in caplog.text)
    run.wait_for_end()
    assert fetch_values() == [10, 20, 40]


def test_bounded_run_times_out(monkeypatch):
    monkeypatch.setattr(locks, "LOCK_TIMEOUT_SECONDS", 0.05)
    duckdb.connect("db.duckdb").close()
    with lock_in_other_process(), pytest.raises(fedopt.OutputError, match="another process has had the file"):
        fedopt.optimize("INSERT INTO o SELECT 1", database="db.duckdb").execute().run()


@pytest.mark.parametrize("checkpoint", [None, "state"])
def test_stop_interrupts_the_lock_wait_and_loses_no_row(working_directory, monkeypatch, caplog, checkpoint):
    monkeypatch.setattr(locks, "STOP_GRACE_SECONDS", 0)
    inlet = fedopt.Inlet()
    run = start_insert(inlet, checkpoint=checkpoint)
    with lock_in_other_process():
        inlet.push({"n": 2})
        run.wait_until(lambda: "Waiting for another process" in caplog.text)
        run.result.stop()
        with pytest.raises(fedopt.OutputError, match="the run was stopped") as error_info:
            run.wait_for_end()
    if checkpoint:
        sql = "CREATE TABLE t (n INT); INSERT INTO o FROM t"
        fedopt.optimize(sql, {"t": iter([])}, database="db.duckdb").execute(checkpoint=checkpoint).run()
        assert fetch_values() == [1, 2]
    else:
        (path,) = working_directory.glob("db.duckdb.uncommitted-*.parquet")
        assert path.name in str(error_info.value)
        assert (fetch_values(), pq.read_table(path).to_pydict()) == ([1], {"n": [2]})


def test_runtime_stops_while_it_waits(monkeypatch, caplog):
    monkeypatch.setattr(locks, "STOP_GRACE_SECONDS", 0)
    duckdb.connect("db.duckdb").close()
    runtime = fedopt.Runtime(database="db.duckdb")
    query = runtime.add("INSERT INTO o SELECT 1")
    with lock_in_other_process():
        thread = threading.Thread(target=runtime.run)
        thread.start()
        wait_until(lambda: "Waiting for another process" in caplog.text)
        runtime.stop()
        thread.join()
    assert "the run was stopped" in str(query.error)


def test_any_insert_of_a_script_may_create_the_database():
    declarations = "CREATE TABLE a WITH (path = 'a.csv'); INSERT INTO a SELECT 1 AS n;"
    runtime = fedopt.Runtime(database="db.duckdb")
    runtime.add_script(declarations)
    with pytest.raises(fedopt.InputError, match="There is no database"):
        runtime.run()
    runtime.add("INSERT INTO o SELECT 2 AS n")
    runtime.run()
    assert fetch_values() == [2]
