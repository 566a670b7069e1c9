"""Stages, the units of placement, and the edges that carry columns between them.

Three types of logical node are not stages but properties of an edge: `Rename`, `ExchangePartition`, and a
`Window` that its consumer can expand itself.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from fedopt.common.stored_schema import get_stored_tag, stored_as
from fedopt.plan.event_time import StateScope, WindowSpec
from fedopt.plan.expressions import WEIGHT_COLUMN, Column
from fedopt.plan.nodes import (
    Aggregate,
    AsOfJoin,
    BaseJoin,
    ExchangePartition,
    Filter,
    Join,
    LogicalPlan,
    MultiQueryRoot,
    Node,
    Over,
    PartitionKeys,
    Project,
    Rename,
    Scan,
    SessionWindow,
    Window,
    ZonedWindow,
    collect_scans,
    make_identity_mapping,
)
from fedopt.plan.nodes.base import make_partition_keys
from fedopt.plan.time_domain import MAX_WATERMARK, MIN_WATERMARK


@dataclass(frozen=True, slots=True)
class EmitTimeMapping:
    """Maps the rows of an edge to their emit times: the watermarks at which their consumer evaluates them.

    All times and durations are in microseconds.
    """

    column: Column
    shift: int
    """Added to `column`, this gives a time inside each of the row's windows."""
    windows: WindowSpec
    watermark_shift: int | None
    """Added to the edge's watermark, this gives the time before which all rows are in. None if unknown."""
    delay: int
    """A window's emit time minus its end."""
    is_nullable: bool = False
    """Whether `column` may be NULL."""

    def get_complete_time(self, watermark: int) -> int:
        """Return the emit time up to which, inclusive, the edge has delivered all rows at `watermark`."""
        if watermark >= MAX_WATERMARK:
            return MAX_WATERMARK
        if self.watermark_shift is None or watermark <= MIN_WATERMARK:
            return MIN_WATERMARK
        return min(
            self.windows.get_next_end(watermark + self.watermark_shift) - 1 + self.delay, MAX_WATERMARK - 1
        )

    def get_window_ends(self, after: int, until: int) -> tuple[int, int]:
        """Return the ends of the first and the last window whose emit time is in `(after, until]`.

        If there is no such window, the first end is greater than the last.
        """
        return self.windows.get_next_end(after - self.delay), self.windows.floor_to_end(until - self.delay)


@stored_as(
    "Edge", producer="producer", column_mapping="origins", window="window", node="node", columns="columns"
)
@dataclass(frozen=True, eq=False, repr=False)
class Edge:
    """An input of a stage. It carries each row once: the consumer renames columns and expands windows."""

    producer: Stage
    column_mapping: Mapping[Column, Column]
    """The producer's column for each column that is carried."""
    window: Window | None
    node: Node
    """The input as the consumer's node sees it."""
    columns: tuple[Column, ...]
    """The columns of `node` that the consumer requires."""

    @property
    def carried_node(self) -> Node:
        """The node whose rows the edge carries, which is `node` without its window."""
        return self.window.input if self.window else self.node

    @property
    def exchange_partition(self) -> ExchangePartition | None:
        """The partition that the edge carries, if its producer is an exchange."""
        node = self.carried_node
        return node if isinstance(node, ExchangePartition) else None

    @property
    def partition_index(self) -> int | None:
        """The index of the exchange partition that the edge carries, or None if it carries none."""
        return self.exchange_partition.partition_index if self.exchange_partition else None

    def map_emit_times(self, delay: int = 0) -> EmitTimeMapping:
        """Return the mapping from rows to emit times, postponed by `delay` microseconds.

        It uses the edge's `window` or, without one, the first event-time column that the edge carries.
        """
        attributes = self.carried_node.time_attributes
        if self.window:
            offset = attributes.get_min_offset(self.window.time)
            watermark_shift = None if offset is None else offset + 1
            return EmitTimeMapping(self.window.time, 0, self.window.windows, watermark_shift, delay)
        time_columns = [column for column in self.column_mapping if column in attributes.offsets]
        return self.map_column_emit_times(time_columns[0], delay)

    def map_column_emit_times(self, column: Column, delay: int = 0, span: int = 1) -> EmitTimeMapping:
        """Return the mapping from the event-time `column` to emit times, postponed by `delay` microseconds.

        Each row is retained for `span` microseconds: its windows have that size and a slide of 1.
        """
        shift = -self.carried_node.time_attributes.offsets[column] - 1
        return EmitTimeMapping(column, shift, WindowSpec(1, span), 0, delay, is_nullable=True)


@stored_as("Stage", name="name", node="node", edges="edges", columns="columns")
@dataclass(frozen=True, eq=False, repr=False)
class Stage:
    """One node with the windows on its inputs. A subplan over tables alone is one stage without edges."""

    name: str
    """Such as `filter_1`. It appears in placement hints, EXPLAIN, metrics and checkpoints."""
    node: Node
    edges: tuple[Edge, ...]
    columns: tuple[Column, ...]
    """The columns of `node` that some consumer requires."""

    @property
    def is_source(self) -> bool:
        """Whether the stage scans a stream. It is False for the scan of a table."""
        return isinstance(self.node, Scan) and self.node.is_stream

    @property
    def stream_edges(self) -> tuple[Edge, ...]:
        """The `edges` whose producer is not a table."""
        return tuple(edge for edge in self.edges if not edge.producer.node.is_table)

    @property
    def output_edge(self) -> Edge:
        """A new edge that carries all `columns` of this stage, for use as the result of a query."""
        return Edge(self, make_identity_mapping(self.columns), None, self.node, self.columns)

    @property
    def state_scope(self) -> StateScope:
        """The state scope of the node, or that of the windows on its inputs if that is wider."""
        scope = self.node.state_scope
        if scope < StateScope.WINDOW and any(edge.window for edge in self.edges):
            return StateScope.WINDOW
        return scope

    @property
    def partition_keys(self) -> PartitionKeys:
        """The node's partition keys.

        For a `Filter` or a `Project`, all hashable input columns but the weight.
        """
        if isinstance(self.node, Filter | Project):
            return make_partition_keys(
                column for column in self.edges[0].columns if column is not WEIGHT_COLUMN
            )
        return self.node.partition_keys

    @property
    def reads_refreshed_table(self) -> bool:
        """Whether a table input of this stage scans a source that is reloaded periodically."""
        tables = (edge.producer.node for edge in self.edges if edge.producer.node.is_table)
        return any(scan.is_refreshed for table in tables for scan in collect_scans(table))

    def get_input_delay(self, edge: Edge) -> int:
        """Return the microseconds for which the rows of `edge` wait for those of the other inputs."""
        return self.node.input_delays[self.edges.index(edge)]

    def map_time_ordered_inputs(self) -> list[EmitTimeMapping]:
        """Return the emit-time mapping of each of `edges`, for a stage with `TIME_ORDERED` state.

        A join's mappings include its input delays, and retain right rows for the width of its time bounds.
        """
        node = self.node
        if isinstance(node, Over | SessionWindow):
            assert node.time
            return [self.edges[0].map_column_emit_times(node.time)]
        assert isinstance(node, BaseJoin)
        bounds = node.time_bounds
        assert bounds
        span = 1 if bounds.lower is None else max(bounds.upper - bounds.lower + 1, 1)
        left, right = self.edges
        left_delay, right_delay = node.input_delays
        return [
            left.map_column_emit_times(bounds.left, left_delay),
            right.map_column_emit_times(bounds.right, right_delay, span),
        ]


class _StageInput(NamedTuple):
    """An input node of a stage, split into what its edge does and the node of the producing stage."""

    node: Node
    window: Window | None
    rename: Rename | None
    producer: Node


def build_stages(plan: LogicalPlan) -> list[Stage]:
    """Return the stages of `plan` in post-order, so that the last one emits the result."""
    root = plan.root
    if isinstance(root, Window) and root.is_on_edge:
        root = Project((root,), {})
    inputs_by_node: dict[Node, list[_StageInput]] = {}
    _collect_stage_inputs(root, inputs_by_node)

    # From the root down: the columns that the consumers of each node require.
    required_columns: dict[Node, set[Column]] = {node: set() for node in inputs_by_node}
    required_columns[root].update(plan.required_columns)
    column_mappings: dict[Node, list[dict[Column, Column]]] = {}
    for node, inputs in reversed(inputs_by_node.items()):
        read_columns = {*node.referenced_columns, *required_columns[node]}
        column_mappings[node] = [_map_carried_columns(stage_input, read_columns) for stage_input in inputs]
        for stage_input, column_mapping in zip(inputs, column_mappings[node], strict=True):
            required_columns[stage_input.producer].update(column_mapping.values())

    stages: dict[Node, Stage] = {}
    name_counts: Counter[str] = Counter()
    for node, inputs in inputs_by_node.items():
        read_columns = {*node.referenced_columns, *required_columns[node]}
        edges = []
        for stage_input, column_mapping in zip(inputs, column_mappings[node], strict=True):
            producer = stages[stage_input.producer]
            columns = _select_columns(stage_input.node, read_columns)
            edges.append(Edge(producer, column_mapping, stage_input.window, stage_input.node, columns))
        prefix = _get_name_prefix(node)
        name_counts[prefix] += 1
        name = f"{prefix}_{name_counts[prefix]}"
        stages[node] = Stage(name, node, tuple(edges), _select_columns(node, required_columns[node]))
    return list(stages.values())


def _collect_stage_inputs(node: Node, inputs_by_node: dict[Node, list[_StageInput]]) -> None:
    """Record in `inputs_by_node` the stage inputs of `node` and of each producer below it, in post-order.

    A bounded table is one stage, and gets no inputs.
    """
    if node in inputs_by_node:
        return
    inputs = [] if node.is_table else [_split_input(child) for child in node.inputs]
    for stage_input in inputs:
        _collect_stage_inputs(stage_input.producer, inputs_by_node)
    inputs_by_node[node] = inputs


def _split_input(node: Node) -> _StageInput:
    """Split the input `node` into the window and rename that its edge applies, and the producer's node.

    An `ExchangePartition` is skipped too, so that its `Exchange` is the producer.
    """
    window = node if isinstance(node, Window) and node.is_on_edge else None
    carried_node = window.input if window else node
    rename = carried_node if isinstance(carried_node, Rename) else None
    producer = carried_node.input if isinstance(carried_node, Rename | ExchangePartition) else carried_node
    return _StageInput(node, window, rename, producer)


def _map_carried_columns(stage_input: _StageInput, read_columns: set[Column]) -> dict[Column, Column]:
    """Map each column that the edge must carry for `read_columns` to the producer's column.

    The window's time column and a changelog's weight column are always included.
    """
    _, window, rename, producer = stage_input
    if window:
        read_columns = read_columns | {window.time}
    if not rename:
        return make_identity_mapping(_select_columns(producer, read_columns))
    return {
        column: rename.column_mapping.get(column, WEIGHT_COLUMN)
        for column in _select_columns(rename, read_columns)
    }


def _select_columns(node: Node, required_columns: Collection[Column]) -> tuple[Column, ...]:
    """Return the `required_columns` of `node` in its order, and the weight column if it emits retractions."""
    columns = tuple(column for column in node.columns if column in required_columns)
    return (*columns, WEIGHT_COLUMN) if node.emits_retractions else columns


def _get_name_prefix(node: Node) -> str:
    """Return the name of the stage of `node`, without its number. These names are public and stored."""
    match node:
        case _ if node.is_table:
            return "table"
        case Join(is_lookup=True):
            return "lookup"
        case MultiQueryRoot():
            return "queries"
        case AsOfJoin():
            return "asof"
        case ZonedWindow():
            return "window"
        case Aggregate():
            return node.role
    return get_stored_tag(node).lower()
