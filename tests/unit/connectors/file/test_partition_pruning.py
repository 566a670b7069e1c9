"""Filters on Hive partition columns skip directories."""

from pathlib import Path

import pyarrow as pa
import pytest

import fedopt
from fedopt.connectors.file.partition_names import NULL_MARKER
from fedopt.connectors.formats.text.source import TextFileSource
from fedopt.connectors.registry import open_source
from fedopt.connectors.scan import ColumnFilter, ScanRequest
from fedopt.errors import InputError

pytestmark = pytest.mark.usefixtures("working_directory")


def write_partitions(*values):
    for index, value in enumerate(values):
        Path(f"t/k={value}").mkdir(parents=True)
        Path(f"t/k={value}/part.csv").write_text(f"v\n{index}\n")


def scan_values(request, declared=()):
    source = open_source("t", "t", pa.schema(declared), {})
    return sorted(pa.Table.from_batches([batch.batch for batch in source.scan(request)])["v"].to_pylist())


@pytest.mark.parametrize(
    ("operator", "constants", "expected_values"),
    [("=", [9], [0]), (">", [9], [1]), ("in", [9, 10], [0, 1]), ("<>", [9], [1]), ("is null", [], [2])],
)
def test_directories_that_fail_a_filter_are_skipped(operator, constants, expected_values):
    write_partitions(9, 10, NULL_MARKER)
    column_filter = ColumnFilter("k", operator, tuple(map(pa.scalar, constants)))
    assert scan_values(ScanRequest(["k", "v"], filters=[column_filter])) == expected_values


@pytest.mark.parametrize("restriction", [{"preserves_row_numbers": True}, {"non_null_columns": ["v"]}])
def test_no_directory_is_skipped_if_its_rows_must_be_counted_or_checked(restriction):
    write_partitions(1, 2)
    request = ScanRequest(["k", "v"], filters=[ColumnFilter("k", "=", (pa.scalar(1),))], **restriction)
    assert scan_values(request) == [0, 1]


def test_invalid_partition_value_is_reported_and_not_skipped():
    write_partitions(1, "x")
    request = ScanRequest(["k", "v"], filters=[ColumnFilter("k", "=", (pa.scalar(1),))])
    with pytest.raises(InputError, match="cannot read 'x' as BIGINT"):
        scan_values(request, {"k": pa.int64()})


def test_query_reads_only_the_matching_partition(monkeypatch):
    write_partitions(1, 2, 3)
    plan = fedopt.optimize("SELECT sum(v) AS total FROM t WHERE k = 3", {"t": "t"})
    read_paths = []
    read_splits = TextFileSource.read_splits

    def record_splits(source, splits, request):
        read_paths.extend(splits)
        return read_splits(source, splits, request)

    monkeypatch.setattr(TextFileSource, "read_splits", record_splits)
    assert pa.table(plan.execute())["total"].to_pylist() == [2]
    assert read_paths == [Path("t/k=3/part.csv")]
