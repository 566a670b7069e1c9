"""Writes each result row as a Kafka message, at least once."""

import contextlib
import functools
import operator
from collections import deque

import pyarrow as pa

from fedopt.connectors.casting.name_matching import normalize_identifier
from fedopt.connectors.kafka.client import RETRIABLE_CODES, UNKNOWN_TOPIC_CODES, Topic, describe_error, kafka
from fedopt.connectors.kafka.encoding import MessageEncoder, Payloads
from fedopt.connectors.options import ConnectorOptions
from fedopt.errors import OptionError, OutputError
from fedopt.plan.expressions import WEIGHT_COLUMN
from fedopt.sinks.sink import Sink, SinkContext, SinkState, TerminationReason

_MAX_QUEUED_MESSAGES = 20_000
"""A write waits while more messages than this are unacknowledged, and enqueues as many at a time."""
_POLL_SECONDS = 0.1
_QUEUE_FULL_POLL_SECONDS = 0.002
_MAX_KEY_CHARACTERS = 60
_SIZE_ERRORS = (kafka.KafkaError.MSG_SIZE_TOO_LARGE, kafka.KafkaError.RECORD_LIST_TOO_LARGE)


class KafkaSink(Sink):
    """Produces asynchronously. `prepare` waits until the broker has acknowledged every message."""

    def __init__(self, options: ConnectorOptions, context: SinkContext) -> None:
        self._topic = Topic(options, OutputError)
        self._failure: OutputError | None = None
        self._row_count = 0
        is_changelog = options.is_upsert or WEIGHT_COLUMN.name in map(
            normalize_identifier, context.schema.names
        )
        with contextlib.ExitStack() as resources:
            self._encoder = MessageEncoder(options, context.schema, resources)
            self._producer = self._create_producer(options, is_changelog=is_changelog)
            self._resources = resources.pop_all()
        self._produce = functools.partial(self._producer.produce, self._topic.name)
        if is_changelog and not options.is_upsert and not options.values.get("key"):
            # Without a key, only a single partition keeps each retraction after its insertion.
            self._produce = functools.partial(self._produce, partition=0)

    def _create_producer(self, options: ConnectorOptions, *, is_changelog: bool) -> kafka.Producer:
        """Create a producer, idempotent by default. If `is_changelog`, it keeps each key's order.

        Raise `OptionError` for a changelog with the `random` partitioner.
        """
        defaults = {
            "enable.idempotence": True,  # Otherwise a retry could reorder a key's changes.
            "partitioner": "murmur2_random",  # As Java's clients do.
            "message.timeout.ms": round(self._topic.reconnect_seconds * 1_000),
            "on_delivery": self._record_failure,
            "delivery.report.only.error": True,
        }
        if not is_changelog:
            return self._topic.connect(kafka.Producer, defaults)
        if options.get_boolean("properties.enable.idempotence") is False:
            defaults["max.in.flight.requests.per.connection"] = 1
        # The *_random partitioners spread the messages whose key is NULL over all partitions.
        partitioner = options.values.get("properties.partitioner", "murmur2").removesuffix("_random")
        if partitioner == "random":
            raise OptionError(
                f"Table {options.table} receives a changelog, which a random partitioner would reorder."
                " Remove the option properties.partitioner."
            )
        return self._topic.connect(kafka.Producer, defaults, {"partitioner": partitioner})

    def start(self) -> None:
        """Wait until the topic's metadata is available, or raise `OutputError` after the request timeout."""
        # A broker reports a topic as unknown while it creates it on demand.
        request = functools.partial(self._topic.fetch_partition_count, self._producer)
        self._topic.retry_request(self._producer, request, RETRIABLE_CODES | UNKNOWN_TOPIC_CODES)

    def write(self, batch: pa.RecordBatch) -> None:
        """Produce one message per row at once, blocking while too many are unacknowledged.

        Raise `OutputError` if an earlier delivery has failed.
        """
        for start in range(0, batch.num_rows, _MAX_QUEUED_MESSAGES):
            self._wait_for_queue(_MAX_QUEUED_MESSAGES)
            rows = batch.slice(start, _MAX_QUEUED_MESSAGES)
            self._enqueue_messages(self._encoder.encode_values(rows), self._encoder.encode_keys(rows))
            self._row_count += rows.num_rows

    def _enqueue_messages(self, values: Payloads, keys: Payloads) -> None:
        """Produce `values` with `keys` in order, and wait whenever the producer's queue is full.

        Raise `OutputError` for a message that the producer rejects or that exceeds the whole queue.
        """
        index = 0
        while True:
            was_queue_empty = not len(self._producer)
            first_index = index
            remaining_values = iter(values[index:])
            try:
                # This loops in C. After an error, the iterator shows which message caused it.
                deque(map(self._produce, remaining_values, keys[index:], strict=True), maxlen=0)
            except (BufferError, kafka.KafkaException) as error:
                index = len(values) - operator.length_hint(remaining_values) - 1
                row = f"row {self._row_count + index + 1:,} of this run"
                message = _describe_message(row, keys[index], values[index])
                if isinstance(error, kafka.KafkaException):
                    raise self._create_error(error.args[0], message) from None
                if was_queue_empty and index == first_index:
                    raise OutputError(
                        f"Cannot write to {self._topic.label}: {message} exceeds the producer's queue."
                        " Raise the option properties.queue.buffering.max.kbytes."
                    ) from None
                self._producer.flush(_QUEUE_FULL_POLL_SECONDS)
                self._raise_if_failed()
            else:
                return

    def prepare(self, reason: TerminationReason | None, /) -> SinkState:
        """Wait until every message is acknowledged, or raise `OutputError`. There is no state to store."""
        self._wait_for_queue(0)
        return {}

    def close(self) -> None:
        """Release the sink's resources, and discard the messages that are not yet delivered."""
        self._resources.close()
        self._producer.purge()

    def _wait_for_queue(self, max_queued: int) -> None:
        """Wait until at most `max_queued` messages are unacknowledged, and raise any delivery failure."""
        self._producer.poll(0)
        while len(self._producer) > max_queued and not self._failure:
            if max_queued:
                self._producer.poll(_POLL_SECONDS)
            else:
                self._producer.flush(_POLL_SECONDS)
        self._raise_if_failed()

    def _raise_if_failed(self) -> None:
        """Raise the `OutputError` of the first failed delivery, if there was one."""
        if self._failure:
            raise self._failure

    def _record_failure(self, error: kafka.KafkaError | None, message: kafka.Message) -> None:
        """Store the first delivery `error` for `_raise_if_failed`, as the producer's delivery callback."""
        if error and not self._failure:
            description = _describe_message(
                "the batch that starts with a row", message.key(), message.value()
            )
            self._failure = self._create_error(error, description)

    def _create_error(self, error: kafka.KafkaError, message_description: str) -> OutputError:
        """Return the exception for a produce `error`. Only a size error names `message_description`."""
        if error.code() in _SIZE_ERRORS:
            return OutputError(
                f"Cannot write to {self._topic.label}: {message_description} is too large. It must fit both"
                " the option properties.message.max.bytes (by default 1,000,000) and the topic's"
                " max.message.bytes."
            )
        cause = f" ({self._topic.connection_error})" if self._topic.connection_error else ""
        return OutputError(f"Cannot write to {self._topic.label}: {describe_error(error)}{cause}.")


def _describe_message(row: str, key: bytes | None, value: bytes | None) -> str:
    """Return the phrase `row` followed by the message's truncated `key` and byte size, for an error."""
    size = f"{len(key or b'') + len(value or b''):,} bytes"
    if key is None:
        return f"{row} ({size})"
    return f"{row} (key {key[:_MAX_KEY_CHARACTERS].decode(errors='replace')!r}, {size})"
