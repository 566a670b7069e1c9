"""Evaluates a query's row checks on a batch, so that no operator receives a row on which it would fail."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fedopt.common.duckdb_connection import DatabasePool
from fedopt.connectors.source_batch import RowError
from fedopt.engines.db.batch_sql import ExpressionEvaluator
from fedopt.engines.spe.expressions import compile_expression
from fedopt.errors import ExecutionError
from fedopt.execution.batch import Batch, Booleans, Integers, find_true_rows
from fedopt.execution.batch_config import LARGE_BATCH_ROWS, BatchConfig
from fedopt.plan.expressions import Column, Expression, collect_columns
from fedopt.plan.passthrough.row_wise_calls import PassthroughCall
from fedopt.plan.row_checks import RowChecks, Selection
from fedopt.runtime.bad_rows.failing_rows import (
    NO_INDEXES,
    create_row_error,
    describe_failure,
    describe_operands,
    evaluate_expression,
    evaluate_tolerantly,
)
from fedopt.runtime.bad_rows.table_lookups import GetTable, find_matched_rows

_MAX_NEW_CAUSES_PER_BATCH = 4
"""Finding a cause takes several calls to DuckDB, so further rows get only the expression and its operands."""
_MAX_CACHED_CAUSES = 1_024


class FailedCheck(NamedTuple):
    """The rows of a screened batch on which one expression fails."""

    expression: Expression
    indexes: Integers
    """The rows on which `expression` fails, as ascending indexes into the screened batch."""
    operands: Batch
    """Those rows, with the columns that `expression` reads."""
    selection: Selection | None = None
    """The conditions under which the query evaluates `expression`."""
    is_certain: bool = False
    """Whether no join or other stateful operator could drop these rows before they reach `expression`."""

    def select_rows(self, mask: Booleans) -> FailedCheck:
        """Return a copy with only the failing rows for which `mask`, parallel to `indexes`, is true."""
        rows = np.flatnonzero(mask)
        return self._replace(indexes=self.indexes[rows], operands=self.operands.select(rows))


class _RowSubset(NamedTuple):
    """Some rows of the screened batch, with the values computed for them so far."""

    batch: Batch
    indexes: Integers

    def select_rows(self, rows: Integers) -> _RowSubset:
        """Return the rows at the indexes `rows` of this subset, not of the screened batch."""
        return _RowSubset(self.batch.select(rows), self.indexes[rows])


class RowScreen:
    """Evaluates the `RowChecks` of one input on its batches, to find the rows on which a query fails."""

    def __init__(
        self, checks: RowChecks, get_table: GetTable = lambda _: None, *, stops_early: bool = False
    ) -> None:
        """Prepare to evaluate `checks`, with the tables of their lookup joins from `get_table`.

        With `stops_early`, only the first row of each `FailedCheck` is guaranteed to fail.
        """
        self._checks = checks
        self._get_table = get_table
        self._stops_early = stops_early
        self._evaluators: dict[Expression, ExpressionEvaluator] = {}
        self._databases = DatabasePool()
        self._descriptions: dict[str, str] = {}
        expressions = [*checks.definitions.values(), *_collect_conditions(checks.root)]
        for lookup in checks.lookups.values():
            expressions += lookup.row_keys
        used_columns = collect_columns(*expressions)
        self.input_columns = [column for column in checks.input_columns if column in used_columns]

    def remove_failing_rows(self, batch: Batch) -> tuple[Batch, dict[int, RowError]]:
        """Return the rows of `batch` on which no operator can fail, and the errors of the bad rows by index.

        A failing row that a later filter excludes is dropped without an error: it cannot affect the result.
        """
        failures = self._evaluate_checks(batch)
        if not failures:
            return batch, {}
        failed_indexes = np.unique(np.concatenate([failure.indexes for failure in failures]))
        unfiltered_indexes = self._find_unfiltered_rows(batch, failed_indexes)
        row_errors: dict[int, RowError] = {}
        for failure in failures:
            is_unfiltered = np.isin(failure.indexes, unfiltered_indexes)
            bad_rows = self._apply_lookups(batch, failure.select_rows(is_unfiltered))
            problems = self._describe_rows(bad_rows.expression, bad_rows.operands)
            for index, problem in zip(bad_rows.indexes.tolist(), problems, strict=True):
                row_errors.setdefault(index, create_row_error(bad_rows.expression, problem))
        bad_indexes = np.fromiter(row_errors, np.int64, len(row_errors))
        removed_indexes = np.union1d(np.setdiff1d(failed_indexes, unfiltered_indexes), bad_indexes)
        return batch.select(np.delete(np.arange(batch.length), removed_indexes)), row_errors

    def find_failures(self, batch: Batch) -> list[FailedCheck]:
        """Return the rows of `batch` on which an operator fails, unless a join of streams drops them."""
        return [self._apply_lookups(batch, failure) for failure in self._evaluate_checks(batch)]

    def _evaluate_checks(self, batch: Batch) -> list[FailedCheck]:
        """Return the failures of each check on the rows of `batch` that pass the conditions before it.

        Lookup conditions are treated as passed. `_apply_lookups` evaluates them for the failing rows.
        """
        failures: list[FailedCheck] = []
        pending = [
            (self._checks.root, _RowSubset(batch.project(self.input_columns), np.arange(batch.length)))
        ]
        while pending:
            selection, subset = pending.pop()
            # An error that no single row causes is for the operator to report, to the query that it concerns.
            with contextlib.suppress(ExecutionError):
                for column, is_certain in selection.checks.items():
                    subset, failure = self._compute_column(subset, column)
                    if failure:
                        failures.append(failure._replace(selection=selection, is_certain=is_certain))
                for (condition, expected), child in selection.children.items():
                    if not child.has_checks:
                        continue
                    if condition in self._checks.lookups:
                        pending.append((child, subset))  # A lookup is worth its cost only for a failing row.
                    else:
                        subset, _ = self._compute_column(subset, condition)
                        rows = _find_matching_rows(subset.batch.get_array(condition), expected=expected)
                        pending.append((child, subset.select_rows(rows)))
        return failures

    def _apply_lookups(self, batch: Batch, failure: FailedCheck) -> FailedCheck:
        """Return `failure` with only the rows that the joins with tables pass on to its expression.

        If a lookup cannot be evaluated, its rows stay and `is_certain` becomes false.
        """
        if failure.selection is None:
            return failure
        for condition, expected in failure.selection.conditions:
            if condition in self._checks.lookups and len(failure.indexes):
                excluded = self._find_excluded_rows(batch, failure.indexes, condition, expected=expected)
                if excluded is None:
                    failure = failure._replace(is_certain=False)
                else:
                    failure = failure.select_rows(~np.isin(failure.indexes, excluded))
        return failure

    def _find_unfiltered_rows(self, batch: Batch, indexes: Integers) -> Integers:
        """Return those `indexes` of `batch` whose rows the query's filters do not exclude.

        Conditions are tested in any order, and one that fails to evaluate excludes no row.
        """
        excluded_rows: dict[tuple[Column, bool], Integers | None] = {}
        unfiltered = NO_INDEXES
        for selection in self._checks.exits:
            remaining = indexes
            for condition, expected in selection.conditions:
                key = (condition, expected)
                if key not in excluded_rows:
                    excluded_rows[key] = self._find_excluded_rows(
                        batch, indexes, condition, expected=expected
                    )
                excluded = excluded_rows[key]
                if excluded is not None:
                    remaining = np.setdiff1d(remaining, excluded, assume_unique=True)
            unfiltered = np.union1d(unfiltered, remaining)
        return unfiltered

    def _find_excluded_rows(
        self, batch: Batch, indexes: Integers, condition: Column, *, expected: bool
    ) -> Integers | None:
        """Return those of `indexes` for which `condition` succeeds and its truth differs from `expected`.

        Return None if that is unknown, because the error depends on no row or the table is unavailable.
        """
        subset = _RowSubset(batch.project(self.input_columns).select(indexes), indexes)
        lookup = self._checks.lookups.get(condition)
        columns = lookup.row_keys if lookup else [condition]
        try:
            for column in columns:
                subset, _ = self._compute_column(subset, column)
        except ExecutionError:
            return None
        if not lookup:
            return subset.indexes[
                _find_matching_rows(subset.batch.get_array(condition), expected=not expected)
            ]
        table = self._get_table(lookup)
        if table is None:
            return None
        matched = find_matched_rows(lookup, subset.batch, table)
        return np.delete(subset.indexes, matched) if expected else subset.indexes[matched]

    def _compute_column(self, subset: _RowSubset, column: Column) -> tuple[_RowSubset, FailedCheck | None]:
        """Return `subset` with `column` added, and the failure of that column's expression, if any.

        Operands are computed first. The rows on which the expression or an operand fails are removed.
        """
        if column in subset.batch.columns:
            return subset, None
        expression = self._checks.definitions[column]
        operands = collect_columns(expression)
        for operand in operands:
            subset, _ = self._compute_column(subset, operand)
        batch = subset.batch.project(operands)
        values, failed_indexes = evaluate_tolerantly(
            expression, batch, self._evaluate, stops_early=self._stops_early
        )
        subset = _RowSubset(subset.batch.with_columns({column: values}), subset.indexes)
        if not len(failed_indexes):
            return subset, None
        failure = FailedCheck(expression, subset.indexes[failed_indexes], batch.select(failed_indexes))
        return subset.select_rows(np.delete(np.arange(batch.length), failed_indexes)), failure

    def _evaluate(self, expression: Expression, batch: Batch) -> pa.Array:
        """Evaluate `expression` on `batch`, keeping a connection open for each expression that needs DuckDB.

        The open connection nearly halves the cost of a small batch.
        """
        if isinstance(expression, PassthroughCall) or compile_expression(expression):
            return evaluate_expression(expression, batch)
        if expression not in self._evaluators:
            self._evaluators[expression] = ExpressionEvaluator(
                expression, BatchConfig(LARGE_BATCH_ROWS), self._databases
            )
        return self._evaluators[expression](batch)

    def _describe_rows(self, expression: Expression, operands: Batch) -> Sequence[str]:
        """Return a message for each row of `operands`, on all of which `expression` fails.

        Only cached messages and the first `_MAX_NEW_CAUSES_PER_BATCH` others include the engine's cause.
        """
        if not operands.length:
            return ()
        if len(self._descriptions) > _MAX_CACHED_CAUSES:
            self._descriptions = {}
        descriptions = self._descriptions
        summaries = describe_operands(expression, operands)
        remaining_count = _MAX_NEW_CAUSES_PER_BATCH
        problems = []
        for index, summary in enumerate(summaries):
            problem = descriptions.get(summary)
            if problem is None and remaining_count:
                problem = describe_failure(expression, operands.slice(index, index + 1))
                remaining_count -= 1
                if "…" not in summary:  # A truncated value may stand for others, with another cause.
                    descriptions[summary] = problem
            problems.append(problem or summary)
        return problems


def create_screen(checks: RowChecks | None, get_table: GetTable) -> RowScreen | None:
    """Return a `RowScreen` that finds the rows which fail `checks`, or None if no check can fail.

    `get_table` supplies the joined tables, which show whether a row reaches a checked expression.
    """
    return RowScreen(checks, get_table) if checks and checks.root.has_checks else None


def _find_matching_rows(values: pa.Array, *, expected: bool) -> Integers:
    """Return the indexes of the `values` whose truth equals `expected`. NULL counts as false."""
    rows = find_true_rows(values)
    return rows if expected else np.delete(np.arange(len(values)), rows)


def _collect_conditions(root: Selection) -> list[Column]:
    """Return the Boolean columns that select rows anywhere in the tree of selections below `root`."""
    conditions = []
    pending = [root]
    while pending:
        selection = pending.pop()
        conditions += [condition for condition, _ in selection.children]
        pending += selection.children.values()
    return conditions
