"""Builds an input's schema from its declared and actual columns, in the Arrow types that DuckDB uses."""

import contextlib
from collections.abc import Iterable, Sequence

import pyarrow as pa

from fedopt.common.duckdb_connection import ERRORS
from fedopt.connectors.casting.name_matching import deduplicate_names, normalize_identifier
from fedopt.errors import InputError, suggest_name
from fedopt.plan.table_descriptor import DELETED_COLUMN
from fedopt.plan.types import from_arrow, from_field, get_member_types, get_type_annotation, is_annotated

TIMESTAMPTZ_TYPE = pa.timestamp("us", "UTC")
_MAX_DECIMAL_PRECISION = 38
_WIDE_DECIMAL_SCALE = 18
_TEXT_TYPES = frozenset((pa.string(), pa.large_string(), pa.string_view()))
_UNCHANGED_TYPES = frozenset(
    (pa.bool_(), pa.float32(), pa.float64(), pa.date32(), *map(pa.timestamp, ("s", "ms", "us", "ns")))
)


def is_text(data_type: pa.DataType) -> bool:
    return data_type in _TEXT_TYPES


def is_number(data_type: pa.DataType) -> bool:
    return bool(
        pa.types.is_integer(data_type) or pa.types.is_floating(data_type) or pa.types.is_decimal(data_type)
    )


def is_instant(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is a date or a timestamp."""
    return bool(pa.types.is_timestamp(data_type) or pa.types.is_date(data_type))


def get_time_zone(data_type: pa.DataType) -> str | None:
    """Return the time zone of `data_type`, if it is a timestamp that has one."""
    return data_type.tz if isinstance(data_type, pa.TimestampType) else None


def normalize_type(data_type: pa.DataType) -> pa.DataType:
    """Return the type in which DuckDB returns values of `data_type`."""
    if isinstance(data_type, pa.BaseExtensionType) and not data_type.extension_name.startswith("arrow."):
        return normalize_type(data_type.storage_type)
    if pa.types.is_dictionary(data_type):
        return normalize_type(data_type.value_type)
    if pa.types.is_integer(data_type) or data_type in _UNCHANGED_TYPES:
        return data_type
    if is_text(data_type):
        return pa.string()
    if pa.types.is_timestamp(data_type):
        return pa.timestamp("ns", "UTC") if data_type.unit == "ns" else TIMESTAMPTZ_TYPE
    if pa.types.is_null(data_type):
        return pa.int32()
    if pa.types.is_float16(data_type):
        return pa.float32()
    if pa.types.is_decimal256(data_type):  # A value that DuckDB's widest decimal cannot hold makes a bad row.
        if data_type.precision <= _MAX_DECIMAL_PRECISION:
            return pa.decimal128(data_type.precision, data_type.scale)
        return pa.decimal128(_MAX_DECIMAL_PRECISION, min(data_type.scale, _WIDE_DECIMAL_SCALE))
    if pa.types.is_struct(data_type):
        names = deduplicate_names(field.name for field in data_type)
        members = [(name, normalize_type(field.type)) for name, field in zip(names, data_type, strict=True)]
        return pa.struct(members)
    if pa.types.is_list(data_type) or pa.types.is_large_list(data_type):
        data_type = pa.list_(normalize_type(data_type.value_type))
    elif pa.types.is_fixed_size_list(data_type):
        data_type = pa.list_(normalize_type(data_type.value_type), data_type.list_size)
    try:
        return from_arrow(data_type).arrow
    except ERRORS:
        return pa.string()  # Such a column fails only the queries that read it.


def normalize_field(field: pa.Field) -> pa.Field:
    """Return the field in which a source returns the values of `field`, annotated for types such as UUID."""
    if is_annotated(field):
        with contextlib.suppress(*ERRORS):
            logical_field = from_field(field).to_field(field.name)
            if get_type_annotation(logical_field) or get_type_annotation(field):
                return logical_field
    return pa.field(field.name, normalize_type(field.type))


def replace_null_types(data_type: pa.DataType) -> pa.DataType:
    """Return `data_type` with text in place of each null type, which stands for a lack of values."""
    if pa.types.is_list(data_type):
        return pa.list_(replace_null_types(data_type.value_type))
    if pa.types.is_struct(data_type):
        return pa.struct((field.name, replace_null_types(field.type)) for field in data_type)
    return pa.string() if pa.types.is_null(data_type) else data_type


def get_type_name(data_type: pa.DataType) -> str:
    """Return the SQL name of `data_type`."""
    return from_arrow(normalize_type(data_type)).name


def get_field_type_name(field: pa.Field) -> str:
    """Return the SQL name of the type of `field`, taking its type annotation into account."""
    return from_field(normalize_field(field)).name


def get_member_fields(field: pa.Field) -> list[pa.Field]:
    """Return the fields of a list's element, a map's key and value, or a struct's or union's members."""
    arrow_type = field.type
    sql_type = get_type_annotation(field)
    if pa.types.is_map(arrow_type):
        fields = [arrow_type.key_field, arrow_type.item_field]
    else:
        fields = [arrow_type.field(index) for index in range(arrow_type.num_fields)]
    if sql_type is None or not fields:
        return fields
    if sql_type.name == "VARIANT":
        return []
    members = zip(fields, get_member_types(sql_type), strict=True)
    return [member_type.to_field(member.name).with_type(member.type) for member, member_type in members]


def create_no_columns_error(label: str) -> InputError:
    """Return the error for the input `label`, which has neither rows nor declared columns."""
    return InputError(f"Cannot tell the columns of {label}, which is empty. Declare them in CREATE TABLE.")


def resolve_schema(label: str, declared: pa.Schema, actual: pa.Schema) -> pa.Schema:
    """Return the `declared` columns, followed by the other columns of `actual` in normalized types.

    Raise `InputError`, naming the input `label`, if `actual` lacks a declared column other than
    `DELETED_COLUMN`.
    """
    names = deduplicate_names(actual.names, declared.names)
    other_fields = {
        normalize_identifier(name): field.with_name(name) for name, field in zip(names, actual, strict=True)
    }
    missing_names = [
        name for name in declared.names if other_fields.pop(normalize_identifier(name), None) is None
    ]
    for name in missing_names:
        if name != DELETED_COLUMN:  # An upsert input need not have tombstones.
            undeclared_names = [field.name for field in other_fields.values()]
            raise InputError(f"{label} has no column {name}.{suggest_name(name, undeclared_names)}")
    return pa.schema([*declared, *map(normalize_field, other_fields.values())])


def project_schema(schema: pa.Schema, columns: Sequence[str]) -> pa.Schema:
    """Return the fields of `schema` that are named `columns`, in that order."""
    return pa.schema([schema.field(name) for name in columns])


def merge_schemas(label: str, schemas: Iterable[pa.Schema], declared: pa.Schema) -> pa.Schema:
    """Return the union of the columns of `schemas`, each in its `declared` type or else a common supertype.

    Names match ignoring case. Raise `InputError`, naming the input `label`, if a column has no common type.
    """
    declared_fields = {normalize_identifier(field.name): field for field in declared}
    fields: dict[str, pa.Field] = {}
    for schema in schemas:
        for name, field in zip(deduplicate_names(schema.names, declared.names), schema, strict=True):
            key = normalize_identifier(name)
            known_field = fields.setdefault(key, declared_fields.get(key, field).with_name(name))
            if key not in declared_fields and not known_field.equals(field, check_metadata=True):
                fields[key] = _merge_fields(label, known_field, field.with_name(known_field.name))
    return pa.schema(fields.values())


def _merge_fields(label: str, known_field: pa.Field, other: pa.Field) -> pa.Field:
    """Return a field whose type holds the values of `known_field` and `other`, or raise `InputError`.

    The null type yields to the other type. A type annotation is dropped if the two fields disagree on it.
    """
    if pa.types.is_null(known_field.type) or pa.types.is_null(other.type):
        return other if pa.types.is_null(known_field.type) else known_field
    if is_annotated(known_field) or is_annotated(other):
        known_field, other = normalize_field(known_field), normalize_field(other)
        if known_field.equals(other, check_metadata=True):
            return known_field
    if known_field.type == other.type:
        return pa.field(known_field.name, known_field.type)
    return pa.field(known_field.name, _find_common_type(label, known_field, other.type))


def _find_common_type(label: str, known_field: pa.Field, other: pa.DataType) -> pa.DataType:
    """Return Arrow's permissive promotion of `known_field.type` and `other`, or raise `InputError`."""
    types = [
        normalize_type(data_type)
        for data_type in (known_field.type, other)
        if not pa.types.is_null(data_type)
    ]
    schemas = [pa.schema({"": data_type}) for data_type in types]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        raise InputError(
            f"{label}: column {known_field.name} is {get_type_name(known_field.type)} in one part and"
            f" {get_type_name(other)} in another. Declare its type in CREATE TABLE."
        ) from None
