"""PIVOT without an IN list infers its columns from bounded input at planning time."""

import pyarrow as pa
import pytest
from support.differential import TABLES, create_live_inputs, run_duckdb, run_fedopt

import fedopt


@pytest.mark.parametrize(
    "sql",
    [
        "PIVOT orders ON buyer USING sum(amount) GROUP BY id",
        "PIVOT orders ON id % 2, buyer IN ('bob') USING count(*) GROUP BY ts",
        "PIVOT orders ON id IN (SELECT id FROM regions ORDER BY id DESC) USING sum(amount)",
        "WITH x AS (FROM orders WHERE id > 3) SELECT id, Bob FROM (PIVOT x ON buyer USING sum(amount))",
    ],
)
def test_pivot_infers_columns_from_bounded_input(sql):
    assert run_fedopt(sql, TABLES) == run_duckdb(sql)
    with pytest.raises(fedopt.Error, match=r"List them, as in ON key IN"):
        fedopt.optimize(sql, create_live_inputs())


def test_pivot_over_windows_infers_columns_from_bounded_input():
    sql = """
        PIVOT (SELECT minute(window_start) AS m, id % 2 AS parity FROM TUMBLE(orders, ts, INTERVAL 1 MINUTE))
        ON parity USING count(*)
    """
    assert run_fedopt(sql, TABLES) == (["m", "0", "1"], {"(0, 1, 1)": 1, "(1, 1, 1)": 1, "(2, 0, 1)": 1})


def test_pivot_fails_on_a_value_absent_at_planning_time():
    plan = fedopt.optimize("PIVOT orders ON buyer USING sum(amount)", {"orders": TABLES["orders"][:2]})
    with pytest.raises(fedopt.Error, match="did not have when the query was planned: cy"):
        pa.table(plan.execute({"orders": TABLES["orders"]}))
