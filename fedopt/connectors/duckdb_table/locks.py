"""Opens a DuckDB file, and waits while another thread, connection or process has it open."""

import contextlib
import logging
import math
import re
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import duckdb

from fedopt.common.duckdb_connection import Connection

LOCK_TIMEOUT_SECONDS = 600
SAME_PROCESS_TIMEOUT_SECONDS = 10
"""This is shorter, because the waiting thread may be the one that would close the other connection."""
STOP_GRACE_SECONDS = 3
_RETRY_SECONDS = 0.02
_FIRST_WARNING_SECONDS = 2
_WARNING_INTERVAL_SECONDS = 60
_FILE_LOCK_ERROR = re.compile("set lock|already open|another process")

_thread_locks: dict[Path, threading.RLock] = {}
"""One process cannot have a file open both read-only and writable, so its threads open it one at a time."""


class DatabaseLockedError(Exception):
    """The file did not become available. The message says why the wait ended."""


@contextlib.contextmanager
def connect_when_unlocked(
    path: Path, *, is_writable: bool, has_timeout: bool, is_stopping: Callable[[], bool]
) -> Iterator[Connection]:
    """Connect to `path` for the block, retrying while it is locked.

    Raise `DatabaseLockedError` at the timeout if `has_timeout`, and soon after `is_stopping()` turns true.
    """
    thread_lock = _thread_locks.setdefault(path.resolve(), threading.RLock())
    start_time = time.monotonic()
    stop_deadline = math.inf
    next_warning_seconds = _FIRST_WARNING_SECONDS
    while True:
        with thread_lock:
            try:
                connection = _connect_file(path, is_writable)
            except duckdb.ConnectionException:
                holder = "another connection of this process"
                timeout = SAME_PROCESS_TIMEOUT_SECONDS
            except duckdb.IOException as error:
                if not _FILE_LOCK_ERROR.search(str(error)):
                    raise
                holder = "another process"
                timeout = LOCK_TIMEOUT_SECONDS
            else:
                with connection:
                    yield connection
                return
        now = time.monotonic()
        if is_stopping():
            stop_deadline = min(stop_deadline, now + STOP_GRACE_SECONDS)
        if now >= stop_deadline:
            raise DatabaseLockedError(f"the run was stopped while {holder} had the file open.")
        if has_timeout and now - start_time >= timeout:
            raise DatabaseLockedError(f"{holder} has had the file open for {timeout:g} seconds. Close it.")
        if now - start_time >= next_warning_seconds:
            next_warning_seconds += _WARNING_INTERVAL_SECONDS
            logging.getLogger("fedopt").warning(f"Waiting for {holder} to close {path}.")
        time.sleep(_RETRY_SECONDS)


def _connect_file(path: Path, is_writable: bool) -> Connection:
    """Connect to `path`, read-only unless `is_writable` or this process already has it open for writing."""
    if not is_writable:
        # If the application has the file open for writing, a reader must use that mode too.
        with contextlib.suppress(duckdb.ConnectionException):
            return duckdb.connect(path, read_only=True)
    return duckdb.connect(path)
