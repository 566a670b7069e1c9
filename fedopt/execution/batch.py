"""Batches of rows, and zero-copy conversions between Arrow and numpy."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedopt.errors import ExecutionError
from fedopt.plan.expressions import Column

type Integers = NDArray[np.int64]
type Booleans = NDArray[np.bool_]
type ColumnarValue = pa.Array | pa.Scalar
"""A column of a batch. A scalar stands for the same value in every row."""

MAX_ARRAY_BYTES = 2**31 - 1
"""The limit of Arrow's strings and lists, which have 32-bit offsets."""
_MIN_NUMPY_BROADCAST_ROWS = 8_192
_SMALL_BUFFER_BYTES = 64 << 10
_TAKE_FUNCTION = pc.get_function("array_take")
_NO_BOUNDS_CHECK = pc.TakeOptions(boundscheck=False)


@dataclass(slots=True, eq=False, repr=False)
class Batch:
    """Immutable Arrow columns with an optional selection vector.

    A filter only sets `selection`, and a column is gathered when it is first read.
    """

    columns: Mapping[Column, ColumnarValue]
    """The columns before `selection` is applied. Read their rows with `get_values` or `get_array`."""
    length: int
    """The row count, after `selection` is applied."""
    selection: Integers | None = None
    """For each row, its index in the arrays. None selects all rows in order."""
    _gather_cache: dict[int, pa.Array] = field(default_factory=dict)
    """The gathered arrays by the `id` of their source, so that renamed batches can share them."""

    @classmethod
    def create_empty(cls, columns: Iterable[Column]) -> Batch:
        """Return a batch with `columns` and no rows."""
        return cls({column: pa.nulls(0, column.type.arrow) for column in columns}, 0)

    @classmethod
    def concat(cls, batches: Sequence[Batch]) -> Batch:
        """Return the rows of one or more `batches` in order, with the columns of the first.

        Raises `ExecutionError` if a string or list column would exceed `MAX_ARRAY_BYTES`.
        """
        if len(batches) == 1:
            return batches[0]
        columns = {}
        for column in batches[0].columns:
            arrays = [batch.get_array(column) for batch in batches]
            try:
                columns[column] = pa.concat_arrays(arrays)
            except pa.ArrowInvalid as error:
                byte_count = sum(array.nbytes for array in arrays)
                if byte_count < MAX_ARRAY_BYTES:
                    raise
                raise ExecutionError(
                    f"An operator needs {byte_count / 1e9:.1f} GB of column {column.name} at once; the limit"
                    " is 2 GB. Select less of that column, or use shorter windows or a smaller table."
                ) from error
        return cls(columns, sum(batch.length for batch in batches))

    def count_bytes(self) -> int:
        """Return the size of the arrays in bytes, including the rows that `selection` excludes."""
        return sum(count_bytes(values) for values in self.columns.values() if isinstance(values, pa.Array))

    def get_values(self, column: Column) -> ColumnarValue:
        """Return the selected rows of `column`, and cache the gathered array. A constant stays a scalar."""
        values = self.columns[column]
        if self.selection is None or isinstance(values, pa.Scalar):
            return values
        selected = self._gather_cache.get(id(values))
        if selected is None:
            selected = self._gather_cache[id(values)] = take_rows(values, self.selection)
        return selected

    def get_array(self, column: Column) -> pa.Array:
        """Return the selected rows of `column` as an array of `length` values."""
        return broadcast_scalar(self.get_values(column), self.length)

    def rename(self, column_mapping: Mapping[Column, Column]) -> Batch:
        """Return the same rows with only the new columns of `column_mapping`, which maps new to old."""
        columns = {new: self.columns[old] for new, old in column_mapping.items()}
        return Batch(columns, self.length, self.selection, self._gather_cache)

    def project(self, columns: Iterable[Column]) -> Batch:
        """Return the same rows with only `columns`, without copying."""
        projected = {column: self.columns[column] for column in columns}
        return Batch(projected, self.length, self.selection, self._gather_cache)

    def materialize(self) -> Batch:
        """Return the same rows without a selection vector, which would keep the other rows in memory."""
        return self.with_columns({})

    def with_columns(self, new_columns: Mapping[Column, ColumnarValue]) -> Batch:
        """Return the materialized rows with `new_columns` added or replaced."""
        columns = {column: self.get_values(column) for column in self.columns}
        columns.update(new_columns)
        return Batch(columns, self.length)

    def select(self, indices: Integers) -> Batch:
        """Return the rows at `indices`, without copying. The indices are not checked."""
        selection = indices if self.selection is None else self.selection[indices]
        return Batch(self.columns, len(indices), selection)

    def split(self, max_rows: int) -> Iterator[Batch]:
        """Yield consecutive slices of at most `max_rows` rows."""
        return (self.slice(start, start + max_rows) for start in range(0, self.length, max_rows))

    def slice(self, start: int, stop: int) -> Batch:
        """Return the rows in `[start, stop)`, without copying. `stop` may exceed `length`."""
        stop = min(stop, self.length)
        if stop - start == self.length:
            return self
        if self.selection is not None:
            return Batch(self.columns, stop - start, self.selection[start:stop])
        columns = {
            column: values if isinstance(values, pa.Scalar) else values.slice(start, stop - start)
            for column, values in self.columns.items()
        }
        return Batch(columns, stop - start)


@dataclass(slots=True, eq=False, repr=False, init=False)
class PartitionedBatch(Batch):
    """A batch that an exchange sends to one of its output partitions."""

    partition_index: int = 0

    def __init__(self, batch: Batch, partition_index: int) -> None:
        Batch.__init__(self, batch.columns, batch.length, batch.selection)
        self.partition_index = partition_index


def count_bytes(data: pa.Array | pa.RecordBatch | pa.Table) -> int:
    """Return the size of `data` in bytes.

    If its buffers total at most `_SMALL_BUFFER_BYTES`, a slice counts as the whole buffers, which is faster.
    """
    buffer_bytes: int = data.get_total_buffer_size()
    return buffer_bytes if buffer_bytes <= _SMALL_BUFFER_BYTES else data.nbytes


def measure_row_bytes(rows: pa.RecordBatch | pa.Table) -> int:
    """Return the mean size of one of `rows` in bytes, or 0 if there are none."""
    row_count: int = rows.num_rows
    return count_bytes(rows) // row_count if row_count else 0


class RowWidthEstimator:
    """Caches `measure_row_bytes` across slices of the same buffers: it costs microseconds per column."""

    def __init__(self) -> None:
        self._buffer_bytes = -1
        self._row_bytes = 0

    def estimate_row_bytes(self, rows: pa.RecordBatch | pa.Table) -> int:
        """Return the mean size in bytes of one of `rows`.

        The previous result, initially 0, is reused if `rows` is empty or its total buffer size is unchanged.
        """
        buffer_bytes = rows.get_total_buffer_size()
        if buffer_bytes != self._buffer_bytes and rows.num_rows:
            self._buffer_bytes = buffer_bytes
            self._row_bytes = measure_row_bytes(rows)
        return self._row_bytes


def broadcast_scalar(values: ColumnarValue, length: int) -> pa.Array:
    """Return `values` as an array, repeating a scalar `length` times."""
    if not isinstance(values, pa.Scalar):
        return values
    if length > _MIN_NUMPY_BROADCAST_ROWS and values.is_valid:
        arrow_type = values.type
        if pa.types.is_primitive(arrow_type) and arrow_type.bit_width in (32, 64):
            # numpy fills an array several times as fast as Arrow.
            bits = to_numpy(pa.repeat(values, 1), np.dtype(f"u{arrow_type.byte_width}"))
            return from_numpy(np.full(length, bits[0]), arrow_type)
    return pa.repeat(values, length)


def take_rows(array: pa.Array, indices: Integers) -> pa.Array:
    """Return the values of `array` at `indices`, which are not checked."""
    return _TAKE_FUNCTION.call([array, from_numpy(indices, pa.int64())], _NO_BOUNDS_CHECK)


def from_numpy(
    values: NDArray[np.generic], arrow_type: pa.DataType, validity_bitmap: pa.Buffer | None = None
) -> pa.Array:
    """Return an Arrow view of `values`. Unlike `pa.array`, this does not import pandas."""
    data = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(arrow_type, len(values), [validity_bitmap, data])


def to_numpy[T: np.generic](array: pa.Array, dtype: type[T] | np.dtype[T]) -> NDArray[T]:
    """Return a read-only view of a fixed-width `array`. The value in a NULL's slot is arbitrary."""
    if not len(array):
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * np.dtype(dtype).itemsize)


def unpack_bits(bitmap: pa.Buffer, array: pa.Array) -> Booleans:
    """Return one boolean per row of `array` from `bitmap`, which is one of its buffers."""
    first_byte, bit_offset = divmod(array.offset, 8)
    packed = np.frombuffer(bitmap, np.uint8)[first_byte:]
    bits = np.unpackbits(packed, count=bit_offset + len(array), bitorder="little")
    return bits[bit_offset:].view(np.bool_)


def find_true_rows(conditions: pa.Array) -> Integers:
    """Return the indices at which the boolean array `conditions` is true, and not NULL.

    This is several times as fast as Arrow's `indices_nonzero`, which branches on each bit.
    """
    if not len(conditions):
        return np.empty(0, np.int64)
    validity_bitmap, value_bitmap = conditions.buffers()
    is_true = unpack_bits(value_bitmap, conditions)
    if conditions.null_count:
        is_true &= unpack_bits(validity_bitmap, conditions)
    return is_true.nonzero()[0]


def to_table(batches: Sequence[Batch], column_names: Mapping[Column, str]) -> pa.Table:
    """Return `batches` as a table with one chunk per batch, and the columns and names in `column_names`.

    If `column_names` is empty, the table gets a dummy column to carry the row count.
    """
    if not column_names:
        return pa.table({"_": pa.nulls(sum(batch.length for batch in batches), pa.bool_())})
    columns = []
    for column in column_names:
        chunks = [batch.get_array(column) for batch in batches]
        columns.append(pa.chunked_array(chunks, column.type.arrow))
    return pa.Table.from_arrays(columns, names=list(column_names.values()))
