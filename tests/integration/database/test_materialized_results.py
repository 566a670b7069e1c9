"""A DuckDB table that materializes the result of an updating query."""

import functools
import threading
import time

import duckdb
import pyarrow as pa
import pytest
from support.live_runs import BackgroundRun, wait_until
from support.oracle import run_query

import fedopt

INSERT_COUNTS_SQL = "INSERT INTO out SELECT k, count(*) FROM t GROUP BY k"


def fetch_if_created(cursor, sql):
    """Return the rows of `sql`, or None if its table does not exist yet."""
    try:
        return cursor.sql(sql).fetchall()
    except duckdb.CatalogException:
        return None


def run_with_commit_per_row(sql, keys, connection):
    """Run `sql`, which counts rows in `out.n`, and emit each of `keys` after the previous one's commit."""
    cursor = connection.cursor()

    def has_committed(row_count):
        return fetch_if_created(cursor, "SELECT sum(n) FROM out") == [(row_count,)]

    with fedopt.Inlet() as inlet:
        inlet.push({"k": keys[0]})
        run = BackgroundRun(fedopt.optimize(sql, {"t": inlet}, database=connection).execute())
        for index in range(1, len(keys)):
            run.wait_until(functools.partial(has_committed, index))
            inlet.push({"k": keys[index]})
    run.wait_for_end()


@pytest.mark.parametrize("declaration", ["", "CREATE TABLE out (page INT PRIMARY KEY, n INT);"])
def test_table_is_kept_equal_to_an_updating_result(declaration):
    sql = f"{declaration} INSERT INTO out SELECT page, count(*) AS n FROM clicks GROUP BY page HAVING n < 3"
    steps = [([1, 2], [(1, 1), (2, 1)]), ([1, 2, 2], [(1, 2)]), ([2, 3], [(1, 2), (3, 1)])]
    observed_results = []

    def generate_clicks(cursor):
        for pages, expected in steps:
            yield pa.record_batch({"page": pages})
            wait_until(
                lambda expected=expected: fetch_if_created(cursor, "FROM out ORDER BY ALL") == expected
            )
            observed_results.append(expected)

    with duckdb.connect() as connection:
        for _ in range(2):  # The second run replaces the result of the first.
            run_query(sql, {"clicks": generate_clicks(connection.cursor())}, database=connection)
    assert observed_results == 2 * [expected for _, expected in steps]


@pytest.mark.parametrize("is_unbounded", [False, True])
@pytest.mark.parametrize("extra_insert", ["", "INSERT INTO out VALUES ('z', 1)"])
def test_updating_result_never_replaces_unrelated_rows(is_unbounded, extra_insert):
    keys = pa.table({"k": list("aab")})
    rows = iter(keys.to_batches()) if is_unbounded else keys
    with duckdb.connect() as connection:
        run_query(INSERT_COUNTS_SQL, {"t": keys}, database=connection, changes=bool(extra_insert))
        connection.execute(extra_insert)
        expected = connection.sql("FROM out ORDER BY ALL").fetchall()
        with pytest.raises(fedopt.OutputError, match="rows that are not an earlier answer"):
            run_query(INSERT_COUNTS_SQL, {"t": rows}, database=connection, changes=True)
        assert connection.sql("FROM out ORDER BY ALL").fetchall() == expected


def test_previous_result_is_kept_until_there_is_a_new_one():
    is_planned = threading.Event()

    def fail_without_rows():
        assert is_planned.wait(60)
        time.sleep(0.2)  # The run is idle for this long, and must not commit an empty result.
        yield from ()
        raise OSError("no feed")

    sql = f"CREATE TABLE t (k VARCHAR); {INSERT_COUNTS_SQL}"
    with duckdb.connect() as connection:
        connection.execute(
            "CREATE TABLE out (k VARCHAR COLLATE nocase, n INT); COMMENT ON TABLE out IS 'Mine'"
        )
        for _ in range(2):
            run_with_commit_per_row(sql, "aAA", connection)
        plan = fedopt.optimize(sql, {"t": fail_without_rows()}, database=connection)
        is_planned.set()
        with pytest.raises(fedopt.InputError, match="no feed"):
            plan.execute().run()
        assert connection.sql("FROM out ORDER BY n").fetchall() == [("a", 1), ("A", 2)]
        run_query(sql, {"t": iter(())}, database=connection)
        assert connection.sql("FROM out").fetchall() == []


def test_insert_only_changelog_is_appended():
    with duckdb.connect() as connection:
        for key, changes in zip("abc", (True, False, True), strict=True):
            run_query("INSERT INTO out FROM t", {"t": [{"k": key}]}, database=connection, changes=changes)
        assert connection.sql("FROM out ORDER BY k").fetchall() == [("a",), ("b",), ("c",)]


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        (
            "CREATE TABLE out (n INT PRIMARY KEY, k TEXT); INSERT INTO out SELECT count(*), k",
            "(?i)primary key",
        ),
        ("INSERT INTO out SELECT count(*) AS rowid, k", "a column named rowid"),
    ],
)
def test_table_that_cannot_store_the_result_is_an_error(sql, message):
    with duckdb.connect() as connection, pytest.raises(fedopt.OutputError, match=message):
        run_with_commit_per_row(f"{sql} FROM t GROUP BY k", "ab", connection)
