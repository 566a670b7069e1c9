"""Finds the rows of a batch on which an expression fails, and describes the failure."""

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedopt.common.duckdb_connection import ERRORS, get_error_message, run_query
from fedopt.connectors.casting.schema_adapter import scatter_values
from fedopt.connectors.source_batch import RowError, bisect_failing_rows
from fedopt.engines import registry
from fedopt.engines.db.unparser import Unparser
from fedopt.errors import Error, ExecutionError
from fedopt.execution.batch import Batch, Integers, find_true_rows, to_table
from fedopt.plan.expressions import Call, Column, Expression, collect_columns, make_call, make_cast, to_sql
from fedopt.plan.passthrough.row_wise_calls import PassthroughCall
from fedopt.plan.row_checks import ConstraintCall
from fedopt.plan.types import VARCHAR

TRY_ADVICE = "To get NULL instead, put TRY(...) around the expression."
NO_INDEXES: Integers = np.empty(0, np.int64)
_MAX_VALUE_LENGTH = 80
_MAX_TEXT_LENGTH = 400
_MAX_OPERAND_COUNT = 8
_CONDITIONAL_FUNCTIONS = ("case", "if", "coalesce", "ifnull")
_NULL_CHECK_FALLBACK = re.compile(r", error\('(Column .+ is declared NOT NULL, but [\w ]+)\.'\)\)")


type Evaluate = Callable[[Expression, Batch], pa.Array]


def evaluate_expression(expression: Expression, batch: Batch) -> pa.Array:
    """Evaluate `expression` on `batch`. A `PassthroughCall` is run only for its errors, and returns NULLs."""
    if not isinstance(expression, PassthroughCall):
        return registry.evaluate_expression(expression, batch)
    unparser = Unparser()
    columns = expression.parameters
    names = unparser.get_column_names(columns)
    result = unparser.add_node(expression.node, [unparser.add_input("_rows", columns)], expression.results)
    pairs = zip(columns, expression.arguments, strict=True)
    rows = batch.rename({column: argument for column, argument in pairs if isinstance(argument, Column)})
    try:
        run_query(
            unparser.finish(result, expression.results),
            {"_rows": to_table([rows], names)},
            expression.context,
        )
    except ERRORS as error:
        raise ExecutionError(get_error_message(error)) from error
    return pa.nulls(batch.length, pa.bool_())


def evaluate_tolerantly(
    expression: Expression,
    batch: Batch,
    evaluate: Evaluate = evaluate_expression,
    *,
    stops_early: bool = False,
) -> tuple[pa.Array, Integers]:
    """Evaluate `expression` on `batch`, and return its values and the ascending indexes of the failing rows.

    A failing row's value is NULL. With `stops_early`, a search by bisection ends at the first failing row,
    and later rows count as failing. An error that no single row causes is raised.
    """
    if not batch.length:
        return pa.nulls(0, expression.type.arrow), NO_INDEXES
    try:
        return evaluate(expression, batch), NO_INDEXES
    except ExecutionError:
        failed_indexes = _find_with_try(expression, batch)
        if not len(failed_indexes):
            evaluate(expression, batch.slice(0, 0))  # If even this fails, no row is the cause.
            failed_indexes = _find_by_bisection(expression, batch, evaluate, stops_early=stops_early)
        if not len(failed_indexes):
            raise
    remaining_indexes = np.delete(np.arange(batch.length), failed_indexes)
    values, other_failed_indexes = evaluate_tolerantly(
        expression, batch.select(remaining_indexes), evaluate, stops_early=stops_early
    )
    return scatter_values(values, remaining_indexes, batch.length), np.union1d(
        failed_indexes, remaining_indexes[other_failed_indexes]
    )


def _find_with_try(expression: Expression, batch: Batch) -> Integers:
    """Return the indexes of the rows of `batch` on which `expression` fails, using DuckDB's TRY.

    TRY rejects some expressions and does not catch every error, so the result may be incomplete.
    """
    if isinstance(expression, PassthroughCall):
        return NO_INDEXES
    try:
        probe = make_call("", ["(TRY((", ") IS NULL) IS NULL)"], [_replace_error_calls(expression)])
        operands = collect_columns(expression)
        if len(operands) != 1 or not pa.types.is_string(operands[0].type.arrow):
            return find_true_rows(registry.evaluate_expression(probe, batch))
        # Each failure costs DuckDB an exception, and a placeholder such as '-' tends to repeat.
        encoded = pc.dictionary_encode(batch.get_array(operands[0]), null_encoding="encode")
        is_failing = registry.evaluate_expression(
            probe, Batch({operands[0]: encoded.dictionary}, len(encoded.dictionary))
        )
        return find_true_rows(is_failing.take(encoded.indices))
    except Error:
        return NO_INDEXES


def _replace_error_calls(expression: Expression) -> Expression:
    """Return `expression` with each `error()` branch replaced by a cast that always fails.

    DuckDB refuses `error()` inside `TRY`, but accepts the cast.
    """
    if not isinstance(expression, Call):
        return expression
    arguments: list[Expression] = []
    for argument in map(_replace_error_calls, expression.arguments):
        if (
            expression.name in _CONDITIONAL_FUNCTIONS
            and isinstance(argument, Call)
            and argument.name == "error"
        ):
            syntax = ("CAST('error' || ", f" AS BOOLEAN)::VARCHAR::{expression.type.name}")
            arguments.append(Call("", syntax, argument.arguments, expression.type))
        else:
            arguments.append(argument)
    return replace(expression, arguments=tuple(arguments))


def _find_by_bisection(
    expression: Expression, batch: Batch, evaluate: Evaluate, *, stops_early: bool
) -> Integers:
    """Return the indexes of the rows of `batch` on which `evaluate` raises for `expression`.

    With `stops_early`, the search ends at the first failing row, and all later indexes are returned too.
    """

    def evaluate_slice(start: int, stop: int) -> None:
        evaluate(expression, batch.slice(start, stop))

    failures = bisect_failing_rows(evaluate_slice, ExecutionError, 0, batch.length)
    indexes = [index for index, _ in itertools.islice(failures, 1 if stops_early else None)]
    if stops_early and indexes:
        return np.arange(indexes[0], batch.length)
    return np.array(indexes, np.int64)


def find_cause(expression: Expression, row: Batch) -> str | None:
    """Return the engine's message for `expression` on the one-row batch `row`, or None if it succeeds."""
    try:
        evaluate_expression(expression, row)
    except ExecutionError as error:
        message = str(error.__cause__ if isinstance(error.__cause__, pa.ArrowInvalid) else error)
        return strip_internal_details(message)
    return None


def strip_internal_details(message: str) -> str:
    """Return DuckDB's `message` as one truncated line, without a traceback or generated column name."""
    message = message.split("\n\nAt:\n")[0].split(" when casting from source column ")[0]
    message = message.removeprefix("Python exception occurred while executing the UDF: ")
    message = message.removeprefix("ExecutionError: ")
    return _truncate_text(" ".join(message.splitlines()).rstrip(". "), _MAX_TEXT_LENGTH)


def describe_failure(expression: Expression, row: Batch) -> str:
    """Describe the innermost subexpression that fails on `row`, with its operands and the cause."""
    cause = None if _get_constraint_problem(expression) else find_cause(expression, row)
    while cause and isinstance(expression, Call):
        argument = _find_failing_argument(expression, row, cause)
        if argument is None:
            break
        expression = argument
    (description,) = describe_operands(expression, row)
    return f"{description}: {cause}" if cause else description


def _find_failing_argument(call: Call, row: Batch, cause: str) -> Call | None:
    """Return the first argument of `call` that reads a column and fails on `row` with the message `cause`."""
    for argument in call.arguments:
        if isinstance(argument, Call) and collect_columns(argument) and find_cause(argument, row) == cause:
            return argument
    return None


def describe_operands(expression: Expression, batch: Batch) -> Sequence[str]:
    """Return for each row of `batch` a text that names `expression` and the values that it reads."""
    if problem := _get_constraint_problem(expression):
        return [problem] * batch.length
    prefix = f"cannot compute {format_expression(expression)}"
    assignments = []
    for column in collect_columns(expression)[:_MAX_OPERAND_COUNT]:
        texts = registry.evaluate_expression(make_cast(column, VARCHAR), batch).to_pylist()
        is_quoted = not column.type.is_number
        name = _truncate_text(column.name, _MAX_VALUE_LENGTH)
        assignments.append([f"{name} = {_format_value(text, is_quoted=is_quoted)}" for text in texts])
    if not assignments:
        return [prefix] * batch.length
    return [f"{prefix} for {', '.join(row)}" for row in zip(*assignments, strict=True)]


def create_row_error(expression: Expression, problem: str) -> RowError:
    """Return a `RowError` with the message `problem`, for a row on which `expression` fails.

    Its advice suggests TRY, unless `expression` is a generated constraint check.
    """
    return RowError(problem, "" if _get_constraint_problem(expression) else TRY_ADVICE)


def _get_constraint_problem(expression: Expression) -> str | None:
    """Return the violation message if `expression` is a generated constraint check, or else None."""
    match expression:
        case ConstraintCall():
            return expression.problem
        case Call(name="case", arguments=(Column(), Column(), Call() as check)):
            return _get_constraint_problem(check)
        case Call(syntax=("coalesce(", fallback)):
            null_check = _NULL_CHECK_FALLBACK.fullmatch(fallback)
            return null_check[1].replace("''", "'") if null_check else None
    return None


def format_expression(expression: Expression) -> str:
    """Return the SQL of `expression` for an error message, truncated if it is long."""
    if not isinstance(expression, PassthroughCall):
        return _truncate_text(to_sql(expression), _MAX_TEXT_LENGTH)
    sql = " ".join(expression.node.sql.split())
    for view in expression.node.views:
        sql = sql.replace(f"{view.name} AS ", "")  # The alias is the name that the user wrote.
    return _truncate_text(sql, _MAX_TEXT_LENGTH)


def _format_value(text: str | None, *, is_quoted: bool) -> str:
    """Return `text` for a message: truncated, in quotes if `is_quoted`, and `NULL` for None."""
    if text is None:
        return "NULL"
    text = _truncate_text(text, _MAX_VALUE_LENGTH)
    return repr(text) if is_quoted else text


def _truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[:max_length]}…"
