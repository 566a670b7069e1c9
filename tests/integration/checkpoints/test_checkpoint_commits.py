"""A sink's output is committed with the checkpoint: failures around a commit lose and duplicate no row."""

import errno
import os
import zipfile
from pathlib import Path

import duckdb
import pytest
from support.checkpoint_runs import (
    DECLARED_SUMS_SQL,
    KEEP_OPEN_OPTIONS,
    append_rows,
    build_tailing_query,
    read_results,
)
from support.live_runs import (
    TUMBLING_SUMS_SQL,
    declare_table,
    format_results,
    parse_rows,
    run_and_format,
    run_in_background,
)

import fedopt
from fedopt.runtime import checkpoint_coordinator
from fedopt.runtime.checkpoint_coordinator import DurableCheckpointCoordinator
from fedopt.sinks.database import DuckDBTableSink

pytestmark = pytest.mark.usefixtures("working_directory")
INSERT_SUMS_SQL = f"INSERT INTO o {TUMBLING_SUMS_SQL}"


@pytest.fixture
def frequent_checkpoints(monkeypatch):
    monkeypatch.setattr(checkpoint_coordinator, "MIN_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(checkpoint_coordinator, "MAX_TIME_FRACTION", 1)


def run_insert(insert_sql, rows_text, database):
    """Run `insert_sql` over the unbounded rows of `rows_text`, leaving open windows in the checkpoint."""
    inputs = {"t": iter(parse_rows(rows_text))}
    fedopt.optimize(declare_table() + insert_sql, inputs, database=database).execute(
        **KEEP_OPEN_OPTIONS
    ).run()


def test_full_disk_preserves_the_previous_checkpoint(monkeypatch):
    def raise_disk_full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    append_rows("in/1.jsonl", "a@1=1 a@11=2")
    run_and_format(DECLARED_SUMS_SQL, "in", sink="out.csv", **KEEP_OPEN_OPTIONS)
    append_rows("in/2.jsonl", "a@12=4 a@21=8")
    with monkeypatch.context() as patch:
        patch.setattr(zipfile.ZipFile, "writestr", raise_disk_full)
        with pytest.raises(fedopt.CheckpointError, match="No space left on device"):
            run_and_format(DECLARED_SUMS_SQL, "in", sink="out.csv", **KEEP_OPEN_OPTIONS)
    run_and_format(DECLARED_SUMS_SQL, "in", sink="out.csv", checkpoint="state")
    assert read_results("out.csv") == "a@10=1 a@20=6 a@30=8"


@pytest.mark.usefixtures("frequent_checkpoints")
@pytest.mark.parametrize("failure_point", ["before_save", "after_save"])
@pytest.mark.parametrize("sink", ["out.csv", "out.jsonl.gz", "out/", "database"])
def test_failure_around_a_commit_gives_exactly_once_output(sink, failure_point, monkeypatch):
    is_database_sink = sink == "database"
    sql = build_tailing_query("t.jsonl", INSERT_SUMS_SQL if is_database_sink else TUMBLING_SUMS_SQL)
    save = DurableCheckpointCoordinator.save

    def run_until_first_batch():
        plan = fedopt.optimize(sql, database="o.duckdb" if is_database_sink else None)
        result = plan.execute(checkpoint="state", sink=None if is_database_sink else sink)
        for _ in result:
            result.stop()

    def fail_once_there_is_output(coordinator, executions):
        has_output = executions[0].stats.output_rows > 0
        if not has_output or failure_point == "after_save":
            save(coordinator, executions)
        if has_output:
            raise InterruptedError

    append_rows("t.jsonl", "a@1=1 a@11=2 a@21=4")
    with monkeypatch.context() as patch:
        patch.setattr(DurableCheckpointCoordinator, "save", fail_once_there_is_output)
        with pytest.raises(InterruptedError):
            run_until_first_batch()
    append_rows("t.jsonl", "a@31=8")
    run_until_first_batch()

    expected = "a@10=1 a@20=2 a@30=4"
    if is_database_sink:
        with duckdb.connect("o.duckdb") as connection:
            assert format_results(connection.table("o").to_arrow_table().to_pylist()) == expected
    else:
        assert read_results("out/*.parquet" if sink == "out/" else sink) == expected


def test_transaction_committed_before_a_crash_is_not_repeated(monkeypatch):
    publish = DuckDBTableSink.publish

    def publish_and_fail(*arguments):
        publish(*arguments)
        raise ZeroDivisionError

    with monkeypatch.context() as patch:
        patch.setattr(DuckDBTableSink, "publish", publish_and_fail)
        with pytest.raises(ZeroDivisionError):
            run_insert(INSERT_SUMS_SQL, "a@1=1 a@11=2", "o.duckdb")
    run_insert(INSERT_SUMS_SQL, "a@21=4", "o.duckdb")
    with duckdb.connect("o.duckdb") as connection:
        assert connection.sql("SELECT v FROM o ORDER BY v").fetchall() == [(1,), (2,)]

    Path("o.duckdb").unlink()
    with pytest.raises(fedopt.CheckpointError, match="One of the two was replaced"):
        run_insert(INSERT_SUMS_SQL, "a@31=8", "o.duckdb")


def test_rows_are_redelivered_after_a_callback_error():
    append_rows("t.jsonl", "a@1=1 a@11=2 a@21=4")
    sql = build_tailing_query("t.jsonl")
    with pytest.raises(ZeroDivisionError):
        run_and_format(sql, checkpoint="state", sink=lambda batch: 1 / 0)
    with run_in_background(sql, checkpoint="state") as run:
        run.wait_for_results("a@10=1 a@20=2")


def test_different_sink_or_modified_output_file_is_rejected():
    append_rows("t.jsonl", "a@1=1 a@11=2")
    sql = build_tailing_query("t.jsonl")
    with run_in_background(sql, checkpoint="state", sink="out.csv") as run:
        run.wait_for_results("a@10=1")
    for sink in (None, "other.csv"):
        with pytest.raises(fedopt.CheckpointError, match=r"writes to \.\./out\.csv"):
            run_and_format(sql, checkpoint="state", sink=sink)
    Path("out.csv").write_text("until,k,v\n10,a,7\n")
    with pytest.raises(fedopt.OutputError, match="not as the checkpoint left it"):
        run_and_format(sql, checkpoint="state", sink="out.csv")


def test_rows_appended_by_another_writer_are_never_truncated():
    sql = f"{declare_table()} CREATE TABLE o WITH (path = 'o.csv'); {INSERT_SUMS_SQL}"
    run_and_format(sql, iter(parse_rows("a@1=1 a@11=2")), **KEEP_OPEN_OPTIONS)
    inlet = fedopt.Inlet()
    with run_in_background(sql, inlet) as run:
        inlet.push(parse_rows("b@1=1 b@11=2"))
        run.wait_for_results("b@10=1")
        run_and_format(sql, parse_rows("c@1=1"))
        inlet.push(parse_rows("b@21=4"))
        with pytest.raises(fedopt.OutputError, match="Another program has changed"):
            run.wait_for_end()
    with pytest.raises(fedopt.OutputError, match="not as the checkpoint left it"):
        run_and_format(sql, iter(parse_rows("a@21=4")), **KEEP_OPEN_OPTIONS)
    assert read_results("o.csv") == "a@10=1 b@10=1 c@10=1"


def test_emptying_the_write_ahead_file_discards_rows_that_violate_a_constraint():
    insert_sql = "INSERT INTO o SELECT v FROM t"
    with duckdb.connect() as connection:
        connection.execute("CREATE TABLE o (v INT CHECK (v < 5))")
        for rows_text in ("a@1=9", "a@2=1"):
            with pytest.raises(fedopt.OutputError, match="empty that file"):
                run_insert(insert_sql, rows_text, connection)
        (write_ahead_path,) = Path("state").glob("fedopt-rows-*")
        write_ahead_path.write_bytes(b"")
        run_insert(insert_sql, "a@3=2", connection)
        assert connection.table("o").fetchall() == [(2,)]
