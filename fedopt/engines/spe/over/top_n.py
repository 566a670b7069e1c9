"""The first rows of each key, maintained incrementally. With one row by descending time, deduplication."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fedopt.execution.batch import Batch, Integers, from_numpy
from fedopt.plan.nodes import Over
from fedopt.plan.physical.stages import Stage
from fedopt.state.arrays import concat_ranges
from fedopt.state.changelog import INSERTION, RETRACTION, add_weights, consolidate_changes, get_weights
from fedopt.state.incremental_operator import KeyedIncrementalOperator
from fedopt.state.keyed_multiset import create_top_n_multiset

_LARGE_BATCH_ROWS = 2_048


class _Rankings(NamedTuple):
    """The top entries of some groups."""

    entry_ids: Integers
    """Those of each group in order, concatenated."""
    counts: Integers
    """The number in each group."""


class TopN(KeyedIncrementalOperator):
    """Keeps the first `rank_limit` rows of each key, or all rows if the input can retract them.

    Time contract: the output is a changelog. For each key and rank whose row a mini-batch changes, it
    retracts the previous row and inserts the new one. Of rows that tie, the earlier to arrive ranks first.
    """

    def __init__(self, stage: Stage, node: Over) -> None:
        super().__init__(stage, stage.edges)
        self._rank_limit = node.rank_limit or 0
        self._rank_columns = list(node.computed)
        self._output_columns = stage.columns
        required_columns = {*stage.columns, *(column for column, _ in node.total_order)}
        stored_columns = [column for column in stage.edges[0].columns if column in required_columns]
        self._rows = create_top_n_multiset(
            stored_columns,
            node.total_order,
            self._rank_limit,
            supports_retraction=node.input.emits_retractions,
        )
        self._forwarded_columns = [column for column in self._rows.columns if column in stage.columns]
        self.states = [self._rows]

    def process_mini_batch(self, batches_by_port: Sequence[Sequence[Batch]]) -> Iterable[Batch]:
        """Apply the input changes, and return a changelog of the top-N rows whose rank has changed.

        Each affected rank has its old row retracted and its new row inserted.
        """
        batches = batches_by_port[0]
        row_count = sum(batch.length for batch in batches)
        # Without retractions most rows are dropped at once, so concatenating large batches would be wasted.
        if self._rows.supports_retraction or row_count < _LARGE_BATCH_ROWS * len(batches):
            batches = [consolidate_changes(*batches)]
        group_ids_by_batch = [self.get_group_ids(batch, self.key_columns[0]) for batch in batches]
        touched_groups = self.collect_touched_groups(*group_ids_by_batch)

        old_rankings = self._get_rankings(touched_groups)
        for batch, group_ids in zip(batches, group_ids_by_batch, strict=True):
            self._rows.apply_changes(group_ids, batch, get_weights(batch))
        new_rankings = self._get_rankings(touched_groups)

        retracted_entries, retracted_ranks = _subtract_rankings(old_rankings, new_rankings)
        inserted_entries, inserted_ranks = _subtract_rankings(new_rankings, old_rankings)
        rows = self._rows.take(np.concatenate([retracted_entries, inserted_entries]))
        row_numbers = from_numpy(np.concatenate([retracted_ranks, inserted_ranks]) + 1, pa.int64())
        rows = rows.project(self._forwarded_columns).with_columns(
            dict.fromkeys(self._rank_columns, row_numbers)
        )
        weights = np.repeat([RETRACTION, INSERTION], [len(retracted_entries), len(inserted_entries)])
        return (add_weights(rows, weights).project(self._output_columns),)

    def _get_rankings(self, group_ids: Integers) -> _Rankings:
        """Return the current first `rank_limit` entries of each of `group_ids`, in order of rank."""
        entry_ids, group_indices = self._rows.get_top_n(group_ids, self._rank_limit)
        return _Rankings(entry_ids, np.bincount(group_indices, minlength=len(group_ids)))


def _subtract_rankings(rankings: _Rankings, other: _Rankings) -> tuple[Integers, Integers]:
    """Return the entries of `rankings` that `other` lacks at the same rank, and their ranks from 0."""
    ranks = concat_ranges(np.zeros_like(rankings.counts), rankings.counts)
    other_indices = concat_ranges(np.cumsum(other.counts) - other.counts, rankings.counts)
    other_entry_ids = np.append(other.entry_ids, -1).take(other_indices, mode="clip")
    is_changed = (ranks >= np.repeat(other.counts, rankings.counts)) | (other_entry_ids != rankings.entry_ids)
    return rankings.entry_ids[is_changed], ranks[is_changed]
