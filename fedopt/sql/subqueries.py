"""Binds WHERE. Its `IN` and `EXISTS` subqueries become semi and anti joins, which run wherever joins do."""

from sqlglot import exp

from fedopt.errors import SqlError
from fedopt.plan.expressions import is_volatile, make_infix, split_conjuncts
from fedopt.plan.nodes import Join, JoinType, Node, add_filter
from fedopt.sql.expression_binder import ExpressionBinder
from fedopt.sql.input_binder import InputBinder
from fedopt.sql.parsing import get_placeholder_span
from fedopt.sql.relation import Relation
from fedopt.sql.tokens import TokenSpan


def bind_where(binder: ExpressionBinder, condition: exp.Expr, input_binder: InputBinder) -> Node:
    """Return the plan of `binder.relation`, filtered by the WHERE `condition`.

    Over a stream or within a window call's input, each `IN` or `[NOT] EXISTS` conjunct becomes a semi or anti
    join. Any other subquery raises `UnsupportedError`.
    """
    node = binder.relation.node
    condition = condition.unnest()
    # Over tables alone, DuckDB does better with the unchanged query, so a subquery leads to the fallback.
    if not condition.find(exp.Query) or (node.is_table and not input_binder.is_window_input):
        return add_filter(node, split_conjuncts(binder.bind_scalar(condition)))
    predicates = condition.flatten() if isinstance(condition, exp.And) else [condition]
    for predicate in predicates:
        try:
            join = _convert_to_join(binder, node, predicate, input_binder)
        except SqlError as error:
            raise binder.create_fallback_error(predicate, "This subquery") from error
        node = join or add_filter(node, split_conjuncts(binder.bind_scalar(predicate)))
    return node


def _convert_to_join(
    binder: ExpressionBinder, left: Node, predicate: exp.Expr, input_binder: InputBinder
) -> Join | None:
    """Return a semi or anti join that filters `left` by an `IN (query)` or `[NOT] EXISTS` `predicate`.

    Return None for any other predicate, and for a subquery that has no equivalent join.
    """
    match predicate:
        case exp.In() if predicate.args.get("query"):
            if span := get_placeholder_span(predicate.args["query"]):
                value = binder.bind_scalar(predicate.this)
                right = input_binder.bind_subquery(span)
                if len(right.visible_bindings) == 1 and not is_volatile(value):
                    equality = make_infix("=", value, right.visible_bindings[0].column)
                    return Join((left, right.node), JoinType.SEMI, (), (equality,))
        case exp.Exists(this=query) | exp.Not(this=exp.Exists(this=query)):
            if span := get_placeholder_span(query):
                join_type = JoinType.ANTI if isinstance(predicate, exp.Not) else JoinType.SEMI
                return _convert_exists(binder, left, span.interior, join_type, input_binder)
    return None


def _convert_exists(
    binder: ExpressionBinder, left: Node, span: TokenSpan, join_type: JoinType, input_binder: InputBinder
) -> Join | None:
    """Return a join of `left` with the FROM clause of the EXISTS subquery at `span`, on its WHERE.

    `join_type` is semi for EXISTS and anti for NOT EXISTS. `input_binder` binds that FROM clause, and the
    condition may be correlated with `binder.relation`. Return None unless the subquery has exactly FROM and
    WHERE, and selects only literals, columns or stars.
    """
    select, right, _ = input_binder.bind_from_clause(span)
    clause_names = {name for name, value in select.args.items() if value} - {"expressions", "joins"}
    # A function in the select list might be an aggregate, which returns a row even for an empty input.
    has_no_call = all(isinstance(item, exp.Literal | exp.Star | exp.Column) for item in select.expressions)
    if clause_names != {"from_", "where"} or not has_no_call:
        return None
    correlated_binder = ExpressionBinder(binder.tokens, binder.context, _nest_scope(right, binder.relation))
    for item in select.expressions:
        if isinstance(item, exp.Column) and not item.is_star:
            correlated_binder.bind(item)  # Its value is unused, but its name must resolve.
    conditions = split_conjuncts(correlated_binder.bind_scalar(select.args["where"].this))
    return Join((left, right.node), join_type, (), tuple(conditions))


def _nest_scope(inner: Relation, outer: Relation) -> Relation:
    """Return `inner` with the columns of `outer` in scope too, for binding a correlated subquery.

    An outer column needs a qualifier if `inner` has its name, and is omitted if the qualifier matches too.
    """
    bindings = list(inner.bindings)
    for binding in outer.bindings:
        if binding.table and inner.find_columns(binding.name, binding.table):
            continue
        if inner.find_columns(binding.name):
            binding = binding._replace(needs_qualifier=True)
        bindings.append(binding)
    return Relation(inner.node, tuple(bindings))
