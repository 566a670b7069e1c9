"""Measures the peak resident memory of `fedopt run` on ordered Parquet files, and on ten times the rows.

The queries are W1 to W5 and the cases of `operator_cases`. Requires Linux.
"""

import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from harness import WORKLOAD_PATHS, print_header, print_row, run_with_peak_memory
from operator_cases import CASES, generate_streams

from fedopt.connectors.registry import open_source

SCALE_FACTORS = (1, 10)
PLUG_SECONDS = 2_400
STREAM_ROW_COUNT = 4_000_000


def write_smart_plugs(directory: Path, scale_factor: int) -> None:
    options = {"connector": "smart_plugs", "seconds": str(PLUG_SECONDS * scale_factor)}
    source = open_source("plugs", None, pa.schema([]), options)
    with pq.ParquetWriter(directory / "plugs.parquet", source.schema) as writer:
        for batch in source.read_batches(source.schema.names, 1 << 20):
            writer.write(batch)


def write_streams(directory: Path, scale_factor: int) -> None:
    """Write each stream as a subdirectory of `scale_factor` consecutive files."""
    for index in range(scale_factor):
        for name, table in generate_streams(STREAM_ROW_COUNT, start_row=index * STREAM_ROW_COUNT).items():
            (directory / name).mkdir(exist_ok=True)
            pq.write_table(table, directory / name / f"{index}.parquet", row_group_size=1 << 17)


def measure_peak_megabytes(sql: str, relative_paths: Mapping[str, str], directory: Path) -> int:
    """Return the peak memory of `sql` on the tables at `relative_paths` in `directory`."""
    script_path = directory / "query.sql"
    script_path.write_text(sql)
    input_flags = [f"--input={name}={directory / path}" for name, path in relative_paths.items()]
    output_flags = ["--format", "parquet", "--output", os.devnull]
    command = [sys.executable, "-m", "fedopt", "run", script_path, *output_flags, *input_flags]
    _, peak_megabytes = run_with_peak_memory(command)
    return peak_megabytes


def report_growth(
    name: str, sql: str, relative_paths: Mapping[str, str], directories: Sequence[Path]
) -> None:
    base_peak, scaled_peak = (measure_peak_megabytes(sql, relative_paths, path) for path in directories)
    print_row(name, base_peak, scaled_peak, f"{scaled_peak / base_peak - 1:+.0%}")


def main() -> None:
    print_header("Query", "MB", "Ten times the rows, MB", "Growth")
    with tempfile.TemporaryDirectory() as parent_directory:
        directories = [Path(parent_directory, str(scale_factor)) for scale_factor in SCALE_FACTORS]
        for directory, scale_factor in zip(directories, SCALE_FACTORS, strict=True):
            directory.mkdir()
            write_smart_plugs(directory, scale_factor)
            write_streams(directory, scale_factor)
        for name, path in WORKLOAD_PATHS.items():
            report_growth(name, path.read_text(), {"plugs": "plugs.parquet"}, directories)
        for name, case in CASES.items():
            report_growth(name, case.sql, {"a": "a", "b": "b"}, directories)


if __name__ == "__main__":
    main()
