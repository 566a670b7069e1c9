"""Detecting lines that rotation, deletion or editing has made unreadable, and the option `allow_gaps`."""

import shutil
from pathlib import Path

import pytest
from support.tailing import (
    LOG,
    LOG_PATTERNS,
    Follower,
    append_numbers,
    append_text,
    format_json_lines,
    rotate_and_compress,
    set_age,
)

from fedopt.connectors.file.tailing import monitor

pytestmark = pytest.mark.usefixtures("working_directory")


def test_deletion_beyond_the_descriptor_limit_is_reported_after_the_open_files_are_read(monkeypatch):
    monkeypatch.setattr(monitor, "MAX_OPEN_FILE_COUNT", 3)
    append_numbers(LOG, [0])
    set_age(LOG, 8)
    with Follower(str(LOG)) as follower:
        for number in range(1, 8):
            rotate_and_compress(keep_count=1)
            append_numbers(LOG, [number])
            # Within one clock tick, generations of equal size that reuse an inode have equal signatures.
            set_age(LOG, 8 - number)
            follower.monitor.scan_files()
        follower.expect_error(r"app\.log\S* was deleted, replaced or moved away before it was read")
        assert follower.numbers == [0, 1, 2]


def rotate_past_retention():
    for number in range(1, 5):
        append_numbers(LOG, [number])
        rotate_and_compress(keep_count=2)


def delete_middle_generation():
    for number in range(1, 4):
        append_numbers(LOG, [number])
        rotate_and_compress()
    Path(f"{LOG}.2.gz").unlink()


def delete_newest_generation():
    for number in range(1, 3):
        append_numbers(LOG, [number])
        rotate_and_compress()
    Path(f"{LOG}.1.gz").unlink()


@pytest.mark.parametrize("pattern", LOG_PATTERNS)
@pytest.mark.parametrize("is_active_log_empty", [False, True])
@pytest.mark.parametrize(
    ("cause_gap", "expected"),
    [
        (rotate_past_retention, [0, 3, 4]),
        (delete_middle_generation, [0, 1, 3]),
        (delete_newest_generation, [0, 1]),
    ],
)
def test_missing_lines_are_an_error_unless_gaps_are_allowed(
    cause_gap, expected, is_active_log_empty, pattern, caplog
):
    append_numbers(LOG, [0])
    with Follower(pattern) as follower:
        if is_active_log_empty:
            rotate_and_compress()
        follower.expect_numbers([0])
        follower.restart_monitor()
        cause_gap()
        assert "allow_gaps = true" in follower.expect_error(r"logs/app\.log")
        follower.restart_monitor()
        follower.expect_error(r"logs/app\.log")
        follower.allows_gaps = True
        follower.restart_monitor()
        follower.expect_numbers(expected)
    assert "allow_gaps is set" in caplog.text


@pytest.mark.parametrize("pattern", LOG_PATTERNS)
def test_edited_version_of_a_log_is_an_error_and_repeats_no_line(pattern):
    append_numbers(LOG, range(4))
    with Follower(pattern) as follower:
        follower.expect_numbers(range(4))
        append_numbers("edited.log", [0, 10, 2, 3])
        Path("edited.log").replace(LOG)
        follower.expect_error("replaced by an edited version")
        assert follower.numbers == [0, 1, 2, 3]


def test_old_empty_generation_implies_no_gap():
    append_text(f"{LOG}.2", "")
    append_text(LOG, "")
    with Follower("logs") as follower:
        follower.restart_monitor()
        append_numbers(LOG, [0])
        append_numbers("logs/other.log", [1])
        follower.expect_numbers([0, 1])


def test_gap_is_closed_by_restoring_the_file():
    append_numbers(LOG, [0])
    with Follower(str(LOG)) as follower:
        follower.expect_numbers([0])
        follower.restart_monitor()
        append_numbers(LOG, [1])
        LOG.rename("archived.log")
        append_numbers(LOG, [2])
        follower.expect_error("has changed since the checkpoint")
        follower.restart_monitor()
        shutil.copyfile("archived.log", f"{LOG}.1")
        follower.expect_numbers(range(3))


def test_log_that_is_moved_to_another_directory_is_read_to_its_end():
    append_numbers(LOG, [0])
    with Follower(str(LOG)) as follower:
        follower.expect_numbers([0])
        append_numbers(LOG.rename("archived.log"), [1])
        append_numbers(LOG, [2])
        follower.expect_numbers(range(3))
        follower.restart_monitor()
        follower.expect_numbers(range(3))


def test_unread_line_may_be_corrected_between_runs():
    append_numbers(LOG, [0])
    with Follower(str(LOG)) as follower:
        follower.expect_numbers([0])
        append_text(LOG, "a long line that is not JSON\n")
        follower.monitor.scan_files()
        follower.restart_monitor()
        Path("edited.log").write_text(format_json_lines([0, 1]))
        Path("edited.log").replace(LOG)
        follower.expect_numbers([0, 1])
