"""The operators at the two ends of an incremental plan."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from fedopt.errors import InputError
from fedopt.execution.batch import Batch, to_numpy
from fedopt.execution.batch_config import BatchConfig
from fedopt.execution.operator import Message, Operator
from fedopt.plan.nodes import DecodeChangelog, collect_scans
from fedopt.plan.nodes.changelog import MAX_WEIGHT
from fedopt.plan.physical.stages import Stage
from fedopt.state.arrays import get_validity, split_by_total
from fedopt.state.changelog import add_weights, consolidate_changes, get_weights
from fedopt.state.incremental_operator import MiniBatchOperator


class ChangelogDecoder(Operator, stored_keys={"_input_row_count": "seen"}):
    """Turns a source's rows with a `_diff` column into changes with a weight of 1 or -1.

    A row with a larger weight is repeated, and one with weight 0 is dropped. Time contract: rows leave at
    once and in order, and watermarks pass unchanged.
    """

    def __init__(self, stage: Stage, node: DecodeChangelog, config: BatchConfig) -> None:
        self.inputs = stage.edges
        self._node = node
        self._data_columns = stage.columns[:-1]  # The last is `WEIGHT_COLUMN`.
        self._batch_rows = config.batch_rows
        self._input_row_count = 0

    def process_batch(self, port: int, batch: Batch) -> Iterator[Message]:
        """Yield each row of `batch` `abs(weight)` times, with the sign of its weight in `WEIGHT_COLUMN`.

        Raises `InputError` if a weight is NULL or its magnitude exceeds `MAX_WEIGHT`.
        """
        weight_array = batch.get_array(self._node.weight)
        weights = to_numpy(weight_array, np.int64)
        is_invalid = (weights < -MAX_WEIGHT) | (weights > MAX_WEIGHT)
        is_not_null = get_validity(weight_array)
        if is_not_null is not None:
            is_invalid |= ~is_not_null
        if is_invalid.any():
            row_number = self._input_row_count + is_invalid.argmax() + 1
            raise InputError(
                f"{collect_scans(self._node)[0].source}, row {row_number:,}:"
                f" {self._node.INVALID_WEIGHT_MESSAGE}"
            )
        self._input_row_count += batch.length

        rows = batch.project(self._data_columns)
        copy_counts = np.abs(weights)
        if (copy_counts == 1).all():
            yield add_weights(rows, weights)
            return
        for chunk in split_by_total(copy_counts, self._batch_rows):
            row_indices = np.repeat(np.arange(chunk.start, chunk.stop), copy_counts[chunk])
            if len(row_indices):
                yield add_weights(rows.select(row_indices), np.sign(weights[row_indices]))


class ConsolidateOperator(MiniBatchOperator):
    """Cancels the opposite changes of each mini-batch, and emits the rest as one batch, retractions first."""

    def process_mini_batch(self, batches_by_port: Sequence[Sequence[Batch]]) -> Iterable[Batch]:
        """Return the changes that remain after opposite ones cancel, as one batch with retractions first."""
        changes = consolidate_changes(*batches_by_port[0])
        is_insertion = get_weights(changes) > 0
        if (is_insertion[1:] >= is_insertion[:-1]).all():
            return (changes,)
        return (changes.select(np.argsort(is_insertion, kind="stable")),)
