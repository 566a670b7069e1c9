"""The nodes that process rows in a sort order: window functions and ORDER BY."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from fedopt.common.stored_schema import stored_as
from fedopt.plan.event_time import Lookback, StateScope, StreamKind, TimeAttributes
from fedopt.plan.expressions import Column, Expression, collect_columns
from fedopt.plan.nodes.base import Node, PartitionKeys, make_partition_keys

ASCENDING = "ASC NULLS LAST"
DESCENDING = "DESC NULLS LAST"

type Order = tuple[tuple[Column, str], ...]
"""Sort keys: each column with its direction in SQL, such as `ASCENDING`."""


@stored_as("Frame", is_row_based="in_rows", start="start", end="end")
class WindowFrame(NamedTuple):
    """The frame `BETWEEN start PRECEDING AND end PRECEDING` of a window function."""

    is_row_based: bool
    """Whether `start` and `end` count rows. Otherwise they are microseconds."""
    start: int | None
    """None for `UNBOUNDED PRECEDING`."""
    end: int


@stored_as(
    "Analytic",
    function="function",
    syntax="syntax",
    arguments="arguments",
    frame_sql="clause",
    frame="frame",
    has_peers="has_peers",
)
class WindowFunctionCall(NamedTuple):
    """A call of a window function, without its PARTITION BY and ORDER BY clauses."""

    function: str
    """The function's name, if this is a plain call whose frame is exactly `frame`. Otherwise empty."""
    syntax: tuple[str, ...]
    """The text before, between and after the arguments."""
    arguments: tuple[Expression, ...]
    frame_sql: str
    """The frame clause in SQL."""
    frame: WindowFrame | None
    """None if the function can depend on following rows."""
    has_peers: bool
    """Whether rows that tie in the order are treated alike, so that no tie breaker may be added."""


@stored_as(
    "Over",
    inputs="inputs",
    keys="keys",
    order="order",
    computed="computed",
    tie_breakers="ties",
    rank_limit="first",
)
@dataclass(frozen=True, eq=False)
class Over(Node):
    """Appends the `computed` window functions, all `OVER (PARTITION BY keys ORDER BY order)`."""

    keys: tuple[Column, ...]
    order: Order
    computed: Mapping[Column, WindowFunctionCall]
    tie_breakers: tuple[Column, ...]
    """The source offsets, which order the rows that tie in `order`."""
    rank_limit: int | None = None
    """If the node computes only `row_number()`, the greatest number that the query keeps."""

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        return (*self.input.columns, *self.computed)

    @property
    def referenced_columns(self) -> Iterable[Column]:
        expressions: list[Expression] = [
            *self.keys,
            *(column for column, _ in self.order),
            *self.tie_breakers,
        ]
        for call in self.computed.values():
            expressions += call.arguments
        return collect_columns(*expressions)

    @property
    def partition_keys(self) -> PartitionKeys:
        return make_partition_keys(self.keys)

    @property
    def total_order(self) -> Order:
        """`order` followed by `tie_breakers`, which are ascending unless the latest row sorts first.

        They are descending if the first key is a descending time, or if `rank_limit` is 1 and all keys
        descend.
        """
        is_descending = [direction.startswith("DESC") for _, direction in self.order]
        # Keeping one row per key by a descending order means keeping the latest, whatever the time's type.
        keeps_latest_row = self.rank_limit == 1 and all(is_descending)
        is_latest_first = False
        if self.order and is_descending[0]:
            first_key, _ = self.order[0]
            is_latest_first = first_key.type.is_temporal or keeps_latest_row
        tie_direction = DESCENDING if is_latest_first else ASCENDING
        return (*self.order, *((column, tie_direction) for column in self.tie_breakers))

    @property
    def time(self) -> Column | None:
        """The first sort key if it is an `ASCENDING` time and no function reads following rows, else None.

        The functions can then be computed in the order of that column as rows arrive.
        """
        if not self.order or not all(call.frame for call in self.computed.values()):
            return None
        column, direction = self.order[0]
        return column if direction == ASCENDING and column.type.is_temporal else None

    @property
    def frames(self) -> list[WindowFrame]:
        """The frames of the functions that depend on no following row."""
        return [call.frame for call in self.computed.values() if call.frame]

    @property
    def is_unbounded(self) -> bool:
        """Whether a frame starts at `UNBOUNDED PRECEDING`."""
        return any(frame.start is None for frame in self.frames)

    def get_max_preceding(self, *, is_row_based: bool) -> int:
        """Return the greatest finite `PRECEDING` bound of the frames with this `is_row_based`, or 0.

        The unit is rows for ROWS frames, and microseconds for RANGE frames.
        """
        return max(
            (frame.start or frame.end for frame in self.frames if frame.is_row_based == is_row_based),
            default=0,
        )

    @property
    def lookbacks(self) -> tuple[Lookback, ...]:
        """How far back in event time the output depends on the input: the longest RANGE frame.

        It is not bounded if a frame has preceding ROWS or is unbounded. Frames count only with `TIME_ORDERED`
        state.
        """
        if self.state_scope is not StateScope.TIME_ORDERED:
            return super().lookbacks
        is_bounded = not self.is_unbounded and not self.get_max_preceding(is_row_based=True)
        return (Lookback(self.get_max_preceding(is_row_based=False), is_bounded),)

    @cached_property
    def time_attributes(self) -> TimeAttributes:
        """The input's attributes, but only `time` remains an event time of raw rows.

        With `UNBOUNDED` state, the output has no event time.
        """
        if self.state_scope is StateScope.UNBOUNDED:
            return self._derive_unbounded_attributes()
        attributes = self.input.time_attributes
        if self.time and attributes.kind is StreamKind.ROWS:
            return attributes.project({self.time: self.time})
        return attributes

    @property
    def state_scope(self) -> StateScope:
        """`WINDOW` if a key is a window bound, `TIME_ORDERED` for an event `time`, else `UNBOUNDED`."""
        if self.input.time_attributes.determines_window(self.keys):
            return StateScope.WINDOW
        if self.time in self.input.time_attributes.offsets:
            return StateScope.TIME_ORDERED
        return StateScope.UNBOUNDED


@stored_as("Sort", inputs="inputs", keys="keys", limit="limit", offset="offset")
@dataclass(frozen=True, eq=False)
class Sort(Node):
    """Sorts by `keys`, skips `offset` rows and keeps the next `limit`, or all if that is None."""

    keys: Order
    limit: int | None
    offset: int

    @property
    def referenced_columns(self) -> Iterable[Column]:
        return (column for column, _ in self.keys)

    @cached_property
    def time_attributes(self) -> TimeAttributes:
        """The input's attributes if the sort runs by window. Otherwise the output has no event time."""
        if self.state_scope is StateScope.WINDOW:
            return self.input.time_attributes
        return self._derive_unbounded_attributes()

    @property
    def state_scope(self) -> StateScope:
        """`WINDOW` if the first key is an ascending window bound and no row is dropped, else `UNBOUNDED`."""
        # Windows close in order, so sorting each chunk of closed windows sorts the whole stream.
        first_key, direction = self.keys[0]
        is_window_bound = self.input.time_attributes.determines_window([first_key])
        is_in_window_order = is_window_bound and direction.startswith("ASC")
        keeps_all_rows = self.limit is None and not self.offset
        return StateScope.WINDOW if is_in_window_order and keeps_all_rows else StateScope.UNBOUNDED
