"""Bounded-out-of-orderness watermarks, which trail the maximum timestamp of each partition by a delay."""

import logging
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedopt.common.clock import Clock
from fedopt.connectors.source import Source, UnboundedSource
from fedopt.connectors.source_batch import PartitionState, RowError, RowErrors, SourceProgress
from fedopt.execution.batch import Batch, Integers
from fedopt.execution.timestamps import get_processing_time
from fedopt.plan.nodes import EventTime
from fedopt.plan.time_domain import DAY, MIN_WATERMARK, SECOND
from fedopt.runtime.metrics.stats import InputStats
from fedopt.runtime.sources.rejected_rows import format_delay
from fedopt.runtime.sources.timestamp_extraction import ScannedRows, mask_null_timestamps

_logger = logging.getLogger("fedopt")


class WatermarkGenerator:
    """Generates the watermark of one scan, and finds its late rows.

    Lateness is decided row by row, against the earlier rows of the same partition, so that it does not
    depend on the batch size. The watermark never moves backward. All event times are in microseconds.
    """

    def __init__(self, event_time: EventTime, source: Source, stats: InputStats, clock: Clock) -> None:
        self._event_time = event_time
        self._delay = event_time.delay or 0
        self._source_options = source.options
        self._unbounded_source = source if isinstance(source, UnboundedSource) else None
        self._stats = stats
        self._clock = clock
        self.watermark = MIN_WATERMARK
        """A row with an earlier timestamp is late."""
        self.max_timestamp = MIN_WATERMARK
        self.partition_max_timestamps: Integers = np.empty(0, np.int64)
        self.is_idle = False
        """Whether, at the last `advance`, every partition that had not ended was past `idle_timeout`."""
        self._last_row_at: NDArray[np.float64] = np.empty(0)
        """By partition, the monotonic time of its latest row."""
        self._ensure_partitions(self._unbounded_source.partition_count if self._unbounded_source else 1)

    def restore(self, watermark: int, max_timestamp: int, partition_max_timestamps: list[int]) -> None:
        """Set the watermark, and the maximum timestamps overall and by partition, from a checkpoint."""
        self.watermark = watermark
        self.max_timestamp = max_timestamp
        self._ensure_partitions(len(partition_max_timestamps))
        self.partition_max_timestamps[: len(partition_max_timestamps)] = partition_max_timestamps

    def observe(self, rows: ScannedRows) -> Integers:
        """Record the timestamps of `rows`. Return for each the maximum of its partition's earlier rows."""
        timestamps = np.maximum.reduce(list(map(mask_null_timestamps, rows.timestamps)))
        now = self._clock.get_monotonic_time()
        preceding_maximums = np.empty(len(timestamps), np.int64)
        for partition, indexes in self._group_by_partition(rows):
            maximums = _compute_running_maximums(
                self.partition_max_timestamps[partition], timestamps[indexes]
            )
            preceding_maximums[indexes] = maximums[:-1]
            self.partition_max_timestamps[partition] = maximums[-1]
            self._last_row_at[partition] = now
        self.max_timestamp = max(self.max_timestamp, int(self.partition_max_timestamps.max()))
        return preceding_maximums

    def remove_late_rows(self, rows: ScannedRows, late_rows_path: Path | None) -> tuple[Batch, RowErrors]:
        """Record the timestamps of `rows`, and return the on-time rows and the errors of the late rows.

        The errors are by index in the source batch, and are empty without a `late_rows_path`. Counts the late
        rows in the stats, and logs a warning at the first.
        """
        [timestamps] = rows.timestamps
        preceding_maximums = self.observe(rows)
        # A partition that has been idle is held to the watermark that the others have reached.
        candidates = np.flatnonzero(
            (timestamps < preceding_maximums - self._delay) | (timestamps < self.watermark)
        )
        if not len(candidates):
            return rows.batch, {}
        watermarks = np.maximum(self._compute_watermarks(preceding_maximums[candidates]), self.watermark)
        late_indexes = candidates[timestamps[candidates] < watermarks]
        if not len(late_indexes):
            return rows.batch, {}
        lags = (
            np.maximum(preceding_maximums[late_indexes], self.watermark + self._delay)
            - timestamps[late_indexes]
        )
        if not self._stats.late_rows:
            [source_index] = rows.to_source_indexes(late_indexes[:1])
            _warn_of_late_row(rows.source_batch.get_location(source_index), int(lags[0]), late_rows_path)
        self._stats.add_late_rows(len(late_indexes), int(lags.max()))
        late_rows = {}
        if late_rows_path:
            for source_index, lag in zip(rows.to_source_indexes(late_indexes), lags.tolist(), strict=True):
                late_rows[source_index] = RowError(f"{self._event_time.name} is {format_delay(lag)} behind")
        return rows.batch.select(np.delete(np.arange(len(timestamps)), late_indexes)), late_rows

    def reject_future_timestamps(self, rows: ScannedRows) -> ScannedRows:
        """Reject each of `rows` that is over a day ahead of both the wall clock and every earlier row."""
        timestamps = mask_null_timestamps(*rows.timestamps)
        limit = int(self._clock.get_wall_time() * SECOND) + DAY
        if timestamps.max(initial=limit) <= limit:
            return rows
        is_future = timestamps > limit
        preceding_maximums = _compute_running_maximums(self.max_timestamp, timestamps)[:-1]
        if not (is_future & (timestamps > preceding_maximums + DAY)).any():
            return rows
        # Future timestamps are checked in sequence: a rejected one must not raise the maximum for later rows.
        past_maximums = _compute_running_maximums(
            self.max_timestamp, np.where(is_future, MIN_WATERMARK, timestamps)
        )
        future_indexes = np.flatnonzero(is_future)
        max_accepted = MIN_WATERMARK
        errors = {}
        for index, timestamp in zip(
            future_indexes.tolist(), timestamps[future_indexes].tolist(), strict=True
        ):
            if timestamp <= max(int(past_maximums[index]), max_accepted) + DAY:
                max_accepted = max(max_accepted, timestamp)
                continue
            errors[index] = RowError(
                f"{self._event_time.name} is {np.datetime64(timestamp, 'us')}, more than a day ahead of the"
                " clock and of every earlier row",
                "It would make all other rows late.",
            )
        return rows.reject(errors, is_lenient=self._source_options.is_lenient)

    def advance(
        self,
        progress: SourceProgress | None = None,
        *,
        keep_open: bool = False,
        get_peer_watermark: Callable[[], int] = lambda: MIN_WATERMARK,
    ) -> bool:
        """Recompute the watermark, and return whether it has advanced.

        With `keep_open`, a partition that has ended still holds it back. While the source is idle, it
        adopts `get_peer_watermark()`, the watermark of the query's other inputs.
        """
        previous_watermark = self.watermark
        stream_time = self._compute_stream_time(progress, keep_open)
        if self.is_idle:
            peer_watermark = get_peer_watermark()
            if peer_watermark > MIN_WATERMARK:
                stream_time = max(stream_time, peer_watermark + self._delay)
        if stream_time > MIN_WATERMARK:
            self._stats.advance_watermark(stream_time - self._delay)
            self.watermark = max(
                previous_watermark, int(self._compute_watermarks(np.array([stream_time]))[0])
            )
        return self.watermark > previous_watermark

    def _compute_stream_time(self, progress: SourceProgress | None, keep_open: bool) -> int:
        """Return the minimum of the active partitions' maximum timestamps, or the processing time.

        Without an active partition, return `max_timestamp`, plus the idle time if the source is idle. With
        `keep_open`, an ended partition stays active. Updates `is_idle` and the last row times in the stats.
        """
        if self._event_time.is_processing_time:
            return get_processing_time()
        reported_states = progress.partition_states if progress else ()
        source_partition_count = self._unbounded_source.partition_count if self._unbounded_source else 1
        self._ensure_partitions(max(source_partition_count, len(reported_states)))
        states = np.full(len(self._last_row_at), PartitionState.BUSY)
        states[: len(reported_states)] = reported_states
        idle_seconds = self._clock.get_monotonic_time() - self._last_row_at
        is_idle = (states == PartitionState.DRAINED) & (
            idle_seconds >= (self._source_options.idle_timeout or math.inf)
        )
        is_active = ~is_idle & ((states != PartitionState.ENDED) | keep_open)
        self._stats.set_last_row_times(np.where(is_active, self._last_row_at, math.inf).tolist())
        self.is_idle = bool(is_idle.any() and not is_active.any())
        if is_active.any():
            return int(self.partition_max_timestamps[is_active].min())
        if self.is_idle and self.max_timestamp > MIN_WATERMARK:  # Event time then advances with the clock.
            return self.max_timestamp + int(idle_seconds.min() * SECOND)
        return self.max_timestamp

    def _compute_watermarks(self, max_timestamps: Integers) -> Integers:
        """Return `max_timestamps` less the delay, rounded down to a window end.

        A row between that end and the unrounded time belongs to no closed window, so it is not late.
        """
        window_ends = [
            windows.floor_to_end(max_timestamps - self._delay) for windows in self._event_time.windows
        ]
        watermarks: Integers = np.maximum.reduce(window_ends)
        return watermarks

    def _group_by_partition(self, rows: ScannedRows) -> list[tuple[int, Integers | slice]]:
        """Return each partition that has some of `rows`, with the indexes of these in `rows.batch`."""
        column = self._unbounded_source.partition_column if self._unbounded_source else None
        if not column:
            return [(0, slice(None))]
        # NumPy sorts narrow integers with a radix sort.
        partitions = rows.source_batch.batch[column].to_numpy().astype(np.uint16)
        if rows.source_indexes is not None:
            partitions = partitions[rows.source_indexes]
        row_counts = np.bincount(partitions)
        self._ensure_partitions(len(row_counts))
        groups = np.split(np.argsort(partitions, kind="stable"), np.cumsum(row_counts)[:-1])
        return [(partition, indexes) for partition, indexes in enumerate(groups) if len(indexes)]

    def _ensure_partitions(self, partition_count: int) -> None:
        """Grow the state to `partition_count` partitions. The idle timeout of a new one starts now."""
        new_count = partition_count - len(self._last_row_at)
        if new_count > 0:
            self.partition_max_timestamps = np.append(
                self.partition_max_timestamps, [MIN_WATERMARK] * new_count
            )
            self._last_row_at = np.append(self._last_row_at, [self._clock.get_monotonic_time()] * new_count)


def _compute_running_maximums(initial: int, timestamps: Integers) -> Integers:
    """Return the maximum of `initial` and the first `n` of `timestamps`, for `n` from 0 to their count."""
    return np.maximum.accumulate(np.concatenate([[initial], timestamps]))


def _warn_of_late_row(location: str, lag: int, late_rows_path: Path | None) -> None:
    """Log that the row at `location` is dropped for being `lag` microseconds behind.

    The message names `late_rows_path`, the file that receives late rows, if there is one.
    """
    message = f"{location}: this row is {format_delay(lag)} behind, so it is late and left out."
    _logger.warning(f"{message} Such rows go to {late_rows_path}." if late_rows_path else message)
