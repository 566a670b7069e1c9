"""Name resolution: schema-qualified columns, hidden columns under `*`, and the columns of views."""

import pytest
from support.differential import TABLES, assert_matches_duckdb, create_live_inputs, run_duckdb, run_fedopt

import fedopt


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT main.orders.id, memory.main.orders.buyer, memory.orders.amount FROM main.orders",
        "SELECT main.orders.buyer, count(*) AS n FROM orders GROUP BY ROLLUP (main.orders.buyer)",
        'SELECT "main"."orders"."id" FROM memory.main.orders WHERE main.orders.amount > 7',
        "SELECT main.inner_struct.id FROM (SELECT {'inner_struct': {'id': id}} AS main FROM orders)",
    ],
)
def test_column_may_be_qualified_by_the_default_schema(sql):
    assert_matches_duckdb(sql)


def test_qualified_column_preserves_the_location_of_a_later_error():
    with pytest.raises(fedopt.SqlError, match="Line 1, column 24: There is no column missing"):
        fedopt.optimize("SELECT main.orders.id, missing FROM orders", TABLES)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT DISTINCT ON (buyer) * FROM orders ORDER BY buyer, _offset DESC",
        "SELECT DISTINCT ON (buyer) o.*, _offset AS n FROM orders o ORDER BY buyer, _offset",
        "SELECT COLUMNS(*), id * 2 AS doubled FROM orders WHERE _offset > 1",
        "SELECT * EXCLUDE ts, #1 AS first_column FROM orders WHERE _offset > 1",
        "SELECT * EXCLUDE (ts) REPLACE (#3 AS id) FROM orders WHERE _offset > 1",
        "FROM orders WHERE _offset > #1 - 2 AND #3 > 7",
        "SELECT DISTINCT * EXCLUDE (id, amount, ts) FROM orders WHERE _offset < #1",
        "WITH RECURSIVE o AS (FROM orders WHERE _offset > 1) FROM o UNION FROM orders WHERE _offset = 0",
        "WITH RECURSIVE o AS (SELECT _offset AS _offset, id FROM orders) SELECT * FROM o",
    ],
)
def test_star_omits_hidden_columns_in_a_passthrough_query(sql):
    # The rows of `orders` are in the order of their ids, which start at 1.
    column_names, row_counts = run_duckdb(
        sql.replace("AS _offset", "AS _OFFSET").replace("_offset", "(id - 1)")
    )
    expected = ([name.lower() for name in column_names], row_counts)
    assert "as written" in str(fedopt.optimize(sql, create_live_inputs()))
    assert run_fedopt(sql, TABLES) == expected
    assert run_fedopt(sql, create_live_inputs()) == expected


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT count(DISTINCT v.names) AS n FROM v",
        "SELECT count(*) AS n FROM (SELECT id FROM main.v AS w WHERE w.names = ['BOB'])",
        "WITH orders AS (SELECT 1 AS id) SELECT count(*) AS n FROM v a JOIN v b USING (names), orders",
        "WITH c AS (FROM v WHERE id > 1) SELECT count(DISTINCT names) AS n FROM c",
        "CREATE VIEW w AS FROM v WHERE id > 1; SELECT count(*) AS n FROM w GROUP BY names",
    ],
)
def test_view_preserves_a_collation_within_a_list(sql):
    assert_matches_duckdb(f"CREATE VIEW v (names) AS SELECT [buyer COLLATE NOCASE], id FROM orders; {sql}")


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT DISTINCT ON (1) id % 2, id FROM orders WHERE id < 3",
        "SELECT DISTINCT ON (id, buyer) amount + 1, upper(buyer) FROM orders",
        "SELECT DISTINCT ON (id) (amount * 2) FROM orders",
    ],
)
def test_unaliased_item_after_distinct_on_has_duckdbs_name(sql):
    assert_matches_duckdb(sql)
