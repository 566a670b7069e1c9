"""Splits the text of nested values one level deep. Each value is JSON, or a literal as DuckDB prints it."""

import functools
from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from fedopt.common.duckdb_connection import ERRORS, quote_name
from fedopt.connectors.casting.checked_casts import cast_with_sql, evaluate_sql
from fedopt.connectors.casting.json_text import (
    JsonMember,
    extract_elements,
    extract_entries,
    extract_members,
    list_keys,
)
from fedopt.connectors.casting.name_matching import match_keys
from fedopt.connectors.casting.schemas import get_member_fields


def split_nested_text(text: pa.Array, target: pa.Field) -> pa.Array:
    """Return a list, map or struct like `target` whose members are text.

    Invalid `text` raises `CastError`.
    """
    fields = get_member_fields(target)
    if pa.types.is_map(target.type):
        extract = functools.partial(extract_entries, field=fields[1])
        return _split_text(text, _find_json_objects(text), extract, "MAP(VARCHAR, VARCHAR)")
    if pa.types.is_struct(target.type):
        members = ", ".join(f"{quote_name(field.name)} VARCHAR" for field in fields)
        extract = functools.partial(split_objects, fields=fields)
        return _split_text(text, _find_json_objects(text), extract, f"STRUCT({members})")
    is_json = pc.starts_with(text, "[")
    if not _has_only_primitives(fields[0]):
        # Without a string, an array is also a literal, and as one it preserves the text of 1.10.
        is_json = pc.and_(is_json, pc.or_(pc.match_substring(text, '"'), pc.equal(text, "[]")))
    return _split_text(text, is_json, functools.partial(extract_elements, field=fields[0]), "VARCHAR[]")


def _has_only_primitives(field: pa.Field) -> bool:
    """Return whether every leaf of `field`, at any depth, has a fixed-width primitive Arrow type."""
    members = get_member_fields(field)
    return all(map(_has_only_primitives, members)) if members else bool(pa.types.is_primitive(field.type))


def _find_json_objects(text: pa.Array) -> pa.BooleanArray:
    """Return a mask of the values of `text` that start like a JSON object, not a DuckDB literal."""
    is_compact = pc.starts_with(text, '{"')
    return pc.match_substring_regex(text, r'^\{\s*["}]') if is_compact.false_count else is_compact


def split_objects(objects: pa.Array, fields: list[pa.Field]) -> pa.StructArray:
    """Return the JSON `objects` as structs with the text of each of `fields`."""
    names = [field.name for field in fields]
    keys = match_keys(list_keys(objects), names)
    columns = extract_members(objects, [JsonMember(keys[field.name], field) for field in fields])
    return pa.StructArray.from_arrays(columns, names, mask=objects.is_null())


def _split_text(
    text: pa.Array, is_json: pa.BooleanArray, split_json: Callable[[pa.Array], pa.Array], literal_type: str
) -> pa.Array:
    """Split each nested value of `text` into text members, as JSON or as a DuckDB literal.

    `split_json` handles the rows where `is_json` is true and the JSON is valid. The other rows are cast to
    the SQL type `literal_type`, and raise `CastError` if that fails.
    """

    def split_literals(literals: pa.Array) -> pa.Array:
        return cast_with_sql(f"TRY_CAST(value AS {literal_type})", literals)

    if not is_json.true_count:
        return split_literals(text)
    try:
        from_json = split_json(pc.if_else(is_json, text, None) if is_json.false_count else text)
    except ERRORS:
        is_json = pc.and_(is_json, evaluate_sql("json_valid(value)", text))
        from_json = split_json(pc.if_else(is_json, text, None))
    if not is_json.false_count:
        return from_json
    return pc.if_else(
        is_json, from_json, split_literals(pc.if_else(is_json, None, text)).cast(from_json.type)
    )
