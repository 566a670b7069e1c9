"""When checkpoints are taken."""

import math

import pytest
from support.manual_clock import ManualClock

from fedopt.runtime.checkpoint_coordinator import MAX_TIME_FRACTION, MIN_INTERVAL_SECONDS, CheckpointSchedule

NO_SINK_DEADLINE = math.inf


@pytest.fixture
def clock():
    return ManualClock()


def take_checkpoint(schedule, clock, *, seconds, progress_token):
    """Advance `clock` to the deadline and through a checkpoint of `seconds`, and return its start time."""
    clock.advance(schedule.deadline - clock.get_monotonic_time())
    started_at = clock.get_monotonic_time()
    clock.advance(seconds)
    schedule.record_checkpoint(started_at, progress_token)
    return started_at


def test_fast_checkpoints_follow_the_minimum_interval(clock):
    schedule = CheckpointSchedule(clock)
    assert schedule.deadline == clock.get_monotonic_time() + MIN_INTERVAL_SECONDS
    started_at = take_checkpoint(schedule, clock, seconds=0.001, progress_token=1)
    assert schedule.deadline == started_at + MIN_INTERVAL_SECONDS


def test_slow_checkpoints_take_a_bounded_fraction_of_the_time(clock):
    schedule = CheckpointSchedule(clock)
    started_at = take_checkpoint(schedule, clock, seconds=3, progress_token=1)
    assert 3 / (schedule.deadline - started_at) == pytest.approx(MAX_TIME_FRACTION)


def test_a_checkpoint_without_progress_is_postponed(clock):
    schedule = CheckpointSchedule(clock)
    take_checkpoint(schedule, clock, seconds=0, progress_token=1)
    clock.advance(MIN_INTERVAL_SECONDS)
    assert not schedule.confirm(1, NO_SINK_DEADLINE)
    assert schedule.deadline == clock.get_monotonic_time() + MIN_INTERVAL_SECONDS


def test_progress_confirms_a_checkpoint_and_keeps_the_deadline(clock):
    schedule = CheckpointSchedule(clock)
    take_checkpoint(schedule, clock, seconds=0, progress_token=1)
    clock.advance(MIN_INTERVAL_SECONDS)
    assert schedule.confirm(2, NO_SINK_DEADLINE)
    assert schedule.deadline == clock.get_monotonic_time()


def test_a_sink_gets_a_checkpoint_without_progress_only_after_its_deadline(clock):
    schedule = CheckpointSchedule(clock)
    take_checkpoint(schedule, clock, seconds=0, progress_token=1)
    sink_deadline = clock.get_monotonic_time() + 60
    assert not schedule.confirm(1, sink_deadline)
    clock.advance(60)
    assert schedule.confirm(1, sink_deadline)
