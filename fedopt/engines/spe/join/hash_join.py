"""Hash joins: of a stream with a table, and of two streams window by window."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedopt.engines.spe.calc import BatchTransform, create_filter
from fedopt.engines.spe.window_assigner import WindowedRows, expand_windows
from fedopt.execution.batch import Batch, Booleans, Integers, broadcast_scalar, from_numpy
from fedopt.execution.batch_config import BatchConfig
from fedopt.execution.operator import MaterializedTables
from fedopt.execution.window_operator import WindowOperator
from fedopt.plan.expressions import Column, collect_columns
from fedopt.plan.nodes import Aggregate, Filter, Join, JoinType, Project
from fedopt.plan.physical.stages import Edge, Stage
from fedopt.plan.types import BIGINT
from fedopt.state.arrays import concat_ranges, find_non_null_rows, split_by_total, to_validity_bitmap
from fedopt.state.hash_table import ABSENT
from fedopt.state.key_table import KeyTable


class _BuildRowIndex:
    """The build side's rows of each key id. One more key, without rows, is for `ABSENT` to index."""

    def __init__(self, row_indices: Integers, key_ids: Integers, key_count: int) -> None:
        # The extra element is what the unmatched rows of a left join read.
        self.row_indices = np.append(row_indices[np.argsort(key_ids, kind="stable")], ABSENT)
        self.counts = np.bincount(key_ids, minlength=key_count + 1)
        self.starts = np.cumsum(self.counts) - self.counts


class HashJoin:
    """An immutable hash table over the right input of an equi-join, which left rows probe."""

    def __init__(
        self,
        join_type: JoinType,
        key_pairs: Sequence[tuple[Column, Column]],
        right: Batch,
        right_columns: Iterable[Column],
        emit_times: Integers | None,
        batch_rows: int,
    ) -> None:
        """Build the hash table.

        Args:
            join_type: An inner, left, semi or anti join.
            key_pairs: The left and the right column of each equality.
            right: The rows of the build side.
            right_columns: Its columns that the output has.
            emit_times: In a window join, those of `right`, which are one more key.
            batch_rows: The target size of an output batch, where a left row has several matches.
        """
        self._join_type = join_type
        self._batch_rows = batch_rows
        self._left_keys = [left_key for left_key, _ in key_pairs]
        self._right = right.project(right_columns)
        right_keys = [right_key for _, right_key in key_pairs]
        key_types = [key.type for key in self._left_keys]
        if emit_times is not None:
            key_types.append(BIGINT)
        self._key_table = KeyTable(key_types, right.length)
        key_ids = np.empty(0, np.int64)
        if right.length:
            key_arrays = _append_emit_times(
                [right.get_array(key) for key in right_keys], emit_times, right.length
            )
            key_ids = self._key_table.get_ids(key_arrays, right.length)

        row_indices = find_non_null_rows(right, right_keys)
        key_count = self._key_table.key_count
        self._row_index: _BuildRowIndex | None = None
        """None if each row has a distinct key without NULLs, as is usual: a key's id is then its row."""
        if row_indices is not None:
            self._row_index = _BuildRowIndex(row_indices, key_ids[row_indices], key_count)
        elif key_count < right.length:
            self._row_index = _BuildRowIndex(np.arange(right.length), key_ids, key_count)

    @property
    def has_unique_keys(self) -> bool:
        """Whether a left row is known to have at most one match."""
        return self._row_index is None

    def probe(
        self, left: Batch, left_columns: Iterable[Column], emit_times: Integers | None = None
    ) -> Iterator[Batch]:
        """Yield the join of `left` with the build side, in non-empty batches and in the order of `left`.

        The output has `left_columns` and the constructor's `right_columns`. In a window join, `emit_times` is
        an additional equality key that restricts matches to the same window. It has one time for each left
        row, or one for all.
        """
        keys = [left.get_values(key) for key in self._left_keys]
        has_one_time = emit_times is None or len(emit_times) == 1
        has_constant_key = has_one_time and all(isinstance(key, pa.Scalar) for key in keys)
        probe_count = 1 if has_constant_key else left.length
        key_arrays = _append_emit_times(
            [broadcast_scalar(key, probe_count) for key in keys], emit_times, probe_count
        )
        key_ids = self._key_table.get_ids(key_arrays, probe_count, insert=False)
        left = left.project(left_columns)
        has_one_match = has_constant_key and self._row_index is None and key_ids[0] != ABSENT
        if has_one_match and self._join_type is not JoinType.ANTI:
            yield left.with_columns(
                {column: self._right.get_array(column)[key_ids[0]] for column in self._right.columns}
            )
            return
        for output in self._join_rows(left, np.broadcast_to(key_ids, left.length)):
            if output.length:
                yield output

    def _join_rows(self, left: Batch, key_ids: Integers) -> Iterator[Batch]:
        """Yield the join's output for `left`, given each row's id in the hash table or `ABSENT` in `key_ids`.

        A batch may be empty.
        """
        row_index = self._row_index
        is_left_join = self._join_type is JoinType.LEFT
        has_match = row_index.counts[key_ids] > 0 if row_index else key_ids != ABSENT
        if self._join_type is JoinType.SEMI:
            yield left.select(np.flatnonzero(has_match))
        elif self._join_type is JoinType.ANTI:
            yield left.select(np.flatnonzero(~has_match))
        elif row_index:
            output_counts = np.maximum(row_index.counts[key_ids], 1 if is_left_join else 0)
            for chunk in split_by_total(output_counts, self._batch_rows):
                left_indices = np.repeat(np.arange(chunk.start, chunk.stop), output_counts[chunk])
                positions = concat_ranges(row_index.starts[key_ids[chunk]], output_counts[chunk])
                right_indices = row_index.row_indices[positions]
                yield attach_matches(
                    left.select(left_indices), self._right, right_indices, has_match[left_indices]
                )
        elif is_left_join or has_match.all():
            yield attach_matches(left, self._right, key_ids, has_match)
        else:
            left_indices = np.flatnonzero(has_match)
            yield attach_matches(left.select(left_indices), self._right, key_ids[left_indices])


def attach_matches(
    left: Batch, right: Batch, right_indices: Integers, has_match: Booleans | None = None
) -> Batch:
    """Return `left` with the columns of `right` at `right_indices`, or NULLs where `has_match` is false."""
    indices = from_numpy(right_indices, pa.int64(), to_validity_bitmap(has_match))
    return left.with_columns({column: pc.take(right.get_array(column), indices) for column in right.columns})


def _append_emit_times(keys: list[pa.Array], emit_times: Integers | None, row_count: int) -> list[pa.Array]:
    """Return the join `keys` plus `emit_times` as a last key, so that only rows of one window match.

    `emit_times` is broadcast to `row_count`. If it is None, return `keys` unchanged.
    """
    if emit_times is None:
        return keys
    return [*keys, from_numpy(np.broadcast_to(emit_times, row_count), pa.int64())]


def _build_probe_function(
    stage: Stage, right: Batch, emit_times: Integers | None, config: BatchConfig
) -> Callable[..., Iterable[Batch]]:
    """Build a hash table on `right`, and return a function from left rows to the output of the join `stage`.

    In a window join, `emit_times` identifies the window of each `right` row and is an additional equality
    key. The function then takes the emit times of the left rows as its second argument.
    """
    node = stage.node
    assert isinstance(node, Join)
    required_columns = {*stage.columns, *collect_columns(*node.conditions)}
    left_edge, right_edge = stage.edges
    left_columns = [column for column in left_edge.columns if column in required_columns]
    right_columns = [column for column in right_edge.columns if column in required_columns]
    hash_join = HashJoin(
        node.join_type, node.non_window_keys, right, right_columns, emit_times, config.batch_rows
    )
    # Memory accounting finds the hash table in a `partial`, but not in a closure.
    return partial(_probe_and_filter, hash_join, left_columns, create_filter(node.conditions, stage.columns))


def _probe_and_filter(
    hash_join: HashJoin,
    left_columns: Sequence[Column],
    residual_filter: BatchTransform,
    left: Batch,
    emit_times: Integers | None = None,
) -> Iterable[Batch]:
    """Probe `hash_join` with `left`, and return the output batches after `residual_filter`.

    `left_columns` are the columns of `left` to keep. In a window join, `emit_times` identifies the windows of
    the left rows and is an additional equality key. The result is lazy unless `hash_join.has_unique_keys`.
    """
    outputs = chain.from_iterable(map(residual_filter, hash_join.probe(left, left_columns, emit_times)))
    # A list saves the scheduler the step that finds the end of an iterator, but its size must be bounded.
    return list(outputs) if hash_join.has_unique_keys else outputs


def create_lookup_join(stage: Stage, tables: MaterializedTables, config: BatchConfig) -> BatchTransform:
    """Hash the right input of the join `stage`, one of `tables`, and return a transform that probes it."""
    table_edge = stage.edges[1]
    return _build_probe_function(
        stage, tables[table_edge.producer].rename(table_edge.column_mapping), None, config
    )


class WindowJoin(WindowOperator):
    """Joins the rows of two streams that have the same emit time, once that has passed on both inputs."""

    def __init__(self, stage: Stage, config: BatchConfig) -> None:
        super().__init__([edge.map_emit_times(stage.get_input_delay(edge)) for edge in stage.edges], config)
        node = stage.node
        assert isinstance(node, Join)
        self.inputs = stage.edges
        self._stage = stage
        self._key_pairs = node.non_window_keys
        self._residual_filter = create_filter(node.conditions, stage.columns)
        right_keys = [right_key for _, right_key in node.non_window_keys]
        self._can_zip_inputs = node.join_type is not JoinType.ANTI and _has_unique_keys(
            stage.edges[1], right_keys
        )

    def evaluate(self, after: int, until: int) -> Iterable[Batch]:
        """Yield the join of both inputs within each window with an emit time in `(after, until]`."""
        if not self.buffers[0].get_batches(after, until):
            return
        right, right_emit_times = self._collect_right_rows(after, until)
        probe = None
        start = 0
        for left in expand_windows(self.inputs[0], self.buffers[0], after, until, self.config.batch_rows):
            if probe is None:
                # Aggregates of one stream often emit the same keys in the same order, and need no hashing.
                stop = start + left.rows.length
                right_slice = right.slice(start, stop)
                if self._are_aligned(left, WindowedRows(right_slice, right_emit_times[start:stop])):
                    yield from self._residual_filter(
                        left.rows.with_columns(right_slice.materialize().columns)
                    )
                    start = stop
                    continue
                probe = _build_probe_function(self._stage, right, right_emit_times, self.config)
            yield from probe(left.rows, left.emit_times)

    def _collect_right_rows(self, after: int, until: int) -> WindowedRows:
        """Return the right rows of the windows with an emit time in `(after, until]`, as one batch.

        A row appears once per window, with that window's emit time.
        """
        batches = list(expand_windows(self.inputs[1], self.buffers[1], after, until, self.config.batch_rows))
        if not batches:
            return WindowedRows(Batch.create_empty(self.inputs[1].columns), np.empty(0, np.int64))
        return WindowedRows(
            Batch.concat([rows for rows, _ in batches]),
            np.concatenate([np.broadcast_to(emit_times, rows.length) for rows, emit_times in batches]),
        )

    def _are_aligned(self, left: WindowedRows, right: WindowedRows) -> bool:
        """Return whether each left row matches the right row at the same index, and no other."""
        if not self._can_zip_inputs or left.rows.length != len(right.emit_times):
            return False
        if (left.emit_times != right.emit_times).any():
            return False
        for left_key, right_key in self._key_pairs:
            left_values = left.rows.get_array(left_key)
            if left_values.null_count or not left_values.equals(right.rows.get_array(right_key)):
                return False
        return True


def _has_unique_keys(edge: Edge, keys: Collection[Column]) -> bool:
    """Return whether no two rows on `edge` with the same emit time can agree on `keys`."""
    if edge.window:
        return False
    producer = edge.producer
    producer_keys = {edge.column_mapping[key] for key in keys if key in edge.column_mapping}
    if isinstance(producer.node, Project | Filter):
        return _has_unique_keys(producer.edges[0], producer_keys)
    return isinstance(producer.node, Aggregate) and producer_keys.issuperset(producer.node.non_window_keys)
