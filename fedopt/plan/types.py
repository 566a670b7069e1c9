"""DuckDB's types, and how Arrow carries them between operators."""

import functools
import re
from dataclasses import dataclass

import pyarrow as pa

from fedopt.common.duckdb_connection import ERRORS, SessionContext, open_cursor, quote_text, run_query
from fedopt.common.stored_schema import stored_as

SQL_TYPE_KEY = b"sql_type"
"""The key, in an Arrow field's metadata, of a DuckDB type that the field's Arrow type does not identify."""
_INTEGER_TYPES = frozenset(
    {"TINYINT", "SMALLINT", "INTEGER", "BIGINT", "UTINYINT", "USMALLINT", "UINTEGER", "UBIGINT"}
)
_TEMPORAL_TYPES = frozenset(
    {"DATE", "TIMESTAMP WITH TIME ZONE", "TIMESTAMPTZ_NS", "TIMESTAMP"}
    | {f"TIMESTAMP_{unit}" for unit in ("S", "MS", "NS")}
)
MAX_INTERVAL_HOURS = 2_562_046
"""Arrow holds an interval's time in 64-bit nanoseconds, and DuckDB's export wraps around beyond that."""
# Quoted text is matched only to be skipped.
_QUOTED = r"""("[^"]*"|'[^']*')"""
# These types lose information on a round trip through Arrow.
_EXPORTED_AS_TEXT = re.compile(rf"{_QUOTED}|\b(?:BIGNUM|BIT|UHUGEINT|TIME WITH TIME ZONE)\b")
_ENUM = re.compile(rf"{_QUOTED}|\bENUM\((?:'[^']*'|[, ])*\)")
_ARRAY_SIZE = re.compile(r"\[\d+\]")


@stored_as("SqlType", name="name", collation="collation")
@dataclass(frozen=True, slots=True)
class SqlType:
    """A DuckDB type, identified by DuckDB's canonical spelling of its `name`."""

    name: str
    collation: str = ""

    @property
    def is_integer(self) -> bool:
        """Whether this is an integer of at most 64 bits. Arrow carries `HUGEINT` as a decimal."""
        return self.name in _INTEGER_TYPES

    @property
    def is_float(self) -> bool:
        return self.name in ("FLOAT", "DOUBLE")

    @property
    def is_decimal(self) -> bool:
        """Whether Arrow carries this type as a decimal, as it does `HUGEINT`."""
        return self.name == "HUGEINT" or (self.name.startswith("DECIMAL") and self.name.endswith(")"))

    @property
    def is_number(self) -> bool:
        """Whether this is an integer, float or decimal type. `UHUGEINT` and `BIGNUM` do not count."""
        return self.is_integer or self.is_float or self.is_decimal

    @property
    def is_text(self) -> bool:
        """Whether this is `VARCHAR` without a collation, `BLOB` or `UUID`, whose values compare bytewise."""
        return self.name in ("VARCHAR", "BLOB", "UUID") and not self.collation

    @property
    def is_temporal(self) -> bool:
        """Whether this is a date or a timestamp, and so can be an event time."""
        return self.name in _TEMPORAL_TYPES

    @property
    def is_zoned(self) -> bool:
        """Whether this is a timestamp with a time zone."""
        return self.name in ("TIMESTAMP WITH TIME ZONE", "TIMESTAMPTZ_NS")

    @property
    def has_nanoseconds(self) -> bool:
        return self.name in ("TIMESTAMP_NS", "TIMESTAMPTZ_NS")

    @property
    def is_geometry(self) -> bool:
        return self.name.startswith("GEOMETRY") and not self.name.endswith("]")

    @property
    def is_key(self) -> bool:
        """Whether values can be hashed: equal values have equal bytes, once floats are normalized."""
        return self.is_number or self.is_temporal or self.is_text or self.name in ("BOOLEAN", "TIME")

    @property
    def has_int64_sort_key(self) -> bool:
        """Whether values have an order-preserving encoding as 64-bit integers."""
        return self.is_integer or self.is_float or self.is_temporal or self.name == "BOOLEAN"

    @property
    def arrow(self) -> pa.DataType:
        """The Arrow type between operators, where zoned timestamps are labelled UTC."""
        return _get_arrow_type(self, "UTC")

    @property
    def declaration(self) -> str:
        """The type as a column definition in `CREATE TABLE` spells it."""
        name = self.name.replace('"NULL"', "INTEGER")
        return f"{name} COLLATE {self.collation}" if self.collation else name

    def to_arrow_type(self, time_zone: str) -> pa.DataType:
        """Return the Arrow type with zoned timestamps labelled `time_zone`."""
        return _get_arrow_type(self, time_zone)

    def to_field(self, name: str, time_zone: str = "UTC") -> pa.Field:
        """Return an Arrow field from which `from_field` recovers this type, without its collation."""
        return _build_field(self.name, time_zone).with_name(name)

    def build_export_sql(self, sql: str) -> str:
        """Return SQL that converts the value `sql` of this type to a form that Arrow carries without loss.

        Types such as `BIGNUM` become `VARCHAR`. The SQL fails on an INTERVAL over `MAX_INTERVAL_HOURS`.
        """
        out_of_range_sql = _build_interval_check(self, sql)
        if out_of_range_sql:
            message = f"An INTERVAL cannot have more than {MAX_INTERVAL_HOURS:,} hours. Use days or epoch()."
            if _ARRAY_SIZE.search(self.name):  # DuckDB's CASE cannot return a fixed-size array.
                sql = f"[{sql}][CASE WHEN {out_of_range_sql} THEN error('{message}') ELSE 1 END]"
            else:
                sql = f"CASE WHEN {out_of_range_sql} THEN error('{message}') ELSE {sql} END"
        export_type_name = _EXPORTED_AS_TEXT.sub(lambda match: match[1] or "VARCHAR", self.name)
        # DuckDB imports a fixed-size list of dictionary values as zeros.
        if _ARRAY_SIZE.search(export_type_name):
            export_type_name = _ENUM.sub(lambda match: match[1] or "VARCHAR", export_type_name)
        return sql if export_type_name == self.name else f"CAST({sql} AS {export_type_name})"

    def build_cast_sql(self, sql: str) -> str:
        """Return SQL that gives the value `sql` this type and collation."""
        value = f"CAST({sql} AS {self.name})"
        return f"({value} COLLATE {self.collation})" if self.collation else value

    def build_import_sql(self, sql: str) -> str:
        """Return SQL that restores this type on the value `sql`, which DuckDB has imported from Arrow."""
        if self.name == "VARIANT":  # A cast would wrap the storage struct in an object.
            return f"variant_bytes_to_variant(({sql}).metadata || ({sql}).value)"
        if self.is_geometry:
            return self.build_cast_sql(f"st_geomfromwkb({sql})")
        return sql if not self.collation and _is_preserved_by_arrow(self) else self.build_cast_sql(sql)


BIGINT = SqlType("BIGINT")
BLOB = SqlType("BLOB")
BOOLEAN = SqlType("BOOLEAN")
DOUBLE = SqlType("DOUBLE")
INTERVAL = SqlType("INTERVAL")
VARCHAR = SqlType("VARCHAR")

EXCEL_TIME_SQL = "TIMESTAMP '1899-12-30' + to_milliseconds(round({} * 86400000))"
"""Converts an Excel serial date, for advice in error messages."""


def _build_interval_check(sql_type: SqlType, sql: str) -> str | None:
    """Return a SQL condition that is true if the value `sql` has an INTERVAL over `MAX_INTERVAL_HOURS`.

    Nested intervals count too. Return None if `sql_type` contains no INTERVAL.
    """
    if sql_type == INTERVAL:
        return f"abs(hour({INTERVAL.build_cast_sql(sql)})) > {MAX_INTERVAL_HOURS}"
    if "INTERVAL" not in re.sub(_QUOTED, "", sql_type.name):
        return None
    checks = []
    if sql_type.name.endswith("]") or sql_type.name.startswith("MAP("):
        lists_sql = [sql] if sql_type.name.endswith("]") else [f"map_keys({sql})", f"map_values({sql})"]
        for list_sql, element_type in zip(lists_sql, get_member_types(sql_type), strict=True):
            if check := _build_interval_check(element_type, "element"):
                checks.append(f"list_bool_or(list_transform({list_sql}, lambda element: {check}))")
    else:
        for index, (name, member_type) in enumerate(_get_members(sql_type), 1):
            if sql_type.name.startswith("UNION("):
                member_sql = f"union_extract({sql}, {quote_text(name)})"
            else:
                member_sql = f"struct_extract_at({sql}, {index})"
            if check := _build_interval_check(member_type, member_sql):
                checks.append(check)
    return " OR ".join(checks)


@functools.lru_cache(1024)
def _export_field(sql_type: SqlType, time_zone: str) -> pa.Field:
    """Return the Arrow field in which DuckDB exports `sql_type`, in a session with `time_zone`."""
    sql = f"SELECT {sql_type.build_export_sql(sql_type.build_cast_sql('NULL'))} AS value LIMIT 0"
    return run_query(sql, context=SessionContext(time_zone)).schema[0]


@functools.lru_cache(1024)
def _get_arrow_type(sql_type: SqlType, time_zone: str) -> pa.DataType:
    """Return the Arrow type in which DuckDB exports `sql_type`, in a session with `time_zone`."""
    return _export_field(sql_type, time_zone).type


@functools.lru_cache(1024)
def _build_field(type_name: str, time_zone: str) -> pa.Field:
    """Return the exported field of `type_name`, annotated with that name if its Arrow type is ambiguous."""
    sql_type = SqlType(type_name)
    field = _export_field(sql_type, time_zone)
    if _is_preserved_by_arrow(sql_type) and not is_annotated(field):
        return field
    return field.with_metadata((field.metadata or {}) | {SQL_TYPE_KEY: type_name})


def is_annotated(field: pa.Field) -> bool:
    """Return whether `field` or a nested field has an extension type, or metadata that names a type."""
    if isinstance(field.type, pa.BaseExtensionType):
        return True
    if field.metadata and (SQL_TYPE_KEY in field.metadata or b"ARROW:extension:name" in field.metadata):
        return True
    return any(is_annotated(field.type.field(index)) for index in range(field.type.num_fields))


def get_type_annotation(field: pa.Field) -> SqlType | None:
    """Return the type that `SqlType.to_field` recorded in `field`, or None if it is absent or invalid."""
    type_name = (field.metadata or {}).get(SQL_TYPE_KEY)
    return None if type_name is None else _parse_type(type_name)


@functools.lru_cache(1024)
def _parse_type(type_name: bytes) -> SqlType | None:
    """Return the type `type_name` in DuckDB's canonical spelling, or None if DuckDB cannot parse it.

    `type_name` may come from a file, so it is never put into SQL as it is.
    """
    try:
        with open_cursor() as connection:
            return SqlType(str(connection.sqltype(type_name.decode(errors="replace"))))
    except ERRORS:
        return None


def get_member_types(sql_type: SqlType) -> tuple[SqlType, ...]:
    """Return a list's element type, a map's key and value types, or a struct's or union's member types."""
    return tuple(member_type for _, member_type in _get_members(sql_type))


@functools.lru_cache(1024)
def _get_members(sql_type: SqlType) -> tuple[tuple[str, SqlType], ...]:
    """Return the name and type of each member of the nested type `sql_type`."""
    with open_cursor() as connection:
        parsed_type = connection.sqltype(sql_type.name)
    # An array's size and a union's tag are among the children too.
    members = [
        (name, SqlType(str(child))) for name, child in parsed_type.children if not isinstance(child, int)
    ]
    return tuple(members[1:] if parsed_type.id == "union" else members)


def relabel_time_zones(values: pa.Array, arrow_type: pa.DataType) -> pa.Array:
    """Cast `values` to `arrow_type`, to replace the session time zone with which DuckDB labels timestamps."""
    return values if values.type == arrow_type else values.cast(arrow_type)


def from_arrow(arrow_type: pa.DataType) -> SqlType:
    """Return the DuckDB type of a column of `arrow_type` that has no field metadata."""
    return from_field(pa.field("value", arrow_type))


def from_field(field: pa.Field) -> SqlType:
    """Return the DuckDB type of `field`. VARIANT and GEOMETRY are identified only by its metadata."""
    if sql_type := get_type_annotation(field):
        return sql_type
    # Arrow types compare equal whatever their nested metadata, so they cannot be the cache key.
    return _import_type(pa.schema([field.with_name("value")]).serialize().to_pybytes())


@functools.lru_cache(1024)
def _import_type(serialized_schema: bytes) -> SqlType:
    """Return the type as which DuckDB imports the first field of the Arrow IPC `serialized_schema`."""
    table = pa.Table.from_batches([], pa.ipc.read_schema(pa.py_buffer(serialized_schema)))
    with open_cursor() as connection:
        return SqlType(str(connection.from_arrow(table).types[0]))


@functools.lru_cache(1024)
def _is_preserved_by_arrow(sql_type: SqlType) -> bool:
    """Return whether DuckDB imports the Arrow type of `sql_type` as `sql_type` again."""
    return from_arrow(sql_type.arrow) == sql_type
