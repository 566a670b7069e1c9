"""Counts the copies of each distinct row in each group."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fedopt.execution.batch import Batch, Integers, from_numpy, take_rows, to_numpy
from fedopt.execution.snapshots import Stateful
from fedopt.plan.expressions import Column
from fedopt.plan.types import BIGINT
from fedopt.state.arrays import ensure_capacity
from fedopt.state.changelog import encode_identity, get_identity_type
from fedopt.state.compaction import KeyRemapping
from fedopt.state.hash_table import ABSENT
from fedopt.state.jit import INTEGER, INTEGERS, READ_INTEGERS, compile_kernel
from fedopt.state.key_table import COPY_CHUNK_ROWS, KeyTable


class MissingRowError(Exception):
    """A row was retracted more often than it was inserted."""


@compile_kernel(READ_INTEGERS, INTEGER, INTEGERS)
def _find_first_occurrences(entry_ids: Integers, first_new_id: int, rows: Integers) -> int:
    """Write to `rows` the index in `entry_ids` at which each new id first occurs, and return their count.

    New ids are consecutive from `first_new_id` on, in order of first appearance.
    """
    count = 0
    for row in range(len(entry_ids)):
        if entry_ids[row] == first_new_id + count:
            rows[count] = row
            count += 1
    return count


@compile_kernel(READ_INTEGERS, READ_INTEGERS, INTEGERS, INTEGERS, INTEGERS)
def _add_weights(
    entry_ids: Integers, weights: Integers, counts: Integers, added_rows: Integers, removed_rows: Integers
) -> tuple[int, int, bool]:
    """Add each row's weight to `counts[entry_ids[row]]`.

    Write the rows that raise a count from zero to `added_rows`, and those that lower it to zero to
    `removed_rows`. Insertions are applied first, so each list has an entry at most once. Return the lengths
    of both lists, and whether a count became negative.
    """
    added_count = 0
    removed_count = 0
    has_negative_count = False
    # Each row is written to its list, and kept by advancing the length, which avoids a branch.
    for row in range(len(entry_ids)):
        if weights[row] > 0:
            added_rows[added_count] = row
            added_count += counts[entry_ids[row]] == 0
            counts[entry_ids[row]] += weights[row]
    for row in range(len(entry_ids)):
        if weights[row] < 0:
            counts[entry_ids[row]] += weights[row]
            removed_rows[removed_count] = row
            removed_count += counts[entry_ids[row]] == 0
            has_negative_count |= counts[entry_ids[row]] < 0
    return added_count, removed_count, has_negative_count


class GroupEntries(NamedTuple):
    """Entries, each with its group."""

    group_ids: Integers
    entry_ids: Integers


class EntryChanges(NamedTuple):
    """The effect of a batch of changes on the set of entries."""

    new_entry_rows: Integers
    """The index in the batch of the first row of each entry that got a new id, in order of id."""
    added: GroupEntries
    """The entries whose count rose from zero."""
    removed: GroupEntries
    """The entries whose count then fell to zero."""


class Multiplicities(Stateful, stored_keys={"_entries": "table", "counts": "counts"}):
    """Gives each distinct pair of a group and a row, an *entry*, a dense id and a count."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._columns = columns
        self._entries = KeyTable([BIGINT, *(get_identity_type(column.type) for column in columns)])
        self.counts = np.empty(0, np.int64)
        """The number of copies of each entry, by id."""

    @property
    def entry_count(self) -> int:
        """The number of entries, including those with a count of zero."""
        return self._entries.key_count

    def apply_changes(self, group_ids: Integers, rows: Batch, weights: Integers) -> EntryChanges:
        """Add `weights[i]` to the count of row i of `rows` in the group `group_ids[i]`.

        Return the entries that were created, became live or fell to zero. Insertions are applied before
        retractions. Raises `MissingRowError` if a count becomes negative.
        """
        first_new_id = self.entry_count
        keys = [encode_identity(rows.get_array(column), column.type) for column in self._columns]
        entry_ids = self._entries.get_ids([from_numpy(group_ids, pa.int64()), *keys], rows.length)
        self.counts = ensure_capacity(self.counts, self.entry_count, fill=0)
        new_entry_rows, added_rows, removed_rows = np.empty((3, rows.length), np.int64)
        added_count, removed_count, has_negative_count = _add_weights(
            entry_ids, weights, self.counts, added_rows, removed_rows
        )
        if has_negative_count:
            raise MissingRowError
        new_entry_count = _find_first_occurrences(entry_ids, first_new_id, new_entry_rows)
        added_rows = added_rows[:added_count]
        removed_rows = removed_rows[:removed_count]
        return EntryChanges(
            new_entry_rows[:new_entry_count],
            GroupEntries(group_ids[added_rows], entry_ids[added_rows]),
            GroupEntries(group_ids[removed_rows], entry_ids[removed_rows]),
        )

    def compact(self, remapping: KeyRemapping) -> None:
        """Renumber the groups by `remapping`. Free the entries of evicted groups and those without copies."""
        old_entries = self._entries
        old_counts = self.counts[: self.entry_count]
        self._entries = KeyTable(old_entries.types)
        count_chunks = [np.empty(0, np.int64)]
        for start in range(0, len(old_counts), COPY_CHUNK_ROWS):
            entry_ids = start + np.flatnonzero(old_counts[start : start + COPY_CHUNK_ROWS])
            old_group_ids, *keys = old_entries.get_keys(entry_ids)
            group_ids = remapping.new_ids[to_numpy(old_group_ids, np.int64)]
            retained = np.flatnonzero(group_ids != ABSENT)
            if len(retained):
                retained_keys = [take_rows(key, retained) for key in keys]
                self._entries.get_ids(
                    [from_numpy(group_ids[retained], pa.int64()), *retained_keys], len(retained)
                )
                count_chunks.append(old_counts[entry_ids[retained]])
        self.counts = np.concatenate(count_chunks)
