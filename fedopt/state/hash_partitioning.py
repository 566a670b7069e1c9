"""Partitions rows by the hash of their keys.

Checkpoints hold state by partition, so the partition of a key must never change.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa

from fedopt.execution.batch import Batch, Integers
from fedopt.plan.expressions import Column
from fedopt.state.arrays import get_validity
from fedopt.state.fixed_width import get_canonical_values
from fedopt.state.hash_table import mix_hash
from fedopt.state.jit import INTEGERS, READ_MATRIX, compile_kernel, unsigned
from fedopt.state.string_dictionary import hash_strings


@compile_kernel(READ_MATRIX, INTEGERS)
def _update_hashes(words: Integers, hashes: Integers) -> None:
    """Mix each row of `words` into `hashes[row]`."""
    for word in range(words.shape[1]):
        for row in range(len(hashes)):
            hashes[row] = mix_hash(hashes[row], words[row, word])


@compile_kernel(INTEGERS, INTEGERS, INTEGERS)
def _sort_by_partition(hashes: Integers, partition_ends: Integers, order: Integers) -> None:
    """Write the row indices to `order`, stably sorted by partition, and overwrite `hashes`.

    `partition_ends` has a zero for each partition, and receives the index in `order` at which that ends.
    A hash's high bits choose the partition, since the hash table within a partition uses the low ones.
    """
    for row in range(len(hashes)):
        hashes[row] = partition = ((hashes[row] >> 32) & 0xFFFFFFFF) * len(partition_ends) >> 32
        partition_ends[unsigned(partition)] += 1
    start = 0
    for partition in range(len(partition_ends)):
        row_count = partition_ends[partition]
        partition_ends[partition] = start
        start += row_count
    for row in range(len(hashes)):
        partition = hashes[row]
        order[unsigned(partition_ends[unsigned(partition)])] = row
        partition_ends[unsigned(partition)] += 1


def partition_by_hash(batch: Batch, keys: Sequence[Column], partition_count: int) -> list[Batch]:
    """Split `batch` by the hash of `keys` into `partition_count` batches, some of which may be empty.

    Within a partition, the rows keep their order.
    """
    hashes = np.zeros(batch.length, np.int64)
    for key in keys:
        _update_hashes(_to_words(batch.get_array(key), is_text=key.type.is_text), hashes)
    partition_ends = np.zeros(partition_count, np.int64)
    order = np.empty_like(hashes)
    _sort_by_partition(hashes, partition_ends, order)
    return [batch.select(order[start:stop]) for start, stop in pairwise([0, *partition_ends])]


def _to_words(array: pa.Array, *, is_text: bool) -> Integers:
    """Return a row of 64-bit words for each value: equal ones for equal values, and zeros for NULL."""
    values = hash_strings(array) if is_text else get_canonical_values(array)
    if values.itemsize < 8:
        values = values.view(f"i{values.itemsize}").astype(np.int64)
    words = values.view(np.int64).reshape(len(array), values.itemsize // 8)
    is_valid = get_validity(array)
    # A product is faster than `np.where`, which branches.
    return words if is_valid is None else words * is_valid[:, None]
