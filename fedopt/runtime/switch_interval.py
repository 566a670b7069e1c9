"""Lowers the interpreter's thread switch interval while live runs need it.

Next to a busy Python thread, each call into a kernel or DuckDB waits one switch interval to regain the GIL.
The interval belongs to the process, so overlapping runs share one registry of their requests.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator

_INTERVALS_PER_LATENCY = 100
_MIN_INTERVAL_SECONDS = 1e-4

_lock = threading.Lock()
_intervals: list[float] = []
"""Empty if no run needs a lower interval. Otherwise the application's interval, and then the requests."""


@contextlib.contextmanager
def limit_switch_interval(latency: float) -> Iterator[None]:
    """Cap `sys.getswitchinterval()` at 1% of `latency` seconds for the duration of the block.

    The cap is at least `_MIN_INTERVAL_SECONDS`.
    """
    interval = max(latency / _INTERVALS_PER_LATENCY, _MIN_INTERVAL_SECONDS)
    with _lock:
        if not _intervals:
            _intervals.append(sys.getswitchinterval())
        _intervals.append(interval)
        sys.setswitchinterval(min(_intervals))
    try:
        yield
    finally:
        with _lock:
            del _intervals[_intervals.index(interval, 1)]
            sys.setswitchinterval(min(_intervals))
            if len(_intervals) == 1:
                _intervals.clear()
