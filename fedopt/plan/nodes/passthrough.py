"""The node for a query level that the binder cannot translate, which DuckDB runs as written."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from fedopt.common.stored_schema import stored_as
from fedopt.plan.event_time import StateScope, StreamKind, TimeAttributes
from fedopt.plan.expressions import Column
from fedopt.plan.nodes.base import Node, PartitionKeys
from fedopt.plan.passthrough.duckdb_plan import DuckDBPlan
from fedopt.plan.passthrough.partition_keys import find_partition_keys
from fedopt.plan.passthrough.traced_relation import CrossWindowError
from fedopt.plan.passthrough.window_lineage import WindowLineage, trace_window_lineage
from fedopt.plan.sql_tokens import iter_argument_counts


@stored_as("View", name="name", columns="columns", order="order", directions="directions")
class PassthroughInput(NamedTuple):
    """An input of a passthrough query, under the table and column names that its SQL uses."""

    name: str
    columns: tuple[tuple[str, Column], ...]
    order: tuple[Column, ...]
    """A subquery's sort keys, then the source offsets, if a function such as `first` depends on row order."""
    directions: tuple[str, ...] = ()
    """The directions of the first columns in `order`. The other columns are ascending."""


@stored_as(
    "Verbatim",
    inputs="inputs",
    sql="sql",
    views="views",
    results="results",
    duckdb_plan="outline",
    reason="reason",
    is_volatile="is_volatile",
    row_number_column="position",
)
@dataclass(frozen=True, eq=False)
class PassthroughQuery(Node):
    """Runs the user's `sql` in DuckDB. If it never combines rows across windows, it runs as windows close."""

    sql: str
    views: tuple[PassthroughInput, ...]
    """How `sql` refers to each input."""
    results: tuple[Column, ...]
    duckdb_plan: DuckDBPlan
    reason: str
    """The construct that the binder does not support, and its location in the script."""
    is_volatile: bool
    row_number_column: Column | None = None
    """An extra column that numbers the result rows, for a consumer that depends on their order."""

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        return (*self.results, self.row_number_column) if self.row_number_column else self.results

    @property
    def may_be_sorted(self) -> bool:
        """Whether `sql` may have an ORDER BY, or one of its views is a sorted subquery."""
        return self.duckdb_plan.has_sort or any(view.directions for view in self.views)

    @property
    def referenced_columns(self) -> Iterable[Column]:
        """The input columns that `sql` reads, the views' order columns, and one bound per windowed input."""
        for view, child in zip(self.views, self.inputs, strict=True):
            yield from self._list_scanned_columns(view)
            yield from view.order
            if child.time_attributes.kind is StreamKind.WINDOWS and child.time_attributes.offsets:
                yield next(iter(child.time_attributes.offsets))  # A window bound gives each row's emit time.

    @cached_property
    def lineage(self) -> WindowLineage | CrossWindowError:
        """How the result derives from the windows of the inputs, or why it cannot be computed by window."""
        if self.is_volatile and any(child.emits_retractions for child in self.inputs):
            return CrossWindowError(
                "The query is volatile, so a retraction would not match the inserted row."
            )
        if self._needs_all_rows:
            return CrossWindowError(
                "The query depends on the order or the value range of all its input rows."
            )
        attributes = [child.time_attributes for child in self.inputs]
        return trace_window_lineage(self.duckdb_plan, self._view_columns, attributes, self.results)

    @cached_property
    def partition_keys(self) -> PartitionKeys:
        """The input columns across whose values `sql` never combines rows, as traced in `duckdb_plan`."""
        if self._needs_all_rows:
            return super().partition_keys
        candidates = [
            None if child.is_table else self._list_scanned_columns(view)
            for view, child in zip(self.views, self.inputs, strict=True)
        ]
        return find_partition_keys(self.duckdb_plan, self._view_columns, candidates, self.results)

    @property
    def forwarded_columns(self) -> Mapping[Column, Column]:
        """The input column that each result column copies. Empty unless the query is row-wise."""
        return self.lineage.forwarded_columns if isinstance(self.lineage, WindowLineage) else {}

    @property
    def is_sorted(self) -> bool:
        """Whether the query runs by window and has an ORDER BY that starts with a window bound."""
        return isinstance(self.lineage, WindowLineage) and self.lineage.is_sorted

    @property
    def input_delays(self) -> tuple[int, ...]:
        return self.lineage.input_delays if isinstance(self.lineage, WindowLineage) else super().input_delays

    @cached_property
    def time_attributes(self) -> TimeAttributes:
        """The attributes traced in `lineage`, or no event time if the query cannot run by window."""
        if isinstance(self.lineage, WindowLineage):
            return self.lineage.time_attributes
        return self._derive_unbounded_attributes()

    @property
    def state_scope(self) -> StateScope:
        """The state scope of `lineage`, or `UNBOUNDED` if the query cannot run by window."""
        return self.lineage.state_scope if isinstance(self.lineage, WindowLineage) else StateScope.UNBOUNDED

    @property
    def _needs_all_rows(self) -> bool:
        """Whether the input cannot be split, because the query numbers its rows or needs statistics."""
        return self.row_number_column is not None or needs_statistics(self.sql)

    @property
    def _view_columns(self) -> dict[str, list[Column]]:
        """The input columns of each of `views`, by the table name that `sql` uses for it."""
        return {view.name: [column for _, column in view.columns] for view in self.views}

    def _list_scanned_columns(self, view: PassthroughInput) -> list[Column]:
        """Return the columns of `view` that `duckdb_plan` may read, which are all if the plan is opaque."""
        return [column for name, column in view.columns if self.duckdb_plan.reads_column(view.name, name)]


def needs_statistics(sql: str) -> bool:
    """Return whether `sql` calls `bitstring_agg` without bounds, which DuckDB takes from table statistics."""
    return "bitstring_agg" in sql.lower() and 1 in iter_argument_counts(sql, "bitstring_agg")


def needs_ordered_input(node: Node) -> bool:
    """Return whether `node` is a passthrough query to which DuckDB must feed the input rows in order."""
    return isinstance(node, PassthroughQuery) and any(view.order for view in node.views)
