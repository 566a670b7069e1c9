"""A temporary increase of Python's recursion limit, for binding and planning deeply nested queries.

The limit belongs to the process, so it is restored only when the last of all overlapping scopes exits.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator


class _RecursionLimitScopes:
    """Counts the open scopes of all threads, and remembers the limit to restore."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open_count = 0
        self._original_limit = 0
        self._raised_limit: int | None = None

    def enter(self) -> None:
        """Open one scope. An increased recursion limit stays until every scope has exited."""
        with self._lock:
            self._open_count += 1

    def increase_limit(self, frame_count: int) -> None:
        """Raise the recursion limit to `frame_count` if it is lower. A scope must be open."""
        with self._lock:
            assert self._open_count, "increase_recursion_limit() requires restore_recursion_limit()."
            current_limit = sys.getrecursionlimit()
            if frame_count <= current_limit:
                return
            if current_limit != self._raised_limit:
                self._original_limit = current_limit
            self._raised_limit = frame_count
            sys.setrecursionlimit(frame_count)

    def exit(self) -> None:
        """Close one scope. Closing the last one restores the original recursion limit."""
        with self._lock:
            self._open_count -= 1
            if self._open_count:
                return
            # A limit that the application has set in the meantime stays.
            if sys.getrecursionlimit() == self._raised_limit:
                sys.setrecursionlimit(self._original_limit)
            self._raised_limit = None


_SCOPES = _RecursionLimitScopes()


@contextlib.contextmanager
def restore_recursion_limit() -> Iterator[None]:
    """Open a scope on whose exit the changes of `increase_recursion_limit` are undone.

    Scopes may nest, and may overlap across threads. Only the last one to exit restores the limit.
    """
    _SCOPES.enter()
    try:
        yield
    finally:
        _SCOPES.exit()


def increase_recursion_limit(frame_count: int) -> None:
    """Allow at least `frame_count` stack frames until every `restore_recursion_limit` scope has exited."""
    _SCOPES.increase_limit(frame_count)
