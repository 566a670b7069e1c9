"""Windows, and the event-time properties of a node's output.

Every row of a stream has an *emit time*. A windowed row's is the end of its window, and a raw row's is one
microsecond after its event time. A watermark `w` promises that all rows whose emit time is at most `w` have
been delivered. All times and lengths are in microseconds.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedopt.common.stored_schema import stored_as
from fedopt.plan.expressions import Column
from fedopt.plan.monotonic_time import TimeBucket
from fedopt.plan.time_domain import format_duration


@stored_as("Windows", slide="slide", size="size", offset="offset", is_cumulative="cumulates")
@dataclass(frozen=True, slots=True)
class WindowSpec:
    """The windows `[start, start + size)`, for every `start` that equals `offset` modulo `slide`."""

    slide: int
    size: int
    offset: int = 0
    is_cumulative: bool = False
    """Whether these are CUMULATE windows: one start per `size`, with a window end after each `slide`."""

    @property
    def is_tumbling(self) -> bool:
        return self.slide == self.size

    @property
    def start_interval(self) -> int:
        """The time from one window start to the next."""
        return self.size if self.is_cumulative else self.slide

    @property
    def max_windows_per_row(self) -> int:
        """The maximum number of windows that contain one row."""
        return -(-self.size // self.slide)

    @property
    def mean_windows_per_row(self) -> float:
        """The mean number of windows that contain a row, if rows are uniform in time."""
        return (self.max_windows_per_row + 1) / 2 if self.is_cumulative else self.size / self.slide

    @property
    def slices(self) -> WindowSpec:
        """The longest tumbling windows that no window bound splits. Their size is `gcd(slide, size)`."""
        length = math.gcd(self.slide, self.size)
        return WindowSpec(length, length, self.offset % length)

    def floor_to_end[T: (int, NDArray[np.int64])](self, time: T) -> T:
        """Return the last window end at or before `time`."""
        return time - (time - self.offset - self.size) % self.slide

    def get_next_end(self, time: int) -> int:
        """Return the first window end strictly after `time`."""
        return self.floor_to_end(time) + self.slide

    def get_start[T: (int, NDArray[np.int64])](self, end: T) -> T:
        """Return the start of the window that ends at `end`."""
        if self.is_cumulative:
            return end - 1 - (end - 1 - self.offset) % self.size
        return end - self.size

    def get_last_end[T: (int, NDArray[np.int64])](self, time: T) -> T:
        """Return the end of the last window that starts at or before `time`."""
        if self.is_cumulative:
            return self.get_start(time + 1) + self.size
        return self.floor_to_end(time + self.size)

    def __str__(self) -> str:
        if self.is_tumbling:
            text = f"tumble {format_duration(self.size)}"
        else:
            function_name = "cumulate" if self.is_cumulative else "hop"
            text = f"{function_name} {format_duration(self.slide)} / {format_duration(self.size)}"
        return f"{text} + {format_duration(self.offset)}" if self.offset else text


INSTANT_WINDOWS = WindowSpec(1, 1)
"""One window per microsecond, for operators that process rows in time order and not by window."""


class StreamKind(Enum):
    """What a node's output is."""

    TABLE = auto()
    """A bounded relation that is loaded before the streams start."""
    ROWS = auto()
    """An append-only stream."""
    WINDOWS = auto()
    """An append-only stream in which each row belongs to one window."""
    CHANGES = auto()
    """A changelog: a stream whose rows may be retracted later, and have no event time."""


class VariableStart(NamedTuple):
    """Describes the start column of windows that differ in length, so that it has no fixed offset."""

    end: Column
    keys: frozenset[Column] | None
    """Among rows with equal keys, the start determines the end. None if windows can share a start."""
    max_length: int | None
    """The maximum length of a window, or None if there is no limit."""
    definition: object
    """Identifies the windows. Equal starts under equal definitions have equal ends."""


@dataclass(frozen=True, slots=True)
class TimeAttributes:
    """How a node's output relates to event time."""

    kind: StreamKind
    offsets: Mapping[Column, int] = field(default_factory=dict)
    """The columns that watermarks apply to, each with its value minus the row's emit time.

    For windows the difference is exact. For raw rows, the watermark bounds each column independently.
    """
    step: int = 0
    """The time from one window's end to the next."""
    starts: Mapping[Column, VariableStart] = field(default_factory=dict)
    """The window starts that are not in `offsets`."""
    buckets: Mapping[Column, TimeBucket] = field(default_factory=dict)
    """The columns that are truncated event time, so that a watermark rules out their earlier values."""

    def determines_window(self, columns: Iterable[Column]) -> bool:
        """Return whether this is a windowed stream and one of `columns` is a window bound in `offsets`.

        Rows that are equal in `columns` then belong to one window.
        """
        return self.kind is StreamKind.WINDOWS and any(column in self.offsets for column in columns)

    def find_implied_ends(self, columns: Collection[Column]) -> list[Column]:
        """Return the window-end columns that are not in `columns`, but functionally depend on them.

        Only the variable-length windows in `starts` count. `columns` must include the window's start column
        and its `VariableStart.keys`.
        """
        ends = []
        for column, start in self.starts.items():
            is_determined = column in columns and start.keys is not None and start.keys.issubset(columns)
            if is_determined and start.end not in columns:
                ends.append(start.end)
        return ends

    def get_min_offset(self, column: Column) -> int | None:
        """Return the minimum of `column` minus the row's emit time, or None if it has no lower bound."""
        start = self.starts.get(column)
        if start and start.max_length:
            return self.offsets[start.end] - start.max_length
        return self.offsets.get(column)

    def project(self, columns: Mapping[Column, Column], delay: int = 0) -> TimeAttributes:
        """Return the attributes of a projection whose rows are emitted `delay` microseconds later.

        `columns` maps each output column to the input column that it copies. Attributes of the other input
        columns are dropped, and a non-zero `delay` drops all `buckets`.
        """
        offsets = {new: self.offsets[old] - delay for new, old in columns.items() if old in self.offsets}
        new_by_old = {old: new for new, old in columns.items()}
        starts = {}
        for column, start in self.starts.items():
            if new_by_old.keys() >= {column, start.end, *(start.keys or ())}:
                keys = None if start.keys is None else frozenset(new_by_old[key] for key in start.keys)
                starts[new_by_old[column]] = start._replace(end=new_by_old[start.end], keys=keys)
        buckets = {}
        if not delay:
            buckets = {new: self.buckets[old] for new, old in columns.items() if old in self.buckets}
        return TimeAttributes(self.kind, offsets, self.step, starts, buckets)


class StateScope(IntEnum):
    """Which input rows an operator must have received before it emits a row, in increasing order of state."""

    STATELESS = auto()
    """Only that row."""
    WINDOW = auto()
    """All rows of the window."""
    TIME_ORDERED = auto()
    """All rows up to the row's time. The operator retains those that later rows can need."""
    UNBOUNDED = auto()
    """All rows. The operator waits for the end of its input or, in a continuous query, emits updates."""


class Lookback(NamedTuple):
    """How far back in event time a node's output depends on one of its inputs."""

    micros: int
    """The maximum of an output row's emit time minus that of an input row that it depends on."""
    is_bounded: bool = True
    """False if the output also depends on rows of any age, as with a `ROWS` frame or an `ASOF` join."""
