"""Decodes the blocks of an unbounded text input, with a schema that is inferred from its first blocks."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from fedopt.connectors.casting.name_matching import match_keys, normalize_identifier
from fedopt.connectors.formats.decoding import DecodedRows, InferredSchema, PaddedProvenance
from fedopt.connectors.formats.text.blocks import Block
from fedopt.connectors.formats.text.column_inference import ColumnInference
from fedopt.connectors.formats.text.parser import ScannedBlock, TextParser, TextProvenance
from fedopt.connectors.formats.text.schema_inference import SchemaInferrer
from fedopt.connectors.options import ConnectorOptions, SourceOptions
from fedopt.connectors.source_batch import ProvenanceSpan
from fedopt.connectors.unbounded.field_monitor import check_weight_column
from fedopt.plan.expressions import WEIGHT_COLUMN

_WEIGHT_COLUMN_NAMES = (b"_diff", b"_DIFF", b"_Diff")
_DEFAULT_ROW_BYTES = 100.0


def has_valid_rows(blocks: Iterable[ScannedBlock], source_options: SourceOptions) -> bool:
    """Return whether `blocks` have a row for inference. A malformed one counts only if it stops the query."""
    for parser, block in blocks:
        parsed = parser.parse_fields(block, [])
        rejected_count = len(parsed.errors) if source_options.is_lenient else 0
        if parsed.row_count > rejected_count:
            return True
    return False


class TextStreamDecoder:
    """Infers the schema of the input `label` from the blocks `sample`, and decodes any block with it."""

    def __init__(
        self, label: str, sample: Iterable[ScannedBlock], declared: pa.Schema, options: ConnectorOptions
    ) -> None:
        self._label = label
        self.sample_parser: TextParser | None = None
        """The parser of the last block of `sample`."""
        self.sample_row_count = 0
        inferrer = SchemaInferrer(declared, options, is_partial=True)
        byte_count = 0
        for parser, block in sample:
            inferrer = inferrer.add_block(parser, block).inferrer
            self.sample_parser = parser
            self.sample_row_count += parser.parse_fields(block, []).row_count
            byte_count += len(block.data)
        self._inferrer = inferrer
        self.row_bytes = byte_count / self.sample_row_count if self.sample_row_count else _DEFAULT_ROW_BYTES
        """The mean size of a row."""
        provisional_types = {
            name: _ProvisionalTextType(name, inference)
            for name, inference in inferrer.columns.items()
            if inference.is_provisional
        }
        self.inferred = InferredSchema(
            inferrer.build_schema(label), list(inferrer.columns), provisional_types, inferrer.untyped_paths
        )
        self._has_weights = WEIGHT_COLUMN.name in map(normalize_identifier, self.inferred.schema.names)

    def decode_block(self, parser: TextParser, block: Block, schema: pa.Schema) -> DecodedRows:
        """Return the records of `block` cast to the columns of `schema`, with their errors and shapes.

        Raise `InputError` if a record has the weight column `_diff` but the inferred schema does not.
        """
        if not self._has_weights and any(name in block.data for name in _WEIGHT_COLUMN_NAMES):
            check_weight_column(self._label, self.inferred.schema, parser.find_shapes(block))
        rows = self._inferrer.decode_block(parser, block, schema)
        return DecodedRows(rows, _BlockShapes(parser, block, rows.batch))

    def estimate_work(self, schema: pa.Schema) -> dict[str, float]:
        """Return the work units for decoding the columns of `schema` from one row."""
        return self.sample_parser.estimate_work(self.row_bytes, schema) if self.sample_parser else {}


@dataclass(frozen=True)
class _BlockShapes:
    """The `RecordShapes` of a block, of which `batch` was decoded."""

    parser: TextParser
    block: Block
    batch: pa.RecordBatch

    def is_fully_read(self) -> bool:
        """Return whether a count of the non-NULL values shows that `batch` has every value of `block`."""
        value_count = sum(len(column) - column.null_count for column in self.batch.columns)
        return self.parser.count_max_values(self.block) == value_count

    def find_summary(self, keys_to_inspect: Collection[str]) -> Mapping[str, object]:
        """Return the combined shape of each key of `block`.

        All keys are inspected, not only `keys_to_inspect`.
        """
        return self.parser.find_shapes(self.block)

    def group_rows(self) -> Iterator[tuple[object, Sequence[int]]]:
        """Yield each record shape in `block`, with the indices of the rows that have it."""
        return self.parser.group_rows_by_shape(self.block)


@dataclass(frozen=True)
class _ProvisionalTextType:
    """The `ProvisionalType` of the text column `name`."""

    name: str
    inference: ColumnInference

    @property
    def type(self) -> pa.DataType:
        """The type that the column's values so far indicate."""
        return self.inference.best_candidate.type

    @property
    def is_provisional(self) -> bool:
        """Whether the column or a member is text only until further values show another type."""
        return self.inference.is_provisional

    def add_rows(self, span: ProvenanceSpan) -> _ProvisionalTextType:
        """Return the state updated with the column `name`, parsed again from the rows in `span`."""
        provenance, start, stop = span
        if isinstance(provenance, PaddedProvenance):
            decoded_span = provenance.get_decoded_span(start, stop)
            return self.add_rows(decoded_span) if decoded_span else self
        assert isinstance(provenance, TextProvenance)
        block = provenance.slice_block(start, stop)
        shapes = provenance.parser.find_shapes(block)
        keys = match_keys(shapes, [self.name])[self.name]
        if not keys:
            return self
        [text] = provenance.parser.parse_fields(block, keys[:1]).columns
        inference, _ = self.inference.add_values(text, shapes[keys[0]])
        return _ProvisionalTextType(self.name, inference)
