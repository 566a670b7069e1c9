"""The first rows of each window and key in some order: `QUALIFY row_number() OVER (…) <= n`."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fedopt.engines.spe.sorting import iterate_sort_keys
from fedopt.engines.spe.supported import MAX_WINDOW_TOP_N
from fedopt.engines.spe.window_assigner import expand_windows
from fedopt.execution.batch import Batch, Integers, from_numpy
from fedopt.execution.batch_config import BatchConfig
from fedopt.execution.window_operator import WindowOperator
from fedopt.plan.nodes import Over
from fedopt.plan.physical.stages import Stage
from fedopt.plan.types import BIGINT
from fedopt.state.arrays import concat_ranges
from fedopt.state.jit import INTEGERS, READ_INTEGERS, READ_MATRIX, compile_inline, compile_kernel
from fedopt.state.key_table import KeyTable

_SAMPLE_ROWS = 4 * MAX_WINDOW_TOP_N


@compile_inline
def _is_before(sort_keys: Integers, row: int, other_row: int) -> bool:
    """Return whether `sort_keys[:, row]` is lexicographically less than `sort_keys[:, other_row]`."""
    for key in range(len(sort_keys)):
        if sort_keys[key, row] != sort_keys[key, other_row]:
            return bool(sort_keys[key, row] < sort_keys[key, other_row])
    return False


@compile_kernel(READ_INTEGERS, READ_MATRIX, READ_INTEGERS, READ_INTEGERS, INTEGERS, INTEGERS)
def _select_top_rows(
    group_ids: Integers,
    sort_keys: Integers,
    starts: Integers,
    stops: Integers,
    cursors: Integers,
    top_rows: Integers,
) -> None:
    """Fill `top_rows[starts[group] : stops[group]]` with each group's first rows, by insertion sort.

    `sort_keys[key, row]` is compared lexicographically, and of rows that tie, the earlier is first. `cursors`
    is a copy of `starts`. Most rows take one comparison, with the last of their group's top rows.
    """
    for row in range(len(group_ids)):
        group = group_ids[row]
        position = cursors[group]
        if position < stops[group]:
            cursors[group] += 1
        elif _is_before(sort_keys, row, top_rows[position - 1]):
            position -= 1
        else:
            continue
        while position > starts[group] and _is_before(sort_keys, row, top_rows[position - 1]):
            top_rows[position] = top_rows[position - 1]
            position -= 1
        top_rows[position] = row


class _RankedRows(NamedTuple):
    """The top rows of some windows, with the emit time and the row number of each."""

    rows: Batch
    emit_times: Integers
    row_numbers: Integers


class WindowTopN(WindowOperator):
    """Emits the first `rank_limit` rows of each key in a window, once that window has closed."""

    def __init__(self, stage: Stage, node: Over, config: BatchConfig) -> None:
        super().__init__([stage.edges[0].map_emit_times()], config)
        self.inputs = stage.edges
        self._rank_limit = node.rank_limit or 0
        self._order = node.total_order
        self._rank_columns = list(node.computed)
        self._output_columns = stage.columns
        self._key_columns = [key for key in node.keys if not node.time_attributes.determines_window([key])]

    def evaluate(self, after: int, until: int) -> Iterator[Batch]:
        """Yield each key's numbered top-N rows in each window with an emit time in `(after, until]`."""
        if not self._rank_limit:
            return
        batches = expand_windows(self.inputs[0], self.buffers[0], after, until, self.config.batch_rows)
        candidates = [self._rank_rows(rows, emit_times) for rows, emit_times in batches]
        if not candidates:
            return
        top = candidates[0]
        if len(candidates) > 1:  # A window can span several batches.
            top = self._rank_rows(
                Batch.concat([ranked.rows for ranked in candidates]),
                np.concatenate([ranked.emit_times for ranked in candidates]),
            )
        output = top.rows.with_columns(
            dict.fromkeys(self._rank_columns, from_numpy(top.row_numbers, pa.int64()))
        )
        yield from output.project(self._output_columns).split(self.config.batch_rows)

    def _rank_rows(self, rows: Batch, emit_times: Integers) -> _RankedRows:
        """Return the first `rank_limit` of `rows` for each key and emit time, with row numbers from 1.

        `emit_times` has one time per row, or one for all rows.
        """
        has_one_window = len(emit_times) == 1
        if has_one_window and not self._key_columns and rows.length > 2 * _SAMPLE_ROWS:
            rows = self._prune_by_sample(rows)
        keys = [rows.get_array(key) for key in self._key_columns]
        key_types = [key.type for key in self._key_columns]
        if not has_one_window:
            keys.append(from_numpy(emit_times, pa.int64()))
            key_types.append(BIGINT)
        group_ids = KeyTable(key_types).get_ids(keys, rows.length)

        counts = np.minimum(np.bincount(group_ids), self._rank_limit)
        stops = np.cumsum(counts)
        starts = stops - counts
        top_rows = np.empty(stops[-1], np.int64)
        sort_keys = np.array(list(iterate_sort_keys(rows, self._order)), np.int64).reshape(-1, rows.length)
        _select_top_rows(group_ids, sort_keys, starts, stops, starts.copy(), top_rows)
        return _RankedRows(
            rows.select(top_rows).materialize(),
            np.broadcast_to(emit_times, rows.length)[top_rows],
            concat_ranges(np.ones_like(counts), counts),
        )

    def _prune_by_sample(self, rows: Batch) -> Batch:
        """Return `rows`, all of one group, without those that a sample proves to be beyond `rank_limit`.

        The threshold is the leading sort key at index `rank_limit` among the first `_SAMPLE_ROWS` rows,
        sorted.
        """
        leading_key = next(iterate_sort_keys(rows, self._order), None)
        if leading_key is None:
            return rows
        threshold = np.sort(leading_key[:_SAMPLE_ROWS])[self._rank_limit]
        return rows.select(np.flatnonzero(leading_key <= threshold))
