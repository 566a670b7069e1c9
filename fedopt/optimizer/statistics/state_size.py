"""Estimates the peak size of an operator's state, by giving its spec the sizes of its rows."""

from collections.abc import Iterable

from fedopt.costs.state_sizes import InputSize, StageSize
from fedopt.engines.registry import get_spec
from fedopt.optimizer.placement.costed_plan import CostedPlan
from fedopt.optimizer.statistics.cardinality import CardinalityEstimator
from fedopt.plan.expressions import Column
from fedopt.plan.physical.fragments import Fragment
from fedopt.plan.physical.stages import Edge

_FIXED_VALUE_BYTES = 8


def estimate_state_bytes(plan: CostedPlan, fragment: Fragment) -> float:
    """Return the estimated peak bytes of the state of `fragment`, which must be a fragment of `plan`."""
    estimator = plan.estimator
    sizes = {}
    for stage in fragment.stages:
        sizes[stage] = StageSize(
            rates=plan.stage_rates[stage],
            row_bytes=_estimate_row_bytes(stage.columns, estimator),
            window_row_count=estimator.estimate_rows_per_window(stage.node),
            inputs={edge: _estimate_input_size(edge, estimator) for edge in stage.edges},
        )
    return get_spec(fragment).estimate_state(fragment, sizes)


def _estimate_input_size(edge: Edge, estimator: CardinalityEstimator) -> InputSize:
    """Return the row size, and the rows per second of event time, per window and in total, on `edge`."""
    row_rate = estimator.estimate(edge.carried_node).row_count
    event_seconds = 1.0  # A table counts as one second.
    if not edge.carried_node.is_table:
        event_seconds = estimator.estimate_window_seconds(edge.producer.node, whole_input=True)
    return InputSize(
        row_bytes=_estimate_row_bytes(edge.column_mapping.values(), estimator),
        rows_per_event_second=row_rate,
        total_row_count=row_rate * event_seconds,
        window_row_count=estimator.estimate_rows_per_window(edge.node),
    )


def _estimate_row_bytes(columns: Iterable[Column], estimator: CardinalityEstimator) -> float:
    """Return the stored size of a row of `columns`: `_FIXED_VALUE_BYTES` each, plus variable-width data."""
    return sum(_FIXED_VALUE_BYTES + sum(estimator.get_variable_widths(column)) for column in columns)
