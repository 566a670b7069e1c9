"""The work of the routines that several SPE operators share, in the units of a cost profile."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import pyarrow as pa

from fedopt.costs.cost import WorkUnits
from fedopt.costs.rates import StageRates
from fedopt.engines.spe.window_assigner import LARGE_WINDOW_ROWS
from fedopt.plan.expressions import Call, Column, Expression, walk_expression
from fedopt.plan.physical.stages import Edge, Stage
from fedopt.plan.types import BOOLEAN

_EXPENSIVE_FUNCTIONS = ("%", "//", "coalesce", "case", "sqrt")
_TEXT_CARRY_FACTOR = 6
"""Carrying a text to the next evaluation costs as much as carrying this many fixed-width values."""


def estimate_expression_work(
    row_rate: float, batch_rate: float, expressions: Iterable[Expression]
) -> WorkUnits:
    """Return the work of evaluating `expressions` on `row_rate` rows in `batch_rate` batches per second."""
    work: dict[str, float] = defaultdict(float)
    for expression in expressions:
        for call in walk_expression(expression):
            if not isinstance(call, Call):
                continue
            work["spe.expression.call"] += batch_rate
            # Access to a struct's field copies nothing.
            if not any(pa.types.is_struct(argument.type.arrow) for argument in call.arguments):
                work[_get_value_feature(call)] += row_rate * max(len(call.arguments) - 1, 1)
    return work


def _get_value_feature(call: Call) -> str:
    """Return the per-value cost feature of `call`: for a predicate, an expensive function or any other."""
    if call.type == BOOLEAN:
        return "spe.test.value"
    return "spe.hard.value" if call.name in _EXPENSIVE_FUNCTIONS else "spe.expression.value"


def estimate_key_work(row_rate: float, keys: Sequence[Column], rates: StageRates) -> WorkUnits:
    """Return the work of looking up `keys` in a key table for `row_rate` rows per second."""
    text_key_count = sum(key.type.is_text for key in keys)
    new_key_rate = rates.new_key_rate if row_rate else 0
    return {
        "spe.key.value": row_rate * len(keys),
        "spe.key.text": row_rate * text_key_count,
        "spe.key.new": new_key_rate * (len(keys) + 2 * rates.count_text_units(keys)),
        "spe.key.miss": row_rate * rates.cache_miss_ratio,
        "spe.key.text.miss": row_rate * rates.cache_miss_ratio * text_key_count,
    }


def estimate_window_assignment_work(stage: Stage, rates: StageRates) -> defaultdict[str, float]:
    """Return the work of buffering the inputs of `stage` and repeating their rows for each window."""
    work: defaultdict[str, float] = defaultdict(float)
    for edge, input_rates in rates.inputs.items():
        if edge.window or len(rates.inputs) > 1:
            work["spe.window.call"] += rates.output.watermark_rate
            work["spe.window.value"] += input_rates.row_rate * len(edge.column_mapping)
        if edge.window and not has_large_windows(edge, rates):
            expanded_rate = rates.get_expanded_rate(edge)
            work["spe.expand.batch"] += rates.output.batch_rate
            work["spe.expand.value"] += expanded_rate * len(edge.columns)
            work["spe.copy.text"] += expanded_rate * rates.count_text_units(edge.columns)
    return work


def estimate_input_batch_rate(rates: StageRates) -> float:
    """Return the batches per second after window assignment, which makes each large window one batch."""
    return sum(
        _get_window_rate(edge, rates) if has_large_windows(edge, rates) else input_rates.batch_rate
        for edge, input_rates in rates.inputs.items()
    )


def has_large_windows(edge: Edge, rates: StageRates) -> bool:
    """Return whether `edge` has windows with a mean of at least `LARGE_WINDOW_ROWS` rows.

    Each of those windows is evaluated as one batch, without a copy.
    """
    if edge.window is None:
        return False
    return rates.get_expanded_rate(edge) >= LARGE_WINDOW_ROWS * _get_window_rate(edge, rates)


def _get_window_rate(edge: Edge, rates: StageRates) -> float:
    """Return how many windows of `edge` close per second."""
    assert edge.window
    return rates.inputs[edge].event_time_speed / edge.window.windows.slide


def estimate_time_ordered_work(
    stage: Stage, rates: StageRates, keys: Sequence[Column], *, sorts_by_key: bool, state_count: int = 0
) -> dict[str, float]:
    """Return the common work per second of an operator that processes each key's rows by event time.

    `keys` are the partition or join keys that it hashes. `sorts_by_key` says whether it groups its rows by
    key and retains some for the next evaluation. `state_count` is the number of accumulator values that it
    updates for each row.
    """
    row_rate = rates.input_row_rate
    call_rate = rates.output.watermark_rate
    result_values = max(rates.output.row_rate, rates.match_rate) * len(stage.columns)
    work = {
        "spe.history.batch": sum(input_rates.batch_rate for input_rates in rates.inputs.values()),
        "spe.history.call": call_rate * len(stage.edges),
        "spe.history.row": row_rate,
        "spe.history.frames.call": call_rate * state_count,
        "spe.history.value": row_rate * state_count + result_values,
        "spe.copy.text": rates.output.row_rate * rates.count_text_units(stage.columns),
        **estimate_key_work(row_rate, keys, rates),
    }
    if sorts_by_key:
        work["spe.history.miss"] = row_rate * rates.cache_miss_ratio
        work["spe.history.sort"] = row_rate + call_rate * rates.key_count
        work["spe.history.carry"] = sum(
            input_rates.row_rate
            * (len(edge.column_mapping) + _TEXT_CARRY_FACTOR * rates.count_text_units(edge.column_mapping))
            for edge, input_rates in rates.inputs.items()
        )
    return work


def estimate_incremental_work(stage: Stage, rates: StageRates, multiset_count: int = 1) -> dict[str, float]:
    """Return the work of an incremental operator that adds each input row to `multiset_count` multisets."""
    update_rate = rates.input_row_rate * multiset_count
    has_retractions = any(edge.node.emits_retractions for edge in stage.edges)
    return {
        "spe.revise.call": rates.output.watermark_rate * (len(stage.edges) * (multiset_count + 1) + 1),
        "spe.revise.row": update_rate,
        "spe.revise.retractable": update_rate if has_retractions else 0,
        "spe.revise.miss": (update_rate + rates.output.row_rate) * rates.cache_miss_ratio,
        "spe.revise.result": rates.output.row_rate * len(stage.columns),
        "spe.copy.text": rates.output.row_rate * rates.count_text_units(stage.columns),
        **estimate_key_work(rates.input_row_rate, stage.partition_keys.result, rates),
    }
