"""Binds a join with a versioned table: an as-of join on event time, or a lookup on processing time."""

from collections.abc import Sequence
from dataclasses import replace

from fedopt.errors import SqlError, suggest_name
from fedopt.plan.equijoin_keys import extract_key_pair, project_join_keys
from fedopt.plan.expressions import Call, Column, Expression, make_case, make_constant, make_infix
from fedopt.plan.nodes import AsOfJoin, Join, JoinType, Node, Project, add_filter
from fedopt.plan.types import BOOLEAN
from fedopt.sql.relation import Relation
from fedopt.sql.temporal import (
    TemporalClause,
    VersionedTable,
    create_misplaced_clause_error,
    create_unbounded_lookup_error,
    is_processing_time,
)
from fedopt.sql.tokens import TokenStream


def bind_temporal_join(tokens: TokenStream, join: Join, relation: Relation, left: Relation) -> Relation:
    """Return `relation` with its node `join` replaced by a temporal join.

    `join` reads the relation `left` and a `VersionedTable`. If the `AS OF` column is processing time, the
    join reads the lookup table. Otherwise it becomes an `AsOfJoin` with the latest version at each left row's
    time, after which the residual conditions apply. Raise `SqlError` if the join type, the keys or the table
    do not allow that.
    """
    table = join.inputs[1]
    assert isinstance(table, VersionedTable)
    clause = table.clause
    time = _resolve_time_column(tokens, clause, left)
    if is_processing_time(time, left.node):
        if table.lookup is None:
            raise create_unbounded_lookup_error(tokens, clause)
        return replace(relation, node=join.with_inputs(left.node, table.lookup))
    if join.join_type not in (JoinType.INNER, JoinType.LEFT) or not join.conditions:
        raise create_misplaced_clause_error(tokens, clause)
    versions = table.versions
    if versions is None:
        message = (
            f"The versions of {clause.table_name} cannot be recovered, since it does more than filter and"
            " compute columns over a versioned table. Join that table AS OF the time, and apply the rest to"
            " the result. To look up its final rows, write AS OF PROCTIME()."
        )
        raise tokens.create_offset_error(clause.offset, message)

    equalities, residual_conditions = _split_conditions(tokens, join, table, versions.keys)
    key_pairs = (extract_key_pair(equality, left.node, versions.node) for equality in equalities)
    left_node, right_node, keys = project_join_keys(
        left.node, versions.node, [pair for pair in key_pairs if pair]
    )
    try:
        inequality = make_infix(">=", time, versions.time)
    except SqlError as error:
        raise tokens.create_offset_error(clause.offset, str(error)) from error
    node = AsOfJoin((left_node, right_node), join.join_type, keys, (inequality,), versions.tie_breakers)
    # A version that is deleted, or fails a condition, must not let an older version match instead.
    if versions.is_present:
        residual_conditions.insert(0, versions.is_present)
    result = Relation(node, relation.bindings, left.offset_columns)
    if join.join_type is JoinType.INNER:
        return replace(result, node=add_filter(node, residual_conditions))
    return _set_unmatched_to_null(result, table, residual_conditions)


def _resolve_time_column(tokens: TokenStream, clause: TemporalClause, left: Relation) -> Column:
    """Return the column of `left` after `AS OF` in `clause`. Raise `SqlError` unless exactly one matches."""
    *qualifiers, name = clause.time_name
    matches = left.find_columns(name, qualifiers[-1] if qualifiers else "")
    if len(matches) == 1:
        return matches[0].column
    qualified_name = ".".join(clause.time_name)
    if matches:
        message = f"Column {qualified_name} after AS OF is ambiguous."
    else:
        message = (
            f"The left side has no column {qualified_name} for AS OF.{suggest_name(name, left.visible_names)}"
        )
    raise tokens.create_offset_error(clause.offset, message)


def _split_conditions(
    tokens: TokenStream, join: Join, table: VersionedTable, version_keys: Sequence[Column] | None
) -> tuple[list[Expression], list[Expression]]:
    """Split the conditions of `join` into the equalities on `version_keys` and the residual conditions.

    If `version_keys` is None, every equality between the left input and `table` is a key. Raise `SqlError` if
    a key column has no equality.
    """
    left = join.inputs[0]
    equalities = []
    residual_conditions = []
    covered_keys: set[Column] = set()
    for condition in join.conditions:
        is_key = extract_key_pair(condition, left, table) is not None
        if is_key and version_keys is not None:
            assert isinstance(condition, Call)
            compared_keys = set(version_keys).intersection(condition.arguments) - covered_keys
            covered_keys |= compared_keys
            is_key = bool(compared_keys)
        if is_key:
            equalities.append(condition)
        else:
            residual_conditions.append(condition)
    if missing_names := [key.name for key in version_keys or () if key not in covered_keys]:
        message = (
            f"A temporal join needs an equality on each key column of {table.clause.table_name},"
            f" and has none on {', '.join(missing_names)}."
        )
        raise tokens.create_offset_error(table.clause.offset, message)
    return equalities, residual_conditions


def _set_unmatched_to_null(left_join: Relation, table: Node, conditions: Sequence[Expression]) -> Relation:
    """Return `left_join` with the columns of `table` set to NULL unless all `conditions` are true.

    The conditions are evaluated in order, and short-circuit.
    """
    if not conditions:
        return left_join
    conjunction: Expression = make_constant("true")
    for condition in reversed(conditions):
        conjunction = make_case(condition, conjunction, make_constant("false"))
    is_match = Column("is_match", BOOLEAN)
    masked_columns = {
        binding.column: Column(binding.name, binding.column.type)
        for binding in left_join.bindings
        if binding.column in table.column_set
    }
    values = {
        masked: make_case(is_match, column, make_constant("NULL"))
        for column, masked in masked_columns.items()
    }
    node = Project((Project((left_join.node,), {is_match: conjunction}),), values)
    bindings = tuple(
        binding._replace(column=masked_columns.get(binding.column, binding.column))
        for binding in left_join.bindings
    )
    return Relation(node, bindings, left_join.offset_columns)
