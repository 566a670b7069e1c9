"""Derives from a plan the filters and the limit that the scan of a source may apply early.

The plan is not rewritten: its own filters and limits still run, and a source may ignore the request.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import pyarrow as pa

from fedopt.common.duckdb_connection import ERRORS, run_query
from fedopt.connectors.scan import ColumnFilter, FilterOperator, ScanRequest
from fedopt.connectors.source import BoundedSource, Source
from fedopt.engines.registry import evaluate_expression
from fedopt.errors import SqlError
from fedopt.execution.batch import Batch, find_true_rows
from fedopt.plan.expressions import Call, Column, Constant, Expression, make_call, split_conjuncts, to_sql
from fedopt.plan.fallibility import can_fail
from fedopt.plan.nodes import Filter, Limit, Node, Project, Rename, Scan, walk_post_order
from fedopt.plan.types import VARCHAR, SqlType, relabel_time_zones

_MIRRORED_OPERATORS: Mapping[str, FilterOperator] = {
    "=": "=",
    "<>": "<>",
    "<": ">",
    "<=": ">=",
    ">": "<",
    ">=": "<=",
}
"""For each comparison, the one that holds with its operands swapped."""
_MAX_IN_LIST_LENGTH = 1_000
"""A longer list would cost more to test against statistics than it is likely to save."""


class _Predicate(NamedTuple):
    """A `ColumnFilter` on a column of the plan."""

    column: Column
    operator: FilterOperator
    values: tuple[pa.Scalar, ...] = ()


class FilteredLimit(NamedTuple):
    """A scan is needed only until `row_count` of its rows have passed all `conditions`."""

    conditions: Sequence[Expression]
    row_count: int

    def count_matches(self, batch: Batch) -> int:
        """Return the number of rows of `batch` that pass all `conditions`."""
        for condition in self.conditions:
            if batch.length:
                batch = batch.select(find_true_rows(evaluate_expression(condition, batch))).materialize()
        return batch.length


class ScanPushdown:
    """Analyzes the consumers of the scans in some plans. A shared scan gets only what all of them allow."""

    def __init__(self, roots: Iterable[Node]) -> None:
        self._roots = set(roots)
        self._consumers = defaultdict[Node, list[Node]](list)
        for node in {node for root in self._roots for node in walk_post_order(root)}:
            for input_node in node.inputs:
                self._consumers[input_node].append(node)
        self._predicates: dict[Node, list[_Predicate]] = {}

    def build_request(self, scan: Scan, source: Source) -> ScanRequest:
        """Return the request for `scan`, with a limit or filters if these change no result and no error."""
        request = ScanRequest(list(scan.fields.values()))
        # The rejects file must receive every bad row.
        if not isinstance(source, BoundedSource) or source.options.is_lenient:
            return request
        limit = None if scan.event_times else self._derive_limit(scan)
        if limit is not None:
            return replace(request, limit=limit)
        # If an expression fails on a row, its number is found by reading the source again without filters.
        if not source.accepts_filters or not source.is_repeatable:
            return request
        return replace(
            request,
            filters=self._derive_filters(scan),
            # Exact watermarks are looked up by row number.
            preserves_row_numbers=scan.offset_column is not None or bool(scan.event_times),
            non_null_columns=_list_non_null_columns(scan, source),
        )

    def find_filtered_limit(self, scan: Scan, source: Source) -> FilteredLimit | None:
        """Return the limit of `scan` if its only consumer is a filter, which cannot fail, below a `LIMIT`."""
        if source.options.is_lenient or scan in self._roots or len(self._consumers[scan]) != 1:
            return None
        [consumer] = self._consumers[scan]
        if not isinstance(consumer, Filter) or any(map(can_fail, consumer.conditions)):
            return None
        limit = self._derive_limit(consumer)
        return None if limit is None else FilteredLimit(consumer.conditions, limit)

    def _derive_filters(self, scan: Scan) -> list[ColumnFilter]:
        """Return filters that every row of `scan` must pass to affect a result."""
        return [
            ColumnFilter(scan.fields[column], operator, values)
            for column, operator, values in self._collect_predicates(scan)
            if column in scan.fields
        ]

    def _derive_limit(self, node: Node) -> int | None:
        """Return how many leading rows of `node` its consumers use, or None if they may use all."""
        if node in self._roots or not self._consumers[node]:
            return None
        max_limit = 0
        for consumer in self._consumers[node]:
            match consumer:
                case Limit() if consumer.count is not None:
                    limit: int | None = consumer.count + consumer.offset
                case Project() | Rename():
                    limit = self._derive_limit(consumer)
                case _:
                    limit = None
            if limit is None:
                return None
            max_limit = max(max_limit, limit)
        return max_limit

    def _collect_predicates(self, node: Node) -> list[_Predicate]:
        """Return the predicates on the output of `node` that all its consumers apply."""
        if node not in self._predicates:
            consumers = () if node in self._roots else self._consumers[node]
            self._predicates[node] = _intersect_lists(list(map(self._collect_input_predicates, consumers)))
        return self._predicates[node]

    def _collect_input_predicates(self, consumer: Node) -> list[_Predicate]:
        """Return the predicates that an input row of `consumer` must pass to affect a result or raise."""
        match consumer:
            case Filter():
                predicates: list[_Predicate] = []
                for condition in consumer.conditions:
                    if can_fail(condition):  # It must still see the rows that later conditions remove.
                        return predicates
                    predicates += filter(None, map(_parse_predicate, split_conjuncts(condition)))
                return predicates + self._collect_predicates(consumer)
            case Project() if not any(map(can_fail, consumer.computed.values())):
                predicates = self._collect_predicates(consumer)
                return [predicate for predicate in predicates if predicate.column not in consumer.computed]
            case Rename():
                return [
                    predicate._replace(column=consumer.column_mapping[predicate.column])
                    for predicate in self._collect_predicates(consumer)
                ]
            case _:
                return []


def merge_requests(requests: Sequence[ScanRequest], columns: Sequence[str], batch_rows: int) -> ScanRequest:
    """Return the request for `columns` that skips only the rows which all of `requests` allow to skip."""
    if not requests:
        return ScanRequest(columns, batch_rows)
    limits = [request.limit for request in requests if request.limit is not None]
    return ScanRequest(
        columns,
        batch_rows,
        filters=_intersect_lists([request.filters for request in requests]),
        limit=max(limits) if len(limits) == len(requests) else None,
        preserves_row_numbers=any(request.preserves_row_numbers for request in requests),
        non_null_columns={name for request in requests for name in request.non_null_columns},
    )


def _intersect_lists[T](lists: Sequence[Sequence[T]]) -> list[T]:
    """Return the items that are in each of `lists`, or none if there is no list."""
    if not lists:
        return []
    return [item for item in lists[0] if all(item in other for other in lists[1:])]


def _list_non_null_columns(scan: Scan, source: Source) -> list[str]:
    """Return the columns of `scan` in which NULL can make a bad row: event times, and NOT NULL columns."""
    not_null_names = set(map(str.lower, source.options.not_null_columns))
    return [
        name
        for column, name in scan.fields.items()
        if column in scan.event_times or name.lower() in not_null_names
    ]


def _parse_predicate(condition: Expression) -> _Predicate | None:
    """Return `condition` as a predicate on one column, or None if it has another form."""
    if not isinstance(condition, Call):
        return None
    match condition.name, condition.arguments:
        case "is null", (Column() as column,) if _is_filterable(column.type):
            return _Predicate(column, "is null")
        case "not", (Call(name="is null", arguments=(Column() as column,)),) if _is_filterable(column.type):
            return _Predicate(column, "is not null")
        case "in", (Column() as column, *items) if all(isinstance(item, Constant) for item in items):
            return _evaluate_predicate(condition, column, "in", ", ".join(map(to_sql, items)))
        case "in literals", (Column() as column,):  # The binder keeps a long list of literals as text.
            literals_sql = condition.syntax[1].removeprefix(" IN (").removesuffix("))")
            return _evaluate_predicate(condition, column, "in", literals_sql)
        case name, (Column() as column, Constant() as constant) if name in _MIRRORED_OPERATORS:
            return _evaluate_predicate(condition, column, cast("FilterOperator", name), constant.sql)
        case name, (Constant() as constant, Column() as column) if name in _MIRRORED_OPERATORS:
            return _evaluate_predicate(condition, column, _MIRRORED_OPERATORS[name], constant.sql)
    return None


def _evaluate_predicate(
    condition: Call, column: Column, operator: FilterOperator, constants_sql: str
) -> _Predicate | None:
    """Return the predicate `column operator constants`, with the constants in the type of `column`.

    `constants_sql` is their comma-separated SQL, evaluated in the session context of `condition`. Return None
    if there are too many, they fail or are NaN, or DuckDB would cast the column to compare it, which may
    round it.
    """
    if not _is_filterable(column.type) or constants_sql.count(",") >= _MAX_IN_LIST_LENGTH:
        return None
    syntax = ["coalesce(", f", {constants_sql})"]
    try:
        if make_call("", syntax, [column], context=condition.context).type != column.type:
            return None
        # The first element gives the list the column's type.
        sql = f"SELECT unnest([{column.type.build_cast_sql('NULL')}, {constants_sql}])"
        table = run_query(sql, context=condition.context)
        if column.type.is_decimal:
            # A list rounds to fit 38 digits, whereas a comparison keeps the constant's scale.
            exact_table = run_query(f"SELECT unnest([NULL, {constants_sql}])", context=condition.context)
            if exact_table.column(0).to_pylist() != table.column(0).to_pylist():
                return None
    except (SqlError, *ERRORS):
        return None
    values = relabel_time_zones(table.column(0).combine_chunks(), column.type.arrow).drop_null()
    if column.type.is_float and any(map(math.isnan, values.to_pylist())):
        return None
    if not len(values):  # No row passes a comparison with NULL.
        return _Predicate(column, "in")
    return _Predicate(column, operator, tuple(values))


def _is_filterable(sql_type: SqlType) -> bool:
    """Return whether values of `sql_type` compare in DuckDB as `ColumnFilter` specifies."""
    return sql_type.is_number or sql_type.is_temporal or sql_type == VARCHAR or sql_type.name == "BOOLEAN"
