"""The leaf of a plan, which reads a source and computes its event times."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from fedopt.common.stored_schema import stored_as
from fedopt.plan.event_time import StreamKind, TimeAttributes, WindowSpec
from fedopt.plan.expressions import Call, Column, Expression, make_infix
from fedopt.plan.monotonic_time import TimeBucket
from fedopt.plan.nodes.base import Node, walk_post_order
from fedopt.plan.zoned_windows import ZonedWindowSpec

type TimeGranularity = WindowSpec | ZonedWindowSpec | TimeBucket
"""The windows or buckets that an operator waits for. A watermark matters only when it passes an end."""


@stored_as(
    "EventTime",
    value="value",
    name="name",
    windows="windows",
    guard="guard",
    delay="delay",
    is_optional="is_optional",
)
@dataclass(frozen=True)
class EventTime:
    """A time attribute that the query waits on, which the source computes in order to emit watermarks."""

    value: Expression
    """The time in terms of the scan's fields."""
    name: str
    windows: frozenset[TimeGranularity]
    guard: Expression | None = None
    """Rows that fail this condition never reach a window, so they need no valid time."""
    delay: int | None = None
    """The out-of-orderness in microseconds, if the `WATERMARK` clause is on this time."""
    is_optional: bool = False
    """Whether the time may be NULL, which `OVER` and joins allow and windows do not."""

    @property
    def is_processing_time(self) -> bool:
        """Whether this is processing time: the time at which the source reads the row."""
        return isinstance(self.value, Call) and self.value.name == "proctime"

    def merge(self, other: EventTime | None) -> EventTime:
        """Return the event time that serves `self` and `other`, two uses of one value, or `self` for None.

        The `windows` are united, and the result is optional only if both uses are. The guards are joined by
        OR, except that the guard of a required use replaces that of an optional use. Other fields come from
        `other`.
        """
        if other is None:
            return self
        if self.is_optional != other.is_optional:
            guard = other.guard if self.is_optional else self.guard
        elif self.guard == other.guard:
            guard = self.guard
        elif self.guard and other.guard:
            guard = make_infix("or", self.guard, other.guard)
        else:
            guard = None
        is_optional = self.is_optional and other.is_optional
        return replace(other, windows=self.windows | other.windows, guard=guard, is_optional=is_optional)


@stored_as(
    "Scan",
    inputs="inputs",
    source="source",
    fields="fields",
    offset_column="position",
    event_times="times",
    is_stream="is_stream",
    watermark="watermark",
    is_continuous_source="is_followed",
    is_refreshed="is_refreshed",
    first_offset="first_position",
    checks_digest="checks_digest",
)
@dataclass(frozen=True, eq=False)
class Scan(Node):
    """Reads the table named `source`, as a stream or as a bounded table."""

    source: str
    fields: Mapping[Column, str]
    """The name in the source of each column that is read."""
    offset_column: Column | None
    """The hidden `_offset` column, which numbers the source's rows."""
    event_times: Mapping[Column, EventTime]
    """The time attributes that watermarks are emitted for. Each is one of `fields`, or is computed."""
    is_stream: bool
    watermark: tuple[Expression, int] | None = None
    """The time and the delay in microseconds that the table's `WATERMARK` clause declares."""
    is_continuous_source: bool = False
    """Whether results are required before the source ends, as they are for an unbounded source."""
    is_refreshed: bool = field(default=False, compare=False)
    """Whether this is a table that is reloaded periodically."""
    first_offset: int = field(default=0, compare=False)
    """The `_offset` of the first row, above 0 for later partitions of a table that spans several sites."""
    checks_digest: str = field(default="", compare=False)
    """The digest of the row checks of a scan with `rejects`. Queries share the scan only if it is equal."""

    @cached_property
    def is_continuous(self) -> bool:
        return self.is_continuous_source

    @property
    def has_processing_time(self) -> bool:
        """Whether one of the time attributes is processing time."""
        return any(time.is_processing_time for time in self.event_times.values())

    @property
    def has_watermark(self) -> bool:
        """Whether every time attribute has a declared delay, as an unbounded source requires."""
        return all(time.delay is not None for time in self.event_times.values())

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        columns = tuple({**self.fields, **self.event_times})
        return (*columns, self.offset_column) if self.offset_column else columns

    @cached_property
    def time_attributes(self) -> TimeAttributes:
        """`TABLE` unless `is_stream`, and otherwise an append-only stream with the `event_times` columns."""
        if not self.is_stream:
            return TimeAttributes(StreamKind.TABLE)
        # A raw row's emit time is one microsecond after its event time.
        return TimeAttributes(StreamKind.ROWS, dict.fromkeys(self.event_times, -1))


def collect_scans(root: Node) -> list[Scan]:
    """Return the scans of the plan at `root`, from left to right."""
    return [node for node in walk_post_order(root) if isinstance(node, Scan)]
