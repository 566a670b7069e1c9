"""Moves conditions towards the scans, and turns equalities into join keys.

A fallible condition is evaluated after the infallible ones, and never moves below a node that drops rows. In
`WHERE x <> 0 AND 1 // x > 0`, or above a join that excludes the zeros, it must see only the rows that it
would have seen as written.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from fedopt.plan.equijoin_keys import KeyPair, extract_key_pair, project_join_keys
from fedopt.plan.event_time import StreamKind
from fedopt.plan.expressions import (
    Call,
    Column,
    Constant,
    Expression,
    collect_columns,
    count_nodes,
    is_volatile,
    iter_calls,
    split_conjuncts,
    substitute_expressions,
    walk_expression,
)
from fedopt.plan.fallibility import can_fail, is_infallible_call
from fedopt.plan.nodes import (
    Aggregate,
    AsOfJoin,
    Filter,
    Join,
    JoinType,
    Node,
    Over,
    Project,
    SessionWindow,
    Union,
    Window,
    ZonedWindow,
    add_filter,
)
from fedopt.plan.time_bounds import extract_time_constraints
from fedopt.plan.types import BIGINT

_MAX_INLINED_NODES = 200


class _ConditionSplit(NamedTuple):
    pushed: list[Expression]
    remaining: list[Expression]


class _JoinPredicates(NamedTuple):
    """The conditions that reference both inputs of a join, by where they are evaluated."""

    key_pairs: list[KeyPair]
    in_join: list[Expression]
    above_join: list[Expression]


def push_down_filters(node: Node, conditions: Sequence[Expression] = ()) -> Node:
    """Return `node` filtered by `conditions`, in that order, with all filters as low as they can go.

    Before                                After
      Filter: a.k = b.k, a.v > 0            Join: keys=(a.k = b.k)
        Join                                  Filter: a.v > 0
          Scan: a                               Scan: a
          Scan: b                             Scan: b
    """
    match node:
        case Filter():
            return push_down_filters(node.input, sorted([*node.conditions, *conditions], key=can_fail))
        case Project():
            inlinable, remaining = _split_conditions(
                conditions, partial(_can_inline, node), keeps_all_rows=True
            )
            pushed = []
            for condition in inlinable:
                pushed += split_conjuncts(substitute_expressions(condition, node.computed))
        case Window() | ZonedWindow():
            pushed, remaining = _split_conditions(
                conditions, node.input.can_compute, keeps_all_rows=node.has_no_gaps
            )
        case Aggregate():
            # A condition on window bounds stays above, or it would separate the aggregate from its window.
            pushed, remaining = _split_conditions(
                conditions, partial(_is_constant_per_group, node.non_window_keys)
            )
            new_input = push_down_filters(node.input, pushed)
            # The windows that a join below emits are known only once it has its keys.
            keys = (*node.keys, *new_input.time_attributes.find_implied_ends(node.keys))
            return add_filter(replace(node, inputs=(new_input,), keys=keys), remaining)
        case Over() | SessionWindow():
            non_window_keys = [key for key in node.keys if not node.time_attributes.determines_window([key])]
            pushed, remaining = _split_conditions(
                conditions, partial(_is_constant_per_group, non_window_keys)
            )
            if isinstance(node, Over):
                node = _set_rank_limit(node, remaining)
        case Union():
            new_inputs = []
            for index, child in enumerate(node.inputs):
                column_mapping = node.get_input_mapping(index)
                new_inputs.append(
                    push_down_filters(
                        child, [substitute_expressions(condition, column_mapping) for condition in conditions]
                    )
                )
            return node.with_inputs(*new_inputs)
        case AsOfJoin():
            # Filtering the right input would make an earlier row the latest match.
            left, right = node.inputs
            pushed, remaining = _split_conditions(conditions, left.can_compute)
            return add_filter(
                node.with_inputs(push_down_filters(left, pushed), push_down_filters(right)), remaining
            )
        case Join():
            return _push_into_join(node, conditions)
        case _:
            return add_filter(node.with_inputs(*map(push_down_filters, node.inputs)), conditions)
    return add_filter(node.with_inputs(push_down_filters(node.input, pushed)), remaining)


def _split_conditions(
    conditions: Sequence[Expression], can_push: Callable[[Expression], bool], *, keeps_all_rows: bool = False
) -> _ConditionSplit:
    """Split `conditions` into those that move below a node and those that stay above it.

    A condition moves only if `can_push` accepts it. One that can raise an error must also see the same rows
    below: the node `keeps_all_rows`, no earlier condition stays, and the condition is not volatile.
    """
    split = _ConditionSplit([], [])
    for condition in conditions:
        sees_same_rows = keeps_all_rows and not split.remaining
        is_safe = not can_fail(condition) or (sees_same_rows and not is_volatile(condition))
        if is_safe and can_push(condition):
            split.pushed.append(condition)
        else:
            split.remaining.append(condition)
    return split


def _can_inline(project: Project, condition: Expression) -> bool:
    """Return whether `condition` may be rewritten in terms of the input columns of `project`.

    It may not if it uses a volatile value, or if several substitutions would exceed `_MAX_INLINED_NODES`.
    """
    values = [
        project.computed[subexpression]
        for subexpression in walk_expression(condition)
        if isinstance(subexpression, Column) and subexpression in project.computed
    ]
    # With several references, a chain of projections would multiply the condition's size at each step.
    if len(values) > 1 and sum(map(count_nodes, [condition, *values])) > _MAX_INLINED_NODES:
        return False
    return not any(map(is_volatile, values))


def _is_constant_per_group(keys: Sequence[Column], condition: Expression) -> bool:
    """Return whether `condition` keeps or drops whole groups of `keys`."""
    # Equal floats (0.0 and -0.0) and equal collated strings can still be told apart by a condition.
    exact_keys = {key for key in keys if not key.type.collation and not key.type.is_float}
    return bool(exact_keys) and exact_keys.issuperset(collect_columns(condition))


def _set_rank_limit(node: Over, conditions: Sequence[Expression]) -> Over:
    """Return `node` with `rank_limit` n if one of `conditions` compares its row number to n by <=, < or =.

    The operator then retains only n rows per key. `node` is unchanged unless it computes only `row_number()`.
    """
    if [call.function for call in node.computed.values()] != ["row_number"]:
        return node
    (row_number,) = node.computed
    for condition in conditions:
        match condition:
            case Call(name="=" | "<=" | "<", arguments=(column, Constant() as bound)) if column is row_number:
                value = bound.evaluate(BIGINT) if bound.type.is_integer else None
                if value is not None and value.is_valid:
                    return replace(node, rank_limit=max(value.as_py(), 0))
    return node


def _push_into_join(join: Join, conditions: Sequence[Expression]) -> Node:
    """Return `join` filtered by `conditions`, with all predicates pushed as far down as its type allows.

    Predicates on one input move into that input, and equalities between the inputs become keys. An inner join
    of a table and a stream gets the table on the right.
    """
    left, right = join.inputs
    is_inner = join.join_type is JoinType.INNER
    above_join: list[Expression] = []
    if is_inner:
        if left.is_table and not right.is_table:  # A lookup join has its table on the right.
            left, right = right, left
        all_conditions = sorted([*join.conditions, *conditions], key=can_fail)
        left_conditions, remaining = _split_conditions(all_conditions, left.can_compute)
        right_conditions, join_conditions = _split_conditions(remaining, right.can_compute)
    else:
        # WHERE can filter only the preserved input, and ON only the other one.
        left_conditions, above_join = _split_conditions(conditions, left.can_compute)
        right_conditions, join_conditions = _split_conditions(
            sorted(join.conditions, key=can_fail), right.can_compute
        )
    predicates = _classify_join_conditions(join_conditions, left, right, is_inner=is_inner)
    left, right, keys = project_join_keys(
        push_down_filters(left, left_conditions),
        push_down_filters(right, right_conditions),
        predicates.key_pairs,
    )
    new_join = replace(join, inputs=(left, right), keys=keys, conditions=tuple(predicates.in_join))
    return add_filter(new_join, above_join + predicates.above_join)


def _classify_join_conditions(
    conditions: Sequence[Expression], left: Node, right: Node, *, is_inner: bool
) -> _JoinPredicates:
    """Split `conditions` into join keys, residual conditions of the join, and filters above the join.

    Fallible `conditions` must come last. Those that are neither keys nor time constraints go above the join
    if it `is_inner`.
    """
    are_raw_streams = left.time_attributes.kind is right.time_attributes.kind is StreamKind.ROWS
    key_pairs: dict[Expression, KeyPair | None] = {}
    for condition in conditions:
        # As a key, a shifted time would be a new column, to which no watermark applies.
        is_time_bound = are_raw_streams and any(
            constraint.max_difference for constraint in extract_time_constraints(condition)
        )
        key_pairs[condition] = None if is_time_bound else extract_key_pair(condition, left, right)
    has_infallible_key = any(
        pair and not can_fail(condition) and not pair[0].type.is_temporal
        for condition, pair in key_pairs.items()
    )
    predicates = _JoinPredicates([], [], [])
    follows_fallible_condition = False
    for condition, pair in key_pairs.items():
        is_fallible = can_fail(condition)
        # A key is computed for all rows, even for those that have no match under the other keys.
        must_follow_keys = is_fallible and (
            follows_fallible_condition or (has_infallible_key and _can_fail_without_overflow(condition))
        )
        if pair and not must_follow_keys:
            predicates.key_pairs.append(pair)
            continue
        if is_inner and is_fallible and not any(extract_time_constraints(condition)):
            predicates.above_join.append(condition)
        else:
            predicates.in_join.append(condition)
        follows_fallible_condition |= is_fallible
    return predicates


def _can_fail_without_overflow(condition: Expression) -> bool:
    """Return whether `condition` can fail on ordinary values, and not only overflow on extreme ones."""
    return any(
        not is_infallible_call(call) and call.name not in ("+", "-", "*", "negate")
        for call in iter_calls(condition)
    )
