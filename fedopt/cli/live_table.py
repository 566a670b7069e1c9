"""Materializes a changelog as a table, and redraws it on a terminal."""

import io
import threading
import time
from collections import deque
from collections.abc import Sequence

import pyarrow as pa
from rich.console import Console
from rich.live import Live
from rich.text import Text

from fedopt.common.duckdb_connection import run_query
from fedopt.common.terminal import escape_control_characters
from fedopt.connectors.formats import writers
from fedopt.sinks.sink import Sink

_MIN_SECONDS_PER_FRAME = 0.1
_BACKOFF_FACTOR = 4
"""After a frame, the next one waits at least this many times as long as it took to draw."""
_RESERVED_LINE_COUNT = 4


class MaterializedTable:
    """The rows that a changelog adds up to.

    The last field of `changelog_schema` is the weight. `sort_keys` are column indexes with their directions.
    """

    def __init__(self, changelog_schema: pa.Schema, sort_keys: Sequence[tuple[int, str]]) -> None:
        self._schema = changelog_schema.remove(len(changelog_schema) - 1)
        column_names = [f"c{index}" for index in range(len(self._schema))]
        self._select_list = ", ".join(column_names)
        self._order_by = ", ".join(
            [*(f"c{index} {direction}" for index, direction in sort_keys), *column_names]
        )
        self._pending_batches: deque[pa.RecordBatch] = deque()
        self._weighted_rows = pa.Table.from_batches([], changelog_schema).rename_columns(
            [*column_names, "weight"]
        )

    @property
    def has_pending_changes(self) -> bool:
        """Whether `add_changes` has queued a batch that `to_text` has not yet applied."""
        return bool(self._pending_batches)

    def add_changes(self, changes: pa.RecordBatch) -> None:
        """Queue the changelog batch `changes` for the next `to_text`, which may run on another thread."""
        self._pending_batches.append(changes)

    def to_text(self, max_rows: int | None = None) -> str:
        """Apply the pending changes, and return the first `max_rows` sorted rows as a text table.

        None means all rows. A last line counts the omitted rows, if any.
        """
        self._consolidate()
        repeated_rows = "SELECT *, unnest(range(weight)) FROM t"
        sql = f"SELECT {self._select_list} FROM ({repeated_rows}) ORDER BY {self._order_by}"
        if max_rows is not None:
            sql += f" LIMIT {max_rows}"
        rows = run_query(sql, {"t": self._weighted_rows}).rename_columns(self._schema.names)
        buffer = io.BytesIO()
        with writers.open_table_writer(buffer, self._schema) as write_batch:
            for batch in rows.cast(self._schema).combine_chunks().to_batches():
                write_batch(batch)
        text = escape_control_characters(buffer.getvalue().decode())
        omitted_count = self._weighted_rows["weight"].to_numpy().sum() - rows.num_rows
        return f"{text}… and {omitted_count:,} more\n" if omitted_count else text

    def _consolidate(self) -> None:
        """Merge the pending batches into `_weighted_rows`, summing the weights of equal rows.

        Rows whose total weight is not positive are dropped.
        """
        schema = self._weighted_rows.schema
        batches = [self._pending_batches.popleft() for _ in range(len(self._pending_batches))]
        if not batches:
            return
        changes = pa.Table.from_batches(batch.rename_columns(schema.names) for batch in batches)
        sql = f"SELECT {self._select_list}, sum(weight)::BIGINT FROM t GROUP BY ALL HAVING sum(weight) > 0"
        rows = run_query(sql, {"t": pa.concat_tables([self._weighted_rows, changes])})
        self._weighted_rows = rows.rename_columns(schema.names).cast(schema)


class LiveTableSink(Sink):
    """Redraws as much of `table` as fits the screen. However the run ends, it then prints the whole table."""

    def __init__(self, table: MaterializedTable) -> None:
        """Start the daemon thread that redraws `table` until `close` is called."""
        self._table = table
        self._closed = threading.Event()
        self._display = Live(console=Console(), auto_refresh=False, transient=True, redirect_stdout=False)
        self._thread = threading.Thread(target=self._draw_frames, name="fedopt", daemon=True)
        self._thread.start()

    def write(self, batch: pa.RecordBatch) -> None:
        """Queue the changelog `batch` for the next frame, without drawing it."""
        self._table.add_changes(batch)

    def close(self) -> None:
        """Stop and join the drawing thread, erase the live display, and print the whole table."""
        self._closed.set()
        self._thread.join()
        self._display.stop()
        print(self._table.to_text(), end="", flush=True)

    def _draw_frames(self) -> None:
        """Redraw the rows that fit the screen whenever the table has changes, until `close` is called.

        Runs on the drawing thread. The interval is `_BACKOFF_FACTOR` times the last frame's duration, and at
        least `_MIN_SECONDS_PER_FRAME`.
        """
        interval_seconds = _MIN_SECONDS_PER_FRAME
        while not self._closed.wait(interval_seconds):
            if self._table.has_pending_changes:
                start_time = time.monotonic()
                max_rows = max(self._display.console.height - _RESERVED_LINE_COUNT, 1)
                text = self._table.to_text(max_rows).rstrip()
                self._display.start()
                self._display.update(Text(text, no_wrap=True, overflow="ellipsis"), refresh=True)
                interval_seconds = max(
                    _MIN_SECONDS_PER_FRAME, _BACKOFF_FACTOR * (time.monotonic() - start_time)
                )
