"""Samples the messages from which a topic's columns and statistics are inferred."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from fedopt.connectors.batch_utils import SAMPLE_ROWS
from fedopt.connectors.kafka.client import Topic, kafka
from fedopt.connectors.kafka.consumer import FetchResult, PartitionFetcher, create_queue_item, select_messages
from fedopt.connectors.kafka.cursor import TopicCursor
from fedopt.connectors.kafka.offsets import TopicSnapshot


def sample_messages(
    topic: Topic, snapshot: TopicSnapshot, start_offsets: Sequence[int], *, waits_for_message: bool
) -> Iterator[tuple[FetchResult, int] | None]:
    """Yield queue items of the first messages with a value from `start_offsets` on, or else earlier ones.

    None is a poll without any. If the topic has none and `waits_for_message`, wait for new messages. The
    limit, about `SAMPLE_ROWS`, counts messages, since compaction and transactions leave offset gaps.
    """
    ranges = snapshot.offset_ranges
    max_partition_messages = math.ceil(SAMPLE_ROWS / len(ranges))
    low_offsets = [offsets.start for offsets in ranges]
    high_offsets = [offsets.stop for offsets in ranges]
    tail_offsets = [max(offsets.start, offsets.stop - max_partition_messages) for offsets in ranges]
    candidates = dict.fromkeys(map(tuple, (start_offsets, tail_offsets, low_offsets)))
    candidates.pop(tuple(high_offsets), None)
    fetchers = [
        PartitionFetcher(
            topic, TopicCursor(snapshot.identity, list(offsets)), high_offsets, starts_at_earliest=True
        )
        for offsets in candidates
    ]
    if waits_for_message:
        fetchers.append(PartitionFetcher(topic, TopicCursor(snapshot.identity, high_offsets), None))
    for fetcher in fetchers:
        has_message = False
        for item in _limit_messages(fetcher, max_partition_messages):
            has_message = has_message or item is not None
            yield item
        if has_message:
            return


def _limit_messages(
    fetcher: PartitionFetcher, max_partition_messages: int
) -> Iterator[tuple[FetchResult, int] | None]:
    """Yield the items of `fetcher` with only the first `max_partition_messages` values of each partition.

    Messages without a value are dropped, and a partition is ended at its limit. None is an empty poll.
    """
    counts: dict[int, int] = {}
    for item in fetcher:
        if item is None:
            yield None
            continue
        result, _ = item
        messages, _, partitions, progress = result
        has_value = np.fromiter(map(bool, map(kafka.Message.value, messages)), bool, len(messages))
        is_selected = np.zeros(len(messages), bool)
        for partition in np.unique(partitions).tolist():
            count = counts.get(partition, 0)
            indices = np.flatnonzero(has_value & (partitions == partition))[: max_partition_messages - count]
            is_selected[indices] = True
            counts[partition] = count + len(indices)
            if counts[partition] == max_partition_messages:
                fetcher.end_partition(partition)
        messages, partitions = select_messages(messages, partitions, is_selected)
        yield create_queue_item(messages, partitions, progress) if messages else None
