"""Every DuckDB type keeps its values, from Arrow and from the text that DuckDB writes for it."""

import json

import duckdb
import pyarrow as pa
import pytest
from support.sources import read_all

import fedopt
from fedopt.common.duckdb_connection import run_query
from fedopt.connectors import open_source
from fedopt.plan.types import SqlType, from_field

LITERALS_BY_TYPE = {
    "BIGNUM": ["'-123456789012345678901234567890123456789012345'", "0"],
    "HUGEINT": ["'-170141183460469231731687303715884105727'", "7"],
    "UHUGEINT": ["'340282366920938463463374607431768211455'"],
    "DECIMAL(38, 18)": ["'98765432109876543210.123456789012345678'", "'0.000000000000000001'"],
    "DOUBLE": ["'inf'", "'-inf'", "'nan'", "0.1"],
    "BIT": ["'0010110'"],
    "BLOB": [r"'\x00\xFFa\x5C'", "'plain'"],
    "UUID": ["'0483dd87-e36c-4fe9-9767-d4397e4ccf55'"],
    "JSON": ["""'{"a":[1,null]}'""", """'"text"'""", """'"12"'""", "'12'"],
    "ENUM('None', 'b c')": ["'None'", "'b c'"],
    "INTERVAL": ["'-1 year 2 days 03:04:05.678'"],
    "TIME": ["'23:59:59.999999'"],
    "TIME_NS": ["'10:00:00.123456789'"],
    "TIME WITH TIME ZONE": ["'10:00:00.5+05:30'"],
    "DATE": ["'infinity'", "'-infinity'", "'0044-03-15 (BC)'", "'20000-01-01'", "'2024-02-29'"],
    "TIMESTAMP": ["'infinity'", "'0044-03-15 (BC) 12:00:00'", "'2024-02-29 01:02:03.000004'"],
    "TIMESTAMP_NS": ["'-infinity'", "'2024-02-29 01:02:03.123456789'"],
    "TIMESTAMP WITH TIME ZONE": ["'infinity'", "'2024-02-29 01:02:03+05'"],
    "TIMESTAMPTZ_NS": ["'2024-02-29 01:02:03.123456789+00'"],
    "GEOMETRY": ["'POINT (1.5 2)'", "'LINESTRING (0 0, 1 1)'"],
    "VARCHAR[]": [r"""['a, b', NULL, 'NULL', 'it''s', '"', '', 'a\b']""", "['1.10']", "[]", """['"a"']"""],
    "ENUM('z', 'it''s')[2]": ["['it''s', 'z']"],
    "INTEGER[2]": ["[1, NULL]"],
    "DECIMAL(20, 8)[][]": ["[[987654321.12345678], [], NULL]"],
    "STRUCT(a VARCHAR[], b STRUCT(c BLOB, d UUID))": [r"""{a: ['x,y', 'it''s'], b: {c: '\xAA', d: NULL}}"""],
    "STRUCT(n BIGNUM, g GEOMETRY, e ENUM('x', 'y'))[]": ["[{n: 5, g: 'POINT (0 1)', e: 'y'}, NULL]"],
    "MAP(INTEGER, DATE[])": ["MAP {1: ['infinity'], 2: NULL}", "MAP {}"],
    "MAP(VARCHAR, DECIMAL(20, 8))": ["MAP {'a=b': 987654321.12345678}"],
    "UNION(n INTEGER, s VARCHAR)": ["union_value(s := '1')", "union_value(n := 1)"],
    "VARIANT": ["{a: [1, 2]}", "'12'", "true"],
    "STRUCT(v VARIANT[])": ["{v: [1::VARIANT, 'x'::VARIANT]}"],
}


def build_rows_sql(type_name):
    values = enumerate([*LITERALS_BY_TYPE[type_name], "NULL"])
    return " UNION ALL ".join(
        f"SELECT {index} AS id, CAST({value} AS {type_name}) AS v" for index, value in values
    )


def select_values(type_name, expression, *, is_lossless=False):
    rows = build_rows_sql(type_name)
    with duckdb.connect(config={"arrow_lossless_conversion": is_lossless, "threads": 1}) as connection:
        connection.execute("SET TimeZone = 'UTC'")
        return connection.sql(f"SELECT id, {expression} AS v FROM ({rows}) ORDER BY id").to_arrow_table()


def read_as_json(value, declared_type=None):
    """Return the type of the source's column `v`, and its values as DuckDB's JSON."""
    declared = pa.schema([SqlType(declared_type).to_field("v")] if declared_type else [])
    source = open_source("t", value, declared, {})
    sql_type = from_field(source.schema.field("v"))
    table = read_all(source, ["v"])
    sql = f"SELECT to_json({sql_type.build_import_sql('v')}) FROM t"
    return sql_type.name, run_query(sql, {"t": pa.table({"v": table["v"]})}).column(0).to_pylist()


def get_expected_json(type_name):
    return select_values(type_name, "to_json(v)")["v"].to_pylist()


@pytest.mark.parametrize("type_name", LITERALS_BY_TYPE)
def test_arrow_column_keeps_its_type_and_values(type_name):
    table = select_values(type_name, "v", is_lossless=True)
    is_enum_array = type_name.startswith("ENUM") and type_name.endswith("]")  # DuckDB misreads this export.
    expected_type = "VARCHAR[2]" if is_enum_array else str(duckdb.from_arrow(table).types[1])
    assert read_as_json(table) == (expected_type, get_expected_json(type_name))
    assert read_as_json(iter(table.to_batches(1)), type_name)[1] == get_expected_json(type_name)


@pytest.mark.parametrize("type_name", LITERALS_BY_TYPE)
def test_duckdb_relation_keeps_its_type_and_values(type_name):
    with duckdb.connect(config={"threads": 1}) as connection:
        relation = connection.sql(f"SELECT v FROM ({build_rows_sql(type_name)}) ORDER BY id")
        assert read_as_json(relation) == (str(relation.types[0]), get_expected_json(type_name))


@pytest.mark.parametrize("type_name", LITERALS_BY_TYPE)
def test_declared_type_is_read_from_duckdb_csv(tmp_path, type_name):
    has_untyped_text = "UNION" in type_name or "VARIANT" in type_name  # The text '1' has no tag or type.
    text = "to_json(v)" if has_untyped_text else "v"
    table = select_values(type_name, f"CASE WHEN v IS NOT NULL THEN CAST({text} AS VARCHAR) END")
    path = tmp_path / "t.csv"
    duckdb.from_arrow(table).write_csv(str(path))
    assert read_as_json(path, type_name)[1] == get_expected_json(type_name)


@pytest.mark.parametrize("type_name", LITERALS_BY_TYPE)
def test_declared_type_is_read_from_duckdb_json(tmp_path, type_name):
    lines = (f'{{"v":{text or "null"}}}\n' for text in get_expected_json(type_name))
    path = tmp_path / "t.jsonl"
    path.write_text("".join(lines))
    assert read_as_json(path, type_name)[1] == get_expected_json(type_name)


@pytest.mark.parametrize(
    ("type_name", "text"),
    [
        ("BIGNUM", "0.5"),
        ("UHUGEINT", "-1"),
        ("UUID", "0483dd87"),
        ("JSON", "{a"),
        ("BIT", "012"),
        ("INTERVAL", "3000000 hours"),
        ("ENUM('a', 'b')", "c"),
        ("GEOMETRY", "POINT (1)"),
        ("TIME WITH TIME ZONE", "25:00:00"),
        ("INTEGER[]", "[1, 0.5]"),
        ("INTEGER[2]", "[1]"),
        ("UUID[]", "[x]"),
        ("STRUCT(a INTEGER)", "{'a': 1.5}"),
        ("MAP(INTEGER, INTEGER)", "{x=1}"),
        ("UNION(n INTEGER, d DATE)", '{"n": 0.5}'),
    ],
)
def test_invalid_text_is_a_bad_row(type_name, text):
    with pytest.raises(fedopt.InputError, match="row 2, column v: cannot read"):
        read_as_json(pa.table({"v": [None, text]}), type_name)


def test_interval_that_arrow_cannot_hold_is_an_error():
    plan = fedopt.optimize("SELECT to_hours(n) FROM t", {"t": pa.table({"n": [3_000_000]})})
    with pytest.raises(fedopt.Error, match="cannot have more than 2,562,046 hours"):
        list(plan.execute())


def test_nested_variant_has_no_members_to_drop():
    table = select_values("STRUCT(v VARIANT[])", "v")
    result = fedopt.optimize("FROM t", {"t": iter(table.to_batches())}).execute()
    assert sum(map(len, result)) == table.num_rows


def test_variant_column_converts_by_value():
    table = run_query("SELECT 12::VARIANT AS v")
    assert read_as_json(table, "INTEGER") == ("INTEGER", ["12"])
    table = run_query("SELECT {a: 'x'}::VARIANT AS v")
    assert json.loads(read_as_json(table, "STRUCT(a VARCHAR)")[1][0]) == {"a": "x"}


@pytest.mark.parametrize("placement", ["spe", "db"])
@pytest.mark.parametrize("type_name", ["VARIANT", "GEOMETRY", "BIGNUM", "TIMESTAMPTZ_NS"])
def test_value_is_unchanged_by_an_aggregation(type_name, placement):
    table = select_values(type_name, "v")
    sql = "SELECT id, v::VARCHAR AS v FROM (SELECT id, any_value(v) AS v FROM t GROUP BY id)"
    result = fedopt.optimize(sql, {"t": iter(table.to_batches(1))}, placement=placement).execute()
    actual = {row["id"]: row["v"] for batch in result for row in batch.to_pylist()}
    assert actual == dict(enumerate(select_values(type_name, "v::VARCHAR")["v"].to_pylist()))
