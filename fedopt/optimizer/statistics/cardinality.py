"""Cardinality estimation: the rows and keys that each node of a logical plan produces."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedopt.catalog.identifiers import normalize_keys, to_identifier
from fedopt.connectors.batch_utils import SAMPLE_ROWS
from fedopt.execution.batch import Batch
from fedopt.optimizer.statistics import sampling
from fedopt.optimizer.statistics.column_statistics import ColumnStatistics
from fedopt.optimizer.statistics.declared import DeclaredStatistics
from fedopt.optimizer.statistics.distinct_count import estimate_collision_probability
from fedopt.optimizer.statistics.estimate import (
    DEFAULT_DURATION_SECONDS,
    CardinalityEstimate,
    SampleProvider,
    estimate_partition,
    estimate_scan,
    merge_estimates,
)
from fedopt.optimizer.statistics.join_cardinality import JoinCardinalityEstimator, JoinInputStatistics
from fedopt.plan.event_time import StateScope, StreamKind
from fedopt.plan.expressions import Column, Expression
from fedopt.plan.fingerprints import compute_fingerprint
from fedopt.plan.nodes import (
    Aggregate,
    AsOfJoin,
    ExchangePartition,
    Filter,
    Gather,
    Join,
    JoinType,
    Limit,
    Node,
    Over,
    Project,
    Rename,
    Scan,
    SessionWindow,
    Sort,
    TableToStream,
    TimeBounds,
    Union,
    Upsert,
    Window,
    ZonedWindow,
)
from fedopt.plan.time_domain import SECOND

_MIN_ROW_COUNT = 1e-9
_MAX_ROW_COUNT = 1e30
_MIN_ANTI_JOIN_SELECTIVITY = 0.1


class CardinalityEstimator:
    """Estimates plan nodes bottom-up, and caches the results. Streams count rows per second of event time."""

    def __init__(
        self,
        sources: Mapping[str, SampleProvider | None],
        declared: Mapping[str, DeclaredStatistics],
        corrections: Mapping[str, Mapping[str, float]],
    ) -> None:
        """`sources` and `declared` are keyed by input name. `corrections` are those of a `Profile`."""
        self.column_statistics = ColumnStatistics()
        self._sources = normalize_keys(sources)
        self._declared = normalize_keys(declared)
        self._corrections = corrections
        self._estimates: dict[Node, CardinalityEstimate] = {}
        self._observed_row_counts: dict[object, float] = {}

    def estimate(self, node: Node) -> CardinalityEstimate:
        """Return the estimated output of `node`, after calibrated corrections and observed row counts.

        The result is cached, and its sample is registered in `column_statistics`.
        """
        if node not in self._estimates:
            correction = self.get_corrections(node).get("rows", 1)
            estimate = _scale_row_count(node, self._estimate_node(node), correction)
            if self._observed_row_counts and _get_result_key(node) in self._observed_row_counts:
                factor = self._observed_row_counts[_get_result_key(node)] / estimate.row_count
                estimate = replace(estimate, match_count=estimate.match_count * factor)
                estimate = _scale_row_count(node, estimate, factor)
            self._estimates[node] = estimate
            self.column_statistics.register_sample(estimate)
        return self._estimates[node]

    def set_table_contents(self, table: Node, rows: Batch) -> None:
        """Use the loaded `rows` of `table` in place of an estimate."""
        stride = math.ceil(max(rows.length, 1) / SAMPLE_ROWS)
        sample = rows.select(np.arange(0, rows.length, stride)).materialize()
        self._estimates[table] = CardinalityEstimate(
            max(rows.length, _MIN_ROW_COUNT), sample, rows.length, duration_seconds=1
        )
        self.column_statistics.register_sample(self._estimates[table])

    def set_observed_row_count(self, node: Node, row_count: float) -> None:
        """Override the estimated `row_count` of `node`, and of any other order of the same inner joins.

        For a stream, `row_count` is per second of event time. A node that is already estimated does not
        change.
        """
        self._observed_row_counts[_get_result_key(node)] = max(row_count, _MIN_ROW_COUNT)

    def scale_row_count(self, node: Node, factor: float) -> None:
        """Multiply the cached row count of `node` by `factor`.

        Existing estimates of its consumers do not change.
        """
        self._estimates[node] = _scale_row_count(node, self.estimate(node), factor)

    def get_corrections(self, node: Node) -> Mapping[str, float]:
        """Return the calibrated factors for `node`: for its `rows`, and for its work in each engine."""
        return self._corrections.get(compute_fingerprint(node), {}) if self._corrections else {}

    def get_variable_widths(self, column: Column) -> list[float]:
        """Return the mean bytes of `column`, or of each struct field, where the width is not fixed."""
        return self.column_statistics.get_variable_widths(column)

    def estimate_row_bytes(self, columns: Iterable[Column]) -> float:
        """Return the mean size in Arrow of a row of `columns`, whose nodes should have been estimated."""
        return sum(map(self.column_statistics.estimate_value_bytes, columns))

    def estimate_rows_per_window(self, node: Node) -> float:
        """Return the rows of `node` in one window, or all of its rows if it has no windows."""
        return self.estimate(node).row_count * self.estimate_window_seconds(node)

    def estimate_window_seconds(self, node: Node, *, whole_input: bool = False) -> float:
        """Return the seconds of event time between windows of `node`, at most the input's duration.

        If `node` has no windows or `whole_input` is set, return the input's duration. A table counts as one
        second, and an unbounded input as `DEFAULT_DURATION_SECONDS`.
        """
        if node.time_attributes.kind is StreamKind.WINDOWS and not whole_input:
            return min(node.time_attributes.step / SECOND, self.estimate(node).duration_seconds)
        if node.is_table:
            return 1
        seconds = self.estimate(node).duration_seconds
        return seconds if seconds < math.inf else DEFAULT_DURATION_SECONDS

    def estimate_distinct_count(
        self, node: Node, columns: Sequence[Column], seconds: float | None = None
    ) -> float:
        """Return the distinct combinations of `columns` in `seconds` of event time of `node`, at least 1.

        `seconds` defaults to `estimate_window_seconds`. Window bounds among `columns` are ignored.
        """
        if node.time_attributes.kind is StreamKind.WINDOWS:
            columns = [column for column in columns if column not in node.time_attributes.offsets]
        while isinstance(node, Rename):
            columns = [node.column_mapping[column] for column in columns]
            node = node.input
        estimate = self.estimate(node)
        seconds = self.estimate_window_seconds(node) if seconds is None else seconds
        distinct_count = self.column_statistics.estimate_distinct_count(estimate, columns, seconds)
        return max(min(distinct_count, estimate.row_count * seconds), 1)

    def estimate_join_input(self, node: Node, keys: Mapping[int, Column]) -> JoinInputStatistics:
        """Return the statistics of one window of `node`, as an input that is joined on `keys`.

        `keys` are indexed by class of equal columns. Their distinct counts are shrunk until their product is
        the count of the composite key, because they may be correlated.
        """
        counts = {index: self.estimate_distinct_count(node, [column]) for index, column in keys.items()}
        log_product = math.fsum(map(math.log, counts.values()))
        if log_product:
            composite_count = self.estimate_distinct_count(node, list(keys.values()))
            exponent = min(math.log(composite_count) / log_product, 1)
            counts = {index: count**exponent for index, count in counts.items()}
        return JoinInputStatistics(self.estimate_rows_per_window(node), counts)

    def _estimate_node(self, node: Node) -> CardinalityEstimate:
        """Estimate `node` from its inputs by its type, without the cache, corrections or observed row counts.

        A type without a formula inherits the estimate of its first input.
        """
        if isinstance(node, Scan):
            identifier = to_identifier(node.source)
            declared = self._declared.get(identifier, DeclaredStatistics())
            self.column_statistics.declare_columns(node.columns, declared)
            return estimate_scan(node, self._sources.get(identifier), declared)
        if not node.inputs:
            return CardinalityEstimate(1)
        estimate = replace(self.estimate(node.input), key_count=0, match_count=0, decode_work={})
        match node:
            case Filter(inputs=(Over(rank_limit=int()),)):
                return estimate  # The estimate of a top-N already excludes these rows.
            case Filter():
                return self._estimate_filter(node.conditions, estimate)
            case Project():
                return estimate.extend_sample(node.computed)
            case Rename():
                self.column_statistics.rename_columns(node.column_mapping)
                return estimate.rename_sample(node.column_mapping)
            case Window():
                return estimate.scale(node.windows.mean_windows_per_row)
            case ZonedWindow() if not node.zoned_windows.is_sliced:
                return estimate.scale(node.zoned_windows.windows.mean_windows_per_row)
            case SessionWindow():
                return self._estimate_session(node, estimate)
            case Over():
                return self._estimate_limit_per_key(node.input, node.keys, node.rank_limit, estimate)
            case Upsert():
                return self._estimate_limit_per_key(
                    node.input, node.keys, None if node.is_continuous else 1, estimate
                )
            case TableToStream():
                return replace(
                    estimate.scale(1 / DEFAULT_DURATION_SECONDS), duration_seconds=DEFAULT_DURATION_SECONDS
                )
            case Union():
                row_count = sum(self.estimate(branch).row_count for branch in node.inputs)
                return estimate.scale(row_count / estimate.row_count).rename_sample(node.get_input_mapping(0))
            case ExchangePartition():
                return estimate_partition(estimate, node)
            case Gather():
                return merge_estimates(list(map(self.estimate, node.inputs)))
            case AsOfJoin():
                right_keys = [key for _, key in node.keys]
                return replace(estimate, key_count=self.estimate_distinct_count(node.inputs[1], right_keys))
            case Join(time_bounds=TimeBounds(lower=int(min_micros), upper=max_micros)) if (
                node.state_scope is StateScope.TIME_ORDERED
            ):
                return self._estimate_interval_join(node, estimate, (max_micros - min_micros + 1) / SECOND)
            case Aggregate():
                return self._estimate_aggregate(node, estimate)
            case Join():
                return self._estimate_join(node, estimate)
            case Limit(count=int(count)) if node.is_table:
                return replace(estimate, row_count=min(estimate.row_count, count))
            case Sort() if node.limit is not None:
                return replace(
                    estimate,
                    row_count=min(estimate.row_count, node.limit / self.estimate_window_seconds(node.input)),
                )
        return estimate

    def _estimate_filter(
        self, conditions: Sequence[Expression], estimate: CardinalityEstimate
    ) -> CardinalityEstimate:
        """Return the input `estimate` with its row count and sample reduced by each of `conditions` in turn.

        A selectivity is the declared one, else the one measured on the sample, else the default.
        """
        for condition in conditions:
            sample = estimate.sample
            filtered_sample = sampling.try_filter(condition, sample)
            selectivity = self.column_statistics.get_declared_selectivity(condition)
            if not selectivity and sample and filtered_sample:
                is_complete = abs(sample.length - estimate.row_count) <= 0.5
                smoothing = 0 if is_complete else 0.5
                passing_count = max(filtered_sample.length + smoothing, 0.5)
                selectivity = passing_count / max(sample.length + smoothing, 0.5)
            selectivity = selectivity or self.column_statistics.estimate_default_selectivity(condition)
            estimate = replace(estimate.scale(selectivity), sample=filtered_sample or sample)
        return estimate

    def _estimate_limit_per_key(
        self, input_node: Node, keys: Sequence[Column], limit: int | None, estimate: CardinalityEstimate
    ) -> CardinalityEstimate:
        """Return `estimate`, which is that of `input_node`, reduced to `limit` rows per value of `keys`.

        If `limit` is None or 0, only `key_count` is set.
        """
        key_count = self.estimate_distinct_count(input_node, keys)
        fraction = min(key_count * limit / self.estimate_rows_per_window(input_node), 1) if limit else 1
        return replace(estimate, row_count=estimate.row_count * fraction, key_count=key_count)

    def _estimate_aggregate(self, node: Aggregate, estimate: CardinalityEstimate) -> CardinalityEstimate:
        """Return the output of `node`, one row per group and window, given the `estimate` of its input."""
        window = node.input
        period = self.estimate_window_seconds(window)
        rows_per_window = estimate.row_count * period
        if (
            not isinstance(window, Window)
            or window.windows.is_tumbling
            or estimate.duration_seconds == math.inf
        ):
            group_count = min(self.estimate_distinct_count(window, node.keys), rows_per_window)
            return replace(estimate, row_count=group_count / period, key_count=group_count)
        # Hopping windows extend past both ends of a bounded input, where they are not full.
        slide_seconds = window.windows.slide / SECOND
        overhang_seconds = (window.windows.mean_windows_per_row - 1) * slide_seconds
        filled_fraction = min(estimate.duration_seconds / (overhang_seconds + slide_seconds), 1)
        group_count = self.estimate_distinct_count(window, node.keys, period * filled_fraction)
        window_factor = min(1 + overhang_seconds / estimate.duration_seconds, rows_per_window / group_count)
        return replace(estimate, row_count=group_count * window_factor / period, key_count=group_count)

    def _estimate_session(self, node: SessionWindow, estimate: CardinalityEstimate) -> CardinalityEstimate:
        """Return the output of `node`, given the `estimate` of its input.

        With fused aggregates there is one row per session, assuming that the rows of each key arrive as a
        Poisson process. Otherwise the row count is unchanged.
        """
        key_count = self.estimate_distinct_count(node.input, node.keys)
        if node.computed is None:
            return replace(estimate, key_count=key_count)
        gap_probability = math.exp(-estimate.row_count / key_count * node.gap / SECOND)
        sessions_per_row = min(gap_probability + key_count / self.estimate_rows_per_window(node.input), 1)
        return replace(estimate, row_count=estimate.row_count * sessions_per_row, key_count=key_count)

    def _estimate_interval_join(
        self, join: Join, left: CardinalityEstimate, interval_seconds: float
    ) -> CardinalityEstimate:
        """Return the output of `join`, where each `left` row can match `interval_seconds` of right rows."""
        key_count = self._estimate_join_key_count(join)
        fanout = (
            self.estimate(join.inputs[1]).row_count
            * interval_seconds
            * self._estimate_match_probability(join)
        )
        output_ratio = self._estimate_output_ratio(join.join_type, fanout, join.residual_conditions)
        return replace(
            left,
            row_count=left.row_count * output_ratio,
            key_count=key_count,
            match_count=left.row_count * fanout,
        )

    def _estimate_join(self, join: Join, left: CardinalityEstimate) -> CardinalityEstimate:
        """Return the output of a `join` other than an interval join, given its `left` input's estimate.

        The fanout is measured by joining the samples if the right input is a fully sampled table. Otherwise
        it is the right rows per window times the match probability.
        """
        left_node, right_node = join.inputs
        right = self.estimate(right_node)
        sample = left.sample
        is_right_complete = (
            right_node.is_table and right.sample and abs(right.sample.length - right.row_count) <= 1
        )
        key_ids = (
            sampling.assign_join_key_ids(join.non_window_keys, sample, right.sample)
            if is_right_complete
            else None
        )
        if key_ids and sample and right.sample:
            sample, fanout = sampling.join_sample(sample, right.sample, key_ids, join.join_type)
        else:
            fanout = self.estimate_rows_per_window(right_node) * self._estimate_match_probability(join)
        if join.time_attributes.kind is StreamKind.WINDOWS and not join.is_lookup:
            fanout *= left_node.time_attributes.step / join.time_attributes.step
        output_ratio = self._estimate_output_ratio(join.join_type, fanout, join.conditions)
        return replace(
            left.scale(min(output_ratio, 1)),
            row_count=left.row_count * output_ratio,
            sample=sample,
            key_count=self.estimate_rows_per_window(right_node),
            match_count=left.row_count * fanout,
        )

    def _estimate_join_key_count(self, join: Join) -> float:
        """Return the distinct values of the key of `join` in one window, which is 1 / its selectivity."""
        inputs = []
        for side, node in enumerate(join.inputs):
            keys = {index: pair[side] for index, pair in enumerate(join.non_window_keys)}
            inputs.append(self.estimate_join_input(node, keys))
        return float(JoinCardinalityEstimator(inputs).estimate_key_count(0b11))

    def _estimate_match_probability(self, join: Join) -> float:
        """Return the probability that a left and a right row have equal keys, which skew raises."""
        probability = 1 / self._estimate_join_key_count(join)
        left, right = map(self.estimate, join.inputs)
        if left.is_aggregated or right.is_aggregated:
            return probability
        key_ids = sampling.assign_join_key_ids(join.non_window_keys, left.sample, right.sample)
        return max(probability, estimate_collision_probability(*key_ids)) if key_ids else probability

    def _estimate_output_ratio(
        self, join_type: JoinType, fanout: float, conditions: Iterable[Expression]
    ) -> float:
        """Return the output rows per left row, if `fanout` right rows match it before `conditions`."""
        match_count = fanout * math.prod(map(self.column_statistics.estimate_default_selectivity, conditions))
        match join_type:
            case JoinType.LEFT:
                return max(match_count, 1)
            case JoinType.SEMI:
                return min(match_count, 1)
            case JoinType.ANTI:
                return max(1 - match_count, _MIN_ANTI_JOIN_SELECTIVITY)
        return match_count


def _get_result_key(node: Node) -> object:
    """Return a key that is equal for all orders of the same inner joins."""
    return node.column_set if isinstance(node, Join) and node.join_type is JoinType.INNER else node


def _scale_row_count(node: Node, estimate: CardinalityEstimate, factor: float) -> CardinalityEstimate:
    """Return `estimate` with `row_count` times `factor`, clamped to `[_MIN_ROW_COUNT, _MAX_ROW_COUNT]`.

    If `node` is a `Filter`, `represented_rows` is scaled too.
    """
    row_count = min(max(estimate.row_count * factor, _MIN_ROW_COUNT), _MAX_ROW_COUNT)
    return replace(estimate.scale(factor) if isinstance(node, Filter) else estimate, row_count=row_count)
