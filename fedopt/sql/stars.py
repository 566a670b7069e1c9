"""Keeps hidden columns out of `*` in a passthrough query.

A view has a hidden column such as `_offset` if the query mentions it, and DuckDB cannot hide a column.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from fedopt.common.duckdb_connection import quote_name
from fedopt.sql.relation import ColumnBinding, Relation
from fedopt.sql.syntax import match_subquery
from fedopt.sql.tokens import SET_OPERATORS, TextEdits, TokenSpan, TokenStream

type FindError = Callable[[Mapping[str, Relation], TextEdits], str]
"""Returns DuckDB's error for the query over these views and with these additional edits, or ""."""

_WORDS_BEFORE_STAR = ("SELECT", "DISTINCT", "ALL", ",", ".")
_WORDS_AFTER_STAR = ("FROM", ",", "EXCLUDE", "REPLACE", "RENAME")
_MARKER_PREFIX = "_hidden_marker_"
_INVALID_EXCLUSION = re.compile(r"EXCLUDE list|syntax error")


def exclude_hidden_columns(
    tokens: TokenStream, span: TokenSpan, views: Mapping[str, Relation], find_error: FindError
) -> dict[TokenSpan, str]:
    """Return the edits that add an `EXCLUDE` list to each star of `span` that covers a hidden column.

    `find_error` is called for each star and hidden column of `views`, to test whether DuckDB accepts the
    exclusion.
    """
    words = tokens.collect_lowercase(span)
    hidden_names = {binding.name for view in views.values() for binding in _list_hidden_columns(view, words)}
    if not hidden_names:
        return {}
    # A subquery may select a visible column of the same name. Only a hidden one has a marker beside it.
    probe_views = {name: _add_markers(view, words) for name, view in views.items()}
    probe_edits: dict[TokenSpan, str] = {}
    edits: dict[TokenSpan, str] = {}
    for index in _find_stars(tokens, span):
        excluded_names: list[str] = []
        for hidden_name in sorted(hidden_names):
            names = [*excluded_names, hidden_name]
            probe_edit = _build_exclusion(tokens, index, names + [_MARKER_PREFIX + name for name in names])
            # Other errors may be due to the stars that are still to be edited, as in a set operation.
            if not _INVALID_EXCLUSION.search(find_error(probe_views, probe_edits | probe_edit)):
                excluded_names = names
                probe_edits |= probe_edit
                edits |= _build_exclusion(tokens, index, names)
    return edits


def _list_hidden_columns(view: Relation, words: set[str]) -> list[ColumnBinding]:
    """Return the hidden columns of `view` whose names are among the query's lower-case `words`."""
    return [binding for binding in view.list_exposed_bindings(words) if binding.is_hidden]


def _add_markers(view: Relation, words: set[str]) -> Relation:
    """Return `view` plus a visible `_hidden_marker_<name>` for each hidden column named in `words`.

    `words` are the query's lower-case tokens. A star that covers the marker covers the hidden column, and not
    just a visible column of the same name.
    """
    markers = (
        ColumnBinding(_MARKER_PREFIX + binding.name, binding.column)
        for binding in _list_hidden_columns(view, words)
    )
    return replace(view, bindings=(*view.bindings, *markers))


def _find_stars(tokens: TokenStream, span: TokenSpan) -> Iterator[int]:
    """Yield the token index of each star in `span`, and of each `FROM` that implies `SELECT *`.

    The stars of a subquery precede those of the query that reads it.
    """
    indexes = list(tokens.walk_top_level(span))
    # `COLUMNS(*)` reads the FROM clause that follows it, so subqueries come before other parentheses.
    opening_indexes = [index for index in indexes if tokens.get_word(index) == "("]
    for index in sorted(opening_indexes, key=lambda index: not match_subquery(tokens, index)):
        yield from _find_stars(tokens, tokens.get_parentheses(index).interior)
    has_select_list = False
    for index in indexes:
        word = tokens.get_word(index)
        if word in ("SELECT", *SET_OPERATORS):
            has_select_list = word == "SELECT"
        implies_star = word == "FROM" and not has_select_list and tokens.get_word(index - 1) != "DISTINCT"
        if implies_star or (word == "*" and _is_star(tokens, index)):
            yield index


def _is_star(tokens: TokenStream, index: int) -> bool:
    """Return whether the `*` at `index` selects columns, unlike in `a * b`, `count(*)` and `count(t.*)`."""
    if tokens.get_word(index - 2) == "COLUMNS" and tokens.get_word(index - 1) == "(":
        return True
    if tokens.get_word(index - 4) == "COUNT" and tokens.get_word(index + 1) == ")":
        return False
    return tokens.get_word(index - 1) in _WORDS_BEFORE_STAR or tokens.get_word(index + 1) in _WORDS_AFTER_STAR


def _build_exclusion(tokens: TokenStream, index: int, names: list[str]) -> dict[TokenSpan, str]:
    """Return the edit that adds the column `names` to the `EXCLUDE` list of the star at `index`.

    `index` may also be a `FROM` that implies `SELECT *`.
    """
    name_list = ", ".join(map(quote_name, names))
    if tokens.get_word(index) == "FROM":
        return {TokenSpan(index, index + 1): f"SELECT * EXCLUDE ({name_list}) FROM"}
    if tokens.get_word(index + 1) != "EXCLUDE":
        return {TokenSpan(index, index + 1): f"* EXCLUDE ({name_list})"}
    if tokens.get_word(index + 2) == "(":
        return {TokenSpan(index, index + 3): f"* EXCLUDE ({name_list}, "}
    column = tokens.get_name_span(index + 2)
    return {TokenSpan(index, column.stop): f"* EXCLUDE ({name_list}, {tokens.to_sql(column)})"}
