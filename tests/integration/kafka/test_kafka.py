"""Kafka tables end to end, against librdkafka's mock cluster or the broker that FEDOPT_TEST_KAFKA names."""

import json
import socket
import time
from pathlib import Path

import confluent_kafka
import pytest
from support.kafka_mock_cluster import EXTERNAL_BROKER_ADDRESS, PARTITION_COUNT, MockKafkaCluster
from support.live_runs import TUMBLING_SUMS_SQL, parse_rows, run_and_format, run_in_background, to_json_lines

import fedopt

pytestmark = pytest.mark.usefixtures("working_directory")
SELECT_ROWS_SQL = "SELECT epoch(ts)::INT AS until, k, v FROM t"


@pytest.fixture
def cluster():
    return MockKafkaCluster()


def test_watermark_is_tracked_per_partition(cluster):
    cluster.send_rows("a@1=1 a@100=2")
    with run_in_background(cluster.declare_table() + TUMBLING_SUMS_SQL) as run:
        run.wait_for_input_rows(2)
        cluster.send_rows("a@2=4 a@15=8 a@3=16", partition=1)
        cluster.send_rows("b@12=1", partition=2)
        run.wait_for_input_rows(6)
        run.wait_until(lambda: 3 in run.result.status().inputs["t"].silent_partitions)
        assert not run.rows
        cluster.send_rows("b@11=1", partition=3)
        run.wait_for_results("a@10=5")
    assert run.result.stats.late_rows == 1


def test_idle_partition_does_not_block_the_watermark_and_adopts_it(cluster):
    cluster.send_rows("a@1=1 a@21=2")
    with run_in_background(cluster.declare_table(idle_timeout="300 ms") + TUMBLING_SUMS_SQL) as run:
        run.wait_for_results("a@10=1")
        cluster.send_rows("a@2=4", partition=1)
        run.wait_until(lambda: run.result.stats.late_rows == 1)


def test_partition_with_unread_messages_is_not_idle(cluster):
    """The sink blocks past `idle_timeout` while the row of partition 1 is queued behind partition 0."""

    def write_slowly(_batch):
        time.sleep(0.4)  # The elapsed time is the stimulus.

    cluster.send_rows("a@1=1 a@100=2")
    cluster.send_values([to_json_lines("z@101=0").strip()] * 30_000)
    cluster.send_rows("a@2=4", partition=1)
    sql = (
        f"{cluster.declare_table(idle_timeout='50 ms')} {TUMBLING_SUMS_SQL}"
        " UNION ALL SELECT 0, 'z', 0 FROM t WHERE v = 1"
    )
    with run_in_background(sql, sink=write_slowly) as run:
        run.wait_for_results("z@0=0 a@10=5")


def test_inferred_table_has_metadata_columns_and_skips_empty_messages(cluster):
    cluster.send_values(['{"n": 1}', None, "", '{\n  "n": 2\n}\n'], partition=2, key="key", timestamp=1_500)
    sql = cluster.declare_table_without_columns("t", end="latest", tombstones="skip")
    sql += "SELECT *, _partition, _key, epoch_ms(_timestamp) FROM t ORDER BY n"
    rows = fedopt.optimize(sql).execute().to_arrow_table().to_pylist()
    assert [tuple(row.values()) for row in rows] == [(1, 2, "key", 1_500), (2, 2, "key", 1_500)]


@pytest.mark.parametrize(
    ("value_format", "values"),
    [
        (
            "json",
            ['{"k":"a","ts":"1970-01-01","v":1}', '{"k":"a', "{}{}", '{"k":"b","ts":"1970-01-01","v":2}'],
        ),
        ("csv", ["a,1970-01-01,1\n", '"a,1970-01-01,1', 'a",1970-01-01', '"b",1970-01-01,2']),
    ],
)
def test_malformed_message_does_not_affect_other_messages(cluster, value_format, values):
    cluster.send_values(values, partition=1)
    with pytest.raises(fedopt.InputError, match="partition 1, offset 1"):
        run_and_format(cluster.declare_table(format=value_format, end="latest") + SELECT_ROWS_SQL)
    declaration = cluster.declare_table(format=value_format, end="latest", rejects="bad.jsonl")
    assert run_and_format(declaration + SELECT_ROWS_SQL) == "a@0=1 b@0=2"
    assert [json.loads(line)["text"] for line in Path("bad.jsonl").read_text().splitlines()] == values[1:3]


def test_start_and_end_select_messages_by_timestamp(cluster):
    for second in range(1, 9):
        cluster.send_rows(f"a@{second}=1", partition=second % 2, timestamp=second * 1_000)
    bounds = {"start": "1970-01-01 00:00:03", "end": "1970-01-01 01:00:06+01"}
    assert run_and_format(cluster.declare_table(**bounds) + SELECT_ROWS_SQL) == "a@3=1 a@4=1 a@5=1"
    assert run_and_format(cluster.declare_table(start="2000-01-01", end="latest") + SELECT_ROWS_SQL) == ""
    with run_in_background(cluster.declare_table(start="latest") + SELECT_ROWS_SQL) as run:
        cluster.send_rows("b@9=1", partition=3)
        run.wait_for_results("b@9=1")


def test_unbounded_run_resumes_from_a_backfill_without_losing_rows(cluster):
    for partition in range(PARTITION_COUNT):
        cluster.send_rows("a@15=1 a@1=1", partition)
    backfill_sql = cluster.declare_table(end="latest") + TUMBLING_SUMS_SQL
    assert run_and_format(backfill_sql, checkpoint="state", keep_open=True) == "a@10=4"
    for partition in range(PARTITION_COUNT):
        cluster.send_rows("a@16=1 a@20=1", partition)
    with run_in_background(cluster.declare_table() + TUMBLING_SUMS_SQL, checkpoint="state") as run:
        run.wait_for_results("a@20=8")


@pytest.mark.parametrize("checkpoint", [None, "state"])
def test_offsets_are_committed_to_the_consumer_group(cluster, checkpoint):
    cluster.send_rows("a@1=1 a@2=2", partition=1)
    group_id = cluster.topic
    sql = cluster.declare_table(properties__group__id=group_id) + SELECT_ROWS_SQL
    with run_in_background(sql, checkpoint=checkpoint) as run:
        run.wait_for_input_rows(2)
    consumer = confluent_kafka.Consumer(
        {"bootstrap.servers": cluster.bootstrap_address, "group.id": group_id}
    )
    (committed,) = consumer.committed([confluent_kafka.TopicPartition(cluster.topic, 1)], timeout=10)
    consumer.close()
    assert committed.offset == 2


def test_checkpointed_offsets_override_start_latest(cluster):
    sql = cluster.declare_table(start="latest") + SELECT_ROWS_SQL
    with run_in_background(sql, checkpoint="state") as run:
        run.wait_until(lambda: run.result.stats.checkpoints)
    cluster.send_rows("a@1=1")
    with run_in_background(sql, checkpoint="state") as run:
        run.wait_for_results("a@1=1")
    other_cluster = MockKafkaCluster()
    with pytest.raises(fedopt.InputError, match="is not the input that t had"):
        run_and_format(other_cluster.declare_table() + SELECT_ROWS_SQL, checkpoint="state")


@pytest.mark.parametrize("value_format", ["json", "csv"])
def test_results_round_trip_through_a_topic(cluster, value_format):
    rows = parse_rows("a@1=1 b@2=2")
    rows[1]["k"] = 'two\n"lines"'
    declaration = cluster.declare_table_without_columns("o", format=value_format, key="k")
    fedopt.optimize(f"{declaration} INSERT INTO o FROM t", {"t": rows}).execute().run()
    sql = f"{cluster.declare_table(format=value_format, end='latest')} FROM t WHERE k = _key ORDER BY v"
    assert fedopt.optimize(sql).execute().to_arrow_table().to_pylist() == rows


@pytest.mark.skipif(bool(EXTERNAL_BROKER_ADDRESS), reason="stops the broker")
def test_broker_outage_is_logged_and_fails_the_run_after_reconnect_timeout(cluster, caplog):
    cluster.send_rows("a@1=1")
    sql = cluster.declare_table(reconnect_timeout="1 second") + SELECT_ROWS_SQL
    with run_in_background(sql, checkpoint="state") as run:
        run.wait_for_results("a@1=1")
        cluster.stop_broker()
        with pytest.raises(fedopt.InputError, match=r"Cannot reach the Kafka topic .* after 1 seconds"):
            run.wait_for_end()
    assert "Lost the Kafka topic" in caplog.text


@pytest.mark.skipif(
    bool(EXTERNAL_BROKER_ADDRESS), reason="depends on the mock cluster's small retention size"
)
def test_resume_fails_if_retention_deleted_unread_messages(cluster):
    sql = cluster.declare_table() + SELECT_ROWS_SQL
    cluster.send_rows("a@1=1")
    with run_in_background(sql, checkpoint="state") as run:
        run.wait_for_results("a@1=1")
    cluster.send_values([to_json_lines("a@2=1") + " " * 500_000] * 14)
    with pytest.raises(fedopt.InputError, match="no longer has offset 1"):
        run_and_format(sql, checkpoint="state")


def test_password_is_absent_from_plans_checkpoints_errors_and_logs(cluster, monkeypatch, caplog, capfd):
    password = "hunter2-secret"
    monkeypatch.setenv("PASSWORD", password)
    options = {"properties__sasl__password": "${PASSWORD}", "reconnect_timeout": "300 ms"}
    cluster.send_rows("a@1=1")
    plan = fedopt.optimize(cluster.declare_table(end="latest", **options) + TUMBLING_SUMS_SQL)
    plan.execute(checkpoint="state", keep_open=True).run()
    outputs = [str(plan), plan.to_json(), plan.to_html()]
    outputs += [path.read_text("latin-1") for path in Path("state").iterdir()]
    with socket.socket() as refusing_socket:
        refusing_socket.bind(("127.0.0.1", 0))
        refusing_address = f"127.0.0.1:{refusing_socket.getsockname()[1]}"
        for invalid_options, message in (
            ({"properties__bootstrap__servers": refusing_address}, "Cannot reach"),
            ({"properties__security__protocol": "${PASSWORD}"}, "Invalid"),
        ):
            source_declaration = cluster.declare_table(**options, **invalid_options)
            sink_declaration = cluster.declare_table_without_columns("o", **options, **invalid_options)
            for sql in (source_declaration + TUMBLING_SUMS_SQL, f"{sink_declaration} INSERT INTO o SELECT 1"):
                with pytest.raises(fedopt.Error, match=message) as caught:
                    fedopt.optimize(sql).execute().run()
                outputs.append(str(caught.value))
    assert password not in "".join([*outputs, caplog.text, *capfd.readouterr()])
