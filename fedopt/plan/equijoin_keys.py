"""Turns the equality conditions of a join into hash keys."""

from collections.abc import Sequence
from typing import NamedTuple

from fedopt.errors import SqlError
from fedopt.plan.expressions import (
    Call,
    Column,
    Expression,
    collect_columns,
    find_common_type,
    is_volatile,
    make_cast,
    to_sql,
)
from fedopt.plan.nodes import Node, add_projection

type KeyPair = tuple[Expression, Expression]
"""An expression over a join's left input, and one of the same type over its right input."""


class KeyedJoinInputs(NamedTuple):
    """The inputs of a join, with a column for each of its keys."""

    left: Node
    right: Node
    keys: tuple[tuple[Column, Column], ...]


def extract_key_pair(condition: Expression, left: Node, right: Node) -> KeyPair | None:
    """Return the operands of the equality `condition` over `left` and `right`, cast to one type.

    Return None if `condition` is not a non-volatile `=` with one operand over each input, or if the operands
    have no common type and collation.
    """
    if not isinstance(condition, Call) or condition.name != "=" or is_volatile(condition):
        return None
    for left_value, right_value in (condition.arguments, reversed(condition.arguments)):
        has_columns = collect_columns(left_value) and collect_columns(right_value)
        if has_columns and left.can_compute(left_value) and right.can_compute(right_value):
            try:
                key_type = find_common_type(left_value, right_value)
            except SqlError:
                return None
            left_key = make_cast(left_value, key_type)
            right_key = make_cast(right_value, key_type)
            return (left_key, right_key) if left_key.type == right_key.type else None
    return None


def project_join_keys(left: Node, right: Node, pairs: Sequence[KeyPair]) -> KeyedJoinInputs:
    """Return `left` and `right` with a projection for each expression in `pairs` that is not a column.

    Where equal window starts imply equal window ends, the ends are added as a key.
    """
    left, left_keys = _project_as_columns(left, [value for value, _ in pairs])
    right, right_keys = _project_as_columns(right, [value for _, value in pairs])
    keys = list(zip(left_keys, right_keys, strict=True))
    for left_key, right_key in keys.copy():
        left_start = left.time_attributes.starts.get(left_key)
        right_start = right.time_attributes.starts.get(right_key)
        if left_start is None or right_start is None:
            continue
        if left_start.keys == frozenset() and left_start.definition == right_start.definition:
            keys.append((left_start.end, right_start.end))
    return KeyedJoinInputs(left, right, tuple(dict.fromkeys(keys)))


def _project_as_columns(node: Node, values: Sequence[Expression]) -> tuple[Node, list[Column]]:
    """Return `node` extended so that each of `values` is a column, and those columns."""
    new_columns = {
        value: Column(to_sql(value), value.type) for value in values if not isinstance(value, Column)
    }
    columns = [value if isinstance(value, Column) else new_columns[value] for value in values]
    return add_projection(node, {column: value for value, column in new_columns.items()}), columns
