"""The relational operators that process one row at a time."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

from fedopt.common.stored_schema import stored_as
from fedopt.plan.event_time import Lookback, StateScope, StreamKind, TimeAttributes
from fedopt.plan.expressions import Column, Expression, collect_columns, is_volatile
from fedopt.plan.monotonic_time import match_time_bucket
from fedopt.plan.nodes.base import Node
from fedopt.plan.time_bounds import match_time_shift


@stored_as("Filter", inputs="inputs", conditions="conditions")
@dataclass(frozen=True, eq=False)
class Filter(Node):
    """Keeps the rows for which all `conditions` are true."""

    conditions: tuple[Expression, ...]
    """Each condition is evaluated only on the rows that passed the conditions before it."""

    @property
    def referenced_columns(self) -> Iterable[Column]:
        return collect_columns(*self.conditions)

    @property
    def state_scope(self) -> StateScope:
        """`UNBOUNDED` for a volatile condition over a changelog, and otherwise `STATELESS`."""
        return _get_row_wise_scope(self, self.conditions)


@stored_as("Project", inputs="inputs", computed="computed")
@dataclass(frozen=True, eq=False)
class Project(Node):
    """Appends the `computed` columns to those of its input."""

    computed: Mapping[Column, Expression]

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        return (*self.input.columns, *self.computed)

    @property
    def referenced_columns(self) -> Iterable[Column]:
        return collect_columns(*self.computed.values())

    @property
    def state_scope(self) -> StateScope:
        """`UNBOUNDED` for a volatile expression over a changelog, and otherwise `STATELESS`."""
        return _get_row_wise_scope(self, self.computed.values())

    @cached_property
    def time_attributes(self) -> TimeAttributes:
        """The input's attributes, plus computed time buckets and shifted window bounds."""
        attributes = self.input.time_attributes
        buckets = dict(attributes.buckets)
        offsets = dict(attributes.offsets)
        for column, value in self.computed.items():
            bucket = match_time_bucket(value)
            if bucket and bucket.time in attributes.offsets:
                buckets[column] = replace(bucket, offset=attributes.offsets[bucket.time])
            shift = match_time_shift(value) if attributes.kind is StreamKind.WINDOWS else None
            if shift and shift.column in attributes.offsets:
                offsets[column] = attributes.offsets[shift.column] + shift.micros
        return replace(attributes, offsets=offsets, buckets=buckets)


@stored_as("Rename", inputs="inputs", column_mapping="origins")
@dataclass(frozen=True, eq=False)
class Rename(Node):
    """Gives one use of a shared subplan distinct columns, so that it can be joined to another use."""

    column_mapping: Mapping[Column, Column]
    """The input column for each output column."""

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        return tuple(self.column_mapping)

    @property
    def referenced_columns(self) -> Iterable[Column]:
        return self.column_mapping.values()

    @cached_property
    def time_attributes(self) -> TimeAttributes:
        return self.input.time_attributes.project(self.column_mapping)


@stored_as("Limit", inputs="inputs", count="count", offset="offset")
@dataclass(frozen=True, eq=False)
class Limit(Node):
    """Skips the first `offset` rows to arrive and keeps the next `count`, or all if that is None."""

    count: int | None
    offset: int


@stored_as("Replay", inputs="inputs")
@dataclass(frozen=True, eq=False)
class TableToStream(Node):
    """Emits a table as a stream, for the operators that accept only streams."""

    @cached_property
    def time_attributes(self) -> TimeAttributes:
        """An append-only stream without an event time."""
        return TimeAttributes(StreamKind.ROWS)


@stored_as("Union", inputs="inputs", column_mapping="origins")
@dataclass(frozen=True, eq=False)
class Union(Node):
    """Emits the rows of all its inputs, as `UNION ALL` does."""

    column_mapping: Mapping[Column, tuple[Column, ...]]
    """For each output column, the corresponding column of each input."""

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        return tuple(self.column_mapping)

    @property
    def referenced_columns(self) -> Iterable[Column]:
        return chain.from_iterable(self.column_mapping.values())

    def get_input_mapping(self, index: int) -> dict[Column, Column]:
        """Return the column of the input at `index` for each output column."""
        return {column: input_columns[index] for column, input_columns in self.column_mapping.items()}

    @cached_property
    def time_attributes(self) -> TimeAttributes:
        """`TABLE` if all inputs are tables, `CHANGES` if any input retracts, and otherwise a stream.

        A column is an event time if it is one in every stream input, with the minimum of its offsets. The
        output is `WINDOWS` only if all inputs are windowed and share a window bound.
        """
        if all(child.is_table for child in self.inputs):
            return TimeAttributes(StreamKind.TABLE)
        if any(child.emits_retractions for child in self.inputs):
            return TimeAttributes(StreamKind.CHANGES)
        # A table's only watermark is its end, which holds for any of its columns.
        streams = [
            child.time_attributes.project(self.get_input_mapping(index))
            for index, child in enumerate(self.inputs)
            if not child.is_table and not isinstance(child, TableToStream)
        ]
        input_offsets: dict[Column, list[int]] = {}
        for column in self.column_mapping:
            if all(column in stream.offsets for stream in streams):
                input_offsets[column] = [stream.offsets[column] for stream in streams]
        are_windows = len(streams) == len(self.inputs) and all(
            stream.kind is not StreamKind.ROWS for stream in streams
        )
        if not input_offsets or not are_windows:
            return TimeAttributes(
                StreamKind.ROWS, {column: min(offsets) for column, offsets in input_offsets.items()}
            )
        # Windows of different sizes can agree on only one bound. With the latest, no input has to wait.
        latest_offsets = max(input_offsets.values(), key=min)
        aligned_offsets = {}
        for column, offsets in input_offsets.items():
            differences = {offset - latest for offset, latest in zip(offsets, latest_offsets, strict=True)}
            if len(differences) == 1:
                aligned_offsets[column] = min(offsets)
        return TimeAttributes(StreamKind.WINDOWS, aligned_offsets, min(stream.step for stream in streams))

    @property
    def lookbacks(self) -> tuple[Lookback, ...]:
        """For each input, the most microseconds by which the union postpones the emit time of its rows."""
        # A row's emit time moves if its time column has a different offset in the output than in its input.
        lookbacks = []
        for index, child in enumerate(self.inputs):
            shifts = [
                child.time_attributes.offsets.get(self.column_mapping[column][index], offset) - offset
                for column, offset in self.time_attributes.offsets.items()
            ]
            lookbacks.append(Lookback(max(shifts, default=0)))
        return tuple(lookbacks)


def add_filter(node: Node, conditions: Iterable[Expression]) -> Node:
    """Return a filter over `node`, or `node` itself if there are no `conditions`."""
    conditions = tuple(conditions)
    return Filter((node,), conditions) if conditions else node


def add_projection(node: Node, computed: Mapping[Column, Expression]) -> Node:
    """Return a projection over `node`, or `node` itself if `computed` is empty."""
    return Project((node,), computed) if computed else node


def _get_row_wise_scope(node: Node, expressions: Iterable[Expression]) -> StateScope:
    """Return `UNBOUNDED` if `node` reads a changelog and one of `expressions` is volatile.

    Otherwise return `STATELESS`. A volatile value must be stored, so that a retraction repeats the value that
    was inserted.
    """
    if node.input.emits_retractions and any(map(is_volatile, expressions)):
        return StateScope.UNBOUNDED
    return StateScope.STATELESS
