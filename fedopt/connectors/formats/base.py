"""The interface of formats, which convert between bytes and rows independently of where the bytes are.

A format subclasses one class here for each of its capabilities. A line-oriented format subclasses
`TextFormat`, which adds pipes and tailing. Its module should import its libraries inside its methods,
since every format is loaded to look up a file extension.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import BinaryIO, ClassVar

import pyarrow as pa

from fedopt.connectors.file_system import FileSet
from fedopt.connectors.formats.decoding import KeyDecoder, MessageDecoder
from fedopt.connectors.options import ConnectorOptions
from fedopt.connectors.source import FileSource

MAGIC_BYTE_COUNT = 16

type WriteBatch = Callable[[pa.RecordBatch], None]
"""Encodes one batch into the writer's file."""

type EncodeMessages = Callable[[pa.RecordBatch], Sequence[bytes | None]]
"""Returns one payload for each row."""


class Format:
    """The identity of a format. One instance serves all tables, so it must have no state."""

    name: ClassVar[str]
    """The value of the option `format`, in lower case."""
    extensions: ClassVar[tuple[str, ...]] = ()
    """File extensions in lower case, without the dot. Each is also an alias of `name`."""
    options: ClassVar[tuple[str, ...]] = ()
    """The table options that its readers accept."""


class FileFormat(Format, ABC):
    """A format that can read bounded files. Tailing reads such files as each one arrives whole."""

    requires_declared_columns: ClassVar[bool] = False
    """Whether a tailed file that lacks a declared column is an error. Otherwise the column is NULL."""

    @abstractmethod
    def open_files(self, files: FileSet, declared: pa.Schema, options: ConnectorOptions) -> FileSource:
        """Return a source over `files`. Its schema starts with the `declared` columns.

        A plug-in returns a subclass of `ArrowFileSource`.
        """

    def matches_content(self, head: bytes, tail: bytes) -> bool:
        """Return whether a file with these first and last `MAGIC_BYTE_COUNT` bytes has this format."""
        return False


class WritableFormat(Format, ABC):
    """A format that can write results to a file or a stream."""

    is_appendable: ClassVar[bool] = False
    """Whether a file is a header followed by lines, so that it can be appended to or cut after any batch."""
    is_binary: ClassVar[bool] = True
    """Whether its output is unsuitable for a terminal."""

    @abstractmethod
    def open_writer(self, file: BinaryIO, schema: pa.Schema) -> AbstractContextManager[WriteBatch]:
        """Return a context that writes batches of `schema`, and completes `file` without closing it."""


class MessageFormat(Format, ABC):
    """A format for the values of messages, such as Kafka's."""

    message_options: ClassVar[tuple[str, ...]] = ()
    """The table options that its message decoder accepts."""

    @abstractmethod
    def create_message_decoder(
        self, label: str, declared: pa.Schema, options: ConnectorOptions
    ) -> MessageDecoder:
        """Return a decoder for the input `label`. `declared` are the declared columns that values hold."""

    @abstractmethod
    def open_message_encoder(
        self, schema: pa.Schema, options: ConnectorOptions
    ) -> AbstractContextManager[EncodeMessages]:
        """Return a context that encodes each row of `schema` as one message value."""


class KeyFormat(Format, ABC):
    """A format for message keys that hold a table's primary key, whose columns are `schema`."""

    @abstractmethod
    def create_key_decoder(self, label: str, schema: pa.Schema, options: ConnectorOptions) -> KeyDecoder:
        """Return a decoder for the input `label`. Raise `OptionError` if `schema` is unsupported."""

    @abstractmethod
    def open_key_encoder(
        self, schema: pa.Schema, options: ConnectorOptions
    ) -> AbstractContextManager[EncodeMessages]:
        """Return a context that encodes each row as one key.

        Raise `OptionError` if `schema` is unsupported.
        """
