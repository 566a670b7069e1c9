"""Casts batches to the schema of a source, and reports the values that cannot be cast as row errors."""

import itertools
import re
import reprlib
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from fedopt.connectors.batch_utils import build_record_batch
from fedopt.connectors.casting.checked_casts import CastError
from fedopt.connectors.casting.name_matching import find_name_indices
from fedopt.connectors.casting.schemas import get_field_type_name, is_instant, is_number
from fedopt.connectors.casting.strict_cast import cast_to_field
from fedopt.connectors.casting.value_format import DEFAULT_VALUE_FORMAT, ValueFormat
from fedopt.connectors.options import SourceOptions
from fedopt.connectors.source_batch import RowError, RowErrors, add_row_error, bisect_failing_rows
from fedopt.execution.batch import Integers, find_true_rows, from_numpy
from fedopt.plan.types import EXCEL_TIME_SQL

_MAX_SHOWN_CHARACTERS = 60
_SHORT_REPR = reprlib.Repr(maxstring=_MAX_SHOWN_CHARACTERS)
_EXCEL_SERIALS = range(1, 100_000)
"""The days up to the year 2173. As Unix time they would all lie in the first two days of 1970."""


def cast_batch(
    batch: pa.RecordBatch,
    schema: pa.Schema,
    source_options: SourceOptions,
    value_formats: Mapping[str, ValueFormat] = {},
) -> tuple[pa.RecordBatch, RowErrors]:
    """Return `batch` cast to `schema`, with NULL where a cast fails, and the errors by row index.

    Columns match by name, and a missing column is NULL. `value_formats` gives the text format by column name.
    Unless `source_options.defers_row_errors`, rows after the first error may be wrong.
    """
    if batch.schema.equals(schema, check_metadata=True):
        return batch, {}
    columns: list[pa.Array] = []
    errors: dict[int, RowError] = {}
    for field, index in zip(schema, find_name_indices(batch.schema.names, schema.names), strict=True):
        if index is None:
            columns.append(pa.nulls(batch.num_rows, field.type))
        else:
            value_format = value_formats.get(field.name)
            columns.append(
                cast_column(
                    batch.column(index), field, source_options, errors, value_format, batch.field(index)
                )
            )
    return build_record_batch(columns, schema, batch.num_rows), errors


def cast_column(
    values: pa.Array,
    field: pa.Field,
    source_options: SourceOptions,
    errors: dict[int, RowError],
    value_format: ValueFormat | None = None,
    source_field: pa.Field | None = None,
) -> pa.Array:
    """Return `values` cast to `field`. A value that fails becomes NULL and adds its row to `errors`.

    Unless `source_options.defers_row_errors`, only the first failure is added, and later rows may be wrong.
    `value_format` is set for text formats, so that an error can name the options that change it.
    `source_field` holds the type annotation of `values`.
    """
    zoned_format = (value_format or DEFAULT_VALUE_FORMAT).with_time_zone(source_options.time_zone)
    result, failed_rows = try_cast_values(
        values, field, zoned_format, finds_all=source_options.defers_row_errors, source_field=source_field
    )
    if not len(failed_rows):
        return result
    if not source_options.defers_row_errors:
        failed_rows = failed_rows[:1]
    failed_values = _take_rows(values, failed_rows)
    if is_instant(failed_values.type):
        failed_values = failed_values.cast(pa.string())
    type_name = get_field_type_name(field)
    for row, value in zip(failed_rows.tolist(), failed_values.to_pylist(), strict=True):
        advice = ""
        if not source_options.is_lenient:
            advice = _get_advice(str(value), field, has_options=value_format is not None)
        add_row_error(
            errors, row, RowError(f"cannot read {_format_value(value)} as {type_name}", advice, field.name)
        )
    return result


def try_cast_values(
    values: pa.Array,
    target: pa.Field,
    value_format: ValueFormat,
    *,
    finds_all: bool,
    source_field: pa.Field | None = None,
) -> tuple[pa.Array, Integers]:
    """Return `values` cast to `target` with NULL where the cast fails, and the sorted failed row indices.

    Unless `finds_all`, the array and the indices may be correct only up to the first failed row.
    `value_format` applies to text, and `source_field` holds the type annotation of `values`.
    """

    def cast_range(start: int, stop: int) -> None:
        cast_to_field(values.slice(start, stop - start), target, value_format, source_field)

    try:
        return cast_to_field(values, target, value_format, source_field), np.empty(0, np.int64)
    except CastError as error:
        failed_rows = find_true_rows(error.is_invalid)
        remaining_rows = np.delete(np.arange(len(values)), failed_rows)
    except ValueError:
        failures = itertools.islice(
            bisect_failing_rows(cast_range, ValueError, 0, len(values)), None if finds_all else 1
        )
        # Values that can be cast one by one but not together must not pass either.
        failed_rows = np.array([row for row, _ in failures] or range(len(values)), np.int64)
        remaining_rows = (
            np.delete(np.arange(len(values)), failed_rows) if finds_all else np.arange(failed_rows[0])
        )
    result, further_failures = try_cast_values(
        _take_rows(values, remaining_rows),
        target,
        value_format,
        finds_all=finds_all,
        source_field=source_field,
    )
    failed_rows = np.union1d(failed_rows, remaining_rows[further_failures])
    return scatter_values(result, remaining_rows, len(values)), failed_rows


def scatter_values(values: pa.Array, rows: Integers, length: int) -> pa.Array:
    """Return an array of `length` that has `values` at `rows`, and NULL elsewhere."""
    indices = np.full(length, len(values))
    indices[rows] = np.arange(len(values))
    return _take_rows(pa.concat_arrays([values, pa.nulls(1, values.type)]), indices)


def _take_rows(values: pa.Array, rows: Integers) -> pa.Array:
    """Return `values` at the indices `rows`, even for a type that Arrow's `take` does not support."""
    try:
        return values.take(from_numpy(rows, pa.int64()))
    except pa.ArrowNotImplementedError:  # Arrow has no kernel for string views, which Polars uses.
        runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
        return pa.concat_arrays([values.slice(run[0] if len(run) else 0, len(run)) for run in runs])


def _format_value(value: object) -> str:
    """Return `value` for an error message, truncated to `_MAX_SHOWN_CHARACTERS` and quoted if a string."""
    return _SHORT_REPR.repr(value) if isinstance(value, str) else str(value)[:_MAX_SHOWN_CHARACTERS]


def _get_advice(value: str, field: pa.Field, *, has_options: bool) -> str:
    """Return the remedy for a `value` that cannot be cast. `has_options` tells if format options apply."""
    number = re.fullmatch(r"([0-9]{1,30})([.,][0-9]*)?", value.strip())
    if number and is_instant(field.type):
        if int(number[1]) in _EXCEL_SERIALS:
            expression = EXCEL_TIME_SQL.format(field.name)
            return f"For an Excel serial date, declare a DOUBLE and compute the time as {expression}."
        return "For Unix time, declare a number and compute the time with to_timestamp or epoch_ms."
    if has_options and is_instant(field.type):
        return "Correct it, declare another type, or set timestamp_format or date_format."
    if has_options and is_number(field.type) and "," in value:
        return "Correct it, declare another type, or set decimal_separator."
    return "Correct it, or declare a type that holds it in CREATE TABLE."
