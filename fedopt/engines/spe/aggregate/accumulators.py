"""For each partial aggregate function: how a row becomes a state, and a merged state a result."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedopt.engines.spe.aggregate.merge_kernels import MergeFunction
from fedopt.errors import ExecutionError
from fedopt.execution.batch import Batch, Integers, from_numpy
from fedopt.plan.expressions import Call, Column
from fedopt.state.arrays import get_validity
from fedopt.state.fixed_width import (
    convert_sort_key_bits,
    encode_sort_keys,
    get_raw_values,
    to_arrow,
    to_float64,
)
from fedopt.state.jit import INTEGER, INTEGERS, READ_INTEGERS, compile_kernel

_COUNT_OF_ONE = np.ones((1, 1), np.int64)


class Accumulator(NamedTuple):
    """An aggregate function as a monoid over states."""

    merge_function: MergeFunction
    lift: Callable[[Batch], Integers]
    """Returns a state for each row. That of a row whose `operand` is NULL is arbitrary."""
    finalize: Callable[[Integers, pa.Buffer | None], pa.Array]
    """Returns the result of each merged state, given the validity bitmap of the results."""
    operand: Column | None
    """The result is NULL if this column is NULL in every row. None if the result is never NULL."""

    def compute_states(self, batch: Batch) -> Integers:
        """Return the state of each row of `batch`, which is the identity where `operand` is NULL."""
        states = self.lift(batch)
        is_valid = get_validity(batch.get_array(self.operand)) if self.operand else None
        return states if is_valid is None else self.merge_function.mask_nulls(is_valid, states)


def create_accumulator(call: Call) -> Accumulator:
    """Return the accumulator of the partial aggregate `call`, which the SPE must support."""
    operands = [argument for argument in call.arguments if isinstance(argument, Column)]
    match call.name:
        case "count" | "count_star":
            return create_count_accumulator(operands[0] if operands else None)
        case "total":
            return _create_count_sum_accumulator(operands[0], call.type.arrow)
        case "sum" if operands[0].type.is_float:
            return _create_float_sum_accumulator(operands[0], call.type.arrow)
        case "sum":
            return _create_int128_sum_accumulator(operands[0], call.type.arrow)
        case "var_pop":
            return _create_variance_accumulator(operands[0])
        case "pooled_variance":
            count, _, mean, variance = operands[:4]
            return _create_pooled_variance_accumulator(count, mean, variance)
    return _create_min_max_accumulator(operands[0], is_min=call.name in ("min", "bool_and"))


def create_count_accumulator(operand: Column | None) -> Accumulator:
    """Return an accumulator that counts the non-NULL values of `operand`, or all rows if that is None."""

    def lift(batch: Batch) -> Integers:
        is_valid = get_validity(batch.get_array(operand)) if operand else None
        if is_valid is None:
            return np.broadcast_to(_COUNT_OF_ONE, (batch.length, 1))
        return _as_states(is_valid.astype(np.int64))

    return Accumulator(MergeFunction.ADD, lift, lambda states, _: from_numpy(states, pa.int64()), None)


def _create_count_sum_accumulator(counts: Column, result_type: pa.DataType) -> Accumulator:
    """Return an accumulator that adds partial `counts`. Unlike `sum`, it gives 0 for no rows."""

    def lift(batch: Batch) -> Integers:
        return _as_states(get_raw_values(batch.get_array(counts)))

    return Accumulator(MergeFunction.ADD, lift, partial(_view_states, result_type), None)


def _create_float_sum_accumulator(operand: Column, result_type: pa.DataType) -> Accumulator:
    def lift(batch: Batch) -> Integers:
        return _as_states(to_float64(batch.get_array(operand), copy=False))

    return Accumulator(MergeFunction.ADD_FLOAT, lift, partial(_view_states, result_type), operand)


def _create_int128_sum_accumulator(operand: Column, result_type: pa.DataType) -> Accumulator:
    """Return an accumulator that adds the integers or decimals in `operand` as 128-bit integers.

    Its `finalize` raises `ExecutionError` if a sum exceeds the precision of `result_type`.
    """

    def lift(batch: Batch) -> Integers:
        array = batch.get_array(operand)
        values = get_raw_values(array)
        if pa.types.is_decimal(array.type):
            return _as_states(values)
        sign_mask = -1 if values.dtype.kind == "i" else 0
        words = np.empty(2 * len(values), np.int64)
        _widen_to_int128(values.astype(np.int64, copy=False), sign_mask, words)
        return words.reshape(-1, 2)

    def finalize(states: Integers, validity_bitmap: pa.Buffer | None) -> pa.Array:
        try:
            sums = from_numpy(states, result_type, validity_bitmap)
            sums.validate(full=True)
        except pa.ArrowInvalid as error:
            raise ExecutionError("A sum overflows 38 digits.") from error
        return sums

    return Accumulator(MergeFunction.ADD_INT128, lift, finalize, operand)


def _create_variance_accumulator(operand: Column) -> Accumulator:
    """Return an accumulator for the population variance of `operand`."""

    def lift(batch: Batch) -> Integers:
        return _build_moments(1, to_float64(batch.get_array(operand), copy=False), 0)

    return Accumulator(MergeFunction.MOMENTS, lift, _finalize_variance, operand)


def _create_pooled_variance_accumulator(count: Column, mean: Column, variance: Column) -> Accumulator:
    """Return an accumulator for the population variance of the union of several samples.

    Each input row summarizes one sample by its `count`, `mean` and population `variance`.
    """

    def lift(batch: Batch) -> Integers:
        return _build_moments(
            to_float64(batch.get_array(count), copy=False),
            to_float64(batch.get_array(mean), copy=False),
            to_float64(batch.get_array(variance), copy=False),
        )

    return Accumulator(MergeFunction.MOMENTS, lift, _finalize_variance, variance)


def _create_min_max_accumulator(operand: Column, *, is_min: bool) -> Accumulator:
    """Return an accumulator for the minimum of `operand` if `is_min`, and otherwise for its maximum.

    A state is a 64-bit sort key, complemented if `is_min`, so that `MergeFunction.MAX` serves either.
    """
    arrow_type = operand.type.arrow

    def lift(batch: Batch) -> Integers:
        sort_keys = _as_states(encode_sort_keys(batch.get_array(operand)))
        return ~sort_keys if is_min else sort_keys

    def finalize(states: Integers, validity_bitmap: pa.Buffer | None) -> pa.Array:
        bits = convert_sort_key_bits(~states if is_min else states, arrow_type)[:, 0]
        values = bits.view(np.float64) if operand.type.is_float else bits
        with np.errstate(invalid="ignore"):
            return to_arrow(values, arrow_type, validity_bitmap)

    return Accumulator(MergeFunction.MAX, lift, finalize, operand)


def _as_states(values: NDArray[np.generic]) -> Integers:
    """Return an int64 matrix that views the bytes of `values`, with one row per value."""
    return values.view(np.int64).reshape(len(values), -1)


def _view_states(result_type: pa.DataType, states: Integers, validity_bitmap: pa.Buffer | None) -> pa.Array:
    """Reinterpret the words of `states` as an Arrow array of `result_type`."""
    return from_numpy(states, result_type, validity_bitmap)


@compile_kernel(READ_INTEGERS, INTEGER, INTEGERS)
def _widen_to_int128(values: Integers, sign_mask: int, words: Integers) -> None:
    """Write the low and the high word of each value to `words`. `sign_mask` is -1 if signed, else 0."""
    for row in range(len(values)):
        value = values[row]
        words[2 * row] = value
        words[2 * row + 1] = (value >> 63) & sign_mask


def _build_moments(
    counts: NDArray[np.float64] | int, means: NDArray[np.float64], variances: NDArray[np.float64] | int
) -> Integers:
    """Return `MergeFunction.MOMENTS` states for samples with `counts`, `means` and population `variances`."""
    moments = np.empty((len(means), 3))
    with np.errstate(all="ignore"):
        moments[:, 0] = counts
        moments[:, 1] = means
        moments[:, 2] = np.multiply(counts, variances)
    return moments.view(np.int64)


def _finalize_variance(states: Integers, validity_bitmap: pa.Buffer | None) -> pa.Array:
    """Return the population variance of each of the `MergeFunction.MOMENTS` `states`."""
    counts, means, squares = states.view(np.float64).T
    # As in DuckDB, an infinity among several values gives NaN, and a single one gives 0.
    variances = np.where(np.isfinite(means) | (counts == 1), squares / np.maximum(counts, 1), np.nan)
    return from_numpy(variances, pa.float64(), validity_bitmap)
