"""Queries that read from and write to the user's DuckDB database."""

import subprocess
import sys

import duckdb
import pyarrow as pa
import pytest
from support.datasets import make_timestamps
from support.oracle import run_query

import fedopt

CLICKS = pa.table({"ts": make_timestamps([1, 2, 11]), "page": [1, 2, 1], "ms": [10, 20, 40]})
PER_PAGE_SQL = "SELECT page, sum(ms) AS ms FROM TUMBLE(clicks, ts, '10s') GROUP BY window_end, page"
SETUP_SQL = """
CREATE TYPE tier AS ENUM ('low', 'high');
CREATE TABLE pages (page INT, title VARCHAR COLLATE nocase, tier tier, views HUGEINT);
INSERT INTO pages VALUES (1, 'Home', 'low', 7), (2, 'HOME', 'high', 0);
CREATE SCHEMA site;
CREATE VIEW site.tops AS FROM pages WHERE tier = 'high';
CREATE MACRO seconds(ms) AS ms / 1000;
CREATE MACRO slow(ms) AS seconds(ms) > 0.015;
CREATE MACRO title_of(p) AS (SELECT title FROM pages WHERE page = p);
CREATE MACRO pages_from(p) AS TABLE FROM pages WHERE page >= p;
"""


@pytest.fixture
def database_path(tmp_path):
    path = tmp_path / "shop.duckdb"
    with duckdb.connect(path) as connection:
        connection.execute(SETUP_SQL)
    return path


def fetch_database_rows(path, sql):
    with duckdb.connect(path) as connection:
        return connection.execute(sql).fetchall()


@pytest.mark.parametrize("placement", ["spe", "db"])
@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        (
            "SELECT count(DISTINCT title), max(tier)::TEXT, sum(views) // 2"
            " FROM TUMBLE(clicks, ts, '1m') JOIN pages USING (page) GROUP BY window_end",
            [(1, "high", 7)],
        ),
        ("SELECT tops.title FROM TUMBLE(clicks, ts, '1m') JOIN site.tops USING (page)", [("HOME",)]),
        ("SELECT ms FROM TUMBLE(clicks, ts, '1m') WHERE page IN (SELECT page FROM site.tops)", [(20,)]),
        (
            "SELECT title_of(c.page) FROM TUMBLE(clicks, ts, '1m') c WHERE slow(ms) ORDER BY ms",
            [("HOME",), ("Home",)],
        ),
        ("SELECT ms FROM TUMBLE(clicks, ts, '1m') SEMI JOIN pages_from(2) p USING (page)", [(20,)]),
    ],
)
def test_query_uses_the_tables_views_and_macros_of_the_database(sql, expected, placement, database_path):
    result = run_query(sql, {"clicks": CLICKS}, database=database_path, placement=placement)
    assert list(zip(*(column.to_pylist() for column in result.columns), strict=True)) == expected


def test_plan_holds_no_file_lock_and_each_run_reloads_the_tables(database_path):
    plan = fedopt.optimize(
        "SELECT ms FROM clicks JOIN pages USING (page)", {"clicks": CLICKS}, database=database_path
    )
    assert plan.execute().run().output_rows == 3
    script = "import duckdb, sys; duckdb.connect(sys.argv[1]).execute('DELETE FROM pages WHERE page = 1')"
    assert subprocess.run([sys.executable, "-c", script, database_path]).returncode == 0
    assert plan.execute().run().output_rows == 1


def test_missing_table_and_file_are_created(tmp_path):
    path = tmp_path / "new.duckdb"
    run_query(f"INSERT INTO out {PER_PAGE_SQL}", {"clicks": CLICKS}, database=path)
    assert fetch_database_rows(path, "FROM out ORDER BY ALL") == [(1, 10), (1, 40), (2, 20)]
    assert [row[1] for row in fetch_database_rows(path, "DESCRIBE out")] == ["BIGINT", "HUGEINT"]


@pytest.mark.parametrize("is_unbounded", [False, True])
def test_upsert_keeps_the_last_row_of_each_key(is_unbounded, database_path):
    declarations = """CREATE TABLE clicks (WATERMARK FOR ts AS ts);
                  CREATE TABLE out (page INT, ms INT, PRIMARY KEY (page) NOT ENFORCED);"""
    for _ in range(2):
        clicks = iter(CLICKS.to_batches()) if is_unbounded else CLICKS
        run_query(
            f"{declarations} INSERT INTO out {PER_PAGE_SQL}", {"clicks": clicks}, database=database_path
        )
    assert fetch_database_rows(database_path, "FROM out ORDER BY ALL") == [(1, 40), (2, 20)]


def test_insert_through_an_open_connection_updates_only_the_listed_columns():
    with duckdb.connect() as connection:
        connection.execute(
            "CREATE TABLE out (ms INT, note TEXT, page INT PRIMARY KEY);"
            " INSERT INTO out VALUES (0, 'kept', 1)"
        )
        for columns in ("(page, ms)", "BY NAME"):
            run_query(f"INSERT INTO out {columns} {PER_PAGE_SQL}", {"clicks": CLICKS}, database=connection)
            assert connection.execute("FROM out ORDER BY page").fetchall() == [(40, "kept", 1), (20, None, 2)]


def test_failed_run_leaves_the_database_unchanged(database_path):
    sql = "INSERT INTO out SELECT if(ms > 20, error('late'), ms) FROM TUMBLE(clicks, ts, '10s')"
    with pytest.raises(fedopt.ExecutionError, match="late"):
        run_query(sql, {"clicks": CLICKS}, database=database_path, batch_rows=1)
    assert fetch_database_rows(database_path, "SHOW TABLES") == [("pages",)]


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("INSERT INTO pages SELECT 1", "pages in .* has 4 columns, but the query gives 1"),
        ("INSERT INTO pages (page) SELECT 'x'", "Cannot write to pages in .*'x'"),
        (
            "CREATE TABLE pages (page INT PRIMARY KEY); INSERT INTO pages (page) SELECT 1",
            "without the primary key",
        ),
        ("FROM pagse", "Did you mean pages"),
    ],
)
def test_error_for_an_invalid_statement_states_the_cause(sql, message, database_path):
    with pytest.raises(fedopt.Error, match=message):
        run_query(sql, database=database_path)


def test_missing_database_is_an_error_and_creates_no_file(tmp_path):
    with pytest.raises(fedopt.OptionError, match="--database"):
        run_query("INSERT INTO out SELECT 1")
    with pytest.raises(fedopt.InputError, match="There is no database"):
        run_query("SELECT 1", database=tmp_path / "typo.duckdb")
    assert not list(tmp_path.glob("*.duckdb"))


@pytest.mark.parametrize(
    ("setup_sql", "sql", "check_sql"),
    [
        ("CREATE SCHEMA s; CREATE TABLE t AS SELECT 1; CREATE TABLE s.t AS SELECT 2; USE s", "FROM t", ""),
        ("CREATE SCHEMA s; CREATE TABLE s.t (n INT); USE s", "INSERT INTO t SELECT 7", "FROM s.t"),
        (
            "CREATE TABLE t (s TEXT COLLATE NOCASE); INSERT INTO t VALUES ('a'), ('A'); CREATE VIEW v AS"
            " FROM t",
            "SELECT count(*) FROM v WHERE s = 'a'",
            "",
        ),
        ("CREATE MACRO m(x, y := 5) AS x + y, (x, y, z) AS x * y * z", "SELECT m(1), m(2, 3, 4)", ""),
        ("CREATE SCHEMA s; CREATE MACRO s.m(x) AS x + 100; CREATE MACRO m(x) AS x + 1", "SELECT m(1)", ""),
        (
            "CREATE TABLE t (k INT UNIQUE); INSERT INTO t VALUES (1)",
            "INSERT OR IGNORE INTO t SELECT 1",
            "FROM t",
        ),
        ("CREATE TABLE t (k INT PRIMARY KEY, v INT UNIQUE)", "INSERT INTO t SELECT 1, 2", "FROM t"),
        ("CREATE TABLE t (k INT, next AS (k + 1))", "INSERT INTO t SELECT 1", "FROM t"),
    ],
)
def test_statement_has_the_same_effect_as_in_duckdb(setup_sql, sql, check_sql):
    with duckdb.connect() as actual_database, duckdb.connect() as expected_database:
        actual_database.execute(setup_sql)
        expected_database.execute(setup_sql)
        actual = [tuple(row.values()) for row in run_query(sql, database=actual_database).to_pylist()]
        expected = expected_database.execute(sql).fetchall()
        if check_sql:
            actual = actual_database.sql(check_sql).fetchall()
            expected = expected_database.sql(check_sql).fetchall()
        assert actual == expected
