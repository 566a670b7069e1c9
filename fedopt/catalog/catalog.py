"""The catalog: maps the table names of scripts to sources."""

import contextlib
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from fedopt.catalog.declarations import merge_declared_schemas
from fedopt.catalog.entries import CatalogEntry, RemoteInputResolver, create_unbound_error
from fedopt.catalog.identifiers import Identifier, normalize_keys, to_identifier
from fedopt.connectors import Source, open_source
from fedopt.connectors.duckdb_table.database import Database
from fedopt.connectors.duckdb_table.table_scan import DatabaseSource
from fedopt.connectors.inference_cache import InferenceCache
from fedopt.connectors.options import ConnectorOptions
from fedopt.connectors.registry import is_declared_unbounded
from fedopt.errors import OptionError, UnsupportedError
from fedopt.plan.nodes import Scan
from fedopt.plan.table_descriptor import ResolvedTable, TableDescriptor, TableProvider
from fedopt.plan.types import from_field

EXAMPLE_INPUT = "plugs"
"""If nothing is bound and the script does not declare it, this name is the smart-plug generator."""


class Catalog(TableProvider):
    """The inputs of one query, or of all the queries of a `Runtime`.

    An input is opened when a script first references it. Names are case-insensitive, and a method that takes
    a `Scan.source` accepts the name of a partition too. One thread at a time may change the catalog while
    others read it, because each change replaces the mapping of entries.
    """

    def __init__(
        self,
        inputs: Mapping[str, object] | None,
        database: object = None,
        *,
        changes: bool = False,
        is_shared: bool = False,
        kept_open: Collection[str] = (),
        remote_resolver: RemoteInputResolver | None = None,
        inference_cache: InferenceCache | None = None,
    ) -> None:
        """Create a catalog without opening any input.

        Args:
            inputs: The data that the user has bound, by table name.
            database: The path of a DuckDB file or a connection, whose tables and macros scripts may use.
            changes: Whether results follow bounded inputs as they are read.
            is_shared: Whether several queries read the same sources.
            kept_open: The bounded inputs to plan as unbounded, because another source will continue them.
            remote_resolver: Finds the inputs that other sites read. None for a run in this process.
            inference_cache: The inferred schemas of text files, if another catalog has already read them.
        """
        self.changes = changes
        self.is_shared = is_shared
        self.database = None if database is None else Database(database)
        self._bound_values = normalize_keys(validate_inputs(inputs))
        self._remote_resolver = remote_resolver
        self._inference_cache = InferenceCache() if inference_cache is None else inference_cache
        self._entries: Mapping[Identifier, CatalogEntry] = {}
        self._kept_open = frozenset(map(to_identifier, kept_open))
        self._is_frozen = False

        contents = self.database.catalog if self.database else None
        remote_names = remote_resolver.table_names if remote_resolver else ()
        self._has_bindings = bool(inputs or self.database or remote_names)
        self._bound_names = [*remote_names, *(contents.tables if contents else ()), *(inputs or ())]
        if not (inputs or contents or remote_names):
            self._bound_names.append(EXAMPLE_INPUT)
        self._macros = contents.macros if contents else {}

    @property
    def names(self) -> Sequence[str]:
        """The tables that a script may reference without declaring them."""
        scanned_names = [entry.name for entry in self.entries if entry.read_types is not None]
        return [*self._bound_names, *scanned_names]

    @property
    def macros(self) -> Mapping[str, str]:
        return self._macros

    @property
    def entries(self) -> Collection[CatalogEntry]:
        """The entries of the inputs that have been opened."""
        return self._entries.values()

    @property
    def sources(self) -> dict[str, Source]:
        """The sources of all opened inputs and of their partitions, by name."""
        sources: dict[str, Source] = {}
        for entry in self.entries:
            sources |= {
                partition.name: partition.source for partition in entry.partitions if partition.source
            }
            if entry.source:
                sources[entry.name] = entry.source
        return sources

    @property
    def is_distributed(self) -> bool:
        """Whether inputs can be at other sites, which is so if the catalog has a remote resolver."""
        return self._remote_resolver is not None

    @property
    def has_unbounded_input(self) -> bool:
        """Whether an opened input is unbounded or is kept open."""
        return any(self.is_unbounded(entry.name) for entry in self.entries)

    def find_entry(self, name: str) -> CatalogEntry | None:
        """Return the entry of the opened input or partition `name`, or None if there is none."""
        entries = self._entries
        if entry := entries.get(to_identifier(name)):
            return entry
        for entry in entries.values():
            if entry.find_partition(name):
                return entry
        return None

    def get_entry(self, name: str) -> CatalogEntry:
        """Return the entry of the opened input or partition `name`, or raise `KeyError`."""
        entry = self.find_entry(name)
        if entry is None:
            raise KeyError(name)
        return entry

    def get_source(self, name: str) -> Source | None:
        """Return the source of the input or partition `name`, or None if it is not open or has no data."""
        entry = self.find_entry(name)
        if entry is None:
            return None
        partition = entry.find_partition(name) if len(entry.partitions) > 1 else None
        return partition.source if partition else entry.source

    def get_bound_value(self, name: str) -> object:
        """Return the data that `inputs` binds to `name`, or None."""
        return self._bound_values.get(to_identifier(name))

    def is_unbounded(self, name: str) -> bool:
        """Return whether the input or partition `name` is planned as unbounded."""
        source = self.get_source(name)
        return source is not None and (source.is_unbounded or self._is_kept_open(name))

    def list_unbounded_inputs(self, scans: Iterable[Scan]) -> list[str]:
        """Return the sorted `Scan.source` names of those `scans` that are planned as unbounded."""
        return sorted(filter(self.is_unbounded, {scan.source for scan in scans}))

    def open(self, declared: TableDescriptor) -> ResolvedTable:
        """Open the input that a script declares as `declared`, store its entry, and return its schema.

        The entry of an input that an earlier query scans is reused, and `OptionError` is raised if the
        declarations conflict. Raises `InputError` if the input has neither data nor declared columns.
        """
        descriptor = self._apply_example_default(declared)
        entry = self.find_entry(descriptor.name)
        if entry and entry.read_types is not None:
            entry = self._reconcile_entry(entry, descriptor)
        else:
            entry = self._create_entry(descriptor)
        self._store_entry(entry)

        source = entry.source
        if source:
            source.add_usage(descriptor.usage)
        elif not entry.descriptor.declared_schema:
            raise create_unbound_error(descriptor.name)
        exact_types = source.exact_types if isinstance(source, DatabaseSource) else {}
        types = {field.name: exact_types.get(field.name) or from_field(field) for field in entry.schema}
        is_unbounded = self.is_unbounded(entry.name)
        is_refreshed = bool(source and source.options.refresh_seconds)
        is_continuous = is_unbounded or (self.changes and not _is_lookup_table(source))
        return ResolvedTable(
            types, is_unbounded, is_continuous, is_refreshed, source.hidden_columns if source else ()
        )

    def open_local_source(self, descriptor: TableDescriptor, value: object) -> Source | None:
        """Return a new source for the bound data `value`, or else for the options of `descriptor`.

        Failing that, open the table of the same name in `database`. Return None if there is no data. The
        catalog's entries do not change.
        """
        source = open_source(
            descriptor.name,
            value,
            descriptor.declared_schema,
            descriptor.options,
            time_zone=descriptor.time_zone,
            is_shared=self.is_shared,
            primary_key=descriptor.primary_key,
            not_null_columns=descriptor.not_null_columns,
            inference_cache=self._inference_cache,
        )
        if source is not None or self.database is None:
            return source
        options = ConnectorOptions(
            descriptor.name,
            descriptor.options,
            descriptor.time_zone,
            self.is_shared,
            not_null_columns=descriptor.not_null_columns,
        )
        return self.database.open_table(
            descriptor.name, descriptor.declared_schema, options.source_options, descriptor.time_zone
        )

    def register_scans(self, scans: Iterable[Scan]) -> None:
        """Record the columns that `scans` read, so that no later declaration changes their types."""
        for scan in scans:
            entry = self.get_entry(scan.source)
            read_types = {name: column.type.arrow for column, name in scan.fields.items()}
            self._store_entry(replace(entry, read_types={**(entry.read_types or {}), **read_types}))

    def freeze_schemas(self) -> None:
        """Refuse later declarations that would reopen a scanned input, because a run is reading it."""
        self._is_frozen = True

    def find_inputs_to_keep_open(self, scans: Sequence[Scan]) -> set[str]:
        """Return the names of the inputs of `scans` that another source may continue after `keep_open`.

        These are the streams and the tables that are declared unbounded. If there is none, every input that
        is not a lookup table qualifies.
        """
        stream_names = set()
        candidate_names = set()
        for scan in scans:
            entry = self.get_entry(scan.source)
            if scan.is_stream or is_declared_unbounded(entry.descriptor.options):
                stream_names.add(entry.name)
            elif not _is_lookup_table(entry.source):
                candidate_names.add(entry.name)
        return stream_names or candidate_names

    def keep_open(self, names: Iterable[str]) -> bool:
        """Plan the inputs `names` as unbounded, and return whether any of them was not kept open yet."""
        new_identifiers = set(map(to_identifier, names)) - self._kept_open
        self._kept_open |= new_identifiers
        return bool(new_identifiers)

    def merge_inputs(self, replacements: Mapping[str, object] | None) -> dict[str, object]:
        """Return the bound inputs updated with `replacements`, under the names that the catalog uses."""
        names = normalize_keys(
            {name: name for name in (*self.names, *(entry.name for entry in self.entries))}
        )
        values = self._bound_values | normalize_keys(validate_inputs(replacements))
        return {names.get(identifier, identifier): value for identifier, value in values.items()}

    @contextlib.contextmanager
    def rollback_on_error(self) -> Iterator[None]:
        """Undo the changes made in this context if it raises, so that a refused query leaves no trace."""
        entries = self._entries
        kept_open = self._kept_open
        try:
            yield
        except BaseException:
            self._entries = entries
            self._kept_open = kept_open
            raise

    def _is_kept_open(self, name: str) -> bool:
        """Return whether `keep_open` has marked the input `name`, or the input of that partition, as
        unbounded.
        """
        return to_identifier(self.get_entry(name).name) in self._kept_open

    def _store_entry(self, entry: CatalogEntry) -> None:
        """Add `entry`, or replace the entry of the same name, in a new copy of `_entries`."""
        self._entries = {**self._entries, to_identifier(entry.name): entry}

    def _apply_example_default(self, descriptor: TableDescriptor) -> TableDescriptor:
        """Return `descriptor`, with the smart-plug connector if it is an undefined `EXAMPLE_INPUT`.

        That applies only if nothing is bound and `descriptor` has no columns or options. It logs a warning.
        """
        is_defined = self._has_bindings or descriptor.declared_schema or descriptor.options
        if descriptor.name != EXAMPLE_INPUT or is_defined:
            return descriptor
        logging.getLogger("fedopt").warning(
            f"No input is bound, so {EXAMPLE_INPUT} is generated smart-plug data."
        )
        return replace(descriptor, options={"connector": "smart_plugs"})

    def _create_entry(self, descriptor: TableDescriptor) -> CatalogEntry:
        """Open the input of `descriptor`, at its sites or else locally, and return its entry, not yet stored.

        Raises `UnsupportedError` for the option `refresh` in a distributed catalog.
        """
        value = self.get_bound_value(descriptor.name)
        entry = self._remote_resolver.resolve(descriptor, value) if self._remote_resolver else None
        entry = entry or CatalogEntry(descriptor, self.open_local_source(descriptor, value))
        if self.is_distributed and entry.source and entry.source.options.refresh_seconds:
            raise UnsupportedError(
                f"{entry.name} has the option refresh, which does not work on sites or on a cluster."
            )
        return entry

    def _reconcile_entry(self, entry: CatalogEntry, descriptor: TableDescriptor) -> CatalogEntry:
        """Return `entry`, or a reopened entry if `descriptor` declares column types that its source lacks.

        Raises `OptionError` if `descriptor` conflicts with the declarations or the scans of earlier queries.
        """
        schema = merge_declared_schemas(entry, descriptor, is_frozen=self._is_frozen)
        if schema is None:
            return entry
        usage = entry.source.usage if entry.source else entry.descriptor.usage
        reopened = self._create_entry(replace(entry.descriptor, declared_schema=schema, usage=usage))
        if reopened.source:
            reopened.source.add_usage(usage)
        return replace(reopened, read_types=entry.read_types)


def validate_inputs(inputs: Mapping[str, object] | None) -> Mapping[str, object]:
    """Return `inputs`, or `{}` for None. Raises `OptionError` unless it is a mapping with string keys."""
    if inputs is None:
        return {}
    if not isinstance(inputs, Mapping) or not all(isinstance(name, str) for name in inputs):
        raise OptionError('inputs takes a dict from names to data, such as {"plugs": "plugs.parquet"}.')
    return inputs


def _is_lookup_table(source: Source | None) -> bool:
    """Return whether `source` is a database table or is refreshed, and so is read whole under `changes`."""
    return isinstance(source, DatabaseSource) or bool(source and source.options.refresh_seconds)
