"""Decides whether a passthrough query can run on closed windows, by following bounds through DuckDB's plan.

It can if it never combines rows of different windows. So each operator that combines rows, such as an
aggregate, a set operation or an outer join, must see one stream group and separate its windows by a bound.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fedopt.plan.event_time import StateScope, StreamKind, TimeAttributes
from fedopt.plan.expressions import Column
from fedopt.plan.passthrough.duckdb_plan import (
    DuckDBPlan,
    PlanJson,
    get_scanned_indexes,
    get_scanned_table,
    walk_operators,
)
from fedopt.plan.passthrough.expression_lineage import ExpressionTracer, iter_conjuncts
from fedopt.plan.passthrough.traced_relation import (
    CrossWindowError,
    MaybeTraced,
    StreamGroup,
    TracedColumn,
    TracedJoinSide,
    TracedRelation,
    is_window_bound,
)

_RIGHT_PRESERVING_JOINS = frozenset({"RIGHT", "RIGHT_SEMI", "RIGHT_ANTI"})
_NULL_PADDING_JOINS = (frozenset({"FULL", "RIGHT"}), frozenset({"FULL", "LEFT", "SINGLE"}))
"""For the left and the right input, the join types that can replace its columns by NULL."""
_COLUMN_TYPES_KEYS = {
    "EMPTY_RESULT": "return_types",
    "EXPRESSION_GET": "expr_types",
    "CHUNK_GET": "chunk_types",
}
"""For each operator that emits constant rows, the key that lists the types of its columns."""
_UNALIGNED_WINDOWS_MESSAGE = "The query joins rows of different windows. Join them on window_end."


class WindowLineage(NamedTuple):
    """The properties of a passthrough node that never combines rows of different windows."""

    time_attributes: TimeAttributes
    state_scope: StateScope
    input_delays: tuple[int, ...]
    forwarded_columns: Mapping[Column, Column]
    """For a row-wise query, the input column that each result column copies."""
    is_sorted: bool


class _StreamInput(NamedTuple):
    input_index: int
    columns: Sequence[Column]
    time_attributes: TimeAttributes


def trace_window_lineage(
    plan: DuckDBPlan,
    input_columns: Mapping[str, Sequence[Column]],
    input_attributes: Sequence[TimeAttributes],
    results: Sequence[Column],
    *,
    traces_keys: bool = False,
) -> WindowLineage | CrossWindowError:
    """Return the lineage of the `results` of `plan`, or the reason why it cannot run by window.

    `input_columns` has the columns of each input by table name, in the order of `input_attributes`. With
    `traces_keys`, the window bounds of the inputs stand for ordinary keys, which can be NULL.
    """
    streams = {}
    for index, (name, columns) in enumerate(input_columns.items()):
        if input_attributes[index].kind is not StreamKind.TABLE:
            streams[name] = _StreamInput(index, columns, input_attributes[index])
    if not streams or plan.root is None:
        return CrossWindowError(
            "DuckDB's plan does not show how the query combines rows. Write it in simpler steps."
        )
    tracer = _OperatorTracer(streams, ExpressionTracer(plan.time_zone, traces_keys))
    try:
        relation = tracer.trace(plan.root)
    except CrossWindowError as error:
        return error
    if len(relation.columns) != len(results):
        return CrossWindowError(
            "The result columns cannot be traced in DuckDB's plan. Write the query in simpler steps."
        )
    if len(relation.groups) != 1:
        return CrossWindowError(_UNALIGNED_WINDOWS_MESSAGE)
    (delay_by_input,) = relation.groups.values()
    delays = tuple(delay_by_input.get(index, 0) for index in range(len(input_attributes)))
    traced_results = {
        result: column
        for result, column in zip(results, relation.columns, strict=True)
        if column and not column.null_padded_sides
    }
    stream_attributes = [stream.time_attributes for stream in streams.values()]
    if not tracer.combines_rows and len(streams) == 1:
        forwarded = {
            result: column.input_column for result, column in traced_results.items() if column.input_column
        }
        return WindowLineage(
            stream_attributes[0].project(forwarded), StateScope.STATELESS, delays, forwarded, is_sorted=False
        )
    if not all(
        attributes.kind is StreamKind.WINDOWS and attributes.offsets for attributes in stream_attributes
    ):
        return CrossWindowError("The query combines streams that have no windows. Put each in TUMBLE or HOP.")
    offsets = {
        result: column.offset for result, column in traced_results.items() if column.offset is not None
    }
    step = max(attributes.step for attributes in stream_attributes)
    return WindowLineage(
        TimeAttributes(StreamKind.WINDOWS, offsets, step), StateScope.WINDOW, delays, {}, tracer.sorts_rows
    )


class _OperatorTracer:
    """Traces the operators of one plan. Its methods raise `CrossWindowError`."""

    def __init__(self, streams: Mapping[str, _StreamInput], expressions: ExpressionTracer) -> None:
        self.combines_rows = False
        """Whether an output row of a traced operator can depend on several stream rows."""
        self.sorts_rows = False
        self._streams = streams
        self._expressions = expressions
        self._filtering_join_ids: set[int] = set()
        """The MARK joins whose rows are kept only where they have a match."""
        self._ctes: dict[int, TracedRelation] = {}
        self._correlated_values: list[TracedRelation] = []
        """For each enclosing correlated subquery, the outer values for which it is evaluated."""

    def trace(self, operator: PlanJson) -> TracedRelation:
        """Return the lineage of the output of `operator`, and update `combines_rows` and `sorts_rows`.

        Raises `CrossWindowError` if `operator` or a descendant combines windows or is unsupported.
        """
        operator_type = operator["type"].removeprefix("LOGICAL_")
        children = operator.get("children", [])
        match operator_type:
            case "GET":
                return self._trace_scan(operator)
            case "DUMMY_SCAN":
                return TracedRelation.from_table(1)
            case _ if operator_type in _COLUMN_TYPES_KEYS:
                if any(self.trace(child).groups for child in children):
                    raise CrossWindowError(
                        "VALUES cannot depend on a stream. Move its expressions to the select list."
                    )
                return TracedRelation.from_table(len(operator[_COLUMN_TYPES_KEYS[operator_type]]))
            case "DELIM_GET":
                return self._correlated_values[-1].copy()
            case "CTE_REF":
                cte = self._ctes.get(operator.get("cte_index", 0))
                return cte.copy() if cte else TracedRelation.from_table(len(operator["chunk_types"]))
            case "MATERIALIZED_CTE":
                self._ctes[operator.get("table_index", 0)] = self.trace(children[0])
                return self.trace(children[1])
            case "RECURSIVE_CTE":
                if self._has_stream_input(operator):
                    raise CrossWindowError("A recursive query cannot read a stream.")
                return TracedRelation.from_table(operator["column_count"])
            case "UNION" | "EXCEPT" | "INTERSECT":
                relation, *other_inputs = map(self.trace, children)
                for other in other_inputs:
                    relation = self._trace_set_operation(operator_type, relation, other)
                return relation
            case "CROSS_PRODUCT" | "COMPARISON_JOIN" | "ANY_JOIN" | "ASOF_JOIN" | "DELIM_JOIN":
                return self._trace_join(operator_type, operator)
            case "FILTER" if self._expressions.traces_keys and children[0].get("join_type") == "MARK":
                self._record_filtering_join(operator, children[0])
        if len(children) != 1:
            raise _create_unsupported_error(operator_type)
        return self._trace_unary(operator_type, operator, self.trace(children[0]))

    def _record_filtering_join(self, filter_operator: PlanJson, join: PlanJson) -> None:
        """Add the MARK join `join` to `_filtering_join_ids` if `filter_operator` requires a true mark."""
        flag_index = len(join.get("left_projection_map") or self.trace(join["children"][0]).columns)
        for condition in iter_conjuncts(filter_operator.get("expressions", ())):
            if condition["type"] == "BOUND_REF" and condition.get("index", 0) == flag_index:
                self._filtering_join_ids.add(id(join))

    def _trace_scan(self, scan: PlanJson) -> TracedRelation:
        """Return the lineage of a LOGICAL_GET: a stream scan, a table scan, or a per-row table function.

        Each scan of a stream starts a new stream group.
        """
        indexes = get_scanned_indexes(scan)
        if scan.get("children"):  # A table function, such as unnest, that is called for each input row.
            relation = self.trace(scan["children"][0])
            forwarded = [relation.columns[index] for index in scan.get("projected_input", [])]
            return relation.with_columns([*[None] * len(indexes), *forwarded])
        stream = self._streams.get(get_scanned_table(scan) or "")
        if stream is None:
            return TracedRelation.from_table(len(indexes))
        group = StreamGroup()
        offsets = stream.time_attributes.offsets if stream.time_attributes.kind is StreamKind.WINDOWS else {}
        column_by_index = {
            index: TracedColumn(group, offsets.get(column), column)
            for index, column in enumerate(stream.columns)
        }
        return TracedRelation(list(map(column_by_index.get, indexes)), {group: {stream.input_index: 0}})

    def _trace_unary(
        self, operator_type: str, operator: PlanJson, relation: TracedRelation
    ) -> TracedRelation:
        """Return the lineage of the single-input `operator`, given the lineage `relation` of its input.

        `operator_type` lacks the prefix `LOGICAL_`. Raises `CrossWindowError` for an unknown type, a LIMIT or
        SAMPLE of a stream, or an operator that groups or sorts stream rows without a window bound.
        """
        expressions = operator.get("expressions", [])
        trace_all = self._expressions.trace_all
        columns = list(relation.columns)
        match operator_type:
            case "PROJECTION":
                columns = trace_all(expressions, columns)
            case "FILTER":
                relation = self._expressions.apply_conditions(relation, expressions)
                columns = _apply_projection_map(relation.columns, operator.get("projection_map"))
            case "UNNEST":
                columns += [None] * len(expressions)
            case "WINDOW":
                for function in expressions:
                    if not _is_internal_row_number(function):
                        keys = trace_all(function.get("partitions", ()), columns)
                        self._require_bound(relation, keys, "PARTITION BY")
                columns += [None] * len(expressions)
            case "AGGREGATE_AND_GROUP_BY":
                grouping_sets = operator.get("grouping_sets", ())
                columns = trace_all(operator.get("groups", ()), columns)
                for index in range(len(columns)):
                    if not all(index in grouping_set for grouping_set in grouping_sets):
                        columns[index] = None
                clause = "every grouping set" if len(grouping_sets) > 1 else "GROUP BY"
                self._require_bound(relation, columns, clause)
                columns += [None] * (len(expressions) + len(operator.get("grouping_functions", ())))
            case "PIVOT":
                pivot = operator["bound_pivot"]
                column_count = len(pivot["types"])
                columns = columns[: min(pivot.get("group_count", 0), column_count)]
                columns += [None] * (column_count - len(columns))
            case "DISTINCT":
                self._require_bound(relation, trace_all(operator["distinct_targets"], columns), "DISTINCT")
            case "ORDER_BY":
                if not self._expressions.traces_keys:  # A changelog has no order.
                    first_order = operator["orders"][0]
                    sort_keys = [first_order["expression"]] if first_order["type"] == "ASCENDING" else []
                    self._require_bound(relation, trace_all(sort_keys, columns), "front of ORDER BY")
                    self.sorts_rows = True
                columns = _apply_projection_map(columns, operator.get("projections"))
            case "LIMIT" | "SAMPLE":
                if relation.groups:
                    raise CrossWindowError(
                        f"{operator_type} applies across all windows. Number each window's rows with QUALIFY."
                    )
            case _:
                raise _create_unsupported_error(operator_type)
        return relation.with_columns(columns)

    def _require_bound(self, relation: TracedRelation, keys: Sequence[MaybeTraced], clause: str) -> None:
        """Raise `CrossWindowError` unless `relation` has one stream group and `keys` has a window bound.

        This also sets `combines_rows`. It does nothing if `relation` reads no stream. `clause` names the SQL
        clause of `keys` in the message.
        """
        if not relation.groups:
            return
        self.combines_rows = True
        if len(relation.groups) != 1:
            raise CrossWindowError(_UNALIGNED_WINDOWS_MESSAGE)
        if not any(map(is_window_bound, keys)):
            raise CrossWindowError(
                f"The query combines rows of different windows. Put window_end in {clause}."
            )

    def _trace_set_operation(
        self, operation: str, left: TracedRelation, right: TracedRelation
    ) -> TracedRelation:
        """Return the lineage of `left` UNION, EXCEPT or INTERSECT `right`, as named by `operation`.

        The stream groups of the two inputs are merged, and only the window bounds that they have in the same
        column stay traced. Raises `CrossWindowError` unless each input has one group, or `right` is a table
        that can be applied to each window. EXCEPT and INTERSECT also need a window bound among the columns.
        """
        if not right.groups and (operation != "UNION" or not left.groups):
            self._require_bound(left, left.columns, f"the columns of {operation}")
            return left
        if len(left.groups) != 1 or len(right.groups) != 1:
            raise CrossWindowError(f"Each side of {operation} must be one windowed stream.")
        self.combines_rows = True
        bound_pairs = [
            (left_column, right_column)
            for left_column, right_column in zip(left.columns, right.columns, strict=True)
            if left_column and right_column and is_window_bound(left_column) and is_window_bound(right_column)
        ]
        combined = left.concat(right)
        if bound_pairs:
            left_bound, right_bound = max(bound_pairs, key=lambda pair: pair[0].offset or 0)
        elif operation == "UNION":
            left_bound, right_bound = (TracedColumn(group, 0, None) for group in combined.groups)
        else:
            raise CrossWindowError(f"{operation} compares rows of different windows. Select window_end too.")
        combined = combined.merge_groups(left_bound, right_bound)
        width = len(left.columns)
        columns = []
        for left_column, right_column in zip(combined.columns[:width], combined.columns[width:], strict=True):
            is_aligned = left_column and right_column and left_column.offset == right_column.offset
            columns.append(left_column if is_aligned and is_window_bound(right_column) else None)
        return combined.with_columns(columns)

    def _trace_join(self, operator_type: str, join: PlanJson) -> TracedRelation:
        """Trace the inputs of `join`, merge the stream groups that it equates, and return its lineage.

        Raises `CrossWindowError` if a result row depends on the absence of a stream row, as in an outer,
        semi, anti or ASOF join, and the conditions do not align the windows of the two inputs.
        """
        left_operator, right_operator = join["children"]
        left = self.trace(left_operator)
        if operator_type == "DELIM_JOIN":
            right = self._trace_correlated_subquery(join, left)
        else:
            right = self.trace(right_operator)
        join_type = join.get("join_type", "INNER")
        left_width = len(left.columns)
        relation = self._apply_join_conditions(join, left.concat(right), left_width)
        if left.groups and right.groups:
            self.combines_rows = True

        optional = left if join_type in _RIGHT_PRESERVING_JOINS else right
        depends_on_absence = join_type != "INNER" and bool(optional.groups)
        depends_on_absence |= join_type == "FULL" and bool(left.groups)
        # In an ASOF join of any type, one right row can supersede another.
        depends_on_absence |= operator_type == "ASOF_JOIN" and bool(right.groups)
        if depends_on_absence and not len(left.groups) == len(right.groups) == len(relation.groups) == 1:
            raise CrossWindowError(
                "A row's match may lie in any window. Equate window_end of two windowed streams."
            )

        left_columns = _project_join_input(join, 0, relation.columns[:left_width])
        right_columns = _project_join_input(join, 1, relation.columns[left_width:])
        match join_type:
            case "SEMI" | "ANTI":
                return relation.with_columns(left_columns)
            case "MARK":
                return relation.with_columns([*left_columns, None])
            case "RIGHT_SEMI" | "RIGHT_ANTI":
                return relation.with_columns(right_columns)
        return relation.with_columns(left_columns + right_columns)

    def _trace_correlated_subquery(self, join: PlanJson, left: TracedRelation) -> TracedRelation:
        """Return the lineage of the right input of the DELIM_JOIN `join`, whose outer relation is `left`.

        While it is traced, a DELIM_GET resolves to the correlated columns of `left`.
        """
        subquery = join["children"][1]
        values = self._expressions.trace_all(join["duplicate_eliminated_columns"], left.columns)
        if self._has_stream_input(subquery):
            self._correlated_values.append(left.with_columns(values))
        else:  # The subquery is a function of the values, so it behaves like a table.
            self._correlated_values.append(TracedRelation.from_table(len(values)))
        relation = self.trace(subquery)
        self._correlated_values.pop()
        return relation

    def _apply_join_conditions(
        self, join: PlanJson, relation: TracedRelation, left_width: int
    ) -> TracedRelation:
        """Return `relation` with the stream groups merged whose window bounds `join` equates.

        `relation` has the columns of both inputs, of which the first `left_width` are those of the left
        input.
        """
        expressions = self._expressions
        # Whether IN is false or NULL depends on the NULLs of every key.
        depends_on_nulls = (
            expressions.traces_keys
            and join.get("join_type") == "MARK"
            and id(join) not in self._filtering_join_ids
        )
        for condition in join.get("conditions", ()):
            if depends_on_nulls and condition.get("comparison") != "COMPARE_NOT_DISTINCT_FROM":
                continue
            if condition.get("right"):
                left_operand = expressions.trace(condition["left"], relation.columns)
                right_operand = expressions.trace(condition["right"], relation.columns[left_width:])
                relation = expressions.apply_comparison(
                    relation, condition["comparison"], left_operand, right_operand
                )
            else:
                relation = expressions.apply_conditions(relation, [condition["left"]])
        if join.get("condition"):
            relation = expressions.apply_conditions(relation, [join["condition"]])
        return relation

    def _has_stream_input(self, operator: PlanJson) -> bool:
        """Return whether `operator` or a descendant scans a stream, directly or through a traced CTE."""
        for descendant in walk_operators(operator):
            if get_scanned_table(descendant) in self._streams:
                return True
            if descendant["type"] == "LOGICAL_CTE_REF":
                cte = self._ctes.get(descendant.get("cte_index", 0))
                if cte and cte.groups:
                    return True
        return False


def _project_join_input(
    join: PlanJson, input_index: int, columns: Sequence[MaybeTraced]
) -> list[MaybeTraced]:
    """Return those of an input's `columns` that `join` emits, recording that it may pad them with NULL."""
    projection_map = join.get("right_projection_map" if input_index else "left_projection_map")
    projected_columns = _apply_projection_map(columns, projection_map)
    if join.get("join_type") not in _NULL_PADDING_JOINS[input_index]:
        return projected_columns
    side = TracedJoinSide(id(join), input_index)
    return [
        column._replace(null_padded_sides=column.null_padded_sides | {side}) if column else None
        for column in projected_columns
    ]


def _apply_projection_map(columns: Sequence[MaybeTraced], indexes: Sequence[int] | None) -> list[MaybeTraced]:
    """Return the `columns` at `indexes`. In DuckDB's plan, an empty projection map selects all columns."""
    return [columns[index] for index in indexes] if indexes else list(columns)


def _is_internal_row_number(function: PlanJson) -> bool:
    """Return whether `function` is the row number that DuckDB adds to distinguish rows in a subquery."""
    has_clauses = function.get("partitions") or function.get("orders")
    return function.get("alias") == "limit_rownum" and not has_clauses


def _create_unsupported_error(operator_type: str) -> CrossWindowError:
    """Return the error that says that DuckDB's operator `operator_type` does not run on a stream."""
    return CrossWindowError(f"{operator_type.replace('_', ' ')} does not run on a stream.")
