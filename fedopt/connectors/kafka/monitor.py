"""Detects what fetching does not reveal: idleness, added partitions, outages and a recreated topic."""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import Future

from confluent_kafka.admin import AdminClient, TopicDescription  # type: ignore[attr-defined]

from fedopt.connectors.kafka.client import Topic, kafka
from fedopt.errors import InputError

_log = logging.getLogger("fedopt")
_PROBE_INTERVAL_SECONDS = 1
_MIN_PROBE_INTERVAL_SECONDS = 0.1
_PROBE_TIMEOUT_SECONDS = 1
"""It is short, since fetching pauses during a probe while idle timeouts run. It grows during an outage."""
_OUTAGE_WARNING_SECONDS = 2
"""An outage is logged only after this long, so that one slow response causes no warning."""


def request_description(admin: AdminClient, topic: Topic, timeout: float) -> Future[TopicDescription]:
    """Request the description of `topic`, which has its ID, without waiting for the response."""
    futures = admin.describe_topics(kafka.TopicCollection([topic.name]), request_timeout=timeout)
    return futures[topic.name]


def get_topic_id(description: TopicDescription) -> str | None:
    """Return the topic's ID, or None if the broker has no topic IDs, for which it reports zero."""
    topic_id = str(description.topic_id)
    return None if topic_id == str(kafka.Uuid(0, 0)) else topic_id


class TopicMonitor:
    """Probes the brokers with separate clients, since a fetching connection waits behind long polls."""

    def __init__(
        self, topic: Topic, consumer: kafka.Consumer, topic_id: str | None, idle_timeout: float
    ) -> None:
        self.partition_count = 0
        """The number of partitions at the last probe."""
        self.idle_partitions: set[int] = set()
        """The partitions past `idle_timeout` whose leaders have confirmed that they have nothing unread."""
        self.last_probe_time = time.monotonic()
        self._topic = topic
        self._consumer = consumer
        self._topic_id = topic_id
        self._idle_timeout = idle_timeout
        self._interval = max(min(_PROBE_INTERVAL_SECONDS, idle_timeout), _MIN_PROBE_INTERVAL_SECONDS)
        self._next_full_probe_time = self.last_probe_time + self._interval
        self._last_message_times: dict[int, float] = {}
        self._covered_offsets: dict[int, int] = {}
        """The messages before these offsets were written before the last probe."""
        self._fetch_errors: dict[int, str] = {}
        """By partition, an error after which no message has arrived yet."""
        self._outage_start_time: float | None = None
        self._has_reported_outage = False
        self._description: Future[TopicDescription] | None = None
        self._resources = contextlib.ExitStack()

    @functools.cached_property
    def _probe_consumer(self) -> kafka.Consumer:
        """A consumer whose end offsets include open transactions, so that these do not look like idleness."""
        consumer = self._topic.create_consumer({"isolation.level": "read_uncommitted"})
        return self._resources.enter_context(contextlib.closing(consumer))

    @functools.cached_property
    def _admin(self) -> AdminClient:
        """The admin client for topic ID requests, created at the first access."""
        return self._topic.connect(AdminClient)

    def close(self) -> None:
        self._resources.close()

    def record_messages(self, partitions: Collection[int]) -> None:
        """Restart the idle timeout of `partitions`, and clear their idle state and fetch errors."""
        self._last_message_times.update(dict.fromkeys(partitions, time.monotonic()))
        self.idle_partitions.difference_update(partitions)
        if self._fetch_errors:
            for partition in partitions:
                self._fetch_errors.pop(partition, None)

    def record_error(self, partitions: Iterable[int], description: str) -> None:
        """Record a fetch error for `partitions`, until they next deliver a message."""
        self._fetch_errors.update(dict.fromkeys(partitions, description))

    def check_topic(
        self, offsets: Mapping[int, int], high_offsets: Sequence[int] | None, *, has_backlog: bool
    ) -> None:
        """Probe the brokers if required, which updates `partition_count` and `idle_partitions`.

        `offsets` has the next offset of each partition that has not ended. With `has_backlog`, fetch errors
        are no outage. Raise `InputError` if the topic was recreated or an outage exceeds `reconnect_timeout`.

        For an unbounded input, `high_offsets` are the partitions' last known ends. A message that is newer
        than the last probe requires another: it must not advance the watermark past a partition that was
        added, or that stopped being idle, before the message was written.
        """
        now = time.monotonic()
        is_full_probe = now >= self._next_full_probe_time
        is_covered = high_offsets is None or all(
            offset <= self._covered_offsets.get(partition, 0) for partition, offset in offsets.items()
        )
        if not is_full_probe and (is_covered or self._outage_start_time is not None):
            return
        if high_offsets is not None:
            self._covered_offsets = {
                partition: max(offset, high_offsets[partition]) for partition, offset in offsets.items()
            }
        try:
            self._probe_partitions(offsets, self._interval if is_full_probe else math.inf)
            if is_full_probe:
                self._check_topic_id()
                self._update_outage(None if has_backlog else self._find_fetch_error(offsets), now)
        except kafka.KafkaException as exception:
            self._probe_consumer.poll(0)
            self.idle_partitions = set()
            self._update_outage(self._topic.describe_failure(exception.args[0]), now)
            is_full_probe = True
        self.last_probe_time = time.monotonic()
        if is_full_probe:
            self._next_full_probe_time = self.last_probe_time + self._interval

    def _get_timeout(self) -> float:
        """Return a probe's timeout in seconds: a tenth of the current outage's duration.

        It is at least `_PROBE_TIMEOUT_SECONDS`, and capped by the topic's `request_timeout`.
        """
        outage_seconds = 0 if self._outage_start_time is None else time.monotonic() - self._outage_start_time
        return min(max(_PROBE_TIMEOUT_SECONDS, outage_seconds / 10), self._topic.request_timeout)

    def _probe_partitions(self, offsets: Mapping[int, int], min_idle_seconds: float) -> None:
        """Update `partition_count` and `idle_partitions` from the brokers, given the next `offsets`.

        Only partitions that are idle or had no message for `min_idle_seconds` are checked.
        """
        consumer = self._probe_consumer
        timeout = self._get_timeout()
        now = time.monotonic()
        self.partition_count = self._topic.fetch_partition_count(consumer, timeout)
        idle_seconds = {partition: now - self._last_message_times[partition] for partition in offsets}
        candidate_partitions = [
            partition
            for partition, seconds in idle_seconds.items()
            if seconds >= min_idle_seconds or partition in self.idle_partitions
        ]
        end_offsets = self._topic.fetch_offsets(consumer, candidate_partitions, kafka.OFFSET_END, timeout)
        self.idle_partitions = {
            partition
            for partition, end_offset in end_offsets.items()
            if end_offset <= offsets[partition] and idle_seconds[partition] >= self._idle_timeout
        }
        consumer.poll(0)  # Otherwise its events would accumulate.

    def _find_fetch_error(self, offsets: Mapping[int, int]) -> str | None:
        """Return the fetch error of a partition with committed messages beyond `offsets`, or None.

        This requests the end offsets, and discards the errors of all other partitions.
        """
        partitions = self._fetch_errors.keys() & offsets.keys()
        end_offsets = self._topic.fetch_offsets(
            self._consumer, partitions, kafka.OFFSET_END, self._get_timeout()
        )
        self._fetch_errors = {
            partition: self._fetch_errors[partition]
            for partition, end_offset in end_offsets.items()
            if end_offset > offsets[partition]
        }
        return next(iter(self._fetch_errors.values()), None)

    def _check_topic_id(self) -> None:
        """Check the response to the previous description request, and send the next without waiting.

        Raise `InputError` if the topic ID has changed. Do nothing while a request is pending, or without an
        ID.
        """
        if self._topic_id is None or (self._description and not self._description.done()):
            return
        if self._description and not self._description.exception():
            topic_id = get_topic_id(self._description.result())
            if topic_id not in (None, self._topic_id):
                raise InputError(f"Cannot read {self._topic.label}: it was deleted and created again.")
        self._admin.poll(0)
        self._description = request_description(self._admin, self._topic, self._topic.request_timeout)

    def _update_outage(self, error_description: str | None, probe_start_time: float) -> None:
        """Start or continue an outage with `error_description`, or end it if that is None.

        Warn once after `_OUTAGE_WARNING_SECONDS`, and raise `InputError` after `reconnect_timeout`.
        `probe_start_time` is monotonic.
        """
        label = self._topic.label
        seconds = self._topic.reconnect_seconds
        if error_description is None:
            if self._has_reported_outage:
                _log.warning(f"Reached {label} again.")
            self._outage_start_time = None
            self._has_reported_outage = False
            return
        if self._outage_start_time is None:
            self._outage_start_time = probe_start_time
            return
        outage_seconds = time.monotonic() - self._outage_start_time
        if outage_seconds >= min(_OUTAGE_WARNING_SECONDS, seconds) and not self._has_reported_outage:
            self._has_reported_outage = True
            _log.warning(f"Lost {label}: {error_description}. Trying again for {seconds:g} seconds.")
        if outage_seconds >= seconds:
            raise InputError(f"Cannot reach {label} after {seconds:g} seconds: {error_description}.")
