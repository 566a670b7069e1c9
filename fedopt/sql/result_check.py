"""Checks the column names and types of a bound SELECT against those that DuckDB gives the user's text."""

import functools
from collections.abc import Mapping

from fedopt.common.duckdb_connection import ERRORS, SessionContext, open_cursor, quote_name
from fedopt.sql.input_binder import FromItem
from fedopt.sql.relation import Relation
from fedopt.sql.syntax import match_subquery
from fedopt.sql.tokens import TokenSpan, TokenStream

type _NamesAndTypes = tuple[tuple[str, str], ...]


def check_result_schema(
    tokens: TokenStream,
    context: SessionContext,
    span: TokenSpan,
    from_items: Mapping[TokenSpan, FromItem],
    result: Relation,
) -> None:
    """Raise `UnsupportedError` unless DuckDB gives the SELECT at `span` the schema of `result`.

    Column names and types are compared, apart from hidden columns. DuckDB binds the text over a stub table
    for each of `from_items`.
    """
    words = tokens.collect_lowercase(span)
    edits = {}
    for index in span.indexes:
        if subquery := match_subquery(tokens, index):
            edits[subquery] = "(SELECT NULL)"
    edits |= {item_span: _build_stub_table(item, words) for item_span, item in from_items.items()}
    expected = _describe_columns(tokens.to_sql(span, edits), context)
    actual = tuple((binding.name, binding.column.type.name) for binding in result.visible_bindings)
    if expected is not None and expected != actual:
        # To DuckDB, a hidden column that the query mentions is also selected by `*`.
        hidden_names = set()
        for item in from_items.values():
            hidden_names |= {binding.name for binding in item.relation.bindings if binding.is_hidden}
        expected = _remove_columns(expected, hidden_names)
        actual = _remove_columns(actual, hidden_names)
    if expected != actual:
        raise tokens.create_fallback_error(span.start, "This SELECT")


def _remove_columns(columns: _NamesAndTypes, names: set[str]) -> _NamesAndTypes:
    return tuple((name, type_name) for name, type_name in columns if name not in names)


def _build_stub_table(item: FromItem, words: set[str]) -> str:
    """Return the SQL of a one-row subquery of NULLs with the schema of `item`, to replace it in FROM.

    A hidden column is included only if the query's lower-case `words` name it.
    """
    select_list = ", ".join(
        f"{binding.column.type.build_cast_sql('NULL')} AS {quote_name(binding.name)}"
        for binding in item.relation.list_exposed_bindings(words)
    )
    if item.has_alias or not item.relation.table_name:
        return f"(SELECT {select_list})"
    return f"(SELECT {select_list}) AS {quote_name(item.relation.table_name)}"


@functools.lru_cache(256)
def _describe_columns(sql: str, context: SessionContext) -> _NamesAndTypes | None:
    """Return the name and type of each result column of `sql`, or None if DuckDB rejects it."""
    with open_cursor(context) as connection:
        if "proctime" in sql.lower() and not context.has_function("proctime"):
            connection.execute("CREATE TEMP MACRO proctime() AS now()")
        try:
            return tuple((name, str(sql_type)) for name, sql_type, *_ in connection.sql(sql).description)
        except ERRORS:
            return None
