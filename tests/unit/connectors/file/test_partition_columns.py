"""`key=value` directories become columns."""

import datetime as dt

import duckdb
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from support.sources import open_test_source, read_columns

import fedopt
from fedopt import InputError


def write_partitions(root, directories, file_format="parquet"):
    for number, directory in enumerate(directories):
        path = root / directory / f"part.{file_format}"
        path.parent.mkdir(parents=True)
        if file_format == "arrow":
            pyarrow.feather.write_feather(pa.table({"n": [number]}), path)
        elif file_format == "parquet":
            pq.write_table(pa.table({"n": [number]}), path)
        else:
            path.write_text(f"n\n{number}\n" if file_format == "csv" else f'{{"n": {number}}}\n')


@pytest.mark.parametrize(
    "directories",
    [
        ["z=1/a=x", "z=-2/a=y"],
        ["k=007", "k=12"],
        ["k=1.5"],
        ["k=2024-01-01", "k=__HIVE_DEFAULT_PARTITION__"],
        ["k=2024-01-01 10:00:00"],
        ["k=2024-01-01%2010%3A00%3A00"],
        ["k=1", "k=NULL"],
        ["k=1", "k=99999999999999999999"],
        ["k=", "k=NULL", "k=NA", "k=%5F_HIVE_DEFAULT_PARTITION__", "k=__HIVE_DEFAULT_PARTITION__"],
        ["k=a+b", "k=a%2Fb", "k=%zz", "k=%C3%A9"],
        ["k=1/k=2"],
        ["k=a=b"],
        ["N=5"],
    ],
)
def test_names_types_and_values_equal_those_of_duckdb(tmp_path, directories):
    write_partitions(tmp_path, directories)
    sql = f"FROM '{tmp_path}/**/*.parquet'"
    actual = pa.table(fedopt.optimize(sql).execute())
    assert actual.sort_by("n") == duckdb.sql(sql).to_arrow_table().sort_by("n")


@pytest.mark.parametrize("file_format", ["csv", "jsonl", "parquet", "arrow"])
def test_every_format_has_partition_columns(tmp_path, file_format):
    write_partitions(tmp_path, ["_id=1", "_id=2", "other"], file_format)
    assert read_columns(tmp_path) == {"n": [0, 1, 2], "_id": [1, 2, None]}
    assert read_columns(tmp_path, {"_ID": pa.string()}) == {"_ID": ["1", "2", None], "n": [0, 1, 2]}
    assert open_test_source(tmp_path).sample(["_id"]).table.to_pydict() == {"_id": [1, 2, None]}


def test_value_that_does_not_fit_the_declared_type_is_reported_with_its_file(tmp_path):
    write_partitions(tmp_path, ["k=1", "k=x"])
    with pytest.raises(InputError, match=r"k=x/part.parquet, row 1, column k: cannot read 'x' as INTEGER"):
        read_columns(tmp_path, {"k": pa.int32()})


def test_partition_column_can_be_event_time(tmp_path):
    write_partitions(tmp_path, ["house=1/day=2026-01-02", "house=2/day=2026-01-01"], "csv")
    sql = "SELECT window_start, sum(house)::INT AS house FROM TUMBLE(t, day, INTERVAL 1 DAY) GROUP BY ALL"
    result = pa.table(fedopt.optimize(sql, {"t": tmp_path}).execute())
    assert result.to_pydict() == {
        "window_start": [dt.datetime(2026, 1, 1), dt.datetime(2026, 1, 2)],
        "house": [2, 1],
    }


def test_sample_of_large_files_covers_their_partitions(tmp_path):
    for key in range(3):
        (tmp_path / f"k={key}").mkdir()
        pq.write_table(pa.table({"n": range(20_000)}), tmp_path / f"k={key}/part.parquet")
    sample = open_test_source(tmp_path).sample(["k", "n"])
    assert sample.total_rows == 60_000
    assert sample.table["k"].unique().to_pylist() == [0, 1, 2]
