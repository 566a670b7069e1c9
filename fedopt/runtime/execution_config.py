"""The options that control how a job graph is executed."""

from dataclasses import dataclass

from fedopt.common.clock import SYSTEM_CLOCK, Clock
from fedopt.connectors import Source
from fedopt.execution.batch_config import BatchConfig
from fedopt.optimizer.planner import can_be_late
from fedopt.plan.nodes import Scan


@dataclass(frozen=True)
class ExecutionConfig:
    batch_config: BatchConfig
    as_live: bool = False
    """Whether bounded input gets the watermarks and late rows that it would have if it were unbounded."""
    keep_open: bool = False
    """Whether the end of an input leaves its windows open, so that a later run can continue the stream."""
    allows_new_queries: bool = False
    """Whether queries may be added later. Unbounded inputs are then read with all their columns."""
    is_profiling: bool = False
    """Whether operators run one at a time, so that all CPU time can be attributed to them."""
    time_limit_seconds: float | None = None
    """The time after which every input ends."""
    adapt: bool | None = None
    """Which queries are re-optimized: by default those on unbounded input; if True, rate-limited ones too."""
    clock: Clock = SYSTEM_CLOCK

    def can_be_late(self, scan: Scan, source: Source) -> bool:
        """Return whether rows of `scan` can arrive behind its watermark."""
        return can_be_late(scan, source, as_live=self.as_live)
