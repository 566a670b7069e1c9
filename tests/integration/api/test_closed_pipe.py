"""The command ends quietly, with the status of SIGPIPE, when the reader of its output closes the pipe."""

import os
import subprocess
import sys

import pytest

ARGUMENTS = {
    "run": ["run", "SELECT * FROM range(100000)"],
    "explain": ["explain", "SELECT 1"],
}


@pytest.mark.parametrize("arguments", ARGUMENTS.values(), ids=ARGUMENTS)
def test_closed_pipe_exits_with_status_141(arguments):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor, "wb") as pipe:
        process = subprocess.run(
            [sys.executable, "-m", "fedopt", *arguments], stdout=pipe, stderr=subprocess.PIPE, timeout=120
        )
    assert (process.returncode, process.stderr) == (141, b"")
