"""Keeps the results of schema inference, so that reopening an unchanged input does not infer it again."""

import threading
from collections.abc import Callable, Hashable
from typing import Self, cast

_MAX_ENTRY_COUNT = 64


class InferenceCache:
    """A thread-safe cache of immutable results, which evicts the least recently used one."""

    def __init__(self) -> None:
        self._results: dict[Hashable, object] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        """Pickle as an empty cache, since the results describe the files of this machine."""
        return type(self), ()

    def get_or_compute[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the result for `key`, calling `compute` if there is none.

        `key` must cover everything that the result depends on, including the version of each file.
        """
        with self._lock:
            is_cached = key in self._results
            result = self._results.get(key)
        if not is_cached:
            result = compute()  # It may take a whole pass over the input, so the lock is not held.
        with self._lock:
            self._results.pop(key, None)
            self._results[key] = result
            if len(self._results) > _MAX_ENTRY_COUNT:
                del self._results[next(iter(self._results))]
        return cast(T, result)
