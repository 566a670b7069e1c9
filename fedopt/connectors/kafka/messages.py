"""Kafka messages as the batches that a format decodes."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedopt.connectors.kafka.client import kafka
from fedopt.connectors.kafka.consumer import FetchResult, join_values
from fedopt.execution.batch import Integers


@dataclass(frozen=True)
class KafkaMessageBatch:
    """The `MessageBatch` of some messages of the topic `label`."""

    label: str
    messages: list[kafka.Message]
    partitions: Integers
    joined_values: bytes

    @classmethod
    def from_fetch_results(cls, label: str, results: Sequence[FetchResult]) -> KafkaMessageBatch:
        """Concatenate the messages of `results`. `label` names the topic in error locations."""
        messages = list(itertools.chain.from_iterable(result.messages for result in results))
        partitions = np.concatenate([result.partitions for result in results] or [np.empty(0, np.int64)])
        return cls(label, messages, partitions, b"".join(result.joined_values for result in results))

    def __len__(self) -> int:
        return len(self.messages)

    def list_values(self) -> list[bytes | None]:
        """Return the value of each message, which is None for a tombstone."""
        return list(map(kafka.Message.value, self.messages))

    def format_locations(self, indices: Sequence[int]) -> list[str]:
        """Return "`label`, partition P, offset N" for each message at `indices`."""
        messages = (self.messages[index] for index in indices)
        return [
            f"{self.label}, partition {message.partition()}, offset {message.offset()}"
            for message in messages
        ]

    def select_range(self, indices: range) -> KafkaMessageBatch:
        """Return the messages at the consecutive `indices`."""
        if len(indices) == len(self):
            return self
        messages = self.messages[indices.start : indices.stop]
        partitions = self.partitions[indices.start : indices.stop]
        return KafkaMessageBatch(self.label, messages, partitions, join_values(messages))
