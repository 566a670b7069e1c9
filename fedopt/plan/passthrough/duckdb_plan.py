"""DuckDB's logical plan for a query, with names resolved, macros expanded and subqueries unnested."""

import contextlib
import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import duckdb

from fedopt.common.duckdb_connection import Connection
from fedopt.common.stored_schema import stored_as
from fedopt.plan.passthrough.duckdb_plan_schema import is_recognized

type PlanJson = dict[str, Any]
"""An operator or an expression, as `json_serialize_plan` writes it."""


@stored_as("Outline", root="root", time_zone="time_zone")
@dataclass(frozen=True, eq=False)
class DuckDBPlan:
    """DuckDB's serialized plan for a passthrough query."""

    root: PlanJson | None
    """None if DuckDB cannot serialize the plan, or if any of it is not recognized.

    Such a query is assumed to read all columns and to combine all rows.
    """
    time_zone: str

    @classmethod
    def from_sql(
        cls, sql: str, connection: Connection, time_zone: str, tables: Collection[str]
    ) -> DuckDBPlan:
        """Return the plan of `sql`, which reads the `tables` that exist on `connection`.

        Its `root` is None if the plan cannot be serialized, is not recognized or does not scan all `tables`.
        This turns off the setting `delim_join_as_cte` of `connection`.
        """
        # Once written as CTEs, a correlated subquery cannot be distinguished from one that combines rows.
        with contextlib.suppress(duckdb.CatalogException):
            connection.execute("SET SESSION delim_join_as_cte = false")
        ((document,),) = connection.execute("SELECT json_serialize_plan(?::VARCHAR)", [sql]).fetchall()
        plans = json.loads(document or "{}").get("plans", [])
        if len(plans) != 1 or not is_recognized(plans[0]):
            return cls(None, time_zone)
        scanned_tables = set(map(get_scanned_table, walk_operators(plans[0])))
        return cls(plans[0] if scanned_tables.issuperset(tables) else None, time_zone)

    @property
    def has_sort(self) -> bool:
        """Whether the plan may have an ORDER BY."""
        if self.root is None:
            return True
        return any(operator.get("type") == "LOGICAL_ORDER_BY" for operator in walk_operators(self.root))

    def reads_column(self, table: str, column: str) -> bool:
        """Return whether the plan may read `column` of `table`."""
        return self.root is None or (table, column) in self._scanned_columns

    @cached_property
    def _scanned_columns(self) -> set[tuple[str, str]]:
        """The name of the table and of the column, for each column that the plan reads."""
        columns: set[tuple[str, str]] = set()
        for operator in walk_operators(self.root or {}):
            table = get_scanned_table(operator)
            if table:
                names = operator["names"]
                indexes = get_scanned_indexes(operator)
                columns.update((table, names[index]) for index in indexes if index < len(names))
        return columns


def walk_operators(operator: PlanJson) -> Iterator[PlanJson]:
    """Yield `operator` and its descendants, in pre-order."""
    yield operator
    for child in operator.get("children", ()):
        yield from walk_operators(child)


def get_scanned_table(operator: PlanJson) -> str | None:
    """Return the name of the table that `operator` scans, or None if it is not a table scan."""
    if operator.get("type") != "LOGICAL_GET":
        return None
    return (operator.get("function_data") or {}).get("table")


def get_scanned_indexes(scan: PlanJson) -> list[int]:
    """Return the indexes of the columns that `scan` emits. An index past the last column is the row id."""
    return [entry.get("index", 0) for entry in scan.get("column_indexes", ())]
