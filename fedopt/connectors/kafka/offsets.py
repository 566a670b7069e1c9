"""Resolves the start offsets of a run in a topic: by the option `start`, or by a position in a checkpoint."""

import contextlib
import functools
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from confluent_kafka.admin import AdminClient

from fedopt.connectors.kafka.client import Topic, kafka
from fedopt.connectors.kafka.consumer import PartitionFetcher
from fedopt.connectors.kafka.cursor import TopicCursor, TopicIdentity, compute_checksum
from fedopt.connectors.kafka.monitor import get_topic_id, request_description
from fedopt.connectors.source_batch import SourcePosition
from fedopt.errors import InputError

_log = logging.getLogger("fedopt")


class TopicSnapshot(NamedTuple):
    """The identity and the offsets of a topic at one time."""

    identity: TopicIdentity
    offset_ranges: list[range]
    """By partition, the offsets that a consumer can read."""


def fetch_snapshot(topic: Topic) -> TopicSnapshot:
    """Request the current identity and offset ranges of `topic` from its brokers."""
    with contextlib.closing(topic.create_consumer()) as consumer:
        partition_count = topic.retry_request(
            consumer, functools.partial(topic.fetch_partition_count, consumer)
        )
        cluster_id = topic.retry_request(consumer, consumer.cluster_id)
        low_offsets = _fetch_all_offsets(topic, consumer, partition_count, kafka.OFFSET_BEGINNING)
        high_offsets = _fetch_all_offsets(topic, consumer, partition_count, kafka.OFFSET_END)
        topic_id = topic.retry_request(consumer, functools.partial(_fetch_topic_id, topic, consumer))
    identity = TopicIdentity(topic.name, cluster_id, topic_id)
    return TopicSnapshot(identity, list(map(range, low_offsets, high_offsets, strict=True)))


def _fetch_topic_id(topic: Topic, consumer: kafka.Consumer, timeout: float) -> str | None:
    """Return the ID of `topic`, or None if the cluster has no known controller or no topic IDs."""
    metadata = consumer.list_topics(topic.name, timeout)
    if metadata.controller_id not in metadata.brokers:  # librdkafka asks only the controller for the ID.
        return None
    admin = topic.connect(AdminClient)  # Destroying it would cancel the request.
    return get_topic_id(request_description(admin, topic, timeout).result())


def _fetch_all_offsets(
    topic: Topic, consumer: kafka.Consumer, partition_count: int, timestamp: int
) -> list[int]:
    """Return `Topic.fetch_offsets` at `timestamp` as a list indexed by partition, with retries."""
    request = functools.partial(topic.fetch_offsets, consumer, range(partition_count), timestamp)
    offsets = topic.retry_request(consumer, request)
    return [offsets[partition] for partition in range(partition_count)]


def find_start_offsets(topic: Topic, snapshot: TopicSnapshot, start_time: int) -> list[int]:
    """Return for each partition an offset before which all timestamps precede `start_time`.

    `start_time` is in milliseconds since 1970.
    """
    ranges = snapshot.offset_ranges
    with contextlib.closing(topic.create_consumer()) as consumer:
        offsets = _fetch_all_offsets(topic, consumer, len(ranges), start_time)
    unmatched_partitions = [partition for partition, offset in enumerate(offsets) if offset < 0]
    for partition in unmatched_partitions:
        offsets[partition] = ranges[partition].stop
    # A broker without a time index gives the same response as one that has no such message.
    last_offsets = {partition: offsets[partition] - 1 for partition in unmatched_partitions}
    for partition, message in _fetch_messages(topic, snapshot, last_offsets).items():
        if message.timestamp()[1] >= start_time:
            offsets[partition] = ranges[partition].start
    return offsets


def _fetch_messages(
    topic: Topic, snapshot: TopicSnapshot, offsets: Mapping[int, int]
) -> dict[int, kafka.Message]:
    """Return by partition the message at each of `offsets`, if it exists."""
    start_offsets = [0] * len(snapshot.offset_ranges)
    end_offsets = start_offsets.copy()
    for partition, offset in offsets.items():
        if offset in snapshot.offset_ranges[partition]:
            start_offsets[partition] = offset
            end_offsets[partition] = offset + 1
    messages: dict[int, kafka.Message] = {}
    if any(end_offsets):
        cursor = TopicCursor(snapshot.identity, start_offsets)
        for fetched, _ in filter(None, PartitionFetcher(topic, cursor, end_offsets, starts_at_earliest=True)):
            messages.update(zip(fetched.partitions.tolist(), fetched.messages, strict=True))
    return messages


def restore_cursor(topic: Topic, position: SourcePosition, *, accepts_loss: bool) -> TopicCursor | None:
    """Return a cursor at `position`, verified with the brokers, or None if it is in another topic.

    A recreated topic or a truncated partition raises `InputError`. If `accepts_loss`, it is instead read
    again from its beginning, with a warning.
    """
    snapshot = fetch_snapshot(topic)
    cursor = TopicCursor.from_position(position)
    current = snapshot.identity
    stored = cursor.identity
    ranges = snapshot.offset_ranges
    if (stored.name, stored.cluster_id) != (current.name, current.cluster_id):
        return None
    has_other_id = None not in (stored.topic_id, current.topic_id) and stored.topic_id != current.topic_id
    if has_other_id or len(cursor.offsets) > len(ranges):
        problem = f"{topic.label} was deleted and created again since the checkpoint"
        _report_loss(problem, "read the new topic from its beginning", accepts_loss=accepts_loss)
        return TopicCursor(current, [offsets.start for offsets in ranges], cursor.start_time)
    cursor = replace(cursor, identity=current)
    for partition, offset in enumerate(cursor.offsets):
        if offset == kafka.OFFSET_BEGINNING:  # Older checkpoints have this for a partition not yet fetched.
            cursor.seek_partition(partition, ranges[partition].start)
    cursor.extend_partitions(len(ranges))
    last_offsets = {partition: offset for partition, (offset, _) in cursor.checksums.items()}
    for partition, message in _fetch_messages(topic, snapshot, last_offsets).items():
        offset, checksum = cursor.checksums[partition]
        if compute_checksum(message) != checksum:
            problem = (
                f"partition {partition} of {topic.label} has another message at offset {offset:,} than at"
                " the checkpoint, so its log was truncated or the topic was created again"
            )
            _report_loss(problem, "read that partition again from its beginning", accepts_loss=accepts_loss)
            cursor.restart_partition(partition, ranges[partition].start)
    return cursor


def _report_loss(problem: str, recovery: str, *, accepts_loss: bool) -> None:
    """Log `problem` and its `recovery` as a warning if `accepts_loss`, or else raise `InputError`."""
    if not accepts_loss:
        raise InputError(
            f"Cannot resume: {problem}. To {recovery}, set 'properties.auto.offset.reset' = 'earliest'."
        )
    _log.warning(f"On resuming, {problem}. The run will {recovery}.")
