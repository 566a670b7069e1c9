"""Splits JSON text one level at a time, into text, because DuckDB's conversion of the members would round.

A member comes out as JSON text if its field is JSON or VARIANT. Otherwise strings lose their quotes.
"""

import collections
import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedopt.common.duckdb_connection import quote_text
from fedopt.connectors.casting.checked_casts import evaluate_sql
from fedopt.connectors.casting.name_matching import find_case_collisions
from fedopt.connectors.casting.schemas import get_member_fields
from fedopt.plan.types import get_type_annotation

TEXT_FIELD = pa.field("text", pa.string())
MAX_DEPTH = 30
"""The maximum nesting of an inferred type. Arrow exchanges at most 64 levels, and a query may add some."""

# DuckDB parses a number with a fraction or exponent as a double, which is exact up to 15 digits.
_LONG_NUMBER = "|".join([*(rf"\d{{{count}}}\.\d{{{16 - count}}}" for count in range(1, 16)), r"\d{16}\.\d"])
_LONG_NUMBER += r"|\d{16}[eE][+-]?\d"
_STRING_OR_LONG_NUMBER = rf'("(?:[^"\\]|\\.)*")|(-?\d*(?:{_LONG_NUMBER})\d*(?:[eE][+-]?\d+)?)'
# These are noncharacters, which Unicode reserves for internal use.
_NUMBER_START = "\ufdd0"
_NUMBER_END = "\ufdd1"
_QUOTED_NUMBER = f'"?{_NUMBER_START}([-+.eE0-9]+){_NUMBER_END}"?'


class JsonMember(NamedTuple):
    """A member to extract from JSON objects, and the field that it will be cast to."""

    keys: Sequence[str]
    """The value is that of the first key that the object has."""
    field: pa.Field = TEXT_FIELD


def is_json_field(field: pa.Field) -> bool:
    """Return whether the text of a value of `field` is JSON even if the value is a string."""
    sql_type = get_type_annotation(field)
    return sql_type is not None and sql_type.name in ("JSON", "VARIANT")


def needs_exact_numbers(field: pa.Field) -> bool:
    """Return whether `field`, at any depth, holds numbers that a double would round."""
    if pa.types.is_decimal(field.type) or is_json_field(field):
        return True
    return any(map(needs_exact_numbers, get_member_fields(field)))


def list_keys(objects: pa.Array) -> list[str]:
    """Return the distinct top-level keys of the JSON `objects`."""
    if not len(objects):
        return []
    return list(evaluate_sql("DISTINCT unnest(json_keys(value))", objects).to_pylist())


def find_shape(objects: pa.Array) -> object:
    """Return the combined shape of `objects`, as DuckDB's `json_group_structure` reports it."""
    return parse_shape(evaluate_sql("json_group_structure(value::JSON)", objects)[0].as_py() or '"NULL"')


def parse_shape(text: str) -> object:
    """Parse `text`, a result of DuckDB's `json_structure`, into dicts, lists and type names.

    A top-level member nested deeper than `MAX_DEPTH` gets the shape JSON, so it stays text. Raise
    `duckdb.InvalidInputException` if `text` exceeds Python's recursion limit.
    """
    try:
        shape = json.loads(text)
    except RecursionError:
        raise duckdb.InvalidInputException("the JSON is nested too deeply") from None
    if not isinstance(shape, dict):
        return shape
    return {key: member if _is_within_depth(member, MAX_DEPTH) else "JSON" for key, member in shape.items()}


def _is_within_depth(shape: object, max_depth: int) -> bool:
    """Return whether `shape` has at most `max_depth` levels of nested objects and arrays."""
    if not isinstance(shape, dict | list):
        return True
    members = shape.values() if isinstance(shape, dict) else shape
    return max_depth > 0 and all(_is_within_depth(member, max_depth - 1) for member in members)


def find_case_sensitive_keys(objects: pa.Array, keys: Iterable[str]) -> frozenset[str]:
    """Return the normalized `keys` that occur in several case variants within one of the JSON `objects`."""
    collisions = find_case_collisions(keys)
    if not collisions:
        return frozenset()
    tests = (
        f"bool_or(len(list_intersect(json_keys(value), [{', '.join(map(quote_text, variants))}])) > 1)"
        for variants in collisions.values()
    )
    results = evaluate_sql(f"[{', '.join(tests)}]", objects)[0].as_py()
    return frozenset(key for key, is_sensitive in zip(collisions, results, strict=True) if is_sensitive)


def extract_members(objects: pa.Array, members: Sequence[JsonMember]) -> list[pa.Array]:
    """Return one text column for each of `members`, extracted from the JSON `objects`.

    An absent member is NULL. Numbers keep all digits if the member's field needs them. A malformed object
    raises `duckdb.Error`, even if `members` is empty.
    """
    if not len(objects):
        return [pa.nulls(0, pa.string()) for _ in members]
    columns = _extract_columns(objects, members)
    indices = [index for index, column in enumerate(columns) if _may_be_rounded(column, members[index].field)]
    quoted = _quote_long_numbers(objects) if indices else objects
    if quoted is not objects:
        exact_columns = _extract_columns(quoted, [members[index] for index in indices])
        for index, column in zip(indices, exact_columns, strict=True):
            columns[index] = _unquote_long_numbers(column)
    return [
        decode_json_strings(column, member.field) for column, member in zip(columns, members, strict=True)
    ]


def extract_elements(arrays: pa.Array, field: pa.Field = TEXT_FIELD) -> pa.ListArray:
    """Return the JSON `arrays` as lists of text, whose elements will be cast to `field`."""
    quoted = _quote_long_numbers(arrays) if _may_be_rounded(arrays, field) else arrays
    lists = evaluate_sql(f"""from_json(value, '["{_get_text_type(field)}"]')""", quoted)
    elements = lists.values if quoted is arrays else _unquote_long_numbers(lists.values)
    return pa.ListArray.from_arrays(lists.offsets, decode_json_strings(elements, field), mask=lists.is_null())


def extract_entries(objects: pa.Array, field: pa.Field) -> pa.MapArray:
    """Return the JSON `objects` as maps of text, whose values will be cast to `field`."""
    quoted = _quote_long_numbers(objects) if needs_exact_numbers(field) else objects
    maps = evaluate_sql(f"""from_json(value, '"MAP(VARCHAR, {_get_text_type(field)})"')""", quoted)
    items = decode_json_strings(maps.items if quoted is objects else _unquote_long_numbers(maps.items), field)
    return pa.MapArray.from_arrays(maps.offsets, maps.keys, items, mask=maps.is_null())


def decode_json_strings(text: pa.Array, field: pa.Field) -> pa.Array:
    """If `field` is JSON, replace each string of `text` that holds a JSON object or array by that value."""
    sql_type = get_type_annotation(field)
    if not sql_type or sql_type.name != "JSON":
        return text
    is_encoded = pc.match_substring_regex(text, r'^"[\[{]')
    if not is_encoded.true_count:
        return text
    # Invalid JSON stays as it is, for the conversion to report its row.
    expression = "TRY(CASE WHEN json_valid(value ->> '$') THEN value ->> '$' END)"
    decoded = evaluate_sql(expression, pc.if_else(is_encoded, text, None))
    return pc.coalesce(decoded, text)


def _get_text_type(field: pa.Field) -> str:
    """Return the SQL type in which to extract a member for `field`: JSON, or VARCHAR to unquote strings."""
    return "JSON" if is_json_field(field) else "VARCHAR"


def _extract_columns(objects: pa.Array, members: Sequence[JsonMember]) -> list[pa.Array]:
    """Return one text column for each of `members`, as DuckDB extracts it, so long numbers may be rounded."""
    columns: dict[int, pa.Array] = {}
    # A structure may not have keys that differ only in case, so each repetition takes another pass.
    passes: list[dict[str, int]] = [{}]
    repeat_counts = collections.Counter[str]()
    for index, (keys, field) in enumerate(members):
        if len(keys) != 1 or not keys[0]:
            columns[index] = _extract_first_key(objects, keys, field)
            continue
        pass_index = repeat_counts[keys[0].lower()]
        repeat_counts[keys[0].lower()] += 1
        if pass_index == len(passes):
            passes.append({})
        passes[pass_index][keys[0]] = index
    for indices in passes:
        structure = {key: _get_text_type(members[index].field) for key, index in indices.items()}
        literal = quote_text(json.dumps(structure or {"unused": "VARCHAR"}))
        extracted = evaluate_sql(f"from_json(value, {literal})", objects).flatten()
        columns.update(zip(indices.values(), extracted, strict=False))
    return [columns[index] for index in range(len(members))]


def _extract_first_key(objects: pa.Array, keys: Sequence[str], field: pa.Field) -> pa.Array:
    """Return, for each of the JSON `objects`, the text of the first of `keys` that it has, else NULL.

    Strings keep their quotes only if `field` is JSON or VARIANT.
    """
    if not keys:
        return pa.nulls(len(objects), pa.string())
    template = "nullif((value -> {})::VARCHAR, 'null')" if is_json_field(field) else "value ->> {}"
    pointers = (quote_text("/" + key.replace("~", "~0").replace("/", "~1")) for key in keys)
    cases = (f"WHEN json_exists(value, {pointer}) THEN {template.format(pointer)}" for pointer in pointers)
    return evaluate_sql(f"CASE {' '.join(cases)} END", objects)


def _may_be_rounded(text: pa.Array, field: pa.Field) -> bool:
    """Return whether parsing the numbers in `text` as doubles could lose digits that `field` holds."""
    if pa.types.is_integer(field.type):  # As 9007199254740993.0 would be.
        return bool((np.frombuffer(text.buffers()[2] or b"", np.uint8) == ord(".")).any())
    return needs_exact_numbers(field)


def _quote_long_numbers(text: pa.Array) -> pa.Array:
    """Quote each number in the JSON `text` that a double may round, so that DuckDB keeps its digits.

    The digits are enclosed in `_NUMBER_START` and `_NUMBER_END`. Return the same object `text` if it has no
    such number.
    """
    if not pc.match_substring_regex(text, _LONG_NUMBER).true_count:
        return text
    # RE2 has no conditional replacement, so strings get an empty marked string, which is then removed.
    marked = pc.replace_substring_regex(text, _STRING_OR_LONG_NUMBER, f'\\1"{_NUMBER_START}\\2{_NUMBER_END}"')
    return pc.replace_substring(marked, f'"{_NUMBER_START}{_NUMBER_END}"', "")


def _unquote_long_numbers(text: pa.Array) -> pa.Array:
    """Return `text` with the numbers that `_quote_long_numbers` quoted restored to bare digits."""
    return pc.replace_substring_regex(text, _QUOTED_NUMBER, r"\1")
