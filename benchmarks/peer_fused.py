"""W1, W2 and W4 as hand-fused numba loops on one thread: an upper bound on what an engine could reach.

The loops know the ranges of keys and timestamps in advance. Their state is indexed by slice, then by SUM,
COUNT or MAX, then by plug.
"""

from collections.abc import Callable

import numba
import numpy as np
import pyarrow as pa

MICROSECONDS_PER_SECOND = 1_000_000
KEY_COLUMNS = ("house_id", "household_id", "plug_id")
SUM, COUNT, MAX = range(3)
SLICE_SECONDS = {"W1": 60, "W2": 10, "W4": 1}
SLICES_PER_WINDOW = {"W1": (), "W2": (30, 6), "W4": (300,)}
"""The length of each hopping window of a workload. W1's tumbling windows are its slices."""


@numba.njit(error_model="numpy")
def aggregate_slices(
    times, values, properties, houses, households, plugs, plug_indices, origin, length, states
):
    """Add each load reading to `states`, in slices of `length` microseconds from `origin`."""
    slice_start = slice_end = slice_index = 0
    for row in range(len(times)):
        if properties[row] == 1:
            if not slice_start <= times[row] < slice_end:
                slice_index = (times[row] - origin) // length
                slice_start = origin + slice_index * length
                slice_end = slice_start + length
            plug = plug_indices[houses[row], households[row], plugs[row]]
            states[slice_index, SUM, plug] += values[row]
            states[slice_index, COUNT, plug] += 1
            states[slice_index, MAX, plug] = max(states[slice_index, MAX, plug], values[row])


@numba.njit(error_model="numpy")
def aggregate_windows(states, slice_count, means, peaks):
    """Fill `means` and `peaks` for windows of `slice_count` slices, with the two-stacks algorithm.

    The slices form blocks of `slice_count`. A window is a suffix of one block and a prefix of the next.
    """
    suffixes = np.empty((slice_count + 1, *states.shape[1:]))
    prefix = np.empty(states.shape[1:])
    identity = np.zeros_like(prefix)
    identity[MAX] = -np.inf
    for end in range(len(means)):
        if end % slice_count == 0:
            prefix[:] = suffixes[slice_count] = identity
            for offset in range(slice_count - 1, -1, -1):
                slice_index = end - slice_count + offset
                state = states[slice_index] if 0 <= slice_index < len(states) else identity
                merge_states(suffixes[offset + 1], state, suffixes[offset])
        merge_states(prefix, states[end] if end < len(states) else identity, prefix)
        suffix = suffixes[end % slice_count + 1]
        for plug in range(prefix.shape[1]):
            total = prefix[SUM, plug] + suffix[SUM, plug]
            means[end, plug] = total / (prefix[COUNT, plug] + suffix[COUNT, plug])
            peaks[end, plug] = max(prefix[MAX, plug], suffix[MAX, plug])


@numba.njit
def merge_states(left, right, output):
    for plug in range(left.shape[1]):
        total = left[SUM, plug] + right[SUM, plug]
        count = left[COUNT, plug] + right[COUNT, plug]
        output[SUM, plug] = total
        output[COUNT, plug] = count
        output[MAX, plug] = max(left[MAX, plug], right[MAX, plug])


def prepare_workload(workload: str, readings: pa.Table) -> Callable[[], pa.Table]:
    """Return a function that runs `workload`. Every plug must have `readings` in every slice."""
    times = readings["ts"].to_numpy().view(np.int64)
    values = readings["value"].to_numpy()
    properties = readings["property"].to_numpy()
    keys = [readings[column].to_numpy() for column in KEY_COLUMNS]
    plug_indices = np.zeros([key.max() + 1 for key in keys], np.int32)
    plug_indices[*keys] = 1
    distinct_keys = [key.astype(np.int32) for key in np.nonzero(plug_indices)]
    plug_count = len(distinct_keys[0])
    plug_indices[*distinct_keys] = np.arange(plug_count)
    slice_length = SLICE_SECONDS[workload] * MICROSECONDS_PER_SECOND
    window_sizes = SLICES_PER_WINDOW[workload]
    origin = times[0] - times[0] % slice_length

    def run_workload() -> pa.Table:
        states = np.zeros(((times[-1] - origin) // slice_length + 1, 3, plug_count))
        states[:, MAX] = -np.inf
        aggregate_slices(times, values, properties, *keys, plug_indices, origin, slice_length, states)
        window_count = len(states) + min(window_sizes, default=1) - 1
        if window_sizes:
            results = np.empty((len(window_sizes), 2, window_count, plug_count))
            for slice_count, (means, peaks) in zip(window_sizes, results, strict=True):
                aggregate_windows(states, slice_count, means, peaks)
            aggregates = results.reshape(-1, window_count * plug_count)
        else:
            aggregates = (states[:, SUM] / states[:, COUNT], states[:, COUNT])
        window_ends = origin + slice_length * np.arange(1, window_count + 1)
        columns = [np.repeat(window_ends, plug_count).view("datetime64[us]")]
        columns += [np.tile(key, window_count) for key in distinct_keys]
        columns += [aggregate.ravel() for aggregate in aggregates]
        return pa.table(columns, [str(index) for index in range(len(columns))])

    return run_workload
