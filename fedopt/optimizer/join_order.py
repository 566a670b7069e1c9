"""Join ordering for streams: the cost model of the SPE's hash joins, and the rewrite that applies it."""

import heapq
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from fedopt.costs.profile import Profile
from fedopt.optimizer.join_enumeration import JoinCostModel, enumerate_joins, join_greedily
from fedopt.optimizer.join_graph import JoinGraph, find_join_graphs, is_inner_join
from fedopt.optimizer.rules.driver import Rule, apply_rules
from fedopt.optimizer.statistics.cardinality import CardinalityEstimator
from fedopt.optimizer.statistics.join_cardinality import InputSet, JoinCardinalityEstimator
from fedopt.plan.event_time import StateScope
from fedopt.plan.expressions import collect_columns
from fedopt.plan.nodes import LogicalPlan, Node, transform_up

MAX_JOIN_ORDER_COUNT = 3
"""Several orders are kept because the best one for the SPE need not be the best once it is placed."""
MAX_EXHAUSTIVE_INPUT_COUNT = 10
BEAM_WIDTH = 12


class JoinUnitCosts(NamedTuple):
    """CPU seconds per row."""

    build: float
    probe: float
    output: float


class JoinTree(NamedTuple):
    """A join order. Trees over the same inputs compare by cost."""

    cost: float
    tie_breaker: int
    """Differs between the trees over the same inputs, so that equal costs are ordered deterministically."""
    inputs: InputSet
    probe: JoinTree | None = None
    build: JoinTree | None = None


class JoinEdge(NamedTuple):
    """A predicate that connects each of `inputs` to the others."""

    inputs: InputSet
    connects_streams: bool
    """Whether it suffices to join two streams: it equates their windows, or the join is incremental."""


class StreamJoinCostModel(JoinCostModel[JoinTree]):
    """Costs hash joins that build on the smaller input, or on the table, which is hashed only once."""

    def __init__(
        self,
        cardinalities: JoinCardinalityEstimator,
        edges: Sequence[JoinEdge],
        streams: InputSet,
        unit_costs: JoinUnitCosts,
    ) -> None:
        self._estimate_row_count = cardinalities.estimate_row_count
        self._streams = streams
        self._unit_costs = unit_costs
        self._neighbors = _NeighborSets(edge.inputs for edge in edges)
        self._stream_neighbors = _NeighborSets(edge.inputs for edge in edges if edge.connects_streams)

    def can_join(self, left: InputSet, right: InputSet) -> bool:
        """Return whether a join predicate connects the input sets `left` and `right`.

        If each set contains a stream, only a `JoinEdge` with `connects_streams` counts.
        """
        joins_streams = left & self._streams and right & self._streams
        neighbors = self._stream_neighbors if joins_streams else self._neighbors
        return bool(neighbors[left] & right)

    def join_plans(
        self, left: InputSet, right: InputSet, left_plans: Sequence[JoinTree], right_plans: Sequence[JoinTree]
    ) -> Iterable[JoinTree]:
        """Return one tree that joins `left_plans[0]` and `right_plans[0]`, with its cumulative cost.

        The build side is the table in a lookup join, where building is free, and otherwise the smaller input.
        """
        # Between inputs of equal size, the one that is written first probes.
        probe, build = left_plans[0], right_plans[0]
        if left & -left > right & -right:  # `x & -x` is the lowest bit of `x`.
            probe, build = build, probe
        tie_breaker = -build.inputs
        probe_rows = self._estimate_row_count(probe.inputs)
        build_rows = self._estimate_row_count(build.inputs)
        is_lookup = (not left & self._streams) != (not right & self._streams)
        should_swap = build.inputs & self._streams if is_lookup else probe_rows < build_rows
        if should_swap:
            probe, build = build, probe
            probe_rows, build_rows = build_rows, probe_rows
        unit_costs = self._unit_costs
        cost = unit_costs.probe * probe_rows + unit_costs.output * self._estimate_row_count(left | right)
        if not is_lookup:
            cost += unit_costs.build * build_rows
        return [JoinTree(probe.cost + build.cost + cost, tie_breaker, left | right, probe, build)]

    def prune_plans(self, plans: Sequence[JoinTree], *, is_complete: bool) -> Sequence[JoinTree]:
        """Return the cheapest of `plans`, or the `MAX_JOIN_ORDER_COUNT` cheapest if the set `is_complete`."""
        return heapq.nsmallest(MAX_JOIN_ORDER_COUNT if is_complete else 1, plans)

    def score_plan(self, input_set: InputSet, plan: JoinTree) -> float:
        """Return the cost of `plan` and of probing with its result, which some later join has to pay."""
        return plan.cost + self._unit_costs.probe * self._estimate_row_count(input_set)


class _NeighborSets(dict[InputSet, InputSet]):
    """Maps a set of inputs to all inputs that share an edge with it, computing each entry on first use."""

    def __init__(self, edges: Iterable[InputSet]) -> None:
        self._edges = set(edges)

    def __missing__(self, input_set: InputSet) -> InputSet:
        """Compute, cache and return the union of the edges that intersect `input_set`."""
        neighbors = 0
        for edge in self._edges:
            if edge & input_set:
                neighbors |= edge
        self[input_set] = neighbors
        return neighbors


def find_best_trees(
    cardinalities: JoinCardinalityEstimator,
    edges: Sequence[JoinEdge],
    is_stream: Sequence[bool],
    unit_costs: JoinUnitCosts,
) -> Sequence[JoinTree]:
    """Return the cheapest join trees over all inputs, best first.

    `edges` are the join predicates, and `is_stream` says for each input whether it is a stream or a table.
    Beyond `MAX_EXHAUSTIVE_INPUT_COUNT` inputs, the search is heuristic and returns at most one tree. The
    result is empty if every order needs a cross product, or a join of streams without common windows.
    """
    streams = sum(1 << index for index in range(len(is_stream)) if is_stream[index])
    cost_model = StreamJoinCostModel(cardinalities, edges, streams, unit_costs)
    leaf_plans = [[JoinTree(0, 0, 1 << index)] for index in range(len(is_stream))]
    if len(is_stream) <= MAX_EXHAUSTIVE_INPUT_COUNT:
        return enumerate_joins(leaf_plans, cost_model)
    beam_trees = enumerate_joins(leaf_plans, cost_model, beam_width=BEAM_WIDTH)
    greedy_trees = join_greedily(leaf_plans, cost_model, cardinalities.estimate_row_count)
    # Only one order is kept, because placing so large a plan is slow.
    return heapq.nsmallest(1, [*greedy_trees, *beam_trees], key=lambda tree: tree.cost)


def reorder_joins(plan: LogicalPlan, estimator: CardinalityEstimator, profile: Profile) -> list[LogicalPlan]:
    """Return variants of `plan`, the n-th of which has the n-th best order for each of its join graphs."""
    graphs = find_join_graphs(plan.root, _is_reorderable)
    trees = {root: _order_graph(graph, estimator, profile) for root, graph in graphs.items()}
    variant_count = max([1, *map(len, trees.values())])
    return [_apply_join_order(plan, graphs, trees, rank) for rank in range(variant_count)]


def _apply_join_order(
    plan: LogicalPlan, graphs: Mapping[Node, JoinGraph], trees: Mapping[Node, Sequence[JoinTree]], rank: int
) -> LogicalPlan:
    """Return `plan` with each of its join `graphs` rebuilt in that graph's `rank`-th best order, from 0.

    `trees` has the orders of each graph, best first. Both mappings are keyed by the graph's topmost join. A
    graph with too few trees gets its last, and one without any keeps its written order.
    """
    rewritten_nodes: dict[Node, Node] = {}

    def rebuild_graph(node: Node, original: Node) -> Node:
        if graph_trees := trees.get(original):
            node = _build_tree(
                graphs[original], graph_trees[min(rank, len(graph_trees) - 1)], rewritten_nodes
            )
        rewritten_nodes[original] = node
        return node

    rule = Rule.from_root_rewrite("reorder_joins", lambda root: transform_up(root, rebuild_graph))
    return apply_rules(plan, [rule])


def _is_reorderable(node: Node) -> bool:
    """Return whether `node` is an inner join of a stream that is stateless, windowed or incremental."""
    return (
        is_inner_join(node)
        and not node.is_table
        and (node.state_scope <= StateScope.WINDOW or node.is_incremental)
    )


def _order_graph(graph: JoinGraph, estimator: CardinalityEstimator, profile: Profile) -> Sequence[JoinTree]:
    """Return the cheapest join trees for the leaves of `graph`, best first, at the costs in `profile`.

    The result is empty if every order needs a cross product, or a join of streams without common windows.
    """
    edges = []
    for columns in (*graph.key_classes, *map(collect_columns, graph.conditions)):
        edges.append(JoinEdge(graph.get_input_set(columns), connects_streams=graph.is_incremental))
    for key_class in graph.key_classes:
        window_bounds = graph.window_bounds.intersection(key_class)
        edges.append(JoinEdge(graph.get_input_set(window_bounds), connects_streams=True))
    build_cost = profile.seconds["spe.join.build"]
    probe_cost = profile.seconds["spe.join.probe"]
    if graph.is_incremental:  # A symmetric hash join inserts and probes with the rows of both sides.
        build_cost = probe_cost = build_cost + probe_cost
    unit_costs = JoinUnitCosts(build_cost, probe_cost, profile.seconds["spe.join.value"])
    is_stream = [not leaf.is_table for leaf in graph.leaves]
    return find_best_trees(graph.create_cardinality_estimator(estimator), edges, is_stream, unit_costs)


def _build_tree(graph: JoinGraph, tree: JoinTree, rewritten_leaves: Mapping[Node, Node]) -> Node:
    """Return the `Join` nodes that join the leaves of `graph` in the order of `tree`.

    `rewritten_leaves` maps each leaf to the node to use in its place, whose own joins are already reordered.
    """
    if not tree.probe or not tree.build:
        return rewritten_leaves[graph.leaves[tree.inputs.bit_length() - 1]]
    return graph.build_join(
        _build_tree(graph, tree.probe, rewritten_leaves),
        _build_tree(graph, tree.build, rewritten_leaves),
        tree.probe.inputs,
        tree.build.inputs,
    )
