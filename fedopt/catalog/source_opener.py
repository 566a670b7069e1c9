"""Opens the sources that a run reads."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

import pyarrow as pa

from fedopt.catalog.catalog import Catalog, validate_inputs
from fedopt.catalog.entries import CatalogEntry, create_unbound_error
from fedopt.catalog.identifiers import Identifier, normalize_keys, to_identifier
from fedopt.connectors import Source
from fedopt.errors import InputError, OptionError, suggest_name
from fedopt.plan.nodes import Scan

type _FieldsByName = Mapping[str, pa.Field]


class SourceOpener:
    """Provides a source for each scan, whether its plan was made from `catalog` or read from a checkpoint."""

    def __init__(self, catalog: Catalog, replacements: Mapping[str, object] | None = None) -> None:
        """`replacements` binds other data to inputs of `catalog`. At least one of its names must match."""
        self._catalog = catalog
        self._replacements = normalize_keys(validate_inputs(replacements))
        self._replacement_sources: dict[tuple[Identifier, frozenset[pa.Field]], Source] = {}
        """By input and by the fields that are read, so that each replacement is opened only once."""
        if self._replacements and not any(map(catalog.find_entry, self._replacements)):
            name, *_ = self._replacements
            suggestion = suggest_name(name, [entry.name for entry in catalog.entries])
            raise OptionError(f"The plan reads no input {name}.{suggestion}")

    def open_sources(self, scans: Iterable[Scan], *, reopen: bool = False) -> dict[str, Source]:
        """Return a source for each `Scan.source`, with the columns and types that `scans` read.

        The source that was sampled for planning is reused, unless it is replaced or has other types. Pass
        `reopen` to get new sources, which see the changes that were made to a table since.
        """
        read_fields: dict[str, dict[str, pa.Field]] = defaultdict(dict)
        for scan in scans:
            fields = {name: column.type.to_field(name) for column, name in scan.fields.items()}
            read_fields[scan.source] |= fields
        return {name: self._open_source(name, fields, reopen) for name, fields in read_fields.items()}

    def _open_source(self, name: str, read_fields: _FieldsByName, reopen: bool) -> Source:
        """Return the source of the input or partition `name`, with the types of `read_fields`.

        A local input is opened again if `reopen` is set, if it has a replacement, or if the catalog's source
        lacks those types. Without `reopen`, a replacement is opened once and cached. The source is given the
        script's column usage and the planned schema. Raises `InputError` if `name` is unknown or has no data.
        """
        entry = self._catalog.find_entry(name)
        if entry is None or (entry.partitions and not entry.find_partition(name)):
            raise InputError(
                f"The stored plan reads {name}, but the sites now divide that input otherwise. Resume with"
                " the partitions that the checkpoint was taken with."
            )
        if entry.partitions:
            return self._get_remote_source(name)

        identifier = to_identifier(name)
        cache_key = (identifier, frozenset(read_fields.values()))
        if not reopen and cache_key in self._replacement_sources:
            return self._replacement_sources[cache_key]
        source = entry.source
        if reopen or self._replacements.get(identifier) is not None or not _has_types(source, read_fields):
            declared_fields = {field.name: field for field in entry.descriptor.declared_schema} | dict(
                read_fields
            )
            descriptor = replace(entry.descriptor, declared_schema=pa.schema(declared_fields.values()))
            value = self._replacements.get(identifier, self._catalog.get_bound_value(name))
            source = self._catalog.open_local_source(descriptor, value)
        if source is None:
            raise create_unbound_error(name)

        source.add_usage(entry.descriptor.usage)
        planned_schema = self._find_planned_schema(entry, source, read_fields)
        if planned_schema is not None:
            source.set_planned_schema(planned_schema, entry.descriptor.declared_schema)
        if not reopen and identifier in self._replacements:
            self._replacement_sources[cache_key] = source
        return source

    def _get_remote_source(self, name: str) -> Source:
        """Return the catalog's source for the partition `name`, which its site reopens to read it.

        Raises `InputError` if the partition is declared only by its size.
        """
        source = self._catalog.get_source(name)
        if source is None:
            raise InputError(
                f"{name} is declared by its size alone, so the query can be planned, but not run."
            )
        return source

    def _find_planned_schema(
        self, entry: CatalogEntry, source: Source, read_fields: _FieldsByName
    ) -> pa.Schema | None:
        """Return the columns of `entry` that were known at planning time, or None if `source` inferred them.

        `source` is the one opened for this run, and `read_fields` are the fields that the plan scans. A
        source needs the original schema, not the one that it was reopened with, to report fields that appear
        later and values that contradict an inferred type.
        """
        is_reopened = source is not entry.source
        if self._catalog.is_shared:
            return source.schema if is_reopened else None
        bound_names = set(entry.read_types or ())
        if entry.source is None or (not is_reopened and bound_names == read_fields.keys()):
            return None
        # If the script reads a column that a stored plan does not, that plan predates the column.
        unknown_names = (bound_names - read_fields.keys()) | set(entry.source.hidden_columns)
        return pa.schema(
            read_fields.get(field.name, field) for field in entry.schema if field.name not in unknown_names
        )


def _has_types(source: Source | None, fields: _FieldsByName) -> bool:
    """Return whether `source` is not None, and has each of `fields` with the same Arrow type."""
    if source is None:
        return False
    types = {field.name: field.type for field in source.schema}
    return all(types.get(name) == field.type for name, field in fields.items())
