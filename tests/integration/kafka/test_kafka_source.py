"""The Kafka source against scripted brokers: positions, time bounds, errors, idleness and payloads."""

import codecs
import contextlib
import json
import time
from pathlib import Path

import pyarrow as pa
import pytest
from confluent_kafka import KafkaError
from support.kafka_broker import ScriptedKafkaCluster, ScriptedPartition, ScriptedTopic
from support.live_runs import TUMBLING_SUMS_SQL, format_results, run_in_background, to_json_lines, wait_until

import fedopt
from fedopt.connectors.kafka.source import KafkaSource
from fedopt.connectors.options import ConnectorOptions

pytestmark = pytest.mark.usefixtures("working_directory")
EVENT_COLUMNS = "k VARCHAR, ts TIMESTAMP, v INT, WATERMARK FOR ts AS ts"
FRAMED_VALUE = b'\0\0\0\0\7{"n": 1}'
RESET_TO_EARLIEST = {"properties__auto__offset__reset": "earliest"}


@pytest.fixture
def start_cluster():
    with contextlib.ExitStack() as clusters:
        yield lambda *args, **kwargs: clusters.enter_context(
            contextlib.closing(ScriptedKafkaCluster(*args, **kwargs))
        )


@pytest.fixture
def cluster(start_cluster):
    return start_cluster()


def append_numbers(partition, numbers, **fields):
    for number in numbers:
        partition.append(json.dumps({"n": number}), **fields)


def append_events(partition, text, **fields):
    for line in to_json_lines(text).splitlines():
        partition.append(line, **fields)


def fetch_rows(sql):
    return fedopt.optimize(sql).execute().to_arrow_table().to_pylist()


def read_numbers(cluster, **options):
    sql = cluster.declare_table("n INT", **{"end": "latest", **options}) + "SELECT n FROM t"
    return sorted(row["n"] for row in fetch_rows(sql))


def resume_numbers(cluster, row_count, columns="n INT", **options):
    """Run from the checkpoint until `row_count` rows have been read, and return their sorted numbers."""
    with run_in_background(cluster.declare_table(columns, **options) + "FROM t", checkpoint="state") as run:
        run.wait_until(lambda: len(run.rows) >= row_count)
    return sorted(row["n"] for row in run.rows)


def wait_for_fetches(cluster, seconds):
    """Let `seconds` elapse, and then wait until the source has completed further fetches."""
    time.sleep(seconds)  # The elapsed time, which exceeds `idle_timeout`, is the stimulus.
    fetch_count = cluster.fetch_count
    wait_until(lambda: cluster.fetch_count > fetch_count + 2)


def test_only_committed_messages_are_read(start_cluster):
    cluster = start_cluster(2)
    first, second = cluster.partitions
    for partition, number, is_committed in ((first, 1, True), (first, 2, False), (second, 3, True)):
        append_numbers(partition, [number], producer_id=1)
        partition.end_transaction(1, is_committed)
    append_numbers(second, [4], producer_id=2)
    assert read_numbers(cluster) == read_numbers(cluster, end="2000-01-01") == [1, 3]


@pytest.mark.parametrize("has_topic_ids", [True, False])
def test_recreated_topic_is_refused_on_resume(start_cluster, has_topic_ids, caplog):
    cluster = start_cluster(has_topic_ids=has_topic_ids)
    append_numbers(cluster.partitions[0], range(3))
    assert resume_numbers(cluster, 3) == [0, 1, 2]
    cluster.topics["t"] = ScriptedTopic([ScriptedPartition()])
    # Topic IDs reveal the new topic even if it has the same message at the checkpoint's offset.
    numbers = [10, 11, 2 if has_topic_ids else 12, 13]
    append_numbers(cluster.partitions[0], numbers)
    with pytest.raises(fedopt.InputError, match=r"Cannot resume: .* created again"):
        resume_numbers(cluster, 1)
    assert resume_numbers(cluster, 4, **RESET_TO_EARLIEST) == sorted(numbers)
    assert "created again" in caplog.text


def test_recreated_topic_fails_a_running_query(cluster):
    append_numbers(cluster.partitions[0], [1])
    with run_in_background(cluster.declare_table("n INT") + "FROM t") as run:
        run.wait_for_input_rows(1)
        cluster.topics["t"] = ScriptedTopic(cluster.partitions)
        with pytest.raises(fedopt.InputError, match="deleted and created again"):
            run.wait_for_end()


def test_truncated_log_is_refused_on_resume(cluster):
    append_numbers(cluster.partitions[0], range(5))
    resume_numbers(cluster, 5)
    cluster.partitions[0].truncate(3)
    append_numbers(cluster.partitions[0], range(10, 15))
    with pytest.raises(fedopt.InputError, match=r"partition 0 .* offset 4 .* truncated"):
        resume_numbers(cluster, 1)


def test_resume_needs_no_message_that_was_already_read(start_cluster):
    cluster = start_cluster(2)
    compacted, expired = cluster.partitions
    append_numbers(compacted, [1], key="a")
    append_numbers(expired, [2])
    resume_numbers(cluster, 2)
    append_numbers(compacted, [3], key="a")
    append_numbers(expired, [4])
    compacted.compact()
    expired.log_start_offset = 1
    cluster.partitions.append(ScriptedPartition())
    append_numbers(cluster.partitions[2], [5])
    assert resume_numbers(cluster, 3) == [3, 4, 5]


def test_position_of_an_older_checkpoint_resumes(start_cluster):
    cluster = start_cluster(3)
    for index, partition in enumerate(cluster.partitions):
        append_numbers(partition, range(10 * index, 10 * index + 3))
    cluster.partitions[1].log_start_offset = 1
    options = {"topic": "t", "properties.bootstrap.servers": cluster.bootstrap_address, "end": "latest"}
    source = KafkaSource(pa.schema({"n": pa.int32()}), ConnectorOptions("t", options))
    position = {"kind": "topic", "topic": "t", "cluster": "cluster-1", "offsets": [2, -2]}
    batches = source.resume_from(position).read_batches(["n"], 100)
    assert sorted(number for batch in batches for number in batch["n"].to_pylist()) == [2, 11, 12, 20, 21, 22]
    assert source.resume_from(position | {"cluster": "cluster-2"}) is None


def test_retention_is_detected_on_a_partition_that_had_no_message(start_cluster):
    cluster = start_cluster(2)
    append_numbers(cluster.partitions[0], [1])
    append_numbers(cluster.partitions[1], [2], producer_id=1)
    resume_numbers(cluster, 1)
    cluster.partitions[1].end_transaction(1)
    cluster.partitions[1].log_start_offset = 1
    with pytest.raises(fedopt.InputError, match=r"Partition 1 .* no longer has offset 0"):
        resume_numbers(cluster, 1)


def test_earliest_offset_is_resolved_at_execution_time(cluster):
    append_numbers(cluster.partitions[0], range(3))
    plan = fedopt.optimize(cluster.declare_table("n INT", end="latest") + "FROM t")
    cluster.partitions[0].log_start_offset = 2
    assert plan.execute().to_arrow_table().to_pylist() == [{"n": 2}]


def append_unordered_seconds(partition, seconds):
    for second in seconds:
        append_numbers(partition, [second], timestamp=second * 1_000)


def test_start_and_end_filter_by_timestamp(cluster):
    append_unordered_seconds(cluster.partitions[0], [1, 99, 2, 10, 3, 20, 4])
    assert read_numbers(cluster, end="1970-01-01 00:00:10") == [1, 2, 3, 4]
    assert read_numbers(cluster, start="1970-01-01 00:00:10") == [10, 20, 99]
    assert read_numbers(cluster, start="1970-01-01 00:00:02.0005", end="1970-01-01 00:00:20") == [3, 4, 10]


def test_start_still_filters_after_a_restart(cluster):
    append_unordered_seconds(cluster.partitions[0], [1, 99])
    assert resume_numbers(cluster, 1, start="1970-01-01 00:00:10") == [99]
    append_unordered_seconds(cluster.partitions[0], [2, 20])
    assert resume_numbers(cluster, 1, start="1970-01-01 00:00:10") == [20]


def test_backfills_up_to_a_time_and_an_unbounded_run_read_each_message_once(start_cluster):
    cluster = start_cluster(2)
    append_unordered_seconds(cluster.partitions[0], [1, 99, 2, 15, 3])
    append_unordered_seconds(cluster.partitions[1], [4, 16])
    columns = "n INT, ts AS to_timestamp(n), WATERMARK FOR ts AS ts"

    def run_backfill(end):
        plan = fedopt.optimize(cluster.declare_table(columns, end=end) + "FROM t")
        return sorted(plan.execute(checkpoint="state", keep_open=True).to_arrow_table()["n"].to_pylist())

    assert run_backfill("1970-01-01 00:00:10") == [1, 2, 3, 4]
    append_unordered_seconds(cluster.partitions[0], [5])
    assert run_backfill("1970-01-01 00:00:20") == [5, 15, 16]
    append_unordered_seconds(cluster.partitions[0], [6])
    assert resume_numbers(cluster, 2, columns) == [6, 99]


@pytest.mark.parametrize("code", [KafkaError.REQUEST_TIMED_OUT, KafkaError.NETWORK_EXCEPTION])
def test_retriable_fetch_error_is_retried(cluster, code):
    with run_in_background(cluster.declare_table("n INT") + "FROM t") as run:
        append_numbers(cluster.partitions[0], [1])
        run.wait_for_input_rows(1)
        cluster.fetch_errors.append(code)
        wait_until(lambda: not cluster.fetch_errors)
        append_numbers(cluster.partitions[0], [2])
        run.wait_for_input_rows(2)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (KafkaError.NETWORK_EXCEPTION, "Cannot reach .* after 1 seconds: .*disconnected"),
        (KafkaError.TOPIC_AUTHORIZATION_FAILED, "Cannot read .*: .*Topic authorization failed"),
    ],
)
def test_persistent_fetch_error_fails_the_run(cluster, code, message):
    append_numbers(cluster.partitions[0], [1])
    with run_in_background(cluster.declare_table("n INT", reconnect_timeout="1 second") + "FROM t") as run:
        run.wait_for_input_rows(1)
        cluster.fetch_errors += [code] * 1_000
        append_numbers(cluster.partitions[0], [2])
        with pytest.raises(fedopt.InputError, match=message):
            run.wait_for_end()


def test_leader_election_during_planning_is_retried(cluster):
    append_numbers(cluster.partitions[0], [1])
    cluster.list_offsets_errors += [
        KafkaError.LEADER_NOT_AVAILABLE,
        KafkaError.NOT_LEADER_FOR_PARTITION,
        KafkaError.OFFSET_NOT_AVAILABLE,
    ]
    assert read_numbers(cluster) == [1]


def test_error_names_a_missing_topic(cluster):
    with pytest.raises(fedopt.InputError, match=r"the Kafka topic missing: .*Unknown topic"):
        read_numbers(cluster, topic="missing")


def test_reading_needs_no_permission_on_the_group(cluster, caplog):
    cluster.coordinator_error = KafkaError.GROUP_AUTHORIZATION_FAILED
    append_numbers(cluster.partitions[0], [1])
    assert read_numbers(cluster) == [1]
    with run_in_background(cluster.declare_table("n INT") + "FROM t") as run:
        run.wait_until(lambda: "properties.group.id" in caplog.text)
        append_numbers(cluster.partitions[0], [2])
        run.wait_for_input_rows(2)


def test_added_partition_loses_no_row(cluster):
    append_events(cluster.partitions[0], "a@1=1")
    with run_in_background(cluster.declare_table(EVENT_COLUMNS) + TUMBLING_SUMS_SQL) as run:
        run.wait_for_input_rows(1)
        cluster.partitions.append(ScriptedPartition())
        append_events(cluster.partitions[0], "a@25=2")
        run.wait_for_input_rows(2)
        append_events(cluster.partitions[1], "a@8=4 a@25=8")
        run.wait_for_results("a@10=5")


def test_partition_with_an_unreachable_leader_is_not_idle(start_cluster, caplog):
    cluster = start_cluster(2, 2)
    append_events(cluster.partitions[0], "a@1=1 a@11=2")
    with run_in_background(
        cluster.declare_table(EVENT_COLUMNS, idle_timeout="100 ms") + TUMBLING_SUMS_SQL
    ) as run:
        run.wait_for_results("a@10=1")
        cluster.unreachable_brokers.add(1)
        append_events(cluster.partitions[1], "a@19=4 a@31=8")
        append_events(cluster.partitions[0], "a@25=16")
        run.wait_until(lambda: "Lost the Kafka topic t" in caplog.text)
        cluster.unreachable_brokers.clear()
        run.wait_until(lambda: len(run.rows) >= 2)
    assert format_results(run.rows[:2]) == "a@10=1 a@20=6"


def test_unreachable_leader_fails_the_run_after_reconnect_timeout(start_cluster):
    cluster = start_cluster(2, 2)
    append_numbers(cluster.partitions[0], [1])
    with run_in_background(cluster.declare_table("n INT", reconnect_timeout="1 second") + "FROM t") as run:
        run.wait_for_input_rows(1)
        cluster.unreachable_brokers.add(1)
        with pytest.raises(fedopt.InputError, match="Cannot reach the Kafka topic t after 1 seconds"):
            run.wait_for_end()


def test_partition_with_an_open_transaction_is_not_idle(cluster):
    append_events(cluster.partitions[0], "a@9.8=1")
    append_events(cluster.partitions[0], "a@9.9=2", producer_id=1)
    with run_in_background(
        cluster.declare_table(EVENT_COLUMNS, idle_timeout="100 ms") + TUMBLING_SUMS_SQL
    ) as run:
        run.wait_for_input_rows(1)
        wait_for_fetches(cluster, 1)
        cluster.partitions[0].end_transaction(1)
        run.wait_for_results("a@10=3")


@pytest.mark.parametrize("columns", ["", "id INT"])
def test_columns_of_a_compacted_topic_are_inferred(cluster, columns):
    partition = cluster.partitions[0]
    partition.high_watermark = 100_000
    partition.append('{"id": 1, "n": 2}')
    partition.high_watermark = 200_000
    partition.append(None)
    options = {"tombstones": "skip", "end": "latest"}
    assert fetch_rows(cluster.declare_table(columns, **options) + "FROM t") == [{"id": 1, "n": 2}]
    plan = fedopt.optimize(cluster.declare_table(columns, start="latest", **options) + "FROM t")
    assert plan.execute().to_arrow_table().column_names == ["id", "n"]


@pytest.mark.parametrize(
    ("value_format", "values"),
    [
        ("json", [codecs.BOM_UTF8 + b'{"n": 1}', b'{\r\n "n": 2\r\n}', b"", codecs.BOM_UTF8 + b'{"n":\r3}']),
        ("csv", [codecs.BOM_UTF8 + b"1", b"2\r\n", b"", codecs.BOM_UTF8 + b"3"]),
    ],
)
def test_bom_and_line_breaks_are_ignored(cluster, value_format, values):
    for index, value in enumerate(values):
        cluster.partitions[0].append(value, str(index))
    sql = cluster.declare_table("n INT", format=value_format, end="latest") + "SELECT n, _key FROM t"
    assert [tuple(row.values()) for row in fetch_rows(sql)] == [(1, "0"), (2, "1"), (3, "3")]


def test_csv_message_of_nulls_is_a_row(cluster):
    for value in ("1,2", ",", "3,4"):
        cluster.partitions[0].append(value)
    sql = cluster.declare_table("a INT, b INT", format="csv", end="latest") + "SELECT a FROM t"
    assert fetch_rows(sql) == [{"a": 1}, {"a": None}, {"a": 3}]


@pytest.mark.parametrize(("columns", "options"), [("", {}), ("n INT", {"rejects": "rejects.jsonl"})])
def test_framed_topic_is_refused(cluster, columns, options):
    cluster.partitions[0].append(FRAMED_VALUE)
    with pytest.raises(fedopt.InputError, match=r"offset 0: .*Confluent Schema Registry") as caught:
        fetch_rows(cluster.declare_table(columns, end="latest", **options) + "FROM t")
    assert "rejects" not in str(caught.value)


def test_single_framed_message_is_a_bad_row(cluster):
    cluster.partitions[0].append(FRAMED_VALUE)
    append_numbers(cluster.partitions[0], [2])
    with pytest.raises(fedopt.InputError, match=r"offset 0: .*Confluent Schema Registry") as caught:
        read_numbers(cluster)
    assert "rejects" not in str(caught.value)
    assert read_numbers(cluster, rejects="rejects.jsonl") == [2]
    assert "Confluent" in Path("rejects.jsonl").read_text()


def test_missing_timestamp_is_null_and_passes_time_bounds(cluster):
    append_numbers(cluster.partitions[0], [1], timestamp=5_000)
    append_numbers(cluster.partitions[0], [2], timestamp=-1)
    sql = cluster.declare_table("n INT", start="1970-01-01 00:00:01", end="1970-01-01 00:00:09")
    assert fetch_rows(sql + "SELECT epoch_ms(_timestamp) AS ms FROM t") == [{"ms": 5_000}, {"ms": None}]


def test_field_named_like_a_metadata_column_gets_a_suffix(cluster):
    cluster.partitions[0].append('{"n": 1, "_key": 5, "_partition": "west"}', "a")
    with run_in_background(cluster.declare_table() + "SELECT *, _key, _partition FROM t") as run:
        run.wait_until(lambda: run.rows)
        cluster.partitions[0].append('{"n": 2, "_key": "five"}')
        with pytest.raises(fedopt.InputError, match="offset 1, column _key"):
            run.wait_for_end()
    assert run.rows == [{"n": 1, "_key_1": 5, "_partition_1": "west", "_key": "a", "_partition": 0}]


def test_timestamp_in_nanoseconds_is_a_bad_row_and_does_not_overflow(cluster):
    append_numbers(cluster.partitions[0], [1], timestamp=1_777_000_000 * 10**9)
    assert read_numbers(cluster) == [1]
    with pytest.raises(fedopt.InputError, match="offset 0, column _timestamp"):
        fetch_rows(cluster.declare_table("n INT", end="latest") + "SELECT _timestamp::VARCHAR FROM t")
