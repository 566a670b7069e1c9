"""Samples, batches and buffers are bounded in bytes as well as in rows."""

import json
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fedopt
from fedopt.connectors import open_source
from fedopt.connectors.batch_utils import SAMPLE_BYTES, rebatch
from fedopt.engines.db import table_stream
from fedopt.execution.batch import Batch
from fedopt.execution.batch_config import MAX_BATCH_BYTES
from fedopt.plan.expressions import Column
from fedopt.plan.types import VARCHAR

ROW_BYTES = 40_000
BODIES = pa.array([f"{index:08}".ljust(ROW_BYTES, "x") for index in range(100)])
BATCH = pa.record_batch({"body": BODIES})
BATCH_COUNT = 30
ROW_COUNT = BATCH_COUNT * len(BODIES)


def create_input(input_type, directory):
    """Return an input of `ROW_COUNT` wide rows. A file is written to `directory`."""
    table = pa.Table.from_batches([BATCH] * BATCH_COUNT)
    if input_type == "parquet":
        pq.write_table(table, directory / "wide.parquet", dictionary_pagesize_limit=1 << 23)
        return directory / "wide.parquet"
    if input_type == "jsonl":
        lines = "".join(json.dumps(record) + "\n" for record in BATCH.to_pylist())
        (directory / "wide.jsonl").write_text(lines * BATCH_COUNT)
        return directory / "wide.jsonl"
    return table if input_type == "table" else table.to_reader()


@pytest.mark.parametrize("input_type", ["table", "stream", "parquet", "jsonl"])
def test_sample_and_batches_are_bounded(input_type, tmp_path):
    source = open_source("t", create_input(input_type, tmp_path), pa.schema([]), {})
    sample = source.sample(["body"])
    assert 0 < sample.table.nbytes <= SAMPLE_BYTES + MAX_BATCH_BYTES
    assert sample.total_rows is None or sample.total_rows == pytest.approx(ROW_COUNT, rel=0.2)
    sizes = [(batch.num_rows, batch.nbytes) for batch in source.read_batches(["body"], 65_536)]
    assert sum(row_count for row_count, _ in sizes) == ROW_COUNT
    assert max(byte_count for _, byte_count in sizes) <= MAX_BATCH_BYTES


def test_rebatch_splits_one_large_batch():
    large_batch = pa.concat_batches([BATCH] * 20)
    batches = list(rebatch([large_batch], 65_536))
    assert max(batch.nbytes for batch in batches) <= MAX_BATCH_BYTES
    assert pa.Table.from_batches(batches).equals(pa.Table.from_batches([large_batch]))


@pytest.mark.parametrize("placement", ["spe", "db"])
def test_computed_wide_rows_lower_the_batch_size(placement):
    sql = f"SELECT repeat('x', {ROW_BYTES}) || id AS body FROM t"
    plan = fedopt.optimize(sql, {"t": pa.table({"id": range(ROW_COUNT)})}, placement=placement)
    sizes = [(batch.num_rows, batch.nbytes) for batch in plan.execute()]
    assert sum(row_count for row_count, _ in sizes) == ROW_COUNT
    assert max(byte_count for _, byte_count in sizes) <= 1.1 * MAX_BATCH_BYTES


def test_prefetch_buffer_of_unbounded_input_is_bounded():
    overflow_event = threading.Event()

    def generate_records():
        for index in range(100_000):
            if index * ROW_BYTES > 8 * MAX_BATCH_BYTES:
                overflow_event.set()
            yield {"body": "x" * ROW_BYTES}

    result = fedopt.optimize("SELECT length(body) FROM t LIMIT 1", {"t": generate_records()}).execute()
    assert result.to_arrow_table().column(0).to_pylist() == [ROW_BYTES]
    assert not overflow_event.is_set()


def test_column_over_two_gigabytes_is_an_execution_error():
    batch = Batch({Column("body", VARCHAR): BODIES}, len(BODIES))
    with pytest.raises(fedopt.ExecutionError, match=r"2\.4 GB of column body at once; the limit is 2 GB"):
        Batch.concat([batch] * 600)


@pytest.fixture
def streamed_table(monkeypatch, tmp_path):
    """A CSV file that counts as too large to load."""
    monkeypatch.setattr(table_stream, "MAX_LOADED_BYTES", 0)
    path = tmp_path / "numbers.csv"
    path.write_text("n\n" + "".join(f"{number}\n" for number in range(300_000)))
    return path


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("SELECT sum(n) FROM t", sum(range(300_000))),
        ("SELECT count(*) FROM t", 300_000),
        ("SELECT last(n) FROM t", 299_999),
        ("SELECT max(n) FROM (FROM t WHERE n + 1 > 0 LIMIT 5)", 4),
        ("SELECT count(*) FROM t WHERE n > (SELECT avg(n) FROM t)", 150_000),
    ],
)
def test_large_table_is_read_exactly_once(streamed_table, sql, expected):
    result = fedopt.optimize(sql, {"t": streamed_table}).execute()
    assert result.to_arrow_table().column(0).to_pylist() == [expected]
    assert result.stats.input_rows == 300_000


@pytest.mark.parametrize(
    "sql", ["SELECT sum(n) FROM t", "SELECT max(n) FROM (FROM t WHERE n + 1 > 0 LIMIT 5)"]
)
def test_bad_row_of_a_large_table_is_an_input_error(streamed_table, sql):
    with streamed_table.open("a") as file:
        file.write("x\n")
    with pytest.raises(fedopt.InputError, match=r"line 300,?002"):
        fedopt.optimize(f"CREATE TABLE t (n INT); {sql}", {"t": streamed_table}).execute().run()


@pytest.mark.parametrize("from_clause", ["t", "t JOIN sizes ON length(body) > size"])
def test_aggregate_does_not_materialize_a_large_table(from_clause):
    allocated_sizes = []

    def generate_batches():
        for _ in range(100):
            allocated_sizes.append(pa.total_allocated_bytes())
            yield pa.concat_batches([BATCH])

    reader = pa.RecordBatchReader.from_batches(BATCH.schema, generate_batches())
    inputs = {"t": reader, "sizes": pa.table({"size": [0]})}
    result = fedopt.optimize(f"SELECT sum(length(body)) FROM {from_clause}", inputs, workers=1).execute()
    assert result.to_arrow_table().column(0).to_pylist() == [100 * len(BODIES) * ROW_BYTES]
    assert max(allocated_sizes) - allocated_sizes[0] < 50 * BATCH.nbytes
