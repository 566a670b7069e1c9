"""One side of a symmetric hash join, for the streaming join and for the eddy."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from fedopt.execution.batch import Batch, Integers
from fedopt.plan.expressions import Column
from fedopt.state.changelog import INSERTION
from fedopt.state.keyed_multiset import KeyedMultiset


class MatchedRows(NamedTuple):
    """Pairs of rows with equal keys: the two batches have the same length."""

    probe_rows: Batch
    stored_rows: Batch


class JoinSide(KeyedMultiset):
    """The rows that one input has delivered, by the id of their join key.

    Both sides share one `KeyTable`. A new row is inserted on its side and probes the other, so each pair is
    found once: when the later of its rows arrives.
    """

    def __init__(
        self, columns: Iterable[Column], batch_rows: int, *, supports_retraction: bool, preserve_order: bool
    ) -> None:
        """Create an empty side that stores `columns`. `probe` yields batches of about `2 * batch_rows` pairs.

        If `preserve_order`, matches are in the order of the probing rows, which costs a copy.
        """
        super().__init__(columns, supports_retraction=supports_retraction)
        self._max_match_rows = 2 * batch_rows
        self._preserve_order = preserve_order

    def insert(self, key_ids: Integers, rows: Batch, weight: int = INSERTION) -> None:
        """Store `rows` under `key_ids` or, with a `weight` of `RETRACTION`, remove them."""
        self.apply_changes(key_ids, rows, np.full(rows.length, weight))

    def probe(self, key_ids: Integers, rows: Batch) -> Iterator[MatchedRows]:
        """Yield `rows` paired with each stored row that has their `key_ids`, in non-empty batches."""
        matches = self.scan_groups(key_ids, self._max_match_rows, preserve_order=self._preserve_order)
        for stored_rows, probe_indices in matches:
            yield MatchedRows(rows.select(probe_indices), stored_rows)
