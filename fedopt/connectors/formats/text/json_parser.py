"""Parses JSON Lines. DuckDB parses each line separately, so a malformed line does not affect the next."""

import contextlib
import functools
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from fedopt.common.duckdb_connection import ERRORS, get_error_message
from fedopt.connectors.casting.checked_casts import evaluate_sql
from fedopt.connectors.casting.json_text import (
    JsonMember,
    extract_members,
    find_case_sensitive_keys,
    find_shape,
    list_keys,
)
from fedopt.connectors.casting.name_matching import find_case_collisions, match_keys
from fedopt.connectors.formats.text.blocks import Block
from fedopt.connectors.formats.text.parser import ParsedColumns, RawRecords, TextParser
from fedopt.connectors.source_batch import RowError, RowErrors
from fedopt.errors import InputError
from fedopt.execution.batch import find_true_rows


class JsonParser(TextParser):
    """Parses one JSON object per line."""

    has_json_records = True
    cost_name = "json"
    _record_advice = "Each line must hold one whole JSON object."

    def split_records(self, block: Block) -> RawRecords:
        lines = block.split_lines()
        if not pc.starts_with(lines, "{").false_count:
            return RawRecords(lines, block.first_line + np.arange(len(lines)))
        is_nonblank = pc.match_substring_regex(lines, r"\S")
        return RawRecords(lines.filter(is_nonblank), block.first_line + find_true_rows(is_nonblank))

    def find_shapes(self, block: Block) -> Mapping[str, object]:
        shapes, _ = self._apply_to_objects(block, _find_field_shapes)
        return shapes

    def parse_fields(self, block: Block, keys: Sequence[str]) -> ParsedColumns:
        members = [JsonMember([key]) for key in keys]
        return self._extract_columns(block, lambda objects: extract_members(objects, members))

    def parse_columns(
        self, block: Block, schema: pa.Schema, column_names: Sequence[str], known_keys: Collection[str]
    ) -> ParsedColumns:
        # A key that equals its column's name takes precedence, even if it first occurs in this block.
        new_keys = [name for name in schema.names if name not in known_keys and _has_string(block, name)]
        keys = [*known_keys, *new_keys]
        return self._extract_columns(
            block, lambda objects: _extract_matching_members(objects, schema, column_names, keys)
        )

    def parse_typed(self, block: Block, schema: pa.Schema) -> pa.Table | None:
        # Arrow's parser rejects any other key or type of value, and is faster than finding the shapes.
        try:
            table = pyarrow.json.read_json(
                pa.BufferReader(block.data),
                pyarrow.json.ReadOptions(use_threads=False, block_size=len(block.data) + 1),
                pyarrow.json.ParseOptions(schema, unexpected_field_behavior="error"),
            )
        except pa.ArrowInvalid:
            return None
        texts = self.split_records(block).texts
        has_one_object_per_line = len(texts) == table.num_rows and not pc.starts_with(texts, "{").false_count
        return table if has_one_object_per_line and block.is_utf8() else None

    def find_case_sensitive_keys(self, block: Block, keys: Collection[str]) -> frozenset[str]:
        if not find_case_collisions(keys):
            return frozenset()
        sensitive_keys, _ = self._apply_to_objects(
            block, lambda objects: find_case_sensitive_keys(objects, keys)
        )
        return sensitive_keys

    def count_max_values(self, block: Block) -> int:
        """Return an upper bound on the non-NULL values in `block`: the count of keys not followed by null."""
        codes = np.frombuffer(block.data + b"  ", np.uint8)
        colons = np.flatnonzero(codes == ord(":"))
        colons = colons[codes[colons - 1] <= ord('"')]  # After a key, or after white space.
        first_codes = codes[colons + 1 + (codes[colons + 1] == ord(" "))]
        return int(np.count_nonzero(first_codes != ord("n")))

    def group_rows_by_shape(self, block: Block) -> Iterator[tuple[object, Sequence[int]]]:
        """Yield each distinct JSON structure in `block`, with the indices of the rows that have it."""
        row_shapes, _ = self._apply_to_objects(
            block, functools.partial(evaluate_sql, "json_structure(value)::VARCHAR")
        )
        encoded_shapes = row_shapes.dictionary_encode()
        indices = encoded_shapes.indices.to_numpy()
        groups = np.split(np.argsort(indices, kind="stable"), np.cumsum(np.bincount(indices))[:-1])
        for shape, rows in zip(encoded_shapes.dictionary.to_pylist(), groups, strict=True):
            yield json.loads(shape), rows.tolist()

    def _extract_columns(self, block: Block, extract: Callable[[pa.Array], list[pa.Array]]) -> ParsedColumns:
        """Return the columns that `extract` computes from the objects of `block`, with the row errors."""
        parsed, errors = self._apply_to_objects(
            block, lambda objects: ParsedColumns(extract(objects), len(objects), {})
        )
        return parsed._replace(errors=errors)

    def _apply_to_objects[T](self, block: Block, function: Callable[[pa.Array], T]) -> tuple[T, RowErrors]:
        """Return the result of `function` for the JSON objects of `block`, and the errors by row index.

        Malformed records are searched for only if a quick check or `function` fails. `function` then receives
        them as empty objects, so it may be called twice. Raise `InputError` if that call fails too.
        """
        texts, line_numbers = self.split_records(block)
        encoding_errors: dict[int, RowError] = {}
        undecodable_lines = block.find_undecodable_lines()
        if len(undecodable_lines):
            undecodable_rows = line_numbers.searchsorted(block.first_line + undecodable_lines)
            encoding_errors = dict.fromkeys(undecodable_rows.tolist(), self._encoding_error)
            texts = self.split_records(Block(block.data.decode(errors="replace").encode(), 1)).texts
        objects = texts.view(pa.string())
        is_object = pc.starts_with(objects, "{")
        if is_object.false_count:
            is_object = pc.starts_with(pc.ascii_ltrim_whitespace(objects), "{")
        if not encoding_errors and not is_object.false_count:
            with contextlib.suppress(*ERRORS):
                return function(objects), {}
        errors = self._find_syntax_errors(objects, is_object) | encoding_errors
        is_invalid = np.zeros(len(objects), bool)
        is_invalid[list(errors)] = True
        try:
            return function(pc.if_else(is_invalid, "{}", objects)), errors
        except ERRORS as error:
            location = f"{self.label}, line {block.first_line} or a later one"
            raise InputError(f"{location}: {get_error_message(error)}") from None

    def _find_syntax_errors(self, objects: pa.Array, is_object: pa.BooleanArray) -> dict[int, RowError]:
        """Return an error by row index for each of `objects` that is malformed or false in `is_object`."""
        malformed_rows = find_true_rows(evaluate_sql("NOT json_valid(value)", objects)).tolist()
        non_object_rows = find_true_rows(pc.invert(is_object)).tolist()
        errors = dict.fromkeys(malformed_rows, RowError("the JSON is malformed", self._record_advice))
        return errors | dict.fromkeys(non_object_rows, RowError("this is not an object", self._record_advice))


def _find_field_shapes(objects: pa.Array) -> Mapping[str, object]:
    """Return the combined shape of each top-level key of the JSON `objects`, or {} if there is none."""
    shapes = find_shape(objects) if len(objects) else None
    return shapes if isinstance(shapes, dict) else {}


def _has_string(block: Block, text: str) -> bool:
    """Return whether `text` occurs anywhere in `block` as a quoted JSON string, whether key or value."""
    return json.dumps(text, ensure_ascii=False).encode() in block.data


def _extract_matching_members(
    objects: pa.Array, schema: pa.Schema, column_names: Sequence[str], keys: list[str]
) -> list[pa.Array]:
    """Return the text of each column of `schema`, from the keys of the JSON `objects` that match its name.

    `column_names` are all columns of the input, and `keys` are the keys known so far. Rows with a NULL are
    searched for further keys that differ from a column name in case.
    """
    matches = match_keys(keys, column_names)
    members = [JsonMember(matches[field.name] or [field.name], field) for field in schema]
    columns = extract_members(objects, members)
    # DuckDB matches keys exactly, so a NULL may stand for a key that this line has in another case.
    nullable_indices = [index for index, column in enumerate(columns) if column.null_count]
    if not nullable_indices:
        return columns
    has_null = functools.reduce(pc.or_, (columns[index].is_null() for index in nullable_indices))
    matches = match_keys([*keys, *list_keys(objects.filter(has_null))], column_names)
    for index in nullable_indices:
        column_keys = matches[schema[index].name]
        if column_keys and column_keys != members[index].keys:
            [columns[index]] = extract_members(objects, [JsonMember(column_keys, schema[index])])
    return columns
