"""The worker threads that run the tasks of a `TaskQueue`."""

from contextlib import closing

from fedopt.common.clock import SYSTEM_CLOCK
from fedopt.execution.batch_config import BatchConfig
from fedopt.runtime.scheduler.task import SourceOutput, SourcePause, SourceTask
from fedopt.runtime.scheduler.task_queue import TaskQueue
from fedopt.runtime.scheduler.worker_pool import PoolEvent, WorkerPool
from fedopt.scheduling.policies import create_policy


def test_wake_up_that_precedes_its_pause_is_not_lost():
    def generate_events():
        pool.wake_source(task)
        yield SourceOutput([], 0)
        yield SourcePause(None)
        yield SourceOutput([], 0)

    task = SourceTask("source", is_at_boundary=lambda: False)
    task.start(generate_events())
    task_queue = TaskQueue(create_policy("rr"), BatchConfig(1))
    task_queue.add_source(task)
    with closing(WorkerPool(task_queue, lambda _: 0, 1, SYSTEM_CLOCK)) as pool:
        pool.resume()
        assert pool.wait_for_event(SYSTEM_CLOCK.get_monotonic_time() + 10) is PoolEvent.QUIESCENT
