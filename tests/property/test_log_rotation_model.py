"""Tailing reads each line once when writes, polls, reads and restarts interleave with log rotation."""

import gzip
import itertools
import os
import random
import shutil
from pathlib import Path

import pytest
from support.tailing import Follower, append_text

pytestmark = pytest.mark.usefixtures("working_directory")
SEED_COUNT = int(os.environ.get("FEDOPT_TEST_SEEDS", "2"))
ROTATION_COUNT = 6
MODES = [
    {method, compression, naming}
    for method in ("create", "nocreate", "copytruncate")
    for compression in ("nocompress", "compress", "delaycompress")
    for naming in ("nodateext", "dateext")
]


class RotatedLog:
    """A model of a log under logrotate. Its generator methods yield after each file system operation."""

    def __init__(self, mode, generator, header):
        self.mode = mode
        self.generator = generator
        self.header = header
        self.path = Path("logs/app.log")
        self.line_count = 0
        self.uncompressed_path = None
        self.writer_path = self.path
        """None while `copytruncate` would drop a line."""

    def write_lines(self):
        if not self.writer_path:
            return
        numbers = range(self.line_count, self.line_count + self.generator.choice([0, 1, 1, 2, 30]))
        self.line_count = numbers.stop
        is_empty = not self.writer_path.exists() or not self.writer_path.stat().st_size
        template = "{0},x\n" if self.header else '{{"n": {0}}}\n'
        text = "".join(map(template.format, numbers))
        append_text(self.writer_path, self.header + text if is_empty else text)

    def rotate_log(self, rotation_index):
        if not self.path.exists():
            return
        if "delaycompress" in self.mode and self.uncompressed_path:
            yield from self.compress_file(self.uncompressed_path)
        if "dateext" in self.mode:
            rotated_path = Path(f"{self.path}-202601{rotation_index + 1:02}")
        else:
            rotated_path = Path(f"{self.path}.1")
            for index, suffix in itertools.product(range(rotation_index, 0, -1), ("", ".gz")):
                path = Path(f"{self.path}.{index}{suffix}")
                if path.exists():
                    path.rename(f"{self.path}.{index + 1}{suffix}")
                    yield
        if "copytruncate" in self.mode:
            yield from self.write_in_steps(rotated_path, self.path)
            os.truncate(self.path, 0)
        else:
            self.writer_path = self.path.rename(rotated_path)
            yield
            if "create" in self.mode:
                self.path.touch()
                yield
        self.writer_path = self.path
        yield
        self.uncompressed_path = rotated_path
        if "compress" in self.mode:
            yield from self.compress_file(rotated_path)

    def write_in_steps(self, path, source_path):
        data = source_path.read_bytes()
        if path.suffix == ".gz":
            data = gzip.compress(data)
        else:
            self.writer_path = None
        with path.open("wb", buffering=0) as file:
            yield
            file.write(data[: len(data) // 2])
            yield
            file.write(data[len(data) // 2 :])
        yield

    def compress_file(self, path):
        yield from self.write_in_steps(Path(f"{path}.gz"), path)
        shutil.copystat(path, f"{path}.gz")
        path.unlink()
        yield


@pytest.mark.parametrize("seed", range(SEED_COUNT))
@pytest.mark.parametrize("pattern", ["logs/app.log", "logs/*.log", "logs"])
@pytest.mark.parametrize("mode", MODES, ids=lambda mode: "-".join(sorted(mode)))
def test_each_line_is_read_once_and_in_order(mode, pattern, seed):
    generator = random.Random(f"{sorted(mode)} {pattern} {seed}")
    log = RotatedLog(mode, generator, header="n,text\n" if seed % 2 else "")
    append_text(log.path, "")
    scan_probability = generator.choice([0.05, 0.3, 0.9])
    read_probability = generator.choice([0.0, 0.5, 1.0])
    restart_probability = generator.choice([0.0, 0.05, 0.3])
    with Follower(pattern) as follower:
        rotations = (itertools.chain([None] * 3, log.rotate_log(index)) for index in range(ROTATION_COUNT))
        for _ in itertools.chain.from_iterable(rotations):
            if generator.random() < 0.4:
                log.write_lines()
            if generator.random() < restart_probability:
                follower.restart_monitor()
            if generator.random() < scan_probability:
                follower.monitor.scan_files()
            if generator.random() < read_probability:
                follower.read_chunk()
        log.write_lines()
        follower.read_until(lambda: len(follower.numbers) >= log.line_count, timeout=10)
        assert follower.read_available() == list(range(log.line_count))
