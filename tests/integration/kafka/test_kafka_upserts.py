"""Upsert topics at the connector: primary keys in message keys, and tombstones."""

import contextlib
import datetime as dt
import json
import struct
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pytest
from support.kafka_broker import ScriptedKafkaCluster
from support.live_runs import run_in_background

import fedopt
from fedopt.connectors.kafka.source import KafkaSource
from fedopt.connectors.options import ConnectorOptions
from fedopt.sinks.kafka import KafkaSink
from fedopt.sinks.sink import SinkContext

pytestmark = pytest.mark.usefixtures("working_directory")
SCHEMA = pa.schema({"id": pa.int32(), "name": pa.string()})


@pytest.fixture
def cluster():
    with contextlib.closing(ScriptedKafkaCluster()) as cluster:
        yield cluster


def create_options(cluster, primary_key, options):
    defaults = {
        "connector": "upsert-kafka",
        "topic": "t",
        "properties.bootstrap.servers": cluster.bootstrap_address,
    }
    return ConnectorOptions("t", defaults | options, primary_key=primary_key)


def read_upserts(cluster, schema=SCHEMA, primary_key=("id",), options=None, columns=None):
    source = KafkaSource(schema, create_options(cluster, primary_key, {"end": "latest", **(options or {})}))
    assert "_deleted" in source.hidden_columns
    batches = source.read_batches(columns or [*schema.names, "_deleted"], 1_000)
    return [tuple(row.values()) for batch in batches for row in batch.to_pylist()]


def write_upserts(cluster, rows, schema=SCHEMA, primary_key=("id",), options=None):
    schema = schema.append(pa.field("_deleted", pa.bool_()))
    sink = KafkaSink(
        create_options(cluster, primary_key, options or {}), SinkContext(None, schema, False, None)
    )
    with contextlib.closing(sink):
        sink.start()
        sink.write(pa.record_batch(list(map(list, zip(*rows, strict=True))), schema=schema))
        sink.prepare(None)


def get_messages(cluster):
    return [(record.key, record.value) for record in cluster.partitions[0].records]


@pytest.mark.parametrize(
    ("key", "key_format"),
    [
        ('{"id": 7}', "json"),
        ('{\n "ID": 7, "other": 1\n}', "json"),
        ("7", "json"),
        ('"7"', "json"),
        ("7", "csv"),
        (struct.pack(">i", 7), "raw"),
    ],
)
def test_tombstone_and_value_take_their_primary_key_from_the_message_key(cluster, key, key_format):
    cluster.partitions[0].append('{"name": "a"}', key)
    cluster.partitions[0].append(None, key)
    cluster.partitions[0].append('{"id": 8, "name": "b"}')
    expected = [(7, "a", False), (7, None, True), (8, "b", False)]
    assert read_upserts(cluster, options={"key.format": key_format}) == expected


def test_text_key_may_be_json_or_plain_text(cluster):
    names_by_key = {
        '{"name": "a"}': "a",
        '"b\\n"': "b\n",
        "c d": "c d",
        "{0A1B}": "{0A1B}",
        '"e': '"e',
        "": "",
        "07": "07",
    }
    for key in names_by_key:
        cluster.partitions[0].append(None, key)
    assert read_upserts(cluster, primary_key=("name",)) == [
        (None, name, True) for name in names_by_key.values()
    ]


def test_tombstone_has_metadata_and_other_columns_are_inferred(cluster):
    cluster.partitions[0].append(None, "1", timestamp=2_000)
    cluster.partitions[0].append('{"size": 5, "note": null}', "2", timestamp=3_000)
    cluster.partitions[0].append(None, "3", timestamp=4_000)
    cluster.partitions[0].append('{"size": 6, "note": "x"}', "4", timestamp=5_000)
    columns = ["id", "size", "note", "_key", "_partition", "_timestamp"]
    rows = read_upserts(cluster, pa.schema({"id": pa.int32()}), columns=columns)
    assert [(*row[:-1], row[-1].timestamp()) for row in rows] == [
        (1, None, None, "1", 0, 2),
        (2, 5, None, "2", 0, 3),
        (3, None, None, "3", 0, 4),
        (4, 6, "x", "4", 0, 5),
    ]


def test_deleted_field_in_a_later_value_is_a_tombstone(cluster):
    cluster.partitions[0].append('{"id": 1, "n": 5}')
    with run_in_background(
        cluster.declare_table("id INT PRIMARY KEY", connector="upsert-kafka") + "FROM t"
    ) as run:
        run.wait_until(lambda: run.rows)
        cluster.partitions[0].append('{"id": 1, "_deleted": true}')
        run.wait_until(lambda: len(run.rows) > 1)
    assert run.rows == [{"id": 1, "n": 5, "_diff": 1}, {"id": 1, "n": 5, "_diff": -1}]


def fetch_table(cluster, columns, query="FROM t", **options):
    sql = cluster.declare_table(columns, connector="upsert-kafka", end="latest", **options) + query
    return fedopt.optimize(sql).execute().to_arrow_table().to_pylist()


def test_tombstone_is_a_bad_row_if_the_primary_key_is_computed(cluster):
    for value in ('{"n": 11}', '{"n": 21}', None):
        cluster.partitions[0].append(value, "1")
    columns = "n INT, id AS n % 10, PRIMARY KEY (id)"
    with pytest.raises(fedopt.InputError, match=r"offset 2: .* no value to compute the PRIMARY KEY"):
        fetch_table(cluster, columns)
    assert fetch_table(cluster, columns, tombstones="skip") == [{"n": 21, "id": 1}]


def test_message_key_may_be_the_primary_key(cluster):
    for key, value in (("a", '{"n": 1}'), ("b", '{"n": 2}'), ("a", None)):
        cluster.partitions[0].append(value, key)
    assert fetch_table(cluster, "_key VARCHAR PRIMARY KEY, n INT") == [{"_key": "b", "n": 2}]


@pytest.mark.parametrize(
    ("key", "value", "key_format", "message"),
    [
        (None, None, "json", "has no key"),
        (None, '{"name": "a"}', "json", "has no key"),
        ('{"payload": {"identifier": 1}}', None, "json", "has no field id"),
        ('{"payload": {"id": 1}}', None, "json", "has no field id"),
        ("seven", None, "json", "cannot read 'seven' as INTEGER"),
        ("1,2", None, "csv", "not one CSV record"),
        ("1\n2", None, "csv", "not one CSV record"),
        ("7", None, "raw", "not a binary INTEGER of 4 bytes"),
        ("7", "", "json", "the value is empty"),
    ],
)
def test_message_without_a_usable_key_is_a_bad_row(cluster, key, value, key_format, message):
    cluster.partitions[0].append('{"id": 1}')
    cluster.partitions[0].append(value, key)
    with pytest.raises(fedopt.InputError, match=f"partition 0, offset 1.*{message}"):
        read_upserts(cluster, options={"key.format": key_format})


@pytest.mark.parametrize(
    ("options", "key", "value"),
    [
        ({}, b'{"id":1}', b'{"id":1,"name":"a"}'),
        ({"value.fields-include": "EXCEPT_KEY"}, b'{"id":1}', b'{"name":"a"}'),
        ({"key.format": "csv", "value.format": "csv"}, b"1", b"1,a"),
        ({"key.format": "raw"}, b"\0\0\0\1", b'{"id":1,"name":"a"}'),
    ],
)
def test_sink_writes_rows_and_tombstones_under_the_primary_key(cluster, options, key, value):
    write_upserts(cluster, [(1, "a", False), (1, "a", True)], options=options)
    assert get_messages(cluster) == [(key, value), (key, None)]


@pytest.mark.parametrize("included_fields", ["ALL", "EXCEPT_KEY"])
@pytest.mark.parametrize("value_format", ["json", "csv"])
@pytest.mark.parametrize("key_format", ["json", "csv"])
def test_composite_keys_round_trip(cluster, key_format, value_format, included_fields):
    types = {"v": pa.int64(), "name": pa.string(), "day": pa.date32(), "price": pa.decimal128(30, 10)}
    keys = [
        ('a,"b"\nc', dt.date(2026, 5, 1), Decimal("12345678901234567890.0123456789")),
        ("é", None, Decimal(1)),
        (None, None, None),
    ]
    rows = [(value, *key, False) for key in keys for value in (1, None)]
    rows += [(None, *key, True) for key in keys]
    options = {
        "key.format": key_format,
        "value.format": value_format,
        "value.fields-include": included_fields,
    }
    arguments = (pa.schema(types), ("name", "day", "price"), options)
    write_upserts(cluster, rows, *arguments)
    assert read_upserts(cluster, *arguments) == rows


@pytest.mark.parametrize(
    ("key_type", "keys"),
    [
        (pa.int64(), [0, 256, -1]),
        (pa.float64(), [0.5, -2.0]),
        (pa.bool_(), [True, False]),
        (pa.string(), ['"a"', "{}", ""]),
        (pa.binary(), [b"\xff\0", b""]),
    ],
)
@pytest.mark.parametrize("key_format", ["raw", "json"])
def test_single_keys_round_trip(cluster, key_format, key_type, keys):
    arguments = (pa.schema({"id": key_type}), ("id",), {"key.format": key_format})
    rows = [(key, True) for key in keys]
    write_upserts(cluster, rows, *arguments)
    assert read_upserts(cluster, *arguments) == rows


@pytest.mark.parametrize(
    ("primary_key", "options", "message"),
    [
        ((), {}, "needs a PRIMARY KEY"),
        (("id", "name"), {"key.format": "raw"}, "encodes one column"),
        (("id",), {"key.format": "avro"}, "key.format"),
        (("id",), {"format": "csv", "value.format": "json"}, "differ"),
        (("id",), {"connector": "kafka", "key.format": "json"}, "requires a PRIMARY KEY and changelog"),
    ],
)
def test_invalid_options_are_refused(cluster, primary_key, options, message):
    cluster.partitions[0].append('{"id": 1}')
    with pytest.raises(fedopt.OptionError, match=message):
        read_upserts(cluster, primary_key=primary_key, options=options)
    with pytest.raises(fedopt.OptionError, match=message):
        write_upserts(cluster, [(1, "a", False)], primary_key=primary_key, options=options)


def test_tombstone_is_a_bad_row_without_upsert(cluster):
    cluster.partitions[0].append('{"n": 1}', "a")
    cluster.partitions[0].append(None, "a")
    cluster.partitions[0].append('{"n": 2}', "b")

    def count_rows(**options):
        sql = cluster.declare_table("n INT", end="latest", **options) + "SELECT count(*) FROM t"
        return fedopt.optimize(sql).execute().to_arrow_table()[0][0].as_py()

    with pytest.raises(fedopt.InputError, match=r"offset 1: .* tombstone.* changelog = 'upsert'"):
        count_rows()
    assert count_rows(tombstones="skip") == 2
    assert count_rows(rejects="rejects.jsonl") == 2
    assert json.loads(Path("rejects.jsonl").read_text())["text"] == "a"


def test_updating_query_round_trips_through_an_upsert_topic(cluster):
    columns = "page VARCHAR, views BIGINT, PRIMARY KEY (page) NOT ENFORCED"
    clicks = [{"page": page} for page in ("a", None, "b", "a", "b", "a", None)]
    statement = "INSERT INTO t SELECT page, count(*) FROM clicks GROUP BY page HAVING count(*) < 3"
    sql = cluster.declare_table(columns, connector="upsert-kafka") + statement
    fedopt.optimize(sql, {"clicks": clicks}, changes=True, batch_rows=1).execute().run()
    assert (b'{"page":"a"}', None) in get_messages(cluster)
    sql = cluster.declare_table(columns, changelog="upsert", end="latest") + "FROM t ORDER BY page"
    rows = fedopt.optimize(sql).execute().to_arrow_table().to_pylist()
    assert rows == [{"page": "b", "views": 2}, {"page": None, "views": 2}]


def test_unbounded_query_retracts_a_deleted_key_after_a_restart(cluster):
    columns = "id INT PRIMARY KEY, n INT, ts TIMESTAMP, WATERMARK FOR ts AS ts"
    sql = cluster.declare_table(columns, connector="upsert-kafka") + "SELECT id, n FROM t"
    cluster.partitions[0].append('{"n": 5, "ts": "2026-05-01 09:00:00"}', "1")
    for expected_diff in (1, -1):
        with run_in_background(sql, checkpoint="state") as run:
            run.wait_until(lambda: run.rows)
        assert run.rows == [{"id": 1, "n": 5, "_diff": expected_diff}]
        cluster.partitions[0].append(None, "1")


def test_tombstone_deletes_its_key_despite_a_computed_deleted_flag(cluster):
    for key, value in (("1", '{"op": "c"}'), ("1", '{"op": "d"}'), ("1", None), ("2", '{"op": "c"}')):
        cluster.partitions[0].append(value, key)
    assert fetch_table(cluster, "id INT PRIMARY KEY, op VARCHAR, _deleted AS op = 'd'") == [{"id": 2}]
