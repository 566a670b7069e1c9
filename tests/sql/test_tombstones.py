"""A tombstone deletes its key, whatever its other columns hold."""

import json

import pytest
from support.changelogs import sum_changes

import fedopt

pytestmark = pytest.mark.usefixtures("working_directory")
BOUNDED_AND_UNBOUNDED = pytest.mark.parametrize("make_input", [list, iter])
COMPUTED_FLAG = "op TEXT, _deleted AS op = 'd'"


def run_upserts(columns, rows, options=""):
    sql = f"CREATE TABLE t ({columns}) WITH (changelog = 'upsert'{options}); FROM t"
    return sum_changes(fedopt.optimize(sql, {"t": rows}).execute())


@BOUNDED_AND_UNBOUNDED
@pytest.mark.parametrize(
    ("flag_columns", "insertion", "deletion"),
    [
        ("_Deleted BOOLEAN", {"_Deleted": False}, {"_Deleted": True}),
        ("_deleted TEXT", {"_deleted": "false"}, {"_deleted": "true"}),
        ("_diff INT", {"_diff": 1}, {"_diff": -1}),
        (COMPUTED_FLAG, {"op": "c"}, {"op": "d"}),
        ("op TEXT, _diff AS if(op = 'd', -1, 1)", {"op": "c"}, {"op": "d"}),
    ],
)
def test_tombstone_is_exempt_from_not_null(make_input, flag_columns, insertion, deletion):
    rows = [{"k": 1, "v": 1, **insertion}, {"k": 2, "v": 2, **insertion}, {"k": 1, **deletion}]
    assert run_upserts(f"k INT PRIMARY KEY, v INT NOT NULL, {flag_columns}", make_input(rows)) == [(2, 2)]


@BOUNDED_AND_UNBOUNDED
def test_not_null_applies_to_other_rows_under_a_computed_flag(make_input, working_directory):
    columns = f"k INT PRIMARY KEY, v INT NOT NULL, {COMPUTED_FLAG}"
    rows = [{"k": 1, "v": 1, "op": "c"}, {"k": 1, "op": "u"}]
    with pytest.raises(fedopt.InputError, match="row 2: Column v is declared NOT NULL") as error_info:
        run_upserts(columns, make_input(rows))
    assert "TRY" not in str(error_info.value)
    assert run_upserts(columns, make_input(rows), ", rejects = 'bad.jsonl'") == [(1, 1)]
    rejected_record = json.loads((working_directory / "bad.jsonl").read_text())
    assert rejected_record["reason"].startswith("Column v is declared NOT NULL")


def test_tombstone_is_not_exempt_from_not_null_on_its_key():
    with pytest.raises(fedopt.InputError, match="row 2, column k: the value is NULL"):
        run_upserts("k INT NOT NULL PRIMARY KEY", [{"k": 1}, {"_deleted": True}])


@pytest.mark.parametrize(("flag_type", "flag"), [("BOOLEAN", True), ("TEXT", "yes")])
def test_deleted_is_an_ordinary_column_without_upserts(flag_type, flag):
    sql = f"CREATE TABLE t (v INT NOT NULL, _deleted {flag_type}); FROM t"
    with pytest.raises(fedopt.InputError, match="row 2, column v: the value is NULL"):
        fedopt.optimize(sql, {"t": [{"v": 1}, {"_deleted": flag}]}).execute().run()


@BOUNDED_AND_UNBOUNDED
@pytest.mark.parametrize("options", ["", ", rejects = 'bad.jsonl'"])
def test_computed_columns_are_not_evaluated_on_a_tombstone(make_input, options):
    rows = [{"id": "1", "v": "1"}, {"id": "2", "v": "2"}, {"id": "1", "v": "", "_deleted": True}]
    columns = "id TEXT, v TEXT, n AS v::INT, k AS id::INT, PRIMARY KEY (k)"
    assert run_upserts(columns, make_input(rows), options) == [("2", "2", 2, 2)]


def test_event_time_does_not_reorder_files_of_upserts(working_directory):
    (working_directory / "rates").mkdir()
    (working_directory / "rates/1.csv").write_text("k,rate,ts\n1,10,2026-01-01 00:05:00\n")
    (working_directory / "rates/2.csv").write_text("k,rate,ts\n1,20,2026-01-01 00:00:00\n")
    sql = """
    CREATE TABLE rates (k INT PRIMARY KEY, WATERMARK FOR ts AS ts)
    WITH (path = 'rates', changelog = 'upsert');
    SELECT latest.rate, version.rate AS version_rate
    FROM rates latest JOIN rates FOR SYSTEM_TIME AS OF latest.ts version USING (k)"""
    assert sum_changes(fedopt.optimize(sql).execute()) == [(20, 20)]
