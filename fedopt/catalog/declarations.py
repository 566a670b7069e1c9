"""Reconciles the declarations of an input that several queries share."""

import pyarrow as pa

from fedopt.catalog.entries import CatalogEntry
from fedopt.connectors.python.iterator_source import IterableSource
from fedopt.errors import OptionError
from fedopt.plan.table_descriptor import TableDescriptor, is_upsert


def merge_declared_schemas(
    entry: CatalogEntry, descriptor: TableDescriptor, *, is_frozen: bool
) -> pa.Schema | None:
    """Return the declared schema with which `entry` must be reopened to satisfy `descriptor` too.

    Return None if `entry` already satisfies it. A new declaration may change the type of a column that no
    earlier query declares or reads, unless the schema `is_frozen`. Any other conflict is an `OptionError`.
    """
    _check_same_options(entry, descriptor)
    current_types = _get_types(entry.schema)
    fixed_types = {**_get_types(entry.descriptor.declared_schema), **(entry.read_types or {})}
    new_types = _get_types(descriptor.declared_schema)
    changed_names = [
        name
        for name, data_type in new_types.items()
        if data_type not in (current_types.get(name), fixed_types.get(name))
    ]
    if not changed_names:
        return None

    for name in changed_names:
        reserved_names = {other.lower() for other in (*fixed_types, *(current_types.keys() - {name}))}
        can_have_column = name in current_types or isinstance(entry.source, IterableSource)
        if is_frozen or name.lower() in reserved_names or not can_have_column:
            raise _create_conflict_error(descriptor, f"no column {name} of this type")

    merged_types = _get_types(entry.descriptor.declared_schema) | new_types | fixed_types
    # Only a field's metadata distinguishes types such as UUID and VARCHAR.
    fields = {field.name: field for field in (*descriptor.declared_schema, *entry.descriptor.declared_schema)}
    return pa.schema(
        fields.get(name, pa.field(name, data_type)).with_type(data_type)
        for name, data_type in merged_types.items()
    )


def _check_same_options(entry: CatalogEntry, descriptor: TableDescriptor) -> None:
    """Raise `OptionError` if `descriptor` differs from `entry` in options, upsert key or time zone.

    Empty options match any options. The time zone counts only if `entry` has a zoned timestamp.
    """
    if descriptor.options and descriptor.options != entry.descriptor.options:
        raise _create_conflict_error(descriptor, "other options")
    if _get_upsert_key(descriptor) != _get_upsert_key(entry.descriptor):
        raise _create_conflict_error(descriptor, "another changelog mode or upsert key")
    if descriptor.time_zone != entry.descriptor.time_zone and any(map(_has_time_zone, entry.schema.types)):
        raise _create_conflict_error(descriptor, "another time zone")


def _get_upsert_key(descriptor: TableDescriptor) -> tuple[str, ...]:
    """Return the primary key of `descriptor` if it declares an upsert stream, and otherwise `()`."""
    return descriptor.primary_key if is_upsert(descriptor.options) else ()


def _has_time_zone(data_type: pa.DataType) -> bool:
    """Return whether `data_type`, or a field nested in it at any depth, is a zoned timestamp."""
    if pa.types.is_timestamp(data_type):
        return data_type.tz is not None
    return any(_has_time_zone(data_type.field(index).type) for index in range(data_type.num_fields))


def _get_types(schema: pa.Schema) -> dict[str, pa.DataType]:
    """Return the Arrow type of each field of `schema`, by field name."""
    return dict(zip(schema.names, schema.types, strict=True))


def _create_conflict_error(descriptor: TableDescriptor, difference: str) -> OptionError:
    """Return the error that an earlier query declares the input of `descriptor` differently.

    `difference` completes the message "An earlier query reads <name> with".
    """
    return OptionError(
        f"An earlier query reads {descriptor.name} with {difference}. Queries share an input, so give it the"
        " same declaration in each, or use another table name."
    )
