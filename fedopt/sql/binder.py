"""Binds a query level by level, and resolves the names in its FROM clauses.

A query level is one SELECT or set operation, without its subqueries. It gets a native plan where possible,
and otherwise a passthrough node whose inputs are bound natively in turn.
"""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import PurePath

import pyarrow as pa
from sqlglot import exp

from fedopt.common.duckdb_connection import SessionContext
from fedopt.common.recursion import increase_recursion_limit
from fedopt.errors import SqlError, UnsupportedError, suggest_name
from fedopt.plan.expressions import Column
from fedopt.plan.nodes import Limit, LogicalPlan, PassthroughQuery, Sort
from fedopt.plan.nodes.passthrough import needs_statistics
from fedopt.plan.types import BIGINT
from fedopt.sql.errors import BindError, TypeLossError
from fedopt.sql.expression_binder import ExpressionBinder
from fedopt.sql.input_binder import BoundFromClause, FromItem, InputBinder, Prefetch
from fedopt.sql.joins import bind_joins
from fedopt.sql.parsing import find_offset, get_placeholder_span, parse_span
from fedopt.sql.passthrough import PassthroughBinder
from fedopt.sql.qualifiers import DEFAULT_SCHEMA_PREFIX
from fedopt.sql.relation import Relation
from fedopt.sql.result_check import check_result_schema
from fedopt.sql.script_parser import ParsedScript
from fedopt.sql.select import bind_select
from fedopt.sql.statements import NamedQuery, parse_with_clause
from fedopt.sql.subquery_cache import SubqueryCache, SubqueryKey
from fedopt.sql.syntax import (
    WINDOW_TABLE_FUNCTIONS,
    SetOperation,
    check_syntax,
    match_set_operation,
    match_window_call,
)
from fedopt.sql.table_resolver import TableResolver
from fedopt.sql.temporal import TemporalTables
from fedopt.sql.tokens import TokenSpan, TokenStream
from fedopt.sql.unions import bind_union_all
from fedopt.sql.windows import bind_window_call

MAX_QUERY_LEVELS = 1_000
"""The maximum number of query levels in a script. A view or CTE counts once for each reference to it."""

_STACK_FRAMES_PER_LEVEL = 24
_MAX_LIMIT_DIGITS = 18


@dataclass(frozen=True)
class _ViewBinding:
    """A view or CTE, with the views and CTEs that its body can see."""

    definition: NamedQuery
    scope: _ViewScope


type _ViewScope = Mapping[str, _ViewBinding]
"""The visible views and CTEs, by lower-case name."""


@dataclass
class _ScriptState:
    """What the binders of all query levels of a script share."""

    tables: TableResolver
    temporal_tables: TemporalTables
    views: _ViewScope
    prefetch: Prefetch
    token_indexes: Mapping[int, int]
    """The index of the token that starts at each character offset."""
    subqueries: SubqueryCache = field(default_factory=SubqueryCache)
    level_count: int = 0

    def count_level(self) -> None:
        """Increment `level_count`, and raise the recursion limit to fit that many query levels.

        Raise `SqlError` if the count exceeds `MAX_QUERY_LEVELS`.
        """
        self.level_count += 1
        if self.level_count > MAX_QUERY_LEVELS:
            raise SqlError(
                f"The query has over {MAX_QUERY_LEVELS:,} parts, counting each subquery, each branch of a set"
                " operation, and each reference to a view or CTE."
            )
        # Each CTE of a chain is bound within the next, and the optimizer recurses over the resulting plan.
        increase_recursion_limit(_STACK_FRAMES_PER_LEVEL * self.level_count)


def bind_script_query(
    tokens: TokenStream,
    context: SessionContext,
    script: ParsedScript,
    tables: TableResolver,
    temporal_tables: TemporalTables,
    prefetch: Prefetch,
) -> Relation:
    """Bind the query of `script` with the script's views in scope.

    `tables` opens its inputs, `temporal_tables` applies its `FOR SYSTEM_TIME` clauses, and `prefetch` reads
    the column names of a `PIVOT` from the data. This raises the recursion limit, so the caller must be within
    `restore_recursion_limit()`.
    """
    views = _extend_scope({}, script.views)
    token_indexes = {tokens[index].start: index for index in range(len(tokens))}
    state = _ScriptState(tables, temporal_tables, views, prefetch, token_indexes)
    return QueryBinder(tokens, context, state, views).bind_query(script.statement.query)


@dataclass(frozen=True)
class QueryBinder:
    """Binds the query levels that see the views and CTEs of `scope`. It implements `InputBinder`."""

    tokens: TokenStream
    context: SessionContext
    state: _ScriptState
    scope: _ViewScope
    is_window_input: bool = False

    def bind_query(self, span: TokenSpan) -> Relation:
        """Bind the query at `span`, including its WITH clause, natively or as a passthrough node.

        Each call creates new columns and counts against `MAX_QUERY_LEVELS`. The optimizer later deduplicates
        equal subplans.
        """
        self.state.count_level()
        span = self._strip_parentheses(span)
        with self.state.subqueries.release_on_error():
            try:
                ctes, body = parse_with_clause(self.tokens, span)
            except SqlError as error:
                raise _convert_to_bind_error(error) from None
            return self._bind_with_ctes(span, ctes, body) if ctes else self._bind_level(span)

    def bind_subquery(self, span: TokenSpan) -> Relation:
        """Bind the uncorrelated query at `span` as an operator's input, with columns of its own.

        A relation that a failed binding attempt left in the `SubqueryCache` is reused. Raise `TypeLossError`
        if a result type cannot be passed between operators.
        """
        key = SubqueryKey(self._strip_parentheses(span), self.is_window_input)
        return self.state.subqueries.acquire(key, functools.partial(self._bind_as_input, span))

    def bind_from_clause(self, span: TokenSpan) -> BoundFromClause:
        """Parse the SELECT at `span`, and bind only its FROM items and their joins.

        Raise `UnsupportedError` if `span` is no SELECT with a FROM clause.
        """
        first_word = self.tokens.get_word(span.start)
        if first_word not in ("SELECT", "FROM"):
            subject = first_word if first_word.isidentifier() else "This query"
            raise self.tokens.create_fallback_error(span.start, subject)
        select = parse_span(self.tokens, span)
        if not isinstance(select, exp.Select) or not select.args.get("from_"):
            raise self.tokens.create_fallback_error(span.start, "This query")
        items: dict[TokenSpan, FromItem] = {}

        def bind_item(node: exp.Expr) -> Relation:
            """Bind the FROM item `node`, record it in `items`, and return it with its alias applied."""
            item_span = self._find_item_span(node, span)
            relation = self.bind_table_reference(item_span)
            items[item_span] = FromItem(relation, has_alias=bool(node.alias))
            return relation.with_alias(node.alias or relation.table_name, node.alias_column_names)

        first_item = select.args["from_"].this
        joins = [*(first_item.args.pop("joins", None) or ()), *(select.args.get("joins") or ())]
        binder = ExpressionBinder(self.tokens, self.context, bind_item(first_item))
        return BoundFromClause(select, bind_joins(binder, joins, bind_item), items)

    def bind_table_reference(self, span: TokenSpan) -> Relation:
        """Bind the window call, parenthesized subquery, table name or quoted file name at `span`.

        A `FOR SYSTEM_TIME AS OF` clause after a name is applied to the result.
        """
        if match_window_call(self.tokens, span.start) == span:
            return bind_window_call(self.tokens, self.context, span, self._bind_window_input)
        if self.tokens.get_word(span.start) == "(":
            return self.bind_subquery(span).with_alias("")
        return self.state.temporal_tables.apply_clause(self._bind_named_table(span), span)

    def find_table(self, name: str) -> Relation | None:
        """Bind the CTE, view or input called `name`, in that order of precedence, or return None.

        If nothing matches, a default schema prefix such as `main.` is removed and the CTEs are skipped.
        """
        if view := self.scope.get(name.lower()):
            relation = replace(self, scope=view.scope).bind_subquery(view.definition.body)
            return relation.with_alias(name, view.definition.column_names)
        if table := self.state.tables.bind_table(name):
            return table.with_alias(name)
        if not DEFAULT_SCHEMA_PREFIX.match(name):
            return None
        # A qualified name never refers to a CTE, and a view sees only the views before it.
        views = {view_name: view for view_name, view in self.state.views.items() if view_name in self.scope}
        return replace(self, scope=views).find_table(DEFAULT_SCHEMA_PREFIX.sub("", name))

    def has_table(self, name: str) -> bool:
        """Return whether the lower-case `name` is a CTE, a view or an input, without binding it.

        The name of a view or an input may have a default schema prefix such as `main.`.
        """
        unqualified_name = DEFAULT_SCHEMA_PREFIX.sub("", name)
        if name in self.scope or unqualified_name in self.state.views:
            return True
        return self.state.tables.has_table(name) or self.state.tables.has_table(unqualified_name)

    def find_view(self, name: str) -> tuple[NamedQuery, InputBinder] | None:
        """Return the definition of the view with the lower-case `name`, and a binder for its body.

        Return None if there is no such view or a CTE shadows it. A match counts against `MAX_QUERY_LEVELS`.
        """
        view = self.state.views.get(DEFAULT_SCHEMA_PREFIX.sub("", name))
        if not view or self.scope.get(name, view) is not view:  # A CTE runs with its whole WITH clause.
            return None
        self.state.count_level()
        return view.definition, replace(self, scope=view.scope)

    def prefetch_column(self, plan: LogicalPlan) -> pa.Array | None:
        """Run `plan` now and return its one column, or None if its inputs cannot be read in advance."""
        return self.state.prefetch(plan)

    def _bind_as_input(self, span: TokenSpan) -> Relation:
        """Bind the query at `span` as another operator's input, bypassing the `SubqueryCache`.

        The ORDER BY of a changelog is recorded in `sort_keys` instead of being executed. Raise
        `TypeLossError` if a result column has a property that its type cannot express (`lost_property`).
        """
        relation = _defer_ordering(self.bind_query(span))
        if relation.lost_property:
            message = f"{relation.lost_property} cannot be passed between operators."
            raise self.tokens.create_error(span.start, message, TypeLossError)
        return relation

    def _bind_with_ctes(self, span: TokenSpan, ctes: list[NamedQuery], body: TokenSpan) -> Relation:
        """Bind `body` with `ctes` in scope. `span` is the whole query, including its WITH clause.

        All of `span` becomes a passthrough node if a CTE has syntax beyond `AS [[NOT] MATERIALIZED]`, or
        binding raises `TypeLossError`.
        """
        if any(self.tokens.get_word(cte.body.start - 2) not in ("AS", "MATERIALIZED") for cte in ctes):
            return self._bind_passthrough(span, "This WITH clause is left to DuckDB.")
        try:
            return replace(self, scope=_extend_scope(self.scope, ctes)).bind_query(body)
        except TypeLossError as error:
            return self._bind_passthrough(span, str(error))

    def _bind_level(self, span: TokenSpan) -> Relation:
        """Bind the query level at `span` natively, or else as a passthrough node.

        The fallback follows a `TypeLossError`, or an `UnsupportedError` or `BindError` located within `span`.
        If the fallback fails too, a native `BindError` takes precedence over any error but a `TypeLossError`.
        """
        try:
            with self.state.subqueries.release_on_error():
                operation = match_set_operation(self.tokens, span)
                return self._bind_set_operation(span, operation) if operation else self._bind_select(span)
        except (UnsupportedError, BindError) as native_error:
            # An error in a view or a declaration is outside `span`, and would recur in the fallback.
            offset = native_error.offset
            is_in_span = offset is not None and self.tokens.contains_offset(span, offset)
            if not is_in_span and not isinstance(native_error, TypeLossError):
                raise
            try:
                return self._bind_trailing_limit(span) or self._bind_passthrough(span, str(native_error))
            except SqlError as fallback_error:
                if isinstance(native_error, BindError) and not isinstance(fallback_error, TypeLossError):
                    raise native_error from None  # It has a more exact location than DuckDB's.
                raise

    def _bind_passthrough(self, span: TokenSpan, fallback_reason: str) -> Relation:
        """Bind the query at `span` as a passthrough node, for which EXPLAIN shows `fallback_reason`.

        Raise `UnsupportedError` if DuckDB would ignore a `FOR SYSTEM_TIME` clause in `span`.
        """
        relation = PassthroughBinder(self.tokens, self.context, span, self).bind(fallback_reason)
        self.state.temporal_tables.check_passthrough(span, relation.node)
        return relation

    def _bind_trailing_limit(self, span: TokenSpan) -> Relation | None:
        """Bind `span` as a native `Limit` over the query before its final `LIMIT n`.

        A native limit can end an unbounded run. Return None if `span` does not end in an integer literal
        limit, has ORDER BY or OFFSET, is DESCRIBE, SHOW or SUMMARIZE, or may produce sorted rows.
        """
        tokens = self.tokens
        limit_index = span.stop - 2
        row_count = tokens.get_word(limit_index + 1)
        if tokens.get_word(limit_index) != "LIMIT" or tokens.has_word(span, ("ORDER BY", "OFFSET")):
            return None
        if not row_count.isdigit() or len(row_count) > _MAX_LIMIT_DIGITS:
            return None
        if tokens.get_word(span.start) in ("DESCRIBE", "SHOW", "SUMMARIZE"):
            return None
        relation = self.bind_query(TokenSpan(span.start, limit_index))
        may_be_sorted = isinstance(relation.node, PassthroughQuery) and relation.node.may_be_sorted
        if relation.sort_keys or may_be_sorted:
            return None
        return replace(relation, node=Limit((relation.node,), int(row_count), 0))

    def _bind_set_operation(self, span: TokenSpan, operation: SetOperation) -> Relation:
        """Bind the `UNION ALL [BY NAME]` `operation` at `span`, with its ORDER BY and LIMIT.

        Raise `UnsupportedError` for any other operator, a mix of operators, or an expression in ORDER BY.
        """
        operator_index = operation.branches[0].stop
        if operation.operators not in ({"UNION ALL"}, {"UNION ALL BY NAME"}):
            raise self.tokens.create_fallback_error(operator_index, "This set operation")
        if operation.orders_by_expression:
            raise self.tokens.create_fallback_error(operation.modifiers.start, "This ORDER BY")
        branches = [self.bind_subquery(branch) for branch in operation.branches]
        try:
            relation = bind_union_all(branches, by_name=operation.operators != {"UNION ALL"})
        except SqlError as error:
            raise self.tokens.create_error(operator_index, str(error), BindError) from error
        if not operation.modifiers.length:
            return relation
        select = parse_span(self.tokens, operation.modifiers, prefix="SELECT *")
        assert isinstance(select, exp.Select)
        return bind_select(ExpressionBinder(self.tokens, self.context, relation), span, select, self)

    def _bind_select(self, span: TokenSpan) -> Relation:
        """Bind the SELECT at `span` natively, and verify its result schema against DuckDB's.

        Raise `UnsupportedError` or `BindError` if the query level needs the passthrough fallback.
        """
        if needs_statistics(self.tokens.to_sql(span)):
            raise self.tokens.create_fallback_error(span.start, "bitstring_agg")
        from_clause = self.bind_from_clause(span)
        binder = ExpressionBinder(self.tokens, self.context, from_clause.relation)
        relation = bind_select(binder, span, from_clause.select, self)
        check_result_schema(self.tokens, self.context, span, from_clause.items, relation)
        return relation

    def _find_item_span(self, node: exp.Expr, level: TokenSpan) -> TokenSpan:
        """Return the span of the FROM item `node` without its alias. `level` is the query level's span.

        Raise `BindError` for a misspelled window table function, and `UnsupportedError` for an item with no
        native plan, such as another table function or a parenthesized join.
        """
        is_table = isinstance(node, exp.Table) and isinstance(node.this, exp.Identifier)
        first_node = (node.args.get("db") or node.this) if is_table else node
        index = self.state.token_indexes.get(find_offset(first_node) or 0, level.start)
        if not is_table:
            similar_names = get_close_matches(
                self.tokens.get_word(index), WINDOW_TABLE_FUNCTIONS, cutoff=0.75
            )
            if similar_names:
                message = f"There is no such function. Did you mean {similar_names[0]}?"
                raise self.tokens.create_error(index, message, BindError)
        is_subquery = isinstance(node, exp.Subquery) and isinstance(node.unnest(), exp.Select)
        has_inner_alias = is_subquery and any(inner.alias for inner in node.this.find_all(exp.Subquery))
        if node.args.get("joins") or has_inner_alias or not (is_table or is_subquery):
            raise self.tokens.create_fallback_error(index, "This FROM item")
        return get_placeholder_span(node) or self.tokens.get_name_span(index)

    def _bind_named_table(self, span: TokenSpan) -> Relation:
        """Bind the quoted file name, or the name of a view, a CTE or an input, at `span`.

        Raise `BindError` if `span` is not a name or the name is unknown.
        """
        tokens = self.tokens
        if tokens.is_string(span.start) and span.length == 1:
            path = tokens[span.start].text
            return self.state.tables.bind_file(path).with_alias(PurePath(path).stem)
        try:
            identifiers, stop = tokens.parse_qualified_name(span.start, "a table")
        except SqlError as error:
            raise _convert_to_bind_error(error) from None
        if stop != span.stop:
            message = "Expected a table, a view, a quoted file name or a subquery."
            raise tokens.create_error(span.start, message, BindError)
        name = ".".join(identifiers)
        if relation := self.find_table(name):
            return relation.with_alias(identifiers[-1])
        known_names = [
            *(view.definition.name for view in self.scope.values()),
            *self.state.tables.table_names,
        ]
        advice = suggest_name(name, known_names) or f" Bind it with inputs= or --input {name}=PATH."
        raise tokens.create_error(span.start, f"There is no table {name}.{advice}", BindError)

    def _bind_window_input(self, span: TokenSpan) -> Relation:
        """Bind the table reference at `span`, the input of a window call such as `TUMBLE`.

        It is bound with `is_window_input` set, so a table in it may become a stream. A subquery is first
        checked for syntax errors.
        """
        if self.tokens.get_word(span.start) == "(":
            check_syntax(self.tokens, span)  # The check of the statement skipped its window calls.
        return replace(self, is_window_input=True).bind_table_reference(span)

    def _strip_parentheses(self, span: TokenSpan) -> TokenSpan:
        """Return `span` without any of the pairs of parentheses that enclose all of it."""
        while self.tokens.is_parenthesized(span):
            span = span.interior
        return span


def _extend_scope(scope: _ViewScope, definitions: Iterable[NamedQuery]) -> _ViewScope:
    """Return a copy of `scope` plus `definitions`. Each body sees only the definitions before it."""
    for definition in definitions:
        scope = {**scope, definition.name.lower(): _ViewBinding(definition, scope)}
    return scope


def _convert_to_bind_error(error: SqlError) -> BindError:
    """Return a `BindError` with the message and offset of `error`, so that it triggers the fallback."""
    bind_error = BindError(*error.args)
    bind_error.offset = error.offset
    return bind_error


def _defer_ordering(relation: Relation) -> Relation:
    """Return the subquery `relation` with its order in `sort_keys` only, if it is a changelog.

    A changelog has no row order, so an incremental `Sort` without a limit is removed, and a passthrough node
    that may be sorted gets a row number column as its sort key. Any other `relation` is returned unchanged.
    """
    match relation.node:
        case Sort(limit=None, offset=0) as sort if sort.is_incremental:
            return replace(relation, node=sort.input)
        case PassthroughQuery(row_number_column=None) as node if node.is_incremental and node.may_be_sorted:
            row_number = Column("position", BIGINT)
            numbered_node = replace(node, row_number_column=row_number)
            return replace(relation, node=numbered_node, sort_keys=((row_number, "ASC"),))
    return relation
