"""Base classes of the operators that buffer rows and evaluate them when the watermark passes."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from fedopt.execution.batch import Batch, Integers
from fedopt.execution.batch_config import BatchConfig
from fedopt.execution.operator import Message, Operator
from fedopt.execution.window_buffer import TimestampedBatch, WindowBuffer, count_rows
from fedopt.plan.physical.stages import EmitTimeMapping
from fedopt.plan.time_domain import MAX_WATERMARK, MIN_WATERMARK

_SAMPLE_ROWS = 1_024
_MAX_EMIT_TIMES_PER_SAMPLE = 16


class WindowOperator(
    Operator,
    stored_keys={"buffers": "buffers", "_input_watermarks": "complete", "_output_watermark": "done"},
):
    """Buffers its inputs, and evaluates each window once it has closed on all of them.

    Time contract: a window is `[start, end)`, and closes when every input has delivered all rows up to its
    emit time. It is evaluated exactly once, so the output has only insertions, in order of emit time. The
    output watermark is the emit time up to which windows have been evaluated, and strictly increases.
    """

    def __init__(self, time_mappings: Sequence[EmitTimeMapping], config: BatchConfig) -> None:
        """`time_mappings` has one entry for each input port."""
        self.buffers = [WindowBuffer(time_mapping) for time_mapping in time_mappings]
        self.config = config
        self._input_watermarks = [MIN_WATERMARK] * len(time_mappings)
        """For each port, the emit time in this operator up to which all rows have arrived."""
        self._output_watermark = MIN_WATERMARK

    def evaluate(self, after: int, until: int) -> Iterable[Batch]:
        """Return the results of the windows with an emit time in `(after, until]`, in that order."""
        raise NotImplementedError

    def get_expansion_factor(self, port: int) -> int:
        """Return how many times `evaluate` processes each row of input `port`."""
        return self.buffers[port].time_mapping.windows.max_windows_per_row

    @property
    def evaluation_chunk_rows(self) -> int:
        """The target row count of one call of `evaluate`, after expansion."""
        return self.config.evaluation_chunk_rows

    def should_defer_evaluation(self) -> bool:
        """Return whether to leave the closed windows for a later, larger call of `evaluate`."""
        return False

    def skip_incomplete_windows(self, until: int) -> None:
        self._output_watermark = until

    def process_batch(self, port: int, batch: Batch) -> Iterable[Message]:
        """Buffer `batch` for input `port`. There is no output until a watermark closes a window."""
        self.buffers[port].add(batch)
        return ()

    def process_watermark(self, port: int, watermark: int) -> Iterator[Message]:
        """Record `watermark` for `port`, then evaluate the newly closed windows and evict their rows.

        Yield the results in chunks, with output watermarks between some chunks and after the last. Yield
        nothing if the minimum input watermark has not advanced, or if `should_defer_evaluation` before the
        end of input.
        """
        self._input_watermarks[port] = self.buffers[port].time_mapping.get_complete_time(watermark)
        closed_until = min(self._input_watermarks)
        if closed_until <= self._output_watermark or (
            closed_until < MAX_WATERMARK and self.should_defer_evaluation()
        ):
            return
        chunks_per_watermark = math.ceil(self.config.source_watermark_rows / self.evaluation_chunk_rows)
        chunk_bounds = [self._output_watermark, *self._choose_chunk_bounds(closed_until), closed_until]
        for chunk_number, (after, until) in enumerate(pairwise(chunk_bounds), 1):
            yield from self.evaluate(after, until)
            for buffer in self.buffers:
                buffer.evict(until)
            self._output_watermark = until
            if until == closed_until or chunk_number % chunks_per_watermark == 0:
                yield until

    def _choose_chunk_bounds(self, closed_until: int) -> list[int]:
        """Return ascending emit times that split the newly closed windows into evaluation chunks.

        The times lie strictly between the output watermark and `closed_until`, and are estimated from a
        sample so that a chunk has about `evaluation_chunk_rows` rows. The list is empty if one chunk
        suffices.
        """
        after = self._output_watermark
        closed_batches = [buffer.get_batches(after, closed_until) for buffer in self.buffers]
        expanded_row_counts = {
            port: count_rows(batches) * self.get_expansion_factor(port)
            for port, batches in enumerate(closed_batches)
            if batches
        }
        if sum(expanded_row_counts.values()) <= self.evaluation_chunk_rows:
            return []

        # Each sampled emit time stands for an equal fraction of its port's expanded rows.
        samples = []
        sample_weights = []
        for port, expanded_row_count in expanded_row_counts.items():
            sample = _sample_emit_times(closed_batches[port], self.buffers[port].time_mapping)
            samples.append(sample)
            sample_weights.append(np.full(len(sample), expanded_row_count / len(sample)))
        emit_times = np.concatenate(samples)
        weights = np.concatenate(sample_weights)

        indices = np.flatnonzero((after < emit_times) & (emit_times < closed_until))
        indices = indices[np.argsort(emit_times[indices])]
        chunk_indices = np.cumsum(weights[indices]) // self.evaluation_chunk_rows
        starts_chunk = np.diff(chunk_indices) > 0
        return sorted(set(emit_times[indices[1:][starts_chunk]].tolist()))


def _sample_emit_times(batches: list[TimestampedBatch], time_mapping: EmitTimeMapping) -> Integers:
    """Return a sample of the emit times at which the rows in `batches` will be evaluated.

    Each sampled row contributes several times, spread evenly over one window size of `time_mapping` after the
    row's time plus the delay.
    """
    stride = max(count_rows(batches) // _SAMPLE_ROWS, 1)
    times = np.concatenate([timestamped.times[::stride] for timestamped in batches])
    window_size = time_mapping.windows.size
    offset_count = min(window_size, _MAX_EMIT_TIMES_PER_SAMPLE)
    offsets = np.arange(offset_count) * (window_size // offset_count)
    emit_times: Integers = np.add.outer(times + time_mapping.delay + 1, offsets)
    return emit_times.ravel()


class TimeOrderedOperator(WindowOperator):
    """Processes rows in event-time order, a chunk at a time, and retains what later rows can need.

    Time contract: `evaluate(after, until)` sees each row once, and only after all rows with earlier emit
    times. The output has only insertions. In batch mode, the output watermark may lag behind the inputs'.
    """

    retained_row_count = 0
    """The number of retained rows, which the next call of `evaluate` processes again."""
    min_new_to_retained_ratio = 2
    """In batch mode, evaluation is deferred until there are this many new rows for each retained one."""

    def skip_incomplete_windows(self, until: int) -> None:
        """Do nothing: this operator has no windows, and its history begins with its first row."""

    def get_expansion_factor(self, port: int) -> int:
        """Return 1: `evaluate` processes each row once."""
        return 1

    def should_defer_evaluation(self) -> bool:
        """Return whether to wait for more rows, to amortize reprocessing the retained rows.

        True in batch mode while fewer than `min_new_to_retained_ratio * retained_row_count` rows are
        buffered.
        """
        new_row_count = sum(buffer.row_count for buffer in self.buffers)
        return (
            self.config.is_batch_mode
            and new_row_count < self.min_new_to_retained_ratio * self.retained_row_count
        )
