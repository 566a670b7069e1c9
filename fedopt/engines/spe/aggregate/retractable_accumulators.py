"""The state of one partial aggregate for every group, under insertions and possibly retractions."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedopt.engines.spe.aggregate.accumulators import (
    Accumulator,
    create_accumulator,
    create_count_accumulator,
)
from fedopt.engines.spe.aggregate.merge_kernels import MergeFunction
from fedopt.execution.batch import Batch, Booleans, Integers, from_numpy
from fedopt.execution.snapshots import Snapshot
from fedopt.plan.expressions import WEIGHT_COLUMN, Call, Column
from fedopt.state.arrays import ensure_capacity, find_non_null_rows, get_validity, to_validity_bitmap
from fedopt.state.compaction import KeyedState, KeyRemapping
from fedopt.state.fixed_width import to_float64
from fedopt.state.keyed_multiset import create_top_n_multiset
from fedopt.state.multiplicities import Multiplicities

_MANTISSA_BITS = 53
_EXPONENTS_PER_BAND = 24
_NON_FINITE_VALUES = (np.inf, -np.inf, np.nan)


class RetractableAccumulator(KeyedState):
    """The state of one partial aggregate, by group id."""

    def apply_changes(self, group_ids: Integers, batch: Batch, weights: Integers) -> None:
        """Insert or retract each row of `batch` in its group, as its weight of 1 or -1 says."""
        raise NotImplementedError

    def compute_results(self, group_ids: Integers) -> pa.Array:
        """Return the current value of the aggregate for each of `group_ids`."""
        raise NotImplementedError


def create_retractable_accumulator(
    call: Call, counters: dict[Column | None, CountAccumulator], *, supports_retraction: bool
) -> RetractableAccumulator:
    """Return the accumulator of the partial aggregate `call`.

    `counters` maps each operand to the shared counter of its non-NULL values, and None to the row counter. A
    missing counter that `call` needs is added to `counters`, and the caller must apply changes to it too.
    `supports_retraction` says whether the input can retract rows.
    """
    operands = [argument for argument in call.arguments if isinstance(argument, Column)]
    operand = operands[0] if operands else None
    if operand and call.name == "count_distinct":
        return _DistinctCountAccumulator(operand)
    is_min = call.name in ("min", "bool_and")
    is_max = call.name in ("max", "bool_or")
    if operand and (is_min or is_max) and (supports_retraction or operand.type.is_text):
        return _MinMaxAccumulator(operand, is_min=is_min, supports_retraction=supports_retraction)
    value_counter = counters.setdefault(operand, CountAccumulator(operand))
    if call.name in ("count", "count_star"):
        return value_counter
    if operand and supports_retraction and operand.type.is_float:
        return _ExactFloatSumAccumulator(operand, value_counter)
    return _MergingAccumulator(
        create_accumulator(call), value_counter, supports_retraction=supports_retraction
    )


class _GroupStates(KeyedState, stored_keys={"states": "stored"}):
    """One state of a `MergeFunction` for each group."""

    def __init__(self, merge_function: MergeFunction) -> None:
        self._merge_function = merge_function
        self.states = merge_function.create_identity_states(0)

    def reserve(self, key_count: int) -> None:
        self.states = ensure_capacity(self.states, key_count, fill=self._merge_function.identity)

    def accumulate(self, group_ids: Integers, states: Integers) -> None:
        """Merge `states[i]` into the state of the group `group_ids[i]`, for each `i`."""
        self._merge_function.accumulate(self.states, group_ids, states)

    def compact(self, remapping: KeyRemapping) -> None:
        self.states = self.states.take(remapping.old_ids, axis=0)


class _MergingAccumulator(_GroupStates, RetractableAccumulator):
    """Merges the states of an `Accumulator`. Of these, only counts and integer sums support retraction."""

    def __init__(
        self, accumulator: Accumulator, value_counter: CountAccumulator | None, *, supports_retraction: bool
    ) -> None:
        super().__init__(accumulator.merge_function)
        self._accumulator = accumulator
        self._value_counter = value_counter
        self._supports_retraction = supports_retraction

    def apply_changes(self, group_ids: Integers, batch: Batch, weights: Integers) -> None:
        states = self._accumulator.compute_states(batch)
        if self._supports_retraction and WEIGHT_COLUMN in batch.columns:
            states = _multiply_by_weights(states, weights)
        self.accumulate(group_ids, states)

    def compute_results(self, group_ids: Integers) -> pa.Array:
        validity_bitmap = None
        if self._value_counter:
            validity_bitmap = to_validity_bitmap(self._value_counter.get_counts(group_ids) > 0)
        return self._accumulator.finalize(self.states.take(group_ids, axis=0), validity_bitmap)


class CountAccumulator(_MergingAccumulator):
    """Counts the non-NULL values of `operand`, or the rows if that is None."""

    def __init__(self, operand: Column | None) -> None:
        super().__init__(create_count_accumulator(operand), None, supports_retraction=True)

    def get_counts(self, group_ids: Integers) -> Integers:
        return self.states.reshape(-1).take(group_ids)

    def mark_live_keys(self, is_live: Booleans) -> None:
        """Set `is_live`, which is indexed by group id, for each group with a positive count."""
        is_live |= self.states[: len(is_live), 0] > 0


def _multiply_by_weights(states: Integers, weights: Integers) -> Integers:
    """Return the integers in `states`, of one word or two, multiplied by `weights` of 1 or -1."""
    products = states * weights[:, None]
    if states.shape[1] == 2:
        # Negating a non-zero low word borrows from the high one.
        products[:, 1] -= (weights < 0) & (states[:, 0] != 0)
    return products


class _ExactFloatSumAccumulator(
    RetractableAccumulator, stored_keys={"_non_finite_counts": "exceptions", "_group_count": "groups"}
):
    """Adds doubles without rounding, so a retraction undoes an insertion exactly, even of a huge value.

    A double is an integer times a power of two. Each band of exponents has a 128-bit integer sum. Infinities
    and NaN are counted.
    """

    def __init__(self, operand: Column, value_counter: CountAccumulator) -> None:
        self._operand = operand
        self._value_counter = value_counter
        self._sums_by_band: dict[int, _GroupStates] = {}
        self._non_finite_counts = [_GroupStates(MergeFunction.ADD) for _ in _NON_FINITE_VALUES]
        self._group_count = 0

    def reserve(self, key_count: int) -> None:
        self._group_count = key_count
        for states in (*self._sums_by_band.values(), *self._non_finite_counts):
            states.reserve(key_count)

    def compact(self, remapping: KeyRemapping) -> None:
        self._group_count = len(remapping.old_ids)
        for states in (*self._sums_by_band.values(), *self._non_finite_counts):
            states.compact(remapping)

    def apply_changes(self, group_ids: Integers, batch: Batch, weights: Integers) -> None:
        array = batch.get_array(self._operand)
        values = to_float64(array, copy=True)
        is_valid = get_validity(array)
        if is_valid is not None:
            values[~is_valid] = 0
        is_finite = np.isfinite(values)
        if not is_finite.all():
            masks = (np.isposinf(values), np.isneginf(values), np.isnan(values))
            for counts, is_match in zip(self._non_finite_counts, masks, strict=True):
                counts.accumulate(group_ids, np.where(is_match, weights, 0)[:, None])
            values[~is_finite] = 0

        fractions, exponents = np.frexp(values)
        mantissas = (fractions * 2**_MANTISSA_BITS).astype(np.int64) * weights
        bands, shifts = np.divmod(exponents.astype(np.int64), _EXPONENTS_PER_BAND)
        # The high word takes two shifts, since one by 64 bits is undefined.
        int128_states = np.stack([mantissas << shifts, mantissas >> 1 >> (63 - shifts)], axis=1)
        min_band = bands.min()
        for band in (np.flatnonzero(np.bincount(bands - min_band)) + min_band).tolist():
            rows = np.flatnonzero(bands == band)
            sums = self._get_or_create_band_sums(band)
            sums.reserve(self._group_count)
            sums.accumulate(group_ids[rows], int128_states.take(rows, axis=0))

    def compute_results(self, group_ids: Integers) -> pa.Array:
        totals = np.zeros(len(group_ids))
        with np.errstate(over="ignore", invalid="ignore"):
            for band, sums in sorted(self._sums_by_band.items(), reverse=True):
                low, high = sums.states.take(group_ids, axis=0).T
                # `low` is read as signed, so its top bit carries into `high`.
                band_totals = (high + (low < 0)) * 2.0**64 + low
                totals += np.ldexp(band_totals, band * _EXPONENTS_PER_BAND - _MANTISSA_BITS)
            for value, counts in zip(_NON_FINITE_VALUES, self._non_finite_counts, strict=True):
                totals[counts.states[group_ids, 0] > 0] += value
        return from_numpy(
            totals, pa.float64(), to_validity_bitmap(self._value_counter.get_counts(group_ids) > 0)
        )

    def snapshot(self) -> Snapshot:
        """Return the base class's snapshot, plus the sums of each band."""
        bands = [[band, sums.snapshot()] for band, sums in self._sums_by_band.items()]
        return super().snapshot() | {"bands": bands}

    def restore(self, snapshot: Snapshot) -> None:
        super().restore(snapshot)
        for band, sums_snapshot in snapshot["bands"]:
            self._get_or_create_band_sums(band).restore(sums_snapshot)

    def _get_or_create_band_sums(self, band: int) -> _GroupStates:
        """Return the per-group sums of the exponent `band`. On new sums, the caller must call `reserve`."""
        if band not in self._sums_by_band:
            self._sums_by_band[band] = _GroupStates(MergeFunction.ADD_INT128)
        return self._sums_by_band[band]


def _drop_null_values(
    operand: Column, group_ids: Integers, batch: Batch, weights: Integers
) -> tuple[Integers, Batch, Integers]:
    """Return `group_ids`, the `operand` column of `batch`, and `weights`, where `operand` is not NULL."""
    values = batch.project([operand])
    rows = find_non_null_rows(values, [operand])
    if rows is None:
        return group_ids, values, weights
    return group_ids.take(rows), values.select(rows), weights.take(rows)


class _DistinctCountAccumulator(
    _GroupStates, RetractableAccumulator, stored_keys={"_multiplicities": "copies"}
):
    """`count(DISTINCT operand)`. It keeps the multiplicity of each value, and each group's result."""

    def __init__(self, operand: Column) -> None:
        super().__init__(MergeFunction.ADD)
        self._operand = operand
        self._multiplicities = Multiplicities([operand])

    @property
    def entry_count(self) -> int:
        return self._multiplicities.entry_count

    def count_entries(self, key_ids: Integers) -> Integers:
        """Return the number of distinct non-NULL values in each of the groups `key_ids`."""
        return self.states.reshape(-1).take(key_ids)

    def compact(self, remapping: KeyRemapping) -> None:
        self._multiplicities.compact(remapping)
        super().compact(remapping)

    def apply_changes(self, group_ids: Integers, batch: Batch, weights: Integers) -> None:
        if self._operand.type.is_float:  # Adding zero makes one value of 0.0 and -0.0.
            array = batch.get_array(self._operand)
            batch = Batch({self._operand: pc.add(array, pa.scalar(0, array.type))}, batch.length)
        group_ids, values, weights = _drop_null_values(self._operand, group_ids, batch, weights)
        if not values.length:
            return
        changes = self._multiplicities.apply_changes(group_ids, values, weights)
        for entries, increment in ((changes.added, 1), (changes.removed, -1)):
            self.accumulate(entries.group_ids, np.full((len(entries.group_ids), 1), increment))

    def compute_results(self, group_ids: Integers) -> pa.Array:
        return from_numpy(self.count_entries(group_ids), pa.int64())


class _MinMaxAccumulator(RetractableAccumulator, stored_keys={"_values": "bag"}):
    """`min` or `max` of strings, or under retraction, as the first of each group's ordered values."""

    def __init__(self, operand: Column, *, is_min: bool, supports_retraction: bool) -> None:
        self._operand = operand
        order = ((operand, "ASC" if is_min else "DESC"),)
        self._values = create_top_n_multiset([operand], order, 1, supports_retraction=supports_retraction)

    @property
    def entry_count(self) -> int:
        return self._values.entry_count

    def reserve(self, key_count: int) -> None:
        self._values.reserve(key_count)

    def count_entries(self, key_ids: Integers) -> Integers:
        return self._values.count_entries(key_ids)

    def compact(self, remapping: KeyRemapping) -> None:
        self._values.compact(remapping)

    def apply_changes(self, group_ids: Integers, batch: Batch, weights: Integers) -> None:
        self._values.apply_changes(*_drop_null_values(self._operand, group_ids, batch, weights))

    def compute_results(self, group_ids: Integers) -> pa.Array:
        first_rows = self._values.get_top_n(group_ids, 1)
        values = self._values.take(first_rows.entry_ids).get_array(self._operand)
        has_value = self.count_entries(group_ids) > 0
        return pc.take(
            values, from_numpy(np.cumsum(has_value) - 1, pa.int64(), to_validity_bitmap(has_value))
        )
