"""The operators that evaluate tumbling, hopping and session windows. Times are in microseconds."""

import pytest
from support.operator_harness import FINAL_WATERMARK, Watermark

from fedopt.errors import ExecutionError

TUMBLE = "TUMBLE(events, ts, INTERVAL 10 MICROSECONDS)"
HOP = "HOP(events, ts, INTERVAL 10 MICROSECONDS, INTERVAL 30 MICROSECONDS)"
SESSION = "SESSION(events PARTITION BY k, ts, INTERVAL 5 MICROSECONDS)"
HOUR = 3_600 * 10**6


def get_rows(output):
    return [element for element in output if not isinstance(element, Watermark)]


def test_tumbling_window_is_half_open_and_closes_at_its_end(create_harness):
    harness = create_harness(f"SELECT window_end, k, sum(v) FROM {TUMBLE} GROUP BY ALL", "aggregate_1")
    assert harness.process_rows(ts=[10, 9, 0], k=[1, 1, 1], v=[100, 2, 1]) == []
    assert harness.process_watermark(9) == [Watermark(9)]
    assert harness.process_watermark(10) == [(10, 1, 3), Watermark(19)]
    assert harness.process_watermark(19) == []
    assert harness.finish() == [(20, 1, 100), FINAL_WATERMARK]


def test_first_null_operand_keeps_earlier_results_non_null(create_harness):
    harness = create_harness(f"SELECT window_end, k, max(v) FROM {HOP} GROUP BY ALL", "aggregate_1")
    harness.process_rows(ts=[0, 10], k=[1, 2], v=[-7, -8])
    assert get_rows(harness.process_watermark(10)) == [(10, 1, -7)]
    harness.process_rows(ts=[10], k=[None], v=[None])
    assert get_rows(harness.process_watermark(20)) == [(20, 1, -7), (20, 2, -8), (20, None, None)]


def test_hopping_windows_combine_slices_and_skip_gaps(create_harness):
    harness = create_harness(f"SELECT window_end, sum(v) FROM {HOP} GROUP BY ALL", "aggregate_1")
    harness.process_rows(ts=[25, 0, 10], v=[4, 1, 2])
    assert get_rows(harness.process_watermark(30)) == [(10, 1), (20, 3), (30, 7)]
    harness.process_rows(ts=[30, 1_000], v=[8, 16])
    assert get_rows(harness.process_watermark(40)) == [(40, 14)]
    assert get_rows(harness.finish()) == [(50, 12), (60, 8), (1_010, 16), (1_020, 16), (1_030, 16)]


def test_cumulative_windows_restart_at_their_maximum_size(create_harness):
    windows = "CUMULATE(events, ts, INTERVAL 10 MICROSECONDS, INTERVAL 20 MICROSECONDS)"
    harness = create_harness(f"SELECT window_end, sum(v) FROM {windows} GROUP BY ALL", "aggregate_1")
    harness.process_rows(ts=[0, 10, 20], v=[1, 2, 4])
    assert get_rows(harness.process_watermark(10)) == [(10, 1)]
    assert get_rows(harness.finish()) == [(20, 3), (30, 4), (40, 4)]


@pytest.mark.parametrize(
    ("sql", "stage_name", "expected_row"),
    [
        (f"SELECT window_end, sum(v) FROM {HOP} GROUP BY ALL", "aggregate_1", (30, 1)),
        (f"SELECT v, window_end FROM {HOP}", "project_1", (1, 30)),
    ],
)
def test_incomplete_windows_are_skipped(create_harness, sql, stage_name, expected_row):
    harness = create_harness(sql, stage_name)
    harness.operator.skip_incomplete_windows(20)
    harness.process_rows(ts=[5], v=[1])
    assert harness.finish() == [expected_row, FINAL_WATERMARK]


def test_closing_many_windows_emits_intermediate_watermarks(create_harness):
    sql = f"SELECT window_end, count(*) FROM {TUMBLE} GROUP BY ALL"
    harness = create_harness(sql, "aggregate_1", batch_rows=1)
    harness.process_rows(ts=range(0, 60, 10))
    rows = [(end, 1) for end in range(10, 70, 10)]
    assert harness.finish() == [*rows[:4], Watermark(49), *rows[4:], FINAL_WATERMARK]


def test_sum_overflow_is_an_error(create_harness):
    sql = (
        f"SELECT window_end, sum(n) FROM (SELECT window_end, v::DECIMAL(38) AS n FROM {TUMBLE}) GROUP BY ALL"
    )
    harness = create_harness(sql, "aggregate_1")
    harness.process_rows(ts=[0, 0], window_end=[10, 10], n=[6 * 10**37] * 2)
    with pytest.raises(ExecutionError, match="overflows 38 digits"):
        harness.finish()


def test_window_assigner_repeats_a_row_as_each_window_closes(create_harness):
    harness = create_harness(f"SELECT v, window_end FROM {HOP}", "project_1")
    assert harness.process_rows(ts=[15, 5], v=[2, 1]) == []
    assert harness.process_watermark(10) == [(1, 10), Watermark(19)]
    assert get_rows(harness.process_watermark(30)) == [(1, 20), (2, 20), (1, 30), (2, 30)]
    assert harness.finish() == [(2, 40), FINAL_WATERMARK]


def test_zoned_window_assigner_follows_a_clock_change(create_harness):
    sql = """SET TimeZone = 'Europe/Berlin';
        SELECT window_start, window_end FROM TUMBLE(instants, ts, INTERVAL 1 DAY)"""
    harness = create_harness(sql, "window_1")
    start_of_short_day = 1_711_839_600 * 10**6  # 2024-03-31 00:00 in Berlin
    assert harness.process_rows(ts=[start_of_short_day]) == [
        (start_of_short_day, start_of_short_day + 23 * HOUR)
    ]
    assert harness.finish() == [FINAL_WATERMARK]


def test_window_top_n_ranks_each_window_and_key(create_harness):
    sql = f"""SELECT window_end, k, v, row_number() OVER (PARTITION BY window_end, k ORDER BY v DESC) AS rank
        FROM {TUMBLE} QUALIFY rank <= 2"""
    harness = create_harness(sql, "over_1", batch_rows=2)
    harness.process_rows(ts=[0, 1, 2], k=[1, 1, 2], v=[5, None, 1])
    harness.process_rows(ts=[3, 4, 10], k=[1, 1, 1], v=[7, 6, 0])
    assert get_rows(harness.process_watermark(10)) == [(1, 7, 10, 1), (1, 6, 10, 2), (2, 1, 10, 1)]
    assert harness.finish() == [(1, 0, 20, 1), FINAL_WATERMARK]


def test_session_includes_a_row_at_exactly_the_gap(create_harness):
    sql = f"SELECT k, sum(v), window_start, window_end FROM {SESSION} GROUP BY ALL"
    harness = create_harness(sql, "session_1")
    harness.process_rows(ts=[0], k=[1], v=[1])
    assert harness.process_watermark(5) == [Watermark(5)]
    harness.process_rows(ts=[11, 5, 6], k=[1, 1, 2], v=[4, 2, None])
    assert harness.process_watermark(10) == [Watermark(10)]
    assert harness.process_watermark(11) == [(1, 3, 0, 10), Watermark(11)]
    assert harness.finish() == [(2, None, 6, 11), (1, 4, 11, 16), FINAL_WATERMARK]


def test_session_rows_leave_together_with_their_bounds(create_harness):
    harness = create_harness(f"SELECT v, window_start, window_end FROM {SESSION}", "session_1")
    harness.process_rows(ts=[0, 1, 4, 20], k=[1, 2, 1, 1], v=[10, 11, 12, 13])
    assert harness.process_watermark(7) == [(11, 1, 6), Watermark(7)]
    assert harness.finish() == [(10, 0, 9), (12, 0, 9), (13, 20, 25), FINAL_WATERMARK]
