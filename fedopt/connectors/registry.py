"""Opens the source of a table: from the Python value that is bound to it, or through its connector."""

import os
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import duckdb
import pyarrow as pa

from fedopt.connectors.connector import ENTRY_POINT_GROUP, SourceConnector
from fedopt.connectors.file.source_factory import open_paths
from fedopt.connectors.formats.base import Format
from fedopt.connectors.formats.registry import get_format_option
from fedopt.connectors.inference_cache import InferenceCache
from fedopt.connectors.input_errors import wrap_input_errors
from fedopt.connectors.options import ConnectorOptions
from fedopt.connectors.plugin_registry import PluginRegistry
from fedopt.connectors.python.dict_rows import get_data_frame_library, is_tabular, to_arrow_table
from fedopt.connectors.python.iterator_source import Inlet, IterableSource
from fedopt.connectors.python.table_source import ArrowStreamSource, RelationSource, TableSource
from fedopt.connectors.source import Source
from fedopt.errors import InputError, OptionError, suggest_name

SOURCE_CONNECTORS = PluginRegistry(
    ENTRY_POINT_GROUP,
    SourceConnector,
    {
        "file": "fedopt.connectors.file.connector:FileSourceConnector",
        "filesystem": "fedopt.connectors.file.connector:FileSourceConnector",
        "stdin": "fedopt.connectors.file.connector:StdinConnector",
        "kafka": "fedopt.connectors.kafka.connector:KafkaSourceConnector",
        "upsert-kafka": "fedopt.connectors.kafka.connector:KafkaSourceConnector",
        "smart_plugs": "fedopt.connectors.generators.smart_plugs:SmartPlugsConnector",
        "nexmark": "fedopt.connectors.generators.nexmark:NexmarkConnector",
    },
)
_COMMON_SOURCE_OPTIONS = ("connector", "rejects", "idle_timeout", "refresh", "changelog")


def open_source(
    name: str,
    value: object | None,
    declared: pa.Schema,
    options: Mapping[str, str],
    *,
    time_zone: str = "UTC",
    is_shared: bool = False,
    primary_key: tuple[str, ...] = (),
    not_null_columns: tuple[str, ...] = (),
    inference_cache: InferenceCache | None = None,
) -> Source | None:
    """Return the source of the table `name`: the bound `value` if any, else what its `options` describe.

    Return None if `value` is None and `options` have neither `connector` nor `path`. Times without an offset
    that are read as TIMESTAMPTZ are local times of `time_zone`. `is_shared` means that several queries may
    read the source.
    """
    connector_options = ConnectorOptions(
        name,
        options,
        time_zone,
        is_shared,
        primary_key,
        not_null_columns,
        inference_cache or InferenceCache(),
    )
    connector_name = connector_options.connector_name
    connector = SOURCE_CONNECTORS.find(connector_name)
    if connector:
        connector_options.validate_keys(
            (*_COMMON_SOURCE_OPTIONS, *connector.get_source_options(connector_options))
        )
    if value is not None:  # A binding may replace an unknown connector too, with all its options.
        # A format such as debezium-json changes what the rows mean, so a binding cannot ignore it.
        get_format_option(connector_options, "format", Format)
        get_format_option(connector_options, "value.format", Format)
        return _open_bound_value(value, declared, connector_options)
    if not connector:
        suggestion = suggest_name(connector_name, SOURCE_CONNECTORS.list_names())
        raise OptionError(f"Table {name} has an unknown connector {connector_name}.{suggestion}")
    if "connector" not in options and "path" not in options:
        return None
    with wrap_input_errors(f"table {name}"):
        return connector.create_source(declared, connector_options)


def is_declared_unbounded(options: Mapping[str, str]) -> bool:
    """Return whether a table with `options` would be unbounded without a binding and without an `end`."""
    connector_options = ConnectorOptions("", options)
    connector = SOURCE_CONNECTORS.find(connector_options.connector_name)
    return connector is not None and connector.is_unbounded(connector_options)


def _open_bound_value(value: object, declared: pa.Schema, options: ConnectorOptions) -> Source:
    """Return the source for `value`, by its Python type: path, inlet, table, relation, stream or iterable.

    Raise `InputError` for any other type.
    """
    name = options.table
    source_options = options.source_options
    if isinstance(value, str | os.PathLike):
        return open_paths([os.fsdecode(value)], declared, options, is_bound=True)
    if isinstance(value, Inlet):
        return IterableSource(f"the inlet {name}", value, declared, options)
    if is_tabular(value):
        label = f"the {'DataFrame' if get_data_frame_library(value) else 'Arrow table'} {name}"
        with wrap_input_errors(label):
            return TableSource(label, to_arrow_table(value), declared, source_options)
    if isinstance(value, duckdb.DuckDBPyRelation):
        return RelationSource(f"the DuckDB relation {name}", value, declared, source_options)
    if hasattr(value, "__arrow_c_stream__"):
        return ArrowStreamSource(f"the Arrow stream {name}", value, declared, source_options)
    if not isinstance(value, Iterable) or isinstance(value, Mapping | bytes | bytearray):
        raise InputError(
            f"Input {name} is a {type(value).__name__}. Pass a path, an Arrow table or stream, a DataFrame,"
            " a DuckDB relation, or a list or iterable of dicts or record batches."
        )
    if isinstance(value, Collection):
        return _open_list(list(value), declared, options)
    return IterableSource(f"the iterable {name}", value, declared, options)


def _open_list(items: list[Any], declared: pa.Schema, options: ConnectorOptions) -> Source:
    """Return a file source if all `items` are paths, or else an in-memory table of their rows."""
    if items and all(isinstance(item, str | os.PathLike) for item in items):
        return open_paths(list(map(os.fsdecode, items)), declared, options, is_bound=True)
    label = f"the list {options.table}"
    with wrap_input_errors(label):
        return TableSource.from_items(label, items, declared, options)
