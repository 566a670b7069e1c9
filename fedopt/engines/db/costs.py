"""The work that DuckDB does for each type of node, in the units of a cost profile.

Each `estimate_*_work` function covers the node alone, and `estimate_statement_work` adds its input windows.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from fedopt.costs.cost import WorkUnits
from fedopt.costs.rates import StageRates
from fedopt.engines.db.stateful_sql import keeps_all_rows
from fedopt.engines.db.window_sql import combines_slices_with_frame, joins_by_slice
from fedopt.plan.aggregates import decompose_aggregate
from fedopt.plan.event_time import StateScope
from fedopt.plan.expressions import Call, Column, Expression, is_udf_call, walk_expression
from fedopt.plan.nodes import Aggregate, Filter, Join, Node, Over, Project, SessionWindow
from fedopt.plan.physical.stages import Edge, Stage

type NodeWorkEstimator = Callable[[Stage, Any, StageRates], WorkUnits]
"""Takes a stage, its node and its rates."""

_MAX_BATCH_MODE_REREADS = 0.5
"""In batch mode, a MIG sizes its calls so that it reads at most this fraction of rows a second time."""
_FRAMELESS_FUNCTIONS = ("row_number", "rank", "dense_rank", "lag", "lead")
_CHEAP_TEXT_FUNCTIONS = ("=", "<>", "in", "in literals")
_STREAMING_CALLS_RETAINED = 100
_BATCH_MODE_CALLS_RETAINED = 2
"""A frame without a start keeps every row, so it is costed as it stands after this many calls."""


def get_call_rate(rates: StageRates) -> float:
    """Return the statements per second: the lesser of the watermark rate and the total input row rate."""
    return min(
        rates.output.watermark_rate, sum(input_rates.row_rate for input_rates in rates.inputs.values())
    )


def estimate_statement_work(
    stage: Stage, rates: StageRates, estimate_node_work: NodeWorkEstimator
) -> WorkUnits:
    """Return the work per second of `stage` in DuckDB: calls, window assignment and its node.

    `estimate_node_work` costs the node itself. It is not called if `combines_slices_with_frame(stage)`, where
    a sliding frame replaces the aggregate.
    """
    call_rate = get_call_rate(rates)
    work: dict[str, float] = defaultdict(float)
    work["db.operator.call"] = call_rate
    for edge, input_rates in rates.inputs.items():
        if not edge.window:
            continue
        is_tumbling = edge.window.windows.is_tumbling
        work["db.operator.call"] += call_rate * (1 if is_tumbling else 3)
        read_rate = input_rates.row_rate * (1 + _estimate_rereads(edge, rates))
        if combines_slices_with_frame(stage):
            return {**work, "db.frame.value": max(read_rate, rates.output.row_rate) * len(stage.columns)}
        work["db.window.row"] += read_rate
        if not is_tumbling and not joins_by_slice(stage):
            work["db.hop.row"] += rates.get_expanded_rate(edge)
    return {**work, **estimate_node_work(stage, stage.node, rates)}


def estimate_filter_work(stage: Stage, node: Filter, rates: StageRates) -> WorkUnits:
    return _estimate_expression_work(rates.input_row_rate, node.conditions)


def estimate_project_work(stage: Stage, node: Project, rates: StageRates) -> WorkUnits:
    return _estimate_expression_work(rates.input_row_rate, node.computed.values())


def estimate_aggregate_work(stage: Stage, node: Aggregate, rates: StageRates) -> WorkUnits:
    row_rate = rates.input_row_rate
    group_rate = rates.output.row_rate
    holistic_count = sum(
        decompose_aggregate(call, lambda partial: partial) is None for call in node.computed.values()
    )
    return {
        "db.aggregate.call": get_call_rate(rates),
        "db.aggregate.value": row_rate * (len(node.keys) + len(node.computed)),
        "db.aggregate.holistic": row_rate * holistic_count,
        "db.aggregate.list": group_rate * holistic_count,
        "db.aggregate.group": group_rate * len(node.columns),
        "db.aggregate.group.text": group_rate * rates.count_text_units(node.keys),
        **_estimate_key_work(node.keys, rates),
    }


def estimate_over_work(stage: Stage, node: Over, rates: StageRates) -> WorkUnits:
    """Return the work per second of `node`: a top-N selection if it has a rank limit, or else a sort and
    frames.

    A time-ordered stage is always costed as a sort.
    """
    if node.rank_limit is not None and stage.state_scope is not StateScope.TIME_ORDERED:
        return {
            "db.sort.call": get_call_rate(rates),
            "db.top.value": rates.input_row_rate * len(stage.columns),
            "db.aggregate.list": rates.output.row_rate,
        }
    frame_count = sum(call.function not in _FRAMELESS_FUNCTIONS for call in node.computed.values())
    return {**estimate_sort_work(stage, node, rates), "db.sort.frame": rates.input_row_rate * frame_count}


def estimate_sort_work(stage: Stage, node: Node, rates: StageRates) -> WorkUnits:
    """Return the work of a node for which DuckDB sorts each key's rows by time."""
    # A session takes two sorts, and as many again to find the rows to keep.
    sort_count = 4 if isinstance(node, SessionWindow) else 1
    row_rate = rates.input_row_rate
    call_rate = get_call_rate(rates)
    return {
        "db.sort.call": (sort_count + 1) * call_rate,
        "db.sort.row": sort_count * (row_rate + _estimate_retained_rows(stage, rates) * call_rate),
        "db.sort.value": row_rate * len(stage.columns),
        "db.sort.text": sort_count * row_rate * rates.count_text_units(stage.edges[0].columns),
    }


def estimate_join_work(stage: Stage, node: Join, rates: StageRates) -> WorkUnits:
    """Return the work per second of `node`: a hash join, or pairwise comparisons if time-ordered."""
    left, right = stage.edges
    call_rate = get_call_rate(rates)
    probe_rate = rates.get_expanded_rate(left)
    build_rate = rates.get_expanded_rate(right)
    if stage.state_scope is StateScope.TIME_ORDERED:
        return {
            "db.join.call": call_rate,
            "db.join.build": build_rate * len(right.columns),
            "db.join.value": rates.output.row_rate * len(stage.columns),
            # A call compares each left row with all the right rows that it has of that key.
            "db.join.pair": rates.match_rate + probe_rate * build_rate / call_rate / rates.key_count,
        }
    if len(stage.stream_edges) == 1:  # The table is hashed again in each call.
        build_rate = rates.key_count * call_rate
    if joins_by_slice(stage):
        windows_per_row = probe_rate / rates.inputs[left].row_rate
        probe_rate /= windows_per_row
        build_rate *= windows_per_row
    return {
        "db.join.call": call_rate,
        "db.join.build": build_rate * len(right.columns),
        "db.join.probe": probe_rate * max(len(node.keys), 1),
        "db.join.value": rates.output.row_rate * len(stage.columns),
        **_estimate_expression_work(rates.match_rate, node.conditions),
        **_estimate_key_work([key for key, _ in node.keys], rates),
    }


def estimate_generic_work(stage: Stage, node: Node, rates: StageRates) -> WorkUnits:
    """Return the work of a node that has no cost features of its own."""
    return {
        "db.other.call": get_call_rate(rates),
        "db.other.value": rates.input_row_rate * len(stage.columns),
    }


def _estimate_expression_work(row_rate: float, expressions: Iterable[Expression]) -> WorkUnits:
    """Return the work of evaluating `expressions` on `row_rate` rows per second.

    Each call counts as one unit, plus one if it processes text or is a UDF. Only calibrating a query can tell
    what a particular function costs.
    """
    calls = [
        call for expression in expressions for call in walk_expression(expression) if isinstance(call, Call)
    ]
    return {
        "db.expression.value": row_rate * len(calls),
        "db.expression.text": row_rate * sum(map(_processes_text, calls)),
        "db.expression.python": row_rate * sum(map(is_udf_call, calls)),
    }


def _processes_text(call: Call) -> bool:
    """Return whether `call` takes or returns text, and is not an equality or `IN` test."""
    has_text = any(expression.type.is_text for expression in (call, *call.arguments))
    return has_text and call.name not in _CHEAP_TEXT_FUNCTIONS


def _estimate_key_work(keys: Iterable[Column], rates: StageRates) -> WorkUnits:
    """Return the additional work per second of a hash table on `keys`: for text keys and for cache misses."""
    row_rate = rates.input_row_rate
    text_key_count = sum(key.type.name == "VARCHAR" for key in keys)
    return {"db.key.text": row_rate * text_key_count, "db.key.miss": row_rate * rates.cache_miss_ratio}


def _estimate_retained_rows(stage: Stage, rates: StageRates) -> float:
    """Return how many rows of earlier calls each call processes again."""
    if stage.state_scope is not StateScope.TIME_ORDERED:
        return 0
    if not keeps_all_rows(stage.node):
        return rates.key_count
    call_count = _STREAMING_CALLS_RETAINED if rates.is_rate_limited else _BATCH_MODE_CALLS_RETAINED
    return call_count * (rates.input_row_rate / get_call_rate(rates))


def _estimate_rereads(edge: Edge, rates: StageRates) -> float:
    """Return the mean number of additional statement calls that read each row of the windowed `edge`.

    A row is read again if its overlapping windows close in different calls. Unless `rates.is_rate_limited`,
    the result is at most `_MAX_BATCH_MODE_REREADS`.
    """
    assert edge.window
    windows = edge.window.windows
    rereads = (
        max(windows.size - windows.slide, 0) * get_call_rate(rates) / rates.inputs[edge].event_time_speed
    )
    return rereads if rates.is_rate_limited else min(rereads, _MAX_BATCH_MODE_REREADS)
