"""Connects the row checks of a run's plans to its scans, its tables and its failures."""

import weakref
from collections.abc import Iterable, Mapping
from functools import partial

from fedopt.common.duckdb_connection import DatabasePool
from fedopt.execution.batch import Batch
from fedopt.execution.snapshots import Snapshot
from fedopt.plan.nodes import Scan, collect_scans
from fedopt.plan.physical.fragments import Fragment
from fedopt.plan.physical.stages import Edge
from fedopt.plan.row_checks import PlanRoot, RowChecks, TableLookup
from fedopt.runtime.bad_rows.diagnosis import diagnose_error
from fedopt.runtime.bad_rows.restored_rows import UnscreenedInput, screen_restored_rows
from fedopt.runtime.bad_rows.row_history import RowHistory
from fedopt.runtime.bad_rows.screening import create_screen
from fedopt.runtime.bad_rows.table_lookups import GetTable
from fedopt.runtime.dataflow import Dataflow
from fedopt.runtime.scheduler.task import BatchFilter
from fedopt.runtime.sources.source_manager import SourceManager
from fedopt.runtime.sources.timestamp_extraction import AcceptedRows, replay_rows
from fedopt.runtime.table_loader import KeyLoader, TableCache


class BadRowHandler:
    """Finds the rows on which a query would fail or has failed.

    An input with `rejects` is screened as it is read. Any other input is searched after an operator fails.
    """

    def __init__(self, sources: SourceManager, tables: TableCache, databases: DatabasePool) -> None:
        self._sources = sources
        self._tables = tables
        self._databases = databases
        self.table_histories: weakref.WeakKeyDictionary[Scan, RowHistory] = weakref.WeakKeyDictionary()
        """The latest rows of each scan of a table that cannot be read again."""

    def prepare_scans(self, dataflow: Dataflow) -> None:
        """Set up bad-row handling for the scans of `dataflow` whose rows can make an expression fail.

        A stream with `rejects` gets a `RowScreen`, which removes such rows. A scan that cannot be read again
        retains its latest rows instead, so that an error can name the row.
        """
        assigners = {assigner.scan: assigner for _, assigner in self._sources.scans.values()}
        get_table = self._create_table_getter(dataflow)
        for scan, checks in dataflow.row_checks.items():
            if scan in assigners:
                assigners[scan].set_screen(create_screen(checks, get_table))
        for root in dataflow.roots.values():
            for scan in collect_scans(root.node):
                assigner = assigners.get(scan)
                if assigner:
                    needs_history = assigner.needs_history
                else:
                    needs_history = self._needs_table_history(scan, dataflow)
                if not needs_history or not RowChecks.derive(scan, root).root.has_checks:
                    continue
                if assigner:
                    assigner.enable_history()
                else:
                    self.table_histories[scan] = RowHistory()

    def screen_restored_rows(
        self, fragment: Fragment, edges: Iterable[Edge], snapshot: Snapshot, dataflow: Dataflow
    ) -> Mapping[int, list[BatchFilter]]:
        """Remove from `snapshot` the bad rows that were read before their input had `rejects`.

        `edges` are the inputs of `fragment`'s operator, by port. Return the filters, by port, for the bad
        rows that upstream state may still emit.
        """
        if not dataflow.row_checks:
            return {}
        inputs = []
        for _, assigner in self._sources.scans.values():
            checks = dataflow.row_checks.get(assigner.scan)
            if checks and assigner.has_unscreened_rows:
                inputs.append(UnscreenedInput(assigner.scan.source, assigner.source, checks, assigner.stats))
        get_table = partial(self._get_loaded_table, _collect_table_edges([fragment]))
        return screen_restored_rows(fragment, list(edges), snapshot, inputs, get_table) if inputs else {}

    def diagnose_error(
        self, error: BaseException, fragment: Fragment, root: PlanRoot, dataflow: Dataflow
    ) -> BaseException:
        """Return an error that names the input row or expression that caused `error`, or else `error`.

        `fragment` of `dataflow` raised `error` in the plan under `root`. May read the inputs again.
        """
        key_loader = KeyLoader(
            dataflow.sources, fragment.context, dataflow.config.batch_config, databases=self._databases
        )
        get_loaded_table = self._create_table_getter(dataflow)

        def get_table(lookup: TableLookup) -> Batch | None:
            return get_loaded_table(lookup) or key_loader.load_keys(lookup)

        return diagnose_error(error, fragment, root, partial(self._replay_rows, dataflow), get_table)

    def _needs_table_history(self, scan: Scan, dataflow: Dataflow) -> bool:
        """Return whether `scan` reads a non-repeatable table without `rejects`, and has no history yet."""
        source = dataflow.sources.get(scan.source)
        if scan.is_stream or not source or scan in self.table_histories:
            return False
        return not source.is_repeatable and not source.options.is_lenient

    def _replay_rows(self, dataflow: Dataflow, scan: Scan) -> Iterable[AcceptedRows]:
        """Return the rows that `scan` has read, as far as they are retained or can be read again."""
        for reader, assigner in self._sources.scans.values():
            if assigner.scan is scan:
                return assigner.replay_rows(reader.row_count)
        history = self.table_histories.get(scan)
        if history:
            return history
        source = dataflow.sources.get(scan.source)
        if scan.is_stream or not source or not source.is_repeatable or source.options.is_lenient:
            return ()
        return replay_rows(scan, source)

    def _create_table_getter(self, dataflow: Dataflow) -> GetTable:
        """Return a function that finds a lookup's rows among the tables loaded for `dataflow`."""
        return partial(self._get_loaded_table, _collect_table_edges(dataflow.job_graph.fragments))

    def _get_loaded_table(self, edges: Iterable[Edge], lookup: TableLookup) -> Batch | None:
        """Return the cached rows of the table of `lookup`, or None if none of `edges` has loaded them.

        The join reads the same cache entry, so after a refresh the screen and the join see the same rows.
        """
        for edge in edges:
            if edge.node is lookup.table and all(key in edge.column_mapping for key in lookup.table_keys):
                table = self._tables.get(edge.producer)
                return None if table is None else table.rename(edge.column_mapping)
        return None


def _collect_table_edges(fragments: Iterable[Fragment]) -> list[Edge]:
    """Return the input edges of `fragments` whose producer is a table."""
    return [edge for fragment in fragments for edge in fragment.inputs if edge.producer.node.is_table]
