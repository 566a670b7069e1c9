"""Splits rows by their partition columns, and creates a distinct directory for each partition."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from fedopt.common.atomic_files import replace_atomically, sync_directory
from fedopt.common.duckdb_connection import run_query
from fedopt.connectors.file.partition_names import (
    PARTITION_TYPES_KEY,
    VALUE_FILE_NAME,
    format_directory_name,
    is_truncated,
)
from fedopt.connectors.formats.writers import build_text_sql, open_projection
from fedopt.execution.batch import from_numpy
from fedopt.plan.types import from_field

type _Values = Sequence[str | None]


def split_partitions(root: Path, rows: pa.Table, key_indexes: list[int]) -> Iterator[tuple[Path, pa.Table]]:
    """Create and yield the directory of each partition under `root`, with its `rows` in input order.

    The partition columns, at `key_indexes`, are removed, and their types are stored in the schema metadata.
    """
    expressions = [f"{build_text_sql(index, rows.field(index))} AS k{index}" for index in key_indexes]
    with open_projection(rows.schema, expressions) as evaluate:
        keys = pa.concat_tables(map(evaluate, rows.to_batches()))
    keys = keys.append_column("row_index", from_numpy(np.arange(rows.num_rows), pa.int64()))
    sql = "SELECT list(row_index ORDER BY row_index), * EXCLUDE row_index FROM keys GROUP BY ALL"
    row_indexes, *key_columns = run_query(sql, {"keys": keys}).columns
    directories = [root] * len(row_indexes)
    for index, column in zip(key_indexes, key_columns, strict=True):
        directories = _create_level(directories, rows.column_names[index], column.to_pylist())
    data_indexes = [index for index in range(rows.num_columns) if index not in key_indexes]
    key_types = {rows.field(index).name: from_field(rows.field(index)).name for index in key_indexes}
    data = rows.select(data_indexes).combine_chunks()
    data = data.replace_schema_metadata({PARTITION_TYPES_KEY: json.dumps(key_types)})
    for directory, indexes in zip(directories, row_indexes, strict=True):
        yield directory, data.take(indexes.values)


def _create_level(parents: Sequence[Path], key: str, values: _Values) -> list[Path]:
    """Create and return the directory `key=value` in `parents[i]` for each `values[i]`."""
    values_by_parent: dict[Path, dict[str | None, None]] = {}
    for parent, value in zip(parents, values, strict=True):
        values_by_parent.setdefault(parent, {})[value] = None
    names = {
        parent: _create_siblings(parent, key, list(distinct)) for parent, distinct in values_by_parent.items()
    }
    return [parent / names[parent][value] for parent, value in zip(parents, values, strict=True)]


def _create_siblings(parent: Path, key: str, values: _Values) -> dict[str | None, str]:
    """Create a distinct `key=value` directory in `parent` for each of `values`, and return names by value.

    A name that collides on this file system is fully escaped. A truncated one gets a `VALUE_FILE_NAME`.
    """
    names = {value: format_directory_name(key, value) for value in values}
    for name in names.values():
        (parent / name).mkdir(exist_ok=True)
    # A file system that ignores case or normalizes names may have resolved a name to another value's.
    stored_names = _list_distinct_names(parent)
    for value, name in names.items():
        if name not in stored_names:
            names[value] = format_directory_name(key, value, escape_all=True)
            (parent / names[value]).mkdir(exist_ok=True)
        if value is not None and is_truncated(names[value]):
            with replace_atomically(parent / names[value] / VALUE_FILE_NAME, is_only_writer=False) as file:
                file.write(value.encode())
    sync_directory(parent)
    return names


def _list_distinct_names(directory: Path) -> set[str]:
    """Return the entry names of `directory` as the file system stores them, except links to siblings."""
    resolved_directory = directory.resolve()
    with os.scandir(directory) as entries:
        return {
            entry.name
            for entry in entries
            if not entry.is_symlink() or Path(entry.path).resolve().parent != resolved_directory
        }
