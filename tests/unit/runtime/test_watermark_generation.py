"""Watermark generation and rate limiting, stepped directly with a manual clock."""

import numpy as np
import pyarrow as pa
import pytest
from support.manual_clock import ManualClock

from fedopt.connectors.options import SourceOptions
from fedopt.connectors.python.arrow_batches import ArrowProvenance
from fedopt.connectors.source import UnboundedSource
from fedopt.connectors.source_batch import PartitionState, SourceBatch, SourceProgress
from fedopt.execution.batch_config import BatchConfig
from fedopt.plan.event_time import WindowSpec
from fedopt.plan.expressions import Column
from fedopt.plan.nodes import EventTime, Scan
from fedopt.plan.time_domain import DAY, MAX_WATERMARK, MIN_WATERMARK, SECOND
from fedopt.plan.types import SqlType
from fedopt.runtime.metrics.stats import InputStats
from fedopt.runtime.scheduler.task import SourcePause
from fedopt.runtime.sources.bounded_watermarks import BoundedWatermarkGenerator
from fedopt.runtime.sources.prescan import BlockStatistics
from fedopt.runtime.sources.rate_limiter import RateLimiter
from fedopt.runtime.sources.timestamp_extraction import extract_rows
from fedopt.runtime.sources.watermark_generator import WatermarkGenerator

TIME_COLUMN = Column("ts", SqlType("TIMESTAMP"))
EVENT_TIME = EventTime(TIME_COLUMN, "ts", frozenset([WindowSpec(10 * SECOND, 10 * SECOND)]), delay=5 * SECOND)
"""Tumbling windows of 10 seconds, with a watermark delay of 5."""
SCAN = Scan((), "t", {TIME_COLUMN: "ts"}, None, {TIME_COLUMN: EVENT_TIME}, is_stream=True)
IDLE_TIMEOUT_SECONDS = 30


class PartitionedStub(UnboundedSource):
    label = "the stub"
    options = SourceOptions(idle_timeout=IDLE_TIMEOUT_SECONDS)
    partition_column = "partition"
    partition_count = 2

    def sample(self, columns):
        raise AssertionError("The generator must not read its source.")

    scan = sample


def build_source_batch(seconds, partition=0):
    timestamps = pa.array([second * SECOND for second in seconds], pa.timestamp("us"))
    batch = pa.record_batch({"ts": timestamps, "partition": [partition] * len(timestamps)})
    return SourceBatch.from_batch(batch, {}, ArrowProvenance("the stub", pa.table(batch)))


class GeneratorDriver:
    """Steps a `WatermarkGenerator`. Times are in seconds."""

    def __init__(self):
        self.clock = ManualClock()
        self.stats = InputStats()
        self.generator = WatermarkGenerator(EVENT_TIME, PartitionedStub(), self.stats, self.clock)

    def push(self, seconds, partition=0):
        """Return those of `seconds` that are on time."""
        rows = extract_rows(SCAN, build_source_batch(seconds, partition), 0, is_lenient=False)
        batch, _ = self.generator.remove_late_rows(rows, None)
        return [micros // SECOND for micros in batch.get_array(TIME_COLUMN).cast(pa.int64()).to_pylist()]

    def advance(self, *states, **options):
        """Return the watermark, or None if there is none yet."""
        self.generator.advance(SourceProgress(None, states), **options)
        return None if self.generator.watermark == MIN_WATERMARK else self.generator.watermark // SECOND


@pytest.fixture
def driver():
    return GeneratorDriver()


def test_watermark_is_the_last_window_end_before_the_slowest_partition_minus_the_delay(driver):
    driver.push([100], partition=0)
    assert driver.advance() is None
    driver.push([24], partition=1)
    assert driver.advance() == 10
    driver.push([25], partition=1)
    assert driver.advance() == 20


@pytest.mark.parametrize("batch_size", [1, 2, 6])
def test_lateness_does_not_depend_on_the_batch_size(driver, batch_size):
    seconds = [14, 3, 15, 9, 10, 1]
    on_time = []
    for start in range(0, len(seconds), batch_size):
        on_time += driver.push(seconds[start : start + batch_size])
        driver.advance()
    assert on_time == [14, 3, 15, 10]
    assert (driver.stats.late_rows, driver.stats.required_delay) == (2, 14 * SECOND)


def test_partition_is_ignored_only_if_drained_and_past_the_idle_timeout(driver):
    driver.push([15], partition=1)
    driver.clock.advance(IDLE_TIMEOUT_SECONDS - 1)
    driver.push([105], partition=0)
    assert driver.advance(PartitionState.BUSY, PartitionState.DRAINED) == 10
    driver.clock.advance(1)
    assert driver.advance(PartitionState.BUSY, PartitionState.BUSY) == 10
    assert driver.advance(PartitionState.BUSY, PartitionState.DRAINED) == 100


def test_partition_that_returns_from_idleness_drops_rows_behind_the_watermark(driver):
    driver.clock.advance(IDLE_TIMEOUT_SECONDS)
    driver.push([105], partition=0)
    assert driver.advance(PartitionState.BUSY, PartitionState.DRAINED) == 100
    assert driver.push([99, 100], partition=1) == [100]
    assert driver.advance() == 100


def test_idle_source_follows_the_clock_or_its_peers(driver):
    driver.push([105])
    driver.clock.advance(IDLE_TIMEOUT_SECONDS)
    assert driver.advance(PartitionState.DRAINED, PartitionState.DRAINED) == 130
    assert driver.generator.is_idle
    watermark = driver.advance(
        PartitionState.DRAINED, PartitionState.DRAINED, get_peer_watermark=lambda: 500 * SECOND
    )
    assert watermark == 500


def test_ended_partition_holds_the_watermark_only_of_an_open_stream(driver):
    driver.push([105], partition=0)
    driver.push([15], partition=1)
    assert driver.advance(PartitionState.BUSY, PartitionState.ENDED, keep_open=True) == 10
    assert driver.advance(PartitionState.BUSY, PartitionState.ENDED) == 100


def test_timestamp_far_ahead_of_the_wall_clock_is_an_error_until_the_clock_catches_up(driver):
    now = int(driver.clock.get_wall_time())
    rows = extract_rows(SCAN, build_source_batch([now, now + 2 * DAY // SECOND]), 0, is_lenient=False)
    checked_rows = driver.generator.reject_future_timestamps(rows)
    assert checked_rows.batch.length == 1
    assert "the stub, row 2" in str(checked_rows.error)
    driver.clock.advance(DAY / SECOND)
    assert driver.generator.reject_future_timestamps(rows).error is None


def test_bounded_watermark_is_the_minimum_unread_timestamp():
    generator = BoundedWatermarkGenerator([BlockStatistics(3, (minimum,)) for minimum in (10, 50, 30)])
    watermarks = [generator.get_watermark(offset) for offset in (0, 2, 3, 6, 9)]
    assert watermarks == [10, 10, 30, 30, MAX_WATERMARK - 1]
    generator.refine(0, np.array([20, 10, 40]))
    assert [generator.get_watermark(offset) for offset in range(4)] == [10, 10, 30, 30]
    assert BoundedWatermarkGenerator(None).get_watermark(1_000) == MIN_WATERMARK


def test_rate_limiter_releases_the_scheduled_rows_once_per_watermark_interval():
    clock = ManualClock(monotonic_time=0)
    limiter = RateLimiter(8, BatchConfig(1_000, latency=1), clock)
    events = []
    for item in limiter.release(build_source_batch(range(10))):
        if isinstance(item, SourcePause):
            clock.advance(item.until - clock.get_monotonic_time())
        else:
            events.append(
                (clock.get_monotonic_time(), item.num_rows if isinstance(item, SourceBatch) else "watermark")
            )
    assert events == [
        (0, 1),
        (0, "watermark"),
        (0.5, 4),
        (0.5, "watermark"),
        (1, 4),
        (1, "watermark"),
        (1.5, 1),
    ]
    assert limiter.last_scheduled_at == 9 / 8
