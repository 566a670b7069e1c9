"""Materializes changelogs, whose `_diff` column holds each row's weight, and generates them."""

from collections import Counter

import numpy as np
import pyarrow as pa

from support.oracle import to_comparable


def iter_accumulated_rows(batches):
    """Yield the materialized table after each of `batches`, in the form of `oracle.to_sorted_rows`.

    Assert that each retraction matches an earlier row exactly, and that no batch adds and retracts one row.
    """
    row_counts = Counter()
    comparable_rows = {}
    for batch in batches:
        assert batch.schema.names[-1] == "_diff"
        batch_weights = {}
        for *values, weight in zip(*(column.to_pylist() for column in batch.columns), strict=True):
            row = repr(values)
            comparable_rows[row] = tuple(map(to_comparable, values))
            row_counts[row] += weight
            assert weight in (1, -1)
            assert row_counts[row] >= 0, f"Row {row} was retracted more often than it was added."
            assert batch_weights.setdefault(row, weight) == weight, f"One batch adds and retracts row {row}."
        yield sorted(comparable_rows[row] for row in row_counts.elements())


def accumulate_changes(batches):
    """Return the materialized table after the last of `batches`, as `iter_accumulated_rows` yields it."""
    snapshots = list(iter_accumulated_rows(batches))
    return snapshots[-1] if snapshots else []


def sum_changes(batches):
    """Return the materialized rows as tuples of Python values, sorted by `repr`. `_diff` defaults to 1."""
    row_counts = Counter()
    for batch in batches:
        for row in batch.to_pylist():
            weight = row.pop("_diff", 1)
            row_counts[tuple(row.values())] += weight
            assert row_counts[tuple(row.values())] >= 0
    return sorted(row_counts.elements(), key=repr)


def add_retractions(random, table, retraction_probability):
    """Return a changelog that adds each row of `table`, a tenth of them twice, and retracts some of them.

    Each entry retracts an earlier row with `retraction_probability`.
    """
    live_indices = []
    row_indices = []
    weights = []
    for row_index in range(table.num_rows):
        while live_indices and random.random() < retraction_probability:
            row_indices.append(live_indices.pop(random.integers(len(live_indices))))
            weights.append(-1)
        copy_count = 2 if random.random() < 0.1 else 1
        live_indices += [row_index] * copy_count
        row_indices += [row_index] * copy_count
        weights += [1] * copy_count
    return table.take(pa.array(row_indices, pa.int64())).append_column("_diff", pa.array(weights, pa.int8()))


def materialize_changelog(changelog):
    """Return the table that `changelog` sums to. Rows with the same `id` must be equal."""
    if "_diff" not in changelog.column_names:
        return changelog
    ids = changelog["id"].to_numpy()
    distinct_ids, first_indices = np.unique(ids, return_index=True)
    row_counts = np.bincount(ids, changelog["_diff"].to_numpy()).astype(int)[distinct_ids]
    return changelog.drop_columns("_diff").take(np.repeat(first_indices, row_counts))
