"""A file that grows as rows arrive. A restored sink first truncates it to the length in its checkpoint."""

import contextlib
import os
import secrets
import shutil
from pathlib import Path
from typing import BinaryIO, cast

import pyarrow as pa

from fedopt.common.atomic_files import PRIVATE_FILE_MODE, create_temporary_file, sync_directory, sync_file
from fedopt.connectors.file.file_offsets import FilePrefix
from fedopt.connectors.file_system import get_codec
from fedopt.connectors.formats.base import WritableFormat
from fedopt.errors import OutputError
from fedopt.sinks.sink import Sink, SinkContext, SinkState, TerminationReason, wrap_output_errors


class AppendingFileSink(Sink):
    """Writes `path` in an appendable format, after its existing rows if `keeps_existing_rows`.

    A continuous query writes to `path` directly. A bounded one writes a staging file beside it, which
    replaces `path` when the query has finished.
    """

    def __init__(
        self,
        path: Path,
        file_format: WritableFormat,
        context: SinkContext,
        state: SinkState | None,
        *,
        keeps_existing_rows: bool,
    ) -> None:
        self._target_path = path.resolve()
        self._keeps_existing_rows = keeps_existing_rows
        self._checkpoint_directory = context.checkpoint_directory
        self._file: BinaryIO | None = None
        self._buffer = _BatchBuffer(get_codec(self._target_path))
        self._resources = contextlib.ExitStack()
        self._termination_reason = TerminationReason.FINISHED if state and state["is_complete"] else None
        with wrap_output_errors(self._target_path):
            writer = file_format.open_writer(cast(BinaryIO, self._buffer), context.schema)
            self._write_batch = self._resources.enter_context(writer)
            state = state or self._create_initial_state(is_staged=not context.is_continuous)
        self._token: str = state["token"]
        self._is_staged: bool = state["is_draft"]
        self._synced_prefix = FilePrefix(*state["written"]) if state["written"] else None
        """The length and fingerprint of the bytes that the last checkpoint covers, if there are any."""
        self._length = self._synced_length
        self._initial_length: int = state["first_length"]

    def start(self) -> None:
        """Verify the existing rows, create the dirty marker, and truncate the file to the checkpoint.

        A file to be replaced is kept until there are new rows.
        """
        with wrap_output_errors(self._target_path):
            if self._synced_prefix or self._keeps_existing_rows:
                self._check_existing_rows()
            if self._dirty_marker_path:
                self._dirty_marker_path.touch(PRIVATE_FILE_MODE)
                sync_directory(self._dirty_marker_path.parent)
            if self._synced_prefix:
                self._buffer.take_bytes()  # The file already has a header.
                file = self._ensure_open()
                file.seek(self._length - 1)
                if file.read(1) != b"\n" and not get_codec(self._target_path):
                    self._buffer.write(b"\n")

    def write(self, batch: pa.RecordBatch) -> None:
        """Encode `batch` and append it to the file at once, without syncing."""
        with wrap_output_errors(self._target_path):
            self._write_batch(batch)
            self._length += self._buffer.flush_to(self._ensure_open())

    def prepare(self, reason: TerminationReason | None, /) -> SinkState:
        """Sync the file if there are checkpoints, and return the state with its length and fingerprint.

        At `FINISHED`, raise `OutputError` if the target's size has changed since its rows were staged.
        """
        with wrap_output_errors(self._target_path):
            if reason is TerminationReason.FINISHED:
                self._length += self._buffer.flush_to(self._ensure_open())
                has_copied_rows = self._is_staged and self._keeps_existing_rows
                if has_copied_rows and _get_size(self._target_path) != self._initial_length:
                    raise self._create_conflict_error()
            if self._checkpoint_directory and self._length != self._synced_length:
                file = self._ensure_open()
                sync_file(file)
                self._synced_prefix = FilePrefix.from_open_file(Path(), file, self._length)
        self._termination_reason = reason
        return {
            "token": self._token,
            "is_draft": self._is_staged,
            "written": self._synced_prefix,
            "first_length": self._initial_length,
            "is_complete": reason is TerminationReason.FINISHED,
        }

    def commit(self) -> None:
        """Rename the staging file to the target if the query has finished.

        The last commit of a run also removes the dirty marker.
        """
        with wrap_output_errors(self._target_path):
            if self._termination_reason is TerminationReason.FINISHED and self._is_staged:
                if self._file:
                    sync_file(self._file)
                    self._file.close()  # Windows cannot rename an open file.
                if self._written_path.exists():
                    self._written_path.replace(self._target_path)
                    sync_directory(self._target_path.parent)
                self._is_staged = False
            if self._termination_reason and self._file and self._dirty_marker_path:
                self._dirty_marker_path.unlink(missing_ok=True)

    def close(self) -> None:
        """Close the file, and delete an uncommitted staging file unless a checkpoint may need it."""
        self._resources.close()
        with contextlib.suppress(OSError):
            if self._is_staged and not self._checkpoint_directory:
                self._written_path.unlink()
            if self._file:
                self._file.close()

    @property
    def _written_path(self) -> Path:
        """The file that rows are appended to: the staging file while there is one, or else the target."""
        return _get_staging_path(self._target_path, self._token) if self._is_staged else self._target_path

    @property
    def _synced_length(self) -> int:
        """The byte length of the written file at its last sync, or 0."""
        return self._synced_prefix.length if self._synced_prefix else 0

    @property
    def _dirty_marker_path(self) -> Path | None:
        """A file that exists while this sink may have written rows that no checkpoint covers."""
        if not self._checkpoint_directory:
            return None
        return self._checkpoint_directory / f"fedopt-writing-{self._token}"

    def _create_initial_state(self, *, is_staged: bool) -> SinkState:
        """Create the file to write, which starts with any rows to keep, and return the sink's first state.

        If `is_staged`, that is a hidden staging file beside the target, and otherwise the target itself.
        """
        token = secrets.token_hex(6)
        path = self._target_path
        has_target = path.exists()
        if has_target or not is_staged:
            path.open("ab").close()  # An unwritable path should fail now, and not at the first result.
        if is_staged:
            path = _get_staging_path(self._target_path, token)
            create_temporary_file(path, self._target_path).close()
            if has_target and self._keeps_existing_rows:
                shutil.copyfile(self._target_path, path)
        length = path.stat().st_size if self._keeps_existing_rows else 0
        prefix = FilePrefix.from_whole_file(path) if length else None
        return {"token": token, "is_draft": is_staged, "written": prefix, "first_length": length}

    def _check_existing_rows(self) -> None:
        """Raise `OutputError` unless the file matches the checkpoint and has this query's header."""
        path = self._written_path
        may_be_longer = self._dirty_marker_path and self._dirty_marker_path.exists()
        has_prefix = path.exists() and (
            not self._synced_prefix or self._synced_prefix.is_prefix_of_file(path)
        )
        if not has_prefix or (_get_size(path) > self._length and not may_be_longer):
            raise OutputError(
                f"{path} is not as the checkpoint left it. Restore it, or start over with a new"
                " checkpoint directory. To remove old results while a query runs, write them to a directory."
            )
        header = b"".join(self._buffer.chunks)
        with pa.input_stream(path, get_codec(self._target_path)) as stream:
            # Quotes around the names make no difference.
            file_start = stream.read(3 * len(header)).replace(b'"', b"")
        if self._synced_prefix and not file_start.startswith(header.replace(b'"', b"")):
            raise OutputError(
                f"Cannot append to {self._target_path}: its header is not {header.decode().strip()}."
            )

    def _ensure_open(self) -> BinaryIO:
        """Return the written file, which the first call opens and truncates to `_length`.

        Raise `OutputError` if another program has replaced it or changed its size.
        """
        if not self._file:
            self._file = self._written_path.open("a+b")
            self._file.truncate(self._length)
            sync_directory(self._written_path.parent)
        stat = self._written_path.stat()
        if not os.path.samestat(stat, os.fstat(self._file.fileno())) or stat.st_size != self._length:
            raise self._create_conflict_error()
        return self._file

    def _create_conflict_error(self) -> OutputError:
        """Return the error that another program has changed the target file."""
        return OutputError(
            f"Another program has changed {self._target_path}. Give each writer a file of its own."
        )


def _get_staging_path(target_path: Path, token: str) -> Path:
    """Return the hidden file beside `target_path` that holds the rows of the sink with ID `token`."""
    return target_path.with_name(f".fedopt-{token}.part")


def _get_size(path: Path) -> int:
    """Return the size of `path` in bytes, or 0 if it does not exist."""
    return path.stat().st_size if path.exists() else 0


class _BatchBuffer:
    """Collects a writer's bytes. Each flush is compressed separately, so the file can be truncated there."""

    def __init__(self, codec: str | None) -> None:
        self.chunks: list[bytes] = []
        self.write = self.chunks.append
        self._codec = codec

    def take_bytes(self) -> bytes:
        """Return the collected bytes, uncompressed, and empty the buffer."""
        data = b"".join(self.chunks)
        self.chunks.clear()
        return data

    def flush_to(self, file: BinaryIO) -> int:
        """Move the collected bytes to `file`, compressed by any codec, and return the byte count written."""
        data = self.take_bytes()
        if self._codec and data:
            compressed = pa.BufferOutputStream()
            with pa.CompressedOutputStream(compressed, self._codec) as stream:
                stream.write(data)
            data = compressed.getvalue()
        file.write(data)
        file.flush()
        return len(data)
