"""Resuming from a checkpoint after a bad row: adding `rejects`, shared operators, and the late-rows file."""

import json
import shutil
import stat
from pathlib import Path

import pyarrow as pa
import pytest
from support.datasets import make_timestamps
from support.live_runs import run_in_background
from support.oracle import REPOSITORY_ROOT
from support.rejected_rows import read_rejects

import fedopt
from fedopt.checkpoints.storage import CheckpointStorage
from fedopt.connectors import dead_letter
from fedopt.runtime.sources import rejected_rows

FIXTURE_DIRECTORY = REPOSITORY_ROOT / "tests" / "compatibility" / "checkpoints" / "bad_rows"
WINDOWS = "TUMBLE(t, ts, INTERVAL 10 SECONDS)"
COUNT_ERRORS_SQL = (
    f"SELECT count(*) AS n, count(*) FILTER (status::INT >= 500) AS e FROM {WINDOWS} GROUP BY window_end"
)
COUNT_ROWS_SQL = f"SELECT count(*) AS n FROM {WINDOWS} GROUP BY window_end"


def declare_table(**options):
    option_list = ", ".join(f"{key} = '{value}'" for key, value in options.items())
    columns = "ts TIMESTAMP, status VARCHAR, WATERMARK FOR ts AS ts"
    with_clause = f" WITH ({option_list})" if options else ""
    return f"CREATE TABLE t ({columns}){with_clause};"


def create_rows(status_by_second):
    return pa.table(
        {"ts": make_timestamps(list(status_by_second)), "status": list(status_by_second.values())}
    )


def append_lines(path, status_by_second):
    with path.open("a") as file:
        file.writelines(
            json.dumps(row, default=str) + "\n" for row in create_rows(status_by_second).to_pylist()
        )


def run_query(sql, status_by_second, placement="auto", **options):
    plan = fedopt.optimize(sql, {"t": create_rows(status_by_second)}, placement=placement)
    return plan.execute(checkpoint="state", **options).to_arrow_table().to_pylist()


@pytest.mark.parametrize("placement", ["spe", "db"])
def test_followed_file_resumes_past_a_bad_line(placement, working_directory):
    log = working_directory / "log.jsonl"
    append_lines(log, {1: "500", 2: "200"})
    strict_sql = declare_table(path=log.name, follow="true") + COUNT_ERRORS_SQL
    with run_in_background(strict_sql, placement=placement, checkpoint="state") as run:
        run.wait_for_input_rows(2)
    append_lines(log, {3: "-", 4: "503", 11: "200"})
    with (
        pytest.raises(fedopt.InputError, match=r"log\.jsonl, line 3: cannot compute CAST\(status AS INT\)"),
        run_in_background(strict_sql, placement=placement, checkpoint="state") as run,
    ):
        run.wait_for_end()
    lenient_sql = declare_table(path=log.name, follow="true", rejects="r") + COUNT_ERRORS_SQL
    with run_in_background(lenient_sql, checkpoint="state") as run:
        run.wait_until(lambda: run.rows)
    assert run.rows == [{"n": 3, "e": 2}]
    (entry,) = read_rejects("r")
    assert (entry["place"], json.loads(entry["text"])["status"]) == ("log.jsonl, line 3", "-")


@pytest.mark.parametrize("version", [1, 2])
def test_bad_row_buffered_in_a_released_checkpoint_is_rejected(version, working_directory):
    """In each fixture, a DuckDB operator of `COUNT_ERRORS_SQL` buffers the rows {1: "500", 2: "-"}."""
    fixture_path = FIXTURE_DIRECTORY / f"format-{version}.zip"
    checkpoint_path = working_directory / "state" / "fedopt-checkpoint.zip"
    checkpoint_path.parent.mkdir()
    shutil.copy(fixture_path, checkpoint_path)
    later_rows = {3: "-", 4: "200", 11: "200"}
    with pytest.raises(fedopt.ExecutionError, match=r"CAST\(status AS INT\).*rejects"):
        run_query(declare_table() + COUNT_ERRORS_SQL, {4: "200", 11: "200"})
    shutil.copy(fixture_path, checkpoint_path)
    assert run_query(declare_table(rejects="r") + COUNT_ERRORS_SQL, later_rows) == [
        {"n": 2, "e": 1},
        {"n": 1, "e": 0},
    ]
    assert [(entry["row"]["status"], entry["place"].endswith("state")) for entry in read_rejects("r")] == [
        ("-", True),
        ("-", False),
    ]


@pytest.mark.parametrize("placement", ["spe", "db"])
def test_bad_row_in_join_state_is_rejected(placement, working_directory):
    query = """SELECT b.status::INT AS s FROM t a JOIN t b
        ON b.ts BETWEEN a.ts - INTERVAL 5 SECONDS AND a.ts - INTERVAL 1 SECOND"""
    assert run_query(declare_table() + query, {1: "-"}, placement, keep_open=True) == []
    sql = declare_table(rejects="r") + query
    assert run_query(sql, {1.5: "7"}, keep_open=True) == []
    assert run_query(sql, {3: "8"}) == [{"s": 7}]
    assert [entry["row"]["status"] for entry in read_rejects("r")] == ["-"]


@pytest.mark.parametrize(
    ("join_type", "options", "expected"),
    [
        ("LEFT", {"placement": "spe"}, [None, "5"]),
        ("LEFT", {"placement": "db"}, [None, "5"]),
        ("INNER", {"routing": "naive"}, ["5"]),
    ],
)
def test_restored_row_on_which_the_join_condition_fails_is_rejected(
    join_type, options, expected, working_directory
):
    query = f"""SELECT b.status FROM (FROM t WHERE ts >= '1970-01-01 00:01:00') a
        {join_type} JOIN (FROM t WHERE ts < '1970-01-01 00:01:00') b
        ON second(a.ts) = second(b.ts) AND b.status::INT + length(a.status) > 0"""

    def run_join(declaration, status_by_second):
        plan = fedopt.optimize(declaration + query, {"t": create_rows(status_by_second)}, **options)
        return plan.execute(checkpoint="state", keep_open=True).to_arrow_table()["status"].to_pylist()

    assert run_join(declare_table(), {1: "-", 2: "5"}) == []
    assert sorted(run_join(declare_table(rejects="r"), {61: "a", 62: "a"}), key=bool) == expected
    assert [entry["row"]["status"] for entry in read_rejects("r")] == ["-"]


def run_queries(declaration, queries, status_by_second, **options):
    """Return the rows of each query, and the error of each that has failed."""
    runtime = fedopt.Runtime({"t": create_rows(status_by_second)}, **options)
    results = {name: [] for name in queries}
    handles = {
        name: runtime.add(declaration + query, name=name, sink=results[name].append)
        for name, query in queries.items()
    }
    try:
        runtime.run()
    except fedopt.Error:
        assert any(handle.error for handle in handles.values())
    rows = {name: [] for name in queries}
    for name, batches in results.items():
        for batch in batches:
            rows[name] += batch.to_pylist()
    return rows, {name: handle.error for name, handle in handles.items() if handle.error}


QUERIES = {
    "errors": f"SELECT count(*) AS n, max(status::INT) AS e FROM {WINDOWS} GROUP BY window_end",
    "rows": f"SELECT count(status) AS n FROM {WINDOWS} GROUP BY window_end",
}


def test_row_is_rejected_only_for_the_query_that_fails_on_it(working_directory):
    rows, errors = run_queries(declare_table(rejects="r"), QUERIES, {1: "500", 2: "-", 3: "200"})
    assert (rows, errors) == ({"errors": [{"n": 2, "e": 500}], "rows": [{"n": 3}]}, {})
    assert [entry["queries"] for entry in read_rejects("r")] == [["errors"]]


def test_bad_row_stops_only_the_query_that_fails_on_it():
    rows, errors = run_queries(declare_table(), QUERIES, {1: "500", 2: "-", 3: "200"})
    assert rows["rows"] == [{"n": 3}]
    assert list(errors) == ["errors"]
    assert "row 2: cannot compute CAST(status AS INT)" in str(errors["errors"])


@pytest.mark.parametrize("placement", ["spe", "db"])
def test_queries_that_share_stored_operators_are_separated(placement, working_directory):
    counts = f"(SELECT window_end, count(status) AS n FROM {WINDOWS} GROUP BY window_end)"
    queries = {
        "rows": f"SELECT n FROM {counts}",
        "errors": f"""SELECT n, e FROM {counts}
            JOIN (SELECT window_end, max(status::INT) AS e FROM {WINDOWS} GROUP BY window_end)
            USING (window_end)""",
    }
    options = {"checkpoint": "state", "placement": placement}
    run_queries(declare_table(), queries, {1: "500"}, keep_open=True, **options)
    lenient_declaration = declare_table(rejects="r")
    run_queries(lenient_declaration, queries, {2: "-", 3: "200"}, keep_open=True, **options)
    rows, errors = run_queries(lenient_declaration, queries, {4: "-", 5: "501"}, **options)
    assert (rows, errors) == ({"rows": [{"n": 5}], "errors": [{"n": 3, "e": 501}]}, {})
    assert [entry["queries"] for entry in read_rejects("r")] == [["errors"], ["errors"]]


def test_late_rows_are_kept_in_the_checkpoint_directory(working_directory, caplog):
    path = working_directory / "state" / "late-rows.jsonl"
    sql = declare_table() + COUNT_ROWS_SQL
    run_query(sql, {21: "a"}, as_live=True, keep_open=True)
    assert not path.exists()
    assert run_query(sql, {2: "late", 22: "b"}, as_live=True) == [{"n": 2}]
    (entry,) = read_rejects(path)
    assert (entry["kind"], entry["row"]["status"]) == ("late", "late")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert f"Such rows go to {path}" in caplog.text
    assert f"They are in {path}" in caplog.text


def test_late_rows_file_stops_at_its_limit(working_directory, caplog, monkeypatch):
    monkeypatch.setattr(rejected_rows, "MAX_LATE_ROWS_BYTES", 1_000)
    rows = create_rows({100: "a"} | dict.fromkeys(range(30), "late"))
    result = fedopt.optimize(declare_table() + COUNT_ROWS_SQL, {"t": rows}, batch_rows=3).execute(
        checkpoint="state", as_live=True
    )
    assert result.to_arrow_table().to_pylist() == [{"n": 1}]
    path = working_directory / "state" / "late-rows.jsonl"
    assert 0 < len(read_rejects(path)) < result.stats.late_rows == 30
    assert path.stat().st_size <= 1_000
    assert caplog.text.count("has reached its limit of 1,000 bytes") == 1


def test_rejects_are_private_and_durable_before_the_checkpoint(working_directory, monkeypatch):
    synced_sizes = [0]
    unsynced_sizes = []
    save_checkpoint = CheckpointStorage.save

    def record_save(storage, checkpoint):
        unsynced_sizes.append(Path("r").stat().st_size - synced_sizes[-1])
        save_checkpoint(storage, checkpoint)

    monkeypatch.setattr(dead_letter, "sync_file", lambda file: synced_sizes.append(file.tell()))
    monkeypatch.setattr(CheckpointStorage, "save", record_save)
    append_lines(working_directory / "log.jsonl", {1: "-", 2: "200"})
    sql = declare_table(path="log.jsonl", follow="true", rejects="r") + COUNT_ERRORS_SQL
    with run_in_background(sql, checkpoint="state") as run:
        run.wait_for_input_rows(2)
    assert synced_sizes[-1] > 0
    assert set(unsynced_sizes) == {0}
    assert stat.S_IMODE(Path("r").stat().st_mode) == 0o600
