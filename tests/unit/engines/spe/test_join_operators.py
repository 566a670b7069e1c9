"""The SPE's joins. Port 0 is the left input, and times are in microseconds."""

import pytest
from support.operator_harness import FINAL_WATERMARK, Watermark, sum_changes

NAMES = {"id": [1, 2, 2, None], "label": ["one", "two", "deux", "none"]}
TUMBLING_JOIN = """SELECT v, e.window_start, w FROM TUMBLE(events, ts, INTERVAL 10 MICROSECONDS) e
    LEFT JOIN TUMBLE(others, seen, INTERVAL 10 MICROSECONDS) o ON e.window_end = o.window_end AND k = id"""
INTERVAL_CONDITION = "k = id AND seen BETWEEN ts - INTERVAL 5 MICROSECONDS AND ts + INTERVAL 2 MICROSECONDS"


@pytest.mark.parametrize(
    ("join_type", "columns", "expected"),
    [
        ("INNER", "v, label", [(20, "two"), (20, "deux"), (10, "one")]),
        ("LEFT", "v, label", [(20, "two"), (20, "deux"), (0, None), (30, None), (10, "one")]),
        ("SEMI", "v", [(20,), (10,)]),
        ("ANTI", "v", [(0,), (30,)]),
    ],
)
def test_lookup_join_keeps_the_order_of_the_stream(create_harness, join_type, columns, expected):
    sql = f"SELECT {columns} FROM events {join_type} JOIN names ON k = id"
    harness = create_harness(sql, "lookup_1", table=NAMES)
    assert harness.process_rows(k=[2, None, 3, 1], v=[20, 0, 30, 10]) == expected
    assert harness.process_watermark(7) == [Watermark(7)]


def test_window_join_waits_for_both_inputs_and_stays_within_a_window(create_harness):
    harness = create_harness(TUMBLING_JOIN, "join_1")
    harness.process_rows(0, ts=[0, 1, 10], k=[1, None, 1], v=[1, 2, 3])
    assert harness.process_watermark(20, port=0) == []
    harness.process_rows(1, seen=[9, 9, 20], id=[1, None, 1], w=[7, 8, 9])
    assert harness.process_watermark(10, port=1) == [(1, 0, 7), (2, 0, None), Watermark(19)]
    assert harness.finish() == [(3, 10, None), FINAL_WATERMARK]


@pytest.mark.parametrize(
    ("join_type", "columns", "expected"),
    [
        ("INNER", "v, w", [(1, 5), (1, 12)]),
        ("LEFT", "v, w", [(1, 5), (1, 12), (2, None), (3, None)]),
        ("SEMI", "v", [(1,)]),
        ("ANTI", "v", [(2,), (3,)]),
    ],
)
def test_interval_join_includes_both_bounds(create_harness, join_type, columns, expected):
    sql = f"SELECT {columns} FROM events {join_type} JOIN others ON {INTERVAL_CONDITION}"
    harness = create_harness(sql, "join_1")
    harness.process_rows(0, ts=[10, 10, 10], k=[1, 2, None], v=[1, 2, 3])
    harness.process_rows(1, seen=[4, 5, 10], id=[1, 1, None], w=[4, 5, 10])
    assert all(isinstance(element, Watermark) for element in harness.process_watermark_on_all_ports(12))
    harness.process_rows(1, seen=[12, 13], id=[1, 1], w=[12, 13])
    assert harness.finish() == [*expected, FINAL_WATERMARK]


def test_left_interval_join_pads_a_row_whose_matches_fail_the_residual(create_harness):
    harness = create_harness(
        f"SELECT v, w FROM events LEFT JOIN others ON {INTERVAL_CONDITION} AND v < w", "join_1"
    )
    harness.process_rows(0, ts=[10, 10], k=[1, 1], v=[1, 9])
    harness.process_rows(1, seen=[10], id=[1], w=[5])
    assert harness.finish() == [(1, 5), (9, None), FINAL_WATERMARK]


def test_as_of_join_retains_the_latest_row_of_each_key(create_harness):
    harness = create_harness(
        "SELECT v, w FROM events ASOF LEFT JOIN others ON k = id AND ts >= seen", "asof_1"
    )
    harness.process_rows(1, seen=[2, 1], id=[1, 1], w=[20, 10])
    harness.process_rows(0, ts=[0, 1], k=[1, 1], v=[0, 1])
    assert harness.process_watermark_on_all_ports(100) == [(0, None), (1, 10), Watermark(100)]
    harness.process_rows(0, ts=[500, 500], k=[1, 2], v=[2, 3])
    assert harness.finish() == [(2, 20), (3, None), FINAL_WATERMARK]


def test_streaming_join_emits_no_pair_outside_both_results(create_harness):
    harness = create_harness("SELECT v, w FROM changes JOIN other_changes ON k = id", "join_1")
    assert harness.process_mini_batch(0, k=[1, None], v=[10, 11]) == []
    assert harness.process_mini_batch(1, id=[1, None], w=[20, 21]) == [(10, 20, 1)]
    harness.process_rows(0, k=[1, 1], v=[10, 30], weight=[-1, 1])
    harness.process_rows(1, id=[1, 1], w=[20, 40], weight=[-1, 1])
    assert harness.flush() == [(10, 20, -1), (30, 40, 1)]


def test_streaming_join_applies_its_residual_condition(create_harness):
    harness = create_harness("SELECT v, w FROM changes JOIN other_changes ON k = id AND v < w", "join_1")
    harness.process_mini_batch(0, k=[1, 1, 1], v=[1, 1, 9])
    assert harness.process_mini_batch(1, id=[1], w=[0]) == []
    assert sum_changes(harness.process_mini_batch(1, id=[1], w=[5])) == {(1, 5): 2}


@pytest.mark.parametrize(
    ("join_type", "columns", "without_match", "with_match"),
    [
        ("LEFT", "v, w", {(10, None): 1}, {(10, 20): 1}),
        ("SEMI", "v", {}, {(10,): 1}),
        ("ANTI", "v", {(10,): 1}, {}),
    ],
)
def test_streaming_join_follows_the_first_and_last_match(
    create_harness, join_type, columns, without_match, with_match
):
    harness = create_harness(
        f"SELECT {columns} FROM changes {join_type} JOIN other_changes ON k = id", "join_1"
    )
    changes = harness.process_mini_batch(0, k=[1], v=[10])
    assert sum_changes(changes) == without_match
    changes += harness.process_mini_batch(1, id=[1], w=[20])
    assert sum_changes(changes) == with_match
    changes += harness.process_mini_batch(1, id=[1], w=[20], weight=[-1])
    assert sum_changes(changes) == without_match
