"""NOT NULL constraints on input tables and on the targets of INSERT INTO."""

import duckdb
import pytest
from support.rejected_rows import read_rejects

import fedopt

ROWS = [{"a": 1, "b": None}, {"a": None, "b": 2}, {"a": 3, "b": 3}]


def fetch_rows(sql, rows=ROWS, **options):
    return fedopt.optimize(sql, {"t": rows}, **options).execute().to_arrow_table().to_pylist()


@pytest.mark.parametrize("query", ["FROM t", "SELECT sum(a) FROM t"])
@pytest.mark.parametrize("container", [list, iter])
def test_null_in_a_not_null_input_column_is_a_bad_row(query, container):
    with pytest.raises(fedopt.InputError, match=r"2, column a: the value is NULL, but .* NOT NULL"):
        fetch_rows(f"CREATE TABLE t (a INT NOT NULL, b INT); {query}", container(ROWS))


def test_row_that_violates_not_null_is_rejected(working_directory):
    (working_directory / "t.csv").write_text("a,b\n1,\n,2\n3,3\n")
    sql = "CREATE TABLE t (a INT NOT NULL, b INT) WITH (rejects = 'bad.jsonl'); FROM t"
    assert fetch_rows(sql, "t.csv") == [ROWS[0], ROWS[2]]
    (entry,) = read_rejects("bad.jsonl")
    assert "NOT NULL" in str(entry)


def test_file_target_refuses_null(working_directory):
    sql = "CREATE TABLE o (a INT NOT NULL, b INT) WITH (path = 'o.csv'); INSERT INTO o FROM t"
    with pytest.raises(fedopt.Error, match="Column a is declared NOT NULL"):
        fetch_rows(sql)
    assert fetch_rows(f"{sql} WHERE a > 0") == [ROWS[0], ROWS[2]]


def test_database_target_is_created_with_not_null():
    sql = "CREATE TABLE o (a INT NOT NULL, b INT); INSERT INTO o FROM t"
    with duckdb.connect() as connection, pytest.raises(fedopt.OutputError, match="NOT NULL constraint"):
        fetch_rows(sql, database=connection)


@pytest.mark.parametrize(
    ("existing_columns", "message"),
    [
        ("a INT, b DOUBLE", "lacks the NOT NULL"),
        ("a INT NOT NULL, b INT", "is INTEGER, but the script declares DOUBLE"),
        ("b DOUBLE, a INT NOT NULL", "another order"),
        ("a INT NOT NULL, c DOUBLE", "without the column b"),
    ],
)
def test_existing_table_must_match_its_declaration(existing_columns, message):
    sql = "CREATE TABLE o (a INT NOT NULL, b DOUBLE); INSERT INTO o SELECT 1, 0.5"
    with duckdb.connect() as connection:
        connection.execute(f"CREATE TABLE o ({existing_columns})")
        with pytest.raises(fedopt.OutputError, match=message):
            fetch_rows(sql, database=connection)
