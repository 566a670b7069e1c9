"""Control characters in data and names are escaped in all output that a terminal may display."""

import contextlib
import json
import os
import pty
import subprocess
import sys

import pyarrow as pa
import pytest
from rich.console import Console

import fedopt
from fedopt.cli.live_table import MaterializedTable
from fedopt.cli.status_format import build_status_tables, format_status_line
from fedopt.runtime.metrics.status import InputStatus, OperatorStatus, Status

CONTROL_CHARACTERS = "\x1b\x07\x9b\u202e\u2066"
PAYLOAD = f"a{CONTROL_CHARACTERS}[/b]"


def assert_escaped(text):
    assert not set(text) & set(CONTROL_CHARACTERS), repr(text)
    assert "\\u202e" in text


def run_on_terminal(*arguments):
    reader, terminal = pty.openpty()
    chunks = []
    with subprocess.Popen(
        [sys.executable, "-m", "fedopt", *arguments], stdout=terminal, stderr=subprocess.DEVNULL
    ):
        os.close(terminal)
        with contextlib.suppress(OSError):  # Linux reports the end of a terminal's output as EIO.
            while chunk := os.read(reader, 65_536):
                chunks.append(chunk)
    os.close(reader)
    return b"".join(chunks).decode()


@pytest.mark.parametrize("result_format", ["table", "csv", "jsonl"])
def test_results_on_a_terminal_are_escaped(result_format):
    output = run_on_terminal("run", f"SELECT '{PAYLOAD}' AS \"{PAYLOAD}\"", "--format", result_format)
    assert_escaped(output)
    if result_format == "jsonl":
        assert json.loads(output) == {PAYLOAD: PAYLOAD}


def test_results_in_a_file_keep_their_characters(working_directory):
    fedopt.optimize(f"SELECT '{PAYLOAD}' AS v").execute(sink="out.csv").run()
    assert PAYLOAD in (working_directory / "out.csv").read_text()


@pytest.mark.parametrize("sql", ["SELECT missing FROM t", "SELECT v::INT FROM t", f"FROM '{PAYLOAD}.csv'"])
def test_error_messages_are_escaped(sql):
    with pytest.raises(fedopt.Error) as caught:
        fedopt.optimize(sql, {"t": [{PAYLOAD: 1, "v": PAYLOAD}]}).execute().run()
    assert_escaped(str(caught.value))


def test_warnings_are_escaped(caplog):
    runtime = fedopt.Runtime()
    runtime.add("SELECT 1", sink=lambda _: 1 / 0, name=PAYLOAD)
    runtime.run()
    assert_escaped(caplog.text)


def test_explain_output_is_escaped():
    plan = fedopt.optimize(f"FROM t WHERE \"{PAYLOAD}\" <> '{PAYLOAD}'", {"t": [{PAYLOAD: "x"}]})
    for text in (str(plan), plan.to_json(), plan.to_html()):
        assert_escaped(text)
    assert json.loads(plan.to_json())["operators"]


def test_progress_display_and_redrawn_table_are_escaped():
    inputs = {PAYLOAD: InputStatus(1, 1, 0, None, 0, 0, (0,))}
    status = Status(inputs, {PAYLOAD: OperatorStatus(1, 0, 0)}, 0, None)
    console = Console(color_system=None, width=200)
    with console.capture() as capture:
        console.print(build_status_tables(status))
    changes = pa.record_batch({PAYLOAD: [PAYLOAD], "_diff": [1]})
    table = MaterializedTable(changes.schema, [])
    table.add_changes(changes)
    for text in (format_status_line(status), capture.get(), table.to_text()):
        assert_escaped(text)
