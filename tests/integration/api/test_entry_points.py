"""Edge cases of starting the command and importing the package: closed streams, SIGINT and `dir()`."""

import subprocess
import sys

import pandas as pd
import pytest

import fedopt

pytestmark = pytest.mark.usefixtures("working_directory")

INTERRUPTED_IMPORT_PROGRAM = """
import signal, sys
from fedopt.cli import main

class InterruptingFinder:
    def find_spec(self, name, *_):
        if name == {module!r}:
            try:
                signal.raise_signal(signal.SIGINT)
            except BaseException as error:
                raise ImportError("initialization failed") from error

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, InterruptingFinder())
main()
"""


def run_command(*arguments, redirection="", program=("-m", "fedopt")):
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", sys.executable, *program, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_closed_streams_do_not_fail_a_run_that_writes_a_file(working_directory):
    process = run_command("run", "SELECT 1 AS n", "--output", "out.csv", redirection="<&- >&- 2>&-")
    assert (process.returncode, (working_directory / "out.csv").read_text()) == (0, "n\n1\n")


@pytest.mark.parametrize(
    ("arguments", "redirection", "message"),
    [
        (["run", "SELECT 1"], ">&-", "Cannot write to standard output"),
        (["explain", "SELECT 1"], ">&-", "Cannot write to standard output"),
        (["run", "-"], "<&-", "Cannot read standard input"),
    ],
)
def test_using_a_closed_stream_is_an_error(arguments, redirection, message):
    process = run_command(*arguments, redirection=redirection)
    assert (process.returncode, process.stderr) == (1, f"fedopt: error: {message}: Bad file descriptor.\n")


def test_sql_may_start_with_a_comment():
    process = run_command("run", "-- A comment.\nSELECT $text AS t", "--param=text=a\nb")
    assert (process.returncode, process.stdout) == (0, '"t"\n"a\nb"\n')


def test_usage_errors_are_sanitized():
    process = run_command("run", "SELECT 1", "\x1b[2J 'sasl.password' = 'example-value'")
    assert process.returncode == 2
    assert "[2J 'sasl.password' = '***'" in process.stderr
    assert "\x1b" not in process.stderr


@pytest.mark.parametrize("module", ["typer", "duckdb"])
def test_sigint_during_an_import_shows_no_traceback(module):
    process = run_command("run", "SELECT 1", program=("-c", INTERRUPTED_IMPORT_PROGRAM.format(module=module)))
    assert (process.returncode, process.stderr) == (130, "")


def test_dir_lists_the_public_names():
    assert {"optimize", "Runtime", "Error"} <= set(dir(fedopt)) == set(fedopt.__all__)


def test_pandas_constructor_error_recommends_from_arrow():
    result = fedopt.optimize("SELECT 1 AS a, 2 AS b").execute()
    with pytest.raises(fedopt.OptionError, match=r"DataFrame\.from_arrow"):
        pd.DataFrame(result)
    assert pd.DataFrame.from_arrow(result).to_dict("list") == {"a": [1], "b": [2]}
