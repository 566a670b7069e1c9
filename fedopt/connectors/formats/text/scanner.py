"""Turns the bytes of one text input into blocks, creating the input's parser from its first lines."""

from collections.abc import Callable, Iterator
from typing import Protocol

from fedopt.connectors.formats.text.block_splitter import BlockSplitter
from fedopt.connectors.formats.text.parser import ScannedBlock, TextParser
from fedopt.connectors.options import ConnectorOptions

HEAD_BYTES = 256 << 10
"""The size of the first read of an input, from which its parser is created."""

type CreateParser = Callable[[str, bytes], TextParser]
"""Creates the parser of an input from its label and its first whole lines."""


class ScannerFactory(Protocol):
    """Creates the scanner of the input `label`. The other parameters are those of `TextScanner`."""

    def __call__(
        self, label: str, *, parser: TextParser | None = None, previous_parser: TextParser | None = None
    ) -> TextScanner: ...


class TextScanner:
    """Splits one file or pipe into blocks.

    `parser` is the input's parser, if it is already known. `previous_parser` is that of the preceding
    file, which is reused if possible, since detecting a dialect takes longer than reading a small file.
    """

    def __init__(
        self,
        label: str,
        create_parser: CreateParser,
        options: ConnectorOptions,
        parser: TextParser | None = None,
        previous_parser: TextParser | None = None,
    ) -> None:
        self._label = label
        self._create_parser = create_parser
        self._options = options
        self._parser = parser
        self._previous_parser = previous_parser
        self._splitter = BlockSplitter(label, options)

    def scan(self, data: bytes, *, is_last: bool) -> Iterator[ScannedBlock]:
        """Buffer `data`, the next bytes of the input, and yield the blocks of whole records, with the parser.

        `is_last` tells that the input ends after `data`, so that an unterminated last record is yielded too.
        """
        self._splitter.add_bytes(data, is_last=is_last)
        yield from self._take_blocks(is_last=is_last)

    def find_parser(self, head: bytes) -> TextParser | None:
        """Return a parser for an input that starts with the lines `head`, or None if they are all blank.

        It is a copy of `previous_parser` if that fits `head`, and otherwise new. The scanner does not store
        it.
        """
        if not skip_leading_lines(head, self._options):
            return None
        if self._previous_parser:
            parser = self._previous_parser.copy_for_file(self._label, head)
            if parser:
                return parser
        return self._create_parser(self._label, head)

    def _take_blocks(self, *, is_last: bool) -> Iterator[ScannedBlock]:
        """Remove the whole records from the splitter's buffer, and yield them as blocks with their parser.

        If `_parser` is unset, first create it from the buffered lines; while those are all blank, yield
        nothing. If `is_last`, the input has ended, so an unterminated last record is yielded too.
        """
        if self._parser is None:
            self._parser = self.find_parser(self._splitter.peek_lines(is_last=is_last))
        if self._parser:
            for block in self._splitter.take_blocks(self._parser, is_last=is_last):
                yield ScannedBlock(self._parser, block)


def skip_leading_lines(head: bytes, options: ConnectorOptions) -> bytes:
    """Return `head` without the lines of the option `skip` and the white space after them."""
    skipped_line_count = options.get_integer("skip") or 0
    return b"".join(head.splitlines(keepends=True)[skipped_line_count:]).lstrip()
