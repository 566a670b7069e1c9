"""The binder either binds a whole query level or passes it through to DuckDB, with the same result."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pyarrow as pa
import pytest
from sqlglot import exp
from support.differential import TABLES, assert_matches_duckdb, create_live_inputs, run_fedopt

import fedopt
from fedopt.plan.passthrough import duckdb_plan
from fedopt.sql import binder, supported

QUERIES = {
    "nearest join": "SELECT o.id, label FROM orders o JOIN regions r NEAREST 1 BY DISTANCE abs(o.id - r.id)",
    "star filter": "SELECT * ILIKE '%u%' FROM orders",
    "star in a call": "SELECT count(orders.*) FROM orders",
    "bitstring": "SELECT buyer, bitstring_agg(id)::VARCHAR FROM orders WHERE id <> 3 GROUP BY 1",
    "positional reference": "SELECT #2 FROM orders",
    "export state": "SELECT avg(amount) EXPORT_STATE FROM orders",
    "state in a subquery": "SELECT finalize(s) FROM (SELECT avg(amount) EXPORT_STATE AS s FROM orders)",
    "state in a CTE": "WITH x AS (SELECT sum(id) EXPORT_STATE AS s FROM orders) SELECT finalize(s) FROM x",
    "arguments after DISTINCT": "SELECT string_agg(DISTINCT buyer, '+' ORDER BY buyer) FROM orders",
    "fractional interval": "SELECT ts + INTERVAL '1.5 hours', ts + INTERVAL '5 min' FROM orders",
    "JSON key with a dot": "SELECT document ->> 'a.b', document ->> '$.a.b' FROM regions",
    "IN a list value": "SELECT id IN [1, NULL] FROM orders",
    "column named as a type": "SELECT str[1] FROM (SELECT buyer AS str FROM orders)",
    "column named as a keyword": "SELECT current_role FROM (SELECT buyer AS current_role FROM orders)",
    "alias function": "SELECT alias(id) FROM orders",
    "prefix alias": "FROM regions: orders",
    "comma before RIGHT JOIN": (
        "SELECT a.id, b.id, r.id FROM orders a, orders b RIGHT JOIN regions r ON b.id = r.id"
    ),
    "comma before USING": "FROM regions a, orders JOIN regions b USING (id)",
    "parenthesized position": "SELECT id FROM orders ORDER BY (1) DESC LIMIT 1",
    "parenthesized alias": "SELECT amount AS id FROM orders ORDER BY (id) LIMIT 2",
    "collated alias": "SELECT label AS document FROM regions ORDER BY document COLLATE NOCASE LIMIT 1",
    "modifier on a subquery": "FROM orders WHERE id IN ((SELECT id FROM regions ORDER BY id) LIMIT 1)",
    "collated BETWEEN": "SELECT id FROM orders WHERE 'BOB' BETWEEN 'b' AND buyer COLLATE NOCASE",
    "collation in a struct": "SELECT count(DISTINCT (buyer COLLATE NOCASE, 1)) FROM orders",
    "collation in a list": "SELECT count(*) FROM (SELECT [buyer COLLATE NOCASE] AS l FROM orders) GROUP BY l",
    "collation through unnest": (
        "SELECT id FROM (SELECT buyer COLLATE NOCASE AS b, unnest([id]) AS id FROM orders) WHERE b = 'BOB'"
    ),
    "union in a NULL struct": (
        "SELECT s.u FROM (SELECT CASE WHEN id > 1 THEN {'u': union_value(k := id)} END AS s FROM orders)"
    ),
    "ASOF RIGHT JOIN": "SELECT n, id FROM (VALUES (50)) v(n) ASOF RIGHT JOIN orders ON n >= amount",
    "semi join on intervals": (
        "WITH x AS (SELECT id, to_days(id::INT) AS span FROM orders)"
        " SELECT id FROM x WHERE EXISTS (SELECT 1 FROM x y WHERE x.span > y.span)"
    ),
    "subquery's name": "SELECT (SELECT max(id) FROM (FROM orders WHERE id < 3))",
    "macro's name": "CREATE MACRO m(x) AS x + (SELECT max(id) FROM regions); SELECT m(amount) FROM orders",
    "repeated names": "SELECT id, id FROM orders EXCEPT SELECT 1, 1",
    "grouped subquery": (
        "SELECT (SELECT min(label) FROM regions) AS l, count(*) FROM orders"
        " GROUP BY ROLLUP ((SELECT min(label) FROM regions))"
    ),
    "parenthesized join": (
        "SELECT a.id, label FROM orders a LEFT JOIN (orders JOIN regions USING (id)) USING (id)"
    ),
    "table in a list": "SELECT [(SELECT max(id) FROM orders), 1] AS ids",
    "TABLE": "SELECT count(*) FROM (TABLE orders EXCEPT TABLE orders)",
    "DESCRIBE": "SELECT column_name FROM (DESCRIBE orders)",
    "query_table": "SELECT id FROM query_table('orders')",
    "default schema": "WITH orders AS (SELECT 1) SELECT count(*) FROM orders, main.orders b",
    "union by a qualified name": (
        "SELECT id FROM orders UNION SELECT id FROM regions ORDER BY orders.id LIMIT 3"
    ),
    "union by an expression": (
        "SELECT -id AS id FROM orders UNION ALL SELECT id FROM regions ORDER BY -id LIMIT 2"
    ),
}
ROLLUP_SQL = "SELECT buyer, sum(amount) FROM orders GROUP BY ROLLUP (buyer)"


def has_passthrough(sql):
    return "as written" in " ".join(str(fedopt.optimize(sql, create_live_inputs())).split())


@pytest.mark.parametrize("sql", QUERIES.values(), ids=QUERIES)
def test_result_matches_duckdb(sql):
    assert_matches_duckdb(sql)


@pytest.mark.parametrize(
    "select_list",
    [
        "id::VARCHAR(10), id::NUMERIC, id::INT8, +id AS same, id ** 2, .5 * id, 1_000 * id",
        "id IS NOT NULL, id NOT IN (1, 2), buyer NOT LIKE 'a%', (id > 1) IS NOT TRUE, id IN [1, 2]",
        "ts + INTERVAL 5 MINUTES, ts - INTERVAL '1 day', ts + INTERVAL '1.5 hours', extract(dow FROM ts)",
        "position('a' IN buyer), buyer ->> 'a', ARRAY[id], list_transform([1], lambda x: x + id)",
        "string_agg(DISTINCT buyer, '+'), percentile_cont(0.5) WITHIN GROUP (ORDER BY id DESC NULLS LAST)",
    ],
)
def test_equivalent_syntax_is_bound_without_passthrough(select_list):
    assert not has_passthrough(f"SELECT {select_list} FROM orders")


def test_unsupported_ast_argument_falls_back_to_passthrough(monkeypatch):
    sql = "SELECT * EXCLUDE (ts) FROM orders"
    assert not has_passthrough(sql)
    monkeypatch.setitem(supported._ARGUMENTS, exp.Star, frozenset())
    assert has_passthrough(sql)


def test_schema_mismatch_with_duckdb_falls_back_to_passthrough(monkeypatch):
    bind_select = binder.bind_select

    def drop_last_column(*arguments):
        relation = bind_select(*arguments)
        return replace(relation, bindings=relation.bindings[:-1])

    monkeypatch.setattr(binder, "bind_select", drop_last_column)
    assert_matches_duckdb("SELECT id, amount FROM orders")


@pytest.mark.parametrize(
    "key", ["table", "column_indexes", "names", "index", "groups", "children", "LOGICAL_GET", "seq_scan"]
)
def test_renamed_plan_key_loses_no_column(monkeypatch, key):
    def load_with_renamed_key(document):
        assert f'"{key}"' in document
        return json.loads(document.replace(f'"{key}"', '"renamed"'))

    monkeypatch.setattr(duckdb_plan, "json", SimpleNamespace(loads=load_with_renamed_key))
    assert_matches_duckdb(ROLLUP_SQL)


def test_count_of_a_qualified_star_includes_rows_of_nulls():
    inputs = {"a": pa.table({"v": [None, 1]}), "b": pa.table({"v": [None, 2]})}
    sql = "SELECT count(*), count(a.*) FROM a FULL JOIN b ON a.v IS NOT DISTINCT FROM b.v"
    assert run_fedopt(sql, inputs) == (["count_star()", "count(a.*)"], {"(3, 2)": 1})


def test_bitstring_agg_without_bounds_is_rejected_over_a_cte():
    with pytest.raises(fedopt.Error, match="give bitstring_agg its bounds"):
        fedopt.optimize("WITH x AS (FROM orders WHERE id > 1) SELECT bitstring_agg(id) FROM x", TABLES)


def test_computed_column_with_unknown_syntax_is_rejected():
    with pytest.raises(fedopt.Error, match="Line 1"):
        fedopt.optimize("CREATE TABLE orders (first_column AS #1); FROM orders", TABLES)
