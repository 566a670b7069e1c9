"""Resolves a script's table names to scans, from its declarations and the caller's inputs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import pyarrow as pa

from fedopt.common.duckdb_connection import SessionContext
from fedopt.errors import OptionError, SqlError, suggest_name
from fedopt.plan.expressions import WEIGHT_COLUMN, Column, make_call, make_constant
from fedopt.plan.nodes import Scan
from fedopt.plan.table_descriptor import (
    DELETED_COLUMN,
    ResolvedTable,
    TableDescriptor,
    TableProvider,
    is_upsert,
)
from fedopt.plan.types import BIGINT, BOOLEAN, SqlType
from fedopt.plan.versions import VersionHistory
from fedopt.sql.relation import Relation
from fedopt.sql.table_declarations import TableDeclaration
from fedopt.sql.tables import TableBinder, list_computed_null_checks
from fedopt.sql.tokens import TokenSpan, TokenStream
from fedopt.sql.usage import find_column_usage

_CHANGELOG_FORMAT = re.compile(r"(debezium|canal|maxwell|ogg)\b", re.IGNORECASE)
_CHANGELOG_CONNECTOR = re.compile(r"upsert|cdc", re.IGNORECASE)


class TableResolver:
    """Binds references to inputs. It opens each input once, and only if the query reads it."""

    def __init__(
        self,
        tokens: TokenStream,
        context: SessionContext,
        declarations: Sequence[TableDeclaration],
        table_provider: TableProvider,
    ) -> None:
        self.table_versions: list[VersionHistory] = []
        """One for each reference to a table that has a `WATERMARK`."""
        self._tokens = tokens
        self._context = context
        self._declarations = {name.lower(): TableDeclaration(name) for name in table_provider.names}
        self._declarations |= {table.name.lower(): table for table in declarations}
        self._table_provider = table_provider
        self._usage = find_column_usage(tokens)
        self._sources: dict[str, ResolvedTable] = {}

    @property
    def table_names(self) -> list[str]:
        """The names of all declared tables and of the inputs that the caller has bound."""
        return [table.name for table in self._declarations.values()]

    def has_table(self, name: str) -> bool:
        """Return whether the input `name` is declared or bound, without opening it."""
        return name.lower() in self._declarations

    def bind_table(self, name: str) -> Relation | None:
        """Return a new relation that scans the input `name`, or None if it is neither declared nor bound.

        The first reference opens the input.
        """
        declaration = self._declarations.get(name.lower())
        return self._bind_declaration(declaration) if declaration else None

    def bind_file(self, path: str) -> Relation:
        """Return a new relation that scans `FROM 'path'`. The first reference opens the input."""
        return self._bind_declaration(TableDeclaration(path, options={"path": path}))

    def bind_column_types(self, table: TableDeclaration) -> dict[str, SqlType]:
        """Return the declared type of each column of `table` that is not computed."""
        return {
            column.name: self._bind_type(column.definition)
            for column in table.columns
            if not column.is_computed
        }

    def is_unbounded(self, scan: Scan) -> bool:
        """Return whether the source of `scan`, which this resolver has created, never ends."""
        return self._sources[scan.source].is_unbounded

    def get_unenforced_key(self, scan: Scan) -> dict[str, Column]:
        """Return the declared primary key columns of `scan` by name, if nothing enforces their uniqueness.

        The result is empty for a table without a key, an upsert or `_diff` changelog, or a key with a
        computed column.
        """
        declaration = self._declarations.get(scan.source.lower())
        if declaration is None or is_upsert(declaration.options):
            return {}
        columns = {name.lower(): column for column, name in scan.fields.items()}
        computed_names = declaration.computed_column_names
        key_names = [name.lower() for name in declaration.primary_key]
        if WEIGHT_COLUMN.name in columns.keys() | computed_names or computed_names.intersection(key_names):
            return {}
        return {columns[name].name: columns[name] for name in key_names}

    def _bind_declaration(self, declaration: TableDeclaration) -> Relation:
        """Return a new relation for `declaration`, opening and caching its source on the first call.

        If the table has a `WATERMARK`, its version history is appended to `table_versions`.
        """
        if declaration.name not in self._sources:
            self._sources[declaration.name] = self._open_source(declaration)
        table = TableBinder(self._tokens, self._context, declaration, self._sources[declaration.name]).bind()
        if table.versions:
            self.table_versions.append(table.versions)
        return table.relation

    def _open_source(self, declaration: TableDeclaration) -> ResolvedTable:
        """Validate the changelog options of `declaration`, and open its input with the declared types.

        An upsert table gets a `_deleted` column, and an input whose `_diff` has another type is reopened with
        BIGINT. Raise `SqlError` if a primary key column does not exist.
        """
        check_changelog_mode(declaration)
        _check_foreign_changelog(declaration)
        types = self.bind_column_types(declaration)
        column_names = {column.name.lower() for column in declaration.columns}
        if is_upsert(declaration.options) and DELETED_COLUMN not in column_names:
            # The plan must handle tombstones even if this input has none: another source may continue it.
            types[DELETED_COLUMN] = BOOLEAN
        source = self._open_with_types(declaration, types)
        for name, sql_type in source.types.items():
            if name.lower() == WEIGHT_COLUMN.name and sql_type != BIGINT:
                source = self._open_with_types(declaration, types | {name: BIGINT})
                break
        known_names = column_names | {name.lower() for name in source.types}
        for name in declaration.primary_key:
            if name.lower() not in known_names:
                suggestion = suggest_name(name, source.types)
                raise SqlError(f"The PRIMARY KEY of {declaration.name} has no column {name}.{suggestion}")
        return source

    def _open_with_types(self, declaration: TableDeclaration, types: Mapping[str, SqlType]) -> ResolvedTable:
        """Open the source of the table `declaration`, reading the columns in `types` as those types.

        The source infers the types of its other columns.
        """
        schema = pa.schema(sql_type.to_field(name) for name, sql_type in types.items())
        checked_by_plan = list_computed_null_checks(declaration, types)
        checked_by_source = tuple(
            name for name in declaration.not_null_columns if name not in checked_by_plan
        )
        source = self._table_provider.open(
            TableDescriptor(
                declaration.name,
                schema,
                declaration.options,
                self._context.time_zone,
                declaration.primary_key,
                self._usage,
                not_null_columns=checked_by_source,
            )
        )
        inferred_types = {name: sql_type for name, sql_type in source.types.items() if name not in types}
        return source._replace(types={**types, **inferred_types})

    def _bind_type(self, span: TokenSpan) -> SqlType:
        """Return the type that `type [COLLATE collation]` at `span` denotes, or raise `SqlError`."""
        collate_index = self._tokens.find_word(span, ("COLLATE",))
        type_sql = self._tokens.to_sql(TokenSpan(span.start, collate_index))
        collation = self._tokens.to_sql(TokenSpan(min(collate_index + 1, span.stop), span.stop))
        try:
            value = make_call("cast", ["CAST(", f" AS {type_sql})"], [make_constant("NULL")])
            return replace(value.type, collation=collation)
        except SqlError as error:
            raise self._tokens.create_error(span.start, str(error)) from error


def _check_foreign_changelog(declaration: TableDeclaration) -> None:
    """Raise `OptionError` if `declaration` has an unsupported Flink changelog format or connector.

    Examples are Debezium and CDC, whose changes would be read as insertions. A connector is accepted if the
    table is in upsert mode or declares `_diff`.
    """
    options = declaration.options
    if _CHANGELOG_FORMAT.match(value_format := options.get("value.format", "")):
        raise OptionError(
            f"Option value.format of table {declaration.name} is {value_format!r}, which is not supported."
            " Read it as 'json', and compute _diff or _deleted from its fields."
        )
    has_diff = any(column.name.lower() == WEIGHT_COLUMN.name for column in declaration.columns)
    connector = options.get("connector", "")
    if _CHANGELOG_CONNECTOR.search(connector) and not is_upsert(options) and not has_diff:
        raise OptionError(
            f"Table {declaration.name} has the unknown connector {connector}, whose rows are changes. Use"
            " 'upsert-kafka', or for a binding set changelog = 'upsert' or declare a column _diff."
        )


def check_changelog_mode(declaration: TableDeclaration) -> None:
    """Raise `SqlError` if the option `changelog` is not 'upsert', or upserts have no primary key."""
    if declaration.options.get("changelog", "upsert").lower() != "upsert":
        raise SqlError(
            f"Option changelog of table {declaration.name} must be 'upsert'. For insertions and retractions,"
            " leave it out and give the table a column _diff."
        )
    if is_upsert(declaration.options) and not declaration.primary_key:
        raise SqlError(
            f"Table {declaration.name} contains upserts, so it needs a key. Add PRIMARY KEY (column, …) to"
            " its CREATE TABLE."
        )
