"""Decodes JSON and CSV message values, by joining them into blocks whose lines map back to the messages."""

import codecs
import itertools
import re
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from fedopt.connectors.batch_utils import build_record_batch
from fedopt.connectors.formats.decoding import (
    DecodedMessages,
    DecodedRows,
    EmptyMessageResult,
    InferredSchema,
    MessageBatch,
    MessageDecoder,
)
from fedopt.connectors.formats.text.blocks import Block
from fedopt.connectors.formats.text.csv_parser import CsvParser
from fedopt.connectors.formats.text.json_parser import JsonParser
from fedopt.connectors.formats.text.parser import ScannedBlock, TextParser
from fedopt.connectors.formats.text.stream_decoder import TextStreamDecoder, has_valid_rows
from fedopt.connectors.options import ConnectorOptions
from fedopt.connectors.source_batch import RowError
from fedopt.errors import OptionError
from fedopt.execution.batch import Integers
from fedopt.plan.table_descriptor import DELETED_COLUMN

_FRAME_HEADER_BYTES = 5
_DELETED_NAME = re.compile(rb"_(?i:deleted)")
_FRAMED_VALUE = RowError(
    "the value starts with a zero byte and a schema ID, which is Confluent Schema Registry framing",
    "Only plain JSON and CSV values are supported.",
    is_fatal=True,
)
_EMPTY_UPSERT = RowError("the value is empty", "A tombstone must have a null value.")


def create_headerless_csv_parser(label: str, schema: pa.Schema, options: ConnectorOptions) -> CsvParser:
    """Return the parser of CSV payloads, which have no header to detect a delimiter from."""
    return CsvParser(label, b"", schema, replace(options, values={"delimiter": ",", **options.values}))


@dataclass(frozen=True, kw_only=True)
class _MessageBlock(Block):
    """The values of a range of messages. A tombstone or a framed value is a blank line."""

    messages: MessageBatch
    message_range: range
    start_lines: Integers | None = None
    """The line on which each message starts, or None if each is one line."""

    def get_message_indices(self, line_numbers: Integers) -> Integers:
        """Return the index within `message_range` of the message that has each of `line_numbers`."""
        if self.start_lines is None:
            return line_numbers - 1
        return self.start_lines.searchsorted(line_numbers, side="right") - 1

    def format_locations(self, label: str, line_numbers: Integers) -> list[str]:
        indices = self.get_message_indices(line_numbers) + self.message_range.start
        return self.messages.format_locations(indices.tolist())


class _TextMessageDecoder(MessageDecoder):
    """Parses the values of many messages in one call of `parser`."""

    _stream_decoder: TextStreamDecoder

    def __init__(self, parser: TextParser, options: ConnectorOptions) -> None:
        self._parser = parser
        self._options = options
        self._is_upsert = options.is_upsert

    def has_rows(self, messages: MessageBatch) -> bool:
        """Return whether `messages` hold a row. A malformed record counts only if it would stop the query."""
        return has_valid_rows(self._scan(messages), self._options.source_options)

    def check_sample(self, messages: MessageBatch) -> None:
        """Raise `InputError` if `messages` is not empty and every value has Schema Registry framing."""
        if len(messages) and all(_is_framed(value or b"") for value in messages.list_values()):
            raise _FRAMED_VALUE.to_input_error(messages.format_locations([0])[0])

    def infer_schema(self, messages: MessageBatch, declared: pa.Schema) -> InferredSchema:
        """Infer the columns from `messages`, and set `_stream_decoder`, which `decode` requires."""
        self._stream_decoder = TextStreamDecoder(
            self._parser.label, self._scan(messages), declared, self._options
        )
        return self._stream_decoder.inferred

    def decode(self, messages: MessageBatch, schema: pa.Schema) -> Iterator[DecodedMessages]:
        for block in self._create_blocks(messages):
            rows = self._decode_block(block, schema)
            message_indices = None
            if block.start_lines is not None or rows.batch.num_rows != len(block.message_range):
                message_indices = block.get_message_indices(self._parser.split_records(block).line_numbers)
            yield DecodedMessages(rows, block.message_range, message_indices)

    def classify_empty_message(self, value: bytes) -> EmptyMessageResult:
        """Return a row error for a `value` with Schema Registry framing, else classify `value` as blank."""
        if _is_framed(value):
            return EmptyMessageResult(
                True, _FRAMED_VALUE._replace(is_fatal=not self._options.source_options.is_lenient)
            )
        return self._classify_blank_value(value)

    def estimate_work(self, schema: pa.Schema) -> dict[str, float]:
        return self._stream_decoder.estimate_work(schema)

    @abstractmethod
    def _classify_blank_value(self, value: bytes) -> EmptyMessageResult:
        """Return how to represent a `value` that the parser skipped as blank."""

    @abstractmethod
    def _join_values(self, messages: MessageBatch, values: list[bytes]) -> Iterator[_MessageBlock]:
        """Yield blocks that join `values`, the payloads of `messages`, which may contain line breaks."""

    def _may_span_lines(self, data: bytes) -> bool:
        """Return whether the records of `data` may differ from its lines, although each value is one line."""
        return False

    def _scan(self, messages: MessageBatch) -> Iterator[ScannedBlock]:
        """Yield the values of `messages` joined into blocks, each paired with the decoder's parser."""
        return (ScannedBlock(self._parser, block) for block in self._create_blocks(messages))

    def _create_blocks(self, messages: MessageBatch) -> Iterator[_MessageBlock]:
        """Yield the values of `messages` joined into blocks, without byte order marks.

        A tombstone, or a value with Schema Registry framing, becomes a blank line.
        """
        if not len(messages):
            return
        data = messages.joined_values
        has_zero_byte = b"\0" in data
        has_bom = b"\xef" in data and codecs.BOM_UTF8 in data  # The search for one byte is much faster.
        if data.count(b"\n") == len(messages) and not (
            has_zero_byte or has_bom or self._may_span_lines(data)
        ):
            yield _MessageBlock(data, 1, messages=messages, message_range=range(len(messages)))
            return
        values = [value or b"" for value in messages.list_values()]
        if has_zero_byte:
            values = [b"" if _is_framed(value) else value for value in values]
        if has_bom:
            values = list(map(bytes.removeprefix, values, itertools.repeat(codecs.BOM_UTF8)))
        yield from self._join_values(messages, values)

    def _decode_block(self, block: _MessageBlock, schema: pa.Schema) -> DecodedRows:
        """Parse and cast the columns of `schema` from `block`.

        In an upsert table, `DELETED_COLUMN` is filled with NULL without parsing if `block` does not name it.
        """
        index = schema.get_field_index(DELETED_COLUMN) if self._is_upsert else -1
        if index < 0 or _DELETED_NAME.search(block.data):
            return self._stream_decoder.decode_block(self._parser, block, schema)
        # A column that is NULL in every row is slow to parse.
        rows, shapes = self._stream_decoder.decode_block(self._parser, block, schema.remove(index))
        columns = rows.batch.columns
        columns.insert(index, pa.nulls(rows.num_rows, schema.field(index).type))
        return DecodedRows(replace(rows, batch=build_record_batch(columns, schema, rows.num_rows)), shapes)


class JsonMessageDecoder(_TextMessageDecoder):
    """Decodes one JSON object per message."""

    def __init__(self, label: str, options: ConnectorOptions) -> None:
        super().__init__(JsonParser(label, options), options)

    def _classify_blank_value(self, value: bytes) -> EmptyMessageResult:
        """Return a row error for a blank `value` of an upsert table. In any other table it is skipped."""
        return EmptyMessageResult(True, _EMPTY_UPSERT) if self._is_upsert else EmptyMessageResult(False)

    def _join_values(self, messages: MessageBatch, values: list[bytes]) -> Iterator[_MessageBlock]:
        """Yield one block with a line for each of `values`, whose line feeds are replaced by spaces."""
        lines = map(bytes.replace, values, itertools.repeat(b"\n"), itertools.repeat(b" "))
        yield _MessageBlock(b"\n".join([*lines, b""]), 1, messages=messages, message_range=range(len(values)))


class CsvMessageDecoder(_TextMessageDecoder):
    """Decodes CSV records whose cells are the `declared` columns in order."""

    def __init__(self, label: str, declared: pa.Schema, options: ConnectorOptions) -> None:
        if not declared:
            raise OptionError(
                f"CSV messages have no header, so declare the columns of {options.table}, in order."
            )
        super().__init__(create_headerless_csv_parser(label, declared, options), options)

    def _classify_blank_value(self, value: bytes) -> EmptyMessageResult:
        """Request a row of NULLs if `value` has delimiters or the table is an upsert table, else skip it."""
        has_delimiters = bool(value.strip())
        return EmptyMessageResult(needs_row=has_delimiters or self._is_upsert)

    def _may_span_lines(self, data: bytes) -> bool:
        """Return whether `data` has a quote or a CR, so that its CSV records may differ from its lines."""
        return b'"' in data or b"\r" in data

    def _join_values(self, messages: MessageBatch, values: list[bytes]) -> Iterator[_MessageBlock]:
        """Yield blocks that join `values`, isolating each value that has an odd number of quotes."""
        # A value with an unclosed quote gets a block to itself, so that the quote cannot span the next one.
        line_counts = _count_occurrences(values, b"\n") + 1
        is_unclosed = _count_occurrences(values, b'"') % 2
        unclosed_indices = np.flatnonzero(is_unclosed)
        bounds = np.unique([0, *unclosed_indices, *(unclosed_indices + 1), len(values)])
        for start, stop in itertools.pairwise(bounds.tolist()):
            yield _MessageBlock(
                b"\n".join([*values[start:stop], b""]),
                first_line=1,
                may_be_truncated=bool(is_unclosed[start]),
                messages=messages,
                message_range=range(start, stop),
                start_lines=np.cumsum(line_counts[start:stop]) - line_counts[start:stop] + 1,
            )


def _is_framed(value: bytes) -> bool:
    """Return whether `value` starts like Confluent's wire format: a zero byte and a 4-byte schema ID."""
    return value.startswith(b"\0") and len(value) >= _FRAME_HEADER_BYTES


def _count_occurrences(values: list[bytes], character: bytes) -> Integers:
    """Return the number of occurrences of `character` in each of `values`."""
    return np.fromiter(map(bytes.count, values, itertools.repeat(character)), np.int64, len(values))
