"""The operators that pass rows on without aggregating or joining them."""

import pytest
from support.operator_harness import FINAL_WATERMARK, Watermark

from fedopt.engines.spe.calc import ExpressionError

TUMBLING_COUNT = (
    "SELECT window_end, k, count(*) FROM TUMBLE(events, ts, INTERVAL 10 MICROSECONDS) GROUP BY ALL"
)


def test_filter_drops_rows_whose_condition_is_false_or_null(create_harness):
    harness = create_harness("SELECT k FROM events WHERE v > 0", "filter_1")
    assert harness.process_rows(k=[1, 2, 3], v=[1, None, 0]) == [(1,)]
    assert harness.process_rows(k=[4], v=[0]) == []
    assert harness.process_watermark(3) == [Watermark(3)]


def test_projection_error_carries_its_input(create_harness):
    harness = create_harness("SELECT v + 1 FROM events", "project_1")
    assert harness.process_rows(v=[1, None]) == [(2,), (None,)]
    with pytest.raises(ExpressionError, match="overflow") as raised:
        harness.process_rows(v=[0, 2**63 - 1, 0])
    assert raised.value.batch.length == 3


def test_union_forwards_the_minimum_watermark(create_harness):
    harness = create_harness("SELECT v FROM events UNION ALL SELECT w FROM others", "union_1")
    assert harness.process_rows(1, w=[2]) + harness.process_rows(0, v=[1]) == [(2,), (1,)]
    harness.process_watermark(9, port=0)
    assert harness.process_watermark(4, port=1) == [Watermark(4)]
    assert harness.process_watermark(20, port=1) == [Watermark(9)]


def test_union_with_a_changelog_gives_the_other_rows_a_weight(create_harness):
    harness = create_harness("SELECT w FROM others UNION ALL SELECT v FROM changes", "union_1")
    assert harness.process_rows(0, w=[1]) + harness.process_rows(1, v=[2], weight=[-1]) == [(1, 1), (2, -1)]


def test_limit_ends_its_output_with_its_last_row(create_harness):
    harness = create_harness("SELECT v FROM events LIMIT 2 OFFSET 1", "limit_1")
    assert harness.process_rows(v=[0, 1]) == [(1,)]
    assert harness.process_watermark(5) == [Watermark(5)]
    assert harness.process_rows(v=[2, 3]) == [(2,), FINAL_WATERMARK]
    assert harness.process_rows(v=[4]) + harness.finish() == []


def test_repartition_sends_a_key_to_one_partition(create_harness):
    harness = create_harness(TUMBLING_COUNT, "exchange_1", parallelism=2)
    keys_by_partition = {0: set(), 1: set()}
    for keys in (range(50), range(49, -1, -1)):
        assert len(harness.process_rows(ts=[0] * 50, k=keys)) == 50
        for batch in harness.last_batches:
            (key_column,) = [column for column in batch.columns if column.name == "k"]
            keys_by_partition[batch.partition_index].update(batch.get_array(key_column).to_pylist())
    assert all(keys_by_partition.values())
    assert keys_by_partition[0].isdisjoint(keys_by_partition[1])


def test_merge_orders_partitions_by_emit_time(create_harness):
    harness = create_harness(TUMBLING_COUNT, "gather_1", parallelism=2)
    harness.process_rows(0, window_end=[10, 20], k=[0, 0])
    assert harness.process_watermark(20, port=0) == []
    harness.process_rows(1, window_end=[10], k=[1])
    assert harness.process_watermark(10, port=1) == [(10, 0, None), (10, 1, None), Watermark(10)]
    assert harness.finish() == [(20, 0, None), FINAL_WATERMARK]
