"""The user's DuckDB database. A file is opened only briefly each time, so that other processes can use it."""

import contextlib
import os
import re
import threading
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import duckdb
import pyarrow as pa

from fedopt.common.duckdb_connection import ERRORS, Connection, get_error_message, quote_name, quote_text
from fedopt.connectors.duckdb_table.locks import DatabaseLockedError, connect_when_unlocked
from fedopt.connectors.duckdb_table.table_scan import DatabaseSource
from fedopt.connectors.options import SourceOptions
from fedopt.errors import Error, InputError, OptionError


class DatabaseCatalog(NamedTuple):
    """The tables, views and macros that a script can use."""

    tables: Mapping[str, str]
    """The qualified, quoted name of each table or view, by each name that a script may use for it."""
    macros: Mapping[str, str]
    """The `CREATE MACRO` statement of each macro, by lower-case name."""


class Database:
    """The value of the option `database`: a DuckDB file or an open connection."""

    def __init__(self, database: object) -> None:
        self.path: Path | None = None
        self._connection: Connection | None = None
        self._schema_sql = ""
        self._stop_events: list[threading.Event] = []
        if isinstance(database, str | os.PathLike):
            self.label = str(database)
            self.path = Path(database).expanduser().absolute()
        elif isinstance(database, duckdb.DuckDBPyConnection):
            self.label = "the database"
            self._connection = database
            try:  # A cursor would not inherit the connection's `USE`.
                [names] = database.sql("SELECT current_database(), current_schema()").fetchall()
            except ERRORS as error:
                raise InputError(f"Cannot read {self.label}: {get_error_message(error)}") from error
            self._schema_sql = ".".join(map(quote_name, names))
        else:
            raise OptionError(f"database takes a DuckDB file or connection, not {type(database).__name__}.")

    @property
    def is_missing(self) -> bool:
        """Whether the database is a file that does not exist. It is False for a connection."""
        return self.path is not None and not self.path.exists()

    @cached_property
    def catalog(self) -> DatabaseCatalog:
        """The tables, views and macros, read at the first access. It is empty if `is_missing`."""
        if self.is_missing:
            return DatabaseCatalog({}, {})
        with self.connect(InputError, "read") as connection:
            return DatabaseCatalog(_fetch_table_names(connection), _fetch_macros(connection))

    @contextlib.contextmanager
    def register_run(self, stop_event: threading.Event) -> Iterator[None]:
        """Register a run for the block. Lock waits abort once every run's `stop_event` is set."""
        self._stop_events.append(stop_event)
        try:
            yield
        finally:
            self._stop_events.remove(stop_event)

    @contextlib.contextmanager
    def connect(
        self,
        error_type: type[Error],
        action: str,
        time_zone: str = "UTC",
        *,
        is_writable: bool = False,
        has_timeout: bool = True,
    ) -> Iterator[Connection]:
        """Yield a connection whose session has `time_zone`, waiting while the file is locked.

        The wait is unlimited unless `has_timeout`. DuckDB and lock errors, including those of the block, are
        raised as `error_type` with the message "Cannot `action` `label`: …".
        """
        try:
            with self._open_connection(is_writable, has_timeout) as connection:
                connection.execute(
                    f"SET SESSION TimeZone = {quote_text(time_zone)}; SET enable_progress_bar = false"
                )
                if self._schema_sql:
                    connection.execute(f"USE {self._schema_sql}")
                yield connection
        except (*ERRORS, DatabaseLockedError) as error:
            raise error_type(f"Cannot {action} {self.label}: {get_error_message(error)}") from error

    def open_table(
        self, name: str, declared: pa.Schema, source_options: SourceOptions, time_zone: str
    ) -> DatabaseSource | None:
        """Return the source of the table or view `name`, ignoring case, or None if there is none.

        `declared` has the columns that the script declares for it, and `time_zone` is that of its sessions.
        """
        for table_name, table_sql in self.catalog.tables.items():
            if table_name.lower() == name.lower():
                connect = partial(self.connect, InputError, f"read {name} in", time_zone)
                label = f"{name} in {self.label}"
                return DatabaseSource(label, connect, table_sql, declared, source_options, time_zone)
        return None

    def _open_connection(
        self, is_writable: bool, has_timeout: bool
    ) -> contextlib.AbstractContextManager[Connection]:
        """Return a context that connects to `path` once unlocked, or a cursor of the user's connection.

        For a file, `is_writable` requests write access, and `has_timeout` limits the wait for its lock.
        """
        if self.path:
            return connect_when_unlocked(
                self.path, is_writable=is_writable, has_timeout=has_timeout, is_stopping=self._is_stopping
            )
        assert self._connection
        return self._connection.cursor()

    def _is_stopping(self) -> bool:
        """Return whether at least one run is registered and every run's stop event is set."""
        events = self._stop_events.copy()
        return bool(events) and all(event.is_set() for event in events)


def _fetch_table_names(connection: Connection) -> dict[str, str]:
    """Map `schema.name` of each table and view in the current database to its qualified, quoted name.

    Those in the current schema are also keyed by `name` alone.
    """
    relations = connection.sql(
        "SELECT table_catalog, table_schema, table_name, table_schema = current_schema()"
        " FROM information_schema.tables WHERE table_catalog = current_database()"
    ).fetchall()
    tables = {}
    for catalog, schema, name, is_in_current_schema in relations:
        table_sql = ".".join(map(quote_name, (catalog, schema, name)))
        if is_in_current_schema:
            tables[name] = table_sql
        tables[f"{schema}.{name}"] = table_sql
    return tables


def _fetch_macros(connection: Connection) -> dict[str, str]:
    """Return the statement that would create each macro of the current schema, by lower-case name."""
    definitions = connection.sql(
        "SELECT function_name, function_type = 'table_macro', list(macro_definition) FROM duckdb_functions()"
        " WHERE database_name = current_database() AND schema_name = current_schema()"
        " AND macro_definition IS NOT NULL GROUP BY ALL"
    ).fetchall()
    macros = {}
    for name, is_table_macro, bodies in definitions:
        try:  # DuckDB shows the defaults of parameters only in the error for an invalid call.
            connection.sql(f"{'FROM' if is_table_macro else 'SELECT'} {quote_name(name)}(_ := 0)").types  # noqa: B018
        except duckdb.BinderException as error:
            signatures = re.findall(rf"^\t\"?{re.escape(name)}\"?(\(.*\))$", str(error), re.MULTILINE)
            keyword = "AS TABLE" if is_table_macro else "AS"
            overloads = [
                f"{signature} {keyword} {body}" for signature, body in zip(signatures, bodies, strict=False)
            ]
            macros[name.lower()] = f"CREATE MACRO {quote_name(name)}{', '.join(overloads)}"
    return macros
