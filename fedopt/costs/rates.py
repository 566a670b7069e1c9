"""The estimated rates of rows, batches and watermarks, per second of wall-clock time."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from fedopt.costs.cost import WorkUnits
from fedopt.plan.expressions import Column
from fedopt.plan.physical.stages import Edge

_TEXT_OVERHEAD_BYTES = 40
"""Moving a text costs as much as moving this many more bytes."""
_TEXT_UNIT_BYTES = 10
_CACHED_KEY_COUNT = 100_000
"""With this many hot keys, half of all probes miss the CPU cache."""


@dataclass(frozen=True, slots=True)
class EdgeRates:
    """What passes along one edge per second of wall-clock time."""

    row_rate: float
    batch_rate: float
    watermark_rate: float
    event_time_speed: float
    """The microseconds by which event time advances."""


@dataclass(frozen=True, slots=True)
class StageRates:
    """The rates of one stage, with the other statistics on which its work depends."""

    inputs: dict[Edge, EdgeRates]
    """For each input from a stream. A row counts once, however many windows it lies in."""
    output: EdgeRates
    key_count: float
    """The size of the hash table that the stage probes, if any."""
    match_rate: float
    """The pairs per second that a join's keys let through, before its other conditions."""
    is_rate_limited: bool
    """Whether the input arrives at these rates, rather than as fast as the plan takes it."""
    revisited_row_rate: float = 0
    """For an incremental stage: the rows per second, old and new, of the groups that its input touches."""
    run_rate: float = 0
    """The runs per second, by which one-time work is multiplied. It is 0 for rate-limited input."""
    decode_work: WorkUnits = field(default_factory=dict)
    """For a scan: the work of decoding one row."""
    text_bytes: Callable[[Column], Sequence[float]] = lambda _: ()
    """Returns the mean length of each variable-width component of a column."""
    hot_key_count: float = 0
    """The number of equally frequent keys that would fill the cache as much. Skew and drift lower it."""
    new_key_rate: float = 0
    """The keys per second that are inserted into the hash table."""

    @property
    def input_row_rate(self) -> float:
        """The input rows per second, counting a row once for each of its windows."""
        return sum(map(self.get_expanded_rate, self.inputs))

    @property
    def parsed_bytes(self) -> float:
        """For a scan: the bytes of text that are parsed per row."""
        return sum(units for feature, units in self.decode_work.items() if feature.endswith(".byte"))

    @property
    def cache_miss_ratio(self) -> float:
        """The fraction of probes that miss the CPU cache: `n / (n + _CACHED_KEY_COUNT)` for `n` hot keys."""
        return self.hot_key_count / (self.hot_key_count + _CACHED_KEY_COUNT)

    def get_expanded_rate(self, edge: Edge) -> float:
        """Return the rows per second on `edge`, counting a row once per window. It is 0 for a table."""
        if edge not in self.inputs:
            return 0
        return self.inputs[edge].row_rate * (edge.window.windows.mean_windows_per_row if edge.window else 1)

    def count_text_units(self, columns: Iterable[Column]) -> float:
        """Return the cost of the variable-width data in one row of `columns`, in units of a 10-byte text.

        Each component counts as its mean length plus `_TEXT_OVERHEAD_BYTES`, divided by that sum for 10
        bytes.
        """
        return sum(
            (_TEXT_OVERHEAD_BYTES + length) / (_TEXT_OVERHEAD_BYTES + _TEXT_UNIT_BYTES)
            for column in columns
            for length in self.text_bytes(column)
        )
