"""Base classes of the operators that maintain a result incrementally, one mini-batch at a time."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from fedopt.errors import ExecutionError
from fedopt.execution.batch import Batch, Booleans, Integers
from fedopt.execution.operator import Message, Operator
from fedopt.execution.timestamps import to_micros
from fedopt.plan.expressions import Column
from fedopt.plan.nodes import DecodeChangelog, collect_scans, walk_post_order
from fedopt.plan.physical.stages import Edge, Stage
from fedopt.plan.time_domain import MAX_WATERMARK, MIN_WATERMARK
from fedopt.state.arrays import deduplicate_ids, get_validity
from fedopt.state.compaction import KeyCompactor, KeyedState
from fedopt.state.key_table import KeyTable
from fedopt.state.multiplicities import MissingRowError


class MiniBatchOperator(
    Operator,
    stored_keys={
        "_pending_batches": "waiting",
        "_input_watermarks": "marks",
        "_output_watermark": "passed_mark",
        "_has_started": "has_begun",
    },
):
    """Buffers its inputs until `flush` ends the mini-batch, and then emits the changes to its result.

    Time contract: the output is a changelog. After each `flush`, its sum is the result over all input so
    far. Watermarks are held until then too, so that they follow the changes that they cover. The output
    watermark is the minimum of the inputs', and strictly increases. The end of all inputs implies a `flush`.
    """

    def __init__(self, inputs: Sequence[Edge]) -> None:
        self.inputs = inputs
        self._pending_batches: list[list[Batch]] = [[] for _ in inputs]
        self._input_watermarks = [MIN_WATERMARK] * len(inputs)
        self._output_watermark = MIN_WATERMARK
        self._has_started = False

    def process_mini_batch(self, batches_by_port: Sequence[Sequence[Batch]]) -> Iterable[Batch]:
        """Return the changes to the result that one mini-batch causes.

        Each port has at least one batch, which may be empty. The first call comes even without input rows.
        """
        raise NotImplementedError

    def process_batch(self, port: int, batch: Batch) -> Iterable[Message]:
        """Buffer `batch` for input `port` until the next `flush`, and return no output."""
        self._pending_batches[port].append(batch)
        return ()

    def process_watermark(self, port: int, watermark: int) -> Iterable[Message]:
        """Record `watermark` for `port`. Return no output until all inputs have ended, then `flush`."""
        self._input_watermarks[port] = watermark
        return self.flush() if min(self._input_watermarks) == MAX_WATERMARK else ()

    def flush(self) -> Iterator[Message]:
        """Process the buffered batches, and yield the changes and then the watermark if it has advanced.

        Raises `ExecutionError` if an input retracts a row that it never inserted, or an Arrow array
        overflows.
        """
        pending_batches = self._pending_batches
        self._pending_batches = [[] for _ in self.inputs]
        if any(pending_batches) or not self._has_started:
            self._has_started = True
            batches_by_port = [
                batches or [Batch.create_empty(edge.column_mapping)]
                for batches, edge in zip(pending_batches, self.inputs, strict=True)
            ]
            try:
                for changes in self.process_mini_batch(batches_by_port):
                    if changes.length:
                        yield changes
            except MissingRowError:
                source_names = " or ".join(self._list_changelog_sources()) or "The operator's input"
                raise ExecutionError(f"{source_names} retracts a row that it has not added.") from None
            except pa.ArrowInvalid as error:
                raise ExecutionError(
                    f"The changes of one mini-batch exceed the size limit of an Arrow array: {error}."
                ) from error
        watermark = min(self._input_watermarks)
        if watermark > self._output_watermark:
            self._output_watermark = watermark
            yield watermark

    def _list_changelog_sources(self) -> list[str]:
        """Return the sorted names of the changelog sources upstream of this operator."""
        source_names = set()
        for edge in self.inputs:
            for node in walk_post_order(edge.node):
                if isinstance(node, DecodeChangelog):
                    source_names.add(collect_scans(node)[0].source)
        return sorted(source_names)


class KeyedIncrementalOperator(MiniBatchOperator, stored_keys={"key_table": "table", "states": "parts"}):
    """A mini-batch operator whose state is grouped by the stage's partition keys.

    A group is evicted once it is empty, or once it is final: one of its keys is a time bucket that the
    watermarks of all inputs have passed. Eviction emits nothing, and renumbers the groups between
    mini-batches.
    """

    states: Sequence[KeyedState]
    """All state by group id. A subclass sets this in its constructor. Checkpoints store the order."""

    def __init__(self, stage: Stage, inputs: Sequence[Edge]) -> None:
        super().__init__(inputs)
        partition_keys = stage.partition_keys
        keys_by_edge = dict(zip(stage.edges, partition_keys.inputs, strict=True))
        self.key_columns = [keys_by_edge[edge] for edge in inputs]
        """The key columns of each input port."""
        self.key_table = KeyTable([key.type for key in partition_keys.result])
        self._expiring_key_index = stage.node.expiring_key_index
        self._compactor = KeyCompactor(self.key_table)

    def get_group_ids(self, batch: Batch, key_columns: Iterable[Column]) -> Integers:
        """Return the group id of each row of `batch` by `key_columns`, creating state for new groups."""
        if not batch.length:
            return np.empty(0, np.int64)
        group_ids = self.key_table.get_ids([batch.get_array(key) for key in key_columns], batch.length)
        group_count = self.key_table.key_count
        for state in self.states:
            state.reserve(group_count)
        return group_ids

    def collect_touched_groups(self, *group_ids: Integers) -> Integers:
        """Return the distinct `group_ids` in ascending order.

        Without key columns, always return the single group, which has a result even before it has rows.
        """
        if not self.key_table.types:
            return self.get_group_ids(Batch({}, 1), ())
        return deduplicate_ids(np.concatenate(group_ids), self.key_table.key_count)

    def flush(self) -> Iterator[Message]:
        """Yield the changes and the watermark, then compact the state, which may renumber the groups."""
        yield from super().flush()
        if self._output_watermark < MAX_WATERMARK:
            self._compactor.compact_if_needed(self.states, find_open_keys=self._find_open_groups)

    def _find_open_groups(self) -> Booleans:
        """Return by id whether a group can still receive rows, given the input watermarks."""
        group_count = self.key_table.key_count
        key_index = self._expiring_key_index
        if key_index is None:
            return np.ones(group_count, np.bool_)
        min_open_bucket = min(
            edge.node.time_attributes.buckets[key_columns[key_index]].get_min_open_bucket(watermark)
            for edge, key_columns, watermark in zip(
                self.inputs, self.key_columns, self._input_watermarks, strict=True
            )
            if watermark < MAX_WATERMARK
        )
        buckets = self.key_table.get_keys(np.arange(group_count))[key_index]
        is_open = to_micros(buckets) >= min_open_bucket
        is_valid = get_validity(buckets)
        return is_open if is_valid is None else is_open | ~is_valid
