"""Delivers messages along task edges, and propagates backpressure against them."""

from collections import deque

from fedopt.execution.batch import Batch, PartitionedBatch
from fedopt.execution.batch_config import DEFAULT_BATCH_ROWS
from fedopt.execution.operator import Message
from fedopt.runtime.scheduler.task import (
    INBOX_CAPACITY,
    Consumer,
    InboxEntry,
    OperatorTask,
    OutputTask,
    Producer,
    SourcePort,
    TaskFailure,
)
from fedopt.scheduling.policies import SchedulingPolicy
from fedopt.scheduling.priorities import SchedulingGroup

_MAX_INBOX_ROWS = INBOX_CAPACITY * DEFAULT_BATCH_ROWS
_MIN_FULL_INBOX_LENGTH = 3
"""An inbox with fewer messages is never full, however large its batches are."""


class MessageRouter:
    """Appends messages to inboxes and tells the policy which scheduling groups have work.

    The caller holds the lock of the worker pool. `now` is always the current monotonic time.
    """

    def __init__(self, policy: SchedulingPolicy) -> None:
        self.output_events: deque[OutputTask | TaskFailure] = deque()
        """The executor's input, in order. An output task appears once for each entry of its inbox."""
        self._policy = policy

    def route(
        self,
        producer: Producer,
        message: Message,
        arrival: float,
        work_seconds: float,
        group: SchedulingGroup | None,
        now: float,
    ) -> None:
        """Append `message` to the inboxes of the consumers of `producer`, whose scheduling group is `group`.

        Updates the producer's row count or watermark, applies backpressure, and offers the consumers in other
        groups to the policy. Outputs get only their final watermark, and a repeated watermark goes only to
        the tasks that need it. `arrival` and `work_seconds` are as in `InboxEntry`.
        """
        edges = producer.outputs
        is_repeated_watermark = False
        if isinstance(message, Batch):
            row_count = message.length
            producer.stats.rows += row_count
            if type(message) is PartitionedBatch:
                edges = [edge for edge in edges if edge.partition in (None, message.partition_index)]
        else:
            row_count = 0
            is_repeated_watermark = message <= producer.watermark
            producer.watermark = message
        # The steps of a pipeline overlap on several threads. Time in which two of them ran counts once.
        serial_seconds = min(work_seconds, now - arrival)
        for edge in edges:
            consumer = edge.consumer
            if isinstance(consumer, OutputTask):
                if isinstance(message, int):
                    consumer.watermark = message
                    if message < consumer.final_watermark:
                        continue
                elif group:
                    group.record_results(row_count, work_seconds)
                self.output_events.append(consumer)
                task_to_offer = None
            elif is_repeated_watermark and not consumer.needs_repeated_watermarks:
                continue
            else:
                task_to_offer = None if consumer.group is group else consumer
            inbox = consumer.inbox
            inbox.entries.append(InboxEntry(edge.port, message, arrival, serial_seconds))
            inbox.row_count += row_count
            if len(inbox.entries) >= INBOX_CAPACITY or inbox.row_count >= _MAX_INBOX_ROWS:
                self.update_backpressure(consumer, now)
            if task_to_offer:
                self.offer(task_to_offer, now)

    def offer(self, task: OperatorTask, now: float) -> None:
        """Put the scheduling group of `task` in the scheduling policy's ready queue, at the time `now`.

        Does nothing if `task` has no group or no work, or its group is already enqueued.
        """
        group = task.group
        if group and group.enqueued_at is None and (task.pending_results or task.inbox.entries):
            self._policy.enqueue(group, task.next_arrival, now)

    def take_output_entry(self, task: OutputTask, now: float) -> InboxEntry:
        """Remove and return the oldest inbox entry of `task`, and update its backpressure."""
        entry = task.inbox.entries.popleft()
        if isinstance(entry.message, Batch):
            task.inbox.row_count -= entry.message.length
        self.update_backpressure(task, now)
        return entry

    def discard_input(self, task: Consumer, now: float) -> None:
        """Discard the current and all future messages for `task`, so that it blocks no producer."""
        task.inbox.entries = deque(maxlen=0)
        task.inbox.row_count = 0
        self.update_backpressure(task, now)

    def update_backpressure(self, task: Consumer, now: float) -> None:
        """Block or unblock the producers of `task` if its inbox has become full or has ceased to be."""
        inbox = task.inbox
        length = len(inbox.entries)
        has_too_many_rows = length >= _MIN_FULL_INBOX_LENGTH and inbox.row_count >= _MAX_INBOX_ROWS
        is_full = length >= inbox.capacity or has_too_many_rows
        if is_full == inbox.is_full:
            return
        inbox.is_full = is_full
        change = 1 if is_full else -1
        for edge in task.inputs:
            producer = edge.producer
            if isinstance(producer, SourcePort):
                producer.source.full_inbox_count += change
            else:
                producer.full_inbox_count += change
                if not is_full:
                    self.offer(producer, now)
