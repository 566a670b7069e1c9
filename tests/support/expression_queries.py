"""Evaluates a SQL expression over a table of three rows that has NULLs and a quote."""

import pyarrow as pa

from support.datasets import make_timestamps
from support.oracle import run_query

INPUTS = {"t": pa.table({"ts": make_timestamps([1, 2, 11]), "n": [1, None, 4], "s": ["a", "b'", None]})}


def evaluate_expression(expression, **options):
    """Return the value of `expression` for each row of `t`."""
    table = run_query(f"SELECT {expression} FROM TUMBLE(t, ts, '10s')", INPUTS, **options)
    return table.column(0).to_pylist()
