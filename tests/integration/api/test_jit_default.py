"""By default, a process does not load numba for a query that runs in less time than that takes."""

import subprocess
import sys

PROGRAM = """
import sys
import numpy as np
import pyarrow as pa
import fedopt

row_numbers = np.arange(800_000)
table = pa.table({"ts": pa.array(row_numbers * 10_000, pa.timestamp("us")), "k": row_numbers % 100})
sql = "SELECT window_end, k, count(*) FROM TUMBLE(t, ts, INTERVAL 1 MINUTE) GROUP BY ALL"
fedopt.optimize(sql, {"t": table}, workers=2).execute().run()
print("numba" in sys.modules)
"""


def test_small_query_in_a_new_process_does_not_load_numba():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], text=True, timeout=120) == "False\n"
