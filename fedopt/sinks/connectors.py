"""The built-in sink connectors for files, standard output and Kafka."""

from fedopt.connectors.kafka.connector import KAFKA_OPTIONS
from fedopt.connectors.options import ConnectorOptions
from fedopt.errors import OptionError
from fedopt.sinks.file_factory import create_path_sink_factory
from fedopt.sinks.sink import SinkConnector, SinkFactory


class FileSinkConnector(SinkConnector):
    """Appends to the file at the option `path`, or adds part files to that directory."""

    sink_options = ("path", "format", "partition_by", "roll")

    def create_sink_factory(self, options: ConnectorOptions) -> SinkFactory:
        if "path" not in options.values:
            raise OptionError(f"Table {options.table} needs a path: add path = '…' to its options.")
        listed_names = options.values.get("partition_by", "").split(",")
        partition_columns = [name.strip() for name in listed_names if name.strip()]
        key_names = set(map(str.lower, options.primary_key))
        if options.is_upsert and not key_names.issuperset(map(str.lower, partition_columns)):
            raise OptionError(
                f"Table {options.table} holds upserts, so it can be partitioned only by columns of its"
                " PRIMARY KEY. Otherwise the rows of a key would lose their order."
            )
        return create_path_sink_factory(
            options.values["path"],
            options.values.get("format"),
            partition_columns,
            options.get_seconds("roll"),
            keeps_existing_rows=True,
        )


class StdoutConnector(SinkConnector):
    """Prints to standard output."""

    sink_options = ("format",)

    def create_sink_factory(self, options: ConnectorOptions) -> SinkFactory:
        return create_path_sink_factory("-", options.values.get("format"))


class KafkaSinkConnector(SinkConnector):
    """Produces one message for each row."""

    sink_options = (*KAFKA_OPTIONS, "key")

    def create_sink_factory(self, options: ConnectorOptions) -> SinkFactory:
        from fedopt.sinks.kafka import KafkaSink  # It loads the client library.

        label = f"the Kafka topic {options.values.get('topic')}"
        return SinkFactory(label, lambda context, _: KafkaSink(options, context))
