"""Conversion from and to the scalar DuckDB types that an Arrow type does not identify, such as UUID."""

import pyarrow as pa
import pyarrow.compute as pc

from fedopt.connectors.casting.checked_casts import cast_with_sql, evaluate_sql, require_all, require_match
from fedopt.connectors.casting.schemas import is_text
from fedopt.plan.types import SqlType, from_field, get_type_annotation, is_annotated

_CANONICAL_UUID = "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"
_INTEGER_TYPES = ("HUGEINT", "UHUGEINT", "BIGNUM")


def decode_source(values: pa.Array, source: pa.Field, target: pa.Field) -> pa.Array:
    """Decode `values` of the field `source` from their storage form, for a cast to `target`.

    VARIANT becomes text or JSON, GEOMETRY becomes WKT (WKB for a binary `target`), and an Arrow extension
    type is unwrapped. Other `values` are returned unchanged.
    """
    is_extension = isinstance(values.type, pa.BaseExtensionType)
    if is_extension and not values.type.extension_name.startswith(("arrow.", "geoarrow.wkb")):
        return values.storage
    source_type = from_field(source)
    target_type = get_type_annotation(target)
    if not _is_stored_as(values, source_type):
        return values
    if source_type.name == "VARIANT":
        is_json = pa.types.is_nested(target.type) or (target_type and target_type.name == "JSON")
        value = source_type.build_import_sql("value")
        text = f"CAST({value} AS JSON)::VARCHAR" if is_json else f"CAST({value} AS VARCHAR)"
        return evaluate_sql(f"CASE WHEN {value} IS NOT NULL THEN {text} END", _get_storage(values))
    if source_type.is_geometry:
        storage = _get_storage(values).cast(pa.binary())
        return (
            storage
            if pa.types.is_binary(target.type)
            else evaluate_sql("st_astext(st_geomfromwkb(value))", storage)
        )
    if is_extension:
        return evaluate_sql(source_type.build_export_sql("value"), values)
    return values


def get_unchanged_values(values: pa.Array, source: pa.Field, target: pa.Field) -> pa.Array | None:
    """Return `values` in the Arrow type of `target` if `source` is annotated with the same DuckDB type.

    Return None if they need a cast: an annotation is missing, the DuckDB types differ, or `values` are stored
    in another form, such as text.
    """
    target_type = get_type_annotation(target)
    if target_type is None or not is_annotated(source):
        return None
    source_type = from_field(source)
    if source_type != target_type:
        return None
    if values.type == target.type:
        try:
            return values.view(target.type)  # This restores the nested fields' metadata.
        except pa.ArrowInvalid:  # Parquet's reader pads a NULL array's non-nullable children with NULLs.
            return evaluate_sql(target_type.build_export_sql("value"), values, field=source)
    if get_type_annotation(source):  # Stored in another form, such as text.
        return None
    return evaluate_sql(target_type.build_export_sql("value"), values, field=source).cast(target.type)


def convert_to_logical(values: pa.Array, sql_type: SqlType, time_zone: str) -> pa.Array:
    """Cast the non-text `values` to `sql_type`, raising `CastError` for those that do not convert."""
    if sql_type.name == "JSON":
        return evaluate_sql("CAST(to_json(value) AS VARCHAR)", values, time_zone)
    if sql_type.name == "VARIANT":
        return evaluate_sql("CAST(value AS VARIANT)", values)
    if sql_type.is_geometry and not pa.types.is_nested(values.type):
        return cast_with_sql(sql_type.build_cast_sql("try(st_geomfromwkb(value))"), values)
    is_binary = pa.types.is_binary(values.type) or pa.types.is_fixed_size_binary(values.type)
    if is_binary and sql_type.name in ("UUID", "BIT"):
        return cast_with_sql(sql_type.build_export_sql(f"TRY_CAST(value AS {sql_type.name})"), values)
    return parse_logical(evaluate_sql("CAST(value AS VARCHAR)", values), sql_type, time_zone)


def parse_logical(text: pa.Array, sql_type: SqlType, time_zone: str) -> pa.Array:
    """Parse `text` as `sql_type`, raising `CastError` for invalid values.

    For VARIANT, text that is not valid JSON becomes a string. `time_zone` is the session time zone.
    """
    if sql_type.name == "JSON":
        require_all(evaluate_sql("json_valid(value)", text))
        return text
    if sql_type.name == "VARIANT":
        return evaluate_sql(
            "CASE WHEN json_valid(value) THEN value::JSON::VARIANT ELSE value::VARIANT END",
            text,
        )
    if sql_type.name == "UUID" and not pc.match_substring_regex(text, _CANONICAL_UUID).false_count:
        return text
    if sql_type.name in _INTEGER_TYPES:  # DuckDB's cast would round 0.5.
        require_match(text, r"^[+-]?\d+(\.0*|[eE]\+?\d+)?$")
    value = (
        f"try(CAST(value AS {sql_type.name}))"
        if sql_type.is_geometry
        else f"TRY_CAST(value AS {sql_type.name})"
    )
    return cast_with_sql(sql_type.build_export_sql(value), text, time_zone)


def parse_blob(text: pa.Array) -> pa.Array:
    r"""Parse `text` with `\xFF` escapes, as DuckDB writes a BLOB. Other text stands for its UTF-8 bytes."""
    if not pc.match_substring(text, "\\x").true_count:
        return text.cast(pa.binary())
    return evaluate_sql("coalesce(TRY_CAST(value AS BLOB), encode(value))", text)


def _is_stored_as(values: pa.Array, sql_type: SqlType) -> bool:
    """Return whether `values` are in the storage form of `sql_type`, not text that is annotated with it."""
    return not is_text(values.type) or is_text(sql_type.arrow)


def _get_storage(values: pa.Array) -> pa.Array:
    """Return the storage array of `values` if they have an Arrow extension type, else `values`."""
    return values.storage if isinstance(values.type, pa.BaseExtensionType) else values
