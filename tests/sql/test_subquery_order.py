"""A subquery's ORDER BY is preserved for order-sensitive operators, and eliminated otherwise."""

import pyarrow as pa
import pytest
from support.differential import assert_matches_duckdb, create_live_inputs, run_fedopt

import fedopt

SUBQUERIES = {
    "rows": "SELECT id, amount AS total FROM orders ORDER BY total DESC",
    "top rows": "SELECT id, amount AS total FROM orders ORDER BY total DESC LIMIT 4",
    "groups": "SELECT id, sum(amount) AS total FROM orders GROUP BY id ORDER BY total DESC",
    "rollup": "SELECT id, sum(amount) AS total FROM orders GROUP BY ROLLUP (id) ORDER BY total DESC",
}


@pytest.mark.parametrize("subquery", SUBQUERIES.values(), ids=SUBQUERIES)
@pytest.mark.parametrize(
    "query",
    [
        "SELECT id FROM sorted WHERE id <> 4 LIMIT 2",
        "SELECT list(id), last(id) FROM sorted",
        "SELECT json_group_array(id) FROM sorted",
        "SELECT id, row_number() OVER (), lag(id) OVER (), last_value(id) OVER () FROM sorted",
        "SELECT unnest([id]) FROM sorted LIMIT 2",
        "SELECT count(*) FROM sorted",
    ],
)
def test_outer_query_observes_the_subquery_order(query, subquery):
    assert_matches_duckdb(f"WITH sorted AS ({subquery}) {query}")


def test_unused_order_keeps_no_state():
    plan = fedopt.optimize("SELECT count(*) FROM (FROM orders ORDER BY amount)", create_live_inputs())
    assert "unbounded" not in str(plan)


@pytest.mark.parametrize("placement", ["spe", "db"])
@pytest.mark.parametrize("timestamp", [1000, 1000.5, "2024-01-01T00:00:00"])
def test_keep_last_deduplication_breaks_ties_by_arrival_order(timestamp, placement):
    table = pa.table({"k": ["x"] * 3, "ts": [timestamp] * 3, "v": [1, 2, 3]})
    sql = "SELECT v FROM t QUALIFY row_number() OVER (PARTITION BY k ORDER BY ts DESC) = 1"
    for source in (table, iter(table.to_batches(1))):
        assert run_fedopt(sql, {"t": source}, placement=placement) == (["v"], {"(3,)": 1})
