"""Binds the table of an `INSERT INTO`, and converts the query's result to its declared columns."""

from collections.abc import Mapping
from dataclasses import replace

from fedopt.common.duckdb_connection import SessionContext
from fedopt.errors import suggest_name
from fedopt.plan.expressions import Column, Expression, make_call, make_constant
from fedopt.plan.nodes import Node, add_projection
from fedopt.plan.table_descriptor import DELETED_COLUMN, InsertTarget, is_upsert
from fedopt.sql.relation import Relation
from fedopt.sql.statements import ConflictAction, InsertStatement, NamedQuery
from fedopt.sql.table_declarations import TableDeclaration
from fedopt.sql.table_resolver import TableResolver, check_changelog_mode
from fedopt.sql.tables import build_null_check
from fedopt.sql.tokens import TokenStream

type _OutputColumns = tuple[tuple[str, Column], ...]


def bind_target(
    tokens: TokenStream,
    insert: InsertStatement,
    declarations: Mapping[str, TableDeclaration | NamedQuery],
    tables: TableResolver,
    result: Relation,
) -> InsertTarget:
    """Return the description of the table into which `insert` writes the relation `result`.

    The table is looked up by lower-case name in the script's `declarations`, and `tables` binds its column
    types. A table without declared columns gets the columns of `result`. Raise `SqlError` if the target is a
    view, its changelog mode is invalid, or its columns do not match the statement.
    """
    bindings = result.with_alias("").visible_bindings
    result_names = tuple(binding.name for binding in bindings)
    listed_names = result_names if insert.is_by_name else insert.column_names
    if listed_names and len(listed_names) != len(bindings):
        message = f"{len(listed_names)} columns are listed, but the query gives {len(bindings)}."
        raise tokens.create_error(insert.table_index, message)
    table = declarations.get(insert.qualified_name.lower(), TableDeclaration(""))
    if not isinstance(table, TableDeclaration):
        message = f"{table.name} is a view, and INSERT INTO takes a table."
        raise tokens.create_error(insert.table_index, message)
    check_changelog_mode(table)
    if table.options.keys() == {"changelog"}:  # A database table applies upserts by its primary key.
        table = replace(table, options={})
    declared_types = tables.bind_column_types(table)
    result_types = (binding.column.type for binding in bindings)
    types = declared_types or dict(zip(listed_names or result_names, result_types, strict=True))
    if message := _find_column_mismatch(table, list(types), listed_names, len(bindings)):
        raise tokens.create_error(insert.table_index, message)
    return InsertTarget(
        insert.table_name,
        listed_names or None,
        types,
        table.primary_key,
        insert.conflict_action is ConflictAction.IGNORE,
        table.options,
        table.not_null_columns,
        has_declared_columns=bool(declared_types),
    )


def _find_column_mismatch(
    table: TableDeclaration, column_names: list[str], listed_names: tuple[str, ...], result_column_count: int
) -> str:
    """Return an error message if an INSERT does not fit the `column_names` of `table`, or else "".

    `listed_names` are the columns that the INSERT names, if any. The names in the primary key and the
    reserved `_deleted` are checked too.
    """
    lowercase_names = {name.lower() for name in column_names}
    if table.options:  # A database table has columns of its own, which its sink checks.
        if not listed_names and len(column_names) != result_column_count:
            return f"{table.name} has {len(column_names)} columns, but the query gives {result_column_count}."
        for name in listed_names:
            if name.lower() not in lowercase_names:
                return f"{table.name} has no column {name}.{suggest_name(name, column_names)}"
    if is_upsert(table.options) and DELETED_COLUMN in lowercase_names:
        return f"{table.name} contains upserts, so the column name {DELETED_COLUMN} is reserved."
    for name in table.primary_key:
        if name.lower() not in lowercase_names:
            return f"The PRIMARY KEY of {table.name} has no column {name}.{suggest_name(name, column_names)}"
    return ""


def cast_to_target(
    root: Node, outputs: _OutputColumns, target: InsertTarget, context: SessionContext
) -> tuple[Node, _OutputColumns]:
    """Return a projection over `root` and its outputs, converted to the schema of `target`.

    `outputs` get the names, types and `NOT NULL` checks of `target`, and unlisted columns are NULL. A file or
    a topic needs this, since it has no schema of its own that converts the rows.
    """
    names = target.column_names or target.types
    result_columns = {name.lower(): column for name, (_, column) in zip(names, outputs, strict=True)}
    computed: dict[Column, Expression] = {}
    target_outputs = []
    for name, sql_type in target.types.items():
        column = result_columns.get(name.lower())
        if not column or column.type.name != sql_type.name:
            syntax = ["CAST(", f" AS {sql_type.name})"]
            value = make_call("cast", syntax, [column or make_constant("NULL")], context=context)
            column = Column(name, value.type)
            computed[column] = value
        if name in target.not_null_columns:
            # This message is part of the plan, whose hash checkpoints store.
            message = f"Column {name} is declared NOT NULL, but the query gives NULL."
            value = build_null_check(computed.pop(column, column), message)
            column = Column(name, value.type)
            computed[column] = value
        target_outputs.append((name, column))
    return add_projection(root, computed), tuple(target_outputs)
