"""Cost profiles store corrections by subplan fingerprint, so those of release 0.1.0 must not change.

A mismatch means that a saved correction is silently ignored. The values were computed by that release.
"""

from typing import NamedTuple

import pytest
from support.logical_plans import bind_normalized_plan

from fedopt.optimizer.rules.parallelize import parallelize_all
from fedopt.plan.fingerprints import compute_fingerprint


class ReleasedPlan(NamedTuple):
    sql: str
    fingerprint: str
    parallel_fingerprint: str
    is_unbounded: bool = False


RELEASED_PLANS = {
    "filter_and_projection": ReleasedPlan(
        "SELECT s.b, x / 2 AS half FROM readings WHERE s.a > 0 LIMIT 5",
        "7eab712d5fc3d2e3",
        "7eab712d5fc3d2e3",
    ),
    "sliced_hop": ReleasedPlan(
        "SELECT k, avg(v), stddev(v) FROM HOP(events, ts, '1m', '5m') GROUP BY k, window_end",
        "70de794a63197239",
        "74e5eb74b9c3a668",
    ),
    "zoned_window": ReleasedPlan(
        "SET TimeZone = 'Europe/Berlin'; SELECT count(*) FROM TUMBLE((SELECT ts::TIMESTAMPTZ AS t FROM "
        "events), t, '1 day') GROUP BY window_end",
        "5962dbe2dd3e837c",
        "5962dbe2dd3e837c",
    ),
    "session": ReleasedPlan(
        "SELECT k, sum(v) FROM SESSION(TABLE events PARTITION BY k, DESCRIPTOR(ts), INTERVAL '30' "
        "SECOND) GROUP BY k, window_end",
        "06892cb03fbd64cd",
        "adec5118ccd2bce2",
    ),
    "over": ReleasedPlan(
        "SELECT sum(v) OVER (PARTITION BY k ORDER BY ts ROWS 2 PRECEDING) FROM events",
        "7149c2308d18319f",
        "a8c6af0e3dd3177d",
    ),
    "interval_join": ReleasedPlan(
        "SELECT v, w FROM events JOIN others ON k = id AND seen BETWEEN ts AND ts + INTERVAL 5 SECOND",
        "1da204b421911e9b",
        "5204a60b213e0061",
    ),
    "asof_join": ReleasedPlan(
        "SELECT v, w FROM events ASOF JOIN others ON k = id AND ts >= seen",
        "e1f2577942b769d4",
        "2038b078b0aba74f",
    ),
    "shared_cte_and_sort": ReleasedPlan(
        "WITH c AS (SELECT k, v FROM events WHERE v > 0) SELECT a.v, b.v FROM c a JOIN c b USING (k) "
        "ORDER BY 1, 2",
        "608a1eb891ec0f90",
        "608a1eb891ec0f90",
    ),
    "union_with_table": ReleasedPlan(
        "SELECT k FROM events UNION ALL SELECT k FROM names",
        "d10c68091b82b1ce",
        "d10c68091b82b1ce",
        is_unbounded=True,
    ),
    "time_bucket": ReleasedPlan(
        "CREATE TABLE events (WATERMARK FOR ts AS ts); SELECT date_trunc('day', ts), sum(v) FROM events"
        " GROUP BY 1",
        "331e6f538d229aa1",
        "9f4e19b573df791a",
        is_unbounded=True,
    ),
    "changelog": ReleasedPlan(
        "SELECT k, count(*) FROM changes GROUP BY k",
        "709086f9b4592729",
        "278595004e40998c",
        is_unbounded=True,
    ),
    "passthrough_rollup": ReleasedPlan(
        "SELECT k, sum(v) FROM TUMBLE(events, ts, '1m') GROUP BY window_end, ROLLUP (k)",
        "701f812be0aa0d8d",
        "701f812be0aa0d8d",
    ),
    "passthrough_unnest": ReleasedPlan(
        "SELECT unnest([k, v]) FROM events", "903ccf0da02f8276", "903ccf0da02f8276", is_unbounded=True
    ),
    "passthrough_subquery": ReleasedPlan(
        "SELECT v FROM events WHERE v > (SELECT avg(w) FROM others)", "53c3f1a6256ca8dc", "53c3f1a6256ca8dc"
    ),
    "passthrough_distinct_on": ReleasedPlan(
        "SELECT DISTINCT ON (k) k, v FROM events", "21cda2ae8fb46a3c", "fb6eaf0d93315da2", is_unbounded=True
    ),
    "passthrough_except": ReleasedPlan(
        "SELECT k FROM events EXCEPT SELECT id FROM others",
        "cb143e8f739c29eb",
        "5847b949aa6d7f6c",
        is_unbounded=True,
    ),
    "passthrough_first": ReleasedPlan(
        "SELECT first(v) FROM events GROUP BY ROLLUP (k)", "ce5cbf4b2a2ec932", "ce5cbf4b2a2ec932"
    ),
}


@pytest.mark.parametrize("released", RELEASED_PLANS.values(), ids=RELEASED_PLANS.keys())
def test_fingerprint_equals_released_fingerprint(released):
    plan = bind_normalized_plan(released.sql, is_unbounded=released.is_unbounded)
    assert compute_fingerprint(plan.root) == released.fingerprint
    assert compute_fingerprint(parallelize_all(plan, 2).root) == released.parallel_fingerprint
