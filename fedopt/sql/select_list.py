"""Binds a select list: its stars, its aliases and DuckDB's default column names."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import duckdb
from sqlglot import exp

from fedopt.common.duckdb_connection import quote_text, run_query
from fedopt.errors import suggest_name
from fedopt.plan.expressions import Expression, to_sql
from fedopt.sql.expression_binder import ExpressionBinder
from fedopt.sql.relation import ColumnBinding
from fedopt.sql.syntax import has_subquery, split_select_list
from fedopt.sql.tokens import TokenSpan, TokenStream

_CLAUSE_KEYWORDS = frozenset(
    ("FROM", "WHERE", "GROUP BY", "HAVING", "WINDOW", "QUALIFY", "ORDER BY", "LIMIT", "OFFSET")
)


class SelectItem(NamedTuple):
    """A bound expression of a SELECT."""

    name: str
    value: Expression
    syntax: exp.Expr
    """Where an error about it points."""


def bind_select_list(binder: ExpressionBinder, span: TokenSpan, select: exp.Select) -> list[SelectItem]:
    """Return one item for each result column of `select`, the query level at `span`.

    Stars are expanded, and an item without an alias gets DuckDB's default name.
    """
    items = []
    for index, node in enumerate(select.expressions):
        if isinstance(node, exp.Star) or (isinstance(node, exp.Column) and isinstance(node.this, exp.Star)):
            items += _expand_star(binder, node)
        elif isinstance(node, exp.Alias):
            items.append(SelectItem(node.alias, binder.without_alias(node.alias).bind(node.this), node))
        else:
            value = binder.bind(node)
            reference = node.unnest()
            if isinstance(reference, exp.Column):
                matches = binder.relation.find_columns(reference.name, reference.table)
                name = matches[0].name if matches else reference.name
            else:
                item_sql = binder.tokens.to_sql(_split_items(binder.tokens, span)[index])
                name = _derive_default_name(item_sql, _get_window_clause(binder.tokens, span))
            items.append(SelectItem(name, value, node))
    return items


def bind_key(binder: ExpressionBinder, node: exp.Expr, items: Sequence[SelectItem]) -> SelectItem:
    """Bind the GROUP BY or ORDER BY key `node`: an expression, or a 1-based position in `items`.

    Raise `BindError` if the position is out of range.
    """
    if not node.is_int:
        value = binder.bind(node)
        return SelectItem(to_sql(value), value, node)
    position = int(node.to_py())
    if not 1 <= position <= len(items):
        raise binder.create_error(node, f"The select list has positions 1 to {len(items)}.")
    return items[position - 1]


def restore_default_names(original_tokens: TokenStream, names: Sequence[str]) -> list[str]:
    """Return the result column `names`, with each default name that shows an inlined macro restored.

    Such a column gets DuckDB's default name for its item in `original_tokens`, the script before inlining.
    `names` are unchanged if the select list has a star or another length.
    """
    span = original_tokens.split_statements()[-1]
    items = _split_items(original_tokens, span)
    if len(items) != len(names) or any(original_tokens.get_word(item.stop - 1) == "*" for item in items):
        return list(names)
    window_clause = _get_window_clause(original_tokens, span)
    restored_names = []
    for item, name in zip(items, names, strict=True):
        if "SELECT " in name and not has_subquery(original_tokens, item):  # The query came from a macro.
            name = _derive_default_name(original_tokens.to_sql(item), window_clause)
        restored_names.append(name)
    return restored_names


def _split_items(tokens: TokenStream, span: TokenSpan) -> list[TokenSpan]:
    """Return the span of each item in the select list of the query level at `span`."""
    start = tokens.find_word(span, ("SELECT",)) + 1
    if tokens.get_word(start) in ("DISTINCT", "ALL"):
        start += 1
    if tokens.get_word(start) == "ON":  # The keys of DISTINCT ON are no items.
        start = tokens.get_parentheses(start + 1).stop
    return split_select_list(tokens, TokenSpan(start, span.stop), _CLAUSE_KEYWORDS)


def _get_window_clause(tokens: TokenStream, span: TokenSpan) -> str:
    """Return the SQL of the `WINDOW` clause of the query level at `span`, or "" if it has none."""
    start = tokens.find_word(span, ("WINDOW",))
    stop = tokens.find_word(TokenSpan(start, span.stop), _CLAUSE_KEYWORDS - {"WINDOW"})
    return tokens.to_sql(TokenSpan(start, stop))


@functools.lru_cache(4096)
def _derive_default_name(item_sql: str, window_clause: str) -> str:
    """Return the column name that DuckDB gives to the select item `item_sql`, which has no alias.

    `window_clause` is the SQL of the query's `WINDOW` clause, or "".
    """
    if window_clause:  # The name contains the definitions of the named windows that the item refers to.
        select = quote_text(f"SELECT {item_sql} {window_clause}")
        item_sql = run_query(f"SELECT json_deserialize_sql(json_serialize_sql({select}))[8:]")[0][0].as_py()
    return duckdb.SQLExpression(item_sql).get_name()


def _expand_star(binder: ExpressionBinder, node: exp.Expr) -> list[SelectItem]:
    """Return the items of `node`, a `*` or `table.*`, with its EXCLUDE, REPLACE and RENAME applied.

    Hidden columns are omitted. Raise `BindError` for an unknown table or column, or if no column is left.
    """
    relation = binder.relation
    star = node if isinstance(node, exp.Star) else node.this
    bindings = relation.visible_bindings
    if table := node.text("table").lower():
        bindings = [
            binding
            for binding in relation.bindings
            if binding.table.lower() == table and not binding.is_hidden
        ]
        if not bindings:
            table_names = {binding.table for binding in relation.bindings}
            raise binder.create_error(
                node, f"There is no table {table} here.{suggest_name(table, table_names)}"
            )

    def resolve_column(reference: exp.Expr, name: str) -> list[ColumnBinding]:
        """Return the star's columns called `name` in the table of `reference`, or raise `BindError`."""
        candidates = relation.find_columns(name, reference.text("table"))
        matches = [binding for binding in candidates if binding in bindings]
        if not matches:
            suggestion = suggest_name(name, [binding.name for binding in bindings])
            raise binder.create_error(reference, f"There is no column {name}.{suggestion}")
        return matches

    items = {binding: SelectItem(binding.name, binding.column, node) for binding in bindings}
    for reference in star.args.get("except_") or ():
        for binding in resolve_column(reference, reference.name):
            items.pop(binding, None)
    for alias in star.args.get("replace") or ():
        value = binder.bind(alias.this)
        items[resolve_column(alias, alias.alias)[0]] = SelectItem(alias.alias, value, alias)
    for alias in star.args.get("rename") or ():
        binding = resolve_column(alias.this, alias.this.name)[0]
        items[binding] = SelectItem(alias.alias, binding.column, alias)
    if not items:
        raise binder.create_error(node, "No column is left.")
    return list(items.values())
