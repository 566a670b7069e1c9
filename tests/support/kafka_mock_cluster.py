"""A new topic on librdkafka's mock cluster, for end-to-end tests through real Kafka clients.

If the environment variable FEDOPT_TEST_KAFKA names a broker, the topic is created there instead.
`support.kafka_broker` has scriptable brokers for the failures that the mock cluster cannot simulate.
"""

import os
import uuid

import confluent_kafka
from confluent_kafka.admin import AdminClient, NewTopic

from support.live_runs import declare_table, to_json_lines, wait_until

EXTERNAL_BROKER_ADDRESS = os.environ.get("FEDOPT_TEST_KAFKA")
PARTITION_COUNT = 4
"""The number of partitions of a topic that the mock cluster creates on demand."""
METADATA_TIMEOUT_SECONDS = 10


class MockKafkaCluster:
    """A cluster with one empty topic, named `topic`, of `PARTITION_COUNT` partitions."""

    def __init__(self):
        self.topic = f"fedopt-{uuid.uuid4()}"
        if EXTERNAL_BROKER_ADDRESS:
            self.bootstrap_address = EXTERNAL_BROKER_ADDRESS
            self._producer = confluent_kafka.Producer(
                {"log_level": 0, "bootstrap.servers": self.bootstrap_address}
            )
            self._create_topic()
        else:
            self._producer = confluent_kafka.Producer({"log_level": 0, "test.mock.num.brokers": 1})
            (broker,) = self._producer.list_topics(timeout=METADATA_TIMEOUT_SECONDS).brokers.values()
            self.bootstrap_address = f"{broker.host}:{broker.port}"
        wait_until(lambda: self._count_partitions() == PARTITION_COUNT)

    def send_rows(self, text, partition=0, **message_fields):
        """Send a JSON message for each row of `text`, which is in the notation of `support.live_runs`."""
        self.send_values(to_json_lines(text).splitlines(), partition, **message_fields)

    def send_values(self, values, partition=0, **message_fields):
        """Send a message for each of `values`, and wait until the broker has acknowledged all of them."""
        for value in values:
            self._producer.produce(self.topic, value, partition=partition, **message_fields)
        self._producer.flush()

    def declare_table(self, **options):
        """Return the DDL of `support.live_runs.declare_table` for the topic, with additional `options`."""
        return declare_table(**self._build_options(options))

    def declare_table_without_columns(self, name, **options):
        """Return the DDL of the table `name` over the topic, whose columns are left to inference."""
        option_list = ", ".join(
            f"'{key.replace('__', '.')}' = '{value}'" for key, value in self._build_options(options).items()
        )
        return f"CREATE TABLE {name} WITH ({option_list});"

    def stop_broker(self):
        """Stop the mock broker, by destroying the producer that hosts it."""
        del self._producer

    def _build_options(self, options):
        defaults = {
            "connector": "kafka",
            "topic": self.topic,
            "properties__bootstrap__servers": self.bootstrap_address,
        }
        return defaults | options

    def _create_topic(self):
        admin_client = AdminClient({"bootstrap.servers": self.bootstrap_address})
        topic = NewTopic(self.topic, PARTITION_COUNT, config={"retention.ms": "-1"})
        admin_client.create_topics([topic])[self.topic].result()

    def _count_partitions(self):
        metadata = self._producer.list_topics(self.topic, METADATA_TIMEOUT_SECONDS)
        return len(metadata.topics[self.topic].partitions)
