"""Writes results as one byte stream: to standard output, a device, or a file that appears once complete."""

import contextlib
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from fedopt.common.atomic_files import close_on_exit, replace_atomically
from fedopt.common.terminal import escape_if_terminal
from fedopt.connectors.file_system import get_codec
from fedopt.connectors.formats.base import WritableFormat
from fedopt.sinks.sink import STANDARD_OUTPUT, Sink, SinkState, TerminationReason, wrap_output_errors


class ByteStreamSink(Sink):
    """Writes to `path`, or to standard output if that is None. It has no state to restore."""

    def __init__(
        self, path: Path | None, file_format: WritableFormat, schema: pa.Schema, *, is_unbounded: bool
    ) -> None:
        self._label = STANDARD_OUTPUT if path is None else path
        self._is_unbounded = is_unbounded
        self._has_rows = False
        with wrap_output_errors(self._label), contextlib.ExitStack() as resources:
            self._file = resources.enter_context(_open_output(path))
            self._write_batch = resources.enter_context(file_format.open_writer(self._file, schema))
            self._file.flush()
            self._resources = resources.pop_all()

    def write(self, batch: pa.RecordBatch) -> None:
        """Encode `batch` to the output and flush that at once, without waiting for a commit."""
        with wrap_output_errors(self._label):
            self._write_batch(batch)
            self._file.flush()
        self._has_rows = True

    def prepare(self, reason: TerminationReason | None, /) -> SinkState:
        """Complete and close the output if the query has finished, and return an empty state.

        An unbounded query that has written rows does so for any `reason` other than None.
        """
        if reason is TerminationReason.FINISHED or (reason and self._is_unbounded and self._has_rows):
            with wrap_output_errors(self._label):
                self._resources.close()
        return {}

    def close(self) -> None:
        """Abort the output unless `prepare` has completed it, which discards an incomplete file."""
        with contextlib.suppress(_AbortedOutputError, OSError, pa.ArrowException), self._resources:
            raise _AbortedOutputError


class _AbortedOutputError(Exception):
    """Unwinds the writer's contexts as a failure, so that they discard an incomplete file."""


def is_stream(path: Path) -> bool:
    """Return whether `path` is a device or a pipe.

    /dev/stdout counts even if it leads to a regular file, which the shell has open and may be appending to.
    """
    is_device = path.exists() and not path.is_file() and not path.is_dir()
    return is_device or path.parent in (Path("/dev"), Path("/dev/fd"))


@contextlib.contextmanager
def _open_output(path: Path | None) -> Iterator[BinaryIO]:
    """Yield a stream to `path`, compressed by its extension, or to standard output if None.

    A device or pipe is appended to. A regular file is replaced atomically if the block succeeds.
    """
    if path is None:
        sys.stdout.flush()
        yield escape_if_terminal(sys.stdout.buffer)
        sys.stdout.buffer.flush()
        return
    if is_stream(path):
        file_context = close_on_exit(path.open("ab"))
    else:
        file_context = replace_atomically(path.resolve(), is_only_writer=False)
    with file_context as file, open_compressed_stream(escape_if_terminal(file), get_codec(path)) as stream:
        yield stream


def open_compressed_stream(file: BinaryIO, codec: str | None) -> AbstractContextManager[BinaryIO]:
    """Return a stream that compresses into `file` with `codec`, if any, and leaves `file` open."""
    if codec is None:
        return contextlib.nullcontext(file)
    return close_on_exit(pa.CompressedOutputStream(_UnclosableFile(file), codec))


class _UnclosableFile:
    """Ignores the `close` call of a compressor, since the file must stay open until it has been synced."""

    closed = False

    def __init__(self, file: BinaryIO) -> None:
        self.write = file.write
        self.flush = file.flush
        self.close = file.flush
