"""The source connectors `kafka` and `upsert-kafka`.

Importing this module does not load the client library.
"""

from collections.abc import Collection

import pyarrow as pa

from fedopt.connectors.connector import SourceConnector
from fedopt.connectors.formats.base import Format, MessageFormat
from fedopt.connectors.formats.registry import list_format_options
from fedopt.connectors.options import ConnectorOptions
from fedopt.connectors.source import Source

KAFKA_OPTIONS = (
    "topic",
    "format",
    "reconnect_timeout",
    "properties.*",
    "key.format",
    "value.format",
    "value.fields-include",
)
"""The options of both sources and sinks."""


class KafkaSourceConnector(SourceConnector):
    """Reads the topic at the option `topic`."""

    source_options = (*KAFKA_OPTIONS, "start", "end", "tombstones")

    def get_source_options(self, options: ConnectorOptions) -> Collection[str]:
        return [*self.source_options, *list_format_options(options, _get_message_options)]

    def create_source(self, declared: pa.Schema, options: ConnectorOptions) -> Source:
        from fedopt.connectors.kafka.source import KafkaSource

        return KafkaSource(declared, options)

    def is_unbounded(self, options: ConnectorOptions) -> bool:
        return True


def _get_message_options(candidate: Format) -> tuple[str, ...]:
    """Return the option names that the format `candidate` accepts for messages, or () if unsuitable."""
    return candidate.message_options if isinstance(candidate, MessageFormat) else ()
