"""Measures how time and memory grow with ten times the keys, and with ten times the window length.

Each measurement is one run on 4 M rows with string keys, in a new process. Arguments select cases by name.
Requires Linux.
"""

import sys
import time
from pathlib import Path

from harness import print_header, print_row, read_memory_megabytes, run_with_peak_memory, select_cases
from operator_cases import generate_streams

import fedopt

ROW_COUNT = 4_000_000
KEY_COUNT = 10_000
WINDOW_SECONDS = 20
GROUP_BY_WINDOW = "SELECT window_end, key, {} FROM {} GROUP BY ALL"
TIME_BOUND = "b.ts BETWEEN a.ts - {length} AND a.ts"
CASES = {
    "Tumble": GROUP_BY_WINDOW.format("avg(value)", "TUMBLE(a, ts, {length})"),
    "Tumble, median": GROUP_BY_WINDOW.format("median(value)", "TUMBLE(a, ts, {length})"),
    "Tumble, distinct": "SELECT count(DISTINCT key) FROM TUMBLE(a, ts, {length}) GROUP BY window_end",
    "Hop": GROUP_BY_WINDOW.format("max(value)", "HOP(a, ts, INTERVAL 5 SECONDS, {length})"),
    "Session": GROUP_BY_WINDOW.format("sum(value)", "SESSION(a PARTITION BY key, ts, {length})"),
    "Top 3": "FROM TUMBLE(a, ts, {length})"
    " QUALIFY row_number() OVER (PARTITION BY window_end, key ORDER BY value) <= 3",
    "RANGE frame": "SELECT max(value) OVER (PARTITION BY key ORDER BY ts RANGE {length} PRECEDING) FROM a",
    "Interval join": f"SELECT a.value, b.value FROM a JOIN b ON a.key = b.key AND {TIME_BOUND}",
    "Interval join, semi": f"SELECT a.value FROM a SEMI JOIN b ON a.key = b.key AND {TIME_BOUND}",
}


def print_measurement(sql: str, row_count: int, key_count: int) -> None:
    """Print the seconds of `sql`, its peak memory beyond the input, and its output row count."""
    inputs = generate_streams(row_count, key_count, has_string_keys=True)
    warmup_inputs = {name: table[:1_000] for name, table in inputs.items()}
    fedopt.optimize(sql, warmup_inputs, placement="spe").execute().run()
    Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM, the peak resident memory.
    initial_megabytes = read_memory_megabytes("VmRSS")
    start_time = time.perf_counter()
    stats = fedopt.optimize(sql, inputs).execute().run()
    seconds = time.perf_counter() - start_time
    megabytes = read_memory_megabytes("VmHWM") - initial_megabytes
    print(f"{seconds:.2f} s, {megabytes:.0f} MB, {stats.output_rows:,}")


def measure_in_subprocess(template: str, key_count: int, window_seconds: int) -> str:
    sql = template.format(length=f"INTERVAL {window_seconds} SECONDS")
    code = f"import growth; growth.print_measurement({sql!r}, {ROW_COUNT}, {key_count})"
    output_lines, _ = run_with_peak_memory([sys.executable, "-c", code])
    return output_lines[0]


def main() -> None:
    print_header("Operator", "10,000 keys, 20 s", "Ten times the keys", "Ten times the length")
    for name, template in select_cases(CASES).items():
        print_row(
            name,
            measure_in_subprocess(template, KEY_COUNT, WINDOW_SECONDS),
            measure_in_subprocess(template, 10 * KEY_COUNT, WINDOW_SECONDS),
            measure_in_subprocess(template, KEY_COUNT, 10 * WINDOW_SECONDS),
        )


if __name__ == "__main__":
    main()
