"""Steps each MIG directly, across a snapshot."""

from contextlib import ExitStack, closing

import pyarrow as pa
import pytest
from support.logical_plans import bind_normalized_plan

from fedopt.common.duckdb_connection import DatabasePool
from fedopt.engines.base import OperatorContext
from fedopt.engines.registry import create_operator
from fedopt.execution.batch import Batch
from fedopt.execution.batch_config import BatchConfig
from fedopt.plan.physical.fragments import EngineId, Fragment
from fedopt.plan.physical.stages import build_stages
from fedopt.plan.time_domain import MAX_WATERMARK, SECOND

DECLARATION = "CREATE TABLE events (ts TIMESTAMP, k BIGINT, v BIGINT, WATERMARK FOR ts AS ts);"


@pytest.fixture
def create_mig():
    """Return a function that creates the MIG for the first stage above the scan of a query."""
    with ExitStack() as stack:
        databases = stack.enter_context(closing(DatabasePool()))
        context = OperatorContext({}, BatchConfig(batch_rows=1_000, is_batch_mode=False), databases)
        fragments = {}

        def create_for_query(sql, *, is_unbounded=True):
            if sql not in fragments:
                plan = bind_normalized_plan(DECLARATION + sql, is_unbounded=is_unbounded)
                fragments[sql] = Fragment(EngineId.DB, build_stages(plan)[1])
            return stack.enter_context(closing(create_operator(fragments[sql], context)))

        yield create_for_query


def push_seconds(mig, *seconds):
    """Push one row at each of `seconds`, which is also the value of its other columns. Return the output."""
    arrays = {}
    for column in mig.inputs[0].column_mapping:
        values = [second * SECOND for second in seconds] if column.type.is_temporal else seconds
        arrays[column] = pa.array(values, column.type.arrow)
    return list(mig.process_batch(0, Batch(arrays, len(seconds))))


def collect_results(messages):
    """Return the values in the last column of each batch among `messages`."""
    batches = [message for message in messages if isinstance(message, Batch)]
    return [value for batch in batches for value in batch.get_array(list(batch.columns)[-1]).to_pylist()]


def test_the_stateless_mig_calls_duckdb_at_each_watermark(create_mig):
    mig = create_mig("SELECT v FROM events WHERE v > 1")
    assert push_seconds(mig, 1, 2) + push_seconds(mig, 3) == []
    messages = list(mig.process_watermark(0, 5))
    assert (collect_results(messages), messages[-1]) == ([2, 3], 5)
    assert list(mig.process_watermark(0, 6)) == [6]


def test_the_window_mig_emits_only_closed_windows(create_mig):
    mig = create_mig("SELECT median(v) FROM TUMBLE(events, ts, INTERVAL 10 SECONDS) GROUP BY window_end")
    push_seconds(mig, 1, 3, 12)
    assert collect_results(mig.process_watermark(0, 10 * SECOND - 1)) == []
    assert collect_results(mig.process_watermark(0, 10 * SECOND)) == [2]
    assert collect_results(mig.process_watermark(0, MAX_WATERMARK)) == [12]


@pytest.mark.parametrize(
    ("sql", "is_unbounded", "stored_keys", "expected"),
    [
        ("SELECT v FROM events WHERE v > 1", True, {"waiting"}, [2, 4]),
        (
            "SELECT median(v) FROM TUMBLE(events, ts, INTERVAL 10 SECONDS) GROUP BY window_end",
            True,
            {"buffers", "complete", "done"},
            [2],
        ),
        (
            "SELECT sum(v) OVER (ORDER BY ts ROWS 1 PRECEDING) FROM events",
            True,
            {"buffers", "complete", "done", "kept"},
            [1, 3, 6],
        ),
        ("SELECT median(v) FROM events", False, {"piles", "open"}, [2]),
        (
            "SELECT median(v) FROM events",
            True,
            {"waiting", "marks", "passed_mark", "has_begun", "table", "parts"},
            [1],  # The weight of the one result.
        ),
    ],
)
def test_a_mig_resumes_from_its_snapshot(create_mig, sql, is_unbounded, stored_keys, expected):
    mig = create_mig(sql, is_unbounded=is_unbounded)
    empty_bytes = mig.get_memory_usage()
    push_seconds(mig, 1, 2)
    assert mig.get_memory_usage() >= empty_bytes + 2 * 8
    snapshot = mig.snapshot()
    assert snapshot.keys() == stored_keys
    resumed = create_mig(sql)
    resumed.restore(snapshot)
    push_seconds(resumed, 4)
    assert sorted(collect_results(resumed.process_watermark(0, MAX_WATERMARK))) == expected
