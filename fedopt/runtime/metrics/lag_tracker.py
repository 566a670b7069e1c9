"""Tracks how far a rate-limited replay is behind its schedule."""

import weakref
from collections.abc import Iterable

from fedopt.common.clock import SYSTEM_CLOCK, Clock
from fedopt.runtime.scheduler.task import Task
from fedopt.runtime.scheduler.task_queue import TaskQueue
from fedopt.runtime.sources.source_reader import SourceReader

_PUBLISH_INTERVAL_SECONDS = 0.05


class LagTracker:
    """Measures the lag at every task: rows also wait in the queues, so a source's lag would understate it."""

    def __init__(
        self, task_queue: TaskQueue, source_readers: Iterable[SourceReader], clock: Clock = SYSTEM_CLOCK
    ) -> None:
        """`source_readers` is iterated at each publication. `clock` must be that of the arrival times."""
        self._task_queue = task_queue
        self._source_readers = source_readers
        self._clock = clock
        self._lag_by_task: weakref.WeakKeyDictionary[Task, float] = weakref.WeakKeyDictionary()
        self._max_lag = 0.0
        self._next_publish_at = 0.0

    def record_step(self, task: Task) -> None:
        """Record the lag of `task`: the seconds since the scheduled arrival of its current rows.

        Also calls `publish_metrics`, at most once in `_PUBLISH_INTERVAL_SECONDS`.
        """
        now = self._clock.get_monotonic_time()
        lag = now - task.arrival if task.arrival > 0 else 0
        self._lag_by_task[task] = lag
        self._max_lag = max(self._max_lag, lag)
        if now >= self._next_publish_at:
            self._next_publish_at = now + _PUBLISH_INTERVAL_SECONDS
            self.publish_metrics()

    def publish_metrics(self) -> None:
        """Write the lag of the slowest task to the statistics of every rate-limited input."""
        tasks = (*self._task_queue.sources, *self._task_queue.operators)
        lag = max((self._lag_by_task.get(task, 0) for task in tasks), default=0)
        for reader in self._source_readers:
            if reader.rate_limit:
                for assigner in reader.assigners:
                    assigner.stats.record_lag(lag, self._max_lag, reader.rate_limit)
