"""The base of sinks that cannot roll back: rows are logged on disk until a commit publishes them."""

import contextlib
import math
import secrets
import shutil
import tempfile
import time
import zlib
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from fedopt.common.atomic_files import PRIVATE_FILE_MODE, open_private, sync_directory, sync_file
from fedopt.connectors.batch_utils import rebatch
from fedopt.errors import CheckpointError, OutputError
from fedopt.sinks.sink import Sink, SinkContext, SinkState, TerminationReason, wrap_output_errors

MAX_PENDING_ROWS = 1 << 20
"""A continuous query publishes once about this many rows are in the log."""
_LOG_NAME = "fedopt-rows-{}-{}"
_PUBLISHED_BATCH_ROWS = 65_536
_CHECKSUM_CHUNK_BYTES = 1 << 20


def list_write_ahead_logs(directory: Path, states: Iterable[SinkState]) -> list[Path]:
    """Return the write-ahead logs in the checkpoint `directory` that belong to the sinks with `states`."""
    paths: list[Path] = []
    for state in states:
        if "spool" in state:
            paths += directory.glob(_LOG_NAME.format(state["run"], "*"))
    return paths


class WriteAheadSink(Sink):
    """Appends rows to a log in the checkpoint directory, or else in a temporary one.

    Each log becomes one numbered transaction. After a crash the last transaction may be published again,
    so `publish` must be idempotent.
    """

    def __init__(self, context: SinkContext, state: SinkState | None) -> None:
        self._context = context
        self._directory = context.checkpoint_directory or Path(tempfile.mkdtemp(prefix="fedopt-"))
        state = state or {"run": f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{secrets.token_hex(3)}"}
        self._run_id: str = state["run"]
        self._transaction_number: int = state.get("number", 0)
        self._row_count, self._log_length, self._checksum = state.get("spool", (0, 0, 0))
        self._is_prepared: bool = state.get("publishes", False)
        """Whether the next commit publishes the log."""
        self._synced_length = self._log_length
        self._log_file: BinaryIO | None = None
        self._recover()

    @abstractmethod
    def publish(self, batches: Iterator[pa.RecordBatch]) -> None:
        """Atomically make `batches` visible as the transaction `_transaction_number` of `_run_id`."""

    def _get_publish_delay(self) -> float:
        """Return the seconds from the first logged row until a continuous query should publish."""
        return 0

    def start(self) -> None:
        """Raise `CheckpointError` if the restored log has uncommitted rows of another schema."""
        if self._row_count and self._read_log_schema() != self._context.schema:
            raise CheckpointError(
                f"{self._log_path} holds uncommitted rows of the earlier query, which have other columns."
                " Run that query once more, and stop it with Ctrl-C to commit them."
            )

    def write(self, batch: pa.RecordBatch) -> None:
        """Append `batch` to the log as an Arrow IPC stream. A continuous query updates `commit_deadline`."""
        buffer = pa.BufferOutputStream()
        with pa.ipc.new_stream(buffer, batch.schema) as writer:
            writer.write_batch(batch)
        data = buffer.getvalue()
        with wrap_output_errors(self._log_path):
            if not self._log_file:
                self._log_file = open(self._log_path, "ab", opener=open_private)  # noqa: SIM115
                self._log_file.truncate(self._log_length)
            self._log_length += self._log_file.write(data)
        if self._context.checkpoint_directory:
            self._checksum = zlib.crc32(data, self._checksum)
        self._row_count += batch.num_rows
        if not self._context.is_continuous:
            return
        if self._row_count >= MAX_PENDING_ROWS:
            self.commit_deadline = 0
        else:
            self.commit_deadline = min(self.commit_deadline, time.monotonic() + self._get_publish_delay())

    def prepare(self, reason: TerminationReason | None, /) -> SinkState:
        """Flush the log, decide whether the next `commit` publishes it, and return the state to store."""
        self._flush_log()
        self._is_prepared = self._should_publish(reason)
        if self._is_prepared:
            with wrap_output_errors(self._log_path):
                self._log_path.touch(PRIVATE_FILE_MODE)
        return {
            "run": self._run_id,
            "number": self._transaction_number,
            "spool": [self._row_count, self._log_length, self._checksum],
            "publishes": self._is_prepared,
        }

    def commit(self) -> None:
        """Publish and delete the log and start the next transaction, if `prepare` decided to publish."""
        if not self._is_prepared:
            return
        self._is_prepared = False
        try:
            self.publish(rebatch(self._read_log(), _PUBLISHED_BATCH_ROWS))
        except OutputError as error:
            if self._context.checkpoint_directory:
                error.args = (
                    f"{error}\nThe rows remain in {self._log_path}, and the next run retries the commit."
                    " To discard them, empty that file.",
                )
            raise
        self._close_log()
        self._log_path.unlink()
        self._start_next_transaction()

    def close(self) -> None:
        """Close the log. Without checkpoints, delete its temporary directory and any unpublished rows."""
        self._close_log()
        if not self._context.checkpoint_directory:
            shutil.rmtree(self._directory, ignore_errors=True)

    @property
    def _log_path(self) -> Path:
        """The write-ahead log file of the current transaction."""
        return self._directory / _LOG_NAME.format(self._run_id, self._transaction_number)

    def _recover(self) -> None:
        """Reconcile the restored state with the log on disk, and make any logged rows due for a commit.

        A prepared log that is missing counts as published, and an emptied one as discarded. Raise
        `CheckpointError` if the checksum differs.
        """
        if self._is_prepared and not self._log_path.exists():  # It was published before the crash.
            self._start_next_transaction()
        elif self._is_prepared and not self._log_path.stat().st_size:  # The user has discarded its rows.
            self._row_count = 0
            self._log_length = 0
        if not self._log_length:
            return
        if self._compute_log_checksum() != self._checksum:
            raise CheckpointError(
                f"{self._log_path}, which holds results of the checkpoint, is damaged or gone."
            )
        self.commit_deadline = 0

    def _compute_log_checksum(self) -> int | None:
        """Return the CRC of the first `_log_length` bytes of the log, or None if it is unreadable."""
        checksum = 0
        try:
            with self._log_path.open("rb") as file:
                for start in range(0, self._log_length, _CHECKSUM_CHUNK_BYTES):
                    checksum = zlib.crc32(
                        file.read(min(_CHECKSUM_CHUNK_BYTES, self._log_length - start)), checksum
                    )
        except OSError:
            return None
        return checksum

    def _should_publish(self, reason: TerminationReason | None) -> bool:
        """Return whether the next commit publishes the log, given the `reason` of `prepare`.

        A bounded query publishes when finished, and a continuous one at `commit_deadline` or on termination.
        An empty log is published only as the first transaction of a finished query.
        """
        if reason is TerminationReason.FINISHED and not self._transaction_number:
            return True  # Even an empty result creates its file, or replaces an earlier result.
        if not self._row_count:
            return False
        if self._context.is_continuous:
            return reason is not None or time.monotonic() >= self.commit_deadline
        return reason is TerminationReason.FINISHED

    def _flush_log(self) -> None:
        """Flush any new bytes of the log, and sync it and its directory to disk if there are checkpoints."""
        if not self._log_file or self._synced_length >= self._log_length:
            return
        with wrap_output_errors(self._log_path):
            self._log_file.flush()
            if self._context.checkpoint_directory:
                sync_file(self._log_file)
                sync_directory(self._directory)
        self._synced_length = self._log_length

    def _start_next_transaction(self) -> None:
        """Increment `_transaction_number`, and reset the log's counters and `commit_deadline`."""
        self._transaction_number += 1
        self.commit_deadline = math.inf
        self._is_prepared = False
        self._row_count = 0
        self._log_length = 0
        self._synced_length = 0
        self._checksum = 0

    def _read_log_schema(self) -> pa.Schema:
        with pa.OSFile(str(self._log_path)) as file:
            return pa.ipc.open_stream(file).schema

    def _read_log(self) -> Iterator[pa.RecordBatch]:
        """Yield the batches in the first `_log_length` bytes of the log."""
        with pa.OSFile(str(self._log_path)) as file:
            while file.tell() < self._log_length:
                yield from pa.ipc.open_stream(file)

    def _close_log(self) -> None:
        """Close the log file if it is open, ignoring an `OSError`."""
        if self._log_file:
            with contextlib.suppress(OSError):
                self._log_file.close()
        self._log_file = None
