"""A hash table that gives strings and blobs dense ids, in order of first appearance."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedopt.execution.batch import Integers, take_rows
from fedopt.state.arrays import ensure_capacity
from fedopt.state.hash_table import ABSENT, INITIAL_CAPACITY, MAX_CACHED_KEYS, PREFETCH_DISTANCE, mix_hash
from fedopt.state.jit import (
    BYTES,
    INTEGER,
    INTEGERS,
    MATRIX,
    READ_BYTES,
    READ_INT32S,
    compile_inline,
    compile_kernel,
    load_word,
    prefetch,
)

type Bytes = NDArray[np.uint8]

# The columns of a slot.
_SLOT_WIDTH = 2
_ID, _HASH = range(_SLOT_WIDTH)


@compile_inline
def _read_word(data: Bytes, start: int, length: int) -> int:
    """Return up to eight of the `length` bytes at `start`, zero-padded, without reading past `data`."""
    if start + 8 <= len(data):
        return load_word(data, start) & (-1 if length >= 8 else (1 << 8 * max(length, 0)) - 1)
    word = 0
    for index in range(min(length, 8)):
        word |= int(data[start + index]) << 8 * index
    return word


@compile_kernel(READ_INT32S, READ_BYTES, INTEGERS)
def _hash_strings(offsets: NDArray[np.int32], data: Bytes, hashes: Integers) -> None:
    """Write the hash of each string `data[offsets[row] : offsets[row + 1]]` to `hashes`."""
    for row in range(len(hashes)):
        start, stop = offsets[row], offsets[row + 1]
        # Most keys fit in two words, and a loop over them would be mispredicted whenever lengths vary.
        hash_value = mix_hash(stop - start, _read_word(data, start, stop - start))
        hash_value = mix_hash(hash_value, _read_word(data, start + 8, stop - start - 8))
        for word_start in range(start + 16, stop, 8):
            hash_value = mix_hash(hash_value, _read_word(data, word_start, stop - word_start))
        hashes[row] = mix_hash(hash_value, 0)


@compile_kernel(READ_INT32S, READ_BYTES, INTEGER, MATRIX, INTEGERS, BYTES, INTEGER, INTEGER, INTEGERS)
def _probe_strings(
    offsets: NDArray[np.int32],
    data: Bytes,
    start_row: int,
    slots: Integers,
    arena_offsets: Integers,
    arena: Bytes,
    key_count: int,
    insert: int,
    ids: Integers,
) -> tuple[int, int]:
    """Replace each string's hash in `ids` by its id, from `start_row` on. If `insert`, add the new strings.

    `offsets` and `data` are the buffers of an Arrow string array. `slots` has a power of two of rows
    `(_ID, _HASH)`, and is probed linearly. The string with an id starts at `arena[arena_offsets[id]]`, and
    `arena` must have capacity for all of `data`. Return the first row that was not processed because
    `arena_offsets` is full, or `len(ids)`, and the new key count.
    """
    mask = len(slots) - 1
    for row in range(start_row, len(ids)):
        if key_count > MAX_CACHED_KEYS and row + 3 * PREFETCH_DISTANCE < len(ids):
            prefetch(slots, _SLOT_WIDTH * (ids[row + 3 * PREFETCH_DISTANCE] & mask))
            prefetch(arena_offsets, slots[ids[row + 2 * PREFETCH_DISTANCE] & mask, _ID])
            prefetch(arena, arena_offsets[slots[ids[row + PREFETCH_DISTANCE] & mask, _ID]])
        start = offsets[row]
        length = offsets[row + 1] - offsets[row]
        hash_value = ids[row]
        slot = hash_value & mask
        key_id = slots[slot, _ID]
        while key_id != ABSENT:
            arena_start = arena_offsets[key_id]
            if slots[slot, _HASH] == hash_value and arena_offsets[key_id + 1] - arena_start == length:
                # `mix_hash` is invertible, so equal hashes and equal later words imply equal first words.
                stored_word = _read_word(arena, arena_start + 8, length - 8)
                difference = stored_word ^ _read_word(data, start + 8, length - 8)
                for index in range(16, length, 8):
                    stored_word = _read_word(arena, arena_start + index, length - index)
                    difference |= stored_word ^ _read_word(data, start + index, length - index)
                if difference == 0:
                    break
            slot = (slot + 1) & mask
            key_id = slots[slot, _ID]
        if key_id == ABSENT and insert:
            if key_count + 1 == len(arena_offsets):
                return row, key_count
            for index in range(length):
                arena[arena_offsets[key_count] + index] = data[start + index]
            arena_offsets[key_count + 1] = arena_offsets[key_count] + length
            key_id = key_count
            slots[slot, _ID] = key_id
            slots[slot, _HASH] = hash_value
            key_count += 1
        ids[row] = key_id
    return len(ids), key_count


@compile_kernel(MATRIX, MATRIX)
def _copy_slots(old_slots: Integers, new_slots: Integers) -> None:
    """Insert each used row of `old_slots` into the empty `new_slots`, by its stored hash."""
    mask = len(new_slots) - 1
    for old_slot in range(len(old_slots)):
        if old_slots[old_slot, _ID] != ABSENT:
            slot = old_slots[old_slot, _HASH] & mask
            while new_slots[slot, _ID] != ABSENT:
                slot = (slot + 1) & mask
            new_slots[slot, _ID] = old_slots[old_slot, _ID]
            new_slots[slot, _HASH] = old_slots[old_slot, _HASH]


def hash_strings(strings: pa.Array) -> Integers:
    """Return the hash of each string. Checkpoints depend on these values through hash partitioning."""
    hashes = np.empty(len(strings), np.int64)
    _hash_strings(*_get_buffers(strings), hashes)
    return hashes


def _get_buffers(strings: pa.Array) -> tuple[NDArray[np.int32], Bytes]:
    """Return views of the offsets and the data of `strings`."""
    _, offset_buffer, data_buffer = strings.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, len(strings) + 1, 4 * strings.offset)
    return offsets, np.frombuffer(data_buffer or b"", np.uint8)


class StringDictionary:
    """Maps strings or blobs to dense ids and back. It ignores validity: callers keep track of NULLs."""

    def __init__(self) -> None:
        self.key_count = 0
        self.arena = np.empty(0, np.uint8)
        """The bytes of all strings, in order of id."""
        self.arena_offsets = np.zeros(INITIAL_CAPACITY + 1, np.int64)
        """The start of each string in `arena`, followed by the end of the last."""
        self._slots = np.full((4 * INITIAL_CAPACITY, _SLOT_WIDTH), ABSENT)

    def get_ids(self, strings: pa.Array, *, insert: bool) -> Integers:
        """Return the id of each of `strings`. A new string gets the next id if `insert`, else `ABSENT`."""
        offsets, data = _get_buffers(strings)
        if insert:
            used_bytes = int(self.arena_offsets[self.key_count])
            self.arena = ensure_capacity(self.arena, used_bytes + int(offsets[-1] - offsets[0]))
        ids = np.empty(len(strings), np.int64)
        _hash_strings(offsets, data, ids)
        next_row = 0
        while True:
            next_row, self.key_count = _probe_strings(
                offsets,
                data,
                next_row,
                self._slots,
                self.arena_offsets,
                self.arena,
                self.key_count,
                insert,
                ids,
            )
            if next_row == len(strings):
                return ids
            self._grow()

    def get_strings(
        self, ids: Integers, arrow_type: pa.DataType, validity_bitmap: pa.Buffer | None
    ) -> pa.Array:
        """Return the strings with `ids`, as an array of `arrow_type`."""
        buffers = [None, pa.py_buffer(self.arena_offsets), pa.py_buffer(self.arena)]
        all_strings = pa.Array.from_buffers(pa.large_binary(), self.key_count, buffers)
        _, offsets, data = take_rows(all_strings, ids).cast(pa.binary()).buffers()
        return pa.Array.from_buffers(arrow_type, len(ids), [validity_bitmap, offsets, data])

    def _grow(self) -> None:
        """Quadruple the capacity of the full dictionary."""
        capacity = 4 * self.key_count
        new_offsets = np.empty(capacity - self.key_count, np.int64)
        self.arena_offsets = np.concatenate([self.arena_offsets, new_offsets])
        slots_per_key = 4 if self.key_count < MAX_CACHED_KEYS else 2
        old_slots = self._slots
        self._slots = np.full((capacity * slots_per_key, _SLOT_WIDTH), ABSENT)
        _copy_slots(old_slots, self._slots)
