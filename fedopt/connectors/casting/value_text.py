"""Formats Python values as text from which the strict parsers read them back exactly."""

import datetime as dt
import json
import math
from collections.abc import Mapping
from decimal import Decimal

import numpy as np
import pyarrow as pa

_NULL_REPRESENTATIONS = ("None", "nan", "NaT", "<NA>")  # Rows from pandas may have any of these.
_BLOB_ESCAPES = {
    code: f"\\x{code:02X}" for code in range(256) if not 32 <= code < 127 or chr(code) in "\\'\""
}


def format_text(value: object) -> str | None:
    """Return a scalar `value` as in a CSV cell, a nested one as JSON, and a missing one as None."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, bytes | bytearray):
        return value.decode("latin-1").translate(_BLOB_ESCAPES)
    if isinstance(value, dt.timedelta):
        return f"{value.days} days {value.seconds} seconds {value.microseconds} microseconds"
    if isinstance(value, pa.MonthDayNano):
        return f"{value.months} months {value.days} days {value.nanoseconds // 1000} microseconds"
    if isinstance(value, Mapping | list | tuple | set | np.ndarray):
        return format_json(value)
    text = f"{value:f}" if isinstance(value, Decimal) and abs(value.adjusted()) < 100 else str(value)
    return None if text in _NULL_REPRESENTATIONS else text


def format_json(value: object) -> str:
    """Return `value` as JSON. Unlike `json.dumps`, write a Decimal as a number with all its digits."""
    try:
        return _format_json(value)
    except RecursionError:  # The value contains itself.
        return json.dumps(repr(value))


def _format_json(value: object) -> str:
    """Return `value` as compact JSON, with NaN and the infinities as strings.

    A `value` that contains itself raises `RecursionError`.
    """
    if isinstance(value, np.ndarray | np.number):
        value = value.tolist()
    if isinstance(value, Mapping):
        members = (
            f"{_quote_json(format_text(key) or str(key))}:{_format_json(item)}" for key, item in value.items()
        )
        return "{" + ",".join(members) + "}"
    if isinstance(value, list | tuple | set) and not isinstance(value, pa.MonthDayNano):
        return "[" + ",".join(map(_format_json, value)) + "]"
    if isinstance(value, float | Decimal) and not math.isfinite(value):
        return _quote_json(json.dumps(float(value)))  # JSON has no such number.
    text = format_text(value)
    if text is None:
        return "null"
    return text if isinstance(value, int | float | Decimal | np.bool_) else _quote_json(text)


def _quote_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
