"""Commits a run's offsets to its consumer group."""

import contextlib
import logging
import threading
from collections.abc import Sequence

from fedopt.connectors.kafka.client import Topic, describe_error, kafka
from fedopt.connectors.source_batch import SourcePosition

_COMMIT_INTERVAL_SECONDS = 1
_POLL_SECONDS = 0.01
_CLOSE_TIMEOUT_SECONDS = 3


class OffsetCommitter:
    """Commits offsets on a background thread, for tools that show consumer lag.

    A run resumes from its checkpoint, so it never waits for a commit.
    """

    def __init__(self, topic: Topic) -> None:
        self._offsets: Sequence[int] = ()
        self._topic = topic.copy()
        self._committed_offsets: Sequence[int] = ()
        self._pending_offsets: Sequence[int] | None = None
        self._has_warned = False
        self._is_closed = threading.Event()
        self._is_finished = threading.Event()
        self._thread = threading.Thread(target=self._run, name="fedopt-commit", daemon=True)
        self._thread.start()

    def acknowledge(self, position: SourcePosition) -> None:
        """Make the offsets of `position` the next to commit."""
        self._offsets = position["offsets"]

    def close(self) -> None:
        """Commit the last offsets and end the thread, waiting only briefly for the broker."""
        self._is_closed.set()
        # Closing the consumer would wait for a pending commit's timeout.
        if self._is_finished.wait(_CLOSE_TIMEOUT_SECONDS) and self._pending_offsets is None:
            self._thread.join(_CLOSE_TIMEOUT_SECONDS)

    def _run(self) -> None:
        """Commit the acknowledged offsets every `_COMMIT_INTERVAL_SECONDS`, and once more after `close`.

        This is the thread's body. A `KafkaException` ends it with a warning.
        """
        with contextlib.closing(self._topic.create_consumer({"on_commit": self._record_result})) as consumer:
            try:
                is_last = False
                while not is_last:
                    is_last = self._is_closed.wait(_COMMIT_INTERVAL_SECONDS)
                    self._commit_offsets(consumer, self._offsets)
            except kafka.KafkaException as exception:
                self._warn_once(exception.args[0])
            finally:
                self._is_finished.set()

    def _commit_offsets(self, consumer: kafka.Consumer, offsets: Sequence[int]) -> None:
        """Commit `offsets`, indexed by partition, unless already committed, and wait for the result.

        The request is asynchronous, since a synchronous commit to a denied group would wait for its timeout.
        """
        self._poll_events(consumer, 0)
        if offsets == self._committed_offsets:
            return
        name = self._topic.name
        self._pending_offsets = offsets
        partitions = [kafka.TopicPartition(name, index, offset) for index, offset in enumerate(offsets)]
        consumer.commit(offsets=partitions, asynchronous=True)
        while self._pending_offsets is not None:
            self._poll_events(consumer, _POLL_SECONDS)

    def _poll_events(self, consumer: kafka.Consumer, timeout: float) -> None:
        """Serve callbacks for up to `timeout` seconds. Raise `KafkaException` if the group is denied."""
        for event in consumer.consume(100, timeout):
            error = event.error()
            if error and error.code() == kafka.KafkaError.GROUP_AUTHORIZATION_FAILED:
                raise kafka.KafkaException(error)

    def _record_result(self, error: kafka.KafkaError | None, _: list[kafka.TopicPartition]) -> None:
        """Complete the pending commit: mark its offsets as committed, or warn once about `error`."""
        if error:
            self._warn_once(error)
        elif self._pending_offsets is not None:
            self._committed_offsets = self._pending_offsets
        self._pending_offsets = None

    def _warn_once(self, error: kafka.KafkaError) -> None:
        """Log that committing offsets failed with `error`, unless a failure was already logged."""
        if not self._has_warned:
            logging.getLogger("fedopt").warning(
                f"Cannot commit the offsets of {self._topic.label} to the group properties.group.id"
                f" (by default fedopt-TABLE): {describe_error(error)}. Only tools that show lag need them."
            )
        self._has_warned = True
