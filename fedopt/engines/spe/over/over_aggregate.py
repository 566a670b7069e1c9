"""Window functions ordered by event time: `row_number`, `lag`, and aggregates over preceding rows."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedopt.engines.spe.expressions import compile_supported_expression
from fedopt.engines.spe.keyed_buffer import KeyedBuffer, KeyedTimeOrderedOperator, KeySortedIndex
from fedopt.engines.spe.over.frames import FrameAggregates, FrameBounds
from fedopt.engines.spe.sorting import iterate_sort_keys, sort_by_time
from fedopt.engines.spe.supported import split_frames
from fedopt.execution.batch import Batch, ColumnarValue, Integers, from_numpy
from fedopt.execution.batch_config import BatchConfig
from fedopt.execution.operator import Message
from fedopt.execution.timestamps import MIN_NULL_TIMESTAMP
from fedopt.plan.expressions import Column, Expression, collect_columns, make_cast
from fedopt.plan.nodes import Over, WindowFrame, WindowFunctionCall
from fedopt.plan.physical.stages import Stage
from fedopt.plan.time_domain import MAX_WATERMARK
from fedopt.state.arrays import ensure_capacity, pack_bits, to_validity_bitmap
from fedopt.state.hash_table import ABSENT, assign_row_numbers

_MIN_ROWS_PER_OUTPUT_ROW = 4
"""With a rank limit, rows are filtered on arrival once there have been this many for each that can pass."""
_KEYS_PER_RETAINED_ROW = 4
"""With frame aggregates, this many keys cost each chunk about as much as one retained row."""


class OverAggregate(
    KeyedTimeOrderedOperator,
    stored_keys={
        "_retained_rows": "rows",
        "_next_row_numbers": "counts",
        "_numbered_row_count": "numbered",
        "_frame_aggregates": "aggregates",
    },
):
    """Retains for each key the rows that the frame of a future row can contain.

    Time contract: a row is emitted once, with its functions' values, when the watermark has passed its time.
    The output has only insertions, in the order of the `OVER` clause. Both bounds of a frame are inclusive,
    and none follows the current row and its peers. Rows with a NULL time sort last.
    """

    def __init__(self, stage: Stage, node: Over, config: BatchConfig) -> None:
        super().__init__(stage.map_time_ordered_inputs(), config)
        self.inputs = stage.edges
        self._node = node
        self._forwarded_columns = [column for column in stage.columns if column not in node.computed]
        self._row_number_columns = [
            column for column, call in node.computed.items() if call.function == "row_number"
        ]
        self._lag_calls = {column: call for column, call in node.computed.items() if call.function == "lag"}
        self._frame_aggregates = [
            FrameAggregates(frame, decomposition) for frame, decomposition in split_frames(node).items()
        ]
        operands: list[Expression] = []
        for call in node.computed.values():
            operands += call.arguments
        operands += [column for column, _ in node.order[1:]]
        self._retained_rows = KeyedBuffer(node.keys, collect_columns(*operands))
        self._next_row_numbers = np.zeros(0, np.int64)
        """By key id."""
        self._numbered_row_count = 0

    def process_batch(self, port: int, batch: Batch) -> Iterable[Message]:
        """Buffer `batch` until the watermark passes.

        May drop rows whose key has already reached the rank limit.
        """
        rank_limit = self._node.rank_limit
        if rank_limit is not None:
            key_table = self._retained_rows.key_table
            if self._numbered_row_count > _MIN_ROWS_PER_OUTPUT_ROW * key_table.key_count * rank_limit:
                # The rows of a key that has reached the limit need not wait for the watermark.
                key_ids = key_table.get_ids(
                    [batch.get_array(key) for key in self._node.keys], batch.length, insert=False
                )
                can_pass = (key_ids == ABSENT) | (self._next_row_numbers.take(key_ids) <= rank_limit)
                batch = batch.select(np.flatnonzero(can_pass))
        return super().process_batch(port, batch) if batch.length else ()

    def evaluate(self, after: int, until: int) -> Iterator[Batch]:
        """Yield the rows with an emit time in `(after, until]`, with the values of their window functions.

        Omits rows beyond the rank limit. Updates the retained rows and `retained_row_count`.
        """
        batches = self.buffers[0].get_batches(after, until)
        if not batches:
            return
        node = self._node
        retained_rows = self._retained_rows
        first_new_row = retained_rows.row_count
        new_rows = sort_by_time(batches, node.total_order[1:])
        retained_rows.append(new_rows.batch, new_rows.times)

        computed_columns: dict[Column, ColumnarValue] = {}
        if self._row_number_columns:
            row_numbers = self._assign_row_numbers(retained_rows.key_ids[first_new_row:])
            computed_columns |= dict.fromkeys(self._row_number_columns, from_numpy(row_numbers, pa.int64()))
        if self._lag_calls or self._frame_aggregates:
            computed_columns |= self._compute_frame_functions(first_new_row, until)
        else:
            retained_rows.retain_rows(np.empty(0, np.int64))
        # Row numbers and frames without a start have state for each key, even without rows.
        if not node.is_unbounded:
            retained_rows.evict_unused_keys()
        self.retained_row_count = retained_rows.row_count
        if self._frame_aggregates:
            key_count = retained_rows.key_table.key_count
            self.retained_row_count = max(self.retained_row_count, key_count // _KEYS_PER_RETAINED_ROW)

        output = new_rows.batch.project(self._forwarded_columns).with_columns(computed_columns)
        if node.rank_limit is not None:
            output = output.select(np.flatnonzero(row_numbers <= node.rank_limit)).materialize()
        yield from output.split(self.config.batch_rows)

    def _assign_row_numbers(self, key_ids: Integers) -> Integers:
        """Return the next `row_number`, from 1, for each of `key_ids`, and advance each key's counter."""
        key_count = self._retained_rows.key_table.key_count
        self._next_row_numbers = ensure_capacity(self._next_row_numbers, key_count, fill=1)
        self._numbered_row_count += len(key_ids)
        row_numbers = np.empty(len(key_ids), np.int64)
        assign_row_numbers(key_ids, self._next_row_numbers, row_numbers)
        return row_numbers

    def _compute_frame_functions(self, first_new_row: int, until: int) -> dict[Column, ColumnarValue]:
        """Return the `lag` and aggregate columns for the retained rows from index `first_new_row` on.

        Then evict the rows that no frame of a row with an emit time after `until` can contain.
        """
        retained_rows = self._retained_rows
        index = retained_rows.build_index()
        new_positions = index.positions[first_new_row:]
        first_retained_positions = np.maximum(
            index.stops - self._node.get_max_preceding(is_row_based=True), index.starts
        )
        if max_preceding_micros := self._node.get_max_preceding(is_row_based=False):
            first_in_range = index.find_upper_bound_by_key(until - max_preceding_micros - 1)
            first_retained_positions = np.minimum(first_retained_positions, first_in_range)

        columns = {
            column: self._compute_lag(column, call, index, first_new_row)
            for column, call in self._lag_calls.items()
        }
        for aggregates in self._frame_aggregates:
            bounds = self._compute_frame_bounds(aggregates.frame, index)
            columns |= aggregates.compute(
                retained_rows.batch, index, bounds, new_positions, first_retained_positions
            )
        retained_rows.retain_suffixes(
            index, index.stops if until == MAX_WATERMARK else first_retained_positions
        )
        return columns

    def _compute_lag(
        self, result_column: Column, call: WindowFunctionCall, index: KeySortedIndex, first_new_row: int
    ) -> ColumnarValue:
        """Return the `lag(operand[, offset[, default]])` of `call` for the retained rows from `first_new_row`
        on.

        The offset is `call.frame.end`. The default is cast to the type of `result_column`.
        """
        assert call.frame
        rows = self._retained_rows
        lagged_positions = index.positions[first_new_row:] - call.frame.end
        has_lagged_row = lagged_positions >= index.starts[rows.key_ids[first_new_row:]]
        row_indices = index.row_indices.take(lagged_positions, mode="clip")
        operand_values = compile_supported_expression(call.arguments[0])(rows.batch)
        values = pc.take(
            operand_values, from_numpy(row_indices, pa.int64(), to_validity_bitmap(has_lagged_row))
        )
        if len(call.arguments) < 3:
            return values
        default = compile_supported_expression(make_cast(call.arguments[2], result_column.type))(rows.batch)
        condition = pa.Array.from_buffers(pa.bool_(), len(has_lagged_row), [None, pack_bits(has_lagged_row)])
        return pc.if_else(condition, values, default)

    def _compute_frame_bounds(self, frame: WindowFrame, index: KeySortedIndex) -> FrameBounds:
        """Return for each position of `index` the positions `[start, stop)` of its ROWS or RANGE `frame`."""
        starts = np.repeat(index.starts, index.counts)
        if frame.is_row_based:
            positions = np.arange(len(starts))
            if frame.start is not None:
                starts = np.maximum(positions - frame.start, starts)
            stops = positions + (1 - frame.end)
        elif len(self._node.order) > 1:  # With several sort keys, a RANGE frame has no offsets.
            peers = self._find_peer_groups(index)
            if frame.start is not None:
                starts = peers.starts
            stops = peers.stops
        else:
            stops = index.find_upper_bounds(index.key_ids, index.times, -frame.end)
            if frame.end:  # The frame of a row with a NULL time ends with the last such row.
                stops = np.where(index.times > MIN_NULL_TIMESTAMP, index.stops[index.key_ids], stops)
            if frame.start is not None:
                starts = index.find_upper_bounds(index.key_ids, index.times, -frame.start - 1)
        return FrameBounds(starts, np.maximum(stops, starts))

    def _find_peer_groups(self, index: KeySortedIndex) -> FrameBounds:
        """Return for each position the range of the rows that tie with it in key and order."""
        is_group_start = (index.key_ids[1:] != index.key_ids[:-1]) | (index.times[1:] != index.times[:-1])
        for sort_key in iterate_sort_keys(self._retained_rows.batch, self._node.order[1:]):
            sorted_values = sort_key[index.row_indices]
            is_group_start |= sorted_values[1:] != sorted_values[:-1]
        bounds = np.concatenate([[0], np.flatnonzero(is_group_start) + 1, [len(index.row_indices)]])
        group_sizes = np.diff(bounds)
        return FrameBounds(np.repeat(bounds[:-1], group_sizes), np.repeat(bounds[1:], group_sizes))
