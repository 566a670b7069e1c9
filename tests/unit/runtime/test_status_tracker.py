"""The rates and ages of a run's status, and the memory limit."""

import pytest
from support.manual_clock import ManualClock

from fedopt.runtime.memory_tracker import MemoryLimitError, MemoryTracker
from fedopt.runtime.metrics.stats import InputStats, OperatorStats, Stats
from fedopt.runtime.metrics.status import StatusTracker


def test_rates_cover_only_recent_seconds():
    clock = ManualClock()
    tracker = StatusTracker(clock)
    stats = Stats(inputs={"events": InputStats()}, operators={"filter_1": OperatorStats()})
    for row_count, cpu_seconds in [(9_000, 1), (100, 0.25), (100, 0.25)]:
        clock.advance(1)
        stats.inputs["events"].rows += row_count
        stats.operators["filter_1"].seconds += cpu_seconds
        status = tracker.get_status(stats)
    assert (status.inputs["events"].rate, status.operators["filter_1"].utilization) == (100, 0.25)


def test_ages_follow_the_clock():
    clock = ManualClock(monotonic_time=100, wall_time=1_000)
    input_stats = InputStats(watermark=990 * 10**6, last_row_at=[97, 98, float("inf")])
    status = StatusTracker(clock).get_status(Stats(inputs={"events": input_stats}, checkpointed_at=95))
    assert status.inputs["events"].watermark_lag == 10
    assert status.inputs["events"].silent_partitions == (0,)
    assert status.checkpoint_age == 5


def test_memory_limit_error_names_the_largest_operator_once():
    tracker = MemoryTracker(100 * 10**6, is_profiling=False)
    tracker.measure_memory("join_1", lambda: 80 * 10**6, OperatorStats())
    with pytest.raises(MemoryLimitError, match=r"join_1 holds 80 MB.* limit of 100 MB") as raised:
        tracker.measure_memory("aggregate_1", lambda: 30 * 10**6, OperatorStats())
    assert raised.value.operator == "join_1"
    stats = OperatorStats()
    tracker.measure_memory("aggregate_2", lambda: 60 * 10**6, stats)
    assert stats.state_bytes == 60 * 10**6
