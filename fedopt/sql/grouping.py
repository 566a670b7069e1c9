"""Binds GROUP BY, HAVING and the aggregate calls of a SELECT."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from sqlglot import exp

from fedopt.errors import SqlError, UnsupportedError
from fedopt.plan.aggregates import NULL_SKIPPING_AGGREGATES
from fedopt.plan.expressions import (
    Call,
    Column,
    Constant,
    Expression,
    collect_aggregates,
    collect_columns,
    split_conjuncts,
    substitute_expressions,
    to_sql,
)
from fedopt.plan.nodes import Aggregate, Node, add_filter
from fedopt.sql.expression_binder import ExpressionBinder
from fedopt.sql.relation import project_expressions
from fedopt.sql.select_list import SelectItem, bind_key


class BoundGrouping(NamedTuple):
    """The plan of a SELECT up to its HAVING clause."""

    node: Node
    """The aggregate, with its HAVING filter."""
    columns: Mapping[Expression, Column]
    """The column of `node` for each grouping key and aggregate call."""


def bind_grouping(
    binder: ExpressionBinder,
    select: exp.Select,
    node: Node,
    select_list: Sequence[SelectItem],
    dependent_items: Sequence[SelectItem],
    window_columns: Sequence[Column],
) -> BoundGrouping:
    """Return the aggregation of `node` by the GROUP BY of `select`, filtered by its HAVING.

    `dependent_items` are all expressions that are evaluated after the aggregation, apart from HAVING.
    `window_columns` are the results of window functions, which `dependent_items` may read. Raise `BindError`
    for an ungrouped column or a nested aggregate, and `UnsupportedError` for grouping sets or an
    order-sensitive aggregate of a sorted stream.
    """
    keys = _bind_grouping_keys(binder, select, select_list)
    aggregated_columns = collect_columns(
        *keys, *collect_aggregates(*(item.value for item in dependent_items))
    )
    if not set(window_columns).isdisjoint(aggregated_columns):
        message = "A window function cannot be grouped by or aggregated. Use a subquery."
        raise binder.create_error(select, message)
    having = _bind_having(binder, select, keys)
    items = [*dependent_items, having] if having else dependent_items
    calls = collect_aggregates(*(item.value for item in items))
    if binder.relation.sort_keys and node.is_continuous and any(map(_may_need_sorted_input, calls)):
        raise binder.create_fallback_error(select, "This aggregate of sorted rows")
    for item in items:
        _check_grouped(binder, item, [*keys, *window_columns])

    names = {item.value: item.name for item in reversed(items)}  # The first name of a value wins.
    operands = [argument for call in calls for argument in call.arguments if collect_columns(argument)]
    node, columns = project_expressions(node, [*keys, *operands], names)
    grouped_columns = {key: columns[key] for key in keys if collect_columns(key)}
    computed = {}
    for call in calls:
        result_column = Column(names.get(call) or to_sql(call), call.type)
        arguments = tuple(columns[value] if collect_columns(value) else value for value in call.arguments)
        computed[result_column] = replace(call, arguments=arguments)
        grouped_columns[call] = result_column
    node = build_aggregate(node, [columns[key] for key in keys], computed)
    if having:
        node = add_filter(node, split_conjuncts(substitute_expressions(having.value, grouped_columns)))
    return BoundGrouping(node, grouped_columns)


def build_aggregate(node: Node, keys: Sequence[Column], computed: Mapping[Column, Expression]) -> Aggregate:
    """Return an `Aggregate` of `node`. `computed` has the aggregate call for each result column.

    It groups by the distinct `keys`, plus the window end columns that `keys` determine.
    """
    return Aggregate((node,), (*dict.fromkeys(keys), *node.time_attributes.find_implied_ends(keys)), computed)


def _bind_grouping_keys(
    binder: ExpressionBinder, select: exp.Select, select_list: Sequence[SelectItem]
) -> list[Expression]:
    """Return the GROUP BY expressions of `select`, or an empty list if it has no GROUP BY.

    `ALL` and positions resolve against `select_list`. Raise `UnsupportedError` for grouping sets, and
    `BindError` for a key that contains an aggregate.
    """
    group = select.args.get("group")
    if not group:
        return []
    if group.args.get("all"):
        values = (item.value for item in select_list)
        return [value for value in values if collect_columns(value) and not collect_aggregates(value)]
    if group.find(exp.Rollup, exp.Cube, exp.GroupingSets):
        raise binder.create_error(group, "Grouping sets are left to DuckDB.", UnsupportedError)
    key_nodes = []
    for node in group.expressions:
        key_nodes += node.expressions if isinstance(node, exp.Tuple) else [node]
    keys = [bind_key(binder, node.unnest(), select_list).value for node in key_nodes]
    if collect_aggregates(*keys):
        raise binder.create_error(group, "GROUP BY cannot hold an aggregate.")
    return keys


def _bind_having(
    binder: ExpressionBinder, select: exp.Select, keys: Sequence[Expression]
) -> SelectItem | None:
    """Bind the HAVING condition of `select`, or return None if it has none.

    Names resolve to columns first. If that fails, or reads a column outside the grouping `keys` and
    aggregates, the condition is bound again with the select list's aliases taking precedence.
    """
    having = select.args.get("having")
    if not having:
        return None
    try:
        condition = binder.bind(having.this)
    except SqlError:
        condition = None
    if condition is None or _find_ungrouped_columns(condition, keys):
        condition = replace(binder, prefers_aliases=True).bind(having.this)
    return SelectItem("", condition, having)


def _check_grouped(binder: ExpressionBinder, item: SelectItem, keys: Sequence[Expression]) -> None:
    """Raise `BindError` unless `item` is computed from `keys` and from aggregates that are not nested."""
    if any(collect_aggregates(*call.arguments) for call in collect_aggregates(item.value)):
        raise binder.create_error(item.syntax, "An aggregate cannot hold another. Use a subquery.")
    if columns := _find_ungrouped_columns(item.value, keys):
        message = f"Column {columns[0].name} must be in GROUP BY or in an aggregate."
        raise binder.create_error(item.syntax, message)


def _find_ungrouped_columns(value: Expression, keys: Sequence[Expression]) -> list[Column]:
    """Return the columns that `value` reads outside any grouping key in `keys` and any aggregate."""
    if value in keys or isinstance(value, Constant) or (isinstance(value, Call) and value.is_aggregate):
        return []
    if isinstance(value, Column):
        return [value]
    return [column for argument in value.arguments for column in _find_ungrouped_columns(argument, keys)]


def _may_need_sorted_input(aggregate: Call) -> bool:
    """Return whether `aggregate` may depend on its input's order and has no ORDER BY of its own."""
    ignores_order = aggregate.name in (*NULL_SKIPPING_AGGREGATES, "count_star", "count_distinct", "median")
    return not ignores_order and "ORDER BY" not in "".join(aggregate.syntax)
