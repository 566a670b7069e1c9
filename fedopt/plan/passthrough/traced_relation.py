"""What the lineage analysis knows about the output of one operator in DuckDB's plan.

A *stream group* is a set of input streams whose windows are aligned by an equality of window bounds. Each
row of a relation derives from one window of each of its groups.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fedopt.plan.expressions import Column


class CrossWindowError(Exception):
    """The query combines rows of different windows. The message says where, and what to write instead."""


class StreamGroup:
    """The identity of a stream group."""


class TracedJoinSide(NamedTuple):
    """One input of a join in DuckDB's plan."""

    join_id: int
    input_index: int


class TracedColumn(NamedTuple):
    """A column whose values come from a stream."""

    group: StreamGroup
    offset: int | None
    """For a window bound, its value minus the emit time of `group`. None for any other column."""
    input_column: Column | None
    """The input column that it copies unchanged, if any."""
    null_padded_sides: frozenset[TracedJoinSide] = frozenset()
    """The sides of outer joins that may have replaced it by NULL."""


type MaybeTraced = TracedColumn | None
"""None for a column that is computed, or that comes from a table."""


@dataclass(frozen=True)
class TracedRelation:
    """The columns of an operator's output, and the stream groups that its rows derive from."""

    columns: Sequence[MaybeTraced]
    groups: Mapping[StreamGroup, Mapping[int, int]] = field(default_factory=dict)
    """For each group, the index of each of its inputs, with the microseconds that the input's rows wait."""

    @classmethod
    def from_table(cls, column_count: int) -> TracedRelation:
        """Return a relation that depends on no stream."""
        return cls([None] * column_count)

    def with_columns(self, columns: Sequence[MaybeTraced]) -> TracedRelation:
        """Return a relation with `columns`, whose rows derive from the same stream groups."""
        return replace(self, columns=columns)

    def concat(self, right: TracedRelation) -> TracedRelation:
        """Return the cross product with `right`."""
        return TracedRelation([*self.columns, *right.columns], {**self.groups, **right.groups})

    def copy(self) -> TracedRelation:
        """Return this relation with new stream groups, for a second reference to a CTE or a subquery.

        The windows of the copy are not aligned with those of `self` until a condition equates their bounds.
        """
        new_groups = {group: StreamGroup() for group in self.groups}
        columns = [
            column._replace(group=new_groups[column.group]) if column else None for column in self.columns
        ]
        return TracedRelation(columns, {new_groups[group]: delays for group, delays in self.groups.items()})

    def merge_groups(self, left: TracedColumn, right: TracedColumn) -> TracedRelation:
        """Merge the groups of the window bounds `left` and `right`, which are equal in every row.

        The group whose window ends first waits for the other. Raises `CrossWindowError` if one input would
        have to wait for two different times.
        """
        right_lead = (left.offset or 0) - (right.offset or 0)
        added_delays = {left.group: max(right_lead, 0), right.group: max(-right_lead, 0)}
        input_delays: dict[int, int] = {}
        for group, added_delay in added_delays.items():
            for input_index, delay in self.groups[group].items():
                if input_delays.setdefault(input_index, delay + added_delay) != delay + added_delay:
                    raise CrossWindowError(
                        "The query joins two windows of one subquery. Make that subquery a CTE of the"
                        " outermost query."
                    )
        columns = []
        for column in self.columns:
            if column and column.group in added_delays:
                offset = None if column.offset is None else column.offset - added_delays[column.group]
                column = column._replace(group=left.group, offset=offset)
            columns.append(column)
        other_groups = {group: delays for group, delays in self.groups.items() if group not in added_delays}
        return TracedRelation(columns, {**other_groups, left.group: input_delays})


def is_window_bound(column: MaybeTraced) -> bool:
    """Return whether `column` is a window bound that no outer join can have padded with NULL."""
    return column is not None and column.offset is not None and not column.null_padded_sides
