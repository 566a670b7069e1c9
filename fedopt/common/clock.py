"""The source of time for timers, rate limits and metrics, which tests can replace."""

import time
from typing import Protocol


class Clock(Protocol):
    def get_monotonic_time(self) -> float:
        """Return seconds since an arbitrary origin. The value never decreases."""

    def get_wall_time(self) -> float:
        """Return seconds since the Unix epoch."""

    def sleep(self, seconds: float, /) -> None:
        """Block the calling thread until the monotonic time has advanced by `seconds`."""


class SystemClock:
    """The operating system's clocks. Its methods are the C functions, so reading it adds no Python call."""

    def __init__(self) -> None:
        self.get_monotonic_time = time.monotonic
        self.get_wall_time = time.time
        self.sleep = time.sleep


SYSTEM_CLOCK: Clock = SystemClock()
