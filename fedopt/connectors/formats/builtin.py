"""The built-in formats. Each imports its implementation when it is used, since a run needs few of them."""

import contextlib
from contextlib import AbstractContextManager
from typing import BinaryIO, ClassVar

import pyarrow as pa

from fedopt.connectors.file_system import FileSet
from fedopt.connectors.formats.base import (
    EncodeMessages,
    FileFormat,
    KeyFormat,
    MessageFormat,
    WritableFormat,
    WriteBatch,
)
from fedopt.connectors.formats.decoding import KeyDecoder, MessageDecoder
from fedopt.connectors.formats.text.format import TextFormat
from fedopt.connectors.formats.text.parser import TextParser
from fedopt.connectors.formats.text.scanner import TextScanner, skip_leading_lines
from fedopt.connectors.options import ConnectorOptions
from fedopt.connectors.source import FileSource
from fedopt.errors import InputError

_VALUE_OPTIONS = ("timestamp_format", "date_format", "decimal_separator")


class DelimitedFormat(TextFormat):
    """The reading of delimiter-separated values, with detection of the dialect and the header."""

    options = (
        *TextFormat.options,
        "delimiter",
        "header",
        "quote",
        "escape",
        "null",
        "totals",
        "skip_after_header",
    )
    requires_declared_columns = True
    min_head_line_count = 2
    _prefers_tabs: ClassVar[bool] = False

    def create_parser(
        self, label: str, head: bytes, declared: pa.Schema, options: ConnectorOptions
    ) -> TextParser:
        """Return a `CsvParser` for `label`, detecting the dialect and header from its first lines, `head`."""
        from fedopt.connectors.formats.text.csv_parser import CsvParser

        return CsvParser(label, head, declared, options, prefers_tabs=self._prefers_tabs)


class TsvFormat(DelimitedFormat):
    """Like CSV, except that a tab in the first lines is the delimiter. It cannot be written."""

    name = "tsv"
    extensions = ("tsv",)
    _prefers_tabs = True


class CsvFormat(DelimitedFormat, WritableFormat, MessageFormat, KeyFormat):
    """Comma-separated values. A message or a key is one record without a header."""

    name = "csv"
    extensions = ("csv",)
    message_options = (*_VALUE_OPTIONS, "delimiter", "null")
    is_appendable = True
    is_binary = False

    def open_writer(self, file: BinaryIO, schema: pa.Schema) -> AbstractContextManager[WriteBatch]:
        from fedopt.connectors.formats.writers import open_csv_writer

        return open_csv_writer(file, schema)

    def create_message_decoder(
        self, label: str, declared: pa.Schema, options: ConnectorOptions
    ) -> MessageDecoder:
        from fedopt.connectors.formats.text.message_decoders import CsvMessageDecoder

        return CsvMessageDecoder(label, declared, options)

    def open_message_encoder(
        self, schema: pa.Schema, options: ConnectorOptions
    ) -> AbstractContextManager[EncodeMessages]:
        from fedopt.connectors.formats.writers import open_csv_message_encoder

        return open_csv_message_encoder(schema)

    def create_key_decoder(self, label: str, schema: pa.Schema, options: ConnectorOptions) -> KeyDecoder:
        from fedopt.connectors.formats.text.key_decoders import CsvKeyDecoder

        return CsvKeyDecoder(label, schema, options)

    def open_key_encoder(
        self, schema: pa.Schema, options: ConnectorOptions
    ) -> AbstractContextManager[EncodeMessages]:
        return self.open_message_encoder(schema, options)


class JsonLinesFormat(TextFormat, WritableFormat, MessageFormat, KeyFormat):
    """One JSON object per line. A bounded file or a pipe may also hold arrays or objects that span lines."""

    name = "jsonl"
    extensions = ("jsonl", "ndjson", "json")
    message_options = _VALUE_OPTIONS
    min_head_line_count = 2  # The first line may be the end of a record.
    is_appendable = True
    is_binary = False

    def get_scanner_class(self) -> type[TextScanner]:
        from fedopt.connectors.formats.text.json_documents import JsonScanner

        return JsonScanner

    def create_parser(
        self, label: str, head: bytes, declared: pa.Schema, options: ConnectorOptions
    ) -> TextParser:
        """Return a `JsonParser`. Raise `InputError` if `head` starts an array or a multi-line object."""
        from fedopt.connectors.formats.text.json_documents import is_json_document
        from fedopt.connectors.formats.text.json_parser import JsonParser

        if is_json_document(skip_leading_lines(head, options)):
            raise InputError(
                f"{label} is a JSON array or has objects that span lines, so it can only be read"
                " whole, without follow or skip. Write one object per line."
            )
        return JsonParser(label, options)

    def open_writer(self, file: BinaryIO, schema: pa.Schema) -> AbstractContextManager[WriteBatch]:
        from fedopt.connectors.formats.writers import open_json_lines_writer

        return open_json_lines_writer(file, schema)

    def create_message_decoder(
        self, label: str, declared: pa.Schema, options: ConnectorOptions
    ) -> MessageDecoder:
        from fedopt.connectors.formats.text.message_decoders import JsonMessageDecoder

        return JsonMessageDecoder(label, options)

    def open_message_encoder(
        self, schema: pa.Schema, options: ConnectorOptions
    ) -> AbstractContextManager[EncodeMessages]:
        from fedopt.connectors.formats.writers import open_json_message_encoder

        return open_json_message_encoder(schema)

    def create_key_decoder(self, label: str, schema: pa.Schema, options: ConnectorOptions) -> KeyDecoder:
        from fedopt.connectors.formats.text.key_decoders import JsonKeyDecoder

        return JsonKeyDecoder(label, schema, options)

    def open_key_encoder(
        self, schema: pa.Schema, options: ConnectorOptions
    ) -> AbstractContextManager[EncodeMessages]:
        return self.open_message_encoder(schema, options)


class DetectedTextFormat(TextFormat):
    """The format of an input that names none: JSON or CSV, as its first lines show. It is not registered."""

    name = "detected"
    min_head_line_count = 2

    def get_scanner_class(self) -> type[TextScanner]:
        return JsonLinesFormat().get_scanner_class()

    def create_parser(
        self, label: str, head: bytes, declared: pa.Schema, options: ConnectorOptions
    ) -> TextParser:
        """Return a JSON Lines parser if `head` starts like JSON, and otherwise a CSV parser."""
        from fedopt.connectors.formats.text.json_documents import is_json_text

        text_format = JsonLinesFormat() if is_json_text(skip_leading_lines(head, options)) else CsvFormat()
        return text_format.create_parser(label, head, declared, options)


class ParquetFormat(FileFormat, WritableFormat):
    """Apache Parquet."""

    name = "parquet"
    extensions = ("parquet", "pq")

    def matches_content(self, head: bytes, tail: bytes) -> bool:
        return head.startswith(b"PAR1") and tail.endswith(b"PAR1")  # A CSV header may start with PAR1 too.

    def open_files(self, files: FileSet, declared: pa.Schema, options: ConnectorOptions) -> FileSource:
        from fedopt.connectors.formats.parquet import ParquetSource

        return ParquetSource(files, declared, options.source_options)

    def open_writer(self, file: BinaryIO, schema: pa.Schema) -> AbstractContextManager[WriteBatch]:
        from fedopt.connectors.formats.parquet_writer import write_parquet

        return write_parquet(file, schema)


class ArrowFormat(FileFormat):
    """Arrow's IPC file format (Feather) and its stream format."""

    name = "arrow"
    extensions = ("arrow", "arrows", "feather", "ipc")

    def matches_content(self, head: bytes, tail: bytes) -> bool:
        return head.startswith(b"ARROW1") and tail.endswith(b"ARROW1")

    def open_files(self, files: FileSet, declared: pa.Schema, options: ConnectorOptions) -> FileSource:
        from fedopt.connectors.formats.arrow_ipc import IpcSource

        return IpcSource(files, declared, options)


class AlignedTableFormat(WritableFormat):
    """Aligned columns for people to read."""

    name = "table"
    is_appendable = True
    is_binary = False

    def open_writer(self, file: BinaryIO, schema: pa.Schema) -> AbstractContextManager[WriteBatch]:
        from fedopt.connectors.formats.writers import open_table_writer

        return open_table_writer(file, schema)


class RawKeyFormat(KeyFormat):
    """A key of one column, as its bytes."""

    name = "raw"

    def create_key_decoder(self, label: str, schema: pa.Schema, options: ConnectorOptions) -> KeyDecoder:
        from fedopt.connectors.formats.raw_keys import RawKeyDecoder

        return RawKeyDecoder(label, schema, options)

    def open_key_encoder(
        self, schema: pa.Schema, options: ConnectorOptions
    ) -> AbstractContextManager[EncodeMessages]:
        from fedopt.connectors.formats.raw_keys import create_raw_key_encoder

        return contextlib.nullcontext(create_raw_key_encoder(schema, options.table))
