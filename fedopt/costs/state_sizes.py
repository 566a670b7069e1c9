"""The estimated sizes of a stage's rows, from which an operator estimates the size of its state."""

from collections.abc import Mapping
from dataclasses import dataclass

from fedopt.costs.rates import EdgeRates, StageRates
from fedopt.plan.event_time import StateScope
from fedopt.plan.nodes import BaseJoin
from fedopt.plan.physical.fragments import Fragment
from fedopt.plan.physical.stages import Edge
from fedopt.plan.time_domain import SECOND

HASH_ENTRY_BYTES = 32
"""What a hash table adds to each entry."""


@dataclass(frozen=True)
class InputSize:
    """The estimated size of the rows on one input edge."""

    row_bytes: float
    rows_per_event_second: float
    total_row_count: float
    """The rows of the whole table or stream."""
    window_row_count: float
    """The rows in one window."""

    def estimate_total_bytes(self, *, is_hashed: bool) -> float:
        """Return the bytes of all the rows, with a hash table over them if `is_hashed`."""
        overhead_bytes = HASH_ENTRY_BYTES if is_hashed else 0
        return self.total_row_count * (self.row_bytes + overhead_bytes)

    def estimate_buffer_bytes(self, rates: EdgeRates, span: int, retained_row_count: float = 0) -> float:
        """Return the bytes of a buffer that keeps each row for `span` microseconds of event time.

        The buffer also holds the rows that arrive between two watermarks at `rates`, and `retained_row_count`
        older rows. It never holds more than `total_row_count` rows.
        """
        row_count = (
            rates.row_rate / rates.watermark_rate
            + self.rows_per_event_second * span / SECOND
            + retained_row_count
        )
        return min(row_count, self.total_row_count) * self.row_bytes


@dataclass(frozen=True)
class StageSize:
    """The estimated size of one stage's result and inputs."""

    rates: StageRates
    row_bytes: float
    window_row_count: float
    """The result rows of one window, or all of them if the stage has no windows."""
    inputs: Mapping[Edge, InputSize]


def get_buffer_span(fragment: Fragment) -> int:
    """Return the microseconds of event time for which `fragment` buffers an input row.

    This is `upper - lower` for an interval join, and otherwise the largest window size on an edge, or 0.
    """
    node = fragment.root.node
    if isinstance(node, BaseJoin) and node.state_scope is StateScope.TIME_ORDERED:
        bounds = node.time_bounds
        if bounds and bounds.lower is not None:
            return bounds.upper - bounds.lower
    edges = (edge for stage in fragment.stages for edge in stage.edges)
    return max((edge.window.windows.size for edge in edges if edge.window), default=0)
