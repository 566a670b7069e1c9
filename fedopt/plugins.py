"""The public interface for connectors and formats that live outside this package.

A connector is installed as an entry point of the group `fedopt.connectors` that names its class, or is
passed to `register_connector`. A table then selects it with `WITH (connector = 'NAME')`:

    class Squares(BoundedArrowSource):
        def read_record_batches(self, request):
            yield pa.record_batch({"n": [1, 2, 3], "square": [1, 4, 9]})

    class SquaresConnector(SourceConnector):
        def create_source(self, declared, options):
            return Squares(pa.schema({"n": pa.int64(), "square": pa.int64()}), declared, options)

    register_connector("squares", SquaresConnector())

A format is installed in the group `fedopt.formats`, or is passed to `register_format`.
"""

from fedopt.connectors.arrow_sources import BoundedArrowSource, UnboundedArrowSource
from fedopt.connectors.connector import SourceConnector
from fedopt.connectors.file_system import FileSet
from fedopt.connectors.formats.arrow_files import ArrowFileSource
from fedopt.connectors.formats.base import FileFormat, Format, KeyFormat, MessageFormat, WritableFormat
from fedopt.connectors.formats.decoding import (
    DecodedKeys,
    DecodedMessages,
    DecodedRows,
    InferredSchema,
    KeyDecoder,
    MessageBatch,
    MessageDecoder,
)
from fedopt.connectors.formats.registry import register_format
from fedopt.connectors.formats.text.blocks import Block
from fedopt.connectors.formats.text.format import TextFormat
from fedopt.connectors.formats.text.parser import ParsedColumns, RawRecords, TextParser
from fedopt.connectors.options import ConnectorOptions
from fedopt.connectors.registry import SOURCE_CONNECTORS
from fedopt.connectors.scan import ColumnFilter, ScanRequest
from fedopt.connectors.source_batch import RowError, RowProvenance, SourceBatch
from fedopt.errors import OptionError
from fedopt.sinks.registry import SINK_CONNECTORS
from fedopt.sinks.sink import Sink, SinkConnector, SinkContext, SinkFactory, SinkState, TerminationReason

__all__ = [
    "ArrowFileSource",
    "Block",
    "BoundedArrowSource",
    "ColumnFilter",
    "ConnectorOptions",
    "DecodedKeys",
    "DecodedMessages",
    "DecodedRows",
    "FileFormat",
    "FileSet",
    "Format",
    "InferredSchema",
    "KeyDecoder",
    "KeyFormat",
    "MessageBatch",
    "MessageDecoder",
    "MessageFormat",
    "ParsedColumns",
    "RawRecords",
    "RowError",
    "RowProvenance",
    "ScanRequest",
    "Sink",
    "SinkConnector",
    "SinkContext",
    "SinkFactory",
    "SinkState",
    "SourceBatch",
    "SourceConnector",
    "TerminationReason",
    "TextFormat",
    "TextParser",
    "UnboundedArrowSource",
    "WritableFormat",
    "register_connector",
    "register_format",
]


def register_connector(name: str, connector: SourceConnector | SinkConnector) -> None:
    """Make `connector` available to the tables of this process as `connector = 'name'`.

    It replaces a connector that was registered or installed as `name`, but not a built-in one. The workers
    of a cluster are other processes, so they find only the connectors that are installed as entry points.
    """
    if not isinstance(connector, SourceConnector | SinkConnector):
        raise OptionError(
            f"connector must be an instance of SourceConnector or SinkConnector, not {connector!r}."
        )
    if SOURCE_CONNECTORS.is_builtin(name) or SINK_CONNECTORS.is_builtin(name):
        raise OptionError(f"Cannot register a connector as {name!r}: that name is built in.")
    if isinstance(connector, SourceConnector):
        SOURCE_CONNECTORS.register(name, connector)
    if isinstance(connector, SinkConnector):
        SINK_CONNECTORS.register(name, connector)
