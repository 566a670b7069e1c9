"""Aggregates over tumbling, hopping and cumulative windows, updated as rows arrive."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from fedopt.engines.spe.aggregate.accumulator_set import AccumulatorSet
from fedopt.engines.spe.aggregate.slice_store import PartialAggregates, SliceStore
from fedopt.engines.spe.aggregate.two_stacks import TwoStacksAggregator
from fedopt.engines.spe.supported import split_aggregates
from fedopt.execution.batch import Batch
from fedopt.execution.batch_config import BatchConfig
from fedopt.execution.operator import Message, Operator
from fedopt.execution.snapshots import Snapshot
from fedopt.execution.timestamps import extract_timestamps, from_micros
from fedopt.plan.nodes import Aggregate
from fedopt.plan.physical.stages import Stage
from fedopt.plan.time_domain import MAX_WATERMARK, MIN_WATERMARK
from fedopt.state.compaction import KeyCompactor, KeyedState
from fedopt.state.key_table import KeyTable


class WindowAggregate(
    Operator,
    stored_keys={
        "_key_table": "keys",
        "_open_slices": "open",
        "_two_stacks": "slider",
        "_output_watermark": "done",
    },
):
    """Keeps one partial aggregate for each slice and key, and no rows.

    Time contract: a window is `[start, end)`, and is emitted once, when the watermark reaches its end. Rows
    may arrive in any order before that. The output has only insertions, one for each window and key with
    rows, in order of window end. The output watermark strictly increases.
    """

    def __init__(self, stage: Stage, config: BatchConfig) -> None:
        node = stage.node
        assert isinstance(node, Aggregate)
        self.inputs = stage.edges
        self._config = config
        self._output_columns = stage.columns
        self._time_mapping = stage.edges[0].map_emit_times()
        self._window = stage.edges[0].window
        self._bound_offsets = node.time_attributes.offsets
        self._key_columns = node.non_window_keys
        self._key_table = KeyTable([key.type for key in self._key_columns])
        self._compactor = KeyCompactor(self._key_table)
        self._accumulators = AccumulatorSet(split_aggregates(node))
        self._is_global_count = not self._key_columns and self._accumulators.is_count_star_only
        self._output_watermark = MIN_WATERMARK
        self._create_state()

    def _create_state(self) -> None:
        """Create an empty `_open_slices` and, unless windows tumble, `_two_stacks` for the current
        accumulators.
        """
        merge_functions = self._accumulators.merge_functions
        windows = self._time_mapping.windows
        self._open_slices = SliceStore(windows.slices, merge_functions)
        self._two_stacks = None if windows.is_tumbling else TwoStacksAggregator(windows, merge_functions)

    def process_batch(self, port: int, batch: Batch) -> Iterable[Message]:
        """Merge the rows of `batch` into the partial aggregates of their slices and keys. Emit nothing."""
        if self._is_global_count and isinstance(batch.columns[self._time_mapping.column], pa.Scalar):
            # All rows are in one slice, so one row with the batch's length as its count stands for them.
            states = [np.array([[batch.length]]) for _ in self._accumulators.merge_functions]
            batch = batch.slice(0, 1)
        else:
            for _ in range(self._accumulators.add_value_counters(batch)):
                self._open_slices.add_value_counter()
                if self._two_stacks:
                    self._two_stacks.add_value_counter()
            states = self._accumulators.compute_states(batch)
        key_ids = self._key_table.get_ids([batch.get_array(key) for key in self._key_columns], batch.length)
        times = extract_timestamps(self._time_mapping, batch)
        self._open_slices.add(times, key_ids, self._key_table.key_count, states)
        return ()

    def process_watermark(self, port: int, watermark: int) -> Iterator[Message]:
        """Yield the results of the windows that `watermark` closes, and then the new output watermark.

        Yields nothing unless the output watermark advances. Long output is interleaved with intermediate
        watermarks. May evict unused keys.
        """
        closed_until = self._time_mapping.get_complete_time(watermark)
        if closed_until <= self._output_watermark:
            return
        rows_since_watermark = 0
        for windows in self._close_windows(closed_until):
            if windows.times[0] <= self._output_watermark:  # See `skip_incomplete_windows`.
                windows = windows[int(windows.times.searchsorted(self._output_watermark, side="right")) :]
                if not len(windows):
                    continue
            # Intermediate watermarks bound the next operator's state, however many windows close at once.
            emitted_until = int(windows.times[0]) - 1
            if (
                rows_since_watermark >= self._config.operator_watermark_rows
                and emitted_until > self._output_watermark
            ):
                self._output_watermark = emitted_until
                rows_since_watermark = 0
                yield emitted_until
            rows_since_watermark += len(windows)
            yield self._build_results(windows)
        if closed_until < MAX_WATERMARK:
            states: list[KeyedState] = [self._open_slices]
            if self._two_stacks:
                states.append(self._two_stacks)
            self._compactor.compact_if_needed(states)
        self._output_watermark = closed_until
        yield closed_until

    def skip_incomplete_windows(self, until: int) -> None:
        self._output_watermark = until

    def snapshot(self) -> Snapshot:
        """Return the attributes in `stored_keys`, plus the state of the accumulators."""
        return super().snapshot() | {"folding": self._accumulators.snapshot()}

    def restore(self, snapshot: Snapshot) -> None:
        # The stored value counters determine how many matrices of states there are.
        self._accumulators.restore(snapshot["folding"])
        self._create_state()
        super().restore(snapshot)

    def _close_windows(self, closed_until: int) -> Iterator[PartialAggregates]:
        """Yield the states of the windows that end by `closed_until`, in order, with their ends as `times`.

        Removes the closed slices from `_open_slices`, so each window is yielded once.
        """
        windows = self._time_mapping.windows
        batch_rows = self._config.batch_rows
        last_end = windows.floor_to_end(closed_until)
        closed_slices = self._open_slices.pop_closed_slices(last_end)
        if self._two_stacks:
            self._two_stacks.add_slices(closed_slices, self._key_table.key_count)
            yield from self._two_stacks.emit_windows(last_end, batch_rows)
            return
        for start in range(0, len(closed_slices), batch_rows):
            slices = closed_slices[start : start + batch_rows]
            yield PartialAggregates(slices.times + windows.size, slices.key_ids, slices.states)

    def _build_results(self, windows: PartialAggregates) -> Batch:
        """Return one output row for each entry of `windows`: its aggregates, keys and window bounds."""
        columns = self._accumulators.finalize(windows.states, len(windows))
        columns.update(zip(self._key_columns, self._key_table.get_keys(windows.key_ids), strict=True))
        for column in self._output_columns:
            if column in columns:
                continue
            if self._window:
                bound_times = self._window.compute_bound(column, windows.times)
            else:
                bound_times = windows.times + self._bound_offsets[column]
            columns[column] = from_micros(bound_times, column)
        return Batch({column: columns[column] for column in self._output_columns}, len(windows))
