"""The other placements of a plan: the next best ones, and those that are best at other input rates."""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fedopt.costs.cost import Cost
from fedopt.engines.registry import get_engine, list_engines
from fedopt.optimizer.placement.costed_plan import CostedPlan
from fedopt.optimizer.placement.engine_placement import Placement
from fedopt.plan.physical.fragments import EngineId

_MAX_ALTERNATIVES = 4
_SAMPLED_RATE_COUNT = 48
_CROSSOVER_PRECISION = 1.005


class AlternativePlan(NamedTuple):
    """A placement, by its `label`, with its cost and its maximum throughput in rows per second."""

    label: str
    cost: Cost
    max_rate: float


class Crossover(NamedTuple):
    """The input rate from which the placement with `label` is the best."""

    rate: float
    label: str


@dataclass(frozen=True)
class LoadCurves:
    """The load of several placements as a function of the total input rate."""

    rates: list[float]
    loads: dict[str, list[float]]
    """The load at each of `rates`, by the label of a placement. The chosen placement comes first."""
    initial_best: str
    """The label of the best placement at the lowest rate."""
    crossovers: list[Crossover]


def describe_difference(plan: CostedPlan, placement: Placement, chosen: Placement) -> str:
    """Return a label that lists the stages of `plan` whose engine in `placement` differs from `chosen`.

    An example is "join in DuckDB". The label of `chosen` itself is "this plan".
    """
    if placement == chosen:
        return "this plan"
    moved_names: dict[EngineId, list[str]] = defaultdict(list)
    for stage, engine, chosen_engine in zip(plan.stages, placement.engines, chosen.engines, strict=True):
        if engine is not chosen_engine:
            moved_names[engine].append(stage.name)
    moves = [
        f"{', '.join(names)} in {get_engine(engine).sentence_label}" for engine, names in moved_names.items()
    ]
    return "; ".join(moves) or "different sharing of stages"


def list_alternatives(plan: CostedPlan, chosen: Placement) -> list[AlternativePlan]:
    """Return the `chosen` placement of `plan`, then up to `_MAX_ALTERNATIVES` others, best first."""
    others = (placement for placement in plan.problem.enumerate_by_rank() if placement != chosen)
    return [
        AlternativePlan(
            describe_difference(plan, placement, chosen),
            plan.problem.compute_cost(placement),
            plan.estimate_max_rate(placement),
        )
        for placement in (chosen, *itertools.islice(others, _MAX_ALTERNATIVES))
    ]


def compute_load_curves(plan: CostedPlan, chosen: Placement) -> LoadCurves | None:
    """Return the predicted load of several placements of `plan` at geometrically spaced input rates.

    There is a curve for `chosen`, for each placement that is best at some rate, and for each single engine.
    The rates extend from far below the maximum throughput of `chosen` to above it. Return None if that
    throughput is infinite.
    """
    plan = replace(plan, is_rate_limited=True)
    max_rate = plan.estimate_max_rate(chosen)
    if not math.isfinite(max_rate):
        return None
    planned_rate = sum(plan.rates.values())
    highest_rate = max(max_rate * 4, planned_rate * 2)
    lowest_rate = max(min(max_rate / 1_000, planned_rate / 2), highest_rate / 1e9)
    rates = np.geomspace(lowest_rate, highest_rate, _SAMPLED_RATE_COUNT).tolist()
    problems = [plan.scale_rates(rate / planned_rate).problem for rate in rates]
    best_placements = [problem.find_best({}) for problem in problems]

    crossovers = []
    samples = zip(rates, best_placements, strict=True)
    for (low_rate, before), (high_rate, after) in itertools.pairwise(samples):
        if before != after:
            rate = _find_crossover_rate(plan, before, low_rate, high_rate)
            crossovers.append(Crossover(rate, describe_difference(plan, after, chosen)))
    single_engine_placements = [
        plan.problem.find_best(plan.resolve_pins(engine.id)) for engine in list_engines()
    ]
    loads = {}
    for placement in dict.fromkeys([chosen, *best_placements, *single_engine_placements]):
        loads[describe_difference(plan, placement, chosen)] = [
            problem.compute_cost(placement).load for problem in problems
        ]
    return LoadCurves(rates, loads, describe_difference(plan, best_placements[0], chosen), crossovers)


def _find_crossover_rate(plan: CostedPlan, placement: Placement, low_rate: float, high_rate: float) -> float:
    """Return the total rows per second at which `placement` stops being the best for `plan`.

    `placement` must be the best at `low_rate` and not at `high_rate`. The bisection is geometric, to within a
    factor of `_CROSSOVER_PRECISION`.
    """
    planned_rate = sum(plan.rates.values())
    while high_rate > _CROSSOVER_PRECISION * low_rate:
        middle_rate = math.sqrt(low_rate * high_rate)
        if plan.scale_rates(middle_rate / planned_rate).problem.find_best({}) == placement:
            low_rate = middle_rate
        else:
            high_rate = middle_rate
    return high_rate
