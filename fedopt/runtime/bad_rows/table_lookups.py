"""Decides whether a join with a table drops a failing row, which then is not a bad row."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from fedopt.common.duckdb_connection import run_query
from fedopt.engines.db.unparser import Unparser
from fedopt.execution.batch import Batch, Integers, from_numpy, to_numpy, to_table
from fedopt.plan.expressions import Column
from fedopt.plan.row_checks import TableLookup
from fedopt.plan.types import BIGINT

type GetTable = Callable[[TableLookup], Batch | None]
"""Returns the rows of the lookup's table with at least its key columns, or None if they are unavailable."""

_INDEX = Column("index", BIGINT)


def find_matched_rows(lookup: TableLookup, batch: Batch, table: Batch) -> Integers:
    """Return the ascending indexes of the rows of `batch` whose keys occur in `table`."""
    unparser = Unparser()
    row_names = unparser.get_column_names([*lookup.row_keys, _INDEX])
    table_names = unparser.get_column_names(lookup.table_keys)
    pairs = zip(lookup.row_keys, lookup.table_keys, strict=True)
    equalities = " AND ".join(f"a.{row_names[left]} = b.{table_names[right]}" for left, right in pairs)
    row_input = unparser.add_input("_rows", row_names)
    table_input = unparser.add_input("_table", table_names)
    matched = unparser.add_cte("matched", f"FROM {row_input} a SEMI JOIN {table_input} b ON {equalities}")
    indexed_rows = batch.project(lookup.row_keys).with_columns(
        {_INDEX: from_numpy(np.arange(batch.length), pa.int64())}
    )
    inputs = {"_rows": to_table([indexed_rows], row_names), "_table": to_table([table], table_names)}
    result = run_query(unparser.finish(matched, [_INDEX], _INDEX), inputs)
    return to_numpy(result.column(0).combine_chunks(), np.int64)
