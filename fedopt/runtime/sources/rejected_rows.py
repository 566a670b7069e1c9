"""Accounting for the late and bad rows that a run omits, and the reading of tables with that accounting."""

import logging
import os
from collections.abc import Collection, Generator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from fedopt.connectors import Source
from fedopt.connectors.dead_letter import DeadLetterFile
from fedopt.connectors.scan import ScanRequest
from fedopt.connectors.source_batch import RowErrors
from fedopt.execution.batch import Batch
from fedopt.plan.nodes import Scan
from fedopt.plan.physical.job_graph import SINGLE_QUERY_NAME
from fedopt.plan.time_domain import format_duration
from fedopt.runtime.bad_rows.row_history import RowHistory
from fedopt.runtime.bad_rows.screening import RowScreen
from fedopt.runtime.metrics.stats import InputStats
from fedopt.runtime.sources.pushdown import ScanPushdown
from fedopt.runtime.sources.timestamp_extraction import AcceptedRows, ScannedRows, scan_rows

LATE_ROWS_FILE = "late-rows.jsonl"
MAX_LATE_ROWS_BYTES = 100_000_000
_TABLE_BATCH_ROWS = 1 << 17
_logger = logging.getLogger("fedopt")


def format_delay(micros: int) -> str:
    """Format `micros` for a message, rounded up so that a watermark delay of that length is enough."""
    return format_duration(micros, max_units=3)


class RejectedRowWriter:
    """Counts the rows of one pass over an input, writes the rejected ones, and logs a summary on closing."""

    def __init__(
        self, table: str, source: Source, stats: InputStats, checkpoint_directory: Path | None = None
    ) -> None:
        """If `source` has no `rejects`, late rows go to a file in `checkpoint_directory`."""
        self._table = table
        self._source = source
        self._stats = stats
        self._path = source.options.rejects_path
        # The file is opened at once, so that a wrong path does not stop a continuous query hours later.
        self._file = DeadLetterFile(table, self._path) if self._path else None
        if not self._path and checkpoint_directory:
            self._path = checkpoint_directory / LATE_ROWS_FILE

    @property
    def late_rows_path(self) -> Path | None:
        """The file that receives the next late row, if any."""
        return None if self._file and self._file.is_full else self._path

    def record(self, rows: ScannedRows, late_rows: RowErrors, query_names: Collection[str] = ()) -> None:
        """Count `rows`, and write their bad rows and `late_rows` to the rejects file, if there is one.

        The entries name `query_names`. The caller updates `stats.late_rows`. Logs a warning at the first bad
        row of an unbounded source, and when the file becomes full.
        """
        self._stats.add_rows(rows.consumed_count)
        bad_rows = rows.bad_rows
        if not self._path or not (late_rows or bad_rows):
            return
        # The summary at the end of an unbounded run may be days away.
        if bad_rows and self._source.is_unbounded and not self._stats.bad_rows:
            index = min(bad_rows)
            location = rows.source_batch.get_location(index)
            _logger.warning(f"{location}: {bad_rows[index].problem}. Such rows go to {self._path}.")
        if not self._file:
            self._file = DeadLetterFile(self._table, self._path, MAX_LATE_ROWS_BYTES)
        self._file.write(
            rows.source_batch,
            late_rows,
            bad_rows,
            [name for name in query_names if name != SINGLE_QUERY_NAME],
        )
        if self._file.is_full:
            _logger.warning(
                f"{self._path} has reached its limit of {MAX_LATE_ROWS_BYTES:,} bytes, so further late rows"
                f" of {self._table} are only counted. To keep all, give the table the option"
                " rejects = 'FILE'."
            )
        if self._source.options.is_lenient:
            self._stats.add_rejected_rows(bad_count=len(bad_rows), late_count=len(late_rows))

    def sync_rows(self) -> None:
        """Make the rows written so far durable."""
        if self._file:
            self._file.sync_rows()

    def close(self) -> None:
        """Close the rejects file, and log a summary if any row was late or rejected."""
        if self._file:
            self._file.close()
        if self._stats.late_rows or self._stats.rejected_rows:
            _logger.warning(self._format_summary())

    def _format_summary(self) -> str:
        """Return a message with the late and bad row counts, the delay needed, and the rejects path."""
        stats = self._stats
        late_count = stats.late_rows
        bad_count = stats.bad_rows
        if late_count and bad_count:
            causes = f"late ({late_count:,}) or bad ({bad_count:,})"
        else:
            causes = "late" if late_count else "bad"
        summary = (
            f"{self._table}: {late_count + bad_count:,} of {stats.rows:,} rows were {causes} and left out."
        )
        if late_count:
            late_rows_text = "the late ones" if bad_count else "them"
            summary += f" A delay of {format_delay(stats.required_delay)} would have kept {late_rows_text}."
        if not self._file or self._path == Path(os.devnull):
            return summary
        if self._file.is_full:
            return f"{summary} {self._path} is full, and lacks the later ones."
        return f"{summary} They are in {self._path}."


def read_table(
    scan: Scan,
    source: Source,
    stats: InputStats,
    screen: RowScreen | None = None,
    history: RowHistory | None = None,
    pushdown: ScanPushdown | None = None,
) -> Generator[Batch]:
    """Yield the rows of the table `scan`: all of them, or with `pushdown` at least those that are needed.

    Rows that fail `screen` are rejected, and the latest rows are appended to `history`. Only the first load
    with the same `stats` counts rows and writes rejects. It ends by setting `stats.total_rows`.
    """
    request = pushdown.build_request(scan, source) if pushdown else ScanRequest(list(scan.fields.values()))
    filtered_limit = pushdown.find_filtered_limit(scan, source) if pushdown else None
    match_count = 0
    with ExitStack() as stack:
        writer = None
        if stats.total_rows is None:
            writer = stack.enter_context(closing(RejectedRowWriter(scan.source, source, stats)))
        for rows in scan_rows(scan, source, replace(request, batch_rows=_TABLE_BATCH_ROWS)):
            accepted_rows = AcceptedRows(rows, rows.batch)
            if screen:
                accepted_rows = accepted_rows.apply_screen(screen)
            if writer:
                writer.record(accepted_rows.rows, {})
            if history:
                history.append(accepted_rows)
            batch = accepted_rows.batch.materialize()
            yield batch
            if filtered_limit:
                match_count += filtered_limit.count_matches(batch)
                if match_count >= filtered_limit.row_count:
                    break
    if writer:
        stats.set_total_rows(stats.rows)
