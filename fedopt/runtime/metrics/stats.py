"""The cumulative statistics of a run. Other threads may read them while it continues."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Self

from fedopt.plan.time_domain import MIN_WATERMARK
from fedopt.scheduling.latency_histogram import Histogram, LatencyStats


@dataclass
class _CopyableStats:
    def copy_from(self, other: Self) -> None:
        """Overwrite every field with that of `other`, such as a copy received from a worker."""
        for stats_field in fields(self):
            setattr(self, stats_field.name, getattr(other, stats_field.name))


@dataclass
class InputStats(_CopyableStats):
    """The statistics of one input."""

    rows: int = 0
    """The number of rows read."""
    total_rows: int | None = None
    """The row count of the whole input, if that is known."""
    late_rows: int = 0
    bad_rows: int = 0
    rejected_rows: int = 0
    """The number of rows written to the rejects file: the late ones and the bad ones."""
    required_delay: int = 0
    """The watermark delay with which no row would have been late, in microseconds."""
    rate: float | None = None
    """In a paced replay: the rows per second that were achieved."""
    lag: float = 0
    """In a paced replay: how many seconds behind schedule the slowest operator finished its latest row."""
    greatest_lag: float = 0
    """In a paced replay: the maximum of `lag`."""
    backlog: int = 0
    """The approximate number of rows of an unbounded input that wait to be read."""
    watermark: int | None = None
    """In microseconds since the Unix epoch, before it is rounded to the end of a window."""
    last_row_at: Sequence[float] = ()
    """By partition, the monotonic time of its latest row. Infinite if the watermark does not wait for it."""

    @classmethod
    def merge(cls, scans: Sequence[InputStats], running_scans: Sequence[InputStats]) -> InputStats:
        """Return the statistics of an input that all `scans` have read, and that `running_scans` still read.

        The scans see the same rows, so a counter is their maximum. The watermark is that of the slowest
        running scan with event time. Scans that have ended supply it only if none is running.
        """
        merged = replace(
            max(scans, key=lambda scan: scan.rows),
            late_rows=max(scan.late_rows for scan in scans),
            bad_rows=max(scan.bad_rows for scan in scans),
            rejected_rows=max(scan.rejected_rows for scan in scans),
            required_delay=max(scan.required_delay for scan in scans),
        )
        current_scans = running_scans or scans
        watermarks = (scan.watermark for scan in current_scans if scan.watermark is not None)
        merged.watermark = min(watermarks, default=None)
        merged.last_row_at = max((scan.last_row_at for scan in current_scans), key=len)
        merged.backlog = max(scan.backlog for scan in current_scans)
        return merged

    def add_rows(self, row_count: int) -> None:
        """Add `row_count` to the number of rows read."""
        self.rows += row_count

    def add_late_rows(self, row_count: int, required_delay: int) -> None:
        """Count `row_count` late rows, which a watermark delay of `required_delay` would have admitted."""
        self.late_rows += row_count
        self.required_delay = max(self.required_delay, required_delay)

    def add_rejected_rows(self, *, bad_count: int, late_count: int = 0) -> None:
        """Count the rows that were written to the rejects file. `add_late_rows` counts the late ones too."""
        self.bad_rows += bad_count
        self.rejected_rows += bad_count + late_count

    def set_total_rows(self, row_count: int | None) -> None:
        """Set the row count of the whole input, or None if that is unknown."""
        self.total_rows = row_count

    def set_backlog(self, row_count: int) -> None:
        """Set the approximate number of rows of an unbounded input that wait to be read."""
        self.backlog = row_count

    def set_last_row_times(self, times: Sequence[float]) -> None:
        """Set the monotonic time of each partition's latest row, infinite if the watermark ignores it."""
        self.last_row_at = times

    def advance_watermark(self, watermark: int) -> None:
        """Raise the recorded watermark to at least `watermark`."""
        self.watermark = max(watermark, MIN_WATERMARK if self.watermark is None else self.watermark)

    def record_lag(self, lag: float, max_lag: float, target_rate: float) -> None:
        """Set `lag`, `greatest_lag` and the achieved `rate` of a replay at `target_rate` rows per second.

        `lag` and `max_lag` are in seconds. The rate is `rows / (rows / target_rate + lag)`, or None without
        rows.
        """
        self.lag = lag
        self.greatest_lag = max_lag
        self.rate = self.rows / (self.rows / target_rate + lag) if self.rows else None


@dataclass
class OperatorStats(_CopyableStats):
    """The statistics of one operator.

    The scheduler adds to `rows`, `seconds` and `busy_seconds` directly, to save three calls for each step.
    """

    rows: int = 0
    """The number of output rows."""
    seconds: float = 0
    """The CPU time. Only `explain(analyze=True)` includes DuckDB's other threads and prefetching threads."""
    busy_seconds: float = 0
    """The wall-clock time for which it has occupied a worker thread."""
    state_bytes: int = 0
    """The largest measured size of its state."""
    current_state_bytes: int = 0
    """The latest measured size of its state."""
    routes: dict[tuple[str, ...], int] = field(default_factory=dict)
    """For an eddy: the row count of each route, which is an input's name and then those of steps."""

    def add_rows(self, row_count: int) -> None:
        """Add `row_count` to the number of rows that the operator has emitted."""
        self.rows += row_count

    def add_cpu_seconds(self, seconds: float) -> None:
        self.seconds += seconds

    def record_state_bytes(self, state_bytes: int) -> None:
        """Set the current state size to `state_bytes`, and update the peak size."""
        self.current_state_bytes = state_bytes
        self.state_bytes = max(self.state_bytes, state_bytes)


@dataclass
class Stats(LatencyStats):
    """The statistics of one query. Queries that share an input or operator share its statistics object."""

    inputs: dict[str, InputStats] = field(default_factory=dict)
    operators: dict[str, OperatorStats] = field(default_factory=dict)
    output_rows: int = 0
    seconds: float = 0
    """The wall-clock duration, once the run has ended."""
    refreshes: int = 0
    """The number of times that reloaded tables have replaced the previous ones."""
    checkpoints: int = 0
    checkpointed_at: float | None = None
    """The latest monotonic time at which the checkpoint was known to cover all rows read."""
    switches: int = 0
    """The number of migrations to another plan."""
    scheduling_seconds: float = 0
    """For a `Runtime`: the CPU time spent choosing tasks and routing their messages."""

    _start_time: float = field(default_factory=time.perf_counter, repr=False)

    @classmethod
    def merge(cls, query_stats: Sequence[Stats], scheduling_seconds: float = 0) -> Stats:
        """Return the totals of `query_stats`, in which a shared input or operator counts once.

        `scheduling_seconds` is the scheduler's CPU time, which belongs to no single query.
        """
        scans: dict[str, list[InputStats]] = defaultdict(list)
        running_scans: dict[str, list[InputStats]] = defaultdict(list)
        operators: dict[str, OperatorStats] = {}
        for stats in query_stats:
            for name, input_stats in stats.inputs.items():
                scans[name].append(input_stats)
                if not stats.seconds:
                    running_scans[name].append(input_stats)
            operators |= stats.operators
        return cls(
            inputs={name: InputStats.merge(scans[name], running_scans[name]) for name in scans},
            operators=operators,
            output_rows=sum(stats.output_rows for stats in query_stats),
            seconds=max((stats.seconds for stats in query_stats), default=0),
            checkpoints=max((stats.checkpoints for stats in query_stats), default=0),
            checkpointed_at=max((stats.checkpointed_at or 0 for stats in query_stats), default=0) or None,
            switches=max((stats.switches for stats in query_stats), default=0),
            refreshes=max((stats.refreshes for stats in query_stats), default=0),
            scheduling_seconds=scheduling_seconds,
            response=Histogram.merge(stats.response for stats in query_stats),
            slowdown=Histogram.merge(stats.slowdown for stats in query_stats),
        )

    def set_plan_stats(
        self, inputs: Mapping[str, InputStats], operators: Mapping[str, OperatorStats]
    ) -> None:
        """Replace the statistics of the inputs and operators that feed the query."""
        self.inputs = dict(inputs)
        self.operators = dict(operators)

    def add_output_rows(self, row_count: int) -> None:
        self.output_rows += row_count

    def record_plan_switch(self) -> None:
        """Count one migration of the running query to a re-optimized plan."""
        self.switches += 1

    def record_table_refresh(self) -> None:
        """Count one switch of the query to reloaded tables."""
        self.refreshes += 1

    def record_checkpoint(self, started_at: float, *, is_written: bool) -> None:
        """Record that the stored checkpoint covers the rows read before the monotonic time `started_at`.

        `checkpoints` is incremented only if a new one `is_written`.
        """
        self.checkpointed_at = started_at
        if is_written:
            self.checkpoints += 1

    def start_timer(self) -> None:
        """Start the wall-clock measurement that `stop_timer` stores in `seconds`."""
        self._start_time = time.perf_counter()

    def stop_timer(self) -> None:
        """Set `seconds` to the time since `start_timer`, or since this object was created."""
        self.seconds = time.perf_counter() - self._start_time

    @property
    def input_rows(self) -> int:
        """The number of rows read, over all inputs."""
        return sum(stats.rows for stats in self.inputs.values())

    @property
    def late_rows(self) -> int:
        """The number of rows that arrived behind the watermark, over all inputs."""
        return sum(stats.late_rows for stats in self.inputs.values())

    @property
    def rejected_rows(self) -> int:
        """The number of bad or late rows written to rejects files, over all inputs."""
        return sum(stats.rejected_rows for stats in self.inputs.values())
