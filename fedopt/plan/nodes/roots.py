"""The root of a plan: the result of one query, or the results of several."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from fedopt.common.duckdb_connection import SessionContext
from fedopt.common.stored_schema import stored_as
from fedopt.plan.event_time import StreamKind, TimeAttributes
from fedopt.plan.expressions import Column
from fedopt.plan.nodes.base import Node, walk_post_order


@stored_as(
    "Query",
    root="root",
    outputs="outputs",
    context="environment",
    is_changelog="gives_changes",
    display_order="order",
    text_hash="wording",
)
@dataclass(frozen=True)
class LogicalPlan:
    """The logical plan of a query: its nodes, and the names of its result columns."""

    root: Node
    outputs: tuple[tuple[str, Column], ...]
    context: SessionContext
    is_changelog: bool = False
    """Whether the result is a changelog, in which case the last output is `_diff`."""
    display_order: tuple[tuple[int, str], ...] = ()
    """The sort keys for displaying a materialized changelog: indexes into `outputs`, with directions."""
    text_hash: str = ""
    """A hash of the script that ignores whitespace, letter case, comments and table options."""

    @property
    def uses_mini_batches(self) -> bool:
        """Whether any node is incremental or emits retractions, so that the plan runs in mini-batches."""
        return any(node.is_incremental or node.emits_retractions for node in walk_post_order(self.root))

    @property
    def required_columns(self) -> list[Column]:
        """The output columns, plus a window bound by which to order the windows if none is an output."""
        columns = [column for _, column in self.outputs]
        attributes = self.root.time_attributes
        if attributes.kind is not StreamKind.WINDOWS:
            return columns
        bounds = [column for column in self.root.columns if column in attributes.offsets]
        return columns + bounds[:1] if set(bounds).isdisjoint(columns) else columns


@stored_as("Bundle", inputs="inputs", names="names", required_columns="wanted", contexts="environments")
@dataclass(frozen=True, eq=False)
class MultiQueryRoot(Node):
    """The root of a plan for several queries. It computes nothing, and each input is one query's result."""

    names: tuple[str, ...]
    required_columns: tuple[tuple[Column, ...], ...]
    """For each query, the columns that are required of its input."""
    contexts: tuple[SessionContext, ...]

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        return ()

    @cached_property
    def referenced_columns(self) -> Iterable[Column]:
        return frozenset[Column]().union(*self.required_columns)

    @cached_property
    def time_attributes(self) -> TimeAttributes:
        """An append-only stream without an event time, whatever the inputs are."""
        return TimeAttributes(StreamKind.ROWS)
