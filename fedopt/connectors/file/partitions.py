"""Hive partitioning: the columns that `key=value` directories add to the rows of the files below them."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol, runtime_checkable

import pyarrow as pa

from fedopt.connectors.batch_utils import (
    SAMPLE_ROWS,
    SAMPLE_RUN_COUNT,
    build_record_batch,
    get_sample_run_fractions,
    take_first_batches,
)
from fedopt.connectors.casting.name_matching import normalize_identifier
from fedopt.connectors.casting.schema_adapter import cast_column
from fedopt.connectors.casting.schemas import project_schema
from fedopt.connectors.casting.strict_cast import cast_to_field
from fedopt.connectors.file.partition_names import PartitionValue, parse_partition_values
from fedopt.connectors.options import SourceOptions
from fedopt.connectors.scan import ColumnFilter, ScanRequest
from fedopt.connectors.source import BlockMinimum, FileSource, Sample
from fedopt.connectors.source_batch import RowError, RowErrors, SourceBatch, add_row_error
from fedopt.plan.usage import ColumnUsage

_INFERRED_TYPES = (
    (pa.int64(), re.compile(r"0|-?[1-9][0-9]*")),
    (pa.date32(), re.compile(r"\d{4}-\d\d-\d\d")),
    (pa.timestamp("us"), re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(\.\d{1,6})?")),
)
"""The types that DuckDB infers for partition columns. Any other column is VARCHAR."""


class PartitionColumns:
    """The partition columns of `paths`. A directory's value overrides a stored column of that name.

    It is false if there are none.
    """

    def __init__(self, paths: Iterable[Path], declared: pa.Schema, source_options: SourceOptions) -> None:
        self._declared = declared
        self._source_options = source_options
        self._values_by_directory: dict[Path, dict[str, PartitionValue]] = {}
        self._values_by_key: dict[str, list[PartitionValue]] = {}
        for directory in dict.fromkeys(path.parent for path in paths):
            for key, value in self._get_values(directory).items():
                self._values_by_key.setdefault(key, []).append(value)

    def __bool__(self) -> bool:
        return bool(self._values_by_key)

    @property
    def declared_file_schema(self) -> pa.Schema:
        """The declared columns that the files themselves must have."""
        return pa.schema(
            field for field in self._declared if normalize_identifier(field.name) not in self._values_by_key
        )

    def extend_schema(self, file_schema: pa.Schema, stored_schema: pa.Schema | None = None) -> pa.Schema:
        """Return the table's schema: declared columns, the rest of `file_schema`, then partition columns.

        The added partition columns are sorted by name. `stored_schema` has the types that the writer recorded
        for them.
        """
        stored_types = {
            normalize_identifier(field.name): field for field in (*file_schema, *(stored_schema or ()))
        }
        fields = {normalize_identifier(field.name): field for field in self._declared}
        for field in file_schema:
            key = normalize_identifier(field.name)
            if key not in fields and key in self._values_by_key:
                fields[key] = self._infer_field(key, stored_types[key])
            fields.setdefault(key, field)
        for key in sorted(self._values_by_key.keys() - fields.keys()):
            fields[key] = self._infer_field(key, stored_types.get(key))
        return pa.schema(fields.values())

    def select_file_columns(self, path: Path, schema: pa.Schema, file_schema: pa.Schema) -> pa.Schema:
        """Return the columns of the requested `schema` that must be read from the file `path`.

        Those are in `file_schema`, the files' own columns, and have no `key=value` directory in `path`.
        """
        stored_keys = set(map(normalize_identifier, file_schema.names)) - self._get_values(path.parent).keys()
        return pa.schema(field for field in schema if normalize_identifier(field.name) in stored_keys)

    def can_match(self, directory: Path, column_filter: ColumnFilter, field: pa.Field) -> bool:
        """Return False if the value that `directory` has for the column `field` fails `column_filter`."""
        value = self._get_values(directory).get(normalize_identifier(field.name))
        if value is None:
            return True
        values, errors = self._cast_value(value, field)
        # A value that cannot be cast makes bad rows, which must be read to be reported.
        return bool(errors) or column_filter.matches_value(values[0])

    def add_columns(self, batch: SourceBatch, path: Path, schema: pa.Schema) -> SourceBatch:
        """Return `batch`, read from the file `path`, with the partition columns of `schema` added.

        A column that neither `batch` nor the directory has is NULL. A partition value that fails its cast
        adds an error to every row.
        """
        values = self._get_values(path.parent)
        errors = dict(batch.errors)
        columns = []
        for field in schema:
            value = values.get(normalize_identifier(field.name))
            if value is None and field.name in batch.batch.schema.names:
                columns.append(batch.batch.column(field.name))
                continue
            single_value, value_errors = self._cast_value(value, field)
            columns.append(single_value.take(pa.repeat(pa.scalar(0, pa.int32()), batch.num_rows)))
            for error in value_errors.values():
                for row in range(batch.num_rows):
                    add_row_error(errors, row, error)
        return replace(batch, batch=build_record_batch(columns, schema, batch.num_rows), errors=errors)

    def _cast_value(self, value: PartitionValue | None, field: pa.Field) -> tuple[pa.Array, RowErrors]:
        """Return `value` as an array of one element in the type of `field`, and its error if it has one."""
        errors: dict[int, RowError] = {}
        text = pa.array([None if value is None else value.text], pa.string())
        return cast_column(text, field, self._source_options, errors), errors

    def _infer_field(self, key: str, stored_field: pa.Field | None) -> pa.Field:
        """Return the field of the partition column `key`: `stored_field` if all values cast to it.

        Otherwise its type is the first of `_INFERRED_TYPES` that fits all values, or else VARCHAR.
        """
        values = self._values_by_key[key]
        texts = list({value.text for value in values if value.text is not None})
        if stored_field is not None and _is_castable(texts, stored_field):
            return stored_field
        name = values[0].key
        texts = [text for text in texts if text.upper() != "NULL"]  # DuckDB 1 wrote NULL this way.
        if texts and not any(value.is_escaped for value in values):
            for data_type, pattern in _INFERRED_TYPES:
                if all(map(pattern.fullmatch, texts)) and _is_castable(texts, pa.field(name, data_type)):
                    return pa.field(name, data_type)
        return pa.field(name, pa.string())

    def _get_values(self, directory: Path) -> dict[str, PartitionValue]:
        """Return the partition values of `directory` by normalized key. The result is cached."""
        if directory not in self._values_by_directory:
            # As in DuckDB, the outermost directory wins if a key repeats.
            values = reversed(parse_partition_values(directory))
            self._values_by_directory[directory] = {
                normalize_identifier(value.key): value for value in values
            }
        return self._values_by_directory[directory]


def _is_castable(texts: list[str], field: pa.Field) -> bool:
    """Return whether every string of `texts` can be cast to the type of `field`."""
    try:
        cast_to_field(pa.array(texts, pa.string()), field)
    except ValueError:
        return False
    return True


def _create_file_request(request: ScanRequest, file_columns: list[str], *, can_match: bool) -> ScanRequest:
    """Return `request` restricted to `file_columns`, with the filters that the file source may apply.

    `can_match` is False if the directory's partition values fail a filter, so that all rows may be skipped.
    """
    if not set(request.non_null_columns).issubset(file_columns):
        filters = []  # The file source cannot check a partition column in the rows that it skips.
    elif can_match:
        filters = [column_filter for column_filter in request.filters if column_filter.column in file_columns]
    else:
        # No row passes an empty IN, so a format that can count and check rows without decoding skips all.
        filters = [ColumnFilter(name, "in") for name in file_columns[:1]]
    return replace(request, columns=file_columns, filters=filters)


@runtime_checkable
class _HasPartitionSchema(Protocol):
    """A source whose files record the types of their partition columns."""

    def read_partition_schema(self) -> pa.Schema | None:
        """Return the partition columns and types that the files' writer recorded, or None."""


class PartitionedFileSource(FileSource):
    """Adds partition columns to `source`, and prunes the directories that fail a pushed-down filter."""

    accepts_filters = True

    def __init__(self, source: FileSource, partitions: PartitionColumns) -> None:
        stored_schema = source.read_partition_schema() if isinstance(source, _HasPartitionSchema) else None
        self.label = source.label
        self.options = source.options
        self.files = source.files
        self.schema = partitions.extend_schema(source.schema, stored_schema)
        self._source = source
        self._partitions = partitions

    def read_splits(self, splits: Sequence[Path], request: ScanRequest) -> Iterator[SourceBatch]:
        """Yield the rows of `splits` with their partition columns, pruning directories by the filters."""
        schema = project_schema(self.schema, request.columns)
        stored_next_columns = [name for name in request.next_columns if name in self._source.schema.names]
        request = replace(request, next_columns=stored_next_columns)
        # A column that only some directories have is decoded from the other files in this source's type.
        source = self._source.with_schema(self.schema)
        if self._is_stored_in_files(schema, splits):
            yield from source.read_splits(splits, request)
            return
        for directory, group in itertools.groupby(splits, lambda path: path.parent):
            can_match = self._can_match(directory, request.filters)
            if not can_match and request.can_skip_silently:
                continue
            paths = list(group)
            file_columns = self._select_file_columns(paths[0], schema).names
            for batch in source.read_splits(
                paths, _create_file_request(request, file_columns, can_match=can_match)
            ):
                yield self._partitions.add_columns(batch, paths[0], schema)

    def sample(self, columns: Sequence[str]) -> Sample:
        """Return a sample of `columns`. With partition columns, it has the first rows of several files."""
        schema = project_schema(self.schema, columns)
        if self._is_stored_in_files(schema, self.files):
            return self._source.sample(columns)
        file_sample = self._source.sample(self._select_file_columns(self.files[0], schema).names)
        if file_sample.total_rows == file_sample.table.num_rows:
            batches = self.read_splits(self.files, ScanRequest(columns, SAMPLE_ROWS))
        else:
            batches = self._sample_file_heads(columns, file_sample.table.num_rows)
        return replace(file_sample, table=self._build_sample_table(batches, schema))

    def add_usage(self, usage: ColumnUsage) -> None:
        super().add_usage(usage)
        self._source.add_usage(usage)

    def get_type_advice(self) -> str:
        return self._source.get_type_advice()

    def migrate_row_count(self, row_count: int, splits: Sequence[Path]) -> int:
        return self._source.migrate_row_count(row_count, splits)

    def get_block_minimums(self, column: str, splits: Sequence[Path]) -> list[BlockMinimum] | None:
        """Return the wrapped source's block minimums, or None if `column` is a partition column."""
        if not self._is_stored_in_files(project_schema(self.schema, [column]), splits):
            return None
        return self._source.get_block_minimums(column, splits)

    def _can_match(self, directory: Path, filters: Sequence[ColumnFilter]) -> bool:
        """Return False if the partition values of `directory` fail one of `filters`."""
        return all(
            self._partitions.can_match(directory, column_filter, self.schema.field(column_filter.column))
            for column_filter in filters
        )

    def _select_file_columns(self, path: Path, schema: pa.Schema) -> pa.Schema:
        """Return the columns of `schema` that the files store and no `key=value` directory of `path` has."""
        return self._partitions.select_file_columns(path, schema, self._source.schema)

    def _is_stored_in_files(self, schema: pa.Schema, paths: Sequence[Path]) -> bool:
        """Return whether no column of `schema` is a partition column for any of `paths`."""
        path_by_directory = {path.parent: path for path in paths}
        return all(
            len(self._select_file_columns(path, schema)) == len(schema) for path in path_by_directory.values()
        )

    def _sample_file_heads(self, columns: Sequence[str], total_row_count: int) -> Iterator[SourceBatch]:
        """Yield about `total_row_count` rows: the first of up to `SAMPLE_RUN_COUNT` spread-out files."""
        indices = sorted({round(fraction * (len(self.files) - 1)) for fraction in get_sample_run_fractions()})
        row_count = max(total_row_count // min(len(indices), SAMPLE_RUN_COUNT), 1)
        for index in indices:
            batches = take_first_batches(
                self.read_splits([self.files[index]], ScanRequest(columns, row_count)), row_count
            )
            if batches:
                merged = SourceBatch.concat(batches)
                yield merged.slice(0, min(row_count, merged.num_rows))
