"""A direct-address index for integer keys whose values lie in a small range."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedopt.execution.batch import Booleans, Integers
from fedopt.state.hash_table import ABSENT
from fedopt.state.jit import (
    INT32S,
    INTEGER,
    INTEGERS,
    READ_BOOLEANS,
    READ_INT32S,
    READ_INTEGERS,
    compile_inline,
    compile_kernel,
)

# A table may have `_BASE_SLOTS + _SLOTS_PER_KEY * key_count` slots, up to `_MAX_SLOTS`.
_BASE_SLOTS = 1 << 17
_SLOTS_PER_KEY = 8
_MAX_SLOTS = 1 << 30
_EXTRA_COORDINATES = 2
"""After the values of an axis come one coordinate for all values outside its range, and one for NULL."""
_ALL_VALID = np.empty(0, np.bool_)


class KeyColumn(NamedTuple):
    """One column of a sequence of keys."""

    values: NDArray[np.generic]
    is_valid: Booleans | None
    """None if there is no NULL."""

    def take(self, indices: Integers) -> KeyColumn:
        return KeyColumn(self.values[indices], None if self.is_valid is None else self.is_valid[indices])


class _KeyRange(NamedTuple):
    """The values `[min_value, min_value + span)` of one key column, which form an axis of the table."""

    min_value: int
    span: int


@compile_inline
def _add_axis(
    values: Integers,
    is_valid: Booleans,
    min_value: int,
    span: int,
    slots: NDArray[np.int32],
    unsigned_type: Any,
) -> None:
    """Extend each row-major table index in `slots`, in place, by one more key column, `values`.

    The coordinate is `values[row] - min_value` if that is in `[0, span)`, else `span`, and `span + 1` for
    NULL. An empty `is_valid` means that there is no NULL. The cast to `unsigned_type` makes a value below
    `min_value` exceed `span` too.
    """
    axis_length = span + _EXTRA_COORDINATES
    if len(is_valid):
        for row in range(len(slots)):
            coordinate = np.int32(min(unsigned_type(values[row] - min_value), unsigned_type(span)))
            # The product selects the coordinate of NULL without a branch, so that the loop is vectorized.
            slots[row] = slots[row] * axis_length + span + 1 - (span + 1 - coordinate) * is_valid[row]
    else:
        for row in range(len(slots)):
            coordinate = np.int32(min(unsigned_type(values[row] - min_value), unsigned_type(span)))
            slots[row] = slots[row] * axis_length + coordinate


@compile_kernel(READ_INTEGERS, READ_BOOLEANS, INTEGER, INTEGER, INT32S)
def _add_int64_axis(
    values: Integers, is_valid: Booleans, min_value: int, span: int, slots: NDArray[np.int32]
) -> None:
    """Extend each row-major table index in `slots`, in place, by the 64-bit key column `values`.

    The coordinate is `values[row] - min_value` if that is in `[0, span)`, else `span`, and `span + 1` for
    NULL. An empty `is_valid` means that there is no NULL.
    """
    _add_axis(values, is_valid, min_value, span, slots, np.uint64)


@compile_kernel(READ_INT32S, READ_BOOLEANS, INTEGER, INTEGER, INT32S)
def _add_int32_axis(
    values: Integers, is_valid: Booleans, min_value: int, span: int, slots: NDArray[np.int32]
) -> None:
    """Extend each row-major table index in `slots`, in place, by the 32-bit key column `values`.

    The coordinate is `values[row] - min_value` if that is in `[0, span)`, else `span`, and `span + 1` for
    NULL. An empty `is_valid` means that there is no NULL.
    """
    _add_axis(values, is_valid, min_value, span, slots, np.uint32)


@compile_kernel(INT32S, INT32S, INTEGERS)
def _gather_ids(ids_by_slot: NDArray[np.int32], slots: NDArray[np.int32], ids: Integers) -> bool:
    """Write `ids_by_slot[slots]` to `ids`, and return whether none of them is `ABSENT`."""
    combined_bits = 0
    for row in range(len(ids)):
        ids[row] = key_id = ids_by_slot[np.uint32(slots[row])]
        combined_bits |= key_id
    return combined_bits >= 0


class PerfectHashTable:
    """An immutable array of ids with one axis for each key column."""

    def __init__(self, key_ranges: Sequence[_KeyRange], keys: Sequence[KeyColumn]) -> None:
        self.key_count = len(keys[0].values)
        self._key_ranges = key_ranges
        self._ids_by_slot = np.full(_count_slots(key_ranges), ABSENT, np.int32)
        self._ids_by_slot[self._compute_slots(keys)] = np.arange(self.key_count)

    @classmethod
    def try_build(cls, keys: Sequence[KeyColumn]) -> PerfectHashTable | None:
        """Return a table in which each of the distinct `keys` has its index as id.

        Return None if a column is not of integers, or if the table would be too sparse.
        """
        max_slots = min(_BASE_SLOTS + _SLOTS_PER_KEY * len(keys[0].values), _MAX_SLOTS)
        key_ranges = []
        for values, is_valid in keys:
            if values.dtype.kind not in "iub":
                return None
            valid_values = (values if is_valid is None else values[is_valid]).astype(np.int64, copy=False)
            if len(valid_values):
                min_value = int(valid_values.min())
                key_ranges.append(_KeyRange(min_value, int(valid_values.max()) - min_value + 1))
            else:
                key_ranges.append(_KeyRange(0, 1))
            if _count_slots(key_ranges) > max_slots:
                return None
        return cls(key_ranges, keys)

    def get_ids(self, keys: Sequence[KeyColumn]) -> tuple[Integers, bool]:
        """Return the id of each of `keys` or `ABSENT`, and whether all of them are in the table."""
        slots = self._compute_slots(keys)
        ids = np.empty(len(slots), np.int64)
        has_all_keys = _gather_ids(self._ids_by_slot, slots, ids)
        return ids, has_all_keys

    def _compute_slots(self, keys: Sequence[KeyColumn]) -> NDArray[np.int32]:
        """Return the row-major index into `_ids_by_slot` of each of `keys`, even those out of range."""
        slots = np.zeros(len(keys[0].values), np.int32)
        for (values, is_valid), (min_value, span) in zip(keys, self._key_ranges, strict=True):
            validity = _ALL_VALID if is_valid is None else is_valid
            if values.dtype == np.int32:
                _add_int32_axis(np.ascontiguousarray(values, np.int32), validity, min_value, span, slots)
            else:
                _add_int64_axis(np.ascontiguousarray(values, np.int64), validity, min_value, span, slots)
        return slots


def _count_slots(key_ranges: Sequence[_KeyRange]) -> int:
    """Return the size of a table with the axes `key_ranges`, each extended by `_EXTRA_COORDINATES`."""
    return math.prod(key_range.span + _EXTRA_COORDINATES for key_range in key_ranges)
