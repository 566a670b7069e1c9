"""Decoding of Parquet's INTERVAL values, which Arrow's reader returns as bytes."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fedopt.execution.batch import from_numpy, to_numpy


def count_leaves(data_type: pa.DataType) -> int:
    """Return the number of Parquet leaf columns that store a value of `data_type`."""
    if isinstance(data_type, pa.BaseExtensionType):
        data_type = data_type.storage_type
    return sum(count_leaves(data_type.field(index).type) for index in range(data_type.num_fields)) or 1


def find_interval_leaves(file: pq.ParquetFile) -> dict[str, list[bool]]:
    """Return, for each column of `file` that contains intervals, which of its leaves are intervals."""
    leaf_flags = (str(leaf.logical_type) == "Interval" for leaf in file.schema)
    columns = {}
    for field in file.schema_arrow:
        flags = list(itertools.islice(leaf_flags, count_leaves(field.type)))
        if any(flags):
            columns[field.name] = flags
    return columns


def decode_intervals(values: pa.Array, leaf_flags: Sequence[bool]) -> pa.Array:
    """Return `values` with each leaf whose entry in `leaf_flags` is true converted to intervals."""
    return _decode_leaves(values, iter(leaf_flags))


def _decode_leaves(values: pa.Array, leaf_flags: Iterator[bool]) -> pa.Array:
    """Return `values` with the flagged leaves converted to intervals, consuming one flag per leaf."""
    data_type = values.type
    mask = values.is_null()
    if pa.types.is_struct(data_type):
        fields = [_decode_leaves(values.field(index), leaf_flags) for index in range(data_type.num_fields)]
        return pa.StructArray.from_arrays(fields, data_type.names, mask=mask)
    if pa.types.is_map(data_type):
        keys = _decode_leaves(values.keys, leaf_flags)
        items = _decode_leaves(values.items, leaf_flags)
        return pa.MapArray.from_arrays(values.offsets, keys, items, mask=mask)
    if pa.types.is_list(data_type):
        return pa.ListArray.from_arrays(values.offsets, _decode_leaves(values.values, leaf_flags), mask=mask)
    is_interval = list(itertools.islice(leaf_flags, count_leaves(data_type))) == [True]
    return _decode_interval_bytes(values) if is_interval else values


def _decode_interval_bytes(values: pa.Array) -> pa.Array:
    """Convert 12-byte `values` of months, days and milliseconds to months, days and nanoseconds."""
    intervals = np.empty(len(values), "i4,i4,i8")
    intervals[:] = to_numpy(values, np.dtype("V12")).view("u4,u4,u4")
    intervals["f2"] *= 1_000_000
    return from_numpy(intervals.view("V16"), pa.month_day_nano_interval(), values.is_valid().buffers()[1])
