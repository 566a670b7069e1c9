"""Recognizes constructs in the tokens of a query, and checks its syntax with DuckDB's parser."""

import difflib
import json
import re
from collections.abc import Container, Iterator
from typing import NamedTuple

from fedopt.common.duckdb_connection import ERRORS, get_error_message, open_cursor
from fedopt.sql.tokens import SET_OPERATORS, TokenSpan, TokenStream

QUERY_KEYWORDS = frozenset(("SELECT", "WITH", "FROM", "VALUES", "PIVOT", "UNPIVOT"))
"""The words with which a query can start."""
WINDOW_TABLE_FUNCTIONS = ("TUMBLE", "HOP", "CUMULATE", "SESSION")

_WORDS_BEFORE_WINDOW_CALL = ("FROM", "JOIN", ",", "(", "LATERAL")
_RESULT_MODIFIERS = ("ORDER BY", "LIMIT", "OFFSET", "FETCH")
_SORT_DIRECTION_WORDS = ("ASC", "DESC", "NULLS", "FIRST", "LAST")
_COMMON_KEYWORDS = (
    *("SELECT", "FROM", "WHERE", "GROUP", "ORDER", "HAVING", "JOIN"),
    *("USING", "LIMIT", "INTERVAL", "DISTINCT", "WITH", "BETWEEN"),
)


class SetOperation(NamedTuple):
    """A chain of queries joined by UNION, EXCEPT or INTERSECT."""

    branches: list[TokenSpan]
    operators: set[str]
    """Each with its quantifiers, such as `UNION ALL BY NAME`."""
    modifiers: TokenSpan
    """The ORDER BY and LIMIT clauses, which apply to the combined result."""
    orders_by_expression: bool
    """Whether ORDER BY has more than names and positions. DuckDB matches that to the branches' text."""


def match_set_operation(tokens: TokenStream, span: TokenSpan) -> SetOperation | None:
    """Return the top-level UNION, EXCEPT or INTERSECT chain of the query at `span`, or None."""
    branches = []
    operators = set()
    start = span.start
    for index in tokens.walk_top_level(span):
        if tokens.get_word(index) in SET_OPERATORS and tokens.get_word(index - 1) != "*":
            branches.append(TokenSpan(start, index))
            start = tokens.skip_words(index + 1, "ALL", "DISTINCT", "BY", "NAME")
            operators.add(" ".join(map(tokens.get_word, range(index, start))))
    if not branches:
        return None
    stop = tokens.find_word(TokenSpan(start, span.stop), _RESULT_MODIFIERS)
    branches.append(TokenSpan(start, stop))
    modifiers = TokenSpan(stop, span.stop)
    return SetOperation(branches, operators, modifiers, _has_sort_expression(tokens, modifiers))


def _has_sort_expression(tokens: TokenStream, modifiers: TokenSpan) -> bool:
    """Return whether `modifiers` starts with an ORDER BY that has a key longer than one token.

    Direction words do not count, so a plain name or position gives False.
    """
    if tokens.get_word(modifiers.start) != "ORDER BY":
        return False
    keys = TokenSpan(modifiers.start + 1, tokens.find_word(modifiers.skip(1), _RESULT_MODIFIERS))
    return any(
        tokens.skip_words(key.start + 1, *_SORT_DIRECTION_WORDS) < key.stop for key in tokens.split(keys)
    )


def match_window_call(tokens: TokenStream, index: int) -> TokenSpan | None:
    """Return the span of the `HOP(…)`, `TABLE(HOP(…))` or other window call at `index`, or None."""
    is_wrapped = tokens.get_word(index) == "TABLE" and tokens.get_word(index + 1) == "("
    name_index = index + 2 if is_wrapped else index
    if (
        tokens.get_word(name_index) in WINDOW_TABLE_FUNCTIONS
        and tokens.get_word(name_index + 1) == "("
        and tokens.get_word(index - 1) in _WORDS_BEFORE_WINDOW_CALL
    ):
        return TokenSpan(index, tokens.get_parentheses(index + 1).stop)
    return None


def find_window_calls(tokens: TokenStream, span: TokenSpan) -> Iterator[TokenSpan]:
    """Yield the window calls of `span` and its subqueries, except those within another window call."""
    index = span.start
    while index < span.stop:
        if call := match_window_call(tokens, index):
            yield call
        index = call.stop if call else index + 1


def match_subquery(tokens: TokenStream, index: int) -> TokenSpan | None:
    """Return the span of the subquery that opens at `index`, with its parentheses, or None."""
    if tokens.get_word(index) == "(" and tokens.get_word(index + 1) in QUERY_KEYWORDS:
        return tokens.get_parentheses(index)
    return None


def has_subquery(tokens: TokenStream, span: TokenSpan) -> bool:
    """Return whether `span` contains a parenthesized query, at any depth."""
    return any(match_subquery(tokens, index) for index in span.indexes)


def split_select_list(tokens: TokenStream, span: TokenSpan, terminators: Container[str]) -> list[TokenSpan]:
    """Return the items of the select list that starts `span` and ends at one of `terminators`."""
    for index in tokens.walk_top_level(span):
        # The FROM of `IS DISTINCT FROM` starts no clause.
        if tokens.get_word(index) in terminators and tokens.get_word(index - 1) != "DISTINCT":
            return tokens.split(TokenSpan(span.start, index))
    return tokens.split(span)


def check_syntax(tokens: TokenStream, span: TokenSpan, prefix: str = "") -> None:
    """Raise a located `SqlError` unless DuckDB parses the SQL `prefix` followed by `span`.

    Window calls, which DuckDB does not know, are replaced by a table name.
    """
    edits = dict.fromkeys(find_window_calls(tokens, span), "w")
    sql = prefix + tokens.to_sql(span, edits, keep_offsets=True)
    with open_cursor() as connection:
        try:
            connection.extract_statements(sql)
            return
        except ERRORS as error:
            message = get_error_message(error)
        ((report,),) = connection.execute("SELECT json_serialize_sql(?::VARCHAR)", [sql]).fetchall()
    byte_position = int(json.loads(report).get("position", 0))
    position = len(sql.encode()[:byte_position].decode(errors="ignore"))
    offset = tokens.get_offset(span.start) + max(position - len(prefix), 0)
    suggestion = _suggest_keyword(tokens.sql, offset)
    raise tokens.create_offset_error(offset, f"{message[0].upper()}{message[1:]}.{suggestion}")


def _suggest_keyword(sql: str, offset: int) -> str:
    """Return " Did you mean …?" for a misspelled keyword near the character `offset` of `sql`, or ""."""
    # A misspelled keyword often parses as an alias, so the error comes up to two words later.
    words = re.findall(r"\w+", sql[:offset])[-2:] + re.findall(r"^\w+", sql[offset:])
    for word in reversed(words):
        matches = difflib.get_close_matches(word.upper(), _COMMON_KEYWORDS, n=1, cutoff=0.74)
        if matches and matches[0] != word.upper():
            return f" Did you mean {matches[0]} for {word}?"
    return ""
