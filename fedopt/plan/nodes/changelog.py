"""The nodes that turn a source's rows into a changelog, and the node that consolidates a changelog."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from fedopt.common.stored_schema import stored_as
from fedopt.plan.event_time import StateScope, TimeAttributes
from fedopt.plan.expressions import Column
from fedopt.plan.nodes.base import Node, PartitionKeys, make_partition_keys

MAX_WEIGHT = 1_000_000
"""The greatest magnitude of a source's `_diff`."""


@stored_as("Changelog", inputs="inputs", weight="weight")
@dataclass(frozen=True, eq=False)
class DecodeChangelog(Node):
    """Interprets `weight` as each row's multiplicity.

    The output is a changelog in a continuous query, and otherwise the table that the changes add up to.
    """

    weight: Column

    INVALID_WEIGHT_MESSAGE: ClassVar = f"_diff must be a whole number from {-MAX_WEIGHT:,} to {MAX_WEIGHT:,}."

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        return tuple(column for column in self.input.columns if column is not self.weight)

    @property
    def referenced_columns(self) -> Iterable[Column]:
        return (self.weight,)

    @cached_property
    def time_attributes(self) -> TimeAttributes:
        """A changelog in a continuous query, and otherwise the final rows. Neither has an event time."""
        return self._derive_unbounded_attributes()

    @property
    def state_scope(self) -> StateScope:
        """`STATELESS` in a continuous query, and otherwise `UNBOUNDED`, since all weights are summed."""
        return StateScope.STATELESS if self.is_continuous else StateScope.UNBOUNDED


@stored_as("Upsert", inputs="inputs", keys="keys", offset_column="position", is_deleted="is_deleted")
@dataclass(frozen=True, eq=False)
class Upsert(Node):
    """Keeps the last row of each key, unless that row is a tombstone. Flink calls it ChangelogNormalize."""

    keys: tuple[Column, ...]
    offset_column: Column
    """The source offset, which orders the rows of a key."""
    is_deleted: Column
    """The column that is true in a tombstone. NULL counts as false."""

    @property
    def referenced_columns(self) -> Iterable[Column]:
        return (*self.keys, self.offset_column, self.is_deleted)

    @property
    def partition_keys(self) -> PartitionKeys:
        return make_partition_keys(self.keys)

    @property
    def has_hashable_keys(self) -> bool:
        return all(key.type.is_key for key in self.keys)

    @property
    def state_scope(self) -> StateScope:
        return StateScope.UNBOUNDED

    @cached_property
    def time_attributes(self) -> TimeAttributes:
        """A changelog in a continuous query, and otherwise the final rows. Neither has an event time."""
        return self._derive_unbounded_attributes()


@stored_as("Emit", inputs="inputs")
@dataclass(frozen=True, eq=False)
class Consolidate(Node):
    """Cancels equal rows of opposite weight within each mini-batch, at the root of an updating plan."""
