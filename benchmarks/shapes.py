"""Measures how the throughput of a windowed aggregate depends on the distribution and size of its input.

The cases vary key count, skew, NULLs, disorder and batch size. The baseline is DuckDB given all rows at once.
Arguments select cases by name.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from harness import (
    PLACEMENT_HEADERS,
    QueryCase,
    compare_with_duckdb,
    generate_keys,
    print_header,
    print_row,
    select_cases,
)

DURATION_SECONDS = 1_200
MINUTE_END = "make_timestamp((epoch_us(ts) // 60_000_000 + 1) * 60_000_000)"
TUMBLING = QueryCase(
    "SELECT window_end, key, avg(value), max(value) FROM TUMBLE(t, ts, INTERVAL 1 MINUTE) GROUP BY ALL",
    f"SELECT {MINUTE_END}, key, avg(value), max(value) FROM t GROUP BY epoch_us(ts) // 60_000_000, key",
)
MEDIAN = QueryCase(TUMBLING.sql.replace("avg", "median"), TUMBLING.baseline_sql.replace("avg", "median"))
HOPPING = QueryCase(
    "SELECT window_end, key, sum(value) FROM HOP(t, ts, INTERVAL 1 MINUTE, INTERVAL 5 MINUTES) GROUP BY ALL",
    """SELECT make_timestamp((tick + range) * 60_000_000), key, sum(total)
       FROM (SELECT epoch_us(ts) // 60_000_000 + 1 AS tick, key, sum(value) AS total FROM t GROUP BY ALL),
            range(5)
       GROUP BY tick + range, key""",
)
LOOKUP = QueryCase(
    "SELECT window_end, zone, sum(value) FROM TUMBLE(t, ts, INTERVAL 1 MINUTE) JOIN zones"
    " USING (key) GROUP BY ALL",
    f"SELECT {MINUTE_END}, zone, sum(value) FROM t JOIN zones USING (key)"
    " GROUP BY epoch_us(ts) // 60_000_000, zone",
)


@dataclass(frozen=True)
class ShapeCase:
    """A query and the parameters of its input."""

    query: QueryCase = TUMBLING
    row_count: int = 5_000_000
    key_count: int = 1_000
    has_string_keys: bool = False
    is_skewed: bool = False
    null_fraction: float = 0
    max_delay_seconds: float = 0
    rows_per_chunk: int | None = None
    batch_rows: int | None = None
    """The option of `optimize`, or None for its default."""


CASES = {
    "1 key": ShapeCase(key_count=1),
    "1,000 integer keys": ShapeCase(),
    "1,000 string keys": ShapeCase(has_string_keys=True),
    "1 M integer keys": ShapeCase(key_count=1_000_000),
    "1 M string keys": ShapeCase(key_count=1_000_000, has_string_keys=True),
    "1 M string keys, Zipf": ShapeCase(key_count=1_000_000, has_string_keys=True, is_skewed=True),
    "20% NULLs": ShapeCase(null_fraction=0.2),
    "30 s of disorder": ShapeCase(max_delay_seconds=30),
    "No order at all": ShapeCase(max_delay_seconds=12_000),
    "1,000 rows": ShapeCase(row_count=1_000),
    "1 M rows": ShapeCase(row_count=1_000_000),
    "100 M rows": ShapeCase(row_count=100_000_000),
    "100 M rows, 10 M keys": ShapeCase(row_count=100_000_000, key_count=10_000_000),
    "50,000 rows in chunks of 1": ShapeCase(row_count=50_000, rows_per_chunk=1),
    "Chunks of 1,024 rows": ShapeCase(rows_per_chunk=1_024),
    "`batch_rows=1024`": ShapeCase(batch_rows=1_024),
    "`batch_rows=1048576`": ShapeCase(batch_rows=1_048_576),
    "Median": ShapeCase(MEDIAN),
    "Hop, 1 M keys": ShapeCase(HOPPING, key_count=1_000_000),
    "Lookup, 1,000 string keys": ShapeCase(LOOKUP, has_string_keys=True),
    "Lookup, 1 M keys": ShapeCase(LOOKUP, key_count=1_000_000),
}


def generate_inputs(case: ShapeCase) -> dict[str, pa.Table]:
    """Return the stream `t` and the lookup table `zones`."""
    rng = np.random.default_rng(0)
    row_count = case.row_count
    seconds = np.linspace(0, DURATION_SECONDS, row_count) + rng.random(row_count) * case.max_delay_seconds
    keys = generate_keys(case.key_count, as_strings=case.has_string_keys)
    if case.is_skewed:
        key_indices = rng.zipf(1.2, row_count) % case.key_count
    else:
        key_indices = rng.integers(0, case.key_count, row_count)
    columns = {
        "ts": pa.array((seconds * 1e6).astype(np.int64), pa.timestamp("us")),
        "key": keys.take(pa.array(key_indices, mask=rng.random(row_count) < case.null_fraction)),
        "value": pa.array(rng.random(row_count), mask=rng.random(row_count) < case.null_fraction),
    }
    return {
        "t": pa.Table.from_batches(pa.table(columns).to_batches(case.rows_per_chunk)),
        "zones": pa.table({"key": keys, "zone": np.arange(case.key_count) % 50}),
    }


def main() -> None:
    print_header("Shape", "DuckDB, M rows/s", *PLACEMENT_HEADERS)
    for name, case in select_cases(CASES).items():
        inputs = generate_inputs(case)
        run_count = 1 if case.key_count > 1_000_000 else 3
        options = {"batch_rows": case.batch_rows} if case.batch_rows else {}
        cells = compare_with_duckdb(case.query, inputs, case.row_count, run_count=run_count, **options)
        print_row(name, *cells)


if __name__ == "__main__":
    main()
