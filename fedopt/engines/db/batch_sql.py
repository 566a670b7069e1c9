"""Evaluates in DuckDB what reads no stream: subplans over tables, and expressions over one batch."""

import timeit
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import pyarrow as pa

from fedopt.common.duckdb_connection import ERRORS, DatabasePool, get_error_message, run_query
from fedopt.engines.db.connection import DuckDBSession
from fedopt.engines.db.table_stream import TableStream, load_or_stream
from fedopt.engines.db.unparser import Unparser
from fedopt.engines.db.window_sql import add_window_assignment
from fedopt.errors import ExecutionError
from fedopt.execution.batch import Batch, to_table
from fedopt.execution.batch_config import BatchConfig
from fedopt.plan.expressions import Column, Expression, collect_columns, get_context
from fedopt.plan.nodes import (
    Aggregate,
    DecodeChangelog,
    Filter,
    Join,
    Limit,
    Node,
    Over,
    Project,
    Rename,
    Scan,
    Sort,
    Union,
    Upsert,
    Window,
    count_consumers,
    walk_post_order,
)
from fedopt.plan.physical.stages import Stage
from fedopt.plan.types import relabel_time_zones

_INPUT_VIEW = "_rows"
_SINGLE_PASS_NODES = (
    Aggregate,
    DecodeChangelog,
    Filter,
    Join,
    Limit,
    Over,
    Project,
    Rename,
    Scan,
    Sort,
    Union,
    Upsert,
)
"""The nodes whose SQL reads each of their inputs once."""


class TableSql:
    """The statement of a stage that reads only tables."""

    def __init__(self, stage: Stage) -> None:
        self._unparser = Unparser()
        self._is_single_pass = _is_single_pass(stage.node)
        self._view_names: dict[Scan, str] = {}
        self._sql = self._unparser.finish(self._add_subplan(stage.node), stage.columns)

    def __str__(self) -> str:
        return self._sql

    def load_inputs(self, read_scan: Callable[[Scan], Iterable[Batch]]) -> dict[str, pa.Table | TableStream]:
        """Read each scan with `read_scan`, and return its rows by view name.

        An input above `MAX_LOADED_BYTES` is a lazy `TableStream` if the statement reads every source once.
        """
        inputs = {}
        for scan, view_name in self._view_names.items():
            column_names = self._unparser.get_column_names(scan.columns)
            if self._is_single_pass:
                inputs[view_name] = load_or_stream(read_scan(scan), column_names)
            else:
                inputs[view_name] = to_table(list(read_scan(scan)), column_names)
        return inputs

    def _add_subplan(self, node: Node) -> str:
        """Add the CTEs of `node` and its descendants, with a view for each scan.

        Return the name of the result.
        """
        if isinstance(node, Scan):
            view_name = self._view_names.setdefault(node, f"_table_{len(self._view_names) + 1}")
            return self._unparser.add_input(view_name, node.columns)
        inputs = [self._add_subplan(child) for child in node.inputs]
        if isinstance(node, Window):
            return add_window_assignment(self._unparser, inputs[0], node, node.columns)
        return self._unparser.add_node(node, inputs, node.columns)


def _is_single_pass(root: Node) -> bool:
    """Return whether the SQL for the plan `root` reads each of its sources exactly once.

    This requires a tree of `_SINGLE_PASS_NODES` in which no source is scanned twice.
    """
    nodes = list(walk_post_order(root))
    source_names = [node.source.lower() for node in nodes if isinstance(node, Scan)]
    is_tree = all(count == 1 for count in count_consumers(root).values())
    has_distinct_sources = len(set(source_names)) == len(source_names)
    return is_tree and has_distinct_sources and all(isinstance(node, _SINGLE_PASS_NODES) for node in nodes)


class _ExpressionSql(NamedTuple):
    """The statement that evaluates one expression on the rows of `_INPUT_VIEW`."""

    sql: str
    column_names: Mapping[Column, str]
    result: Column


class ExpressionEvaluator:
    """Evaluates one expression on many batches, through a connection that stays open."""

    def __init__(
        self, expression: Expression, config: BatchConfig, databases: DatabasePool | None = None
    ) -> None:
        """Connect to an instance of `databases`, or to a private instance if that is None."""
        self._sql, self._column_names, self._result = _build_expression_sql(expression)
        self._session = DuckDBSession(
            get_context(expression), config, reorders_joins=False, preserves_order=True, databases=databases
        )

    def __call__(self, batch: Batch) -> pa.Array:
        """Return the expression's value for each row of `batch`. Raises `ExecutionError` if DuckDB fails."""
        inputs = {_INPUT_VIEW: to_table([batch], self._column_names)}
        batches = list(self._session.run(self._sql, inputs, [self._result]))
        return Batch.concat(batches or [Batch.create_empty([self._result])]).get_array(self._result)

    def measure_call_overhead(self) -> float:
        """Time two calls on an empty batch, and return the shorter in seconds, or 0 if a call fails."""
        try:
            # The first call also loads code.
            return min(
                timeit.repeat(lambda: self(Batch.create_empty(self._column_names)), repeat=2, number=1)
            )
        except ExecutionError:  # An error may be raised only for a row.
            return 0

    def interrupt(self) -> None:
        """Cancel the running call. This may be called from any thread."""
        self._session.interrupt()

    def close(self) -> None:
        self._session.close()


def evaluate_in_duckdb(expression: Expression, batch: Batch) -> pa.Array:
    """Return the value of `expression` for each row of `batch`, computed in the shared DuckDB instance.

    Raises `ExecutionError` if DuckDB fails.
    """
    sql, column_names, result = _build_expression_sql(expression)
    try:
        table = run_query(sql, {_INPUT_VIEW: to_table([batch], column_names)}, get_context(expression))
    except ERRORS as error:
        raise ExecutionError(get_error_message(error)) from error
    return relabel_time_zones(table.column(0).combine_chunks(), result.type.arrow)


def _build_expression_sql(expression: Expression) -> _ExpressionSql:
    """Build a `SELECT` that evaluates `expression` for each row of `_INPUT_VIEW`.

    The result also has the SQL names of the input columns, and the output column.
    """
    unparser = Unparser()
    result = Column("result", expression.type)
    column_names = unparser.get_column_names(collect_columns(expression))
    source = unparser.add_input(_INPUT_VIEW, column_names)
    source = unparser.add_cte(
        "value",
        f"SELECT {unparser.format_expression(expression)} AS {unparser.get_column_name(result)}"
        f" FROM {source}",
    )
    return _ExpressionSql(unparser.finish(source, [result]), column_names, result)
