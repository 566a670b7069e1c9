"""The partial aggregates of open slices: one entry for each slice and key that has rows."""

from dataclasses import dataclass

import numpy as np

from fedopt.engines.spe.aggregate.merge_kernels import MergeFunction
from fedopt.execution.batch import Booleans, Integers
from fedopt.execution.snapshots import Snapshot
from fedopt.plan.event_time import WindowSpec
from fedopt.plan.time_domain import MIN_WATERMARK
from fedopt.state.arrays import ensure_capacity
from fedopt.state.compaction import KeyedState, KeyRemapping
from fedopt.state.hash_table import MAX_CACHED_KEYS, PREFETCH_DISTANCE
from fedopt.state.jit import INTEGER, INTEGERS, READ_INTEGERS, compile_kernel, prefetch, unsigned

_MIN_SORTED_ENTRIES = 65_536
"""Fewer entries are not worth sorting early, and the cache may always have this many lines."""
_MIN_SEGMENT_ROWS = 4_096

# The words of a cache line.
_LINE_WIDTH = 2
_SLICE_START, _SEQUENCE_NUMBER = range(_LINE_WIDTH)


@dataclass(slots=True)
class PartialAggregates:
    """Parallel arrays with one entry for each time and key."""

    times: Integers
    """The start of a slice or, for the states of a whole window, its end."""
    key_ids: Integers
    states: list[Integers]
    """One matrix for each accumulator."""

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, entries: slice) -> PartialAggregates:
        states = [matrix[entries] for matrix in self.states]
        return PartialAggregates(self.times[entries], self.key_ids[entries], states)


@compile_kernel(
    READ_INTEGERS, READ_INTEGERS, *[INTEGER] * 3, INTEGERS, INTEGER, INTEGERS, INTEGERS, INTEGER, INTEGERS
)
def _assign_entries(
    times: Integers,
    key_ids: Integers,
    slice_length: int,
    slice_offset: int,
    way_count: int,
    cache: Integers,
    first_sequence_number: int,
    entry_starts: Integers,
    entry_key_ids: Integers,
    entry_count: int,
    entry_indices: Integers,
) -> tuple[int, bool]:
    """Write to `entry_indices` the index of the log entry for each row's time slice and key.

    Slices are `slice_length` long and start at `slice_offset` modulo that length. `cache` finds recent
    entries: it has `way_count` lines `(_SLICE_START, _SEQUENCE_NUMBER)` per key, a power of two. An entry's
    sequence number is its index plus `first_sequence_number`.

    A cache miss appends the slice start to `entry_starts` and the key to `entry_key_ids`, which have
    `entry_count` entries in use and capacity for all rows. Return the new entry count, and whether the
    appended entries kept the order of slices.
    """
    current_start = MIN_WATERMARK
    current_slice = 0
    is_sorted = True
    should_prefetch = len(cache) > _LINE_WIDTH * MAX_CACHED_KEYS
    for row in range(len(key_ids)):
        if way_count == 1:
            if unsigned(times[row] - current_start) >= unsigned(slice_length):
                current_start = slice_offset + (times[row] - slice_offset) // slice_length * slice_length
            start = current_start
            way = 0
        else:  # Rows a little out of order alternate between two slices, which must cost no branch.
            if unsigned(times[row] - current_start + slice_length) >= unsigned(2 * slice_length):
                current_slice = (times[row] - slice_offset) // slice_length
                current_start = slice_offset + current_slice * slice_length
            relative_slice = (times[row] - current_start) >> 63  # -1 for the previous slice, else 0
            start = current_start - (slice_length & relative_slice)
            way = (current_slice + relative_slice) & (way_count - 1)
        if should_prefetch and row + 2 * PREFETCH_DISTANCE < len(key_ids):
            prefetch(cache, _LINE_WIDTH * (key_ids[row + 2 * PREFETCH_DISTANCE] * way_count + way))
        line = _LINE_WIDTH * (key_ids[row] * way_count + way)
        entry = cache[unsigned(line + _SEQUENCE_NUMBER)] - first_sequence_number
        if entry < 0 or cache[unsigned(line + _SLICE_START)] != start:
            is_sorted &= entry_count == 0 or entry_starts[entry_count - 1] <= start
            entry = entry_count
            entry_starts[entry] = start
            entry_key_ids[entry] = key_ids[row]
            cache[line + _SLICE_START] = start
            cache[line + _SEQUENCE_NUMBER] = first_sequence_number + entry
            entry_count += 1
        entry_indices[row] = entry
    return entry_count, is_sorted


class SliceStore(KeyedState):
    """A log of partial aggregates by slice and key, with a set-associative cache in place of an index.

    Each key has some cache lines, its *ways*, which the slices use in turn. A line holds the start of a
    slice and the sequence number of its entry. No sequence number is reused, so a line needs no update when
    its entry is removed. Rows out of order can miss the cache and append a second entry for a slice and key,
    which `_sort_and_merge` removes.
    """

    def __init__(self, slices: WindowSpec, merge_functions: list[MergeFunction]) -> None:
        self._slices = slices
        self._merge_functions = list(merge_functions)
        self._key_count = 0
        self._cache = np.zeros(0, np.int64)
        self._way_count = 1
        no_states = [function.create_identity_states(0) for function in merge_functions]
        self._log = PartialAggregates(np.empty(0, np.int64), np.empty(0, np.int64), no_states)
        self._log_length = 0
        """The number of entries in `_log`. The rest is unused capacity."""
        self._first_sequence_number = 1
        self._is_sorted = True
        """Whether the log is in order of slice, in which case it has no duplicates."""
        self._length_when_sorted = 0

    def add(self, times: Integers, key_ids: Integers, key_count: int, states: list[Integers]) -> None:
        """Merge the `states` of each row into the entry for the slice of its time and its key id.

        `states` has one matrix per accumulator. `key_count` is an exclusive upper bound on all key ids.
        """
        self._key_count = key_count
        if self._way_count > 1 and _LINE_WIDTH * self._way_count * key_count > len(self._cache):
            self._sort_and_merge()  # This chooses the number of ways anew before the cache grows.
        segment_starts = self._find_slice_segments(times) if key_count == 1 else None
        if segment_starts is not None:
            # Merged one by one into the same entry, each row would wait for the one before.
            states = [
                function.reduce_segments(row_states, segment_starts)
                for function, row_states in zip(self._merge_functions, states, strict=True)
            ]
            times = times[segment_starts]
            key_ids = key_ids[segment_starts]
        self._append(times, key_ids, states)
        if not self._is_sorted and self._log_length > 2 * self._length_when_sorted + _MIN_SORTED_ENTRIES:
            self._sort_and_merge()

    def add_value_counter(self) -> None:
        """Add an accumulator that counts the non-NULL values of an operand that has had no NULL so far.

        Existing entries start at 1, which marks them as having a value.
        """
        self._merge_functions.append(MergeFunction.ADD)
        self._log.states.append(np.ones((len(self._log), 1), np.int64))

    def pop_closed_slices(self, stop_time: int) -> PartialAggregates:
        """Remove and return the entries of the slices that start before `stop_time`, in order of slice."""
        if not self._is_sorted and self._log.times[: self._log_length].min() < stop_time:
            self._sort_and_merge()
        closed_count = 0
        if self._is_sorted:
            closed_count = int(self._log.times[: self._log_length].searchsorted(stop_time))
        closed_entries = self._log[:closed_count]
        if closed_count:
            self._log = self._log[closed_count:]
            self._log_length -= closed_count
            self._length_when_sorted = self._log_length
            self._first_sequence_number += closed_count
        return closed_entries

    def mark_live_keys(self, is_live: Booleans) -> None:
        is_live[self._log.key_ids[: self._log_length]] = True

    def compact(self, remapping: KeyRemapping) -> None:
        key_ids = self._log.key_ids[: self._log_length]
        key_ids[:] = remapping.new_ids[key_ids]
        self._key_count = len(remapping.old_ids)
        self._cache = np.zeros(0, np.int64)
        self._sort_and_merge()

    def snapshot(self) -> Snapshot:
        """Return the slice start, key id and partial state of each entry."""
        entries = self._log[: self._log_length]
        return {"starts": entries.times, "keys": entries.key_ids, "states": entries.states}

    def restore(self, snapshot: Snapshot) -> None:
        key_ids = snapshot["keys"]
        if len(key_ids):
            self.add(snapshot["starts"], key_ids, key_ids.max() + 1, snapshot["states"])

    def _find_slice_segments(self, times: Integers) -> Integers | None:
        """Return the index in `times` of the first row of each non-empty slice.

        Return None unless `times` is ascending and has at least `_MIN_SEGMENT_ROWS` rows per spanned slice.
        """
        first_start = self._slices.floor_to_end(int(times[0]))
        slice_length = self._slices.slide
        slice_count = (int(times[-1]) - first_start) // slice_length + 1
        if not 0 < slice_count <= len(times) // _MIN_SEGMENT_ROWS or (times[1:] < times[:-1]).any():
            return None
        return np.unique(times.searchsorted(first_start + slice_length * np.arange(slice_count)))

    def _append(self, times: Integers, key_ids: Integers, states: list[Integers]) -> None:
        """Merge each row's `states` into the cached log entry of its slice and key, or append a new entry.

        Grows the log and the cache as needed, and clears `_is_sorted` if a new entry is out of order.
        """
        old_length = self._log_length
        if old_length + len(key_ids) > len(self._log):
            entries = self._log[:old_length]
            capacity = 2 * (old_length + len(key_ids))
            self._log = PartialAggregates(
                ensure_capacity(entries.times, capacity),
                ensure_capacity(entries.key_ids, capacity),
                [ensure_capacity(matrix, capacity) for matrix in entries.states],
            )
        self._cache = ensure_capacity(self._cache, _LINE_WIDTH * self._way_count * self._key_count, fill=0)
        entry_indices = np.empty(len(key_ids), np.int64)
        new_length, is_sorted = _assign_entries(
            times,
            key_ids,
            self._slices.slide,
            self._slices.offset,
            self._way_count,
            self._cache,
            self._first_sequence_number,
            self._log.times,
            self._log.key_ids,
            old_length,
            entry_indices,
        )
        self._log_length = new_length
        # A key can return to an earlier entry's slice only by way of an entry that breaks the order.
        self._is_sorted &= is_sorted
        for function, log_states, row_states in zip(
            self._merge_functions, self._log.states, states, strict=True
        ):
            if new_length - old_length == len(key_ids):  # Each row has a new entry.
                log_states[old_length:new_length] = row_states
            else:
                log_states[old_length:new_length] = function.identity
                function.accumulate(log_states, entry_indices, row_states)

    def _sort_and_merge(self) -> None:
        """Sort the log by slice, merge its duplicate entries, and choose the number of ways."""
        entries = self._log[: self._log_length]
        if not len(entries):
            self._way_count = 1
            return
        slice_indices = (entries.times - entries.times.min()) // self._slices.slide
        last_slice = int(slice_indices.max())
        # numpy sorts narrow integers with a radix sort.
        order = np.argsort(slice_indices.astype(np.min_scalar_type(last_slice)), kind="stable")
        # Each open slice gets a way, if that takes little more memory than the entries.
        min_way_count = min(last_slice + 1, max(len(entries), _MIN_SORTED_ENTRIES) // self._key_count)
        self._way_count = 1 << max(min_way_count - 1, 0).bit_length()

        self._log = entries[:0]
        self._log_length = 0
        self._first_sequence_number += len(entries)
        self._is_sorted = True
        sorted_states = [matrix.take(order, axis=0) for matrix in entries.states]
        self._append(entries.times[order], entries.key_ids[order], sorted_states)
        self._length_when_sorted = self._log_length
