"""The stages of one logical plan, with what each costs in each engine at given input rates."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from fedopt.costs.cost import Cost, OperatorCost, WorkUnits, is_overhead
from fedopt.costs.network import Network
from fedopt.costs.profile import Profile
from fedopt.costs.rates import StageRates
from fedopt.engines.base import OperatorSpec
from fedopt.engines.registry import get_engine, get_spec, list_engines
from fedopt.errors import OptionError, UnsupportedError, suggest_name
from fedopt.execution.batch_config import BatchConfig
from fedopt.optimizer.placement.engine_placement import Placement, PlacementProblem
from fedopt.optimizer.placement.site_placement import SiteAssignment, SitePlacer
from fedopt.optimizer.placement.stage_properties import assign_contexts, find_ordered_stages
from fedopt.optimizer.placement.tasks import Pins, PlacementTask, TaskCost, TaskInput
from fedopt.optimizer.statistics.cardinality import CardinalityEstimator
from fedopt.optimizer.statistics.rate_propagation import estimate_stage_rates
from fedopt.plan.nodes import LogicalPlan, MultiQueryRoot, Node
from fedopt.plan.physical.fragments import EngineId, Fragment
from fedopt.plan.physical.job_graph import SINGLE_QUERY_NAME, JobGraph
from fedopt.plan.physical.stages import Edge, Stage

_PIPELINE_FILL_BATCHES = 4
"""This many batches of a run only fill and drain the pipeline."""
_TEXT_BLOCK_BYTES = 1 << 20
"""About this much text is parsed at a time."""
_MAX_RATE_EXPONENT = 40.0
_RATE_EXPONENT_TOLERANCE = 1e-3


class OperatorEstimate(NamedTuple):
    """What an operator is expected to do per second."""

    cost: float
    """In CPU seconds."""
    parallelism: int
    """The threads that it can use."""
    row_rate: float
    """The rows that it emits."""
    source_batch_rate: float
    """The batches that the busiest source of its plan emits."""


@dataclass(frozen=True)
class CostedPlan:
    """Costs the placements of `stages`, and turns a placement into fragments."""

    logical_plan: LogicalPlan
    stages: Sequence[Stage]
    """Each stage comes after its inputs. Placements and pins refer to stages by their index here."""
    estimator: CardinalityEstimator
    profile: Profile
    config: BatchConfig
    rates: Mapping[str, float]
    """The rows per second of every stream."""
    is_rate_limited: bool
    """Whether rows really arrive at `rates`, rather than as fast as the plan takes them."""
    running_fragments: Sequence[Fragment] = ()
    """The deployed operators. Their nodes keep their specs, and no consumer is fused with their roots."""
    fixed_operators: tuple[Fragment, ...] = ()
    """The operators that a rule has chosen for some of `stages`, and that placement leaves as they are."""
    network: Network | None = None
    sites: SiteAssignment = field(default_factory=dict)
    """It is empty without a `network`."""
    avoids_jit_startup: bool = False
    """Whether stages were placed so that the SPE's kernels need not be loaded."""

    @cached_property
    def site_placer(self) -> SitePlacer | None:
        """The cost model and search for site assignments, or None without a `network`."""
        if not self.network:
            return None
        return SitePlacer(
            self.network,
            self.logical_plan,
            self.stage_rates,
            self.estimator,
            self.config.workers,
            self._overlap,
        )

    @cached_property
    def stage_rates(self) -> dict[Stage, StageRates]:
        """The estimated rates into and out of each stage, per wall-clock second at the input `rates`."""
        watermark_rate = 1 / self.config.watermark_interval if self.is_rate_limited else 0
        return estimate_stage_rates(self.stages, self.estimator, self.rates, self.config, watermark_rate)

    @cached_property
    def problem(self) -> PlacementProblem:
        """The placement problem, which has one task for each stage."""
        site_count = max(len(set(self.sites.values())), 1)
        return PlacementProblem(
            tasks=[self._create_task(stage) for stage in self.stages],
            engines=[engine.id for engine in list_engines()],
            workers=self.config.workers * site_count,
            is_rate_limited=self.is_rate_limited,
            overlap=self._overlap,
            combine_costs=self._combine_site_costs if self.sites else None,
        )

    @property
    def execution_mode(self) -> str:
        """The key into `profile.overlap`: `in_turns` with one thread or mini-batches, else `pipelined`."""
        return "in_turns" if self.config.thread_count == 1 or self.config.uses_mini_batches else "pipelined"

    @property
    def steady_state_fraction(self) -> float:
        """The fraction of a run spent past filling the pipeline, when its operators can work concurrently.

        It is near 0 for an input of few batches, and 1 if the plan has no stream source.
        """
        sources = [self.stage_rates[stage] for stage in self.stages if stage.is_source]
        if not sources:
            return 1
        batch_rate = sum(
            rates.output.batch_rate + rates.output.row_rate * rates.parsed_bytes / _TEXT_BLOCK_BYTES
            for rates in sources
        )
        return batch_rate / (batch_rate + _PIPELINE_FILL_BATCHES * max(rates.run_rate for rates in sources))

    def estimate_stage_work(self, stage: Stage, engine: EngineId) -> WorkUnits:
        """Return the work per second of `stage` in `engine`, without transfers between engines."""
        return self._estimate_spec_work(stage, self._specs[stage][engine])

    def estimate_work(self, fragment: Fragment, placement: Placement | None = None) -> WorkUnits:
        """Return the work per second of `fragment`, with its transfers.

        Its inputs come from the engines that `placement` gives them, or else from the SPE.
        """
        fragment_spec = get_spec(fragment)
        components = [
            get_engine(fragment.engine).estimate_send_work(fragment.root, self.stage_rates[fragment.root])
        ]
        for stage in fragment.stages:
            spec = fragment_spec.get_stage_spec(stage)
            engine = get_engine(spec.engine)
            rates = self.stage_rates[stage]
            is_delegated = spec.engine != fragment.engine  # Its rows then go to that engine and back.
            if is_delegated:
                components.append(engine.estimate_send_work(stage, rates))
            components.append(self._estimate_spec_work(stage, spec))
            for edge in stage.stream_edges:
                if is_delegated or edge not in fragment.fused_edges:
                    source = placement.engines[self._indexes[edge.producer]] if placement else EngineId.SPE
                    components.append(engine.estimate_receive_work(edge, rates, source))
        total: dict[str, float] = {}
        for component in components:
            for feature, units in component.items():
                total[feature] = total.get(feature, 0) + units
        return total

    def get_evaluating_engine(self, fragment: Fragment, stage: Stage) -> EngineId:
        """Return the engine that does the work of `stage`, which `fragment` may delegate to another."""
        return get_spec(fragment).get_stage_spec(stage).engine

    def get_parallelism(self, stage: Stage, engine: EngineId) -> int:
        """Return how many threads a fragment in `engine` can use if it ends at `stage`."""
        return get_engine(engine).get_parallelism(self.stage_rates[stage], self.config)

    def scale_rates(self, factor: float) -> CostedPlan:
        """Return this plan with every input rate multiplied by `factor`."""
        return replace(self, rates={name: rate * factor for name, rate in self.rates.items()})

    def estimate_seconds(self, placement: Placement) -> float | None:
        """Return the seconds that a run over bounded input takes at full speed with `placement`.

        Return None if the plan is rate-limited or has no bounded stream.
        """
        runs_per_second = max(rates.run_rate for rates in self.stage_rates.values())
        return self.problem.compute_cost(placement).load / runs_per_second if runs_per_second else None

    def estimate_max_rate(self, placement: Placement) -> float:
        """Return the highest input rate that `placement` sustains, in rows per second over all streams.

        The streams keep their proportions in `rates`. The result is infinite if the plan has no load.
        """
        load = self.problem.compute_cost(placement).load
        if not load:
            return math.inf
        total_rate = sum(self.rates.values())
        if not self.is_rate_limited:
            return total_rate / load
        # Calls cost the same at any rate, so the load is not proportional to it. Bisect its logarithm.
        low, high = -_MAX_RATE_EXPONENT, _MAX_RATE_EXPONENT
        while high - low > _RATE_EXPONENT_TOLERANCE:
            middle = (low + high) / 2
            if self.scale_rates(2**middle).problem.compute_cost(placement).feasible:
                low = middle
            else:
                high = middle
        return total_rate * math.exp2(low)

    def resolve_pins(self, placement: str | Mapping[str, str]) -> Pins:
        """Return the required engine by stage index, for the user's `placement` option.

        `auto` pins nothing, an engine name pins each stage that the engine can run, and a mapping pins stages
        by name. Stages of `fixed_operators` are omitted. Raises `OptionError` if `placement` is invalid.
        """
        if placement == "auto":
            return {}
        if isinstance(placement, Mapping):
            pins = dict(self._resolve_hint(name, engine_name) for name, engine_name in placement.items())
        else:
            engine = _parse_engine(placement, f"placement takes auto, {', '.join(EngineId)} or a dict")
            pins = {index: engine for index, stage in enumerate(self.stages) if engine in self._specs[stage]}
        return {
            index: engine for index, engine in pins.items() if self.stages[index] not in self._fixed_stages
        }

    def pin_fragments(self, fragments: Iterable[Fragment]) -> Pins:
        """Return the pins that keep each node of the running `fragments` in its engine."""
        engines = {stage.node: fragment.engine for fragment in fragments for stage in fragment.stages}
        return {
            index: engines[stage.node] for index, stage in enumerate(self.stages) if stage.node in engines
        }

    def pin_without_kernels(self) -> Pins:
        """Return pins that move stages to an engine in which they need no JIT-compiled kernel.

        Only a stage that has engines both with and without kernels is pinned, and none of a fixed operator.
        """
        pins = {}
        for index, stage in enumerate(self.stages):
            specs = self._specs[stage]
            engines = [engine for engine, spec in specs.items() if not spec.uses_kernels]
            if 0 < len(engines) < len(specs) and stage not in self._fixed_stages:
                pins[index] = engines[0]
        return pins

    def assign_sites(self, network: Network, *, is_central: bool) -> CostedPlan:
        """Return this plan with a site for each stage: the client's if `is_central`, and otherwise the best.

        Each stage counts with the engine in which it is cheapest. Engines are then chosen site by site.
        """
        plan = replace(self, network=network)
        assert plan.site_placer
        if is_central:
            return replace(
                plan, sites=plan.site_placer.assign_centrally(network.client_site or network.sites[0])
            )
        operator_costs = {
            stage: min(OperatorCost(cost.work + cost.send, cost.parallelism) for cost in task.costs.values())
            for stage, task in zip(plan.stages, plan.problem.tasks, strict=True)
        }
        return replace(
            plan, sites=plan.site_placer.find_best(operator_costs, is_rate_limited=self.is_rate_limited)
        )

    def build_fragments(self, placement: Placement) -> dict[Fragment, float]:
        """Return the fragments of `placement`, each after its inputs, with their CPU seconds per second."""
        fused_inputs = self.problem.find_fused_inputs(placement)
        fused_edges = frozenset(
            self.stages[index].stream_edges[input_index] for index, input_index in fused_inputs
        )
        ordered_stages = find_ordered_stages(self.stages)
        contexts = assign_contexts(self.stages, self.logical_plan.context)
        fragments = {}
        for index, operator_cost in self.problem.compute_operator_costs(placement).items():
            stage = self.stages[index]
            site = self.sites.get(stage, "")
            fixed_operator = self._fixed_stages.get(stage)
            if not fixed_operator:
                engine = placement.engines[index]
                tag = self._specs[stage][engine].tag
                fragment = Fragment(
                    engine, stage, fused_edges, stage in ordered_stages, contexts[stage], tag, site
                )
                fragments[fragment] = operator_cost.seconds
            elif stage is fixed_operator.root:
                fragments[replace(fixed_operator, context=contexts[stage], site=site)] = operator_cost.seconds
        return fragments

    def build_job_graph(self, fragments: Iterable[Fragment]) -> JobGraph:
        """Return the job graph of `fragments`, which must cover all stages in order.

        The fragment of a `MultiQueryRoot` is omitted, and its input edges become the queries' outputs.
        """
        root = self.stages[-1]
        if isinstance(root.node, MultiQueryRoot):
            return JobGraph(list(fragments)[:-1], dict(zip(root.node.names, root.edges, strict=True)))
        return JobGraph(list(fragments), {SINGLE_QUERY_NAME: root.output_edge})

    def estimate_operators(self, fragments: Mapping[Fragment, float]) -> dict[Fragment, OperatorEstimate]:
        """Return the cost, parallelism and rates that the task scheduler assumes for each of `fragments`.

        `fragments` maps each fragment to its CPU seconds per second, as `build_fragments` returns it.
        """
        source_rates = (self.stage_rates[stage].output.batch_rate for stage in self.stages if stage.is_source)
        source_batch_rate = max(source_rates, default=1)
        estimates = {}
        for fragment, cost in fragments.items():
            parallelism = self.get_parallelism(fragment.root, fragment.engine)
            row_rate = self.stage_rates[fragment.root].output.row_rate
            estimates[fragment] = OperatorEstimate(cost, parallelism, row_rate, source_batch_rate)
        return estimates

    @property
    def _overlap(self) -> float:
        """How far operators run concurrently: the profile's overlap times `steady_state_fraction`."""
        return self.profile.overlap[self.execution_mode] * self.steady_state_fraction

    @cached_property
    def _indexes(self) -> dict[Stage, int]:
        """The index of each stage in `stages`, which is also that of its placement task."""
        return {stage: index for index, stage in enumerate(self.stages)}

    @cached_property
    def _fixed_stages(self) -> dict[Stage, Fragment]:
        """The fragment in `fixed_operators` that contains each stage, for the stages that have one."""
        return {stage: fragment for fragment in self.fixed_operators for stage in fragment.stages}

    @cached_property
    def _running_roots(self) -> set[Node]:
        """The logical node at the root of each of `running_fragments`."""
        return {fragment.root.node for fragment in self.running_fragments}

    @cached_property
    def _running_tags(self) -> dict[tuple[Node, EngineId], str]:
        """The operator tag of each node of `running_fragments`, by that node and its engine."""
        return {
            (stage.node, fragment.engine): fragment.operator_tag
            for fragment in self.running_fragments
            for stage in fragment.stages
        }

    @cached_property
    def _specs(self) -> dict[Stage, dict[EngineId, OperatorSpec]]:
        """For each stage, the chosen operator spec in each engine that can run it."""
        return {stage: self._choose_specs(stage) for stage in self.stages}

    def _choose_specs(self, stage: Stage) -> dict[EngineId, OperatorSpec]:
        """Return the spec for `stage` in each engine that has one. Raises `UnsupportedError` if none has."""
        specs = {}
        for engine in list_engines():
            candidates = [spec for spec in engine.specs if not spec.is_chosen_by_rule and spec.matches(stage)]
            if candidates:
                specs[engine.id] = self._choose_spec(stage, candidates)
        if not specs:
            raise UnsupportedError(f"No engine has an operator for {stage.name}.")
        return specs

    def _choose_spec(self, stage: Stage, candidates: Sequence[OperatorSpec]) -> OperatorSpec:
        """Of one engine's `candidates` for `stage`, return the one that is running, or else the cheapest.

        Raises `ValueError` if several `candidates` have no tag.
        """
        if len(candidates) == 1:
            return candidates[0]
        default_names = [type(spec).__name__ for spec in candidates if not spec.tag]
        if len(default_names) > 1:  # A fragment could not record which of them was chosen.
            raise ValueError(
                f"The default specs {' and '.join(default_names)} both match {stage.name}. Give one a tag."
            )
        for spec in candidates:
            if spec.tag == self._running_tags.get((stage.node, spec.engine)):
                return spec
        return min(candidates, key=lambda spec: self.profile.price(self._estimate_spec_work(stage, spec)))

    def _estimate_spec_work(self, stage: Stage, spec: OperatorSpec) -> WorkUnits:
        """Return the work per second of `stage` under `spec`, with the measured per-row correction.

        The root stage is also charged for delivering the result batches.
        """
        rates = self.stage_rates[stage]
        correction = self.estimator.get_corrections(stage.node).get(spec.engine, 1)
        work = {
            feature: units if correction == 1 or is_overhead(feature) else units * correction
            for feature, units in spec.estimate_work(stage, rates).items()
            if units
        }
        if stage is self.stages[-1]:
            work["run.result.batch"] = rates.output.batch_rate
        return work

    def _create_task(self, stage: Stage) -> PlacementTask:
        """Return the placement task for `stage`: its inputs, and its costs in each engine that can run it.

        A stage of a fixed operator has only that operator's engine, and fuses with no input.
        """
        price = self.profile.price
        if fragment := self._fixed_stages.get(stage):
            # The root stage bears the whole cost of the operator.
            cost = price(self.estimate_work(fragment)) if stage is fragment.root else 0
            inputs = tuple(TaskInput(self._indexes[edge.producer], {}) for edge in stage.stream_edges)
            return PlacementTask(inputs, {fragment.engine: TaskCost(cost)})
        costs = {}
        for engine, spec in self._specs[stage].items():
            costs[engine] = TaskCost(
                price(self._estimate_spec_work(stage, spec)),
                price(get_engine(engine).estimate_send_work(stage, self.stage_rates[stage])),
                self.get_parallelism(stage, engine),
            )
        return PlacementTask(
            tuple(self._create_task_input(stage, edge) for edge in stage.stream_edges), costs
        )

    def _create_task_input(self, stage: Stage, edge: Edge) -> TaskInput:
        """Return the receive costs of the input `edge` of `stage`, and the engines that can fuse that edge.

        An edge is never fused if it crosses sites, or comes from a fixed operator or a running fragment's
        root.
        """
        producer = edge.producer
        fixed_operator = self._fixed_stages.get(producer)
        sources = [fixed_operator.engine] if fixed_operator else self._specs[producer]
        is_fusable = (
            not fixed_operator
            and producer.node not in self._running_roots
            and self.sites.get(stage) == self.sites.get(producer)
        )
        receive_costs = {}
        fusing_engines = []
        for engine_id, spec in self._specs[stage].items():
            engine = get_engine(engine_id)
            for source in sources:
                if work := engine.estimate_receive_work(edge, self.stage_rates[stage], source):
                    receive_costs[source, engine_id] = self.profile.price(work)
            producer_spec = self._specs[producer].get(engine_id)
            # A fragment has one tag, which must name the operator of each of its stages.
            if (
                is_fusable
                and producer_spec
                and producer_spec.tag == spec.tag
                and engine.can_fuse(stage, edge)
            ):
                fusing_engines.append(engine_id)
        return TaskInput(self._indexes[producer], receive_costs, fusing_engines)

    def _combine_site_costs(self, operator_costs: Mapping[int, OperatorCost]) -> Cost:
        """Return the plan's cost over all sites and links, given `operator_costs` by root stage index."""
        assert self.site_placer
        costs_by_stage = {self.stages[index]: cost for index, cost in operator_costs.items()}
        return self.site_placer.compute_cost(self.sites, costs_by_stage)

    def _resolve_hint(self, stage_name: str, engine_name: str) -> tuple[int, EngineId]:
        """Return the stage index and the engine of one entry of the `placement` option.

        Raises `OptionError` if `stage_name` or `engine_name` is unknown, or the engine cannot run the stage.
        """
        stage_names = [stage.name for stage in self.stages]
        if stage_name not in stage_names:
            raise OptionError(
                f"The plan has no operator {stage_name}.{suggest_name(str(stage_name), stage_names)}"
            )
        index = stage_names.index(stage_name)
        engine = _parse_engine(engine_name, f"{stage_name} can be pinned to {' or '.join(EngineId)}")
        if engine not in self._specs[self.stages[index]]:
            raise OptionError(f"{stage_name} cannot run in the engine {engine}.")
        return index, engine


def _parse_engine(name: str, expectation: str) -> EngineId:
    """Return the engine called `name`. Otherwise raise an `OptionError` that starts with `expectation`."""
    if name not in list(EngineId):
        raise OptionError(f"{expectation}, not {name!r}.")
    return EngineId(name)
