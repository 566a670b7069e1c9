"""The fallback for a query level that has no native plan: a node in which DuckDB runs the user's text."""

import contextlib
import functools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import duckdb

from fedopt.common.duckdb_connection import (
    ERRORS,
    Connection,
    SessionContext,
    get_error_message,
    open_cursor,
    quote_name,
)
from fedopt.errors import SqlError, UnsupportedError
from fedopt.plan.expressions import Column
from fedopt.plan.nodes import LogicalPlan, Node, PassthroughInput, PassthroughQuery, Scan
from fedopt.plan.nodes.passthrough import needs_statistics
from fedopt.plan.passthrough.duckdb_plan import DuckDBPlan
from fedopt.plan.result_types import ResultColumn, describe_query
from fedopt.sql.errors import BindError
from fedopt.sql.functions import ORDER_SENSITIVE_AGGREGATES, has_volatile_call
from fedopt.sql.input_binder import InputBinder
from fedopt.sql.passthrough_inputs import VIEW_PREFIX, PassthroughInputs, find_counted_stars
from fedopt.sql.pivots import create_pivot_error, has_dynamic_pivot, list_pivot_values
from fedopt.sql.relation import ColumnBinding, Relation
from fedopt.sql.stars import exclude_hidden_columns
from fedopt.sql.syntax import has_subquery
from fedopt.sql.tokens import SET_OPERATORS, TextEdits, TokenSpan, TokenStream

_GROUP_BY_TERMINATORS = (")", "HAVING", "WINDOW", "QUALIFY", "ORDER BY", *SET_OPERATORS)
_MISSING_TABLE = re.compile(r"Table with name (.+) does not exist")
_NAME_IN_ERROR = re.compile(r'"(\w+)"|with name (\w+)')
_GENERATED_NAME = re.compile(rf"\b{VIEW_PREFIX}\d")


class _DescribedQuery(NamedTuple):
    """A query as DuckDB has bound it."""

    sql: str
    views: tuple[PassthroughInput, ...]
    inputs: tuple[Node, ...]
    results: Sequence[ResultColumn]
    duckdb_plan: DuckDBPlan

    @property
    def result_names(self) -> list[str]:
        """The names that DuckDB gives to the result columns of the rewritten query."""
        return [result.name for result in self.results]

    def build_node(
        self, names: Sequence[str], fallback_reason: str, context: SessionContext
    ) -> PassthroughQuery:
        """Return the node that runs this query in DuckDB, with `names` for its result columns.

        `fallback_reason` says in EXPLAIN why the query has no native plan. `context` has the macros and UDFs,
        which may make the node volatile.
        """
        columns = tuple(Column(name, result.type) for name, result in zip(names, self.results, strict=True))
        is_volatile = has_volatile_call(self.sql, context)
        return PassthroughQuery(
            self.inputs, self.sql, self.views, columns, self.duckdb_plan, fallback_reason, is_volatile
        )


class PassthroughBinder:
    """Binds the query at `span` as a passthrough node, whose inputs `input_binder` binds natively."""

    def __init__(
        self, tokens: TokenStream, context: SessionContext, span: TokenSpan, input_binder: InputBinder
    ) -> None:
        self._tokens = tokens
        self._context = context
        self._span = span
        self._input_binder = input_binder
        self._table_cache: dict[TokenSpan, Relation] = {}

    def bind(self, fallback_reason: str) -> Relation:
        """Return the query as a `PassthroughQuery` relation, for which EXPLAIN shows `fallback_reason`.

        Raise `BindError` if DuckDB rejects the query, and `UnsupportedError` for a `PIVOT` or a
        `bitstring_agg` that needs data that is unavailable while planning.
        """
        reads_statistics = needs_statistics(self._tokens.to_sql(self._span))
        try:
            try:
                description = self._describe(keep_names=reads_statistics or self._has_subquery_in_group_by())
            except ERRORS:  # A table may have been missed, or an edit may have changed the meaning.
                description = self._describe(keep_names=True)
            names = description.result_names
            if any(map(_GENERATED_NAME.search, names)):
                names = self._describe(keep_names=True).result_names
        except ERRORS as error:
            raise self._locate_error(get_error_message(error)) from error
        if reads_statistics and not all(isinstance(node, Scan) for node in description.inputs):
            message = "Over a view or CTE, give bitstring_agg its bounds: bitstring_agg(value, min, max)."
            raise self._tokens.create_error(self._span.start, message, UnsupportedError)
        if any(find_counted_stars(self._tokens, self._span)):
            with contextlib.suppress(*ERRORS):  # The star may be that of a subquery, which has no view.
                with_markers = self._describe(keep_names=True, add_row_markers=True)
                types = [result.type for result in description.results]
                if [result.type for result in with_markers.results] == types:
                    description = with_markers
        node = description.build_node(names, fallback_reason, self._context)
        # The maximum is empty only if no column loses a property.
        lost_property = max(result.lost_property for result in description.results)
        return Relation(
            node,
            tuple(ColumnBinding(column.name, column) for column in node.results),
            lost_property=lost_property,
        )

    def _describe(self, *, keep_names: bool, add_row_markers: bool = False) -> _DescribedQuery:
        """Rewrite the query to read a view for each input, and bind it in DuckDB, whose errors propagate.

        The rewrite also excludes hidden columns from stars, and lists the values of a dynamic `PIVOT`, which
        reads its input. With `keep_names`, all references to a table share one view of the table's name,
        instead of each having a numbered view. With `add_row_markers`, `count(t.*)` counts a constant column,
        so that it includes rows of only NULLs.
        """
        tokens = self._tokens
        span = self._span
        inputs = PassthroughInputs(tokens, span, self._input_binder, self._table_cache, keep_names=keep_names)
        if add_row_markers:
            inputs.add_row_markers()
        find_error = functools.partial(self._find_error, inputs)
        inputs.add_edits(exclude_hidden_columns(tokens, span, inputs.views, find_error))
        sql = tokens.to_sql(span, inputs.edits)
        if not inputs.words.isdisjoint(("pivot", "pivot_wider")) and has_dynamic_pivot(sql):
            fetch_values = functools.partial(self._fetch_pivot_values, inputs)
            sql = tokens.to_sql(
                span, inputs.edits | list_pivot_values(tokens, span, inputs.edits, fetch_values)
            )
            if has_dynamic_pivot(sql):
                raise create_pivot_error(tokens, span, "from a subquery that cannot be read in advance")
        return self._describe_sql(sql, inputs)

    def _describe_sql(self, sql: str, inputs: PassthroughInputs) -> _DescribedQuery:
        """Bind `sql` in DuckDB, over an empty table for each view of `inputs` that it may read.

        If DuckDB misses a table, try to add it to `inputs` and bind again. Other DuckDB errors propagate.
        """
        views: dict[str, PassthroughInput] = {}
        with open_cursor(self._context) as connection:
            while True:
                for name, relation in inputs.views.items():
                    if name not in views and (not name.startswith(VIEW_PREFIX) or _contains_name(sql, name)):
                        views[name] = _build_view(name, relation, inputs.words)
                        _create_empty_table(connection, views[name])
                has_collation = any(
                    column.type.collation for view in views.values() for _, column in view.columns
                )
                try:
                    results = describe_query(connection, sql, reads_collations=has_collation)
                    break
                except duckdb.CatalogException as error:
                    missing_table = _MISSING_TABLE.search(str(error))
                    if not (missing_table and inputs.add_missing_table(missing_table[1])):
                        raise
            duckdb_plan = DuckDBPlan.from_sql(sql, connection, self._context.time_zone, views)
        nodes = tuple(inputs.views[name].node for name in views)
        return _DescribedQuery(sql, tuple(views.values()), nodes, results, duckdb_plan)

    def _find_error(self, inputs: PassthroughInputs, views: Mapping[str, Relation], edits: TextEdits) -> str:
        """Return DuckDB's error for a trial rewrite of the query, or "" if it binds.

        The trial applies `edits` on top of the existing rewrite in `inputs`, which wins for the same span. It
        is bound over an empty table for each of `views`, which stand in for `inputs.views`.
        """
        with open_cursor(self._context) as connection:
            for name, relation in views.items():
                _create_empty_table(connection, _build_view(name, relation, inputs.words))
            try:
                # A star within a subquery that has its own view is dropped with that subquery's text.
                connection.sql(f"DESCRIBE {self._tokens.to_sql(self._span, {**edits, **inputs.edits})}")
            except duckdb.Error as error:
                return get_error_message(error)
        return ""

    def _fetch_pivot_values(self, inputs: PassthroughInputs, sql: str) -> list[str] | None:
        """Run `sql`, a query of one text column over `inputs`, now, and return its non-NULL values.

        Return None if `sql` has a dynamic `PIVOT` itself, or its inputs cannot be read while planning.
        """
        if has_dynamic_pivot(sql):
            return None
        node = self._describe_sql(sql, inputs).build_node(["value"], "", self._context)
        values = self._input_binder.prefetch_column(
            LogicalPlan(node, (("value", node.results[0]),), self._context)
        )
        return None if values is None else list(values.drop_null().to_pylist())

    def _has_subquery_in_group_by(self) -> bool:
        """Return whether a grouping key has a subquery, whose tables must keep their names.

        DuckDB matches such a key to the select list by its text.
        """
        tokens = self._tokens
        for index in self._span.indexes:
            if tokens.get_word(index) == "GROUP BY":
                stop = tokens.find_word(TokenSpan(index + 1, self._span.stop), _GROUP_BY_TERMINATORS)
                if has_subquery(tokens, TokenSpan(index + 1, stop)):
                    return True
        return False

    def _locate_error(self, message: str) -> SqlError:
        """Return a `BindError` with DuckDB's `message`, at the first name that it cites or at the query."""
        if cited_name := _NAME_IN_ERROR.search(message):
            word = (cited_name[1] or cited_name[2]).upper()
            for index in self._span.indexes:
                if self._tokens.get_word(index) == word:
                    return self._tokens.create_error(index, message, BindError)
        return self._tokens.create_error(self._span.start, message, BindError)


def _contains_name(sql: str, name: str) -> bool:
    """Return whether `name` occurs in `sql` as a whole word, ignoring case."""
    return re.search(rf"\b{re.escape(name)}\b", sql, re.IGNORECASE) is not None


def _build_view(name: str, relation: Relation, words: set[str]) -> PassthroughInput:
    """Return the view `name` of `relation`, for a query whose lower-case tokens are `words`.

    The view has a hidden column only if `words` names it. It has a row order only if `relation` is sorted or
    `words` has an order-sensitive aggregate.
    """
    bindings = relation.with_alias(name).list_exposed_bindings(words)
    row_order = relation.row_order if words & ORDER_SENSITIVE_AGGREGATES or relation.sort_keys else ()
    return PassthroughInput(
        name,
        tuple((binding.name, binding.column) for binding in bindings),
        tuple(column for column, _ in row_order),
        tuple(direction for _, direction in relation.sort_keys),
    )


def _create_empty_table(connection: Connection, view: PassthroughInput) -> None:
    """Create an empty temporary table on `connection` with the name and the columns of `view`."""
    select_list = ", ".join(
        f"{column.type.build_cast_sql('NULL')} AS {quote_name(name)}" for name, column in view.columns
    )
    connection.execute(f"CREATE TEMP TABLE {quote_name(view.name)} AS SELECT {select_list} LIMIT 0")
