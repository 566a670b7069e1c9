"""Lists the files of a tailed pattern together with their rotated generations."""

# Paths are strings, because `Path` is several times slower and this runs for each file at each scan.
# ruff: noqa: PTH110, PTH111, PTH112, PTH116, PTH118
import glob
import itertools
import os
import re
import time
from collections.abc import Collection, Iterable
from pathlib import Path
from stat import S_ISREG
from typing import NamedTuple

from fedopt.connectors.file.directories import is_glob
from fedopt.connectors.file.listing import list_files
from fedopt.connectors.file.tailing.content import get_compression_suffix
from fedopt.connectors.file.tailing.names import (
    LogName,
    list_interpretations,
    parse_log_name,
    remove_compression_suffix,
)
from fedopt.connectors.file.tailing.position import FileOffset, FileSignature

_FINE_TIMESTAMP_RESOLUTION_NS = 20_000_000
_COARSE_TIMESTAMP_RESOLUTION_NS = 2_000_000_000


class FileEntry(NamedTuple):
    """A file as it was listed."""

    path: str
    signature: FileSignature
    name: LogName
    is_matched: bool
    """Whether the pattern names this file, and not only the log that it was rotated from."""

    def get_sort_key(self) -> tuple[int, int, str]:
        """Return a key that sorts the generations of one log oldest first."""
        return self.name.get_sort_key(self.signature.modified_ns)


def is_single_file(pattern: str) -> bool:
    """Return whether `pattern` names one file, and not a directory or a glob."""
    path = os.path.expanduser(pattern)
    return not os.path.isdir(path) and (os.path.exists(path) or not is_glob(pattern))


def read_signature(path: str) -> FileSignature | None:
    """Return the signature of `path`, or None unless it is a regular file."""
    try:
        stat = os.stat(path)
    except FileNotFoundError, NotADirectoryError:
        return None
    return FileSignature.from_stat(stat) if S_ISREG(stat.st_mode) else None


def _read_directory_time(directory: str) -> int | None:
    """Return the modification time of `directory` in nanoseconds, or None if it does not exist."""
    try:
        return os.stat(directory or ".").st_mtime_ns
    except FileNotFoundError, NotADirectoryError:
        return None


def _scan_directory(directory: str) -> dict[str, os.DirEntry[str]]:
    """Return the entries of `directory` by path, or {} if it is missing or unreadable."""
    prefix = os.path.join(directory, "")
    try:
        with os.scandir(directory or ".") as entries:
            return {prefix + entry.name: entry for entry in entries}
    except FileNotFoundError, NotADirectoryError, PermissionError:
        return {}


class FileListing:
    """The state of the file system at one scan. Rotation may make it inconsistent: see `is_current`."""

    def __init__(self, pattern: str, offsets: Collection[FileOffset], *, is_single: bool) -> None:
        """List `pattern`. `offsets` are those of the tracked files, which may no longer match it."""
        self._started_ns = time.time_ns()
        self._directory_times: dict[str, int | None] = {}
        self._sibling_paths: dict[str, None] = {}
        path = Path(os.path.expanduser(pattern))
        if is_single:
            # A link such as a container's log is rotated in the directory of its target.
            matched_paths = [os.path.realpath(path) if path.is_symlink() else str(path)]
            self._single_path: str | None = matched_paths[0]
            root_directories = []
        else:
            matched_paths = list(map(str, list_files(pattern)))
            self._single_path = None
            root_parts = itertools.takewhile(lambda part: not is_glob(part), path.parts)
            root = str(path if path.is_dir() else Path(*root_parts))
            root_directories = ["" if root == "." else root]
        tracked_paths = [offset.path for offset in offsets]
        directories = map(os.path.dirname, (*matched_paths, *tracked_paths))
        for directory in dict.fromkeys([*root_directories, *directories]):
            self._add_directory(directory, watches_subdirectories=not is_single)

        matched_set = set(matched_paths)
        self._base_paths = matched_set | {
            offset.base_path for offset in offsets if offset.is_log or offset.base_path == offset.path
        }
        self._infix_base_paths = self._find_infix_base_paths(matched_set, offsets)
        matches_pattern = re.compile(glob.translate(str(path), recursive=True)).match
        self.entries: dict[str, FileEntry] = {}
        """By path: the matched files in the order of their names, then the others."""
        for matched_path in matched_paths:
            self._add_entry(matched_path, is_matched=True)
        self.is_directory = path.is_dir()
        for sibling_path in self._sibling_paths.keys() - matched_set:
            name = self.parse_name(sibling_path)
            is_generation = name.base_path in self._base_paths or matches_pattern(name.base_path)
            if name.base_path != sibling_path and is_generation:
                self._add_entry(sibling_path, is_matched=self.is_directory and bool(name.rotation_suffix))
        # A compressor deletes its input last, so its output is incomplete while both exist.
        for entry_path in list(filter(get_compression_suffix, self.entries)):
            if remove_compression_suffix(entry_path) in self.entries:
                del self.entries[entry_path]

    def _add_directory(self, directory: str, *, watches_subdirectories: bool) -> None:
        """Record the modification time of `directory`, and add its non-directories to `_sibling_paths`.

        With `watches_subdirectories`, also record the times of its direct subdirectories.
        """
        self._directory_times[directory] = _read_directory_time(directory)
        for path, entry in _scan_directory(directory).items():
            if not entry.is_dir(follow_symlinks=False):
                self._sibling_paths[path] = None
            elif watches_subdirectories and path not in self._directory_times:
                self._directory_times[path] = _read_directory_time(path)

    def _find_infix_base_paths(self, matched_paths: set[str], offsets: Iterable[FileOffset]) -> set[str]:
        """Return the paths of the logs that are rotated with an infix, as `data.csv` to `data.1.csv`.

        This needs evidence: the tracked `offsets` show that the log rotates, or the infixed file is
        compressed, a `.log`, or outside `matched_paths`, which the tailed pattern names.
        """
        base_paths = {offset.base_path for offset in offsets if offset.is_log}
        for path in self._sibling_paths:
            for name in list_interpretations(path):
                if not name.is_infix or name.base_path not in self._base_paths:
                    continue
                if path not in matched_paths or path.endswith(".log") or get_compression_suffix(path):
                    base_paths.add(name.base_path)
        return base_paths

    def _add_entry(self, path: str, *, is_matched: bool) -> None:
        """Add `path` to `entries` with its current signature, unless it is no longer a regular file.

        `is_matched` is whether the tailed pattern names `path`, and not only the log it was rotated from.
        """
        if signature := read_signature(path):
            self.entries[path] = FileEntry(path, signature, self.parse_name(path), is_matched)

    def parse_name(self, path: str) -> LogName:
        """Split `path` into its active log's path and its rotation suffix, given the listed logs."""
        if path == self._single_path:
            return LogName(path)
        return parse_log_name(path, self._base_paths, self._infix_base_paths)

    def get_tracked_name(self, offset: FileOffset) -> LogName:
        """Return the log name of `offset.path`, or of its log if it was renamed to an unrelated name."""
        name = self.parse_name(offset.path)
        if name.rotation_suffix or offset.base_path == offset.path:
            return name
        return LogName(offset.base_path)

    def list_unrelated_entries(self) -> list[FileEntry]:
        """Return the regular files in the listed directories that are not in `entries`.

        A tracked file may have been renamed to one.
        """
        entries = []
        for path in self._sibling_paths.keys() - self.entries.keys():
            try:
                signature = read_signature(path)
            except OSError:  # An unrelated link may be a loop or have an inaccessible target.
                continue
            if signature:
                entries.append(FileEntry(path, signature, LogName(path), is_matched=False))
        return entries

    def is_current(self, base_paths: Collection[str]) -> bool:
        """Return whether no generation of the logs `base_paths` was created or renamed since the scan."""
        current_paths: set[str] = set()
        for directory in set(map(os.path.dirname, base_paths)):
            current_paths.update(_scan_directory(directory))
        changed_paths = current_paths - self._sibling_paths.keys() - self._directory_times.keys()
        if any(self.parse_name(path).base_path in base_paths for path in changed_paths):
            return False
        rotated_base_paths = set()
        for path in current_paths:
            name = self.parse_name(path)
            if name.base_path in base_paths and name.base_path != path:
                rotated_base_paths.add(name.base_path)
                is_listed = path in self.entries or remove_compression_suffix(path) in self.entries
                if not is_listed and name.base_path in self._base_paths and read_signature(path):
                    return False
        for entry in self.entries.values():
            if entry.name.base_path in rotated_base_paths:
                signature = read_signature(entry.path)
                if not signature or signature.inode != entry.signature.inode:
                    return False
        return True

    def has_directory_changed(self) -> bool:
        """Return whether a file may have been created, renamed or deleted since the scan."""
        for directory, modified_ns in self._directory_times.items():
            if _read_directory_time(directory) != modified_ns:
                return True
        return False

    def is_racy(self) -> bool:
        """Return whether a directory changed so close to the scan that a later change may share its time."""
        for modified_ns in filter(None, self._directory_times.values()):
            is_coarse = modified_ns % 1_000_000_000 == 0
            resolution_ns = _COARSE_TIMESTAMP_RESOLUTION_NS if is_coarse else _FINE_TIMESTAMP_RESOLUTION_NS
            if self._started_ns - resolution_ns < modified_ns < time.time_ns() + resolution_ns:
                return True
        return False
