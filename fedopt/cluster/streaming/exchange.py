"""The exchange between two sites: an operator that sends messages, and a source that receives them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from fedopt.cluster.serialization import (
    SerializedMessage,
    deserialize_message,
    get_message_size,
    serialize_message,
)
from fedopt.common.bounded_queue import BoundedQueue
from fedopt.common.clock import Clock
from fedopt.execution.batch import Batch, PartitionedBatch
from fedopt.execution.operator import Message, Operator
from fedopt.plan.expressions import Column
from fedopt.plan.physical.fragments import Fragment
from fedopt.plan.physical.stages import Edge, Stage
from fedopt.plan.time_domain import MAX_WATERMARK
from fedopt.runtime.scheduler.task import SourceOutput, SourcePause

RESULT_TARGET = ""
"""The target site of the channel that carries the query's result to the client."""
_BUFFER_BYTES = 4 << 20
_LONG_POLL_SECONDS = 0.5


@dataclass(frozen=True, eq=False)
class ExchangeChannel:
    """Carries the rows of one fragment to all of its consumers at one other site."""

    producer: Fragment
    target_site: str
    columns: Sequence[Column]
    partitions: Sequence[int | None]
    """The partitions that the consumers read. None stands for all rows."""


def list_channels(fragments: Sequence[Fragment], output_edge: Edge) -> list[ExchangeChannel]:
    """Return one channel for each of `fragments` and each other site that reads its output.

    The last channel carries the result, `output_edge`, to the client. Every site derives the same list.
    """
    producers = {fragment.root: fragment for fragment in fragments}
    consumer_edges = [(fragment.site, edge) for fragment in fragments for edge in fragment.inputs]
    consumer_edges.append((RESULT_TARGET, output_edge))
    remote_edges = defaultdict[tuple[Stage, str], list[Edge]](list)
    for target_site, edge in consumer_edges:
        if not edge.producer.node.is_table and producers[edge.producer].site != target_site:
            remote_edges[edge.producer, target_site].append(edge)
    channels = []
    for (root, target_site), edges in remote_edges.items():
        columns = dict.fromkeys(column for edge in edges for column in edge.column_mapping.values())
        partitions = dict.fromkeys(edge.partition_index for edge in edges)
        channels.append(ExchangeChannel(producers[root], target_site, list(columns), list(partitions)))
    return channels


class ExchangeSender(Operator):
    """Serializes messages into a buffer that the target site fetches. Each partition has its own port."""

    def __init__(self, channel: ExchangeChannel, on_buffer_change: Callable[[], None]) -> None:
        """`on_buffer_change` is called whenever `is_full` may have changed."""
        self._channel = channel
        self._on_buffer_change = on_buffer_change
        self._buffer = BoundedQueue(_BUFFER_BYTES, get_message_size)

    @property
    def is_full(self) -> bool:
        """Whether the buffer has reached `_BUFFER_BYTES`, so that the sender's task must pause."""
        return self._buffer.is_full

    @property
    def sent_count(self) -> int:
        """The cumulative number of batches and watermarks put into the buffer."""
        return self._buffer.put_count

    def get_memory_usage(self) -> int:
        """Return 0: the buffer is bounded, and other threads modify it."""
        return 0

    def process_batch(self, port: int, batch: Batch) -> Iterable[Message]:
        """Serialize `batch` into the buffer, tagged with the partition of `port`, and emit nothing."""
        partition = self._channel.partitions[port]
        self._send(
            serialize_message(
                batch if partition is None else PartitionedBatch(batch, partition), self._channel.columns
            )
        )
        return ()

    def process_watermark(self, port: int, watermark: int) -> Iterable[Message]:
        """Send `watermark` once. It arrives at each port in turn, with no batch in between."""
        if port == len(self._channel.partitions) - 1:
            self._send(watermark)
        return ()

    def take_messages(self) -> list[SerializedMessage]:
        """Remove and return all buffered messages, waiting up to `_LONG_POLL_SECONDS` for the first."""
        messages = self._buffer.take_all(_LONG_POLL_SECONDS)
        if messages:
            self._on_buffer_change()
        return messages

    def _send(self, message: SerializedMessage) -> None:
        """Append `message` to the buffer without blocking, and call `on_buffer_change`."""
        self._buffer.put_all([message])
        self._on_buffer_change()


class ExchangeReceiver:
    """Buffers the messages that arrive on a channel, and emits them as the events of a source task."""

    def __init__(self, channel: ExchangeChannel, on_arrival: Callable[[], None], clock: Clock) -> None:
        self.received_count = 0
        """The number of messages that have been emitted."""
        self._channel = channel
        self._on_arrival = on_arrival
        self._clock = clock
        self._buffer = BoundedQueue(_BUFFER_BYTES, get_message_size)

    def put_messages(self, messages: Sequence[SerializedMessage]) -> None:
        """Buffer `messages`. Block while the buffer is full, so that backpressure reaches the sender."""
        self._buffer.wait_for_capacity()
        self._buffer.put_all(messages)
        self._on_arrival()

    def emit_events(self) -> Iterator[SourceOutput | SourcePause]:
        """Yield each deserialized message up to the final watermark, or a pause if none is buffered."""
        port_name = self._channel.producer.name
        while True:
            messages = self._buffer.take_all()
            if not messages:
                yield SourcePause(None)
            for message in messages:
                self.received_count += 1
                decoded = deserialize_message(message, self._channel.columns)
                yield SourceOutput([(port_name, decoded)], self._clock.get_monotonic_time())
                if message == MAX_WATERMARK:
                    return

    def close(self) -> None:
        """Close the buffer, which releases a blocked `put_messages`."""
        self._buffer.close()


def forward_messages(
    take: Callable[[], list[SerializedMessage]],
    put: Callable[[list[SerializedMessage]], None],
    is_cancelled: Callable[[], bool],
) -> None:
    """Pass the messages from `take` to `put`, until the final watermark or `is_cancelled()`."""
    while not is_cancelled():
        messages = take()
        if messages:
            put(messages)
            if messages[-1] == MAX_WATERMARK:
                return
