"""Binds SQL against a fixed schema without any data, for tests of logical plans."""

from fedopt.optimizer.rules.driver import normalize_plan
from fedopt.plan.nodes import LogicalPlan
from fedopt.plan.table_descriptor import ResolvedTable, TableDescriptor
from fedopt.plan.types import BIGINT, DOUBLE, VARCHAR, SqlType
from fedopt.sql import bind_script

TIMESTAMP = SqlType("TIMESTAMP")
COLUMN_TYPES = {
    "events": {"ts": TIMESTAMP, "k": BIGINT, "v": BIGINT},
    "others": {"seen": TIMESTAMP, "id": BIGINT, "w": BIGINT},
    "readings": {"ts": TIMESTAMP, "x": DOUBLE, "note": VARCHAR, "s": SqlType("STRUCT(a BIGINT, b BIGINT)")},
    "changes": {"k": BIGINT, "_diff": BIGINT},
    "names": {"k": BIGINT, "label": VARCHAR},
}
"""The tables. `names` is always bounded."""


class SchemaOnlyTables:
    """Provides the tables of `COLUMN_TYPES` to the binder."""

    def __init__(self, *, is_unbounded: bool) -> None:
        self.names = list(COLUMN_TYPES)
        self.macros: dict[str, str] = {}
        self._is_unbounded = is_unbounded

    def open(self, table: TableDescriptor) -> ResolvedTable:
        is_unbounded = self._is_unbounded and table.name != "names"
        return ResolvedTable(COLUMN_TYPES[table.name], is_unbounded, is_unbounded)


def bind_plan(sql: str, *, is_unbounded: bool = False) -> LogicalPlan:
    """Return the plan of `sql` as the binder emits it."""
    plan, _ = bind_script(sql, SchemaOnlyTables(is_unbounded=is_unbounded))
    return plan


def bind_normalized_plan(sql: str, *, is_unbounded: bool = False) -> LogicalPlan:
    """Return the plan of `sql` after the normalization rules."""
    return normalize_plan(
        bind_plan(sql, is_unbounded=is_unbounded), is_unbounded=is_unbounded, force_changelog=False
    )
