"""Stateless operators: filters, projections, and anything else that maps one batch to batches."""

from collections.abc import Callable, Iterable, Sequence

import pyarrow as pa

from fedopt.engines.spe.expressions import CompiledExpression, compile_supported_expression
from fedopt.errors import ExecutionError
from fedopt.execution.batch import Batch, ColumnarValue, find_true_rows
from fedopt.execution.operator import Message, Operator
from fedopt.plan.expressions import Column, Expression
from fedopt.plan.nodes import Project
from fedopt.plan.physical.stages import Edge

type BatchTransform = Callable[[Batch], Iterable[Batch]]
"""Maps a non-empty batch to any number of non-empty batches."""


class ExpressionError(ExecutionError):
    """Carries the expression that failed and its input, from which the runtime finds the offending row."""

    expression: Expression
    batch: Batch

    @classmethod
    def from_error(cls, error: ExecutionError, expression: Expression, batch: Batch) -> ExpressionError:
        """Return a copy of `error` that records the failed `expression` and its input `batch`."""
        expression_error = cls(*error.args)
        expression_error.expression = expression
        expression_error.batch = batch
        return expression_error


class CalcOperator(Operator):
    """Applies `transform` to each batch.

    Time contract: rows leave at once and in order, with their weights, and watermarks pass unchanged.
    """

    def __init__(self, edge: Edge, transform: BatchTransform) -> None:
        self.inputs = (edge,)
        self._transform = transform

    def process_batch(self, port: int, batch: Batch) -> Iterable[Message]:
        return self._transform(batch)


def create_filter(conditions: Sequence[Expression], output_columns: Sequence[Column]) -> BatchTransform:
    """Return a transform to `output_columns` of the rows that meet all `conditions`.

    Each condition is evaluated only on the rows that met the earlier ones.
    """
    predicates = [_compile_with_error_context(condition) for condition in conditions]

    def filter_batch(batch: Batch) -> Iterable[Batch]:
        for predicate in predicates:
            is_match = predicate(batch)
            if isinstance(is_match, pa.Array):
                match_count = is_match.true_count
            else:
                match_count = batch.length if is_match.as_py() else 0
            if not match_count:
                return ()
            if predicate is predicates[-1] and _are_constant(batch, output_columns):
                return (Batch(batch.project(output_columns).columns, match_count),)
            if match_count < batch.length:
                batch = batch.select(find_true_rows(is_match))
        return (batch.project(output_columns).materialize(),)

    return filter_batch


def create_projection(node: Project, output_columns: Sequence[Column]) -> BatchTransform:
    """Return a transform that adds the computed columns of `node`, and keeps `output_columns` of the rest."""
    expressions = {
        column: _compile_with_error_context(expression) for column, expression in node.computed.items()
    }
    forwarded_columns = [column for column in output_columns if column not in expressions]

    def project_batch(batch: Batch) -> Iterable[Batch]:
        computed_columns = {column: evaluate(batch) for column, evaluate in expressions.items()}
        return (batch.project(forwarded_columns).with_columns(computed_columns),)

    return project_batch


def _are_constant(batch: Batch, columns: Sequence[Column]) -> bool:
    """Return whether `batch` stores each of `columns` as a scalar."""
    return all(isinstance(batch.columns[column], pa.Scalar) for column in columns)


def _compile_with_error_context(expression: Expression) -> CompiledExpression:
    """Compile `expression` so that a failure raises `ExpressionError`."""
    compiled_expression = compile_supported_expression(expression)

    def evaluate(batch: Batch) -> ColumnarValue:
        try:
            return compiled_expression(batch)
        except ExecutionError as error:
            raise ExpressionError.from_error(error, expression, batch) from error.__cause__

    return evaluate
