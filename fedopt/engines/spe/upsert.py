"""Converts upserts and tombstones into insertions and retractions."""

from collections.abc import Iterable, Sequence

import numpy as np

from fedopt.execution.batch import Batch, find_true_rows
from fedopt.plan.nodes import Upsert
from fedopt.plan.physical.stages import Stage
from fedopt.state.changelog import INSERTION, RETRACTION, add_weights, consolidate_changes, get_weights
from fedopt.state.incremental_operator import KeyedIncrementalOperator
from fedopt.state.keyed_multiset import KeyedMultiset


class UpsertOperator(KeyedIncrementalOperator):
    """Stores the latest row of each key. A deleted key has none, so the next compaction evicts it.

    Time contract: order is that of arrival, and only a key's last row in a mini-batch counts. The output is
    a changelog, in which an upsert that repeats the stored row changes nothing.
    """

    def __init__(self, stage: Stage, node: Upsert) -> None:
        super().__init__(stage, stage.edges)
        self._node = node
        self._output_columns = stage.columns
        self._current_rows = KeyedMultiset(stage.columns, supports_retraction=False)
        self.states = [self._current_rows]

    def process_mini_batch(self, batches_by_port: Sequence[Sequence[Batch]]) -> Iterable[Batch]:
        """Store the last upsert of each key, or delete the key for a tombstone.

        Return the retractions of the replaced rows and the insertions of the new rows, consolidated.
        """
        batch = Batch.concat(batches_by_port[0])
        if not batch.length:
            return ()
        state = self._current_rows
        group_ids = self.get_group_ids(batch, self.key_columns[0])
        touched_groups, distances_from_end = np.unique(group_ids[::-1], return_index=True)
        is_tombstone = np.zeros(batch.length, np.bool_)
        is_tombstone[find_true_rows(batch.get_array(self._node.is_deleted))] = True
        last_indices = batch.length - 1 - distances_from_end
        inserted_indices = np.sort(last_indices[~is_tombstone[last_indices]])

        retracted = state.take(np.sort(state.get_entries(touched_groups).entry_ids))
        inserted = batch.select(inserted_indices).project(state.columns).materialize()
        state.clear(touched_groups)
        state.apply_changes(group_ids[inserted_indices], inserted, get_weights(inserted))
        changes = consolidate_changes(add_weights(retracted, RETRACTION), add_weights(inserted, INSERTION))
        return (changes.project(self._output_columns),)
