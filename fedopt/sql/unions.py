"""Binds `UNION ALL`."""

import functools
from collections import defaultdict
from collections.abc import Sequence

from fedopt.common.duckdb_connection import ERRORS, get_error_message, open_cursor
from fedopt.plan.expressions import Column, Constant, Expression, make_cast
from fedopt.plan.nodes import Union
from fedopt.plan.types import SqlType
from fedopt.sql.errors import BindError
from fedopt.sql.relation import ColumnBinding, Relation, project_expressions

type _ColumnKey = str | int
"""What aligns the columns of the branches: a lower-case name, or a position."""


def bind_union_all(branches: Sequence[Relation], *, by_name: bool) -> Relation:
    """Return the `UNION ALL` of `branches`, with their columns cast to common types.

    Columns align by position, or with `by_name` by name, and then a missing column is NULL. Raise `BindError`
    if positional column counts differ, or columns have no common type.
    """
    branch_columns = [_index_columns(branch, by_name=by_name) for branch in branches]
    column_counts = [len(columns) for columns in branch_columns]
    if not by_name and len(set(column_counts)) > 1:
        raise BindError(f"The sides of UNION ALL have {' and '.join(map(str, column_counts))} columns.")
    aligned_bindings: dict[_ColumnKey, list[ColumnBinding]] = defaultdict(list)
    for columns in branch_columns:
        for key, binding in columns.items():
            aligned_bindings[key].append(binding)
    results = {}
    for key, bindings in aligned_bindings.items():
        common_type = _find_common_type(tuple(binding.column.type for binding in bindings))
        results[key] = Column(bindings[0].name, common_type)

    inputs = []
    column_mapping: dict[Column, tuple[Column, ...]] = dict.fromkeys(results.values(), ())
    for branch, columns in zip(branches, branch_columns, strict=True):
        values: dict[Column, Expression] = {}
        for key, result in results.items():
            if key in columns:
                values[result] = make_cast(columns[key].column, result.type)
            else:
                values[result] = Constant(result.type.build_cast_sql("NULL"), result.type)
        node, value_columns = project_expressions(branch.node, values.values())
        inputs.append(node)
        for result, value in values.items():
            column_mapping[result] += (value_columns[value],)
    union = Union(tuple(inputs), column_mapping)
    return Relation(union, tuple(ColumnBinding(column.name, column) for column in union.columns))


def _index_columns(branch: Relation, *, by_name: bool) -> dict[_ColumnKey, ColumnBinding]:
    """Return the visible columns of `branch` by lower-case name if `by_name`, or else by index."""
    return {
        binding.name.lower() if by_name else index: binding
        for index, binding in enumerate(branch.visible_bindings)
    }


@functools.lru_cache(1024)
def _find_common_type(types: tuple[SqlType, ...]) -> SqlType:
    """Return the type that DuckDB gives a `UNION ALL` of `types`, with any explicit collation kept.

    Raise `BindError` if there is no common type.
    """
    if len(set(types)) == 1:
        return types[0]
    sql = " UNION ALL ".join(f"SELECT {sql_type.build_cast_sql('NULL')}" for sql_type in types)
    with open_cursor() as connection:
        try:
            (common_type,) = connection.sql(sql).types
        except ERRORS as error:
            raise BindError(get_error_message(error)) from error
    # The empty collation sorts first, so any branch's explicit collation is kept.
    return SqlType(str(common_type), max(sql_type.collation for sql_type in types))
