"""Translates a fragment into one SQL statement over views of its inputs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from fedopt.common.recursion import increase_recursion_limit, restore_recursion_limit
from fedopt.engines.db.unparser import Unparser
from fedopt.engines.db.window_sql import (
    WindowRangeSql,
    add_frame_combine,
    add_slice_join,
    add_window_assignment,
    combines_slices_with_frame,
    get_window_number,
    joins_by_slice,
)
from fedopt.plan.event_time import StateScope, StreamKind
from fedopt.plan.expressions import WEIGHT_COLUMN, Column
from fedopt.plan.nodes import (
    Aggregate,
    Filter,
    Join,
    Node,
    PassthroughQuery,
    Project,
    Sort,
    Window,
    make_identity_mapping,
)
from fedopt.plan.physical.fragments import Fragment
from fedopt.plan.physical.stages import Edge, EmitTimeMapping, Stage
from fedopt.plan.time_domain import MAX_WATERMARK, MIN_WATERMARK

_STACK_FRAMES_PER_STAGE = 8
_PARAMETER_DELIMITER = "\0"
"""Encloses a parameter's name in the generated text. SQL cannot contain this character."""


class AddedBounds(NamedTuple):
    """The bounds of a tumbling window that the MIG adds to the rows before the statement reads them.

    DuckDB's checked arithmetic would take longer over them than over most aggregates.
    """

    window: Window
    columns: tuple[Column, ...]


@dataclass(frozen=True)
class InputView:
    """One input of a statement, as the DuckDB view called `name`."""

    name: str
    edge: Edge
    column_names: Mapping[Column, str]
    time_mapping: EmitTimeMapping | None = None
    """When the rows are evaluated, if the fragment has windows."""
    expansion_factor: int = 1
    """How many times the statement processes each row."""
    added_bounds: AddedBounds | None = None


class _InputRequirements(NamedTuple):
    """What the stages of a fragment require of the inputs below them. It is passed down from the root."""

    delay: int = 0
    """Above a window: the sum of the joins' input delays."""
    time_mapping: EmitTimeMapping | None = None
    """Below a window: that window's mapping."""
    expansion_factor: int = 1
    added_bounds: AddedBounds | None = None

    @property
    def bound_columns(self) -> tuple[Column, ...]:
        """The window bound columns that the MIG adds to the input view. Empty without `added_bounds`."""
        return self.added_bounds.columns if self.added_bounds else ()


class FragmentSql:
    """The statement of a fragment that is not time-ordered. Its parameters select the windows of a call."""

    def __init__(self, fragment: Fragment) -> None:
        self.stream_views: list[InputView] = []
        self.table_views: list[InputView] = []
        self._fragment = fragment
        self._is_windowed = fragment.state_scope is StateScope.WINDOW
        self._unparser = Unparser()
        self._parameterized_windows: list[EmitTimeMapping] = []
        root = fragment.root
        if root.node.is_incremental:
            # The statement reads whole groups, not changes, and returns each result's key.
            columns = dict.fromkeys([*root.columns, *root.partition_keys.result])
            root = replace(root, columns=_drop_weight_column(columns))
        self.columns = root.columns
        is_sorted = any(_sorts_rows(stage.node) for stage in fragment.stages)
        order_column = None if is_sorted else find_order_column(fragment)
        with restore_recursion_limit():  # A chain of CTEs can fuse into one fragment of 1,000 stages.
            increase_recursion_limit(_STACK_FRAMES_PER_STAGE * len(fragment.stages))
            root_name = self._add_stage(root, _InputRequirements())
        sql = self._unparser.finish(root_name, root.columns, order_column)
        self._segments = sql.split(_PARAMETER_DELIMITER)
        """SQL text at even indexes, and parameter names at odd ones."""

    def __str__(self) -> str:
        return self._substitute({name: f"${name}" for name in self._segments[1::2]})

    def render(self, after: int = MIN_WATERMARK, until: int = MAX_WATERMARK) -> str:
        """Return the statement for the windows whose emit time is in `(after, until]`."""
        values = {}
        for number, time_mapping in enumerate(self._parameterized_windows, 1):
            first_end, last_end = time_mapping.get_window_ends(after, until)
            values[f"first_{number}"] = str(get_window_number(time_mapping.windows, first_end))
            values[f"last_{number}"] = str(get_window_number(time_mapping.windows, last_end))
        return self._substitute(values)

    def _substitute(self, values: Mapping[str, str]) -> str:
        """Return the statement with each parameter replaced by the SQL that `values` has under its name."""
        return "".join(values[text] if index % 2 else text for index, text in enumerate(self._segments))

    def _add_stage(self, stage: Stage, requirements: _InputRequirements) -> str:
        """Add the CTEs of `stage` and of the stages fused below it. Return the name of the last.

        `requirements` is passed down to the input views: the join delay, emit time mapping, expansion factor
        and window bound columns that the consumers of `stage` need.
        """
        if self._is_windowed and joins_by_slice(stage):
            return self._add_slice_join(stage, requirements.delay)
        if self._is_windowed and combines_slices_with_frame(stage):
            return self._add_frame_combine(stage, requirements.delay)
        inputs = []
        for edge in stage.edges:
            if edge not in stage.stream_edges:
                inputs.append(self._add_view(self.table_views, edge, _InputRequirements()))
                continue
            delay = requirements.delay + stage.get_input_delay(edge)
            if edge.window:
                inputs.append(self._add_windowed_edge(edge, edge.window, delay))
                continue
            if requirements.time_mapping and isinstance(stage.node, PassthroughQuery):
                time_column = stage.node.forwarded_columns[requirements.time_mapping.column]
                time_mapping = replace(requirements.time_mapping, column=time_column)
                requirements = requirements._replace(time_mapping=time_mapping)
            inputs.append(self._add_edge(edge, requirements._replace(delay=delay)))
        if isinstance(stage.node, Window):
            return add_window_assignment(self._unparser, inputs[0], stage.node, stage.columns)
        return self._unparser.add_node(stage.node, inputs, (*stage.columns, *requirements.bound_columns))

    def _add_slice_join(self, stage: Stage, delay: int) -> str:
        """Add CTEs for the hopping-window join `stage` and its inputs. Return the name of the last.

        Each right row is repeated for every slice of its window, so left rows probe once instead of once per
        window. `delay` is the sum of the input delays of the joins above `stage`, in microseconds.
        """
        left, right = stage.edges
        time_mapping = left.map_emit_times(delay + stage.get_input_delay(left))
        windows_per_row = time_mapping.windows.max_windows_per_row
        # Under an aggregate, the joined rows take no memory.
        left_factor = 1 if isinstance(self._fragment.root.node, Aggregate) else windows_per_row
        inputs = [
            self._add_edge(left, _InputRequirements(0, time_mapping, left_factor)),
            self._add_edge(
                right, _InputRequirements(delay + stage.get_input_delay(right), None, windows_per_row)
            ),
        ]
        return add_slice_join(self._unparser, inputs, stage)

    def _add_frame_combine(self, stage: Stage, delay: int) -> str:
        """Add CTEs that merge per-slice partial aggregates into the windows of the aggregate `stage`.

        They use a sliding `OVER` frame instead of repeating each slice per window, and follow the CTEs of the
        input, which are added too. `delay` is the sum of the input delays of the joins above `stage`, in
        microseconds. Return the name of the last CTE.
        """
        (edge,) = stage.edges
        time_mapping = edge.map_emit_times(delay + stage.get_input_delay(edge))
        window_range = self._add_window_parameters(time_mapping)
        source = self._add_edge(edge, _InputRequirements(0, time_mapping))
        return add_frame_combine(self._unparser, source, stage, window_range)

    def _add_windowed_edge(self, edge: Edge, window: Window, delay: int) -> str:
        """Add the rows of `edge`, each once for every `window` that the call evaluates.

        Return the source name.

        `delay` is the sum of the input delays of the joins above `edge`, in microseconds. Where possible, the
        bounds of a tumbling window are left for the MIG to add, as `AddedBounds`.
        """
        if not self._is_windowed:
            source = self._add_edge(edge, _InputRequirements())
            return add_window_assignment(self._unparser, source, window, edge.columns)
        time_mapping = edge.map_emit_times(delay)
        if window.windows.is_tumbling and self._forwards_added_columns(edge):
            bounds = AddedBounds(window, tuple(column for column in edge.columns if column in window.bounds))
            return self._add_edge(edge, _InputRequirements(0, time_mapping, 1, bounds))
        window_range = self._add_window_parameters(time_mapping)
        source = self._add_edge(
            edge, _InputRequirements(0, time_mapping, time_mapping.windows.max_windows_per_row)
        )
        return add_window_assignment(self._unparser, source, window, edge.columns, window_range)

    def _add_window_parameters(self, time_mapping: EmitTimeMapping) -> WindowRangeSql:
        """Declare statement parameters for the first and last window number that one call evaluates.

        Return their SQL placeholders. `render` uses `time_mapping` to convert its emit time range to those
        numbers.
        """
        self._parameterized_windows.append(time_mapping)
        number = len(self._parameterized_windows)
        return WindowRangeSql(
            f"{_PARAMETER_DELIMITER}first_{number}{_PARAMETER_DELIMITER}",
            f"{_PARAMETER_DELIMITER}last_{number}{_PARAMETER_DELIMITER}",
        )

    def _forwards_added_columns(self, edge: Edge) -> bool:
        """Return whether a column that is added to the input view below `edge` would reach `edge`.

        This holds if only filters, projections and lookup joins without windows are fused below `edge`.
        """
        while edge in self._fragment.fused_edges:
            node = edge.producer.node
            is_row_wise = isinstance(node, Filter | Project) or (isinstance(node, Join) and node.is_lookup)
            edge = edge.producer.edges[0]
            if not is_row_wise or edge.window:
                return False
        return True

    def _add_edge(self, edge: Edge, requirements: _InputRequirements) -> str:
        """Add SQL for the rows on `edge` before window assignment, and return its CTE or view name.

        The rows come from the CTEs of the producer if `edge` is fused, and otherwise from a new stream view.
        `requirements` has the emit time mapping, expansion factor and bound columns for the views below.
        """
        time_mapping = requirements.time_mapping
        if edge not in self._fragment.fused_edges:
            if self._is_windowed and not time_mapping:
                requirements = requirements._replace(time_mapping=edge.map_emit_times(requirements.delay))
            return self._add_view(self.stream_views, edge, requirements)
        if time_mapping:
            # Rows without a time may be among those that the fused stages drop.
            time_mapping = replace(
                time_mapping, column=edge.column_mapping[time_mapping.column], is_nullable=True
            )
            requirements = requirements._replace(time_mapping=time_mapping)
        column_mapping = {**edge.column_mapping, **make_identity_mapping(requirements.bound_columns)}
        return self._unparser.add_rename(self._add_stage(edge.producer, requirements), column_mapping)

    def _add_view(self, views: list[InputView], edge: Edge, requirements: _InputRequirements) -> str:
        """Append to `views` an `InputView` through which the statement reads the rows of `edge`.

        The view records the emit time mapping, expansion factor and added bounds in `requirements`. Return
        the name to select from: the view, or a CTE that casts it to its DuckDB types.
        """
        name = f"_input_{len(self.stream_views) + len(self.table_views) + 1}"
        columns = (
            _drop_weight_column(edge.column_mapping)
            if self._fragment.root.node.is_incremental
            else edge.column_mapping
        )
        column_names = self._unparser.get_column_names([*columns, *requirements.bound_columns])
        views.append(
            InputView(
                name,
                edge,
                column_names,
                requirements.time_mapping,
                requirements.expansion_factor,
                requirements.added_bounds,
            )
        )
        return self._unparser.add_input(name, column_names)


def find_order_column(fragment: Fragment) -> Column | None:
    """Return a window bound column by which to sort the results of `fragment`.

    Return None unless `fragment.is_ordered` and its output consists of windows and has a bound column.
    """
    attributes = fragment.root.node.time_attributes
    if fragment.is_ordered and attributes.kind is StreamKind.WINDOWS:
        for column in fragment.root.columns:
            if column in attributes.offsets:
                return column
    return None


def _drop_weight_column(columns: Iterable[Column]) -> tuple[Column, ...]:
    return tuple(column for column in columns if column is not WEIGHT_COLUMN)


def _sorts_rows(node: Node) -> bool:
    """Return whether `node` is a `Sort`, or a `PassthroughQuery` whose result is sorted."""
    return isinstance(node, Sort) or (isinstance(node, PassthroughQuery) and node.is_sorted)
