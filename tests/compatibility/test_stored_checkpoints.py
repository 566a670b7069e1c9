"""The checkpoints of every released format version still resume.

Run as a script, this module writes the fixtures of a new format version. Existing ones are never regenerated.
"""

import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from support.changelogs import accumulate_changes
from support.datasets import make_timestamps
from support.oracle import REPOSITORY_ROOT, run_oracle, to_sorted_rows

import fedopt
from fedopt.checkpoints.archive import FORMAT_VERSION

FIXTURE_DIRECTORY = REPOSITORY_ROOT / "tests" / "compatibility" / "checkpoints"
CHECKPOINT_FILE_NAME = "fedopt-checkpoint.zip"
INDICES = np.arange(60)
ROWS = pa.table(
    {
        "ts": make_timestamps(INDICES + INDICES // 7 * 4),
        "k": pa.array([f"k{index * 5 % 3}" for index in INDICES], mask=INDICES % 13 == 0),
        "v": pa.array(INDICES * 11 % 17 / 8, mask=INDICES % 5 == 0),
        "n": INDICES,
    }
)
FIRST_HALF = ROWS[:32]
"""The input that each fixture's run had read."""
SECOND_HALF = ROWS[32:]
DECLARATION = "CREATE TABLE t (WATERMARK FOR ts AS ts - INTERVAL 2 SECONDS);"
COUNTS_SUBQUERY = "(SELECT k, count(*) AS c, sum(v) AS s FROM t GROUP BY k)"
QUERIES = {
    "windows": """SELECT window_end, k, a, b FROM
        (SELECT window_end, k, avg(v) AS a FROM HOP(t, ts, INTERVAL 4 SECONDS, INTERVAL 20 SECONDS)
         GROUP BY ALL)
        JOIN (SELECT window_end, k, max(v) AS b FROM TUMBLE(t, ts, INTERVAL 8 SECONDS) GROUP BY ALL)
        USING (window_end, k)""",
    "sessions": """SELECT window_end, sum(v) AS v FROM SESSION(t, ts, INTERVAL 3 SECONDS) GROUP BY ALL
        UNION ALL SELECT window_end, v FROM SESSION(t PARTITION BY k, ts, INTERVAL 4 SECONDS)""",
    "history": """SELECT a.n, b.n AS m, a.s, a.l FROM
        (SELECT *, sum(v) OVER w AS s, lag(n) OVER w AS l FROM t WINDOW w AS (PARTITION BY k ORDER BY ts)) a
        JOIN t b ON a.k = b.k AND b.ts BETWEEN a.ts - INTERVAL 9 SECONDS AND a.ts""",
    "verbatim": """SELECT window_end, k, count(*) AS n FROM TUMBLE(t, ts, INTERVAL 20 SECONDS)
        GROUP BY window_end, ROLLUP (k)""",
    "updates": f"""SELECT max(c) AS c, sum(s) AS s, count(DISTINCT n) AS d FROM {COUNTS_SUBQUERY}
        JOIN (FROM t QUALIFY row_number() OVER (PARTITION BY k ORDER BY n DESC) <= 2) USING (k)""",
}
MULTI_QUERY_SET = QUERIES | {
    "eddy": "SELECT a.n, c.v FROM t a JOIN t b ON a.k = b.k JOIN t c ON b.n = c.n WHERE a.v + c.v > 2"
}
"""The queries of `together.zip`, which include one with a stateful eddy."""
UPSERT_SQL = """CREATE TABLE t (k VARCHAR PRIMARY KEY, _deleted AS n % 10 = 9) WITH (changelog = 'upsert');
        SELECT k, n FROM t"""


def run_single_query(name, rows, placement="auto", **options):
    """Return the output batches of `QUERIES[name]` over `rows` as an unbounded input."""
    plan = fedopt.optimize(f"{DECLARATION} {QUERIES[name]}", {"t": iter([rows])}, placement=placement)
    return list(plan.execute(**options))


def run_multi_query_set(rows, **options):
    """Return the output batches of each query of `MULTI_QUERY_SET`, by name."""
    runtime = fedopt.Runtime({"t": iter([rows])}, routing="rank", **options)
    batches_by_query = {name: [] for name in MULTI_QUERY_SET}
    for name, sql in MULTI_QUERY_SET.items():
        runtime.add(DECLARATION + sql, sink=batches_by_query[name].append, name=name)
    runtime.run()
    assert not any(query.error for query in runtime.queries)
    return batches_by_query


def run_upsert_query(rows, **options):
    return list(fedopt.optimize(UPSERT_SQL, {"t": iter([rows])}).execute(**options))


def install_fixture(version, name, directory):
    """Replace the checkpoint in `directory` with the fixture `name` of the format `version`."""
    shutil.copy(FIXTURE_DIRECTORY / str(version) / f"{name}.zip", directory / CHECKPOINT_FILE_NAME)


def compute_final_rows(batches):
    """Return the sorted rows of the result, which `batches` hold as a changelog or as appended rows."""
    table = pa.Table.from_batches(batches)
    return accumulate_changes(batches) if "_diff" in table.column_names else to_sorted_rows(table)


@pytest.mark.parametrize("placement", ["spe", "db"])
@pytest.mark.parametrize("name", QUERIES)
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_single_query_resumes(version, name, placement, tmp_path):
    batches = run_single_query(name, FIRST_HALF, checkpoint=tmp_path, keep_open=True)
    install_fixture(version, f"{name}-{placement}", tmp_path)
    batches += run_single_query(name, SECOND_HALF, checkpoint=tmp_path)
    assert ("_diff" in batches[0].schema.names) == (name == "updates")
    assert compute_final_rows(batches) == to_sorted_rows(run_oracle(QUERIES[name], {"t": ROWS}))


@pytest.mark.parametrize("version", range(2, FORMAT_VERSION + 1))
def test_multi_query_set_resumes(version, tmp_path):
    earlier_batches = run_multi_query_set(FIRST_HALF, checkpoint=tmp_path, keep_open=True)
    install_fixture(version, "together", tmp_path)
    for name, batches in run_multi_query_set(SECOND_HALF, checkpoint=tmp_path).items():
        expected = to_sorted_rows(run_oracle(MULTI_QUERY_SET[name], {"t": ROWS}))
        assert compute_final_rows(earlier_batches[name] + batches) == expected


def test_position_that_counts_a_repeated_csv_header_resumes(working_directory):
    """The fixture's position counts 24 numbers and the repeated header, which the reader skips."""
    Path("t.csv").write_text("n,s\n1,a\nn,s\n" + "".join(f"{number},a\n" for number in range(2, 2000)))
    install_fixture(2, "repeated-csv-header", working_directory)
    sql = "CREATE TABLE t (n INT) WITH (path = 't.csv', rejects = 'rejects.jsonl'); SELECT n FROM t"
    table = fedopt.optimize(sql).execute(checkpoint=working_directory).to_arrow_table()
    assert table["n"].to_pylist() == list(range(25, 2000))


@pytest.mark.parametrize("version", range(3, FORMAT_VERSION + 1))
def test_upsert_query_resumes(version, tmp_path):
    batches = run_upsert_query(FIRST_HALF, checkpoint=tmp_path, keep_open=True)
    install_fixture(version, "upserts", tmp_path)
    batches += run_upsert_query(SECOND_HALF, checkpoint=tmp_path)
    oracle_sql = "SELECT k, max(n) AS n FROM t GROUP BY k HAVING max(n) % 10 <> 9"
    assert accumulate_changes(batches) == to_sorted_rows(run_oracle(oracle_sql, {"t": ROWS}))


def write_fixtures():
    """Write the fixtures of `FORMAT_VERSION`. Raises `FileExistsError` if they exist."""
    output_directory = FIXTURE_DIRECTORY / str(FORMAT_VERSION)
    output_directory.mkdir(parents=True)
    runners = {"together": run_multi_query_set, "upserts": run_upsert_query}
    for name in QUERIES:
        for placement in ("spe", "db"):
            runners[f"{name}-{placement}"] = partial(run_single_query, name, placement=placement)
    for fixture_name, run_fixture_query in runners.items():
        with tempfile.TemporaryDirectory() as directory:
            run_fixture_query(FIRST_HALF, checkpoint=directory, keep_open=True)
            shutil.copy(Path(directory, CHECKPOINT_FILE_NAME), output_directory / f"{fixture_name}.zip")


if __name__ == "__main__":
    write_fixtures()
