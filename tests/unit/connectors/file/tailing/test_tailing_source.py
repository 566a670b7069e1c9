"""The tailing source under backpressure, its cost with many files, and resuming from stored positions."""

import threading
from collections import defaultdict
from pathlib import Path

import pyarrow as pa
import pytest
from support.live_runs import wait_until
from support.tailing import Follower, append_numbers, compress_file, set_age

from fedopt.connectors.file.file_offsets import FilePrefix
from fedopt.connectors.file.tailing import listing, monitor
from fedopt.connectors.file.tailing import source as tailing_source
from fedopt.connectors.file.tailing.position import decode_offsets
from fedopt.connectors.formats.builtin import DetectedTextFormat
from fedopt.connectors.options import ConnectorOptions

pytestmark = pytest.mark.usefixtures("working_directory")


def test_backpressured_source_opens_each_generation_before_it_is_deleted(monkeypatch):
    inodes_by_thread = defaultdict(set)
    open_file = monitor.open_file

    def record_open(path, inode):
        file = open_file(path, inode)
        inodes_by_thread[threading.current_thread()].add(inode)
        return file

    monkeypatch.setattr(tailing_source, "CHUNK_BYTES", 1)
    append_numbers("app.log", [0])
    source = tailing_source.TailingTextSource(
        "app.log", DetectedTextFormat(), pa.schema({"n": pa.int32()}), ConnectorOptions("t", {})
    )
    monkeypatch.setattr(monitor, "open_file", record_open)
    batches = source.read_batches(["n"], 100)
    numbers = next(batches)["n"].to_pylist()
    # The thread that read the first rows for planning may still open a later file, and then closes it.
    wait_until(lambda: inodes_by_thread)
    [opened_inodes] = inodes_by_thread.values()
    for number in range(1, 10):
        wait_until(lambda: Path("app.log").stat().st_ino in opened_inodes)
        Path("app.log").unlink()
        append_numbers("app.log", [number])

    def read_and_count_rows():
        numbers.extend(next(batches)["n"].to_pylist())
        return len(numbers)

    wait_until(lambda: read_and_count_rows() >= 10)
    batches.close()
    assert numbers == list(range(10))


def test_finished_files_add_no_work_to_a_poll_or_a_position(monkeypatch):
    file_count = 1_000
    for number in range(file_count):
        append_numbers(f"in/{number}.jsonl", [number])
    set_age("in", 60)
    with Follower("in") as follower:
        assert follower.read_available() == list(range(file_count))
        assert len(follower.monitor._open_files) <= monitor.MAX_OPEN_FILE_COUNT + 1
        earlier_position = follower.monitor.get_position()
        with monkeypatch.context() as patch:
            patch.setattr(monitor, "_IDLE_INTERVAL_RATIO", 1e9)
            patch.setattr(listing, "list_files", lambda _: pytest.fail("The directory was listed."))
            append_numbers(f"in/{file_count - 1}.jsonl", [file_count])
            follower.read_until(lambda: len(follower.numbers) > file_count)
        position = follower.monitor.get_position()
        assert len(position["offsets"]) < file_count / 4
        assert position["segments"][0] is earlier_position["segments"][0]
        assert len(decode_offsets(position)) == file_count
        append_numbers("in/0.jsonl", [file_count + 1])  # It has no descriptor, so only a scan finds this.
        follower.expect_numbers(range(file_count + 2))
        follower.restart_monitor()
        append_numbers("in/new.jsonl", [file_count + 2])
        follower.expect_numbers(range(file_count + 3))


def test_position_of_a_bounded_run_of_format_2_resumes():
    position = {
        "kind": "rows",
        "rows": 4,
        "files": [
            ["logs/a.jsonl", 9972090, 1799472444699352773, 18, 2097152, "a082b5606033ac7b", None, None],
            ["logs/b.jsonl.gz", 9972091, 1799472444699415133, 41, 2097152, "3c37e7144e503d20", None, None],
        ],
        "earlier": [],
        "first": "",
        "last": "",
    }
    append_numbers("logs/a.jsonl", [0, 1, 4])
    compressed = "1f8b08000000000004ff011200edff7b226e223a20327d0a7b226e223a20337d0ada9d20cf12000000"
    Path("logs/b.jsonl.gz").write_bytes(bytes.fromhex(compressed))
    append_numbers("logs/c.jsonl", [5])
    with Follower("logs", position) as follower:
        follower.expect_numbers([4, 5])


def test_offset_within_a_compressed_file_resumes_by_line():
    append_numbers("logs/a.jsonl", range(5))
    compress_file("logs/a.jsonl")
    append_numbers("logs/b.jsonl", [5])
    file_prefix = FilePrefix.from_whole_file(Path("logs/a.jsonl.gz"))._replace(row_count=3)
    position = {"kind": "follow", "pattern": "logs", "files": [file_prefix], "missing": []}
    with Follower("logs", position) as follower:
        follower.expect_numbers([3, 4, 5])
