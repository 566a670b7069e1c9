"""A directory's files are all read, or the error names the one that cannot be."""

import errno
import gzip
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.sources import open_test_source, read_columns

import fedopt
from fedopt import InputError, OptionError
from fedopt.connectors.file.listing import list_files


def write_parquet(path, number):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"n": [number]}), path)


def read_numbers(path):
    return sorted(read_columns(str(path))["n"])


def test_rotated_files_and_unknown_extensions_are_read(write_file, tmp_path):
    write_file('{"n": 1}\n', "app.jsonl")
    write_file('{"n": 2}\n', "app.jsonl.1")
    write_file(gzip.compress(b'{"n": 3}\n'), "app.jsonl.2.gz")
    write_file('{"n": 4}\n', "app.jsonl-20260101")
    write_file('{"n": 5}\n', "export.txt")
    write_file('{"n": 6}\n', "no_extension")
    assert read_numbers(tmp_path) == [1, 2, 3, 4, 5, 6]


def test_parquet_is_recognized_by_its_magic_bytes(write_file, tmp_path):
    write_parquet(tmp_path / "hive/000000_0", 1)
    assert read_numbers(tmp_path / "hive/000000_0") == [1]
    write_parquet(tmp_path / "hive/part.parquet", 2)
    write_file("", "hive/DONE")
    assert read_numbers(tmp_path / "hive") == [1, 2]
    assert read_columns(write_file("PAR1,PAR2\n1,2\n", "parameters")) == {"PAR1": [1], "PAR2": [2]}


@pytest.mark.parametrize("name", ["a_notes.md", "z_notes.md", "data.csv.bak"])
@pytest.mark.parametrize("data_name", ["data.csv", "data.jsonl", "data.parquet"])
def test_file_that_is_not_data_is_named_in_the_error(write_file, tmp_path, name, data_name):
    if data_name.endswith("parquet"):
        write_parquet(tmp_path / data_name, 1)
    else:
        write_file("n\n1\n" if data_name.endswith("csv") else '{"n": 1}\n', data_name)
    write_file("Notes\nExported on Monday\n", name)
    with pytest.raises(InputError, match=name):
        read_numbers(tmp_path)


@pytest.mark.parametrize("pattern", ["", "**/*.parquet", "**"])
def test_links_are_followed_and_no_file_is_read_twice(tmp_path, pattern):
    write_parquet(tmp_path / "data/day1/a.parquet", 1)
    write_parquet(tmp_path / "archive/day2/a.parquet", 2)
    (tmp_path / "data/day2").symlink_to("../archive/day2")
    (tmp_path / "data/current").symlink_to("day1")
    (tmp_path / "data/current.parquet").symlink_to("day1/a.parquet")
    (tmp_path / "data/day1/cycle").symlink_to("..")
    (tmp_path / "archive/day2/cycle").symlink_to("../../data")
    assert read_numbers(tmp_path / "data" / pattern) == [1, 2]
    assert tmp_path / "data/day1/a.parquet" in list_files(str(tmp_path / "data" / pattern))


@pytest.mark.parametrize("target", ["missing.parquet", "b.parquet"])
@pytest.mark.parametrize("pattern", ["", "*.parquet"])
def test_broken_link_is_named_in_the_error(tmp_path, pattern, target):
    write_parquet(tmp_path / "a.parquet", 1)
    (tmp_path / "b.parquet").symlink_to(target)
    with pytest.raises(InputError, match=r"Cannot read .*b\.parquet"):
        read_numbers(tmp_path / pattern)


@pytest.mark.parametrize("pattern", ["", "*/*.parquet", "**/a.parquet"])
def test_unreadable_subdirectory_is_named_in_the_error(tmp_path, monkeypatch, pattern):
    write_parquet(tmp_path / "day1/a.parquet", 1)
    write_parquet(tmp_path / "day2/a.parquet", 2)
    scandir = os.scandir

    def scan_or_deny_directory(directory):  # File modes do not restrict root.
        if str(directory).endswith("day2"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return scandir(directory)

    monkeypatch.setattr(os, "scandir", scan_or_deny_directory)
    with pytest.raises(InputError, match=r"directory .*day2: Permission denied"):
        read_numbers(tmp_path / pattern)


@pytest.mark.parametrize(
    ("table_format", "metadata_path"),
    [
        ("Delta", "_delta_log/00000000000000000000.json"),
        ("Iceberg", "metadata/v1.metadata.json"),
        ("Hudi", ".hoodie/hoodie.properties"),
    ],
)
@pytest.mark.parametrize("pattern", ["", "table", "table/data", "table/data/*.parquet", "**/*.parquet"])
def test_table_format_is_not_read_as_plain_parquet(
    write_file, tmp_path, table_format, metadata_path, pattern
):
    write_parquet(tmp_path / "table/data/a.parquet", 1)
    write_file("{}", f"table/{metadata_path}")
    with pytest.raises(InputError, match=f"table is a table in {table_format} format"):
        read_numbers(tmp_path / pattern)
    assert read_numbers(tmp_path / "table/data/a.parquet") == [1]


@pytest.mark.parametrize("pattern", ["", "*", "**", "**/*.parquet"])
def test_metadata_and_temporary_files_are_excluded(write_file, tmp_path, pattern):
    write_parquet(tmp_path / "a.parquet", 1)
    write_parquet(tmp_path / "_temporary/0/a.parquet", 2)
    write_parquet(tmp_path / "b.parquet.tmp", 3)
    write_file("", "_SUCCESS")
    write_file("checksum", ".a.parquet.crc")
    assert read_numbers(tmp_path / pattern) == [1]


def test_glob_can_select_excluded_names(write_file, tmp_path):
    write_file("n\n1\n", "_1.csv")
    write_file("n\n2\n", "_temporary/2.csv")
    assert read_numbers(tmp_path / "*.csv") == [1]
    assert read_numbers(tmp_path / "_t*/*.csv") == [2]


def test_file_uris_are_paths(write_file, tmp_path):
    uri = write_file("n\n1\n", "my data/a.csv").as_uri()
    assert "%20" in uri
    for pattern in (uri, uri.replace("a.csv", "?.csv"), uri.replace("file://", "file://localhost")):
        assert read_numbers(pattern) == [1]
    assert pa.table(fedopt.optimize(f"FROM '{uri}'").execute()).to_pydict() == {"n": [1]}
    fedopt.optimize(f"FROM '{uri}'").execute(sink=f"{tmp_path.as_uri()}/my%20parts/").run()
    assert read_numbers(tmp_path / "my parts") == [1]
    with pytest.raises(InputError, match="only local files"):
        read_numbers("file://server/a.csv")


@pytest.mark.parametrize("file_format", ["cvs", "avro", "debezium-json"])
@pytest.mark.parametrize("connector", ["file", "kafka", "pulsar"])
def test_unknown_format_is_rejected_when_the_table_is_bound(write_file, connector, file_format):
    for value in (write_file("n\n1\n"), [{"n": 1}]):
        with pytest.raises(OptionError, match=f"Option format of table t must be .*{file_format}"):
            open_test_source(value, connector=connector, format=file_format)
        assert read_columns(value, connector=connector, format="json") == {"n": [1]}


@pytest.mark.parametrize(
    "name", ["LICENSE", "Thumbs.db", "desktop.ini", "~$data.csv", "data.csv.md5", "SHA256SUMS"]
)
def test_sidecar_file_is_excluded(write_file, tmp_path, name):
    write_file("n\n1\n", "in/data.csv")
    write_file("n\n2\n", "in/license.csv")
    write_file("not, data\nat all\n", f"in/{name}")
    assert read_columns(tmp_path / "in") == {"n": [1, 2]}


@pytest.mark.parametrize(("codec", "extension"), [("gzip", ".gz"), ("zstd", ".zst"), ("lz4", ".lz4")])
def test_compressed_file_without_its_extension_is_named_in_the_error(tmp_path, codec, extension):
    (tmp_path / "export").write_bytes(pa.compress(b"n\n1\n", codec, asbytes=True))
    with pytest.raises(fedopt.InputError, match=rf"export holds compressed data.*\{extension}"):
        read_columns(tmp_path)
