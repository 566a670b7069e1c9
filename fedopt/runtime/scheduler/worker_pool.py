"""Runs the tasks of a task queue on a pool of threads."""

import contextlib
import math
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

from fedopt.common.clock import Clock
from fedopt.errors import ExecutionError
from fedopt.plan.physical.job_graph import SINGLE_QUERY_NAME
from fedopt.runtime.memory_tracker import MemoryLimitError
from fedopt.runtime.scheduler.task import (
    InboxEntry,
    OperatorTask,
    OutputTask,
    RunnableTask,
    SourceTask,
    StepResult,
    TaskFailure,
    collect_query_names,
)
from fedopt.runtime.scheduler.task_queue import TaskQueue

INTERRUPT_INTERVAL_SECONDS = 0.01
_OVERHEAD_SAMPLING_INTERVAL = 8
"""Scheduling is timed for one step in this many: reading the CPU clock costs a large part of what it does."""

type StepObserver = Callable[[RunnableTask], float]
"""Runs on the worker thread after a step. Returns the monotonic time from which to observe the task again."""


class PoolEvent(Enum):
    TIMEOUT = auto()
    QUIESCENT = auto()
    """The sources are paused or exhausted, and their rows are processed. Nothing runs until `resume`."""


class ResultMessage(NamedTuple):
    """A batch that has reached an output task, or the watermark that ends that output."""

    task: OutputTask
    entry: InboxEntry


def add_error_context[E: BaseException](operator_name: str, error: E) -> E:
    """Return `error`, with `operator_name` prefixed in place to its message if it is an `ExecutionError`.

    A `MemoryLimitError` is unchanged. So is the error of a cluster's source task, named `SINGLE_QUERY_NAME`,
    which has a prefix already.
    """
    is_operator_error = isinstance(error, ExecutionError) and not isinstance(error, MemoryLimitError)
    if is_operator_error and operator_name != SINGLE_QUERY_NAME:
        error.args = (f"{operator_name} failed: {error}",)
    return error


class WorkerPool:
    """Owns the worker threads and the lock that guards the task queue. Its methods are thread-safe."""

    def __init__(
        self, queue: TaskQueue, observe_step: StepObserver, max_thread_count: int, clock: Clock
    ) -> None:
        self.scheduling_seconds = 0.0
        """The estimated CPU time that the workers have spent between steps."""
        self._queue = queue
        self._observe_step = observe_step
        self._max_thread_count = max_thread_count
        self._get_time = clock.get_monotonic_time
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._work_available = threading.Condition(self._lock)
        self._event_available = threading.Condition(self._lock)
        self._idle_worker_count = 0
        self._is_closed = False
        self._is_executor_waiting = False
        self._is_executor_notified = False
        self._has_run_since_quiescence = False

    @property
    def is_worker_thread(self) -> bool:
        """Whether the calling thread belongs to this pool."""
        return threading.current_thread() in self._threads

    @contextlib.contextmanager
    def lock_task_queue(self) -> Iterator[TaskQueue]:
        """Hold the lock for the block, and then wake a worker, since a task may have become ready."""
        with self._lock:
            yield self._queue
            self._work_available.notify()

    def wake_source(self, task: SourceTask) -> None:
        """End the current pause of `task`, or else its next one."""
        with self.lock_task_queue() as queue:
            queue.wake_source(task)

    def request_pause(self) -> None:
        """Request quiescence. The streams stop at a checkpoint boundary, unless a source has failed."""
        with self.lock_task_queue() as queue:
            queue.request_pause()

    def resume(self, *, keep_paused: bool = False) -> None:
        """End quiescence, and start as many threads as the tasks can use."""
        with self.lock_task_queue() as queue:
            queue.resume(keep_paused=keep_paused)
            task_count = len(queue.sources) + len(queue.operators)
        while len(self._threads) < min(self._max_thread_count, max(task_count, 1)):
            thread = threading.Thread(target=self._run_worker, name="fedopt", daemon=True)
            self._threads.append(thread)
            thread.start()

    def notify_executor(self) -> None:
        """Make the current or next `wait_for_event` return without waiting."""
        with self._lock:
            self._is_executor_notified = True
            self._event_available.notify()

    def wait_for_event(self, deadline: float = math.inf) -> ResultMessage | TaskFailure | PoolEvent:
        """Return the next result, failure or `QUIESCENT`, blocking until one is available.

        Return `TIMEOUT` at the monotonic time `deadline`, or after `notify_executor`. Quiescence is reported
        only after all results that precede it.
        """
        queue = self._queue
        output_events = queue.router.output_events
        with self._lock:
            while True:
                now = self._get_time()
                while output_events:
                    event = output_events.popleft()
                    if isinstance(event, TaskFailure):
                        return event
                    if not event.is_dropped:
                        if event.inbox.is_full:
                            self._work_available.notify()
                        return ResultMessage(event, queue.router.take_output_entry(event, now))
                if queue.is_quiescent or now >= deadline or self._is_executor_notified:
                    self._is_executor_notified = False
                    return PoolEvent.QUIESCENT if queue.is_quiescent else PoolEvent.TIMEOUT
                self._is_executor_waiting = True
                self._event_available.wait(None if deadline == math.inf else deadline - now)

    def close(self, removed_tasks: Sequence[OperatorTask] = ()) -> None:
        """Interrupt the running operators, including those of `removed_tasks`, and join the threads."""
        with self._lock:
            self._is_closed = True
            self._work_available.notify_all()
        for thread in self._threads:
            while thread.is_alive():
                # Repeated, because DuckDB ignores an interrupt that precedes the start of its query.
                for task in (*self._queue.operators, *removed_tasks):
                    if task.thread_count:
                        task.operator.interrupt()
                thread.join(INTERRUPT_INTERVAL_SECONDS)

    def _run_worker(self) -> None:
        """Run and time task steps until the pool closes. A step that raises fails its task."""
        draw_random = random.Random().random
        cpu_time = time.thread_time()
        seconds = 0.0
        task = self._finish_and_wait(None, None, seconds)
        while task:
            if draw_random() * _OVERHEAD_SAMPLING_INTERVAL < 1:
                self.scheduling_seconds += _OVERHEAD_SAMPLING_INTERVAL * (time.thread_time() - cpu_time)
            result: StepResult = None
            try:
                result = task.run_step()
                previous_cpu_time = cpu_time
                cpu_time = time.thread_time()
                seconds = cpu_time - previous_cpu_time
                task.stats.seconds += seconds
                if task.step_started_at >= task.next_observation_at:
                    task.next_observation_at = self._observe_step(task)
                    cpu_time = time.thread_time()
            except BaseException as error:
                self._fail_task(task, error)
            task = self._finish_and_wait(task, result, seconds)

    def _fail_task(self, task: RunnableTask, error: BaseException) -> None:
        """Stop `task`, and report `error` for all queries downstream of it.

        A `MemoryLimitError` stops the operator that it names instead.
        """
        with self._lock:
            if isinstance(error, MemoryLimitError):
                # The operator with the largest state fails, whichever was running.
                operators = {operator.name: operator for operator in self._queue.operators}
                task = operators.get(error.operator, task)
            failure = TaskFailure(
                dict.fromkeys(collect_query_names(task), add_error_context(task.name, error))
            )
            self._queue.fail_task(task, failure, self._get_time())

    def _finish_and_wait(
        self, previous: RunnableTask | None, result: StepResult, seconds: float
    ) -> RunnableTask | None:
        """Deliver the `result` of `previous`, and block until the next task starts. Return None when closed.

        `seconds` is the CPU time of the finished step. Enters quiescence when no task can run, and wakes the
        executor and idle workers as needed.
        """
        queue = self._queue
        with self._lock:
            now = self._get_time()
            if previous:
                queue.finish_step(previous, result, seconds, now)
                self._has_run_since_quiescence = True
            while not self._is_closed:
                task = queue.start_next_task(previous, now)
                previous = None
                if (
                    not task
                    and not queue.is_quiescent
                    and (queue.is_pause_requested or self._has_run_since_quiescence)
                    and queue.is_idle()
                ):
                    queue.enter_quiescence()
                    self._has_run_since_quiescence = False
                if self._is_executor_waiting and (queue.router.output_events or queue.is_quiescent):
                    self._is_executor_waiting = False
                    self._event_available.notify()
                if task:
                    if len(self._threads) > 1 and queue.has_ready_task(task, now) and self._idle_worker_count:
                        self._work_available.notify()
                    return task
                self._idle_worker_count += 1
                self._work_available.wait(queue.get_wait_seconds(now))
                self._idle_worker_count -= 1
                now = self._get_time()
            return None
