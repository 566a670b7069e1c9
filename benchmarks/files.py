"""Measures each streaming operator from input files to an output file, against DuckDB's COPY.

The cases cycle through the pairs of input and output format. Both engines infer the column types. A time is
the best of two runs, except that `fedopt run` is one whole process. Arguments select cases by name.
"""

import itertools
import re
import sys
import tempfile
from functools import partial
from pathlib import Path

import duckdb
import pyarrow as pa
from harness import (
    QueryCase,
    check_results,
    format_ratio,
    print_header,
    print_row,
    run_with_peak_memory,
    select_cases,
    time_best_run,
    write_table,
)
from operator_cases import CASES, generate_streams

import fedopt

ROW_COUNT = 2_000_000
FORMATS = ("parquet", "csv", "jsonl")


def run_duckdb(case: QueryCase, input_paths: dict[str, Path], output_path: Path) -> None:
    *settings, query = case.baseline_sql.split(";")
    select = "SELECT * REPLACE (ts::TIMESTAMP AS ts)"  # In JSON, DuckDB infers VARCHAR for these timestamps.
    views = [f"CREATE VIEW {name} AS {select} FROM '{path}'" for name, path in input_paths.items()]
    duckdb.connect().execute(";".join([*settings, *views, f"COPY ({query}) TO '{output_path}'"]))


def run_fedopt(case: QueryCase, input_paths: dict[str, Path], output_path: Path) -> None:
    for path in input_paths.values():
        path.touch()  # A new modification time invalidates the cache of inferred types.
    fedopt.optimize(case.sql, input_paths).execute(sink=output_path).run()


def read_table(path: Path) -> pa.Table:
    return duckdb.sql(f"FROM '{path}'").to_arrow_table()


def measure_case(case: QueryCase, directory: Path, input_format: str, output_format: str) -> list[str]:
    """Return table cells: DuckDB's seconds, the speedup of the Python API, and `fedopt run`'s seconds."""
    table_names = set(re.findall(r"\b[ab]\b", case.sql))
    input_paths = {name: directory / f"{name}.{input_format}" for name in table_names}
    expected_path = directory / f"expected.{output_format}"
    actual_path = directory / f"actual.{output_format}"
    baseline_seconds, _ = time_best_run(partial(run_duckdb, case, input_paths, expected_path), run_count=2)
    api_seconds, _ = time_best_run(partial(run_fedopt, case, input_paths, actual_path), run_count=2)

    script_path = directory / "query.sql"
    script_path.write_text(case.sql)
    input_flags = [f"--input={name}={path}" for name, path in input_paths.items()]
    command = [sys.executable, "-m", "fedopt", "run", script_path, *input_flags, "-o", actual_path]
    command_seconds, _ = time_best_run(partial(run_with_peak_memory, command), run_count=1)

    check_results(read_table(actual_path), read_table(expected_path))
    return [f"{baseline_seconds:.2f}", format_ratio(baseline_seconds / api_seconds), f"{command_seconds:.2f}"]


def main() -> None:
    format_pairs = dict(zip(CASES, itertools.cycle(itertools.product(FORMATS, FORMATS)), strict=False))
    with tempfile.TemporaryDirectory() as directory:
        for name, table in generate_streams(ROW_COUNT, has_string_keys=True).items():
            for file_format in FORMATS:
                write_table(table, Path(directory, f"{name}.{file_format}"))
        print_header("Operator", "From", "To", "DuckDB, s", "Python API", "`fedopt run`, s")
        for name, case in select_cases(CASES).items():
            print_row(name, *format_pairs[name], *measure_case(case, Path(directory), *format_pairs[name]))


if __name__ == "__main__":
    main()
