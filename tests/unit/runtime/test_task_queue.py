"""The task queue, stepped without threads."""

import itertools

import pyarrow as pa
import pytest

from fedopt.execution.batch import Batch
from fedopt.execution.batch_config import DEFAULT_BATCH_ROWS, BatchConfig
from fedopt.execution.operator import Operator
from fedopt.plan.expressions import Column
from fedopt.plan.types import from_field
from fedopt.runtime.metrics.stats import OperatorStats
from fedopt.runtime.scheduler.task import (
    INBOX_CAPACITY,
    OperatorTask,
    OutputTask,
    SourceOutput,
    SourcePause,
    SourceTask,
    TaskFailure,
    connect_tasks,
)
from fedopt.runtime.scheduler.task_groups import assign_scheduling_groups
from fedopt.runtime.scheduler.task_queue import TaskQueue
from fedopt.scheduling.policies import create_policy

COLUMN = Column("value", from_field(pa.field("value", pa.int64())))


class Forwarder(Operator):
    def process_batch(self, port, batch):
        return (batch,)


class Pipeline:
    """One source that feeds an operator and an output for each of `query_names`."""

    def __init__(self, events, query_names=("query",), *, is_backfill=True):
        self.queue = TaskQueue(create_policy("fcfs"), BatchConfig(DEFAULT_BATCH_ROWS))
        self.source = SourceTask("source", is_at_boundary=lambda: True, is_backfill=is_backfill)
        self.source.start(iter(events))
        self.queue.add_source(self.source)
        port = self.source.add_port("scan", OperatorStats(), 0)
        self.operators = {name: OperatorTask(name, operator=Forwarder()) for name in query_names}
        self.outputs = {name: OutputTask(name) for name in query_names}
        for name, task in self.operators.items():
            connect_tasks(port, task, {COLUMN: COLUMN}, None)
            connect_tasks(task, self.outputs[name], {COLUMN: COLUMN}, None)
            self.queue.add_operator(task)
        self.queue.set_groups(assign_scheduling_groups([port, *self.operators.values()], {}))
        self.queue.resume(keep_paused=False)
        self._port = port

    @property
    def read_row_count(self):
        return self._port.stats.rows

    def run_until_blocked(self, now=0.0):
        task = self.queue.start_next_task(None, now)
        while task:
            self.queue.finish_step(task, task.run_step(), 0, now)
            task = self.queue.start_next_task(task, now)

    def take_values(self, query_name):
        """Empty the output of `query_name`, and return its values."""
        output = self.outputs[query_name]
        values = []
        while output.inbox.entries:
            values += self.queue.router.take_output_entry(output, 0).message.get_array(COLUMN).to_pylist()
        return values


def create_event(values):
    return SourceOutput([("scan", Batch({COLUMN: pa.array(values)}, len(values)))], 0)


def generate_rows():
    return (create_event([value]) for value in itertools.count())


def test_a_full_output_stops_the_source_and_taking_results_resumes_it():
    pipeline = Pipeline(generate_rows())
    pipeline.run_until_blocked()
    assert pipeline.read_row_count == 2 * INBOX_CAPACITY
    assert pipeline.take_values("query") == list(range(INBOX_CAPACITY))
    pipeline.run_until_blocked()
    assert pipeline.read_row_count == 3 * INBOX_CAPACITY
    assert pipeline.take_values("query") == list(range(INBOX_CAPACITY, 2 * INBOX_CAPACITY))


def test_large_batches_fill_an_inbox_by_their_row_count():
    row_count = INBOX_CAPACITY * DEFAULT_BATCH_ROWS
    pipeline = Pipeline(itertools.repeat(create_event(pa.repeat(1, row_count))))
    pipeline.run_until_blocked()
    assert len(pipeline.outputs["query"].inbox.entries) == 3
    assert pipeline.read_row_count == 6 * row_count


def test_a_slow_query_stops_a_shared_source_until_it_is_removed():
    pipeline = Pipeline(generate_rows(), ["fast", "slow"])
    values = []
    for _ in range(10):
        pipeline.run_until_blocked()
        values += pipeline.take_values("fast")
    assert values == list(range(2 * INBOX_CAPACITY))

    pipeline.queue.remove_consumer(pipeline.outputs["slow"], 0)
    pipeline.queue.remove_consumer(pipeline.operators["slow"], 0)
    pipeline.run_until_blocked()
    assert pipeline.take_values("fast") == list(range(2 * INBOX_CAPACITY, 3 * INBOX_CAPACITY))


def test_a_query_that_falls_behind_on_live_input_coalesces_its_backlog():
    pipeline = Pipeline(itertools.islice(generate_rows(), 100), ["fast", "slow"], is_backfill=False)
    values = []
    for _ in range(100):
        pipeline.run_until_blocked()
        values += pipeline.take_values("fast")
    assert values == list(range(100))

    slow_values = pipeline.take_values("slow")
    pipeline.run_until_blocked()
    assert len(pipeline.outputs["slow"].inbox.entries) <= 1
    assert slow_values + pipeline.take_values("slow") == list(range(100))


def test_a_pause_request_stops_a_source_at_its_boundary():
    pipeline = Pipeline(generate_rows())
    assert not pipeline.queue.is_idle()
    pipeline.queue.request_pause()
    pipeline.run_until_blocked()
    assert pipeline.queue.is_idle()
    assert pipeline.read_row_count == 0


@pytest.mark.parametrize("is_woken", [False, True])
def test_a_source_pauses_until_its_deadline_or_a_wake_up(is_woken):
    pipeline = Pipeline([SourcePause(10), create_event([1])])
    pipeline.run_until_blocked(now=4)
    assert (pipeline.read_row_count, pipeline.queue.get_wait_seconds(4)) == (0, 6)
    if is_woken:
        pipeline.queue.wake_source(pipeline.source)
    pipeline.run_until_blocked(now=4 if is_woken else 10)
    assert pipeline.read_row_count == 1


def test_a_source_failure_is_reported_after_the_rows_before_it():
    failure = TaskFailure({"query": OSError()})
    pipeline = Pipeline([create_event([1]), failure, create_event([2])], is_backfill=False)
    pipeline.run_until_blocked()
    assert pipeline.queue.is_idle()
    pipeline.queue.enter_quiescence()
    assert list(pipeline.queue.router.output_events) == [pipeline.outputs["query"], failure]
    assert pipeline.take_values("query") == [1]
