"""The SQL statements that write rows or a changelog to a table of the user's database."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fedopt.common.duckdb_connection import Connection, quote_name, quote_text
from fedopt.errors import OutputError
from fedopt.plan.table_descriptor import InsertTarget
from fedopt.plan.types import SqlType
from fedopt.sinks.answer_digest import AnswerDigest

ROWS_VIEW = "fedopt_rows"
"""The view of the rows to write. Its columns are c0, c1 and so on, `sign` for a changelog, and `position`."""


class _TableColumn(NamedTuple):
    name: str
    type_name: str
    is_nullable: bool
    is_primary_key: bool
    is_generated: bool


class TableWriter:
    """Writes `ROWS_VIEW`, whose columns have `types`, to `target`, which it creates if it is missing.

    `label` names the table in messages.
    """

    def __init__(
        self, connection: Connection, target: InsertTarget, types: Sequence[SqlType], label: str
    ) -> None:
        """Create `target` if missing. Raise `OutputError` if it differs from the query or declaration."""
        self._connection = connection
        self._target = target
        self._label = label
        self._table = ".".join(map(quote_name, target.name))
        self._create_table()
        columns = self._describe_table()
        self._stored_columns = [column for column in columns if not column.is_generated]
        self._type_names = {column.name.lower(): column.type_name for column in columns}
        self._key_names = [column.name.lower() for column in columns if column.is_primary_key]
        names = target.column_names or [column.name for column in self._stored_columns]
        if len(names) != len(types):
            raise OutputError(f"{label} has {len(names)} columns, but the query gives {len(types)}.")
        if target.primary_key and set(self._key_names) != set(map(str.lower, target.primary_key)):
            raise OutputError(f"{label} exists without the primary key that the script declares.")
        if target.has_declared_columns:
            self._check_declared_columns()
        self._value_sql: dict[str, str] = {}
        """The expression over `ROWS_VIEW` for each written column."""
        for index, (name, sql_type) in enumerate(zip(names, types, strict=True)):
            type_name = self._type_names.get(name.lower(), sql_type.name)
            self._value_sql[name.lower()] = f"CAST({sql_type.build_import_sql(f'c{index}')} AS {type_name})"

    def insert_rows(self) -> None:
        """Upsert the rows of `ROWS_VIEW` into the target table.

        The last row of each primary key wins, or the first with INSERT OR IGNORE.
        """
        ignores_conflicts = self._target.ignores_conflicts
        sql = self._build_insert_sql(ROWS_VIEW)
        has_key = bool(self._key_names) and self._value_sql.keys() >= set(self._key_names)
        if has_key:
            # Within one statement, DuckDB would keep an arbitrary row of each key.
            keys = ", ".join(self._value_sql[name] for name in self._key_names)
            order = "ASC" if ignores_conflicts else "DESC"
            sql += f" QUALIFY row_number() OVER (PARTITION BY {keys} ORDER BY position {order}) = 1"
        non_key_names = [quote_name(name) for name in self._value_sql if name not in self._key_names]
        if has_key and non_key_names and not ignores_conflicts:
            updates = ", ".join(f"{name} = excluded.{name}" for name in non_key_names)
            sql += f" ON CONFLICT ({_join_names(self._key_names)}) DO UPDATE SET {updates}"
        elif has_key or ignores_conflicts:
            sql += " ON CONFLICT DO NOTHING"  # DuckDB rejects it if the table has no unique index.
        self._connection.execute(sql)

    def apply_changelog(self, *, is_first: bool, replaces_result: bool) -> None:
        """Apply the net insertions and retractions of `ROWS_VIEW`, and update the table's digest.

        If `replaces_result`, first delete all rows. In a run's first transaction, `is_first`, raise
        `OutputError` unless the table is empty or holds an earlier run's result.
        """
        if self._target.ignores_conflicts:
            raise OutputError(
                f"INSERT OR IGNORE cannot keep {self._label} equal to an updating query. Remove OR IGNORE."
            )
        if "rowid" in self._type_names:
            raise OutputError(
                f"{self._label} cannot be kept up to date with a column named rowid. Rename it."
            )
        stored_types = {column.name: column.type_name for column in self._stored_columns}
        digest = AnswerDigest(self._connection, self._target.name, stored_types)
        if not digest.load(verify=is_first) and is_first:
            raise OutputError(
                f"{self._label} is to be kept equal to the query's answer, but it has rows that are not an"
                " earlier answer. Empty it, or name another table."
            )
        if replaces_result:
            digest.delete_all_rows()
        view_columns = [f"c{index}" for index in range(len(self._value_sql))]
        self._connection.execute(
            f"CREATE OR REPLACE TEMP TABLE fedopt_net AS SELECT {', '.join(view_columns)},"
            f" sum(sign)::BIGINT AS n, max(position) AS position FROM {ROWS_VIEW} GROUP BY ALL HAVING n <> 0"
        )
        digest.execute_change(self._build_delete_sql(view_columns), sign=-1)
        inserted_rows = "(SELECT *, unnest(range(n)) FROM fedopt_net WHERE n > 0)"
        digest.execute_change(self._build_insert_sql(inserted_rows), sign=1)
        digest.save()

    def _create_table(self) -> None:
        """Create the target with its declared columns and constraints, unless it exists."""
        definitions = []
        for name, sql_type in self._target.types.items():
            constraint = " NOT NULL" if name in self._target.not_null_columns else ""
            definitions.append(f"{quote_name(name)} {sql_type.declaration}{constraint}")
        if self._target.primary_key:
            definitions.append(f"PRIMARY KEY ({_join_names(self._target.primary_key)})")
        self._connection.execute(f"CREATE TABLE IF NOT EXISTS {self._table} ({', '.join(definitions)})")

    def _describe_table(self) -> list[_TableColumn]:
        """Query the target table's columns, with their types, constraints and whether they are generated."""
        generated_names = self._list_generated_columns()
        sql = f'SELECT column_name, column_type, "null", key FROM (DESCRIBE {self._table})'
        return [
            _TableColumn(name, type_name, nullable == "YES", key == "PRI", name in generated_names)
            for name, type_name, nullable, key in self._connection.sql(sql).fetchall()
        ]

    def _list_generated_columns(self) -> list[str]:
        *qualifiers, table_name = map(quote_text, self._target.name)
        if qualifiers:
            in_schema = f"lower({qualifiers[-1]}) IN (lower(schema_name), lower(database_name))"
        else:
            in_schema = "database_name = current_database() AND schema_name = current_schema()"
        sql = (
            "SELECT column_name FROM duckdb_columns()"
            f" WHERE lower(table_name) = lower({table_name}) AND {in_schema} AND is_generated"
        )
        return [name for (name,) in self._connection.sql(sql).fetchall()]

    def _check_declared_columns(self) -> None:
        """Raise `OutputError` if the table's columns differ from the declaration.

        Names, types and NOT NULL are compared, and so is the order if the INSERT has no column list.
        """
        target = self._target
        columns = {column.name.lower(): column for column in self._stored_columns}
        for name, declared_type in target.types.items():
            column = columns.get(name.lower())
            if column is None:
                raise OutputError(f"{self._label} exists without the column {name} that the script declares.")
            if column.type_name != declared_type.name:
                raise OutputError(
                    f"Column {name} of {self._label} is {column.type_name},"
                    f" but the script declares {declared_type.name}."
                )
            if column.is_nullable and name in target.not_null_columns:
                raise OutputError(
                    f"Column {name} of {self._label} lacks the NOT NULL that the script declares."
                )
        if not target.column_names and list(columns) != [name.lower() for name in target.types]:
            raise OutputError(
                f"{self._label} has the columns {', '.join(columns)}, which the script declares in another"
                " order or only in part. List the columns after INSERT INTO, or use BY NAME."
            )

    def _build_insert_sql(self, relation: str) -> str:
        """Return an INSERT that selects from the SQL `relation`, casting c0, c1, … to the table's types."""
        values = ", ".join(self._value_sql.values())
        return f"INSERT INTO {self._table} ({_join_names(self._value_sql)}) SELECT {values} FROM {relation}"

    def _build_delete_sql(self, view_columns: Sequence[str]) -> str:
        """Return a statement that deletes one copy of a row for each net retraction in `fedopt_net`.

        `view_columns` name the columns of `fedopt_net` that correspond to the inserted columns, in order.
        """
        values = []
        conditions = []
        for view_column, (name, value) in zip(view_columns, self._value_sql.items(), strict=True):
            values.append(f"{value} AS {view_column}")
            type_name = self._type_names[name]
            # Strings are compared as bytes, since the table may have a collation.
            function = "encode" if type_name.startswith("VARCHAR") and "[" not in type_name else ""
            conditions.append(
                f"{function}(t.{quote_name(name)}) IS NOT DISTINCT FROM {function}(retracted.{view_column})"
            )
        retracted = (
            f"SELECT {', '.join(values)}, -sum(n) AS n, min(position) AS id"
            " FROM fedopt_net WHERE n < 0 GROUP BY ALL"
        )
        return (
            f"DELETE FROM {self._table} WHERE rowid IN (SELECT t.rowid FROM {self._table} t"
            f" JOIN ({retracted}) retracted ON {' AND '.join(conditions)}"
            " QUALIFY row_number() OVER (PARTITION BY retracted.id) <= retracted.n)"
        )


def _join_names(names: Iterable[str]) -> str:
    """Return `names` as a comma-separated list of quoted SQL identifiers."""
    return ", ".join(map(quote_name, names))
