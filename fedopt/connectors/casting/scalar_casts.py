"""Lossless casts to scalar Arrow types. A value is preserved exactly or rejected with a `ValueError`."""

import contextlib
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedopt.common.duckdb_connection import quote_text
from fedopt.connectors.casting.checked_casts import (
    CastError,
    cast_exactly,
    cast_with_diagnosis,
    cast_with_sql,
    evaluate_sql,
    require_all,
    require_match,
)
from fedopt.connectors.casting.logical_types import parse_blob
from fedopt.connectors.casting.schemas import get_time_zone, get_type_name, is_instant, is_number, is_text
from fedopt.connectors.casting.value_format import DEFAULT_VALUE_FORMAT, ValueFormat, normalize_nulls
from fedopt.plan.types import MAX_INTERVAL_HOURS

_BOOLEAN_ALIASES = {"t": "true", "yes": "true", "y": "true", "f": "false", "no": "false", "n": "false"}
_UTC_OFFSET = r"(Z|[+-]\d\d(:?\d\d)?)"
_ZONED_TIME = rf"[ T][\d:.]+{_UTC_OFFSET}$"
_NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan(\(\w*\))?|inf(inity)?)$"
# DuckDB writes these, and Arrow cannot parse them. An offset with seconds is that of a local mean time.
_EXTENDED_DATE = r"(?i:[+-]?infinity)|\d{4,}-\d\d-\d\d \(BC\)|\d{5,}-\d\d-\d\d"
_EXTENDED_TIME = rf"({_EXTENDED_DATE})( [\d:.]+([+-][\d:]+)?)?|[\d-]+ [\d:.]+[+-]\d\d:\d\d:\d\d"


def cast_scalars(values: pa.Array, target: pa.DataType, time_zone: str = "UTC") -> pa.Array:
    """Cast the non-text `values` to `target`, raising `CastError` for those that would change.

    `time_zone` is the zone of naive timestamps that are cast to a `target` with a zone.
    """
    source = values.type
    if pa.types.is_nested(source) or pa.types.is_duration(source):
        return _cast_composite(values, target)
    if is_number(source) and pa.types.is_boolean(target):
        return _parse_boolean(values.cast(pa.string()))  # This accepts only 0 and 1.
    if is_number(source) and is_number(target) and any(map(pa.types.is_decimal, (source, target))):
        if source.id == target.id:
            return cast_exactly(values, target)
        # Arrow rounds between floats and decimals, but the shortest text of either is exact.
        return parse_scalars(values.cast(pa.string()), target, DEFAULT_VALUE_FORMAT)
    if not is_text(target) and not _is_same_category(source, target):
        raise CastError(values.is_valid())
    if get_time_zone(source):
        values = values.cast(pa.timestamp(source.unit, "UTC"))
    elif get_time_zone(target):
        return _convert_local_to_utc(cast_exactly(values, pa.timestamp(target.unit)), time_zone).cast(target)
    result = cast_exactly(values, target)
    if pa.types.is_date(target):
        require_all(pc.equal(result.cast(values.type), values))  # Arrow silently drops a time of day.
    if pa.types.is_floating(source) and pa.types.is_float32(target):
        require_all(pc.equal(pc.is_inf(result), pc.is_inf(values.cast(pa.float64()))))
    return result


def parse_scalars(text: pa.Array, target: pa.DataType, value_format: ValueFormat) -> pa.Array:
    """Parse `text`, which is in `value_format`, as `target`. Raise `ValueError` if a value is invalid.

    Unless `target` is binary, values are trimmed and `NULL_MARKERS` become NULL.
    """
    if pa.types.is_binary(target):
        return parse_blob(text)
    if not (
        value_format.decimal_separator or value_format.time_formats or _is_unsafe_for_arrow(text, target)
    ):
        # Arrow's cast is the fast path, but accepts only canonical text.
        with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return text.cast(target)
    text = normalize_nulls(text)
    if is_number(target):
        return _parse_number(text, target, value_format.decimal_separator)
    if is_instant(target):
        return _parse_date_or_timestamp(text, target, value_format)
    if pa.types.is_boolean(target):
        alias_indices = pc.index_in(pc.utf8_lower(text), pa.array(list(_BOOLEAN_ALIASES)))
        return _parse_boolean(
            pc.coalesce(pa.array(list(_BOOLEAN_ALIASES.values())).take(alias_indices), text)
        )
    if pa.types.is_time(target):
        return cast_scalars(
            cast_with_sql("TRY_CAST(value AS TIME_NS)", require_match(text, r"^[\d:.]+$")), target
        )
    expression = f"TRY_CAST(value AS {get_type_name(target)})"
    if pa.types.is_interval(target):
        expression = f"CASE WHEN abs(hour({expression})) <= {MAX_INTERVAL_HOURS} THEN {expression} END"
    return cast_with_sql(expression, text)


def _is_same_category(source: pa.DataType, target: pa.DataType) -> bool:
    """Return whether `source` and `target` are both instants, both other temporal types, or both neither.

    Arrow would otherwise cast numbers to times.
    """
    if is_instant(source) != is_instant(target):
        return False
    return bool(pa.types.is_temporal(source) == pa.types.is_temporal(target))


def _cast_composite(values: pa.Array, target: pa.DataType) -> pa.Array:
    """Cast nested or duration `values` to JSON text, or durations to an interval `target`.

    Any other `target` raises `CastError`.
    """
    if is_text(target):
        return evaluate_sql("CAST(to_json(value) AS VARCHAR)", values)
    if pa.types.is_duration(values.type) and pa.types.is_interval(target):
        cast_exactly(values, pa.duration("ns"))  # This checks the range of Arrow's intervals.
        return evaluate_sql("value", cast_exactly(values, pa.duration("us")))
    raise CastError(values.is_valid())


def _convert_local_to_utc(times: pa.Array, time_zone: str) -> pa.Array:
    """Return local `times` in UTC, resolving those that daylight saving skips or repeats as DuckDB does."""
    if time_zone == "UTC":
        return times
    if times.type.unit != "ns":
        return cast_exactly(evaluate_sql("CAST(value AS TIMESTAMPTZ)", times, time_zone), times.type)
    microseconds = pc.floor_temporal(times, unit="microsecond").cast(pa.timestamp("us"))
    instants = cast_exactly(evaluate_sql("CAST(value AS TIMESTAMPTZ)", microseconds, time_zone), times.type)
    return pc.add(instants, pc.subtract(times, microseconds))


def _is_unsafe_for_arrow(text: pa.Array, target: pa.DataType) -> bool:
    """Return whether Arrow may misread `text`: it overflows on long decimals, and reads 0xFF as -1."""
    if pa.types.is_integer(target):
        return bool(np.frombuffer(text.buffers()[2] or b"", np.uint8).max(initial=0) > ord("9"))
    return bool(pa.types.is_decimal(target))


def _parse_boolean(text: pa.Array) -> pa.Array:
    """Parse true, false, 1 and 0 in any case, raising `CastError` for other values of `text`."""
    return cast_with_diagnosis(text, pa.bool_(), lambda: require_match(text, "(?i)^(true|false|0|1)$"))


def _parse_number(text: pa.Array, target: pa.DataType, decimal_separator: str) -> pa.Array:
    """Parse `text` as the numeric type `target`, raising `ValueError` if a value is invalid.

    If `decimal_separator` is not empty, thousands separators are accepted. An integer `target` accepts 1.0
    and 1e3, but neither 1.5 nor hexadecimal text.
    """
    if decimal_separator:
        grouping = "[, '\u00a0\u202f]" if decimal_separator == "." else "[. '\u00a0\u202f]"
        integer = rf"(\d*|[1-9]\d{{0,2}}({grouping}\d{{3}})+)"
        fraction = rf"({re.escape(decimal_separator)}\d*)?"
        require_match(text, rf"(?i)^[+-]?({integer}{fraction}(e[+-]?\d+)?|nan|inf(inity)?)$")
        text = pc.replace_substring(pc.replace_substring_regex(text, grouping, ""), decimal_separator, ".")
    if pa.types.is_integer(target):
        try:
            return require_match(text, "^[^xX]*$").cast(target)
        except pa.ArrowInvalid:  # This accepts 1.0 and 1e3, but not 1.5.
            return cast_exactly(_parse_decimal(text, pa.decimal128(38, 0)), target)
    return _parse_decimal(text, target) if pa.types.is_decimal(target) else _parse_float(text, target)


def _parse_float(text: pa.Array, target: pa.DataType) -> pa.Array:
    return cast_with_diagnosis(text, target, lambda: require_match(text, _NUMBER))


def _parse_decimal(text: pa.Array, target: pa.DataType) -> pa.Array:
    """Parse `text` as the decimal `target`, raising `ValueError` if its precision or scale is exceeded."""
    # Arrow's parser overflows silently on too many digits, so those must not reach it.
    magnitudes = pc.abs(_parse_float(text, pa.float64()))
    require_all(pc.less_equal(magnitudes, 10.0 ** (target.precision - target.scale)))
    lengths = pc.binary_length(text)
    parsed_type = target
    if pc.greater(lengths, 38).true_count:
        require_all(pc.less_equal(lengths, 76))
        parsed_type = pa.decimal256(76, target.scale)

    def check_scale() -> None:
        require_all(pc.invert(pc.match_substring_regex(text, rf"\.\d{{{target.scale}}}0*[1-9]\d*$")))

    return cast_exactly(cast_with_diagnosis(text, parsed_type, check_scale), target)


def _parse_date_or_timestamp(text: pa.Array, target: pa.DataType, value_format: ValueFormat) -> pa.Array:
    """Parse `text` as `target` with `value_format.time_formats`, or as ISO 8601 if there are none.

    Infinities, BC dates, years after 9999 and offsets with seconds are accepted as DuckDB writes them. Raise
    `ValueError` if a value is invalid.
    """
    is_zoned = bool(get_time_zone(target))
    time_zone = value_format.time_zone if is_zoned else "UTC"

    def parse_ordinary(ordinary_text: pa.Array) -> pa.Array:
        if value_format.time_formats:
            return cast_scalars(
                _parse_with_patterns(ordinary_text, value_format.time_formats, time_zone), target
            )
        return cast_scalars(_parse_iso_8601(ordinary_text, target, time_zone), target)

    try:
        return parse_ordinary(text)
    except ValueError:
        pattern = _EXTENDED_DATE if pa.types.is_date(target) else _EXTENDED_TIME
        is_extended = pc.match_substring_regex(text, f"^({pattern})$")
        if not is_extended.true_count:
            raise
    # Without the cast to TIMESTAMPTZ, DuckDB would ignore an offset.
    value = "value" if is_zoned or pa.types.is_date(target) else "TRY_CAST(value AS TIMESTAMPTZ)::VARCHAR"
    expression = f"TRY_CAST({value} AS {get_type_name(target)})"
    extended = cast_with_sql(expression, pc.if_else(is_extended, text, None), time_zone)
    return pc.coalesce(extended.cast(target), parse_ordinary(pc.if_else(is_extended, None, text)))


def _parse_with_patterns(text: pa.Array, patterns: tuple[str, ...], time_zone: str) -> pa.Array:
    """Parse `text` with the first matching strptime pattern of `patterns` into naive UTC timestamps.

    `time_zone` applies to times without an offset. Raise `CastError` for the values that match no pattern or
    have a year before 1000.
    """
    expression = f"try_strptime(value, [{', '.join(map(quote_text, patterns))}])"
    instants = cast_with_sql(expression, text, time_zone)
    naive = instants.cast(pa.timestamp(instants.type.unit))
    require_all(pc.greater_equal(pc.year(naive), 1000))  # %Y reads 24 as the year 24.
    return naive if instants.type.tz else _convert_local_to_utc(naive, time_zone)


def _parse_iso_8601(text: pa.Array, target: pa.DataType, time_zone: str) -> pa.Array:
    """Parse the ISO 8601 `text` into naive UTC timestamps, raising `ValueError` if a value is invalid.

    The unit is nanoseconds if that is the unit of `target`, else microseconds. `time_zone` applies to times
    without an offset.
    """
    unit = "ns" if pa.types.is_timestamp(target) and target.unit == "ns" else "us"
    text = pc.replace_substring_regex(text, r" ?(UTC|GMT|z)$", "Z")
    text = pc.replace_substring_regex(text, r"(:\d\d(?:\.\d{1,6})?)0* ?([Z+-]|$)", r"\1\2")

    def check_syntax() -> None:
        fraction_digits = 9 if unit == "ns" else 6
        time_of_day = rf"([01]\d|2[0-3])(:[0-5]\d(:[0-5]\d(\.\d{{1,{fraction_digits}}})?)?)?"
        require_match(text, rf"^\d{{4}}-\d\d-\d\d([ T]{time_of_day}{_UTC_OFFSET}?)?$")
        cast_with_sql("TRY_CAST(left(value, 10) AS DATE)", text)

    has_offset = pc.match_substring_regex(text, _ZONED_TIME)
    naive_type = pa.timestamp(unit)
    zoned = cast_with_diagnosis(pc.if_else(has_offset, text, None), pa.timestamp(unit, "UTC"), check_syntax)
    local = cast_with_diagnosis(pc.if_else(has_offset, None, text), naive_type, check_syntax)
    return pc.coalesce(zoned.cast(naive_type), _convert_local_to_utc(local, time_zone))
