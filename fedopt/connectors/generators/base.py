"""The base class of the built-in data generators."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa

from fedopt.connectors.batch_utils import SAMPLE_ROWS, choose_sample_ranges
from fedopt.connectors.casting.name_matching import normalize_identifier
from fedopt.connectors.casting.schemas import project_schema, resolve_schema
from fedopt.connectors.options import ConnectorOptions
from fedopt.connectors.python.arrow_batches import cast_batches
from fedopt.connectors.scan import ScanRequest
from fedopt.connectors.source import Sample, SingleSplitSource, estimate_read_work
from fedopt.connectors.source_batch import SourceBatch

CHUNK_ROWS = 65_536
"""The approximate number of rows that are generated at a time."""


class GeneratorSource(SingleSplitSource):
    """A source that can generate any range of its rows without the rows before it."""

    def __init__(
        self, native_schema: pa.Schema, declared: pa.Schema, options: ConnectorOptions, total_rows: int
    ) -> None:
        self.schema = resolve_schema(self.label, declared, native_schema)
        self.options = options.source_options
        self.total_rows = total_rows
        self._native_schema = native_schema
        self._native_names = {normalize_identifier(name): name for name in native_schema.names}

    @abstractmethod
    def generate(self, schema: pa.Schema, row_indexes: range) -> pa.RecordBatch:
        """Return the rows at `row_indexes`, with `schema`, which is a projection of the native schema."""

    def sample(self, columns: Sequence[str]) -> Sample:
        schema = project_schema(self.schema, columns)
        batches = self._read_ranges(schema, choose_sample_ranges(self.total_rows, SAMPLE_ROWS))
        work = estimate_read_work("generated", schema)
        return Sample(
            self._build_sample_table(batches, schema), self.total_rows, covers_input=True, work_units=work
        )

    def read_rows(self, request: ScanRequest) -> Iterator[SourceBatch]:
        step = request.batch_rows * max(1, CHUNK_ROWS // request.batch_rows)
        row_ranges = (
            range(start, min(start + step, self.total_rows)) for start in range(0, self.total_rows, step)
        )
        return self._read_ranges(project_schema(self.schema, request.columns), row_ranges)

    def _read_ranges(self, schema: pa.Schema, row_ranges: Iterable[range]) -> Iterator[SourceBatch]:
        """Generate the rows of each of `row_ranges`, and yield them cast to `schema`, one batch per range."""
        native_schema = project_schema(
            self._native_schema, [self._native_names[normalize_identifier(name)] for name in schema.names]
        )
        for row_range in row_ranges:
            batch = self.generate(native_schema, row_range)
            yield from cast_batches(
                self.label, [batch], schema, self.options, row_range.start, self._fetch_rows
            )

    def _fetch_rows(self, row_indexes: range) -> pa.Table:
        """Generate the rows at `row_indexes` again with all native columns, to report rejected rows."""
        return pa.Table.from_batches([self.generate(self._native_schema, row_indexes)])
