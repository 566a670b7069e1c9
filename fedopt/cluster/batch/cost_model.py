"""The costs of the operators of a batch query over sites, and of its joins in particular."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from fedopt.cluster.batch.distributed_plan import (
    DistributedOperator,
    ExchangeMethod,
    NodeBuilder,
    PlanEstimate,
    Redistribution,
    estimate_operator,
)
from fedopt.cluster.batch.link_model import LinkModel
from fedopt.cluster.batch.siting import SitingStrategy
from fedopt.costs.cost import WorkUnits
from fedopt.costs.profile import Profile
from fedopt.optimizer.join_enumeration import JoinCostModel
from fedopt.optimizer.join_graph import JoinGraph, spans_sets
from fedopt.optimizer.statistics.cardinality import CardinalityEstimator
from fedopt.optimizer.statistics.join_cardinality import InputSet
from fedopt.plan.expressions import Column, collect_columns
from fedopt.plan.nodes import Node

MAX_PLANS_PER_NODE = 4
MAX_PLANS_PER_INPUT_SET = 2
"""More than one plan is kept because they may leave their rows at different sites."""


@dataclass(frozen=True)
class BatchCostModel:
    """Converts DuckDB's work to seconds at one site, and simulates operators on idle links."""

    profile: Profile
    core_count: int
    links: LinkModel

    def estimate_seconds(self, work: WorkUnits, row_count: float = 1) -> float:
        """Return the seconds that one site, on all its cores, takes for `row_count` times `work`."""
        return (
            row_count
            * self.profile.price(work)
            / math.pow(self.core_count, self.profile.overlap["pipelined"])
        )

    def estimate_copy_seconds(self, row_count: float, row_bytes: float) -> float:
        """Return the seconds to pass `row_count` rows of `row_bytes` each through an operator."""
        return self.estimate_seconds({"db.table.value": row_bytes / 8}, row_count)

    def add_operator(
        self,
        build_node: NodeBuilder,
        inputs: Sequence[PlanEstimate],
        distribution: Redistribution,
        *,
        row_count: float,
        row_bytes: float,
        work_seconds: float = 0,
        max_rows_per_site: float | None = None,
    ) -> PlanEstimate:
        """Return the estimate of the plan that moves `inputs` between sites and runs one more operator on
        them.

        `build_node` creates the operator's logical node from its input nodes, and `distribution` is how the
        inputs move. The output has `row_count` rows of `row_bytes` each, or with `max_rows_per_site` the
        first input's rows up to that bound at each site. `work_seconds` is the time that one site would take
        for all rows.
        """
        operator = DistributedOperator(
            build_node,
            [estimate.plan for estimate in inputs],
            row_count,
            row_bytes,
            work_seconds,
            distribution,
            max_rows_per_site,
            self._partitioning_seconds_per_byte,
        )
        free_times = reduce(np.maximum, (estimate.free_times for estimate in inputs))
        return estimate_operator(operator, inputs, self.links, free_times)

    @cached_property
    def _partitioning_seconds_per_byte(self) -> float:
        """The seconds that a site takes to hash-partition one byte, estimated as those to copy it."""
        return self.estimate_copy_seconds(row_count=1, row_bytes=1)


@dataclass(frozen=True)
class PlanPruner:
    """Selects the plans of a node that are worth extending."""

    strategy: SitingStrategy
    client_site: int | None

    def prune(self, estimates: Sequence[PlanEstimate], max_count: int) -> list[PlanEstimate]:
        """Return the `max_count` `estimates` with the lowest score under the siting strategy, best first.

        The best one that leaves all its rows at the client's site is appended if it is not among those.
        """
        ranked = sorted(estimates, key=self.strategy.score_plan)
        for rank, estimate in enumerate(ranked):
            if np.flatnonzero(estimate.row_counts).tolist() == [self.client_site]:
                return ranked[:max_count] if rank < max_count else [*ranked[:max_count], estimate]
        return ranked[:max_count]


class DistributedJoinCostModel(JoinCostModel[PlanEstimate]):
    """Costs the joins of one join graph under each redistribution that the siting strategy allows."""

    def __init__(
        self,
        graph: JoinGraph,
        leaf_plans: Sequence[Sequence[PlanEstimate]],
        required_columns: Collection[Column],
        estimator: CardinalityEstimator,
        costs: BatchCostModel,
        pruner: PlanPruner,
    ) -> None:
        """`required_columns` are those that the operators above the graph read."""
        self._graph = graph
        self._leaf_bytes = [plans[0].byte_count for plans in leaf_plans]
        self._required_columns = required_columns
        self._estimator = estimator
        self._costs = costs
        self._pruner = pruner
        self._cardinalities = graph.create_cardinality_estimator(estimator)
        self._key_sets = [graph.get_input_set(key_class) for key_class in graph.key_classes]
        self._condition_sets = [
            graph.get_input_set(collect_columns(condition)) for condition in graph.conditions
        ]
        self._row_bytes: dict[InputSet, float] = {}

    def can_join(self, left: InputSet, right: InputSet) -> bool:
        """Return whether a join key or a condition connects the input sets `left` and `right`."""
        return self._has_keys(left, right) or any(
            spans_sets(inputs, left, right) for inputs in self._condition_sets
        )

    def join_plans(
        self,
        left: InputSet,
        right: InputSet,
        left_plans: Sequence[PlanEstimate],
        right_plans: Sequence[PlanEstimate],
    ) -> Iterator[PlanEstimate]:
        """Yield the joins of each of `left_plans` with only the best of `right_plans`.

        The input with fewer rows is the build side. Each allowed redistribution is a separate estimate.
        """
        right_plan = right_plans[0]
        for left_plan in left_plans:
            if left_plan.row_count < right_plan.row_count:
                yield from self._join_ordered(right, left, right_plan, left_plan)
            else:
                yield from self._join_ordered(left, right, left_plan, right_plan)

    def prune_plans(self, plans: Sequence[PlanEstimate], *, is_complete: bool) -> Sequence[PlanEstimate]:
        """Return the best few `plans` of one input set, and more if it `is_complete` (has all inputs)."""
        return self._pruner.prune(plans, MAX_PLANS_PER_NODE if is_complete else MAX_PLANS_PER_INPUT_SET)

    def score_plan(self, input_set: InputSet, plan: PlanEstimate) -> float:
        """Return the strategy's score of `plan`, plus that of the bytes that remain to be joined.

        Those bytes are the output of `plan` and the inputs outside `input_set`. They count because joining
        small inputs first only postpones the large ones.
        """
        other_bytes = sum(
            byte_count for index, byte_count in enumerate(self._leaf_bytes) if not input_set & (1 << index)
        )
        strategy = self._pruner.strategy
        return strategy.score_plan(plan) + strategy.score_pending_bytes(other_bytes + plan.byte_count)

    def estimate_row_count(self, input_set: InputSet) -> float:
        """Return the estimated row count of the join of `input_set`, at least 1."""
        return max(self._cardinalities.estimate_row_count(input_set), 1)

    def _join_ordered(
        self, probe_set: InputSet, build_set: InputSet, probe: PlanEstimate, build: PlanEstimate
    ) -> Iterator[PlanEstimate]:
        """Yield an estimate of the hash join of `probe` with `build` for each redistribution to try.

        `probe_set` and `build_set` are the leaves of the join graph that those plans cover.
        """

        def build_node(nodes: Sequence[Node]) -> Node:
            return self._graph.build_join(nodes[0], nodes[1], probe_set, build_set)

        row_count = self.estimate_row_count(probe_set | build_set)
        row_bytes = self._estimate_row_bytes(probe_set | build_set)
        work_seconds = self._costs.estimate_seconds(
            {"db.join.build": build.row_count, "db.join.probe": probe.row_count}
        )
        work_seconds += self._costs.estimate_copy_seconds(row_count, row_bytes)
        inputs = (probe, build)
        broadcasts = (ExchangeMethod.BROADCAST_RIGHT, ExchangeMethod.BROADCAST_LEFT)
        has_keys = self._has_keys(probe_set, build_set)
        for distribution in self._pruner.strategy.list_distributions(inputs, broadcasts, has_keys=has_keys):
            yield self._costs.add_operator(
                build_node,
                inputs,
                distribution,
                row_count=row_count,
                row_bytes=row_bytes,
                work_seconds=work_seconds,
            )

    def _has_keys(self, left: InputSet, right: InputSet) -> bool:
        """Return whether an equality on a hashable type connects the input sets `left` and `right`."""
        return any(
            inputs & left and inputs & right and key_class[0].type.is_key
            for inputs, key_class in zip(self._key_sets, self._graph.key_classes, strict=True)
        )

    def _estimate_row_bytes(self, input_set: InputSet) -> float:
        """Return the size of the columns of `input_set` that later joins or operators read."""
        if input_set in self._row_bytes:
            return self._row_bytes[input_set]
        graph = self._graph

        def is_produced(column: Column) -> bool:
            return column in graph.leaf_indices and bool(input_set >> graph.leaf_indices[column] & 1)

        columns = set(filter(is_produced, self._required_columns))
        for inputs, condition in zip(self._condition_sets, graph.conditions, strict=True):
            if inputs & ~input_set:
                columns.update(filter(is_produced, collect_columns(condition)))
        for inputs, key_class in zip(self._key_sets, graph.key_classes, strict=True):
            if inputs & ~input_set:  # The columns of a class are equal, so one of them suffices.
                columns.update(list(filter(is_produced, key_class))[:1])
        self._row_bytes[input_set] = self._estimator.estimate_row_bytes(columns)
        return self._row_bytes[input_set]
