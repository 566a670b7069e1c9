"""What samples and declarations tell about single columns and conditions, wherever they are in a plan."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa

from fedopt.execution.batch import Batch
from fedopt.optimizer.statistics.declared import (
    DEFAULT_DISTINCT_COUNT,
    DEFAULT_SELECTIVITY,
    DeclaredStatistics,
    canonicalize_sql,
)
from fedopt.optimizer.statistics.distinct_count import DistinctCountEstimator, assign_key_ids
from fedopt.optimizer.statistics.estimate import DEFAULT_DURATION_SECONDS, CardinalityEstimate
from fedopt.optimizer.statistics.sampling import OFFSET_BYTES, measure_variable_widths
from fedopt.plan.expressions import Call, Column, Expression, collect_columns, to_sql


class _CachedDistinctCounts(NamedTuple):
    estimator: DistinctCountEstimator | None
    sample: Batch
    """Keeps alive the arrays whose ids are in the cache key."""


class ColumnStatistics:
    """The declared statistics and the first sample of each column."""

    def __init__(self) -> None:
        self._declarations: dict[Column, DeclaredStatistics] = {}
        self._first_estimates: dict[Column, CardinalityEstimate] = {}
        """The first estimate whose sample had the column. A join keeps only its left input's sample."""
        self._variable_widths: dict[Column, list[float]] = {}
        self._distinct_counts: dict[tuple[int, ...], _CachedDistinctCounts] = {}

    def declare_columns(self, columns: Iterable[Column], declared: DeclaredStatistics) -> None:
        """Record `declared`, the user's statistics of one input, for each of that input's `columns`."""
        self._declarations |= dict.fromkeys(columns, declared)

    def rename_columns(self, column_mapping: Mapping[Column, Column]) -> None:
        """Give renamed columns their declared statistics. `column_mapping` maps new columns to old."""
        for new_column, old_column in column_mapping.items():
            if old_column in self._declarations:
                self._declarations[new_column] = self._declarations[old_column]

    def register_sample(self, estimate: CardinalityEstimate) -> None:
        """Use the sample in `estimate` for the statistics of each of its columns that has no sample yet."""
        if estimate.sample:
            for column in estimate.sample.columns:
                self._first_estimates.setdefault(column, estimate)

    def get_variable_widths(self, column: Column) -> list[float]:
        """Return the mean bytes of `column`, or of each struct field, where the width is not fixed.

        The list is empty for a fixed-width column. Without a sample, each width is `DEFAULT_TEXT_BYTES`. The
        first result is cached.
        """
        if column not in self._variable_widths:
            estimate = self._first_estimates.get(column)
            sample = estimate.sample if estimate else None
            values = sample.get_array(column) if sample else pa.nulls(0, column.type.arrow)
            self._variable_widths[column] = measure_variable_widths(values)
        return self._variable_widths[column]

    def estimate_value_bytes(self, column: Column) -> float:
        """Return the mean size of a value of `column` in Arrow."""
        if widths := self.get_variable_widths(column):
            return sum(widths) + OFFSET_BYTES * len(widths)
        data_type = column.type.arrow
        if pa.types.is_struct(data_type) or data_type == pa.null():
            return float(8 * data_type.num_fields)
        return float(data_type.bit_width / 8)

    def estimate_distinct_count(
        self, estimate: CardinalityEstimate, columns: Sequence[Column], seconds: float
    ) -> float:
        """Return the distinct combinations of `columns` in `seconds` of the rows that `estimate` describes.

        Columns that are not in its sample, or that have a declared count, are assumed to be independent.
        """
        stored_columns = estimate.sample.columns if estimate.sample else {}
        sampled_columns = [
            column for column in columns if column in stored_columns and not self._get_declared_count(column)
        ]
        sampled_count = self._estimate_from_sample(estimate, sampled_columns, seconds)
        if sampled_count is None:
            return math.prod(map(self._estimate_domain_size, columns))
        other_columns = [column for column in columns if column not in sampled_columns]
        return sampled_count * math.prod(map(self._estimate_domain_size, other_columns))

    def get_declared_selectivity(self, condition: Expression) -> float | None:
        """Return the selectivity declared for `condition` on an input that it reads, or else None."""
        for column in collect_columns(condition):
            declared = self._declarations.get(column)
            if not declared or not declared.selectivity:
                continue
            if selectivity := declared.selectivity.get(canonicalize_sql(to_sql(condition))):
                return selectivity
        return None

    def estimate_default_selectivity(self, condition: Expression) -> float:
        """Return the selectivity of a `condition` that is neither declared nor evaluated on a sample.

        It is 1 / distinct count for an equality that reads one column, and otherwise `DEFAULT_SELECTIVITY`.
        """
        if isinstance(condition, Call) and condition.name == "=":
            columns = collect_columns(condition)
            if len(columns) == 1:
                return 1 / max(self._estimate_domain_size(*columns), 1)
        return DEFAULT_SELECTIVITY

    def _estimate_domain_size(self, column: Column) -> float:
        """Return the distinct count of `column`: declared, else from its first sample, else the default."""
        if declared_count := self._get_declared_count(column):
            return declared_count
        estimate = self._first_estimates.get(column)
        if estimate is None:
            return DEFAULT_DISTINCT_COUNT
        count = self._estimate_from_sample(
            estimate, [column], min(estimate.duration_seconds, DEFAULT_DURATION_SECONDS)
        )
        return DEFAULT_DISTINCT_COUNT if count is None else count

    def _get_declared_count(self, column: Column) -> float | None:
        """Return the declared distinct count of `column`, or None if there is none."""
        declared = self._declarations.get(column)
        return (
            declared.distinct.get(canonicalize_sql(column.name)) if declared and declared.distinct else None
        )

    def _estimate_from_sample(
        self, estimate: CardinalityEstimate, columns: Sequence[Column], seconds: float
    ) -> float | None:
        """Extrapolate the sample of `estimate` to the distinct count of `columns` in `seconds` of rows.

        Return None if the sample is missing or empty, `columns` is empty, or a column's type is unhashable.
        """
        sample = estimate.sample
        if not sample or not columns:
            return None
        # Many nodes share the same arrays, whose keys are then counted only once.
        cache_key = (id(sample.selection), sample.length, *(id(sample.columns[column]) for column in columns))
        if cache_key not in self._distinct_counts:
            key_ids = assign_key_ids([sample.get_array(column) for column in columns], sample.length)
            estimator = DistinctCountEstimator(key_ids) if key_ids is not None and sample.length else None
            self._distinct_counts[cache_key] = _CachedDistinctCounts(estimator, sample)
        estimator = self._distinct_counts[cache_key].estimator
        if estimator is None:
            return None
        return estimator.estimate(
            max(estimate.represented_rows, estimate.row_count) * seconds, estimate.span_ratio
        )
