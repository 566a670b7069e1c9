"""Opens and reads sources, and writes batches to a sink, without planning a query."""

import threading
from contextlib import closing

import pyarrow as pa
import pytest

from fedopt.connectors import open_source
from fedopt.connectors.scan import ScanRequest
from fedopt.errors import InputError
from fedopt.sinks.registry import create_sink_factory
from fedopt.sinks.sink import SinkContext, TerminationReason


def open_test_source(value, declared=None, **options):
    """Open `value` as the table `t`. `declared` maps the declared columns to Arrow types."""
    return open_source("t", value, pa.schema(declared or {}), options)


def read_all(source, columns=None, batch_rows=65_536):
    """Return all rows of `source` as a table, and check the schema and the size of each batch."""
    columns = source.schema.names if columns is None else columns
    schema = pa.schema([source.schema.field(name) for name in columns])
    batches = list(iter_source_batches(source, columns, batch_rows))
    for batch in batches:
        assert batch.schema == schema
        assert (0 if source.is_unbounded else 1) <= batch.num_rows <= batch_rows
    return pa.Table.from_batches(batches, schema)


def iter_source_batches(source, columns, batch_rows=65_536):
    """Yield the batches of `source`. After an empty one, wait for the arrival callback."""
    has_arrived = threading.Event()
    if source.is_unbounded:
        source.set_arrival_callback(has_arrived.set)
    for batch in source.read_batches(columns, batch_rows):
        yield batch
        if source.is_unbounded and not batch.num_rows:
            assert has_arrived.wait(10)
            has_arrived.clear()


def read_numbers_until_error(source, message, columns=("n",)):
    """Return the column `n` of the rows that precede an `InputError`, which must match `message`."""
    numbers = []
    with pytest.raises(InputError, match=message):  # noqa: PT012
        for batch in iter_source_batches(source, list(columns)):
            numbers += batch["n"].to_pylist()
    return numbers


def get_block_minimums(source, column):
    return source.get_block_minimums(column, source.list_splits(ScanRequest([column])))


def read_columns(value, declared=None, **options):
    """Return all rows of `value` as a dict of lists."""
    return read_all(open_test_source(value, declared, **options)).to_pydict()


def write_results(batches, schema, path=None, output_format=None):
    """Write `batches` to `path`, or to standard output, as a bounded query does. Return the row count."""
    context = SinkContext(None, schema, is_continuous=False, checkpoint_directory=None)
    row_count = 0
    with closing(create_sink_factory(path or "-", output_format).create_sink(context, None)) as sink:
        for batch in filter(len, batches):
            sink.write(batch)
            row_count += batch.num_rows
        sink.prepare(TerminationReason.FINISHED)
    return row_count
