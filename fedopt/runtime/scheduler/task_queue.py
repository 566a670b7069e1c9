"""Decides which task runs next, and processes the result of each step."""

import math
import os
from collections.abc import Collection, Mapping

from fedopt.execution.batch import Batch
from fedopt.execution.batch_config import BatchConfig
from fedopt.plan.time_domain import MAX_WATERMARK
from fedopt.runtime.scheduler.message_router import MessageRouter
from fedopt.runtime.scheduler.mini_batches import MiniBatchFlusher
from fedopt.runtime.scheduler.task import (
    INBOX_CAPACITY,
    Consumer,
    InboxEntry,
    OperatorTask,
    OutputTask,
    RunnableTask,
    SourceOutput,
    SourcePause,
    SourcePort,
    SourceTask,
    StepResult,
    TaskFailure,
)
from fedopt.scheduling.policies import SchedulingPolicy
from fedopt.scheduling.priorities import SchedulingGroup


class TaskQueue:
    """The scheduler's state machine, without threads or a clock.

    The policy selects a scheduling group, which then processes one arrival completely, most downstream task
    first. The caller holds the lock of the worker pool, except while it adds tasks during quiescence. `now`
    is always the current monotonic time. A new queue is quiescent.
    """

    def __init__(self, policy: SchedulingPolicy, batch_config: BatchConfig) -> None:
        self.router = MessageRouter(policy)
        self.sources: list[SourceTask] = []
        self.operators: list[OperatorTask] = []
        self.is_pause_requested = True
        """Whether each stream stops at its next checkpoint boundary."""
        self.is_quiescent = True
        """Whether no task has work. No task starts until `resume`."""
        self._policy = policy
        self._flusher = MiniBatchFlusher(self.router)
        self._groups: Mapping[SchedulingGroup, list[OperatorTask]] = {}
        self._source_failures: list[TaskFailure] = []
        """These are reported only when the rows that preceded them have been processed."""
        self._batch_rows = batch_config.batch_rows
        self._worker_count = batch_config.workers
        self._max_turn_seconds = batch_config.watermark_interval
        # With a worker for every core, the machine itself keeps DuckDB's threads and ours within the bound.
        has_spare_cores = self._worker_count < (os.process_cpu_count() or 1)
        self._free_core_count = self._worker_count if has_spare_cores else math.inf
        self._tasks_awaiting_cores: list[OperatorTask] = []

    def add_source(self, task: SourceTask) -> None:
        self.sources.append(task)

    def add_operator(self, task: OperatorTask) -> None:
        """Add `task`, as its own only peer until scheduling groups are assigned."""
        task.peers = [task]
        self.operators.append(task)

    def set_groups(self, groups: Mapping[SchedulingGroup, list[OperatorTask]]) -> None:
        """Replace the scheduling groups. Each group must precede its consumers."""
        self._groups = groups
        self._policy.set_groups(list(groups))

    def request_pause(self) -> None:
        """Request quiescence: each stream stops being scheduled at its next checkpoint boundary."""
        self.is_pause_requested = True

    def resume(self, *, keep_paused: bool) -> None:
        """End quiescence. With `keep_paused`, the streams run only until their next checkpoint boundary."""
        self.is_pause_requested = keep_paused
        self.is_quiescent = False

    def enter_quiescence(self) -> None:
        """Report the deferred source failures and start no further task. Requires `is_idle`."""
        self.router.output_events.extend(self.take_source_failures())
        self.is_quiescent = True

    def take_source_failures(self) -> list[TaskFailure]:
        """Remove and return the source failures that were deferred until the earlier rows were processed."""
        failures = self._source_failures
        self._source_failures = []
        return failures

    def is_idle(self, ignored_sources: Collection[SourceTask] = ()) -> bool:
        """Return whether no task is running or can run, apart from `ignored_sources`."""
        for source in self.sources:
            if source in ignored_sources:
                continue
            if source.thread_count or (source.events and not self._is_paused(source)):
                return False
        return not any(task.has_work for task in self.operators)

    def get_wait_seconds(self, now: float) -> float | None:
        """Return the time until the next timed pause of a source ends, or None if there is none."""
        deadlines = (task.pause.until for task in self.sources if task.pause and task.pause.until)
        return min((deadline - now for deadline in deadlines if deadline > now), default=None)

    def start_next_task(self, previous: RunnableTask | None, now: float) -> RunnableTask | None:
        """Select the next runnable task and mark it running. Return None if there is none.

        `previous` is the task that the calling worker has just run, whose group continues while its turn
        lasts. Then come live sources if there are several groups, the groups that the policy selects, and any
        source.
        """
        if self.is_quiescent:
            return None
        is_contended = len(self._groups) > 1
        if previous and previous.peers:
            task = self._find_ready_operator(previous.peers)
            if task:
                if not is_contended or (
                    task.next_arrival <= previous.arrival
                    and now < previous.turn_started_at + self._max_turn_seconds
                ):
                    return self._start_operator(task, now, previous.turn_started_at)
                self.router.offer(task, now)
        if is_contended:
            # The policy can prioritize only the rows that have been read.
            source = self._find_ready_source(now, includes_backfill=False)
            if source:
                return self._start_source(source, now)
        policy = self._policy
        while policy.ready_count:
            group = policy.dequeue(now)
            task = self._find_ready_operator(self._groups[group])
            if task:
                if not is_contended or task.next_arrival <= group.arrival_time:
                    return self._start_operator(task, now, now)
                self.router.offer(task, now)
        source = self._find_ready_source(now, includes_backfill=True)
        return self._start_source(source, now) if source else None

    def has_ready_task(self, started: RunnableTask, now: float) -> bool:
        """Return whether another worker may find a task while `started` runs.

        If a peer of `started` is ready, its group is offered to the policy.
        """
        task = self._find_ready_operator(started.peers)
        if task:
            self.router.offer(task, now)
        return bool(self._policy.ready_count or self._find_ready_source(now, includes_backfill=True))

    def finish_step(self, task: RunnableTask, result: StepResult, seconds: float, now: float) -> None:
        """Account for a step of `task` that used `seconds` of CPU time, and deliver its `result`.

        Releases the step's cores, and completes the task's mini-batch flush if it has no more results. The
        result of a dropped task is discarded.
        """
        self._free_core_count += task.thread_count
        task.thread_count = 0
        while self._tasks_awaiting_cores:
            self.router.offer(self._tasks_awaiting_cores.pop(), now)
        if isinstance(task, SourceTask):
            self._finish_source_step(task, result, seconds, now)
            return
        if task.operator.uses_external_threads:
            seconds = max(seconds, now - task.step_started_at)
        task.stats.busy_seconds += seconds
        group = task.group
        if group:
            group.record_step(seconds)
        if task.is_dropped:
            task.pending_results = None
            return
        task.spent_seconds += seconds
        if isinstance(result, (Batch, int)):
            self.router.route(
                task, result, task.arrival, task.upstream_seconds + task.spent_seconds, group, now
            )
        if task.is_flushing and not task.pending_results:
            self._flusher.complete_flush(task, now)

    def fail_task(self, task: RunnableTask, failure: TaskFailure, now: float) -> None:
        """Stop running `task` and report `failure`.

        The rows that a source emitted before it failed are processed first, since they may close windows.
        """
        if isinstance(task, SourceTask):
            task.events = None
            self._source_failures.append(failure)
        else:
            self._disable(task, now)
            self.router.output_events.append(failure._replace(operator_name=task.name))

    def wake_source(self, task: SourceTask) -> None:
        """End the current pause of `task`, or else its next one."""
        task.is_woken = True

    def set_blocked(self, task: OperatorTask, is_blocked: bool, now: float) -> None:
        """Apply or release backpressure from outside the graph. `task` must not feed any inbox."""
        task.full_inbox_count = int(is_blocked)
        self.router.offer(task, now)

    def remove_consumer(self, task: Consumer, now: float) -> None:
        """Disconnect `task` from its producers. A step that is in progress completes without effect."""
        self._disable(task, now)
        for edge in task.inputs:
            edge.producer.outputs.remove(edge)
        if isinstance(task, OperatorTask):
            self.operators.remove(task)
            task.peers.remove(task)

    def remove_port(self, port: SourcePort) -> None:
        """Remove `port` from its source task, which stays scheduled."""
        del port.source.ports[port.name]

    def remove_source(self, task: SourceTask) -> None:
        """Stop scheduling `task`. A step that is in progress completes without effect."""
        task.is_dropped = True
        if not task.thread_count:
            task.events = None
        self.sources.remove(task)

    def _disable(self, task: Consumer, now: float) -> None:
        """Ensure that `task` starts no further step and blocks no other task."""
        task.is_dropped = True
        self.router.discard_input(task, now)
        if isinstance(task, OutputTask):
            return
        if not task.thread_count:
            task.pending_results = None
        self._flusher.exclude(task)

    def _start_source(self, task: SourceTask, now: float) -> SourceTask:
        """Mark `task` running on one core, clear its pause, and return it."""
        task.thread_count = 1
        task.step_started_at = now
        self._free_core_count -= 1
        # A wake-up can precede the pause that it is meant to end by several steps, so only a pause clears it.
        if task.pause:
            task.is_woken = False
            task.pause = None
        return task

    def _start_operator(self, task: OperatorTask, now: float, turn_started_at: float) -> OperatorTask:
        """Mark `task` running since `now`, reserve its cores, and return it.

        `turn_started_at` is when the policy selected its scheduling group. Unless `task` has pending results,
        its next inbox entry becomes `current_entry`, which may release backpressure. The batches of a backlog
        longer than `INBOX_CAPACITY` are coalesced.
        """
        task.thread_count = 1 if self._worker_count == 1 else _count_required_threads(task)
        task.step_started_at = now
        task.turn_started_at = turn_started_at
        self._free_core_count -= task.thread_count
        if task.pending_results:
            return task
        inbox = task.inbox
        entry = task.current_entry = inbox.entries.popleft()
        task.upstream_seconds = entry.work_seconds
        if entry.arrival != task.arrival:
            task.arrival = entry.arrival
            task.spent_seconds = 0
        message = entry.message
        if isinstance(message, Batch):
            inbox.row_count -= message.length
            if len(inbox.entries) > INBOX_CAPACITY:
                task.coalesced_batches = self._take_backlog(task, entry, message.length)
        else:
            task.is_flushing = message is None
        if inbox.is_full:
            self.router.update_backpressure(task, now)
        return task

    def _take_backlog(self, task: OperatorTask, first: InboxEntry, row_count: int) -> list[Batch]:
        """Remove and return the inbox batches that directly follow `first` on its port.

        Together with the `row_count` rows of `first`, they have at most `batch_rows` rows. Of the watermarks
        between them, only the last is kept, and it follows the combined batch.
        """
        entries = task.inbox.entries
        batches = []
        watermark = None
        while entries and entries[0].port == first.port:
            message = entries[0].message
            if message is None:
                break
            if isinstance(message, int):
                watermark = message
            else:
                row_count += message.length
                if row_count > self._batch_rows:
                    break
                batches.append(message)
                task.inbox.row_count -= message.length
            entries.popleft()
        if watermark is not None:
            entries.appendleft(InboxEntry(first.port, watermark, first.arrival, first.work_seconds))
        return batches

    def _finish_source_step(self, source: SourceTask, result: StepResult, seconds: float, now: float) -> None:
        """Account for a step of `source` that took `seconds`, and route its messages, pause or failure.

        A stream's watermark moves `source` behind the other sources, and ends the mini-batch if its port has
        mini-batches. A failure is deferred until quiescence.
        """
        source.stats.busy_seconds += seconds
        if source.is_dropped:
            source.events = None
            return
        source.spent_seconds += seconds
        if isinstance(result, SourceOutput):
            if result.arrival != source.arrival:
                source.arrival = result.arrival
                # Work that was done before the rows arrived is not part of their response time.
                source.spent_seconds = min(seconds, max(now - result.arrival, 0))
            has_watermark = False
            ends_mini_batch = False
            for name, message in result.messages:
                port = source.ports.get(name)
                if port is None:
                    continue
                self.router.route(port, message, source.arrival, source.spent_seconds, None, now)
                if isinstance(message, int) and source.is_at_boundary:
                    if source.watermark < message < MAX_WATERMARK:
                        source.watermark = message
                    has_watermark = True
                    ends_mini_batch |= port.has_mini_batches
            if has_watermark:  # The other sources go first next time.
                self.sources.remove(source)
                self.sources.append(source)
            if ends_mini_batch and not source.is_flushing:
                self._flusher.start_flush(self.sources, self.operators, source.arrival, now)
        elif isinstance(result, SourcePause):
            source.pause = result
        elif isinstance(result, TaskFailure):
            self._source_failures.append(result)
        if source.is_flushing and (source.is_stream or not source.events):
            self._flusher.complete_flush(source, now)

    def _find_ready_operator(self, tasks: list[OperatorTask]) -> OperatorTask | None:
        """Return the first of `tasks` that has work and is neither running nor backpressured, or None.

        A task for which too few cores are free is skipped, and queued to be offered when a step finishes.
        """
        for task in tasks:
            if (task.inbox.entries or task.pending_results) and not (
                task.thread_count or task.full_inbox_count
            ):
                free_count = self._free_core_count
                if free_count >= self._worker_count or free_count >= _count_required_threads(task):
                    return task
                self._tasks_awaiting_cores.append(task)
        return None

    def _find_ready_source(self, now: float, *, includes_backfill: bool) -> SourceTask | None:
        """Return the first source that can take a step at `now`, or None.

        A source is skipped while it is running, paused, backpressured, exhausted or waiting for a mini-batch
        flush, or if no core is free. A backfill needs `includes_backfill`, and no other backfill behind it.
        """
        if self._free_core_count < 1:
            return None
        for task in self.sources:
            if task.pause and not task.is_woken and now < (task.pause.until or math.inf):
                continue
            if task.thread_count or task.full_inbox_count or not task.events:
                continue
            if (self.is_pause_requested or self._source_failures) and self._is_paused(task):
                continue
            if task.has_mini_batches and task.is_at_boundary and self._flusher.unflushed_tasks:
                continue
            if not task.is_backfill or (
                includes_backfill and (len(self.sources) == 1 or self._is_aligned(task))
            ):
                return task
        return None

    def _is_paused(self, source: SourceTask) -> bool:
        """Return whether any source has failed, or `source` is at a boundary with a pause requested.

        A table is never paused.
        """
        is_at_boundary = source.is_at_boundary
        if is_at_boundary is None:
            return False
        return bool(self._source_failures) or (self.is_pause_requested and is_at_boundary())

    def _is_aligned(self, source: SourceTask) -> bool:
        """Return whether no other unfinished backfill has a lower watermark than `source`.

        Reading ahead would only grow join state. Always true while a pause is requested.
        """
        if self.is_pause_requested:
            return True
        for other in self.sources:
            if other.watermark < source.watermark and other.is_backfill and other.events and other.ports:
                return False
        return True


def _count_required_threads(task: OperatorTask) -> int:
    """Return the number of cores for the next step. An operator receives a batch on one thread."""
    if task.pending_results is None and isinstance(task.inbox.entries[0].message, Batch):
        return 1
    return task.operator.thread_count
