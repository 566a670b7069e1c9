"""Data generation, timing, result comparison and table output for the benchmark scripts.

This module uses only fedopt's public API, so that a script can also measure an older release.
"""

import math
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import fedopt

BENCHMARK_DIRECTORY = Path(__file__).parent
QUERY_DIRECTORY = BENCHMARK_DIRECTORY.parent / "queries"
NEXMARK_DIRECTORY = QUERY_DIRECTORY / "nexmark"
WORKLOAD_PATHS = {path.name[:2].upper(): path for path in sorted(QUERY_DIRECTORY.glob("w?_*.sql"))}
"""The SQL file of each of the workloads W1 to W5."""
PLACEMENTS = ("auto", "spe", "db")
PLACEMENT_HEADERS = ("Chosen plan", "All in the SPE", "All in DuckDB")

_PEAK_MEMORY_LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10)
"""

type Digest = tuple[float, ...]
"""The row count of a result, followed by a sum of each column."""


class QueryCase(NamedTuple):
    """A streaming query and, where it differs, the equivalent batch query for DuckDB."""

    sql: str
    rewritten_sql: str | None = None

    @property
    def baseline_sql(self) -> str:
        return self.rewritten_sql or self.sql


class Measurement(NamedTuple):
    """The time, peak resident memory and result of one query in one engine."""

    seconds: float
    peak_megabytes: int
    digest: Digest


def generate_smart_plugs(seconds: int) -> pa.Table:
    """Return `seconds` of event time from the smart-plug generator, in one chunk."""
    sql = f"CREATE TABLE plugs WITH (connector = 'smart_plugs', seconds = '{seconds}'); FROM plugs"
    return fedopt.optimize(sql).execute().to_arrow_table().combine_chunks()


def generate_nexmark_events(event_count: int) -> pa.Table:
    sql = f"CREATE TABLE e WITH (connector = 'nexmark', events = '{event_count}'); FROM e"
    return fedopt.optimize(sql).execute().to_arrow_table()


def generate_keys(key_count: int, *, as_strings: bool) -> pa.Array:
    """Return `key_count` distinct keys: the integers from 0, or strings such as "customer-0"."""
    keys = pa.array(np.arange(key_count))
    if as_strings:
        return pc.binary_join_element_wise("customer", keys.cast(pa.string()), "-")
    return keys


def write_table(table: pa.Table, path: Path) -> None:
    """Write `table` with DuckDB's COPY, in the format that the suffix of `path` names."""
    duckdb.from_arrow(table).query("rows", f"COPY rows TO '{path}'")


def select_cases[T](cases: Mapping[str, T]) -> dict[str, T]:
    """Return the `cases` whose names contain a command-line argument, or all if there is no argument."""
    patterns = [argument.lower() for argument in sys.argv[1:]] or [""]
    return {name: case for name, case in cases.items() if any(text in name.lower() for text in patterns)}


def time_best_run[T](function: Callable[[], T], run_count: int = 3) -> tuple[float, T]:
    """Call `function` `run_count` times. Return the minimum wall-clock seconds and the last result."""
    durations = []
    for _ in range(run_count):
        start_time = time.perf_counter()
        result = function()
        durations.append(time.perf_counter() - start_time)
    return min(durations), result


def prepare_duckdb_query(sql: str, inputs: Mapping[str, pa.Table]) -> Callable[[], pa.Table]:
    """Return a function that runs `sql` in DuckDB. It reuses one connection, so connecting is not timed."""
    connection = duckdb.connect()
    for name, table in inputs.items():
        connection.register(name, table)
    return lambda: connection.sql(sql).to_arrow_table()


def prepare_fedopt_query(sql: str, inputs: Mapping[str, object], **options: object) -> Callable[[], pa.Table]:
    """Return a function that runs `sql` in fedopt. It calls `optimize` each time, so planning is timed."""
    return lambda: pa.table(fedopt.optimize(sql, inputs, **options).execute())


def compare_with_duckdb(
    case: QueryCase,
    inputs: Mapping[str, pa.Table],
    row_count: int,
    placements: Sequence[str] = PLACEMENTS,
    run_count: int = 3,
    **options: object,
) -> list[str]:
    """Time `case` in DuckDB and in fedopt under each of `placements`, and exit if the results differ.

    Return table cells: DuckDB's throughput over `row_count` rows in M rows/s, then each placement's speedup.
    """
    baseline_seconds, result = time_best_run(prepare_duckdb_query(case.baseline_sql, inputs), run_count)
    expected_digest = compute_digest(result)
    cells = [format_throughput(row_count, baseline_seconds)]
    for placement in placements:
        run_query = prepare_fedopt_query(case.sql, inputs, placement=placement, **options)
        seconds, result = time_best_run(run_query, run_count)
        check_digests(compute_digest(result), expected_digest)
        cells.append(format_ratio(baseline_seconds / seconds))
    return cells


def run_with_peak_memory(
    command: Sequence[object], environment: Mapping[str, str] = {}
) -> tuple[list[str], int]:
    """Run `command` in this directory. Return its lines of output and its peak resident memory in MB."""
    # A child process inherits its parent's peak, so `command` is started from a small launcher process.
    process = subprocess.run(
        [sys.executable, "-c", _PEAK_MEMORY_LAUNCHER, *map(str, command)],
        capture_output=True,
        text=True,
        cwd=BENCHMARK_DIRECTORY,
        env={**os.environ, **environment},
    )
    if process.returncode:
        raise SystemExit(f"{command[0]} failed:\n{process.stderr}")
    *output_lines, peak_megabytes = filter(None, process.stdout.splitlines())
    return output_lines, int(peak_megabytes)


def read_memory_megabytes(field: str) -> float:
    """Return `field` of /proc/self/status, such as VmRSS, in MB."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) / 1024


def compute_digest(table: pa.Table, *, hashes_strings: bool = True) -> Digest:
    """Return the digest of `table`, net of retractions. A string adds its hash, or else its length."""
    expressions = ["1"]
    for position, field in enumerate(table.schema, 1):
        if field.name == "_diff":
            continue
        column = f"#{position}"
        if pa.types.is_string(field.type):
            expressions.append(f"hash({column}) % 1000" if hashes_strings else f"strlen({column})")
        elif pa.types.is_temporal(field.type):
            expressions.append(f"epoch_ms({column}::TIMESTAMP) % 3_600_000 / 1000")
        else:
            expressions.append(column)
    weight = "_diff" if "_diff" in table.column_names else "1"
    sums = ", ".join(f"coalesce(sum({weight} * ({expression})::DOUBLE), 0)" for expression in expressions)
    return duckdb.from_arrow(table).aggregate(sums).fetchall()[0]


def are_digests_equal(actual: Digest, expected: Digest) -> bool:
    """Return whether the row counts are equal and the column sums are within a relative 1e-7."""
    if actual[0] != expected[0]:
        return False
    return all(math.isclose(left, right, rel_tol=1e-7) for left, right in zip(actual, expected, strict=True))


def check_digests(actual: Digest, expected: Digest) -> None:
    if not are_digests_equal(actual, expected):
        raise SystemExit(f"The result's digest is {actual}, but {expected} was expected.")


def check_results(actual: pa.Table, expected: pa.Table) -> None:
    check_digests(compute_digest(actual), compute_digest(expected))


def format_throughput(row_count: float, seconds: float) -> str:
    """Return the throughput in M rows/s."""
    return f"{row_count / seconds / 1e6:.1f}"


def format_ratio(ratio: float) -> str:
    return f"{ratio:.2f}×"


def print_header(*column_names: str) -> None:
    """Print the header of a Markdown table."""
    print_row(*column_names)
    print("|---" * len(column_names) + "|")


def print_row(*cells: object) -> None:
    """Print one row of a Markdown table."""
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
