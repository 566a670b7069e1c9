"""Transcodes a byte stream to UTF-8 and splits it into blocks at record boundaries."""

import codecs
from collections.abc import Iterator

from fedopt.connectors.formats.text.blocks import (
    MAX_LINE_BYTES,
    Block,
    FooterBlock,
    count_lines,
    find_last_line_end,
)
from fedopt.connectors.formats.text.parser import TextParser
from fedopt.connectors.options import ConnectorOptions
from fedopt.errors import InputError


class BlockSplitter:
    """Buffers chunks of any size from one input, starting at `line_number`."""

    def __init__(self, label: str, options: ConnectorOptions, line_number: int = 1) -> None:
        self._label = label
        self._decoder = _create_decoder(options)
        self._may_start_with_bom = line_number == 1
        self._footer_text = b""
        self._footer_line = 0
        self.pending = b""
        """The bytes that are not yet in a block."""
        self.line_number = line_number
        """The line on which `pending` starts."""

    def add_bytes(self, data: bytes, *, is_last: bool) -> None:
        """Transcode `data` to UTF-8 and append it to `pending`, without a leading byte order mark.

        `is_last` tells whether the input ends after `data`. Raise `InputError` if the decoder of the option
        `encoding` fails.
        """
        if self._decoder:
            try:
                # Undecodable bytes are preserved, so that only their line is a bad row.
                data = self._decoder.decode(data, is_last).encode(errors="surrogateescape")
            except UnicodeError as error:
                raise InputError(f"{self._label} does not match the option encoding: {error}.") from None
        self.pending += data
        if self._may_start_with_bom and self.line_number == 1:
            self.pending = self.pending.removeprefix(codecs.BOM_UTF8)

    def take_pending(self) -> bytes:
        """Remove and return `pending`, for a caller that finds the record boundaries itself."""
        data = self.pending
        self.pending = b""
        if data:
            self._may_start_with_bom = False
        return data

    def peek_lines(self, *, is_last: bool) -> bytes:
        """Return the whole lines of `pending`, or all of it if `is_last`, without removing them.

        Raise `InputError` if the unterminated last line exceeds `MAX_LINE_BYTES`.
        """
        lines = self.pending[: find_last_line_end(self.pending)]
        if len(self.pending) - len(lines) > MAX_LINE_BYTES:
            raise self._create_length_error(self.line_number + count_lines(lines))
        return self.pending if is_last else lines

    def take_blocks(self, parser: TextParser, *, is_last: bool) -> Iterator[Block]:
        """Remove and yield the whole records of `pending` as blocks, and the remainder too if `is_last`.

        A last record that `parser` classifies as a footer stays pending until another record follows, or is
        yielded as a `FooterBlock` if `is_last`. Raise `InputError` if a line exceeds `MAX_LINE_BYTES`.
        """
        while len(self.pending) > MAX_LINE_BYTES:
            yield self._take_max_size_block(parser)
        end, may_be_truncated = parser.find_record_boundary(self.pending)
        footer_start = self._find_footer(parser, len(self.pending) if is_last else end)
        if footer_start is not None:
            # A possible footer stays pending until another record or the end of the file follows.
            end = footer_start
            self._footer_text = self.pending[end:].rstrip()
            self._footer_line = self.line_number + count_lines(self.pending[:end])
        if end:
            yield self._take_block(end, may_be_truncated)
        if is_last and self.pending:
            yield self._take_block(len(self.pending), True, Block if footer_start is None else FooterBlock)

    def _find_footer(self, parser: TextParser, end: int) -> int | None:
        """Return the offset of a possible footer that ends `pending[:end]`, or None if there is none."""
        if self._footer_line == self.line_number and self.pending.rstrip() == self._footer_text:
            return 0  # The rows that identified it as a footer are no longer pending.
        return parser.find_footer(self.pending, end)

    def _take_max_size_block(self, parser: TextParser) -> Block:
        """Remove and return the whole records within the first `MAX_LINE_BYTES` of `pending`.

        If there is none, take the first line as a truncated record. Raise `InputError` if that line is too
        long.
        """
        prefix = self.pending[:MAX_LINE_BYTES]
        end, may_be_truncated = parser.find_record_boundary(prefix)
        if not end:  # If there is a line break, the first line has an unclosed quote.
            end = prefix.find(b"\n") + 1 or prefix.find(b"\r") + 1
            may_be_truncated = True
        if not end:
            raise self._create_length_error(self.line_number)
        return self._take_block(end, may_be_truncated)

    def _take_block(self, end: int, may_be_truncated: bool, block_class: type[Block] = Block) -> Block:
        """Remove the first `end` bytes of `pending`, advance `line_number`, and return them as a block.

        `may_be_truncated` tells the parser that a record of the block may be incomplete.
        """
        block = block_class(self.pending[:end], self.line_number, may_be_truncated)
        self.pending = self.pending[end:]
        self.line_number += count_lines(block.data)
        return block

    def _create_length_error(self, line_number: int) -> InputError:
        """Return the error that the line `line_number` exceeds `MAX_LINE_BYTES`."""
        return InputError(
            f"{self._label}, line {line_number}: the line is longer than the limit of"
            f" {MAX_LINE_BYTES >> 20} MB. Each row of CSV or JSON needs a line of its own."
        )


def _create_decoder(options: ConnectorOptions) -> codecs.IncrementalDecoder | None:
    """Return a decoder for the option `encoding`, or None if it is unset. Raise `OptionError` if invalid."""
    if "encoding" not in options.values:
        return None
    try:
        "".encode(options.values["encoding"])  # This also rejects codecs that are not text encodings.
        return codecs.getincrementaldecoder(options.values["encoding"])("surrogateescape")
    except LookupError, ValueError:
        raise options.create_value_error("encoding", "the name of an encoding, such as 'cp1252'") from None
