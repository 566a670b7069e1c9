"""Translates a time-ordered stage into two statements: one for its results, and one for rows to retain."""

from collections.abc import Sequence
from dataclasses import replace

from fedopt.engines.db.fragment_sql import InputView, find_order_column
from fedopt.engines.db.unparser import Unparser
from fedopt.engines.db.window_sql import format_epoch_micros
from fedopt.plan.expressions import Column
from fedopt.plan.nodes import AsOfJoin, Join, JoinType, Node, Over, SessionWindow
from fedopt.plan.physical.fragments import Fragment
from fedopt.plan.types import BOOLEAN

IS_NEW = Column("is_new", BOOLEAN)
"""An input column that distinguishes the rows of this call from those retained from earlier calls."""

_MAX_RETAINED_ROWS_PER_KEY = 100_000
_UNTIL_PARAMETER = "\0"


def keeps_all_rows(node: Node) -> bool:
    """Return whether the time-ordered MIG for `node` retains every input row between calls.

    This holds for an `Over` whose rank limit or count of preceding rows exceeds `_MAX_RETAINED_ROWS_PER_KEY`,
    or that is unbounded and has no rank limit.
    """
    if not isinstance(node, Over):
        return False
    if node.rank_limit is not None:
        return node.rank_limit > _MAX_RETAINED_ROWS_PER_KEY
    return node.is_unbounded or node.get_max_preceding(is_row_based=True) > _MAX_RETAINED_ROWS_PER_KEY


class TimeOrderedSql:
    """The statements of a fragment with time-ordered state, which always consists of one stage.

    Only the last input has rows that outlast a call. Those of an interval join stay in its window buffer, so
    it has no retention statement.
    """

    def __init__(self, fragment: Fragment) -> None:
        self._stage = fragment.root
        self._unparser = Unparser()
        node = self._stage.node
        self.columns = self._stage.columns
        self.stream_views = [
            InputView(
                f"_input_{number}", edge, self._unparser.get_column_names([*edge.column_mapping, IS_NEW])
            )
            for number, edge in enumerate(self._stage.edges, 1)
        ]
        self.keeps_all_rows = keeps_all_rows(node)
        self.emits_without_new_rows = isinstance(node, SessionWindow)
        self._time_shift = self._stage.map_time_ordered_inputs()[-1].shift
        self._result_sql = self._unparser.finish(
            self._add_results(), self.columns, find_order_column(fragment)
        )
        self._swapped_join_sql = None
        if isinstance(node, Join) and node.join_type is JoinType.INNER:
            swapped_join = self._unparser.add_node(node, self._add_inputs()[::-1], self.columns)
            self._swapped_join_sql = self._unparser.finish(swapped_join, self.columns)
        self._retention_sql = None
        retained_rows = None if self.keeps_all_rows else self._add_retained_rows()
        if retained_rows:
            self._retention_sql = self._unparser.finish(
                retained_rows, list(self._stage.edges[-1].column_mapping)
            )

    def __str__(self) -> str:
        sql = self._result_sql
        if self._retention_sql:
            sql += f";\n-- and keeps for the next call:\n{self._retention_sql}"
        return sql.replace(_UNTIL_PARAMETER, "$until")

    def render_results(self, until: int, *, is_left_smaller: bool) -> str:
        """Return the statement for the results whose emit time is at most `until`.

        If `is_left_smaller`, the inputs of an inner join are swapped: DuckDB hashes the right input, and
        cannot see which has fewer rows.
        """
        if self._swapped_join_sql and is_left_smaller:
            return self._swapped_join_sql
        return self._result_sql.replace(_UNTIL_PARAMETER, str(until))

    def render_retention(self, until: int) -> str | None:
        """Return the statement that selects the rows to retain for the results after the emit time `until`.

        Return None if the stage keeps all rows or is an interval join.
        """
        return self._retention_sql and self._retention_sql.replace(_UNTIL_PARAMETER, str(until))

    def _add_inputs(self) -> list[str]:
        """Add each of `stream_views` to the current statement, and return their source names by port."""
        return [self._unparser.add_input(view.name, view.column_names) for view in self.stream_views]

    def _add_results(self) -> str:
        """Add the CTEs that compute the output of one call, and return the name of the last.

        An `Over` outputs only the new rows, and a `SessionWindow` only the closed sessions.
        """
        unparser = self._unparser
        node = self._stage.node
        if isinstance(node, Over):
            source = unparser.add_node(node, self._add_inputs(), [*self.columns, IS_NEW])
            return unparser.add_cte("new", f"FROM {source} WHERE {unparser.get_column_name(IS_NEW)}")
        if isinstance(node, SessionWindow):
            columns = list(dict.fromkeys([*self.columns, node.bounds.end]))
            source = unparser.add_node(node, self._add_inputs(), columns)
            return unparser.add_cte("closed", f"FROM {source} WHERE {self._format_is_past(node.bounds.end)}")
        return unparser.add_node(node, self._add_inputs(), self.columns)

    def _add_retained_rows(self) -> str | None:
        """Add the CTEs that select the rows of the last input that later calls need.

        Return the name of the last.

        These are the rows of open sessions, those that can affect a later frame or rank, or each key's latest
        rows for an `ASOF` join. Return None for an interval join.
        """
        unparser = self._unparser
        source = self._add_inputs()[-1]
        match self._stage.node:
            case SessionWindow() as node:
                columns = [*self._stage.edges[0].column_mapping, node.bounds.end]
                sessions = unparser.add_node(replace(node, computed=None), [source], columns)
                is_closed = self._format_is_past(node.bounds.end)
                return unparser.add_cte("open", f"FROM {sessions} WHERE NOT {is_closed}")
            case Over(time=Column() as time, rank_limit=int(rank_limit)) as node:
                return self._add_extreme_rows(source, node.keys, time, max(rank_limit, 1), is_latest=False)
            case Over(time=Column() as time) as node:
                is_recent = f"NOT {self._format_is_past(time, node.get_max_preceding(is_row_based=False))}"
                if row_count := node.get_max_preceding(is_row_based=True):
                    return self._add_extreme_rows(source, node.keys, time, row_count, or_condition=is_recent)
                return unparser.add_cte("recent", f"FROM {source} WHERE {is_recent}")
            case AsOfJoin() as node if node.time_bounds:
                return self._add_extreme_rows(
                    source, [key for _, key in node.keys], node.time_bounds.right, 1
                )
        return None

    def _add_extreme_rows(
        self,
        source: str,
        keys: Sequence[Column],
        time: Column,
        row_count: int,
        *,
        is_latest: bool = True,
        or_condition: str | None = None,
    ) -> str:
        """Add CTEs that select from `source` the `row_count` latest rows by `time` for each value of `keys`.

        Unless `is_latest`, select the earliest rows instead. Ties are included, as are rows that satisfy the
        SQL `or_condition`. This needs no sort. Return the name of the last CTE.
        """
        unparser = self._unparser
        time_name = unparser.get_column_name(time)
        aliases = [(unparser.get_column_name(key), f"_key{index}") for index, key in enumerate(keys)]
        select_list = [f"{key} AS {alias}" for key, alias in aliases]
        select_list.append(f"{'max' if is_latest else 'min'}({time_name}, {row_count})[-1] AS _edge")
        thresholds = unparser.add_cte("edges", f"SELECT {', '.join(select_list)} FROM {source} GROUP BY ALL")
        same_key = " AND ".join(f"{key} IS NOT DISTINCT FROM {alias}" for key, alias in aliases) or "true"
        condition = f"{time_name} {'>=' if is_latest else '<='} _edge"
        if or_condition:
            condition += f" OR {or_condition}"
        return unparser.add_cte("needed", f"FROM {source} JOIN {thresholds} ON {same_key} WHERE {condition}")

    def _format_is_past(self, time: Column, margin: int = 0) -> str:
        """Return the SQL condition that `time` plus `margin` microseconds is before the call's `until`.

        `time` is first shifted as the last input's `EmitTimeMapping` specifies.
        """
        micros = format_epoch_micros(self._unparser, time)
        return f"({micros} + {self._time_shift + margin} < {_UNTIL_PARAMETER})"
