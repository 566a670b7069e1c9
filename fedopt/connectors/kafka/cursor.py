"""How far a topic has been read, and its stored form in a checkpoint."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedopt.connectors.kafka.client import NO_TIMESTAMP, get_timestamps, kafka
from fedopt.connectors.source_batch import SourcePosition
from fedopt.execution.batch import Integers


class TopicIdentity(NamedTuple):
    """Distinguishes a topic from one of the same name on another cluster, or created later."""

    name: str
    cluster_id: str | None
    topic_id: str | None
    """None on brokers before Kafka 2.8, and in positions that were stored without it."""


def compute_checksum(message: kafka.Message) -> int:
    """Return a CRC of the timestamp, key and value of `message`. It is stored in checkpoints."""
    checksum = zlib.crc32(b"%d" % message.timestamp()[1])
    return zlib.crc32(message.value() or b"", zlib.crc32(message.key() or b"", checksum))


def get_offsets(messages: Sequence[kafka.Message]) -> Integers:
    return np.fromiter(map(kafka.Message.offset, messages), np.int64, len(messages))


@dataclass
class TopicCursor:
    """The next offset of each partition, and the time bounds that filter the messages.

    Message timestamps need not ascend, so an offset alone cannot express a time bound.

    A run with `end_time` defers the messages from that time on. Its position is at the first of them,
    so that a later run reads them, and `delivered_before` makes that run skip the others.
    """

    identity: TopicIdentity
    offsets: list[int]
    """The next offset to fetch, by partition."""
    start_time: int | None = None
    """In milliseconds, as are all times here."""
    end_time: int | None = None
    checksums: dict[int, tuple[int, int]] = field(default_factory=dict)
    """By partition, the offset and checksum of the last message read, which reveal log truncation."""
    delivered_before: dict[int, list[int]] = field(default_factory=dict)
    """By the `end_time` of an earlier run, the offsets up to which it delivered the earlier messages."""
    _deferred_offsets: dict[int, int] = field(default_factory=dict)

    @classmethod
    def from_position(cls, position: SourcePosition, end_time: int | None = None) -> TopicCursor:
        """Return the cursor at `position`, which in old checkpoints has only topic, cluster and offsets.

        Messages from `end_time` on, in milliseconds since 1970, are deferred to a later run.
        """
        return cls(
            TopicIdentity(position["topic"], position["cluster"], position.get("topic_id")),
            list(position["offsets"]),
            position.get("start_time"),
            end_time,
            {partition: (offset, checksum) for partition, offset, checksum in position.get("checksums", ())},
            {time: list(offsets) for time, *offsets in position.get("delivered_before", ())},
        )

    def to_position(self) -> SourcePosition:
        """Return the cursor in its stored form, with each partition at its first deferred message, if any."""
        offsets = self.offsets.copy()
        for partition, offset in self._deferred_offsets.items():
            offsets[partition] = offset
        delivered_before = self.delivered_before.copy()
        if self.end_time is not None:
            earlier_offsets = self._pad_offsets(delivered_before.get(self.end_time, []))
            delivered_before[self.end_time] = np.maximum(earlier_offsets, self.offsets).tolist()
        return {
            "kind": "topic",
            "topic": self.identity.name,
            "cluster": self.identity.cluster_id,
            "topic_id": self.identity.topic_id,
            "offsets": offsets,
            "start_time": self.start_time,
            "checksums": [[partition, *pair] for partition, pair in sorted(self.checksums.items())],
            "delivered_before": [
                [time, *end_offsets]
                for time, end_offsets in delivered_before.items()
                if (self._pad_offsets(end_offsets) > offsets).any()
            ],
        }

    def advance(self, messages: Sequence[kafka.Message], partitions: Integers) -> list[int]:
        """Update `offsets` and `checksums` past `messages`, and return the partitions that had any.

        `partitions` has the partition of each message.
        """
        last_indices = np.full(len(self.offsets), -1)
        last_indices[partitions] = np.arange(len(messages))
        advanced_partitions: list[int] = np.flatnonzero(last_indices >= 0).tolist()
        for partition in advanced_partitions:
            message = messages[last_indices[partition]]
            offset = message.offset() or 0
            self.offsets[partition] = offset + 1
            self.checksums[partition] = (offset, compute_checksum(message))
        return advanced_partitions

    def skip_to_offset(self, partition: int, offset: int) -> None:
        """Move `partition` forward to `offset`, unless it is already beyond it."""
        self.offsets[partition] = max(self.offsets[partition], offset)

    def seek_partition(self, partition: int, offset: int) -> None:
        """Make `offset` the next to fetch from `partition`."""
        self.offsets[partition] = offset

    def restart_partition(self, partition: int, offset: int) -> None:
        """Read `partition` again from `offset`, because its log no longer has the messages that were read."""
        self.offsets[partition] = offset
        del self.checksums[partition]
        for end_offsets in self.delivered_before.values():
            if partition < len(end_offsets):
                end_offsets[partition] = 0  # Other messages have these offsets now.

    def extend_partitions(self, partition_count: int) -> None:
        """Start at offset 0 in each partition that was added, up to `partition_count`."""
        self.offsets += [0] * (partition_count - len(self.offsets))

    def apply_time_bounds(
        self, messages: Sequence[kafka.Message], partitions: Integers
    ) -> NDArray[np.bool_] | None:
        """Return a mask of the `messages` to deliver, or None if there is no time bound.

        Record each partition's first offset that `end_time` defers, for `to_position`. Neither `start_time`
        nor `end_time` excludes `NO_TIMESTAMP`.
        """
        if self.start_time is None and self.end_time is None and not self.delivered_before:
            return None
        timestamps = get_timestamps(messages)
        is_selected = np.ones(len(messages), bool)
        if self.start_time is not None:
            is_selected &= (timestamps >= self.start_time) | (timestamps == NO_TIMESTAMP)
        for time, end_offsets in self.delivered_before.items():
            is_new = get_offsets(messages) >= self._pad_offsets(end_offsets)[partitions]
            is_selected &= is_new | (timestamps >= time)
        if self.end_time is not None:
            deferred_indices = np.flatnonzero(is_selected & (timestamps >= self.end_time))
            _, first_occurrences = np.unique(partitions[deferred_indices], return_index=True)
            for index in deferred_indices[first_occurrences].tolist():
                self._deferred_offsets.setdefault(int(partitions[index]), messages[index].offset() or 0)
            is_selected[deferred_indices] = False
        return is_selected

    def _pad_offsets(self, offsets: list[int]) -> Integers:
        """Extend `offsets` with 0 for the partitions that were added since."""
        return np.array(offsets + [0] * (len(self.offsets) - len(offsets)), np.int64)
