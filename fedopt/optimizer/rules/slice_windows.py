"""Rules that process each row once, however many windows contain it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from fedopt.engines.base import Engine
from fedopt.plan.aggregates import build_merge_aggregate, decompose_aggregate
from fedopt.plan.event_time import StateScope, WindowSpec
from fedopt.plan.expressions import (
    Call,
    Column,
    Expression,
    collect_columns,
    is_volatile,
    make_function_call,
    to_sql,
)
from fedopt.plan.nodes import (
    Aggregate,
    Filter,
    Join,
    Node,
    Project,
    SessionWindow,
    Window,
    WindowBounds,
    ZonedWindow,
    add_projection,
)


class TwoPhaseAggregate(NamedTuple):
    """An aggregate as two steps."""

    partial: Node
    """The aggregate of any subset of the rows."""
    final: Node
    """The subplan over `partial` that merges the subsets' results, and has the original columns."""


class _Decomposition(NamedTuple):
    """The columns that each step of a two-phase aggregate computes."""

    partial_aggregates: dict[Column, Expression]
    merge_aggregates: dict[Column, Expression]
    results: dict[Column, Expression]
    """The original columns, as scalar expressions over `merge_aggregates`."""


def pull_up_window(node: Node) -> Node:
    """Move a window above a projection, filter or lookup join that does not reference its bounds.

    Before                                After
      Project: doubled := v * 2             Window: hop
        Window: hop                           Project: doubled := v * 2
          Scan                                  Scan
    """
    window = node.input if node.inputs else None
    # If the windows have gaps, the work would be done on rows that lie in no window, and could fail on them.
    if not (
        isinstance(window, SessionWindow) or (isinstance(window, Window | ZonedWindow) and window.has_no_gaps)
    ):
        return node
    bounds = set(window.bounds)
    if isinstance(node, Project):
        below_window = {
            column: value
            for column, value in node.computed.items()
            if bounds.isdisjoint(collect_columns(value)) and not is_volatile(value)
        }
        above_window = {
            column: value for column, value in node.computed.items() if column not in below_window
        }
        return add_projection(window.with_inputs(add_projection(window.input, below_window)), above_window)
    if isinstance(window, SessionWindow):  # Dropping rows first would change the sessions.
        return node
    if isinstance(node, Filter) or (isinstance(node, Join) and node.is_lookup):
        is_deterministic = not any(map(is_volatile, node.conditions))
        if is_deterministic and bounds.isdisjoint(node.referenced_columns):
            return window.with_inputs(node.with_input(0, window.input))
    return node


def split_distinct_aggregate(node: Node) -> Node:
    """Compute a window's `count(DISTINCT x)` by grouping on x first, which retains no rows and can be sliced.

    Before                                      After
      Aggregate: count(DISTINCT x), sum(y)        Aggregate: count(x), sum("sum(y)")
        Window                                      Aggregate: keys=(x) sum(y)
                                                      Window
    """
    if not isinstance(node, Aggregate) or node.state_scope is not StateScope.WINDOW:
        return node
    window = node.input
    distinct_counts = {
        column: call
        for column, call in node.computed.items()
        if isinstance(call, Call) and call.name == "count_distinct"
    }
    operands = {call.arguments[0] for call in distinct_counts.values()}
    if len(operands) != 1 or not isinstance(window, Window | ZonedWindow):
        return node
    (operand,) = operands
    if not isinstance(operand, Column) or not operand.type.is_key or operand in (*node.keys, *window.bounds):
        return node
    other_calls = {column: call for column, call in node.computed.items() if column not in distinct_counts}
    decomposition = _decompose_aggregates(other_calls)
    if decomposition is None:
        return node
    distinct_values = Aggregate((window,), (*node.keys, operand), decomposition.partial_aggregates)
    final_calls = decomposition.merge_aggregates | dict.fromkeys(
        distinct_counts, make_function_call("count", operand)
    )
    return add_projection(Aggregate((distinct_values,), node.keys, final_calls), decomposition.results)


def slice_aggregate(node: Node, slices: WindowSpec | None = None) -> Node:
    """Split an aggregate over overlapping windows into one over slices, and one that combines the slices.

    Before                                After
      Aggregate: avg(x)                     Project: "sum(x)" / "count(x)"
        Window: hop 1 min / 5 min             Aggregate: combine
                                                Window: hop 1 min / 5 min
                                                  Aggregate: slice sum(x), count(x)
                                                    Window: tumble 1 min

    With explicit `slices`, of which each window must be a union, tumbling windows are sliced too. Return
    `node` itself if it is not a window aggregate, or a call reads the window bounds or cannot be decomposed.
    """
    if not isinstance(node, Aggregate) or node.state_scope is not StateScope.WINDOW:
        return node
    window = node.input
    if not isinstance(window, Window | ZonedWindow):
        return node
    slice_window = _build_slice_window(window, slices)
    if slice_window is None or not set(window.bounds).isdisjoint(collect_columns(*node.computed.values())):
        return node
    decomposition = _decompose_aggregates(node.computed)
    if decomposition is None:
        return node
    slice_time = slice_window.bounds.start if isinstance(slice_window, Window) else slice_window.bounds.last
    keys = [key for key in node.non_window_keys if key not in window.bounds]
    partial = Aggregate((slice_window,), (slice_time, *keys), decomposition.partial_aggregates, "slice")
    windowed_slices = replace(window, inputs=(partial,), time=slice_time)
    final = Aggregate((windowed_slices,), node.keys, decomposition.merge_aggregates, "combine")
    return add_projection(final, decomposition.results)


def fuse_session_aggregate(node: Node, stream_engine: Engine) -> Node:
    """Merge an aggregate of whole sessions into the session window, which then retains no rows.

    Before                                      After
      Aggregate: keys=(k, window_end) sum(v)      SessionWindow: keys=(k) sum(v)
        SessionWindow: keys=(k)

    Return `node` itself unless it groups by exactly the session, its calls do not read the window bounds, and
    `stream_engine` has accumulators for them.
    """
    if not isinstance(node, Aggregate) or not isinstance(node.input, SessionWindow):
        return node
    session = node.input
    bounds = set(session.bounds)
    groups_by_session = node.state_scope is StateScope.WINDOW and set(node.keys) - bounds == set(session.keys)
    if not groups_by_session or session.computed is not None:
        return node
    # An aggregate without an accumulator needs the rows anyway, and they are found faster separately.
    if bounds.isdisjoint(collect_columns(*node.computed.values())) and stream_engine.can_accumulate(node):
        return replace(session, computed=node.computed)
    return node


def split_into_partial_and_final(node: Aggregate) -> TwoPhaseAggregate | None:
    """Split `node` into a partial and a final aggregate, or return None if a call cannot be decomposed."""
    decomposition = _decompose_aggregates(node.computed)
    if decomposition is None:
        return None
    partial = replace(node, computed=decomposition.partial_aggregates)
    final = replace(node, inputs=(partial,), computed=decomposition.merge_aggregates)
    return TwoPhaseAggregate(partial, add_projection(final, decomposition.results))


def _decompose_aggregates(calls: Mapping[Column, Expression]) -> _Decomposition | None:
    """Split the aggregate `calls` into partial aggregates, merge aggregates and final expressions.

    Equal partial aggregates share a column. Return None if a call cannot be decomposed with its type
    unchanged.
    """
    partial_columns: dict[Expression, Column] = {}
    merge_columns: dict[Expression, Column] = {}

    def add_partial(partial: Expression) -> Expression:
        return partial_columns.setdefault(partial, Column(to_sql(partial), partial.type))

    def add_merge(partial: Expression) -> Expression:
        """Register `partial` and the aggregate that merges it, and return the column of the merged value."""
        return merge_columns.setdefault(
            build_merge_aggregate(partial, add_partial), Column(to_sql(partial), partial.type)
        )

    results = {}
    for column, call in calls.items():
        if isinstance(call, Call) and call.name == "pooled_variance":
            return None  # It is a merge aggregate already, and has no partial form.
        result = decompose_aggregate(call, add_merge)
        if result is None or result.type != column.type:
            return None
        results[column] = result
    return _Decomposition(
        {column: call for call, column in partial_columns.items()},
        {column: call for call, column in merge_columns.items()},
        results,
    )


def _build_slice_window(
    window: Window | ZonedWindow, slices: WindowSpec | None
) -> Window | ZonedWindow | None:
    """Return the node that assigns the input of `window` to `slices`, by default the window's own slices.

    Return None if the windows do not overlap and no `slices` are given. A `ZonedWindow` ignores `slices`, and
    gives None unless its windows overlap and their size is a multiple of their slide.
    """
    bounds = WindowBounds(
        *(Column(bound.name.replace("window", "slice"), bound.type) for bound in window.bounds)
    )
    if isinstance(window, Window):
        if slices is None and window.windows.max_windows_per_row == 1:
            return None
        return replace(window, windows=slices or window.windows.slices, bounds=bounds)
    windows = window.zoned_windows.windows
    if windows.max_windows_per_row == 1 or windows.size % windows.slide:
        return None
    return replace(window, zoned_windows=replace(window.zoned_windows, is_sliced=True), bounds=bounds)
