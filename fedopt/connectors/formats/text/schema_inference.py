"""Infers the schema of a text input block by block, and decodes its blocks with the result."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from fedopt.connectors.batch_utils import build_record_batch
from fedopt.connectors.casting.json_text import needs_exact_numbers
from fedopt.connectors.casting.name_matching import (
    find_case_collisions,
    group_keys_by_column,
    normalize_identifier,
)
from fedopt.connectors.casting.schema_adapter import cast_column
from fedopt.connectors.casting.schemas import create_no_columns_error, is_number, resolve_schema
from fedopt.connectors.casting.value_format import DEFAULT_VALUE_FORMAT
from fedopt.connectors.formats.text.blocks import Block
from fedopt.connectors.formats.text.column_inference import ColumnInference, MemberInferences
from fedopt.connectors.formats.text.parser import ParsedColumns, TextParser, TextProvenance
from fedopt.connectors.formats.text.type_candidates import create_ambiguity_error, list_type_candidates
from fedopt.connectors.input_errors import wrap_input_errors
from fedopt.connectors.options import ConnectorOptions
from fedopt.connectors.source_batch import RowError, RowErrors, SourceBatch
from fedopt.execution.batch import find_true_rows

_LEADING_ZERO = r"^\s*[+-]?0\d"
_GROUPED_THOUSANDS = r"^\s*-?[1-9]\d{0,2}\.\d{3}\s*$"


class InferenceStep(NamedTuple):
    """The result of adding one block to a `SchemaInferrer`."""

    inferrer: SchemaInferrer
    parsed_columns: dict[str, pa.Array]
    """The columns that were parsed, as text or cast, by normalized name. Empty if a record is malformed."""


@dataclass(frozen=True)
class SchemaInferrer:
    """The immutable inference state of all columns of an input."""

    declared: pa.Schema
    options: ConnectorOptions
    members: MemberInferences = field(default_factory=MemberInferences)
    is_partial: bool = False
    """Whether it covers only the first rows, as of an unbounded input."""

    @cached_property
    def columns(self) -> dict[str, ColumnInference]:
        """The state of each column that has occurred, by name, in the input's order."""
        declared_names = {normalize_identifier(name): name for name in self.declared.names}
        columns = self.members.group_columns(self.declared.names)
        return {
            declared_names.get(normalize_identifier(name), name): inference
            for name, inference in columns.items()
        }

    @property
    def untyped_paths(self) -> list[tuple[str, ...]]:
        """The columns and members that are text because they have had no value."""
        paths: list[tuple[str, ...]] = []
        for name, inference in self.columns.items():
            paths += inference.find_untyped_paths((name,))
        return paths

    @property
    def is_final(self) -> bool:
        """Whether the input has exactly the declared columns, and the value format of each is known."""
        has_declared_columns = self.columns.keys() == set(self.declared.names)
        return has_declared_columns and all(inference.is_final for inference in self.columns.values())

    def add_block(self, parser: TextParser, block: Block, *, parses_all: bool = False) -> InferenceStep:
        """Return the state updated with the records of `block`, and the columns that were parsed.

        Columns whose type is final are parsed only if `parses_all`. A malformed record may raise
        `InputError`; see `_check_parse_errors`.
        """
        if parses_all and self._json_schema:
            table = parser.parse_typed(block, self._json_schema)
            if table:
                by_key = self.members.by_key
                return self._add_values(
                    {key: inference.root_shape for key, inference in by_key.items()},
                    {key: values.combine_chunks() for key, values in zip(by_key, table.columns, strict=True)},
                )
        shapes = parser.find_shapes(block)
        inferrer = self._add_keys(shapes, parser.find_case_sensitive_keys(block, shapes))
        keys = [key for key in shapes if parses_all or not inferrer.members.by_key[key].is_final]
        if shapes and not keys:
            return inferrer._add_values(shapes, {})
        parsed = parser.parse_fields(block, keys)
        self._check_parse_errors(parser, block, parsed.errors)
        step = inferrer._add_values(shapes, dict(zip(keys, parsed.columns, strict=True)))
        return step._replace(parsed_columns={}) if parsed.errors else step

    def merge(self, other: SchemaInferrer) -> SchemaInferrer:
        """Return the state after the blocks of both `self` and `other`."""
        return replace(self, members=self.members.merge(other.members))

    def reset_counts(self) -> SchemaInferrer:
        """Return a copy that has counted no value, so that merging it with `self` counts none twice."""
        return replace(self, members=self.members.reset_counts())

    def build_schema(self, label: str) -> pa.Schema:
        """Return the schema of the input `label`: the declared columns, then the inferred ones.

        Raise `InputError` if there is no column or, unless `is_partial`, if the records lack a declared
        column.
        """
        if not self.columns and not self.declared:
            raise create_no_columns_error(label)
        fields = [pa.field(name, inference.best_candidate.type) for name, inference in self.columns.items()]
        if self.is_partial or not fields:
            fields += [column for column in self.declared if column.name not in self.columns]
        return resolve_schema(label, self.declared, pa.schema(fields))

    def decode_block(self, parser: TextParser, block: Block, schema: pa.Schema) -> SourceBatch:
        """Return the records of `block` cast to the columns of `schema`, with row errors and provenance."""
        batch, errors = self.cast_columns(parser.label, self.parse_columns(parser, block, schema), schema)
        return SourceBatch.from_batch(batch, errors, TextProvenance(parser, block))

    def parse_columns(self, parser: TextParser, block: Block, schema: pa.Schema) -> ParsedColumns:
        """Parse the columns of `schema` from `block` as uncast text, matching keys that differ in case."""
        with wrap_input_errors(parser.label):  # The parser of a plug-in may raise any exception.
            return parser.parse_columns(block, schema, self._column_names, self.members.by_key)

    def cast_columns(
        self, label: str, parsed: ParsedColumns, schema: pa.Schema
    ) -> tuple[pa.RecordBatch, RowErrors]:
        """Cast `parsed` to `schema` with the inferred value formats, and return the batch and its row errors.

        Raise `InputError`, naming the input `label`, if a column's date order or decimal separator is
        ambiguous.
        """
        columns = []
        errors = dict(parsed.errors)
        for text, column in zip(parsed.columns, schema, strict=True):
            inference = self._get_inference(column.name)
            # Ambiguity is reported here and not during inference, since most queries read few columns.
            if inference.is_ambiguous:
                raise create_ambiguity_error(label, column, inference.example)
            if self._has_ambiguous_points(inference):
                example = _find_grouped_thousands(text)
                if example:
                    raise create_ambiguity_error(label, column, example)
            if self.is_partial and not inference.is_declared and is_number(column.type):
                errors = _find_leading_zeros(text, column) | errors
            columns.append(
                cast_column(
                    text, column, self.options.source_options, errors, inference.best_candidate.value_format
                )
            )
        return build_record_batch(columns, schema, parsed.row_count), errors

    def can_reuse_column(self, parsed_type: pa.DataType | None, column: pa.Field) -> bool:
        """Return whether values cached as `parsed_type` can be cast to `column` instead of parsing again.

        They cannot if later blocks changed the column's type or value format, if the column needs its exact
        JSON text, or if `parsed_type` is None, which means not cached.
        """
        inference = self._get_inference(column.name)
        if normalize_identifier(column.name) in self.members.case_sensitive_keys or _needs_json_text(
            inference, column
        ):
            return False
        if parsed_type == pa.string():
            return True
        has_default_format = inference.best_candidate.value_format == DEFAULT_VALUE_FORMAT
        return bool(
            parsed_type == column.type and has_default_format and not self._has_ambiguous_points(inference)
        )

    @cached_property
    def _declared_types(self) -> dict[str, pa.DataType]:
        """The type of each declared column, by normalized name."""
        return {normalize_identifier(column.name): column.type for column in self.declared}

    @cached_property
    def _column_names(self) -> list[str]:
        """The names of the declared columns, followed by those of the other columns that have occurred."""
        return list(dict.fromkeys([*self.declared.names, *self.columns]))

    @cached_property
    def _json_schema(self) -> pa.Schema | None:
        """The schema for `TextParser.parse_typed`.

        It is None if a key has no `json_type`, or if `members.has_unresolved_case`.
        """
        types = {key: inference.json_type for key, inference in self.members.by_key.items()}
        if self.members.has_unresolved_case or any(data_type is None for data_type in types.values()):
            return None
        return pa.schema(types)

    def _create_inference(self, name: str) -> ColumnInference:
        """Return the initial state of the column `name`, restricted to its declared type, if any."""
        declared_type = self._declared_types.get(normalize_identifier(name))
        return ColumnInference(
            list_type_candidates(declared_type, self.options), is_declared=declared_type is not None
        )

    def _get_inference(self, name: str) -> ColumnInference:
        """Return the state of the column `name`, or an initial state if it has not occurred."""
        return self.columns.get(name) or self._create_inference(name)

    def _add_keys(self, keys: Collection[str], case_sensitive_keys: frozenset[str]) -> SchemaInferrer:
        """Return a copy that has an inference state for each of the record `keys`.

        `case_sensitive_keys` are further normalized keys whose case variants are separate columns. The state
        of a known key is reset if the key starts or ceases to belong to a declared column.
        """
        by_key = dict(self.members.by_key)
        case_sensitive_keys |= self.members.case_sensitive_keys
        if by_key.keys() >= set(keys) and case_sensitive_keys == self.members.case_sensitive_keys:
            return self
        all_keys = dict.fromkeys([*by_key, *keys])
        for name, column_keys in group_keys_by_column(
            all_keys, case_sensitive_keys, self.declared.names
        ).items():
            is_declared = normalize_identifier(name) in self._declared_types
            for key in column_keys:
                if key not in by_key or by_key[key].is_declared != is_declared:
                    by_key[key] = self._create_inference(name)
        return replace(
            self, members=MemberInferences({key: by_key[key] for key in all_keys}, case_sensitive_keys)
        )

    def _add_values(self, shapes: Mapping[str, object], columns: Mapping[str, pa.Array]) -> InferenceStep:
        """Return the state updated with one block, whose JSON `shapes` and parsed `columns` are given by key.

        A key that is absent from `columns` contributes only its shape. The step's `parsed_columns` omit keys
        that differ from another key only in case.
        """
        by_key = dict(self.members.by_key)
        colliding_keys = find_case_collisions(shapes)
        no_values = pa.nulls(0, pa.string())
        parsed_columns = {}
        for key, shape in shapes.items():
            by_key[key], values = by_key[key].add_values(columns.get(key, no_values), shape)
            if key in columns and normalize_identifier(key) not in colliding_keys:
                parsed_columns[normalize_identifier(key)] = values
        return InferenceStep(replace(self, members=replace(self.members, by_key=by_key)), parsed_columns)

    def _check_parse_errors(self, parser: TextParser, block: Block, errors: RowErrors) -> None:
        """Raise `InputError` for the first of `errors`, the parse errors of `block` by row index.

        Do not raise if the source is lenient. If `is_partial`, raise only if the first row of `block` is
        malformed and no column is known yet.
        """
        if not errors or self.options.source_options.is_lenient:
            return
        if self.is_partial and (self.columns or 0 not in errors):
            return  # An unbounded source reports it at run time, after the results of the earlier rows.
        row = min(errors)
        raise errors[row].to_input_error(TextProvenance(parser, block).get_locations([row])[0])

    def _has_ambiguous_points(self, inference: ColumnInference) -> bool:
        """Return whether 1.234 may mean 1234 in the column of `inference`, as another has decimal commas."""
        return (
            is_number(inference.best_candidate.type)
            and inference.best_candidate.value_format == DEFAULT_VALUE_FORMAT
            and "decimal_separator" not in self.options.values
            and any(
                other.best_candidate.value_format.decimal_separator == "," and not other.is_ambiguous
                for other in self.columns.values()
            )
        )


def _needs_json_text(inference: ColumnInference, column: pa.Field) -> bool:
    """Return whether `column` needs its JSON text, since inference unquotes and rounds values."""
    if inference.root_shape is None or not inference.is_declared:
        return False
    return needs_exact_numbers(column) or (
        inference.root_shape == "DOUBLE" and pa.types.is_integer(column.type)
    )


def _find_leading_zeros(text: pa.Array, column: pa.Field) -> dict[int, RowError]:
    """Return an error for each value such as 007, which in the sample would have made `column` text."""
    error = RowError(
        "a number would lose this value's leading zero",
        "Declare the column's type in CREATE TABLE.",
        column.name,
    )
    return dict.fromkeys(find_true_rows(pc.match_substring_regex(text, _LEADING_ZERO)).tolist(), error)


def _find_grouped_thousands(text: pa.Array) -> str | None:
    """Return the first value of `text` with a point if all those values look like 1.234, else None."""
    values = text.filter(pc.match_substring(text, "."))
    if len(values) and not pc.match_substring_regex(values, _GROUPED_THOUSANDS).false_count:
        return str(values[0])
    return None
