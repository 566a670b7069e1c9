"""Steps of a cast that report which values they reject, so that many bad rows need no bisection."""

from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from fedopt.common.duckdb_connection import ArrowView
from fedopt.connectors.options import open_zoned_cursor


class CastError(ValueError):
    """Reports values that cannot be cast. Values that `is_invalid` does not flag may fail a later step."""

    def __init__(self, is_invalid: pa.BooleanArray) -> None:
        super().__init__("a value cannot be cast to the target type")
        self.is_invalid = is_invalid


def evaluate_sql(
    expression: str, values: pa.Array, time_zone: str = "UTC", *, field: pa.Field | None = None
) -> pa.Array:
    """Evaluate the DuckDB `expression` over `values`, which it refers to as the column `value`.

    `time_zone` is the session time zone. The column gets the metadata of `field`, such as its extension type.
    """
    schema = pa.schema([pa.field("value", values.type, metadata=None if field is None else field.metadata)])
    with open_zoned_cursor(time_zone) as connection:
        connection.register("input", ArrowView(pa.Table.from_arrays([values], schema=schema)))
        return connection.sql(f"SELECT {expression} FROM input").to_arrow_table().column(0).combine_chunks()


def cast_with_sql(expression: str, values: pa.Array, time_zone: str = "UTC") -> pa.Array:
    """Evaluate `expression` over `values`, and raise `CastError` where it turns a value into NULL."""
    result = evaluate_sql(expression, values, time_zone)
    require_all(pc.equal(result.is_null(), values.is_null()))
    return result


def cast_with_diagnosis(values: pa.Array, target: pa.DataType, diagnose: Callable[[], object]) -> pa.Array:
    """Return `values` cast to `target` with Arrow's safe cast, calling `diagnose` if the cast fails.

    `ArrowInvalid` names no rows, so `diagnose` may raise a `CastError` that does. If `diagnose` returns, the
    `ArrowInvalid` is re-raised.
    """
    try:
        return values.cast(target)
    except pa.ArrowInvalid:
        diagnose()
        raise


def cast_exactly(values: pa.Array, target: pa.DataType) -> pa.Array:
    """Cast `values` to `target`, raising `CastError` for those that would change."""

    def check_round_trip() -> None:
        require_all(pc.equal(values.cast(target, safe=False).cast(values.type, safe=False), values))

    return cast_with_diagnosis(values, target, check_round_trip)


def require_match(text: pa.Array, pattern: str) -> pa.Array:
    """Return `text` unchanged, raising `CastError` for the values in which `pattern` has no match.

    `pattern` is an unanchored RE2 regex: it needs `^` and `$` to match whole values. NULL values pass.
    """
    require_all(pc.match_substring_regex(text, pattern))
    return text


def require_all(conditions: pa.Array) -> None:
    """Raise `CastError` for the rows whose value in `conditions` is false. A NULL condition passes."""
    if conditions.false_count:
        raise CastError(pc.invert(conditions))
