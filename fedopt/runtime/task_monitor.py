"""Measures memory, lag and CPU time after the steps of tasks."""

import math
from collections.abc import Sequence
from contextlib import ExitStack

from fedopt.common.clock import Clock
from fedopt.runtime.memory_tracker import MemoryTracker
from fedopt.runtime.metrics.cpu_profiler import CpuProfiler
from fedopt.runtime.metrics.lag_tracker import LagTracker
from fedopt.runtime.scheduler.task import OperatorTask, Producer, RunnableTask
from fedopt.runtime.scheduler.task_queue import TaskQueue
from fedopt.runtime.sources.source_manager import SourceManager


class TaskMonitor:
    """The step observer of a run. Unless lag or CPU time is tracked, it skips most steps."""

    def __init__(self, memory_tracker: MemoryTracker, clock: Clock) -> None:
        self._clock = clock
        self._memory_tracker = memory_tracker
        self._lag_tracker: LagTracker | None = None
        self._profiler: CpuProfiler | None = None
        self._profiling_scope = ExitStack()

    def enable_lag_tracking(self, task_queue: TaskQueue, sources: SourceManager) -> None:
        """Start to measure how far the tasks of `task_queue` lag behind the rate-limited `sources`.

        Repeated calls do nothing.
        """
        if not self._lag_tracker:
            self._lag_tracker = LagTracker(task_queue, sources, self._clock)

    def start_profiling(self, tasks: Sequence[Producer]) -> None:
        """Attribute the CPU time of the process to `tasks`, until `close`."""
        self._profiler = CpuProfiler(tasks)
        self._profiling_scope.enter_context(self._profiler.profile_run())

    def observe_step(self, task: RunnableTask) -> float:
        """Record the CPU time, lag and state size of `task` after a step, on its worker thread.

        Return the monotonic time from which to observe it again, or 0 for every step. Raises
        `MemoryLimitError` if the run exceeds its memory limit.
        """
        if self._profiler:
            self._profiler.record_step(task)
        if self._lag_tracker:
            self._lag_tracker.record_step(task)
        deadline = math.inf
        if isinstance(task, OperatorTask) and not task.is_dropped:
            deadline = self._memory_tracker.measure_memory(
                task.name, task.operator.get_memory_usage, task.stats
            )
        return 0 if self._profiler or self._lag_tracker else deadline

    def publish_lag(self) -> None:
        """Update the lag metrics of the rate-limited inputs."""
        if self._lag_tracker:
            self._lag_tracker.publish_metrics()

    def close(self) -> None:
        """Publish the final lag metrics, and end profiling."""
        with self._profiling_scope:
            self.publish_lag()
