"""Assigns rows to windows: repeats each row for every window that contains it, and adds the bounds."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from fedopt.engines.spe.calc import BatchTransform
from fedopt.execution.batch import Batch, Integers
from fedopt.execution.batch_config import BatchConfig
from fedopt.execution.operator import Message, Operator
from fedopt.execution.timestamps import from_micros, to_event_times
from fedopt.execution.window_buffer import TimestampedBatch, WindowBuffer, merge_by_time
from fedopt.execution.window_operator import WindowOperator
from fedopt.plan.nodes import ZonedWindow
from fedopt.plan.physical.stages import Edge, EmitTimeMapping, Stage
from fedopt.plan.time_domain import MAX_WATERMARK, MIN_WATERMARK
from fedopt.state.arrays import concat_ranges, split_by_total

LARGE_WINDOW_ROWS = 8_192
"""From this mean size, each window is one batch: a slice of the input, with scalars as bounds."""


class WindowedRows(NamedTuple):
    """Rows of closed windows, in order of emit time."""

    rows: Batch
    emit_times: Integers
    """One for each row, or one for all."""


def expand_windows(
    edge: Edge, buffer: WindowBuffer, after: int, until: int, batch_rows: int
) -> Iterator[WindowedRows]:
    """Yield the rows in `buffer` of each window with an emit time in `(after, until]`, in that order.

    If `edge` has a window, each row is repeated for each of its windows, with the bound columns. Otherwise
    each row belongs to one window already. `batch_rows` is the target size of a batch.
    """
    batches = buffer.get_batches(after, until)
    if not batches:
        return
    time_mapping = buffer.time_mapping
    sorted_rows = merge_by_time(batches)
    times = sorted_rows.times
    window = edge.window
    if not window:
        for start in range(0, len(times), batch_rows):
            stop = start + batch_rows
            yield WindowedRows(
                sorted_rows.batch.slice(start, stop), times[start:stop] + (1 + time_mapping.delay)
            )
        return

    ends = _list_window_ends(sorted_rows, time_mapping, after, until)
    first_rows = times.searchsorted(time_mapping.windows.get_start(ends))
    row_counts = times.searchsorted(ends) - first_rows
    has_rows = row_counts > 0
    ends, first_rows, row_counts = ends[has_rows], first_rows[has_rows], row_counts[has_rows]
    if not len(ends):
        return
    rows = sorted_rows.batch.project(column for column in edge.columns if column in sorted_rows.batch.columns)
    bound_columns = [column for column in window.bounds if column in edge.columns]
    target_rows = 1 if row_counts.mean() >= LARGE_WINDOW_ROWS else batch_rows
    for chunk in split_by_total(row_counts, target_rows):
        if chunk.stop - chunk.start == 1:
            row_ends = ends[chunk]
            start = int(first_rows[chunk.start])
            window_rows = rows.slice(start, start + int(row_counts[chunk.start]))
            bounds = {
                column: from_micros(window.compute_bound(column, row_ends), column)[0]
                for column in bound_columns
            }
        else:
            row_ends = np.repeat(ends[chunk], row_counts[chunk])
            window_rows = rows.select(concat_ranges(first_rows[chunk], row_counts[chunk]))
            bounds = {
                column: from_micros(window.compute_bound(column, row_ends), column)
                for column in bound_columns
            }
        yield WindowedRows(window_rows.with_columns(bounds), row_ends + time_mapping.delay)


def _list_window_ends(
    sorted_rows: TimestampedBatch, time_mapping: EmitTimeMapping, after: int, until: int
) -> Integers:
    """Return ascending ends of windows with an emit time in `(after, until]`, including all that have rows.

    Long gaps between rows are skipped, so the result is no larger than the rows after expansion.
    """
    windows = time_mapping.windows
    times = sorted_rows.times
    first_end, last_end = time_mapping.get_window_ends(after, until)
    first_end = max(first_end, windows.get_next_end(sorted_rows.min_time))
    last_end = min(last_end, windows.get_last_end(sorted_rows.max_time))
    window_count = (last_end - first_end) // windows.slide + 1
    if window_count <= len(times):
        return first_end + np.arange(window_count) * windows.slide
    # Each row contributes the indices of its windows that the previous row has not.
    stops = np.minimum((windows.get_last_end(times) - first_end) // windows.slide + 1, window_count)
    starts = np.maximum((times - first_end) // windows.slide + 1, np.concatenate([[0], stops[:-1]]))
    return first_end + concat_ranges(starts, np.maximum(stops - starts, 0)) * windows.slide


class WindowAssigner(WindowOperator):
    """Applies a stateless `transform` to the rows of each window on `edge`, once that window has closed."""

    def __init__(self, edge: Edge, transform: BatchTransform, config: BatchConfig) -> None:
        super().__init__([edge.map_emit_times()], config)
        self.inputs = (edge,)
        self._transform = transform

    def evaluate(self, after: int, until: int) -> Iterable[Batch]:
        """Yield the transformed rows of each window with an emit time in `(after, until]`."""
        for windowed in expand_windows(self.inputs[0], self.buffers[0], after, until, self.config.batch_rows):
            yield from self._transform(windowed.rows)


class ZonedWindowAssigner(Operator):
    """Assigns rows to the windows `[start, end)` of a time zone, whose lengths vary.

    Time contract: rows leave at once and in order. A watermark is shifted by the node's `watermark_shift`;
    without one, only `MAX_WATERMARK` passes.
    """

    def __init__(self, stage: Stage, node: ZonedWindow, config: BatchConfig) -> None:
        self.inputs = stage.edges
        self._node = node
        self._output_columns = stage.columns
        self._batch_rows = config.batch_rows

    def process_batch(self, port: int, batch: Batch) -> Iterator[Message]:
        """Yield each row of `batch` once for every window that contains its time, with the bound columns."""
        node = self._node
        times = to_event_times(batch.get_array(node.time), node.time, is_validated=False)
        starts, ends = node.zoned_windows.list_windows_near(times)
        first_windows = ends.searchsorted(times, side="right")
        window_counts = np.maximum(starts.searchsorted(times, side="right") - first_windows, 0)
        rows = batch.project(column for column in self._output_columns if column in batch.columns)
        bound_times = {
            column: window_times
            for column, window_times in zip(node.bounds, (starts, ends, ends - 1), strict=True)
            if column in self._output_columns
        }

        def add_bounds(window_rows: Batch, window_indices: Integers) -> Batch:
            bounds = {
                column: from_micros(window_times[window_indices], column)
                for column, window_times in bound_times.items()
            }
            return window_rows.with_columns(bounds)

        if (window_counts == 1).all():
            yield add_bounds(rows, first_windows)
            return
        for chunk in split_by_total(window_counts, self._batch_rows):
            window_indices = concat_ranges(first_windows[chunk], window_counts[chunk])
            if len(window_indices):
                row_indices = np.repeat(np.arange(chunk.start, chunk.stop), window_counts[chunk])
                yield add_bounds(rows.select(row_indices), window_indices)

    def process_watermark(self, port: int, watermark: int) -> Iterable[Message]:
        """Return `watermark` plus the node's `watermark_shift`, or `MIN_WATERMARK` if that is None.

        `MIN_WATERMARK` and `MAX_WATERMARK` pass unchanged.
        """
        if watermark in (MIN_WATERMARK, MAX_WATERMARK):
            return (watermark,)
        shift = self._node.watermark_shift
        return (MIN_WATERMARK if shift is None else max(watermark + shift, MIN_WATERMARK),)
