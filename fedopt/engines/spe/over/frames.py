"""Aggregates over a frame of preceding rows, for rows sorted by key and time. Nothing is subtracted."""

from typing import NamedTuple

import numpy as np

from fedopt.engines.spe.aggregate.accumulator_set import AccumulatorSet
from fedopt.engines.spe.keyed_buffer import KeySortedIndex
from fedopt.engines.spe.supported import AggregateDecomposition
from fedopt.execution.batch import Batch, ColumnarValue, Integers
from fedopt.execution.snapshots import Stateful
from fedopt.plan.expressions import Column
from fedopt.plan.nodes import WindowFrame
from fedopt.state.arrays import ensure_capacity
from fedopt.state.jit import INTEGERS, READ_INTEGERS, compile_kernel


class FrameBounds(NamedTuple):
    """For each position of a `KeySortedIndex`, its frame `[start, stop)`. Neither bound moves backward."""

    starts: Integers
    stops: Integers


@compile_kernel(READ_INTEGERS, READ_INTEGERS, *[INTEGERS] * 4)
def _plan_sliding_frames(
    starts: Integers,
    stops: Integers,
    suffix_indices: Integers,
    prefix_indices: Integers,
    previous_positions: Integers,
    next_positions: Integers,
) -> None:
    """Split the positions into segments, so that each frame is a segment's suffix and the next one's prefix.

    This is the two-stacks algorithm. The frame of position `i` is `[starts[i], stops[i])`.
    `suffix_indices[i]` receives the first position of its suffix, and `prefix_indices[i]` the last of its
    prefix. `previous_positions` and `next_positions` receive each position's neighbors in its segment.
    `len(starts)` stands for no position.
    """
    no_position = len(starts)
    for position in range(no_position):
        previous_positions[position] = position - 1
        next_positions[position] = position + 1
    previous_positions[0] = no_position
    segment_start = 0
    for position in range(no_position):
        start, stop = starts[position], stops[position]
        if start > segment_start:
            segment_start = stop
            next_positions[segment_start - 1] = no_position
            if segment_start < no_position:
                previous_positions[segment_start] = no_position
        suffix_indices[position] = start if start < segment_start else no_position
        prefix_indices[position] = stop - 1 if stop > segment_start else no_position


class FrameAggregates(Stateful, stored_keys={"_evicted_states": "dropped"}):
    """The aggregate functions of an `OVER` clause that have the same `frame`."""

    def __init__(self, frame: WindowFrame, decomposition: AggregateDecomposition | None) -> None:
        self.frame = frame
        self._accumulators = AccumulatorSet(decomposition)
        self._accumulators.add_value_counters()  # A frame can be empty, even without NULLs.
        self._merge_functions = self._accumulators.merge_functions
        self._evicted_states = [function.create_identity_states(0) for function in self._merge_functions]
        """For a frame without a start: by key id, the aggregate of the rows that are no longer retained."""

    def compute(
        self,
        rows: Batch,
        index: KeySortedIndex,
        bounds: FrameBounds,
        output_positions: Integers,
        first_retained_positions: Integers,
    ) -> dict[Column, ColumnarValue]:
        """Return the `OVER` aggregates of the rows at `output_positions` of `index`, by result column.

        `rows` has all retained and new rows, `index` sorts them by key and time, and `bounds` has each
        position's frame. `first_retained_positions` has by key id the first position that the caller keeps.
        Earlier rows must not be passed again: for an `UNBOUNDED PRECEDING` frame, this call merges them into
        `_evicted_states`.
        """
        row_states = self._accumulators.compute_states(rows)
        sorted_states = [states.take(index.row_indices, axis=0) for states in row_states]
        if self.frame.start is None:
            frame_states = self._merge_cumulative_frames(
                sorted_states, index, bounds.stops, output_positions, first_retained_positions
            )
        else:
            frame_states = self._merge_sliding_frames(sorted_states, bounds, output_positions)
        return self._accumulators.finalize(frame_states, len(output_positions))

    def _merge_cumulative_frames(
        self,
        sorted_states: list[Integers],
        index: KeySortedIndex,
        frame_stops: Integers,
        output_positions: Integers,
        first_retained_positions: Integers,
    ) -> list[Integers]:
        """Return for each accumulator the states of the `UNBOUNDED PRECEDING` frames at `output_positions`.

        `frame_stops` has the exclusive end of each position's frame. Also merges each key's rows before
        `first_retained_positions` into `_evicted_states`.
        """
        # The scan's array has one state for each position, followed by each key's evicted state.
        row_count = len(frame_stops)
        key_count = len(first_retained_positions)
        evicted_indices = row_count + np.arange(key_count)
        positions = np.arange(row_count)
        previous_indices = positions - 1
        non_empty_keys = np.flatnonzero(index.counts)
        previous_indices[index.starts[non_empty_keys]] = evicted_indices[non_empty_keys]

        key_ids = index.key_ids[output_positions]
        stops = frame_stops[output_positions]
        result_indices = np.where(stops > index.starts[key_ids], stops - 1, row_count + key_ids)
        evicts_rows = first_retained_positions > index.starts
        new_evicted_indices = np.where(evicts_rows, first_retained_positions - 1, evicted_indices)

        frame_states = []
        for accumulator_index, function in enumerate(self._merge_functions):
            evicted_states = ensure_capacity(
                self._evicted_states[accumulator_index], key_count, function.identity
            )
            prefixes = np.concatenate([sorted_states[accumulator_index], evicted_states[:key_count]])
            function.merge(prefixes, positions, prefixes, previous_indices, prefixes, positions)
            self._evicted_states[accumulator_index] = prefixes.take(new_evicted_indices, axis=0)
            frame_states.append(prefixes.take(result_indices, axis=0))
        return frame_states

    def _merge_sliding_frames(
        self, sorted_states: list[Integers], bounds: FrameBounds, output_positions: Integers
    ) -> list[Integers]:
        """Return for each accumulator the states of the frames `bounds` at `output_positions`.

        Each frame is merged from one suffix and one prefix. Overwrites `sorted_states`.
        """
        row_count = len(bounds.starts)
        suffix_indices, prefix_indices, previous_positions, next_positions = np.empty(
            (4, row_count), np.int64
        )
        _plan_sliding_frames(
            bounds.starts, bounds.stops, suffix_indices, prefix_indices, previous_positions, next_positions
        )
        positions = np.arange(row_count)
        reversed_positions = positions[::-1].copy()
        reversed_next_positions = next_positions[::-1].copy()
        frame_states = []
        for function, states in zip(self._merge_functions, sorted_states, strict=True):
            suffixes = np.concatenate([states, function.create_identity_states(1)])
            prefixes = suffixes.copy()
            function.merge(prefixes, positions, prefixes, previous_positions, prefixes, positions)
            function.merge(
                suffixes, reversed_positions, suffixes, reversed_positions, suffixes, reversed_next_positions
            )
            function.merge(states, positions, suffixes, suffix_indices, prefixes, prefix_indices)
            frame_states.append(states.take(output_positions, axis=0))
        return frame_states
