"""Attributes every CPU second of the process to an operator, in a run that executes one step at a time."""

import time
from collections.abc import Generator, Sequence
from contextlib import contextmanager

from fedopt.runtime.metrics.stats import OperatorStats
from fedopt.runtime.scheduler.task import OperatorTask, Producer, RunnableTask, SourcePort


@contextmanager
def measure_cpu_time(stats: OperatorStats) -> Generator[None]:
    """Add the process's CPU time within the context to `stats`. No operator may run meanwhile."""
    start_seconds = time.process_time()
    yield
    stats.add_cpu_seconds(time.process_time() - start_seconds)


class CpuProfiler:
    """Attributes the CPU time of all threads but the one worker thread, which the scheduler times itself."""

    def __init__(self, tasks: Sequence[Producer]) -> None:
        """`tasks` are in topological order, so the last one produces the result."""
        self._tasks = tasks
        self._other_thread_seconds = 0.0
        """The CPU time of the process without the worker thread, after the latest step."""
        self._unattributed_seconds = 0.0

    def record_step(self, task: RunnableTask) -> None:
        """Attribute the CPU time of the other threads since the previous step. Call this on the worker."""
        other_thread_seconds = time.process_time() - time.thread_time()
        elapsed_seconds = other_thread_seconds - self._other_thread_seconds
        self._other_thread_seconds = other_thread_seconds
        for candidate in (task, *self._tasks):
            if isinstance(candidate, OperatorTask) and _is_using_other_threads(candidate):
                candidate.stats.add_cpu_seconds(max(elapsed_seconds, 0))
                return
        self._unattributed_seconds += elapsed_seconds

    @contextmanager
    def profile_run(self) -> Generator[None]:
        """Profile a run. Enter and exit this on the thread that consumes the results.

        That thread's CPU time goes to the last task. The rest of the unattributed time is prefetching, and is
        divided among the streams by their row counts.
        """
        self._other_thread_seconds = time.process_time()
        start_seconds = time.thread_time()
        yield
        consumer_seconds = time.thread_time() - start_seconds
        self._tasks[-1].stats.add_cpu_seconds(consumer_seconds)
        prefetch_seconds = max(self._unattributed_seconds - consumer_seconds, 0)
        stream_stats = [
            task.stats
            for task in self._tasks
            if isinstance(task, SourcePort) and task.source.is_stream and task.stats.rows
        ]
        total_rows = sum(stats.rows for stats in stream_stats)
        for stats in stream_stats:
            stats.add_cpu_seconds(prefetch_seconds * stats.rows / total_rows)


def _is_using_other_threads(task: OperatorTask) -> bool:
    """Return whether `task` is in a multi-threaded step, or has a multi-threaded result pending."""
    # DuckDB's threads continue to work between the steps that fetch its result.
    return task.thread_count > 1 or (task.pending_results is not None and task.operator.thread_count > 1)
