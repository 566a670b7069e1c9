"""Window assignment in SQL.

Windows are numbered from an origin before all event times, so that every number is positive and `//` rounds
down. Each `add_*` function adds CTEs to an `Unparser`, and returns the name of the last.
"""

from collections.abc import Sequence
from typing import NamedTuple

from fedopt.engines.db.unparser import Unparser
from fedopt.plan.event_time import StateScope, WindowSpec
from fedopt.plan.expressions import Call, Column
from fedopt.plan.nodes import Aggregate, Gather, Join, JoinType, Window
from fedopt.plan.physical.stages import Stage
from fedopt.plan.time_domain import MAX_EVENT_TIME

_MIN_SLICES_FOR_FRAME = 48
"""From this many slices per window, a window function beats repeating each slice."""


class WindowRangeSql(NamedTuple):
    """SQL expressions for the first and the last number of a range of windows, both inclusive."""

    first: str
    last: str


def get_window_number(windows: WindowSpec, end: int) -> int:
    """Return the number of the window that ends at `end`, clamped to the range of event times."""
    return max(min(end, 2 * MAX_EVENT_TIME) - _get_origin(windows), 0) // windows.slide


def add_window_assignment(
    unparser: Unparser,
    source: str,
    window: Window,
    columns: Sequence[Column],
    window_range: WindowRangeSql | None = None,
) -> str:
    """Add CTEs that repeat each row of `source` for each of its windows, and return the name of the last.

    The result has `columns`, which may include the bounds of `window`. `window_range` restricts overlapping
    windows to those numbers. For tumbling windows, it asserts that all rows lie in the range.
    """
    windows = window.windows
    first, last = _format_row_windows(unparser, window)
    if windows.is_tumbling:
        # With a range, the rows of a call are exactly those of its windows.
        where = "" if window_range else f" WHERE {unparser.get_column_name(window.time)} IS NOT NULL"
        select_list = unparser.format_select_list(columns, _format_bounds(window, f"({first})"))
        return unparser.add_cte("tumble", f"SELECT {select_list} FROM {source}{where}")
    step_count = str(windows.max_windows_per_row)
    if window_range:
        first = f"greatest({first}, {window_range.first})"
        last = f"least({last}, {window_range.last})"
        step_count = f"least({step_count}, {window_range.last} - {window_range.first} + 1)"
    spans = unparser.add_cte("spans", f"SELECT *, {first} AS _first, {last} AS _last FROM {source}")
    select_list = unparser.format_select_list(columns, _format_bounds(window, "(_first + _step)"))
    return unparser.add_cte(
        "hop",
        f"SELECT {select_list} FROM {spans}, range({step_count}) AS _(_step) WHERE _first + _step <= _last",
    )


def combines_slices_with_frame(stage: Stage) -> bool:
    """Return whether `stage` merges the slices of long windows, and can do so with a window function."""
    node = stage.node
    if not isinstance(node, Aggregate) or node.role != "combine":
        return False
    window = stage.edges[0].window
    if not window:
        return False
    return (
        window.windows.size % window.windows.slide == 0
        and window.windows.max_windows_per_row >= _MIN_SLICES_FOR_FRAME
        and all(isinstance(merge, Call) and len(merge.arguments) == 1 for merge in node.computed.values())
        and _has_one_row_per_slide(window)
    )


def _has_one_row_per_slide(window: Window) -> bool:
    """Return whether the input of `window` has at most one row for each key and slide.

    Slices that are shared may be finer, and those of several partitions may repeat.
    """
    node = window.input
    while node.inputs and not isinstance(node, Aggregate):
        if isinstance(node, Gather) and not node.keys:
            return False
        node = node.input
    slices = node.input if isinstance(node, Aggregate) else None
    return isinstance(slices, Window) and slices.windows.size == window.windows.slide


def add_frame_combine(unparser: Unparser, source: str, stage: Stage, window_range: WindowRangeSql) -> str:
    """Add CTEs that compute the window aggregate `stage` from the per-slice partial aggregates in `source`.

    A sliding `OVER` frame merges the slices of each window in `window_range`. Gaps between a key's slices are
    filled with empty slices, so that every window has a row to end on. Return the name of the last CTE.
    """
    node = stage.node
    window = stage.edges[0].window
    assert isinstance(node, Aggregate)
    assert window
    first, last = _format_row_windows(unparser, window)
    keys = [unparser.get_column_name(key) for key in node.non_window_keys]
    if window.windows.is_cumulative:
        keys.append("_last")
    partition_by = f"PARTITION BY {', '.join(keys)} " if keys else ""
    numbered = unparser.add_cte("numbered", f"SELECT *, {first} AS _first, {last} AS _last FROM {source}")
    stop = f"least(lead(_first) OVER ({partition_by}ORDER BY _first), _last + 1, {window_range.last} + 1)"
    filled = unparser.add_cte("filled", f"SELECT *, unnest(range(_first, {stop})) AS _number FROM {numbered}")
    values = _format_bounds(window, "_number")
    for column, merge in node.computed.items():
        assert isinstance(merge, Call)
        slice_value = f"CASE WHEN _number = _first THEN {unparser.format_expression(merge.arguments[0])} END"
        if merge.name == "total":
            values[column] = f"sum({slice_value}) OVER _frame::BIGINT"
        else:
            values[column] = f"{merge.name}({slice_value}) OVER _frame"
    # A key's rows are consecutive wherever it has a window, and a gap is preceded by a frame of empty ones.
    frame = f"{partition_by}ORDER BY _number ROWS {window.windows.max_windows_per_row - 1} PRECEDING"
    select_list = unparser.format_select_list(stage.columns, values)
    framed = unparser.add_cte(
        "framed", f"SELECT {select_list}, _number FROM {filled} WINDOW _frame AS ({frame})"
    )
    return unparser.add_cte("combine", f"SELECT * FROM {framed} WHERE _number >= {window_range.first}")


def joins_by_slice(stage: Stage) -> bool:
    """Return whether `stage` is an inner join that can repeat its right rows instead of its left rows.

    The left edge must have hopping windows whose size is a multiple of their slide. The right input must be a
    result per window already, which is usually smaller.
    """
    if not isinstance(stage.node, Join) or stage.node.join_type is not JoinType.INNER:
        return False
    left, right = stage.edges
    if stage.node.state_scope is not StateScope.WINDOW or right.window or not left.window:
        return False
    windows = left.window.windows
    return windows.max_windows_per_row > 1 and windows.size % windows.slide == 0 and not windows.is_cumulative


def add_slice_join(unparser: Unparser, sources: Sequence[str], stage: Stage) -> str:
    """Add CTEs that join the two `sources` of `stage`, and return the name of the last.

    Each right row is repeated for every slice of its window, so each left row probes once, by its slice.
    Requires `joins_by_slice(stage)`.
    """
    left, right = stage.edges
    assert left.window
    windows = left.window.windows
    right_mapping = right.map_emit_times(stage.get_input_delay(right))
    offset = (
        right_mapping.shift + 1 + right_mapping.delay - stage.get_input_delay(left) - _get_origin(windows)
    )
    window_number = f"(({format_epoch_micros(unparser, right_mapping.column)} + {offset}) // {windows.slide})"
    bounds = unparser.format_select_list(left.window.bounds, _format_bounds(left.window, window_number))
    first_window = _format_row_windows(unparser, left.window).first
    steps = f"range({windows.max_windows_per_row}) AS _(_step)"
    inputs = [
        unparser.add_cte("sliced", f"SELECT *, {first_window} AS _first FROM {sources[0]}"),
        unparser.add_cte(
            "repeated", f"SELECT *, {bounds}, {window_number} - _step AS _slice FROM {sources[1]}, {steps}"
        ),
    ]
    return unparser.add_node(stage.node, inputs, stage.columns, extra_join_conditions=["_first = _slice"])


def format_epoch_micros(unparser: Unparser, time: Column) -> str:
    """Return SQL for `time` in microseconds since the epoch, rounded down as watermarks are."""
    if not time.type.has_nanoseconds:
        return f"epoch_us({unparser.get_column_name(time)})"
    nanoseconds = f"epoch_ns({unparser.get_column_name(time)})"
    return f"({nanoseconds} // 1000 - ({nanoseconds} % 1000 < 0)::INTEGER)"


def _get_origin(windows: WindowSpec) -> int:
    """Return the end of window 0 in epoch microseconds. For cumulative windows, it is also a start."""
    return (
        windows.get_start(-MAX_EVENT_TIME)
        if windows.is_cumulative
        else windows.floor_to_end(-MAX_EVENT_TIME - 1)
    )


def _format_row_windows(unparser: Unparser, window: Window) -> WindowRangeSql:
    """Return SQL for the numbers of the first and the last window that contain a row's `window.time`."""
    windows = window.windows
    time = format_epoch_micros(unparser, window.time)
    origin = _get_origin(windows)
    stride = f"{windows.size} * {windows.max_windows_per_row}" if windows.is_cumulative else windows.slide
    return WindowRangeSql(
        f"({time} + {windows.slide - origin}) // {windows.slide}",
        f"({time} + {windows.size - origin}) // {stride}",
    )


def _format_bounds(window: Window, window_number: str) -> dict[Column, str]:
    """Return SQL for each bound column of `window`, given SQL for its `window_number`."""
    windows = window.windows
    origin = _get_origin(windows)
    micros = {
        column: f"{window_number} * {windows.slide} - {-origin - offset}"
        for column, offset in window.offsets.items()
    }
    if window.bounds.start not in micros:  # The start of a cumulative window has no fixed offset.
        micros[window.bounds.start] = (
            f"({window_number} - 1) // {windows.max_windows_per_row} * {windows.size} - {-origin}"
        )
    bounds = {}
    for column, time in micros.items():
        timestamp = f"make_timestamptz({time})" if column.type.is_zoned else f"make_timestamp({time})"
        bounds[column] = column.type.build_cast_sql(timestamp) if column.type.has_nanoseconds else timestamp
    return bounds
