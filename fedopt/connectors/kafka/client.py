"""The settings, metadata requests, retries and errors that Kafka consumers and producers share."""

import copy
import itertools
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fedopt.connectors.kafka.diagnostics import ClientLogger, describe_settings_error, find_causes
from fedopt.connectors.options import ConnectorOptions
from fedopt.errors import Error, OptionError
from fedopt.execution.batch import Integers

try:
    import confluent_kafka as kafka
except ImportError as missing:
    raise OptionError(
        "The kafka connector requires confluent-kafka: run pip install '.[kafka]' in fedopt's directory."
    ) from missing

__all__ = [
    "NO_TIMESTAMP",
    "RETRIABLE_CODES",
    "UNKNOWN_TOPIC_CODES",
    "Topic",
    "describe_error",
    "get_timestamps",
    "kafka",
]

type Client = kafka.Consumer | kafka.Producer

NO_TIMESTAMP = -1
_CONNECTION_CODES = frozenset(
    (
        kafka.KafkaError._TRANSPORT,
        kafka.KafkaError._RESOLVE,
        kafka.KafkaError._ALL_BROKERS_DOWN,
        kafka.KafkaError._TIMED_OUT,
        kafka.KafkaError._TIMED_OUT_QUEUE,
    )
)
RETRIABLE_CODES = _CONNECTION_CODES | {
    kafka.KafkaError._WAIT_CACHE,
    kafka.KafkaError.BROKER_NOT_AVAILABLE,
    kafka.KafkaError.FENCED_LEADER_EPOCH,
    kafka.KafkaError.KAFKA_STORAGE_ERROR,
    kafka.KafkaError.LEADER_NOT_AVAILABLE,
    kafka.KafkaError.NETWORK_EXCEPTION,
    kafka.KafkaError.NOT_LEADER_FOR_PARTITION,
    kafka.KafkaError.OFFSET_NOT_AVAILABLE,
    kafka.KafkaError.REPLICA_NOT_AVAILABLE,
    kafka.KafkaError.REQUEST_TIMED_OUT,
    kafka.KafkaError.THROTTLING_QUOTA_EXCEEDED,
    kafka.KafkaError.UNKNOWN,
    kafka.KafkaError.UNKNOWN_LEADER_EPOCH,
}
"""`KafkaError.retriable()` is set only by the transactional API, so it cannot tell these."""
UNKNOWN_TOPIC_CODES = frozenset(
    (
        kafka.KafkaError._UNKNOWN_PARTITION,
        kafka.KafkaError._UNKNOWN_TOPIC,
        kafka.KafkaError.UNKNOWN_TOPIC_ID,
        kafka.KafkaError.UNKNOWN_TOPIC_OR_PART,
    )
)
_PREFIX = "properties."
_REQUEST_TIMEOUT_SECONDS = 10
_RECONNECT_TIMEOUT_SECONDS = 300
_RETRY_BACKOFF_SECONDS = 0.1


def get_timestamps(messages: Sequence[kafka.Message]) -> Integers:
    """Return each message's timestamp in milliseconds, or `NO_TIMESTAMP`."""
    pairs = itertools.chain.from_iterable(map(kafka.Message.timestamp, messages))
    timestamp_types, milliseconds = np.fromiter(pairs, np.int64).reshape(-1, 2).T
    return np.where(timestamp_types == kafka.TIMESTAMP_NOT_AVAILABLE, NO_TIMESTAMP, milliseconds)


def describe_error(error: kafka.KafkaError) -> str:
    """Return the fixed text of the error's code and any known causes, which hold no setting."""
    description = kafka.KafkaError(error.code()).str()
    causes = [cause for cause in find_causes(error.str()) if cause not in description.lower()]
    return "; ".join([description, *causes])


class Topic:
    """The topic of the table with `options`. It creates clients, and raises failures as `error_class`."""

    def __init__(self, options: ConnectorOptions, error_class: type[Error]) -> None:
        self._settings = {
            key.removeprefix(_PREFIX): options.values[key]
            for key in options.values
            if key.startswith(_PREFIX)
        }
        for key in ("topic", f"{_PREFIX}bootstrap.servers"):
            if not options.values.get(key):
                raise OptionError(f"Table {options.table} needs the option '{key}'.")
        self.name = options.values["topic"]
        self.label = f"the Kafka topic {self.name}"
        self.reconnect_seconds = options.get_seconds("reconnect_timeout") or _RECONNECT_TIMEOUT_SECONDS
        self.request_timeout = min(_REQUEST_TIMEOUT_SECONDS, self.reconnect_seconds)
        self.connection_error = ""
        """The last error that a client has reported, which is more specific than a request's timeout."""
        self._table = options.table
        self._error_class = error_class

    def copy(self) -> Topic:
        """Return the topic with a separate `connection_error`, for the clients of another thread."""
        topic = copy.copy(self)
        topic.connection_error = ""
        return topic

    def take_connection_error(self) -> str:
        """Return `connection_error`, and clear it."""
        description = self.connection_error
        self.connection_error = ""
        return description

    def connect[T](
        self,
        client_class: Callable[[dict[str, Any]], T],
        defaults: Mapping[str, object] = {},
        overrides: Mapping[str, object] = {},
    ) -> T:
        """Create a `client_class`. The table's `properties.*` replace `defaults`, but not `overrides`.

        Raise `OptionError` if librdkafka rejects a setting.
        """
        callbacks = {"error_cb": self._record_error, "logger": ClientLogger(self.label)}
        settings = {"log_level": 0, "client.id": "fedopt", **defaults, **self._settings}
        try:
            return client_class({**settings, **overrides, **callbacks})
        except (kafka.KafkaException, ValueError, TypeError) as error:
            description = describe_settings_error(str(error), self._settings)
        # Raised outside the handler, so that the exception's context does not hold librdkafka's text.
        raise OptionError(f"Table {self._table}: {description}.")

    def create_consumer(self, overrides: Mapping[str, object] = {}) -> kafka.Consumer:
        """Create a consumer that reports the end of each partition and never commits by itself."""
        defaults = {
            "group.id": f"fedopt-{self._table}",
            "auto.offset.reset": "error",  # Otherwise messages that retention deleted are skipped silently.
            "fetch.queue.backoff.ms": 5,  # The default pauses for a second whenever the queue has been full.
            "fetch.wait.max.ms": 100,
        }
        fixed = {"enable.auto.commit": False, "enable.partition.eof": True}
        return self.connect(kafka.Consumer, defaults, {**fixed, **overrides})

    def fetch_partition_count(self, client: Client, timeout: float) -> int:
        """Return the number of partitions, or raise `KafkaException`. `timeout` is in seconds."""
        metadata = client.list_topics(self.name, timeout).topics[self.name]
        if metadata.error:
            raise kafka.KafkaException(metadata.error)
        return len(metadata.partitions)

    def fetch_offsets(
        self, consumer: kafka.Consumer, partitions: Iterable[int], timestamp: int, timeout: float
    ) -> dict[int, int]:
        """Return each partition's first offset from `timestamp` on, with one request per leader.

        `timestamp` is in milliseconds, or `OFFSET_BEGINNING` or `OFFSET_END`. The offset is negative if no
        message is that late. `timeout` is in seconds. A failure raises `KafkaException`.
        """
        requests = [kafka.TopicPartition(self.name, partition, timestamp) for partition in partitions]
        responses = consumer.offsets_for_times(requests, timeout) if requests else []
        for response in responses:
            if response.error:
                raise kafka.KafkaException(response.error)
        return {response.partition: response.offset for response in responses}

    def retry_request[T](
        self,
        client: Client,
        request: Callable[[float], T],
        retriable_codes: Collection[int] = RETRIABLE_CODES,
    ) -> T:
        """Return the result of `request`, called with the remaining seconds and retried on failure.

        Raise `error_class` after `request_timeout`, or for an error code outside `retriable_codes`. `client`
        is polled after each failure, which updates `connection_error`.
        """
        deadline = time.monotonic() + self.request_timeout
        while True:
            try:
                return request(max(deadline - time.monotonic(), _RETRY_BACKOFF_SECONDS))
            except kafka.KafkaException as exception:
                error = exception.args[0]
            client.poll(0)
            if error.code() not in retriable_codes or time.monotonic() >= deadline:
                raise self._error_class(f"Cannot reach {self.label}: {self.describe_failure(error)}.")
            time.sleep(_RETRY_BACKOFF_SECONDS)

    def describe_failure(self, error: kafka.KafkaError) -> str:
        """Return the text for a request's `error`, preferring the more specific `connection_error`.

        That applies only to `_CONNECTION_CODES`: timeouts, transport and DNS errors, and all brokers down.
        """
        if error.code() in _CONNECTION_CODES and self.connection_error:
            return self.connection_error
        return describe_error(error)

    def _record_error(self, error: kafka.KafkaError) -> None:
        """Store a client's `error` in `connection_error`. `_ALL_BROKERS_DOWN` replaces no earlier one."""
        if error.code() != kafka.KafkaError._ALL_BROKERS_DOWN or not self.connection_error:
            self.connection_error = describe_error(error)
