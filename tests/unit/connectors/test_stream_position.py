"""Storing and resuming the position of a bounded stream, and switching to another source."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fedopt import InputError
from fedopt.connectors import open_source
from fedopt.connectors.scan import ScanRequest
from fedopt.connectors.stream_position import StreamPosition


def read_numbers(value, snapshot=None, *, max_row_count=None, is_left_open=False):
    """Resume `value` at `snapshot` in batches of two rows. Return their numbers, and the next snapshot."""
    position = StreamPosition("t", open_source("t", value, pa.schema([]), {}))
    position.restore(snapshot, ["n"])
    splits = position.list_splits(["n"])
    numbers = []
    source_batches = position.source.scan(ScanRequest(["n"], 2), splits)
    for source_batch in position.skip_consumed_rows(source_batches, splits):
        numbers += source_batch.batch["n"].to_pylist()
        position.advance(source_batch.num_rows)
        if len(numbers) == max_row_count:
            break
    return numbers, json.loads(json.dumps(position.snapshot(is_left_open=is_left_open)))


def test_reading_continues_after_the_stored_rows():
    table = pa.table({"n": range(6)})
    numbers, snapshot = read_numbers(table, max_row_count=4)
    assert (numbers, snapshot["rows"], snapshot["position"]["kind"]) == ([0, 1, 2, 3], 4, "rows")
    assert read_numbers(table, snapshot)[0] == [4, 5]


@pytest.mark.parametrize(
    ("numbers", "message"),
    [([9, 1, 2, 3], "has changed"), ([0, 1, 2, 9], "has changed"), ([0, 1, 2], "has fewer rows")],
)
def test_changed_input_is_rejected(numbers, message):
    _, snapshot = read_numbers(pa.table({"n": range(6)}), max_row_count=4)
    with pytest.raises(InputError, match=message):
        read_numbers(pa.table({"n": numbers}), snapshot)


def test_open_stream_continues_with_the_files_that_it_has_not_read(tmp_path):
    pq.write_table(pa.table({"n": [0, 1]}), tmp_path / "b.parquet")
    _, closed_snapshot = read_numbers(tmp_path)
    _, open_snapshot = read_numbers(tmp_path, is_left_open=True)
    pq.write_table(pa.table({"n": [2]}), tmp_path / "a.parquet")
    numbers, snapshot = read_numbers(tmp_path, open_snapshot)
    assert (numbers, snapshot["rows"], snapshot["takeovers"]) == ([2], 3, 1)
    with pytest.raises(InputError, match="has changed"):
        read_numbers(tmp_path, closed_snapshot)
