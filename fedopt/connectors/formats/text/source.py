"""The bounded source over files in a text format."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from fedopt.connectors.batch_utils import (
    SAMPLE_RUN_COUNT,
    build_sample_table,
    get_sample_row_count,
    map_with_prefetch,
)
from fedopt.connectors.casting.name_matching import normalize_identifier
from fedopt.connectors.casting.schemas import is_instant, project_schema
from fedopt.connectors.file_system import FileIdentity, FileSet
from fedopt.connectors.formats.text.block_reader import (
    BlockIndex,
    BlockKey,
    BlockReader,
    FileBlock,
    LazyProvenance,
)
from fedopt.connectors.formats.text.blocks import LINE_AFTER_ANY_HEADER, Block
from fedopt.connectors.formats.text.column_cache import ParsedColumnCache
from fedopt.connectors.formats.text.parser import ParsedColumns, TextProvenance
from fedopt.connectors.formats.text.sampling import sample_byte_ranges
from fedopt.connectors.formats.text.scanner import HEAD_BYTES, ScannerFactory
from fedopt.connectors.formats.text.schema_inference import SchemaInferrer
from fedopt.connectors.options import ConnectorOptions
from fedopt.connectors.scan import ScanRequest
from fedopt.connectors.source import BlockMinimum, FileSource, Sample
from fedopt.connectors.source_batch import SourceBatch

type _TimeMinimums = Mapping[str, BlockMinimum]
"""The minimum of each time column of one block that inference has cast, by normalized name."""


class _InferenceResult(NamedTuple):
    """The immutable result of inferring the schema of some files."""

    inferrer: SchemaInferrer
    block_index: BlockIndex
    time_minimums: Mapping[BlockKey, _TimeMinimums]


class _InferredBlock(NamedTuple):
    key: BlockKey
    inferrer: SchemaInferrer
    time_minimums: _TimeMinimums


class TextFileSource(FileSource):
    """Reads text files. The passes that infer types or scan times cache what they parse for the next pass."""

    def __init__(
        self,
        files: FileSet,
        format_name: str,
        create_scanner: ScannerFactory,
        declared: pa.Schema,
        options: ConnectorOptions,
    ) -> None:
        """Infer the schema, which may scan all `files`, unless `options.inference_cache` has the result."""
        self.label = files.label
        self.options = options.source_options
        self.files = files.paths
        self._file_system = files.file_system
        self._is_transcoded = "encoding" in options.values
        identities = tuple(map(self._file_system.get_identity, files.paths))
        self._stored_bytes = sum(identity.size for identity in identities)
        self._is_large = self._stored_bytes > HEAD_BYTES
        self._column_cache = ParsedColumnCache()
        cache_key = (identities, format_name, self.options, *declared, *options.values.items())
        result = options.inference_cache.get_or_compute(
            cache_key,
            lambda: self._infer_schema(
                BlockReader(self._file_system, create_scanner), SchemaInferrer(declared, options)
            ),
        )
        self._inferrer = result.inferrer
        self._time_minimums = result.time_minimums
        self._reader = BlockReader(self._file_system, create_scanner, result.block_index)
        self.schema = self._inferrer.build_schema(self.label)
        self.untyped_paths = self._inferrer.untyped_paths

    def read_splits(self, splits: Sequence[Path], request: ScanRequest) -> Iterator[SourceBatch]:
        """Yield one batch per block of the files `splits`, parsed on several threads, with bad rows marked.

        The column cache is deleted afterwards, unless the scan completes and `request.next_columns` announces
        another pass.
        """
        schema = project_schema(self.schema, request.columns)
        is_cache_needed = False
        try:
            yield from map_with_prefetch(
                lambda block: self._decode_block(block, schema, request.next_columns),
                self._iter_blocks(splits, schema),
            )
            is_cache_needed = bool(request.next_columns)
        finally:
            if not is_cache_needed:
                self._column_cache.close()

    def sample(self, columns: Sequence[str]) -> Sample:
        """Return a sample of `columns`: all rows of a small input, else rows from byte ranges over all files.

        If byte ranges cannot be read, return the first rows. The row count of a large input is an estimate.
        """
        schema = project_schema(self.schema, columns)
        batches = []
        row_count = 0
        byte_count = 0
        work: dict[str, float] = {}
        for file_block in self._reader.scan(self.files):
            parser = file_block.provenance.parser
            batches.append(self._inferrer.decode_block(parser, file_block.provenance.block, schema))
            row_count += batches[-1].num_rows
            byte_count += file_block.key.length
            if not row_count:
                continue
            row_bytes = byte_count / row_count
            work = parser.estimate_work(row_bytes, schema)
            if row_count > get_sample_row_count(row_bytes):
                # The first rows are always checked, since only they have line numbers to report.
                first_rows = self._build_sample_table(batches, schema)
                total_row_count = row_count * self._stored_bytes // file_block.bytes_read
                return self._sample_ranges(schema, row_bytes) or Sample(
                    first_rows, total_row_count, work_units=work
                )
        return Sample(
            self._build_sample_table(batches, schema), row_count, covers_input=True, work_units=work
        )

    def get_block_minimums(self, column: str, splits: Sequence[Path]) -> list[BlockMinimum] | None:
        """Return the minimum of the time `column` in each block of `splits`, as schema inference recorded it.

        Return None if a block has no recorded minimum in the column's final type and format.
        """
        field = self.schema.field(column)
        minimums = []
        for path in splits:
            keys = self._reader.get_block_keys(self._file_system.get_identity(path))
            if keys is None:
                return None
            for key in keys:
                minimum = self._time_minimums.get(key, {}).get(normalize_identifier(column))
                if minimum is None or not self._inferrer.can_reuse_column(minimum.value.type, field):
                    return None
                minimums.append(minimum)
        return minimums

    def migrate_row_count(self, row_count: int, splits: Sequence[Path]) -> int:
        """Convert `row_count`, a position in `splits` from checkpoint format 2, to the current row numbering.

        That format differs in which CSV records count as rows, so this rescans `splits` up to the position.
        """
        migrated_count = 0
        for file_block in self._reader.scan(splits):
            parser = file_block.provenance.parser
            row_lines = parser.split_records(file_block.provenance.block).line_numbers
            format_2_row_lines = parser.find_format_2_row_lines(file_block.provenance.block)
            if row_count < len(format_2_row_lines):
                return migrated_count + int(row_lines.searchsorted(format_2_row_lines[row_count]))
            row_count -= len(format_2_row_lines)
            migrated_count += len(row_lines)
        return migrated_count + row_count

    @property
    def _is_caching(self) -> bool:
        """Whether parsed columns are cached: the files exceed `HEAD_BYTES` and the cache has capacity."""
        return self._is_large and self._column_cache.has_capacity

    def _infer_schema(self, reader: BlockReader, inferrer: SchemaInferrer) -> _InferenceResult:
        """Add all blocks of the files to `inferrer`, and return it with the block index and time minimums.

        This fills the column cache. It stops after the first block if that shows that the declared columns
        leave nothing to infer.
        """
        blocks = reader.scan(self.files)
        first_block = next(blocks, None)
        time_minimums = {}
        if first_block:
            inferrer = inferrer.add_block(
                first_block.provenance.parser, first_block.provenance.block
            ).inferrer
        if first_block and not (inferrer.is_final and inferrer.columns):
            infer_block = functools.partial(self._infer_block, inferrer.reset_counts())
            if self._is_large:  # Its columns were not cast, since no type was known yet.
                time_minimums[first_block.key] = infer_block(first_block).time_minimums
            for inferred_block in map_with_prefetch(infer_block, blocks):
                inferrer = inferrer.merge(inferred_block.inferrer)
                time_minimums[inferred_block.key] = inferred_block.time_minimums
        return _InferenceResult(inferrer, reader.copy_index(), MappingProxyType(time_minimums))

    def _infer_block(self, inferrer: SchemaInferrer, file_block: FileBlock) -> _InferredBlock:
        """Return `inferrer` updated with `file_block`, and the minimum of each time column of that block.

        The parsed columns are cached if `_is_caching`. This runs on any thread.
        """
        provenance = file_block.provenance
        step = inferrer.add_block(provenance.parser, provenance.block, parses_all=self._is_caching)
        if self._is_caching:
            self._column_cache.put(file_block.key, step.parsed_columns)
        time_minimums = {
            name: BlockMinimum(len(values), pc.min(values))
            for name, values in step.parsed_columns.items()
            if is_instant(values.type)
        }
        return _InferredBlock(file_block.key, step.inferrer, time_minimums)

    def _iter_blocks(self, paths: Sequence[Path], schema: pa.Schema) -> Iterator[FileBlock | LazyProvenance]:
        """Yield the blocks of `paths` in order.

        A file of more than two blocks, all of which have the columns of `schema` cached, is not read: its
        blocks are yielded as `LazyProvenance`.
        """

        def is_file_cached(file: FileIdentity) -> bool:
            keys = self._reader.get_block_keys(file) or ()
            return len(keys) > 2 and all(self._is_cached(key, schema) for key in keys)

        for are_cached, files in itertools.groupby(
            map(self._file_system.get_identity, paths), is_file_cached
        ):
            if are_cached:
                for file in files:
                    yield from self._reader.list_lazy_blocks(file)
            else:
                yield from self._reader.scan([file.path for file in files])

    def _is_cached(self, key: BlockKey, schema: pa.Schema) -> bool:
        """Return whether `schema` has columns, and all are cached for the block `key` in a reusable type."""
        types = self._column_cache.get_types(key)
        return bool(schema) and all(
            self._inferrer.can_reuse_column(types.get(normalize_identifier(column.name)), column)
            for column in schema
        )

    def _decode_block(
        self, block: FileBlock | LazyProvenance, schema: pa.Schema, next_columns: Sequence[str]
    ) -> SourceBatch:
        """Return `block` cast to `schema`, taking its columns from the cache or else from `_parse_block`.

        `next_columns` are the columns that the next pass reads. This runs on any thread.
        """
        cached_columns = None
        if self._is_cached(block.key, schema):
            cached_columns = self._column_cache.get(block.key, list(map(normalize_identifier, schema.names)))
        if cached_columns:
            parsed = ParsedColumns(cached_columns, len(cached_columns[0]), {})
        else:
            parsed = self._parse_block(block.provenance, block.key, schema.names, next_columns)
        batch, errors = self._inferrer.cast_columns(str(block.key.file.path), parsed, schema)
        return SourceBatch.from_batch(
            batch, errors, block if isinstance(block, LazyProvenance) else block.provenance
        )

    def _parse_block(
        self, provenance: TextProvenance, key: BlockKey, names: list[str], next_columns: Sequence[str]
    ) -> ParsedColumns:
        """Return the text of the columns `names` of the block in `provenance`.

        If `_is_caching` and a next pass will read `next_columns`, these are parsed too, which adds little
        cost, and all parsed columns are cached under `key` unless a record is malformed.
        """
        caches_columns = bool(next_columns) and self._is_caching
        parsed_names = list(names)
        if caches_columns:
            parsed_names += [name for name in next_columns if name not in names]
        parsed = self._inferrer.parse_columns(
            provenance.parser, provenance.block, project_schema(self.schema, parsed_names)
        )
        if caches_columns and not parsed.errors:
            self._column_cache.put(
                key, dict(zip(map(normalize_identifier, parsed_names), parsed.columns, strict=True))
            )
        return parsed._replace(columns=parsed.columns[: len(names)])

    def _sample_ranges(self, schema: pa.Schema, row_bytes: float) -> Sample | None:
        """Return a sample of `schema` from byte ranges spread over the files, sized by the mean `row_bytes`.

        Return None if the files are transcoded, not splittable or large and compressed, or if the ranges have
        no row. A range that starts inside a quoted value gives malformed rows, which are omitted.
        """
        if self._is_transcoded:
            return None
        rows_per_range = get_sample_row_count(row_bytes) // SAMPLE_RUN_COUNT
        samples = sample_byte_ranges(self._file_system, self.files, int(1.2 * rows_per_range * row_bytes))
        if samples is None:
            return None
        batches = []
        row_count = 0
        byte_count = 0
        parser = None
        for path, lines in samples.ranges:
            parser = self._reader.find_parser(path)
            if parser is None:
                continue
            if not parser.is_splittable:
                return None
            block = Block(lines, LINE_AFTER_ANY_HEADER, may_be_truncated=True)
            batch = self._inferrer.decode_block(parser, block, schema)
            batches.append(batch.drop_bad_rows()[:rows_per_range])
            row_count += batch.num_rows
            byte_count += len(lines)
        if not row_count or parser is None:
            return None
        total_row_count = row_count * samples.total_bytes // byte_count
        work = parser.estimate_work(byte_count / row_count, schema)
        return Sample(
            build_sample_table(batches, schema), total_row_count, covers_input=True, work_units=work
        )
