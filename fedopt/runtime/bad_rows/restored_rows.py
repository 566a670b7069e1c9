"""Rejects the bad rows that a checkpoint holds from a run without `rejects`.

Such a row is already past its source. It waits in an operator's buffer or state, so the operator that would
fail on it screens its own input.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

import pyarrow as pa

from fedopt.connectors import Source
from fedopt.connectors.dead_letter import DeadLetterFile
from fedopt.connectors.python.arrow_batches import ArrowProvenance
from fedopt.connectors.source_batch import RowErrors, SourceBatch
from fedopt.execution.batch import Batch, to_table
from fedopt.execution.snapshots import Snapshot
from fedopt.plan.event_time import StateScope
from fedopt.plan.expressions import Column
from fedopt.plan.nodes import BaseJoin, Node, walk_post_order
from fedopt.plan.physical.fragments import Fragment
from fedopt.plan.physical.stages import Edge
from fedopt.plan.row_checks import PlanRoot, RowChecks
from fedopt.runtime.bad_rows.screening import RowScreen, create_screen
from fedopt.runtime.bad_rows.table_lookups import GetTable
from fedopt.runtime.metrics.stats import InputStats
from fedopt.runtime.scheduler.task import BatchFilter

_STATE_LABEL = "the checkpoint's state"


class UnscreenedInput(NamedTuple):
    """An input that has `rejects` now, but had none when some of the checkpoint's rows were read."""

    name: str
    source: Source
    checks: RowChecks
    stats: InputStats


type _Route = list[tuple[Node, int]]
"""The nodes through which rows pass, in order, each with the input port at which they enter."""


class _CheckpointProvenance(ArrowProvenance):
    """Rows of an operator's state, whose location in their input is no longer known."""

    def get_locations(self, rows: Sequence[int]) -> list[str]:
        """Return `label` for each of `rows`, whose input positions a checkpoint does not store."""
        return [self.label] * len(rows)


class _EdgeFilter:
    """Removes the bad rows of one input from the batches on an edge, and writes them to its rejects file."""

    def __init__(self, unscreened: UnscreenedInput, screen: RowScreen, columns: Sequence[Column]) -> None:
        self._input = unscreened
        self._columns = columns
        self._screen = screen

    def __call__(self, batch: Batch) -> Batch:
        if not all(column in batch.columns for column in self._screen.input_columns):
            return batch  # These are the rows of another input of a join.
        good_rows, errors = self._screen.remove_failing_rows(batch)
        if errors:
            self._write_rejects(batch, errors)
        return good_rows

    def _write_rejects(self, batch: Batch, errors: RowErrors) -> None:
        """Write the rows of `batch` in `errors` to the input's rejects file, and count them as rejected."""
        columns = [column for column in self._columns if column in batch.columns]
        table = to_table([batch], _make_unique_names(columns))
        provenance = _CheckpointProvenance(_STATE_LABEL, table)
        source_batch = SourceBatch.from_batch(pa.concat_batches(table.to_batches()), errors, provenance)
        rejects_path = self._input.source.options.rejects_path
        assert rejects_path
        with closing(DeadLetterFile(self._input.name, rejects_path)) as file:
            file.write(source_batch, {}, errors)
        self._input.stats.add_rejected_rows(bad_count=len(errors))


def screen_restored_rows(
    fragment: Fragment,
    edges: Sequence[Edge],
    snapshot: Snapshot,
    inputs: Sequence[UnscreenedInput],
    get_table: GetTable,
) -> dict[int, list[BatchFilter]]:
    """Remove from `snapshot`, in place, the buffered and join rows on which `fragment` would fail.

    Only rows of `inputs`, which were checkpointed without bad-row checks, are tested, and the bad ones go to
    their rejects files. `get_table` supplies the joined tables for the checks. Return the filters for later
    rows, for each port in the input `edges` whose upstream operators have state.
    """
    filters: dict[int, list[BatchFilter]] = {port: [] for port in range(len(edges))}
    for port, edge in enumerate(edges):
        for unscreened in inputs:
            filters[port] += _create_edge_filters(fragment, edge, unscreened, get_table)
    _filter_buffered_rows(snapshot, filters)
    all_filters = list(itertools.chain.from_iterable(filters.values()))
    for multiset in _collect_join_multisets(fragment, snapshot):
        _filter_multiset(multiset, all_filters)
    return {port: filters[port] for port, edge in enumerate(edges) if _has_state_upstream(edge)}


def _create_edge_filters(
    fragment: Fragment, edge: Edge, unscreened: UnscreenedInput, get_table: GetTable
) -> list[BatchFilter]:
    """Return the filters that remove from `edge` the rows of `unscreened` on which `fragment` would fail."""
    filters: list[BatchFilter] = []
    for row_columns in unscreened.checks.row_columns.get(edge.carried_node, ()):
        columns = [column for column in edge.column_mapping if column in row_columns]
        for route in _collect_routes(fragment, edge):
            checks = RowChecks.derive_along(columns, route, PlanRoot.from_fragment(fragment))
            if screen := create_screen(checks, get_table):
                filters.append(_EdgeFilter(unscreened, screen, columns))
    return filters


def _has_state_upstream(edge: Edge) -> bool:
    """Return whether an operator before `edge` has state, from which it may yet emit unscreened rows."""
    return any(
        node.state_scope is not StateScope.STATELESS
        for node in walk_post_order(edge.carried_node)
        if not node.is_table
    )


def _filter_buffered_rows(snapshot: Snapshot, filters: Mapping[int, list[BatchFilter]]) -> None:
    """Apply the `filters` of each port to the input rows that an operator has not evaluated yet."""
    # The stored keys are those of TimeOrderedOperator ("buffers"), BlockingMig ("piles"), StatelessMig
    # ("waiting") and TimeOrderedMig ("kept", which holds rows of the last port).
    for port, port_filters in filters.items():
        buffers = [snapshot[key][port] for key in ("buffers", "piles") if key in snapshot]
        if isinstance(snapshot.get("waiting"), dict):
            buffers.append(snapshot["waiting"])
        if "kept" in snapshot and port == len(snapshot["buffers"]) - 1:
            buffers.append(snapshot["kept"])
        for buffer in buffers:
            for value in buffer.values():
                if isinstance(value, list):
                    value[:] = _filter_batches(value, port_filters)


def _filter_batches(batches: list[Batch], filters: Sequence[BatchFilter]) -> list[Batch]:
    """Apply `filters` to `batches`, and drop the batches that they leave empty."""
    for batch_filter in filters:
        batches = [batch.materialize() for batch in map(batch_filter, batches) if batch.length]
    return batches


def _collect_join_multisets(fragment: Fragment, snapshot: Snapshot) -> list[Snapshot]:
    """Return the snapshot of each `KeyedMultiset` in which a join without windows keeps its input rows."""
    if "joins" in snapshot:  # The operator is an eddy.
        multisets = []
        for join in snapshot["joins"]:
            for side in join["sides"]:
                multisets += [multiset for _, _, multiset in side]
        return multisets
    is_incremental_join = isinstance(fragment.root.node, BaseJoin) and fragment.root.node.is_incremental
    return list(snapshot.get("parts", ())[:2]) if is_incremental_join else []


def _filter_multiset(multiset: Snapshot, filters: Sequence[BatchFilter]) -> None:
    """Remove from `multiset` the rows that `filters` reject, with their group ids and weights."""
    contents = []
    for group_ids, batch, weights in multiset["contents"]:
        for batch_filter in filters:
            batch = batch_filter(batch)
        indexes = slice(None) if batch.selection is None else batch.selection
        contents.append(
            (group_ids[indexes], batch.materialize(), None if weights is None else weights[indexes])
        )
    multiset["contents"] = contents


def _collect_routes(fragment: Fragment, edge: Edge) -> Iterator[_Route]:
    """Yield each path of (node, input port) pairs by which the rows of `edge` reach `fragment`'s root."""
    for stage in dict.fromkeys(fragment.stages):
        if edge not in stage.edges:
            continue
        route = [(stage.node, stage.edges.index(edge))]
        if edge.window:
            route.insert(0, (edge.window, 0))
        if stage is fragment.root:
            yield route
        for next_edge in fragment.fused_edges:
            if next_edge.producer is not stage:
                continue
            intermediate_nodes = _collect_nodes_between(stage.node, next_edge.carried_node)
            for remaining_route in _collect_routes(fragment, next_edge):
                yield [*route, *intermediate_nodes, *remaining_route]


def _collect_nodes_between(lower: Node, upper: Node) -> _Route:
    """Return the chain of single-input nodes above `lower`, up to and including `upper`, with port 0."""
    route: _Route = []
    while upper is not lower:
        route.insert(0, (upper, 0))
        upper = upper.input
    return route


def _make_unique_names(columns: Sequence[Column]) -> dict[Column, str]:
    """Return the name of each of `columns`, with its position appended if an earlier one has that name."""
    names: dict[Column, str] = {}
    for index, column in enumerate(columns, 1):
        names[column] = f"{column.name}_{index}" if column.name in names.values() else column.name
    return names
