"""The estimated output of one plan node, and its derivation from a source or from partitions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from fedopt.connectors.source import Sample
from fedopt.costs.cost import WorkUnits
from fedopt.execution.batch import Batch
from fedopt.optimizer.statistics.declared import (
    DEFAULT_ROWS_PER_SECOND,
    DEFAULT_TABLE_ROWS,
    DeclaredStatistics,
)
from fedopt.optimizer.statistics.sampling import estimate_span_seconds, try_evaluate
from fedopt.plan.expressions import Column, Expression
from fedopt.plan.nodes import ExchangePartition, Scan

DEFAULT_DURATION_SECONDS = 3_600
"""The event time that an input is assumed to cover if it has no end, or no time column."""


class SampleProvider(Protocol):
    """The part of a source that estimation uses."""

    @property
    def is_repeatable(self) -> bool:
        """Whether the source can be scanned more than once."""

    def sample(self, columns: Sequence[str]) -> Sample:
        """Return a sample of the source's rows with the named `columns`, in that order."""


@dataclass(frozen=True)
class CardinalityEstimate:
    """The estimated output of a node."""

    row_count: float
    """The row count of a table, or a stream's rows per second of event time."""
    sample: Batch | None = None
    """Source rows that have passed the filters so far. Above an aggregate they still describe its keys."""
    represented_rows: float = 0
    """The rows that `sample` stands for, in the unit of `row_count`, which it exceeds above an aggregate."""
    duration_seconds: float = math.inf
    """The event time that the input covers."""
    key_count: float = 0
    """The groups in one window of an aggregate, or the rows that a join hashes for one window."""
    match_count: float = 0
    """For a join, the pairs of rows with equal keys, in the unit of `row_count`."""
    decode_work: WorkUnits = field(default_factory=dict)
    """For a scan, the work of decoding one row."""
    span_ratio: float = 1
    """The length of the range that `sample` was drawn from, as a multiple of the sample's length."""

    @property
    def is_aggregated(self) -> bool:
        """Whether many sampled rows have been merged into one, so that their frequencies no longer apply."""
        return self.row_count <= 0.9 * self.represented_rows

    def scale(self, factor: float) -> CardinalityEstimate:
        """Return a copy with `row_count` and `represented_rows` multiplied by `factor`."""
        return replace(
            self, row_count=self.row_count * factor, represented_rows=self.represented_rows * factor
        )

    def rename_sample(self, column_mapping: Mapping[Column, Column]) -> CardinalityEstimate:
        """Return the estimate with its sample under new columns. `column_mapping` maps new ones to old."""
        if not self.sample:
            return self
        sampled_mapping = {new: old for new, old in column_mapping.items() if old in self.sample.columns}
        return replace(self, sample=self.sample.rename(sampled_mapping))

    def extend_sample(self, expressions: Mapping[Column, Expression]) -> CardinalityEstimate:
        """Return the estimate with a sampled column for each of `expressions` that can be evaluated."""
        if not self.sample:
            return self
        arrays = {column: try_evaluate(expression, self.sample) for column, expression in expressions.items()}
        evaluated = {column: array for column, array in arrays.items() if array is not None}
        return replace(self, sample=self.sample.with_columns(evaluated)) if evaluated else self


def estimate_scan(
    scan: Scan, source: SampleProvider | None, declared: DeclaredStatistics
) -> CardinalityEstimate:
    """Estimate `scan` from the `declared` statistics, then from a sample of `source`, then from defaults."""
    estimate = CardinalityEstimate(0)
    row_count = declared.rows
    density = declared.rows_per_second
    if source:
        source_sample = source.sample(list(scan.fields.values()))
        estimate = _load_sample(scan, source_sample, is_repeatable=source.is_repeatable)
        row_count = row_count or source_sample.total_rows
        density = density or _estimate_density(scan, source_sample, estimate)
    if not scan.is_stream:
        row_count = DEFAULT_TABLE_ROWS if row_count is None else row_count
        return replace(estimate, row_count=row_count, represented_rows=row_count, duration_seconds=1)
    if not density and row_count and not scan.event_times:
        density = row_count / DEFAULT_DURATION_SECONDS
    density = density or DEFAULT_ROWS_PER_SECOND
    seconds = row_count / density if row_count else math.inf
    return replace(estimate, row_count=density, represented_rows=density, duration_seconds=seconds)


def _load_sample(scan: Scan, source_sample: Sample, *, is_repeatable: bool) -> CardinalityEstimate:
    """Return an estimate of `scan` that has `source_sample` as its sample, and no row count yet.

    The sample is extended by the event times of `scan`. If it has any and the source `is_repeatable` (can be
    scanned again), the per-byte decoding work is charged for two passes.
    """
    arrays = [array.combine_chunks() for array in source_sample.table.columns]
    sample = Batch(dict(zip(scan.fields, arrays, strict=True)), source_sample.table.num_rows)
    # Bounded text with an event time is parsed twice, the first time for its watermarks.
    pass_count = 2 if scan.event_times and is_repeatable else 1
    decode_work = {
        feature: units * pass_count if feature.endswith(".byte") else units
        for feature, units in source_sample.work_units.items()
    }
    spanned_row_count = (source_sample.total_rows or 0) if source_sample.covers_input else 0
    span_ratio = max(spanned_row_count / max(sample.length, 1), 1)
    estimate = CardinalityEstimate(0, sample, decode_work=decode_work, span_ratio=span_ratio)
    return estimate.extend_sample({column: time.value for column, time in scan.event_times.items()})


def _estimate_density(scan: Scan, source_sample: Sample, estimate: CardinalityEstimate) -> float | None:
    """Return the rows of `scan` per second of its first event time, from the sample in `estimate`.

    If `source_sample` was drawn from the whole input, the input's row count is used instead of the sample's.
    Return None if `scan` has no event time, or its sampled values span no time.
    """
    sample = estimate.sample
    time_column = next(iter(scan.event_times), None)
    if sample is None or time_column is None or not sample.length or time_column not in sample.columns:
        return None
    seconds = estimate_span_seconds(sample.get_array(time_column), has_gaps=estimate.span_ratio > 2)
    if not seconds:
        return None
    if source_sample.covers_input and source_sample.total_rows:
        return source_sample.total_rows / seconds
    return sample.length / seconds


def estimate_partition(estimate: CardinalityEstimate, partition: ExchangePartition) -> CardinalityEstimate:
    """Estimate one output `partition` of an exchange whose input has `estimate`.

    The sample reveals a hot key, unless an aggregate has merged that key's rows.
    """
    exchange = partition.exchange
    sample = estimate.sample
    if not (sample and sample.length and exchange.keys and sample.columns.keys() >= set(exchange.keys)):
        return estimate.scale(1 / exchange.parallelism)
    from fedopt.state.hash_partitioning import partition_by_hash  # Its kernels are slow to load.

    partition_samples = partition_by_hash(sample, exchange.keys, exchange.parallelism)
    partition_sample = partition_samples[partition.partition_index]
    fraction = (partition_sample.length + 0.5) / (sample.length + 0.5)
    partition_estimate = replace(estimate.scale(fraction), sample=partition_sample)
    if estimate.is_aggregated:
        return replace(partition_estimate, row_count=estimate.row_count / exchange.parallelism)
    return partition_estimate


def merge_estimates(estimates: Sequence[CardinalityEstimate]) -> CardinalityEstimate:
    """Estimate the union of partitions that have the same columns."""
    samples = list(
        {id(estimate.sample): estimate.sample for estimate in estimates if estimate.sample}.values()
    )
    merged_sample = None
    if samples:
        columns = [
            column for column in samples[0].columns if all(column in other.columns for other in samples)
        ]
        merged_sample = Batch.concat([sample.project(columns) for sample in samples])
    return CardinalityEstimate(
        row_count=sum(estimate.row_count for estimate in estimates),
        sample=merged_sample,
        represented_rows=sum(estimate.represented_rows for estimate in estimates),
        duration_seconds=max(estimate.duration_seconds for estimate in estimates),
        span_ratio=estimates[0].span_ratio,
    )
