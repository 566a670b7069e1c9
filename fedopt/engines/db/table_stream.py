"""Lets DuckDB pull a large table batch by batch, so that it is never in memory at once."""

import itertools
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping

import pyarrow as pa

from fedopt.execution.batch import Batch, to_table
from fedopt.plan.expressions import Column

MAX_LOADED_BYTES = 64 << 20
"""A table up to this size is loaded before DuckDB starts."""


class TableStream:
    """An Arrow stream that can be scanned once. DuckDB reads it from its own threads."""

    def __init__(self, batches: Iterator[Batch], column_names: Mapping[Column, str]) -> None:
        self._batches = batches
        self._column_names = column_names
        self._lock = threading.Lock()
        self._error: BaseException | None = None

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        schema = to_table([], self._column_names).schema
        return pa.RecordBatchReader.from_batches(schema, self._generate_batches()).__arrow_c_stream__()

    def raise_error(self) -> None:
        """Re-raise the exception from reading the input, if any. Arrow passes only its text to DuckDB."""
        if self._error:
            raise self._error

    def read_remaining(self) -> None:
        """Read the rows that DuckDB left after a `LIMIT`, so that they are still counted and checked."""
        with self._lock:
            deque(self._batches, maxlen=0)

    def detach(self) -> None:
        """Wait for any read in progress, and then end the stream, so that DuckDB reads no more input."""
        with self._lock:
            self._batches = iter(())

    def _generate_batches(self) -> Iterator[pa.RecordBatch]:
        """Yield the input as record batches, reading under the lock. Save any exception for `raise_error`."""
        while True:
            with self._lock:
                try:
                    batch = next(self._batches, None)
                except BaseException as error:
                    self._error = error
                    raise
            if batch is None:
                return
            yield from to_table([batch], self._column_names).to_batches()


def load_or_stream(batches: Iterable[Batch], column_names: Mapping[Column, str]) -> pa.Table | TableStream:
    """Return `batches` as a table if they fit in `MAX_LOADED_BYTES`, and otherwise as a lazy stream.

    `column_names` selects the columns and gives their SQL names.
    """
    remaining_batches = iter(batches)
    first_batches: deque[Batch] = deque()
    byte_count = 0
    for batch in remaining_batches:
        first_batches.append(batch)
        byte_count += batch.count_bytes()
        if byte_count > MAX_LOADED_BYTES:
            # Popping frees each batch as soon as DuckDB has taken it.
            popped_batches = (first_batches.popleft() for _ in range(len(first_batches)))
            return TableStream(itertools.chain(popped_batches, remaining_batches), column_names)
    return to_table(first_batches, column_names)
