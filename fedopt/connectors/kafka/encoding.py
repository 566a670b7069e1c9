"""Encodes result rows as the keys and values of Kafka messages."""

import contextlib
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from fedopt.connectors.casting.name_matching import find_name_indices
from fedopt.connectors.formats.base import EncodeMessages, KeyFormat
from fedopt.connectors.formats.writers import open_projection
from fedopt.connectors.kafka.formats import get_key_schema, get_value_schema, parse_topic_formats
from fedopt.connectors.options import ConnectorOptions
from fedopt.errors import OptionError, suggest_name
from fedopt.execution.batch import find_true_rows

type Payloads = Sequence[bytes | None]


class MessageEncoder:
    """Encodes batches of `schema`. For an upsert table, their last column tells which rows are tombstones."""

    def __init__(self, options: ConnectorOptions, schema: pa.Schema, resources: contextlib.ExitStack) -> None:
        formats = parse_topic_formats(options)
        self._options = options
        self._resources = resources
        self._encode_keys: EncodeMessages | None = None
        self._value_names: list[str] | None = None
        if options.is_upsert:
            schema = schema.remove(len(schema) - 1)
            self._encode_keys = self._create_primary_key_encoder(schema, formats.key_format)
            schema = get_value_schema(schema, options, formats)
            self._value_names = schema.names
            if not schema:
                raise OptionError(
                    f"value.fields-include = 'EXCEPT_KEY' leaves no column of table {options.table}"
                    " for the message value. Use 'ALL'."
                )
        elif options.values.get("key"):
            self._encode_keys = self._create_text_encoder(schema, options.values["key"])
        self._encode_values = resources.enter_context(
            formats.value_format.open_message_encoder(schema, options)
        )

    def encode_keys(self, batch: pa.RecordBatch) -> Payloads:
        """Return the key of each row, which is None if the table has no key."""
        return self._encode_keys(batch) if self._encode_keys else [None] * batch.num_rows

    def encode_values(self, batch: pa.RecordBatch) -> Payloads:
        """Return the value of each row, which is None for a tombstone."""
        if self._value_names is None:
            return self._encode_values(batch)
        values = np.empty(batch.num_rows, object)
        values[:] = self._encode_values(batch.select(self._value_names))
        values[find_true_rows(batch.columns[-1])] = None
        return list(values)

    def _create_primary_key_encoder(self, schema: pa.Schema, key_format: KeyFormat) -> EncodeMessages:
        """Return an encoder of a batch's primary-key columns in `key_format`.

        Raise `OptionError` if the table also has the option `key`.
        """
        if "key" in self._options.values:
            raise OptionError(
                f"Table {self._options.table} is keyed by its PRIMARY KEY, so remove the option key."
            )
        key_schema = get_key_schema(schema, self._options)
        encode = self._resources.enter_context(key_format.open_key_encoder(key_schema, self._options))
        return lambda batch: encode(batch.select(key_schema.names))

    def _create_text_encoder(self, schema: pa.Schema, name: str) -> EncodeMessages:
        """Return an encoder of the column `name` as UTF-8 text, or unchanged if it is a blob."""
        (index,) = find_name_indices(schema.names, [name])
        if index is None:
            raise OptionError(
                f"Table {self._options.table} has no column {name} for its key."
                f"{suggest_name(name, schema.names)}"
            )
        is_binary = pa.types.is_binary(schema.types[index])
        expression = f"c{index}" if is_binary else f"encode(CAST(c{index} AS VARCHAR))"
        evaluate = self._resources.enter_context(open_projection(schema, [expression]))
        return lambda batch: list(evaluate(batch).column(0).to_numpy())
