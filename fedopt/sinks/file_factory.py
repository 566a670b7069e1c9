"""Chooses the format and the sink for an output path."""

import functools
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from fedopt.connectors.file_system import resolve_file_uri
from fedopt.connectors.formats.base import WritableFormat
from fedopt.connectors.formats.builtin import AlignedTableFormat, CsvFormat, ParquetFormat
from fedopt.connectors.formats.registry import find_format, get_format_for_path, iter_formats
from fedopt.errors import OutputError, suggest_name
from fedopt.sinks.partitioned_files import PartitionedFileSink, WholeFileSink, get_part_extension
from fedopt.sinks.sink import STANDARD_OUTPUT, Sink, SinkContext, SinkFactory, SinkState
from fedopt.sinks.stream_writer import ByteStreamSink, is_stream
from fedopt.sinks.text_file import AppendingFileSink

_DEFAULT_ROLL_SECONDS = 60


def create_path_sink_factory(
    path_text: str,
    format_name: str | None,
    partition_columns: Sequence[str] = (),
    roll_seconds: float | None = None,
    *,
    keeps_existing_rows: bool = False,
) -> SinkFactory:
    """Return the sink factory for `path_text`: a file, a directory, or `-` for standard output.

    `partition_columns`, `roll_seconds` or a trailing slash imply a directory, by default of Parquet files.
    With `keeps_existing_rows`, a file is appended to instead of replaced.
    """
    path_text = resolve_file_uri(path_text)
    if not path_text or "://" in path_text or "\0" in path_text:
        raise OutputError(f"Cannot write to {path_text!r}: only local paths are supported.")
    if path_text == "-":
        return SinkFactory(
            STANDARD_OUTPUT, functools.partial(_open_stream_sink, None, _choose_format(format_name, None))
        )
    path = Path(os.path.expanduser(path_text))  # noqa: PTH111 (Path.expanduser fails on a file named ~x)
    if partition_columns or roll_seconds or path_text.endswith(("/", os.sep)) or path.is_dir():
        file_format = _choose_format(format_name, path) if format_name else ParquetFormat()
        example_directories = [f"{column}=0" for column in partition_columns]
        example_name = "/".join([*example_directories, f"part-0.{get_part_extension(file_format)}"])
        open_sink = functools.partial(
            PartitionedFileSink, path, file_format, partition_columns, roll_seconds or _DEFAULT_ROLL_SECONDS
        )
        return SinkFactory(path_text, open_sink, path, example_file=example_name)
    file_format = _choose_format(format_name, path)
    if is_stream(path):
        return SinkFactory(path_text, functools.partial(_open_stream_sink, path, file_format))
    return SinkFactory(
        path_text, functools.partial(_open_file_sink, path, file_format, keeps_existing_rows), path
    )


def _open_stream_sink(
    path: Path | None, file_format: WritableFormat, context: SinkContext, state: SinkState | None
) -> Sink:
    """Return a sink that writes one byte stream to `path`, or to standard output if None.

    It cannot resume, so `state` is ignored.
    """
    return ByteStreamSink(path, file_format, context.schema, is_unbounded=context.is_continuous)


def _open_file_sink(
    path: Path,
    file_format: WritableFormat,
    keeps_existing_rows: bool,
    context: SinkContext,
    state: SinkState | None,
) -> Sink:
    """Return the sink for the regular file `path`: an appending one, or one that replaces it atomically.

    `state` is the sink's checkpoint state, or None in a first run. Raise `OutputError` if
    `keeps_existing_rows` would require appending to a non-appendable format.
    """
    if file_format.is_appendable and (
        keeps_existing_rows or context.is_continuous or context.checkpoint_directory
    ):
        return AppendingFileSink(path, file_format, context, state, keeps_existing_rows=keeps_existing_rows)
    if keeps_existing_rows and not state and path.exists():
        raise OutputError(
            f"{path} exists, and a {file_format.name.capitalize()} file cannot be added to."
            " Name a directory instead."
        )
    if context.checkpoint_directory:
        return WholeFileSink(path, file_format, context, state)
    return _open_stream_sink(path, file_format, context, state)


def _choose_format(format_name: str | None, path: Path | None) -> WritableFormat:
    """Return the format `format_name`, or else the default for `path`, where None is standard output.

    The default is by extension, or else CSV for a stream and an aligned table for a terminal. Raise
    `OutputError` for an unknown format, or for a binary one on a terminal.
    """
    if format_name is not None:
        named_format = find_format(format_name)
        if not isinstance(named_format, WritableFormat):
            names = [candidate.name for candidate in iter_formats() if isinstance(candidate, WritableFormat)]
            raise OutputError(f"There is no output format {format_name}.{suggest_name(format_name, names)}")
        if named_format.is_binary and path is None and sys.stdout.isatty():
            raise OutputError(
                f"{named_format.name.capitalize()} is binary, so it cannot be written to a terminal."
                " Name an output file, or redirect the output."
            )
        return named_format
    if path is None:
        return AlignedTableFormat() if sys.stdout.isatty() else CsvFormat()
    path_format = get_format_for_path(path)
    if isinstance(path_format, WritableFormat):
        return path_format
    if is_stream(path):
        return CsvFormat()
    raise OutputError(
        f"Cannot tell the format of {path}. End its name in .csv, .jsonl or .parquet, or give a format."
    )
