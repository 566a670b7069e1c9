"""Long queries are planned, and queries whose expansion would be exponential are rejected."""

import sys

import pyarrow as pa
import pytest
from support.datasets import NAMES_TABLE
from support.differential import TABLES, assert_matches_duckdb

import fedopt
from fedopt.plan import expressions


def build_doubling_aliases(count):
    aliases = "".join(f", x{index} + x{index} AS x{index + 1}" for index in range(count))
    return f"SELECT id AS x0{aliases} FROM orders"


def build_doubling_macros(count):
    macros = "".join(f"CREATE MACRO m{index + 1}(x) AS m{index}(x) + m{index}(x);" for index in range(count))
    return f"CREATE MACRO m0(x) AS x + 1; {macros} SELECT m{count}(id) FROM orders"


def build_cte_chain(expression, count):
    ctes = "".join(f", c{index + 1} AS (SELECT {expression} AS a FROM c{index})" for index in range(count))
    return f"WITH c0 AS (SELECT id::DOUBLE AS a FROM orders){ctes} FROM c{count} WHERE a > 2"


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        (build_doubling_aliases(30), "aliases in this select list adds over 50,000 tokens"),
        (build_doubling_aliases(30) + " GROUP BY ROLLUP (id)", "aliases in this select list"),
        (build_doubling_macros(25), "over 1,000 macro calls"),
        (f"CREATE MACRO d(x) AS x + x; SELECT {'d(' * 30}1{')' * 30}", "adds over 50,000 tokens"),
    ],
    ids=["aliases", "aliases in a rollup", "macros", "nested macro calls"],
)
def test_exponential_expansion_is_rejected(sql, message):
    with pytest.raises(fedopt.Error, match=message):
        fedopt.optimize(sql, TABLES)


@pytest.mark.parametrize(
    "sql", [build_doubling_aliases(5), build_doubling_macros(5)], ids=["aliases", "macros"]
)
def test_small_expansion_matches_duckdb(sql):
    assert_matches_duckdb(sql)


def test_aliases_that_repeat_column_names_are_not_expanded():
    names = [f"c{index}" for index in range(30)]
    values = ", ".join(
        f"coalesce({', '.join(names[index::-1])}) AS {name}" for index, name in enumerate(names)
    )
    table = pa.table({name: [index] for index, name in enumerate(names)})
    assert pa.table(fedopt.optimize(f"SELECT {values} FROM t", {"t": table}).execute()) == table


@pytest.mark.parametrize("expression", ["CASE WHEN a > 0 THEN a ELSE -a END", "unnest([a])"])
def test_long_cte_chain_is_not_inlined_exponentially(expression):
    result = fedopt.optimize(build_cte_chain(expression, 30), TABLES).execute()
    assert sorted(pa.table(result)["a"].to_pylist()) == [3, 4, 5]


@pytest.mark.parametrize(
    "condition",
    [
        f"id IN ({', '.join(map(str, range(3, 2_000)))})",
        f"buyer NOT IN ('bob', {', '.join(repr(str(number)) for number in range(2_000))})",
        f"id NOT IN (NULL, {', '.join(map(str, range(3, 2_000)))}) IS NULL",
        f"list_filter([id], lambda x: x IN ({', '.join(map(str, range(3, 2_000)))})) = []",
    ],
    ids=["numbers", "strings", "null", "in a lambda"],
)
def test_long_in_list_is_not_bound_value_by_value(condition):
    miss_count = expressions._bind_expression.cache_info().misses
    assert_matches_duckdb(f"SELECT id FROM orders WHERE {condition}")
    assert expressions._bind_expression.cache_info().misses - miss_count < 50


def test_long_operator_chain_is_planned():
    assert_matches_duckdb(f"SELECT {' || '.join(['buyer'] * 300)} AS text FROM orders")


def test_long_cte_chain_restores_the_recursion_limit():
    recursion_limit = sys.getrecursionlimit()
    ctes = ", ".join(f"c{index + 1} AS (SELECT id + 1 AS id FROM c{index})" for index in range(200))
    result = fedopt.optimize(f"WITH c0 AS (FROM orders), {ctes} FROM c200", TABLES).execute()
    assert sorted(pa.table(result)["id"].to_pylist()) == [201, 202, 203, 204, 205]
    assert sys.getrecursionlimit() == recursion_limit


def test_exponential_cte_expansion_is_rejected():
    ctes = "".join(f", t{index + 1} AS (SELECT a.k FROM t{index} a, t{index} b)" for index in range(40))
    with pytest.raises(fedopt.SqlError, match="over 1,000 parts"):
        fedopt.optimize(f"WITH t0 AS (FROM names){ctes} FROM t40", {"names": NAMES_TABLE})
