"""How far back in event time the output of each kind of node depends on its inputs."""

import pytest
from support.logical_plans import bind_normalized_plan

from fedopt.plan.event_time import Lookback
from fedopt.plan.nodes import Aggregate, AsOfJoin, Filter, Join, Over, SessionWindow, Window, walk_post_order
from fedopt.plan.time_domain import SECOND

ANY_AGE = Lookback(0, is_bounded=False)
OVER_SQL = "SELECT sum(v) OVER (PARTITION BY k ORDER BY ts {}) FROM events"


@pytest.mark.parametrize(
    ("sql", "node_type", "expected_lookbacks"),
    [
        ("SELECT k FROM events WHERE v > 0", Filter, [Lookback(0)]),
        ("SELECT v FROM HOP(events, ts, '10s', '30s')", Window, [Lookback(30 * SECOND)]),
        ("SELECT sum(v) FROM TUMBLE(events, ts, '10s') GROUP BY window_end", Aggregate, [Lookback(0)]),
        ("SELECT sum(v) FROM TUMBLE(events, ts, '10s') GROUP BY k", Aggregate, [ANY_AGE]),
        (
            "SELECT v FROM SESSION(TABLE events, DESCRIPTOR(ts), INTERVAL '5' SECOND)",
            SessionWindow,
            [ANY_AGE],
        ),
        (OVER_SQL.format("RANGE INTERVAL 5 SECOND PRECEDING"), Over, [Lookback(5 * SECOND)]),
        (OVER_SQL.format("ROWS 2 PRECEDING"), Over, [ANY_AGE]),
        (OVER_SQL.format("RANGE UNBOUNDED PRECEDING"), Over, [ANY_AGE]),
        (
            # A left row waits 2 s for its last match, which is 5 s after its first.
            "SELECT v, w FROM events LEFT JOIN others"
            " ON seen BETWEEN ts - INTERVAL 3 SECOND AND ts + INTERVAL 2 SECOND",
            Join,
            [Lookback(2 * SECOND), Lookback(5 * SECOND)],
        ),
        ("SELECT v, w FROM events ASOF JOIN others ON ts >= seen", AsOfJoin, [Lookback(0), ANY_AGE]),
    ],
)
def test_lookbacks_of_node(sql, node_type, expected_lookbacks):
    (node,) = [
        node for node in walk_post_order(bind_normalized_plan(sql).root) if isinstance(node, node_type)
    ]
    assert list(node.lookbacks) == expected_lookbacks
