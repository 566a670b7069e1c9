"""Decides which expressions can raise an error, and so must not see rows that the query's filters exclude."""

import re

from fedopt.plan.expressions import Call, Constant, Expression, iter_calls
from fedopt.plan.types import SqlType

COMPARISONS = ("=", "<>", "<", "<=", ">", ">=", "is distinct from", "is not distinct from")

_LOGICAL_OPERATORS = frozenset({"and", "or", "not"})
_INFALLIBLE_ON_ONE_VARIABLE = frozenset(
    {"is null", "lower", "upper", "length", "trim", "contains"}
    | {"starts_with", "ends_with", "prefix", "suffix", "isnan", "isinf", "isfinite", "year", "month", "day"}
    | {"hour", "minute", "second", "dayofweek", "isodow", "regexp_matches", "regexp_full_match"}
)
_CASTING_TO_COMMON_TYPE = frozenset((*COMPARISONS, "in", "coalesce", "least", "greatest"))
_ARITHMETIC = frozenset({"+", "-", "*", "/", "negate", "abs", "sqrt", "round", "floor", "ceil"})
_MAX_SUBSTRING_DIGITS = 8

# Operators that have no `Call.name` are recognized by their entire syntax, with \0 for each argument.
_STRING_OPERATOR = re.compile(r"\((NOT )?\0 (NOT )?(I?LIKE|\|\|) (\0|'([^']|'')*')\)")
_EXTRACT = re.compile(r"\(EXTRACT\((YEAR|QUARTER|MONTH|WEEK|DAY|DOW|HOUR|MINUTE|SECOND) FROM \0\)\)", re.I)
_STRING_LIST = re.compile(r" IN \((?:'[^']*'|[\s,])*\)\)")


def can_fail(expression: Expression) -> bool:
    """Return whether `expression` may raise an error for some row, or True if that is not known.

    A volatile expression counts as fallible, since it must not be moved either.
    """
    return not all(map(is_infallible_call, iter_calls(expression)))


def is_infallible_call(call: Call) -> bool:
    """Return whether `call` is known to succeed for all values of its non-constant arguments."""
    variable_types = [argument.type for argument in call.arguments if not isinstance(argument, Constant)]
    is_numeric = all(variable_type.is_number for variable_type in variable_types)
    is_temporal = all(variable_type.is_temporal for variable_type in variable_types)
    if call.name == "member":
        return True
    syntax = "\0".join(call.syntax)
    if _STRING_OPERATOR.fullmatch(syntax):
        return all(argument.type.name == "VARCHAR" for argument in call.arguments)
    if _EXTRACT.fullmatch(syntax):
        return is_temporal
    if call.name in ("substring", "substr", "left", "right"):
        text, *positions = call.arguments
        return text.type.name == "VARCHAR" and all(map(_is_small_integer_literal, positions))
    if call.name in _LOGICAL_OPERATORS:  # A string is cast to BOOLEAN, which can fail.
        return all(variable_type.name == "BOOLEAN" for variable_type in variable_types)
    if call.name in _INFALLIBLE_ON_ONE_VARIABLE:  # A pattern that comes from a column can be malformed.
        return len(variable_types) == 1
    if call.name == "in literals":  # A string is cast to the type of the literals, unless they are strings.
        return call.arguments[0].type.name != "VARCHAR" or bool(_STRING_LIST.fullmatch(call.syntax[1]))
    if call.name in _CASTING_TO_COMMON_TYPE:
        return not _has_string_variable_cast(call, variable_types)
    if call.name in ("+", "-") and variable_types and is_temporal:
        # Timestamps overflow only near the year 300,000, but infinite ones cannot be subtracted.
        return len(variable_types) == 1 and not variable_types[0].has_nanoseconds
    if call.name in _ARITHMETIC:
        return call.type.is_float and is_numeric
    if call.name in ("%", "//"):
        divisor = call.arguments[-1]
        return is_numeric and isinstance(divisor, Constant) and divisor.sql.isdigit() and int(divisor.sql) > 0
    if call.name == "case":
        return not _has_implicit_case_cast(call)
    if call.name == "cast":
        return call.type.name == "VARCHAR" or (call.type.name == "DOUBLE" and is_numeric)
    return False


def _is_small_integer_literal(value: Expression) -> bool:
    """Return whether `value` is an unsigned integer literal of at most `_MAX_SUBSTRING_DIGITS` digits."""
    return isinstance(value, Constant) and value.sql.isdigit() and len(value.sql) <= _MAX_SUBSTRING_DIGITS


def _has_string_variable_cast(call: Call, variable_types: list[SqlType]) -> bool:
    """Return whether `call` compares a non-constant string with another type, to which it is then cast."""
    has_string_variable = any(variable_type.name == "VARCHAR" for variable_type in variable_types)
    return has_string_variable and any(argument.type.name != "VARCHAR" for argument in call.arguments)


def _has_implicit_case_cast(call: Call) -> bool:
    """Return whether the CASE expression `call` casts a condition or a non-constant result."""
    conditions = call.arguments[:-1:2]
    results = (*call.arguments[1::2], call.arguments[-1])
    casts_result = any(not isinstance(result, Constant) and result.type != call.type for result in results)
    return casts_result or any(condition.type.name != "BOOLEAN" for condition in conditions)
