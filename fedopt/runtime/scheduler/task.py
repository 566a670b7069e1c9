"""The nodes and edges of the running graph, and the messages that a task's step produces.

Tasks are passive records. The classes of this package update their scheduling fields, under the lock of the
worker pool, and no other package assigns to them.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import length_hint
from typing import NamedTuple

from fedopt.execution.batch import Batch
from fedopt.execution.operator import Message, Operator
from fedopt.plan.expressions import Column
from fedopt.plan.time_domain import MAX_WATERMARK, MIN_WATERMARK
from fedopt.runtime.metrics.stats import OperatorStats
from fedopt.scheduling.priorities import SchedulingGroup

INBOX_CAPACITY = 8
"""The default number of messages at which an inbox applies backpressure."""


@dataclass(frozen=True)
class SourcePause:
    """Reports that a source has nothing to emit now."""

    until: float | None
    """The monotonic time at which to step the source again. With None, it is stepped only when woken."""


class SourceOutput(NamedTuple):
    """The batches and watermarks that a source emits in one step."""

    messages: Sequence[tuple[str, Message]]
    """Pairs of a port name and a message."""
    arrival: float
    """The monotonic time at which the latest row arrived, or was scheduled to arrive."""


class TaskFailure(NamedTuple):
    """Reports that a task has failed for some queries."""

    errors: Mapping[str, BaseException]
    """The error of each affected query, by query name."""
    operator_name: str = ""
    """The name of the operator that raised the error. Empty if a source raised it."""


type SourceEvent = SourceOutput | SourcePause | TaskFailure
type StepResult = Message | SourceEvent | None
type BatchFilter = Callable[[Batch], Batch]
type Producer = SourcePort | OperatorTask
type Consumer = OperatorTask | OutputTask
type RunnableTask = SourceTask | OperatorTask


@dataclass(slots=True)
class InboxEntry:
    port: int
    message: Message | None
    """A batch, a watermark, or None for the end of a mini-batch."""
    arrival: float
    """The monotonic arrival time of the source rows that led to the message."""
    work_seconds: float
    """The time that upstream tasks have spent on those rows."""


@dataclass(eq=False, slots=True)
class Inbox:
    """The bounded input queue of a task, shared by all of its input ports."""

    entries: deque[InboxEntry] = field(default_factory=deque)
    capacity: int = INBOX_CAPACITY
    row_count: int = 0
    is_full: bool = False


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class TaskEdge:
    """Connects a producer to one input port of a consumer."""

    producer: Producer
    consumer: Consumer
    port: int
    column_mapping: Mapping[Column, Column]
    """The producer's column for each column that the consumer reads."""
    partition: int | None
    """The partition that the consumer reads, if the producer is an exchange."""


@dataclass(eq=False, slots=True, weakref_slot=True)
class Task:
    """The scheduling state of anything that a worker thread can step."""

    name: str
    stats: OperatorStats = field(default_factory=OperatorStats)
    watermark: int = MIN_WATERMARK
    """The latest watermark that the task has emitted."""
    peers: list[OperatorTask] = field(default_factory=list, init=False)
    """The tasks of its scheduling group, most downstream first. A source has none."""
    thread_count: int = field(default=0, init=False)
    """The number of cores that the current step uses, or 0 between steps."""
    full_inbox_count: int = field(default=0, init=False)
    """The number of full inboxes that the task feeds. It runs only while this is 0."""
    arrival: float = field(default=-math.inf, init=False)
    """The monotonic arrival time of the source rows that the task is working on."""
    spent_seconds: float = field(default=0, init=False)
    """The time that this task has spent on those rows."""
    step_started_at: float = field(default=0, init=False)
    turn_started_at: float = field(default=0, init=False)
    """When the policy last selected its scheduling group."""
    next_observation_at: float = field(default=0, init=False)
    """Steps that start before this monotonic time are not reported to the step observer."""
    has_mini_batches: bool = field(default=False, init=False)
    is_flushing: bool = field(default=False, init=False)
    is_dropped: bool = field(default=False, init=False)


@dataclass(eq=False, slots=True, kw_only=True)
class SourceTask(Task):
    """Pulls events from a stream reader, a loaded table or another site, and emits them through its ports."""

    events: Iterator[SourceEvent] | None = field(default=None, init=False)
    """None before `start`, and once the source is exhausted."""
    is_at_boundary: Callable[[], bool] | None = None
    """For a stream, tells whether it could resume from its current position. A table cannot be paused."""
    is_backfill: bool = False
    """Whether it reads a bounded stream at full speed."""
    ports: dict[str, SourcePort] = field(default_factory=dict, init=False)
    pause: SourcePause | None = field(default=None, init=False)
    is_woken: bool = field(default=False, init=False)

    @property
    def is_stream(self) -> bool:
        """Whether the task reads a stream, rather than emitting the rows of a loaded table."""
        return self.is_at_boundary is not None

    def start(self, events: Iterator[SourceEvent]) -> None:
        """Make the task runnable, with `events` as the iterator that its steps pull from."""
        self.events = events

    def add_port(self, name: str, stats: OperatorStats, watermark: int) -> SourcePort:
        """Create and return the output port `name`, with the initial `watermark`.

        `stats` counts the rows that the port emits.
        """
        port = SourcePort(name, stats, self, watermark)
        self.ports[name] = port
        return port

    def run_step(self) -> StepResult:
        """Return the next event. At the end, set `events` to None and return None."""
        assert self.events is not None
        event = next(self.events, None)
        if event is None:
            self.events = None
        return event


@dataclass(eq=False, slots=True)
class SourcePort:
    """One named output of a source task, such as one of several scans that share a reader."""

    name: str
    stats: OperatorStats
    source: SourceTask
    watermark: int
    outputs: list[TaskEdge] = field(default_factory=list)
    has_mini_batches: bool = False

    def enable_mini_batches(self) -> None:
        """Make each watermark of this port end a mini-batch, and include its source task in flushes."""
        self.has_mini_batches = True
        self.source.has_mini_batches = True


@dataclass(eq=False, slots=True, kw_only=True)
class OperatorTask(Task):
    """Feeds the messages of its inbox to an operator, and emits the operator's results one step at a time."""

    operator: Operator
    input_filters: Mapping[int, Sequence[BatchFilter]] = field(default_factory=dict)
    """By port, the functions that remove the rows on which the operator would fail."""
    inputs: list[TaskEdge] = field(default_factory=list, init=False)
    outputs: list[TaskEdge] = field(default_factory=list, init=False)
    inbox: Inbox = field(default_factory=Inbox, init=False)
    group: SchedulingGroup | None = field(default=None, init=False)
    needs_repeated_watermarks: bool = field(default=True, init=False)
    """Whether this task or a downstream operator acts on a watermark that has not advanced."""
    current_entry: InboxEntry | None = field(default=None, init=False)
    """The entry that the next step passes to the operator."""
    coalesced_batches: Sequence[Batch] = field(default=(), init=False)
    """Further batches that the next step appends to the batch of `current_entry`."""
    pending_results: Iterator[Message] | None = field(default=None, init=False)
    """The lazy results of the latest operator call, until they are exhausted."""
    upstream_seconds: float = field(default=0, init=False)
    """The `work_seconds` of the latest entry."""
    flushed_input_count: int = field(default=0, init=False)

    @property
    def has_work(self) -> bool:
        """Whether a step is running, or results or inbox entries are pending."""
        return bool(self.thread_count or self.pending_results or self.inbox.entries)

    @property
    def next_arrival(self) -> float:
        """The arrival time of the rows that the next step works on. Requires pending work."""
        return self.arrival if self.pending_results else self.inbox.entries[0].arrival

    def enable_mini_batches(self) -> None:
        """Have the operator flushed at the end of each mini-batch."""
        self.has_mini_batches = True

    def run_step(self) -> StepResult:
        """Pass `current_entry`, if any, to the operator, and return its next result or None.

        A batch is first renamed, concatenated with `coalesced_batches` and run through `input_filters`. An
        entry without a message flushes the operator. Further results stay in `pending_results`.
        """
        entry = self.current_entry
        if entry is not None:
            self.current_entry = None
            message = entry.message
            if isinstance(message, Batch):
                column_mapping = self.inputs[entry.port].column_mapping
                batch = message.rename(column_mapping)
                if self.coalesced_batches:
                    others = [other.rename(column_mapping) for other in self.coalesced_batches]
                    self.coalesced_batches = ()
                    batch = Batch.concat([batch, *others])
                for input_filter in self.input_filters.get(entry.port, ()):
                    batch = input_filter(batch)
                self.pending_results = iter(
                    self.operator.process_batch(entry.port, batch) if batch.length else ()
                )
            elif message is None:
                self.pending_results = iter(self.operator.flush())
            else:
                self.pending_results = iter(self.operator.process_watermark(entry.port, message))
        assert self.pending_results is not None
        result = next(self.pending_results, None)
        if result is None or not length_hint(self.pending_results, 1):
            self.pending_results = None
        return result

    def replace_operator(self, operator: Operator) -> None:
        """Move the state to `operator` and close the previous operator. Requires quiescence."""
        operator.restore(self.operator.snapshot())
        self.operator.close()
        self.operator = operator

    def close(self) -> None:
        """Close the operator and release its state, since a finished run stays reachable from its result."""
        self.operator.close()
        self.operator = Operator()


@dataclass(eq=False, slots=True)
class OutputTask:
    """Queues the results of one query until the executor writes them to the query's sinks."""

    query_name: str
    inputs: list[TaskEdge] = field(default_factory=list)
    inbox: Inbox = field(default_factory=Inbox)
    watermark: int = MIN_WATERMARK
    """The latest watermark that has reached this task."""
    final_watermark: int = MAX_WATERMARK
    """The watermark that ends the output. Lower watermarks are not queued."""
    is_dropped: bool = False

    def set_final_watermark(self, watermark: int) -> None:
        """End the output early, at `watermark`. Requires quiescence."""
        self.final_watermark = watermark


def connect_tasks(
    producer: Producer, consumer: Consumer, column_mapping: Mapping[Column, Column], partition: int | None
) -> None:
    """Connect `producer` to the next input port of `consumer`. Requires quiescence.

    `column_mapping` has the producer's column for each column that `consumer` reads. `partition` is the only
    exchange partition that it receives, or None for all rows.
    """
    edge = TaskEdge(producer, consumer, len(consumer.inputs), column_mapping, partition)
    producer.outputs.append(edge)
    consumer.inputs.append(edge)
    if isinstance(consumer, OutputTask):
        consumer.watermark = producer.watermark


def collect_query_names(task: RunnableTask) -> set[str]:
    """Return the names of the queries whose outputs are downstream of `task`."""
    pending: list[Producer] = list(task.ports.values()) if isinstance(task, SourceTask) else [task]
    visited = set(pending)
    query_names = set()
    while pending:
        for edge in pending.pop().outputs:
            if isinstance(edge.consumer, OutputTask):
                query_names.add(edge.consumer.query_name)
            elif edge.consumer not in visited:
                visited.add(edge.consumer)
                pending.append(edge.consumer)
    return query_names
