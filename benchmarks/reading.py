"""Measures `fedopt run` as a whole process: its read throughput and its start-up time.

`formats` compares a windowed count on each file format with the fastest read by Arrow, Polars or DuckDB.
`starts` times short processes, with a warm and with an empty cache of compiled kernels.
"""

import argparse
import compileall
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet
from harness import (
    WORKLOAD_PATHS,
    format_ratio,
    format_throughput,
    generate_smart_plugs,
    print_header,
    print_row,
    time_best_run,
    write_table,
)

import fedopt

COLUMNS = "id BIGINT, ts TIMESTAMP, value DOUBLE, property INT, plug_id INT, household_id INT, house_id INT"
QUERY = """SELECT window_end, count(id), count(value), count(property), count(plug_id), count(household_id),
    count(house_id) FROM TUMBLE(plugs, ts, INTERVAL 1 MINUTE) GROUP BY ALL"""


class FormatCase(NamedTuple):
    input_seconds: int
    read_with_arrow: Callable[[Path], object]
    read_with_polars: Callable[[Path], object]


FORMAT_CASES = {
    "parquet": FormatCase(12_000, pyarrow.parquet.read_table, pl.read_parquet),
    "csv": FormatCase(2_400, pyarrow.csv.read_csv, partial(pl.read_csv, try_parse_dates=True)),
    "jsonl": FormatCase(1_200, pyarrow.json.read_json, pl.read_ndjson),
}


def time_python(*arguments: object, run_count: int = 3, **environment: str) -> float:
    """Return the best wall-clock seconds of a Python process with `arguments`."""
    command = [sys.executable, *map(str, arguments)]
    run_process = partial(
        subprocess.run, command, check=True, capture_output=True, env=os.environ | environment
    )
    seconds, _ = time_best_run(run_process, run_count)
    return seconds


def time_query(sql: str, input_path: Path, *flags: str, run_count: int = 3, **environment: str) -> float:
    """Return the best wall-clock seconds of `fedopt run` on `sql`, with `input_path` as the table `plugs`."""
    script_path = input_path.with_suffix(".sql")
    script_path.write_text(sql)
    arguments = ["-m", "fedopt", "run", script_path, f"--input=plugs={input_path}", *flags]
    return time_python(*arguments, run_count=run_count, **environment)


def write_readings(input_seconds: int, path: Path) -> Path:
    write_table(generate_smart_plugs(input_seconds), path)
    return path


def read_with_duckdb(path: Path) -> pa.Table:
    return duckdb.sql(f"FROM '{path}'").to_arrow_table()


def find_fastest_library(case: FormatCase, path: Path) -> tuple[str, float]:
    """Return the name of the library that reads `path` fastest, and its seconds."""
    readers = {"Arrow": case.read_with_arrow, "Polars": case.read_with_polars, "DuckDB": read_with_duckdb}
    durations = {name: time_best_run(partial(read_file, path))[0] for name, read_file in readers.items()}
    library = min(durations, key=durations.get)
    return library, durations[library]


def report_formats(directory: Path) -> None:
    print_header("Format", "M rows", "Fastest library", "Its M rows/s", "fedopt", "With declared types")
    for file_format, case in FORMAT_CASES.items():
        large_path = write_readings(case.input_seconds, directory / f"large.{file_format}")
        small_path = write_readings(1, directory / f"small.{file_format}")
        row_count = generate_smart_plugs(1).num_rows * case.input_seconds
        library, baseline_seconds = find_fastest_library(case, large_path)
        # Placement in the SPE makes the small run load the kernels, as the large run does.
        startup_seconds = time_query(QUERY, small_path, "--placement=spe")
        cells = [f"{row_count / 1e6:.1f}", library, format_throughput(row_count, baseline_seconds)]
        for sql in (QUERY, f"CREATE TABLE plugs ({COLUMNS}); {QUERY}"):
            cells.append(format_ratio(baseline_seconds / (time_query(sql, large_path) - startup_seconds)))
        print_row(file_format, *cells)


def report_startup(directory: Path) -> None:
    compileall.compile_dir(Path(fedopt.__file__).parent, quiet=1)  # pip compiles bytecode on installation.
    input_paths = {
        "W2 on 4,250 rows of CSV": write_readings(1, directory / "small.csv"),
        "W2 on 10.2 M rows of Parquet": write_readings(2_400, directory / "large.parquet"),
    }
    sql = WORKLOAD_PATHS["W2"].read_text()
    print_header("Process", "Seconds", "With an empty kernel cache")
    print_row("`import fedopt`", f"{time_python('-c', 'import fedopt'):.2f}", "")
    print_row("`fedopt --help`", f"{time_python('-m', 'fedopt', '--help'):.2f}", "")
    for name, path in input_paths.items():
        cold_seconds = time_query(sql, path, run_count=1, NUMBA_CACHE_DIR=tempfile.mkdtemp(dir=directory))
        print_row(name, f"{time_query(sql, path):.2f}", f"{cold_seconds:.2f}")


def main() -> None:
    experiments = {"formats": report_formats, "starts": report_startup}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=list(experiments))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        experiments[arguments.experiment](Path(directory))


if __name__ == "__main__":
    main()
