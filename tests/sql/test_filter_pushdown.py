"""A predicate is pushed down only if it cannot fail on rows that the query excludes."""

import pyarrow as pa
import pytest
from support.datasets import make_timestamps
from support.oracle import run_query

import fedopt


@pytest.mark.parametrize(
    ("condition", "is_pushed_down"),
    [
        ("s LIKE '%a%'", True),
        ("s NOT ILIKE s", True),
        ("s || 'a' = 'b'", True),
        ("left(s, 2) = 'a'", True),
        ("extract(year FROM ts) = 1970", True),
        ("s LIKE s ESCAPE '!'", False),
        ("substring(s, n) = 'a'", False),
        ("s::INT > 0", False),
    ],
)
def test_only_infallible_condition_is_pushed_below_a_join(condition, is_pushed_down):
    sql = f"""CREATE TABLE t (k INT, s VARCHAR, n BIGINT, ts TIMESTAMP, WATERMARK FOR ts AS ts);
        CREATE TABLE u (k INT);
        SELECT k FROM t JOIN u USING (k) WHERE {condition}"""
    steps = [name for operator in fedopt.optimize(sql).operators for name in operator.steps]
    assert (steps.index("filter_1") < steps.index("lookup_1")) == is_pushed_down


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT 6 // n FROM TUMBLE(t, ts, INTERVAL 1 HOUR) WHERE n + 0 <> 0 AND 6 // n > 1",
        "SELECT q FROM (SELECT 6 // n AS q, n + 0 AS m FROM TUMBLE(t, ts, INTERVAL 1 HOUR)) WHERE m <> 0",
        "SELECT n FROM TUMBLE(t, ts, INTERVAL 1 HOUR) JOIN (SELECT 2 AS n) USING (n) WHERE 6 // n > 1",
        "SELECT CASE WHEN n <> 0 THEN 6 // n END FROM TUMBLE(t, ts, INTERVAL 1 HOUR)"
        " WHERE ts > '1970-01-01' OR n = 0 LIMIT 1",
        "SELECT sum(6 // n) FILTER (WHERE n <> 0) FROM TUMBLE(t, ts, INTERVAL 1 HOUR) GROUP BY window_end",
    ],
)
@pytest.mark.parametrize("placement", ["spe", "db"])
def test_excluded_rows_raise_no_error(sql, placement):
    inputs = {"t": pa.table({"ts": make_timestamps([1, 2]), "n": [2, 0]})}
    assert run_query(sql, inputs, placement=placement).num_rows == 1
