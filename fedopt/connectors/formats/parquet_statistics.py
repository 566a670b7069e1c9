"""The uses of Parquet's row-group statistics: skipping row groups, and bounding event times."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fedopt.connectors.casting.name_matching import find_name_indices
from fedopt.connectors.casting.schemas import is_instant, is_number, normalize_field
from fedopt.connectors.casting.strict_cast import cast_to_type
from fedopt.connectors.formats.parquet_file import ParquetFileReader
from fedopt.connectors.formats.parquet_intervals import count_leaves
from fedopt.connectors.scan import ScanRequest, ValueStatistics, to_comparable
from fedopt.connectors.source import BlockMinimum
from fedopt.execution.timestamps import to_micros
from fedopt.plan.time_domain import MAX_EVENT_TIME


def find_skippable_row_groups(file: ParquetFileReader, schema: pa.Schema, request: ScanRequest) -> set[int]:
    """Return the indexes of the row groups whose statistics rule out both a match and a bad row.

    A match is a row that passes `request.filters`. `schema` has the types to which the requested columns are
    cast. The result is empty if there is no filter, or if one of those casts is not lossless.
    """
    if not request.filters:
        return set()
    indexes = dict(zip(schema.names, find_name_indices(file.schema.names, schema.names), strict=True))
    for field in schema:
        index = indexes[field.name]
        if index is not None and not _is_lossless_cast(file.schema[index], field):
            return set()
    names = {column_filter.column for column_filter in request.filters}.union(request.non_null_columns)
    columns = {name: _StatisticsReader(file, indexes[name], schema.field(name)) for name in names}
    return {index for index in range(file.metadata.num_row_groups) if _can_skip(index, columns, request)}


def read_row_group_minimums(
    file: ParquetFileReader, field: pa.Field, time_zone: str
) -> list[BlockMinimum] | None:
    """Return the minimum of the column `field` in each row group, or None if the statistics do not tell."""
    [index] = find_name_indices(file.schema.names, [field.name])
    if index is None:
        return None
    stored_type = file.stored_schema[index].type
    if not (is_number(stored_type) or is_instant(stored_type)):
        return None  # Text does not sort as the values that it is parsed to.
    if time_zone != "UTC" and _is_zoned(field.type) and not _is_zoned(stored_type):
        # A local time that daylight saving skips converts to a later instant than its successors.
        return None
    leaf_index = _find_leaf_index(file, index)
    minimums = []
    for row_group in map(file.metadata.row_group, range(file.metadata.num_row_groups)):
        if not row_group.num_rows:
            continue
        statistics = row_group.column(leaf_index).statistics
        if statistics is None or not statistics.has_min_max:
            return None
        try:
            minimum = pa.array(
                [statistics.min_raw if is_instant(stored_type) else statistics.min], stored_type
            )
            minimums.append(BlockMinimum(row_group.num_rows, cast_to_type(minimum, field.type)[0]))
        except ValueError:
            return None
    return minimums


class _StatisticsReader:
    """Reads the statistics of one column of a file, in the type `field` to which it is cast without loss."""

    def __init__(self, file: ParquetFileReader, index: int | None, field: pa.Field) -> None:
        """`index` is the column's index in the file, or None if the file lacks it, so that it is NULL."""
        self.type = field.type
        self._metadata = file.metadata
        self._is_missing = index is None
        self._leaf_index: int | None = None
        if index is not None:
            self._stored_type = file.stored_schema[index].type
            # The statistics of a nested or annotated column describe its storage, not its values.
            if self._stored_type == file.schema[index].type and not self._stored_type.num_fields:
                self._leaf_index = _find_leaf_index(file, index)

    def read_statistics(self, row_group_index: int) -> ValueStatistics:
        """Return the column's row count, NULL count and bounds in one row group, with None where unknown."""
        row_group = self._metadata.row_group(row_group_index)
        if self._is_missing:
            return ValueStatistics(row_group.num_rows, null_count=row_group.num_rows)
        statistics = None if self._leaf_index is None else row_group.column(self._leaf_index).statistics
        if statistics is None:
            return ValueStatistics(row_group.num_rows)
        null_count = statistics.null_count if statistics.has_null_count else None
        return ValueStatistics(row_group.num_rows, null_count, *self._decode_bounds(statistics))

    def _decode_bounds(self, statistics: pq.Statistics) -> tuple[Any, Any]:
        """Return the minimum and maximum of `statistics` as Python values in the form of `to_comparable`.

        Return `(None, None)` if they are absent or INT96, or the column is not text, a number, a Boolean, a
        date or a timestamp.
        """
        if not statistics.has_min_max or statistics.physical_type == "INT96":
            return None, None
        if pa.types.is_string(self.type):
            # A truncated bound is still a bound of the bytes, but need not be valid UTF-8.
            return statistics.min_raw, statistics.max_raw
        if is_instant(self._stored_type):
            bounds = pa.array([statistics.min_raw, statistics.max_raw], self._stored_type)
            return to_comparable(bounds[0]), to_comparable(bounds[1])
        if is_number(self._stored_type) or pa.types.is_boolean(self._stored_type):
            return statistics.min, statistics.max
        return None, None


def _can_skip(row_group_index: int, columns: Mapping[str, _StatisticsReader], request: ScanRequest) -> bool:
    """Return whether the statistics of a row group show that it has no matching row and no bad row.

    `columns` has the statistics readers by column name. One of `request.filters` must be unable to match, and
    `request.non_null_columns` must be free of NULLs and of out-of-range event times.
    """
    statistics = {name: column.read_statistics(row_group_index) for name, column in columns.items()}
    if all(column_filter.can_match(statistics[column_filter.column]) for column_filter in request.filters):
        return False
    return all(
        _is_valid_throughout(statistics[name], columns[name].type) for name in request.non_null_columns
    )


def _is_valid_throughout(statistics: ValueStatistics, data_type: pa.DataType) -> bool:
    """Return whether `statistics` rule out NULL and, for times, a value beyond the range of event times."""
    if statistics.null_count != 0:
        return False
    if not is_instant(data_type):
        return True
    if statistics.lower_bound is None:
        return False
    bounds = to_micros(pa.array([statistics.lower_bound, statistics.upper_bound], data_type))
    return bool(-MAX_EVENT_TIME <= bounds[0] <= bounds[1] <= MAX_EVENT_TIME)


def _is_lossless_cast(stored_field: pa.Field, field: pa.Field) -> bool:
    """Return whether casting `stored_field` to `field` keeps every value and its statistics."""
    stored_type, target_type = stored_field.type, field.type
    if pa.types.is_signed_integer(stored_type) and pa.types.is_signed_integer(target_type):
        return bool(stored_type.bit_width <= target_type.bit_width)
    if pa.types.is_timestamp(stored_type) and pa.types.is_timestamp(target_type):
        return stored_type.unit == target_type.unit and _is_zoned(stored_type) == _is_zoned(target_type)
    if pa.types.is_decimal256(stored_type) or pa.types.is_float16(stored_type):
        return False
    return bool(normalize_field(stored_field).with_name(field.name).equals(field, check_metadata=True))


def _is_zoned(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is a timestamp with a time zone."""
    return pa.types.is_timestamp(data_type) and data_type.tz is not None


def _find_leaf_index(file: ParquetFileReader, column_index: int) -> int:
    """Return the index, among Parquet's leaf columns, of the flat column at `column_index` of the schema."""
    preceding_types = file.stored_schema.types[:column_index]
    return sum(map(count_leaves, preceding_types))
