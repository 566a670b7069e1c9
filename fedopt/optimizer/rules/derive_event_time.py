"""Decides which inputs are streams, and makes `OVER` and joins run in event-time order where they can.

A bounded input that becomes a stream passes through in constant memory. That is done only where the rest of
the plan allows it: a table in which a stream is looked up, for example, must stay a table.
"""

from collections.abc import Collection
from dataclasses import replace

from fedopt.plan.event_time import INSTANT_WINDOWS, StateScope, StreamKind
from fedopt.plan.event_time_pushdown import propagate_stream_scans, push_down_event_time
from fedopt.plan.nodes import (
    BaseJoin,
    Join,
    JoinType,
    Node,
    Over,
    Scan,
    Sort,
    TableToStream,
    Union,
    ZonedWindow,
    collect_scans,
    map_nodes,
    transform_up,
    walk_post_order,
)
from fedopt.plan.time_bounds import extract_time_constraints


def derive_event_times(root: Node, *, is_unbounded: bool) -> Node:
    """Make the scans emit watermarks for the times by which `OVER` sorts or by which a join is bounded.

    Before                                After
      Over: order=(ts)                      Over [time-ordered]: order=(ts)
        Scan: table                           Scan: stream event_times=(ts)

    Tables become streams for one node at a time, unless more nodes would then buffer an entire stream.
    `is_unbounded` says that an input never ends.
    """
    nodes = walk_post_order(root)
    if not any(
        isinstance(node, Over | BaseJoin) and node.state_scope is not StateScope.WINDOW for node in nodes
    ):
        return root
    converting_nodes: set[Node] = set()
    best_root = _push_down_event_times(root, converting_nodes)
    for node in nodes:
        # Unbounded rows that are only looked up wait for nothing, and so must never be dropped as late.
        is_timed_join = (
            isinstance(node, BaseJoin) and node.time_constraints and not (is_unbounded and node.is_lookup)
        )
        if (isinstance(node, Over) or is_timed_join) and _has_table_input(node):
            candidate = _push_down_event_times(root, converting_nodes | {node})
            if _count_buffering_nodes(candidate) <= _count_buffering_nodes(best_root):
                best_root = candidate
                converting_nodes.add(node)
    return best_root


def stream_row_wise_query(root: Node) -> Node:
    """Read the only table of a stateless query as a stream, so that it is never loaded whole.

    Before                                After
      Filter: v > 0                         Filter: v > 0
        Scan: table                           Scan: stream
    """
    if not root.is_table or len(collect_scans(root)) != 1:
        return root
    candidate = map_nodes(
        root, lambda node: replace(node, is_stream=True) if isinstance(node, Scan) else node
    )
    is_stateless = all(
        node.is_table or node.state_scope is StateScope.STATELESS for node in walk_post_order(candidate)
    )
    return candidate if is_stateless else root


def convert_tables_to_streams(node: Node) -> Node:
    """Convert the table inputs of an operator that accepts only streams.

    Before                                After
      Union                                 Union
        Scan: stream                          Scan: stream
        Scan: table                           TableToStream
                                                Scan: table
    """
    is_stream_operator = isinstance(node, Union | ZonedWindow) and not node.is_table
    if is_stream_operator or (isinstance(node, BaseJoin) and node.is_incremental):
        return node.with_inputs(
            *(TableToStream((child,)) if child.is_table else child for child in node.inputs)
        )
    return node


def swap_interval_join_inputs(node: Node) -> Node:
    """Order an inner interval join's inputs so that the left has windows or, failing that, less delay.

    Before                                After
      Join: a.ts <= b.ts <= a.ts + 5 s      Join: a.ts <= b.ts <= a.ts + 5 s
        Scan: a                               Scan: b
        Scan: b                               Scan: a

    Only the left input's windows survive the join, and the left rows wait for their right matches.
    """
    if (
        not isinstance(node, Join)
        or node.join_type is not JoinType.INNER
        or node.state_scope is not StateScope.TIME_ORDERED
    ):
        return node
    swapped = replace(node, inputs=node.inputs[::-1], keys=tuple((right, left) for left, right in node.keys))
    has_windows = node.time_attributes.kind is StreamKind.WINDOWS
    if has_windows != (swapped.time_attributes.kind is StreamKind.WINDOWS):
        return node if has_windows else swapped
    return swapped if swapped.input_delays[0] < node.input_delays[0] else node


def _has_table_input(node: Node) -> bool:
    return any(child.is_table for child in node.inputs)


def _count_buffering_nodes(root: Node) -> int:
    """Count the nodes that buffer an entire stream, except a final sort, which buffers its rows anyway."""
    nodes = walk_post_order(root.input if isinstance(root, Sort) else root)
    return sum(node.state_scope is StateScope.UNBOUNDED and not node.is_table for node in nodes)


def _push_down_event_times(root: Node, converting_nodes: Collection[Node]) -> Node:
    """Return `root` with each `Over` and join over streams made time-ordered where possible.

    A node with a table input is rewritten only if it is in `converting_nodes`, and its tables become streams.
    """

    def push_down_over_streams(node: Node) -> Node:
        return node if _has_table_input(node) else _make_time_ordered(node)

    def push_down_if_allowed(node: Node, original: Node) -> Node:
        return _make_time_ordered(node) if original in converting_nodes else push_down_over_streams(node)

    root = propagate_stream_scans(transform_up(root, push_down_if_allowed))
    # A second pass handles the other consumers of the tables that the first pass made streams.
    return propagate_stream_scans(map_nodes(root, push_down_over_streams))


def _make_time_ordered(node: Node) -> Node:
    """Push the event times that make an `Over` or a join time-ordered down to its scans.

    Return `node` unchanged if it is of another type, is windowed, or cannot become time-ordered.
    """
    if node.state_scope is StateScope.WINDOW:
        return node
    if isinstance(node, Over) and node.time:
        candidate = node.with_inputs(
            push_down_event_time(node.input, node.time, INSTANT_WINDOWS, is_optional=True)
        )
        return candidate if candidate.state_scope is StateScope.TIME_ORDERED else node
    return _make_join_time_ordered(node) if isinstance(node, BaseJoin) else node


def _make_join_time_ordered(join: BaseJoin) -> BaseJoin:
    """Return `join` with event times for the first of its time constraints that makes it time-ordered.

    Return `join` unchanged if none does. In a continuous join, an equality of times counts only if all scans
    declare watermarks.
    """
    left, right = join.inputs
    has_time_condition = any(any(extract_time_constraints(condition)) for condition in join.conditions)
    for later, earlier, _ in join.time_constraints:
        left_time, right_time = (later, earlier) if later in left.column_set else (earlier, later)
        candidate = join.with_inputs(
            push_down_event_time(left, left_time, INSTANT_WINDOWS, is_optional=True),
            push_down_event_time(right, right_time, INSTANT_WINDOWS, is_optional=True),
        )
        if candidate.state_scope is not StateScope.TIME_ORDERED:
            continue
        # Times that are merely equal may be arbitrary keys, such as birthdays, unless they have watermarks.
        if has_time_condition or not join.is_continuous:
            return candidate
        if all(scan.has_watermark for scan in collect_scans(candidate)):
            return candidate
    return join
