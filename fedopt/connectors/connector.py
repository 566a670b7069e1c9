"""The interface by which a value of the table option `connector` creates sources."""

from abc import ABC, abstractmethod
from collections.abc import Collection

import pyarrow as pa

from fedopt.connectors.options import ConnectorOptions
from fedopt.connectors.source import Source

ENTRY_POINT_GROUP = "fedopt.connectors"


class SourceConnector(ABC):
    """A factory of sources. One class may be a `SinkConnector` too."""

    source_options: Collection[str] = ()
    """The table options that the connector takes. A name may end with `*` to stand for a prefix."""

    def get_source_options(self, options: ConnectorOptions) -> Collection[str]:
        """Return the option names that a table with `options` may have, beyond those of every source."""
        return self.source_options

    @abstractmethod
    def create_source(self, declared: pa.Schema, options: ConnectorOptions) -> Source:
        """Return the source of a table with the `declared` columns, which may be none, and `options`."""

    def is_unbounded(self, options: ConnectorOptions) -> bool:
        """Return whether a table with `options` is a stream, even if a binding or an option bounds it.

        Such a table stays open under `keep_open`, so that its unbounded source can continue it later.
        """
        return False
