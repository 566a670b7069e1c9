"""Lists the columns of a `PIVOT` that takes them from the data, by reading that data while planning."""

from collections.abc import Callable

from fedopt.common.duckdb_connection import open_cursor, quote_text
from fedopt.errors import SqlError, UnsupportedError
from fedopt.sql.syntax import match_subquery
from fedopt.sql.tokens import TextEdits, TokenSpan, TokenStream

type FetchValues = Callable[[str], list[str] | None]
"""Runs a query of one text column. Returns None if its inputs cannot be read in advance."""

_KEY_LIST_TERMINATORS = ("USING", "GROUP BY", "ORDER BY", "LIMIT", "OFFSET")
_UNSEEN_VALUE_MESSAGE = "PIVOT found a value that its input did not have when the query was planned: "


def has_dynamic_pivot(sql: str) -> bool:
    """Return whether `sql` has a `PIVOT` that takes its columns from the data."""
    with open_cursor() as connection:
        # For such a PIVOT, DuckDB adds a statement that collects the values.
        return connection.extract_statements(sql)[0].type.name == "MULTI"


def list_pivot_values(
    tokens: TokenStream, span: TokenSpan, edits: TextEdits, fetch_values: FetchValues
) -> dict[TokenSpan, str]:
    """Return edits that give each dynamic key of the PIVOT at `span` an `IN` list of literals.

    `fetch_values` reads the values now, through SQL with `edits` applied. A key that had no `IN` subquery
    fails at run time on any other value. Raise `UnsupportedError` if the values cannot be read, or there are
    none.
    """
    on_index = tokens.find_word(span, ("ON",))
    if tokens.get_word(span.start) != "PIVOT" or on_index == span.stop or tokens.has_word(span, ("JOIN",)):
        raise create_pivot_error(tokens, span, "from a join, an outer query or a live input")
    source_sql = tokens.to_sql(TokenSpan(span.start + 1, on_index), edits)
    keys = TokenSpan(on_index + 1, tokens.find_word(TokenSpan(on_index, span.stop), _KEY_LIST_TERMINATORS))
    key_edits = {}
    for key in tokens.split(keys):
        in_index = tokens.find_word(key, ("IN",))
        subquery = None
        if in_index < key.stop:
            subquery = match_subquery(tokens, in_index + 1)
            if not subquery:
                continue
        key_sql = f"CAST({tokens.to_sql(TokenSpan(key.start, in_index), edits)} AS VARCHAR)"
        if subquery:
            values_sql = f"SELECT CAST(#1 AS VARCHAR) FROM {tokens.to_sql(subquery, edits)}"
        else:
            values_sql = f"SELECT DISTINCT {key_sql} FROM {source_sql} WHERE {key_sql} IS NOT NULL ORDER BY 1"
        values = fetch_values(values_sql)
        if values is None:
            raise create_pivot_error(tokens, key, "from an input that is live, remote or readable only once")
        if not values:
            raise create_pivot_error(tokens, key, "from an input without values")
        value_list = ", ".join(map(quote_text, dict.fromkeys(values)))
        if not subquery:  # The plan may run on other data, whose values must not be dropped.
            failure = f"error({quote_text(_UNSEEN_VALUE_MESSAGE)} || {key_sql})"
            key_sql = f"CASE WHEN {key_sql} NOT IN ({value_list}) THEN {failure} ELSE {key_sql} END"
        key_edits[key] = f"({key_sql}) IN ({value_list})"
    return key_edits


def create_pivot_error(tokens: TokenStream, span: TokenSpan, source_description: str) -> SqlError:
    """Return the error for a PIVOT at `span` whose column names cannot be read while planning.

    `source_description` completes "PIVOT cannot take its columns", as in "from an input without values".
    """
    message = f"PIVOT cannot take its columns {source_description}. List them, as in ON key IN ('a', 'b')."
    return tokens.create_error(span.start, message, UnsupportedError)
