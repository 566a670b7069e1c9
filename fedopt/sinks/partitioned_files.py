"""Sinks whose files appear atomically: the part files of a directory, or one non-appendable file."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from fedopt.common.atomic_files import FileTransaction, create_directory, replace_atomically
from fedopt.connectors.casting.name_matching import normalize_identifier
from fedopt.connectors.file_system import get_codec
from fedopt.connectors.formats.base import WritableFormat
from fedopt.errors import CheckpointError, OutputError, suggest_name
from fedopt.execution.batch import count_bytes
from fedopt.sinks.partitioning import split_partitions
from fedopt.sinks.sink import SinkContext, SinkState, wrap_output_errors
from fedopt.sinks.stream_writer import open_compressed_stream
from fedopt.sinks.write_ahead import MAX_PENDING_ROWS, WriteAheadSink

_MAX_PART_BYTES = 128 << 20


def write_file(
    file: BinaryIO, file_format: WritableFormat, schema: pa.Schema, batches: Iterable[pa.RecordBatch]
) -> None:
    """Write `batches` to `file` as one complete file in `file_format`."""
    with file_format.open_writer(file, schema) as write_batch:
        for batch in batches:
            write_batch(batch)


class WholeFileSink(WriteAheadSink):
    """Writes the result of a bounded query with checkpoints to one file, when the query has finished."""

    def __init__(
        self, path: Path, file_format: WritableFormat, context: SinkContext, state: SinkState | None
    ) -> None:
        if context.is_continuous:
            raise OutputError(
                f"{path} cannot be appended to after a restart."
                f" Name a directory, as in {path.with_suffix('')}/."
            )
        if not path.parent.is_dir():
            raise OutputError(f"Cannot write to {path}: there is no directory {path.parent}.")
        self._path = path.resolve()
        self._format = file_format
        super().__init__(context, state)

    def publish(self, batches: Iterator[pa.RecordBatch]) -> None:
        """Atomically replace the file by one of `batches`, compressed as its extension implies."""
        with (
            wrap_output_errors(self._path),
            replace_atomically(self._path) as file,
            open_compressed_stream(file, get_codec(self._path)) as stream,
        ):
            write_file(stream, self._format, self._context.schema, batches)


class PartitionedFileSink(WriteAheadSink):
    """Adds part files to `directory`, every `roll_seconds` for a continuous query.

    Each of `partition_columns` becomes a level of `column=value` directories, and is not stored in the files.
    """

    def __init__(
        self,
        directory: Path,
        file_format: WritableFormat,
        partition_columns: Sequence[str],
        roll_seconds: float,
        context: SinkContext,
        state: SinkState | None,
    ) -> None:
        names = list(map(normalize_identifier, context.schema.names))
        for column in partition_columns:
            if normalize_identifier(column) not in names:
                raise OutputError(
                    f"The result has no column {column} to partition by.{suggest_name(column, names)}"
                )
        if set(names) <= set(map(normalize_identifier, partition_columns)):
            raise OutputError("The files would have no column: all of them are in partition_by.")
        with wrap_output_errors(directory):
            create_directory(directory)
        self._root = directory
        self._format = file_format
        self._roll_seconds = roll_seconds
        self._partition_keys = list(dict.fromkeys(map(normalize_identifier, partition_columns)))
        super().__init__(context, state)
        if state:
            self._check_no_later_parts()

    def _check_no_later_parts(self) -> None:
        """Raise `CheckpointError` if this run has published a transaction that its checkpoint lacks.

        The checkpoint is then an older copy, and resuming from it would write the later rows again.
        """
        # A crash may have interrupted the publication of a prepared transaction.
        first_unknown_number = self._transaction_number + 1 if self._is_prepared else self._transaction_number
        name_pattern = re.compile(rf"part-{re.escape(self._run_id)}-(\d+)[-.]")
        later_parts = []
        with wrap_output_errors(self._root):
            for path in self._root.rglob(f"part-{self._run_id}-*"):
                match = name_pattern.match(path.name)
                if match and int(match[1]) >= first_unknown_number:
                    later_parts.append(path)
        if later_parts:
            raise CheckpointError(
                f"{self._root} has part files that are newer than the checkpoint in {self._directory}, such"
                f" as {min(later_parts)}, so resuming would duplicate their rows. Restore the latest"
                f" checkpoint, or remove the files from part-{self._run_id}-{first_unknown_number:08} onward."
            )

    def _get_publish_delay(self) -> float:
        """Return the roll interval: the seconds that rows are logged before they become a part file."""
        return self._roll_seconds

    def publish(self, batches: Iterator[pa.RecordBatch]) -> None:
        """Write `batches` as part files in each partition's directory, in one file transaction.

        The names derive from the run ID and transaction number, so publishing again replaces the same files.
        """
        with wrap_output_errors(self._root), FileTransaction() as transaction:
            create_directory(self._root)
            for index, table in enumerate(_group_batches(batches)):
                suffix = f"-{index}" if index else ""
                extension = get_part_extension(self._format)
                name = f"part-{self._run_id}-{self._transaction_number:08}{suffix}.{extension}"
                for directory, rows in self._split_partitions(table):
                    with (
                        wrap_output_errors(directory / name),
                        transaction.create_file(directory / name) as file,
                    ):
                        write_file(file, self._format, rows.schema, rows.to_batches())

    def _split_partitions(self, rows: pa.Table) -> Iterable[tuple[Path, pa.Table]]:
        """Return each partition's directory, which is created, and its `rows` without the key columns."""
        if not self._partition_keys:
            return [(self._root, rows)]
        names = list(map(normalize_identifier, rows.column_names))
        return split_partitions(self._root, rows, [names.index(key) for key in self._partition_keys])


def get_part_extension(file_format: WritableFormat) -> str:
    """Return the extension of part files in `file_format`."""
    return file_format.extensions[0] if file_format.extensions else file_format.name


def _group_batches(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Yield `batches` as one table per part file, ended at `2 * MAX_PENDING_ROWS` or `_MAX_PART_BYTES`.

    One log of a continuous query thus makes one table, unless its rows are wide.
    """
    group = []
    row_count = 0
    byte_count = 0
    for batch in batches:
        group.append(batch)
        row_count += batch.num_rows
        byte_count += count_bytes(batch)
        if row_count >= 2 * MAX_PENDING_ROWS or byte_count >= _MAX_PART_BYTES:
            yield pa.Table.from_batches(group)
            group = []
            row_count = 0
            byte_count = 0
    if group:
        yield pa.Table.from_batches(group)
