"""The accumulators of one operator: from rows to states, and from merged states to result columns."""

from collections.abc import Sequence

import pyarrow as pa

from fedopt.engines.spe.aggregate.accumulators import create_accumulator, create_count_accumulator
from fedopt.engines.spe.aggregate.merge_kernels import MergeFunction
from fedopt.engines.spe.expressions import compile_supported_expression
from fedopt.engines.spe.supported import AggregateDecomposition
from fedopt.execution.batch import Batch, ColumnarValue, Integers
from fedopt.execution.snapshots import Snapshot, Stateful
from fedopt.plan.expressions import Column
from fedopt.state.arrays import to_validity_bitmap


class AccumulatorSet(Stateful):
    """One accumulator for each partial aggregate, followed by the value counters added since.

    A result is NULL where its operand had no value, which takes a count of values to tell. That counter is
    added only when the operand first has a NULL: until then, every state has a value. The caller stores the
    states, as one matrix for each accumulator.
    """

    def __init__(self, decomposition: AggregateDecomposition | None) -> None:
        assert decomposition, "the SPE does not support these aggregates"
        self._partial_columns = list(decomposition.partial_aggregates.values())
        self._result_expressions = {
            column: compile_supported_expression(expression)
            for column, expression in decomposition.results.items()
        }
        self._accumulators = [create_accumulator(call) for call in decomposition.partial_aggregates]
        self._operands = [accumulator.operand for accumulator in self._accumulators if accumulator.operand]
        self._count_call_indices = {
            call.arguments[0]: index
            for index, call in enumerate(decomposition.partial_aggregates)
            if call.name == "count"
        }
        """The accumulator of each `count(operand)` in the query, which can serve as a value counter."""
        self._value_counter_indices: dict[Column, int] = {}
        self.is_count_star_only = all(call.name == "count_star" for call in decomposition.partial_aggregates)

    @property
    def merge_functions(self) -> list[MergeFunction]:
        return [accumulator.merge_function for accumulator in self._accumulators]

    def add_value_counters(self, batch: Batch | None = None) -> int:
        """Start to count the values of each operand that has a NULL in `batch`, or of all if that is None.

        Return the number of accumulators added. For each, the caller must add a state of 1 to its groups.
        """
        old_count = len(self._accumulators)
        for operand in self._operands:
            if operand in self._value_counter_indices:
                continue
            if batch is None or batch.get_array(operand).null_count:
                self._add_value_counter(operand)
        return len(self._accumulators) - old_count

    def compute_states(self, batch: Batch) -> list[Integers]:
        """Return for each accumulator a matrix with the partial aggregate of each single row of `batch`."""
        return [accumulator.compute_states(batch) for accumulator in self._accumulators]

    def finalize(self, states: Sequence[Integers], row_count: int) -> dict[Column, ColumnarValue]:
        """Return the result columns, given `row_count` merged states for each accumulator."""
        validity_bitmaps: dict[Column | None, pa.Buffer | None] = {
            operand: to_validity_bitmap(states[index][:, 0] > 0)
            for operand, index in self._value_counter_indices.items()
        }
        partial_results = {}
        for index, column in enumerate(self._partial_columns):
            accumulator = self._accumulators[index]
            validity_bitmap = validity_bitmaps.get(accumulator.operand)
            partial_results[column] = accumulator.finalize(states[index], validity_bitmap)
        batch = Batch(partial_results, row_count)
        return {column: evaluate(batch) for column, evaluate in self._result_expressions.items()}

    def snapshot(self) -> Snapshot:
        """Return the operands that have a value counter. The caller stores the states."""
        return {"counted": list(self._value_counter_indices)}

    def restore(self, snapshot: Snapshot) -> None:
        """Add the value counters listed in `snapshot`. The set must have none yet."""
        for operand in snapshot["counted"]:
            self._add_value_counter(operand)

    def _add_value_counter(self, operand: Column) -> None:
        """Assign `operand` a counter of non-NULL values: the query's `count(operand)`, or a new one."""
        if operand in self._count_call_indices:
            self._value_counter_indices[operand] = self._count_call_indices[operand]
        else:
            self._value_counter_indices[operand] = len(self._accumulators)
            self._accumulators.append(create_count_accumulator(operand))
