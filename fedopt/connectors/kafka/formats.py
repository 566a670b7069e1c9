"""The table options that select the formats of a message's key and value."""

from dataclasses import dataclass

import pyarrow as pa

from fedopt.connectors.casting.name_matching import find_name_indices, normalize_identifier
from fedopt.connectors.formats.base import KeyFormat, MessageFormat
from fedopt.connectors.formats.builtin import JsonLinesFormat
from fedopt.connectors.formats.registry import get_format_option
from fedopt.connectors.options import ConnectorOptions
from fedopt.errors import OptionError, suggest_name

_EXCLUDES_KEY = {"all": False, "except_key": True}


@dataclass(frozen=True)
class TopicFormats:
    """The formats of a topic, and whether its values omit the primary key."""

    value_format: MessageFormat
    key_format: KeyFormat
    value_excludes_key: bool


def parse_topic_formats(options: ConnectorOptions) -> TopicFormats:
    """Return the formats that `options` select. Both are JSON by default."""
    named_formats = {get_format_option(options, name, MessageFormat) for name in ("format", "value.format")}
    value_formats = list(filter(None, named_formats))
    if len(value_formats) > 1:
        raise OptionError(f"Options format and value.format of table {options.table} differ. Set only one.")
    if options.is_upsert and not options.primary_key:
        raise OptionError(f"Table {options.table} is an upsert topic, so it needs a PRIMARY KEY.")
    for name in ("key.format", "value.fields-include"):
        if name in options.values and not options.is_upsert:
            raise OptionError(
                f"Option {name} of table {options.table} requires a PRIMARY KEY and changelog = 'upsert'."
            )
    return TopicFormats(
        value_format=value_formats[0] if value_formats else JsonLinesFormat(),
        key_format=get_format_option(options, "key.format", KeyFormat) or JsonLinesFormat(),
        value_excludes_key=bool(options.get_choice("value.fields-include", _EXCLUDES_KEY)),
    )


def get_key_schema(schema: pa.Schema, options: ConnectorOptions) -> pa.Schema:
    """Return the fields of `schema` for `options.primary_key`. Raise `OptionError` if one is missing."""
    fields = []
    for name, index in zip(
        options.primary_key, find_name_indices(schema.names, options.primary_key), strict=True
    ):
        if index is None:
            raise OptionError(
                f"Table {options.table} has no column {name} for its PRIMARY KEY."
                f"{suggest_name(name, schema.names)}"
            )
        fields.append(schema.field(index))
    return pa.schema(fields)


def get_value_schema(schema: pa.Schema, options: ConnectorOptions, formats: TopicFormats) -> pa.Schema:
    """Return the fields of `schema` that a message's value holds."""
    excluded_names = (
        set(map(normalize_identifier, options.primary_key)) if formats.value_excludes_key else set()
    )
    return pa.schema(field for field in schema if normalize_identifier(field.name) not in excluded_names)
