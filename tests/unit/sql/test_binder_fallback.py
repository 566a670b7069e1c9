"""Which errors send a query level to a passthrough node, and what a failed attempt leaves behind."""

import sys
from types import SimpleNamespace

import pytest

from fedopt.errors import SqlError, UnsupportedError
from fedopt.plan.nodes import PassthroughQuery, walk_post_order
from fedopt.plan.table_descriptor import ResolvedTable
from fedopt.plan.types import BIGINT
from fedopt.sql import bind_script, binder
from fedopt.sql.errors import BindError
from fedopt.sql.subquery_cache import SubqueryCache, SubqueryKey
from fedopt.sql.tokens import TokenSpan

BINDINGS = SimpleNamespace(names=["t"], macros={}, open=lambda _: ResolvedTable({"v": BIGINT}, False, False))
KEY = SubqueryKey(TokenSpan(0, 1), is_window_input=False)


def count_passthrough_nodes(sql):
    return sum(
        isinstance(node, PassthroughQuery) for node in walk_post_order(bind_script(sql, BINDINGS).query.root)
    )


def fail_in_select(monkeypatch, error_type):
    def raise_error(expression_binder, span, *_):
        raise expression_binder.tokens.create_error(span.start, "Injected.", error_type)

    monkeypatch.setattr(binder, "bind_select", raise_error)


@pytest.mark.parametrize("error_type", [UnsupportedError, BindError])
def test_recoverable_error_falls_back(monkeypatch, error_type):
    assert count_passthrough_nodes("SELECT v FROM t") == 0
    fail_in_select(monkeypatch, error_type)
    assert count_passthrough_nodes("SELECT v FROM t") == 1


def test_other_error_does_not_fall_back(monkeypatch):
    fail_in_select(monkeypatch, SqlError)
    with pytest.raises(SqlError, match="Injected"):
        bind_script("SELECT v FROM t", BINDINGS)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT t FROM t",
        "SELECT w FROM t, (SELECT t.v + 1 AS w)",
        "SELECT v FROM (WITH 'x' AS (FROM t) FROM x)",
        "SELECT count(*) FROM duckdb_tables",
    ],
)
def test_name_that_only_duckdb_resolves_falls_back(sql):
    assert count_passthrough_nodes(sql) == 1


def test_name_that_duckdb_rejects_too_gives_the_native_error():
    with pytest.raises(SqlError, match=r"column 8: There is no column vv\. Did you mean v\?") as error_info:
        bind_script("SELECT vv FROM t", BINDINGS)
    assert not isinstance(error_info.value, UnsupportedError)


def test_long_chain_of_ctes_leaves_the_recursion_limit():
    limit = sys.getrecursionlimit()
    ctes = ", ".join(f"c{index + 1} AS (SELECT v + 1 AS v FROM c{index})" for index in range(150))
    assert bind_script(f"WITH c0 AS (FROM t), {ctes} FROM c150", BINDINGS).query.outputs[0][0] == "v"
    assert sys.getrecursionlimit() == limit


def test_failed_attempt_releases_each_subquery_once():
    cache = SubqueryCache()
    relation = object()

    def fail_after_acquiring():
        with cache.release_on_error():
            cache.acquire(KEY, lambda: relation)
            raise SqlError("Injected.")

    with pytest.raises(SqlError):
        fail_after_acquiring()
    assert cache.acquire(KEY, object) is relation
    assert cache.acquire(KEY, object) is not relation


def test_successful_attempt_keeps_its_subqueries():
    cache = SubqueryCache()
    with cache.release_on_error():
        relation = cache.acquire(KEY, object)
    assert cache.acquire(KEY, object) is not relation
