"""Flushes the operators of updating queries at the end of each mini-batch."""

from collections.abc import Iterable

from fedopt.runtime.scheduler.message_router import MessageRouter
from fedopt.runtime.scheduler.task import InboxEntry, OperatorTask, Producer, RunnableTask, SourceTask


class MiniBatchFlusher:
    """Propagates the end of a mini-batch from the sources to the outputs.

    In an updating plan, a watermark from any stream ends a mini-batch. The streams then wait while each
    operator, in topological order, emits what it has buffered. The result of a mini-batch is therefore the
    query's answer for a prefix of every input. The caller holds the lock of the worker pool.
    """

    def __init__(self, router: MessageRouter) -> None:
        self.unflushed_tasks: set[OperatorTask] = set()
        self._router = router
        self._arrival = 0.0
        """The arrival time of the rows that ended the mini-batch. Other sources may have emitted none."""

    def start_flush(
        self, sources: Iterable[SourceTask], operators: Iterable[OperatorTask], arrival: float, now: float
    ) -> None:
        """End the current mini-batch: mark the `operators` with mini-batches unflushed, and flush `sources`.

        A stream takes part as soon as it is between two steps, and a table once it has emitted all its rows.
        `arrival` is the arrival time of the rows that ended the mini-batch.
        """
        self._arrival = arrival
        self.unflushed_tasks = {task for task in operators if task.has_mini_batches and not task.is_dropped}
        for source in sources:
            source.is_flushing = source.has_mini_batches
            if source.is_flushing and not source.thread_count and (source.is_stream or not source.events):
                self.complete_flush(source, now)

    def complete_flush(self, task: RunnableTask, now: float) -> None:
        """Record that `task` has emitted its whole mini-batch, and flush the consumers that waited for it."""
        task.is_flushing = False
        producers: Iterable[Producer]
        if isinstance(task, SourceTask):
            producers = task.ports.values()
            work_seconds = task.spent_seconds
        else:
            self.unflushed_tasks.discard(task)
            producers = (task,)
            work_seconds = task.upstream_seconds + task.spent_seconds
        for producer in producers:
            for edge in producer.outputs:
                consumer = edge.consumer
                if consumer not in self.unflushed_tasks:
                    continue
                assert isinstance(consumer, OperatorTask)
                consumer.flushed_input_count += 1
                if consumer.flushed_input_count == len(consumer.inputs):
                    consumer.flushed_input_count = 0
                    consumer.inbox.entries.append(InboxEntry(0, None, self._arrival, work_seconds))
                    self._router.offer(consumer, now)

    def exclude(self, task: OperatorTask) -> None:
        """Let the current mini-batch flush complete without `task`, which will not run again."""
        self.unflushed_tasks.discard(task)
