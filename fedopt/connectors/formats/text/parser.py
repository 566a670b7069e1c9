"""The interface between a text format and the code that splits, infers and casts its records.

A parser returns every value as text. The *shape* of a value is its structure as DuckDB's `json_structure`
reports it, or None in a format without typed values.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import pyarrow as pa

from fedopt.connectors.formats.text.blocks import Block, find_last_line_end
from fedopt.connectors.options import ConnectorOptions
from fedopt.connectors.source_batch import RowError, RowErrors, RowProvenance
from fedopt.execution.batch import Integers, find_true_rows

_INVALID_UTF8 = RowError("the text is not UTF-8", "Set encoding, for example to 'cp1252' or 'utf-16'.")
_INVALID_ENCODING = RowError("the text is not in the encoding that the option encoding names")


class ParsedColumns(NamedTuple):
    """Columns of one block before casting. A record that cannot be parsed is a row of NULLs with an error."""

    columns: list[pa.Array]
    row_count: int
    errors: RowErrors


class RawRecords(NamedTuple):
    """The unparsed bytes of each row of a block, and the line number at which each starts."""

    texts: pa.Array
    line_numbers: Integers


class RecordBoundary(NamedTuple):
    """The end of the whole records in some bytes."""

    offset: int
    may_be_truncated: bool = False
    """The value of `Block.may_be_truncated` for these records."""


class TextParser(ABC):
    """Parses the blocks of one input. It is immutable, so several threads may use it at once."""

    has_json_records: ClassVar[bool] = False
    """Whether each record is a JSON object, whose completeness can be checked without a line break."""
    is_splittable: ClassVar[bool] = True
    """Whether parsing can start at any line of the input."""
    cost_name: ClassVar[str] = "csv"
    """The format in the cost profile whose unit costs apply."""

    def __init__(self, label: str, options: ConnectorOptions) -> None:
        self.label = label
        self._encoding_error = _INVALID_ENCODING if "encoding" in options.values else _INVALID_UTF8

    @abstractmethod
    def split_records(self, block: Block) -> RawRecords:
        """Return the records of `block` that are rows, which excludes headers and blank lines."""

    @abstractmethod
    def find_shapes(self, block: Block) -> Mapping[str, object]:
        """Return the shape of each field that occurs in `block`, by its exact key."""

    @abstractmethod
    def parse_fields(self, block: Block, keys: Sequence[str]) -> ParsedColumns:
        """Return one text column for each of `keys`, with one row for each record of `block`."""

    def parse_columns(
        self, block: Block, schema: pa.Schema, column_names: Sequence[str], known_keys: Collection[str]
    ) -> ParsedColumns:
        """Return the text of the columns of `schema`, matching keys that differ in case.

        `column_names` are all columns of the input, and `known_keys` the keys that inference has seen.
        """
        return self.parse_fields(block, schema.names)

    def parse_typed(self, block: Block, schema: pa.Schema) -> pa.Table | None:
        """Return the rows of `block` if a fast path proves that they have exactly `schema`, else None."""
        return None

    def find_case_sensitive_keys(self, block: Block, keys: Collection[str]) -> frozenset[str]:
        """Return the normalized `keys` that occur in several case variants within one record of `block`."""
        return frozenset()

    def count_max_values(self, block: Block) -> int | None:
        """Return an upper bound on the number of non-NULL values in `block`, or None if none is cheap."""
        return None

    def group_rows_by_shape(self, block: Block) -> Iterator[tuple[object, Sequence[int]]]:
        """Yield record shapes, each with the rows of `block` that have values for its fields."""
        keys = list(self.find_shapes(block))
        for key, column in zip(keys, self.parse_fields(block, keys).columns, strict=True):
            yield {key: "VARCHAR"}, find_true_rows(column.is_valid()).tolist()

    def find_record_boundary(self, data: bytes) -> RecordBoundary:
        """Return the offset after the last whole record of `data`, which is 0 if no record is whole."""
        return RecordBoundary(find_last_line_end(data))

    def find_footer(self, data: bytes, end: int) -> int | None:
        """Return the offset of the last record of `data[:end]` if it looks like a footer, else None.

        The caller treats that record as a footer only if the input ends after it.
        """
        return None

    def get_header(self) -> Sequence[str]:
        """Return the column names, or () if the format does not fix them for the whole file."""
        return ()

    def copy_for_file(self, label: str, head: bytes) -> TextParser | None:
        """Return a copy for the file `label`, or None if its first lines, `head`, need another parser."""
        return None

    def copy_without_header(self, label: str) -> TextParser:
        """Return a parser for the file `label`, which continues this one and does not repeat its header."""
        return self

    def find_format_2_row_lines(self, block: Block) -> Integers:
        """Return the line number of each record that a position in checkpoint format 2 counts as a row."""
        return self.split_records(block).line_numbers

    def estimate_work(self, row_bytes: float, schema: pa.Schema) -> dict[str, float]:
        """Return the work units for reading the columns of `schema` from one row of `row_bytes` bytes."""
        return {f"read.{self.cost_name}.byte": row_bytes, f"read.{self.cost_name}.value": len(schema)}


class ScannedBlock(NamedTuple):
    """A block with the parser of its input."""

    parser: TextParser
    block: Block


@dataclass(frozen=True)
class TextProvenance(RowProvenance):
    """The locations and bytes of the rows of one block."""

    parser: TextParser
    block: Block

    @cached_property
    def _records(self) -> RawRecords:
        """The raw bytes and line number of each row of `block`, split on first access."""
        return self.parser.split_records(self.block)

    def slice_block(self, start: int, stop: int) -> Block:
        """Return a block of the rows in `range(start, stop)`."""
        texts, line_numbers = self._records
        if stop - start == len(texts):
            return self.block
        data = b"".join(texts[start:stop].to_pylist())
        return Block(data, int(line_numbers[start]), self.block.may_be_truncated)

    def get_locations(self, rows: Sequence[int]) -> list[str]:
        return self.block.format_locations(self.parser.label, self._records.line_numbers[list(rows)])

    def get_raw_rows(self, rows: Sequence[int]) -> list[bytes]:
        return [self._records.texts[row].as_py().rstrip(b"\r\n") for row in rows]

    def estimate_bytes(self) -> int:
        return len(self.block.data)
