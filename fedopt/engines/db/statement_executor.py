"""Runs the statements of one fragment on batches that an operator has buffered."""

from collections.abc import Iterator, Sequence

from fedopt.engines.base import OperatorContext
from fedopt.engines.db.connection import DuckDBSession
from fedopt.engines.db.fragment_sql import InputView
from fedopt.execution.batch import Batch, to_table
from fedopt.plan.event_time import StateScope
from fedopt.plan.expressions import Column
from fedopt.plan.nodes.passthrough import needs_ordered_input
from fedopt.plan.physical.fragments import Fragment


class StatementExecutor:
    """Runs the statements of one MIG in DuckDB. The MIG decides which rows to pass, and when."""

    def __init__(
        self,
        fragment: Fragment,
        context: OperatorContext,
        stream_views: Sequence[InputView],
        table_views: Sequence[InputView] = (),
    ) -> None:
        """Connect to DuckDB and load `table_views`. Each of `stream_views` is one port of the operator."""
        self.input_edges = [view.edge for view in stream_views]
        self._stream_views = stream_views
        self._session = DuckDBSession(
            fragment.context,
            context.config,
            reorders_joins=fragment.state_scope is StateScope.UNBOUNDED,
            preserves_order=any(needs_ordered_input(stage.node) for stage in fragment.stages),
            databases=context.databases,
        )
        self.thread_count = self._session.thread_count
        for view in table_views:
            batch = context.tables[view.edge.producer].rename(view.edge.column_mapping)
            self._session.load_table(view.name, to_table([batch], view.column_names))

    def execute(
        self, sql: str, batches_by_port: Sequence[Sequence[Batch]], columns: Sequence[Column]
    ) -> Iterator[Batch]:
        """Run `sql` on the batches of each port, and yield its result lazily as batches of `columns`."""
        inputs = {
            view.name: to_table(batches, view.column_names)
            for view, batches in zip(self._stream_views, batches_by_port, strict=True)
        }
        return self._session.run(sql, inputs, columns)

    def interrupt(self) -> None:
        """Cancel the running statement. This may be called from any thread."""
        self._session.interrupt()

    def close(self) -> None:
        self._session.close()
