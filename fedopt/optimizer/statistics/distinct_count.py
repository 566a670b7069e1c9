"""Distinct counts and key collision probabilities, estimated from a sample of consecutive runs of rows."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedopt.connectors.batch_utils import SAMPLE_RUN_COUNT
from fedopt.execution.batch import Integers, from_numpy, to_numpy

_COLLISION_CHUNK_COUNT = 4


def assign_key_ids(arrays: Sequence[pa.Array], row_count: int) -> Integers | None:
    """Return a dense id for each row's key, in order of first appearance, or None for an unhashable type.

    `arrays` are the key columns, each with `row_count` values. NULL is a value like any other.
    """
    key_ids = np.zeros(row_count, np.int64)
    for index, array in enumerate(arrays):
        try:
            value_ids = _encode_values(array)
        except pa.ArrowNotImplementedError:
            return None
        key_ids = (
            _encode_values(from_numpy(key_ids * row_count + value_ids, pa.int64())) if index else value_ids
        )
    return key_ids


def _encode_values(array: pa.Array) -> Integers:
    """Return a dense id for each value of `array`, NULL included, in order of first appearance."""
    indices = pc.dictionary_encode(array, null_encoding="encode").indices
    return to_numpy(indices.fill_null(0).cast(pa.int64()), np.int64)


class DistinctCountEstimator:
    """Estimates the number of distinct keys as a function of the number of consecutive rows.

    It counts whole keys, so their columns may be correlated. It counts each run of the sample separately,
    because the set of active keys may change over time.
    """

    def __init__(self, key_ids: Integers) -> None:
        """`key_ids` is the result of `assign_key_ids` for a sample that is not empty."""
        self._row_count = len(key_ids)
        self._run_count = min(SAMPLE_RUN_COUNT, len(key_ids))
        self._run_length = len(key_ids) / self._run_count
        run_indices = (np.arange(len(key_ids)) / self._run_length).astype(np.int64)
        key_run_ids = _encode_values(from_numpy(key_ids * self._run_count + run_indices, pa.int64()))
        first_rows = np.flatnonzero(np.diff(np.maximum.accumulate(key_run_ids), prepend=-1))
        self._first_offsets = np.sort(first_rows % self._run_length)
        """For each key of each run, the offset in the run of its first row."""
        self._row_frequencies = np.bincount(np.bincount(key_run_ids), minlength=4)
        """Element n is the number of keys that occur n times within a run."""
        self._run_frequencies = np.bincount(np.bincount(key_ids[first_rows]), minlength=self._run_count + 4)
        """Element n is the number of keys that occur in n runs."""
        self.estimate = functools.cache(self._estimate)

    def _estimate(self, row_count: float, span_ratio: float) -> float:
        """Return the estimated number of distinct keys in `row_count` consecutive input rows.

        `span_ratio` is the length of the input range from which the sample was drawn, divided by the
        sample's.
        """
        if row_count <= self._run_length:
            return max(int(self._first_offsets.searchsorted(row_count)) / self._run_count, 1)
        sample_ratio = row_count / self._row_count
        if sample_ratio <= 1:
            global_count = self._count_keys_in_runs(sample_ratio * self._run_count)
        else:
            global_count = _extrapolate_distinct_count(self._run_frequencies, sample_ratio, self._run_count)
        if self._count_keys_in_runs(self._run_count) < 1.5 * self._extrapolate_run(self._row_count):
            return global_count
        # The runs together have far more keys than one longer run would, so keys are replaced over time.
        local_count = self._extrapolate_run(row_count)
        replaced_between_runs = local_count * row_count / (span_ratio * self._run_length)
        replaced_within_runs = self._estimate_turnover() * (row_count - self._run_length)
        return min(local_count + max(replaced_between_runs, replaced_within_runs), global_count)

    def _count_keys_in_runs(self, run_count: float) -> float:
        """Return the expected distinct keys in `run_count` of the sample's runs, chosen at random.

        A run is a block of consecutive input rows.
        """
        remaining_counts = self._run_count - np.arange(self._run_count)
        miss_probabilities = np.cumprod(np.maximum(remaining_counts - run_count, 0) / remaining_counts)
        return float(self._run_frequencies[1 : self._run_count + 1] @ (1 - miss_probabilities))

    def _extrapolate_run(self, row_count: float) -> float:
        """Return the distinct keys in one sampled block of consecutive rows, if it had `row_count` rows.

        This assumes that the set of active keys does not change.
        """
        factor = row_count / self._run_length
        return _extrapolate_distinct_count(self._row_frequencies, factor, self._run_length) / self._run_count

    def _estimate_turnover(self) -> float:
        """Return the new keys per row in the second half of a run, beyond what shuffled rows would have."""
        late_count = len(self._first_offsets) - int(self._first_offsets.searchsorted(self._run_length / 2))
        shuffled_count = float(self._row_frequencies @ 0.5 ** np.arange(len(self._row_frequencies)))
        return max(late_count - shuffled_count - 2 * math.sqrt(shuffled_count), 0) / (self._row_count / 2)


def _extrapolate_distinct_count(frequencies: Integers, factor: float, draw_count: float) -> float:
    """Return the distinct keys in `factor` times `draw_count` draws, if `frequencies[n]` keys came n times.

    This is Fisher's negative binomial model, fitted to the rarest keys. It levels off for uniform keys, and
    keeps growing for skewed ones.
    """
    once, twice, thrice = frequencies[1:4].tolist()
    # The two ratios are equal if all keys are equally likely.
    first_ratio = 2 * (twice + 0.5) / max(once, 1) * draw_count / max(draw_count - 1, 1)
    second_ratio = (
        3 * max(thrice - math.sqrt(thrice), 0) / (twice + 0.5) * draw_count / max(draw_count - 2, 1)
    )
    dispersion = min(max(second_ratio - first_ratio, 1e-6), 1)
    shape = first_ratio / dispersion - 1 or 1e-9
    unseen_count = -once * math.expm1(-shape * math.log1p(dispersion * (factor - 1))) / (shape * dispersion)
    return float(frequencies[1:].sum() + unseen_count)


def estimate_collision_probability(left_ids: Integers, right_ids: Integers) -> float:
    """Return the probability that a left row and a right row have the same key id.

    Pairs from the same chunk of both samples are left out, because in a self-join they may be one row.
    """
    key_count = int(max(left_ids.max(), right_ids.max())) + 1

    def count_keys_by_chunk(key_ids: Integers) -> Integers:
        chunks = np.array_split(key_ids, _COLLISION_CHUNK_COUNT)
        return np.array([np.bincount(chunk, minlength=key_count) for chunk in chunks])

    left_counts = count_keys_by_chunk(left_ids)
    right_counts = count_keys_by_chunk(right_ids)
    same_chunk_count = int((left_counts * right_counts).sum())
    match_count = int(left_counts.sum(axis=0) @ right_counts.sum(axis=0)) - same_chunk_count
    return match_count / ((1 - 1 / _COLLISION_CHUNK_COUNT) * len(left_ids) * len(right_ids))
