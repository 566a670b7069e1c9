"""EXPLAIN ANALYZE: runs a plan to measure its operators."""

from collections.abc import Mapping
from dataclasses import replace

from fedopt.explain.explanation import Explanation
from fedopt.optimizer.plan_search import PhysicalPlan
from fedopt.optimizer.statistics.declared import parse_positive
from fedopt.plan.nodes import LogicalPlan
from fedopt.runtime.backend import BackendFactory
from fedopt.runtime.dataflow import Dataflow
from fedopt.runtime.metrics.analyze import measure_queries

DEFAULT_ANALYZE_SECONDS = 10


def analyze_plan(
    plan: PhysicalPlan,
    queries: Mapping[str, LogicalPlan],
    dataflow: Dataflow,
    seconds: float | None,
    *,
    profile_name: str,
    create_backend: BackendFactory | None = None,
) -> Explanation:
    """Run `dataflow`, which executes `plan`, and return the explanation with measured statistics.

    Each unbounded input is costed at its measured rate. The input ends after `seconds`. If that is None, a
    rate-limited plan runs for `DEFAULT_ANALYZE_SECONDS`, and any other plan has no time limit.

    `queries` are the logical plans in `plan`, by query name. `profile_name` labels the cost profile in the
    explanation. `create_backend` is for a run on sites.
    """
    costed_plan, placement = plan
    if seconds is not None:
        seconds = parse_positive("seconds", seconds)
    elif costed_plan.is_rate_limited:
        seconds = DEFAULT_ANALYZE_SECONDS
    stats = measure_queries(queries, dataflow.with_config(time_limit_seconds=seconds), create_backend)
    rates = dict(costed_plan.rates)
    for name, source in dataflow.sources.items():
        if source.is_unbounded and stats.inputs[name].rows:
            rates[name] = stats.inputs[name].rows / stats.seconds
    return Explanation(
        replace(costed_plan, rates=rates), placement, stats, costed_plan.rates, profile_name=profile_name
    )
