"""Rate limiting, which gives the replay of a bounded input the timing of an unbounded one."""

from collections.abc import Iterator

from fedopt.common.clock import Clock
from fedopt.connectors.source_batch import SourceBatch
from fedopt.execution.batch_config import BatchConfig
from fedopt.runtime.scheduler.task import SourcePause

_MAX_PAUSE_SECONDS = 60


class WatermarkRequest:
    """Tells the source reader to emit watermarks for the rows released so far."""


class RateLimiter:
    """Releases row `n` at `n / rate` seconds after the first, with a watermark per watermark interval."""

    def __init__(self, rate: float, config: BatchConfig, clock: Clock) -> None:
        self.last_scheduled_at = 0.0
        """The monotonic time for which the latest released row was scheduled."""
        self._rate = rate
        self._config = config
        self._clock = clock
        self._started_at: float | None = None
        self._next_watermark_at = 0.0
        self._released_count = 0
        self._rows_since_watermark = 0

    def release(self, source_batch: SourceBatch) -> Iterator[SourceBatch | WatermarkRequest | SourcePause]:
        """Yield `source_batch` in slices as its rows become due, with watermark requests and pauses.

        The first call starts the schedule. The caller must honor each pause.
        """
        if self._started_at is None:
            self._started_at = self._clock.get_monotonic_time()
        start = 0
        while start < source_batch.num_rows:
            now = self._clock.get_monotonic_time()
            scheduled_count = int((now - self._started_at) * self._rate) + 1 - self._released_count
            row_count = min(scheduled_count, source_batch.num_rows - start)
            if row_count:
                self._released_count += row_count
                self._rows_since_watermark += row_count
                self.last_scheduled_at = self._started_at + (self._released_count - 1) / self._rate
                yield source_batch.slice(start, row_count)
                start += row_count
            is_caught_up = row_count == scheduled_count
            is_overdue = now >= self._next_watermark_at + self._config.watermark_interval
            if self._rows_since_watermark >= (
                1 if is_caught_up or is_overdue else self._config.source_watermark_rows
            ):
                self._rows_since_watermark = 0
                self._next_watermark_at = now + self._config.watermark_interval
                yield WatermarkRequest()
            if is_caught_up:
                next_row_at = self._started_at + self._released_count / self._rate
                yield SourcePause(max(self._next_watermark_at, min(next_row_at, now + _MAX_PAUSE_SECONDS)))
