"""The coalescer, the window buffer, and the measurement of rows and state."""

import numpy as np
import pyarrow as pa
import pytest

from fedopt.errors import CheckpointError
from fedopt.execution.batch import Batch, PartitionedBatch, measure_row_bytes
from fedopt.execution.coalescer import BatchCoalescer
from fedopt.execution.memory_usage import measure_reachable_arrays
from fedopt.execution.snapshots import Stateful
from fedopt.execution.window_buffer import WindowBuffer
from fedopt.plan.event_time import WindowSpec
from fedopt.plan.expressions import Column
from fedopt.plan.physical.stages import EmitTimeMapping
from fedopt.plan.types import VARCHAR, SqlType

TIME = Column("time", SqlType("TIMESTAMP"))


def build_batch(times):
    return Batch({TIME: pa.array(times, TIME.type.arrow)}, len(times))


def list_times(batch):
    return batch.get_array(TIME).cast(pa.int64()).to_pylist()


def test_coalescer_merges_small_batches_in_order_and_copies_no_large_one():
    coalescer = BatchCoalescer(large_batch_rows=3)
    large_batch = build_batch([3, 4, 5])
    for batch in (build_batch([0]), build_batch([1, 2]), large_batch, build_batch([6])):
        coalescer.add(batch)
    assert coalescer.row_count == 7
    batches = coalescer.drain()
    assert list(map(list_times, batches)) == [[0, 1, 2], [3, 4, 5], [6]]
    assert batches[1].get_array(TIME) is large_batch.get_array(TIME)
    assert (coalescer.row_count, coalescer.get_batches()) == (0, [])


def test_coalescer_does_not_merge_wide_rows():
    column = Column("text", VARCHAR)
    coalescer = BatchCoalescer()
    for _ in range(3):
        coalescer.add(Batch({column: pa.array(["x" * 2**20])}, 1))
    assert len(coalescer.get_batches()) == 3


def test_coalescer_restores_its_stored_keys():
    coalescer = BatchCoalescer()
    coalescer.restore(
        {"rows": 3, "merged": [build_batch([0])], "small": [build_batch([1]), build_batch([2])]}
    )
    assert coalescer.row_count == 3
    assert list(map(list_times, coalescer.get_batches())) == [[0], [1, 2]]


@pytest.mark.parametrize("batch_rows", [7, 40_000])
@pytest.mark.parametrize("disorder", [0, 20, 10**6])
def test_window_buffer_holds_a_row_until_its_last_window(batch_rows, disorder):
    times = np.arange(40_000)
    times = times[np.argsort(times + np.random.default_rng(0).normal(0, disorder, len(times)))]
    buffer = WindowBuffer(EmitTimeMapping(TIME, 0, WindowSpec(10_000, 20_000), 0, 0))
    for batch in build_batch(times).split(batch_rows):
        buffer.add(batch)

    def collect_times(batches):
        return sorted(list_times(Batch.concat([timestamped.batch for timestamped in batches])))

    assert collect_times(buffer.get_batches(20_000, 30_000)) == list(range(10_000, 30_000))
    assert collect_times(buffer.get_overlapping_batches(30_000)) == list(range(20_000, 30_000))
    buffer.evict(30_000)
    assert buffer.row_count == 20_000


def test_row_size_of_a_slice_excludes_the_rest_of_its_buffers():
    table = pa.table({"number": np.arange(100_000)})
    assert [measure_row_bytes(rows) for rows in (table, table[:10], table[:0])] == [8, 8, 0]


def test_memory_usage_counts_a_shared_array_once_and_follows_inherited_slots():
    batch = build_batch(range(1_000))
    assert measure_reachable_arrays([PartitionedBatch(batch, 1)]) == 8_000
    assert measure_reachable_arrays({"first": batch, "second": {batch.project([TIME])}}) == 8_000


class CounterVersion1(Stateful, stored_keys={"count": "count"}):
    count = 3


class CounterVersion2(CounterVersion1):
    state_version = 2

    def migrate_snapshot(self, snapshot, version):
        return {"count": snapshot["count"] * 10}


def test_older_state_is_migrated_and_newer_state_is_rejected():
    counter = CounterVersion2()
    counter.restore(CounterVersion1().snapshot())
    assert counter.count == 30
    with pytest.raises(CheckpointError, match="state of version 2"):
        CounterVersion1().restore(counter.snapshot())
