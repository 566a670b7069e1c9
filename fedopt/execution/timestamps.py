"""Converts between Arrow's dates and timestamps and event time, in microseconds since the Unix epoch."""

import time

import numpy as np
import pyarrow as pa

from fedopt.errors import InputError
from fedopt.execution.batch import Batch, Integers, find_true_rows, from_numpy, to_numpy
from fedopt.plan.expressions import Column
from fedopt.plan.physical.stages import EmitTimeMapping
from fedopt.plan.time_domain import DAY, MAX_EVENT_TIME, NULL_TIMESTAMP, SECOND

MIN_NULL_TIMESTAMP = 3 * MAX_EVENT_TIME // 2
"""After any shift by a window or join bound, `NULL_TIMESTAMP` is above this and every event time below."""

_MICROS_PER_UNIT = {"s": SECOND, "ms": 1_000, "us": 1}
_MONOTONIC_CLOCK_ORIGIN_NS = time.time_ns() - time.monotonic_ns()


def get_processing_time() -> int:
    """Return the microseconds since the Unix epoch. Unlike the system clock, this never moves backward."""
    return (_MONOTONIC_CLOCK_ORIGIN_NS + time.monotonic_ns()) // 1_000


def to_micros(array: pa.Array) -> Integers:
    """Return the dates or timestamps in `array` as microseconds, rounded down.

    A time beyond `MAX_EVENT_TIME` stays beyond it, and a NULL gives an arbitrary value.
    """
    if pa.types.is_date32(array.type):
        values = to_numpy(array, np.int32).astype(np.int64)
        scale = DAY
    elif array.type.unit == "ns":
        return to_numpy(array, np.int64) // 1_000
    else:
        values = to_numpy(array, np.int64)
        scale = _MICROS_PER_UNIT[array.type.unit]
    if scale == 1:
        return values
    return np.clip(values, -MAX_EVENT_TIME // scale - 1, MAX_EVENT_TIME // scale + 1) * scale


def to_event_times(array: pa.Array, column: Column, *, is_validated: bool) -> Integers:
    """Return the event times in `array`, which holds the values of `column`.

    A NULL or infinite value raises `InputError`, unless `is_validated` says that a source has checked the
    values already. A NULL then becomes `NULL_TIMESTAMP`.
    """
    times = to_micros(array)
    if (
        not is_validated
        and len(times)
        and (array.null_count or times.min() < -MAX_EVENT_TIME or times.max() > MAX_EVENT_TIME)
    ):
        raise InputError(f"A row has no event time: {column.name} is NULL or infinite.")
    if array.null_count:
        times = times.copy()
        times[find_true_rows(array.is_null())] = NULL_TIMESTAMP
    return times


def extract_timestamps(time_mapping: EmitTimeMapping, batch: Batch) -> Integers:
    """Return for each row of `batch` a time in microseconds that lies inside each of the row's windows.

    This is `time_mapping.column` plus `time_mapping.shift`. Raises `InputError` for a NULL or infinite time
    that no source has validated.
    """
    array = batch.get_array(time_mapping.column)
    is_validated = time_mapping.watermark_shift is not None and (
        time_mapping.is_nullable or not array.null_count
    )
    times = to_event_times(array, time_mapping.column, is_validated=is_validated)
    return times + time_mapping.shift if time_mapping.shift else times


def from_micros(times: Integers, column: Column) -> pa.Array:
    """Return `times`, in microseconds, as an array of the type of the window bound `column`.

    That type's unit is microseconds or nanoseconds, like that of DuckDB's `time + INTERVAL`.
    """
    arrow_type = column.type.arrow
    return from_numpy(times * 1_000 if arrow_type.unit == "ns" else times, arrow_type)
