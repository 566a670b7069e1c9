"""`fedopt run` is killed at random times. Its output must equal that of an uninterrupted run.

FEDOPT_TEST_KILLS sets the total number of kills, and selects every case instead of every seventh.
"""

import contextlib
import itertools
import math
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import duckdb
import numpy as np
import pytest
from support.kafka_mock_cluster import PARTITION_COUNT, MockKafkaCluster
from support.live_runs import TUMBLING_SUMS_SQL, declare_table, to_json_lines, wait_until

from fedopt.checkpoints.storage import CheckpointStorage

pytestmark = pytest.mark.usefixtures("working_directory")
QUERIES = {
    "windows": "SELECT window_end, k, sum(v), max(v) FROM HOP(t, ts, '2 seconds', '6 seconds') GROUP BY ALL",
    "sessions": "SELECT window_end, k, count(*) FROM SESSION(t PARTITION BY k, ts, '1 second') GROUP BY ALL",
    "joins": """SELECT a.ts, a.k, a.v + b.v AS v FROM t a JOIN t b
        ON a.k = b.k AND b.ts BETWEEN a.ts - INTERVAL 1 SECOND AND a.ts""",
    "updates": "SELECT n % 7 AS r, count(*), max(n) FROM (SELECT count(*) AS n FROM t GROUP BY v) GROUP BY r",
}
OUTPUT_PATHS = ["o.csv", "o/", "o.jsonl.gz", "o.jsonl"]
TOTAL_KILL_COUNT = int(os.environ.get("FEDOPT_TEST_KILLS", "0"))
ALL_CASES = list(itertools.product(QUERIES, ["spe", "db"], ["rate_limited", "tailed", "kafka"]))
CASES = ALL_CASES if TOTAL_KILL_COUNT else ALL_CASES[::7]
KILLS_PER_CASE = math.ceil(TOTAL_KILL_COUNT / len(CASES)) if TOTAL_KILL_COUNT else 2
ROWS_PER_RUN = 1_500
SECONDS_PER_RUN = 0.3
TIMEOUT_SECONDS = 120
# Checkpoints are so frequent that most kills interrupt a checkpoint or a commit.
MAIN_SCRIPT = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job would ignore SIGINT.
from fedopt.cli import main
from fedopt.runtime import checkpoint_coordinator
checkpoint_coordinator.MIN_INTERVAL_SECONDS = 0.02
checkpoint_coordinator.MAX_TIME_FRACTION = 1
main()
"""
RUN_COMMAND = [sys.executable, "-c", MAIN_SCRIPT, "run"]


def generate_json_lines(random, row_count):
    """Return `row_count` lines with 50 rows per second of event time, up to 0.3 seconds out of order."""
    seconds = np.arange(row_count) / 50 + random.random(row_count) * 0.3
    keys = random.integers(30, size=row_count)
    values = random.integers(200, size=row_count)
    rows = zip(keys, seconds, values, strict=True)
    rows_text = " ".join(f"k{key}@{second:.3f}={value}" for key, second, value in rows)
    return to_json_lines(rows_text).splitlines(keepends=True)


class InputFeeder:
    """Appends `lines` in portions to the input of `source_type`, which is a Kafka topic or a file."""

    def __init__(self, source_type, lines):
        self.row_count = len(lines)
        self.is_bounded = source_type == "rate_limited"
        self._pending_lines = lines
        self._path = Path("t.jsonl").absolute()
        self._cluster = MockKafkaCluster() if source_type == "kafka" else None

    def declare_table(self):
        if self._cluster:
            declaration = self._cluster.declare_table()
        else:
            declaration = declare_table(path=self._path, follow=not self.is_bounded)
        return declaration.replace("AS ts)", "AS ts - INTERVAL 200 MILLISECONDS)")

    def append_rows(self, max_row_count):
        lines = self._pending_lines[:max_row_count]
        self._pending_lines = self._pending_lines[max_row_count:]
        if self._cluster:
            for partition in range(PARTITION_COUNT):
                self._cluster.send_values(lines[partition::PARTITION_COUNT], partition)
        else:
            with self._path.open("a") as file:
                file.writelines(lines)

    def append_remaining_rows(self):
        self.append_rows(len(self._pending_lines))


@contextlib.contextmanager
def start_process(command, directory):
    """Yield a process that runs `command` in `directory`. Kill it on exit."""
    directory.mkdir(exist_ok=True)
    with subprocess.Popen(command, cwd=directory) as process:
        try:
            yield process
        finally:
            process.kill()


def count_checkpointed_rows(directory):
    """Return how many input rows the checkpoint of the run in `directory` covers."""
    checkpoint = CheckpointStorage(directory / "state").load((), with_operators=False)
    if not checkpoint or not checkpoint.source_histories:
        return 0
    return checkpoint.source_histories["scan_1"][-1]["rows"]


def run_and_kill(command, directory, feeder, delay_seconds):
    """Run `command`, and kill it `delay_seconds` after its checkpoint has advanced."""
    initial_row_count = count_checkpointed_rows(directory)
    if feeder.is_bounded:
        command = [*command, f"--rate=t={ROWS_PER_RUN / SECONDS_PER_RUN}"]
    with start_process(command, directory) as process:
        feeder.append_rows(20)
        wait_until(
            lambda: count_checkpointed_rows(directory) > initial_row_count or process.poll(), TIMEOUT_SECONDS
        )
        deadline = time.monotonic() + delay_seconds
        while time.monotonic() < deadline:
            feeder.append_rows(40)
            time.sleep(0.01)  # Rows arrive in real time, so that the kill can interrupt any phase.
    assert process.returncode == -signal.SIGKILL


def run_to_end(command, directory, feeder):
    """Run `command` until it has committed all rows of `feeder`."""
    with start_process(command, directory) as process:
        if not feeder.is_bounded:
            wait_until(
                lambda: count_checkpointed_rows(directory) == feeder.row_count or process.poll(),
                TIMEOUT_SECONDS,
            )
            process.terminate()
        expected_exit_code = 0 if feeder.is_bounded else 128 + signal.SIGTERM
        assert process.wait(TIMEOUT_SECONDS) == expected_exit_code


def read_outputs(directory, output_path):
    """Return the sorted rows of `output_path`, consolidated if it is a changelog, and those of table `o`."""
    file_pattern = f"{output_path}*.parquet" if output_path.endswith("/") else output_path
    with duckdb.connect(directory / "o.duckdb") as connection:
        file_rows = connection.sql(f"FROM '{directory}/{file_pattern}'")
        if "_diff" in file_rows.columns:
            sql = "SELECT * EXCLUDE _diff, sum(_diff) AS weight FROM changes GROUP BY ALL HAVING weight <> 0"
            file_rows = file_rows.query("changes", sql)
        return sorted(file_rows.fetchall()), sorted(connection.table("o").fetchall())


@pytest.mark.parametrize(("query_name", "placement", "source_type"), CASES)
def test_output_is_exactly_once_across_kills(query_name, placement, source_type):
    case_index = CASES.index((query_name, placement, source_type))
    random = np.random.default_rng(case_index)
    feeder = InputFeeder(source_type, generate_json_lines(random, ROWS_PER_RUN * KILLS_PER_CASE))
    output_path = OUTPUT_PATHS[case_index % len(OUTPUT_PATHS)]
    command = [
        *RUN_COMMAND,
        f"{feeder.declare_table()} INSERT INTO o {QUERIES[query_name]}",
        "--database=o.duckdb",
        f"--output={output_path}",
        "--checkpoint=state",
        f"--placement={placement}",
        "--latency=0.02",
    ]
    if query_name == "updates":
        command.append("--changes")

    killed_directory = Path("killed")
    feeder.append_rows(feeder.row_count if feeder.is_bounded else 100)
    for _ in range(KILLS_PER_CASE):
        run_and_kill(command, killed_directory, feeder, random.random() * SECONDS_PER_RUN)
    feeder.append_remaining_rows()
    run_to_end(command, killed_directory, feeder)
    actual = read_outputs(killed_directory, output_path)
    assert all(actual)

    reference_directory = Path("uninterrupted")
    run_to_end(command, reference_directory, feeder)
    assert actual == read_outputs(reference_directory, output_path)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_end_of_stdin_after_a_signal_closes_no_window(signal_number):
    command = [*RUN_COMMAND, declare_table() + TUMBLING_SUMS_SQL, "--input=t=-", "--checkpoint=state"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        print(to_json_lines("a@1=1 a@11=2"), file=process.stdin, flush=True)
        assert process.stdout.readline() + process.stdout.readline() == "until,k,v\n10,a,1\n"
        process.send_signal(signal_number)
        remaining_output, _ = process.communicate()
        assert (remaining_output, process.returncode) == ("", 128 + signal_number)
    resumed = subprocess.run(
        command, input=to_json_lines("a@12=4"), capture_output=True, text=True, check=True
    )
    assert resumed.stdout == "until,k,v\n20,a,6\n"
