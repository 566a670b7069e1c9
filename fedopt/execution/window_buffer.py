"""Buffers rows until their windows close."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from fedopt.execution.batch import Batch, Integers
from fedopt.execution.coalescer import BatchCoalescer
from fedopt.execution.snapshots import Snapshot, Stateful
from fedopt.execution.timestamps import extract_timestamps
from fedopt.plan.event_time import WindowSpec
from fedopt.plan.physical.stages import EmitTimeMapping
from fedopt.plan.time_domain import MAX_WATERMARK

# Batches below both sizes are merged, since every batch costs Python calls and slows DuckDB's scan.
_LARGE_BATCH_ROWS = 8_192
_LARGE_BATCH_BYTES = 4 << 20
_MIN_SPLIT_ROWS = 4 * _LARGE_BATCH_ROWS
_MIN_ROWS_PER_REPEATED_END = 64


@dataclass(slots=True)
class TimestampedBatch:
    """A non-empty batch with the timestamp of each row. It is sorted only when it has to be sliced."""

    batch: Batch
    times: Integers
    min_time: int
    max_time: int
    is_sorted: bool = False
    """Whether `times` is known to be ascending."""

    @classmethod
    def from_times(cls, batch: Batch, times: Integers) -> TimestampedBatch:
        """Pair the non-empty `batch` with `times`, one for each row, and compute their range."""
        return cls(batch, times, int(times.min()), int(times.max()))

    @classmethod
    def concat(cls, batches: list[TimestampedBatch]) -> TimestampedBatch:
        """Return the rows of one or more `batches` in the given order, without sorting them by time."""
        if len(batches) == 1:
            return batches[0]
        return cls(
            Batch.concat([timestamped.batch for timestamped in batches]),
            np.concatenate([timestamped.times for timestamped in batches]),
            min(timestamped.min_time for timestamped in batches),
            max(timestamped.max_time for timestamped in batches),
        )

    def sort(self) -> None:
        """Sort the rows by time, in place. Rows with equal times keep their order."""
        if not self.is_sorted and not self._has_ascending_times():
            order = np.argsort(self.times, kind="stable")
            self.batch = self.batch.select(order).materialize()
            self.times = self.times[order]
        self.is_sorted = True

    def compute_first_window_ends(self, windows: WindowSpec) -> Integers:
        """Return for each row the end of the first of `windows` that contains it."""
        first_end = windows.get_next_end(self.min_time)
        slide = windows.slide
        end_count = (self.max_time - first_end) // slide + 2
        has_large_windows = end_count <= len(self.times) // _MIN_ROWS_PER_REPEATED_END
        if has_large_windows and (self.is_sorted or self._has_ascending_times()):
            # Repeating each end is faster than dividing each time.
            ends = first_end + slide * np.arange(end_count)
            return np.repeat(ends, np.diff(self.times.searchsorted(ends), prepend=0))
        return (self.times - (first_end - slide)) // slide * slide + first_end

    def split_around(self, time: int) -> list[TimestampedBatch]:
        """Return the same rows in up to three batches, of which only one has rows on both sides of `time`.

        If the rows are nearly in order, slicing at `time` then sorts only a few of them.
        """
        row_count = len(self.times)
        if not self.min_time < time <= self.max_time or row_count < _MIN_SPLIT_ROWS:
            return [self]
        if self.is_sorted or self._has_ascending_times():
            self.is_sorted = True
            return [self]
        is_before = self.times < time
        mixed_start = int(is_before.argmin())
        mixed_stop = row_count - int(is_before[::-1].argmax())
        if mixed_stop - mixed_start > row_count // 2:
            return [self]
        return [
            TimestampedBatch.from_times(self.batch.slice(start, stop), self.times[start:stop])
            for start, stop in pairwise((0, mixed_start, mixed_stop, row_count))
            if start < stop
        ]

    def slice_by_time(self, start_time: int, stop_time: int) -> TimestampedBatch | None:
        """Return the rows with a time in `[start_time, stop_time)`, or None if there are none.

        This batch is sorted in place if the interval covers only part of its time range.
        """
        if start_time <= self.min_time and self.max_time < stop_time:
            return self
        if self.max_time < start_time or stop_time <= self.min_time:
            return None
        self.sort()
        start, stop = self.times.searchsorted((start_time, stop_time)).tolist()
        if start >= stop:
            return None
        times = self.times[start:stop]
        return TimestampedBatch(
            self.batch.slice(start, stop), times, int(times[0]), int(times[-1]), is_sorted=True
        )

    def _has_ascending_times(self) -> bool:
        return not (self.times[1:] < self.times[:-1]).any()


def merge_by_time(batches: list[TimestampedBatch]) -> TimestampedBatch:
    """Return the rows of one or more `batches` as one, stably sorted by time."""
    merged = TimestampedBatch.concat(batches)
    merged.sort()
    return merged


def count_rows(batches: list[TimestampedBatch]) -> int:
    return sum(len(timestamped.times) for timestamped in batches)


class WindowBuffer(Stateful):
    """Holds each row of one input once, from its arrival until its last window has been emitted."""

    def __init__(self, time_mapping: EmitTimeMapping) -> None:
        self.time_mapping = time_mapping
        self._batches: list[TimestampedBatch] = []
        self._new_rows = BatchCoalescer(_LARGE_BATCH_ROWS)
        """The rows whose timestamps have not been extracted yet."""

    @property
    def row_count(self) -> int:
        return self._new_rows.row_count + count_rows(self._batches)

    def add(self, batch: Batch) -> None:
        """Buffer `batch`. Timestamps are extracted once enough rows have arrived, or on the next read."""
        self._new_rows.add(batch)
        if self._new_rows.row_count >= _LARGE_BATCH_ROWS:
            self._index_new_rows()

    def get_batches(self, after: int, until: int) -> list[TimestampedBatch]:
        """Return the rows that may lie in a window with an emit time in `(after, until]`."""
        first_end, last_end = self.time_mapping.get_window_ends(after, until)
        if first_end > last_end:
            return []
        return self._slice_by_time(self.time_mapping.windows.get_start(first_end), last_end)

    def get_overlapping_batches(self, until: int) -> list[TimestampedBatch]:
        """Return the rows that are shared by a window with an emit time up to `until` and a later window."""
        next_end, last_end = self.time_mapping.get_window_ends(until, until)
        return self._slice_by_time(self.time_mapping.windows.get_start(next_end), last_end)

    def evict(self, until: int) -> None:
        """Drop the rows whose windows all have an emit time of at most `until`."""
        next_end, _ = self.time_mapping.get_window_ends(until, until)
        self._batches = self._slice_by_time(self.time_mapping.windows.get_start(next_end), MAX_WATERMARK)

    def snapshot(self) -> Snapshot:
        """Return the buffered batches. Their time index is not stored."""
        indexed_batches = [timestamped.batch for timestamped in self._batches]
        return {"rows": indexed_batches + self._new_rows.get_batches()}

    def restore(self, snapshot: Snapshot) -> None:
        """Add the batches of `snapshot` to this empty buffer."""
        for batch in snapshot["rows"]:
            self.add(batch)

    def _slice_by_time(self, start_time: int, stop_time: int) -> list[TimestampedBatch]:
        """Return the rows with a time in `[start_time, stop_time)`.

        This first indexes the new rows, and may split and sort the stored batches.
        """
        if self._new_rows.row_count:
            self._index_new_rows()
        for time in (start_time, stop_time):
            split_batches = []
            for timestamped in self._batches:
                split_batches += timestamped.split_around(time)
            self._batches = split_batches
        slices = [timestamped.slice_by_time(start_time, stop_time) for timestamped in self._batches]
        return list(filter(None, slices))

    def _index_new_rows(self) -> None:
        """Extract the timestamps of `_new_rows` and move those rows to `_batches`, merging small batches."""
        batches = self._batches
        for batch in self._new_rows.drain():
            batches.append(TimestampedBatch.from_times(batch, extract_timestamps(self.time_mapping, batch)))
            # Merging batches of similar size leaves few batches, and copies each row only a few times.
            while len(batches) > 1 and _should_merge(batches[-2], batches[-1]):
                batches[-2:] = [TimestampedBatch.concat(batches[-2:])]


def _should_merge(older: TimestampedBatch, newer: TimestampedBatch) -> bool:
    """Return whether `older` is small in rows and bytes, and has fewer than twice the rows of `newer`."""
    if len(older.times) >= min(2 * len(newer.times), _LARGE_BATCH_ROWS):
        return False
    return older.batch.count_bytes() < _LARGE_BATCH_BYTES
