"""INSERT INTO a table with `changelog = 'upsert'`."""

import json
from collections import Counter

import duckdb
import pyarrow.parquet as pq
import pytest
from support.changelogs import sum_changes
from support.upserts import UPSERT_TABLE, apply_upserts, generate_upserts

import fedopt


@pytest.mark.parametrize("path", ["out.jsonl", "out.csv", "out/"])
def test_upsert_sink_reads_back_as_the_result(working_directory, path):
    records = generate_upserts(seed=4)
    sink = f"CREATE TABLE o (v INT PRIMARY KEY, n BIGINT) WITH (path = '{path}', changelog = 'upsert');"
    query = "SELECT v, count(*) FROM t WHERE v IS NOT NULL GROUP BY v"
    sql = f"{UPSERT_TABLE} {sink} INSERT INTO o {query}"
    fedopt.optimize(sql, {"t": iter(records)}, batch_rows=3).execute().run()
    expected = Counter(value for _, value in apply_upserts(records) if value is not None)
    assert sum_changes(fedopt.optimize(sink + "FROM o").execute()) == sorted(expected.items())


def test_upsert_sink_writes_one_record_per_changed_key(working_directory):
    sql = f"""{UPSERT_TABLE}
        CREATE TABLE o (id INT PRIMARY KEY, v INT) WITH (path = 'o.jsonl', changelog = 'upsert');
        INSERT INTO o FROM t WHERE v < 10"""
    records = [{"id": 1, "v": 1}, {"id": 1, "v": 2}, {"id": 1, "v": 30}]
    fedopt.optimize(sql, {"t": records}, changes=True, batch_rows=1).execute().run()
    lines = (working_directory / "o.jsonl").read_text().splitlines()
    actual = [tuple(json.loads(line).values()) for line in lines]
    assert actual == [(1, 1, False), (1, 2, False), (1, 2, True)]


def test_upsert_sink_rejects_a_key_that_is_not_unique(working_directory):
    sql = f"""{UPSERT_TABLE}
        CREATE TABLE o (id INT, v INT PRIMARY KEY) WITH (path = 'o.jsonl', changelog = 'upsert');
        INSERT INTO o FROM t"""
    with pytest.raises(fedopt.Error, match="o violates its PRIMARY KEY: 2 rows have v = 7"):
        fedopt.optimize(sql, {"t": iter([{"id": 1, "v": 7}, {"id": 2, "v": 7}])}).execute().run()


def test_append_only_result_is_written_as_upserts(working_directory):
    sql = """CREATE TABLE o (id INT PRIMARY KEY, v INT) WITH (path = 'o.parquet', changelog = 'upsert');
        INSERT INTO o FROM t"""
    fedopt.optimize(sql, {"t": [{"id": 1, "v": 7}]}).execute().run()
    actual = pq.read_table(working_directory / "o.parquet").to_pylist()
    assert actual == [{"id": 1, "v": 7, "_deleted": False}]


def test_database_table_accepts_the_upsert_option():
    sql = "CREATE TABLE o (id INT PRIMARY KEY, v INT) WITH (changelog = 'upsert'); INSERT INTO o FROM t"
    with duckdb.connect() as connection:
        records = [{"id": 1, "v": 1}, {"id": 1, "v": 2}]
        fedopt.optimize(sql, {"t": records}, database=connection).execute().run()
        assert connection.sql("FROM o").fetchall() == [(1, 2)]


def test_bounded_grouping_rejects_a_sink_key_that_is_not_unique(working_directory):
    sql = """CREATE TABLE o (id INT, n BIGINT PRIMARY KEY) WITH (path = 'o.jsonl', changelog = 'upsert');
        INSERT INTO o SELECT id, count(*) FROM t GROUP BY id"""
    with pytest.raises(fedopt.Error, match="o violates its PRIMARY KEY: 2 rows have n = 1"):
        fedopt.optimize(sql, {"t": [{"id": 1}, {"id": 2}]}).execute().run()
