"""The current status of a run: its statistics with recent rates, for terminals and for monitoring."""

import threading
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from fedopt.common.clock import SYSTEM_CLOCK, Clock
from fedopt.plan.time_domain import SECOND
from fedopt.runtime.metrics.stats import InputStats, Stats

_RATE_WINDOW_SECONDS = 2
_IDLE_PARTITION_SECONDS = 3
_MIN_ELAPSED_SECONDS = 1e-9


@dataclass(frozen=True)
class InputStatus:
    rows: int
    rate: float
    """The recent rows per second."""
    backlog: int
    """The approximate number of rows that wait to be read."""
    watermark_lag: float | None
    """The seconds by which the watermark trails the wall clock."""
    late_rows: int
    rejected_rows: int
    silent_partitions: tuple[int, ...]
    """The idle partitions: they have had no row for three seconds, and the watermark waits for them."""


@dataclass(frozen=True)
class OperatorStatus:
    rows: int
    state_bytes: int
    utilization: float
    """The recent CPU seconds per second."""


@dataclass(frozen=True)
class Status:
    inputs: Mapping[str, InputStatus]
    operators: Mapping[str, OperatorStatus]
    output_rows: int
    checkpoint_age: float | None
    """The seconds of work that a crash would undo."""


class _CounterSample(NamedTuple):
    """The counters from which rates are derived, at one monotonic time."""

    time: float
    rows_by_input: dict[str, int]
    seconds_by_operator: dict[str, float]


class StatusTracker:
    """Derives a `Status` from cumulative statistics. It is thread-safe.

    A rate covers the time since the latest call that is at least two seconds old, or since construction.
    """

    def __init__(self, clock: Clock = SYSTEM_CLOCK) -> None:
        self._clock = clock
        self._samples = deque([_CounterSample(clock.get_monotonic_time(), {}, {})])
        self._lock = threading.Lock()

    def get_status(self, stats: Stats) -> Status:
        """Return the current status for `stats`, and store its counters as a baseline for later rates."""
        inputs = dict(stats.inputs)  # The run may add to these meanwhile.
        operators = dict(stats.operators)
        sample = _CounterSample(
            self._clock.get_monotonic_time(),
            {name: input_stats.rows for name, input_stats in inputs.items()},
            {name: operator_stats.seconds for name, operator_stats in operators.items()},
        )
        baseline = self._record_sample(sample)
        elapsed_seconds = max(sample.time - baseline.time, _MIN_ELAPSED_SECONDS)

        input_statuses = {}
        for name, input_stats in inputs.items():
            rate = (sample.rows_by_input[name] - baseline.rows_by_input.get(name, 0)) / elapsed_seconds
            input_statuses[name] = self._build_input_status(input_stats, rate, sample.time)
        operator_statuses = {}
        for name, operator_stats in operators.items():
            cpu_seconds = sample.seconds_by_operator[name] - baseline.seconds_by_operator.get(name, 0)
            operator_statuses[name] = OperatorStatus(
                operator_stats.rows, operator_stats.current_state_bytes, cpu_seconds / elapsed_seconds
            )
        checkpointed_at = stats.checkpointed_at
        checkpoint_age = None if checkpointed_at is None else max(sample.time - checkpointed_at, 0)
        return Status(input_statuses, operator_statuses, stats.output_rows, checkpoint_age)

    def _record_sample(self, sample: _CounterSample) -> _CounterSample:
        """Store `sample`, and return the baseline for its rates, discarding older samples.

        The baseline is the latest sample that is at least `_RATE_WINDOW_SECONDS` older, or else the oldest.
        """
        with self._lock:
            self._samples.append(sample)
            while sample.time - self._samples[1].time >= _RATE_WINDOW_SECONDS:
                self._samples.popleft()
            return self._samples[0]

    def _build_input_status(self, stats: InputStats, rate: float, now: float) -> InputStatus:
        """Return the status of an input with its watermark lag, and its idle partitions at `now`.

        `rate` is in rows per second. If the input's row count is known, the backlog is its unread rows.
        """
        watermark_lag = None
        if stats.watermark is not None:
            watermark_lag = self._clock.get_wall_time() - stats.watermark / SECOND
        idle_partitions = tuple(
            partition
            for partition, last_row_at in enumerate(stats.last_row_at)
            if now - last_row_at >= _IDLE_PARTITION_SECONDS
        )
        backlog = stats.backlog if stats.total_rows is None else max(stats.total_rows - stats.rows, 0)
        return InputStatus(
            stats.rows, rate, backlog, watermark_lag, stats.late_rows, stats.rejected_rows, idle_partitions
        )
