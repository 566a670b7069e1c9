"""Binds window functions: calls with `OVER`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sqlglot import exp

from fedopt.plan.aggregates import NULL_SKIPPING_AGGREGATES
from fedopt.plan.expressions import (
    Column,
    Constant,
    Expression,
    build_function_syntax,
    make_call,
    make_case,
    make_constant,
    substitute_expressions,
    to_sql,
)
from fedopt.plan.nodes import ASCENDING, Node, Over, WindowFrame, WindowFunctionCall, add_projection
from fedopt.plan.nodes.over import Order
from fedopt.plan.time_bounds import evaluate_duration_range
from fedopt.plan.types import BIGINT
from fedopt.sql.errors import BindError
from fedopt.sql.expression_binder import ExpressionBinder
from fedopt.sql.functions import (
    ORDER_SENSITIVE_AGGREGATES,
    format_sort_direction,
    get_function_name,
    is_simple_call,
)
from fedopt.sql.relation import project_expressions

_IMPLICIT_FRAMES = {
    "row_number": WindowFrame(True, None, 0),
    **dict.fromkeys(("rank", "dense_rank", "rank_dense"), WindowFrame(False, None, 0)),
    **dict.fromkeys(("lead", "ntile", "percent_rank", "cume_dist", "fill")),
}
"""The rows that a function reads whatever its frame clause says. None if that includes following rows."""
_POSITIONAL_FUNCTIONS = ORDER_SENSITIVE_AGGREGATES | {"first_value", "last_value", "nth_value"}
_WHOLE_PARTITION = "ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING"
_MAX_ROW_OFFSET = 2**40

type _SortKeys = tuple[tuple[Expression, str], ...]


class _WindowedCall(NamedTuple):
    """A window function with its `PARTITION BY` and `ORDER BY`."""

    function: WindowFunctionCall
    partition_keys: tuple[Expression, ...]
    sort_keys: _SortKeys

    @property
    def key_expressions(self) -> tuple[Expression, ...]:
        """The partition keys, then the sort keys without their directions."""
        return (*self.partition_keys, *(value for value, _ in self.sort_keys))

    @property
    def operands(self) -> tuple[Expression, ...]:
        """The function's arguments, then `key_expressions`."""
        return (*self.function.arguments, *self.key_expressions)


class _BoundFrame(NamedTuple):
    sql: str
    frame: WindowFrame | None
    """A frame that contains all rows of the one in `sql`. None if that has following rows."""
    is_exact: bool
    """Whether `frame` contains no other rows."""


class WindowFunctionBinder:
    """Collects the window functions of one SELECT.

    They are evaluated after its GROUP BY, so each gets its result column before it gets its node.
    """

    def __init__(self, select: exp.Select) -> None:
        self._named_windows = {window.name.lower(): window for window in select.args.get("windows") or ()}
        self._columns: dict[_WindowedCall, Column] = {}

    @property
    def result_columns(self) -> list[Column]:
        """The result column of each distinct call that `bind` has registered so far."""
        return list(self._columns.values())

    @property
    def operands(self) -> list[Expression]:
        """The arguments, partition keys and sort keys of all functions."""
        return [operand for windowed_call in self._columns for operand in windowed_call.operands]

    def bind(self, binder: ExpressionBinder, window: exp.Window) -> Column:
        """Bind the `function(…) OVER (…)` call `window`, and return the column for its result.

        `binder` binds its arguments and keys. The call is only recorded here, and `build_nodes` computes the
        column. Equal calls share one column.
        """
        clauses = self._resolve_clauses(window)
        partition_keys = tuple(map(binder.bind, clauses.get("partition_by") or ()))
        order = clauses.get("order")
        sort_keys = tuple(
            (binder.bind(key.this), format_sort_direction(key))
            for key in (order.expressions if order else ())
        )
        function = _bind_function(binder, window.this, clauses.get("spec"), sort_keys)
        windowed_call = _WindowedCall(function, partition_keys, sort_keys)
        if windowed_call not in self._columns:
            operands = [*function.arguments, *(value for value, _ in sort_keys)]
            value = make_call("", _build_over_syntax(function, sort_keys), operands, context=binder.context)
            alias = window.parent.alias if window.parent else ""
            self._columns[windowed_call] = Column(alias or function.syntax[0].partition("(")[0], value.type)
        return self._columns[windowed_call]

    def build_nodes(
        self,
        node: Node,
        grouped_columns: Mapping[Expression, Column],
        tie_breakers: tuple[Column, ...],
        input_sort_keys: Order,
    ) -> Node:
        """Return a plan over `node` that computes `result_columns`, with one `Over` per distinct window.

        Calls share an `Over` if they have the same partition and sort keys. `grouped_columns` has the column
        of `node` for each grouping key and aggregate, `tie_breakers` order the rows with equal sort keys, and
        `input_sort_keys` is the `ORDER BY` of a subquery that `node` reads.
        """
        groups: dict[tuple[frozenset[Expression], _SortKeys], dict[_WindowedCall, Column]] = defaultdict(dict)
        duplicates: dict[Column, Expression] = {}
        for original_call, column in self._columns.items():
            windowed_call = _append_input_order(original_call, input_sort_keys)
            group = groups[frozenset(windowed_call.partition_keys), windowed_call.sort_keys]
            if windowed_call in group:
                duplicates[column] = group[windowed_call]
            else:
                group[windowed_call] = column
        for group in groups.values():
            node = _build_over(node, group, grouped_columns, tie_breakers)
        return add_projection(node, duplicates)

    def _resolve_clauses(self, window: exp.Window) -> dict[str, Any]:
        """Return the `partition_by`, `order` and `spec` (frame) clauses of `window`, by those names.

        A missing clause is inherited from the named window that `window` refers to. Raise `BindError` if that
        name is unknown.
        """
        clauses: dict[str, Any] = {}
        for _ in range(len(self._named_windows) + 1):  # The bound ends a cycle of named windows.
            for clause in ("partition_by", "order", "spec"):
                clauses[clause] = clauses.get(clause) or window.args.get(clause)
            base_name = window.text("alias").lower()
            if not base_name:
                break
            if base_name not in self._named_windows:
                raise BindError(f"There is no window {base_name}.")
            window = self._named_windows[base_name]
        return clauses


def _build_over_syntax(function: WindowFunctionCall, sort_keys: _SortKeys) -> list[str]:
    """Return the SQL of `function(…) OVER (ORDER BY sort_keys frame)`, as `syntax` for `make_call`.

    The text is split at each operand: the arguments of `function`, then the sort keys.
    """
    syntax = list(function.syntax)
    syntax[-1] += " OVER ("
    for index, (_, direction) in enumerate(sort_keys):
        syntax[-1] += ", " if index else "ORDER BY "
        syntax.append(f" {direction}")
    syntax[-1] += f" {function.frame_sql})"
    return syntax


def _append_input_order(windowed_call: _WindowedCall, input_sort_keys: Order) -> _WindowedCall:
    """Return `windowed_call` with `input_sort_keys`, a subquery's order, after its own sort keys.

    A call whose result does not depend on the order of peer rows is returned unchanged. A positional function
    over an unordered window, such as `first(x) OVER ()`, also gets an explicit frame of the whole partition.
    """
    if not input_sort_keys:
        return windowed_call
    function = windowed_call.function
    if function.has_peers:
        name = function.syntax[0].partition("(")[0].strip().lower()
        if windowed_call.sort_keys or function.frame_sql or name not in _POSITIONAL_FUNCTIONS:
            return windowed_call
        function = function._replace(function="", frame_sql=_WHOLE_PARTITION, frame=None, has_peers=False)
    sorted_values = {value for value, _ in windowed_call.sort_keys}
    added_keys = [(column, direction) for column, direction in input_sort_keys if column not in sorted_values]
    return _WindowedCall(function, windowed_call.partition_keys, (*windowed_call.sort_keys, *added_keys))


def _build_over(
    node: Node,
    calls: Mapping[_WindowedCall, Column],
    grouped_columns: Mapping[Expression, Column],
    tie_breakers: tuple[Column, ...],
) -> Over:
    """Return an `Over` on `node` that computes the result column of each of `calls`.

    All `calls` must have the same partition and sort keys. Their operands are rewritten to read
    `grouped_columns`, and projected below the `Over`. `tie_breakers` order peer rows, and are dropped if no
    function distinguishes peers.
    """
    first_call = next(iter(calls))
    values: dict[Expression, Expression] = {}
    for windowed_call in calls:
        values |= {
            operand: substitute_expressions(operand, grouped_columns) for operand in windowed_call.operands
        }
    key_expressions = set(first_call.key_expressions)
    values = {
        operand: value
        for operand, value in values.items()
        if operand in key_expressions or not isinstance(value, Constant)
    }
    node, value_columns = project_expressions(node, values.values())
    columns = {operand: value_columns[value] for operand, value in values.items()}

    computed = {}
    for windowed_call, result_column in calls.items():
        arguments = tuple(
            argument if isinstance(argument, Constant) else columns[argument]
            for argument in windowed_call.function.arguments
        )
        computed[result_column] = windowed_call.function._replace(arguments=arguments)
    keys = tuple(dict.fromkeys(columns[key] for key in first_call.partition_keys))
    keys += tuple(node.time_attributes.find_implied_ends(keys))
    order = tuple((columns[value], direction) for value, direction in first_call.sort_keys)
    has_range_frame = any("RANGE" in function.frame_sql for function in computed.values())
    if order and order[0][1] == ASCENDING and not has_range_frame:
        # Watermarks bound the end of a session or of a local day, and its start sorts in the same order.
        window_ends = node.time_attributes.find_implied_ends([*keys, order[0][0]])
        order = (*((window_end, ASCENDING) for window_end in window_ends), *order)
    if all(function.has_peers for function in computed.values()):
        tie_breakers = ()
    sorted_columns = {column for column, _ in order}
    tie_breakers = tuple(column for column in tie_breakers if column not in sorted_columns)
    return Over((node,), keys, order, computed, tie_breakers)


def _bind_function(
    binder: ExpressionBinder, node: exp.Expr, spec: exp.WindowSpec | None, sort_keys: _SortKeys
) -> WindowFunctionCall:
    """Bind `node`, the call before `OVER`, with the frame clause `spec` and the window's `sort_keys`.

    The result's `function` name is empty if only DuckDB can evaluate the call. Raise `UnsupportedError` for a
    UDF, a macro, a call with its own ORDER BY, or a frame bound that is not constant.
    """
    call_node = node.find(exp.Anonymous) or node
    name = get_function_name(call_node)
    if isinstance(node, exp.IgnoreNulls | exp.RespectNulls) and not get_function_name(node.this):
        call_node = node
        name = node.this.sql_name().lower()
    if not name or binder.context.has_function(name) or call_node.find(exp.Order):
        raise binder.create_fallback_error(node, "This window function")

    condition = None  # A FILTER that can become a CASE around the argument.
    if isinstance(node, exp.Filter) and name in NULL_SKIPPING_AGGREGATES:
        condition = node.expression.this
    native_name = ""  # Stays empty for syntax that only DuckDB evaluates.
    has_other_modifier = node is not call_node and not condition
    if isinstance(call_node, exp.Anonymous) and is_simple_call(call_node) and not has_other_modifier:
        arguments = [
            binder.bind(argument) for argument in call_node.expressions if not isinstance(argument, exp.Star)
        ]
        if condition:
            value = arguments[0] if arguments else make_constant("1")
            arguments = [make_case(binder.bind(condition), value, make_constant("NULL"))]
        native_name = "count_star" if name == "count" and not arguments else name
        syntax = build_function_syntax(native_name, len(arguments))
    else:
        syntax, arguments = binder.bind_template(node)

    is_zoned = bool(sort_keys) and sort_keys[0][0].type.is_zoned
    frame_sql, frame, is_exact = _bind_frame(binder, spec, is_zoned=is_zoned)
    has_peers = not frame_sql.startswith("ROWS") or "EXCLUDE" in frame_sql
    if name == "lag":
        frame = _get_lag_frame(node, arguments, is_native=bool(native_name))
    frame = _IMPLICIT_FRAMES.get(name, frame)
    if name in ("row_number", "lag", "lead", "ntile"):  # These ignore the frame clause.
        frame_sql = ""
        has_peers = False
    elif not is_exact:
        native_name = ""
    return WindowFunctionCall(native_name, tuple(syntax), tuple(arguments), frame_sql, frame, has_peers)


def _get_lag_frame(node: exp.Expr, arguments: Sequence[Expression], *, is_native: bool) -> WindowFrame | None:
    """Return a frame that contains the row that the `lag` call `node` reads, or None if unknown.

    `is_native` says that `node` has no modifier such as IGNORE NULLS, so that `arguments` are its positional
    arguments.
    """
    if is_native:
        offset = _get_row_offset(arguments[1]) if len(arguments) > 1 else 1
        return None if offset is None else WindowFrame(True, offset, offset)
    if len(arguments) > 1 or node.find(exp.Literal):
        return None
    return WindowFrame(True, None, 1)  # With IGNORE NULLS, it may read any preceding row.


def _bind_frame(binder: ExpressionBinder, spec: exp.WindowSpec | None, *, is_zoned: bool) -> _BoundFrame:
    """Return the SQL and the extent of the frame clause `spec`, or of the default frame if it is None.

    Distances are in rows for ROWS and in microseconds for RANGE. `is_zoned` says that the first sort key is a
    `TIMESTAMPTZ`. Raise `UnsupportedError` if a bound is not constant.
    """
    if not spec:
        return _BoundFrame("", WindowFrame(False, None, 0), is_exact=True)
    unit = spec.text("kind").upper()
    exclusion = spec.text("exclude").upper()
    is_exact = unit != "GROUPS" and not exclusion
    bound_texts = []
    distances: list[int | None] = []
    for bound_name in ("start", "end"):
        bound = spec.args.get(bound_name) or "CURRENT ROW"
        side = spec.text(f"{bound_name}_side").upper()
        if isinstance(bound, str):
            bound_texts.append(f"{bound.upper()} {side}".strip())
            distances.append(None if side else 0)
            continue
        value = binder.bind(bound)
        if not isinstance(value, Constant):
            raise binder.create_fallback_error(bound, "A frame that varies")
        bound_texts.append(f"{to_sql(value)} {side}")
        distance = None
        if unit == "ROWS":
            distance = _get_row_offset(value)
        elif unit == "RANGE" and (length := evaluate_duration_range(value, is_zoned=is_zoned)):
            distance = length.max_micros
            is_exact &= 0 <= length.min_micros == length.max_micros
        distances.append(distance)
        is_exact &= distance is not None
    sql = f"{unit} BETWEEN {bound_texts[0]} AND {bound_texts[1]}"
    if exclusion:
        sql += f" EXCLUDE {exclusion}"
    frame = None if "FOLLOWING" in sql else WindowFrame(unit == "ROWS", distances[0], distances[1] or 0)
    return _BoundFrame(sql, frame, is_exact)


def _get_row_offset(value: Expression) -> int | None:
    """Return `value` as a number of rows, or None unless it is a constant in `[0, _MAX_ROW_OFFSET)`."""
    scalar = value.evaluate(BIGINT) if isinstance(value, Constant) else None
    offset: int | None = None if scalar is None else scalar.as_py()
    return offset if offset is not None and 0 <= offset < _MAX_ROW_OFFSET else None
