"""Runs stream readers and loaded tables as source tasks."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack
from functools import partial

from fedopt.execution.batch import Batch
from fedopt.plan.time_domain import MAX_WATERMARK
from fedopt.runtime.execution_config import ExecutionConfig
from fedopt.runtime.metrics.stats import OperatorStats
from fedopt.runtime.scheduler.task import SourceOutput, SourcePort, SourceTask
from fedopt.runtime.scheduler.task_queue import TaskQueue
from fedopt.runtime.scheduler.worker_pool import WorkerPool
from fedopt.runtime.sources.source_manager import SourceManager
from fedopt.runtime.sources.source_reader import SourceReader
from fedopt.runtime.sources.watermark_assigner import WatermarkAssigner

_CLOSE_POLL_SECONDS = 0.001


class SourceTaskManager:
    """Keeps one task for each source reader.

    Readers and scans can be removed while their task is in a step. They are closed later, between two steps.
    """

    def __init__(
        self, sources: SourceManager, task_queue: TaskQueue, worker_pool: WorkerPool, config: ExecutionConfig
    ) -> None:
        self._sources = sources
        self._task_queue = task_queue
        self._worker_pool = worker_pool
        self._config = config
        self._reader_tasks: dict[SourceReader, SourceTask] = {}
        self._removed_assigners: dict[WatermarkAssigner, SourceTask | None] = {}
        self._removed_readers: dict[SourceReader, SourceTask | None] = {}

    @property
    def are_at_checkpoint_boundary(self) -> bool:
        """Whether every stream reader could resume from its current position."""
        return all(reader.is_at_checkpoint_boundary for reader in self._reader_tasks)

    def create_stream_port(self, name: str, stats: OperatorStats, watermark: int) -> SourcePort:
        """Add and return a port for the open scan `name`, creating its reader's task if there is none.

        A reader's CPU time counts toward the `stats` of its first scan.
        """
        reader, _ = self._sources.scans[name]
        if reader not in self._reader_tasks:
            self._reader_tasks[reader] = self._start_reader(reader, name, stats, watermark)
        return self._reader_tasks[reader].add_port(name, stats, watermark)

    def create_table_port(
        self, name: str, stats: OperatorStats, watermark: int, batches: Iterable[Batch]
    ) -> SourcePort:
        """Return a port that emits `batches` and the final watermark, unless `watermark` is final already."""
        task = SourceTask(name, stats)
        if watermark < MAX_WATERMARK:
            task.start(self._emit_batches(name, batches))
        self._task_queue.add_source(task)
        return task.add_port(name, stats, watermark)

    def remove_unused(self, running_names: Collection[str]) -> None:
        """Remove the scans that are not in `running_names`, and the readers and tasks that are left unused.

        The caller holds the lock of the worker pool.
        """
        for name in [name for name in self._sources.scans if name not in running_names]:
            reader, _ = self._sources.scans[name]
            self._removed_assigners[self._sources.remove_scan(name)] = self._reader_tasks.get(reader)
        for reader in self._sources:
            # An unbounded input cannot be read again, so it keeps running for queries that may be added.
            is_retained = (
                self._config.allows_new_queries
                and reader.source.is_unbounded
                and reader in self._reader_tasks
            )
            if not reader.assigners and not is_retained:
                self._removed_readers.setdefault(reader, self._reader_tasks.pop(reader, None))
        reader_tasks = set(self._reader_tasks.values())
        for task in self._task_queue.sources.copy():
            if not task.ports and task not in reader_tasks:
                self._task_queue.remove_source(task)

    def close_removed(self) -> bool:
        """Close the removed scans and readers whose task is between steps. Return whether none is left."""
        if not self._removed_assigners and not self._removed_readers:
            return True
        for assigner, task in list(self._removed_assigners.items()):
            # The reader continues for other scans, and the lock keeps it from starting a step meanwhile.
            with self._worker_pool.lock_task_queue():
                if not (task and task.thread_count):
                    del self._removed_assigners[assigner]
                    assigner.close()
        for reader, task in list(self._removed_readers.items()):
            with self._worker_pool.lock_task_queue():
                if task and task.thread_count:
                    continue
            del self._removed_readers[reader]
            self._sources.close_reader(reader)
        return not self._removed_assigners and not self._removed_readers

    def wait_until_removed_are_closed(self) -> None:
        """Block until every removed scan and reader has finished its step and been closed."""
        while not self.close_removed():
            self._config.clock.sleep(_CLOSE_POLL_SECONDS)

    def sync_rejected_rows(self) -> None:
        """Make the rejected rows durable, since a run that resumes after them does not read them again."""
        for assigner in self._removed_assigners:
            assigner.sync_rejects()
        for _, assigner in self._sources.scans.values():
            assigner.sync_rejects()

    def close(self) -> None:
        """Close all scans and readers. The worker pool must be closed."""
        with ExitStack() as stack:
            for assigner in self._removed_assigners:
                stack.callback(assigner.close)
            for reader in self._sources:
                stack.callback(self._sources.close_reader, reader)

    def _start_reader(
        self, reader: SourceReader, name: str, stats: OperatorStats, watermark: int
    ) -> SourceTask:
        """Create a source task that pulls the steps of `reader`, add it to the task queue, and return it.

        The task takes the `name`, `stats` and initial `watermark` of the reader's first scan.
        """
        task = SourceTask(
            name,
            stats,
            watermark,
            is_at_boundary=lambda: reader.is_at_checkpoint_boundary,
            is_backfill=not reader.source.is_unbounded and not reader.rate_limit,
        )
        task.start(self._sources.start_reader(reader, partial(self._worker_pool.wake_source, task)))
        self._task_queue.add_source(task)
        return task

    def _emit_batches(self, name: str, batches: Iterable[Batch]) -> Iterator[SourceOutput]:
        """Yield the non-empty `batches` on the port `name`, and then the final watermark."""
        get_time = self._config.clock.get_monotonic_time
        for batch in batches:
            if batch.length:
                yield SourceOutput([(name, batch)], get_time())
        yield SourceOutput([(name, MAX_WATERMARK)], get_time())
