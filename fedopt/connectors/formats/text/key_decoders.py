"""Decodes the primary key of an upsert table from JSON and CSV message keys."""

import json
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedopt.common.duckdb_connection import quote_text
from fedopt.connectors.casting.checked_casts import evaluate_sql
from fedopt.connectors.casting.name_matching import normalize_identifier
from fedopt.connectors.casting.schema_adapter import cast_column
from fedopt.connectors.formats.decoding import DecodedKeys, KeyDecoder
from fedopt.connectors.formats.text.blocks import Block
from fedopt.connectors.formats.text.json_parser import JsonParser
from fedopt.connectors.formats.text.message_decoders import create_headerless_csv_parser
from fedopt.connectors.formats.text.parser import ParsedColumns
from fedopt.connectors.formats.text.schema_inference import SchemaInferrer
from fedopt.connectors.options import ConnectorOptions
from fedopt.connectors.source_batch import RowError
from fedopt.execution.batch import find_true_rows

_FORMAT_ADVICE = "Check key.format and the PRIMARY KEY."
_INVALID_JSON = RowError("the message key is not a JSON object", _FORMAT_ADVICE)
_INVALID_CSV = RowError("the message key is not one CSV record of the primary-key columns", _FORMAT_ADVICE)


class TextKeyDecoder(KeyDecoder):
    """The base of key decoders that cast text with the table's value formats."""

    def __init__(self, label: str, schema: pa.Schema, options: ConnectorOptions) -> None:
        super().__init__(schema)
        self._label = label
        self._source_options = options.source_options
        self._inferrer = SchemaInferrer(schema, options, is_partial=True)

    def _cast_columns(self, parsed: ParsedColumns) -> DecodedKeys:
        """Cast `parsed` to the primary key's types. The result has both parse errors and cast errors."""
        batch, errors = self._inferrer.cast_columns(self._label, parsed, self.schema)
        return DecodedKeys(batch.columns, dict(errors))

    def _decode_plain_text(self, keys: pa.Array) -> DecodedKeys:
        """Decode each of `keys` as the unquoted text of a single-column primary key, cast to its type.

        For a binary column, the bytes are returned unchanged.
        """
        (column,) = self.schema
        if column.type == pa.binary():
            return DecodedKeys([keys], {})
        errors: dict[int, RowError] = {}
        texts = cast_column(keys, column.with_type(pa.string()), self._source_options, errors)
        return self._cast_columns(ParsedColumns([texts], len(keys), errors))


class JsonKeyDecoder(TextKeyDecoder):
    """Decodes JSON objects.

    A key of one column may also be a JSON string, or text as the option `key` writes.
    """

    def __init__(self, label: str, schema: pa.Schema, options: ConnectorOptions) -> None:
        super().__init__(label, schema, options)
        self._parser = JsonParser(label, options)

    def _decode_non_null(self, keys: pa.Array) -> DecodedKeys:
        """Decode `keys` as JSON objects, one row per key.

        For a primary key of one column, a key that is not a valid object is decoded as a JSON string or as
        plain text. For several columns, it is a row error.
        """
        objects = keys
        if len(self.schema) == 1:
            prefix = f"{{{json.dumps(self.schema.names[0])}:".encode()
            wrapped = pc.binary_join_element_wise(prefix, keys, b"}", b"")
            objects = pc.if_else(pc.starts_with(keys, '"'), wrapped, keys)
        is_object = pc.match_substring_regex(objects, r"^\s*\{")
        columns, errors = self._decode_rows(self._decode_objects, objects, find_true_rows(is_object))
        non_object_rows = find_true_rows(pc.invert(is_object))
        if len(self.schema) > 1:
            return DecodedKeys(columns, errors | dict.fromkeys(non_object_rows.tolist(), _INVALID_JSON))
        malformed_rows = [row for row, error in errors.items() if error is _INVALID_JSON]
        text_rows = np.union1d(non_object_rows, np.array(malformed_rows, np.int64))
        text_columns, text_errors = self._decode_rows(self._decode_plain_text, keys, text_rows)
        errors = {row: error for row, error in errors.items() if error is not _INVALID_JSON}
        return DecodedKeys([pc.coalesce(columns[0], text_columns[0])], errors | text_errors)

    def _decode_objects(self, objects: pa.Array) -> DecodedKeys:
        """Decode `objects` into the key columns. Malformed JSON or an absent field is a row error."""
        lines = pc.replace_substring(objects, "\n", " ").to_numpy(zero_copy_only=False)
        parsed = self._inferrer.parse_columns(self._parser, Block(b"\n".join([*lines, b""]), 1), self.schema)
        columns, errors = self._cast_columns(parsed)
        for name, texts in zip(self.schema.names, parsed.columns, strict=True):
            null_rows = np.setdiff1d(find_true_rows(texts.is_null()), list(parsed.errors))
            if not len(null_rows):
                continue
            # An absent field must not be read as NULL, or a tombstone would delete the wrong row.
            field_names = "list_transform(json_keys(value), lambda name: lower(trim(name)))"
            condition = f"NOT list_contains({field_names}, {quote_text(normalize_identifier(name))})"
            is_absent = evaluate_sql(condition, objects.take(null_rows).cast(pa.string()))
            error = RowError(f"the message key has no field {name}", _FORMAT_ADVICE)
            errors |= dict.fromkeys(null_rows[find_true_rows(is_absent)].tolist(), error)
        return DecodedKeys(columns, errors | dict.fromkeys(parsed.errors, _INVALID_JSON))


class CsvKeyDecoder(TextKeyDecoder):
    """Decodes one CSV record per key."""

    def __init__(self, label: str, schema: pa.Schema, options: ConnectorOptions) -> None:
        super().__init__(label, schema, options)
        self._parser = create_headerless_csv_parser(label, schema, options)

    def _decode_non_null(self, keys: pa.Array) -> DecodedKeys:
        """Decode each of `keys` as one CSV record whose cells are the primary-key columns in order."""
        return self._cast_columns(self._parse_keys(keys.to_pylist()))

    def _parse_keys(self, keys: Sequence[bytes]) -> ParsedColumns:
        """Parse `keys` into text columns with one row per key. A key that is not one record is a row error.

        `keys` are bisected to isolate those that are not exactly one line.
        """
        data = b"\n".join([*keys, b""])
        if len(keys) == 1 or (data.count(b"\n") == len(keys) and b"\r" not in data):
            has_unclosed_quote = len(keys) == 1 and data.count(b'"') % 2 == 1
            parsed = self._parser.parse_fields(Block(data, 1, has_unclosed_quote), self.schema.names)
            if parsed.row_count == len(keys):
                return parsed._replace(errors=dict.fromkeys(parsed.errors, _INVALID_CSV))
            if len(keys) == 1:  # The parser skips a record of NULLs.
                nulls = [pa.nulls(1, pa.string()) for _ in self.schema]
                return ParsedColumns(nulls, 1, {0: _INVALID_CSV} if parsed.row_count else {})
        middle = len(keys) // 2
        left = self._parse_keys(keys[:middle])
        right = self._parse_keys(keys[middle:])
        columns = [pa.concat_arrays(pair) for pair in zip(left.columns, right.columns, strict=True)]
        right_errors = {middle + row: error for row, error in right.errors.items()}
        return ParsedColumns(columns, len(keys), {**left.errors, **right_errors})
