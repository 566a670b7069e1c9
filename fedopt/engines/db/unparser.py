"""Translates plan nodes back into SQL, as a chain of common table expressions (CTEs)."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence

from fedopt.common.duckdb_connection import quote_name, quote_text
from fedopt.common.stored_schema import get_stored_tag
from fedopt.plan.expressions import (
    WEIGHT_COLUMN,
    Column,
    Expression,
    collect_columns,
    fill_syntax,
    make_infix,
    to_sql,
)
from fedopt.plan.fallibility import can_fail
from fedopt.plan.nodes import (
    Aggregate,
    AsOfJoin,
    DecodeChangelog,
    Filter,
    Gather,
    Join,
    JoinType,
    Limit,
    Node,
    Over,
    PassthroughQuery,
    Project,
    Rename,
    SessionWindow,
    Sort,
    Union,
    Upsert,
    WindowFunctionCall,
    collect_scans,
)
from fedopt.plan.nodes.changelog import MAX_WEIGHT
from fedopt.plan.types import INTERVAL

_MAX_NAME_STEM_LENGTH = 24


class Unparser:
    """Builds SQL statements one CTE at a time.

    Each column has one generated name throughout, so no reference needs its table, and no user's identifier
    needs quoting. A `source` is the name of a view or a CTE. Each `add_*` method returns the source that has
    its result.
    """

    def __init__(self) -> None:
        self._column_names: dict[Column, str] = {}
        self._ctes: list[str] = []

    def get_column_name(self, column: Column) -> str:
        """Return the SQL name of `column`, which is generated on first use."""
        if column not in self._column_names:
            stem = "_".join(re.findall(r"[A-Za-z][A-Za-z0-9]*", column.name))[:_MAX_NAME_STEM_LENGTH]
            self._column_names[column] = f"{stem}_{len(self._column_names) + 1}"
        return self._column_names[column]

    def get_column_names(self, columns: Iterable[Column]) -> dict[Column, str]:
        return {column: self.get_column_name(column) for column in columns}

    def format_expression(self, expression: Expression) -> str:
        return to_sql(expression, self.get_column_name)

    def format_select_list(self, columns: Iterable[Column], values: Mapping[Column, str] = {}) -> str:
        """Return a select list of `columns`. Those in `values` are computed by the SQL given there.

        Without `columns`, the list has one NULL placeholder, since SQL allows no empty select list.
        """
        select_list = [
            f"{values[column]} AS {self.get_column_name(column)}"
            if column in values
            else self.get_column_name(column)
            for column in columns
        ]
        return ", ".join(select_list) or "NULL::BOOLEAN AS _"

    def add_cte(self, label: str, query: str) -> str:
        """Add `query` as a CTE, and return its generated name, `_<label>_<number>`."""
        name = f"_{label}_{len(self._ctes) + 1}"
        self._ctes.append(f"{name} AS ({query})")
        return name

    def add_input(self, view: str, columns: Iterable[Column]) -> str:
        """Return a source with `columns` of the Arrow `view`, in their DuckDB types.

        Adds a CTE if Arrow cannot represent one of those types, and otherwise returns `view` itself.
        """
        values = {column: column.type.build_import_sql(self.get_column_name(column)) for column in columns}
        conversions = {column: sql for column, sql in values.items() if sql != self.get_column_name(column)}
        if not conversions:
            return view
        return self.add_cte("typed", f"SELECT {self.format_select_list(values, conversions)} FROM {view}")

    def add_rename(self, source: str, column_mapping: Mapping[Column, Column]) -> str:
        """Return a source with each key of `column_mapping`, selected from the column of `source` it maps to.

        Adds a CTE if any column is renamed, and otherwise returns `source` itself.
        """
        values = {new: self.get_column_name(old) for new, old in column_mapping.items() if new is not old}
        if not values:
            return source
        return self.add_cte(
            "rename", f"SELECT {self.format_select_list(column_mapping, values)} FROM {source}"
        )

    def add_node(
        self,
        node: Node,
        inputs: Sequence[str],
        columns: Sequence[Column],
        extra_join_conditions: Sequence[str] = (),
    ) -> str:
        """Add the CTEs that compute `columns` of `node`, and return the source name of the result.

        `inputs` has the source name of each input of `node`. `extra_join_conditions` is SQL to add to the
        `ON` clause of a `Join`. Raises `TypeError` for a type of node that has no SQL.
        """
        if isinstance(node, Rename):
            return self.add_rename(inputs[0], node.column_mapping)
        if isinstance(node, SessionWindow):
            return self._add_session(node, inputs[0], columns)
        query = self._format_query(node, inputs, columns, extra_join_conditions)
        return self.add_cte(get_stored_tag(node).lower(), query)

    def finish(self, source: str, columns: Sequence[Column], order_column: Column | None = None) -> str:
        """Return the statement that selects `columns` from `source`, in types that Arrow can represent.

        The rows are sorted by `order_column`, if given. Clears the CTEs for the next statement, which keeps
        the same column names.
        """
        values = {column: column.type.build_export_sql(self.get_column_name(column)) for column in columns}
        conversions = {column: sql for column, sql in values.items() if sql != self.get_column_name(column)}
        with_clause = f"WITH {',\n'.join(self._ctes)}\n" if self._ctes else ""
        order_by = f" ORDER BY {self.get_column_name(order_column)}" if order_column else ""
        self._ctes = []
        return f"{with_clause}SELECT {self.format_select_list(columns, conversions)} FROM {source}{order_by}"

    def _format_query(
        self, node: Node, inputs: Sequence[str], columns: Sequence[Column], join_conditions: Sequence[str]
    ) -> str:
        """Return the `SELECT` that computes `columns` of `node` from the source names `inputs`.

        `join_conditions` is additional SQL for the `ON` clause of a `Join`. Raises `TypeError` for a type of
        node that has no SQL.
        """
        computed = node.computed if isinstance(node, Project | Aggregate) else {}
        values = {column: self.format_expression(value) for column, value in computed.items()}
        select = f"SELECT {self.format_select_list(columns, values)}"
        match node:
            case Project():
                return f"{select} FROM {inputs[0]}"
            case Filter():
                return f"{select} FROM {inputs[0]} WHERE {self._format_conjunction(node.conditions)}"
            case Aggregate():
                return (
                    f"{select} FROM {inputs[0]}"
                    f" GROUP BY {', '.join(map(self.get_column_name, node.keys)) or '()'}"
                )
            case Join():
                return f"{select} FROM {self._format_join(node, inputs, join_conditions)}"
            case AsOfJoin():
                return f"{select} FROM {self._format_asof_join(node, inputs)}"
            case Over():
                return self._format_over(node, inputs[0], columns)
            case Union():
                return self._format_union(node, inputs, columns)
            case Gather():
                return " UNION ALL ".join(f"{select} FROM {source}" for source in inputs)
            case Sort():
                order_by = self._format_window((), node.keys)
                return f"{select} FROM {inputs[0]} {order_by}{_format_limit(node.limit, node.offset)}"
            case Limit():
                return f"{select} FROM {inputs[0]}{_format_limit(node.count, node.offset)}"
            case Upsert():
                window = self._format_window(node.keys, [(node.offset_column, "DESC")])
                is_current = (
                    f"row_number() OVER ({window}) = 1"
                    f" AND {self.get_column_name(node.is_deleted)} IS NOT TRUE"
                )
                return f"{select} FROM {inputs[0]} QUALIFY {is_current}"
            case DecodeChangelog():
                return self._format_changelog(node, inputs[0], columns)
            case PassthroughQuery() if WEIGHT_COLUMN in columns:
                return self._format_weighted_passthrough(node, inputs, columns)
            case PassthroughQuery():
                return f"{select} FROM {self._format_passthrough(node, inputs)}"
        raise TypeError(f"There is no SQL for a node of type {type(node).__name__}.")

    def _format_window(self, keys: Iterable[Column], order: Iterable[tuple[Column, str]] = ()) -> str:
        """Return `PARTITION BY <keys> ORDER BY <order>`, without a clause whose list is empty.

        `order` pairs each column with the SQL of its sort direction.
        """
        clauses = []
        if partition_list := ", ".join(map(self.get_column_name, keys)):
            clauses.append(f"PARTITION BY {partition_list}")
        if order_list := ", ".join(
            f"{self.get_column_name(column)} {direction}" for column, direction in order
        ):
            clauses.append(f"ORDER BY {order_list}")
        return " ".join(clauses)

    def _format_conjunction(self, conditions: Sequence[Expression]) -> str:
        """Join `conditions` with AND. DuckDB reorders them, so one that can fail is guarded by a CASE."""
        operands: list[str] = []
        for condition in conditions:
            sql = self.format_expression(condition)
            if operands and can_fail(condition):
                operands = [f"CASE WHEN {' AND '.join(operands)} THEN {sql} END"]
            else:
                operands.append(sql)
        return " AND ".join(operands) or "true"

    def _format_join(self, node: Join, inputs: Sequence[str], extra_conditions: Sequence[str]) -> str:
        """Return `<left> <type> JOIN <right> ON ...` over `inputs`, with the SQL `extra_conditions` added."""
        equalities = [self.format_expression(make_infix("=", left, right)) for left, right in node.keys]
        operands = [*extra_conditions, *equalities, self._format_conjunction(node.conditions)]
        condition = " AND ".join(operands).removesuffix(" AND true")
        is_non_equi = node.join_type is not JoinType.INNER and not node.keys
        if is_non_equi and any(column.type == INTERVAL for column in node.referenced_columns):
            # DuckDB's semi join on an inequality fails for intervals.
            condition = f"coalesce({condition}, false)"
        return f"{inputs[0]} {node.join_type.upper()} JOIN {inputs[1]} ON {condition}"

    def _format_asof_join(self, node: AsOfJoin, inputs: Sequence[str]) -> str:
        """Return `<left> ASOF <type> JOIN <right> ON ...` over `inputs`.

        If `node` has tie breakers, also adds a CTE that keeps one right row for each key and time.
        """
        left_source, right_source = inputs
        if node.tie_breakers:  # Of the right rows with equal keys and time, only the latest can match.
            right_columns = node.inputs[1].column_set
            times = [column for column in collect_columns(*node.conditions) if column in right_columns]
            keys = [key for _, key in node.keys]
            window = self._format_window([*keys, *times], [(column, "DESC") for column in node.tie_breakers])
            right_source = self.add_cte(
                "latest", f"SELECT * FROM {right_source} QUALIFY row_number() OVER ({window}) = 1"
            )
        equalities = [make_infix("=", left, right) for left, right in node.keys]
        condition = " AND ".join(map(self.format_expression, [*equalities, *node.conditions]))
        return f"{left_source} ASOF {node.join_type.upper()} JOIN {right_source} ON {condition}"

    def _format_over(self, node: Over, source: str, columns: Sequence[Column]) -> str:
        """Return the `SELECT` of `columns` from `source` that computes the window functions of `node`.

        Only an incremental `node` has its rank limit applied, by `QUALIFY`.
        """
        values = {column: self._format_window_call(node, call) for column, call in node.computed.items()}
        query = f"SELECT {self.format_select_list(columns, values)} FROM {source}"
        if node.is_incremental and node.rank_limit is not None:
            # Without this, every row that moves down the ranking would be a change.
            rank, *_ = values.values()
            query += f" QUALIFY {rank} <= {node.rank_limit}"
        return query

    def _format_window_call(self, node: Over, call: WindowFunctionCall) -> str:
        """Return `<function> OVER (...)` for `call`, with the keys and the order of `node`.

        Unless `call.has_peers`, ties are broken by `node.total_order`.
        """
        function = fill_syntax(call.syntax, list(map(self.format_expression, call.arguments)))
        window = self._format_window(node.keys, node.order if call.has_peers else node.total_order)
        return f"{function} OVER ({f'{window} {call.frame_sql}'.strip()})"

    def _format_union(self, node: Union, inputs: Sequence[str], columns: Sequence[Column]) -> str:
        """Return the `UNION ALL` of the sources `inputs`, each with its columns renamed to `columns` of
        `node`.
        """
        queries = []
        for index, source in enumerate(inputs):
            values = {new: self.get_column_name(old) for new, old in node.get_input_mapping(index).items()}
            queries.append(f"SELECT {self.format_select_list(columns, values)} FROM {source}")
        return " UNION ALL ".join(queries)

    def _add_session(self, node: SessionWindow, source: str, columns: Sequence[Column]) -> str:
        """Add the CTEs that compute `columns` of `node` from `source`, and return the name of the last.

        A session starts at a row more than `node.gap` after its key's previous row. Rows with a NULL time are
        dropped.
        """
        start, end, last_instant = node.bounds
        time = start.type.build_cast_sql(self.get_column_name(node.time))
        gap = f"to_microseconds({node.gap})"
        window = self._format_window(node.keys, [(node.time, "ASC")])
        opening_time = f"CASE WHEN {time} <= lag({time}) OVER ({window}) + {gap} THEN NULL ELSE {time} END"
        source = self.add_cte(
            "opens", f"SELECT *, {opening_time} AS _opens FROM {source} WHERE {time} IS NOT NULL"
        )
        source = self.add_cte(
            "starts", f"SELECT *, max(_opens) OVER ({window}) AS {self.get_column_name(start)} FROM {source}"
        )
        session_keys = [*node.keys, start]
        if node.computed is None:
            max_time = f"max({time}) OVER ({self._format_window(session_keys)})"
            values = {}
            group_by = ""
        else:
            max_time = f"max({time})"
            values = {column: self.format_expression(value) for column, value in node.computed.items()}
            group_by = f" GROUP BY {self.format_select_list(session_keys)}"
        values[end] = f"{max_time} + {gap}"
        values[last_instant] = f"{max_time} + to_microseconds({node.gap - 1})"
        return self.add_cte(
            "session", f"SELECT {self.format_select_list(columns, values)} FROM {source}{group_by}"
        )

    def _format_passthrough(self, node: PassthroughQuery, inputs: Sequence[str]) -> str:
        """Return the user's SQL as a subquery, in which each input has the names that the user wrote."""
        ctes = []
        for view, source in zip(node.views, inputs, strict=True):
            values = {}
            for name, column in view.columns:
                is_read = node.duckdb_plan.reads_column(view.name, name)
                values[name] = self.get_column_name(column) if is_read else column.type.build_cast_sql("NULL")
            select_list = ", ".join(f"{value} AS {quote_name(name)}" for name, value in values.items())
            directions = itertools.chain(view.directions, itertools.repeat("ASC"))
            order_by = self._format_window((), zip(view.order, directions, strict=False))
            view_query = f"SELECT {select_list} FROM {source} {order_by}".strip()
            ctes.append(f"{quote_name(view.name)} AS ({view_query})")
        query = f"WITH {', '.join(ctes)} FROM ({node.sql})" if ctes else node.sql
        if node.row_number_column:
            query = f"SELECT *, row_number() OVER () FROM ({query})"
        return f"({query}) AS _({self.format_select_list(node.columns)})"

    def _format_weighted_passthrough(
        self, node: PassthroughQuery, inputs: Sequence[str], columns: Sequence[Column]
    ) -> str:
        """Return the `UNION ALL` of the user's SQL over the retractions and over the insertions of `inputs`.

        Each branch adds its weight as a constant, since the user's SQL cannot carry `WEIGHT_COLUMN`.
        """
        queries = []
        for weight in (-1, 1):
            select_list = self.format_select_list(columns, {WEIGHT_COLUMN: f"{weight}::BIGINT"})
            sources = [
                f"(FROM {source} WHERE {self.get_column_name(WEIGHT_COLUMN)} = {weight})"
                if child.emits_retractions
                else source
                for child, source in zip(node.inputs, inputs, strict=True)
            ]
            queries.append(f"SELECT {select_list} FROM {self._format_passthrough(node, sources)}")
        return " UNION ALL ".join(queries)

    def _format_changelog(self, node: DecodeChangelog, source: str, columns: Sequence[Column]) -> str:
        """Return a query that repeats each distinct row of `source` as often as the sum of its weights.

        Rows are equal only if their bytes are, whatever their collation. The query fails on an invalid weight
        or a negative sum.
        """
        weight = self.get_column_name(node.weight)
        table_name = collect_scans(node)[0].source
        weight_error = _format_error(f"{table_name}: {node.INVALID_WEIGHT_MESSAGE}")
        retraction_error = _format_error(f"{table_name}: it retracts a row that it has not added.")
        is_valid = f"{weight} BETWEEN {-MAX_WEIGHT} AND {MAX_WEIGHT}"
        count = f"sum(CASE WHEN {is_valid} THEN {weight} ELSE {weight_error} END)"
        keys = [self.get_column_name(column) for column in columns]
        keys += [f"encode({self.get_column_name(column)})" for column in columns if column.type.collation]
        select = f"SELECT {self.format_select_list(columns)}"
        counts = f"{select}, {count}::BIGINT AS _count FROM {source} GROUP BY {', '.join(keys) or '()'}"
        copies = f"unnest(range(CASE WHEN _count < 0 THEN {retraction_error} ELSE _count END))"
        return f"{select} FROM (SELECT *, {copies} FROM ({counts}))"


def _format_limit(count: int | None, offset: int) -> str:
    """Return the suffix ` LIMIT <count> OFFSET <offset>`, without a `count` of None or an `offset` of 0."""
    limit = "" if count is None else f" LIMIT {count}"
    return f"{limit} OFFSET {offset}" if offset else limit


def _format_error(message: str) -> str:
    """Return a SQL expression that raises an error with `message` when it is evaluated."""
    return f"error({quote_text(message)})"
