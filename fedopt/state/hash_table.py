"""An open-addressing hash table that gives fixed-width keys dense ids, in order of first appearance."""

import numpy as np
from numpy.typing import NDArray

from fedopt.errors import ExecutionError
from fedopt.execution.batch import Integers
from fedopt.state.jit import (
    INT32S,
    INTEGER,
    INTEGERS,
    MATRIX,
    READ_INTEGERS,
    READ_MATRIX,
    compile_inline,
    compile_kernel,
    prefetch,
    unsigned,
)

ABSENT = -1
"""The id of a key that is not in a table, and the content of an empty slot."""

INITIAL_CAPACITY = 256
MAX_CACHED_KEYS = 32_768
"""A table with more keys exceeds the CPU cache, so its probes are prefetched."""
PREFETCH_DISTANCE = 8
"""The number of rows between a prefetch and the access that depends on it."""

_MAX_CAPACITY = 2**31
_MAX_QUADRUPLED_CAPACITY = 2**26
_HASH_MULTIPLIER = -0x61C8864680B583EB


@compile_inline
def mix_hash(hash_value: int, word: int) -> int:
    """Return `hash_value` combined with `word`. For a fixed `hash_value`, this is a bijection."""
    hash_value = (hash_value ^ word) * _HASH_MULTIPLIER
    return hash_value ^ ((hash_value >> 32) & 0xFFFFFFFF)


@compile_inline
def _hash_key(words: Integers, row: int, width: int) -> int:
    """Return the hash of `words[row * width : (row + 1) * width]`."""
    hash_value = 0
    for word in range(width):
        hash_value = mix_hash(hash_value, words[unsigned(row * width + word)])
    return mix_hash(hash_value, 0)


@compile_inline
def _probe_with_width(
    width: int,
    keys: Integers,
    start_row: int,
    slots: NDArray[np.int32],
    stored_keys: Integers,
    key_count: int,
    insert: int,
    ids: Integers,
) -> tuple[int, int]:
    """Look up each row of `keys` from `start_row` on, and write its id or `ABSENT` to `ids`.

    A key has `width` words. `slots` is the linear-probing table of ids, and `stored_keys[id]` holds the first
    `key_count` keys. If `insert`, a new key gets the next id. Return the first row that was not processed
    because `stored_keys` is full, or `len(keys)`, and the new key count.
    """
    mask = len(slots) - 1
    words = keys.reshape(-1)
    stored_words = stored_keys.reshape(-1)
    for row in range(start_row, len(keys)):
        if key_count > MAX_CACHED_KEYS and row + 2 * PREFETCH_DISTANCE < len(keys):
            prefetch(slots, _hash_key(words, row + 2 * PREFETCH_DISTANCE, width) & mask)
            prefetch(stored_words, slots[_hash_key(words, row + PREFETCH_DISTANCE, width) & mask] * width)
        slot = _hash_key(words, row, width) & mask
        key_id = slots[unsigned(slot)]
        while key_id != ABSENT:
            difference = 0
            for word in range(width):
                stored_word = stored_words[unsigned(key_id * width + word)]
                difference |= stored_word ^ words[unsigned(row * width + word)]
            if difference == 0:
                break
            slot = (slot + 1) & mask
            key_id = slots[unsigned(slot)]
        if key_id == ABSENT and insert:
            if key_count == len(stored_keys):
                return row, key_count
            for word in range(width):
                stored_keys[key_count, word] = keys[row, word]
            slots[slot] = key_id = key_count
            key_count += 1
        ids[unsigned(row)] = key_id
    return len(keys), key_count


@compile_kernel(READ_MATRIX, INTEGER, INT32S, MATRIX, INTEGER, INTEGER, INTEGERS)
def _probe_keys(
    keys: Integers,
    start_row: int,
    slots: NDArray[np.int32],
    stored_keys: Integers,
    key_count: int,
    insert: int,
    ids: Integers,
) -> tuple[int, int]:
    """Write the id of each row of `keys`, from `start_row` on, to `ids`. If `insert`, add the new keys.

    `slots` has a power of two of entries, each an id or `ABSENT`, and is probed linearly. `stored_keys[id]`
    holds the words of a key, for the first `key_count` ids. Return the first row that was not processed
    because `stored_keys` is full, or `len(keys)`, and the new key count.
    """
    # A constant width lets the compiler unroll the loops over words.
    if keys.shape[1] == 1:
        return _probe_with_width(1, keys, start_row, slots, stored_keys, key_count, insert, ids)
    if keys.shape[1] == 2:
        return _probe_with_width(2, keys, start_row, slots, stored_keys, key_count, insert, ids)
    return _probe_with_width(keys.shape[1], keys, start_row, slots, stored_keys, key_count, insert, ids)


@compile_kernel(READ_INTEGERS, INTEGERS, INTEGERS)
def assign_row_numbers(ids: Integers, counters: Integers, row_numbers: Integers) -> None:
    """Number the rows of each id: write `counters[ids[row]]` to `row_numbers[row]`, then increment it."""
    for row in range(len(ids)):
        row_numbers[row] = counters[unsigned(ids[row])]
        counters[unsigned(ids[row])] += 1


class FixedWidthHashTable:
    """Maps keys of `width` 64-bit words to dense ids."""

    def __init__(self, width: int, capacity: int = 0) -> None:
        self.key_count = 0
        self.keys = np.empty((0, width), np.int64)
        """The words of each key by id. Rows from `key_count` on are unused capacity."""
        self._resize(max(capacity, INITIAL_CAPACITY))

    def get_ids(self, keys: Integers, *, insert: bool) -> Integers:
        """Return the id of each row of `keys`. A new key gets the next id if `insert`, else `ABSENT`."""
        ids = np.empty(len(keys), np.int64)
        next_row = 0
        while True:
            next_row, self.key_count = _probe_keys(
                keys, next_row, self._slots, self.keys, self.key_count, insert, ids
            )
            if next_row == len(keys):
                return ids
            growth_factor = 4 if self.key_count < _MAX_QUADRUPLED_CAPACITY else 2
            self._resize(self.key_count * growth_factor)

    def _resize(self, min_capacity: int) -> None:
        """Rehash all keys into a table whose capacity is `min_capacity` rounded up to a power of two.

        The ids do not change. Raises `ExecutionError` if the capacity would exceed `_MAX_CAPACITY`.
        """
        capacity = 1 << (min_capacity - 1).bit_length()
        if capacity > _MAX_CAPACITY:
            raise ExecutionError(f"Hash table capacity {capacity:,} exceeds the maximum of 2**31 keys.")
        old_keys = self.keys[: self.key_count]
        self.keys = np.empty((capacity, old_keys.shape[1]), np.int64)
        self.key_count = 0
        slots_per_key = 4 if capacity <= MAX_CACHED_KEYS else 2
        self._slots = np.full(capacity * slots_per_key, ABSENT, np.int32)
        self.get_ids(old_keys, insert=True)
