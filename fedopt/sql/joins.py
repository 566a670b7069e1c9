"""Binds the joins of a FROM clause."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from sqlglot import exp

from fedopt.errors import SqlError, suggest_name
from fedopt.plan.equijoin_keys import extract_key_pair, project_join_keys
from fedopt.plan.event_time import StreamKind
from fedopt.plan.expressions import (
    Call,
    Column,
    Constant,
    Expression,
    collect_columns,
    make_function_call,
    make_infix,
    split_conjuncts,
)
from fedopt.plan.nodes import AsOfJoin, Join, JoinType, Node, Project, Union
from fedopt.plan.time_bounds import extract_time_constraints
from fedopt.sql.errors import BindError
from fedopt.sql.expression_binder import ExpressionBinder
from fedopt.sql.relation import ColumnBinding, Relation, project_expressions
from fedopt.sql.temporal import VersionedTable
from fedopt.sql.temporal_join import bind_temporal_join

_JOIN_TYPES = {
    **dict.fromkeys(("", "INNER", "CROSS"), JoinType.INNER),
    **dict.fromkeys(("LEFT", "RIGHT", "FULL"), JoinType.LEFT),
    **dict.fromkeys(("SEMI", "LEFT SEMI"), JoinType.SEMI),
    **dict.fromkeys(("ANTI", "LEFT ANTI"), JoinType.ANTI),
}
"""By the keywords before JOIN. A right join swaps its inputs, and a full join adds an anti join."""
_INNER_OR_LEFT = ("", "INNER", "LEFT")
_INEQUALITIES = ("<", "<=", ">=", ">")


class _UsingColumn(NamedTuple):
    """A column that `USING` or `NATURAL` names, on each side."""

    left: ColumnBinding
    right: ColumnBinding


def bind_joins(
    binder: ExpressionBinder, joins: Sequence[exp.Join], bind_item: Callable[[exp.Expr], Relation]
) -> Relation:
    """Return `binder.relation` with `joins` applied from left to right.

    `bind_item` binds the right side of each join. A comma has lower precedence than JOIN.
    """
    left = binder.relation
    index = 0
    while index < len(joins):
        join = joins[index]
        index += 1
        right = bind_item(join.this)
        if _is_comma(join):
            # A comma has lower precedence than JOIN, which matters only to some types of join.
            nested_joins = list(itertools.takewhile(lambda other: not _is_comma(other), joins[index:]))
            if any(map(_depends_on_precedence, nested_joins)):
                right = bind_joins(replace(binder, relation=right), nested_joins, bind_item)
                index += len(nested_joins)
        scope = Relation(left.node, left.bindings + right.bindings)
        left = _bind_join(replace(binder, relation=scope), left, right, join)
    return left


def _is_comma(join: exp.Join) -> bool:
    """Return whether `join` is a comma in the FROM clause: it has no keyword and no condition."""
    return not any(value for name, value in join.args.items() if name != "this")


def _depends_on_precedence(join: exp.Join) -> bool:
    """Return whether `a, (b JOIN c)` differs from `(a, b) JOIN c` for this `join`."""
    return join.side in ("RIGHT", "FULL") or join.method == "NATURAL" or bool(join.args.get("using"))


def _bind_join(binder: ExpressionBinder, left: Relation, right: Relation, join: exp.Join) -> Relation:
    """Return the `join` of `left` and `right`. `binder` has the columns of both sides in scope.

    A right join becomes a left join with swapped inputs, a full join a union of a left and an anti join, and
    a join with a `VersionedTable` a temporal join. Raise `UnsupportedError` for a join that is left to
    DuckDB.
    """
    keywords = " ".join(filter(None, (join.side, join.kind))).removesuffix(" OUTER")
    is_asof = join.method == "ASOF"
    is_supported = keywords in _INNER_OR_LEFT if is_asof else join.method in ("", "NATURAL")
    if keywords not in _JOIN_TYPES or not is_supported:
        raise binder.create_fallback_error(join, "This join")
    using_columns, conditions = _bind_using(binder, left, right, join)
    if on := join.args.get("on"):
        conditions += split_conjuncts(binder.bind_scalar(on))
    inputs = (right.node, left.node) if keywords == "RIGHT" else (left.node, right.node)
    node = Join(inputs, _JOIN_TYPES[keywords], (), tuple(conditions))
    if node.join_type in (JoinType.SEMI, JoinType.ANTI):
        return Relation(node, left.bindings, left.offset_columns)

    merged_bindings = [column.right for column in using_columns]
    bindings = left.bindings + tuple(
        binding._replace(needs_qualifier=True) if binding in merged_bindings else binding
        for binding in right.bindings
    )
    if is_asof:
        asof_join = _convert_to_asof_join(node, right.offset_columns)
        if not asof_join:
            raise binder.create_fallback_error(join, "This join")
        return Relation(asof_join, bindings, left.offset_columns)
    relation = Relation(node, bindings, left.offset_columns + right.offset_columns)
    if isinstance(right.node, VersionedTable) and keywords in _INNER_OR_LEFT:
        return bind_temporal_join(binder.tokens, node, relation, left)
    if keywords not in ("RIGHT", "FULL"):
        return relation
    is_full = keywords == "FULL"
    if (using_columns or is_full) and _is_better_as_passthrough(node):
        raise binder.create_fallback_error(join, "This join")
    if is_full:
        relation = _add_unmatched_right_rows(node, relation)
    return _merge_using_columns(relation, bindings, using_columns, is_full=is_full)


def _bind_using(
    binder: ExpressionBinder, left: Relation, right: Relation, join: exp.Join
) -> tuple[list[_UsingColumn], list[Expression]]:
    """Return the column pairs of `USING` or `NATURAL` in `join`, and the condition for each pair.

    A condition is an equality, except for `>=` on the last pair of an ASOF join. Raise `BindError` if a name
    is missing or ambiguous, or its types cannot be compared.
    """
    identifiers = join.args.get("using") or ()
    names = [identifier.name for identifier in identifiers]
    if join.method == "NATURAL":
        names = [name for name in left.visible_names if right.find_columns(name)]
    try:
        columns = [
            _UsingColumn(_resolve_using_name(left, name, "left"), _resolve_using_name(right, name, "right"))
            for name in names
        ]
        conditions: list[Expression] = []
        for position, column in enumerate(columns, 1):
            operator = ">=" if join.method == "ASOF" and position == len(columns) else "="
            conditions.append(make_infix(operator, column.left.column, column.right.column))
    except SqlError as error:
        raise binder.create_error(identifiers[0] if identifiers else join, str(error)) from error
    return columns, conditions


def _resolve_using_name(relation: Relation, name: str, side: str) -> ColumnBinding:
    """Return the column `name` of the join input `relation`, for `USING` or `NATURAL`.

    Raise `BindError` if it is missing or ambiguous. `side` names that input in the message.
    """
    matches = relation.find_columns(name)
    if len(matches) > 1:
        raise BindError(f"Column {name} is ambiguous on the {side} of this join. Use ON.")
    if not matches:
        suggestion = suggest_name(name, relation.visible_names)
        raise BindError(f"There is no column {name} on the {side} of this join.{suggestion}")
    return matches[0]


def _is_better_as_passthrough(join: Join) -> bool:
    """Return whether DuckDB can run the outer `join` as one query, either once or once per window.

    That requires inputs that are all windowed or not continuous, and no condition that may make an interval
    join.
    """
    for condition in join.conditions:
        if isinstance(condition, Call) and condition.name != "=" and any(extract_time_constraints(condition)):
            return False  # It may be an interval join.
    are_inputs_windowed = all(node.time_attributes.kind is StreamKind.WINDOWS for node in join.inputs)
    return are_inputs_windowed or not join.is_continuous


def _merge_using_columns(
    relation: Relation,
    join_bindings: Sequence[ColumnBinding],
    using_columns: Sequence[_UsingColumn],
    *,
    is_full: bool,
) -> Relation:
    """Return `relation` with a merged column before the left column of each of `using_columns`.

    The merged value is `coalesce(left, right)` if `is_full`, and otherwise, for a right join, the right
    column. The left column then needs a qualifier. `join_bindings` are the columns of the join, which
    correspond by position to those of `relation`.
    """
    pairs = list(zip(join_bindings, relation.bindings, strict=True))
    result_columns = {join_binding.column: binding.column for join_binding, binding in pairs}
    values: dict[ColumnBinding, Expression] = {}
    for left, right in using_columns:
        if is_full:
            values[left] = make_function_call(
                "coalesce", result_columns[left.column], result_columns[right.column]
            )
        else:
            values[left] = right.column
    node, merged_columns = project_expressions(relation.node, values.values())
    bindings = []
    for join_binding, binding in pairs:
        if join_binding in values:
            bindings.append(ColumnBinding(join_binding.name, merged_columns[values[join_binding]]))
            binding = binding._replace(needs_qualifier=True)
        bindings.append(binding)
    return Relation(node, tuple(bindings), relation.offset_columns)


def _convert_to_asof_join(join: Join, tie_breakers: Sequence[Column]) -> AsOfJoin | None:
    """Return `join` as an `AsOfJoin`, in which `tie_breakers` order right rows with equal times.

    Return None unless the conditions are equalities and exactly one inequality between the sides. Also return
    None if the keys determine a window and the right side is a stream, since DuckDB runs that join once per
    window.
    """
    left, right = join.inputs
    key_pairs = {condition: extract_key_pair(condition, left, right) for condition in join.conditions}
    match [condition for condition, pair in key_pairs.items() if not pair]:
        case [Call() as inequality] if inequality.name in _INEQUALITIES:
            pass
        case _:
            return None
    first, second = inequality.arguments
    if not (_is_left_right_pair(left, first, second) or _is_left_right_pair(left, second, first)):
        return None
    left, right, keys = project_join_keys(left, right, [pair for pair in key_pairs.values() if pair])
    if left.time_attributes.determines_window(key for key, _ in keys) and not right.is_table:
        return None  # DuckDB runs it once for each window.
    return AsOfJoin((left, right), join.join_type, keys, (inequality,), tie_breakers)


def _is_left_right_pair(left: Node, left_value: Expression, right_value: Expression) -> bool:
    """Return whether `left_value` reads only columns of `left`, and `right_value` only other columns.

    A value that reads no column gives False.
    """
    left_columns = collect_columns(left_value)
    right_columns = collect_columns(right_value)
    if not left_columns or not right_columns:
        return False
    return left.column_set.issuperset(left_columns) and left.column_set.isdisjoint(right_columns)


def _add_unmatched_right_rows(left_join: Join, relation: Relation) -> Relation:
    """Return a full join as the union of `left_join` and an anti join for the unmatched right rows.

    `relation` has the bindings of `left_join`, which get new columns. In this form, each side's unmatched
    rows are emitted at that side's own watermark.
    """
    left, right = left_join.inputs
    null_columns = {column: Column(column.name, column.type) for column in left.columns}
    nulls = {
        column: Constant(column.type.build_cast_sql("NULL"), column.type) for column in null_columns.values()
    }
    unmatched_rows = Project((replace(left_join, inputs=(right, left), join_type=JoinType.ANTI),), nulls)
    results = {binding.column: Column(binding.name, binding.column.type) for binding in relation.bindings}
    column_mapping = {
        result: (column, null_columns.get(column, column)) for column, result in results.items()
    }
    bindings = tuple(binding._replace(column=results[binding.column]) for binding in relation.bindings)
    return Relation(Union((left_join, unmatched_rows), column_mapping), bindings)
