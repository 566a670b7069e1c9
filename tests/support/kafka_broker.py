"""Scriptable Kafka brokers on 127.0.0.1, for behaviour that librdkafka's mock cluster lacks.

They have transactions, compaction, truncation, topic IDs, outages and injected errors, but no leader epochs.
"""

import bisect
import contextlib
import socket
import struct
import threading
import uuid
from dataclasses import dataclass, field

from confluent_kafka import KafkaError

from support.kafka_protocol import KafkaRecord, WireReader, encode_array, encode_string, pack_fields

PRODUCE, FETCH, LIST_OFFSETS, METADATA, OFFSET_COMMIT = 0, 1, 2, 3, 8
FIND_COORDINATOR, API_VERSIONS, INIT_PRODUCER_ID = 10, 18, 22
VERSION_RANGES = {
    PRODUCE: (3, 3),
    FETCH: (4, 4),
    LIST_OFFSETS: (2, 2),
    OFFSET_COMMIT: (2, 2),
    FIND_COORDINATOR: (0, 1),
    API_VERSIONS: (0, 3),
    INIT_PRODUCER_ID: (0, 0),
}
EARLIEST, LATEST = -2, -1
MAX_FETCH_RECORDS = 5_000
EMPTY_FETCH_SECONDS = 0.02


@dataclass
class ScriptedPartition:
    leader: int = 0
    records: list = field(default_factory=list)
    log_start_offset: int = 0
    high_watermark: int = 0
    open_transactions: dict = field(default_factory=dict)
    """The first offset of each open transaction, by producer ID."""
    aborted_transactions: list = field(default_factory=list)

    def append(self, value, key=None, timestamp=1_000, producer_id=-1):
        """Append a message. A `producer_id` makes it part of that producer's open transaction."""
        if producer_id >= 0:
            self.open_transactions.setdefault(producer_id, self.high_watermark)
        value, key = (data.encode() if isinstance(data, str) else data for data in (value, key))
        self.records.append(KafkaRecord(self.high_watermark, value, key, timestamp, producer_id))
        self.high_watermark += 1

    def end_transaction(self, producer_id, is_committed=True):
        """Append the commit or abort marker of the open transaction of `producer_id`."""
        offset = self.high_watermark
        if not is_committed:
            self.aborted_transactions.append((producer_id, self.open_transactions[producer_id], offset))
        self.records.append(
            KafkaRecord(
                offset, pack_fields("hi", 0, 0), pack_fields("hh", 0, is_committed), 1_000, producer_id, True
            )
        )
        self.high_watermark += 1
        del self.open_transactions[producer_id]

    def compact(self):
        """Keep the last record of each key. Offsets and the log start offset do not change."""
        last_offsets = {record.key: record.offset for record in self.records}
        self.records = [record for record in self.records if last_offsets[record.key] == record.offset]

    def truncate(self, offset):
        """Drop the records from `offset` on, as an unclean leader election does."""
        self.records = [record for record in self.records if record.offset < offset]
        self.high_watermark = offset

    def get_end_offset(self, is_read_committed):
        return min(self.open_transactions.values() if is_read_committed else (), default=self.high_watermark)

    def find_offset(self, timestamp, is_read_committed):
        end_offset = self.get_end_offset(is_read_committed)
        if timestamp in (EARLIEST, LATEST):
            return self.log_start_offset if timestamp == EARLIEST else end_offset
        for record in self.get_records(self.log_start_offset, end_offset):
            if record.timestamp >= timestamp:
                return record.offset
        return -1

    def get_records(self, start_offset, end_offset):
        start, stop = (
            bisect.bisect_left(self.records, offset, key=lambda record: record.offset)
            for offset in (start_offset, end_offset)
        )
        return self.records[start:stop]


@dataclass
class ScriptedTopic:
    partitions: list
    topic_id: uuid.UUID = field(default_factory=uuid.uuid4)


class ScriptedKafkaCluster:
    """A scriptable cluster that starts with the topic `t`.

    The error codes in `fetch_errors`, `list_offsets_errors` and `produce_errors` are returned to the next
    requests of that type, one per partition and request.
    """

    def __init__(self, partition_count=1, broker_count=1, has_topic_ids=True):
        self.topics = {
            "t": ScriptedTopic([ScriptedPartition(index % broker_count) for index in range(partition_count)])
        }
        self.fetch_errors = []
        self.list_offsets_errors = []
        self.produce_errors = []
        self.coordinator_error = 0
        self.creates_topics = False
        self.unreachable_brokers = set()
        self.commits = []
        self.fetch_count = 0
        self._version_ranges = VERSION_RANGES | {METADATA: (10, 10) if has_topic_ids else (4, 4)}
        self._is_closed = threading.Event()
        self._listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(broker_count)]
        self._ports = [listener.getsockname()[1] for listener in self._listeners]
        for node in range(broker_count):
            threading.Thread(target=self._accept_connections, args=(node,), daemon=True).start()

    @property
    def partitions(self):
        return self.topics["t"].partitions

    @property
    def bootstrap_address(self):
        return f"127.0.0.1:{self._ports[0]}"

    def declare_table(self, columns="", name="t", **options):
        """Return the DDL of a table over the topic `t`. In the keys of `options`, `__` stands for a dot."""
        defaults = {
            "connector": "kafka",
            "topic": "t",
            "properties.bootstrap.servers": self.bootstrap_address,
        }
        options = defaults | {key.replace("__", "."): value for key, value in options.items()}
        option_list = ", ".join(f"'{key}' = '{value}'" for key, value in options.items())
        return f"CREATE TABLE {name} {f'({columns})' if columns else ''} WITH ({option_list});"

    def close(self):
        self._is_closed.set()
        for listener in self._listeners:
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)  # Interrupts `accept`.
            listener.close()

    def _accept_connections(self, node):
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self._listeners[node].accept()
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._serve_connection, args=(connection, node), daemon=True).start()

    def _serve_connection(self, connection, node):
        handlers = {
            PRODUCE: self._handle_produce,
            FETCH: self._handle_fetch,
            LIST_OFFSETS: self._handle_list_offsets,
            METADATA: self._handle_metadata,
            OFFSET_COMMIT: self._handle_offset_commit,
            FIND_COORDINATOR: self._handle_find_coordinator,
            API_VERSIONS: self._handle_api_versions,
            INIT_PRODUCER_ID: lambda *_: pack_fields("ihqh", 0, 0, 1, 0),
        }
        with contextlib.suppress(OSError), connection, connection.makefile("rb") as stream:
            while len(size := stream.read(4)) == 4:
                request = WireReader(stream.read(struct.unpack(">i", size)[0]))
                api_key, version, correlation_id = request.read("hhi")
                request.read_string()  # client ID
                if node in self.unreachable_brokers or self._is_closed.is_set():
                    return
                response = pack_fields("i", correlation_id) + handlers[api_key](request, version)
                connection.sendall(pack_fields("i", len(response)) + response)

    def _handle_api_versions(self, _request, version):
        entries = [pack_fields("hhh", key, *versions) for key, versions in self._version_ranges.items()]
        if version < 3:
            return pack_fields("h", 0) + encode_array(entries) + (pack_fields("i", 0) if version else b"")
        return (
            pack_fields("h", 0)
            + encode_array([entry + b"\0" for entry in entries], True)
            + pack_fields("ib", 0, 0)
        )

    def _handle_metadata(self, request, version):
        """Version 10 has topic IDs, compact strings and arrays, and an empty tag list after each struct."""
        is_compact = version == 10
        tags = b"\0" if is_compact else b""
        request.read_bytes(len(tags))
        topic_count = request.read_unsigned_varint() - 1 if is_compact else request.read("i")
        names = list(self.topics) if topic_count < 0 else []
        for _ in range(topic_count):
            request.read_bytes(16 if is_compact else 0)
            names.append(request.read_string(is_compact))
            request.read_bytes(len(tags))
        topics = [self._encode_topic_metadata(name, is_compact) + tags for name in names]
        if request.read("b") and self.creates_topics:  # As in Kafka, this response does not have them yet.
            for name in names:
                self.topics.setdefault(name, ScriptedTopic([ScriptedPartition()]))
        host = encode_string("127.0.0.1", is_compact)
        rack = encode_string(None, is_compact)
        brokers = [
            pack_fields("i", node) + host + pack_fields("i", port) + rack + tags
            for node, port in enumerate(self._ports)
        ]
        cluster = (
            encode_array(brokers, is_compact) + encode_string("cluster-1", is_compact) + pack_fields("i", 0)
        )
        trailer = pack_fields("i", 0) + tags if is_compact else b""
        return tags + pack_fields("i", 0) + cluster + encode_array(topics, is_compact) + trailer

    def _encode_topic_metadata(self, name, is_compact):
        topic = self.topics.get(name) or ScriptedTopic([], uuid.UUID(int=0))
        partitions = []
        for index, partition in enumerate(topic.partitions):
            replicas = encode_array([pack_fields("i", partition.leader)], is_compact) * 2
            if is_compact:
                replicas = pack_fields("i", -1) + replicas + encode_array([], True) + b"\0"
            partitions.append(pack_fields("hii", 0, index, partition.leader) + replicas)
        error = 0 if name in self.topics else KafkaError.UNKNOWN_TOPIC_OR_PART
        topic_id = topic.topic_id.bytes if is_compact else b""
        operations = pack_fields("i", 0) if is_compact else b""
        identity = pack_fields("h", error) + encode_string(name, is_compact) + topic_id
        return identity + b"\0" + encode_array(partitions, is_compact) + operations

    def _handle_find_coordinator(self, _request, _version):
        node = pack_fields("i", 0) + encode_string("127.0.0.1") + pack_fields("i", self._ports[0])
        return pack_fields("ih", 0, self.coordinator_error) + encode_string(None) + node

    def _handle_partitions(self, request, handle_partition):
        """Read the array of topics in `request`, and return the array of their partitions' responses."""
        topics = []
        for _ in range(request.read("i")):
            name = request.read_string()
            responses = []
            for _ in range(request.read("i")):
                index = request.read("i")
                responses.append(
                    pack_fields("i", index) + handle_partition(self.topics[name].partitions[index])
                )
            topics.append(encode_string(name) + encode_array(responses))
        return encode_array(topics)

    def _handle_list_offsets(self, request, _version):
        _, is_read_committed = request.read("ib")

        def handle_partition(partition):
            offset = partition.find_offset(request.read("q"), is_read_committed)
            error = pop_error(self.list_offsets_errors)
            return pack_fields("hqq", error, -1, -1 if error else offset)

        return pack_fields("i", 0) + self._handle_partitions(request, handle_partition)

    def _handle_fetch(self, request, _version):
        *_, is_read_committed = request.read("iiiib")
        record_counts = []

        def handle_partition(partition):
            offset, _ = request.read("qi")
            end_offset = partition.get_end_offset(is_read_committed)
            error = pop_error(self.fetch_errors)
            if not partition.log_start_offset <= offset <= partition.high_watermark:
                error = KafkaError.OFFSET_OUT_OF_RANGE
            records = [] if error else partition.get_records(offset, end_offset)[:MAX_FETCH_RECORDS]
            record_counts.append(len(records))
            data = b"".join(record.encode_batch() for record in records)
            aborted = [
                pack_fields("qq", producer_id, first_offset)
                for producer_id, first_offset, last_offset in partition.aborted_transactions
                if records and last_offset >= offset
            ]
            offsets = pack_fields("hqq", error, partition.high_watermark, end_offset)
            return offsets + encode_array(aborted) + pack_fields("i", len(data)) + data

        response = pack_fields("i", 0) + self._handle_partitions(request, handle_partition)
        self.fetch_count += 1
        if not any(record_counts):
            self._is_closed.wait(EMPTY_FETCH_SECONDS)
        return response

    def _handle_produce(self, request, _version):
        request.read_string()  # transactional ID
        request.read("hi")

        def handle_partition(partition):
            pairs = WireReader(request.read_bytes(request.read("i"))).read_record_batch()
            error = pop_error(self.produce_errors)
            base_offset = partition.high_watermark
            if not error:
                for key, value in pairs:
                    partition.append(value, key)
            return pack_fields("hqq", error, base_offset, -1)

        return self._handle_partitions(request, handle_partition) + pack_fields("i", 0)

    def _handle_offset_commit(self, request, _version):
        group = request.read_string()
        request.read("i")  # generation
        request.read_string()  # member ID
        request.read("q")  # retention time

        def handle_partition(_partition):
            self.commits.append((group, request.read("q")))
            request.read_string()
            return pack_fields("h", 0)

        return self._handle_partitions(request, handle_partition)


def pop_error(errors):
    return errors.pop(0) if errors else 0
