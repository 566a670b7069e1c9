"""Recommends changes for a plan that falls behind. A recommended option is checked with the cost model."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from fedopt.costs.cost import is_overhead
from fedopt.explain.alternatives import describe_difference
from fedopt.explain.formatting import format_quantity
from fedopt.explain.model import PlacedOperator, PlanDescription
from fedopt.optimizer.placement.costed_plan import CostedPlan
from fedopt.optimizer.placement.engine_placement import Placement

_MAX_ESTIMATION_ERROR = 3
"""The factor between predicted and measured CPU time above which an operator needs calibration."""
_MIN_SIGNIFICANT_SECONDS = 0.05
_MAX_OPTION_VALUE = 1 << 20
_OVERLAP_COST_PREFIXES = ("db.hop", "db.frame", "spe.expand", "spe.slide")
_HINTS_BY_COST_PREFIXES = {
    ("read.csv", "read.json"): "parses text. Parquet or Arrow input is several times cheaper",
    ("read.dict",): "converts dicts. Yield record batches instead",
    ("db.expression.python",): "calls a Python UDF. Vectorize it over Arrow arrays, or write it as a macro",
    ("db.revise",): (
        "re-evaluates old rows. Add a window, or use a function that the SPE computes incrementally"
    ),
    _OVERLAP_COST_PREFIXES: "repeats work for overlapping windows. Increase the slide",
    ("spe.key.text", "db.key.text"): "hashes text keys. Integer keys are cheaper",
}


def recommend_changes(plan: CostedPlan, placement: Placement, description: PlanDescription) -> list[str]:
    """Return sentences of advice if `description` is blocked, overloaded or misestimated, or else [].

    An overloaded plan gets option changes, which are verified by optimizing `plan` again, and ways to reduce
    its work. A misestimated operator gets the advice to calibrate.
    """
    if description.is_blocked:
        return [
            "The run waited without using a core, which the cost model does not count."
            " A Python UDF that blocks may be the cause."
        ]
    operators = description.operators
    total_seconds = sum(operator.measured.seconds for operator in operators if operator.measured)
    misestimated_names = [
        operator.name for operator in operators if _is_misestimated(operator, total_seconds)
    ]
    recommendations: list[str] = []
    if description.is_overloaded:
        if not misestimated_names:  # An inaccurate model cannot tell which options would keep up.
            recommendations += _recommend_options(plan, placement, description)
        recommendations += _recommend_less_work(plan, description)
    if misestimated_names:
        recommendations.append(
            f"The prediction for {', '.join(misestimated_names)} is far off."
            " `fedopt calibrate` with this query corrects it."
        )
    return recommendations


def _is_misestimated(operator: PlacedOperator, total_seconds: float) -> bool:
    """Return whether the predicted and measured CPU seconds of `operator` differ significantly.

    They must differ by more than a factor of `_MAX_ESTIMATION_ERROR`, and the larger must exceed both
    `_MIN_SIGNIFICANT_SECONDS` and a fifth of `total_seconds`, the measured time of all operators.
    """
    if not (operator.predicted and operator.measured and operator.cost):
        return False
    smaller, larger = sorted((operator.predicted.seconds, operator.measured.seconds))
    is_significant = larger > max(total_seconds / 5, _MIN_SIGNIFICANT_SECONDS)
    return is_significant and larger > _MAX_ESTIMATION_ERROR * smaller


def _recommend_options(plan: CostedPlan, placement: Placement, description: PlanDescription) -> Iterator[str]:
    """Yield a sentence for each of `latency`, `batch_rows` and `workers` whose increase suffices.

    An increase suffices if the best placement of `plan` then keeps up, and the least of several factors is
    reported. If the best placement already keeps up, yield only the advice to use it instead of `placement`.
    """
    # After a run, other placements are assumed to be misestimated by the same factor as this one.
    max_load = description.cost.load / (description.measured_cost or description.cost).load
    config = plan.config

    def can_keep_up(**changes: Any) -> bool:
        """Return whether the best placement has at most `max_load` with `changes` to the plan's config."""
        problem = replace(plan, config=replace(config, **changes)).problem
        return problem.compute_cost(problem.find_best({})).load <= max_load

    if can_keep_up():
        difference = describe_difference(plan, plan.problem.find_best({}), placement)
        yield f"Leave the placement to the optimizer: it keeps up with {difference}."
        return
    for option, value, factors in (
        ("latency", config.latency, (2, 5, 10, 100)),
        ("batch_rows", config.batch_rows, (4, 16, 64, 256, 4_096, 65_536)),
        ("workers", config.workers, (2, 4, 8, 16)),
    ):
        for factor in factors:
            new_value = value * factor
            if new_value <= _MAX_OPTION_VALUE and can_keep_up(**{option: new_value}):
                yield f"Raise {option} from {value:g} to {new_value:.10g}, and a plan keeps up."
                break


def _recommend_less_work(plan: CostedPlan, description: PlanDescription) -> Iterator[str]:
    """Yield sentences on the saturated links, the busiest operator's work, and the sustainable rate.

    A hint is given for each kind of work that exceeds a third of that operator's cost.
    """
    for link in description.links:
        if link.utilization > 1:
            yield (
                f"The link from {link.origin} to {link.target} needs {link.utilization:.3g} times its"
                " bandwidth."
            )
    busiest = max((operator for operator in description.operators if operator.cost), key=_get_time_per_thread)
    feature_costs = {
        feature: plan.profile.price({feature: units})
        for feature, units in busiest.work.items()
        if not is_overhead(feature)
    }
    # In a run, the work per row may have been far more than predicted, so the overhead does not count.
    total_cost = sum(feature_costs.values()) if busiest.measured else busiest.cost
    for prefixes, hint in _HINTS_BY_COST_PREFIXES.items():
        matching_cost = sum(cost for feature, cost in feature_costs.items() if feature.startswith(prefixes))
        if matching_cost > total_cost / 3:
            yield f"{busiest.name} {hint}."
    max_rate = description.max_rate
    if description.measured_cost:
        max_rate = sum(description.rates.values()) / description.measured_cost.load
    filter_advice = f", or filter it before {busiest.name}" if busiest.inputs else ""
    yield f"Keep the input below {format_quantity(max_rate)} rows/s{filter_advice}."


def _get_time_per_thread(operator: PlacedOperator) -> float:
    """Return the measured CPU seconds per thread of `operator`, or else its predicted utilization."""
    return operator.measured.seconds / operator.width if operator.measured else operator.utilization
