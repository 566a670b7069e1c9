"""Fetches the messages of a topic's partitions, starting at a cursor."""

import contextlib
import itertools
import math
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedopt.connectors.kafka.client import (
    RETRIABLE_CODES,
    UNKNOWN_TOPIC_CODES,
    Topic,
    describe_error,
    kafka,
)
from fedopt.connectors.kafka.cursor import TopicCursor, get_offsets
from fedopt.connectors.kafka.monitor import TopicMonitor
from fedopt.connectors.source_batch import PartitionState, SourceProgress
from fedopt.connectors.unbounded.prefetch_queue import get_item_size
from fedopt.errors import InputError
from fedopt.execution.batch import Integers

_MAX_POLL_MESSAGES = 8_192
_POLL_SECONDS = 0.1
_MIN_CONSUME_SECONDS = 0.002
_MIN_BATCH_INTERVAL_SECONDS = 0.01
"""Each batch of new messages costs a metadata request, so this bounds their rate."""
_START_TIMEOUT_SECONDS = 1
_GROUP_CODES = frozenset(
    (
        kafka.KafkaError._WAIT_COORD,
        kafka.KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
        kafka.KafkaError.COORDINATOR_NOT_AVAILABLE,
        kafka.KafkaError.GROUP_AUTHORIZATION_FAILED,
        kafka.KafkaError.INVALID_GROUP_ID,
        kafka.KafkaError.NOT_COORDINATOR,
    )
)
"""librdkafka looks up the group's coordinator although fetching assigned partitions does not need it."""


class FetchResult(NamedTuple):
    """The messages of one poll, and the progress after them."""

    messages: list[kafka.Message]
    joined_values: bytes
    partitions: Integers
    progress: SourceProgress


def join_values(messages: list[kafka.Message]) -> bytes:
    """Return the values of `messages`, each followed by a line feed."""
    try:
        return b"\n".join([*map(kafka.Message.value, messages), b""])  # type: ignore[list-item]
    except TypeError:  # A tombstone has no value.
        return b"\n".join([*(message.value() or b"" for message in messages), b""])


def create_queue_item(
    messages: list[kafka.Message], partitions: Integers, progress: SourceProgress
) -> tuple[FetchResult, int]:
    """Return `messages` as a `FetchResult` for the prefetch queue, with its size in rows.

    `partitions` has the partition of each message, and `progress` is the source's state after them.
    """
    values = join_values(messages)
    return FetchResult(messages, values, partitions, progress), get_item_size(len(messages), len(values))


def select_messages(
    messages: list[kafka.Message], partitions: Integers, is_selected: NDArray[np.bool_] | None
) -> tuple[list[kafka.Message], Integers]:
    """Return the `messages` and `partitions` that `is_selected` flags, or all if it is None."""
    if is_selected is None or is_selected.all():
        return messages, partitions
    return list(itertools.compress(messages, is_selected.tolist())), partitions[is_selected]


class PartitionFetcher:
    """Iterates over a topic from `cursor` to `end_offsets`, if any.

    It assigns all partitions to itself, so it joins no consumer group, and there is no rebalancing.
    """

    def __init__(
        self,
        topic: Topic,
        cursor: TopicCursor,
        end_offsets: Sequence[int] | None,
        idle_timeout: float | None = None,
        *,
        starts_at_earliest: bool = False,
    ) -> None:
        """If it `starts_at_earliest`, retention may have moved the start since `cursor` was created."""
        self._topic = topic.copy()
        self._cursor = cursor
        self._end_offsets = end_offsets
        self._idle_timeout = idle_timeout or math.inf
        self._starts_at_earliest = starts_at_earliest
        self._open_partitions: set[int] = set()
        self._previous_state: object = None

    def __iter__(self) -> Iterator[tuple[FetchResult, int] | None]:
        """Yield the prefetch queue item of each poll with its size, or None if nothing has changed."""
        with contextlib.ExitStack() as resources:
            self._consumer = resources.enter_context(contextlib.closing(self._topic.create_consumer()))
            monitor = TopicMonitor(
                self._topic, self._consumer, self._cursor.identity.topic_id, self._idle_timeout
            )
            self._monitor = resources.enter_context(contextlib.closing(monitor))
            try:
                if self._starts_at_earliest:
                    self._update_start_offsets()
                self._assign_partitions(range(len(self._cursor.offsets)))
                while self._open_partitions:
                    yield self._fetch_batch()
            except kafka.KafkaException as exception:
                error = exception.args[0]
            else:
                return
        raise self._create_error(error)

    def end_partition(self, partition: int) -> None:
        """Stop fetching from `partition`. The iteration ends once all partitions have ended."""
        if partition in self._open_partitions:
            self._open_partitions.remove(partition)
            self._consumer.pause([kafka.TopicPartition(self._topic.name, partition)])

    def _update_start_offsets(self) -> None:
        """Advance the cursor to each partition's earliest retained offset, ignoring a failed request."""
        partitions = range(len(self._cursor.offsets))
        with contextlib.suppress(kafka.KafkaException):  # The monitor reports an outage.
            low_offsets = self._topic.fetch_offsets(
                self._consumer, partitions, kafka.OFFSET_BEGINNING, _START_TIMEOUT_SECONDS
            )
            for partition, low_offset in low_offsets.items():
                self._cursor.skip_to_offset(partition, low_offset)

    def _assign_partitions(self, partitions: range) -> None:
        """Start fetching `partitions` at the cursor's offsets, except those already at their end offset."""
        offsets = self._cursor.offsets
        open_partitions = [partition for partition in partitions if not self._has_reached_end(partition)]
        self._open_partitions.update(open_partitions)
        self._monitor.record_messages(open_partitions)  # Their idle timeout starts now.
        self._consumer.incremental_assign(
            [kafka.TopicPartition(self._topic.name, index, offsets[index]) for index in open_partitions]
        )

    def _has_reached_end(self, partition: int) -> bool:
        """Return whether the cursor has reached the end offset of `partition`. False if unbounded."""
        return (
            self._end_offsets is not None and self._cursor.offsets[partition] >= self._end_offsets[partition]
        )

    def _fetch_batch(self) -> tuple[FetchResult, int] | None:
        """Poll once, advance the cursor, probe the topic, and return a queue item with its size in rows.

        Return None if there is neither a message nor a change in progress.
        """
        events = self._poll_events()
        messages, partitions = self._process_events(events)
        offsets = self._cursor.offsets
        high_offsets = self._end_offsets or list(map(self._get_cached_high_offset, range(len(offsets))))
        backlog = sum(max(high - offset, 0) for high, offset in zip(high_offsets, offsets, strict=True))
        self._check_topic(high_offsets, has_backlog=len(events) > _MAX_POLL_MESSAGES)
        partition_states = list(map(self._get_partition_state, range(len(offsets))))
        state = (partition_states, offsets.copy())
        if state == self._previous_state and not messages:
            return None
        self._previous_state = state
        return create_queue_item(
            messages, partitions, SourceProgress(self._cursor.to_position(), partition_states, backlog)
        )

    def _poll_events(self) -> list[kafka.Message]:
        """Return the messages and error events of one poll, or [] if none comes in `_POLL_SECONDS`.

        After the first event, collect up to `_MAX_POLL_MESSAGES` more, waiting until
        `_MIN_BATCH_INTERVAL_SECONDS` after the last probe.
        """
        first_event = self._consumer.poll(_POLL_SECONDS)
        if first_event is None:
            return []
        remaining_interval = self._monitor.last_probe_time + _MIN_BATCH_INTERVAL_SECONDS - time.monotonic()
        return [
            first_event,
            *self._consumer.consume(_MAX_POLL_MESSAGES, max(remaining_interval, _MIN_CONSUME_SECONDS)),
        ]

    def _process_events(self, events: list[kafka.Message]) -> tuple[list[kafka.Message], Integers]:
        """Advance the cursor past `events`, and return the messages to deliver with their partitions.

        Messages outside the end offsets or time bounds are dropped, and a partition at its end offset is
        ended. An error event that cannot be retried raises `InputError`.
        """
        messages = list(itertools.filterfalse(kafka.Message.error, events))
        errors = list(filter(kafka.Message.error, events)) if len(messages) < len(events) else []
        partitions = np.fromiter(map(kafka.Message.partition, messages), np.int64, len(messages))
        for event in errors:
            self._handle_error(event)
        previous_offsets = self._cursor.offsets.copy()
        self._monitor.record_messages(self._cursor.advance(messages, partitions))
        for event in errors:
            self._handle_partition_eof(event)
        ended_partitions = list(filter(self._has_reached_end, range(len(previous_offsets))))
        if self._end_offsets and ended_partitions:
            is_before_end = get_offsets(messages) < np.array(self._end_offsets)[partitions]
            messages, partitions = select_messages(messages, partitions, is_before_end)
            for partition in ended_partitions:
                end_offset = max(self._end_offsets[partition], previous_offsets[partition])
                self._cursor.seek_partition(partition, end_offset)
                self.end_partition(partition)
        return select_messages(messages, partitions, self._cursor.apply_time_bounds(messages, partitions))

    def _handle_partition_eof(self, event: kafka.Message) -> None:
        """Advance the cursor to the offset of `event` if it is an end-of-partition event.

        Only that event reports the offsets of transaction markers and aborted messages.
        """
        error, partition = event.error(), event.partition()
        if error and error.code() == kafka.KafkaError._PARTITION_EOF and partition is not None:
            self._cursor.skip_to_offset(partition, event.offset() or 0)

    def _handle_error(self, event: kafka.Message) -> None:
        """Report a retriable error `event` to the monitor, and raise `InputError` for any other.

        End-of-partition and consumer group errors are ignored.
        """
        error, partition = event.error(), event.partition()
        assert error is not None
        if error.code() == kafka.KafkaError._PARTITION_EOF or error.code() in _GROUP_CODES:
            return
        if error.code() == kafka.KafkaError._AUTO_OFFSET_RESET and partition is not None:
            raise InputError(
                f"Partition {partition} of {self._topic.label} no longer has offset"
                f" {self._cursor.offsets[partition]:,}, which is next. Retention has deleted it, the log was"
                " truncated, or the topic was created again. To continue without those messages, set"
                " 'properties.auto.offset.reset' = 'earliest'."
            )
        if error.fatal() or error.code() not in RETRIABLE_CODES | UNKNOWN_TOPIC_CODES:
            raise self._create_error(error)
        # librdkafka retries by itself. The monitor ends the run if that fails for `reconnect_timeout`.
        partitions = self._open_partitions if partition is None else [partition]
        self._monitor.record_error(partitions, describe_error(error))

    def _create_error(self, error: kafka.KafkaError) -> InputError:
        """Return the "Cannot read" error that names the topic and describes `error`."""
        return InputError(f"Cannot read {self._topic.label}: {describe_error(error)}.")

    def _check_topic(self, high_offsets: Sequence[int], *, has_backlog: bool) -> None:
        """Pass connection errors to the monitor, let it probe the brokers, and read any added partitions.

        `high_offsets` are the partitions' last known end offsets. With `has_backlog`, fetch errors are no
        outage. Only an unbounded input reads added partitions.
        """
        offsets = self._cursor.offsets
        is_unbounded = self._end_offsets is None
        if connection_error := self._topic.take_connection_error():
            self._monitor.record_error(self._open_partitions, connection_error)
        open_offsets = {partition: offsets[partition] for partition in self._open_partitions}
        if open_offsets:
            self._monitor.check_topic(
                open_offsets, high_offsets if is_unbounded else None, has_backlog=has_backlog
            )
        added_partitions = range(len(offsets), self._monitor.partition_count)
        if is_unbounded and added_partitions:
            with contextlib.suppress(kafka.KafkaException):  # It only speeds up the consumer's own refresh.
                self._topic.fetch_partition_count(self._consumer, _START_TIMEOUT_SECONDS)
            self._cursor.extend_partitions(added_partitions.stop)
            self._assign_partitions(added_partitions)

    def _get_cached_high_offset(self, partition: int) -> int:
        """Return the end offset of `partition` from the last fetch response. It is negative if unknown."""
        topic_partition = kafka.TopicPartition(self._topic.name, partition)
        return int(self._consumer.get_watermark_offsets(topic_partition, cached=True)[1])

    def _get_partition_state(self, partition: int) -> PartitionState:
        """Return `ENDED` if `partition` is no longer fetched, `DRAINED` if it is idle, or else `BUSY`."""
        if partition not in self._open_partitions:
            return PartitionState.ENDED
        return PartitionState.DRAINED if partition in self._monitor.idle_partitions else PartitionState.BUSY
