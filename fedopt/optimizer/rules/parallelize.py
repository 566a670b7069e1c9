"""Rules that run an operator as several parallel instances, which all have the same columns."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from fedopt.optimizer.rules.driver import Rule, RuleObserver, apply_rules
from fedopt.optimizer.rules.slice_windows import slice_aggregate
from fedopt.plan.event_time import StateScope, StreamKind
from fedopt.plan.expressions import Column
from fedopt.plan.nodes import (
    Aggregate,
    BaseJoin,
    Exchange,
    ExchangePartition,
    Filter,
    Gather,
    Join,
    Limit,
    LogicalPlan,
    Node,
    Over,
    PassthroughQuery,
    Project,
    SessionWindow,
    Upsert,
    Window,
    ZonedWindow,
    map_nodes,
    transform_up,
    walk_post_order,
)


def enumerate_parallel_forms(node: Node, parallelism: int) -> Iterator[Node]:
    """Yield the subplans that compute `node` in `parallelism` instances, the preferred one first.

    Yield nothing for a table, a parallel instance, or a node that cannot be partitioned. Slices are merged
    afterwards anyway, so they can be partitioned round-robin, which has no hot keys.
    """
    if node.is_table or _is_parallel_instance(node):
        return
    if _is_slice_aggregate(node):
        yield _partition_round_robin(node, parallelism)
    hash_partitioned = _partition_by_key(node, parallelism)
    if hash_partitioned:
        yield hash_partitioned
    sliced = _slice_window_aggregate(node)
    if sliced is not node:

        def partition_slices(subplan: Node) -> Node:
            return _partition_round_robin(subplan, parallelism) if _is_slice_step(subplan, node) else subplan

        yield map_nodes(sliced, partition_slices)


def parallelize_all(plan: LogicalPlan, parallelism: int, observer: RuleObserver | None = None) -> LogicalPlan:
    """Run every stateful operator that can be partitioned in `parallelism` instances.

    Before                                After
      Aggregate: keys=(k)                   Gather: keys=(k)
        Scan                                  Aggregate: keys=(k)
                                                ExchangePartition: 0
                                                  @1 Exchange: keys=(k) parallelism=2
                                                    Scan
                                              Aggregate: keys=(k)
                                                ExchangePartition: 1
                                                  -> @1
    """

    def parallelize_node(node: Node) -> Node:
        return _push_row_wise_below_gather(next(enumerate_parallel_forms(node, parallelism), node))

    return _apply_and_order(plan, Rule.from_node_rewrite("parallelize_all", parallelize_node), observer)


def substitute_parallel_form(
    plan: LogicalPlan, old: Node, new: Node, observer: RuleObserver | None = None
) -> LogicalPlan:
    """Replace the node `old` by `new`, one of its parallel forms, and parallelize the row-wise work above."""

    def substitute_node(node: Node, original: Node) -> Node:
        return new if original is old else _push_row_wise_below_gather(node)

    rule = Rule.from_root_rewrite(
        "substitute_parallel_form", partial(transform_up, transform=substitute_node)
    )
    return _apply_and_order(plan, rule, observer)


def push_below_gather(
    plan: LogicalPlan, *, includes_aggregates: bool, observer: RuleObserver | None = None
) -> LogicalPlan:
    """Run filters, projections and lookup joins on each partition of a partitioned input.

    Before                                After
      Filter: v > 0                         Gather
        Gather                                Filter: v > 0
          Scan: t at site 1                     Scan: t at site 1
          Scan: t at site 2                   Filter: v > 0
                                                Scan: t at site 2

    With `includes_aggregates`, window aggregates are sliced, and each partition computes its own slices.
    """

    def push_node(node: Node) -> Node:
        """Return `node` copied onto each partition of its input `Gather` where possible."""
        if includes_aggregates and not _is_parallel_instance(node):
            sliced = _slice_window_aggregate(node)
            if sliced is not node:
                return map_nodes(
                    sliced, lambda subplan: push_node(subplan) if _is_slice_step(subplan, node) else subplan
                )
        gather = _skip_edge_window(node.input) if node.inputs else None
        is_lookup = isinstance(node, Join) and node.is_lookup and not node.is_table and gather is node.input
        if isinstance(gather, Gather) and (is_lookup or (includes_aggregates and _is_slice_aggregate(node))):
            return Gather(tuple(_replace_streams(node, {0: partition}) for partition in gather.inputs))
        return _push_row_wise_below_gather(node)

    return _apply_and_order(plan, Rule.from_node_rewrite("push_below_gather", push_node), observer)


def order_gathers(root: Node) -> Node:
    """Make a `Gather` under `root` merge in time order only if its order reaches the result or a LIMIT.

    Before                                After
      Gather                                Gather [window]: ordered by window_start
        Aggregate [window]                    Aggregate [window]
        Aggregate [window]                    Aggregate [window]
    """
    order_sensitive_nodes = {root}
    for node in reversed(walk_post_order(root)):
        if isinstance(node, Limit) or (
            node in order_sensitive_nodes and node.state_scope is StateScope.STATELESS
        ):
            order_sensitive_nodes.update(node.inputs)

    def set_merge_order(node: Node, original: Node) -> Node:
        if not isinstance(node, Gather):
            return node
        merge_column = _find_merge_column(node) if original in order_sensitive_nodes else None
        return node if merge_column is node.emit_time_column else replace(node, emit_time_column=merge_column)

    return transform_up(root, set_merge_order)


def _apply_and_order(plan: LogicalPlan, rule: Rule, observer: RuleObserver | None) -> LogicalPlan:
    """Apply `rule` to `plan`, and then make each `Gather` merge in time order only where that matters."""
    return apply_rules(plan, [rule, Rule.from_root_rewrite("order_gathers", order_gathers)], observer)


def _find_merge_column(gather: Gather) -> Column | None:
    """Return the time column in whose order each input of `gather` emits its rows, or else None."""
    attributes = gather.time_attributes
    if gather.keys or attributes.kind is StreamKind.WINDOWS:
        for column in gather.columns:
            if column in attributes.offsets:
                return column
    return None


def _slice_window_aggregate(node: Node) -> Node:
    """Split an unsliced window aggregate into a partial and a final step, even if its windows tumble.

    Return `node` itself if it is of another kind or cannot be decomposed.
    """
    is_unsliced = isinstance(node, Aggregate) and node.role == "aggregate"
    if is_unsliced and isinstance(node.input, Window) and node.input.is_on_edge:
        return slice_aggregate(node, node.input.windows.slices)
    return node


def _partition_by_key(node: Node, parallelism: int) -> Node | None:
    """Return a `Gather` over `parallelism` instances of `node`, hash-partitioned by its partition keys.

    Return None if `node` has no usable key, is stateless, runs once at the end of input, or must sort its
    output. An input that is already partitioned by a subset of the keys gets no new `Exchange`.
    """
    if not isinstance(node, Aggregate | Over | SessionWindow | BaseJoin | Upsert | PassthroughQuery):
        return None
    runs_once_at_end = node.state_scope is StateScope.UNBOUNDED and not node.is_incremental
    if (
        node.state_scope is StateScope.STATELESS
        or runs_once_at_end
        or (isinstance(node, PassthroughQuery) and node.is_sorted)
    ):
        return None
    streams = {
        index: _skip_edge_window(child) for index, child in enumerate(node.inputs) if not child.is_table
    }
    input_keys, result_keys = node.partition_keys
    key_indexes = []
    for key_index in range(len(result_keys)):
        if all(_can_partition(stream, input_keys[index][key_index]) for index, stream in streams.items()):
            key_indexes.append(key_index)
    if not key_indexes:
        return None
    exchanges = {}
    for index, stream in streams.items():
        keys = tuple(input_keys[index][key_index] for key_index in key_indexes)
        exchanges[index] = Exchange((stream,), keys, parallelism)
    if len(node.inputs) == 1 and not isinstance(node, PassthroughQuery):
        gather = streams[0]
        # An input that is partitioned by a subset of the keys needs no second exchange.
        if isinstance(gather, Gather) and len(gather.inputs) == parallelism:
            is_copartitioned = bool(gather.keys) and set(gather.keys) <= set(exchanges[0].keys)
            if is_copartitioned:
                instances = tuple(_replace_streams(node, {0: partition}) for partition in gather.inputs)
                return Gather(instances, gather.keys)
    gather_keys = tuple(result_keys[key_index] for key_index in key_indexes)
    return Gather(_create_instances(node, exchanges, parallelism), gather_keys)


def _partition_round_robin(node: Node, parallelism: int) -> Node:
    """Return a `Gather` over `parallelism` instances of `node`, which share an `Exchange` without keys."""
    exchange = Exchange((_skip_edge_window(node.input),), (), parallelism)
    return Gather(_create_instances(node, {0: exchange}, parallelism))


def _create_instances(node: Node, exchanges: Mapping[int, Exchange], parallelism: int) -> tuple[Node, ...]:
    """Return `parallelism` copies of `node`, the n-th of which reads partition n of each of `exchanges`.

    `exchanges` is keyed by the index of the input of `node` that each replaces.
    """
    instances = []
    for partition_index in range(parallelism):
        partitions = {
            index: ExchangePartition((exchange,), partition_index) for index, exchange in exchanges.items()
        }
        instances.append(_replace_streams(node, partitions))
    return tuple(instances)


def _replace_streams(node: Node, streams: Mapping[int, Node]) -> Node:
    """Return `node` with the input at each index in `streams` replaced, below that input's window if any."""
    inputs = list(node.inputs)
    for index, stream in streams.items():
        child = inputs[index]
        inputs[index] = stream if _skip_edge_window(child) is child else child.with_inputs(stream)
    return node.with_inputs(*inputs)


def _push_row_wise_below_gather(node: Node) -> Node:
    """Rewrite `Filter(Gather(a, b))` as `Gather(Filter(a), Filter(b))`, and likewise a projection."""
    if (
        isinstance(node, Filter | Project)
        and isinstance(node.input, Gather)
        and node.state_scope is StateScope.STATELESS
    ):
        return node.input.with_inputs(*map(node.with_inputs, node.input.inputs))
    return node


def _skip_edge_window(node: Node) -> Node:
    """Return the input of `node` if it is a window that its consumer assigns, and otherwise `node`."""
    return node.input if isinstance(node, Window) and node.is_on_edge else node


def _can_partition(stream: Node, key: Column) -> bool:
    """Return whether `stream` has `key` before windows are assigned, and `key` varies within a window."""
    return key in stream.column_set and not stream.time_attributes.determines_window([key])


def _is_slice_aggregate(node: Node) -> bool:
    """Return whether `node` is the partial step of a sliced window aggregate."""
    return (
        isinstance(node, Aggregate)
        and node.role == "slice"
        and isinstance(node.input, Window | ZonedWindow)
        and node.state_scope is StateScope.WINDOW
    )


def _is_slice_step(node: Node, unsliced: Node) -> bool:
    """Return whether `node` is the partial step that slicing the aggregate `unsliced` created."""
    return _is_slice_aggregate(node) and node.input.input is unsliced.input.input


def _is_parallel_instance(node: Node) -> bool:
    """Return whether `node` reads one partition of an `Exchange`, directly or through a window."""
    return any(isinstance(_skip_edge_window(child), ExchangePartition) for child in node.inputs)
