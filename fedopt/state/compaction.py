"""Evicts the keys that an operator no longer needs, and renumbers the others."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fedopt.execution.batch import Booleans, Integers
from fedopt.execution.batch_config import MIN_COMPACTION_SIZE
from fedopt.execution.snapshots import Stateful
from fedopt.state.hash_table import ABSENT
from fedopt.state.key_table import KeyTable


class KeyRemapping(NamedTuple):
    """How a compaction renumbers keys. The retained keys stay in order."""

    old_ids: Integers
    """For each new id, the old one."""
    new_ids: Integers
    """For each old id, the new one, or `ABSENT` if the key is evicted."""


class KeyedState(Stateful):
    """State that refers to keys by their ids in the operator's `KeyTable`.

    An *entry* is something stored for a key, such as a row, whose memory only `compact` can free. State
    without entries need not override `entry_count` and `count_entries`.
    """

    @property
    def entry_count(self) -> int:
        """The number of stored entries, including those that have been removed."""
        return 0

    def count_entries(self, key_ids: Integers) -> Integers:
        """Return the number of live entries of each of `key_ids`."""
        return np.zeros(len(key_ids), np.int64)

    def mark_live_keys(self, is_live: Booleans) -> None:
        """Set `is_live`, which is indexed by key id, for each key that this state needs."""
        is_live |= self.count_entries(np.arange(len(is_live))) > 0

    def reserve(self, key_count: int) -> None:
        """Allocate state for the ids below `key_count`, if it is stored by id."""

    def compact(self, remapping: KeyRemapping) -> None:
        """Renumber the keys by `remapping`, and free the evicted keys and the removed entries."""
        raise NotImplementedError


class KeyCompactor:
    """Compacts a `KeyTable`, and the states that use its ids, once more than half of them is garbage.

    Finding the garbage takes a pass over the state, so the next pass waits until the state has grown by its
    live size. The amortized cost for each inserted key or entry is thus constant.
    """

    def __init__(self, key_table: KeyTable) -> None:
        self._key_table = key_table
        self._size_threshold = MIN_COMPACTION_SIZE

    def compact_if_needed(
        self,
        states: Sequence[KeyedState],
        *,
        max_live_size: int | None = None,
        find_open_keys: Callable[[], Booleans] | None = None,
    ) -> None:
        """Compact the key table and `states`, if that is worthwhile. Key ids held elsewhere become invalid.

        Args:
            states: All states that use the table's ids. A key is evicted if none of them needs it.
            max_live_size: An upper bound on the live keys and entries, if the caller has one. It replaces
                the wait for growth, so that state which shrinks is compacted at once.
            find_open_keys: Returns by id whether a key can still receive rows. Other keys are evicted.
        """
        size = self._measure_size(states)
        threshold = self._size_threshold if max_live_size is None else 2 * max_live_size + MIN_COMPACTION_SIZE
        if size <= threshold:
            return
        live_ids = self._find_live_ids(states, find_open_keys)
        live_size = len(live_ids) + sum(int(state.count_entries(live_ids).sum()) for state in states)
        if 2 * live_size < size:
            self._compact(states, live_ids)
        self._size_threshold = self._measure_size(states) + live_size + MIN_COMPACTION_SIZE

    def _measure_size(self, states: Sequence[KeyedState]) -> int:
        """Return the number of keys in the key table plus the entries in `states`, garbage included."""
        size = self._key_table.key_count
        for state in states:
            size += state.entry_count
        return size

    def _find_live_ids(
        self, states: Sequence[KeyedState], find_open_keys: Callable[[], Booleans] | None
    ) -> Integers:
        """Return the ascending ids of the keys that one of `states` needs and that `find_open_keys` allows.

        A table without key columns always keeps its single key.
        """
        key_count = self._key_table.key_count
        if not self._key_table.types:  # A global aggregate has a result even without rows.
            return np.arange(key_count)
        is_live = np.zeros(key_count, np.bool_)
        for state in states:
            state.mark_live_keys(is_live)
        if find_open_keys:
            is_live &= find_open_keys()
        return np.flatnonzero(is_live)

    def _compact(self, states: Sequence[KeyedState], live_ids: Integers) -> None:
        """Evict all keys but `live_ids` from the key table and `states`, and renumber the rest from 0."""
        new_ids = np.full(self._key_table.key_count, ABSENT)
        new_ids[live_ids] = np.arange(len(live_ids))
        self._key_table.retain_keys(live_ids)
        remapping = KeyRemapping(live_ids, new_ids)
        for state in states:
            state.compact(remapping)
