"""Helpers for the flat arrays that kernels work on. Importing this module does not load numba."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedopt.execution.batch import Batch, Booleans, Integers, unpack_bits
from fedopt.plan.expressions import Column

_MAX_ID_RANGE_PER_ID = 16
"""For sparser ids, sorting them is faster than a pass over their range."""


def ensure_capacity[T: np.generic](array: NDArray[T], capacity: int, fill: int | None = None) -> NDArray[T]:
    """Return `array`, or a copy with at least `capacity` rows if it has fewer.

    The new rows are set to `fill`, or uninitialized if that is None. The size at least doubles, so that
    repeated calls copy a linear amount.
    """
    if capacity <= len(array):
        return array
    shape = (max(capacity, 2 * len(array)), *array.shape[1:])
    # Pages of zeros cost nothing until they are written.
    resized = np.zeros(shape, array.dtype) if fill == 0 else np.empty(shape, array.dtype)
    resized[: len(array)] = array
    if fill:
        resized[len(array) :] = fill
    return resized


def pack_bits(values: Booleans) -> pa.Buffer:
    """Return `values` as an Arrow bitmap."""
    return pa.py_buffer(np.packbits(values, bitorder="little"))


def get_validity(array: pa.Array) -> Booleans | None:
    """Return whether each value of `array` is not NULL, or None if there is no NULL."""
    return unpack_bits(array.buffers()[0], array) if array.null_count else None


def to_validity_bitmap(is_valid: Booleans | None) -> pa.Buffer | None:
    """Return `is_valid` as an Arrow validity bitmap, or None if there is no NULL."""
    return None if is_valid is None or is_valid.all() else pack_bits(is_valid)


def find_non_null_rows(batch: Batch, columns: Iterable[Column]) -> Integers | None:
    """Return the indices of the rows of `batch` without a NULL in `columns`, or None if that is all rows.

    Joins drop the other rows, since a NULL key matches nothing.
    """
    is_valid = None
    for column in columns:
        is_column_valid = get_validity(batch.get_array(column))
        if is_column_valid is not None:
            is_valid = is_column_valid if is_valid is None else is_valid & is_column_valid
    return None if is_valid is None else np.flatnonzero(is_valid)


def concat_ranges(starts: Integers, counts: Integers) -> Integers:
    """Return the concatenation of `arange(start, start + count)` for each pair of `starts` and `counts`."""
    shifts: Integers = np.repeat(starts - np.cumsum(counts) + counts, counts)
    return shifts + np.arange(len(shifts), dtype=np.int64)


def deduplicate_ids(ids: Integers, id_count: int) -> Integers:
    """Return the distinct values of `ids` in ascending order. They must lie in `[0, id_count)`."""
    if id_count > _MAX_ID_RANGE_PER_ID * len(ids):
        ids = np.sort(ids)
        return ids[np.diff(ids, prepend=-1) > 0]
    is_present = np.zeros(id_count, np.bool_)
    is_present[ids] = True
    return np.flatnonzero(is_present)


def split_by_total(counts: Integers, target_total: int) -> list[slice]:
    """Return consecutive slices that cover `counts`, each with a sum of about `target_total`."""
    preceding_totals = np.cumsum(counts) - counts
    bounds = (np.flatnonzero(np.diff(preceding_totals // target_total)) + 1).tolist()
    return list(map(slice, [0, *bounds], [*bounds, len(counts)], strict=True))
