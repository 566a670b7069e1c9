"""The nodes that assign rows to windows, and the aggregate."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedopt.common.stored_schema import stored_as
from fedopt.plan.event_time import Lookback, StateScope, StreamKind, TimeAttributes, VariableStart, WindowSpec
from fedopt.plan.expressions import Column, Expression, collect_columns
from fedopt.plan.nodes.base import Node, PartitionKeys, make_identity_mapping, make_partition_keys
from fedopt.plan.time_domain import DAY, MAX_CLOCK_CHANGE
from fedopt.plan.zoned_windows import ZonedWindowSpec


@stored_as("Bounds", start="start", end="end", last="last")
class WindowBounds(NamedTuple):
    """The columns that a window table function adds."""

    start: Column
    """`window_start`, which is inclusive."""
    end: Column
    """`window_end`, which is exclusive."""
    last: Column
    """`window_time`, the last microsecond in the window."""


@dataclass(frozen=True, eq=False)
class BaseWindow(Node):
    """The base class of the nodes that assign each row to windows by its `time`, and append their bounds."""

    time: Column
    bounds: WindowBounds

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        return (*self.input.columns, *self.bounds)

    @property
    def referenced_columns(self) -> Iterable[Column]:
        return (self.time,)


@stored_as("Window", inputs="inputs", time="time", bounds="bounds", windows="windows")
@dataclass(frozen=True, eq=False)
class Window(BaseWindow):
    """Repeats each row for every tumbling, hopping or cumulative window that contains it."""

    windows: WindowSpec

    @property
    def has_no_gaps(self) -> bool:
        """Whether every time lies in a window, so that no row is dropped."""
        return self.windows.size >= self.windows.slide

    @property
    def is_on_edge(self) -> bool:
        """Whether the input is an append-only stream, so that this node is part of an edge and not a stage.

        The consumer then assigns the rows to windows, as those windows close.
        """
        return not self.input.is_table and not self.input.emits_retractions

    @property
    def offsets(self) -> dict[Column, int]:
        """Each bound that lies at a fixed distance from the window's end, with its value minus that end."""
        offsets = {self.bounds.end: 0, self.bounds.last: -1}
        if not self.windows.is_cumulative:
            offsets[self.bounds.start] = -self.windows.size
        return offsets

    def compute_bound[T: (int, NDArray[np.int64])](self, column: Column, end: T) -> T:
        """Return the value of the bound `column` for the window that ends at `end`."""
        return self.windows.get_start(end) if column is self.bounds.start else end + self.offsets[column]

    @property
    def lookbacks(self) -> tuple[Lookback, ...]:
        return (Lookback(self.windows.size),) if self.is_on_edge else super().lookbacks

    @cached_property
    def time_attributes(self) -> TimeAttributes:
        """A windowed stream with the window bounds as event times if `is_on_edge`, else the input's."""
        if not self.is_on_edge:
            return self.input.time_attributes
        starts = {}
        if self.windows.is_cumulative:
            starts[self.bounds.start] = VariableStart(self.bounds.end, None, self.windows.size, self.windows)
        return TimeAttributes(StreamKind.WINDOWS, self.offsets, self.windows.slide, starts)

    @property
    def state_scope(self) -> StateScope:
        """`STATELESS` over a changelog, whose rows are expanded at once, and otherwise `WINDOW`."""
        return StateScope.STATELESS if self.input.emits_retractions else StateScope.WINDOW


@stored_as("LocalWindow", inputs="inputs", time="time", bounds="bounds", zoned_windows="calendar")
@dataclass(frozen=True, eq=False)
class ZonedWindow(BaseWindow):
    """Repeats each row for every window on a time zone's wall clock that contains it.

    Unlike `Window`, it is an operator, and it forwards rows at once, before their emit times.
    """

    zoned_windows: ZonedWindowSpec

    @property
    def has_no_gaps(self) -> bool:
        """Whether every time lies in a window, so that no row is dropped."""
        return self.zoned_windows.windows.size >= self.zoned_windows.windows.slide

    @property
    def watermark_shift(self) -> int | None:
        """The microseconds `shift` for which all rows with `time < watermark + shift` have arrived.

        It is None if the input's watermark does not bound `time`.
        """
        offset = self.input.time_attributes.get_min_offset(self.time)
        return None if offset is None else offset + 1

    @property
    def lookbacks(self) -> tuple[Lookback, ...]:
        """The window size plus one day for changes of the UTC offset, or no lookback over a changelog."""
        if self.input.emits_retractions:
            return super().lookbacks
        return (Lookback(self.zoned_windows.windows.size + DAY),)  # A zone's offset changes by at most a day.

    @cached_property
    def time_attributes(self) -> TimeAttributes:
        """Variable-length windows with their end as event time, or the input's attributes for a changelog."""
        if self.input.emits_retractions:
            return self.input.time_attributes
        windows = self.zoned_windows.windows
        start, end, last = self.bounds
        keys: frozenset[Column] | None = None if windows.is_cumulative else frozenset()
        starts = {start: VariableStart(end, keys, windows.size + MAX_CLOCK_CHANGE, self.zoned_windows)}
        return TimeAttributes(StreamKind.WINDOWS, {end: 0, last: -1}, windows.slide, starts)


@stored_as(
    "Session", inputs="inputs", time="time", bounds="bounds", keys="keys", gap="gap", computed="computed"
)
@dataclass(frozen=True, eq=False)
class SessionWindow(BaseWindow):
    """Appends the bounds of each row's session window or, with `computed`, aggregates each session."""

    keys: tuple[Column, ...]
    gap: int
    """The microseconds without a row of a key after which its session ends."""
    computed: Mapping[Column, Expression] | None = None

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        if self.computed is None:
            return (*self.input.columns, *self.bounds)
        return (*self.keys, *self.computed, *self.bounds)

    @property
    def referenced_columns(self) -> Iterable[Column]:
        return collect_columns(self.time, *self.keys, *(self.computed or {}).values())

    @property
    def partition_keys(self) -> PartitionKeys:
        return make_partition_keys(self.keys)

    @cached_property
    def time_attributes(self) -> TimeAttributes:
        """Variable-length windows with the session's end as event time, unless state is `UNBOUNDED`."""
        if self.state_scope is StateScope.UNBOUNDED:
            return self._derive_unbounded_attributes()
        # A row at exactly the session's end still extends it, so the session has that row's emit time.
        offset = self.input.time_attributes.offsets[self.time]
        start, end, last = self.bounds
        starts = {start: VariableStart(end, frozenset(self.keys), None, definition=end)}
        return TimeAttributes(StreamKind.WINDOWS, {end: offset, last: offset - 1}, self.gap, starts)

    @property
    def state_scope(self) -> StateScope:
        """`TIME_ORDERED` if `time` is an event time of the input, and otherwise `UNBOUNDED`."""
        if self.time in self.input.time_attributes.offsets:
            return StateScope.TIME_ORDERED
        return StateScope.UNBOUNDED


@stored_as("Aggregate", inputs="inputs", keys="keys", computed="computed", role="role")
@dataclass(frozen=True, eq=False)
class Aggregate(Node):
    """Groups rows by `keys`. It is a window aggregate if the keys determine a window."""

    keys: tuple[Column, ...]
    computed: Mapping[Column, Expression]
    """The aggregate calls, whose arguments are columns and constants."""
    role: str = "aggregate"
    """`aggregate`, or `slice` and `combine` for the partial and the final step of a sliced aggregate."""

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        return (*self.keys, *self.computed)

    @property
    def referenced_columns(self) -> Iterable[Column]:
        return collect_columns(*self.keys, *self.computed.values())

    @property
    def partition_keys(self) -> PartitionKeys:
        return make_partition_keys(self.keys)

    @cached_property
    def time_attributes(self) -> TimeAttributes:
        """The window bounds among `keys` for a window aggregate. Any other aggregate has no event time.

        A continuous aggregate without windows is a changelog, except for a DISTINCT on exactly comparable
        keys of an append-only input.
        """
        attributes = self.input.time_attributes
        if attributes.determines_window(self.keys):
            return attributes.project(make_identity_mapping(self.keys))
        # If equal keys can differ, as under a collation, DuckDB may return another one in each evaluation.
        has_exact_keys = all(key.type.is_key and not key.type.is_float for key in self.keys)
        is_distinct = bool(self.keys) and not self.computed
        return self._derive_unbounded_attributes(is_monotonic=is_distinct and has_exact_keys)

    @property
    def state_scope(self) -> StateScope:
        """`WINDOW` if `keys` has a window bound, and otherwise `UNBOUNDED`."""
        return StateScope.WINDOW if self.time_attributes.kind is StreamKind.WINDOWS else StateScope.UNBOUNDED

    @property
    def non_window_keys(self) -> tuple[Column, ...]:
        """The keys that distinguish groups within one window."""
        if self.state_scope is StateScope.UNBOUNDED:
            return self.keys
        bounds = set(self.time_attributes.offsets)
        if isinstance(self.input, Window):
            bounds.update(self.input.bounds)
        return tuple(key for key in self.keys if key not in bounds)
