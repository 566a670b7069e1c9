"""Message keys that are the bytes of one string, blob or number."""

import functools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedopt.connectors.casting.schema_adapter import scatter_values
from fedopt.connectors.casting.schemas import get_type_name
from fedopt.connectors.formats.base import EncodeMessages
from fedopt.connectors.formats.decoding import DecodedKeys
from fedopt.connectors.formats.text.key_decoders import TextKeyDecoder
from fedopt.connectors.options import ConnectorOptions
from fedopt.connectors.source_batch import RowError
from fedopt.errors import OptionError, OutputError
from fedopt.execution.batch import find_true_rows

_NUMBER_DTYPES: dict[pa.DataType, np.dtype[np.generic]] = {
    pa.bool_(): np.dtype("?"),
    pa.int8(): np.dtype(">i1"),
    pa.int16(): np.dtype(">i2"),
    pa.int32(): np.dtype(">i4"),
    pa.int64(): np.dtype(">i8"),
    pa.float32(): np.dtype(">f4"),
    pa.float64(): np.dtype(">f8"),
}
"""Big-endian, as in Flink's raw format and Kafka's serializers."""


class RawKeyDecoder(TextKeyDecoder):
    """Decodes a key of one column: UTF-8 text, a blob, or a big-endian number."""

    def __init__(self, label: str, schema: pa.Schema, options: ConnectorOptions) -> None:
        _check_key_schema(schema, options.table)
        super().__init__(label, schema, options)

    def _decode_non_null(self, keys: pa.Array) -> DecodedKeys:
        """Decode `keys` as big-endian numbers, text or blobs. A number of the wrong width is a row error."""
        (column,) = self.schema
        if column.type not in _NUMBER_DTYPES:
            return self._decode_plain_text(keys)
        dtype = _NUMBER_DTYPES[column.type]
        has_width = pc.equal(pc.binary_length(keys), dtype.itemsize)
        data = b"".join(keys.filter(has_width).to_numpy(zero_copy_only=False))
        numbers = pa.array(np.frombuffer(data, dtype).astype(dtype.newbyteorder("=")), column.type)
        error = RowError(
            f"the message key is not a binary {get_type_name(column.type)} of {dtype.itemsize} bytes",
            "For a number that is written as text, set key.format = 'json'.",
        )
        errors = dict.fromkeys(find_true_rows(pc.invert(has_width)).tolist(), error)
        return DecodedKeys([scatter_values(numbers, find_true_rows(has_width), len(keys))], errors)


def create_raw_key_encoder(schema: pa.Schema, table_name: str) -> EncodeMessages:
    """Return an encoder for batches of `schema`, the primary key of the table `table_name`."""
    _check_key_schema(schema, table_name)
    return functools.partial(_encode_keys, table_name)


def _encode_keys(table_name: str, batch: pa.RecordBatch) -> Sequence[bytes]:
    """Return each value of the only column of `batch` as bytes, numbers in big-endian order.

    Raise `OutputError`, naming `table_name`, if a value is NULL.
    """
    (column,) = batch.columns
    if column.null_count:
        raise OutputError(
            f"Column {batch.schema.names[0]} of table {table_name} is NULL, which key.format = 'raw' cannot"
            " encode. Use 'json'."
        )
    if column.type not in _NUMBER_DTYPES:
        return list(column.cast(pa.binary()).to_numpy(zero_copy_only=False))
    numbers = column.to_numpy(zero_copy_only=False).astype(_NUMBER_DTYPES[column.type])
    keys: list[bytes] = numbers.view(f"V{numbers.itemsize}").tolist()
    return keys


def _check_key_schema(schema: pa.Schema, table_name: str) -> None:
    """Raise `OptionError` unless `schema` is one column of text, a blob or a type in `_NUMBER_DTYPES`."""
    if len(schema) > 1:
        raise OptionError(
            f"key.format = 'raw' encodes one column, but the PRIMARY KEY of table {table_name}"
            f" has {len(schema)}. Use 'json' or 'csv'."
        )
    (column,) = schema
    if column.type not in (pa.string(), pa.binary(), *_NUMBER_DTYPES):
        raise OptionError(
            f"key.format = 'raw' cannot encode column {column.name} of table {table_name},"
            f" which is {get_type_name(column.type)}. Use 'json' or 'csv'."
        )
