"""Truncated event time, such as `date_trunc('day', ts)`.

No row enters a bucket that the watermark has passed, so state that is keyed by such a bucket can expire.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedopt.common.duckdb_connection import run_query
from fedopt.common.stored_schema import stored_as
from fedopt.plan.expressions import Call, Column, Constant, Expression, to_sql
from fedopt.plan.time_domain import MAX_CLOCK_CHANGE, MAX_EVENT_TIME, MIN_WATERMARK

type _Times = NDArray[np.int64]


@stored_as("Bucket", value="value", time="time", offset="offset")
@dataclass(frozen=True, slots=True)
class TimeBucket:
    """The expression `value`, which truncates the event-time column `time`."""

    value: Call
    time: Column
    offset: int = -1
    """The entry of `time` in `TimeAttributes.offsets`."""

    def floor_to_end(self, times: _Times) -> _Times:
        """Return the last bucket end at or before each of `times`, which is the start of its own bucket."""
        type_name = "TIMESTAMPTZ" if self.time.type.is_zoned else "TIMESTAMP"
        return np.minimum(self._evaluate(f"CAST({{}} AS {type_name})", times), times)

    def get_min_open_bucket(self, watermark: int) -> int:
        """Return the minimum bucket value of a row that arrives after `watermark`, in epoch microseconds."""
        min_time = watermark + self.offset + 1
        if self.time.type.is_zoned:
            # Where clocks go back, a later time can lie in an earlier bucket.
            min_time -= MAX_CLOCK_CHANGE
        return int(self._evaluate("{}", np.array([min_time]))[0])

    def _evaluate(self, template: str, times: _Times) -> _Times:
        """Return `value` for each of `times`, all in epoch microseconds, by running a DuckDB query.

        `template` is SQL with `{}` for `value`. A NULL result, or a time beyond `MAX_EVENT_TIME` in
        magnitude, gives `MIN_WATERMARK`.
        """
        is_in_range = np.abs(times) <= MAX_EVENT_TIME
        if not is_in_range.any():
            return np.full(len(times), MIN_WATERMARK)
        # A cast to a coarser timestamp could round the time up, into the next bucket.
        time_sql = "make_timestamptz(micros)" if self.time.type.is_zoned else "make_timestamp(micros)"
        if self.time.type.name == "DATE":
            time_sql += "::DATE"
        value_sql = template.format(to_sql(self.value, lambda _: time_sql))
        tables = {"times": pa.table({"micros": np.where(is_in_range, times, 0)})}
        result = run_query(f"SELECT epoch_us({value_sql}) FROM times", tables, self.value.context)
        return np.where(is_in_range, result.column(0).fill_null(MIN_WATERMARK).to_numpy(), MIN_WATERMARK)


def match_time_bucket(value: Expression) -> TimeBucket | None:
    """Return `value` as a bucket if it truncates a time column, and otherwise None.

    Truncations are `date_trunc` and `time_bucket` with constant options, and casts to DATE. They may nest.
    """
    match value:
        case Call(name="date_trunc" | "datetrunc" | "time_bucket", arguments=(Constant(), operand, *options)):
            if not all(isinstance(option, Constant) for option in options):
                return None
        case Call(name="cast", arguments=(operand,)) if value.type.name == "DATE":
            pass
        case _:
            return None
    if isinstance(operand, Column):
        return TimeBucket(value, operand) if operand.type.is_temporal else None
    inner_bucket = match_time_bucket(operand)
    return TimeBucket(value, inner_bucket.time) if inner_bucket else None
