"""Removes the columns that nothing references."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

from fedopt.plan.event_time import StateScope
from fedopt.plan.expressions import Column, collect_columns
from fedopt.plan.nodes import (
    Aggregate,
    BaseWindow,
    Limit,
    LogicalPlan,
    MultiQueryRoot,
    Node,
    Over,
    PassthroughQuery,
    Project,
    Rename,
    Scan,
    SessionWindow,
    Union,
    Window,
    transform_up,
    walk_post_order,
)


def prune_columns(plan: LogicalPlan) -> LogicalPlan:
    """Remove unused fields from scans and unused expressions from other nodes, and nodes that are left empty.

    Before                                After
      Output: k                             Output: k
      Project: doubled := v * 2             Scan: fields=(k)
        Scan: fields=(k, v)

    An empty projection is inserted above a window whose consumer cannot assign rows to windows itself.
    """
    required_columns: dict[Node, set[Column]] = defaultdict(set)
    required_columns[plan.root].update(plan.required_columns)
    pruned_nodes: dict[Node, Node] = {}
    for node in reversed(walk_post_order(plan.root)):
        required = required_columns[node]
        # A variable window start is a time attribute only together with its end and its keys.
        starts = [start for column, start in node.time_attributes.starts.items() if column in required]
        for start in starts:
            required.update([start.end, *(start.keys or ())])
        pruned_nodes[node] = _drop_unused_columns(node, required)
        required_from_inputs = required.union(pruned_nodes[node].referenced_columns)
        for child in node.inputs:
            required_columns[child] |= child.column_set & required_from_inputs

    def rebuild_node(node: Node, original: Node) -> Node:
        """Return the pruned `original` over the inputs of `node`, adding window assigners where needed.

        A projection or an `Over` that computes nothing is replaced by its input.
        """
        if pruned_nodes[original] is not original:
            node = pruned_nodes[original].with_inputs(*node.inputs)
        if isinstance(node, Project | Over) and not node.computed:
            return node.input
        if _can_assign_windows(node):
            return node
        return node.with_inputs(*map(_add_window_assigner, node.inputs))

    return replace(plan, root=transform_up(plan.root, rebuild_node))


def _can_assign_windows(node: Node) -> bool:
    """Return whether the operator of `node` can itself assign the rows of a `Window` input to windows."""
    return (
        not isinstance(node, BaseWindow | Union | Limit | Rename | MultiQueryRoot)
        and node.state_scope is not StateScope.TIME_ORDERED
        and not node.is_incremental
    )


def _add_window_assigner(node: Node) -> Node:
    """Put an empty projection above an append-only `Window`, to assign its rows; keep other nodes."""
    return Project((node,), {}) if isinstance(node, Window) and not node.emits_retractions else node


def _drop_unused_columns(node: Node, required: set[Column]) -> Node:
    """Return `node` without the columns that it produces itself and that are not `required`."""
    match node:
        case Scan():
            scanned_columns = set(required)
            for time in node.event_times.values():
                scanned_columns.update(collect_columns(time.value))
                if time.guard:
                    scanned_columns.update(collect_columns(time.guard))
            offset_column = node.offset_column if node.offset_column in scanned_columns else None
            return replace(
                node, fields=_select_entries(node.fields, scanned_columns), offset_column=offset_column
            )
        case Project() | Aggregate() | SessionWindow() if node.computed:
            return replace(node, computed=_select_entries(node.computed, required))
        case Over():
            return replace(node, computed=_select_entries(node.computed, required))
        case PassthroughQuery() if node.row_number_column and node.row_number_column not in required:
            return replace(node, row_number_column=None)
        case Union():
            return replace(node, column_mapping=_select_entries(node.column_mapping, required))
        case Rename():
            return replace(node, column_mapping=_select_entries(node.column_mapping, required))
    return node


def _select_entries[V](entries: Mapping[Column, V], columns: Collection[Column]) -> dict[Column, V]:
    """Return the `entries` whose key is in `columns`, in their original order."""
    return {column: value for column, value in entries.items() if column in columns}
