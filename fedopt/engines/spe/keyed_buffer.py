"""The rows that a time-ordered operator retains, and a view of them sorted by key and time."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from fedopt.execution.batch import Batch, Booleans, Integers
from fedopt.execution.window_operator import TimeOrderedOperator
from fedopt.plan.expressions import Column
from fedopt.state.arrays import concat_ranges
from fedopt.state.compaction import KeyCompactor, KeyedState, KeyRemapping
from fedopt.state.hash_table import assign_row_numbers
from fedopt.state.jit import INTEGER, INTEGERS, READ_INTEGERS, compile_kernel, unsigned
from fedopt.state.key_table import KeyTable

_CHUNK_ROWS_PER_RETAINED_ROW = 8


@compile_kernel(READ_INTEGERS, READ_INTEGERS, INTEGERS, READ_INTEGERS, READ_INTEGERS, INTEGER, INTEGERS)
def _advance_cursors(
    sorted_times: Integers,
    stops: Integers,
    cursors: Integers,
    key_ids: Integers,
    times: Integers,
    offset: int,
    positions: Integers,
) -> None:
    """Write to `positions[row]` the first position of the row's key with a time above `times[row] + offset`.

    A key's positions in `sorted_times` are `[cursors[key_id], stops[key_id])`. `cursors` is updated in place
    and only moves forward, so each key's `times` must be ascending.
    """
    for row in range(len(key_ids)):
        key_id = key_ids[row]
        cursor = cursors[key_id]
        while cursor < stops[key_id] and sorted_times[unsigned(cursor)] <= times[row] + offset:
            cursor += 1
        positions[row] = cursors[key_id] = cursor


class KeySortedIndex:
    """A stable counting sort of rows by key id. A *position* is an index in the sorted order.

    `counts`, `starts` and `stops` are by key id. They have one more key, without rows, for `ABSENT` to index.
    """

    def __init__(self, key_ids: Integers, times: Integers, key_count: int) -> None:
        self.counts = np.bincount(key_ids, minlength=key_count + 1)
        self.stops = np.cumsum(self.counts)
        self.starts = self.stops - self.counts
        self.positions = np.empty(len(key_ids), np.int64)
        """The position of each row."""
        assign_row_numbers(key_ids, self.starts.copy(), self.positions)
        self.row_indices = np.empty(len(key_ids), np.int64)
        """The row at each position."""
        self.row_indices[self.positions] = np.arange(len(key_ids))
        self._unsorted_times = times

    @cached_property
    def times(self) -> Integers:
        """The time at each position."""
        return self._unsorted_times.take(self.row_indices)

    @cached_property
    def key_ids(self) -> Integers:
        """The key id at each position."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def find_upper_bounds(self, key_ids: Integers, times: Integers, offset: int) -> Integers:
        """Return for each `i` the first position of `key_ids[i]` with a time above `times[i] + offset`.

        If there is none, the result is the key's entry of `stops`. Each key's `times` must be ascending.
        """
        positions = np.empty(len(key_ids), np.int64)
        _advance_cursors(self.times, self.stops, self.starts.copy(), key_ids, times, offset, positions)
        return positions

    def find_upper_bound_by_key(self, time: int) -> Integers:
        """Return by key id the first position with a time above `time`, or else the key's stop."""
        key_count = len(self.counts)
        return self.find_upper_bounds(np.arange(key_count), np.zeros(key_count, np.int64), time)


class KeyedBuffer(
    KeyedState, stored_keys={"key_table": "table", "batch": "batch", "times": "times", "key_ids": "ids"}
):
    """Rows with their times and key ids. The rows of each key are in order of time."""

    def __init__(self, key_columns: Sequence[Column], columns: Iterable[Column]) -> None:
        self._key_columns = key_columns
        self.key_table = KeyTable([key.type for key in key_columns])
        self._compactor = KeyCompactor(self.key_table)
        self.batch = Batch.create_empty(columns)
        self.times = np.empty(0, np.int64)
        self.key_ids = np.empty(0, np.int64)

    @property
    def row_count(self) -> int:
        return len(self.key_ids)

    def append(self, batch: Batch, times: Integers) -> None:
        """Add the rows of `batch`, whose `times` are ascending and follow those of all earlier rows."""
        key_ids = self.key_table.get_ids([batch.get_array(key) for key in self._key_columns], batch.length)
        batch = batch.project(self.batch.columns)
        if len(self.key_ids):
            batch = Batch.concat([self.batch, batch])
            times = np.concatenate([self.times, times])
            key_ids = np.concatenate([self.key_ids, key_ids])
        self.batch = batch
        self.times = times
        self.key_ids = key_ids

    def build_index(self) -> KeySortedIndex:
        """Return a new index of the current rows by key and time. It is stale once the rows change."""
        return KeySortedIndex(self.key_ids, self.times, self.key_table.key_count)

    def retain_rows(self, row_indices: Integers) -> None:
        """Drop all rows but those at `row_indices`, which must keep each key's rows in order."""
        self.batch = self.batch.select(row_indices).materialize()
        self.times = self.times[row_indices]
        self.key_ids = self.key_ids[row_indices]

    def retain_suffixes(self, index: KeySortedIndex, first_positions: Integers) -> None:
        """Drop the rows of each key that precede its entry of `first_positions` in `index`."""
        self.retain_rows(index.row_indices[concat_ranges(first_positions, index.stops - first_positions)])

    def evict_unused_keys(self) -> None:
        """Evict the keys without rows from `key_table` if they are the majority, which renumbers key ids."""
        self._compactor.compact_if_needed([self], max_live_size=len(self.key_ids))

    def mark_live_keys(self, is_live: Booleans) -> None:
        is_live[self.key_ids] = True

    def compact(self, remapping: KeyRemapping) -> None:
        self.key_ids = remapping.new_ids[self.key_ids]


class KeyedTimeOrderedOperator(TimeOrderedOperator):
    """A time-ordered operator that retains its rows in a `KeyedBuffer`."""

    @property
    def evaluation_chunk_rows(self) -> int:
        """The target row count of one call of `evaluate`: one batch per input, to fit the CPU cache.

        It is at least `_CHUNK_ROWS_PER_RETAINED_ROW * retained_row_count`, since each call sorts the retained
        rows again.
        """
        return max(
            self.config.batch_rows * len(self.buffers), _CHUNK_ROWS_PER_RETAINED_ROW * self.retained_row_count
        )
