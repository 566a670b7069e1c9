"""The source connectors `file`, `filesystem` and `stdin`."""

from collections.abc import Collection

import pyarrow as pa

from fedopt.connectors.connector import SourceConnector
from fedopt.connectors.file.source_factory import open_paths
from fedopt.connectors.formats.registry import list_format_options
from fedopt.connectors.options import ConnectorOptions
from fedopt.connectors.source import Source
from fedopt.errors import OptionError


class FileSourceConnector(SourceConnector):
    """Reads the files at the option `path`, and tails them with `follow`."""

    source_options = ("path", "format", "follow", "allow_gaps")

    def get_source_options(self, options: ConnectorOptions) -> Collection[str]:
        """Return `source_options` and the options of the built-in formats and any that `options` select."""
        return [*self.source_options, *list_format_options(options, lambda file_format: file_format.options)]

    def create_source(self, declared: pa.Schema, options: ConnectorOptions) -> Source:
        if "path" not in options.values:
            raise OptionError(f"Table {options.table} needs a path: add path = '…' to its options.")
        return open_paths([options.values["path"]], declared, options, is_bound=False)

    def is_unbounded(self, options: ConnectorOptions) -> bool:
        """Return whether the option `follow` is true."""
        return bool(options.get_boolean("follow"))


class StdinConnector(FileSourceConnector):
    """Reads standard input, unless the option `path` is set."""

    def create_source(self, declared: pa.Schema, options: ConnectorOptions) -> Source:
        return open_paths([options.values.get("path", "-")], declared, options, is_bound=False)

    def is_unbounded(self, options: ConnectorOptions) -> bool:
        return True
