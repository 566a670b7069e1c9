"""Window functions ordered by event time. Times are in microseconds."""

import pytest
from support.operator_harness import FINAL_WATERMARK, Watermark


@pytest.mark.parametrize(
    ("function", "frame", "expected"),
    [
        ("row_number()", "", [1, 2, 3, 4]),
        ("lag(v, 2, -1)", "", [-1, -1, 1, 2]),
        ("sum(v)", "", [1, 7, 7, 15]),
        ("sum(v)", "ROWS 1 PRECEDING", [1, 3, 6, 12]),
        ("sum(v)", "ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING", [None, 1, 3, 7]),
        ("sum(v)", "RANGE INTERVAL 5 MICROSECONDS PRECEDING", [1, 7, 7, 14]),
    ],
)
def test_frame_reaches_rows_that_were_already_emitted(create_harness, function, frame, expected):
    harness = create_harness(
        f"SELECT {function} OVER (PARTITION BY k ORDER BY ts {frame}) FROM events", "over_1"
    )
    rows = [(value,) for value in expected]
    assert harness.process_rows(ts=[5, 0, 5], k=[1, 1, 1], v=[2, 1, 4]) == []
    assert harness.process_watermark(5) == [rows[0], Watermark(5)]
    assert harness.process_watermark(10) == [rows[1], rows[2], Watermark(10)]
    harness.process_rows(ts=[10], k=[1], v=[8])
    assert harness.finish() == [rows[3], FINAL_WATERMARK]


def test_keys_do_not_share_a_frame(create_harness):
    harness = create_harness("SELECT v, lag(v) OVER (PARTITION BY k ORDER BY ts) FROM events", "over_1")
    harness.process_rows(ts=[0, 1, 2, 3], k=[1, None, 1, None], v=[10, 20, 30, 40])
    assert harness.finish() == [(10, None), (20, None), (30, 10), (40, 20), FINAL_WATERMARK]


def test_deduplication_emits_only_the_first_row_of_a_key(create_harness):
    sql = "SELECT v FROM events QUALIFY row_number() OVER (PARTITION BY k ORDER BY ts) = 1"
    harness = create_harness(sql, "over_1")
    harness.process_rows(ts=range(9, -1, -1), k=[1] * 10, v=range(10))
    assert harness.process_watermark(10) == [(9, 1), Watermark(10)]
    harness.process_rows(ts=[10, 11], k=[1, 2], v=[10, 11])
    assert harness.finish() == [(11, 1), FINAL_WATERMARK]
