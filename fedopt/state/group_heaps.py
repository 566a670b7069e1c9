"""A list of entry ids for each group, all in one array. With an order, each list is a heap or is sorted.

The kernels share these arrays:

- `items` holds the entry ids of all lists. A full list moves to the end, with twice the capacity.
- `lists[group]` is `(_START, _USED, _CAPACITY, _LIVE)`. The list is `items[_START : _START + _USED]`, and
  `_LIVE` excludes the removed entries that are still in it.
- `positions[entry]` is the index of an entry in an unordered list, or `_REMOVED` or 0 for one in a heap. It
  is empty if entries cannot be removed.
- `ordering` has the sort keys of all entries: see `_Ordering`.
- `mode` is `_UNORDERED`, `_HEAP`, or the maximum length of a sorted list.
"""

import numpy as np

from fedopt.execution.batch import Batch, Integers
from fedopt.plan.nodes.over import Order
from fedopt.state.arrays import concat_ranges, ensure_capacity, get_validity
from fedopt.state.fixed_width import encode_sort_keys
from fedopt.state.hash_table import PREFETCH_DISTANCE
from fedopt.state.jit import (
    BYTES,
    INTEGER,
    INTEGERS,
    MATRIX,
    READ_INTEGERS,
    compile_inline,
    compile_kernel,
    make_tuple_type,
    prefetch,
)
from fedopt.state.string_dictionary import Bytes, StringDictionary

_LIST_WIDTH = 4
_START, _USED, _CAPACITY, _LIVE = range(_LIST_WIDTH)
_HEAP = -1
_UNORDERED = -2
_REMOVED = -1
"""The position of an entry that was removed from a heap. It stays there until it reaches the root."""
_INITIAL_ITEM_CAPACITY = 256

type _Ordering = tuple[Integers, Integers, Integers, Bytes]
"""`(sort_keys, string_directions, string_offsets, string_data)`.

`sort_keys[entry]` has two words for each sort column: the order of NULL, and the value. Where
`string_directions[word]` is not 0, the word is the id of a string, which sorts ascending (1) or descending.
"""
_ORDERING = make_tuple_type(MATRIX, INTEGERS, INTEGERS, BYTES)


@compile_inline
def _is_before(ordering: _Ordering, entry: int, other_entry: int) -> bool:
    """Return whether `entry` sorts before `other_entry`. Of two that tie, the lower id is first."""
    sort_keys, string_directions, string_offsets, string_data = ordering
    for word in range(sort_keys.shape[1]):
        value, other_value = sort_keys[entry, word], sort_keys[other_entry, word]
        if value == other_value:
            continue
        if not string_directions[word]:
            return bool(value < other_value)
        index, other_index = string_offsets[value], string_offsets[other_value]
        stop, other_stop = string_offsets[value + 1], string_offsets[other_value + 1]
        while index < stop and other_index < other_stop and string_data[index] == string_data[other_index]:
            index += 1
            other_index += 1
        is_less = index == stop or (
            other_index < other_stop and string_data[index] < string_data[other_index]
        )
        return bool(is_less == (string_directions[word] > 0))
    return entry < other_entry


@compile_inline
def _insert_into_heap(ordering: _Ordering, items: Integers, start: int, position: int, entry: int) -> None:
    """Put `entry` at the free `position` of the heap that begins at `items[start]`, and sift it up.

    `position` is relative to `start`, and `ordering` has the sort keys of all entries.
    """
    while position and _is_before(ordering, entry, items[start + (position - 1) // 2]):
        items[start + position] = items[start + (position - 1) // 2]
        position = (position - 1) // 2
    items[start + position] = entry


@compile_kernel(_ORDERING, INTEGERS, INTEGER, INTEGER)
def _pop_root(ordering: _Ordering, items: Integers, start: int, new_length: int) -> None:
    """Remove the root of the heap that begins at `items[start]`, which leaves `new_length` entries.

    The heap order is restored by the sort keys in `ordering`.
    """
    position = 0
    child = 1
    while child < new_length:
        # Choose the smaller child without a branch, which would be mispredicted half of the time.
        child += child + 1 < new_length and _is_before(
            ordering, items[start + child + 1], items[start + child]
        )
        items[start + position] = items[start + child]
        position = child
        child = 2 * child + 1
    _insert_into_heap(ordering, items, start, position, items[start + new_length])


@compile_inline
def _reserve_item(lists: Integers, items: Integers, group: int, allocated_count: int) -> int:
    """Ensure capacity for one more entry in the list of `group`, moving a full list to the end of `items`.

    `lists[group]` has the list's start, length and capacity in `items`, of which the first `allocated_count`
    are allocated. Return the new `allocated_count`, or -1 if `items` is too small.
    """
    start, used = lists[group, _START], lists[group, _USED]
    capacity = max(2 * used, 1)
    if used < lists[group, _CAPACITY]:
        return allocated_count
    if allocated_count + capacity > len(items):
        return -1
    for position in range(used):
        items[allocated_count + position] = items[start + position]
    lists[group, _START] = allocated_count
    lists[group, _CAPACITY] = capacity
    return int(allocated_count + capacity)


@compile_kernel(_ORDERING, MATRIX, INTEGERS, INTEGERS, READ_INTEGERS, READ_INTEGERS, *[INTEGER] * 3)
def _insert_entries(
    ordering: _Ordering,
    lists: Integers,
    items: Integers,
    positions: Integers,
    group_ids: Integers,
    entry_ids: Integers,
    mode: int,
    start_row: int,
    allocated_count: int,
) -> tuple[int, int]:
    """Insert `entry_ids[row]` into the list of `group_ids[row]`, for each row from `start_row` on.

    `mode` is `_UNORDERED`, `_HEAP`, or the maximum length of a sorted list, which drops its last entry when
    full. `ordering` has the sort keys. `lists[group]` locates a list in `items`, of which the first
    `allocated_count` are allocated. `positions` tracks each entry for removal, and is empty if that is
    unsupported.

    Return the first row that was not processed because `items` is full, or `len(entry_ids)`, and the new
    `allocated_count`.
    """
    for row in range(start_row, len(entry_ids)):
        if row + 2 * PREFETCH_DISTANCE < len(entry_ids):
            prefetch(lists, _LIST_WIDTH * group_ids[row + 2 * PREFETCH_DISTANCE])
            later_group = group_ids[row + PREFETCH_DISTANCE]
            prefetch(items, lists[later_group, _START] + lists[later_group, _USED])
        group, entry = group_ids[row], entry_ids[row]
        position = lists[group, _USED]
        if len(positions) and positions[entry] == _REMOVED:  # It is still in the heap.
            positions[entry] = 0
            lists[group, _LIVE] += 1
            continue
        if position == mode:  # A sorted list is full, so the entry can only replace its last.
            if not position or not _is_before(ordering, entry, items[lists[group, _START] + position - 1]):
                continue
            position -= 1
        else:
            new_allocated_count = _reserve_item(lists, items, group, allocated_count)
            if new_allocated_count < 0:
                return row, allocated_count
            allocated_count = new_allocated_count
            lists[group, _USED] = position + 1
            lists[group, _LIVE] += 1
        start = lists[group, _START]
        if mode >= 0:
            while position and _is_before(ordering, entry, items[start + position - 1]):
                items[start + position] = items[start + position - 1]
                position -= 1
            items[start + position] = entry
        elif mode == _HEAP:
            _insert_into_heap(ordering, items, start, position, entry)
        else:
            items[start + position] = entry
            if len(positions):
                positions[entry] = position
    return len(entry_ids), allocated_count


@compile_kernel(MATRIX, INTEGERS, INTEGERS, READ_INTEGERS, READ_INTEGERS, INTEGER)
def _remove_entries(
    lists: Integers, items: Integers, positions: Integers, group_ids: Integers, entry_ids: Integers, mode: int
) -> None:
    """Remove `entry_ids[row]` from the list of `group_ids[row]`, which `lists` locates in `items`.

    If `mode` is `_HEAP`, the entry is only marked `_REMOVED` in `positions`: repairing a large heap misses
    the CPU cache at each level, and most entries never come near the root. Otherwise the list is unordered,
    and its last entry moves to the index `positions[entry]`.
    """
    for row in range(len(entry_ids)):
        group, entry = group_ids[row], entry_ids[row]
        lists[group, _LIVE] -= 1
        if mode == _HEAP:
            positions[entry] = _REMOVED
        else:
            lists[group, _USED] -= 1
            start, position = lists[group, _START], positions[entry]
            last_entry = items[start + lists[group, _USED]]
            items[start + position] = last_entry
            positions[last_entry] = position


@compile_kernel(_ORDERING, MATRIX, INTEGERS, INTEGERS, READ_INTEGERS, READ_INTEGERS, INTEGERS)
def _find_top_entries(
    ordering: _Ordering,
    lists: Integers,
    items: Integers,
    positions: Integers,
    group_ids: Integers,
    counts: Integers,
    top_entries: Integers,
) -> None:
    """Write the first `counts[row]` live entries of the heap of each `group_ids[row]` to `top_entries`.

    They are concatenated, each group sorted by `ordering`. `lists` locates the heaps in `items`. Live entries
    stay in their heap, and those marked `_REMOVED` in `positions` are dropped when they reach the root.
    """
    output_start = 0
    for row in range(len(group_ids)):
        start, used = lists[group_ids[row], _START], lists[group_ids[row], _USED]
        count = counts[row]
        rank = 0
        while rank < count:
            entry = items[start]
            if positions[entry] == _REMOVED:
                positions[entry] = 0
            else:
                top_entries[output_start + rank] = entry
                rank += 1
            if rank < count:
                used -= 1
                _pop_root(ordering, items, start, used)
        for rank in range(count - 1):
            _insert_into_heap(ordering, items, start, used, top_entries[output_start + rank])
            used += 1
        lists[group_ids[row], _USED] = used
        output_start += count


class GroupHeaps:
    """The entry ids of each group.

    Without an `order`, a group's list is unordered. With one, it is a binary heap, which requires
    `supports_removal`. With a `limit` too, it is sorted, and entries past the first `limit` are dropped.
    """

    def __init__(self, order: Order | None, limit: int | None, *, supports_removal: bool) -> None:
        if order is None:
            self._mode = _UNORDERED
        else:
            self._mode = _HEAP if limit is None else limit
        self._supports_removal = supports_removal
        self._order = order or ()
        self._strings = StringDictionary()
        self._string_directions = np.zeros(2 * len(self._order), np.int64)
        for index, (column, direction) in enumerate(self._order):
            if column.type.is_text:
                self._string_directions[2 * index + 1] = -1 if direction.startswith("DESC") else 1
        self._sort_keys = np.empty((0, len(self._string_directions)), np.int64)
        self._lists = np.zeros((0, _LIST_WIDTH), np.int64)
        self._items = np.empty(_INITIAL_ITEM_CAPACITY, np.int64)
        self._positions = np.empty(0, np.int64)
        self._allocated_count = 0

    @property
    def string_count(self) -> int:
        """The number of distinct strings that have been sort keys."""
        return self._strings.key_count

    def reserve(self, group_count: int) -> None:
        """Allocate empty lists for the group ids below `group_count`."""
        self._lists = ensure_capacity(self._lists, group_count, fill=0)

    def register_entries(self, first_entry_id: int, rows: Batch) -> None:
        """Store the sort keys of `rows`, whose entry ids start at `first_entry_id`, ahead of `insert`."""
        stop = first_entry_id + rows.length
        if self._supports_removal:
            self._positions = ensure_capacity(self._positions, stop, fill=0)
        self._sort_keys = ensure_capacity(self._sort_keys, stop)
        for index, (column, direction) in enumerate(self._order):
            array = rows.get_array(column)
            if column.type.is_text:
                values = self._strings.get_ids(array, insert=True)
            else:
                values = ~encode_sort_keys(array) if direction.startswith("DESC") else encode_sort_keys(array)
            null_order: Integers | int = 0
            is_valid = get_validity(array)
            if is_valid is not None:
                null_order = np.where(is_valid, 0, -1 if direction.endswith("FIRST") else 1)
                values = np.where(is_valid, values, 0)
            self._sort_keys[first_entry_id:stop, 2 * index] = null_order
            self._sort_keys[first_entry_id:stop, 2 * index + 1] = values

    def count_entries(self, group_ids: Integers) -> Integers:
        """Return the number of live entries in each of `group_ids`."""
        return self._lists.reshape(-1).take(_LIST_WIDTH * group_ids + _LIVE)

    def get_entries(self, group_ids: Integers) -> Integers:
        """Return the live entries of each of `group_ids`, concatenated."""
        lists = self._lists.take(group_ids, axis=0)
        entry_ids = self._items[concat_ranges(lists[:, _START], lists[:, _USED])]
        return entry_ids[self._positions[entry_ids] != _REMOVED] if self._mode == _HEAP else entry_ids

    def get_top_entries(self, group_ids: Integers, counts: Integers) -> Integers:
        """Return the first `counts[i]` entry ids of each group `group_ids[i]` in sort order, concatenated.

        This requires an `order`, and each group must have that many live entries.
        """
        if self._mode >= 0:
            return self._items[concat_ranges(self._lists[group_ids, _START], counts)]
        top_entries = np.empty(counts.sum(), np.int64)
        _find_top_entries(
            self._ordering, self._lists, self._items, self._positions, group_ids, counts, top_entries
        )
        return top_entries

    def insert(self, group_ids: Integers, entry_ids: Integers) -> None:
        """Add each of `entry_ids` to the group at the same index of `group_ids`.

        Call `reserve` and `register_entries` first. With a `limit`, a full group drops the entry that sorts
        last.
        """
        next_row = 0
        while True:
            next_row, self._allocated_count = _insert_entries(
                self._ordering,
                self._lists,
                self._items,
                self._positions,
                group_ids,
                entry_ids,
                self._mode,
                next_row,
                self._allocated_count,
            )
            if next_row == len(entry_ids):
                return
            self._items = ensure_capacity(self._items, len(self._items) + 1)

    def compact_new_entries(self, group_ids: Integers, first_entry_id: int, entry_count: int) -> Integers:
        """Of the `entry_count` entries from `first_entry_id` on, free those that the limit has dropped.

        The retained entries, which must be in `group_ids`, get consecutive ids from `first_entry_id` on.
        Return their previous ids minus `first_entry_id`, in ascending order.
        """
        item_indices = concat_ranges(self._lists[group_ids, _START], self.count_entries(group_ids))
        item_indices = item_indices[self._items[item_indices] >= first_entry_id]
        entry_indices = self._items[item_indices] - first_entry_id
        is_retained = np.zeros(entry_count, np.bool_)
        is_retained[entry_indices] = True
        self._items[item_indices] = first_entry_id + np.cumsum(is_retained)[entry_indices] - 1
        retained_indices = np.flatnonzero(is_retained)
        retained_sort_keys = self._sort_keys.take(first_entry_id + retained_indices, axis=0)
        self._sort_keys[first_entry_id : first_entry_id + len(retained_indices)] = retained_sort_keys
        return retained_indices

    def remove(self, group_ids: Integers, entry_ids: Integers) -> None:
        """Remove each of `entry_ids` from the group at the same index of `group_ids`, where it must be live.

        This requires `supports_removal` and no `limit`.
        """
        _remove_entries(self._lists, self._items, self._positions, group_ids, entry_ids, self._mode)

    def clear(self, group_ids: Integers) -> None:
        """Empty the lists of `group_ids`, which keep their capacity."""
        self._lists[group_ids, _USED] = self._lists[group_ids, _LIVE] = 0

    @property
    def _ordering(self) -> _Ordering:
        """The sort keys of all entries and their string data, as the tuple that the kernels compare by."""
        return self._sort_keys, self._string_directions, self._strings.arena_offsets, self._strings.arena
