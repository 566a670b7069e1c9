"""Connections to in-memory DuckDB instances, SQL quoting, and Arrow input.

Operators run in instances that belong to one run (`DatabasePool`). Type checks and other small statements
share one stateless instance per session context (`open_cursor`, `run_query`), because creating an instance
takes longer than planning a query.
"""

import functools
import re
import threading
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import duckdb
import duckdb.func
import pyarrow as pa

from fedopt.common.resources import get_cgroup_memory_limit

type Connection = duckdb.DuckDBPyConnection

ERRORS = (duckdb.Error, UnicodeDecodeError)
"""What a failing statement raises. DuckDB may cut the data that its message quotes within a character."""

MEMORY_FRACTION = 0.4
"""The default `memory_limit`. It applies to operator state and again to DuckDB, which makes 80% in total."""
_DUCKDB_MEMORY_FRACTION = 0.8
"""The fraction of the machine's memory that DuckDB takes as its own default limit."""


@dataclass(frozen=True, eq=False)
class PythonUdf:
    """A user-defined Python function, wrapped to map Arrow arrays to one Arrow array."""

    name: str
    parameters: tuple[str, ...]
    """The SQL type of each parameter."""
    result: str
    """The SQL type of the result."""
    compute: Callable[..., pa.Array]
    is_vectorized: bool
    """Whether the wrapped function takes arrays too, rather than one row per call."""


@dataclass(frozen=True)
class SessionContext:
    """The time zone, macros and UDFs that determine what a script's expressions mean."""

    time_zone: str = "UTC"
    macros: tuple[tuple[str, str], ...] = ()
    """Each macro's name in lower case, with the statement that creates it."""
    functions: tuple[PythonUdf, ...] = ()

    def has_function(self, name: str) -> bool:
        """Return whether `name`, in lower case, is one of these macros or UDFs."""
        is_macro = any(name == macro_name for macro_name, _ in self.macros)
        return is_macro or any(name == function.name for function in self.functions)


DEFAULT_CONTEXT = SessionContext()


class _InstanceKey(NamedTuple):
    """Everything that is global to a DuckDB instance."""

    context: SessionContext
    thread_count: int
    settings: frozenset[tuple[str, str]]


class _IdleInstances:
    """Instances that no run is using. They hold no data, and save a later run the 14 ms of creating one."""

    _CAPACITY = 4

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._instances: dict[_InstanceKey, Connection] = {}

    def acquire(self, key: _InstanceKey) -> Connection:
        """Return a DuckDB instance configured as `key` for the caller's exclusive use, idle or else new."""
        with self._lock:
            instance = self._instances.pop(key, None)
        return instance or _create_instance(key.context, key.thread_count, dict(key.settings))

    def release(self, key: _InstanceKey, instance: Connection) -> None:
        """Keep the DuckDB `instance`, which was acquired with `key`, for reuse by a later run.

        It is closed instead if it has UDFs, is broken or retains data, or another is idle for `key`. Beyond
        `_CAPACITY`, the least recently used instance is closed.
        """
        # An idle instance with UDFs would keep the user's functions alive.
        is_reusable = not key.context.functions and _is_clean(instance)
        with self._lock:
            if key in self._instances or not is_reusable:
                instance.close()
                return
            self._instances[key] = instance
            if len(self._instances) > self._CAPACITY:
                oldest_key = next(iter(self._instances))
                self._instances.pop(oldest_key).close()


_idle_instances = _IdleInstances()


def _is_clean(instance: Connection) -> bool:
    """Return whether `instance`, whose connections are closed, works and retains no data of its last run.

    An unfinished result keeps its connection's temporary tables alive. A query's table functions can fill the
    file cache or enable logging, which would record the statements of later runs.
    """
    sql = "FROM duckdb_memory() WHERE memory_usage_bytes > 0 OR current_setting('enable_logging')::BOOLEAN"
    try:
        return not instance.execute(sql).fetchall()
    except ERRORS:  # A fatal error has invalidated the instance.
        return False


class DatabasePool:
    """The DuckDB instances of one run, which share no memory limit or thread with another run.

    An instance is acquired on first use, for each combination of global settings. The pool is thread-safe.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._instances: dict[_InstanceKey, Connection] = {}
        self._connections: weakref.WeakSet[Connection] = weakref.WeakSet()

    def connect(self, context: SessionContext, thread_count: int, settings: Mapping[str, str]) -> Connection:
        """Open a connection to this pool's instance for `context`, `thread_count` and the global `settings`.

        The caller must close it, and may create only temporary objects and change only session settings.
        """
        key = _InstanceKey(context, thread_count, frozenset(settings.items()))
        with self._lock:
            if key not in self._instances:
                self._instances[key] = _idle_instances.acquire(key)
            connection = _connect(self._instances[key])
            self._connections.add(connection)
            return connection

    def close(self) -> None:
        """Close every connection, and release the instances. No statement may be running."""
        with self._lock:
            for connection in self._connections:
                connection.close()
            for key, instance in self._instances.items():
                _idle_instances.release(key, instance)
            self._instances.clear()


def open_cursor(context: SessionContext = DEFAULT_CONTEXT) -> Connection:
    """Open a connection, which the caller must close, to the shared instance for `context`.

    The caller may create only temporary objects and change only session settings. The instance has no worker
    thread, so statements run on the calling thread and do not wait for each other.
    """
    return _connect(_get_shared_instance(context))


@functools.lru_cache(16)
def _get_shared_instance(context: SessionContext) -> Connection:
    """Return the cached single-threaded instance for `context`, which all runs share."""
    return _create_instance(context, 1, {})


def _create_instance(context: SessionContext, thread_count: int, settings: Mapping[str, str]) -> Connection:
    """Create an in-memory DuckDB instance with the time zone, UDFs and macros of `context`.

    It has `thread_count` threads, applies `settings` by `SET GLOBAL`, and never installs or loads an
    extension automatically.
    """
    instance = duckdb.connect(
        config={
            "threads": thread_count,
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
        }
    )
    settings = {**settings, "TimeZone": context.time_zone, "python_enable_replacements": "false"}
    instance.execute(";".join(f"SET GLOBAL {name} = {quote_text(value)}" for name, value in settings.items()))
    for function in context.functions:
        instance.create_function(
            function.name,
            function.compute,
            [duckdb.sqltype(type_name) for type_name in function.parameters],
            duckdb.sqltype(function.result),
            type=duckdb.func.PythonUDFType.ARROW,
            null_handling=duckdb.func.FunctionNullHandling.SPECIAL,
        )
    for _, statement in context.macros:
        instance.execute(statement)
    return instance


def _connect(instance: Connection) -> Connection:
    """Open a new connection to `instance`, with DuckDB's progress bar disabled."""
    connection = instance.cursor()
    connection.execute("SET enable_progress_bar = false")
    return connection


class ArrowView:
    """Exposes an Arrow table to DuckDB as a stream, so that one registered view serves many tables.

    Registering a table itself is slower, and lets DuckDB push filters into pyarrow's own threads.
    """

    def __init__(self, table: pa.Table) -> None:
        self._table = table

    def set_table(self, table: pa.Table) -> None:
        """Make later scans read `table`, which must have the same schema."""
        self._table = table

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self._table.__arrow_c_stream__(requested_schema)


def run_query(
    sql: str, tables: Mapping[str, pa.Table] = {}, context: SessionContext = DEFAULT_CONTEXT
) -> pa.Table:
    """Run the small statement `sql` in the shared DuckDB instance for `context`, and return its rows.

    Each of `tables` is visible under its name.
    """
    with open_cursor(context) as connection:
        for name, table in tables.items():
            connection.register(name, ArrowView(table))
        return connection.sql(sql).to_arrow_table()


@functools.cache
def get_default_memory_limit() -> int:
    """Return `MEMORY_FRACTION` of the machine's memory, or of a lower cgroup limit, in bytes.

    This is the default of the option `memory_limit`.
    """
    setting = run_query("SELECT parse_formatted_bytes(current_setting('memory_limit'))").column(0)[0].as_py()
    machine_bytes = setting / _DUCKDB_MEMORY_FRACTION
    return int(MEMORY_FRACTION * min(machine_bytes, get_cgroup_memory_limit() or machine_bytes))


@functools.cache
def list_keywords_before_values() -> frozenset[str]:
    """Return the keywords that cannot name a column, and the few others that a value can follow."""
    sql = "SELECT keyword_name FROM duckdb_keywords() WHERE keyword_category IN ('reserved', 'type_function')"
    reserved_keywords = run_query(sql).column(0).to_pylist()
    return frozenset([*reserved_keywords, "between", "by", "interval", "rows", "range", "groups"])


def parse_bytes(size: str) -> int | None:
    """Parse a `size` such as `2GB` or `1024` into bytes. Return None if it is not a size."""
    literal = quote_text(f"{size}B" if size.isdigit() else size)
    byte_count: int | None = run_query(f"SELECT try(parse_formatted_bytes({literal}))").column(0)[0].as_py()
    return byte_count


def quote_name(name: str) -> str:
    """Return `name` as a quoted SQL identifier."""
    return '"' + name.replace('"', '""') + '"'


def quote_text(text: str) -> str:
    """Return `text` as a SQL string literal."""
    return "'" + text.replace("'", "''") + "'"


def get_error_message(error: Exception) -> str:
    """Return DuckDB's message without its category and its excerpt of SQL that the user did not write."""
    message = error.object.decode(errors="replace") if isinstance(error, UnicodeDecodeError) else str(error)
    return re.sub(r"^[\w ]+ Error: ", "", message.split("\n\nLINE ")[0]).strip()
