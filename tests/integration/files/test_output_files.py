"""Permissions, durability and partition directories of output files."""

import errno
import os
import stat
import unicodedata
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fedopt
from fedopt.common import atomic_files

pytestmark = pytest.mark.usefixtures("working_directory")
INPUTS = {"r": pa.table({"k": [1], "n": [2]})}


def get_mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def write_partitioned(values, file_format="parquet", **options):
    rows = pa.table({"n": range(len(values)), "k": pa.array(values, pa.string())})
    sql = f"CREATE TABLE o PARTITIONED BY (k) WITH (path = 'out/', format = '{file_format}');"
    fedopt.optimize(sql + "INSERT INTO o FROM r", {"r": rows}).execute(**options).run()


def read_partition_values():
    return pa.table(fedopt.optimize("SELECT k FROM t ORDER BY n", {"t": "out"}).execute())["k"].to_pylist()


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl.gz", "out.parquet", "out.parquet.gz"])
@pytest.mark.parametrize("checkpoint", [None, "state"])
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_replaced_file_keeps_its_mode(name, checkpoint, mode):
    Path(name).touch()
    Path(name).chmod(mode)
    fedopt.optimize("FROM r", INPUTS).execute(sink=name, checkpoint=checkpoint).run()
    assert get_mode(name) == mode
    assert pa.table(fedopt.optimize(f"FROM '{name}'").execute()) == INPUTS["r"]


def test_failed_commit_leaves_no_part_file_and_a_private_write_ahead_log(monkeypatch):
    sync_file = atomic_files.sync_file

    def fail_on_third_part(file):
        if len(list(Path("out").rglob("*.part"))) == 3:
            raise OSError(errno.ENOSPC, "No space left on device")
        sync_file(file)

    Path("state").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(atomic_files, "sync_file", fail_on_third_part)
        with pytest.raises(fedopt.OutputError, match="No space left"):
            write_partitioned(["a", "b", "c"], checkpoint="state")
    assert not [path for path in Path("out").rglob("*") if path.is_file()]
    assert [get_mode(path) for path in Path("state").glob("fedopt-rows-*")] == [0o600]
    write_partitioned(["a", "b", "c"], checkpoint="state")
    assert read_partition_values() == ["a", "b", "c"]


@pytest.mark.parametrize(
    "sql",
    [
        "CREATE TABLE o WITH (path = 'o.csv'); INSERT INTO o FROM r",
        "CREATE TABLE o WITH (path = 'o.parquet'); INSERT INTO o FROM r",
        "CREATE TABLE o PARTITIONED BY (k) WITH (path = 'new/parts/'); INSERT INTO o FROM r",
    ],
)
def test_every_new_file_and_directory_is_synced(monkeypatch, sql):
    synced_inodes = set()
    monkeypatch.setattr(
        atomic_files, "_sync_descriptor", lambda descriptor: synced_inodes.add(os.fstat(descriptor).st_ino)
    )
    fedopt.optimize(sql, INPUTS).execute().run()
    assert [path for path in (Path(), *Path().rglob("*")) if path.stat().st_ino not in synced_inodes] == []


def test_appending_uses_only_calls_that_windows_allows(monkeypatch):
    opened_files = []
    open_path, replace = Path.open, Path.replace

    def record_open(path, *arguments, **options):
        opened_files.append(open_path(path, *arguments, **options))
        return opened_files[-1]

    def replace_if_closed(path, target):
        assert all(file.closed for file in opened_files)
        return replace(path, target)

    monkeypatch.delattr(os, "pread")
    monkeypatch.setattr(Path, "open", record_open)
    monkeypatch.setattr(Path, "replace", replace_if_closed)
    Path("o.csv").write_text("k,n\n0,0")
    fedopt.optimize("CREATE TABLE o WITH (path = 'o.csv'); INSERT INTO o FROM r", INPUTS).execute().run()
    assert Path("o.csv").read_text() == "k,n\n0,0\n1,2\n"


@pytest.mark.parametrize("file_format", ["csv", "parquet"])
@pytest.mark.parametrize("checkpoint", [None, "state"])
def test_partition_values_are_read_back(file_format, checkpoint):
    values = [None, "", "NULL", "__HIVE_DEFAULT_PARTITION__", "..", "a/b", "a%2Fb", "a=b", " a ", "a\0b"]
    values += ["%" * 100, "%" * 101, "中" * 200 + "\r\n", "x" * 253, "x" * 254, "%-" + "0" * 32]
    write_partitioned(values, file_format, checkpoint=checkpoint)
    assert read_partition_values() == values


def test_missing_partition_value_file_is_named_in_the_error():
    write_partitioned(["x" * 300])
    next(Path("out").glob("*/_partition_value")).unlink()
    with pytest.raises(fedopt.InputError, match="_partition_value"):
        read_partition_values()


def test_values_stay_distinct_if_the_file_system_folds_and_normalizes_names(monkeypatch):
    mkdir = Path.mkdir

    def create_like_hfs(path, *arguments, **options):
        """Store names in NFD, and create no second entry for an equivalent name."""
        stored_name = unicodedata.normalize("NFD", path.name)
        if all(sibling.name.casefold() != stored_name.casefold() for sibling in path.parent.iterdir()):
            mkdir(path.with_name(stored_name), *arguments, **options)

    monkeypatch.setattr(Path, "mkdir", create_like_hfs)
    values = ["us", "US", "Us", "\u00e9", "e\u0301", "\u00c9", "__hive_default_partition__", None]
    write_partitioned(values)
    write_partitioned(values[::-1])
    sql = "SELECT k, list(n ORDER BY n) AS numbers FROM t GROUP BY k"
    result = pa.table(fedopt.optimize(sql, {"t": "out"}).execute()).to_pydict()
    expected = {value: sorted([index, len(values) - 1 - index]) for index, value in enumerate(values)}
    assert dict(zip(result["k"], result["numbers"], strict=True)) == expected


@pytest.mark.parametrize(
    ("path", "limit_name"),
    [
        ("out/", "fedopt.sinks.partitioned_files._MAX_PART_BYTES"),
        ("out.parquet", "fedopt.connectors.formats.parquet_writer._ROW_GROUP_BYTES"),
    ],
)
def test_wide_rows_are_buffered_up_to_a_size_in_bytes(monkeypatch, path, limit_name):
    monkeypatch.setattr(limit_name, 1 << 20)
    monkeypatch.setattr("fedopt.sinks.write_ahead._PUBLISHED_BATCH_ROWS", 10)
    rows = pa.table({"text": ["x" * 40_000] * 100})
    fedopt.optimize("FROM r", {"r": rows}, batch_rows=10).execute(sink=path).run()
    files = [pq.read_metadata(file_path) for file_path in Path().rglob("*.parquet")]
    row_counts = [file.row_group(index).num_rows for file in files for index in range(file.num_row_groups)]
    assert sorted(row_counts) == [10, 30, 30, 30]


def test_file_system_that_cannot_sync_directories_is_usable(monkeypatch):
    def sync_only_files(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(atomic_files, "_sync_descriptor", sync_only_files)
    write_partitioned(["a"])
    assert read_partition_values() == ["a"]
