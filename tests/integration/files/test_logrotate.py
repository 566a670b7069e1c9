"""logrotate rotates a log while it is written, and tailed by a query with a slow sink and restarts."""

import gzip
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from support.live_runs import wait_until

LOGROTATE = shutil.which("logrotate", path=f"{os.environ.get('PATH', '')}{os.pathsep}/usr/sbin")
pytestmark = [
    pytest.mark.usefixtures("working_directory"),
    pytest.mark.skipif(not LOGROTATE, reason="logrotate is not installed"),
]
ROTATION_COUNT = int(os.environ.get("FEDOPT_TEST_ROTATIONS", "4"))
ROTATIONS_PER_RESTART = 3 if ROTATION_COUNT < 10 else 7
TIMEOUT_SECONDS = 180
CASES = {
    "create": ("logs/app.log", ["create"]),
    "nocreate": ("logs/app.log", ["nocreate"]),
    "compress": ("logs", ["create", "compress"]),
    "delaycompress": ("logs/*.log", ["create", "compress", "delaycompress"]),
    "copytruncate": ("logs/app.log", ["copytruncate"]),
    "copytruncate-compress": ("logs", ["copytruncate", "compress"]),
    "dateext": ("logs/app.log*", ["create", "compress", "dateext", "dateformat -%Y%m%d-%s"]),
}
if "FEDOPT_TEST_ROTATIONS" in os.environ:
    CASES |= {"copy": ("logs", ["copy"]), "renamecopy": ("logs/app.log", ["renamecopy", "create"])}
# The sink sleeps at each write and the source's queue is small, so that backpressure blocks the source.
PROGRAM = """
import time
from fedopt.cli import main
from fedopt.connectors.file.tailing import source as tailing_source
from fedopt.runtime import checkpoint_coordinator
from fedopt.sinks.text_file import AppendingFileSink
checkpoint_coordinator.MIN_INTERVAL_SECONDS = 0.1
checkpoint_coordinator.MAX_TIME_FRACTION = 1
tailing_source.CHUNK_BYTES = 1
write = AppendingFileSink.write
def write_slowly(*arguments):
    time.sleep(0.4)
    return write(*arguments)
AppendingFileSink.write = write_slowly
main()
"""


class LogWriter(threading.Thread):
    """Appends numbered lines. Like a daemon, it keeps its descriptor until it is told to reopen the log."""

    def __init__(self, path):
        super().__init__(daemon=True)
        self.path = path
        self.line_count = 0
        self.is_stopped = False

    def run(self):
        while not self.is_stopped:
            with self.path.open("ab", buffering=0) as file:
                Path("reopen").unlink(missing_ok=True)
                while not self.is_stopped and not Path("reopen").exists():
                    numbers = range(self.line_count, self.line_count + 5)
                    # A write becomes visible page by page, and no line of 32 bytes spans two pages.
                    file.write("".join(f'{{"n": {number:24}}}\n' for number in numbers).encode())
                    self.line_count = numbers.stop
                    time.sleep(0.002)  # Limits the write rate.


def write_configuration(directives):
    # logrotate compresses only after the writer has reopened the log, so only copytruncate drops lines.
    reopen_script = f"touch {Path.cwd()}/reopen; while [ -e {Path.cwd()}/reopen ]; do sleep 0.01; done"
    script = [] if "copytruncate" in directives else ["postrotate", reopen_script, "endscript"]
    lines = [f"{Path.cwd()}/logs/app.log {{", f"rotate {ROTATION_COUNT}", *directives, *script, "}"]
    Path("logrotate.conf").write_text("\n".join(lines) + "\n")
    Path("logrotate.conf").chmod(0o644)


def parse_numbers(data):
    return [json.loads(line)["n"] for line in data[: data.rfind(b"\n") + 1].splitlines()]


def read_logged_numbers():
    numbers = []
    for path in Path("logs").iterdir():
        data = path.read_bytes()
        numbers += parse_numbers(gzip.decompress(data) if path.suffix == ".gz" else data)
    return sorted(numbers)


def get_output_size():
    return Path("out.jsonl").stat().st_size if Path("out.jsonl").exists() else 0


class QueryProcess:
    """A subprocess that tails `pattern` into out.jsonl, with checkpoints."""

    def __init__(self, pattern):
        sql = f"CREATE TABLE t (n BIGINT) WITH (path = '{pattern}', follow = true); SELECT n FROM t"
        self.command = [sys.executable, "-c", PROGRAM, "run", sql, "--output=out.jsonl", "--checkpoint=state"]
        self.process = None

    def start_process(self):
        self.process = subprocess.Popen(self.command)

    def wait_until(self, condition):
        wait_until(lambda: condition() or self.process.poll() is not None, TIMEOUT_SECONDS)
        assert self.process.poll() is None

    def wait_for_output(self):
        size = get_output_size()
        self.wait_until(lambda: get_output_size() > size)

    def stop_process(self, signal_number):
        self.process.send_signal(signal_number)
        expected = -signal.SIGKILL if signal_number == signal.SIGKILL else 128 + signal.SIGTERM
        assert self.process.wait(TIMEOUT_SECONDS) == expected


@pytest.mark.parametrize("mode", CASES)
def test_no_line_is_lost_or_repeated(mode, record_property):
    pattern, directives = CASES[mode]
    generator = random.Random(mode)
    Path("logs").mkdir(mode=0o755)
    write_configuration(directives)
    writer = LogWriter(Path("logs/app.log"))
    query = QueryProcess(pattern)
    signal_numbers = itertools.cycle(generator.sample([signal.SIGKILL, signal.SIGTERM], 2))
    restart_count = 0
    last_rotation_time = 0
    writer.start()
    wait_until(lambda: writer.line_count)
    query.start_process()
    try:
        query.wait_for_output()
        for rotation_index in range(1, ROTATION_COUNT + 1):
            line_count = writer.line_count + generator.randrange(5, 300)
            wait_until(lambda line_count=line_count: writer.line_count >= line_count)
            if "dateext" in directives:  # The name of a rotated file has a resolution of one second.
                wait_until(
                    lambda last_rotation_time=last_rotation_time: time.time() > last_rotation_time + 1.1
                )
            is_restart = rotation_index % ROTATIONS_PER_RESTART == 0
            if is_restart:
                query.wait_for_output()
                query.stop_process(next(signal_numbers))
            subprocess.run([LOGROTATE, "--force", "--state=logrotate.state", "logrotate.conf"], check=True)
            last_rotation_time = time.time()
            if is_restart:
                query.start_process()
                restart_count += 1
                if generator.random() < 0.5:  # Otherwise the next rotations overlap with the start-up.
                    query.wait_for_output()
        line_count = writer.line_count
        wait_until(lambda: writer.line_count > line_count + 5)
        writer.is_stopped = True
        writer.join()
        query.wait_until(
            lambda: f"{writer.line_count - 1}}}".encode() in Path("out.jsonl").read_bytes()[-32:]
        )
        query.stop_process(signal.SIGTERM)
    finally:
        writer.is_stopped = True
        writer.join()
        query.process.kill()
        query.process.wait()

    output_numbers = parse_numbers(Path("out.jsonl").read_bytes())
    logged_numbers = read_logged_numbers()
    assert len(list(Path("logs").iterdir())) == ROTATION_COUNT + 1
    assert output_numbers == sorted(set(output_numbers))
    assert set(logged_numbers) - set(output_numbers) == set()
    if "copytruncate" not in directives:
        assert output_numbers == list(range(writer.line_count))
    record_property("restart_count", restart_count)
    record_property("written_line_count", writer.line_count)
    record_property("logged_line_count", len(logged_numbers))
    record_property("output_line_count", len(output_numbers))
