"""Inputs at a remote site: how a worker opens one, what stands for it in planning, and broadcast tables."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import pyarrow as pa

from fedopt.cluster.dask_cluster import DaskCluster
from fedopt.connectors import Source, open_source
from fedopt.connectors.options import SourceOptions
from fedopt.connectors.python.table_source import TableSource
from fedopt.connectors.scan import ScanRequest
from fedopt.connectors.source import Sample
from fedopt.connectors.source_batch import SourceBatch
from fedopt.errors import InputError, OptionError, SqlError
from fedopt.execution.batch import to_table
from fedopt.plan.expressions import Column
from fedopt.plan.nodes import Scan
from fedopt.plan.row_checks import PlanRoot, RowChecks
from fedopt.plan.table_descriptor import TableDescriptor
from fedopt.plan.types import from_field
from fedopt.runtime.bad_rows.screening import RowScreen, create_screen
from fedopt.runtime.metrics.stats import InputStats
from fedopt.runtime.sources.rejected_rows import read_table


@dataclass(frozen=True)
class SourceDescriptor:
    """A serializable description of a source, from which a worker at `site` opens it."""

    site: str
    table: TableDescriptor
    paths: Sequence[str] | None = None
    """The paths that are bound to the table, which replace those in its options."""

    def open(self, *scans: Scan) -> Source:
        """Open the source so that it has the columns of `scans`, in their types."""
        source = self._open_source(self.table.declared_schema)
        columns = {name: column for scan in scans for column, name in scan.fields.items()}
        source_types = {field.name: field.type for field in source.schema}
        if all(source_types.get(name) == column.type.arrow for name, column in columns.items()):
            return source
        fields = {field.name: field for field in self.table.declared_schema}
        fields |= {name: column.type.to_field(name) for name, column in columns.items()}
        return self._open_source(pa.schema(fields.values()))

    def with_schema(self, schema: pa.Schema) -> SourceDescriptor:
        """Return the descriptor with `schema` as its declared columns."""
        return replace(self, table=replace(self.table, declared_schema=schema))

    @contextlib.contextmanager
    def add_error_context(self) -> Iterator[None]:
        """Prefix the errors of the block with the table and its site."""
        try:
            yield
        except (InputError, OptionError, SqlError) as error:
            raise type(error)(f"{self.table.name} at {self.site}: {error}") from error

    def _open_source(self, declared: pa.Schema) -> Source:
        """Open the table with the `declared` schema. Raises `InputError` if it has no path."""
        table = self.table
        with self.add_error_context():
            source = open_source(
                table.name,
                self.paths,
                declared,
                table.options,
                time_zone=table.time_zone,
                primary_key=table.primary_key,
                not_null_columns=table.not_null_columns,
            )
            if not source:
                raise InputError("The table has no path.")
        return source


class FileSize(NamedTuple):
    """Two machines are taken to see the same files if these match."""

    name: str
    byte_count: int


class _SourceMetadata(NamedTuple):
    """What planning needs to know of a source that is open on a worker."""

    label: str
    schema: pa.Schema
    options: SourceOptions
    is_unbounded: bool
    is_repeatable: bool
    is_resumable: bool
    hidden_columns: Collection[str]
    file_sizes: list[FileSize]


class RemoteSource(Source):
    """The planner's proxy for a source that only the worker at its site can scan."""

    def __init__(self, cluster: DaskCluster, descriptor: SourceDescriptor) -> None:
        """Fetch the source's metadata from the worker at `descriptor.site`, with a blocking call."""
        self._cluster = cluster
        self._descriptor = descriptor
        self._samples: dict[tuple[str, ...], Sample] = {}
        metadata = self._call_worker(partial(_describe_source, descriptor))
        self.label = metadata.label
        self.schema = metadata.schema
        self.options = metadata.options
        self.is_unbounded = metadata.is_unbounded
        self.is_repeatable = metadata.is_repeatable
        self.hidden_columns = metadata.hidden_columns
        self.file_sizes = metadata.file_sizes
        self._is_resumable = metadata.is_resumable

    @property
    def is_resumable(self) -> bool:
        """Whether the source on the worker can resume from a checkpointed position."""
        return self._is_resumable

    def sample(self, columns: Sequence[str]) -> Sample:
        """Return a sample of `columns` taken on the worker, cached for each list of columns."""
        key = tuple(columns)
        if key not in self._samples:
            self._samples[key] = self._call_worker(partial(_sample_source, self._descriptor, columns))
        return self._samples[key]

    def scan(self, request: ScanRequest) -> Iterator[SourceBatch]:
        """Raise `OptionError`, because only the worker at the source's site can scan it."""
        raise OptionError(f"{self.label} is at {self._descriptor.site}, and cannot be read here.")

    def _call_worker[T](self, function: Callable[[], T]) -> T:
        """Run `function` on the worker at the source's site, and return its result."""
        with self._cluster.connect():
            [address] = self._cluster.prepare_workers([self._descriptor.site]).values()
            result: T = self._cluster.call_workers((address, function))[0]
            return result


class BroadcastTable(TableSource):
    """The columns that some scans read of a table, loaded so that they can be sent to another site."""

    def __init__(self, source: Source, scans: Sequence[Scan], root: PlanRoot) -> None:
        """Load into memory the columns of `source` that `scans` read.

        If `source` has `rejects`, omit the rows on which an expression of the plan `root` fails.
        """
        table_name = scans[0].source
        screen = create_site_screen(scans[0], source, root)
        if screen:
            scan = scans[0]
        else:
            names = dict.fromkeys(name for table_scan in scans for name in table_scan.fields.values())
            fields = {Column(name, from_field(source.schema.field(name))): name for name in names}
            scan = Scan((), table_name, fields, offset_column=None, event_times={}, is_stream=False)
        self.stats = InputStats()
        """The counts of the load, which include the rows that were rejected at the table's own site."""
        table = to_table(list(read_table(scan, source, self.stats, screen)), scan.fields)
        if scan.fields:  # Only field metadata identifies types such as VARIANT.
            schema = pa.schema(column.type.to_field(name) for column, name in scan.fields.items())
            table = pa.Table.from_arrays(table.columns, schema=schema)
        super().__init__(table_name, table, pa.schema([]))


def load_broadcast_tables(
    sources: Mapping[str, Source], scans: Sequence[Scan], root: PlanRoot
) -> dict[str, Source]:
    """Load the `sources` that `scans` read, and return them by name as tables to send to the workers.

    These are the tables that only the client can read. `root` is the plan that contains `scans`, whose
    expressions determine which rows are rejected.
    """
    tables: dict[str, Source] = {}
    for name in dict.fromkeys(scan.source for scan in scans):
        tables[name] = BroadcastTable(sources[name], [scan for scan in scans if scan.source == name], root)
    return tables


def create_site_screen(scan: Scan, source: Source, root: PlanRoot) -> RowScreen | None:
    """Return the filter that rejects the rows of `scan` on which an expression of the plan `root` fails.

    Return None if `source` has no `rejects` or no check is needed. No join counts as a filter, since its
    table may be at another site.
    """
    if not source.options.is_lenient:
        return None
    return create_screen(RowChecks.derive(scan, root), lambda _: None)


def create_input_stats(source: Source) -> InputStats:
    """Return a copy of the load statistics of a `BroadcastTable`, or else empty statistics."""
    return replace(source.stats) if isinstance(source, BroadcastTable) else InputStats()


def list_file_sizes(source: Source) -> list[FileSize]:
    return [FileSize(path.name, path.stat().st_size) for path in source.files]


def _describe_source(descriptor: SourceDescriptor) -> _SourceMetadata:
    """Open the source of `descriptor`, and return its metadata. Runs on the worker."""
    source = descriptor.open()
    return _SourceMetadata(
        label=source.label,
        schema=source.schema,
        options=source.options,
        is_unbounded=source.is_unbounded,
        is_repeatable=source.is_repeatable,
        is_resumable=source.is_resumable,
        hidden_columns=source.hidden_columns,
        file_sizes=list_file_sizes(source),
    )


def _sample_source(descriptor: SourceDescriptor, columns: Sequence[str]) -> Sample:
    """Open the source of `descriptor`, and return a sample of `columns`. Runs on the worker."""
    source = descriptor.open()
    with descriptor.add_error_context():
        sample = source.sample(columns)
    if not columns:
        return sample
    # The rows are copied, because a slice would be sent with the whole buffers that it refers to.
    return replace(sample, table=sample.table.take(pa.array(range(len(sample.table)), pa.int64())))
