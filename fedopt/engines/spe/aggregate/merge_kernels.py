"""Merges partial aggregates. A *state* is a row of 64-bit words, and an array of states is a matrix."""

from enum import IntEnum

import numpy as np

from fedopt.errors import ExecutionError
from fedopt.execution.batch import Booleans, Integers
from fedopt.state.jit import (
    INTEGER,
    INTEGERS,
    MATRIX,
    READ_BOOLEANS,
    READ_INTEGERS,
    READ_MATRIX,
    compile_inline,
    compile_kernel,
    unsigned,
)

_MIN_INT64 = -(2**63)
# The words of a state of `ADD_INT128`, and those of a state of `MOMENTS`. Checkpoints store both layouts.
_LOW, _HIGH = range(2)
_COUNT, _MEAN, _SQUARES = range(3)
_OVERFLOW_MESSAGE = "A sum overflows 128 bits."


class MergeFunction(IntEnum):
    """An associative operation `⊕` on states, with an identity."""

    ADD = 0
    ADD_FLOAT = 1
    MAX = 2
    ADD_INT128 = 3
    """A state is a 128-bit integer, low word first."""
    MOMENTS = 4
    """A state is the count, the mean and the sum of squared deviations, all as doubles."""

    @property
    def identity(self) -> int:
        """The value of every word of the identity state."""
        return _MIN_INT64 if self is MergeFunction.MAX else 0

    def create_identity_states(self, state_count: int) -> Integers:
        """Return a matrix of `state_count` empty aggregate states, which are neutral in a merge."""
        word_count = {MergeFunction.ADD_INT128: 2, MergeFunction.MOMENTS: 3}.get(self, 1)
        return np.full((state_count, word_count), self.identity)

    def merge(
        self,
        output: Integers,
        output_indices: Integers,
        left: Integers,
        left_indices: Integers,
        right: Integers,
        right_indices: Integers,
    ) -> None:
        """Set `output[output_indices[i]] = left[left_indices[i]] ⊕ right[right_indices[i]]` for each `i`.

        The steps run in order, so the arrays may be the same and a step may read an earlier one's result.
        Raises `ExecutionError` if a 128-bit sum overflows.
        """
        if _merge_states(self.value, output, output_indices, left, left_indices, right, right_indices):
            raise ExecutionError(_OVERFLOW_MESSAGE)

    def accumulate(self, output: Integers, output_indices: Integers, states: Integers) -> None:
        """Apply `output[output_indices[i]] ⊕= states[i]` for each `i`.

        Raises `ExecutionError` if a 128-bit sum overflows.
        """
        if self is MergeFunction.ADD and _is_broadcast(states):
            _add_constant(output.reshape(-1), output_indices, states[0, 0])
        elif _accumulate_states(self.value, output, output_indices, states):
            raise ExecutionError(_OVERFLOW_MESSAGE)

    def mask_nulls(self, is_valid: Booleans, states: Integers) -> Integers:
        """Return a copy of `states` with the identity where `is_valid` is false."""
        masked_states = np.empty_like(states)
        _mask_states(is_valid, states, self.identity, masked_states)
        return masked_states

    def reduce_segments(self, states: Integers, starts: Integers) -> Integers:
        """Return the merged state of each segment `states[starts[i] : starts[i + 1]]`.

        `starts` must be strictly ascending from 0. The last segment extends to the end of `states`.
        """
        if self is MergeFunction.ADD:
            if _is_broadcast(states):
                return np.outer(np.diff(starts, append=len(states)), states[0])
            return np.add.reduceat(states, starts)
        if self is MergeFunction.MAX:
            return np.maximum.reduceat(states, starts)
        if self is MergeFunction.ADD_FLOAT:
            with np.errstate(all="ignore"):
                return np.add.reduceat(states.view(np.float64), starts).view(np.int64)
        segment_indices = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(states)))
        merged_states = self.create_identity_states(len(starts))
        self.accumulate(merged_states, segment_indices, states)
        return merged_states


def _is_broadcast(states: Integers) -> bool:
    """Return whether `states` is a view that repeats one state."""
    return len(states) > 0 and not states.strides[0]


@compile_kernel(INTEGERS, READ_INTEGERS, INTEGER)
def _add_constant(output: Integers, output_indices: Integers, amount: int) -> None:
    """Add `amount` to `output[index]` for each occurrence of `index` in `output_indices`."""
    for row in range(len(output_indices)):
        output[unsigned(output_indices[row])] += amount


@compile_kernel(READ_BOOLEANS, READ_MATRIX, INTEGER, MATRIX)
def _mask_states(is_valid: Booleans, states: Integers, identity: int, output: Integers) -> None:
    """Write `np.where(is_valid, states, identity)` to `output`, without a branch for NULLs to mispredict."""
    width = states.shape[1]
    words = states.reshape(-1)
    output_words = output.reshape(-1)
    for word in range(width):
        for row in range(len(is_valid)):
            index = unsigned(row * width + word)
            output_words[index] = ((words[index] ^ identity) & -np.int64(is_valid[row])) ^ identity


@compile_inline
def _get_index(indices: Integers | None, step: int) -> np.uint64:
    """Return `indices[step]`, or `step` if `indices` is None, as an unsigned integer."""
    if indices is None:
        return unsigned(step)
    return unsigned(indices[step])


@compile_inline
def _run_merge_steps(
    function: int,
    output: Integers,
    output_indices: Integers,
    left: Integers,
    left_indices: Integers,
    right: Integers,
    right_indices: Integers | None,
) -> bool:
    """Set `output[output_indices[i]] = left[left_indices[i]] ⊕ right[right_indices[i]]` for each `i`.

    `function` is the `MergeFunction` value of ⊕. The steps run in order. If `right_indices` is None, step `i`
    reads `right[i]`. Return whether a 128-bit sum overflowed.
    """
    # Flat arrays and unsigned indices save each access a multiplication and a test for a negative index.
    output_rows, left_rows = output_indices.view(np.uint64), left_indices.view(np.uint64)
    output_words, left_words, right_words = output.reshape(-1), left.reshape(-1), right.reshape(-1)
    overflow_bits = 0
    if function == MergeFunction.ADD:
        for step in range(len(output_rows)):
            right_row = _get_index(right_indices, step)
            output_words[output_rows[step]] = left_words[left_rows[step]] + right_words[right_row]
    elif function == MergeFunction.MAX:
        for step in range(len(output_rows)):
            right_row = _get_index(right_indices, step)
            output_words[output_rows[step]] = max(left_words[left_rows[step]], right_words[right_row])
    elif function == MergeFunction.ADD_FLOAT:
        output_sums = output_words.view(np.float64)
        left_sums, right_sums = left_words.view(np.float64), right_words.view(np.float64)
        for step in range(len(output_rows)):
            right_row = _get_index(right_indices, step)
            output_sums[output_rows[step]] = left_sums[left_rows[step]] + right_sums[right_row]
    elif function == MergeFunction.ADD_INT128:
        for step in range(len(output_rows)):
            left_row, right_row = left_rows[step], _get_index(right_indices, step)
            left_high, right_high = left[left_row, _HIGH], right[right_row, _HIGH]
            low = left[left_row, _LOW] + right[right_row, _LOW]
            carry = np.uint64(low) < np.uint64(left[left_row, _LOW])
            high = left_high + right_high + carry
            overflow_bits |= (left_high ^ high) & (right_high ^ high)
            output_row = output_rows[step]
            output[output_row, _LOW] = low
            output[output_row, _HIGH] = high
    else:  # The pairwise update of Chan, Golub and LeVeque.
        output_moments = output.view(np.float64)
        left_moments, right_moments = left.view(np.float64), right.view(np.float64)
        for step in range(len(output_rows)):
            left_row, right_row = left_rows[step], _get_index(right_indices, step)
            count, right_count = left_moments[left_row, _COUNT], right_moments[right_row, _COUNT]
            mean, right_mean = left_moments[left_row, _MEAN], right_moments[right_row, _MEAN]
            squares, right_squares = left_moments[left_row, _SQUARES], right_moments[right_row, _SQUARES]
            if count == 0:
                mean = right_mean
            elif right_count:
                mean_shift = (right_mean - mean) * right_count / (count + right_count)
                squares += (right_mean - mean) * mean_shift * count
                mean += mean_shift
            output_row = output_rows[step]
            output_moments[output_row, _COUNT] = count + right_count
            output_moments[output_row, _MEAN] = mean
            output_moments[output_row, _SQUARES] = squares + right_squares
    return overflow_bits < 0


@compile_kernel(INTEGER, MATRIX, READ_INTEGERS, READ_MATRIX, READ_INTEGERS, READ_MATRIX, READ_INTEGERS)
def _merge_states(
    function: int,
    output: Integers,
    output_indices: Integers,
    left: Integers,
    left_indices: Integers,
    right: Integers,
    right_indices: Integers,
) -> bool:
    """Set `output[output_indices[i]] = left[left_indices[i]] ⊕ right[right_indices[i]]` for each `i`.

    `function` is the `MergeFunction` value of ⊕. The steps run in order. Return whether a 128-bit sum
    overflowed.
    """
    return _run_merge_steps(function, output, output_indices, left, left_indices, right, right_indices)


@compile_kernel(INTEGER, MATRIX, READ_INTEGERS, READ_MATRIX)
def _accumulate_states(function: int, output: Integers, output_indices: Integers, states: Integers) -> bool:
    """Merge the aggregate state `states[i]` into `output[output_indices[i]]` for each `i`.

    `function` is the `MergeFunction` value to merge with. Return whether a 128-bit sum overflowed.
    """
    return _run_merge_steps(function, output, output_indices, output, output_indices, states, None)
