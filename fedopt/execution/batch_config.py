"""The execution options that operators see, and the batch sizes and watermark intervals derived from them."""

from dataclasses import dataclass, replace

from fedopt.common.duckdb_connection import get_default_memory_limit

DEFAULT_BATCH_ROWS = 65_536
LARGE_BATCH_ROWS = 262_144
MAX_BATCH_BYTES = 32 << 20
"""Batches of wide rows are split, and small batches are coalesced, to about this size."""
MIN_THREADED_BATCH_ROWS = 4_096
"""Smaller batches run on one thread, since more threads would only contend for the GIL."""
MIN_COMPACTION_SIZE = 16_384
"""Operators evict dead keys and rows only beyond this many: fewer are not worth a pass over the state."""
_BATCHES_PER_MEMORY_LIMIT = 64


def get_batch_row_count(row_bytes: float, max_rows: int, max_bytes: int = MAX_BATCH_BYTES) -> int:
    """Return how many rows of `row_bytes` fit in `max_bytes`, clamped to `[1, max_rows]`."""
    return max(min(max_rows, int(max_bytes / max(row_bytes, 1))), 1)


@dataclass(frozen=True, slots=True)
class BatchConfig:
    """How much work an execution does at a time, and with what resources."""

    batch_rows: int
    """The maximum row count of a source's batch, and the target for an operator's."""
    workers: int = 1
    latency: float = 0.1
    """The target for the seconds from an unbounded source's row to the results that it completes."""
    is_batch_mode: bool = True
    """Whether all inputs are bounded, so that throughput matters and latency does not."""
    memory_limit: int | None = None
    """In bytes. It applies to the state of all operators, and separately to DuckDB's working memory."""
    uses_mini_batches: bool = False
    """Whether the plan is incremental, so that each source batch starts a mini-batch."""
    has_wide_rows: bool = False
    """Whether `batch_rows` was lowered to bound the bytes of a batch."""

    def clear_default_memory_limit(self) -> BatchConfig:
        """Return a copy for another machine: a default `memory_limit` is unset, to be derived there."""
        return replace(self, memory_limit=None) if self.memory_limit == get_default_memory_limit() else self

    def with_default_memory_limit(self) -> BatchConfig:
        """Return a copy in which an unset `memory_limit` is this machine's default."""
        return replace(self, memory_limit=self.memory_limit or get_default_memory_limit())

    def limit_batch_bytes(self, row_bytes: float) -> BatchConfig:
        """Return a copy with `batch_rows` lowered so that rows of `row_bytes` fit in `MAX_BATCH_BYTES`.

        Batches of wide rows are also limited to a fraction of `memory_limit`. `has_wide_rows` is set to
        whether `batch_rows` was lowered.
        """
        max_bytes = MAX_BATCH_BYTES
        if self.memory_limit and row_bytes > MAX_BATCH_BYTES / DEFAULT_BATCH_ROWS:
            max_bytes = min(max_bytes, self.memory_limit // _BATCHES_PER_MEMORY_LIMIT)
        batch_rows = get_batch_row_count(row_bytes, self.batch_rows, max_bytes)
        return replace(self, batch_rows=batch_rows, has_wide_rows=batch_rows < self.batch_rows)

    @property
    def thread_count(self) -> int:
        """The number of threads that run operators: `workers`, or 1 if batches are too small to benefit."""
        return self.workers if self.batch_rows >= MIN_THREADED_BATCH_ROWS else 1

    @property
    def watermark_interval(self) -> float:
        """The seconds for which an unbounded source buffers rows. The rest of `latency` is for processing."""
        return self.latency / 2

    @property
    def source_watermark_rows(self) -> int:
        """The rows after which a bounded source emits a watermark. This bounds the input of one MIG call."""
        return self.batch_rows if self.uses_mini_batches else 2 * self.operator_watermark_rows

    @property
    def operator_watermark_rows(self) -> int:
        """The output rows after which an operator that closes many windows at once emits a watermark."""
        return max(4 * min(self.batch_rows, DEFAULT_BATCH_ROWS), 2 * self.batch_rows)

    @property
    def evaluation_chunk_rows(self) -> int:
        """The target size of an evaluation chunk, counting a row once for each window that contains it."""
        return 128 * min(self.batch_rows, DEFAULT_BATCH_ROWS)
