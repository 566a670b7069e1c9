"""The functions that a Dask worker runs for the stages and transfers of a batch query."""

import pickle
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fedopt.cluster.batch.stage_graph import EMPTY_SOURCE_NAME
from fedopt.cluster.remote_source import SourceDescriptor, create_input_stats, create_site_screen
from fedopt.cluster.serialization import SerializedPlan
from fedopt.connectors import Source
from fedopt.errors import Error, ExecutionError
from fedopt.execution.batch import Batch, to_table
from fedopt.execution.batch_config import BatchConfig
from fedopt.plan.expressions import Column, make_call
from fedopt.plan.nodes import Node, PassthroughQuery, Project, Scan, walk_post_order
from fedopt.plan.physical.fragments import EngineId, Fragment
from fedopt.plan.physical.stages import Stage
from fedopt.plan.row_checks import PlanRoot
from fedopt.runtime.bad_rows.diagnosis import diagnose_error
from fedopt.runtime.memory_tracker import MemoryTracker
from fedopt.runtime.metrics.analyze import discard_rejects
from fedopt.runtime.metrics.stats import InputStats, OperatorStats
from fedopt.runtime.sources.pushdown import ScanPushdown
from fedopt.runtime.sources.rejected_rows import read_table
from fedopt.runtime.sources.timestamp_extraction import AcceptedRows, replay_rows
from fedopt.runtime.table_loader import evaluate_table_fragment

_BUCKET_COUNT = 4_096
_BUCKET_COLUMN = "bucket"


@dataclass(frozen=True)
class StageSummary:
    """The statistics or the error of a stage, for the client. The rows stay on the worker."""

    row_count: int = 0
    byte_counts: Mapping[int, int] = field(default_factory=dict)
    """By target site."""
    input_stats: Mapping[str, InputStats] = field(default_factory=dict)
    error: Error | None = None
    """The error is returned and not raised, because Dask would log it with a traceback."""


class StageTaskResult(NamedTuple):
    summary: StageSummary
    partitions: Mapping[int, pa.Table]
    """By target site."""


@dataclass(frozen=True)
class StageTask:
    """One stage, in the form in which it is sent to its worker."""

    plan: SerializedPlan
    """The stage's node, columns and partitioning keys, followed by the query's root and its columns."""
    source_descriptors: Mapping[str, SourceDescriptor]
    key_shares: Mapping[int, float]
    """By target site."""
    config: BatchConfig
    writes_rejects: bool

    def run(
        self, received: Mapping[str, Sequence[pa.Table]], broadcast_sources: Mapping[str, Source]
    ) -> StageTaskResult:
        """Evaluate the stage on this worker, and return its summary and its rows for each target site.

        `received` has the rows from other stages, and `broadcast_sources` the tables that the client has
        sent, both by source name. A `fedopt.Error` is not raised, but located and returned in the summary,
        with no partitions.
        """
        (node, columns, keys, root_node, root_columns), _ = self.plan.deserialize()
        root = PlanRoot(root_node, root_columns, self.plan.context)
        reader = _StageInputReader(self, root, ScanPushdown([node]), received, broadcast_sources)
        try:
            table = self._evaluate(node, columns, keys, reader)
        except Error as error:
            fragment = self._create_fragment(node, columns)
            located_error = diagnose_error(
                error, fragment, PlanRoot.from_fragment(fragment), reader.replay, lambda _: None
            )
            assert isinstance(located_error, Error)
            return StageTaskResult(StageSummary(error=located_error), {})
        partitions = self._partition_rows(table) if keys else dict.fromkeys(self.key_shares, table)
        byte_counts = {site: partition.nbytes for site, partition in partitions.items()}
        return StageTaskResult(StageSummary(len(table), byte_counts, dict(reader.input_stats)), partitions)

    def _evaluate(
        self, node: Node, columns: Sequence[Column], keys: Sequence[Column], reader: _StageInputReader
    ) -> pa.Table:
        """Run the plan at `node` on the rows from `reader`, and return its `columns`, named by position.

        With partition `keys`, a further column has the hash bucket of each row.
        """
        names = {column: str(index) for index, column in enumerate(columns)}
        if keys:
            # DuckDB's hash takes every type and collation, and spares the worker loading the SPE's kernels.
            separators = [", "] * (len(keys) - 1)
            bucket = make_call("", ["(hash(", *separators, f") % {_BUCKET_COUNT})::SMALLINT"], keys)
            bucket_column = Column(_BUCKET_COLUMN, bucket.type)
            node = Project((node,), {bucket_column: bucket})
            names[bucket_column] = _BUCKET_COLUMN
        if isinstance(node, Scan):
            return to_table(reader.read(node), names)
        config = self.config.with_default_memory_limit()
        memory_tracker = MemoryTracker(config.memory_limit, is_profiling=False)
        # DuckDB cannot see the sizes of its inputs, so it reorders only joins that our planner has not seen.
        has_passthrough = any(isinstance(other, PassthroughQuery) for other in walk_post_order(node))
        fragment = self._create_fragment(node, list(names))
        batches = evaluate_table_fragment(
            fragment, reader.read, config, OperatorStats(), memory_tracker, reorders_joins=has_passthrough
        )
        return to_table(batches, names)

    def _create_fragment(self, node: Node, columns: Sequence[Column]) -> Fragment:
        """Return a DuckDB fragment that computes `columns` of the whole plan at `node`."""
        return Fragment(EngineId.DB, Stage("A step", node, (), tuple(columns)), context=self.plan.context)

    def _partition_rows(self, table: pa.Table) -> dict[int, pa.Table]:
        """Split `table` by its bucket column, giving each target site buckets in proportion to its share."""
        boundaries = np.cumsum(list(self.key_shares.values()))[:-1] * _BUCKET_COUNT
        target_indices = np.searchsorted(boundaries, table[_BUCKET_COLUMN].to_numpy(), side="right")
        table = table.drop_columns(_BUCKET_COLUMN)
        return {site: table.filter(target_indices == index) for index, site in enumerate(self.key_shares)}


class _StageInputReader:
    """Provides the rows of each scan in a stage."""

    def __init__(
        self,
        task: StageTask,
        root: PlanRoot,
        pushdown: ScanPushdown,
        received: Mapping[str, Sequence[pa.Table]],
        broadcast_sources: Mapping[str, Source],
    ) -> None:
        self.input_stats: dict[str, InputStats] = defaultdict(InputStats)
        self._task = task
        self._root = root
        self._pushdown = pushdown
        self._received = {EMPTY_SOURCE_NAME: (), **received}
        self._broadcast_sources = broadcast_sources
        self._opened_sources = dict(broadcast_sources)

    def read(self, scan: Scan) -> list[Batch]:
        """Return the rows of `scan` from other stages, a table of the client, or an input at this site."""
        name = scan.source
        if name in self._received:
            batches = []
            for table in self._received[name]:
                batches += to_batches(table, scan.columns)
            return batches
        if name in self._broadcast_sources:
            self.input_stats[name] = create_input_stats(self._broadcast_sources[name])
            return list(read_table(scan, self._broadcast_sources[name], self.input_stats[name]))
        descriptor = self._task.source_descriptors[name]
        source = self._opened_sources[name] = descriptor.open(scan)
        with descriptor.add_error_context():
            if not self._task.writes_rejects:
                source = discard_rejects(source)
            screen = create_site_screen(scan, source, self._root)
            return list(read_table(scan, source, self.input_stats[name], screen, pushdown=self._pushdown))

    def replay(self, scan: Scan) -> Iterable[AcceptedRows]:
        """Read `scan` again with the location of each row, to find the one that caused an error.

        It is empty if `scan` reads another stage's rows, or a source that is unopened or has `rejects`.
        """
        source = self._opened_sources.get(scan.source)
        return replay_rows(scan, source) if source and not source.options.is_lenient else ()


def run_stage(pickled_run: bytes, *arguments: object) -> StageTaskResult:
    """Unpickle a `StageTask.run` and call it with `arguments`. A failure to load is returned in the summary.

    Dask would not report why a task failed to load, as happens if the worker lacks the module of a UDF.
    """
    try:
        run = pickle.loads(pickled_run)
    except Exception as error:
        failure = ExecutionError(f"A worker failed with {type(error).__name__}: {error}")
        return StageTaskResult(StageSummary(error=failure), {})
    output: StageTaskResult = run(*arguments)
    return output


def get_summary(output: StageTaskResult) -> StageSummary:
    """Return the summary of `output`. As a Dask task, this lets the client fetch it without the rows."""
    return output.summary


def get_partition(output: StageTaskResult, target_site: int) -> pa.Table | None:
    """Return the rows of `output` for `target_site`, or None if the stage has failed."""
    return output.partitions.get(target_site)


def receive_partition(partition: pa.Table) -> pa.Table:
    """Return `partition`. Dask copies a task's argument to the task's worker, which is the transfer."""
    return partition


def to_batches(table: pa.Table, columns: Sequence[Column]) -> list[Batch]:
    """Return the batches of `table` that have rows, with its first arrays as `columns`."""
    return [
        Batch(dict(zip(columns, batch.columns, strict=False)), len(batch))
        for batch in table.to_batches()
        if len(batch)
    ]
