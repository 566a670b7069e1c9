"""Windows that follow the wall clock of a time zone, whose days do not all have 24 hours."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedopt.common.duckdb_connection import quote_text, run_query
from fedopt.common.stored_schema import stored_as
from fedopt.plan.event_time import WindowSpec
from fedopt.plan.time_domain import DAY, HOUR, MAX_EVENT_TIME, MIN_WATERMARK

type _Times = NDArray[np.int64]

_REFERENCE_TIME = 20_089 * DAY
"""2025-01-01, the local time at which a zone's UTC offset is read for windows of a fixed length."""
_MAX_CONTIGUOUS_PERIODS = 64
"""Times that span more periods than this get the windows of only those periods that contain a time."""


class WindowIntervals(NamedTuple):
    """The starts and ends of some windows in UTC microseconds, both in ascending order."""

    starts: _Times
    ends: _Times


def localize_windows(windows: WindowSpec, time_zone: str) -> WindowSpec | ZonedWindowSpec:
    """Return `windows` aligned to the wall clock of `time_zone`.

    Windows that start at least hourly keep a fixed length, so that a repeated hour counts as two hours.
    """
    if time_zone == "UTC":
        return windows
    if windows.start_interval > HOUR:
        return ZonedWindowSpec(windows, time_zone)
    shift = int(_convert_to_utc(np.array([_REFERENCE_TIME]), time_zone)[0]) - _REFERENCE_TIME
    return replace(windows, offset=(windows.offset + shift) % windows.start_interval)


@stored_as("Calendar", windows="windows", time_zone="time_zone", is_sliced="is_sliced")
@dataclass(frozen=True, slots=True)
class ZonedWindowSpec:
    """Windows whose bounds are fixed in the local time of `time_zone`, and so irregular in UTC."""

    windows: WindowSpec
    """The windows in local time."""
    time_zone: str
    is_sliced: bool = False
    """Whether each window starts at the end of the previous one, so that they are the slices of `windows`."""

    def list_windows_near(self, times: _Times) -> WindowIntervals:
        """Return the windows that contain any of `times`, together with some neighboring windows.

        `times` is in UTC microseconds, and must not be empty.
        """
        period = self.windows.start_interval
        first_period = int(times.min()) // period
        last_period = int(times.max()) // period
        if last_period - first_period < _MAX_CONTIGUOUS_PERIODS:
            period_indexes = tuple(range(first_period, last_period + 1))
        else:
            period_indexes = tuple(np.unique(times // period).tolist())
        intervals = _list_windows(self.windows, self.time_zone, period_indexes)
        if self.is_sliced:
            return WindowIntervals(intervals.ends[:-1], intervals.ends[1:])
        return intervals

    def floor_to_end(self, times: _Times) -> _Times:
        """Return the last window end at or before each of `times`, in UTC microseconds.

        A time below `-MAX_EVENT_TIME` gives `MIN_WATERMARK`.
        """
        if not len(times):
            return times
        ends = self.list_windows_near(np.maximum(times, -MAX_EVENT_TIME)).ends
        return np.where(
            times < -MAX_EVENT_TIME, MIN_WATERMARK, ends[ends.searchsorted(times, side="right") - 1]
        )

    def __str__(self) -> str:
        return f"{self.windows.slices if self.is_sliced else self.windows} in {self.time_zone}"


@functools.lru_cache(64)
def _list_windows(windows: WindowSpec, time_zone: str, period_indexes: tuple[int, ...]) -> WindowIntervals:
    """Return the UTC bounds of the local-time `windows` in `time_zone` around each of `period_indexes`.

    Period `i` starts `i * windows.start_interval` after the epoch. The result includes every window that
    overlaps one of those periods, and some neighboring windows.
    """
    period = windows.start_interval
    margin = DAY // period + 2  # No zone is a day away from UTC.
    relative_indexes = np.arange(-windows.size // period - margin - 1, margin + 1)
    local_starts = np.unique(np.add.outer(np.array(period_indexes), relative_indexes)) * period
    local_starts += windows.offset
    starts = _convert_to_utc(local_starts, time_zone)
    ends = _convert_to_utc(local_starts + windows.size, time_zone)
    if not windows.is_cumulative:
        return WindowIntervals(starts, ends)
    if windows.slide > HOUR:
        local_ends = np.add.outer(local_starts, np.arange(1, windows.max_windows_per_row + 1) * windows.slide)
        return WindowIntervals(
            np.repeat(starts, windows.max_windows_per_row), _convert_to_utc(local_ends.ravel(), time_zone)
        )
    # Short steps keep a fixed length, so a period with a clock change has more or fewer of them.
    step_counts = -((starts - ends) // windows.slide)
    first_indexes = np.cumsum(step_counts) - step_counts
    step_numbers = np.arange(step_counts.sum()) - np.repeat(first_indexes, step_counts) + 1
    starts = np.repeat(starts, step_counts)
    ends = np.minimum(starts + step_numbers * windows.slide, np.repeat(ends, step_counts))
    return WindowIntervals(starts, ends)


def _convert_to_utc(local_times: _Times, time_zone: str) -> _Times:
    """Convert `local_times`, wall-clock microseconds in `time_zone`, to UTC microseconds with DuckDB."""
    zone_sql = quote_text(time_zone)
    sql = f"SELECT epoch_us(timezone({zone_sql}, make_timestamp(micros))) FROM clock"
    micros = pa.Array.from_buffers(pa.int64(), len(local_times), [None, pa.py_buffer(local_times)])
    result = run_query(sql, {"clock": pa.Table.from_arrays([micros], ["micros"])})
    return np.frombuffer(result.column(0).combine_chunks().buffers()[1], np.int64, len(local_times))
