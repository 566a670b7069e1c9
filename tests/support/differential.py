"""Differential testing of column names and rows against DuckDB, on bounded and on unbounded input."""

from collections import Counter

import duckdb
import pyarrow as pa

import fedopt

TABLES = {
    "orders": pa.table(
        {
            "id": [1, 2, 3, 4, 5],
            "buyer": ["ann", "bob", "cy", "bob", "Bob"],
            "amount": [10, 20, 5, 40, 7],
            "ts": pa.array([0, 1, 63, 64, 120], pa.timestamp("s")).cast(pa.timestamp("us")),
        }
    ),
    "regions": pa.table(
        {
            "id": [1, 2, 9],
            "label": ["north", "south", "west"],
            "document": ['{"a.b": 1, "a": {"b": 2}}', "{}", None],
        }
    ),
}


def create_live_inputs():
    """Return `TABLES` as iterators of batches, which fedopt treats as unbounded inputs."""
    return {name: iter(table.to_batches(2)) for name, table in TABLES.items()}


def count_rows(table, *, has_diff=False):
    """Return the column names and each row's multiplicity. With `has_diff`, the last column is a weight."""
    counts = Counter()
    for row in zip(*(column.to_pylist() for column in table.columns), strict=True):
        if has_diff:
            counts[repr(row[:-1])] += row[-1]
        else:
            counts[repr(row)] += 1
    names = table.column_names[:-1] if has_diff else table.column_names
    return names, {row: count for row, count in counts.items() if count}


def run_duckdb(sql):
    """Return `count_rows` of DuckDB's result for `sql` over `TABLES`."""
    with duckdb.connect() as connection:
        for name, table in TABLES.items():
            connection.from_arrow(table).create(name)
        return count_rows(connection.sql(sql).to_arrow_table())


def run_fedopt(sql, inputs, **options):
    """Return `count_rows` of fedopt's result for `sql` over `inputs`."""
    result = fedopt.optimize(sql, inputs, batch_rows=2, workers=1, **options).execute()
    return count_rows(pa.Table.from_batches(list(result), result.schema), has_diff=result.gives_changes)


def assert_matches_duckdb(sql):
    """Assert that fedopt returns DuckDB's result over `TABLES`, both bounded and unbounded."""
    expected = run_duckdb(sql)
    assert run_fedopt(sql, TABLES) == expected
    assert run_fedopt(sql, create_live_inputs(), placement="spe") == expected
