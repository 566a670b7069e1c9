"""The digest in `fedopt_answers`, which identifies a table that an earlier run wrote, in each format."""

import hashlib

import duckdb
import pyarrow as pa
import pytest

import fedopt

TOTALS_SQL = """INSERT INTO totals
    SELECT k, sum(v)::DOUBLE AS total, TIMESTAMPTZ '2026-01-01 00:00:00Z' AS since FROM t GROUP BY k"""
FORMAT_1_DATABASE = """
    CREATE TABLE fedopt_answers (name VARCHAR, digest VARCHAR);
    CREATE TABLE fedopt_commits (run VARCHAR PRIMARY KEY, commits BIGINT);
    CREATE TABLE totals (k VARCHAR, total DOUBLE, since TIMESTAMPTZ);
    INSERT INTO fedopt_answers VALUES ('totals', '2:17848913780015739033');
    INSERT INTO fedopt_commits VALUES ('20270109T050756-281f1b', 1);
    INSERT INTO totals VALUES ('b', 2, '2026-01-01 00:00:00+00'), ('a', 4, '2026-01-01 00:00:00+00');
"""
"""A database as release 0.1.0 wrote it."""


@pytest.fixture
def connection():
    with duckdb.connect() as connection:
        yield connection


def write_totals(connection, keys, prefix="", **options):
    rows = pa.table({"k": list(keys), "v": [1] * len(keys)})
    plan = fedopt.optimize(prefix + TOTALS_SQL, {"t": rows}, database=connection, changes=True)
    plan.execute(**options).run()
    return dict(connection.sql("SELECT k, total FROM totals").fetchall())


def fetch_digest(connection):
    ((digest,),) = connection.sql("SELECT digest FROM fedopt_answers").fetchall()
    return digest


def compute_digest(totals):
    """Return the digest of `totals` in the documented format, computed without DuckDB."""
    hash_sum = 0
    for key, total in totals.items():
        fields = [key, str(float(total)), "2026-01-01 00:00:00+00"]
        text = "".join(f"{len(field)}:{field}" for field in fields)
        hash_sum += int(hashlib.md5(text.encode()).hexdigest()[:15], 16)
    return f"2:{len(totals)}:{hash_sum % 2**64}:UTC"


def test_format_1_answer_is_replaced(connection, working_directory):
    connection.execute(FORMAT_1_DATABASE)
    assert write_totals(connection, "cc", checkpoint="state") == {"c": 2}
    assert fetch_digest(connection) == compute_digest({"c": 2})
    assert connection.sql("SELECT list(commits) FROM fedopt_commits").fetchall() == [([1, 1],)]


def test_resumed_run_migrates_format_1(connection, working_directory):
    write_totals(connection, "aaaabb", checkpoint="state", keep_open=True)
    connection.execute("UPDATE fedopt_answers SET digest = '2:17848913780015739033'")
    assert write_totals(connection, "bc", checkpoint="state", keep_open=True) == {"a": 4, "b": 3, "c": 1}
    assert fetch_digest(connection) == compute_digest({"a": 4, "b": 3, "c": 1})


def test_incremental_digest_equals_that_of_the_final_table(connection, working_directory):
    many_keys = [f"key{index}" for index in range(100)]
    for keys in (many_keys, many_keys[1::3], ["other"]):
        totals = write_totals(connection, keys, checkpoint="state", keep_open=True)
        assert fetch_digest(connection) == compute_digest(totals)


@pytest.mark.parametrize("is_format_1", [True, False])
def test_edited_table_is_refused(connection, is_format_1):
    if is_format_1:
        connection.execute(FORMAT_1_DATABASE)
    else:
        write_totals(connection, "ab")
    connection.execute("UPDATE totals SET total = 9 WHERE k = 'a'")
    with pytest.raises(fedopt.OutputError, match="not an earlier answer"):
        write_totals(connection, "c")
    assert connection.sql("SELECT count(*) FROM totals").fetchall() == [(2,)]


def test_edit_between_commits_is_detected_by_the_next_run(connection, working_directory):
    write_totals(connection, "a", checkpoint="state", keep_open=True)
    connection.execute("INSERT INTO totals VALUES ('mine', 1, NULL)")
    write_totals(connection, "bb", checkpoint="state", keep_open=True)
    with pytest.raises(fedopt.OutputError, match="not an earlier answer"):
        write_totals(connection, "c")


def test_answer_is_recognized_in_another_time_zone(connection):
    write_totals(connection, "a", "SET TimeZone = 'Asia/Tokyo';")
    assert write_totals(connection, "b") == {"b": 1}


def test_unknown_digest_format_is_refused(connection):
    write_totals(connection, "a")
    connection.execute("UPDATE fedopt_answers SET digest = '3:1:2:UTC'")
    with pytest.raises(fedopt.OutputError, match="unknown format"):
        write_totals(connection, "b")


def test_or_ignore_is_refused_for_an_updating_query(connection):
    sql = TOTALS_SQL.replace("INSERT", "INSERT OR IGNORE")
    plan = fedopt.optimize(sql, {"t": [{"k": "a", "v": 1}]}, database=connection, changes=True)
    with pytest.raises(fedopt.OutputError, match="Remove OR IGNORE"):
        plan.execute().run()


def test_values_of_every_type_are_copied_unchanged(connection):
    connection.execute("CREATE TABLE original AS FROM test_all_types()")
    fedopt.optimize("INSERT INTO copied FROM original", database=connection).execute().run()
    sql = "SELECT typeof(COLUMNS(*)), COLUMNS(*)::VARCHAR FROM {}"
    assert (
        connection.sql(sql.format("copied")).fetchall() == connection.sql(sql.format("original")).fetchall()
    )
