"""Measures the throughput of incremental queries without windows, at 100,000 keys and at 1 M keys.

Each key has eight rows. A time is the best of two runs, without planning. Arguments select cases by name.
"""

import numpy as np
import pyarrow as pa
from harness import generate_keys, print_header, print_row, select_cases, time_best_run

import fedopt

KEY_COUNTS = (100_000, 1_000_000)
ROWS_PER_KEY = 8
ROWS_PER_BATCH = 16_384
"""This is below both key counts, so that a batch updates about as many groups in both runs."""

COUNTS = "(SELECT key, count(*) AS n FROM a GROUP BY key)"
CASES = {
    "Count and sum": "SELECT key, count(*), sum(value) FROM a GROUP BY key",
    "Count and sum, string keys": "SELECT name, count(*), sum(value) FROM a GROUP BY name",
    "Count distinct": "SELECT key % 100, count(DISTINCT name) FROM a GROUP BY 1",
    "Sum and maximum, with retractions": "SELECT key, sum(value), max(value) FROM changes GROUP BY key",
    "Maximum of sums": "SELECT max(total) FROM (SELECT sum(value) AS total FROM a GROUP BY key)",
    "Top 10 of counts": f"FROM {COUNTS} ORDER BY n DESC, key LIMIT 10",
    "Latest row": "FROM a QUALIFY row_number() OVER (PARTITION BY key ORDER BY position DESC) = 1",
    "Join": "SELECT a.value, keys.name FROM a JOIN keys USING (key)",
    "Left join, with retractions": "SELECT c.value, keys.name FROM changes c LEFT JOIN keys USING (key)",
    "Median, in DuckDB": "SELECT key, median(value) FROM a GROUP BY key",
}


def generate_inputs(key_count: int) -> dict[str, pa.Table]:
    """Return the stream `a`, the table `keys`, and the changelog `changes`.

    Every third row of `changes` retracts an earlier row.
    """
    rng = np.random.default_rng(0)
    row_count = key_count * ROWS_PER_KEY
    names = generate_keys(key_count, as_strings=True)
    keys = rng.integers(0, key_count, row_count)
    positions = np.arange(row_count)
    stream = pa.table(
        {"position": positions, "key": keys, "name": names.take(keys), "value": rng.random(row_count)}
    )
    is_retraction = positions % 3 == 2
    changes = stream.take(np.where(is_retraction, positions // 3, positions - positions // 3))
    return {
        "a": stream,
        "changes": changes.append_column("_diff", pa.array(np.where(is_retraction, -1, 1))),
        "keys": pa.table({"key": np.arange(key_count), "name": names}),
    }


def measure_throughput(sql: str, inputs: dict[str, pa.Table]) -> float:
    """Return the throughput of `sql` in M input rows/s."""
    result = fedopt.optimize(sql, inputs, changes=True, batch_rows=ROWS_PER_BATCH).execute()
    seconds, stats = time_best_run(result.run, run_count=2)
    return stats.input_rows / seconds / 1e6


def main() -> None:
    small_inputs, large_inputs = map(generate_inputs, KEY_COUNTS)
    print_header("Query", "100,000 keys, M rows/s", "1 M keys, M rows/s", "Ratio")
    for name, sql in select_cases(CASES).items():
        small_rate = measure_throughput(sql, small_inputs)
        large_rate = measure_throughput(sql, large_inputs)
        print_row(name, f"{small_rate:.1f}", f"{large_rate:.1f}", f"{large_rate / small_rate:.2f}")


if __name__ == "__main__":
    main()
