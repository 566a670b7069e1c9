"""The columns, filters and limit that the runtime pushes down into the scan of a source."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import pyarrow as pa

from fedopt.execution.batch_config import DEFAULT_BATCH_ROWS

type FilterOperator = Literal["=", "<>", "<", "<=", ">", ">=", "in", "is null", "is not null"]


class ValueStatistics(NamedTuple):
    """What is known about the values of one column in a block of rows. None means unknown."""

    row_count: int
    null_count: int | None = None
    lower_bound: Any = None
    """An inclusive bound of the values other than NULL and NaN, in the form of `to_comparable`."""
    upper_bound: Any = None


def to_comparable(value: pa.Scalar) -> Any:
    """Return a Python value that orders as `value` does in SQL: ticks for a time, and UTF-8 for text."""
    if pa.types.is_temporal(value.type):
        return value.value
    python_value = value.as_py()
    return python_value.encode() if isinstance(python_value, str) else python_value


@dataclass(frozen=True)
class ColumnFilter:
    """A comparison of one column with constants, with SQL semantics.

    NULL passes only `is null`. Text compares by its UTF-8 bytes. NaN is greater than every number.
    """

    column: str
    operator: FilterOperator
    values: tuple[pa.Scalar, ...] = ()
    """One constant for a comparison, and any number for `in`. They have the column's type, and none is
    NULL or NaN."""

    def matches_value(self, value: pa.Scalar) -> bool:
        """Return False if a row with `value` in the column is certain to fail the filter."""
        if not value.is_valid:
            return self.can_match(ValueStatistics(row_count=1, null_count=1))
        bound = to_comparable(value)
        return self.can_match(ValueStatistics(1, 0, bound, bound))

    def can_match(self, statistics: ValueStatistics) -> bool:
        """Return False if `statistics` prove that every row of their block fails the filter."""
        if self.operator == "is null":
            return statistics.null_count != 0
        if statistics.null_count == statistics.row_count:
            return False
        if self.operator == "is not null":
            return True
        return any(self._can_match_constant(to_comparable(value), statistics) for value in self.values)

    def _can_match_constant(self, constant: Any, statistics: ValueStatistics) -> bool:
        """Return False if the bounds of `statistics` prove that every comparison with `constant` fails."""
        lower_bound, upper_bound = statistics.lower_bound, statistics.upper_bound
        if lower_bound is None or upper_bound is None:
            return True
        if isinstance(constant, float):
            if self.operator in ("<>", ">", ">="):  # NaN passes these, and the bounds do not reveal it.
                return True
            if math.isnan(lower_bound) or math.isnan(upper_bound):  # Old writers store NaN as a bound.
                return True
        match self.operator:
            case "<":
                return bool(lower_bound < constant)
            case "<=":
                return bool(lower_bound <= constant)
            case ">":
                return bool(upper_bound > constant)
            case ">=":
                return bool(upper_bound >= constant)
            case "<>":
                return not lower_bound == constant == upper_bound
            case _:
                return bool(lower_bound <= constant <= upper_bound)


@dataclass(frozen=True)
class ScanRequest:
    """The parameters of one pass over a source.

    `filters` and `limit` are advisory: the plan applies them again, so a source may ignore them.
    """

    columns: Sequence[str]
    batch_rows: int = DEFAULT_BATCH_ROWS
    """The maximum row count of a batch."""
    filters: Sequence[ColumnFilter] = ()
    """A conjunction over `columns`. The source may skip any row that fails one of them."""
    limit: int | None = None
    """The number of leading rows that are needed. It is never combined with `filters`."""
    preserves_row_numbers: bool = False
    """Whether rows may be skipped only if `SourceBatch.skipped_row_count` reports them."""
    non_null_columns: Collection[str] = ()
    """The columns in which NULL or an infinite time is an error, so that such a row must not be skipped."""
    next_columns: Sequence[str] = ()
    """For a prescan: the columns of the pass that follows, which the source may cache."""

    @property
    def can_skip_silently(self) -> bool:
        """Whether a row that fails `filters` may be skipped without being counted or checked."""
        return not self.preserves_row_numbers and not self.non_null_columns
