"""Enforces the `NOT NULL` constraints of an input."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedopt.connectors.options import SourceOptions
from fedopt.connectors.source_batch import RowError, SourceBatch, add_row_error
from fedopt.execution.batch import Booleans, find_true_rows
from fedopt.plan.expressions import WEIGHT_COLUMN
from fedopt.plan.table_descriptor import DELETED_COLUMN


def mark_null_violations(
    batches: Iterator[SourceBatch], source_options: SourceOptions
) -> Iterator[SourceBatch]:
    """Add an error to each row that has NULL in a `NOT NULL` column. A tombstone needs only its key."""
    if not source_options.not_null_columns:
        return batches
    return (_add_null_errors(source_batch, source_options) for source_batch in batches)


def _add_null_errors(source_batch: SourceBatch, source_options: SourceOptions) -> SourceBatch:
    """Return `source_batch` with a row error for each NULL in `source_options.not_null_columns`.

    In an upsert input, a tombstone is checked only in its primary-key columns.
    """
    batch = source_batch.batch
    not_null_names = {name.lower() for name in source_options.not_null_columns}
    key_names = {name.lower() for name in source_options.primary_key}
    for name, values in zip(batch.schema.names, batch.columns, strict=True):
        if not values.null_count or name.lower() not in not_null_names:
            continue
        rows = find_true_rows(values.is_null())
        if source_options.is_upsert and name.lower() not in key_names:
            rows = rows[~_find_tombstones(batch)[rows]]
        error = RowError("the value is NULL, but the column is declared NOT NULL", "", name)
        errors = dict(source_batch.errors)
        for row in rows.tolist():
            add_row_error(errors, row, error)
        source_batch = replace(source_batch, errors=errors)
    return source_batch


def _find_tombstones(batch: pa.RecordBatch) -> Booleans:
    """Return a mask of the rows of `batch` whose `DELETED_COLUMN` is true or whose weight is negative."""
    is_tombstone = np.zeros(batch.num_rows, np.bool_)
    for name, values in zip(batch.schema.names, batch.columns, strict=True):
        if name.lower() == DELETED_COLUMN and pa.types.is_boolean(values.type):
            is_tombstone[find_true_rows(values)] = True
        elif name.lower() == WEIGHT_COLUMN.name:
            is_tombstone[find_true_rows(pc.less(values, 0))] = True
    return is_tombstone
