"""Binds the clauses of a SELECT that follow its FROM, in their order of evaluation."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from sqlglot import exp

from fedopt.errors import UnsupportedError
from fedopt.plan.event_time import StateScope
from fedopt.plan.expressions import (
    Column,
    Constant,
    Expression,
    collect_aggregates,
    split_conjuncts,
    substitute_expressions,
)
from fedopt.plan.nodes import Limit, Sort, add_filter
from fedopt.plan.nodes.over import Order
from fedopt.plan.types import BIGINT
from fedopt.sql.expression_binder import ExpressionBinder
from fedopt.sql.functions import format_sort_direction
from fedopt.sql.grouping import bind_grouping, build_aggregate
from fedopt.sql.input_binder import InputBinder
from fedopt.sql.over import WindowFunctionBinder
from fedopt.sql.relation import ColumnBinding, Relation, project_expressions
from fedopt.sql.select_list import SelectItem, bind_key, bind_select_list
from fedopt.sql.subqueries import bind_where
from fedopt.sql.tokens import TokenSpan


class _OrderByItem(NamedTuple):
    item: SelectItem
    direction: str


def bind_select(
    from_binder: ExpressionBinder, span: TokenSpan, select: exp.Select, input_binder: InputBinder
) -> Relation:
    """Bind the clauses of `select`, the query level at `span`, from WHERE through LIMIT.

    `from_binder.relation` is the bound FROM clause, and `input_binder` binds the subqueries in WHERE. Raise
    `UnsupportedError` or `BindError` if the query level needs the passthrough fallback.
    """
    aliases = {node.alias.lower(): node.this for node in select.expressions if isinstance(node, exp.Alias)}
    window_functions = WindowFunctionBinder(select)
    row_binder = replace(from_binder, aliases=aliases)
    binder = replace(row_binder, bind_window_function=window_functions.bind)
    select_list = bind_select_list(binder, span, select)

    relation = from_binder.relation
    if where := select.args.get("where"):
        relation = replace(relation, node=bind_where(row_binder, where.this, input_binder))
    order_by = _bind_order_by(binder, select, select_list)
    projected_items = [*select_list, *(key.item for key in order_by)]
    dependent_items = list(projected_items)
    qualify_condition = None
    if qualify := select.args.get("qualify"):
        qualify_condition = binder.bind(qualify.this)
        dependent_items.append(SelectItem("", qualify_condition, qualify))
    dependent_items += [SelectItem("", operand, select) for operand in window_functions.operands]

    grouped_columns: Mapping[Expression, Column] = {}
    has_aggregate = collect_aggregates(*(item.value for item in dependent_items))
    if has_aggregate or select.args.get("group") or select.args.get("having"):
        node, grouped_columns = bind_grouping(
            row_binder, select, relation.node, select_list, dependent_items, window_functions.result_columns
        )
        relation = Relation(node, ())
    node = window_functions.build_nodes(
        relation.node, grouped_columns, relation.offset_columns, relation.sort_keys
    )
    if qualify_condition is not None:
        node = add_filter(node, split_conjuncts(substitute_expressions(qualify_condition, grouped_columns)))

    values = [substitute_expressions(item.value, grouped_columns) for item in projected_items]
    names: dict[Expression, str] = {}
    for value, item in zip(values, projected_items, strict=True):
        names.setdefault(value, item.name)
    node, value_columns = project_expressions(node, values, names)
    columns = [value_columns[value] for value in values]
    result_columns = columns[: len(select_list)]
    sort_columns = columns[len(select_list) :]
    bindings = tuple(
        ColumnBinding(item.name, column) for item, column in zip(select_list, result_columns, strict=True)
    )
    relation = Relation(node, bindings, relation.offset_columns, relation.sort_keys)

    if distinct := select.args.get("distinct"):
        if distinct.args.get("on") or not set(sort_columns) <= set(result_columns):
            raise binder.create_fallback_error(select, "This DISTINCT")
        relation = Relation(build_aggregate(node, columns, {}), bindings)
    limit = _bind_row_count(binder, select.args.get("limit"))
    offset = _bind_row_count(binder, select.args.get("offset")) or 0
    sort_keys = tuple((column, key.direction) for column, key in zip(sort_columns, order_by, strict=True))
    return _apply_sort_and_limit(relation, sort_keys, limit, offset)


def _apply_sort_and_limit(relation: Relation, sort_keys: Order, limit: int | None, offset: int) -> Relation:
    """Return `relation` sorted by `sort_keys`, skipping `offset` rows and keeping at most `limit`.

    Ties are broken by the relation's existing sort keys, then by its source offsets. A limit without
    `sort_keys` follows the existing sort keys, if any. The limit is part of a `Sort` with unbounded state,
    and otherwise a separate `Limit`.
    """
    has_limit = limit is not None or offset > 0
    if sort_keys or (relation.sort_keys and has_limit):
        # Ties keep the order of the input, so the sort is deterministic.
        offset_keys = ((column, "ASC") for column in relation.offset_columns)
        sort_keys = (*sort_keys, *relation.sort_keys, *offset_keys)
        sort = Sort((relation.node,), sort_keys, None, 0)
        if sort.state_scope is StateScope.UNBOUNDED:
            return Relation(replace(sort, limit=limit, offset=offset), relation.bindings, (), sort_keys)
        # Windows close in order, so a separate limit can end the query without waiting for later ones.
        relation = Relation(sort, relation.bindings, (), sort_keys)
    return replace(relation, node=Limit((relation.node,), limit, offset)) if has_limit else relation


def _bind_order_by(
    binder: ExpressionBinder, select: exp.Select, select_list: Sequence[SelectItem]
) -> list[_OrderByItem]:
    """Return the ORDER BY keys of `select`, if any. `ALL` and `*` expand to all of `select_list`."""
    order = select.args.get("order")
    if not order:
        return []
    keys = []
    for sort_key in order.expressions:
        node = sort_key.this.unnest()
        direction = format_sort_direction(sort_key)
        if isinstance(node, exp.Star) or (isinstance(node, exp.Var) and node.name.upper() == "ALL"):
            keys += [_OrderByItem(item, direction) for item in select_list]
        else:
            keys.append(_OrderByItem(_bind_sort_key(binder, node, select_list), direction))
    return keys


def _bind_sort_key(binder: ExpressionBinder, node: exp.Expr, select_list: Sequence[SelectItem]) -> SelectItem:
    """Bind the ORDER BY key `node`: a result column's name, a position or an expression.

    An unqualified name refers to the last item of `select_list` with that name, if there is one. Raise
    `UnsupportedError` for COLLATE on an alias.
    """
    collated_node = node.this.unnest() if isinstance(node, exp.Collate) else None
    if isinstance(collated_node, exp.Column) and collated_node.name.lower() in binder.aliases:
        raise binder.create_fallback_error(node, "A collation on an alias")
    if isinstance(node, exp.Column | exp.Var) and not node.text("table"):
        for item in reversed(select_list):
            if item.name.lower() == node.name.lower():
                return item
    return bind_key(binder, node, select_list)


def _bind_row_count(binder: ExpressionBinder, clause: exp.Expr | None) -> int | None:
    """Return the number in a LIMIT or OFFSET `clause`, or None if there is no clause or it is NULL.

    Raise `UnsupportedError` unless the number is a non-negative constant.
    """
    if clause is None:
        return None
    value = binder.bind(clause.expression) if isinstance(clause, exp.Limit | exp.Offset) else None
    scalar = value.evaluate(BIGINT) if isinstance(value, Constant) else None
    if scalar is None or (scalar.as_py() or 0) < 0:
        raise binder.create_error(clause, "LIMIT and OFFSET take a number of rows.", UnsupportedError)
    row_count: int | None = scalar.as_py()
    return row_count
