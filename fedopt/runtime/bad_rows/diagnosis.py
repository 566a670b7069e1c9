"""After an operator has failed, finds the source row or at least the expression that caused it."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import duckdb

from fedopt.engines.db.batch_sql import evaluate_in_duckdb
from fedopt.engines.spe.calc import ExpressionError
from fedopt.errors import Error, ExecutionError, InputError
from fedopt.execution.batch import Batch
from fedopt.plan.expressions import Call, Expression, collect_columns, walk_expression
from fedopt.plan.fallibility import can_fail
from fedopt.plan.nodes import (
    BaseJoin,
    DecodeChangelog,
    Filter,
    Node,
    PassthroughQuery,
    Project,
    Scan,
    collect_scans,
    walk_post_order,
)
from fedopt.plan.passthrough.row_wise_calls import PassthroughCall
from fedopt.plan.physical.fragments import Fragment
from fedopt.plan.row_checks import PlanRoot, RowChecks
from fedopt.runtime.bad_rows.failing_rows import (
    TRY_ADVICE,
    create_row_error,
    describe_failure,
    evaluate_tolerantly,
    find_cause,
    format_expression,
    strip_internal_details,
)
from fedopt.runtime.bad_rows.screening import FailedCheck, RowScreen
from fedopt.runtime.bad_rows.table_lookups import GetTable
from fedopt.runtime.memory_tracker import MemoryLimitError
from fedopt.runtime.sources.timestamp_extraction import AcceptedRows

_MAX_COMPARED_ROWS = 200
"""The maximum number of rows to test against the error text, among those that a join may have dropped."""
_MAX_LISTED_EXPRESSIONS = 5

type ReplayRows = Callable[[Scan], Iterable[AcceptedRows]]
"""Returns the rows that a scan has passed on without screening them, as far as they are still available."""


class BadRowError(InputError, ExecutionError):
    """An expression has failed on an input row, whose location the message names."""


class _FailingRow(NamedTuple):
    row_index: int
    expression: Expression
    operands: Batch
    """The row, with the columns that `expression` reads."""


def diagnose_error(
    error: BaseException, fragment: Fragment, root: PlanRoot, replay: ReplayRows, get_table: GetTable
) -> BaseException:
    """Return an error that names the input row or the expression that caused `error`, or else `error`.

    `fragment` raised `error` in the plan under `root`. To find the row, `replay` reads each scan again, and
    `get_table` supplies the joined tables, which show whether a row reaches the failing expression.
    """
    if not isinstance(error, ExecutionError) or isinstance(error, MemoryLimitError):
        return error
    root_node = fragment.root.node
    nodes = walk_post_order(root_node) if root_node.is_table else [stage.node for stage in fragment.stages]
    expressions = _collect_fallible_expressions(nodes)
    if not expressions and not any(isinstance(node, PassthroughQuery | DecodeChangelog) for node in nodes):
        return error
    for scan in collect_scans(root.node):
        # The input may have changed or be malformed further on, which must not hide `error`.
        with contextlib.suppress(Error, OSError):
            checks = RowChecks.derive(scan, root)
            if not checks.root.has_checks:
                continue
            screen = RowScreen(checks, get_table, stops_early=not checks.lookups)
            message = _locate_bad_row(screen, replay(scan), str(error))
            if message:
                return _copy_cause(BadRowError(message), error)
    has_passthrough = any(isinstance(node, PassthroughQuery) for node in nodes)
    if not expressions and has_passthrough and isinstance(error.__cause__, duckdb.DataError):
        message = (
            f"{strip_internal_details(str(error))}. DuckDB runs this query level as written, so a failing row"
            " is neither located nor sent to rejects. For that, compute the expression in a subquery or a"
            f" computed column. {TRY_ADVICE}"
        )
        return _copy_cause(ExecutionError(message), error)
    if not expressions or _is_explicit_error(error, nodes, expressions):
        return error
    if isinstance(error, ExpressionError):
        description = _describe_first_failure(error)
        if not description:
            return _copy_cause(ExecutionError(*error.args), error)
        message = f"{fragment.name} failed: {description}"
    else:
        expression_texts = [
            format_expression(expression) for expression in expressions[:_MAX_LISTED_EXPRESSIONS]
        ]
        if len(expressions) > len(expression_texts):
            expression_texts.append(f"{len(expressions) - len(expression_texts):,} more")
        message = f"{str(error).rstrip('.')}. It computes {'; '.join(expression_texts)}"
    advice = (
        f"{TRY_ADVICE} If it reads one input's row alone, rejects = 'FILE' on that table rejects the row."
    )
    return _copy_cause(ExecutionError(f"{message}. {advice}"), error)


def _describe_first_failure(error: ExpressionError) -> str | None:
    """Describe the first row of `error.batch` that reproduces `error`. Return None if no row does."""
    with contextlib.suppress(Error):
        _, failed_indexes = evaluate_tolerantly(error.expression, error.batch, stops_early=True)
        if len(failed_indexes):
            return describe_failure(error.expression, error.batch.select(failed_indexes[:1]))
    return None


def _copy_cause(new_error: Error, old_error: BaseException) -> Error:
    """Return `new_error` with the `__cause__` of `old_error`, which holds the traceback of a UDF."""
    new_error.__cause__ = old_error.__cause__
    return new_error


def _is_explicit_error(error: Error, nodes: Iterable[Node], expressions: Iterable[Expression]) -> bool:
    """Return whether `error` comes from a SQL `error()` call, so that its message needs no diagnosis.

    `nodes` and `expressions` are those of the failed fragment, in which the call is searched for.
    """
    subexpressions = itertools.chain.from_iterable(map(walk_expression, expressions))
    calls_error = any(isinstance(child, Call) and child.name == "error" for child in subexpressions)
    has_check = calls_error or any(isinstance(node, DecodeChangelog) for node in nodes)
    return has_check and "Invalid Input Error" in str(error.__cause__)


def _collect_fallible_expressions(nodes: Iterable[Node]) -> list[Expression]:
    """Return the distinct conditions and projections of `nodes` that can fail for some row."""
    expressions: list[Expression] = []
    for node in nodes:
        if isinstance(node, Filter | BaseJoin):
            expressions += node.conditions
        elif isinstance(node, Project):
            expressions += node.computed.values()
    return [value for value in dict.fromkeys(expressions) if can_fail(value) and collect_columns(value)]


def _locate_bad_row(screen: RowScreen, batches: Iterable[AcceptedRows], error_text: str) -> str | None:
    """Return the message for the first row in `batches` that fails a check of `screen`, or None.

    A row that a join may have dropped counts only if its failure occurs in `error_text`.
    """
    remaining_count = _MAX_COMPARED_ROWS
    for accepted in batches:
        failing_rows = []
        for failure in screen.find_failures(accepted.batch):
            for row in _iterate_failing_rows(failure):
                if not failure.is_certain and not remaining_count:
                    break
                if failure.is_certain or _reproduces_error(row.expression, row.operands, error_text):
                    failing_rows.append(row)
                    break
                remaining_count -= 1
        if failing_rows:
            row_index, expression, operands = min(failing_rows, key=lambda row: row.row_index)
            row_error = create_row_error(expression, describe_failure(expression, operands))
            return str(row_error.to_input_error(accepted.get_location(row_index)))
    return None


def _iterate_failing_rows(failure: FailedCheck) -> Iterator[_FailingRow]:
    """Yield each row of `failure` with its index, the failing expression and its one-row operands."""
    for position, index in enumerate(failure.indexes):
        yield _FailingRow(int(index), failure.expression, failure.operands.slice(position, position + 1))


def _reproduces_error(expression: Expression, row: Batch, error_text: str) -> bool:
    """Return whether `expression` fails on `row` with a message that occurs in `error_text`."""
    # The operator may have run in either engine, and their messages differ.
    causes = [find_cause(expression, row)]
    try:
        if not isinstance(expression, PassthroughCall):
            evaluate_in_duckdb(expression, row)
    except ExecutionError as error:
        causes.append(strip_internal_details(str(error)))
    error_line = " ".join(error_text.splitlines())
    return any(cause and cause.removesuffix("…") in error_line for cause in causes)
