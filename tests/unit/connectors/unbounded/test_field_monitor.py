"""Fields of an unbounded input that are new, misspelled or untyped when the query is planned."""

import json
import os
import sys
import threading

import pyarrow as pa
import pytest
from support.sources import open_test_source, read_all

import fedopt
from fedopt.connectors import open_source
from fedopt.connectors.scan import ScanRequest
from fedopt.connectors.source_batch import SourceBatch
from fedopt.connectors.unbounded.field_monitor import is_misspelling
from fedopt.sql.tokens import TokenStream
from fedopt.sql.usage import find_column_usage


def fetch_rows(plan):
    return [row for batch in plan.execute() for row in batch.to_pylist()]


@pytest.fixture(params=["dicts", "arrow", "json"])
def input_type(request):
    return request.param


@pytest.fixture
def run_query(input_type, monkeypatch):
    """Return a function that plans `sql` on the first record alone, and then runs it on all `records`."""

    def plan_and_run(sql, records):
        if input_type == "json":
            read_descriptor, write_descriptor = os.pipe()
            with os.fdopen(read_descriptor) as reader, os.fdopen(write_descriptor, "w") as writer:
                monkeypatch.setattr(sys, "stdin", reader)
                print(json.dumps(records[0]), file=writer, flush=True)
                plan = fedopt.optimize(sql, {"t": "-"})
                writer.writelines(json.dumps(record) + "\n" for record in records[1:])
                writer.close()
                return fetch_rows(plan)
        is_planned = threading.Event()

        def generate_items():
            for record in records:
                yield record if input_type == "dicts" else pa.Table.from_pylist([record])
                assert is_planned.wait(60)

        try:
            plan = fedopt.optimize(sql, {"t": generate_items()})
        finally:
            is_planned.set()
        return fetch_rows(plan)

    return plan_and_run


NEW_FIELD_RECORDS = [{"status": 200}, {"status": 201, "error_code": None}, {"status": 500, "error_code": 7}]
NEW_MEMBER_RECORDS = [{"p": {"a": [{"x": 1}]}}, {"p": {"a": [{"x": 2}, {"x": 3, "y": 4}]}}]


@pytest.mark.parametrize("sql", ["SELECT * FROM t", "FROM t WHERE status > 0"])
def test_new_field_under_a_star_is_a_bad_row(run_query, sql):
    with pytest.raises(fedopt.InputError, match=r"(row|line) 3: the field error_code was not in the first"):
        run_query(sql, NEW_FIELD_RECORDS)


def test_key_in_another_case_is_a_new_field_beside_the_exact_one(run_query):
    with pytest.raises(fedopt.InputError, match=r"(row|line) 3: the field T was not"):
        run_query("FROM t", [{"t": 1}, {"T": 2}, {"t": 3, "T": 4}])


def test_row_with_a_new_field_is_written_to_rejects(run_query, tmp_path):
    rejects_path = tmp_path / "rejects.jsonl"
    rows = run_query(
        f"CREATE TABLE t WITH (rejects = '{rejects_path}'); FROM t", [*NEW_FIELD_RECORDS, {"status": 204}]
    )
    assert [row["status"] for row in rows] == [200, 201, 204]
    assert "the field error_code" in rejects_path.read_text()


@pytest.mark.parametrize("sql", ["SELECT status FROM t", "CREATE TABLE t (status BIGINT); SELECT * FROM t"])
def test_named_columns_ignore_a_new_field(run_query, sql):
    assert [row["status"] for row in run_query(sql, NEW_FIELD_RECORDS)] == [200, 201, 500]


@pytest.mark.parametrize("sql", ["SELECT p FROM t", "SELECT p.a FROM t", "SELECT p.* FROM t"])
def test_new_struct_member_is_a_bad_row(run_query, sql):
    with pytest.raises(fedopt.InputError, match=r"(row|line) 2, column p: the member p\.a\.y was not"):
        run_query(sql, NEW_MEMBER_RECORDS)


def test_named_member_ignores_a_new_member(run_query):
    records = [{"after": {"id": 1}}, {"after": {"id": 2, "email": "x"}}]
    assert run_query("SELECT after.id FROM t WHERE after IS NOT NULL", records) == [{"id": 1}, {"id": 2}]


def test_misspelled_column_is_an_error(run_query):
    with pytest.raises(fedopt.InputError, match=r"stauts.*Did you mean status\?"):
        run_query("CREATE TABLE t (stauts INT); SELECT stauts FROM t", NEW_FIELD_RECORDS)


def test_misspelled_column_is_an_error_if_planning_saw_no_row(tmp_path):
    inlet = fedopt.Inlet()
    sql = f"CREATE TABLE t (user_id INT) WITH (rejects = '{tmp_path}/rejects.jsonl'); FROM t"
    plan = fedopt.optimize(sql, {"t": inlet})
    with inlet:
        inlet.push({"userId": 1})
    with pytest.raises(fedopt.InputError, match=r"column user_id: .* Did you mean userId\?"):
        fetch_rows(plan)


def test_similar_field_that_the_query_references_is_not_a_misspelling():
    inlet = fedopt.Inlet()
    inlet.push({"errors": 0})
    plan = fedopt.optimize("CREATE TABLE t (error TEXT); SELECT error, errors FROM t", {"t": inlet})
    inlet.close()
    assert fetch_rows(plan) == [{"error": None, "errors": 0}]


def test_sparse_column_is_null_until_it_occurs(run_query, input_type, caplog):
    if input_type == "arrow":
        pytest.skip("An Arrow schema lists every column.")
    sql = "CREATE TABLE t (error_code INT, user_ip TEXT); SELECT error_code, user_ip FROM t"
    rows = run_query(sql, [{"user_id": 1}, {"user_id": 2, "error_code": 7}])
    assert [row["error_code"] for row in rows] == [None, 7]
    assert "has the declared column user_ip" in caplog.text
    assert "error_code" not in caplog.text


def test_member_of_a_null_column_requires_a_declared_type(run_query):
    with pytest.raises(fedopt.SqlError, match=r"Declare the type of before .*: before STRUCT\(id BIGINT\)"):
        run_query("SELECT before.id FROM t", [{"before": None, "after": {"id": 1}}])


def test_outlier_in_the_first_row_does_not_make_numbers_text(run_query, input_type):
    if input_type == "arrow":
        pytest.skip("An Arrow schema states the type.")
    with pytest.raises(fedopt.InputError, match=r"column v: .* taken for VARCHAR, but it holds BIGINT"):
        run_query("SELECT max(v) FROM t", [{"v": "error"}, {"v": 9}, {"v": 10}])


@pytest.mark.parametrize(
    ("name", "key", "expected"),
    [
        ("temprature", "temperature", True),
        ("user_di", "user_id", True),
        ("event_time", "eventTime", True),
        ("ammount", "amount", True),
        ("user_ip", "user_id", False),
        ("latemcy", "latency", True),
        ("data", "date", False),
        ("stage", "state", False),
        ("address2", "address1", False),
        ("accel", "accel_x", False),
        ("min_latency", "max_latency", False),
    ],
)
def test_misspelling_is_distinguished_from_a_similar_name(name, key, expected):
    assert is_misspelling(name, key) == expected


def test_new_field_is_a_bad_row_for_a_plan_that_did_not_know_it():
    """As after a restart, when the first rows have the field and the stored plan does not."""
    source = open_test_source(iter(NEW_FIELD_RECORDS))
    source.add_usage(find_column_usage(TokenStream("FROM t")))
    source.set_planned_schema(pa.schema({"status": pa.int64()}), pa.schema([]))
    with pytest.raises(fedopt.InputError, match="row 3: the field error_code"):
        read_all(source, ["status"])


def test_new_field_on_a_shared_source_affects_only_the_query_with_a_star():
    inlet = fedopt.Inlet()
    inlet.push({"a": 1, "b": 2})
    source = open_source("t", inlet, pa.schema([]), {}, is_shared=True)
    source.add_usage(find_column_usage(TokenStream("FROM t")))
    with inlet:
        inlet.push({"a": 3, "c": 4})
    source_batches = source.scan(ScanRequest(["a", "b"], 10))
    merged_batch = SourceBatch.concat([batch for batch in source_batches if batch.num_rows])
    assert list(merged_batch.select_errors(["a", "b"])) == [1]
    assert list(merged_batch.select_errors(["a"])) == []
