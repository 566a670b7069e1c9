"""Creates the sink factories of a query: from the argument `sink`, or for the target of `INSERT INTO`."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from fedopt.connectors import Source
from fedopt.connectors.connector import ENTRY_POINT_GROUP
from fedopt.connectors.duckdb_table.database import Database
from fedopt.connectors.file.listing import is_path_in_pattern
from fedopt.connectors.options import ConnectorOptions
from fedopt.connectors.plugin_registry import PluginRegistry
from fedopt.errors import OptionError, OutputError, suggest_name
from fedopt.plan.table_descriptor import InsertTarget
from fedopt.sinks.database import DuckDBTableSink
from fedopt.sinks.file_factory import create_path_sink_factory
from fedopt.sinks.sink import CallbackSink, SinkConnector, SinkFactory
from fedopt.sinks.upsert import wrap_for_upserts

SINK_CONNECTORS = PluginRegistry(
    ENTRY_POINT_GROUP,
    SinkConnector,
    {
        "file": "fedopt.sinks.connectors:FileSinkConnector",
        "filesystem": "fedopt.sinks.connectors:FileSinkConnector",
        "stdout": "fedopt.sinks.connectors:StdoutConnector",
        "print": "fedopt.sinks.connectors:StdoutConnector",
        "kafka": "fedopt.sinks.connectors:KafkaSinkConnector",
        "upsert-kafka": "fedopt.sinks.connectors:KafkaSinkConnector",
    },
)
_COMMON_SINK_OPTIONS = ("connector", "changelog")


def create_sink_factory(sink: object, format_name: str | None = None) -> SinkFactory:
    """Return the factory for `sink`: a function to call with each batch, a path, `-`, or a factory.

    `format_name` replaces the default format of a path or `-`. Raise `OptionError` for any other type.
    """
    if isinstance(sink, SinkFactory):
        return sink
    if callable(sink):
        function: Callable[..., object] = sink
        return SinkFactory("a callback", lambda _context, _state: CallbackSink(function))
    if not isinstance(sink, str | os.PathLike):
        raise OptionError(f"sink takes a function, a path or a list of these, not {type(sink).__name__}.")
    return create_path_sink_factory(os.fsdecode(sink), format_name)


def create_sink_factories(insert_factory: SinkFactory | None, sink: object) -> list[SinkFactory]:
    """Return `insert_factory` if there is one, then a factory for `sink` or for each item of that list."""
    factories = [insert_factory] if insert_factory else []
    if isinstance(sink, list):
        factories += map(create_sink_factory, sink)
    elif sink is not None:
        factories.append(create_sink_factory(sink))
    return factories


def create_insert_sink_factory(target: InsertTarget, database: Database | None) -> SinkFactory:
    """Return the factory for `INSERT INTO target`. A target without options is a table of `database`."""
    name = ".".join(target.name)
    if not target.options:
        if not database:
            raise OptionError(
                f"INSERT INTO {name} has no destination. Name a DuckDB database with database= or"
                " --database PATH, or declare the table with a path or a connector."
            )
        create_sink = partial(DuckDBTableSink, database, target)
        return SinkFactory(database.label, create_sink, database.path, name.lower())
    options = ConnectorOptions(name, target.options, primary_key=target.primary_key)
    connector = SINK_CONNECTORS.find(options.connector_name)
    if not connector:
        suggestion = suggest_name(options.connector_name, SINK_CONNECTORS.list_names())
        raise OptionError(f"INSERT INTO cannot write to the connector {options.connector_name}.{suggestion}")
    options.validate_keys((*_COMMON_SINK_OPTIONS, *connector.get_sink_options(options)))
    factory = connector.create_sink_factory(options)
    return wrap_for_upserts(factory, target.primary_key) if options.is_upsert else factory


def validate_output_paths(
    factories: Sequence[SinkFactory], sources: Mapping[str, Source], *, is_continuous: bool
) -> None:
    """Raise `OutputError` if two of `factories` write one file or table, or one that `sources` read.

    A query may replace a bounded input file unless it `is_continuous`.
    """
    tables_by_file = defaultdict[tuple[Path | None, str], set[str]](set)
    for factory in factories:
        if not factory.is_exactly_once:
            continue
        path = factory.path.resolve() if factory.path else None
        other_tables = tables_by_file[path, factory.example_file]
        # A sink without a table owns its whole file.
        if other_tables and (not factory.table or other_tables & {factory.table, ""}):
            target = " in ".join(map(str, filter(None, (factory.table, path))))
            raise OutputError(f"{target} is named as an output twice.")
        other_tables.add(factory.table)
        if path:
            _check_not_read(path, factory.example_file, sources, is_continuous=is_continuous)


def _check_not_read(
    path: Path, example_file: str, sources: Mapping[str, Source], *, is_continuous: bool
) -> None:
    """Raise `OutputError` if one of `sources` tails the output `path` or writes its rejects there.

    If `path` is a directory, `example_file` is the relative path of a typical output file in it. If the query
    `is_continuous`, `path` must not be a bounded input file either.
    """
    for name, source in sources.items():
        if source.options.rejects_path and source.options.rejects_path.resolve() == path:
            raise OutputError(f"{path} cannot hold both the results and the rejects of {name}.")
        if source.tailed_pattern and is_path_in_pattern(source.tailed_pattern, path / example_file):
            raise OutputError(
                f"{name} follows {source.tailed_pattern}, so it would read the results in {path}."
            )
        # A batch run replaces its output only after it has read all of its input.
        if is_continuous and path in map(Path.resolve, source.files):
            raise OutputError(f"The results would replace {path}, which {name} reads.")
