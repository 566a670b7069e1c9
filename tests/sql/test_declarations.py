"""CREATE, SET and INSERT statements: the accepted syntax, and the errors for unsupported clauses."""

import duckdb
import pytest
from support.oracle import run_query

import fedopt

INPUTS = {"t": [{"a": 1, "b": 2}]}
FILE_TARGET = "CREATE TABLE o WITH (path = 'o.csv');"


def fetch_rows(sql, inputs=INPUTS):
    return run_query(sql, inputs).to_pylist()


@pytest.mark.parametrize(
    ("declarations", "message"),
    [
        ("CREATE TABLE t (a INT NOT NULL DEFAULT 1)", "column 32: .*not support DEFAULT"),
        ("CREATE TABLE t (a INT NULL CHECK (a > 1))", "not support CHECK"),
        ("CREATE TABLE t (a INT, CONSTRAINT positive CHECK (a > 1))", "not support CHECK"),
        ("CREATE TABLE t (a INT PRIMARY KEY UNIQUE)", "not support UNIQUE"),
        ("CREATE TABLE t (a INT, UNIQUE (a))", "not support UNIQUE"),
        ("CREATE TABLE t (a INT, FOREIGN KEY (a) REFERENCES u (a))", "not support FOREIGN KEY"),
        ("CREATE TABLE t (a TIMESTAMP NOT NULL METADATA FROM 'timestamp')", "ts AS _timestamp"),
        ("CREATE TABLE t (a INT, c INT GENERATED ALWAYS AS (a + 1))", "name AS expression"),
        ("CREATE TABLE t (a INT NOT NULL b INT)", "column 32: Expected a comma"),
        ("CREATE TABLE t (a INT COMMENT 'text' b INT)", "Expected a comma"),
        ("CREATE TABLE t (a VARCHAR NOT NULL COLLATE nocase)", "directly follow"),
        ("CREATE TABLE t (a INT PRIMARY KEY (a))", "Expected a comma"),
        ("CREATE TABLE t (a INT PRIMARY KEY, b INT PRIMARY KEY)", "one PRIMARY KEY"),
        ("CREATE TABLE t (PRIMARY KEY (a), PRIMARY KEY (b))", "one PRIMARY KEY"),
        ("CREATE TABLE t (PRIMARY KEY (a b))", "only names"),
        ("CREATE TABLE t (PRIMARY KEY (a, A))", "listed twice"),
        ("CREATE TABLE t (PRIMARY KEY (a) b INT)", "Expected a comma"),
        ("CREATE TABLE t (c AS a + 1 b)", "column 28: Syntax error"),
        ("CREATE TABLE t (c AS a FROM u)", "Syntax error"),
        ("CREATE TABLE t PARTITIONED BY (year(a))", "only names"),
        ("CREATE TABLE t PARTITIONED BY (a) WITH (partition_by = 'b')", "given twice"),
        ("CREATE TABLE t WITH (skip = 1, 'SKIP' = 2)", "column 32: Option skip is given twice"),
        ("CREATE TABLE t WITH (pa th = 'a.csv')", "name = 'value'"),
        ("CREATE TABLE t WITH (path = '${DIRECTORY:-data}/a.csv')", "without a default"),
        ("CREATE TABLE t (WATERMARK FOR a AS a - INTERVAL 5 SECOND - INTERVAL 1 SECOND)", "Write this as"),
        ("CREATE OR TABLE t (a INT)", "Expected TABLE"),
        ("CREATE TABLE IF EXISTS t (a INT)", "Expected"),
        ("CREATE OR REPLACE TABLE IF NOT EXISTS t (a INT)", "not both"),
        ("CREATE VIEW v (x INT) AS SELECT 1", "only names"),
        ("CREATE VIEW v AS DELETE FROM t", "A script holds"),
        ("CREATE MACRO m() AS 1; CREATE MACRO IF NOT EXISTS m() AS 2", "declared twice"),
        (
            "CREATE VIEW v AS SELECT 1; CREATE TABLE u AS FROM v; CREATE OR REPLACE VIEW v AS SELECT 2",
            "reads it",
        ),
        ("SET TimeZone GLOBAL = 'UTC'", "only setting"),
    ],
)
def test_unsupported_declaration_is_rejected(declarations, message):
    with pytest.raises(fedopt.SqlError, match=message):
        fedopt.optimize(f"{declarations}; FROM t", INPUTS)


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        (f"{FILE_TARGET} INSERT OR IGNORE INTO o FROM t", "OR IGNORE needs a table of the database"),
        (f"{FILE_TARGET} INSERT OR REPLACE INTO o FROM t", "OR REPLACE needs a table of the database"),
        ("INSERT INTO o (a, A) FROM t", "listed twice"),
        ("INSERT INTO o BY NAME (a, b) FROM t", "not both"),
        ("WITH u AS (FROM t) INSERT INTO o FROM u", "must be followed by a query"),
        ("CREATE OR REPLACE TABLE o (a INT, b INT); INSERT INTO o FROM t", "Remove OR REPLACE"),
        ("CREATE TEMP TABLE o (a INT, b INT); INSERT INTO o FROM t", "Remove TEMPORARY"),
        (
            "CREATE TABLE o (a INT, b INT, c AS a + b); INSERT INTO o FROM t",
            "c of a target cannot be computed",
        ),
    ],
)
def test_unsupported_insert_is_rejected(working_directory, sql, message):
    with pytest.raises(fedopt.SqlError, match=message):
        fedopt.optimize(sql, INPUTS, database="new.duckdb")


@pytest.mark.parametrize(("clause", "expected"), [("VIEW IF NOT EXISTS", 1), ("OR REPLACE VIEW", 2)])
def test_redeclaration_honors_if_not_exists_and_or_replace(clause, expected):
    sql = f"CREATE VIEW v AS SELECT 1 AS x; CREATE {clause} v AS SELECT 2 AS x; FROM v"
    assert fetch_rows(sql) == [{"x": expected}]


@pytest.mark.parametrize(
    "setting", ["TimeZone =", "GLOBAL timezone TO", "TIME ZONE", "'table.local-time-zone' ="]
)
def test_flink_and_duckdb_syntax_is_accepted(setting):
    sql = f"""SET {setting} 'Asia/Tokyo';
        CREATE TEMPORARY TABLE IF NOT EXISTS t (
            a INT NOT NULL COMMENT 'key', b INT NULL, c AS -a + b COMMENT 'difference', d AS NOT a = b,
            CONSTRAINT t_key PRIMARY KEY (a) NOT ENFORCED
        ) COMMENT 'example';
        SELECT *, hour(TIMESTAMPTZ '2026-01-01 00:00:00Z') AS h FROM t"""
    assert fetch_rows(sql) == [{"a": 1, "b": 2, "c": 1, "d": True, "h": 9}]


def test_non_ascii_format_specifier_is_an_option_error(working_directory):
    (working_directory / "t.csv").write_text("day\n2026-01-01\n")
    with pytest.raises(fedopt.OptionError, match="must be a strptime format"):
        fetch_rows("CREATE TABLE t WITH (path = 't.csv', date_format = '%é'); FROM t", None)


@pytest.mark.parametrize("action", ["REPLACE", "IGNORE"])
def test_conflict_action_requires_a_key(action):
    with duckdb.connect() as connection:
        connection.execute("CREATE TABLE o AS SELECT 1 AS k")
        with pytest.raises(fedopt.Error, match="PRIMARY KEY"):
            fedopt.optimize(f"INSERT OR {action} INTO o SELECT 1", database=connection).execute().run()
        assert connection.sql("FROM o").fetchall() == [(1,)]


def test_insert_or_replace_uses_the_declared_key():
    sql = "CREATE TABLE o (k INT PRIMARY KEY, v INT); INSERT OR REPLACE INTO o VALUES (1, 1), (1, 2)"
    with duckdb.connect() as connection:
        fedopt.optimize(sql, database=connection).execute().run()
        assert connection.sql("FROM o").fetchall() == [(1, 2)]


@pytest.mark.parametrize(
    "constraint", ["ALTER TABLE o ADD PRIMARY KEY (k)", "CREATE UNIQUE INDEX i ON o (k)"]
)
def test_insert_or_ignore_uses_any_unique_index(constraint):
    with duckdb.connect() as connection:
        connection.execute(f"CREATE TABLE o AS SELECT 1 AS k; {constraint}")
        fedopt.optimize("INSERT OR IGNORE INTO o VALUES (1), (2)", database=connection).execute().run()
        assert connection.sql("FROM o ORDER BY k").fetchall() == [(1,), (2,)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("connector = 'kafka', 'value.format' = 'debezium-json'", "debezium-json"),
        ("connector = 'upsert_kafka'", "unknown connector upsert_kafka"),
        ("connector = 'mysql-cdc'", "unknown connector mysql-cdc"),
    ],
)
def test_binding_does_not_turn_changes_into_insertions(options, message):
    with pytest.raises(fedopt.OptionError, match=message):
        fedopt.optimize(f"CREATE TABLE t (k INT PRIMARY KEY) WITH ({options}); FROM t", {"t": [{"k": 1}]})


def test_binding_replaces_a_changelog_connector_with_a_declared_mode():
    sql = "CREATE TABLE t (k INT PRIMARY KEY) WITH (connector = 'mysql-cdc', changelog = 'upsert'); FROM t"
    assert fetch_rows(sql, {"t": [{"k": 1}] * 2}) == [{"k": 1}]
