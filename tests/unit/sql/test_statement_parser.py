"""Parsing each type of statement, WITH clauses and whole scripts."""

import pytest

from fedopt.errors import UnsupportedError
from fedopt.sql.macros import CreateMacro
from fedopt.sql.script_parser import parse_script
from fedopt.sql.statements import (
    ConflictAction,
    CreateRelation,
    InsertStatement,
    NamedQuery,
    SelectStatement,
    SetTimeZone,
    parse_statement,
    parse_with_clause,
)
from fedopt.sql.tokens import TokenStream


def parse_sql(sql):
    tokens = TokenStream(sql)
    return tokens, parse_statement(tokens, tokens.full_span)


@pytest.mark.parametrize(
    ("sql", "expected_type"),
    [
        ("FROM t", SelectStatement),
        ("INSERT INTO o BY POSITION FROM t", InsertStatement),
        ("CREATE TABLE t", CreateRelation),
        ("CREATE OR REPLACE TEMP MACRO m(x) AS x", CreateMacro),
        ("SET TimeZone = 'UTC'", SetTimeZone),
    ],
)
def test_statement_parses_into_its_type(sql, expected_type):
    assert isinstance(parse_sql(sql)[1], expected_type)


def test_insert_clauses_are_parsed():
    tokens, insert = parse_sql("INSERT OR IGNORE INTO s.o (a, b) SELECT 1, 2")
    assert insert.table_name == ("s", "o")
    assert insert.column_names == ("a", "b")
    assert insert.conflict_action is ConflictAction.IGNORE
    assert tokens.to_sql(insert.query) == "SELECT 1, 2"


def test_table_declaration_keeps_the_text_of_types_and_expressions():
    tokens, create = parse_sql(
        "CREATE TABLE t (k numeric(9,2) NOT NULL PRIMARY KEY, ts AS epoch_ms( k ),"
        " WATERMARK FOR ts AS ts - INTERVAL '5' SECOND) WITH ('Path' = 'a.csv')"
    )
    table = create.declaration
    assert [tokens.to_sql(column.definition) for column in table.columns] == ["numeric(9,2)", "epoch_ms( k )"]
    assert table.computed_column_names == {"ts"}
    assert table.primary_key == table.not_null_columns == ("k",)
    assert tokens.to_sql(table.watermark.delay) == "INTERVAL '5' SECOND"
    assert dict(table.options) == {"path": "a.csv"}


def test_create_table_as_declares_a_named_query():
    _, create = parse_sql("CREATE TABLE t AS SELECT 1")
    assert isinstance(create.declaration, NamedQuery)
    assert not create.is_view


def test_with_clause_splits_into_ctes_and_body():
    tokens = TokenStream("WITH a (x) AS (SELECT 1), b AS MATERIALIZED (FROM a) FROM b")
    ctes, body = parse_with_clause(tokens, tokens.full_span)
    assert [(cte.name, cte.column_names, tokens.to_sql(cte.body)) for cte in ctes] == [
        ("a", ("x",), "SELECT 1"),
        ("b", (), "FROM a"),
    ]
    assert tokens.to_sql(body) == "FROM b"


def test_script_separates_tables_from_views():
    script = parse_script(
        TokenStream("SET TimeZone = 'asia/tokyo'; CREATE TABLE T; CREATE VIEW v AS FROM t; FROM v")
    )
    assert script.time_zone == "Asia/Tokyo"
    assert [table.name for table in script.tables] == ["T"]
    assert [view.name for view in script.views] == ["v"]


def test_other_statement_is_rejected():
    with pytest.raises(UnsupportedError, match="one SELECT or INSERT INTO"):
        parse_sql("DELETE FROM t")
