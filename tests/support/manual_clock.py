"""A clock that moves only when a test advances it."""


class ManualClock:
    """Implements `fedopt.common.clock.Clock`. `sleep` advances the time and returns at once."""

    def __init__(self, monotonic_time: float = 1_000.0, wall_time: float = 1_700_000_000.0) -> None:
        self._monotonic_time = monotonic_time
        self._wall_time = wall_time

    def get_monotonic_time(self) -> float:
        return self._monotonic_time

    def get_wall_time(self) -> float:
        return self._wall_time

    def sleep(self, seconds: float, /) -> None:
        self.advance(seconds)

    def advance(self, seconds: float) -> None:
        if seconds < 0:
            raise ValueError(f"seconds must not be negative, but is {seconds}.")
        self._monotonic_time += seconds
        self._wall_time += seconds
