"""Evaluates the constant intervals in window calls and watermark declarations."""

from fedopt.common.duckdb_connection import SessionContext
from fedopt.errors import SqlError
from fedopt.plan.expressions import make_constant
from fedopt.plan.time_domain import DAY, MAX_EVENT_TIME
from fedopt.plan.types import INTERVAL
from fedopt.sql.tokens import TokenSpan, TokenStream

_MAX_MICROS = MAX_EVENT_TIME // 8


def evaluate_interval(
    tokens: TokenStream,
    context: SessionContext,
    span: TokenSpan,
    parameter: str,
    min_micros: int = -MAX_EVENT_TIME,
) -> int:
    """Return the constant interval at `span` in microseconds. `parameter` is its name in errors.

    Raise `SqlError` if the interval is not constant, is NULL, has months or years, or lies outside
    `[min_micros, _MAX_MICROS]`.
    """
    try:
        expression = make_constant(f"({tokens.to_sql(span)})", context)
        value = expression.evaluate(INTERVAL) if expression.type.name in ("INTERVAL", "VARCHAR") else None
    except SqlError:
        value = None
    if value is None or not value.is_valid:
        message = f"The {parameter} must be a constant interval, such as INTERVAL 5 MINUTES."
        raise tokens.create_error(span.start, message)
    months, days, nanoseconds = value.as_py()
    micros: int = days * DAY + nanoseconds // 1_000
    if months:
        problem = "cannot be in months or years, whose lengths vary. Group by date_trunc instead"
    elif micros > _MAX_MICROS:
        problem = "is too long"
    elif micros < min_micros:
        problem = "must be positive" if min_micros else "cannot be negative"
    else:
        return micros
    raise tokens.create_error(span.start, f"The {parameter} {problem}.")
