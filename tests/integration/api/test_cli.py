"""The commands `fedopt run` and `fedopt explain`, each in a subprocess."""

import json
import os
import re
import select
import signal
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from support.datasets import generate_plug_readings
from support.oracle import QUERIES_DIRECTORY, REPOSITORY_ROOT, assert_tables_equal, run_oracle

pytestmark = pytest.mark.usefixtures("working_directory")
COMMAND = [sys.executable, "-m", "fedopt"]
PIPE_OPTIONS = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
WINDOW_COUNT_SQL = """CREATE TABLE t (s INT, ts AS to_timestamp(s), WATERMARK FOR ts AS ts);
          SELECT count(*) AS n FROM TUMBLE(t, ts, INTERVAL 10 SECONDS) GROUP BY window_end"""


@pytest.fixture(autouse=True)
def importable_package(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY_ROOT))


def run_command(*arguments, stdin=""):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], input=stdin, capture_output=True, text=True, timeout=120
    )


def test_run_writes_a_file_that_matches_the_oracle():
    pq.write_table(generate_plug_readings(), "in.parquet")
    query_path = QUERIES_DIRECTORY / "w5_house_quantiles.sql"
    process = run_command(
        "run", query_path, "--input", "plugs=in.parquet", "--output", "out.parquet", "--workers", 1
    )
    assert (process.returncode, process.stdout, process.stderr) == (0, "", "")
    expected = run_oracle(query_path.read_text(), {"plugs": generate_plug_readings()})
    assert_tables_equal(pq.read_table("out.parquet"), expected)


def test_run_binds_parameters_and_inserts_into_a_database():
    sql = "INSERT INTO out SELECT $n + 1 AS n, $code AS code"
    process = run_command("run", sql, "--param", "n=41", "--param", "code=007", "--database", "my.duckdb")
    assert (process.returncode, process.stdout) == (0, "")
    assert run_command("run", "FROM out", "--database", "my.duckdb").stdout == "n,code\n42,007\n"


def test_memory_limit_error_names_the_operator():
    process = run_command("run", "SELECT count(DISTINCT id) FROM plugs", "--memory-limit", "2MB")
    assert process.returncode == 1
    assert "table_1 failed" in process.stderr
    assert "memory limit" in process.stderr


def test_explain_takes_sql_from_standard_input():
    flags = ["--rate", "t=5e3", "--placement", "aggregate_1=db", "--format", "json"]
    plan = json.loads(run_command("explain", "-", *flags, stdin=WINDOW_COUNT_SQL).stdout)
    assert (plan["rates"], plan["operators"][-1]["engine"]) == ({"t": 5000}, "db")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "absent.sql"], "Cannot read absent.sql"),
        (["run", "FROM t", "--input", "t=absent.csv"], "absent.csv"),
        (["run", "FROM t", "--input", "t"], "NAME=PATH"),
        (["explain", "SELECT 1 FORM t"], "Line 1, column 15"),
    ],
)
def test_error_is_printed_as_a_message_with_exit_code_1(arguments, message):
    process = run_command(*arguments)
    assert (process.returncode, process.stdout) == (1, "")
    assert process.stderr.startswith("fedopt: error: ")
    assert message in process.stderr


def test_failed_run_leaves_the_output_file_unchanged(tmp_path):
    (tmp_path / "in.csv").write_text("s\n" + "".join(f"{second}\n" for second in range(500)))
    (tmp_path / "out.csv").write_text("previous output")
    sql = WINDOW_COUNT_SQL.replace("count(*)", "sum(1 // (499 - s))")
    process = run_command("run", sql, "--input", "t=in.csv", "--output", "out.csv", "--batch-rows", 2)
    assert (process.returncode, (tmp_path / "out.csv").read_text()) == (1, "previous output")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "out.csv"]


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
def test_piped_input_emits_results_incrementally_until_sigint():
    with subprocess.Popen(
        [*COMMAND, "run", WINDOW_COUNT_SQL, "--input", "t=-", "--format", "jsonl"], **PIPE_OPTIONS
    ) as process:
        process.stdin.write("s\n1\n2\n11\n")
        process.stdin.flush()
        assert json.loads(process.stdout.readline()) == {"n": 2}
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
        assert "Traceback" not in process.stderr.read()


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
@pytest.mark.parametrize("relation", ["plugs", "TUMBLE(plugs, ts, INTERVAL 1 DAY)"])
def test_sigint_interrupts_a_duckdb_query(relation):
    sql = f"SELECT max(hash(id, range)) FROM {relation}, range(100_000_000)"
    with subprocess.Popen([*COMMAND, "run", sql], **PIPE_OPTIONS) as process:
        assert "generated" in process.stderr.readline()
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(1.5)  # Lets DuckDB start the query.
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130


def test_changelog_round_trips_through_standard_output():
    sql = "SELECT k, count(*) AS n FROM t GROUP BY k"
    process = run_command("run", sql, "--input", "t=-", "--batch-rows", 2, stdin="k\na\nb\na\n")
    assert process.stdout == "k,n,_diff\na,1,1\nb,1,1\na,1,-1\na,2,1\n"
    Path("changes.csv").write_text(process.stdout)
    assert run_command("run", "FROM 'changes.csv' ORDER BY k").stdout == "k,n\na,2\nb,1\n"


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_updating_result_is_redrawn_on_a_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    reader, terminal = os.openpty()
    sql = "SELECT k, count(*) AS n FROM t GROUP BY k ORDER BY n DESC"

    def read_output_until(pattern):
        output = b""
        while not re.search(pattern, output):
            assert select.select([reader], [], [], 60)[0], output
            output += os.read(reader, 4096)
        return output

    with subprocess.Popen(
        [*COMMAND, "run", sql, "--input", "t=-"], **PIPE_OPTIONS | {"stdout": terminal}
    ) as process:
        print("k\na\nb", file=process.stdin, flush=True)
        read_output_until(rb"a +1\s+b +1")
        print("b", file=process.stdin, flush=True)
        assert b"\x1b[2K" in read_output_until(rb"b +2\s+a +1"), "The previous table must be erased."
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
        assert b"_diff" not in read_output_until(rb"b +2\s+a +1\r\n$")
    os.close(reader)
    os.close(terminal)


STATEMENT_SET_SQL = """CREATE TABLE t (n INT, s VARCHAR) WITH (path = 'in.csv');
CREATE TABLE odd WITH (path = 'odd.csv');
CREATE TABLE other WITH (path = 'other.jsonl');
INSERT INTO odd SELECT n FROM t WHERE n % 2 = 1;
INSERT INTO other SELECT {} AS x FROM t WHERE n > $threshold;
"""


def run_statement_set(expression, *arguments, command="run"):
    """Run `STATEMENT_SET_SQL` with `expression` as the select list of its second INSERT."""
    Path("in.csv").write_text("n,s\n1,4\n2,5\n3,x\n")
    return run_command(command, STATEMENT_SET_SQL.format(expression), "--param", "threshold=2", *arguments)


def test_statement_set_writes_every_output():
    process = run_statement_set("upper(s)", "--policy", "hr")
    assert (process.returncode, process.stdout) == (0, "")
    assert process.stderr == "odd: wrote 2 rows to odd.csv.\nother: wrote 1 rows to other.jsonl.\n"
    assert Path("odd.csv").read_text() == "n\n1\n3\n"
    assert json.loads(Path("other.jsonl").read_text()) == {"x": "X"}


def test_statement_set_is_explained_as_one_plan():
    operators = json.loads(run_statement_set("s", "--format", "json", command="explain").stdout)["operators"]
    assert sum(operator["name"].startswith("scan") for operator in operators) == 1
    assert not Path("odd.csv").exists()


def test_failing_insert_does_not_affect_the_other_insert():
    process = run_statement_set("s::INT")
    assert process.returncode == 1
    assert "other failed" in process.stderr
    assert Path("odd.csv").read_text() == "n\n1\n3\n"
    assert not Path("other.jsonl").exists()


@pytest.mark.parametrize(
    ("expression", "flags", "message"),
    [
        ("missing", [], "Line 5"),
        ("s", ["--policy", "bds"], "There is no policy 'bds'"),
        ("s", ["-o", "all.csv"], "Each INSERT INTO has its own output"),
        ("s FROM t; SELECT 1", [], "each is an INSERT INTO"),
    ],
)
def test_invalid_statement_set_runs_no_insert(expression, flags, message):
    process = run_statement_set(expression, *flags)
    assert (process.returncode, Path("odd.csv").exists()) == (1, False)
    assert message in process.stderr
