"""Drives a file monitor and its reader step by step, and performs the steps of log rotation."""

import gzip
import json
import os
import shutil
import time
from pathlib import Path

import pyarrow as pa
import pytest

from fedopt.connectors.file.tailing.line_reader import LineReader
from fedopt.connectors.file.tailing.monitor import FileMonitor
from fedopt.connectors.file.tailing.parser_finder import ParserFinder
from fedopt.connectors.formats.builtin import DetectedTextFormat
from fedopt.connectors.options import ConnectorOptions
from fedopt.errors import InputError

LOG = Path("logs/app.log")
LOG_PATTERNS = ["logs/app.log", "logs/*.log", "logs"]
"""The ways to select `LOG`: by its path, by a glob, and by its directory."""


def append_text(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with Path(path).open("a", newline="") as file:
        file.write(text)


def format_json_lines(numbers):
    return "".join(f'{{"n": {number}}}\n' for number in numbers)


def append_numbers(path, numbers):
    append_text(path, format_json_lines(numbers))


def compress_file(path):
    """Replace `path` with its gzip file, which keeps the modification time as with logrotate."""
    Path(f"{path}.gz").write_bytes(gzip.compress(Path(path).read_bytes()))
    shutil.copystat(path, f"{path}.gz")
    Path(path).unlink()


def set_age(path, seconds):
    """Set the modification time of `path` to `seconds` ago."""
    os.utime(path, (time.time() - seconds,) * 2)


def shift_generations(keep_count=100):
    """Increment the index of each rotated generation of `LOG`, and delete generation `keep_count`."""
    for index in range(keep_count, 0, -1):
        for path in (Path(f"{LOG}.{index}"), Path(f"{LOG}.{index}.gz")):
            if path.exists() and index == keep_count:
                path.unlink()
            elif path.exists():
                path.rename(str(path).replace(f".{index}", f".{index + 1}"))


def rotate_and_compress(keep_count=100):
    """Rotate `LOG` like logrotate's `create` and `compress`."""
    shift_generations(keep_count)
    LOG.rename(f"{LOG}.1")
    LOG.touch()
    compress_file(f"{LOG}.1")


def copy_and_truncate():
    """Rotate `LOG` like logrotate's `copytruncate`."""
    shift_generations()
    shutil.copyfile(LOG, f"{LOG}.1")
    os.truncate(LOG, 0)


class Follower:
    """Tails the files of `pattern` on the calling thread, and collects the column `n` in `numbers`."""

    def __init__(self, pattern, position=None, *, allows_gaps=False):
        self.pattern = pattern
        self.allows_gaps = allows_gaps
        self.numbers = []
        self._start_monitor(position or {"pattern": pattern, "files": []})

    def __enter__(self):
        self.monitor.scan_files()
        return self

    def __exit__(self, *_):
        self.monitor.close_descriptors()

    def _start_monitor(self, position):
        self.monitor = FileMonitor(
            self.pattern, position, reads_whole_files=False, allows_gaps=self.allows_gaps
        )
        options = ConnectorOptions("t", {})
        create_scanner = DetectedTextFormat().create_scanner_factory(pa.schema([]), options)
        self.reader = LineReader(self.monitor, ParserFinder(create_scanner, options, {}), options)

    def restart_monitor(self):
        """Discard all state but the stored form of the position. No file is examined until the next poll."""
        position = json.loads(json.dumps(self.monitor.get_position()))
        self.monitor.close_descriptors()
        self._start_monitor(position)

    def read_chunk(self):
        """Read one chunk into `numbers`, and return whether there was one."""
        chunk = self.reader.read_chunk()
        blocks = chunk[0] if chunk else []
        for parser, block in blocks:
            parsed = parser.parse_fields(block, ["n"])
            assert not parsed.errors, block.data
            self.numbers += map(int, parsed.columns[0].to_pylist())
        self.monitor.raise_if_gap(is_idle=chunk is None)
        return chunk is not None

    def read_available(self):
        """Scan once, read every complete line, and return all numbers read so far."""
        self.monitor.scan_files()
        while self.read_chunk():
            pass
        return self.numbers

    def read_until(self, condition, timeout=30):
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline, self.numbers
            self.monitor.poll_files()
            if not self.read_chunk():
                self.monitor.wait_for_changes()

    def expect_numbers(self, expected):
        """Read until there are as many numbers as `expected`, and assert that exactly those were read."""
        expected = list(expected)
        self.read_until(lambda: len(self.numbers) >= len(expected))
        assert self.read_available() == expected

    def expect_error(self, message):
        """Read until an `InputError` that matches `message` is raised, and return its text."""
        with pytest.raises(InputError, match=message) as error_info:
            self.read_until(lambda: False)
        return str(error_info.value)
