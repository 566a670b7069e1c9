"""Binds a whole script: the entry point of the SQL front end."""

import hashlib
import json
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fedopt.common.duckdb_connection import (
    DEFAULT_CONTEXT,
    ERRORS,
    PythonUdf,
    SessionContext,
    get_error_message,
    open_cursor,
)
from fedopt.common.recursion import restore_recursion_limit
from fedopt.plan.event_time_pushdown import propagate_stream_scans
from fedopt.plan.nodes import LogicalPlan
from fedopt.plan.table_descriptor import InsertTarget, TableProvider, is_upsert
from fedopt.sql.binder import bind_script_query
from fedopt.sql.expansion import check_alias_expansion
from fedopt.sql.input_binder import Prefetch
from fedopt.sql.insert_target import bind_target, cast_to_target
from fedopt.sql.macros import CreateMacro, expand_macros
from fedopt.sql.parameters import Parameters, tokenize_script
from fedopt.sql.qualifiers import remove_schema_qualifiers
from fedopt.sql.script_parser import parse_script
from fedopt.sql.select_list import restore_default_names
from fedopt.sql.statements import InsertStatement
from fedopt.sql.table_declarations import TableDeclaration
from fedopt.sql.table_resolver import TableResolver
from fedopt.sql.temporal import TemporalClause, TemporalTables, extract_temporal_clauses
from fedopt.sql.tokens import TokenStream


class BoundScript(NamedTuple):
    """The logical plan of a script's query, before any rewrite rule, and its destination."""

    query: LogicalPlan
    target: InsertTarget | None
    """The table of the script's `INSERT INTO`, if it has one."""


@restore_recursion_limit()
def bind_script(
    sql: str,
    table_provider: TableProvider,
    parameters: Parameters | None = None,
    functions: Sequence[PythonUdf] = (),
    prefetch: Prefetch = lambda _: None,
) -> BoundScript:
    """Return the logical plan of the script `sql`, which has one query, and its INSERT target if any.

    `table_provider` opens the inputs that the query reads, `parameters` has the values of its placeholders,
    `functions` are the Python UDFs, and `prefetch` reads the column names of a `PIVOT` from the data. Raise
    `SqlError` if the script is invalid or unsupported.
    """
    original_tokens = tokenize_script(sql, parameters)
    expansion = expand_macros(original_tokens, table_provider.macros)
    tokens = remove_schema_qualifiers(expansion.tokens, table_provider.names)
    tokens, temporal_clauses = extract_temporal_clauses(tokens)
    check_alias_expansion(tokens)
    script = parse_script(tokens)

    context = _create_session_context(script.time_zone, functions, expansion.macros)
    tables = TableResolver(tokens, context, script.tables, table_provider)
    temporal_tables = TemporalTables(tokens, tables, temporal_clauses)
    relation = bind_script_query(tokens, context, script, tables, temporal_tables, prefetch)
    temporal_tables.check_joined(relation.node)
    target = None
    if isinstance(script.statement, InsertStatement):
        target = bind_target(tokens, script.statement, script.declarations, tables, relation)

    names = [binding.name for binding in relation.visible_bindings]
    if expansion.tokens is not original_tokens:
        names = restore_default_names(original_tokens, names)
    root = relation.node
    outputs = tuple(zip(names, (binding.column for binding in relation.visible_bindings), strict=True))
    if target and target.options:
        root, outputs = cast_to_target(root, outputs, target, context)
    text_hash = _hash_text(tokens, script.tables, context, temporal_tables.list_event_time_clauses())
    return BoundScript(
        LogicalPlan(propagate_stream_scans(root), outputs, context, text_hash=text_hash), target
    )


def _create_session_context(
    time_zone: str, functions: Sequence[PythonUdf], macros: Mapping[str, CreateMacro]
) -> SessionContext:
    """Return the script's session context. Raise a located `SqlError` if DuckDB rejects a macro."""
    definitions = tuple((name, macro.to_sql()) for name, macro in macros.items())
    context = SessionContext(time_zone, definitions, tuple(functions))
    try:
        open_cursor(context).close()
    except ERRORS:
        for macro_count, macro in enumerate(macros.values(), 1):
            try:
                open_cursor(replace(context, macros=definitions[:macro_count])).close()
            except ERRORS as error:
                raise macro.tokens.create_error(macro.name_index, get_error_message(error)) from error
        raise
    return DEFAULT_CONTEXT if context == DEFAULT_CONTEXT else context


def _hash_text(
    tokens: TokenStream,
    tables: Sequence[TableDeclaration],
    context: SessionContext,
    event_time_clauses: Sequence[TemporalClause],
) -> str:
    """Return a SHA-256 hex digest that identifies the script `tokens` in checkpoints.

    It covers the tokens, the macros of `context`, which of `tables` are in upsert mode, and the `AS OF`
    columns of `event_time_clauses`. It ignores whitespace, comments, the case of unquoted tokens, and other
    table options. Checkpoints store the digest, so the hashed document must never change.
    """
    option_indexes = {index for table in tables for index in table.options_span.indexes}
    script_words = _list_words(tokens, option_indexes)
    macro_words = [_list_words(TokenStream(definition)) for _, definition in context.macros]
    # Neither a table's options nor a temporal clause is among the words, but these change the result.
    modes = [f"upsert {table.name.lower()}" for table in tables if is_upsert(table.options)]
    modes += [".".join(clause.time_name) for clause in event_time_clauses]
    return hashlib.sha256(json.dumps([script_words, macro_words, *modes]).encode()).hexdigest()


def _list_words(tokens: TokenStream, excluded_indexes: Container[int] = ()) -> list[str]:
    """Return the tokens of all statements, except semicolons and those at `excluded_indexes`.

    Quoted tokens are as written, and others are in upper case.
    """
    words = []
    for statement in tokens.split_statements():
        for index in statement.indexes:
            if index not in excluded_indexes:
                words.append(tokens.get_word(index) or tokens.get_source_text(index))
    return words
