"""The base class of line-oriented formats."""

import functools
from abc import abstractmethod
from typing import ClassVar

import pyarrow as pa

from fedopt.connectors.file_system import FileSet
from fedopt.connectors.formats.base import FileFormat
from fedopt.connectors.formats.text.parser import TextParser
from fedopt.connectors.formats.text.scanner import ScannerFactory, TextScanner
from fedopt.connectors.options import ConnectorOptions
from fedopt.connectors.source import FileSource


class TextFormat(FileFormat):
    """A format whose records end at line breaks.

    A subclass provides a parser, and inherits bounded files, pipes, tailing and schema inference.
    """

    options: ClassVar[tuple[str, ...]] = (
        "encoding",
        "timestamp_format",
        "date_format",
        "decimal_separator",
        "skip",
    )
    min_head_line_count: ClassVar[int] = 1
    """The number of lines that planning awaits from a pipe, unless the first is a JSON object."""

    @abstractmethod
    def create_parser(
        self, label: str, head: bytes, declared: pa.Schema, options: ConnectorOptions
    ) -> TextParser:
        """Return the parser of the input `label`. `head` is its first whole lines, and is not blank."""

    def get_scanner_class(self) -> type[TextScanner]:
        """Return the class that splits an input into blocks."""
        return TextScanner

    def create_scanner_factory(self, declared: pa.Schema, options: ConnectorOptions) -> ScannerFactory:
        """Return a function that creates the scanner of each input of one table."""
        create_parser = functools.partial(self.create_parser, declared=declared, options=options)
        return functools.partial(self.get_scanner_class(), create_parser=create_parser, options=options)

    def open_files(self, files: FileSet, declared: pa.Schema, options: ConnectorOptions) -> FileSource:
        from fedopt.connectors.formats.text.source import TextFileSource  # It is slow to import.

        return TextFileSource(
            files, self.name, self.create_scanner_factory(declared, options), declared, options
        )
