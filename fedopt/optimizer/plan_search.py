"""The search for a physical plan: join order, parallelism, eddies, and each stage's site and engine."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fedopt.costs.cost import Cost
from fedopt.costs.network import Network
from fedopt.execution.batch_config import LARGE_BATCH_ROWS
from fedopt.optimizer.join_order import reorder_joins
from fedopt.optimizer.options import MAX_PARALLELISM, PlannerOptions
from fedopt.optimizer.placement.costed_plan import CostedPlan
from fedopt.optimizer.placement.engine_placement import Placement
from fedopt.optimizer.rules.insert_eddies import place_with_eddies
from fedopt.optimizer.rules.parallelize import (
    enumerate_parallel_forms,
    parallelize_all,
    push_below_gather,
    substitute_parallel_form,
)
from fedopt.optimizer.statistics.cardinality import CardinalityEstimator
from fedopt.plan.nodes import Join, LogicalPlan, Node, walk_post_order
from fedopt.plan.physical.fragments import EngineId, Fragment
from fedopt.plan.physical.stages import Stage, build_stages

_MAX_PARALLEL_LOAD_RATIO = 0.9
"""A bottleneck is parallelized only if the load falls to this fraction."""
_MAX_PARALLELIZATION_STEPS = 8
_MIN_PARALLELIZED_SECONDS = 0.05
"""The search for parallel forms takes longer than a shorter run could gain."""
_MAX_NARROW_ROW_BYTES = 96
_BUFFERED_WATERMARK_COUNT = 16
"""Large batches need memory for the rows of this many watermark intervals."""


class PhysicalPlan(NamedTuple):
    """A costed logical plan, with an engine for each of its stages."""

    costed_plan: CostedPlan
    placement: Placement

    @property
    def cost(self) -> Cost:
        return self.costed_plan.problem.compute_cost(self.placement)


@dataclass(frozen=True)
class PlanSearch:
    """Finds the cheapest physical plan among those that `options` allow."""

    options: PlannerOptions
    network: Network | None = None
    """The sites over which stages are distributed. None for a run in this process."""
    is_centralized: bool = False
    """Whether all rows are sent to one site before any operator runs."""

    def enumerate_join_orders(
        self, logical_plan: LogicalPlan, estimator: CardinalityEstimator
    ) -> list[LogicalPlan]:
        """Return `logical_plan` in up to `MAX_JOIN_ORDER_COUNT` join orders, best first.

        There is only one with `join_order="written"` or with placement hints.
        """
        has_join = any(isinstance(node, Join) for node in walk_post_order(logical_plan.root))
        if self.options.join_order != "auto" or not has_join:
            return [logical_plan]
        orders = reorder_joins(logical_plan, estimator, self.options.profile)
        return orders[:1] if self.options.has_placement_hints else orders

    def find_initial_plan(
        self,
        candidates: Sequence[LogicalPlan],
        estimator: CardinalityEstimator,
        rates: Mapping[str, float],
        *,
        is_rate_limited: bool,
    ) -> PhysicalPlan:
        """Return the best physical plan for any of the equivalent `candidates`, to run with empty state.

        Unlike `rank_plans`, this may parallelize operators and choose the batch size. If the input
        `is_rate_limited`, it arrives at `rates`. Otherwise it is bounded and is read at full speed.
        """
        if is_rate_limited or self.network:
            return self._find_best_plan(candidates, estimator, rates, is_rate_limited=is_rate_limited)
        search = self._with_large_batches(candidates[0], estimator)
        return self._avoid_jit_startup(
            search._find_best_plan(candidates, estimator, rates, is_rate_limited=False)
        )

    def rank_plans(
        self,
        candidates: Sequence[LogicalPlan],
        estimator: CardinalityEstimator,
        rates: Mapping[str, float],
        *,
        is_rate_limited: bool,
        running: Sequence[Fragment] = (),
    ) -> list[PhysicalPlan]:
        """Return the best physical plan for each of `candidates`, cheapest first, without parallelizing any.

        If `is_rate_limited`, the input arrives at `rates`, in rows per second, and else at full speed.
        The `running` fragments stay as they are.
        """
        plans = []
        for logical_plan in candidates:
            stages = build_stages(logical_plan)
            config = self.options.batch_config.limit_batch_bytes(_estimate_max_row_bytes(stages, estimator))
            config = replace(config, uses_mini_batches=logical_plan.uses_mini_batches)
            profile = self.options.profile
            costed_plan = CostedPlan(
                logical_plan, stages, estimator, profile, config, rates, is_rate_limited, running
            )
            if self.network:
                costed_plan = costed_plan.assign_sites(self.network, is_central=self.is_centralized)
            costed_plan, placement = place_with_eddies(
                costed_plan, routing=self.options.routing, placement=self.options.placement, running=running
            )
            plans.append(PhysicalPlan(costed_plan, placement))
        return sorted(plans, key=lambda plan: plan.costed_plan.problem.get_sort_key(plan.placement))

    def _with_large_batches(self, logical_plan: LogicalPlan, estimator: CardinalityEstimator) -> PlanSearch:
        """Return a search with `LARGE_BATCH_ROWS`, which amortizes per-call costs, or else this search.

        Large batches require narrow rows, ample memory, no mini-batches and no batch size from the user.
        """
        if self.options.has_fixed_batch_rows or logical_plan.uses_mini_batches:
            return self
        config = replace(self.options.batch_config, batch_rows=LARGE_BATCH_ROWS)
        buffered_bytes = _BUFFERED_WATERMARK_COUNT * config.source_watermark_rows * _MAX_NARROW_ROW_BYTES
        if buffered_bytes > (config.memory_limit or math.inf):
            return self
        if _estimate_max_row_bytes(build_stages(logical_plan), estimator) > _MAX_NARROW_ROW_BYTES:
            return self
        return replace(self, options=replace(self.options, batch_config=config))

    def _find_best_plan(
        self,
        candidates: Sequence[LogicalPlan],
        estimator: CardinalityEstimator,
        rates: Mapping[str, float],
        *,
        is_rate_limited: bool,
    ) -> PhysicalPlan:
        """Return the cheapest physical plan for any of `candidates`, parallelized as `options.parts` says.

        With `parts="auto"`, one bottleneck at a time is partitioned for as long as that clearly lowers the
        load. On a network, variants with work pushed to the input partitions are tried too.
        """

        def rank_candidates(logical_plans: Sequence[LogicalPlan]) -> list[PhysicalPlan]:
            return self.rank_plans(logical_plans, estimator, rates, is_rate_limited=is_rate_limited)

        if self.options.has_placement_hints:
            # Hints name the operators of the plan that is best without them.
            unhinted = replace(self, options=replace(self.options, placement="auto"))
            plan = unhinted._find_best_plan(candidates, estimator, rates, is_rate_limited=is_rate_limited)
            return rank_candidates([plan.costed_plan.logical_plan])[0]
        if self.network and not self.is_centralized:
            candidates = [
                push_below_gather(logical_plan, includes_aggregates=pushes_aggregates)
                for logical_plan in candidates
                for pushes_aggregates in (False, True)
            ]
        parallelism = self.options.parts
        if isinstance(parallelism, int):
            if parallelism > 1:
                candidates = [parallelize_all(logical_plan, parallelism) for logical_plan in candidates]
            return rank_candidates(candidates)[0]

        best_plan = rank_candidates(candidates)[0]
        for _ in range(_MAX_PARALLELIZATION_STEPS):
            parallel_plans = rank_candidates(list(self._parallelize_bottlenecks(best_plan)))
            if not parallel_plans:
                break
            if parallel_plans[0].cost.load > _MAX_PARALLEL_LOAD_RATIO * best_plan.cost.load:
                break
            best_plan = parallel_plans[0]
        return best_plan

    def _parallelize_bottlenecks(self, plan: PhysicalPlan) -> Iterator[LogicalPlan]:
        """Yield variants of `plan` that each run one node of its bottleneck fragment in parallel instances.

        There is one for each node, degree of parallelism and way to partition. Nothing is yielded if `plan`
        is fast enough or only one thread is available. Partitioning speeds up the bottleneck and raises the
        total work.
        """
        costed_plan = plan.costed_plan
        site_count = len(self.network.sites) if self.network else 1
        max_parallelism = min(costed_plan.config.thread_count * site_count, MAX_PARALLELISM)
        if max_parallelism == 1 or _is_fast_enough(plan):
            return
        placements = [plan.placement]
        if self.options.placement == "auto" and EngineId.DB in plan.placement.engines:
            # DuckDB may have been chosen only for its threads.
            placements.append(costed_plan.problem.find_best(costed_plan.resolve_pins("spe")))
        nodes: dict[Node, None] = {}
        for placement in placements:
            nodes |= dict.fromkeys(_find_bottleneck_nodes(PhysicalPlan(costed_plan, placement)))
        exponents = range(1, max_parallelism.bit_length() + 1)
        parallelisms = sorted({min(2**exponent, max_parallelism) for exponent in exponents})
        for node in nodes:
            for parallelism in parallelisms:
                for parallel_form in enumerate_parallel_forms(node, parallelism):
                    yield substitute_parallel_form(costed_plan.logical_plan, node, parallel_form)

    def _avoid_jit_startup(self, plan: PhysicalPlan) -> PhysicalPlan:
        """Return `plan` placed without JIT kernels if that slows it by less than the JIT's start-up time.

        That time is `options.jit_cost` seconds. Otherwise `plan` is returned unchanged, as it is if it has
        mini-batches, fixed operators or a user's placement.
        """
        costed_plan = plan.costed_plan
        if not self.options.jit_cost or self.options.placement != "auto":
            return plan
        if costed_plan.logical_plan.uses_mini_batches or costed_plan.fixed_operators:
            return plan
        pins = costed_plan.pin_without_kernels()
        if not pins:
            return plan
        placement = costed_plan.problem.find_best(pins)
        seconds_without_kernels = costed_plan.estimate_seconds(placement) or math.inf
        lost_seconds = seconds_without_kernels - (costed_plan.estimate_seconds(plan.placement) or 0)
        if placement == plan.placement or lost_seconds >= self.options.jit_cost:
            return plan
        return PhysicalPlan(replace(costed_plan, avoids_jit_startup=True), placement)


def _is_fast_enough(plan: PhysicalPlan) -> bool:
    """Return whether `plan` sustains its input rate or, if not rate-limited, is too short to parallelize."""
    if plan.costed_plan.is_rate_limited:
        return plan.cost.feasible
    return (plan.costed_plan.estimate_seconds(plan.placement) or math.inf) < _MIN_PARALLELIZED_SECONDS


def _find_bottleneck_nodes(plan: PhysicalPlan) -> list[Node]:
    """Return the nodes of the fragment with the highest cost per thread.

    The list is empty if the total work limits `plan` instead.
    """
    cost = plan.cost
    if cost.bottleneck <= cost.utilization / cost.workers:
        return []
    costed_plan = plan.costed_plan
    seconds_per_thread = {
        fragment: seconds / costed_plan.get_parallelism(fragment.root, fragment.engine)
        for fragment, seconds in costed_plan.build_fragments(plan.placement).items()
    }
    slowest_fragment = max(seconds_per_thread, key=seconds_per_thread.__getitem__)
    return [stage.node for stage in slowest_fragment.stages]


def _estimate_max_row_bytes(stages: Sequence[Stage], estimator: CardinalityEstimator) -> float:
    """Return the largest mean output row size among `stages`, in bytes."""
    estimator.estimate(stages[-1].node)  # This samples the computed columns too.
    return max(estimator.estimate_row_bytes(stage.columns) for stage in stages)
