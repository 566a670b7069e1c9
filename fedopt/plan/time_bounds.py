"""Derives from comparisons the bounds on the difference between two time columns."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from fedopt.plan.expressions import Call, Column, Constant, Expression
from fedopt.plan.time_domain import DAY, MAX_CLOCK_CHANGE
from fedopt.plan.types import INTERVAL


class DurationRange(NamedTuple):
    """The inclusive range of an interval's length. Months, and days in a time zone, vary in length."""

    min_micros: int
    max_micros: int


class TimeConstraint(NamedTuple):
    """The constraint `later - earlier <= max_difference`, in microseconds."""

    later: Column
    earlier: Column
    max_difference: int


class TimeShift(NamedTuple):
    """The value `column + micros`."""

    column: Column
    micros: int


class _LinearForm(NamedTuple):
    """A sum of time columns, each with an integer coefficient, plus a constant duration."""

    coefficients: Counter[Column]
    constant: DurationRange


def evaluate_duration_range(interval: Expression, *, is_zoned: bool) -> DurationRange | None:
    """Return the possible lengths of `interval`, or None if it is not a valid constant interval.

    `is_zoned` says that it is added to a zoned time, where a day can include a clock change.
    """
    if not isinstance(interval, Constant) or interval.type.name not in ("INTERVAL", "VARCHAR"):
        return None
    value = interval.evaluate(INTERVAL)
    if value is None or not value.is_valid:
        return None
    months, days, nanoseconds = value.as_py()
    spans_clock_change = is_zoned and interval.context.time_zone != "UTC" and (months or days)
    margin = MAX_CLOCK_CHANGE if spans_clock_change else 0
    fixed_micros = days * DAY + nanoseconds // 1_000
    min_month_micros, max_month_micros = sorted((28 * months * DAY, 31 * months * DAY))
    return DurationRange(min_month_micros + fixed_micros - margin, max_month_micros + fixed_micros + margin)


def match_time_shift(value: Expression) -> TimeShift | None:
    """Return `value` as a time column plus a duration of fixed length, or None if it has another form."""
    if not value.type.is_temporal:
        return None
    form = _to_linear_form(value, is_zoned=value.type.is_zoned)
    if (
        form is None
        or list(form.coefficients.values()) != [1]
        or form.constant.min_micros != form.constant.max_micros
    ):
        return None
    (column,) = form.coefficients
    return TimeShift(column, form.constant.min_micros)


def extract_time_constraints(condition: Expression) -> Iterator[TimeConstraint]:
    """Yield the constraints that `condition` implies, such as `a.ts <= b.ts + INTERVAL 1 MINUTE`.

    A constraint may be weaker than the condition, where an interval varies in length.
    """
    if not isinstance(condition, Call) or condition.name not in ("<", "<=", "=", ">=", ">"):
        return
    left, right = condition.arguments
    is_zoned = any(argument.type.is_zoned or argument.type == INTERVAL for argument in (left, right))
    difference = _add_linear_forms(left, right, right_sign=-1, is_zoned=is_zoned)
    if difference is None or sorted(difference.coefficients.values()) != [-1, 1]:
        return
    subtracted, added = sorted(difference.coefficients, key=difference.coefficients.__getitem__)
    if subtracted.type.is_zoned != added.type.is_zoned and condition.context.time_zone != "UTC":
        return
    has_nanoseconds = subtracted.type.has_nanoseconds or added.type.has_nanoseconds
    strict_margin = 1 if condition.name in ("<", ">") and not has_nanoseconds else 0
    if condition.name in ("<", "<=", "="):
        yield TimeConstraint(added, subtracted, -difference.constant.min_micros - strict_margin)
    if condition.name in (">", ">=", "="):
        yield TimeConstraint(subtracted, added, difference.constant.max_micros - strict_margin)


def _to_linear_form(value: Expression, *, is_zoned: bool) -> _LinearForm | None:
    """Return `value` as a sum of time columns and constant intervals, or None if it has another form.

    `is_zoned` widens the range of days and months by a clock change, as in `evaluate_duration_range`.
    """
    match value:
        case Column() if value.type.is_temporal:
            return _LinearForm(Counter({value: 1}), DurationRange(0, 0))
        case Constant():
            length = evaluate_duration_range(value, is_zoned=is_zoned)
            return _LinearForm(Counter(), length) if length else None
        case Call(name="+" | "-", arguments=(left, right)):
            return _add_linear_forms(
                left, right, right_sign=1 if value.name == "+" else -1, is_zoned=is_zoned
            )
    return None


def _add_linear_forms(
    left: Expression, right: Expression, *, right_sign: int, is_zoned: bool
) -> _LinearForm | None:
    """Return `left + right_sign * right` as a sum of time columns and constant intervals.

    Return None if an operand has another form. `is_zoned` widens the range of days and months by a clock
    change.
    """
    left_form = _to_linear_form(left, is_zoned=is_zoned)
    if left_form is None:
        return None
    right_form = _to_linear_form(right, is_zoned=is_zoned)
    if right_form is None:
        return None
    coefficients = left_form.coefficients.copy()
    for column, coefficient in right_form.coefficients.items():
        coefficients[column] += right_sign * coefficient
    min_micros, max_micros = sorted(right_sign * micros for micros in right_form.constant)
    constant = DurationRange(
        left_form.constant.min_micros + min_micros, left_form.constant.max_micros + max_micros
    )
    return _LinearForm(coefficients, constant)
