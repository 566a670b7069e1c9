"""The Kafka sink against scripted brokers: ordering, limits and topic creation."""

import contextlib
import json

import pytest
from confluent_kafka import KafkaError
from support.kafka_broker import ScriptedKafkaCluster

import fedopt

VIEW_COUNTS_SQL = "INSERT INTO t SELECT page, count(*) AS views FROM clicks GROUP BY page"


@pytest.fixture
def cluster():
    with contextlib.closing(ScriptedKafkaCluster(4)) as cluster:
        yield cluster


def run_insert(cluster, statement, **options):
    fedopt.optimize(cluster.declare_table(**options) + statement).execute().run()


def get_rows(partition):
    return [json.loads(record.value) for record in partition.records]


@pytest.mark.parametrize(
    "options", [{}, {"key": "page"}, {"key": "page", "properties__partitioner": "consistent_random"}]
)
def test_changelog_keeps_each_key_in_one_partition(cluster, options):
    pages = ["a", None, "b"]
    clicks = [{"page": page} for _ in range(20) for page in pages]
    sql = cluster.declare_table(properties__sticky__partitioning__linger__ms=0, **options) + VIEW_COUNTS_SQL
    fedopt.optimize(sql, {"clicks": clicks}, changes=True, batch_rows=3).execute().run()
    for page in pages:
        changes_by_partition = []
        for partition in cluster.partitions:
            changes_by_partition.append([row for row in get_rows(partition) if row["page"] == page])
        (changes,) = filter(None, changes_by_partition)
        assert len(changes) > 2
        assert [row["_diff"] for row in changes] == [1, *[-1, 1] * (len(changes) // 2)]
        assert changes[-1]["views"] == 20


def test_random_partitioner_is_refused_for_a_changelog(cluster):
    sql = cluster.declare_table(key="page", properties__partitioner="random") + VIEW_COUNTS_SQL
    with pytest.raises(fedopt.OptionError, match=r"properties\.partitioner"):
        fedopt.optimize(sql, {"clicks": [{"page": "a"}]}, changes=True).execute().run()


def test_first_run_waits_for_a_topic_that_is_created_on_demand(cluster):
    cluster.creates_topics = True
    run_insert(cluster, "INSERT INTO t SELECT 1 AS n", topic="new")
    assert get_rows(cluster.topics["new"].partitions[0]) == [{"n": 1}]


def test_error_names_a_missing_topic(cluster):
    with pytest.raises(fedopt.OutputError, match=r"the Kafka topic new: .*Unknown topic"):
        run_insert(cluster, "INSERT INTO t SELECT 1 AS n", topic="new", reconnect_timeout="1 second")


def test_full_queue_neither_loses_nor_duplicates_rows(cluster):
    statement = "INSERT INTO t SELECT 'k' AS k, range AS n FROM range(1000)"
    run_insert(cluster, statement, key="k", properties__queue__buffering__max__messages=70)
    assert [row["n"] for partition in cluster.partitions for row in get_rows(partition)] == list(range(1000))


def test_error_names_an_oversize_row_and_the_setting(cluster):
    statement = "INSERT INTO t SELECT range AS n, repeat('x', (range = 2)::INT * 1100000) AS s FROM range(4)"
    with pytest.raises(fedopt.OutputError, match=r"row 3 .*key '2', 1,100,015 bytes.*message\.max\.bytes"):
        run_insert(cluster, statement, key="n")
    with pytest.raises(fedopt.OutputError, match=r"row 3 .*queue\.buffering\.max\.kbytes"):
        run_insert(
            cluster,
            statement,
            properties__message__max__bytes=2**21,
            properties__queue__buffering__max__kbytes=9,
        )
    run_insert(cluster, statement, properties__message__max__bytes=2**21)
    assert any(row["n"] == 2 for partition in cluster.partitions for row in get_rows(partition))


def test_error_names_a_row_that_the_broker_rejects_as_too_large(cluster):
    cluster.produce_errors.append(KafkaError.MSG_SIZE_TOO_LARGE)
    with pytest.raises(fedopt.OutputError, match=r"key '7', 8 bytes.*topic's max\.message\.bytes"):
        run_insert(cluster, "INSERT INTO t SELECT 7 AS n", key="n")
