"""Tailing a rotated log: renames, copies, truncation, compression and late writers."""

import bz2
import errno
import lzma
import os
import shutil
from compression import zstd
from pathlib import Path

import pyarrow as pa
import pytest
from support.tailing import (
    LOG,
    LOG_PATTERNS,
    Follower,
    append_numbers,
    append_text,
    compress_file,
    copy_and_truncate,
    format_json_lines,
    rotate_and_compress,
    set_age,
    shift_generations,
)

from fedopt.connectors.file.tailing import content

pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.mark.parametrize(
    ("pattern", "first_number"), [("logs/app.log", 11), ("logs/*.log", 11), ("logs", 0), ("logs/app*", 0)]
)
def test_existing_generations_are_read_oldest_first_if_the_pattern_matches_them(pattern, first_number):
    for index in range(1, 12):
        append_numbers(f"{LOG}.{index}", [11 - index])
        if index > 1:
            compress_file(f"{LOG}.{index}")
    append_numbers(LOG, [11])
    with Follower(pattern) as follower:
        follower.expect_numbers(range(first_number, 12))
        follower.restart_monitor()
        compress_file(f"{LOG}.1")
        append_numbers(LOG, [12])
        rotate_and_compress()
        follower.expect_numbers(range(first_number, 13))


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        (".bz2", bz2.compress),
        (".xz", lzma.compress),
        (".zst", zstd.compress),
        (".lz4", lambda data: pa.compress(data, "lz4", asbytes=True)),
    ],
)
def test_other_codecs_are_read(suffix, compress):
    append_numbers(LOG, [0])
    with Follower(str(LOG)) as follower:
        follower.expect_numbers([0])
        follower.restart_monitor()
        Path(f"{LOG}.1{suffix}").write_bytes(compress(format_json_lines([0, 1]).encode()))
        LOG.write_text(format_json_lines([2]))
        follower.expect_numbers(range(3))


@pytest.mark.parametrize("pattern", LOG_PATTERNS)
@pytest.mark.parametrize(
    "names",
    [
        ("app.2.log", "app.1.log"),
        ("app-20260131.log", "app-20260201.log"),
        ("app.log.2026-01-31_23", "app.log.2026-02-01_00"),
        ("app.log-31-01-2026", "app.log-01-02-2026"),
    ],
)
def test_other_rotated_names_are_recognized(names, pattern):
    append_numbers(LOG, [0])
    with Follower(pattern) as follower:
        follower.expect_numbers([0])
        follower.restart_monitor()
        append_numbers(LOG, [1])
        set_age(LOG, 5)
        compress_file(LOG.rename(f"logs/{names[0]}"))
        append_numbers(f"logs/{names[1]}", [2])
        append_numbers(LOG, [3])
        follower.expect_numbers(range(4))


def test_numbered_files_that_are_not_a_log_keep_the_order_of_their_names():
    names = ["a.jsonl.1", "a.jsonl.2", "chunk.1", "chunk.2", "chunk.10", "data.1.jsonl", "data.2.jsonl"]
    for number, name in enumerate([*names, "data.jsonl"]):
        append_numbers(f"logs/{name}", [number])
    with Follower("logs") as follower:
        follower.expect_numbers(range(8))


def test_unrelated_siblings_of_a_followed_file_are_not_read():
    append_numbers(LOG, [0])
    with Follower(str(LOG)) as follower:
        follower.expect_numbers([0])
        for name in ("app-20260101.log", "app.log.old", "other.log.1"):
            append_numbers(f"logs/{name}", [-1])
        follower.expect_numbers([0])


def test_link_is_followed_in_the_directory_of_its_target():
    append_numbers(LOG, [0])
    Path("container.log").symlink_to(LOG)
    with Follower("container.log") as follower:
        follower.expect_numbers([0])
        follower.restart_monitor()
        for number in (1, 2):
            append_numbers(LOG, [number])
            rotate_and_compress()
        follower.expect_numbers(range(3))


@pytest.mark.parametrize("pattern", LOG_PATTERNS)
def test_generations_that_are_deleted_under_backpressure_are_read_from_their_descriptors(pattern):
    append_numbers(LOG, [0])
    with Follower(pattern) as follower:
        for number in range(1, 20):
            rotate_and_compress(keep_count=2)
            append_numbers(LOG, [number])
            follower.monitor.scan_files()
        follower.expect_numbers(range(20))


@pytest.mark.parametrize("pattern", LOG_PATTERNS)
def test_writer_may_append_to_a_file_that_was_renamed_compressed_and_deleted(pattern):
    append_numbers(LOG, [0])
    with Follower(pattern) as follower, LOG.open("a", buffering=1) as writer:
        follower.expect_numbers([0])
        rotate_and_compress()
        follower.expect_numbers([0])
        writer.write(format_json_lines([1]))
        append_numbers(LOG, [2])
        follower.expect_numbers(range(3))
        follower.restart_monitor()
        rotate_and_compress()
        append_numbers(LOG, [3])
        follower.expect_numbers(range(4))


@pytest.mark.parametrize("pattern", LOG_PATTERNS)
@pytest.mark.parametrize("is_restarted", [False, True])
def test_lines_read_between_the_copy_and_the_truncation_are_not_repeated(pattern, is_restarted):
    append_numbers(LOG, [0])
    with Follower(pattern) as follower:
        follower.expect_numbers([0])
        shutil.copyfile(LOG, f"{LOG}.1")
        append_numbers(LOG, [1])
        follower.expect_numbers([0, 1])
        if is_restarted:
            follower.restart_monitor()
        os.truncate(LOG, 0)
        compress_file(f"{LOG}.1")
        append_numbers(LOG, [2, 3, 4])
        follower.expect_numbers(range(5))


@pytest.mark.parametrize("pattern", LOG_PATTERNS)
def test_copy_of_a_log_that_is_not_truncated_is_not_read(pattern):
    append_numbers(LOG, [0])
    with Follower(pattern) as follower:
        for number in range(1, 4):
            follower.expect_numbers(range(number))
            shift_generations()
            shutil.copyfile(LOG, f"{LOG}.1")
            compress_file(f"{LOG}.1")
            append_numbers(LOG, [number])
            follower.restart_monitor()
        follower.expect_numbers(range(4))


@pytest.mark.parametrize("pattern", LOG_PATTERNS)
def test_generation_that_is_renamed_and_then_copied_is_read_once(pattern):
    append_numbers(LOG, [0])
    with Follower(pattern) as follower:
        for number in (1, 2):
            shift_generations()
            temporary_path = LOG.rename(f"{LOG}.tmp")
            append_numbers(LOG, [number])
            follower.read_available()
            shutil.copyfile(temporary_path, f"{LOG}.1")
            follower.read_available()
            temporary_path.unlink()
            follower.expect_numbers(range(number + 1))


def test_hole_left_by_a_writer_without_append_mode_is_skipped():
    LOG.parent.mkdir()
    with LOG.open("w", buffering=1) as writer, Follower(str(LOG)) as follower:
        for number in range(3):
            writer.write(format_json_lines([number]))
            follower.expect_numbers(range(number + 1))
            copy_and_truncate()


@pytest.mark.parametrize("is_restarted", [False, True])
def test_csv_log_keeps_its_header_after_a_truncation(is_restarted):
    append_text(LOG, "other,n\n9,0\n")
    with Follower(str(LOG)) as follower:
        for number in range(1, 4):
            follower.expect_numbers(range(number))
            if is_restarted:
                follower.restart_monitor()
            copy_and_truncate()
            append_text(LOG, f"9,{number}\n")
        follower.expect_numbers(range(4))
        rotate_and_compress()
        append_text(LOG, "n,other,added\n4,9,9\n")
        follower.expect_numbers(range(5))


def test_unreadable_predecessor_is_skipped(monkeypatch):
    def open_unless_rotated(path, *arguments, **options):
        if path != str(LOG):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return Path(path).open(*arguments, **options)

    append_numbers(f"{LOG}.1", [-1])
    append_numbers(LOG, [0])
    set_age(f"{LOG}.1", 3_600)
    monkeypatch.setattr(content, "open", open_unless_rotated, raising=False)
    monkeypatch.setattr(content, "_PERMISSION_TIMEOUT_SECONDS", 0)
    with Follower(str(LOG)) as follower:
        follower.expect_numbers([0])


def test_restart_continues_within_a_large_compressed_file():
    append_numbers(f"{LOG}.1", range(30_000))
    compress_file(f"{LOG}.1")
    append_numbers(LOG, [30_000])
    with Follower("logs") as follower:
        follower.read_chunk()
        assert 0 < len(follower.numbers) < 30_000
        follower.restart_monitor()
        rotate_and_compress()
        follower.expect_numbers(range(30_001))


def test_generations_with_identical_content_are_all_read():
    append_numbers(LOG, [7])
    with Follower(str(LOG)) as follower:
        for line_count in range(1, 6):
            follower.expect_numbers([7] * line_count)
            rotate_and_compress(keep_count=2)
            append_numbers(LOG, [7])


def test_numbered_sibling_of_a_file_that_was_never_rotated_is_not_read():
    append_numbers(LOG, [0])
    with Follower(str(LOG)) as follower:
        follower.expect_numbers([0])
        for index in (1, 2):  # `wget` names further downloads like this.
            append_numbers(f"{LOG}.{index}", [100 + index])
            append_numbers(LOG, [index])
            follower.expect_numbers(range(index + 1))
        append_numbers(LOG, [3])
        rotate_and_compress()
        append_numbers(LOG, [4])
        follower.expect_numbers(range(5))
