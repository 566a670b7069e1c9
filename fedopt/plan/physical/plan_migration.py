"""Decides how a running plan can be replaced by another without losing or repeating a row."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from fedopt.plan.event_time import StateScope, StreamKind
from fedopt.plan.nodes import (
    Filter,
    Join,
    Limit,
    Node,
    PassthroughQuery,
    Project,
    TableToStream,
    Window,
    ZonedWindow,
    walk_post_order,
)
from fedopt.plan.physical.fragments import Fragment
from fedopt.plan.physical.job_graph import JobGraph, get_computation_key, select_upstream_fragments


class MigrationPlan(NamedTuple):
    """How some queries move from their running fragments to new ones."""

    query_names: Sequence[str]
    """The queries whose output edges change."""
    state_mapping: Mapping[Fragment, Fragment] | None
    """The running fragment whose state each new one takes over, in which case the switch is immediate.

    If it is None, the old plan finishes the windows that have begun, and the new plan computes the rest.
    """


def plan_migration(running_graph: JobGraph, new_graph: JobGraph) -> MigrationPlan | None:
    """Return the queries that move to `new_graph`, and the fragments whose state the new ones take over.

    `new_graph` covers some of the queries of `running_graph`, and already reuses its fragments. Return None
    if no query's output changes, or if the stateful fragments do not match one to one and a moved query fails
    `has_fixed_windows`.
    """
    moved_queries = [
        name
        for name, edge in new_graph.output_edges.items()
        if edge.producer is not running_graph.output_edges[name].producer
    ]
    if not moved_queries:
        return None
    other_outputs = [edge for name, edge in running_graph.output_edges.items() if name not in moved_queries]
    kept_fragments = {
        *new_graph.fragments,
        *select_upstream_fragments(running_graph.fragments, other_outputs),
    }
    removed_by_state = {
        _get_state_key(fragment): fragment
        for fragment in running_graph.fragments
        if fragment not in kept_fragments and has_state(fragment)
    }
    added_fragments = list(filter(has_state, set(new_graph.fragments) - set(running_graph.fragments)))
    added_keys = set(map(_get_state_key, added_fragments))
    if len(added_fragments) == len(removed_by_state) and added_keys == removed_by_state.keys():
        state_mapping = {fragment: removed_by_state[_get_state_key(fragment)] for fragment in added_fragments}
        return MigrationPlan(moved_queries, state_mapping)
    roots = [graph.output_edges[name].node for graph in (running_graph, new_graph) for name in moved_queries]
    return MigrationPlan(moved_queries, None) if all(map(has_fixed_windows, roots)) else None


def has_state(fragment: Fragment) -> bool:
    """Return whether `fragment` can retain state between batches, which a migration must preserve.

    It is False for a table, and for a stateless fragment of row-wise operators such as filters and lookups.
    """
    if fragment.root.node.is_table:
        return False
    row_wise_types = (Filter, Project, Join, PassthroughQuery, ZonedWindow)
    is_row_wise = all(isinstance(stage.node, row_wise_types) for stage in fragment.stages)
    return fragment.state_scope is not StateScope.STATELESS or not is_row_wise


def has_fixed_windows(root: Node) -> bool:
    """Return whether each row of `root` belongs to one window, whose bounds determine its input rows.

    The plan must have no state wider than `WINDOW`, no `Limit` or `TableToStream` on a stream, and no window
    on a time that the watermark does not bound.
    """
    if root.time_attributes.kind is not StreamKind.WINDOWS:
        return False
    for node in walk_post_order(root):
        if node.is_table:
            continue
        if node.state_scope > StateScope.WINDOW or isinstance(node, Limit | TableToStream):
            return False
        if (
            isinstance(node, Window | ZonedWindow)
            and node.input.time_attributes.get_min_offset(node.time) is None
        ):
            return False
    return True


def _get_state_key(fragment: Fragment) -> Hashable:
    """Return a key that is equal for fragments whose snapshots are interchangeable."""
    return get_computation_key(fragment), fragment.root.columns
