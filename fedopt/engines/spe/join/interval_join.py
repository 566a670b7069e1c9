"""Interval and as-of joins: a left row matches its key's right rows in a time range, or the latest one."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from fedopt.engines.spe.calc import create_filter
from fedopt.engines.spe.join.hash_join import attach_matches
from fedopt.engines.spe.keyed_buffer import KeyedBuffer, KeyedTimeOrderedOperator, KeySortedIndex
from fedopt.engines.spe.sorting import sort_by_time
from fedopt.execution.batch import Batch, Booleans, Integers, from_numpy, to_numpy
from fedopt.execution.batch_config import BatchConfig
from fedopt.execution.timestamps import MIN_NULL_TIMESTAMP
from fedopt.execution.window_buffer import TimestampedBatch, merge_by_time
from fedopt.plan.expressions import Column, collect_columns
from fedopt.plan.nodes import ASCENDING, AsOfJoin, BaseJoin, JoinType
from fedopt.plan.physical.stages import Stage
from fedopt.plan.time_domain import MAX_WATERMARK
from fedopt.plan.types import BIGINT
from fedopt.state.arrays import concat_ranges, find_non_null_rows, split_by_total

_LEFT_INDEX = Column("left_index", BIGINT)
"""Carries the index of a pair's left row through the residual filter."""


class IntervalJoin(KeyedTimeOrderedOperator, stored_keys={"_right_buffer": "right"}):
    """Retains the right rows that a future left row can match. Left rows are not retained.

    Time contract: a left row at time `t` matches the right rows with a time in `[t + lower, t + upper]` of
    the node's time bounds. Without a lower bound this is an as-of join, and only the latest of them matches.
    A left row is joined once, when both watermarks have passed its range, so the output has only
    insertions. A NULL key or time matches nothing.
    """

    def __init__(self, stage: Stage, node: BaseJoin, config: BatchConfig) -> None:
        bounds = node.time_bounds
        assert bounds
        left_edge, right_edge = stage.edges
        left_delay, right_delay = node.input_delays
        time_mappings = [
            left_edge.map_column_emit_times(bounds.left, left_delay),
            right_edge.map_column_emit_times(bounds.right, right_delay),
        ]
        super().__init__(time_mappings, config)
        self.inputs = stage.edges
        self._join_type = node.join_type
        self._bounds = bounds
        self._left_delay = left_delay
        self._left_keys = [left_key for left_key, _ in node.keys]
        self._right_keys = [right_key for _, right_key in node.keys]
        self._tie_breakers = (
            [(column, ASCENDING) for column in node.tie_breakers] if isinstance(node, AsOfJoin) else []
        )
        self._output_columns = stage.columns
        required_columns = {*stage.columns, *collect_columns(*node.residual_conditions)}
        self._left_columns = [column for column in left_edge.columns if column in required_columns]
        self._right_columns = [column for column in right_edge.columns if column in required_columns]
        self._right_buffer = KeyedBuffer(self._right_keys, self._right_columns)
        self._has_residual = bool(node.residual_conditions)
        self._residual_filter = create_filter(node.residual_conditions, [*stage.columns, _LEFT_INDEX])

    def evaluate(self, after: int, until: int) -> Iterator[Batch]:
        """Retain the right rows and yield the join of the left rows with an emit time in `(after, until]`.

        Then evict the right rows that no later left row can match.
        """
        left_batches = self.buffers[0].get_batches(after, until)
        right_batches = self.buffers[1].get_batches(after, until)
        if not left_batches and not right_batches:
            return
        if right_batches:
            self._add_right_rows(sort_by_time(right_batches, self._tie_breakers))
        index = self._right_buffer.build_index()
        if left_batches:
            for output in self._probe(merge_by_time(left_batches), index):
                yield from output.project(self._output_columns).split(self.config.batch_rows)
        if until < MAX_WATERMARK:
            self._evict_right_rows(index, until)

    def _add_right_rows(self, rows: TimestampedBatch) -> None:
        """Append the time-sorted `rows` to `_right_buffer`, except those with a NULL key or time."""
        row_indices = find_non_null_rows(rows.batch, self._right_keys)
        if row_indices is None:
            if rows.max_time < MIN_NULL_TIMESTAMP:
                self._right_buffer.append(rows.batch, rows.times)
                return
            row_indices = np.arange(rows.batch.length)
        row_indices = row_indices[rows.times[row_indices] < MIN_NULL_TIMESTAMP]
        if len(row_indices):
            self._right_buffer.append(rows.batch.select(row_indices).materialize(), rows.times[row_indices])

    def _evict_right_rows(self, index: KeySortedIndex, until: int) -> None:
        """Drop the right rows that no left row with an emit time after `until` can match.

        Without a lower time bound, keep only each key's latest row, found in `index`, the current index of
        `_right_buffer`. Updates `retained_row_count`, and may renumber the key ids.
        """
        buffer = self._right_buffer
        if self._bounds.lower is None:
            buffer.retain_suffixes(index, np.maximum(index.stops - 1, index.starts))
        else:
            buffer.retain_rows(np.flatnonzero(buffer.times >= until - self._left_delay + self._bounds.lower))
        buffer.evict_unused_keys()
        self.retained_row_count = buffer.row_count

    def _probe(self, left_rows: TimestampedBatch, index: KeySortedIndex) -> Iterator[Batch]:
        """Yield the join of the time-sorted `left_rows` with the retained right rows in `index`."""
        keys = [left_rows.batch.get_array(key) for key in self._left_keys]
        key_ids = self._right_buffer.key_table.get_ids(keys, left_rows.batch.length, insert=False)
        left = left_rows.batch.project(self._left_columns)
        right = self._right_buffer.batch.project(self._right_columns)
        stops = index.find_upper_bounds(key_ids, left_rows.times, self._bounds.upper)
        if self._bounds.lower is not None:
            starts = index.find_upper_bounds(key_ids, left_rows.times, self._bounds.lower - 1)
            yield from self._join_ranges(left, right, index, starts, np.maximum(stops - starts, 0))
            return

        has_match = (stops > index.starts[key_ids]) & (left_rows.times < MIN_NULL_TIMESTAMP)
        # The index of a row without a match is not read.
        right_indices = index.row_indices.take(stops - 1, mode="clip") if right.length else stops
        output = attach_matches(left, right, right_indices, has_match)
        if self._join_type is JoinType.LEFT or has_match.all():
            yield output
        else:
            yield output.select(np.flatnonzero(has_match))

    def _join_ranges(
        self, left: Batch, right: Batch, index: KeySortedIndex, starts: Integers, counts: Integers
    ) -> Iterator[Batch]:
        """Yield the join of `left` with `right`, after the residual conditions and according to the join
        type.

        The candidates of left row `i` are at the positions `[starts[i], starts[i] + counts[i])` of `index`.
        """
        join_type = self._join_type
        emits_pairs = join_type in (JoinType.INNER, JoinType.LEFT)
        has_match: Booleans = np.zeros(left.length, np.bool_) if self._has_residual else counts > 0
        if emits_pairs or self._has_residual:
            for pairs in self._find_matching_pairs(left, right, index, starts, counts):
                if join_type is not JoinType.INNER:
                    has_match[to_numpy(pairs.get_array(_LEFT_INDEX), np.int64)] = True
                if emits_pairs:
                    yield pairs
        if join_type is not JoinType.INNER:
            unpaired = left.select(np.flatnonzero(has_match if join_type is JoinType.SEMI else ~has_match))
            no_match = np.zeros(unpaired.length, np.bool_)
            yield attach_matches(unpaired, right, np.zeros(unpaired.length, np.int64), no_match)

    def _find_matching_pairs(
        self, left: Batch, right: Batch, index: KeySortedIndex, starts: Integers, counts: Integers
    ) -> Iterator[Batch]:
        """Yield the pairs of `left` and `right` rows that meet the residual conditions, with `_LEFT_INDEX`.

        The candidates of left row `i` are at the positions `[starts[i], starts[i] + counts[i])` of `index`.
        """
        for chunk in split_by_total(counts, self.config.batch_rows):
            right_indices = index.row_indices[concat_ranges(starts[chunk], counts[chunk])]
            if not len(right_indices):
                continue
            left_indices = np.repeat(np.arange(chunk.start, chunk.stop), counts[chunk])
            pairs = attach_matches(left.select(left_indices), right, right_indices)
            yield from self._residual_filter(
                pairs.with_columns({_LEFT_INDEX: from_numpy(left_indices, pa.int64())})
            )
