"""The eddy's symmetric hash join, whose rows may have passed any other steps first."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from fedopt.engines.eddy.steps import SymmetricJoinStep
from fedopt.engines.spe.join.join_side import JoinSide
from fedopt.execution.batch import Batch
from fedopt.execution.snapshots import Snapshot, Stateful
from fedopt.plan.expressions import Column
from fedopt.state.arrays import find_non_null_rows
from fedopt.state.key_table import KeyTable

_BURST_FACTOR = 8
"""An input whose fraction of the eddy's rows grows by this factor was delayed until then."""
_MIN_ACTIVE_ROWS = 256
"""With fewer rows, a delayed input cannot be told from a small one."""


@dataclass(slots=True)
class _InputActivity:
    """Estimates since when one input of the join has delivered rows. Time is the eddy's total row count."""

    row_count: int = 0
    min_fraction: float = math.inf
    """The input's lowest fraction of the eddy's rows since its last burst."""
    active_since: int = 0

    def record_rows(self, row_count: int, total_row_count: int) -> None:
        """Count `row_count` new rows of this input, and move `active_since` to their start if they are a
        burst.

        `total_row_count` is the eddy's cumulative input row count, including the current batch. In a burst,
        the input's fraction of that total exceeds `_BURST_FACTOR * min_fraction`.
        """
        previous_total = max(total_row_count - row_count, 0)
        self.min_fraction = min(self.min_fraction, self.row_count / max(previous_total, 1))
        self.row_count += row_count
        fraction = self.row_count / total_row_count
        if fraction > _BURST_FACTOR * self.min_fraction:
            self.min_fraction = fraction
            self.active_since = previous_total


class SymmetricHashJoin(Stateful):
    """Keeps all rows of both inputs of an inner join, separately for each value of their done bits.

    The done bits determine which columns a row has. Time contract: there are only insertions, and a pair is
    emitted as soon as its second row arrives. Watermarks evict nothing.
    """

    def __init__(self, step: SymmetricJoinStep, batch_rows: int) -> None:
        self._key_columns = [port.columns for port in step.ports]
        self._batch_rows = batch_rows
        self._key_table = KeyTable([key.type for key in self._key_columns[0]])
        self._sides: list[dict[int, JoinSide]] = [{}, {}]
        """For each input, its rows by their done bits."""
        self._activities = [_InputActivity(), _InputActivity()]

    def get_active_fraction(self, side: int, total_row_count: int) -> float:
        """Return the fraction of the eddy's cumulative `total_row_count` since input `side` became active.

        Return 0 if `side` has received fewer than `_MIN_ACTIVE_ROWS` rows.
        """
        activity = self._activities[side]
        return 1 - activity.active_since / total_row_count if activity.row_count >= _MIN_ACTIVE_ROWS else 0

    def record_input(self, side: int, row_count: int, total_row_count: int) -> None:
        """Update the activity estimate of input `side`, which `get_active_fraction` reads, for `row_count`
        new rows.

        `total_row_count` is the cumulative row count over all inputs of the eddy, including the current
        batch. This stores no rows: call it once before each `insert_and_probe`.
        """
        self._activities[side].record_rows(row_count, total_row_count)

    def insert_and_probe(
        self, side: int, batch: Batch, rows: Batch, done_bits: int
    ) -> Iterator[tuple[Batch, Batch, int]]:
        """Store `rows`, a projection of `batch` with `done_bits`, on input `side` under the keys in `batch`.

        Yield their matches on the other side as `(probe_rows, stored_rows, done_bits_of_stored_rows)`. Rows
        with a NULL key are dropped. Nothing is stored until the iterator is advanced.
        """
        key_columns = self._key_columns[side]
        non_null_rows = find_non_null_rows(batch, key_columns)
        if non_null_rows is not None:
            batch = batch.select(non_null_rows)
            rows = rows.select(non_null_rows)
        if not batch.length:
            return
        key_ids = self._key_table.get_ids([batch.get_array(key) for key in key_columns], batch.length)
        if done_bits not in self._sides[side]:
            self._sides[side][done_bits] = self._create_side(rows.columns)
        for join_side in (*self._sides[0].values(), *self._sides[1].values()):
            join_side.reserve(self._key_table.key_count)
        self._sides[side][done_bits].insert(key_ids, rows)
        for other_done_bits, other_side in self._sides[1 - side].items():
            for probe_rows, stored_rows in other_side.probe(key_ids, rows):
                yield probe_rows, stored_rows, other_done_bits

    def snapshot(self) -> Snapshot:
        """Return the join keys, and each side's rows grouped by their done bits."""
        sides = []
        for rows_by_done_bits in self._sides:
            sides.append(
                [
                    [done_bits, list(rows.columns), rows.snapshot()]
                    for done_bits, rows in rows_by_done_bits.items()
                ]
            )
        return {"keys": self._key_table.snapshot(), "sides": sides}

    def restore(self, snapshot: Snapshot) -> None:
        self._key_table.restore(snapshot["keys"])
        for side, side_snapshots in enumerate(snapshot["sides"]):
            for done_bits, columns, rows_snapshot in side_snapshots:
                join_side = self._create_side(columns)
                join_side.restore(rows_snapshot)
                self._sides[side][done_bits] = join_side
                self._activities[side].row_count += join_side.entry_count

    def _create_side(self, columns: Iterable[Column]) -> JoinSide:
        """Create the empty, insert-only state of one join input, which stores `columns` of its rows."""
        # The eddy emits rows in the order in which they arrive.
        return JoinSide(columns, self._batch_rows, supports_retraction=False, preserve_order=True)
