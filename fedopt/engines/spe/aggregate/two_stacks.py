"""Combines closed slices into overlapping windows, at a cost per window that is independent of its size.

This is the two-stacks algorithm, for all keys at once and only over the slices that have rows. An *entry* is
the partial aggregate of one slice and key. A window consists of a *front* of older entries and a *back* of
newer ones. A front entry holds the aggregate from itself to its key's last front entry, and a back entry
that from its key's first back entry to itself. So a key's result is its first front entry merged with its
last back entry. When the front runs out, the back is flipped to become it. Nothing is ever subtracted.

The kernel only plans which states to merge. Every accumulator then runs that plan on its states.

Checkpoints store these arrays, so a change of layout needs a new `state_version`:

- `entries[entry]` is `(_SLICE_START, _KEY_ID, _NEXT_IN_FRONT)`, in order of slice. Entry 0 stands for none.
- `states[2 * entry]` is the entry's state, which a flip replaces by its aggregate in the front.
  `states[2 * entry + 1]` is its aggregate in the back. Entry 0 has the identity in both.
- `stacks[key_id]` is `(_FIRST_IN_FRONT, _LAST_IN_BACK, _IS_ACTIVE)`.
- `active_keys` lists the keys with `_IS_ACTIVE`: those that were in the last window.
- `cursor` is `(_OLDEST, _FRONT_STOP, _BACK_STOP, _ACTIVE_COUNT, _NEXT_END)`. The front is the entries
  `[_OLDEST, _FRONT_STOP)`, and the back `[_FRONT_STOP, _BACK_STOP)`. `_NEXT_END` is the end of the first
  window that has not been emitted.
"""

from collections.abc import Iterator

import numpy as np

from fedopt.engines.spe.aggregate.merge_kernels import MergeFunction
from fedopt.engines.spe.aggregate.slice_store import PartialAggregates
from fedopt.execution.batch import Booleans, Integers
from fedopt.execution.snapshots import Snapshot
from fedopt.plan.event_time import WindowSpec
from fedopt.plan.time_domain import MIN_WATERMARK
from fedopt.state.arrays import ensure_capacity
from fedopt.state.compaction import KeyedState, KeyRemapping
from fedopt.state.jit import INTEGER, INTEGERS, MATRIX, compile_kernel

_SLICE_START, _KEY_ID, _NEXT_IN_FRONT = range(3)
_FIRST_IN_FRONT, _LAST_IN_BACK, _IS_ACTIVE = range(3)
_OLDEST, _FRONT_STOP, _BACK_STOP, _ACTIVE_COUNT, _NEXT_END = range(5)
# The rows of the kernel's outputs `steps` and `results`.
_STEP_OUTPUT, _STEP_LEFT, _STEP_RIGHT = range(3)
_RESULT_END, _RESULT_KEY_ID, _RESULT_FRONT, _RESULT_BACK = range(4)


@compile_kernel(MATRIX, INTEGER, MATRIX, INTEGERS, INTEGERS, *[INTEGER] * 6, MATRIX, MATRIX)
def _plan_windows(
    entries: Integers,
    entry_count: int,
    stacks: Integers,
    active_keys: Integers,
    cursor: Integers,
    slide: int,
    size: int,
    end_offset: int,
    is_cumulative: int,
    last_end: int,
    target_result_count: int,
    steps: Integers,
    results: Integers,
) -> tuple[int, int]:
    """Plan the two-stacks merges for the next windows that end by `last_end`, without computing them.

    Windows have `size` and `slide`, and end at `end_offset` modulo `slide`. If `is_cumulative`, they start
    only every `size`. Planning stops after the window that reaches `target_result_count` results.

    The first `entry_count` of `entries` are the per-slice, per-key partial aggregates. `stacks` has each
    key's stack tops, `active_keys` the keys of the last window, and `cursor` the position to resume from. All
    four are updated in place; the module docstring has their layout.

    Each column of `steps` receives one merge, as indices of states. Each column of `results` receives a
    window end, a key, and the two states to merge for its result after all steps. Return the numbers of steps
    and of results.
    """
    oldest, front_stop, back_stop = cursor[_OLDEST], cursor[_FRONT_STOP], cursor[_BACK_STOP]
    active_count = cursor[_ACTIVE_COUNT]
    end = cursor[_NEXT_END]
    step_count = result_count = 0
    while oldest < entry_count and result_count < target_result_count:
        # Skip the windows without entries.
        oldest_start = entries[oldest, _SLICE_START]
        next_end = max(end, oldest_start - (oldest_start - end_offset) % slide + slide)
        if next_end > last_end:
            break
        end = next_end

        # Push the entries that enter the window onto the back.
        while back_stop < entry_count and entries[back_stop, _SLICE_START] < end:
            key_id = entries[back_stop, _KEY_ID]
            steps[_STEP_OUTPUT, step_count] = 2 * back_stop + 1
            steps[_STEP_LEFT, step_count] = 2 * stacks[key_id, _LAST_IN_BACK] + 1
            steps[_STEP_RIGHT, step_count] = 2 * back_stop
            stacks[key_id, _LAST_IN_BACK] = back_stop
            if not stacks[key_id, _IS_ACTIVE]:
                stacks[key_id, _IS_ACTIVE] = 1
                active_keys[active_count] = key_id
                active_count += 1
            step_count += 1
            back_stop += 1

        # Pop the entries that leave the window.
        window_start = end - 1 - (end - 1 - end_offset) % size if is_cumulative else end - size
        while oldest < back_stop and entries[oldest, _SLICE_START] < window_start:
            if oldest < front_stop:
                stacks[entries[oldest, _KEY_ID], _FIRST_IN_FRONT] = entries[oldest, _NEXT_IN_FRONT]
            else:
                stacks[entries[oldest, _KEY_ID], _LAST_IN_BACK] = 0
            oldest += 1

        # If one of them was in the back, flip the rest of the back.
        if oldest > front_stop:
            for entry in range(back_stop - 1, oldest - 1, -1):
                key_id = entries[entry, _KEY_ID]
                next_entry = stacks[key_id, _FIRST_IN_FRONT]
                entries[entry, _NEXT_IN_FRONT] = next_entry
                steps[_STEP_OUTPUT, step_count] = 2 * entry
                steps[_STEP_LEFT, step_count] = 2 * entry
                steps[_STEP_RIGHT, step_count] = 2 * next_entry
                stacks[key_id, _FIRST_IN_FRONT] = entry
                stacks[key_id, _LAST_IN_BACK] = 0
                step_count += 1
            front_stop = back_stop

        # Emit each active key that still has an entry, and deactivate the others.
        first_result = result_count
        for index in range(active_count):
            key_id = active_keys[index]
            front_entry, back_entry = stacks[key_id, _FIRST_IN_FRONT], stacks[key_id, _LAST_IN_BACK]
            if front_entry or back_entry:
                active_keys[result_count - first_result] = key_id
                results[_RESULT_END, result_count] = end
                results[_RESULT_KEY_ID, result_count] = key_id
                results[_RESULT_FRONT, result_count] = 2 * front_entry
                results[_RESULT_BACK, result_count] = 2 * back_entry + 1
                result_count += 1
            else:
                stacks[key_id, _IS_ACTIVE] = 0
        active_count = result_count - first_result
        end += slide

    cursor[_OLDEST], cursor[_FRONT_STOP], cursor[_BACK_STOP] = oldest, front_stop, back_stop
    cursor[_ACTIVE_COUNT] = active_count
    cursor[_NEXT_END] = end
    return step_count, result_count


class TwoStacksAggregator(
    KeyedState,
    stored_keys={
        "_used_count": "count",
        "_entries": "cells",
        "_states": "states",
        "_stacks": "keys",
        "_active_keys": "listed",
        "_cursor": "cursor",
    },
):
    """Turns the partial aggregates of closed slices into those of hopping or cumulative windows."""

    def __init__(self, windows: WindowSpec, merge_functions: list[MergeFunction]) -> None:
        self._windows = windows
        self._merge_functions = list(merge_functions)
        self._used_count = 1
        """The number of rows of `_entries` in use, including entry 0."""
        self._entries = np.zeros((1, 3), np.int64)
        self._states = [function.create_identity_states(2) for function in merge_functions]
        self._stacks = np.zeros((0, 3), np.int64)
        self._active_keys = np.empty(0, np.int64)
        self._cursor = np.array([1, 1, 1, 0, MIN_WATERMARK])

    def add_slices(self, closed_slices: PartialAggregates, key_count: int) -> None:
        """Append `closed_slices`, which must be in order of time and follow all earlier slices.

        `key_count` is an exclusive upper bound on all key ids.
        """
        self._stacks = ensure_capacity(self._stacks, key_count, fill=0)
        self._active_keys = ensure_capacity(self._active_keys, key_count)
        if self._used_count + len(closed_slices) > len(self._entries):
            self._drop_expired_entries(len(closed_slices))
        start = self._used_count
        self._used_count = stop = start + len(closed_slices)
        self._entries[start:stop, _SLICE_START] = closed_slices.times
        self._entries[start:stop, _KEY_ID] = closed_slices.key_ids
        for states, slice_states in zip(self._states, closed_slices.states, strict=True):
            states[2 * start : 2 * stop : 2] = slice_states

    def add_value_counter(self) -> None:
        """Add an accumulator that counts the non-NULL values of an operand that has had no NULL so far.

        Existing entries start at 1, which marks them as having a value.
        """
        counts = np.ones((2 * len(self._entries), 1), np.int64)
        counts[:2] = 0
        self._merge_functions.append(MergeFunction.ADD)
        self._states.append(counts)

    def emit_windows(self, last_end: int, batch_rows: int) -> Iterator[PartialAggregates]:
        """Yield the states of the windows that end by `last_end`, in order, with their ends as `times`.

        Advances the cursor, so each window is yielded once. A batch has whole windows, and at least
        `batch_rows` results unless it is the last.
        """
        windows = self._windows
        # An entry takes one step when it is pushed, and one when it is flipped.
        steps = np.empty((3, 2 * (self._used_count - self._cursor[_FRONT_STOP])), np.int64)
        while True:
            results = np.empty((4, batch_rows + len(self._stacks)), np.int64)
            step_count, result_count = _plan_windows(
                self._entries,
                self._used_count,
                self._stacks,
                self._active_keys,
                self._cursor,
                windows.slide,
                windows.size,
                windows.offset + windows.size,
                windows.is_cumulative,
                last_end,
                batch_rows,
                steps,
                results,
            )
            output_indices, left_indices, right_indices = steps[:, :step_count]
            ends, key_ids, front_indices, back_indices = results[:, :result_count]
            result_indices = np.arange(result_count)
            window_states = []
            for function, states in zip(self._merge_functions, self._states, strict=True):
                function.merge(states, output_indices, states, left_indices, states, right_indices)
                merged_states = np.empty((result_count, states.shape[1]), np.int64)
                function.merge(merged_states, result_indices, states, front_indices, states, back_indices)
                window_states.append(merged_states)
            if not result_count:
                return
            # The ends go into the output, where a view would keep all of `results` in memory.
            yield PartialAggregates(ends.copy(), key_ids, window_states)

    def mark_live_keys(self, is_live: Booleans) -> None:
        is_live[self._live_key_ids] = True

    def compact(self, remapping: KeyRemapping) -> None:
        old_ids, new_ids = remapping
        self._live_key_ids[:] = new_ids[self._live_key_ids]
        active_keys = new_ids[self._active_keys[: self._cursor[_ACTIVE_COUNT]]]
        self._active_keys = ensure_capacity(active_keys, len(old_ids))
        self._stacks = ensure_capacity(self._stacks, len(new_ids), fill=0)[old_ids]

    def snapshot(self) -> Snapshot:
        """Drop the expired entries, and return the remaining state without unused capacity."""
        self._drop_expired_entries(0)
        return super().snapshot() | {
            "cells": self._entries[: self._used_count],
            "states": [states[: 2 * self._used_count] for states in self._states],
            "listed": self._active_keys[: self._cursor[_ACTIVE_COUNT]],
        }

    @property
    def _live_key_ids(self) -> Integers:
        """A view of the key id of each entry that a future window can contain."""
        return self._entries[self._cursor[_OLDEST] : self._used_count, _KEY_ID]

    def _drop_expired_entries(self, new_entry_count: int) -> None:
        """Drop the entries that no future window contains, and reserve capacity for `new_entry_count`."""
        dropped_count = int(self._cursor[_OLDEST]) - 1
        self._used_count = used_count = self._used_count - dropped_count
        capacity = (used_count + new_entry_count) * 3 // 2
        # The last dropped entry becomes entry 0.
        self._entries = _move_to_start(self._entries, dropped_count, used_count, capacity)
        for index, function in enumerate(self._merge_functions):
            states = _move_to_start(self._states[index], 2 * dropped_count, 2 * used_count, 2 * capacity)
            states[:2] = function.identity
            self._states[index] = states
        for entry_links in (self._entries[:used_count, _NEXT_IN_FRONT], self._stacks[:, :_IS_ACTIVE]):
            np.maximum(entry_links - dropped_count, 0, out=entry_links)
        self._cursor[:_ACTIVE_COUNT] -= dropped_count


def _move_to_start(matrix: Integers, start: int, row_count: int, capacity: int) -> Integers:
    """Return a matrix of about `capacity` rows that begins with `matrix[start : start + row_count]`.

    `matrix` itself is overwritten and returned if it has between 5/6 and 4 times `capacity` rows.
    """
    is_reusable = 5 * capacity <= 6 * len(matrix) <= 24 * capacity
    target = matrix if is_reusable else np.zeros((capacity, matrix.shape[1]), np.int64)
    target.reshape(-1)[: row_count * matrix.shape[1]] = matrix[start : start + row_count].reshape(-1)
    return target
