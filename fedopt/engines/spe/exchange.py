"""The operators before and after the parallel instances of an operator."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from fedopt.execution.batch import Batch, PartitionedBatch
from fedopt.execution.batch_config import BatchConfig
from fedopt.execution.operator import Message, Operator
from fedopt.execution.window_buffer import count_rows, merge_by_time
from fedopt.execution.window_operator import WindowOperator
from fedopt.plan.nodes import Exchange, Gather
from fedopt.plan.physical.stages import Stage

_MIN_SLICE_ROWS = 8_192
"""With this many rows for each batch and emit time, slicing the batches beats copying them."""


class RepartitionOperator(Operator):
    """Partitions rows by the hash of their keys or, without keys, whole batches round-robin.

    It only sets selection vectors, which leaves the copying to the parallel consumers. Time contract: rows
    leave at once, in order within each partition, and watermarks pass unchanged to all partitions.
    """

    def __init__(self, stage: Stage, node: Exchange) -> None:
        self.inputs = stage.edges
        self._node = node
        self._output_columns = stage.columns
        self._round_robin = itertools.cycle(range(node.parallelism))

    def process_batch(self, port: int, batch: Batch) -> Iterable[Message]:
        """Split `batch` into one `PartitionedBatch` for each partition that receives rows."""
        if not self._node.keys:
            return (PartitionedBatch(batch, next(self._round_robin)),)
        from fedopt.state.hash_partitioning import partition_by_hash  # This loads numba, which is slow.

        partitions = partition_by_hash(batch, self._node.keys, self._node.parallelism)
        return [
            PartitionedBatch(rows.project(self._output_columns), partition_index)
            for partition_index, rows in enumerate(partitions)
            if rows.length
        ]


class SortPreservingMerge(WindowOperator):
    """Merges the outputs of parallel instances in order of emit time.

    Time contract: a row is held until the watermarks of all inputs reach its emit time. Rows with equal
    times leave in order of port.
    """

    def __init__(self, stage: Stage, node: Gather, config: BatchConfig) -> None:
        assert node.emit_time_column
        super().__init__([edge.map_column_emit_times(node.emit_time_column) for edge in stage.edges], config)
        self.inputs = stage.edges

    def skip_incomplete_windows(self, until: int) -> None:
        """Do nothing: the parallel instances omit the incomplete windows."""

    def evaluate(self, after: int, until: int) -> Iterator[Batch]:
        """Yield the buffered rows of all ports with an emit time in `(after, until]`, by time and port."""
        batches = []
        for buffer in self.buffers:
            batches += buffer.get_batches(after, until)
        if not batches:
            return
        times_by_batch = []
        for timestamped in batches:
            timestamped.sort()
            is_new_time = np.diff(timestamped.times, prepend=timestamped.min_time - 1) > 0
            times_by_batch.append(timestamped.times[is_new_time])
        slice_times = np.concatenate(times_by_batch)
        if len(slice_times) * _MIN_SLICE_ROWS > count_rows(batches):
            yield from merge_by_time(batches).batch.split(self.config.batch_rows)
            return
        for time in sorted(set(slice_times.tolist())):
            for timestamped in batches:
                if rows := timestamped.slice_by_time(time, time + 1):
                    yield rows.batch
