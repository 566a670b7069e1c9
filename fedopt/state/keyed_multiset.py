"""Rows by group, inserted and retracted at a cost proportional to the change."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from fedopt.execution.batch import Batch, Integers
from fedopt.execution.snapshots import Snapshot
from fedopt.plan.expressions import WEIGHT_COLUMN, Column
from fedopt.plan.nodes.over import Order
from fedopt.state.arrays import deduplicate_ids, split_by_total
from fedopt.state.compaction import KeyedState, KeyRemapping
from fedopt.state.group_heaps import GroupHeaps
from fedopt.state.key_table import COPY_CHUNK_ROWS
from fedopt.state.multiplicities import Multiplicities
from fedopt.state.row_store import IndexedRows, RowStore

type _Insertions = tuple[Integers, Batch, Integers | None]
"""`(group_ids, rows, counts)`, where None means one copy of each row. Snapshots store these plain tuples."""


class GroupRows(NamedTuple):
    """The rows of some requested groups. An entry with several copies is repeated."""

    entry_ids: Integers
    group_indices: Integers
    """For each row, the index of its group in the request. These are ascending."""


class KeyedMultiset(KeyedState):
    """A multiset of rows for each group. An *entry* is a stored row.

    If `supports_retraction`, identical rows of a group share one entry with a count. With an `order`, the
    first rows of a group can be found, and with a `limit` too, only that many are kept.
    """

    def __init__(
        self,
        columns: Iterable[Column],
        order: Order | None = None,
        limit: int | None = None,
        *,
        supports_retraction: bool,
    ) -> None:
        self.columns = tuple(column for column in columns if column is not WEIGHT_COLUMN)
        self.supports_retraction = supports_retraction
        self._order = order
        self._limit = limit
        self._reset()

    def _reset(self) -> None:
        """Remove all rows and groups by replacing the data structures, which leaves the old ones intact."""
        self._row_store = RowStore(self.columns)
        self._heaps = GroupHeaps(self._order, self._limit, supports_removal=self.supports_retraction)
        self._multiplicities = Multiplicities(self.columns)
        self._group_count = 0

    @property
    def entry_count(self) -> int:
        """The number of stored rows and distinct sort key strings, including those that have been removed."""
        return self._row_store.row_count + self._heaps.string_count

    def reserve(self, key_count: int) -> None:
        self._group_count = key_count
        self._heaps.reserve(key_count)

    def count_entries(self, key_ids: Integers) -> Integers:
        return self._heaps.count_entries(key_ids)

    def apply_changes(self, group_ids: Integers, rows: Batch, weights: Integers) -> None:
        """Add `weights[i]` copies of row i of `rows` to the group `group_ids[i]`, which must be reserved.

        A negative weight retracts copies, and raises `MissingRowError` if there are too few. Without
        `supports_retraction`, all `weights` must be 1.
        """
        if not rows.length:
            return
        first_entry_id = self._row_store.row_count
        if self.supports_retraction:
            changes = self._multiplicities.apply_changes(group_ids, rows, weights)
            if len(changes.new_entry_rows) < rows.length:
                rows = rows.select(changes.new_entry_rows)
            self._heaps.register_entries(first_entry_id, rows)
            self._heaps.insert(*changes.added)
            self._heaps.remove(*changes.removed)
        else:
            self._heaps.register_entries(first_entry_id, rows)
            self._heaps.insert(group_ids, np.arange(first_entry_id, first_entry_id + rows.length))
            if self._limit is not None:
                changed_groups = deduplicate_ids(group_ids, self._group_count)
                rows = rows.select(
                    self._heaps.compact_new_entries(changed_groups, first_entry_id, rows.length)
                )
        self._row_store.append(rows)

    def get_entries(self, group_ids: Integers) -> GroupRows:
        """Return the entry ids of all rows of `group_ids`, in any order within a group.

        `take` reads the rows.
        """
        return self._repeat_entries(self._heaps.get_entries(group_ids), self._heaps.count_entries(group_ids))

    def get_top_n(self, group_ids: Integers, limit: int) -> GroupRows:
        """Return the entry ids of the first `limit` rows of each of `group_ids`, in sort order."""
        entry_counts = np.minimum(self._heaps.count_entries(group_ids), limit)
        top_entries = self._heaps.get_top_entries(group_ids, entry_counts)
        entry_ids, group_indices = self._repeat_entries(top_entries, entry_counts, limit)
        if len(entry_ids) == len(top_entries):
            return GroupRows(entry_ids, group_indices)
        ranks = np.arange(len(group_indices)) - group_indices.searchsorted(group_indices)
        is_within_limit = ranks < limit
        return GroupRows(entry_ids[is_within_limit], group_indices[is_within_limit])

    def take(self, entry_ids: Integers) -> Batch:
        """Return the rows of `entry_ids`, in that order."""
        return self._row_store.take(entry_ids)

    def scan_groups(
        self, group_ids: Integers, batch_rows: int, *, preserve_order: bool = False
    ) -> Iterator[IndexedRows]:
        """Yield the rows of `group_ids`, about `batch_rows` at a time, each with its index in `group_ids`.

        If `preserve_order`, those indices are ascending, which costs a copy.
        """
        for chunk in split_by_total(self._heaps.count_entries(group_ids), batch_rows):
            entry_ids, group_indices = self.get_entries(group_ids[chunk])
            if not len(entry_ids):
                continue
            if preserve_order:
                yield IndexedRows(self._row_store.take(entry_ids), group_indices + chunk.start)
            else:
                for rows, entry_indices in self._row_store.take_unordered(entry_ids):
                    yield IndexedRows(rows, group_indices[entry_indices] + chunk.start)

    def clear(self, group_ids: Integers) -> None:
        """Remove all rows of `group_ids`. This is only for a multiset without `supports_retraction`."""
        self._heaps.clear(group_ids)

    def compact(self, remapping: KeyRemapping) -> None:
        """Rebuild the multiset from the live rows of the groups kept in `remapping`. Entry ids change."""
        self.restore({"groups": len(remapping.old_ids), "contents": self._export_rows(remapping.old_ids)})

    def snapshot(self) -> Snapshot:
        """Return the group count, and the rows of all groups with their counts, in chunks."""
        contents = list(self._export_rows(np.arange(self._group_count)))
        return {"groups": self._group_count, "contents": contents}

    def restore(self, snapshot: Snapshot) -> None:
        """Rebuild the row store and its indexes by inserting the rows of `snapshot`."""
        self._reset()
        self.reserve(snapshot["groups"])
        for group_ids, rows, counts in snapshot["contents"]:
            self.apply_changes(group_ids, rows, np.ones_like(group_ids) if counts is None else counts)

    def _export_rows(self, group_ids: Integers) -> Iterator[_Insertions]:
        """Return the insertions that fill a new multiset with `group_ids`, renumbered from 0.

        The rows keep their order of arrival, which breaks ties. The result is lazy, and survives `_reset`.
        """
        entry_counts = self._heaps.count_entries(group_ids)
        new_group_ids = np.full(self._row_store.row_count, -1)
        new_group_ids[self._heaps.get_entries(group_ids)] = np.repeat(np.arange(len(group_ids)), entry_counts)
        counts = self._multiplicities.counts if self.supports_retraction else None
        return _iterate_insertions(self._row_store, new_group_ids, counts)

    def _repeat_entries(
        self, entry_ids: Integers, entry_counts: Integers, max_copies: int = 2**62
    ) -> GroupRows:
        """Repeat each of `entry_ids` by its multiplicity, up to `max_copies`, with its group index.

        `entry_counts` has the number of consecutive `entry_ids` that belong to each group.
        """
        group_indices = np.repeat(np.arange(len(entry_counts)), entry_counts)
        if self.supports_retraction:
            copy_counts = self._multiplicities.counts[entry_ids].clip(max=max_copies)
            if copy_counts.sum() != len(entry_ids):
                return GroupRows(np.repeat(entry_ids, copy_counts), np.repeat(group_indices, copy_counts))
        return GroupRows(entry_ids, group_indices)


def _iterate_insertions(
    row_store: RowStore, group_ids: Integers, counts: Integers | None
) -> Iterator[_Insertions]:
    """Yield the rows of `row_store` in chunks of `(group_ids, rows, counts)`, to fill another multiset.

    `group_ids` has each stored row's new group, or a negative value to omit the row. `counts` has each row's
    multiplicity, or is None if all are 1.
    """
    entry_ids = np.flatnonzero(group_ids >= 0)
    for start in range(0, len(entry_ids), COPY_CHUNK_ROWS):
        chunk = entry_ids[start : start + COPY_CHUNK_ROWS]
        yield group_ids[chunk], row_store.take(chunk), None if counts is None else counts[chunk]


def create_top_n_multiset(
    columns: Iterable[Column], order: Order, limit: int, *, supports_retraction: bool
) -> KeyedMultiset:
    """Create a multiset of rows with `columns` that can return each group's first `limit` rows by `order`.

    Unless `supports_retraction`, it stores only those rows, since no other can enter the top N later.
    """
    return KeyedMultiset(
        columns, order, None if supports_retraction else limit, supports_retraction=supports_retraction
    )
