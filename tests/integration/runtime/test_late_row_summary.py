"""An unbounded run that is closed or interrupted logs one summary of its late rows."""

import queue
import signal
import subprocess
import sys

import pytest
from support.live_runs import TIMEOUT_SECONDS, declare_table, parse_rows, to_json_lines

import fedopt

SQL = declare_table() + "SELECT window_start, sum(v) FROM TUMBLE(t, ts, INTERVAL 1 MINUTE) GROUP BY ALL"
ROWS_TEXT = "a@2665727=1 a@0=1 a@2665900=1"
EXPECTED_SUMMARY = "t: 1 of 3 rows were late and left out. A delay of 30 d 20 h 29 min would have kept them."
READ_FIRST_BATCH_SCRIPT = """
import sys, time, fedopt
batches = iter(fedopt.optimize(sys.argv[1], {"t": "-"}).execute())
next(batches)
print()
"""


def test_closing_the_iterator_logs_the_summary(caplog):
    input_queue = queue.Queue()
    for row in parse_rows(ROWS_TEXT):
        input_queue.put(row)
    batches = iter(fedopt.optimize(SQL, {"t": iter(input_queue.get, None)}).execute())
    next(batches)
    batches.close()
    input_queue.put(None)
    assert caplog.messages[-1] == EXPECTED_SUMMARY


@pytest.mark.parametrize(
    "arguments",
    [
        ["-m", "fedopt", "run", "--input", "t=-", "--format", "jsonl"],
        ["-uc", READ_FIRST_BATCH_SCRIPT + "next(batches)"],
        ["-uc", READ_FIRST_BATCH_SCRIPT + "time.sleep(60)"],
    ],
    ids=["command_line", "inside_iterator", "outside_iterator"],
)
def test_sigint_logs_the_summary_once(arguments):
    with subprocess.Popen(
        [sys.executable, *arguments, SQL],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # Background jobs ignore SIGINT.
    ) as process:
        process.stdin.write(to_json_lines(ROWS_TEXT))
        process.stdin.flush()
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        process.wait(TIMEOUT_SECONDS)
        assert process.stderr.read().count(EXPECTED_SUMMARY) == 1
