"""Sorts rows by SQL's `ORDER BY`, on columns of at most 64 bits."""

from collections.abc import Iterator, Sequence

import numpy as np

from fedopt.execution.batch import Batch, Booleans, Integers
from fedopt.execution.window_buffer import TimestampedBatch, merge_by_time
from fedopt.plan.expressions import Column
from fedopt.state.arrays import get_validity
from fedopt.state.fixed_width import encode_sort_keys

type SortOrder = Sequence[tuple[Column, str]]
"""Each column with its direction, such as `DESC NULLS LAST`."""


def iterate_sort_keys(batch: Batch, order: SortOrder) -> Iterator[Integers | Booleans]:
    """Yield arrays whose ascending lexicographic order is `order`: two for a column with NULLs, else one."""
    for column, direction in order:
        array = batch.get_array(column)
        sort_keys = encode_sort_keys(array)
        is_valid = get_validity(array)
        if is_valid is not None:
            yield is_valid if direction.endswith("FIRST") else ~is_valid
            sort_keys = np.where(is_valid, sort_keys, 0)
        yield ~sort_keys if direction.startswith("DESC") else sort_keys


def sort_by_time(batches: list[TimestampedBatch], tie_breakers: SortOrder) -> TimestampedBatch:
    """Return the rows of `batches` as one, sorted by time, then by `tie_breakers`, then by arrival."""
    rows = merge_by_time(batches)
    sort_keys = list(iterate_sort_keys(rows.batch, tie_breakers))
    if not sort_keys:
        return rows
    # The rows are usually in order already, which is much faster to check than to establish.
    is_tied = rows.times[1:] == rows.times[:-1]
    for sort_key in sort_keys:
        if (is_tied & (sort_key[1:] < sort_key[:-1])).any():
            order = np.lexsort([*reversed(sort_keys), rows.times])
            sorted_batch = rows.batch.select(order).materialize()
            return TimestampedBatch(sorted_batch, rows.times, rows.min_time, rows.max_time, is_sorted=True)
        is_tied &= sort_key[1:] == sort_key[:-1]
    return rows
