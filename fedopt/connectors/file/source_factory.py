"""Chooses the format and the source for input paths: bounded files, tailed files, or a pipe.

Each source is imported when it is chosen, since a run usually needs only one of them.
"""

import glob
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from fedopt.connectors.dead_letter import validate_rejects_path
from fedopt.connectors.file.directories import is_glob
from fedopt.connectors.file.listing import list_files, list_required_files
from fedopt.connectors.file_system import LOCAL_FILE_SYSTEM, FileSet, resolve_file_uri
from fedopt.connectors.formats.base import FileFormat
from fedopt.connectors.formats.builtin import DetectedTextFormat
from fedopt.connectors.formats.registry import detect_file_format, get_format_for_path, get_format_option
from fedopt.connectors.formats.text.format import TextFormat
from fedopt.connectors.inference_cache import InferenceCache
from fedopt.connectors.input_errors import wrap_input_errors
from fedopt.connectors.options import ConnectorOptions
from fedopt.connectors.source import Source
from fedopt.errors import InputError


def open_paths(
    patterns: Sequence[str], declared: pa.Schema, options: ConnectorOptions, *, is_bound: bool
) -> Source:
    """Return the source for `patterns`: files, directories or globs, or `-` for standard input.

    If `is_bound`, they come from a binding, which replaces the declared path and is never tailed.
    """
    patterns = list(map(resolve_file_uri, patterns))
    label = patterns[0] if len(patterns) == 1 else f"{patterns[0]} and {len(patterns) - 1:,} more"
    is_tailed = bool(options.get_boolean("follow")) and not is_bound and label != "-"
    with wrap_input_errors(label):
        paths = _list_paths(patterns, may_be_empty=is_tailed and _may_receive_files(label))
        if options.source_options.rejects_path:
            validate_rejects_path(options.table, options.source_options.rejects_path, patterns, paths)
    example_paths = paths or ([Path(label)] if is_tailed else [])
    file_format = get_format_option(options, "format", FileFormat)
    # The declared format describes the declared path, so a bound file may be in another.
    if is_bound or not file_format:
        file_format = _detect_common_format(label, example_paths) or file_format
    with wrap_input_errors(label):
        if is_tailed and (not paths or paths[0].is_file() or not paths[0].exists()):
            return _open_tailed_files(label, example_paths[0], file_format, declared, options)
        file_format = file_format or DetectedTextFormat()
        if paths and (len(paths) > 1 or paths[0].is_file()):
            return _open_files(FileSet(label, paths), file_format, declared, options)
        return _open_pipe(paths[0] if paths else None, file_format, declared, options)


def _list_paths(patterns: Sequence[str], *, may_be_empty: bool) -> list[Path]:
    """Return the files of all `patterns`, or [] for `-`.

    Unless `may_be_empty`, a pattern without a file raises `InputError`.
    """
    paths: list[Path] = []
    if list(patterns) != ["-"]:
        for pattern in patterns:
            paths += list_files(pattern) if may_be_empty else list_required_files(pattern)
    return paths


def _may_receive_files(pattern: str) -> bool:
    """Return whether `pattern` is a glob, a directory, or a log that was rotated and not yet recreated."""
    path = Path(pattern).expanduser()
    if is_glob(pattern) or path.is_dir():
        return True
    return not path.exists() and any(path.parent.glob(glob.escape(path.name) + "[._-][0-9]*"))


def _detect_format(path: Path) -> FileFormat | None:
    """Return the format of `path` by its extension, or else by its magic bytes, or None if unknown."""
    named_format = get_format_for_path(path)
    if isinstance(named_format, FileFormat):
        return named_format
    if not path.is_file():  # Reading a pipe would consume its data.
        return None
    try:
        return detect_file_format(path, LOCAL_FILE_SYSTEM)
    except FileNotFoundError:  # A tailed file may have been rotated since it was listed.
        return None
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {os.strerror(error.errno) if error.errno else error}."
        ) from error


def _detect_common_format(label: str, paths: Sequence[Path]) -> FileFormat | None:
    """Return the format that extensions or magic bytes show for `paths`, or None if all are unknown.

    Raise `InputError`, which names the input `label`, if there are several.
    """
    examples: dict[FileFormat, Path] = {}
    for path in paths:
        file_format = _detect_format(path)
        if file_format:
            examples[file_format] = path
    if len(examples) > 1:
        first, second, *_ = examples.values()
        raise InputError(
            f"{label} mixes formats, as in {first} and {second}. Use a glob such as *{first.suffix}."
        )
    return next(iter(examples), None)


def _open_files(
    files: FileSet, file_format: FileFormat, declared: pa.Schema, options: ConnectorOptions
) -> Source:
    """Return a bounded source over `files`, with the columns of their partition directories."""
    directories = {path.parent for path in files.paths}
    if not any("=" in os.fspath(directory) for directory in directories):
        return file_format.open_files(_remove_marker_files(files, file_format), declared, options)
    from fedopt.connectors.file.partitions import PartitionColumns, PartitionedFileSource

    partitions = PartitionColumns(files.paths, declared, options.source_options)
    source = file_format.open_files(
        _remove_marker_files(files, file_format), partitions.declared_file_schema, options
    )
    return PartitionedFileSource(source, partitions) if partitions else source


def _remove_marker_files(files: FileSet, file_format: FileFormat) -> FileSet:
    """Return `files` without the empty ones that lack a data extension, such as `DONE`.

    Nothing is removed for a text format, in which an empty file is valid, or if no file would remain.
    """
    if isinstance(file_format, TextFormat):
        return files
    paths = [
        path for path in files.paths if get_format_for_path(path) or files.file_system.get_identity(path).size
    ]
    return files._replace(paths=paths or files.paths)


def _open_tailed_files(
    pattern: str,
    example_path: Path,
    file_format: FileFormat | None,
    declared: pa.Schema,
    options: ConnectorOptions,
) -> Source:
    """Return a source that tails `pattern`. `example_path` indicates whether the files are compressed.

    If `file_format` is None, the format is detected from each file.
    """
    from fedopt.connectors.file.tailing.source import open_tailing_source

    def open_file(path: Path, schema: pa.Schema) -> Source:
        path_format = file_format or _detect_format(path) or DetectedTextFormat()
        # Each file is opened once, so caching its inference would only evict other entries.
        file_options = replace(options, inference_cache=InferenceCache())
        return _open_files(FileSet(str(path), [path]), path_format, schema, file_options)

    return open_tailing_source(
        pattern, example_path, file_format or DetectedTextFormat(), declared, options, open_file
    )


def _open_pipe(
    path: Path | None, file_format: FileFormat, declared: pa.Schema, options: ConnectorOptions
) -> Source:
    """Return the source of the named pipe `path`, or of standard input if None.

    Raise `InputError` unless `file_format` is a text format.
    """
    if not isinstance(file_format, TextFormat):
        raise InputError(
            f"Table {options.table} reads a pipe, which must carry CSV or JSON Lines, not {file_format.name}."
        )
    from fedopt.connectors.file.pipe_source import PipeSource

    return PipeSource(path, file_format, declared, options)
