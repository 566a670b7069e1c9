"""What a script declares about its input tables and its target table, apart from their data."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import pyarrow as pa

from fedopt.plan.types import SqlType
from fedopt.plan.usage import NO_USAGE, ColumnUsage

DELETED_COLUMN = "_deleted"
"""The BOOLEAN column of an upsert stream that is true in a tombstone."""


def is_upsert(options: Mapping[str, str]) -> bool:
    """Return whether the table `options` declare a stream of upserts and tombstones by primary key."""
    connector = options.get("connector", "").lower()
    return connector == "upsert-kafka" or options.get("changelog", "").lower() == "upsert"


@dataclass(frozen=True)
class TableDescriptor:
    """An input table as the script declares and uses it."""

    name: str
    declared_schema: pa.Schema
    """The columns in `CREATE TABLE`, if any."""
    options: Mapping[str, str]
    time_zone: str
    primary_key: tuple[str, ...] = ()
    usage: ColumnUsage = NO_USAGE
    """How the script refers to columns, which decides whether a field that appears later is an error."""
    not_null_columns: tuple[str, ...] = ()
    """The columns in which the source must reject NULL."""


class ResolvedTable(NamedTuple):
    """What the binder needs to know about an opened input table."""

    types: Mapping[str, SqlType]
    """The type of each column, by name."""
    is_unbounded: bool
    """Whether the input never ends."""
    is_continuous: bool
    """Whether results are required before the input ends."""
    is_refreshed: bool = False
    """Whether the table is reloaded periodically."""
    hidden_columns: Collection[str] = ()
    """The columns that `*` does not select."""


class TableProvider(Protocol):
    """The catalog as the binder sees it: the tables and macros that the caller provides to a script."""

    @property
    def names(self) -> Sequence[str]:
        """The names of the tables."""

    @property
    def macros(self) -> Mapping[str, str]:
        """The `CREATE MACRO` statements of the user's database, by lower-case name."""

    def open(self, table: TableDescriptor, /) -> ResolvedTable:
        """Open the source of `table`, and return its schema."""


@dataclass(frozen=True)
class InsertTarget:
    """The target table of an `INSERT INTO`."""

    name: tuple[str, ...]
    """The components of the qualified name."""
    column_names: tuple[str, ...] | None
    """The statement's column list, or None if the query fills all columns of the table."""
    types: Mapping[str, SqlType]
    """The column types with which the table is created if it does not exist."""
    primary_key: tuple[str, ...]
    ignores_conflicts: bool
    """Whether the statement is `INSERT OR IGNORE`, which keeps the existing row of a primary key."""
    options: Mapping[str, str]
    """The `WITH` options. If there are any, the target is a sink and not a table of the database."""
    not_null_columns: tuple[str, ...] = ()
    has_declared_columns: bool = False
    """Whether `types` comes from `CREATE TABLE`, and not from the query."""
