"""Scalar and table macros, and the scope of their parameters."""

import duckdb
import pytest
from support.expression_queries import INPUTS
from support.oracle import run_query, to_sorted_rows


@pytest.mark.parametrize("placement", ["spe", "db"])
def test_scalar_aggregate_and_table_macros_expand(placement):
    sql = """
        CREATE MACRO abs(x) AS x + 100;
        CREATE MACRO spread(x) AS max(x) - min(x) + abs(0);
        CREATE MACRO named(x) AS (SELECT s FROM (VALUES (1, 'one')) v(i, s) WHERE i = x);
        CREATE MACRO per(input, size := INTERVAL 10 SECONDS) AS TABLE  -- A comment.
            SELECT window_end, spread(n) AS spread, max(abs(n)) AS max_n, min(n) AS min_n
            FROM TUMBLE(input, ts, size) GROUP BY ALL;
        SELECT spread, max_n, named(min_n) AS name FROM per(t, size := '20s')"""
    assert run_query(sql, INPUTS, placement=placement).to_pylist() == [
        {"spread": 103, "max_n": 104, "name": "one"}
    ]


@pytest.mark.parametrize(
    "sql",
    [
        "CREATE MACRO known(s) AS s IN (SELECT n FROM t); SELECT known(n + 3) FROM t",
        "CREATE MACRO label(x) AS (SELECT max(s) FROM t u WHERE u.n = x); SELECT label(n) FROM t",
        "CREATE MACRO m(day) AS TABLE SELECT ts + INTERVAL 1 DAY AS t FROM t WHERE n = day; FROM m(1)",
        "CREATE MACRO m(date) AS TABLE SELECT n FROM t WHERE ts::DATE = date; FROM m('1970-01-01')",
        "CREATE MACRO m(c) AS TABLE SELECT count(*) c, {c: c + 1} s FROM t LIMIT c; FROM m(1)",
        "CREATE MACRO m(hour) AS TABLE SELECT extract(hour FROM ts) + hour AS h FROM t; FROM m(1)",
    ],
)
def test_arguments_replace_only_parameter_references(sql):
    with duckdb.connect() as connection:
        connection.register("t", INPUTS["t"])
        expected = connection.sql(sql).to_arrow_table()
    assert to_sorted_rows(run_query(sql, INPUTS)) == to_sorted_rows(expected)
