"""Tailing lines and files that their writer has not finished, or that a truncation has split."""

import gzip
import time
from pathlib import Path

import pytest
from support.tailing import (
    LOG,
    LOG_PATTERNS,
    Follower,
    append_numbers,
    append_text,
    copy_and_truncate,
    format_json_lines,
    set_age,
)

pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.mark.parametrize(
    ("text_before_truncation", "text_after_truncation"),
    [("x,n\na,0\nb,12", "345\nc,1\n"), ('{"n": 0}\n{"n": 12', '345}\n{"n": 1}\n')],
)
def test_neither_half_of_a_line_that_a_truncation_split_is_emitted(
    text_before_truncation, text_after_truncation, caplog
):
    append_text(LOG, text_before_truncation)
    with Follower(str(LOG)) as follower:
        follower.expect_numbers([0])
        copy_and_truncate()
        set_age(f"{LOG}.1", 1)
        append_text(LOG, text_after_truncation)
        follower.expect_numbers([0, 1])
    assert "app.log, line 1 is skipped" in caplog.text


def test_generation_with_only_the_end_of_a_split_line_does_not_affect_the_next():
    append_text(LOG, "x,n\na,0\nb,12")
    with Follower(str(LOG)) as follower:
        follower.expect_numbers([0])
        for text in ("345\n", "c,1\nd,2\n"):
            copy_and_truncate()
            set_age(f"{LOG}.1", 1)
            append_text(LOG, text)
        follower.expect_numbers([0, 1, 2])


@pytest.mark.parametrize("pattern", LOG_PATTERNS)
def test_renamed_log_may_end_without_a_line_break_once_its_successor_has_data(pattern):
    append_text(LOG, "x,n\na,0\nb,1")
    with Follower(pattern) as follower:
        LOG.rename(f"{LOG}.1")
        LOG.touch()
        set_age(f"{LOG}.1", 3_600)
        follower.expect_numbers([0])
        append_text(f"{LOG}.1", "2")
        append_text(LOG, "x,n\nc,13\n")
        follower.expect_numbers([0, 12, 13])


def test_partial_line_of_a_stalled_writer_is_never_emitted(monkeypatch, caplog):
    append_text("logs/a.csv", "x,n\na,1000\nb,12")
    get_real_time = time.time
    monkeypatch.setattr(time, "time", lambda: get_real_time() + 3_600)
    with Follower("logs") as follower:
        follower.expect_numbers([1_000])
        assert "a.csv, line 3 may be incomplete" in caplog.text
        follower.restart_monitor()
        follower.expect_numbers([1_000])
        append_text("logs/a.csv", "345\n")
        follower.expect_numbers([1_000, 12_345])


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="open files are not visible")
def test_newer_file_does_not_complete_one_that_is_open_for_writing():
    Path("logs").mkdir()
    with Path("logs/a.csv").open("wb", buffering=0) as writer, Follower("logs") as follower:
        writer.write(b"x,n\na,0\nb,12")
        set_age("logs/a.csv", 3_600)
        append_text("logs/b.csv", "x,n\nc,1\n")
        follower.expect_numbers([0, 1])
        writer.write(b"345\n")
        follower.expect_numbers([0, 1, 12_345])


def test_whole_files_without_a_final_line_break_are_read_in_order():
    append_text("logs/1.csv", "x,n\na,0\nb,1")
    append_text("logs/2.csv", "x,n\nc,2\n")
    with Follower("logs") as follower:
        follower.expect_numbers(range(3))
        append_text("logs/3.csv.tmp", "x,n\nd,3")
        set_age("logs/3.csv.tmp", 1)
        Path("logs/3.csv.tmp").rename("logs/3.csv")
        follower.expect_numbers(range(4))
        append_text("logs/4.jsonl", '{"n": 4}')
        follower.expect_numbers(range(5))


@pytest.mark.parametrize("written_byte_count", [0, 5, -12, -4])
def test_partially_written_compressed_file_is_awaited(written_byte_count):
    append_numbers("logs/a.jsonl", [0])
    compressed = gzip.compress(b"x,n\na,1\nb,23456")
    with Follower("logs") as follower:
        Path("logs/b.csv.gz").write_bytes(compressed[:written_byte_count])
        set_age("logs/b.csv.gz", 5)
        append_numbers("logs/c.jsonl", [3])
        follower.expect_numbers([0])
        with Path("logs/b.csv.gz").open("ab") as file:
            file.write(compressed[written_byte_count:])
        set_age("logs/b.csv.gz", 1)
        follower.expect_numbers([0, 1, 23_456, 3])


def test_compressed_file_that_stays_truncated_is_named_in_the_error():
    append_numbers(LOG, [1])
    Path(f"{LOG}.1.gz").write_bytes(gzip.compress(format_json_lines([0]).encode())[:-10])
    set_age(f"{LOG}.1.gz", 3_600)
    with Follower("logs") as follower:
        follower.expect_error(r"Cannot decompress logs/app\.log\.1\.gz")
