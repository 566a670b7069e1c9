"""Session windows. Rows are processed in event-time order, so a key has one open session and none merge."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from fedopt.engines.spe.aggregate.accumulator_set import AccumulatorSet
from fedopt.engines.spe.keyed_buffer import KeySortedIndex
from fedopt.engines.spe.supported import split_aggregates
from fedopt.execution.batch import Batch, Booleans, ColumnarValue, Integers
from fedopt.execution.batch_config import BatchConfig
from fedopt.execution.snapshots import Snapshot
from fedopt.execution.timestamps import from_micros
from fedopt.execution.window_buffer import merge_by_time
from fedopt.execution.window_operator import TimeOrderedOperator
from fedopt.plan.expressions import Column
from fedopt.plan.nodes import SessionWindow
from fedopt.plan.physical.stages import Stage
from fedopt.state.arrays import ensure_capacity
from fedopt.state.compaction import KeyCompactor, KeyedState, KeyRemapping
from fedopt.state.jit import INTEGER, INTEGERS, MATRIX, READ_INTEGERS, compile_kernel, unsigned
from fedopt.state.key_table import KeyTable

# The columns of the matrix of sessions, which checkpoints store.
_SESSION_WIDTH = 3
_KEY_ID, _FIRST_TIME, _LAST_TIME = range(_SESSION_WIDTH)


@compile_kernel(READ_INTEGERS, READ_INTEGERS, INTEGER, INTEGERS, MATRIX, INTEGER, INTEGERS)
def _assign_sessions(
    times: Integers,
    key_ids: Integers,
    gap: int,
    latest_sessions: Integers,
    sessions: Integers,
    session_count: int,
    session_indices: Integers,
) -> int:
    """Write each row's session index to `session_indices`, and return the new session count.

    A row extends its key's latest session, or opens one if there is none or the row is more than `gap` after
    it. `times` must be ascending. `sessions` has `session_count` rows `(_KEY_ID, _FIRST_TIME, _LAST_TIME)` in
    use, and capacity for one more per input row. `latest_sessions` maps a key id to its latest session index,
    which is stale if the key has no open session. Both arrays are updated in place.
    """
    for row in range(len(key_ids)):
        key_id = key_ids[row]
        time = times[row]
        session = latest_sessions[unsigned(key_id)]
        if (
            session >= session_count
            or sessions[session, _KEY_ID] != key_id
            or time > sessions[session, _LAST_TIME] + gap
        ):
            session = session_count
            sessions[session, _KEY_ID] = key_id
            sessions[session, _FIRST_TIME] = time
            latest_sessions[key_id] = session
            session_count += 1
        sessions[session, _LAST_TIME] = time
        session_indices[row] = session
    return session_count


class _SessionTable(
    KeyedState, stored_keys={"_key_table": "keys", "_latest_sessions": "latest", "_sessions": "sessions"}
):
    """The sessions that have not been emitted, each with its key and the times of its first and last row."""

    def __init__(self, key_columns: Sequence[Column], gap: int) -> None:
        self._key_columns = key_columns
        self._gap = gap
        self._key_table = KeyTable([key.type for key in key_columns])
        self._compactor = KeyCompactor(self._key_table)
        self._latest_sessions = np.zeros(0, np.int64)
        self._sessions = np.empty((0, _SESSION_WIDTH), np.int64)

    @property
    def session_count(self) -> int:
        return len(self._sessions)

    @property
    def first_times(self) -> Integers:
        """A view of the time of each session's first row, by session index."""
        return self._sessions[:, _FIRST_TIME]

    @property
    def last_times(self) -> Integers:
        """A view of the time of each session's last row, by session index."""
        return self._sessions[:, _LAST_TIME]

    def assign_sessions(self, batch: Batch, times: Integers) -> Integers:
        """Extend or open a session for each row of `batch`, and return each row's session index.

        `times` must be ascending and follow those of all earlier calls.
        """
        key_ids = self._key_table.get_ids([batch.get_array(key) for key in self._key_columns], batch.length)
        self._latest_sessions = ensure_capacity(self._latest_sessions, self._key_table.key_count, fill=0)
        old_count = len(self._sessions)
        sessions = ensure_capacity(self._sessions, old_count + batch.length)
        session_indices = np.empty(batch.length, np.int64)
        session_count = _assign_sessions(
            times, key_ids, self._gap, self._latest_sessions, sessions, old_count, session_indices
        )
        self._sessions = sessions[:session_count]
        return session_indices

    def get_keys(self, session_indices: Integers) -> list[pa.Array]:
        """Return the keys of the sessions at `session_indices`, as one array per key column."""
        return self._key_table.get_keys(self._sessions[session_indices, _KEY_ID])

    def retain_sessions(self, session_indices: Integers) -> None:
        """Remove all sessions but those at `session_indices`, which are renumbered in that order."""
        self._sessions = self._sessions.take(session_indices, axis=0)
        self._compactor.compact_if_needed([self], max_live_size=len(session_indices))
        self._latest_sessions[self._sessions[:, _KEY_ID]] = np.arange(len(session_indices))

    def mark_live_keys(self, is_live: Booleans) -> None:
        is_live[self._sessions[:, _KEY_ID]] = True

    def compact(self, remapping: KeyRemapping) -> None:
        self._sessions[:, _KEY_ID] = remapping.new_ids[self._sessions[:, _KEY_ID]]
        self._latest_sessions = self._latest_sessions[remapping.old_ids]


class _SessionOperator(TimeOrderedOperator):
    """Assigns rows to sessions, and leaves it to a subclass what to keep of them.

    Time contract: a row joins its key's session if it is at most `gap` after that session's last row. A
    session ends `gap` after its last row, and is emitted once, when the watermark exceeds that end. The
    output has only insertions, in order of session end.
    """

    def __init__(self, stage: Stage, node: SessionWindow, config: BatchConfig) -> None:
        super().__init__(stage.map_time_ordered_inputs(), config)
        self.inputs = stage.edges
        self._node = node
        self._output_columns = stage.columns
        self._session_table = _SessionTable(node.keys, node.gap)

    def _add_rows(self, batch: Batch, session_indices: Integers) -> None:
        """Add each row of `batch` to the state of its session, which may be new."""
        raise NotImplementedError

    def _close_sessions(self, closed_sessions: Integers, open_sessions: Integers) -> Batch:
        """Return the output rows of the session indices `closed_sessions`, in that order, and drop their
        state.

        The state of `open_sessions[i]` moves to index `i`. The caller updates `_session_table` afterwards.
        """
        raise NotImplementedError

    def evaluate(self, after: int, until: int) -> Iterator[Batch]:
        """Add the rows with an emit time in `(after, until]` to their sessions.

        Then yield and remove the sessions that end before `until`, in order of session end.
        """
        if batches := self.buffers[0].get_batches(after, until):
            new_rows = merge_by_time(batches)
            self._add_rows(
                new_rows.batch, self._session_table.assign_sessions(new_rows.batch, new_rows.times)
            )
        last_times = self._session_table.last_times
        is_closed = last_times < until - self._node.gap
        closed_sessions = np.flatnonzero(is_closed)
        if not len(closed_sessions):
            return
        open_sessions = np.flatnonzero(~is_closed)
        results = self._close_sessions(
            closed_sessions[np.argsort(last_times[closed_sessions])], open_sessions
        )
        self._session_table.retain_sessions(open_sessions)
        yield from results.project(self._output_columns).split(self.config.batch_rows)

    def snapshot(self) -> Snapshot:
        """Return the attributes in `stored_keys`, plus the open sessions."""
        # The stored format has the session table's keys beside the operator's.
        return self._session_table.snapshot() | super().snapshot()

    def restore(self, snapshot: Snapshot) -> None:
        super().restore(snapshot)
        self._session_table.restore(snapshot)

    def _compute_bounds(self, session_indices: Integers) -> dict[Column, ColumnarValue]:
        """Return the window start, end and time of each of `session_indices`, if they are output columns."""
        gap = self._node.gap
        time_shift = self.buffers[0].time_mapping.shift
        table = self._session_table
        start_column, end_column, time_column = self._node.bounds
        bounds: dict[Column, ColumnarValue] = {}
        for column, times, offset in (
            (start_column, table.first_times, 0),
            (end_column, table.last_times, gap),
            (time_column, table.last_times, gap - 1),
        ):
            if column in self._output_columns:
                bounds[column] = from_micros(times[session_indices] + (offset - time_shift), column)
        return bounds


class SessionWindowAssigner(
    _SessionOperator, stored_keys={"_rows": "rows", "_session_indices": "session_of"}
):
    """Holds the rows of open sessions, and emits them with the bounds of their session."""

    def __init__(self, stage: Stage, node: SessionWindow, config: BatchConfig) -> None:
        super().__init__(stage, node, config)
        self._rows = Batch.create_empty(column for column in stage.columns if column not in node.bounds)
        self._session_indices = np.empty(0, np.int64)

    def _add_rows(self, batch: Batch, session_indices: Integers) -> None:
        self._rows = Batch.concat([self._rows, batch.project(self._rows.columns)])
        self._session_indices = np.concatenate([self._session_indices, session_indices])
        self.retained_row_count = self._rows.length

    def _close_sessions(self, closed_sessions: Integers, open_sessions: Integers) -> Batch:
        # Closed sessions get negative indices in output order, and open ones their new indices.
        closed_count = len(closed_sessions)
        new_indices = np.empty(self._session_table.session_count, np.int64)
        new_indices[closed_sessions] = np.arange(-closed_count, 0)
        new_indices[open_sessions] = np.arange(len(open_sessions))
        row_sessions = new_indices[self._session_indices]

        closed_rows = np.flatnonzero(row_sessions < 0)
        by_session = KeySortedIndex(row_sessions[closed_rows] + closed_count, closed_rows, closed_count)
        closed_rows = closed_rows[by_session.row_indices]
        bounds = self._compute_bounds(self._session_indices[closed_rows])
        results = self._rows.select(closed_rows).with_columns(bounds)

        open_rows = np.flatnonzero(row_sessions >= 0)
        self._rows = self._rows.select(open_rows).materialize()
        self._session_indices = row_sessions[open_rows]
        self.retained_row_count = self._rows.length
        return results


class SessionAggregate(_SessionOperator, stored_keys={"_accumulators": "folding", "_states": "states"}):
    """Holds the aggregate states of open sessions, and emits one row for each session."""

    def __init__(self, stage: Stage, node: SessionWindow, config: BatchConfig) -> None:
        super().__init__(stage, node, config)
        self._accumulators = AccumulatorSet(split_aggregates(node))
        self._states = [function.create_identity_states(0) for function in self._accumulators.merge_functions]

    def _add_rows(self, batch: Batch, session_indices: Integers) -> None:
        for _ in range(self._accumulators.add_value_counters(batch)):
            self._states.append(np.ones((len(self._states[0]), 1), np.int64))
        row_states = self._accumulators.compute_states(batch)
        for index, function in enumerate(self._accumulators.merge_functions):
            new_count = self._session_table.session_count - len(self._states[index])
            states = np.concatenate([self._states[index], function.create_identity_states(new_count)])
            function.accumulate(states, session_indices, row_states[index])
            self._states[index] = states

    def _close_sessions(self, closed_sessions: Integers, open_sessions: Integers) -> Batch:
        closed_states = [states.take(closed_sessions, axis=0) for states in self._states]
        self._states = [states.take(open_sessions, axis=0) for states in self._states]
        columns = self._accumulators.finalize(closed_states, len(closed_sessions))
        columns.update(zip(self._node.keys, self._session_table.get_keys(closed_sessions), strict=True))
        return Batch(columns | self._compute_bounds(closed_sessions), len(closed_sessions))
