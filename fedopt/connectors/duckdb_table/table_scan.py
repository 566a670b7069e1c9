"""The source of a table or view in the user's DuckDB database. Filters and limits go into its SQL."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

import duckdb
import pyarrow as pa

from fedopt.common.duckdb_connection import Connection, quote_name, run_query
from fedopt.connectors.batch_utils import SAMPLE_ROWS
from fedopt.connectors.casting.schemas import project_schema, resolve_schema
from fedopt.connectors.options import SourceOptions
from fedopt.connectors.python.table_source import TableSource
from fedopt.connectors.scan import ColumnFilter, ScanRequest
from fedopt.connectors.source import Sample, SingleSplitSource
from fedopt.connectors.source_batch import SourceBatch
from fedopt.plan.types import VARCHAR, SqlType, from_field

_COLLATION_SAFE_OPERATORS = ("=", "in", "is null", "is not null")
"""Under any collation, these keep every row that they keep when text compares by its bytes."""


class DatabaseSource(SingleSplitSource):
    """A table or view. A scan fetches its whole result at once, so that the file is not locked for long."""

    accepts_filters = True

    def __init__(
        self,
        label: str,
        connect: Callable[[], AbstractContextManager[Connection]],
        table_sql: str,
        declared: pa.Schema,
        source_options: SourceOptions,
        time_zone: str,
    ) -> None:
        self.label = label
        self.options = source_options
        self._connect = connect
        self._table_sql = table_sql
        self._time_zone = time_zone
        with connect() as connection:
            self._stored_types = _fetch_column_types(connection, table_sql)
        self._stored_names = {name.lower(): name for name in self._stored_types}
        stored_schema = pa.schema(sql_type.to_field(name) for name, sql_type in self._stored_types.items())
        schema = resolve_schema(label, declared, stored_schema)
        undeclared_names = set(schema.names[len(declared) :])
        self.exact_types = {
            name: self._stored_types[name] for name in self._stored_types if name in undeclared_names
        }
        """The SQL types of the undeclared columns, which say more than their Arrow types."""
        self.schema = pa.schema(
            self.exact_types[field.name].to_field(field.name) if field.name in self.exact_types else field
            for field in schema
        )

    def sample(self, columns: Sequence[str]) -> Sample:
        """Return the first `SAMPLE_ROWS` rows of `columns`, with the table's exact row count."""
        with self._connect() as connection:
            [(row_count,)] = connection.sql(f"SELECT count(*) FROM {self._table_sql}").fetchall()
            first_rows = self._fetch_table(connection, ScanRequest(columns, limit=SAMPLE_ROWS))
        return Sample(first_rows.sample(columns).table, row_count, covers_input=row_count <= SAMPLE_ROWS)

    def read_rows(self, request: ScanRequest) -> Iterator[SourceBatch]:
        """Fetch the whole result of `request`, close the connection, and return the batches."""
        with self._connect() as connection:
            return self._fetch_table(connection, request).read_rows(request)

    def _fetch_table(self, connection: Connection, request: ScanRequest) -> TableSource:
        """Run `request` as SQL, with its limit and safe filters, and return an in-memory source.

        A lenient source fetches every column, and not only `request.columns`.
        """
        required_names = set(map(str.lower, request.columns))
        types = {
            name: sql_type
            for name, sql_type in self._stored_types.items()
            # A rejected row is written with all its columns.
            if name.lower() in required_names or self.options.is_lenient
        }
        expressions = [
            f"{sql_type.build_export_sql(quote_name(name))} AS {quote_name(name)}"
            for name, sql_type in types.items()
        ]
        sql = f"SELECT {', '.join(expressions) or 'true'} FROM {self._table_sql} AS scanned"
        parameters: list[str] = []
        if filters := self._select_filters(request):
            conditions = [self._build_condition(column_filter, parameters) for column_filter in filters]
            sql += f" WHERE {' AND '.join(conditions)}"
        if request.limit is not None:
            sql += f" LIMIT {request.limit}"
        table = connection.sql(sql, params=parameters or None).to_arrow_table()
        if types:
            schema = pa.schema(sql_type.to_field(name, self._time_zone) for name, sql_type in types.items())
            table = pa.Table.from_arrays(table.columns, schema=schema)
        return TableSource(self.label, table, project_schema(self.schema, request.columns), self.options)

    def _select_filters(self, request: ScanRequest) -> list[ColumnFilter]:
        """Return the filters of `request` that the database can apply without changing any result."""
        if not request.filters or not request.can_skip_silently:
            return []
        # A cast could fail on a skipped row, change a row number in its error, or change a comparison.
        if not all(map(self._has_stored_type, request.columns)):
            return []
        return [
            column_filter
            for column_filter in request.filters
            if column_filter.operator in _COLLATION_SAFE_OPERATORS
            or not pa.types.is_string(self.schema.field(column_filter.column).type)
        ]

    def _has_stored_type(self, column: str) -> bool:
        """Return whether the table stores `column` in the type that `schema` has, so it needs no cast."""
        stored_name = self._stored_names.get(column.lower())
        if stored_name is None:
            return False
        return from_field(self.schema.field(column)).name == self._stored_types[stored_name].name

    def _build_condition(self, column_filter: ColumnFilter, parameters: list[str]) -> str:
        """Return the SQL of `column_filter`, and append the text of its constants to `parameters`."""
        stored_name = self._stored_names[column_filter.column.lower()]
        column_sql = f"scanned.{quote_name(stored_name)}"
        if column_filter.operator in ("is null", "is not null"):
            return f"{column_sql} {column_filter.operator}"
        if not column_filter.values:
            return "false"
        # Python's values lack nanoseconds and infinite times, whereas DuckDB's text has them.
        constants = pa.table(
            {"value": pa.concat_arrays([pa.repeat(value, 1) for value in column_filter.values])}
        )
        texts = run_query("SELECT value::VARCHAR FROM constants", {"constants": constants}).column(0)
        parameters += texts.to_pylist()
        placeholders = [f"CAST(? AS {self._stored_types[stored_name].name})"] * len(column_filter.values)
        return f"{column_sql} {column_filter.operator} ({', '.join(placeholders)})"


def _fetch_column_types(connection: Connection, table_sql: str) -> dict[str, SqlType]:
    """Return the SQL type of each column of `table_sql` by name, including a VARCHAR's collation."""
    columns = connection.sql(f"SELECT column_name, column_type FROM (DESCRIBE {table_sql})").fetchall()
    candidates = _list_collations(connection)
    types = {}
    for name, type_name in columns:
        is_text = type_name == VARCHAR.name
        collation = _detect_collation(connection, table_sql, name, candidates) if is_text else ""
        types[name] = SqlType(type_name, collation)
    return types


def _list_collations(connection: Connection) -> set[str]:
    """Return the collations that a column could have. DuckDB shows them only in `CREATE` statements."""
    statements = connection.sql(
        "SELECT sql FROM duckdb_tables() UNION ALL SELECT sql FROM duckdb_views() WHERE NOT internal"
    ).fetchall()
    collations = set()
    for (sql,) in statements:
        collations.update(re.findall(r'COLLATE "?([\w.]+)', sql or ""))
    # With two more, a column without a collation never matches exactly one.
    return collations | {"nocase", "noaccent"} if collations else set()


def _detect_collation(connection: Connection, table_sql: str, column: str, candidates: set[str]) -> str:
    """Return the collation of `column` among `candidates`, or "" if it has none.

    It binds a comparison with each candidate, since DuckDB rejects all but the column's own collation.
    """
    comparable_collations = []
    for collation in candidates:
        try:
            connection.sql(f"SELECT {quote_name(column)} < ('' COLLATE {collation}) FROM {table_sql}").types  # noqa: B018
        except duckdb.BinderException, duckdb.CatalogException:
            continue
        comparable_collations.append(collation)
    return comparable_collations[0] if len(comparable_collations) == 1 else ""
