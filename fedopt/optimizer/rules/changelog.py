"""Rules for the nodes that maintain their result incrementally, and for results that are changelogs."""

import itertools
from dataclasses import replace

from fedopt.engines.base import Engine
from fedopt.errors import SqlError
from fedopt.plan.event_time_pushdown import push_down_event_time
from fedopt.plan.expressions import INSERT_WEIGHT, WEIGHT_COLUMN, Column, make_constant, make_infix
from fedopt.plan.monotonic_time import match_time_bucket
from fedopt.plan.nodes import (
    Consolidate,
    Filter,
    Join,
    JoinType,
    Limit,
    LogicalPlan,
    Node,
    Over,
    Project,
    Sort,
    WindowFrame,
    WindowFunctionCall,
    add_filter,
    collect_scans,
    map_nodes,
    walk_post_order,
)
from fedopt.plan.nodes.over import Order
from fedopt.plan.types import BIGINT

_ROW_NUMBER = WindowFunctionCall(
    "row_number", ("row_number()",), (), "", WindowFrame(True, None, 0), has_peers=False
)


def rewrite_incremental_sort(node: Node, *, is_unbounded: bool) -> Node:
    """Turn an incremental ORDER BY with LIMIT, or a LIMIT over a changelog, into a top-N.

    Before                                After
      Sort [incremental]: v limit=3         Filter: row_number > 0, row_number <= 3
        Aggregate [incremental]               Over [incremental]: order=(v) rank_limit=3
                                                Aggregate [incremental]

    An incremental sort without a limit is removed, since a changelog has no order. It stays over append-only
    rows if an input `is_unbounded`, so that `validate_streaming_plan` rejects it.
    """
    match node:
        case Sort(limit=None, offset=0) if node.is_incremental:
            return node if is_unbounded and not node.input.emits_retractions else node.input
        case Sort() if node.is_incremental:
            return _build_top_n(node.input, node.keys, node.limit, node.offset)
        case Limit() if node.input.emits_retractions:
            return _build_top_n(node.input, (), node.count, node.offset)
    return node


def pull_up_join_conditions(node: Node, stream_engine: Engine) -> Node:
    """Move the conditions of an incremental inner join, from the first that needs DuckDB, into a filter.

    Before                                After
      Join [incremental]: f(a.x, b.y)       Filter: f(a.x, b.y)
                                              Join [incremental]

    A condition needs DuckDB if `stream_engine` cannot evaluate it. DuckDB then evaluates the moved conditions
    on the new pairs of rows, instead of joining all rows of a key again.
    """
    if not isinstance(node, Join) or node.join_type is not JoinType.INNER or not node.is_incremental:
        return node
    native_conditions = tuple(itertools.takewhile(stream_engine.can_evaluate, node.conditions))
    return add_filter(replace(node, conditions=native_conditions), node.conditions[len(native_conditions) :])


def derive_bucket_watermarks(root: Node, *, is_unbounded: bool) -> Node:
    """Make the scans emit watermarks for a time that a key truncates, so that the key's state can expire.

    Before                                      After
      Aggregate [incremental]: keys=(day)         Aggregate [incremental]: keys=(day)
        Project: day := date_trunc('day', ts)       Project: day := date_trunc('day', ts)
          Scan                                        Scan: event_times=(ts)

    If an input `is_unbounded`, the time must be the one that its `WATERMARK` clause declares.
    """
    if not root.is_continuous:
        return root
    incremental_keys: set[Column] = set()
    for node in walk_post_order(root):
        if node.is_incremental:
            incremental_keys.update(*node.partition_keys.inputs)

    def push_down_bucket_times(node: Node) -> Node:
        if not isinstance(node, Project):
            return node
        new_input = node.input
        for column, value in node.computed.items():
            bucket = match_time_bucket(value) if column in incremental_keys else None
            if bucket is None:
                continue
            candidate = push_down_event_time(new_input, bucket.time, bucket, is_optional=True)
            has_watermarks = not is_unbounded or all(scan.has_watermark for scan in collect_scans(candidate))
            if has_watermarks and bucket.time in candidate.time_attributes.offsets:
                new_input = candidate
        return node.with_inputs(new_input)

    return map_nodes(root, push_down_bucket_times)


def add_weight_column(plan: LogicalPlan, *, force_changelog: bool) -> LogicalPlan:
    """Add the output `_diff` to a plan that emits retractions or, with `force_changelog`, to any plan.

    Before                                After
      Output: k, total                      Output: k, total, _diff
      Aggregate [incremental]               Consolidate
                                              Aggregate [incremental]

    Raises `SqlError` if the plan needs `_diff` and already has an output named `_diff`.
    """
    if not force_changelog and not plan.root.emits_retractions:
        return plan
    if any(name.lower() == WEIGHT_COLUMN.name for name, _ in plan.outputs):
        raise SqlError(
            "The result is a changelog, which adds the column _diff. Rename the query's own _diff."
        )
    root: Node
    if plan.root.emits_retractions:
        weight_column = WEIGHT_COLUMN
        root = Consolidate((plan.root,))
    else:
        weight_column = Column(WEIGHT_COLUMN.name, WEIGHT_COLUMN.type)
        root = Project((plan.root,), {weight_column: INSERT_WEIGHT})
    return replace(
        plan, root=root, outputs=(*plan.outputs, (WEIGHT_COLUMN.name, weight_column)), is_changelog=True
    )


def find_display_order(plan: LogicalPlan) -> tuple[tuple[int, str], ...]:
    """Return the output index and the direction of each leading key of a final ORDER BY.

    The keys end before the first that is not an output. The result is empty if the root is not a `Sort`.
    """
    if not isinstance(plan.root, Sort):
        return ()
    output_indexes = {column: index for index, (_, column) in enumerate(plan.outputs)}
    order = []
    for column, direction in plan.root.keys:
        if column not in output_indexes:
            break
        order.append((output_indexes[column], direction))
    return tuple(order)


def _build_top_n(node: Node, order: Order, limit: int | None, offset: int) -> Node:
    """Return a filter on `row_number()` that skips `offset` rows of `node` in `order`, and keeps `limit`.

    If `limit` is None, all remaining rows are kept.
    """
    row_number = Column("row_number", BIGINT)
    rank_limit = None if limit is None else offset + limit
    conditions = [make_infix(">", row_number, make_constant(str(offset)))]
    if rank_limit is not None:
        conditions.append(make_infix("<=", row_number, make_constant(str(rank_limit))))
    return Filter((Over((node,), (), order, {row_number: _ROW_NUMBER}, (), rank_limit),), tuple(conditions))
