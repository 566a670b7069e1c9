"""The source of Parquet files, which skips the row groups that a pushed-down filter rules out."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from fedopt.connectors.batch_utils import (
    SAMPLE_RUN_COUNT,
    choose_sample_ranges,
    get_sample_row_count,
    map_with_prefetch,
)
from fedopt.connectors.casting.schemas import (
    is_instant,
    is_number,
    merge_schemas,
    project_schema,
    resolve_schema,
)
from fedopt.connectors.file_system import FileSet
from fedopt.connectors.formats.parquet_file import (
    DECODE_BATCH_ROWS,
    PROBE_ROWS,
    ParquetFileReader,
    ParquetRowFetcher,
)
from fedopt.connectors.formats.parquet_statistics import find_skippable_row_groups, read_row_group_minimums
from fedopt.connectors.formats.parquet_types import read_partition_schema
from fedopt.connectors.input_errors import wrap_input_errors
from fedopt.connectors.options import SourceOptions
from fedopt.connectors.python.arrow_batches import cast_batches
from fedopt.connectors.scan import ScanRequest
from fedopt.connectors.source import BlockMinimum, FileSource, Sample, estimate_read_work
from fedopt.connectors.source_batch import SourceBatch
from fedopt.execution.batch import measure_row_bytes


class _RowGroupSample(NamedTuple):
    """The rows that a sample takes from one row group."""

    file: ParquetFileReader
    row_group: int
    row_ranges: list[range]
    """Relative to the start of the row group. They may reach beyond it on either side."""


class ParquetSource(FileSource):
    """Parquet files, which may differ in their columns and types."""

    accepts_filters = True

    def __init__(self, files: FileSet, declared: pa.Schema, source_options: SourceOptions) -> None:
        self.label = files.label
        self.options = source_options
        self.files = files.paths
        self._file_system = files.file_system
        self._readers = {path: ParquetFileReader(files.file_system, path) for path in files.paths}
        file_schemas = (reader.schema for reader in self._readers.values())
        self.schema = resolve_schema(self.label, declared, merge_schemas(self.label, file_schemas, declared))

    def read_partition_schema(self) -> pa.Schema | None:
        """Return the partition columns that the first file's footer records, or None if it records none."""
        with wrap_input_errors(str(self.files[0])):
            return read_partition_schema(self._get_reader(self.files[0]).metadata)

    def read_splits(self, splits: Sequence[Path], request: ScanRequest) -> Iterator[SourceBatch]:
        schema = project_schema(self.schema, request.columns)
        for path in splits:
            yield from self._read_file(self._get_reader(path), schema, request)

    def get_block_minimums(self, column: str, splits: Sequence[Path]) -> list[BlockMinimum] | None:
        """Return the minimum of `column` in each row group of `splits`, from the Parquet statistics.

        Return None if `column` is not a number, date or timestamp, or if a file lacks usable statistics.
        """
        field = self.schema.field(column)
        if not (is_number(field.type) or is_instant(field.type)):
            return None
        minimums = []
        for path in splits:
            file_minimums = read_row_group_minimums(self._get_reader(path), field, self.options.time_zone)
            if file_minimums is None:
                return None
            minimums += file_minimums
        return minimums

    def sample(self, columns: Sequence[str]) -> Sample:
        """Return a sample of `columns` from row ranges spread over all files, with the exact row count."""
        schema = project_schema(self.schema, columns)
        files = list(map(self._get_reader, self.files))
        samples = _plan_sample(files, get_sample_row_count(_estimate_row_bytes(files, schema)))
        batches = map_with_prefetch(lambda sample: list(self._read_row_group_sample(sample, schema)), samples)
        table = self._build_sample_table(itertools.chain.from_iterable(batches), schema)
        work = estimate_read_work("parquet", schema)
        work["read.parquet.packed"] = files[0].estimate_compressed_row_bytes(columns)
        return Sample(
            table, sum(file.metadata.num_rows for file in files), covers_input=True, work_units=work
        )

    def _get_reader(self, path: Path) -> ParquetFileReader:
        """Return the cached reader of `path`, replacing it first if the file has changed."""
        if self._readers[path].identity != self._file_system.get_identity(path):
            self._readers[path] = ParquetFileReader(self._file_system, path)
        return self._readers[path]

    def _read_file(
        self, file: ParquetFileReader, schema: pa.Schema, request: ScanRequest
    ) -> Iterator[SourceBatch]:
        """Yield the rows of `file` cast to `schema`, without the row groups that `request.filters` rule out.

        Each run of skipped row groups yields one empty batch that reports its row count.
        """
        skippable = find_skippable_row_groups(file, schema, request)
        fetch_rows = ParquetRowFetcher(file).fetch_rows
        batch_rows = max(request.batch_rows, DECODE_BATCH_ROWS)
        for is_skipped, run in itertools.groupby(range(file.metadata.num_row_groups), skippable.__contains__):
            indexes = list(run)
            row_groups = range(indexes[0], indexes[-1] + 1)
            start, stop = file.row_group_offsets[row_groups.start], file.row_group_offsets[row_groups.stop]
            if is_skipped:
                yield SourceBatch.from_skipped_rows(schema, stop - start)
            else:
                batches = file.read_batches(schema.names, batch_rows, row_groups)
                yield from cast_batches(str(file.path), batches, schema, self.options, start, fetch_rows)

    def _read_row_group_sample(self, sample: _RowGroupSample, schema: pa.Schema) -> Iterator[SourceBatch]:
        """Yield the rows in `sample.row_ranges` cast to `schema`, decoding the row group only that far."""
        file, row_group, row_ranges = sample
        last_stop = row_ranges[-1].stop
        offset = 0
        row_groups = range(row_group, row_group + 1)
        for batch in file.read_batches(schema.names, min(last_stop, DECODE_BATCH_ROWS), row_groups):
            for row_range in row_ranges:
                start = max(row_range.start, offset)
                stop = min(row_range.stop, offset + batch.num_rows)
                if start < stop:
                    # The rows are copied, so that the whole batch can be freed.
                    sampled_batch = pa.concat_batches([batch.slice(start - offset, stop - start)])
                    row_offset = file.row_group_offsets[row_group] + start
                    yield from cast_batches(str(file.path), [sampled_batch], schema, self.options, row_offset)
            offset += batch.num_rows
            if offset >= last_stop:
                return


def _estimate_row_bytes(files: Iterable[ParquetFileReader], schema: pa.Schema) -> float:
    """Return the mean bytes per row of the columns of `schema`, measured on the first rows of `files`."""
    if all(map(pa.types.is_primitive, schema.types)):
        return float(sum(data_type.bit_width for data_type in schema.types) / 8)
    for file in files:
        for batch in file.read_batches(schema.names, PROBE_ROWS):
            return measure_row_bytes(batch)
    return 0


def _plan_sample(files: Sequence[ParquetFileReader], sample_rows: int) -> Iterator[_RowGroupSample]:
    """Yield each row group, with the row ranges in it, to read for about `sample_rows` rows of `files`."""
    row_groups = [(file, index) for file in files for index in range(file.metadata.num_row_groups)]
    row_counts = (file.metadata.row_group(index).num_rows for file, index in row_groups)
    offsets = [0, *itertools.accumulate(row_counts)]
    sample_ranges = _choose_aligned_ranges(offsets, sample_rows)
    for (file, index), (start, stop) in zip(row_groups, itertools.pairwise(offsets), strict=True):
        row_ranges = [
            range(sample_range.start - start, sample_range.stop - start)
            for sample_range in sample_ranges
            if sample_range.start < stop and start < sample_range.stop
        ]
        if row_ranges:
            yield _RowGroupSample(file, index, row_ranges)


def _choose_aligned_ranges(row_group_offsets: list[int], sample_rows: int) -> list[range]:
    """Return row ranges that total about `sample_rows` rows, aligned to row-group starts if possible.

    `row_group_offsets` ends with the total row count. The last range stays at the end of the input. An
    unaligned range costs the decoding of all preceding rows of its row group, but is used if there are too
    few row groups or aligned ranges would overlap.
    """
    sample_ranges = choose_sample_ranges(row_group_offsets[-1], sample_rows)
    row_groups = {
        bisect.bisect_right(row_group_offsets, row_range.start) - 1 for row_range in sample_ranges[:-1]
    }
    starts = sorted({row_group_offsets[index] for index in row_groups})
    length = sample_rows // (len(starts) + 1)
    starts.append(sample_ranges[-1].stop - length)
    do_overlap = any(next_start - start < length for start, next_start in itertools.pairwise(starts))
    if len(starts) <= SAMPLE_RUN_COUNT // 2 or do_overlap:
        return sample_ranges
    return [range(start, start + length) for start in starts]
