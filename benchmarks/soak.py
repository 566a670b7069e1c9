"""Measures the resident memory of a long unbounded run whose keys never recur.

Four stateful operators run with checkpoints at 50,000 rows/s. The argument is the duration in minutes.
Requires Linux.
"""

import itertools
import sys
import tempfile
import threading
import time
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from harness import print_header, print_row, read_memory_megabytes

import fedopt

ROWS_PER_SECOND = 50_000
ROWS_PER_BATCH = 1_000
ROWS_PER_KEY = 3
REPORT_INTERVAL_MINUTES = 2
SQL = """
CREATE TABLE t (WATERMARK FOR ts AS ts - INTERVAL 1 SECOND);
SELECT window_end, k, sum(v) AS v FROM HOP(t, ts, '5 seconds', '20 seconds') GROUP BY ALL
UNION ALL SELECT window_end, k, count(*) FROM SESSION(t PARTITION BY k, ts, '5 seconds') GROUP BY ALL
UNION ALL SELECT window_end, k, median(v) FROM TUMBLE(t, ts, '10 seconds') GROUP BY ALL
UNION ALL SELECT a.ts, k, a.v - b.v FROM t a JOIN t b USING (k)
  WHERE b.ts BETWEEN a.ts - INTERVAL 5 SECONDS AND a.ts
"""


def generate_batches() -> Iterator[pa.RecordBatch]:
    """Yield batches without end, rate-limited to ROWS_PER_SECOND."""
    start_time = time.monotonic()
    for start_row in itertools.count(0, ROWS_PER_BATCH):
        time.sleep(max(start_time + start_row / ROWS_PER_SECOND - time.monotonic(), 0))
        row_numbers = np.arange(start_row, start_row + ROWS_PER_BATCH)
        timestamps = pa.array(row_numbers * (10**6 // ROWS_PER_SECOND), pa.timestamp("us"))
        keys = pa.array(row_numbers // ROWS_PER_KEY).cast(pa.string())
        yield pa.record_batch({"ts": timestamps, "k": keys, "v": row_numbers / 8})


def sample_peak_megabytes(seconds: int) -> float:
    """Sample the resident memory once a second for `seconds`, and return the maximum."""
    peak_megabytes = 0.0
    for _ in range(seconds):
        time.sleep(1)
        peak_megabytes = max(peak_megabytes, read_memory_megabytes("VmRSS"))
    return peak_megabytes


def main() -> None:
    duration_minutes = int(sys.argv[1]) if len(sys.argv) > 1 else 20
    plan = fedopt.optimize(SQL, {"t": generate_batches()}, rates={"t": ROWS_PER_SECOND})
    with tempfile.TemporaryDirectory() as checkpoint_directory:
        result = plan.execute(checkpoint=checkpoint_directory)
        thread = threading.Thread(target=result.run)
        thread.start()
        print_header("Minute", "Keys so far", "Peak resident MB in the interval")
        for minute in range(REPORT_INTERVAL_MINUTES, duration_minutes + 1, REPORT_INTERVAL_MINUTES):
            peak_megabytes = sample_peak_megabytes(60 * REPORT_INTERVAL_MINUTES)
            print_row(minute, f"{result.stats.input_rows // ROWS_PER_KEY:,}", f"{peak_megabytes:.0f}")
        result.stop()
        thread.join()


if __name__ == "__main__":
    main()
