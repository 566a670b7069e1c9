"""Join reordering, through the public API."""

import numpy as np
import pytest
from support.datasets import generate_events
from support.oracle import assert_matches_oracle

import fedopt


def build_wide_join_sql(input_count):
    subqueries = [
        f"(SELECT window_end, k, max(x) AS v{index} FROM TUMBLE(events, ts, INTERVAL 20 SECONDS)"
        f" WHERE x > -{index + 1} GROUP BY ALL)"
        for index in range(input_count)
    ]
    joins = " ".join(f"JOIN {subquery} USING (window_end, k)" for subquery in subqueries[1:])
    return f"FROM {subqueries[0]} {joins}"


@pytest.mark.parametrize("input_count", [8, 16])
def test_wide_join_matches_the_oracle(input_count):
    inputs = {"events": generate_events(np.random.default_rng(3), 200)}
    expected = assert_matches_oracle(build_wide_join_sql(input_count), inputs)
    assert expected.num_rows > 5


STAR_JOIN_SQL = """
CREATE TABLE clicks (ts TIMESTAMP, page INT, visitor INT, WATERMARK FOR ts AS ts);
CREATE TABLE tags (page INT, tag TEXT);
CREATE TABLE staff (visitor INT);
SELECT tag FROM clicks JOIN tags USING (page) JOIN staff USING (visitor)
"""
STATISTICS = {
    "clicks": {"distinct": {"page": 1000, "visitor": 100_000}},
    "tags": {"rows": 20_000, "distinct": {"page": 1000}},
    "staff": {"rows": 10},
}


@pytest.mark.parametrize(
    ("order", "expected_keys"), [("auto", ["visitor", "page"]), ("written", ["page", "visitor"])]
)
def test_selective_join_runs_first_unless_the_written_order_is_requested(order, expected_keys):
    plan = fedopt.optimize(STAR_JOIN_SQL, statistics=STATISTICS, join_order=order, placement="spe")
    lookups = [operator.steps[operator.name] for operator in plan.operators if "lookup" in operator.name]
    assert lookups == [f"on {key}" for key in expected_keys]


def test_reordering_keeps_an_implied_equality_within_one_input():
    sql = """
    SELECT a.x, b.x AS bx, c.x AS cx
    FROM TUMBLE(events, ts, INTERVAL 9 SECONDS) a, TUMBLE(events, ts, INTERVAL 9 SECONDS) b,
         TUMBLE(events, ts, INTERVAL 9 SECONDS) c
    WHERE a.window_end = b.window_end AND c.window_end = b.window_end
      AND a.n = b.n AND a.k = b.n AND c.n = a.n AND a.x + b.x < c.x
    """
    assert assert_matches_oracle(sql, {"events": generate_events(np.random.default_rng(8), 150)}).num_rows
