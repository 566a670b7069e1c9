"""Enumerates the distributed plans of a batch query: its join orders and each operator's redistribution."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from fedopt.catalog.identifiers import to_identifier
from fedopt.cluster.batch.cost_model import (
    MAX_PLANS_PER_INPUT_SET,
    MAX_PLANS_PER_NODE,
    BatchCostModel,
    DistributedJoinCostModel,
    PlanPruner,
)
from fedopt.cluster.batch.distributed_plan import (
    DistributedScan,
    ExchangeMethod,
    GatherAt,
    PlanEstimate,
    Redistribution,
    estimate_plan,
)
from fedopt.cluster.batch.link_model import LinkModel
from fedopt.cluster.batch.siting import (
    BroadcastThresholdSiting,
    CentralSiting,
    MinimumBytesSiting,
    NetworkAwareSiting,
    SitingStrategy,
)
from fedopt.costs.network import Network
from fedopt.optimizer.join_enumeration import enumerate_joins
from fedopt.optimizer.join_graph import JoinGraph, find_join_graphs, is_inner_join
from fedopt.optimizer.options import PlannerOptions
from fedopt.optimizer.rules.slice_windows import split_into_partial_and_final
from fedopt.optimizer.statistics.cardinality import CardinalityEstimator
from fedopt.plan.expressions import Column, collect_columns, is_volatile
from fedopt.plan.nodes import (
    Aggregate,
    BaseJoin,
    DecodeChangelog,
    Filter,
    Gather,
    Join,
    Limit,
    LogicalPlan,
    Node,
    Over,
    Project,
    Rename,
    Scan,
    SessionWindow,
    Sort,
    Union,
    Window,
    walk_post_order,
)

_BEAM_WIDTH = 12
_ROW_WISE_NODES = (Filter, Project, Rename, Window)
_ROW_WISE_WORK_RATIO = 0.1
"""The work of a row-wise operator, relative to one that copies its input."""


class DistributedPlanEnumerator:
    """Finds the best few distributed plans of one query, bottom-up."""

    def __init__(
        self,
        query: LogicalPlan,
        estimator: CardinalityEstimator,
        options: PlannerOptions,
        network: Network,
        siting: str = "auto",
    ) -> None:
        self._query = query
        self._estimator = estimator
        self._network = network
        self._links = LinkModel.from_network(network)
        self._costs = BatchCostModel(options.profile, options.batch_config.workers, self._links)
        self._client_site = network.sites.index(network.client_site) if network.client_site else None
        self._join_graphs = (
            find_join_graphs(query.root, _is_reorderable) if options.join_order == "auto" else {}
        )
        for node in _iter_scan_subplans(query.root):  # The widths of columns come from these samples.
            estimator.estimate(node)
        self._strategy = self._create_strategy(siting)
        self._pruner = PlanPruner(self._strategy, self._client_site)

    def enumerate_plans(self) -> list[PlanEstimate]:
        """Return plans that deliver the result to the client's site, if there is one, best first.

        They are estimated on idle links.
        """
        estimates = self._enumerate_node(self._query.root, set(self._query.required_columns))
        if self._client_site is not None:
            estimates = [
                self._costs.add_operator(
                    lambda nodes: nodes[0],
                    [estimate],
                    GatherAt(self._client_site),
                    row_count=estimate.row_count,
                    row_bytes=estimate.plan.row_bytes,
                )
                for estimate in estimates
            ]
        return sorted(estimates, key=self._strategy.score_plan)

    def _create_strategy(self, siting: str) -> SitingStrategy:
        """Return the strategy that selects and scores redistributions, for the user's option `siting`."""
        match siting:
            case "bytes":
                return MinimumBytesSiting()
            case "placement":
                return BroadcastThresholdSiting(ExchangeMethod.WEIGHTED_HASH, ExchangeMethod.GATHER_FASTEST)
            case "blind":
                return BroadcastThresholdSiting(ExchangeMethod.HASH, ExchangeMethod.GATHER_LARGEST)
            case "central":
                return CentralSiting(self._choose_central_site())
        mean_seconds_per_byte = float(self._links.seconds_per_byte.mean())
        return NetworkAwareSiting(len(self._network.sites), self._client_site, mean_seconds_per_byte)

    def _choose_central_site(self) -> int:
        """Return the client's site, or else the one that could have all inputs soonest."""
        if self._client_site is not None:
            return self._client_site
        inputs = []
        for node in _iter_scan_subplans(self._query.root):
            if estimate := self._estimate_scan(node, self._estimator.estimate_row_bytes(node.columns)):
                inputs.append(estimate.output)
        return self._links.find_fastest_site(self._links.create_free_times(), inputs)

    def _enumerate_node(self, node: Node, required_columns: Collection[Column]) -> Sequence[PlanEstimate]:
        """Return the best few plans that compute `required_columns` of `node`, best first."""
        row_bytes = self._estimator.estimate_row_bytes(
            column for column in node.columns if column in required_columns
        )
        if scan_estimate := self._estimate_scan(node, row_bytes):
            return [scan_estimate]
        if node in self._join_graphs:
            return self._enumerate_join_graph(node, self._join_graphs[node], required_columns)

        input_columns = {*required_columns, *node.referenced_columns}
        if isinstance(node, DecodeChangelog):
            input_columns.update(node.columns)
        input_plans = [self._enumerate_node(child, input_columns) for child in node.inputs]
        # Vary the plan of one input at a time.
        best_inputs = [plans[0] for plans in input_plans]
        estimates = list(self._distribute_operator(node, best_inputs, row_bytes))
        for index, plans in enumerate(input_plans):
            for plan in plans[1:]:
                inputs = [*best_inputs[:index], plan, *best_inputs[index + 1 :]]
                estimates += self._distribute_operator(node, inputs, row_bytes)
        return self._pruner.prune(estimates, MAX_PLANS_PER_NODE)

    def _estimate_scan(self, node: Node, row_bytes: float) -> PlanEstimate | None:
        """Return the estimate of computing `node` where its input is stored, with `row_bytes` per output row.

        Return None unless `node`, or each partition of a `Gather`, applies only row-wise operators to one
        leaf.
        """
        site_count = len(self._network.sites)
        nodes = {}
        row_counts = np.zeros(site_count)
        seconds = np.zeros(site_count)
        for partition in node.inputs if isinstance(node, Gather) else [node]:
            leaf, *operators = walk_post_order(partition)
            if not all(isinstance(operator, _ROW_WISE_NODES) for operator in operators):
                return None
            site = self._locate_leaf(leaf)
            leaf_estimate = self._estimator.estimate(leaf)
            nodes[site] = partition
            row_counts[site] = self._estimator.estimate(partition).row_count
            seconds[site] = self._costs.estimate_seconds(leaf_estimate.decode_work, leaf_estimate.row_count)
            if operators:
                column_count = len(leaf.columns)
                work = {
                    "db.receive.value": column_count,
                    "db.expression.value": len(operators) * column_count,
                }
                evaluation_seconds = self._costs.estimate_seconds(work, leaf_estimate.row_count)
                seconds[site] += evaluation_seconds + self._costs.estimate_copy_seconds(
                    row_counts[site], row_bytes
                )
        scan = DistributedScan(nodes, row_counts, row_bytes, seconds)
        return estimate_plan(scan, self._links, self._links.create_free_times())

    def _locate_leaf(self, leaf: Node) -> int:
        """Return the site that reads `leaf`. The client sends its own tables to its site, or to the first."""
        site = self._network.table_locations[to_identifier(leaf.source)] if isinstance(leaf, Scan) else None
        if site in self._network.sites:
            return self._network.sites.index(site)
        return self._client_site or 0

    def _distribute_operator(
        self, node: Node, inputs: Sequence[PlanEstimate], row_bytes: float
    ) -> Iterator[PlanEstimate]:
        """Yield an estimate for each way to move `inputs` between sites and run `node` on them.

        `inputs` has one plan for each input of `node`, and `row_bytes` is the size of an output row.
        """
        row_count = self._estimator.estimate(node).row_count
        input_row_count = sum(estimate.row_count for estimate in inputs)
        input_row_bytes = sum(estimate.plan.row_bytes for estimate in inputs)
        work_seconds = self._costs.estimate_copy_seconds(input_row_count, input_row_bytes)
        is_at_one_site = np.count_nonzero(np.sum([estimate.row_counts for estimate in inputs], axis=0)) == 1
        distributions: Sequence[Redistribution]
        if isinstance(node, Union):
            distributions = [ExchangeMethod.LOCAL]
            row_count = input_row_count
            work_seconds = 0
        elif isinstance(node, _ROW_WISE_NODES):
            distributions = [ExchangeMethod.LOCAL]
            work_seconds *= _ROW_WISE_WORK_RATIO
        elif self._strategy.keeps_rows_in_place and is_at_one_site:
            # Not LOCAL: when other transfers compete for the links, the inputs may end up at different sites.
            distributions = [ExchangeMethod.GATHER_LARGEST]
        elif self._strategy.keeps_rows_in_place and (phases := _split_into_phases(node)):
            yield from self._distribute_phases(node, *phases, inputs, row_bytes, work_seconds)
            return
        else:
            distributions = self._list_distributions(node, inputs)
        for distribution in distributions:
            yield self._costs.add_operator(
                lambda nodes: node.with_inputs(*nodes),
                inputs,
                distribution,
                row_count=row_count,
                row_bytes=row_bytes,
                work_seconds=work_seconds,
            )

    def _distribute_phases(
        self,
        node: Node,
        partial_node: Node,
        final_node: Node,
        inputs: Sequence[PlanEstimate],
        row_bytes: float,
        partial_seconds: float,
    ) -> Iterator[PlanEstimate]:
        """Yield the estimates that run `node` over `inputs` as `partial_node` at each site, then
        `final_node`.

        Only the output of `partial_node` is redistributed. `row_bytes` is the size of a final output row, and
        `partial_seconds` the time that one site would take to run `partial_node` on all rows.
        """
        row_count = self._estimator.estimate(node).row_count
        max_rows_per_site = self._estimator.estimate(partial_node).row_count
        if isinstance(partial_node, Aggregate):
            partial_row_bytes = self._estimator.estimate_row_bytes(partial_node.columns)
        else:
            partial_row_bytes = row_bytes + self._estimator.estimate_row_bytes(final_node.referenced_columns)
        partial_estimate = self._costs.add_operator(
            lambda nodes: partial_node.with_inputs(*nodes),
            inputs,
            ExchangeMethod.LOCAL,
            row_count=row_count,
            row_bytes=partial_row_bytes,
            work_seconds=partial_seconds,
            max_rows_per_site=max_rows_per_site,
        )
        for distribution in self._list_distributions(node, [partial_estimate]):
            yield self._costs.add_operator(
                lambda nodes: _replace_descendant(final_node, partial_node, nodes[0]),
                [partial_estimate],
                distribution,
                row_count=row_count,
                row_bytes=row_bytes,
                work_seconds=self._costs.estimate_copy_seconds(partial_estimate.row_count, row_bytes),
            )

    def _list_distributions(self, node: Node, inputs: Sequence[PlanEstimate]) -> Sequence[Redistribution]:
        """Return the redistributions of `inputs` that are valid for `node` and that the strategy tries."""
        broadcasts = []
        if isinstance(node, BaseJoin):
            broadcasts.append(ExchangeMethod.BROADCAST_RIGHT)
        if is_inner_join(node):
            broadcasts.append(ExchangeMethod.BROADCAST_LEFT)
        has_keys = isinstance(node, Aggregate | Over | SessionWindow | BaseJoin) and bool(
            node.partition_keys.result
        )
        return self._strategy.list_distributions(inputs, broadcasts, has_keys=has_keys)

    def _enumerate_join_graph(
        self, root: Node, graph: JoinGraph, required_columns: Collection[Column]
    ) -> Sequence[PlanEstimate]:
        """Return the best few plans of the joins in `graph`, by a beam search over their orders.

        It also rescales the estimator's row count of `root`, the top join, to that of the whole graph.
        """
        leaf_columns = {*required_columns, *collect_columns(*graph.conditions)}.union(*graph.key_classes)
        leaf_plans = [
            self._enumerate_node(leaf, leaf_columns)[:MAX_PLANS_PER_INPUT_SET] for leaf in graph.leaves
        ]
        cost_model = DistributedJoinCostModel(
            graph, leaf_plans, required_columns, self._estimator, self._costs, self._pruner
        )
        # The operators above must see the same row count, whatever order the joins were written in.
        row_count = cost_model.estimate_row_count((1 << len(graph.leaves)) - 1)
        self._estimator.scale_row_count(root, row_count / self._estimator.estimate(root).row_count)
        return enumerate_joins(leaf_plans, cost_model, beam_width=_BEAM_WIDTH, allows_cross_products=True)


def _is_reorderable(node: Node) -> bool:
    """Return whether `node` is an inner join without a volatile condition."""
    return isinstance(node, Join) and is_inner_join(node) and not any(map(is_volatile, node.conditions))


def _iter_scan_subplans(node: Node) -> Iterator[Node]:
    """Yield the maximal subplans that gather partitions, or apply only row-wise operators to one leaf."""
    _, *operators = walk_post_order(node)
    if isinstance(node, Gather) or all(isinstance(operator, _ROW_WISE_NODES) for operator in operators):
        yield node
        return
    for child in node.inputs:
        yield from _iter_scan_subplans(child)


def _split_into_phases(node: Node) -> tuple[Node, Node] | None:
    """Split `node`, if possible, into a partial node that leaves few rows at a site and a final one."""
    if isinstance(node, Sort) and node.limit is not None:
        partial_sort = replace(node, limit=node.limit + node.offset, offset=0)
        return partial_sort, node.with_inputs(partial_sort)
    if isinstance(node, Limit) and node.count is not None:
        partial_limit = replace(node, count=node.count + node.offset, offset=0)
        return partial_limit, node.with_inputs(partial_limit)
    if isinstance(node, Aggregate) and all(key.type.is_key for key in node.keys):
        return split_into_partial_and_final(node)
    return None


def _replace_descendant(node: Node, old: Node, new: Node) -> Node:
    """Return the chain of single-input nodes from `node` down to `old`, on top of `new`."""
    return new if node is old else node.with_inputs(_replace_descendant(node.input, old, new))
