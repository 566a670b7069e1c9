"""Equi-joins without a time bound, maintained incrementally."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fedopt.engines.spe.calc import create_filter
from fedopt.engines.spe.join.join_side import JoinSide, MatchedRows
from fedopt.execution.batch import Batch, Booleans, Integers, from_numpy, to_numpy
from fedopt.execution.batch_config import BatchConfig
from fedopt.plan.expressions import Column, collect_columns
from fedopt.plan.nodes import Join, JoinType
from fedopt.plan.physical.stages import Stage
from fedopt.plan.types import BIGINT
from fedopt.state.arrays import find_non_null_rows
from fedopt.state.changelog import INSERTION, RETRACTION, add_weights, consolidate_changes, get_weights
from fedopt.state.incremental_operator import KeyedIncrementalOperator

_LEFT, _RIGHT = range(2)
_PAIR_INDEX = Column("pair_index", BIGINT)
"""Carries the index of a pair through the residual filter."""


class _JoinInput(NamedTuple):
    """The rows of one input in one mini-batch that have the same `weight`."""

    rows: Batch
    key_ids: Integers
    weight: int


class StreamingJoin(KeyedIncrementalOperator):
    """A symmetric hash join that keeps all rows of both inputs. Only an inner join has residual conditions.

    Time contract: the output is a changelog. It never has a pair of rows that is in neither the result
    before the mini-batch nor the one after. When a key gets its first right row or loses its last, a left,
    semi or anti join retracts or inserts that key's unpaired left rows. A NULL key matches nothing.
    """

    def __init__(self, stage: Stage, node: Join, config: BatchConfig) -> None:
        super().__init__(stage, stage.edges)
        self._join_type = node.join_type
        self._output_columns = stage.columns
        self._batch_rows = config.batch_rows
        self._residual_filter = create_filter(node.conditions, [_PAIR_INDEX]) if node.conditions else None
        self._residual_columns = collect_columns(*node.conditions)
        required_columns = {*stage.columns, *self._residual_columns}
        self._sides = []
        for edge in stage.edges:
            columns = [column for column in edge.columns if column in required_columns]
            # Rows without columns are all identical, so they are counted, as retractable rows are.
            is_counted = edge.node.emits_retractions or not columns
            side = JoinSide(columns, config.batch_rows, supports_retraction=is_counted, preserve_order=False)
            self._sides.append(side)
        self.states = self._sides

    def process_mini_batch(self, batches_by_port: Sequence[Sequence[Batch]]) -> Iterator[Batch]:
        """Apply the changes of both inputs to the stored rows, and yield the changes to the join result."""
        left_retractions, left_insertions = self._split_by_weight(
            _LEFT, consolidate_changes(*batches_by_port[_LEFT])
        )
        right_inputs = self._split_by_weight(_RIGHT, consolidate_changes(*batches_by_port[_RIGHT]))
        # In this order, only the left rows that are in both results meet the right side's changes.
        yield from self._apply_input(_LEFT, left_retractions)
        yield from self._apply_right_inputs(right_inputs)
        yield from self._apply_input(_LEFT, left_insertions)

    def _split_by_weight(self, side: int, batch: Batch) -> list[_JoinInput]:
        """Return `[retractions, insertions]` of `batch` from input `side`, adding new keys to `key_table`.

        Rows with a NULL key are dropped, except for the left rows of a left or anti join.
        """
        if side == _RIGHT or self._join_type in (JoinType.INNER, JoinType.SEMI):
            non_null_rows = find_non_null_rows(batch, self.key_columns[side])
            if non_null_rows is not None:
                batch = batch.select(non_null_rows)
        key_ids = self.get_group_ids(batch, self.key_columns[side])
        weights = get_weights(batch)
        batch = batch.project(self._sides[side].columns)
        inputs = []
        for weight in (RETRACTION, INSERTION):
            row_indices = np.flatnonzero(weights == weight)
            rows = batch if len(row_indices) == batch.length else batch.select(row_indices)
            inputs.append(_JoinInput(rows, key_ids[row_indices], weight))
        return inputs

    def _apply_right_inputs(self, right_inputs: Sequence[_JoinInput]) -> Iterator[Batch]:
        """Apply `right_inputs` to the right side's state, and yield the resulting changes.

        These include the changes to the unpaired left rows of each key that gains its first match or loses
        its last.
        """
        if self._join_type is JoinType.INNER:
            for right_input in right_inputs:
                yield from self._apply_input(_RIGHT, right_input)
            return
        key_ids = self.collect_touched_groups(*(right_input.key_ids for right_input in right_inputs))
        was_unpaired_output = self._has_unpaired_output(key_ids)
        for right_input in right_inputs:
            yield from self._apply_input(_RIGHT, right_input)
        is_unpaired_output = self._has_unpaired_output(key_ids)
        for changed_key_ids, weight in (
            (key_ids[was_unpaired_output & ~is_unpaired_output], RETRACTION),
            (key_ids[is_unpaired_output & ~was_unpaired_output], INSERTION),
        ):
            for left_rows, _ in self._sides[_LEFT].scan_groups(changed_key_ids, 2 * self._batch_rows):
                yield self._pad_with_nulls(left_rows, weight)

    def _apply_input(self, side: int, join_input: _JoinInput) -> Iterator[Batch]:
        """Yield the changes that `join_input` causes against the stored rows opposite `side`.

        Then insert its rows into the state of `side`, or remove them if they are retractions.
        """
        rows, key_ids, weight = join_input
        if not rows.length:
            return
        if self._join_type in (JoinType.INNER, JoinType.LEFT):
            for candidates in self._sides[1 - side].probe(key_ids, rows):
                if pairs := self._build_pairs(candidates):
                    yield add_weights(pairs, weight).project(self._output_columns)
        if side == _LEFT and self._join_type is not JoinType.INNER:
            yield self._pad_with_nulls(
                rows.select(np.flatnonzero(self._has_unpaired_output(key_ids))), weight
            )
        self._sides[side].insert(key_ids, rows, weight)

    def _build_pairs(self, candidates: MatchedRows) -> Batch | None:
        """Return the `candidates` that meet the residual conditions as one batch, or None if none does.

        The columns that the conditions do not read are gathered only afterwards.
        """
        probe_rows, stored_rows = candidates
        if self._residual_filter:
            columns = {_PAIR_INDEX: from_numpy(np.arange(probe_rows.length), pa.int64())}
            for column in self._residual_columns:
                rows = probe_rows if column in probe_rows.columns else stored_rows
                columns[column] = rows.get_values(column)
            matches = list(self._residual_filter(Batch(columns, probe_rows.length)))
            if not matches:
                return None
            pair_indices = to_numpy(matches[0].get_array(_PAIR_INDEX), np.int64)
            probe_rows = probe_rows.select(pair_indices)
            stored_rows = stored_rows.select(pair_indices)
        probe_rows = probe_rows.project(
            column for column in probe_rows.columns if column in self._output_columns
        )
        stored_rows = stored_rows.project(
            column for column in stored_rows.columns if column in self._output_columns
        )
        return probe_rows.with_columns(stored_rows.materialize().columns)

    def _has_unpaired_output(self, key_ids: Integers) -> Booleans:
        """Return for each of `key_ids` whether its left rows are in the result without a right row."""
        has_match = self._sides[_RIGHT].count_entries(key_ids) > 0
        return has_match if self._join_type is JoinType.SEMI else ~has_match

    def _pad_with_nulls(self, left_rows: Batch, weight: int) -> Batch:
        """Return `left_rows` as changes with `weight`, with NULL in the right side's columns."""
        nulls = {
            column: pa.nulls(left_rows.length, column.type.arrow) for column in self._sides[_RIGHT].columns
        }
        return add_weights(left_rows.with_columns(nulls), weight).project(self._output_columns)
