"""Flag groups, the sections of `--help`, and the format of log lines."""

import re
import subprocess
import sys
from dataclasses import dataclass
from typing import Annotated

import pytest
from typer import Option, Typer
from typer.testing import CliRunner

from fedopt.cli.commands import app
from fedopt.cli.flag_groups import HelpSection, expand_flag_groups


@dataclass(frozen=True)
class ExampleFlags:
    row_count: Annotated[int, Option()] = 1
    is_sorted: Annotated[bool, Option("--sorted")] = False


def test_command_receives_its_flags_as_one_object():
    calls = []
    example_app = Typer()

    @example_app.command()
    @expand_flag_groups
    def record_call(name: str, flags: ExampleFlags):
        calls.append((name, flags))

    assert CliRunner().invoke(example_app, ["t", "--row-count", "7"]).exit_code == 0
    assert calls == [("t", ExampleFlags(row_count=7, is_sorted=False))]


@pytest.mark.parametrize(
    ("flag", "expected_title"),
    [
        ("--input", "Options"),
        ("--checkpoint", HelpSection.CHECKPOINTS),
        ("--workers", HelpSection.TUNING),
        ("--sites", HelpSection.CLUSTER),
        ("--routing", HelpSection.RESEARCH),
    ],
)
def test_help_lists_a_flag_in_its_section(flag, expected_title):
    sections = CliRunner().invoke(app, ["run", "--help"]).output.split("\n\n")
    titles = [section.partition(":\n")[0] for section in sections if f" {flag} " in section]
    assert titles == [expected_title]


def test_help_imports_no_large_library():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "fedopt", "run", "--help"], capture_output=True, text=True
    )
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "typer" in imported_modules
    assert imported_modules.isdisjoint({"duckdb", "pyarrow", "rich.console", "sqlglot"})


def test_log_line_has_a_time_and_a_level(tmp_path):
    script = f"CREATE TABLE t (v INT) WITH (path = '-', format = 'jsonl', rejects = '{tmp_path}/r'); FROM t"
    process = subprocess.run(
        [sys.executable, "-m", "fedopt", "run", script], input='{"v": "x"}\n', capture_output=True, text=True
    )
    assert re.match(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d[+-]\d{4} WARNING fedopt: ", process.stderr)


def test_explain_prints_sql_only_on_request():
    assert "SELECT" not in CliRunner().invoke(app, ["explain", "SELECT 42"]).output
    assert "runs in DuckDB as:" in CliRunner().invoke(app, ["explain", "SELECT 42", "--sql"]).output
