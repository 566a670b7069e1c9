"""A directory sink refuses an older copy of its checkpoint, but still recovers from a crash."""

import shutil
from pathlib import Path

import duckdb
import pyarrow as pa
import pytest

import fedopt
from fedopt.sinks.partitioned_files import PartitionedFileSink

SINK_OPTIONS = ["path = 'out/'", "path = 'out/', partition_by = 'k'", "path = 'out/', format = 'csv'"]


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def insert_value(sink_options, value):
    """Resume the query with one more row, and stop it."""
    plan = fedopt.optimize(
        f"CREATE TABLE o WITH ({sink_options}); INSERT INTO o SELECT k, v FROM t",
        {"t": iter([pa.table({"k": [value % 2], "v": [value]})])},
    )
    plan.execute(checkpoint="state", keep_open=True).run()


def read_part_files():
    return {path: path.read_bytes() for path in Path("out").rglob("part-*")}


def read_values():
    values = []
    for path in read_part_files():
        values += duckdb.sql(f"SELECT v FROM '{path}'").to_arrow_table()["v"].to_pylist()
    return sorted(values)


def restore_backup():
    shutil.rmtree("state")
    shutil.copytree("backup", "state")


@pytest.mark.parametrize("sink_options", SINK_OPTIONS)
def test_older_checkpoint_is_refused_until_later_parts_are_removed(sink_options):
    insert_value(sink_options, 1)
    shutil.copytree("state", "backup")
    earlier_parts = read_part_files()
    insert_value(sink_options, 2)
    all_parts = read_part_files()
    restore_backup()

    with pytest.raises(fedopt.CheckpointError, match=r"newer than the checkpoint.*-00000001 onward"):
        insert_value(sink_options, 3)
    assert read_part_files() == all_parts

    for path in all_parts.keys() - earlier_parts.keys():
        path.unlink()
    insert_value(sink_options, 2)
    assert read_values() == [1, 2]


def test_older_checkpoint_is_refused_after_consumer_deleted_old_parts():
    insert_value(SINK_OPTIONS[0], 1)
    shutil.copytree("state", "backup")
    insert_value(SINK_OPTIONS[0], 2)
    for path in read_part_files():
        path.unlink()
    insert_value(SINK_OPTIONS[0], 3)
    restore_backup()
    with pytest.raises(fedopt.CheckpointError, match="newer than the checkpoint"):
        insert_value(SINK_OPTIONS[0], 4)


@pytest.mark.parametrize("sink_options", SINK_OPTIONS)
def test_transaction_published_before_crash_is_published_again(sink_options, monkeypatch):
    publish = PartitionedFileSink.publish

    def publish_and_crash(sink, batches):
        publish(sink, batches)
        raise RuntimeError("crash")

    insert_value(sink_options, 1)
    with monkeypatch.context() as patch:
        patch.setattr(PartitionedFileSink, "publish", publish_and_crash)
        with pytest.raises(RuntimeError, match="crash"):
            insert_value(sink_options, 2)
    insert_value(sink_options, 3)
    assert read_values() == [1, 2, 3]
