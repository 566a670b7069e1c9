"""Decomposes aggregates into the partial aggregates for which the SPE has accumulators.

An aggregate is supported only if the SPE computes it exactly as DuckDB does. This module loads no kernel.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from fedopt.engines.spe.expressions import compile_expression
from fedopt.plan.aggregates import NULL_SKIPPING_AGGREGATES, decompose_aggregate
from fedopt.plan.expressions import Call, Column, Expression, make_function_call
from fedopt.plan.nodes import Aggregate, Over, SessionWindow, Window, WindowFrame

MAX_WINDOW_TOP_N = 256
"""The largest N of a top-N per window. Beyond it, a sort beats keeping each group's best rows in order."""

FRAME_AGGREGATES = (*NULL_SKIPPING_AGGREGATES, "count_star")
"""The aggregates that the SPE can compute over a window frame."""


class AggregateDecomposition(NamedTuple):
    """Aggregates rewritten as expressions over partial aggregates."""

    partial_aggregates: dict[Call, Column]
    """Each partial aggregate that needs an accumulator, with the column that holds its value."""
    results: dict[Column, Expression]
    """Each original aggregate, as an expression over those columns."""


@functools.lru_cache(256)
def split_aggregates(node: Aggregate | SessionWindow) -> AggregateDecomposition | None:
    """Decompose the aggregates of `node`. Return None if the SPE cannot compute one of them."""
    aggregates = node.computed or {}
    if node.is_incremental:
        is_supported = functools.partial(
            _has_incremental_accumulator, has_retractions=node.input.emits_retractions
        )
        return _decompose_all(aggregates, is_supported)
    decomposition = _decompose_all(aggregates, _has_accumulator)
    if decomposition and isinstance(node.input, Window):
        # The bounds that an edge's window adds are not among the columns that the operator receives.
        bounds = set(node.input.bounds)
        if any(bounds.intersection(call.arguments) for call in decomposition.partial_aggregates):
            return None
    return decomposition


def split_frames(node: Over) -> dict[WindowFrame, AggregateDecomposition | None]:
    """Return the decomposition of the aggregate window functions of `node` for each frame.

    A frame maps to None if the SPE cannot compute one of its aggregates.
    """
    aggregates_by_frame: dict[WindowFrame, dict[Column, Expression]] = defaultdict(dict)
    for column, call in node.computed.items():
        if call.frame and call.function in FRAME_AGGREGATES:
            aggregates_by_frame[call.frame][column] = make_function_call(call.function, *call.arguments)
    return {
        frame: _decompose_all(aggregates, _has_accumulator)
        for frame, aggregates in aggregates_by_frame.items()
    }


def _decompose_all(
    aggregates: Mapping[Column, Expression], is_supported: Callable[[Call], bool]
) -> AggregateDecomposition | None:
    """Rewrite `aggregates` as expressions over shared partial aggregates.

    Return None if an aggregate has no decomposition that the SPE can evaluate in the aggregate's type, or if
    `is_supported` rejects a partial aggregate.
    """
    partial_aggregates: dict[Call, Column] = {}
    results = {}

    def get_partial_column(call: Expression) -> Expression:
        """Return the column of the partial aggregate `call`, adding it on first use."""
        assert isinstance(call, Call)
        return partial_aggregates.setdefault(call, Column(call.name, call.type))

    for column, aggregate in aggregates.items():
        is_distinct = isinstance(aggregate, Call) and aggregate.name == "count_distinct"
        result = (
            get_partial_column(aggregate)
            if is_distinct
            else decompose_aggregate(aggregate, get_partial_column)
        )
        if result is None or result.type != column.type or not compile_expression(result):
            return None
        results[column] = result
    return (
        AggregateDecomposition(partial_aggregates, results)
        if all(map(is_supported, partial_aggregates))
        else None
    )


def _has_incremental_accumulator(call: Call, *, has_retractions: bool) -> bool:
    """Return whether `GroupAggregate` has an accumulator for the partial aggregate `call`.

    `has_retractions` says whether the input retracts rows, which excludes `var_pop`.
    """
    match call:
        case Call(name="count_distinct", arguments=(Column() as operand,)):
            return operand.type.is_key
        case Call(name="min" | "max", arguments=(Column() as operand,)) if operand.type.is_text:
            return operand.type == call.type
    return _has_accumulator(call) and not (has_retractions and call.name == "var_pop")


def _has_accumulator(call: Call) -> bool:
    """Return whether `create_accumulator` supports the partial aggregate `call` and its argument types."""
    if not all(isinstance(argument, Column) for argument in call.arguments):
        return False
    if call.name in ("count_star", "total", "pooled_variance"):
        return True
    operand_type = call.arguments[0].type
    if call.name in ("min", "max", "bool_and", "bool_or"):
        return operand_type == call.type and operand_type.has_int64_sort_key
    if call.name == "count":
        return not operand_type.name.startswith(("UNION", '"NULL"'))
    if call.name == "var_pop":
        return operand_type.is_integer or operand_type.is_float
    return call.name == "sum"
