"""Finds the inputs of a passthrough query in its tokens, and gives each a DuckDB view."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePath

from fedopt.common.duckdb_connection import quote_name
from fedopt.errors import SqlError
from fedopt.plan.expressions import Column, make_constant
from fedopt.plan.nodes import PassthroughQuery, add_projection
from fedopt.plan.types import BOOLEAN
from fedopt.sql.errors import TypeLossError
from fedopt.sql.input_binder import InputBinder
from fedopt.sql.relation import ColumnBinding, Relation
from fedopt.sql.statements import NamedQuery
from fedopt.sql.syntax import find_window_calls, match_set_operation, match_subquery, match_window_call
from fedopt.sql.tokens import TokenSpan, TokenStream

VIEW_PREFIX = "_input"

_ROW_MARKER = "_row_marker"
_WORDS_BEFORE_TABLE = frozenset(("FROM", "JOIN", "PIVOT", "UNPIVOT", "SUMMARIZE", "TABLE"))
_FROM_CLAUSE_TERMINATORS = frozenset(
    ("SELECT", "WHERE", "GROUP BY", "HAVING", "ORDER BY", "QUALIFY", "WINDOW")
)


class PassthroughInputs:
    """The views that the query at `span` reads, and the edits that make its text refer to them.

    With `keep_names`, all references to a name share one view of that name. Otherwise each reference has its
    own view, as does each subquery that can be bound separately, so that each has its own windows and keys.
    `table_cache` holds the bound references, so that several attempts at one query share them.
    """

    def __init__(
        self,
        tokens: TokenStream,
        span: TokenSpan,
        binder: InputBinder,
        table_cache: dict[TokenSpan, Relation],
        *,
        keep_names: bool,
    ) -> None:
        self.views: dict[str, Relation] = {}
        self.edits: dict[TokenSpan, str] = {}
        self.words = tokens.collect_lowercase(span)
        """The query's tokens in lower case, with those of the inlined views."""
        self._tokens = tokens
        self._span = span
        self._binder = binder
        self._table_cache = table_cache
        self._keep_names = keep_names
        self._scan_query(span, frozenset())

    def add_missing_table(self, name: str) -> bool:
        """Add a view for the table `name`, which DuckDB did not find. Return whether one was added.

        Return False if the views are numbered (`keep_names` is false), the view exists, or the script has no
        such table.
        """
        if not self._keep_names or name.lower() in self.views:
            return False
        relation = self._binder.find_table(name)
        if relation:
            self.views[name.lower()] = relation
        return relation is not None

    def add_row_markers(self) -> None:
        """Add a constant `_ROW_MARKER` column to each view, and edit each `count(t.*)` to count it.

        Over a view, DuckDB's `count(t.*)` would skip the rows in which all columns are NULL.
        """
        for name, relation in self.views.items():
            marker = Column(_ROW_MARKER, BOOLEAN)
            node = add_projection(relation.node, {marker: make_constant("true")})
            bindings = (*relation.bindings, ColumnBinding(_ROW_MARKER, marker))
            self.views[name] = replace(relation, node=node, bindings=bindings)
        self.edits |= dict.fromkeys(find_counted_stars(self._tokens, self._span), _ROW_MARKER)

    def add_edits(self, edits: dict[TokenSpan, str]) -> None:
        """Add `edits` to those that rewrite the query. They replace any earlier edit of the same span."""
        self.edits |= edits

    def _scan_query(self, span: TokenSpan, cte_names: frozenset[str]) -> None:
        """Add the inputs of the query at `span` to `views` and `edits`.

        Each branch of a set operation gets a view of its own where possible. `cte_names` are the CTEs that
        the enclosing passthrough SQL defines.
        """
        tokens = self._tokens
        if tokens.get_word(span.start) == "WITH":
            self._scan_tokens(span, cte_names | _find_cte_names(tokens, span), is_query=True)
            return
        operation = match_set_operation(tokens, span)
        if operation and not operation.orders_by_expression:
            for branch in operation.branches:
                if not self._add_subquery(branch, cte_names, is_branch=True):
                    self._scan_tokens(branch, cte_names, is_query=True)
            span = operation.modifiers
        self._scan_tokens(span, cte_names, is_query=True)

    def _scan_tokens(
        self, span: TokenSpan, cte_names: frozenset[str], *, is_query: bool, is_join: bool = False
    ) -> None:
        """Add the tables, files, window calls and subqueries in `span` to `views` and `edits`.

        Table names are recognized at the top level of `span` only if `is_query`. `is_join` says that `span`
        is a parenthesized join in a FROM clause, and so starts with a table.
        """
        tokens = self._tokens
        is_in_from = is_join
        resume_index = 0
        indexes = list(tokens.walk_top_level(span))
        for index, next_index in zip(indexes, [*indexes[1:], span.stop], strict=False):
            if index < resume_index:
                continue
            word = tokens.get_word(index)
            previous_word = tokens.get_word(index - 1)
            if word == "FROM" and previous_word != "DISTINCT":
                is_in_from = True
            elif word in _FROM_CLAUSE_TERMINATORS:
                is_in_from = False
            is_table_position = is_query and (
                (previous_word in _WORDS_BEFORE_TABLE and tokens.get_word(index - 2) != "DISTINCT")
                or (is_join and index == span.start)
                or (previous_word == "," and is_in_from)
            )
            if call := match_window_call(tokens, index):
                self._add_numbered_view(call)
                resume_index = call.stop
            elif subquery := match_subquery(tokens, index):
                is_candidate = is_table_position or any(find_window_calls(tokens, subquery))
                if not (is_candidate and self._add_subquery(subquery.interior, cte_names)):
                    self._scan_query(subquery.interior, cte_names)
            elif word in ("(", "[", "{"):
                is_from_item = is_table_position and previous_word not in ("PIVOT", "UNPIVOT")
                interior = TokenSpan(index, next_index).interior
                self._scan_tokens(interior, cte_names, is_query=is_from_item, is_join=is_from_item)
            elif is_table_position and tokens.is_string(index):
                self._add_file(TokenSpan(index, index + 1))
            elif is_table_position:
                self._add_named_table(tokens.get_name_span(index), cte_names)

    def _bind_table(self, span: TokenSpan) -> Relation:
        """Bind the table reference at `span`, or return the relation cached for `span`."""
        if span not in self._table_cache:
            self._table_cache[span] = self._binder.bind_table_reference(span)
        return self._table_cache[span]

    def _add_file(self, span: TokenSpan) -> None:
        """Add a view for the quoted file name at `span`.

        With `keep_names`, the view is named by the path, unless another view's name differs only in case.
        Otherwise it is a numbered view whose default alias is the file's stem.
        """
        path = self._tokens[span.start].text
        # View names ignore case, and paths do not.
        has_name_clash = any(name != path and name.lower() == path.lower() for name in self.views)
        if self._keep_names and not has_name_clash:
            self.views[path] = self._bind_table(span)
        else:
            self._add_numbered_view(span, PurePath(path).stem)

    def _add_named_table(self, span: TokenSpan, cte_names: frozenset[str]) -> None:
        """Add a view for the table name at `span`. A function call or an unknown name is ignored.

        The view keeps the name if it is among `cte_names`, or is unqualified and `keep_names` is set, and is
        otherwise numbered. A SQL view that raises `TypeLossError` is inlined instead.
        """
        name = "".join(map(self._tokens.get_lowercase, span.indexes))
        if self._tokens.get_word(span.stop) == "(" or not self._binder.has_table(name):
            return
        try:
            # Where a CTE has the same name, DuckDB decides which of the two the reference means.
            if name in cte_names or (self._keep_names and span.length == 1):
                self.views[name] = self._bind_table(span)
            else:
                self._add_numbered_view(span)
        except TypeLossError:
            view = None if name in cte_names else self._binder.find_view(name)
            if not view:
                raise
            self._inline_view(span, *view)

    def _inline_view(self, span: TokenSpan, view: NamedQuery, view_binder: InputBinder) -> None:
        """Add an edit that replaces the name at `span` by the body of `view`, and add the body's inputs.

        `view_binder` resolves the names in the body.
        """
        body_inputs = PassthroughInputs(self._tokens, view.body, view_binder, {}, keep_names=False)
        self.views |= body_inputs.views
        self.words |= body_inputs.words
        alias = quote_name(view.name)
        if view.column_names:
            alias += f"({', '.join(map(quote_name, view.column_names))})"
        body_sql = self._tokens.to_sql(view.body, body_inputs.edits)
        self._replace_table(span, f"(FROM ({body_sql}) AS {alias})", view.name)

    def _add_numbered_view(self, span: TokenSpan, default_alias: str = "") -> None:
        """Bind the table reference at `span` as the view `_input<span.start>`, and edit `span` to read it.

        Unless an alias follows `span`, the reference is aliased as `default_alias`, or else as the table's
        name.
        """
        relation = self._bind_table(span)
        view_name = f"{VIEW_PREFIX}{span.start}"
        self.views[view_name] = relation
        self._replace_table(span, view_name, default_alias or relation.table_name)

    def _replace_table(self, span: TokenSpan, sql: str, default_alias: str) -> None:
        """Replace the table reference at `span` by `sql`, with `default_alias` unless an alias follows."""
        tokens = self._tokens
        next_token_type = tokens[span.stop].token_type.name if span.stop < len(tokens) else ""
        if default_alias and next_token_type not in ("ALIAS", "VAR", "IDENTIFIER"):
            sql = f"{sql} AS {quote_name(default_alias)}"
        self.edits[span] = sql

    def _add_subquery(self, span: TokenSpan, cte_names: frozenset[str], *, is_branch: bool = False) -> bool:
        """Try to bind the subquery at `span` as a view and to edit `span` to read it. Return the success.

        It fails with `keep_names`, and if the subquery mentions one of `cte_names`, does not bind in
        isolation, or is a passthrough query without inputs. With `is_branch`, for a branch of a set
        operation, repeated column names fail too.
        """
        if self._keep_names or not cte_names.isdisjoint(self._tokens.collect_lowercase(span)):
            return False
        try:
            relation = self._binder.bind_subquery(span)
        except SqlError:
            return False  # It may be correlated. Any other error recurs when DuckDB binds the whole query.
        if isinstance(relation.node, PassthroughQuery) and not relation.node.inputs:
            return False  # Its literals must stay untyped, and its outer references must still resolve.
        names = relation.visible_names
        if is_branch and len({name.lower() for name in names}) < len(names):
            return False  # A view would number the repeated names, which a set operation does not.
        view_name = f"{VIEW_PREFIX}{span.start}"
        self.views[view_name] = relation
        self.edits[span] = f"FROM {view_name}"
        return True


def _find_cte_names(tokens: TokenStream, span: TokenSpan) -> frozenset[str]:
    """Return the lower-case names that the WITH clause at `span` defines, and possibly a few more."""
    return frozenset(
        tokens.get_lowercase(index + 1)
        for index in tokens.walk_top_level(span)
        if tokens.get_word(index) in ("WITH", "RECURSIVE", ",")
        and tokens.get_word(index + 2) in ("AS", "(", "USING")
    )


def find_counted_stars(tokens: TokenStream, span: TokenSpan) -> Iterator[TokenSpan]:
    """Yield the star of each `count(t.*)` in `span`."""
    for index in span.indexes:
        is_qualified_star, _ = tokens.accept_words(index - 1, ".", "*", ")")
        if is_qualified_star and tokens.get_word(index - 4) == "COUNT" and tokens.get_word(index - 3) == "(":
            yield TokenSpan(index, index + 1)
