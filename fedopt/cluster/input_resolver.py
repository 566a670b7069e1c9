"""Finds the sites or the workers that hold the inputs of a query."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from fedopt.catalog.entries import CatalogEntry, InputPartition, RemoteInputResolver
from fedopt.catalog.identifiers import normalize_keys, to_identifier
from fedopt.cluster.deployment import ClusterOptions
from fedopt.cluster.remote_source import RemoteSource, SourceDescriptor, list_file_sizes
from fedopt.cluster.topology import TablePartition
from fedopt.connectors import Source
from fedopt.connectors.casting.name_matching import normalize_identifier
from fedopt.connectors.casting.schemas import is_text, merge_schemas
from fedopt.costs.network import CALLER
from fedopt.errors import InputError
from fedopt.plan.table_descriptor import TableDescriptor
from fedopt.plan.table_options import TableOptions


class SiteInputResolver(RemoteInputResolver):
    """Resolves the inputs of one query: by the sites file, or else by asking the workers for its files."""

    def __init__(self, cluster_options: ClusterOptions, sites: Sequence[str]) -> None:
        self.source_descriptors: dict[str, SourceDescriptor] = {}
        """How a site opens each input or partition that has been resolved, by `Scan.source`."""
        self._cluster = cluster_options.cluster
        self._topology = cluster_options.topology
        self._tables = self._topology.tables if self._topology else {}
        self._sites = sites

    @property
    def table_names(self) -> Sequence[str]:
        """The tables in the sites file, which a script may reference without declaring them."""
        return list(self._tables)

    def resolve(self, descriptor: TableDescriptor, value: object) -> CatalogEntry | None:
        """Return the catalog entry of the table `descriptor`, or None if the client reads the table.

        The sites file applies only if no `value` is bound to the table. Otherwise the workers of a remote
        cluster are probed. Adds the resolved partitions to `source_descriptors`.
        """
        partitions = normalize_keys(self._tables).get(to_identifier(descriptor.name))
        if partitions and value is None:
            return self._open_partitions(descriptor, partitions)
        return None if self._cluster.is_local else self._find_worker(descriptor, value)

    def _open_partitions(
        self, descriptor: TableDescriptor, partitions: Sequence[TablePartition]
    ) -> CatalogEntry:
        """Open the `partitions` that have data with a common schema, and return the catalog entry.

        Adds them to `source_descriptors`, as `table@site` if there are several partitions. Raises
        `InputError` if the columns are unknown, or only some partitions are unbounded.
        """
        name = descriptor.name
        partitions_by_name = {
            f"{name}@{partition.site}" if len(partitions) > 1 else name: partition for partition in partitions
        }
        source_descriptors = {
            partition_name: self._describe_partition(descriptor, partition)
            for partition_name, partition in partitions_by_name.items()
            if partition.has_data
        }
        if not source_descriptors and not descriptor.declared_schema:
            raise InputError(f"{name} is declared by its size alone, so CREATE TABLE must list its columns.")
        sources = {key: self._open_source(value) for key, value in source_descriptors.items()}
        schema = _unify_schemas(name, sources, descriptor.declared_schema)
        for partition_name, source in list(sources.items()):
            column_names = set(map(normalize_identifier, source.schema.names))
            partition_schema = pa.schema(
                field for field in schema if normalize_identifier(field.name) in column_names
            )
            if source.schema != partition_schema:
                source_descriptors[partition_name] = source_descriptors[partition_name].with_schema(
                    partition_schema
                )
                sources[partition_name] = self._open_source(source_descriptors[partition_name])
        if len({source.is_unbounded for source in sources.values()}) > 1:
            raise InputError(f"{name} is live at some sites, and not at others.")
        self.source_descriptors |= source_descriptors

        input_partitions = [
            InputPartition(key, partition.site, sources.get(key), partition.row_count, partition.byte_count)
            for key, partition in partitions_by_name.items()
        ]
        if not sources:
            return CatalogEntry(descriptor, None, input_partitions)
        first_source, *_ = sources.values()
        return CatalogEntry(descriptor, first_source.with_schema(schema), input_partitions)

    def _describe_partition(self, descriptor: TableDescriptor, partition: TablePartition) -> SourceDescriptor:
        """Return the table `descriptor` at the site of `partition`, whose options take precedence.

        On an in-process cluster, the path of `partition` is resolved against the directory of the sites file.
        """
        options = TableOptions(descriptor.options) | partition.options
        if self._topology and self._cluster.is_local and "path" in partition.options:
            options |= {"path": _to_absolute_path(options["path"], self._topology.base_directory)}
        return SourceDescriptor(partition.site, replace(descriptor, options=options))

    def _open_source(self, source_descriptor: SourceDescriptor) -> Source:
        """Open the source directly on an in-process cluster, or else as a `RemoteSource` proxy."""
        if self._cluster.is_local:
            return source_descriptor.open()
        return RemoteSource(self._cluster, source_descriptor)

    def _find_worker(self, descriptor: TableDescriptor, value: object) -> CatalogEntry | None:
        """Return a catalog entry at the first site whose worker can open the table `descriptor`.

        `value` is the object bound to the table. If the client has files at the table's paths too, the
        worker's must have the same names and sizes. Adds the table to `source_descriptors`. Return None if no
        site can open it, or it is standard input, a named pipe or an in-process object.
        """
        source_descriptor = _describe_for_workers(descriptor, value)
        if source_descriptor is None:
            return None
        paths = source_descriptor.paths or [source_descriptor.table.options.get("path", "")]
        if any(path and Path(path).is_fifo() for path in paths):
            return None
        local_file_sizes = None
        if any(paths):
            with contextlib.suppress(InputError):
                local_file_sizes = list_file_sizes(source_descriptor.open())
        for site in self._sites:
            site_descriptor = replace(source_descriptor, site=site)
            with contextlib.suppress(InputError):
                source = RemoteSource(self._cluster, site_descriptor)
                if local_file_sizes is None or source.file_sizes == local_file_sizes:
                    self.source_descriptors[descriptor.name] = site_descriptor
                    return CatalogEntry(descriptor, source, [InputPartition(descriptor.name, site, source)])
        return None


def _describe_for_workers(descriptor: TableDescriptor, value: object) -> SourceDescriptor | None:
    """Return a descriptor of the table with absolute paths, which a worker can try to open.

    `value` is the object bound to the table. Return None for standard input or an in-process object.
    """
    options = TableOptions(descriptor.options)
    paths = None
    if value is not None:
        values = value if isinstance(value, list) else [value]
        paths = [
            _to_absolute_path(path) for path in values if isinstance(path, str | os.PathLike) and path != "-"
        ]
        if not paths or len(paths) < len(values):
            return None
    elif not options or options.get("connector", "").lower() == "stdin" or options.get("path") == "-":
        return None
    options |= {key: _to_absolute_path(options[key]) for key in ("path", "rejects") if key in options}
    return SourceDescriptor(CALLER, replace(descriptor, options=options), paths)


def _unify_schemas(name: str, sources: Mapping[str, Source], declared: pa.Schema) -> pa.Schema:
    """Return the union of the columns of `sources`, the partitions of the input `name`.

    Each column has its `declared` type, or else a common supertype. Raises `InputError` if there is none.
    """
    non_text_names: set[str] = set()
    for source in sources.values():
        non_text_names.update(
            normalize_identifier(field.name) for field in source.schema if not is_text(field.type)
        )
    schemas = [_clear_empty_text_types(source, non_text_names) for source in sources.values()]
    return merge_schemas(f"{name} ({', '.join(sources)})", schemas, declared)


def _clear_empty_text_types(source: Source, non_text_names: set[str]) -> pa.Schema:
    """Return the schema of `source` with the null type for text columns that have no sampled value.

    Such a column was inferred as text for lack of evidence. Only `non_text_names`, for which another
    partition has a type, are checked.
    """
    names = [
        field.name
        for field in source.schema
        if is_text(field.type) and normalize_identifier(field.name) in non_text_names
    ]
    if not names:
        return source.schema
    sample = source.sample(names).table
    empty_names = {name for name in names if sample[name].null_count == len(sample)}
    return pa.schema(
        field.with_type(pa.null()) if field.name in empty_names else field for field in source.schema
    )


def _to_absolute_path(path: str | os.PathLike[str], base_directory: Path = Path()) -> str:
    """Return `path` with `~` expanded, resolved against `base_directory` if it is relative."""
    # Unlike `Path.expanduser`, this leaves an unknown user's `~name` as it is and does not raise.
    return str((base_directory / os.path.expanduser(path)).absolute())  # noqa: PTH111
