"""Aggregates without windows, maintained incrementally."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow.compute as pc

from fedopt.engines.spe.aggregate.retractable_accumulators import (
    CountAccumulator,
    create_retractable_accumulator,
)
from fedopt.engines.spe.expressions import compile_supported_expression
from fedopt.engines.spe.supported import split_aggregates
from fedopt.execution.batch import Batch, Booleans, Integers, unpack_bits
from fedopt.plan.expressions import WEIGHT_COLUMN, Column
from fedopt.plan.nodes import Aggregate
from fedopt.plan.physical.stages import Stage
from fedopt.state.changelog import INSERTION, RETRACTION, add_weights, encode_identity, get_weights
from fedopt.state.incremental_operator import KeyedIncrementalOperator
from fedopt.state.multiplicities import MissingRowError


class GroupAggregate(KeyedIncrementalOperator):
    """Keeps the accumulators of each group.

    Time contract: the output is a changelog. For each group whose partial aggregates a mini-batch changes,
    it retracts the previous result and inserts the new one. A group without rows has no result, except that
    an aggregate without keys has one from the first mini-batch on.
    """

    def __init__(self, stage: Stage, node: Aggregate) -> None:
        super().__init__(stage, stage.edges)
        decomposition = split_aggregates(node)
        assert decomposition, "the SPE does not support these aggregates"
        self._output_columns = stage.columns
        self._result_expressions = {
            column: compile_supported_expression(expression)
            for column, expression in decomposition.results.items()
            if column in stage.columns
        }
        self._row_counter = CountAccumulator(None)
        counters: dict[Column | None, CountAccumulator] = {None: self._row_counter}
        self._accumulators_by_column = {
            column: create_retractable_accumulator(
                call, counters, supports_retraction=node.input.emits_retractions
            )
            for call, column in decomposition.partial_aggregates.items()
        }
        self._accumulators = list(dict.fromkeys([*counters.values(), *self._accumulators_by_column.values()]))
        self.states = self._accumulators

    def process_mini_batch(self, batches_by_port: Sequence[Sequence[Batch]]) -> Iterable[Batch]:
        """Update the accumulators, and return each changed group's old result retracted and new one inserted.

        Raises `MissingRowError` if the row count of a group becomes negative.
        """
        batch = Batch.concat(batches_by_port[0])
        had_groups = self.key_table.key_count > 0
        group_ids = self.get_group_ids(batch, self.key_columns[0])
        touched_groups = self.collect_touched_groups(group_ids)
        if not len(touched_groups):
            return ()

        had_result = self._has_result(touched_groups) & had_groups
        old_partials = self._compute_partials(touched_groups)
        if batch.length:
            weights = get_weights(batch)
            for accumulator in self._accumulators:
                accumulator.apply_changes(group_ids, batch, weights)
        if WEIGHT_COLUMN in batch.columns and self._row_counter.get_counts(touched_groups).min() < 0:
            raise MissingRowError
        has_result = self._has_result(touched_groups)
        new_partials = self._compute_partials(touched_groups)

        is_changed = had_result != has_result
        for column in self._accumulators_by_column:
            is_changed |= _is_distinct(old_partials, new_partials, column)
        retracted = np.flatnonzero(had_result & is_changed)
        inserted = np.flatnonzero(has_result & is_changed)
        if not len(retracted) and not len(inserted):
            return ()
        partials = Batch.concat([old_partials.select(retracted), new_partials.select(inserted)])
        results = self._build_results(partials, touched_groups[np.concatenate([retracted, inserted])])
        output_weights = np.repeat([RETRACTION, INSERTION], [len(retracted), len(inserted)])
        return (add_weights(results, output_weights).project(self._output_columns),)

    def _has_result(self, group_ids: Integers) -> Booleans:
        """Return for each of `group_ids` whether it has rows. Always true for an aggregate without keys."""
        min_row_count = 1 if self.key_columns[0] else 0
        return self._row_counter.get_counts(group_ids) >= min_row_count

    def _compute_partials(self, group_ids: Integers) -> Batch:
        """Return the current partial aggregates of `group_ids`."""
        columns = {
            column: accumulator.compute_results(group_ids)
            for column, accumulator in self._accumulators_by_column.items()
        }
        return Batch(columns, len(group_ids))

    def _build_results(self, partials: Batch, group_ids: Integers) -> Batch:
        """Return the keys and the aggregates of `group_ids`, given their `partials`."""
        columns = {column: evaluate(partials) for column, evaluate in self._result_expressions.items()}
        columns.update(zip(self.key_columns[0], self.key_table.get_keys(group_ids), strict=True))
        return Batch(columns, partials.length)


def _is_distinct(old_rows: Batch, new_rows: Batch, column: Column) -> Booleans:
    """Return `old_rows[column] IS DISTINCT FROM new_rows[column]` for each row."""
    old_values = encode_identity(old_rows.get_array(column), column.type)
    new_values = encode_identity(new_rows.get_array(column), column.type)
    is_distinct = pc.not_equal(old_values, new_values)
    if is_distinct.null_count:
        is_distinct = pc.coalesce(is_distinct, pc.xor(old_values.is_valid(), new_values.is_valid()))
    return unpack_bits(is_distinct.buffers()[1], is_distinct)
