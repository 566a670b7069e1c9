"""Writes results to a table of the user's DuckDB database."""

import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from fedopt.common.atomic_files import replace_atomically
from fedopt.common.duckdb_connection import Connection, quote_name
from fedopt.connectors.duckdb_table.database import Database
from fedopt.connectors.duckdb_table.locks import DatabaseLockedError
from fedopt.connectors.formats.builtin import ParquetFormat
from fedopt.errors import CheckpointError, OutputError
from fedopt.plan.table_descriptor import InsertTarget
from fedopt.plan.types import SqlType
from fedopt.sinks.partitioned_files import write_file
from fedopt.sinks.sink import SinkContext, SinkState, wrap_output_errors
from fedopt.sinks.upsert_sql import ROWS_VIEW, TableWriter
from fedopt.sinks.write_ahead import WriteAheadSink

_COOLDOWN_FACTOR = 4
"""After a commit, the file stays unlocked for this many times as long as it was locked."""
_COMMITS_TABLE = "fedopt_commits"
"""A table beside the target that counts the transactions of each run with checkpoints."""


class DuckDBTableSink(WriteAheadSink):
    """Publishes each write-ahead log as one DuckDB transaction."""

    def __init__(
        self, database: Database, target: InsertTarget, context: SinkContext, state: SinkState | None
    ) -> None:
        self._database = database
        self._target = target
        self._label = f"{'.'.join(target.name)} in {database.label}"
        self._cooldown_end = 0.0
        query = context.query
        outputs = query.outputs[:-1] if query.is_changelog else query.outputs
        self._types: Sequence[SqlType] = [column.type for _, column in outputs]
        self._time_zone = query.context.time_zone
        self._has_retractions = query.root.emits_retractions
        super().__init__(context, state)

    def start(self) -> None:
        """Check the target table in a dry run, which also creates it for a continuous query."""
        super().start()
        # An incompatible table should fail now, and not at the first result.
        self._run_transaction((), is_dry_run=True)

    def _get_publish_delay(self) -> float:
        """Return the seconds left of the cooldown after the last commit, negative once it is over."""
        return self._cooldown_end - time.monotonic()

    def publish(self, batches: Iterator[pa.RecordBatch]) -> None:
        """Write `batches` in one transaction, and start the cooldown before the next.

        If the file stays locked for a continuous query without checkpoints, save the rows to a Parquet file
        that the `OutputError` names.
        """
        start_time = time.monotonic()
        try:
            self._run_transaction(batches, is_dry_run=False)
        except OutputError as error:
            # Without a checkpoint, nothing else could produce these rows again.
            is_unrecoverable = self._context.is_continuous and not self._context.checkpoint_directory
            if is_unrecoverable and isinstance(error.__cause__, DatabaseLockedError):
                error.args = (
                    f"{error}\nThe uncommitted rows are in {self._save_uncommitted_rows(batches)}.",
                )
            raise
        end_time = time.monotonic()
        self._cooldown_end = end_time + _COOLDOWN_FACTOR * (end_time - start_time)

    def _save_uncommitted_rows(self, batches: Iterable[pa.RecordBatch]) -> Path:
        """Write `batches` to a Parquet file beside the database, and return its path."""
        database_path = self._database.path
        assert database_path
        path = database_path.with_name(f"{database_path.name}.uncommitted-{self._run_id}.parquet")
        with wrap_output_errors(path), replace_atomically(path, is_private=True) as file:
            write_file(file, ParquetFormat(), self._context.schema, batches)
        return path

    def _run_transaction(self, batches: Iterable[pa.RecordBatch], *, is_dry_run: bool) -> None:
        """Insert `batches`, or apply them as a changelog, in one transaction, unless already committed.

        With `is_dry_run`, this only checks the table, and leaves it created only for a continuous query.
        """
        action = f"write to {'.'.join(self._target.name)} in"
        # A continuous query waits for the lock indefinitely, which applies backpressure to its input.
        has_timeout = is_dry_run or not self._context.is_continuous
        with self._database.connect(
            OutputError, action, self._time_zone, is_writable=True, has_timeout=has_timeout
        ) as connection:
            connection.register(ROWS_VIEW, self._create_row_reader(batches))
            connection.begin()
            if self._context.checkpoint_directory and not self._record_commit(
                connection, is_dry_run=is_dry_run
            ):
                return
            writer = TableWriter(connection, self._target, self._types, self._label)
            if self._has_retractions:
                is_first = not self._transaction_number
                writer.apply_changelog(is_first=is_first, replaces_result=is_first and not is_dry_run)
            else:
                writer.insert_rows()
            if is_dry_run and not self._context.is_continuous:
                connection.rollback()
            else:
                connection.commit()

    def _record_commit(self, connection: Connection, *, is_dry_run: bool) -> bool:
        """Count this transaction in `_COMMITS_TABLE`. Return False if it was committed before a crash.

        With `is_dry_run`, only check the count. Raise `CheckpointError` if it disagrees with the checkpoint.
        """
        table = ".".join(map(quote_name, (*self._target.name[:-1], _COMMITS_TABLE)))
        connection.execute(f"CREATE TABLE IF NOT EXISTS {table} (run VARCHAR PRIMARY KEY, commits BIGINT)")
        ((commit_count,),) = connection.execute(
            f"SELECT coalesce(max(commits), 0) FROM {table} WHERE run = ?", [self._run_id]
        ).fetchall()
        if commit_count == self._transaction_number + 1 and not is_dry_run:
            return False
        if commit_count != self._transaction_number:
            raise CheckpointError(
                f"{self._label} has had {commit_count:,} commits of this run, but its checkpoint has made"
                f" {self._transaction_number:,}. One of the two was replaced. Restore it, or start over with"
                " a new checkpoint directory."
            )
        if not is_dry_run:
            connection.execute(
                f"INSERT OR REPLACE INTO {table} VALUES (?, ?)", [self._run_id, commit_count + 1]
            )
        return True

    def _create_row_reader(self, batches: Iterable[pa.RecordBatch]) -> pa.RecordBatchReader:
        """Return a lazy reader of `batches` as `ROWS_VIEW`, whose `position` numbers the rows from 0."""
        fields = {
            f"c{index}": sql_type.to_arrow_type(self._time_zone) for index, sql_type in enumerate(self._types)
        }
        if self._has_retractions:
            fields["sign"] = pa.int64()
        schema = pa.schema({**fields, "position": pa.int64()})

        def add_positions() -> Iterator[pa.RecordBatch]:
            row_count = 0
            for batch in batches:
                row_positions = np.arange(row_count, row_count + batch.num_rows)
                row_count += batch.num_rows
                yield pa.record_batch([*batch.columns[: len(fields)], row_positions], schema)

        return pa.RecordBatchReader.from_batches(schema, add_positions())
