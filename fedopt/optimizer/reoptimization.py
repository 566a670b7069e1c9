"""Adaptive reoptimization: decides from a run's measurements whether another plan is clearly better."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fedopt.costs.cost import is_overhead
from fedopt.execution.batch import Batch
from fedopt.optimizer.multi_query.merge_queries import build_multi_query_plan
from fedopt.optimizer.placement.costed_plan import CostedPlan
from fedopt.optimizer.plan_search import PhysicalPlan, PlanSearch
from fedopt.optimizer.statistics.cardinality import CardinalityEstimator
from fedopt.optimizer.statistics.declared import DeclaredStatistics
from fedopt.optimizer.statistics.estimate import SampleProvider
from fedopt.plan.fingerprints import compute_fingerprint
from fedopt.plan.nodes import Filter, Join, LogicalPlan, Node, Project, Rename, Scan
from fedopt.plan.physical.fragments import EngineId, Fragment
from fedopt.plan.physical.job_graph import JobGraph, select_upstream_fragments
from fedopt.plan.physical.plan_migration import has_fixed_windows, has_state

_SATURATED_LOAD = 0.85
"""Above this load a plan has no headroom, and its input may be arriving faster than it is read."""
_BACKLOG_RATE_FACTOR = 4
"""A saturated plan's true input rate is unknown, so it is taken to be this multiple of the measured one."""
_MAX_LOAD_RATIO = 0.75
"""A saturated plan is replaced only by one with at most this fraction of its load."""
_MAX_WORK_RATIO = 0.6
"""Any other plan is replaced only by one with at most this fraction of its work."""
_MIN_SAVED_CORES = 0.1
_DRIFT_RATIO = 1.4
"""A change in an operator's rate or time by this factor triggers a search."""
_SATURATED_POLL_INTERVAL = 8
"""A plan that stays saturated is reoptimized after this many polls, even without drift."""
_MIN_COST_FACTOR = 0.1
_DEFERRED_SWITCH_PENALTY = 1.15
"""A switch that has to wait for open windows must be this much better than an immediate one."""


class OperatorMeasurement(NamedTuple):
    """What one operator did per second of wall-clock time."""

    output_rate: float
    busy_fraction: float
    is_representative: bool = True
    """Whether enough of its windows closed during the measurement for it to be representative."""


@dataclass(frozen=True)
class RuntimeStatistics:
    """The running plan, with what was measured during one interval."""

    job_graph: JobGraph
    measurements: Mapping[Fragment, OperatorMeasurement]
    densities: Mapping[str, float]
    """Rows per second of event time, by input name."""
    samples: Mapping[str, SampleProvider | None]
    tables: Mapping[Node, Batch]
    thread_count: int

    @property
    def logical_plan(self) -> LogicalPlan:
        """The logical plan of all running queries."""
        contexts = {fragment.root: fragment.context for fragment in self.job_graph.fragments}
        outputs = self.job_graph.output_edges.items()
        return build_multi_query_plan(
            {name: (edge.node, edge.columns, contexts[edge.producer]) for name, edge in outputs}
        )

    @property
    def rates(self) -> dict[str, float]:
        """The measured rows per second of each stream, at least 1."""
        rates: dict[str, float] = defaultdict(float)
        for fragment, measurement in self.measurements.items():
            node = fragment.root.node
            if isinstance(node, Scan) and node.is_stream:
                rates[node.source] = max(rates[node.source], measurement.output_rate, 1)
        return rates

    @property
    def utilization(self) -> float:
        """The number of busy cores."""
        return sum(measurement.busy_fraction for measurement in self.measurements.values())

    @property
    def is_saturated(self) -> bool:
        """Whether the threads' mean busy fraction, or the busiest operator's, exceeds `_SATURATED_LOAD`."""
        bottleneck = max(measurement.busy_fraction for measurement in self.measurements.values())
        return max(self.utilization / self.thread_count, bottleneck) > _SATURATED_LOAD

    def is_significant(self, seconds: float) -> bool:
        """Return whether `seconds`, an operator's busy time per second, exceeds a tenth of `utilization`."""
        return seconds > self.utilization / 10

    def create_estimator(self, corrections: Mapping[str, Mapping[str, float]]) -> CardinalityEstimator:
        """Return an estimator over the latest rows that knows the measured output of filters and joins.

        `corrections` has cost factors by subplan fingerprint and then by engine, like `Profile.corrections`.
        """
        declared = {
            name: DeclaredStatistics(rows_per_second=density) for name, density in self.densities.items()
        }
        estimator = CardinalityEstimator(self.samples, declared, corrections)
        for node, rows in self.tables.items():
            estimator.set_table_contents(node, rows)
        event_time_speed = max(
            measurement.output_rate / estimator.estimate(fragment.root.node).row_count
            for fragment, measurement in self.measurements.items()
            if fragment.root.is_source
        )
        if not event_time_speed:
            return estimator
        for fragment, measurement in self.measurements.items():
            node = fragment.root.node
            while isinstance(node, Project | Rename):
                node = node.input
            if isinstance(node, Filter | Join) and measurement.is_representative and not node.is_table:
                estimator.set_observed_row_count(node, measurement.output_rate / event_time_speed)
        return estimator


class CandidatePlan(NamedTuple):
    """A plan that is predicted to be clearly better than the running one."""

    physical_plan: PhysicalPlan
    reason: str
    """The explanation that is logged if the run switches to the plan."""


class Reoptimizer:
    """Proposes better plans for one run.

    It keeps a measured cost factor for each subplan and engine, so that a plan which ran slower than
    estimated is not chosen again.
    """

    def __init__(self, search: PlanSearch) -> None:
        self._search = search
        self._cost_factors: dict[str, dict[str, float]] = defaultdict(dict)
        self._initial: RuntimeStatistics | None = None
        """The first measurement of the running plan."""
        self._last_searched: RuntimeStatistics | None = None
        self._has_pending_candidate = False
        self._saturated_poll_count = 0

    def should_search(self, observed: RuntimeStatistics) -> bool:
        """Return whether to call `propose_plans` for `observed`. This is cheap, unlike that search.

        It is true for a new plan, a candidate that awaits confirmation, drifted measurements, and every
        `_SATURATED_POLL_INTERVAL`-th saturated poll, unless the utilization is too low for a worthwhile
        saving. Call it once per poll: it counts saturated polls, and resets the baseline when the fragments
        change.
        """
        if not self._initial or self._initial.measurements.keys() != observed.measurements.keys():
            self._initial = observed
            self._last_searched = None
            self._has_pending_candidate = False
        if observed.utilization < _MIN_SAVED_CORES / (1 - _MAX_WORK_RATIO):
            self._has_pending_candidate = False
            return False
        if observed.is_saturated:
            self._saturated_poll_count += 1
            if self._saturated_poll_count % _SATURATED_POLL_INTERVAL == 0:
                return True
        return (
            not self._last_searched
            or self._has_pending_candidate
            or _has_drifted(self._last_searched, observed)
        )

    def propose_plans(self, observed: RuntimeStatistics) -> list[CandidatePlan]:
        """Return the plans that are clearly better than the running one, best first.

        The result is empty unless the previous call found a better plan too, so a burst causes no switch.
        Each call updates the cost factors, and makes `observed` the baseline for drift in `should_search`.
        """
        self._last_searched = observed
        search = self._calibrate_search(observed)
        estimator = observed.create_estimator(self._cost_factors)
        rate_factor = _BACKLOG_RATE_FACTOR if observed.is_saturated else 1
        rates = {name: rate * rate_factor for name, rate in observed.rates.items()}

        def rank_plans(candidates: Sequence[LogicalPlan], running: Sequence[Fragment]) -> list[PhysicalPlan]:
            return search.rank_plans(candidates, estimator, rates, is_rate_limited=True, running=running)

        logical_plan = observed.logical_plan
        fragments = observed.job_graph.fragments
        (current_plan,) = rank_plans([logical_plan], fragments)
        immediate_plans = rank_plans(
            [logical_plan], [fragment for fragment in fragments if has_state(fragment)]
        )
        # Without fixed windows, a query has no point in time at which its state can be dropped.
        unwindowed_edges = [
            edge for edge in observed.job_graph.output_edges.values() if not has_fixed_windows(edge.node)
        ]
        immovable_fragments = select_upstream_fragments(fragments, unwindowed_edges)
        deferred_plans = []
        if len(immovable_fragments) < len(fragments):
            deferred_plans = rank_plans(
                search.enumerate_join_orders(logical_plan, estimator), immovable_fragments
            )

        current_cost = _get_objective_cost(current_plan, observed)
        if observed.is_saturated:
            max_cost = current_cost * _MAX_LOAD_RATIO
        else:
            max_cost = min(current_cost * _MAX_WORK_RATIO, current_cost - _MIN_SAVED_CORES)
        scored_proposals = []
        for plans, penalty in ((immediate_plans, 1), (deferred_plans, _DEFERRED_SWITCH_PENALTY)):
            for plan in plans:
                cost = _get_objective_cost(plan, observed)
                if cost < max_cost:
                    reason = self._format_reason(observed, cost / current_cost)
                    scored_proposals.append((cost * penalty, CandidatePlan(plan, reason)))
        if not self._has_pending_candidate:
            self._has_pending_candidate = bool(scored_proposals)
            return []
        self._has_pending_candidate = False
        return [proposal for _, proposal in sorted(scored_proposals, key=lambda scored: scored[0])]

    def _calibrate_search(self, observed: RuntimeStatistics) -> PlanSearch:
        """Return a search whose unit costs are scaled by the median slowdown of the `observed` operators.

        The slowdown is measured time over estimated time, and at least 1. The rest of each operator's
        deviation from its estimate is stored in `_cost_factors`.
        """
        ((costed_plan, placement),) = self._search.rank_plans(
            [observed.logical_plan],
            observed.create_estimator({}),
            observed.rates,
            is_rate_limited=True,
            running=observed.job_graph.fragments,
        )
        measured_seconds = {
            fragment.root.node: measurement.busy_fraction
            for fragment, measurement in observed.measurements.items()
            if measurement.is_representative and measurement.busy_fraction
        }
        estimated_seconds = {
            fragment: seconds
            for fragment, seconds in costed_plan.build_fragments(placement).items()
            if seconds and fragment.root.node in measured_seconds
        }
        ratios = [
            measured_seconds[fragment.root.node] / seconds for fragment, seconds in estimated_seconds.items()
        ]
        slowdown = max(statistics.median_low(ratios or [1]), 1)
        for fragment, estimated in estimated_seconds.items():
            measured = measured_seconds[fragment.root.node]
            is_significant = observed.is_significant(max(estimated, measured))
            for node, engine, factor in _attribute_excess(
                costed_plan, fragment, measured / slowdown - estimated
            ):
                self._cost_factors[compute_fingerprint(node)][engine] = factor if is_significant else 1
        options = self._search.options
        unit_costs = {feature: cost * slowdown for feature, cost in options.profile.seconds.items()}
        profile = replace(options.profile, seconds=unit_costs)
        return replace(self._search, options=replace(options, profile=profile))

    def _format_reason(self, observed: RuntimeStatistics, cost_ratio: float) -> str:
        """Return the log message for a plan switch, which compares `observed` with the first measurement.

        `cost_ratio` is the new plan's predicted cost divided by the running plan's.
        """
        initial = self._initial or observed
        busiest = max(
            observed.measurements, key=lambda fragment: observed.measurements[fragment].busy_fraction
        )
        before = initial.measurements[busiest]
        after = observed.measurements[busiest]
        cause, objective = (
            ("It is falling behind", "time") if observed.is_saturated else ("Its work has changed", "work")
        )
        input_rate = sum(observed.rates.values())
        initial_rate = sum(initial.rates.values())
        return (
            f"{cause}: {busiest.name} is busy {after.busy_fraction:.0%} of the time"
            f" and emits {after.output_rate:,.0f} rows/s,"
            f" against {before.busy_fraction:.0%} and {before.output_rate:,.0f} at first."
            f" The input is at {input_rate:,.0f} rows/s, from {initial_rate:,.0f}."
            f" The new plan is predicted to need {cost_ratio:.0%} of the {objective}."
        )


class _CostFactor(NamedTuple):
    node: Node
    engine: EngineId
    factor: float


def _get_objective_cost(plan: PhysicalPlan, observed: RuntimeStatistics) -> float:
    """Return the load of `plan` if `observed` is saturated, else its utilization (inf if infeasible)."""
    cost = plan.cost
    if observed.is_saturated:
        return cost.load
    return cost.utilization if cost.feasible else math.inf


def _has_drifted(before: RuntimeStatistics, observed: RuntimeStatistics) -> bool:
    """Return whether `observed` differs from `before` in saturation, or by over `_DRIFT_RATIO` in a measure.

    The measures are the output rate and the busy fraction of each significant operator.
    """
    for fragment, current in observed.measurements.items():
        previous = before.measurements[fragment]
        if not observed.is_significant(max(current.busy_fraction, previous.busy_fraction)):
            continue
        for values in (
            (current.output_rate, previous.output_rate),
            (current.busy_fraction, previous.busy_fraction),
        ):
            if max(values) > _DRIFT_RATIO * min(values):
                return True
    return before.is_saturated != observed.is_saturated


def _attribute_excess(
    costed_plan: CostedPlan, fragment: Fragment, excess_seconds: float
) -> Iterator[_CostFactor]:
    """Yield factors on the per-row work of the stages of `fragment` that account for `excess_seconds`.

    `excess_seconds` is the fragment's measured busy time per second minus the estimate of `costed_plan`, and
    may be negative. If some stages call a Python UDF, it is attributed to those alone. Nothing is yielded if
    the stages have no per-row work.
    """
    row_work = {}
    for stage in fragment.stages:
        engine = costed_plan.get_evaluating_engine(fragment, stage)
        work = costed_plan.estimate_stage_work(stage, engine)
        row_work[stage.node, engine] = {name: units for name, units in work.items() if not is_overhead(name)}
    row_work = {key: work for key, work in row_work.items() if "db.expression.python" in work} or row_work
    row_seconds = sum(map(costed_plan.profile.price, row_work.values()))
    if not row_seconds:
        return
    # Inside a fragment, a join may have emitted fewer rows than estimated, as it would in any other plan.
    has_inner_join = any(isinstance(stage.node, Join) for stage in fragment.stages[:-1])
    factor = max(1 + excess_seconds / row_seconds, 1 if has_inner_join else _MIN_COST_FACTOR)
    for node, engine in row_work:
        yield _CostFactor(node, engine, factor)
