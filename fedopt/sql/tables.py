"""Builds the plan for one reference to a table: its scan, computed columns, changelog mode and watermark."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from fedopt.common.duckdb_connection import SessionContext, quote_text
from fedopt.errors import suggest_name
from fedopt.plan.expressions import (
    WEIGHT_COLUMN,
    Column,
    Expression,
    collect_columns,
    is_volatile,
    make_call,
    make_case,
    make_cast,
    make_constant,
    make_function_call,
    make_infix,
    substitute_expressions,
)
from fedopt.plan.fallibility import can_fail
from fedopt.plan.nodes import DecodeChangelog, Node, Project, Scan, Upsert
from fedopt.plan.table_descriptor import DELETED_COLUMN, ResolvedTable, is_upsert
from fedopt.plan.types import BIGINT, BOOLEAN, EXCEL_TIME_SQL, SqlType
from fedopt.plan.versions import VersionHistory, build_changelog_versions
from fedopt.sql.expression_binder import ExpressionBinder
from fedopt.sql.intervals import evaluate_interval
from fedopt.sql.parsing import parse_span
from fedopt.sql.relation import ColumnBinding, Relation
from fedopt.sql.table_declarations import TableDeclaration
from fedopt.sql.tokens import TokenStream

_OFFSET_COLUMN = "_offset"
_MESSAGE_TIME_COLUMN = "_timestamp"


@dataclass(frozen=True)
class BoundTable:
    """The plan of one reference to a table."""

    relation: Relation
    versions: VersionHistory | None
    """What a temporal join reads, if the table has a `WATERMARK`."""


class TableBinder:
    """Binds one reference to a table. `bind` may be called once, since each reference has its own columns."""

    def __init__(
        self,
        tokens: TokenStream,
        context: SessionContext,
        declaration: TableDeclaration,
        source: ResolvedTable,
    ) -> None:
        self._tokens = tokens
        self._context = context
        self._declaration = declaration
        self._source = source
        self._is_upsert = is_upsert(declaration.options)
        self._offset_column = Column(_OFFSET_COLUMN, BIGINT)
        fields = {Column(name, sql_type): name for name, sql_type in source.types.items()}
        self._scan = Scan(
            inputs=(),
            source=declaration.name,
            fields=fields,
            offset_column=self._offset_column,
            event_times={},
            is_stream=source.is_continuous or declaration.watermark is not None,
            is_continuous_source=source.is_continuous,
            is_refreshed=source.is_refreshed,
        )
        self._bindings = {_OFFSET_COLUMN: ColumnBinding(_OFFSET_COLUMN, self._offset_column, is_hidden=True)}
        """The table's columns, by lower-case name."""
        for column, name in fields.items():
            self._bindings[name.lower()] = ColumnBinding(
                name, column, is_hidden=name in source.hidden_columns
            )
        self._computed: dict[Column, Expression] = {}
        """The computed columns, in the order of evaluation."""

    def bind(self) -> BoundTable:
        """Return the table's plan and, if it has a `WATERMARK`, its version history. Call only once.

        The plan is the scan, its computed columns, and an `Upsert` or `DecodeChangelog` node if the table is
        a changelog.
        """
        self._bind_computed_columns()
        weight = self._take_control_column(WEIGHT_COLUMN.name)
        is_deleted = self._take_deleted_flag(weight) if self._is_upsert else None
        keys = tuple(self._bindings[name.lower()].column for name in self._declaration.primary_key)
        version_time = self._bind_watermark(is_deleted)
        if is_deleted:
            self._guard_tombstones(is_deleted, [*keys, version_time] if version_time else keys)

        # A retraction must equal the row that it retracts, so volatile values are computed after it.
        deferred = {}
        if weight and not self._is_upsert:
            deferred = {
                column: value
                for column, value in self._computed.items()
                if column is not weight and is_volatile(self._inline_computed_columns(value))
            }
        immediate = {column: value for column, value in self._computed.items() if column not in deferred}
        node = _project_in_order(self._scan, immediate)
        offset_columns: tuple[Column, ...] = (self._offset_column,)
        if is_deleted:
            node = Upsert((node,), keys, self._offset_column, is_deleted)
        elif weight:
            node = DecodeChangelog((node,), weight)
            offset_columns = ()  # A retraction has another offset than the row that it retracts.
            self._bindings = {
                name: binding
                for name, binding in self._bindings.items()
                if binding.column is not self._offset_column
            }

        versions = None
        if version_time and isinstance(node, Upsert | DecodeChangelog):
            versions = build_changelog_versions(node, version_time, keys or None, self._offset_column)
        elif version_time:
            versions = VersionHistory(node, version_time, keys or None, offset_columns)
        relation = Relation(_project_in_order(node, deferred), self._list_bindings(), offset_columns)
        return BoundTable(relation, versions)

    def _bind_computed_columns(self) -> None:
        """Bind the declared computed columns in order, and add them to `_computed` and `_bindings`.

        Each may read the columns before it. A computed `_diff` is cast to BIGINT, and raises `SqlError`
        unless it is an integer.
        """
        for name, is_computed, definition in self._declaration.columns:
            if not is_computed:
                continue
            scope = Relation(_project_in_order(self._scan, self._computed), tuple(self._bindings.values()))
            binder = ExpressionBinder(self._tokens, self._context, scope)
            value = binder.bind_row_expression(parse_span(self._tokens, definition))
            if name.lower() == WEIGHT_COLUMN.name:
                if not value.type.is_integer:
                    message = f"Column {WEIGHT_COLUMN.name} must be an integer, but it is {value.type.name}."
                    raise self._tokens.create_error(definition.start, message)
                value = make_cast(self._inline_computed_columns(value), BIGINT)
            self._bindings[name.lower()] = ColumnBinding(name, self._add_computed_column(name, value))

    def _add_computed_column(self, name: str, value: Expression) -> Column:
        """Return a new column `name` that the table's plan computes as `value`.

        It is added to `_computed` but not to `_bindings`, so a query cannot refer to it by name.
        """
        column = Column(name, value.type)
        self._computed[column] = value
        return column

    def _inline_computed_columns(self, value: Expression) -> Expression:
        """Return `value` as an expression over the columns of the scan."""
        for column in reversed(self._computed):
            value = substitute_expressions(value, {column: self._computed[column]})
        return value

    def _take_control_column(self, name: str) -> Column | None:
        """Remove the column `name`, `_diff` or `_deleted`, from `_bindings`, and return it or None.

        If it is computed, hide each column that it reads, unless another computed column or the primary key
        uses that column.
        """
        control = self._bindings.pop(name, None)
        if control is None:
            return None
        if control.column in self._computed:
            other_values = (value for column, value in self._computed.items() if column is not control.column)
            private_columns = set(collect_columns(self._computed[control.column]))
            private_columns.difference_update(collect_columns(*other_values))
            key_names = {key_name.lower() for key_name in self._declaration.primary_key}
            for other_name, binding in self._bindings.items():
                if binding.column in private_columns and other_name not in key_names:
                    self._bindings[other_name] = binding._replace(is_hidden=True)
        return control.column

    def _take_deleted_flag(self, weight: Column | None) -> Column:
        """Remove `_deleted` from `_bindings`, and return a boolean column that is true for a tombstone.

        A row is a tombstone if `_deleted` is true, the source marks it as one, or `weight`, the `_diff`
        column, is negative. The column may be added to `_computed`.
        """
        flag = self._take_control_column(DELETED_COLUMN)
        assert flag
        value = make_cast(flag, BOOLEAN)
        if flag in self._computed and DELETED_COLUMN in self._source.hidden_columns:
            # A Kafka tombstone has no value to compute the flag from, and must still delete its key.
            source_columns = {name: column for column, name in self._scan.fields.items()}
            value = make_infix("or", value, source_columns[DELETED_COLUMN])
        if weight:
            value = make_infix("or", value, make_infix("<", weight, make_constant("0")))
        return flag if value is flag else self._add_computed_column(DELETED_COLUMN, value)

    def _bind_watermark(self, is_deleted: Column | None) -> Column | None:
        """Set the declared watermark on `_scan`, and return its event time column, or None without one.

        If `is_deleted` is given and the source has a hidden `_timestamp`, the result is a new computed
        column, in which a tombstone without an event time takes its message's timestamp.
        """
        watermark = self._declaration.watermark
        if not watermark:
            return None
        scope = Relation(self._scan, tuple(self._bindings.values()))
        time = resolve_time_column(self._tokens, watermark.column_index, scope)
        message_time = self._bindings.get(_MESSAGE_TIME_COLUMN)
        if is_deleted and message_time and message_time.is_hidden and message_time.column is not time:
            # A Kafka tombstone has no value, so its message's timestamp tells when the version ended.
            fallback: Expression = message_time.column
            if not time.type.is_zoned:
                fallback = make_function_call("timezone", make_constant("'UTC'"), fallback)
            deletion_time = make_function_call("coalesce", time, make_cast(fallback, time.type))
            time = self._add_computed_column(time.name, make_case(is_deleted, deletion_time, time))
        delay = 0
        if watermark.delay:
            delay = evaluate_interval(self._tokens, self._context, watermark.delay, "delay", min_micros=0)
        self._scan = replace(self._scan, watermark=(self._inline_computed_columns(time), delay))
        return time

    def _guard_tombstones(self, is_deleted: Column, required_columns: Sequence[Column]) -> None:
        """Rewrite `_computed` and `_bindings` so that a row with `is_deleted` cannot fail on its values.

        A computed column that can fail is NULL for a tombstone, unless `is_deleted` or one of
        `required_columns` depends on it. The `NOT NULL` checks of `list_computed_null_checks` are added for
        the other rows.
        """
        dependencies = {is_deleted, *required_columns}
        for column in reversed(self._computed):
            if column in dependencies:
                dependencies.update(collect_columns(self._computed[column]))
        optional = {column: value for column, value in self._computed.items() if column not in dependencies}
        self._computed = {column: value for column, value in self._computed.items() if column in dependencies}

        checked_columns: dict[Column, Expression] = {}
        for name in list_computed_null_checks(self._declaration, self._source.types):
            if binding := self._bindings.get(name.lower()):
                # This message is part of the plan, whose hash checkpoints store.
                message = f"Column {name} is declared NOT NULL, but the value is NULL."
                checked_value = make_case(
                    is_deleted, binding.column, build_null_check(binding.column, message)
                )
                checked_column = Column(binding.name, binding.column.type)
                self._computed[checked_column] = checked_value
                self._bindings[name.lower()] = binding._replace(column=checked_column)
                checked_columns[binding.column] = checked_column
        for column, value in optional.items():
            self._computed[column] = substitute_expressions(value, checked_columns)
            if can_fail(value):
                self._computed[column] = make_case(is_deleted, make_constant("NULL"), self._computed[column])

    def _list_bindings(self) -> tuple[ColumnBinding, ...]:
        """Return the table's columns in result order: declared, then undeclared, then hidden.

        If all declared columns are computed, they follow the source's columns instead.
        """
        bindings = self._bindings
        if not all(column.is_computed for column in self._declaration.columns):
            declared_names = (column.name.lower() for column in self._declaration.columns)
            bindings = {name: bindings[name] for name in declared_names if name in bindings} | bindings
        return tuple(sorted(bindings.values(), key=lambda binding: binding.is_hidden))


def list_computed_null_checks(declaration: TableDeclaration, types: Mapping[str, SqlType]) -> list[str]:
    """Return the names of the non-key `NOT NULL` columns that the plan checks instead of the source.

    The list is empty except for an upsert table whose `_deleted` or `_diff` is computed, or whose `_deleted`
    is not BOOLEAN in `types`. There, the source cannot recognize a tombstone.
    """
    is_flag_computed = not declaration.computed_column_names.isdisjoint((DELETED_COLUMN, WEIGHT_COLUMN.name))
    is_flag_cast = any(name.lower() == DELETED_COLUMN and types[name] != BOOLEAN for name in types)
    if not is_upsert(declaration.options) or not (is_flag_computed or is_flag_cast):
        return []
    key_names = {name.lower() for name in declaration.primary_key}
    return [name for name in declaration.not_null_columns if name.lower() not in key_names]


def build_null_check(value: Expression, message: str) -> Expression:
    """Return an expression that equals `value`, and fails with `message` where that is NULL."""
    return make_call("", ["coalesce(", f", error({quote_text(message)}))"], [value])


def _project_in_order(node: Node, computed: Mapping[Column, Expression]) -> Node:
    """Return `node` under one `Project` for each of `computed`, so that each can read the earlier ones."""
    for column, value in computed.items():
        node = Project((node,), {column: value})
    return node


def resolve_time_column(tokens: TokenStream, index: int, relation: Relation) -> Column:
    """Return the column of `relation` that the token at `index` names.

    Raise `SqlError` if there is no such column, or its type is not temporal.
    """
    name = tokens.parse_name(index, "the event time's column")
    matches = relation.find_columns(name)
    if not matches:
        raise tokens.create_error(
            index, f"There is no column {name}.{suggest_name(name, relation.visible_names)}"
        )
    column = matches[0].column
    if not column.type.is_temporal:
        conversion = f"CAST({name} AS TIMESTAMP)"
        if column.type.is_number:
            conversion = (
                f"to_timestamp({name}) for Unix seconds, epoch_ms({name}) for Unix milliseconds,"
                f" or {EXCEL_TIME_SQL.format(name)} for Excel serial dates"
            )
        message = (
            f"Event time must be a timestamp, but {name} is {column.type.name}."
            f" Compute one in CREATE TABLE, such as: event_time AS {conversion}"
        )
        raise tokens.create_error(index, message)
    return column
