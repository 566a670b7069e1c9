"""Decides whether a file is complete, so that a last line without a line break is a whole line."""

import contextlib
import json
import os
import stat
import time
from pathlib import Path

from fedopt.connectors.file.tailing.monitor import FileMonitor
from fedopt.connectors.file.tailing.tracked_file import (
    SETTLE_SECONDS,
    STALL_TIMEOUT_SECONDS,
    TrackedFile,
    get_age_seconds,
)

_WRITER_CACHE_SECONDS = 2


def is_json_object(line: bytes) -> bool:
    """Return whether `line` is a JSON object. No prefix of one is, so it is whole without a line break."""
    if not line.rstrip().endswith(b"}"):
        return False
    try:
        return isinstance(json.loads(line, parse_int=str), dict)
    except ValueError, RecursionError:
        return False


def _list_paths_open_for_writing() -> set[Path]:
    """Return the files open for writing, as far as Linux's `/proc` shows them to this user and host."""
    paths = set()
    for link in Path("/proc").glob("[0-9]*/fd/*", recurse_symlinks=False):
        with contextlib.suppress(OSError):
            if link.lstat().st_mode & stat.S_IWUSR:
                paths.add(link.readlink())
    return paths


class CompletionDetector:
    """Detects complete files. Elapsed time is no evidence, since a buffered writer can stall in mid-line."""

    def __init__(self, monitor: FileMonitor) -> None:
        self._monitor = monitor
        self._written_paths: set[Path] = set()
        self._listing_time = 0.0

    def is_complete(self, file: TrackedFile) -> bool:
        """Return whether `file`, which must be open, will receive no further bytes."""
        if get_age_seconds(file.signature) < SETTLE_SECONDS:
            return False
        if file.compression_suffix:
            return True
        return self._is_superseded(file) and not self._is_open_for_writing(file)

    def _is_superseded(self, file: TrackedFile) -> bool:
        """Return whether a newer file, a rename or a deletion shows that writing to `file` has ended."""
        monitor = self._monitor
        if monitor.is_single or file.offset.is_log:
            return file.find_nonempty_successor() is not None
        assert file.descriptor
        file_stat = os.fstat(file.descriptor.fileno())
        if file.offset.is_missing or file_stat.st_ctime_ns > file_stat.st_mtime_ns:
            return True  # It was renamed, deleted or given its source's time after the last write.
        if newest_file := monitor.newest_file:
            newest_key = (newest_file.signature.modified_ns, newest_file.rank)
            if newest_key > (file.signature.modified_ns, file.rank):
                return True
        return file.rank < monitor.last_rank and get_age_seconds(file.signature) >= STALL_TIMEOUT_SECONDS

    def _is_open_for_writing(self, file: TrackedFile) -> bool:
        """Return whether `/proc` shows `file` open for writing in any process. False without `/proc`.

        The listing of descriptors is cached for `_WRITER_CACHE_SECONDS`, or until `file` is modified.
        """
        assert file.descriptor
        try:
            path = Path(f"/proc/self/fd/{file.descriptor.fileno()}").readlink()
        except OSError:
            return False
        now = time.time()
        predates_write = self._listing_time < file.signature.modified_ns / 1e9 < now
        if predates_write or abs(now - self._listing_time) > _WRITER_CACHE_SECONDS:
            self._listing_time = now
            self._written_paths = _list_paths_open_for_writing()
        return path in self._written_paths
