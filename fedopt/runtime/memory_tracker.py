"""Enforces `memory_limit` on the state of a run's operators."""

import math
import time
from collections.abc import Callable

from fedopt.errors import ExecutionError
from fedopt.runtime.metrics.stats import OperatorStats

# The interval between two measurements of an operator, as a multiple of the time that one takes.
_INTERVAL_FACTOR = 100
_PROFILING_INTERVAL_FACTOR = 10
_MAX_OPERATORS_AT_FULL_RATE = 8
"""With more operators, the intervals grow in proportion, so that the total overhead stays bounded."""


class MemoryLimitError(ExecutionError):
    """The state of all operators together exceeds `memory_limit`."""

    operator: str
    """The name of the operator with the largest state, which need not be the one that was running."""

    @classmethod
    def from_usage(cls, operator_name: str, state_bytes: int, limit_bytes: float) -> MemoryLimitError:
        """Return the error for an operator whose `state_bytes` take the run's total past `limit_bytes`."""
        error = cls(
            f"{operator_name} holds {state_bytes / 1e6:,.0f} MB, which takes the query past its memory limit"
            f" of {limit_bytes / 1e6:,.0f} MB. Raise memory_limit, or use fewer keys, shorter windows or"
            " input in event-time order."
        )
        error.operator = operator_name
        return error


class MemoryTracker:
    """Measures the state of each operator periodically, and checks the sum against `limit_bytes`."""

    def __init__(self, limit_bytes: int | None, *, is_profiling: bool) -> None:
        """If `is_profiling`, operators are measured ten times as often, to find their peak size."""
        self._limit_bytes = limit_bytes or math.inf
        self._interval_factor = _PROFILING_INTERVAL_FACTOR if is_profiling else _INTERVAL_FACTOR
        self._bytes_by_operator: dict[str, int] = {}
        self._next_measurement_times: dict[str, float] = {}

    def unregister(self, name: str) -> None:
        """Stop counting the state of the operator `name`."""
        self._bytes_by_operator.pop(name, None)
        self._next_measurement_times.pop(name, None)

    def measure_memory(self, name: str, get_memory_usage: Callable[[], int], stats: OperatorStats) -> float:
        """Measure the operator `name` into `stats`, unless that was done recently.

        Return the `time.monotonic` of its next measurement, or raise `MemoryLimitError`. Only the thread that
        is running the operator may call this.
        """
        start_time = time.monotonic()
        next_time = self._next_measurement_times.get(name, 0)
        if start_time < next_time:
            return next_time
        state_bytes = get_memory_usage()
        self._bytes_by_operator[name] = state_bytes
        stats.record_state_bytes(state_bytes)
        sharing_factor = max(len(self._next_measurement_times) - _MAX_OPERATORS_AT_FULL_RATE, 1)
        next_time = start_time + self._interval_factor * sharing_factor * (time.monotonic() - start_time)
        self._next_measurement_times[name] = next_time
        self._check_limit()
        return next_time

    def _check_limit(self) -> None:
        """Raise `MemoryLimitError` and unregister the largest operator if total state exceeds the limit."""
        bytes_by_operator = self._bytes_by_operator.copy()  # Other threads measure other operators.
        if sum(bytes_by_operator.values()) > self._limit_bytes:
            largest_name = max(bytes_by_operator, key=bytes_by_operator.__getitem__)
            self.unregister(largest_name)  # The error ends its queries, and must not end the others too.
            raise MemoryLimitError.from_usage(
                largest_name, bytes_by_operator[largest_name], self._limit_bytes
            )
