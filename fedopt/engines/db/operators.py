"""The migration (MIG) operators, which buffer their inputs as Arrow and run a statement on them in DuckDB.

They differ in when their input is ready. Each holds a `StatementExecutor`, and all its state is its buffers.
"""

from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa

from fedopt.engines.base import OperatorContext
from fedopt.engines.db.fragment_sql import FragmentSql, InputView
from fedopt.engines.db.stateful_sql import IS_NEW, TimeOrderedSql
from fedopt.engines.db.statement_executor import StatementExecutor
from fedopt.execution.batch import Batch
from fedopt.execution.batch_config import DEFAULT_BATCH_ROWS
from fedopt.execution.coalescer import BatchCoalescer
from fedopt.execution.operator import Message, Operator
from fedopt.execution.timestamps import from_micros
from fedopt.execution.window_buffer import TimestampedBatch, count_rows
from fedopt.execution.window_operator import TimeOrderedOperator, WindowOperator
from fedopt.plan.nodes import Join
from fedopt.plan.physical.fragments import Fragment
from fedopt.plan.time_domain import MAX_WATERMARK

_FALSE, _TRUE = pa.Array.from_buffers(pa.bool_(), 2, [None, pa.py_buffer(b"\x02")])
_MIN_BUFFERED_TO_REREAD_RATIO = 3
"""In batch mode, a window MIG waits until it has this many rows for each that it would read again."""


class StatelessMig(Operator, stored_keys={"_buffer": "waiting"}):
    """Runs a row-wise statement. It buffers the rows up to the next watermark, to amortize each call."""

    uses_external_threads = True

    def __init__(self, fragment: Fragment, context: OperatorContext) -> None:
        self._sql = FragmentSql(fragment)
        self._executor = StatementExecutor(fragment, context, self._sql.stream_views, self._sql.table_views)
        self.inputs = self._executor.input_edges
        self.thread_count = self._executor.thread_count
        self._max_row_count = context.config.source_watermark_rows
        self._buffer = BatchCoalescer()

    def process_batch(self, port: int, batch: Batch) -> Iterable[Message]:
        """Buffer `batch`, and run the statement once `source_watermark_rows` rows are buffered."""
        self._buffer.add(batch)
        return self.flush() if self._buffer.row_count >= self._max_row_count else ()

    def process_watermark(self, port: int, watermark: int) -> Iterator[Message]:
        yield from self.flush()
        yield watermark

    def flush(self) -> Iterable[Batch]:
        """Empty the buffer, and return the statement's lazy result over its rows, if there were any."""
        has_rows = self._buffer.row_count > 0
        batches = self._buffer.drain()
        return self._executor.execute(self._sql.render(), [batches], self._sql.columns) if has_rows else ()

    def interrupt(self) -> None:
        self._executor.interrupt()

    def close(self) -> None:
        self._executor.close()


class WindowMig(WindowOperator):
    """Runs its statement on the rows of the windows that have closed on every input."""

    uses_external_threads = True

    def __init__(self, fragment: Fragment, context: OperatorContext) -> None:
        self._sql = FragmentSql(fragment)
        views = self._sql.stream_views
        super().__init__([view.time_mapping for view in views if view.time_mapping], context.config)
        self._executor = StatementExecutor(fragment, context, views, self._sql.table_views)
        self.inputs = self._executor.input_edges
        self.thread_count = self._executor.thread_count
        self._reread_row_count = 0
        """The rows of the last call that also lie in windows which are still open."""

    def get_expansion_factor(self, port: int) -> int:
        return self._sql.stream_views[port].expansion_factor

    def should_defer_evaluation(self) -> bool:
        """Return whether, in batch mode, too few rows are buffered to amortize rereading those of open
        windows.
        """
        if not self.config.is_batch_mode:
            return False
        buffered_row_count = sum(buffer.row_count for buffer in self.buffers)
        return buffered_row_count < _MIN_BUFFERED_TO_REREAD_RATIO * self._reread_row_count

    def evaluate(self, after: int, until: int) -> Iterable[Batch]:
        """Run the statement on the windows with an emit time in `(after, until]`, and return its lazy result.

        Sets `_reread_row_count` to the number of rows that later windows share and will read again.
        """
        batches_by_port = []
        for view, buffer in zip(self._sql.stream_views, self.buffers, strict=True):
            batches_by_port.append(
                [_add_window_bounds(view, rows) for rows in buffer.get_batches(after, until)]
            )
        self._reread_row_count = sum(
            count_rows(buffer.get_overlapping_batches(until))
            for buffer in self.buffers
            if not buffer.time_mapping.windows.is_tumbling
        )
        if not any(batches_by_port):
            return ()
        return self._executor.execute(self._sql.render(after, until), batches_by_port, self._sql.columns)

    def interrupt(self) -> None:
        self._executor.interrupt()

    def close(self) -> None:
        self._executor.close()


class TimeOrderedMig(TimeOrderedOperator, stored_keys={"_retained": "kept"}):
    """Runs one statement on new and retained rows, and a second that selects the rows to retain.

    Only rows of the last input are retained.
    """

    uses_external_threads = True
    min_new_to_retained_ratio = 4  # The second statement reads all the rows again.

    def __init__(self, fragment: Fragment, context: OperatorContext) -> None:
        self._sql = TimeOrderedSql(fragment)
        super().__init__(fragment.root.map_time_ordered_inputs(), context.config)
        self._executor = StatementExecutor(fragment, context, self._sql.stream_views)
        self.inputs = self._executor.input_edges
        self.thread_count = self._executor.thread_count
        self._is_interval_join = isinstance(fragment.root.node, Join)
        self._retained = BatchCoalescer()

    @property
    def evaluation_chunk_rows(self) -> int:
        """The target row count of one call of `evaluate`.

        It is smaller for an interval join, which compares all the pairs of a key within one call.
        """
        if self._is_interval_join:
            return max(4 * DEFAULT_BATCH_ROWS, 8 * self.retained_row_count)
        return super().evaluation_chunk_rows

    def evaluate(self, after: int, until: int) -> Iterator[Batch]:
        """Yield the statement's result over the retained rows and those with an emit time in `(after,
        until]`.

        Then update the retained rows and `retained_row_count`, unless `until` is `MAX_WATERMARK`.
        """
        batches_by_port = []
        for buffer in self.buffers:
            batches_by_port.append(
                [rows.batch.with_columns({IS_NEW: _TRUE}) for rows in buffer.get_batches(after, until)]
            )
        new_batches = batches_by_port[-1]
        retained_batches = [batch.with_columns({IS_NEW: _FALSE}) for batch in self._retained.get_batches()]
        batches_by_port[-1] = retained_batches + new_batches
        has_changed = bool(new_batches) or self._sql.emits_without_new_rows
        if batches_by_port[0] and (has_changed or len(batches_by_port) > 1):
            left_row_count = sum(batch.length for batch in batches_by_port[0])
            right_row_count = sum(batch.length for batch in batches_by_port[-1])
            sql = self._sql.render_results(until, is_left_smaller=left_row_count < right_row_count)
            yield from self._executor.execute(sql, batches_by_port, self._sql.columns)
        if until == MAX_WATERMARK:
            return
        if self._sql.keeps_all_rows:
            for batch in new_batches:
                self._retained.add(batch.project(self.inputs[-1].column_mapping))
        elif has_changed and batches_by_port[-1]:
            self._update_retained_rows(batches_by_port, until)
        # An interval join's rows stay in their buffer, and cost more than retained ones.
        overlapping_row_count = count_rows(self.buffers[-1].get_overlapping_batches(until))
        self.retained_row_count = self._retained.row_count + 4 * overlapping_row_count

    def interrupt(self) -> None:
        self._executor.interrupt()

    def close(self) -> None:
        self._executor.close()

    def _update_retained_rows(self, batches_by_port: Sequence[Sequence[Batch]], until: int) -> None:
        """Replace `_retained` by the rows of the last port of `batches_by_port` that results after `until`
        need.

        Does nothing if there is no retention statement.
        """
        if sql := self._sql.render_retention(until):
            self._retained = BatchCoalescer()
            for batch in self._executor.execute(sql, batches_by_port, list(self.inputs[-1].column_mapping)):
                self._retained.add(batch)


class BlockingMig(Operator, stored_keys={"_buffers": "piles", "_open_port_count": "open"}):
    """Runs its statement once, when every input has ended."""

    uses_external_threads = True

    def __init__(self, fragment: Fragment, context: OperatorContext) -> None:
        self._sql = FragmentSql(fragment)
        self._executor = StatementExecutor(fragment, context, self._sql.stream_views, self._sql.table_views)
        self.inputs = self._executor.input_edges
        self.thread_count = self._executor.thread_count
        self._buffers = [BatchCoalescer() for _ in self.inputs]
        self._open_port_count = len(self.inputs)

    def process_batch(self, port: int, batch: Batch) -> Iterable[Message]:
        """Buffer `batch` for input `port` until all inputs have ended, and return no output."""
        self._buffers[port].add(batch)
        return ()

    def process_watermark(self, port: int, watermark: int) -> Iterator[Message]:
        """Once every port has delivered `MAX_WATERMARK`, yield the statement's result and `MAX_WATERMARK`.

        Earlier watermarks are not forwarded.
        """
        if watermark == MAX_WATERMARK:
            self._open_port_count -= 1
        if not self._open_port_count:
            batches_by_port = [buffer.get_batches() for buffer in self._buffers]
            yield from self._executor.execute(self._sql.render(), batches_by_port, self._sql.columns)
            yield MAX_WATERMARK

    def interrupt(self) -> None:
        self._executor.interrupt()

    def close(self) -> None:
        self._executor.close()


def _add_window_bounds(view: InputView, rows: TimestampedBatch) -> Batch:
    """Return `rows.batch` plus the tumbling window bound columns in `view.added_bounds`, if any."""
    if not view.added_bounds:
        return rows.batch
    window, bounds = view.added_bounds
    ends = rows.compute_first_window_ends(window.windows)
    return rows.batch.with_columns(
        {bound: from_micros(window.compute_bound(bound, ends), bound) for bound in bounds}
    )
