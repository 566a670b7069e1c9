"""Formats read bounded files only through a `FileSystem`."""

import gzip
import io
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from fedopt.connectors.file_system import LOCAL_FILE_SYSTEM, FileIdentity, FileSet, get_codec
from fedopt.connectors.formats.registry import detect_file_format, get_format_for_path
from fedopt.connectors.options import ConnectorOptions
from fedopt.connectors.scan import ScanRequest


class MemoryFileSystem:
    def __init__(self, contents):
        self._contents = contents

    def get_identity(self, path):
        return FileIdentity(path, len(self._contents[path]), self._contents[path])

    def open_input_file(self, path):
        return pa.BufferReader(self._contents[path])


def encode_rows(file_format, table):
    file = io.BytesIO()
    with file_format.open_writer(file, table.schema) as write_batch:
        for batch in table.to_batches():
            write_batch(batch)
    return file.getvalue()


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl", "t.csv.gz", "t.parquet"])
def test_format_samples_and_scans_files_that_are_not_local(name):
    table = pa.table({"n": range(100_000)})
    path = Path("bucket", name)
    file_format = get_format_for_path(path)
    data = encode_rows(file_format, table)
    file_system = MemoryFileSystem({path: gzip.compress(data) if get_codec(path) else data})

    source = file_format.open_files(
        FileSet("bucket", [path], file_system), pa.schema([]), ConnectorOptions("t", {})
    )

    assert pc.max(source.sample(["n"]).table["n"]).as_py() > 90_000
    assert pa.Table.from_batches(batch.batch for batch in source.scan(ScanRequest(["n"]))) == table


@pytest.mark.parametrize(
    ("data", "format_name"), [(b"PAR1...PAR1", "parquet"), (b"PAR1,b\n1,2\n", None), (b"", None)]
)
def test_format_is_detected_by_both_ends_of_a_file(data, format_name):
    file_format = detect_file_format(Path("t"), MemoryFileSystem({Path("t"): data}))
    assert (file_format and file_format.name) == format_name


def test_replaced_file_of_the_same_size_has_another_identity(tmp_path):
    for name in ("a", "b"):
        (tmp_path / name).write_text(name)
    identity = LOCAL_FILE_SYSTEM.get_identity(tmp_path / "a")
    (tmp_path / "b").replace(tmp_path / "a")
    assert LOCAL_FILE_SYSTEM.get_identity(tmp_path / "a") != identity
