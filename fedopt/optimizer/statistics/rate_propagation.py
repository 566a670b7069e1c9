"""Converts estimates in event time to rates per second of wall-clock time, for given input rates."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fedopt.catalog.identifiers import Identifier, to_identifier
from fedopt.costs.cost import WorkUnits
from fedopt.costs.rates import EdgeRates, StageRates
from fedopt.engines.spe.specs.aggregate import MAX_RETAINED_KEYS
from fedopt.engines.spe.window_assigner import LARGE_WINDOW_ROWS
from fedopt.execution.batch_config import BatchConfig
from fedopt.optimizer.statistics.cardinality import CardinalityEstimator
from fedopt.plan.event_time import StateScope, StreamKind
from fedopt.plan.nodes import (
    Aggregate,
    BaseJoin,
    Exchange,
    MultiQueryRoot,
    Over,
    Scan,
    SessionWindow,
    TableToStream,
)
from fedopt.plan.physical.stages import Edge, Stage
from fedopt.plan.time_domain import SECOND

_CACHE_HORIZON_ROWS = 200_000
"""The keys of this many consecutive rows compete for the CPU cache."""


class _OutputRates(NamedTuple):
    rates: EdgeRates
    revisited_row_rate: float = 0
    """For an incremental stage, the old and new rows per second in the groups that its input touches."""


class _KeyUsage(NamedTuple):
    hot_key_count: float
    """The number of equally frequent keys that would occupy as much of the cache."""
    new_key_rate: float
    """The keys inserted into the hash table per second of event time."""


def estimate_stage_rates(
    stages: Sequence[Stage],
    estimator: CardinalityEstimator,
    rates: Mapping[str, float],
    config: BatchConfig,
    flush_rate: float,
) -> dict[Stage, StageRates]:
    """Return the rates into and out of each of `stages`, which must be in topological order.

    Args:
        rates: The rows per second of each stream, by `Scan.source`.
        flush_rate: How many times per second a rate-limited source emits the rows that it has. It is 0 for
            input that is read at full speed, which fills every batch.
    """
    propagator = _RatePropagator(estimator, rates, config, flush_rate)
    stage_rates: dict[Stage, StageRates] = {}
    for stage in stages:
        stage_rates[stage] = propagator.estimate_stage(stage, stage_rates)
    run_rate = max(estimate.run_rate for estimate in stage_rates.values())
    for stage in stages:
        if stage.node.is_table:
            stage_rates[stage] = replace(
                stage_rates[stage],
                run_rate=run_rate,
                key_count=estimator.estimate_rows_per_window(stage.node),
            )
    return stage_rates


class _RatePropagator:
    """Estimates the stages of one plan, producers first."""

    def __init__(
        self,
        estimator: CardinalityEstimator,
        rates: Mapping[str, float],
        config: BatchConfig,
        flush_rate: float,
    ) -> None:
        self._estimator = estimator
        self._source_rates = rates
        self._config = config
        self._flush_rate = flush_rate
        self._charged_decode_work: dict[Identifier, dict[str, float]] = defaultdict(dict)

    def estimate_stage(self, stage: Stage, producer_rates: Mapping[Stage, StageRates]) -> StageRates:
        """Return the rates of `stage`, given `producer_rates`, which must include each of its stream inputs.

        Call this once per stage: only the first scan of a source is charged for the decoding that scans
        share.
        """
        estimate = self._estimator.estimate(stage.node)
        inputs = {
            edge: self._estimate_edge(edge, producer_rates[edge.producer].output)
            for edge in stage.stream_edges
        }
        output, revisited_row_rate = self._estimate_output(stage, inputs)
        key_usage = self._estimate_key_usage(stage)
        return StageRates(
            inputs=inputs,
            output=output,
            key_count=estimate.key_count,
            match_rate=estimate.match_count * output.event_time_speed / SECOND,
            is_rate_limited=self._flush_rate > 0,
            revisited_row_rate=revisited_row_rate,
            # Start-up costs have no bearing on whether a rate-limited plan keeps up.
            run_rate=0 if self._flush_rate else output.event_time_speed / SECOND / estimate.duration_seconds,
            decode_work=self._charge_decode_work(stage),
            text_bytes=self._estimator.get_variable_widths,
            hot_key_count=key_usage.hot_key_count,
            new_key_rate=key_usage.new_key_rate * output.event_time_speed / SECOND,
        )

    def _estimate_edge(self, edge: Edge, producer: EdgeRates) -> EdgeRates:
        """Return the rates on `edge`: those of its `producer`, or one partition's share after an exchange."""
        partition = edge.exchange_partition
        if not partition:
            return producer
        fraction = (
            self._estimator.estimate(partition).row_count
            / self._estimator.estimate(partition.exchange).row_count
        )
        return replace(
            producer,
            row_rate=producer.row_rate * fraction,
            batch_rate=producer.batch_rate / partition.exchange.parallelism,
        )

    def _charge_decode_work(self, stage: Stage) -> WorkUnits:
        """Return the work per row of decoding the stream that `stage` scans, and record that work as charged.

        Work charged to earlier scans of the source is subtracted. The result is empty for any other stage.
        """
        node = stage.node
        if node.is_table or not isinstance(node, Scan):
            return {}
        charged_work = self._charged_decode_work[to_identifier(node.source)]
        work = {}
        for feature, units in self._estimator.estimate(node).decode_work.items():
            work[feature] = max(units - charged_work.get(feature, 0), 0)
            charged_work[feature] = charged_work.get(feature, 0) + work[feature]
        return work

    def _estimate_output(self, stage: Stage, inputs: Mapping[Edge, EdgeRates]) -> _OutputRates:
        """Return the output rates of `stage`, given those of its stream `inputs`. A table's are zero."""
        node = stage.node
        if node.is_table:
            return _OutputRates(EdgeRates(0, 0, 0, 0))
        match node:
            case Scan():
                return _OutputRates(self._estimate_scan_output(node))
            case MultiQueryRoot():
                row_rate = sum(rates.row_rate for rates in inputs.values())
                batch_rate = sum(rates.batch_rate for rates in inputs.values())
                return _OutputRates(EdgeRates(row_rate, batch_rate, 0, 0))
            case Exchange():
                (rates,) = inputs.values()
                batch_rate = rates.batch_rate * node.parallelism if node.keys else rates.batch_rate
                return _OutputRates(replace(rates, batch_rate=min(batch_rate, rates.row_rate)))
            case TableToStream():
                # At this speed, converting the table adds nothing to the costs.
                estimate = self._estimator.estimate(node)
                run_rate = 1 / SECOND / estimate.duration_seconds
                return _OutputRates(
                    EdgeRates(estimate.row_count / SECOND, run_rate, run_rate, event_time_speed=1)
                )
        return self._estimate_operator_output(stage, inputs)

    def _estimate_scan_output(self, scan: Scan) -> EdgeRates:
        """Return the row, batch and watermark rates and the event-time speed of the stream `scan`."""
        estimate = self._estimator.estimate(scan)
        row_rate = self._source_rates[scan.source]
        if self._flush_rate:
            min_batch_rate = min(row_rate, self._flush_rate)
        else:  # However short a bounded input is, it has one batch and one watermark.
            min_batch_rate = row_rate / max(estimate.row_count * estimate.duration_seconds, 1)
        batch_rate = max(row_rate / self._config.batch_rows, min_batch_rate)
        watermark_rate = max(row_rate / self._config.source_watermark_rows, min_batch_rate)
        return EdgeRates(row_rate, batch_rate, watermark_rate, row_rate / estimate.row_count * SECOND)

    def _estimate_operator_output(self, stage: Stage, inputs: Mapping[Edge, EdgeRates]) -> _OutputRates:
        """Return the output rates of the operator `stage`, at the event-time speed of its fastest input.

        Retractions count as rows. Watermarks are limited to one per window, or one per run for a blocking
        stage.
        """
        node = stage.node
        estimate = self._estimator.estimate(node)
        speed = max(rates.event_time_speed for rates in inputs.values())
        row_rate = estimate.row_count * speed / SECOND
        watermark_rate = max(rates.watermark_rate for rates in inputs.values())
        run_rate = speed / SECOND / estimate.duration_seconds
        revisited_row_rate = 0.0
        if node.emits_retractions or node.is_incremental:
            row_rate, revisited_row_rate = self._estimate_changes(stage, inputs, row_rate)
        elif stage.state_scope is StateScope.UNBOUNDED:
            watermark_rate = min(watermark_rate, run_rate)
        elif stage.state_scope is StateScope.WINDOW and node.time_attributes.kind is StreamKind.WINDOWS:
            if isinstance(node, Aggregate):
                watermark_rate = max(watermark_rate, row_rate / self._config.operator_watermark_rows)
            watermark_rate = min(watermark_rate, speed / node.time_attributes.step + run_rate)
        if stage.state_scope is StateScope.STATELESS:
            batch_rate = sum(rates.batch_rate for rates in inputs.values())
        else:
            batch_rate = max(watermark_rate, row_rate / self._estimate_batch_rows(stage))
        return _OutputRates(
            EdgeRates(row_rate, min(batch_rate, row_rate), watermark_rate, speed), revisited_row_rate
        )

    def _estimate_batch_rows(self, stage: Stage) -> float:
        """Return the rows in an output batch. A large window that is not aggregated stays in one batch."""
        edge = stage.edges[0]
        emits_windows = edge.window and not isinstance(stage.node, Aggregate)
        if emits_windows and self._estimator.estimate_rows_per_window(edge.node) >= LARGE_WINDOW_ROWS:
            return max(self._estimator.estimate_rows_per_window(stage.node), self._config.batch_rows)
        return self._config.batch_rows

    def _estimate_changes(
        self, stage: Stage, inputs: Mapping[Edge, EdgeRates], net_output_rate: float
    ) -> tuple[float, float]:
        """Return the changes that `stage` emits and the rows that it revisits, both per second.

        `net_output_rate` is the rate of the output rows that are never retracted.
        """
        node = stage.node
        estimator = self._estimator
        input_change_rate = sum(rates.row_rate for rates in inputs.values())
        net_input_rate = sum(
            estimator.estimate(edge.node).row_count * rates.event_time_speed / SECOND
            for edge, rates in inputs.items()
        )
        output_change_rate = net_output_rate * max(input_change_rate / net_input_rate, 1)
        if not node.is_incremental:
            return output_change_rate, 0

        mini_batch_rate = max(rates.watermark_rate for rates in inputs.values())
        mean_state_rows = sum(estimator.estimate_rows_per_window(edge.node) for edge in inputs) / 2
        touched_key_rate = 0.0
        revisited_row_rate = 0.0
        for edge, rates in inputs.items():
            keys = stage.partition_keys.inputs[stage.edges.index(edge)]
            batch_seconds = rates.event_time_speed / SECOND / mini_batch_rate
            keys_in_one_batch = estimator.estimate_distinct_count(edge.node, keys, batch_seconds)
            keys_in_two_batches = estimator.estimate_distinct_count(edge.node, keys, 2 * batch_seconds)
            touched_key_rate += keys_in_one_batch * mini_batch_rate
            # The rows of a second batch that bring no new key show what fraction of rows a batch touches.
            batch_rows = max(estimator.estimate(edge.node).row_count * batch_seconds, 1)
            touched_fraction = max(
                1 - (keys_in_two_batches - keys_in_one_batch) / batch_rows,
                keys_in_one_batch / estimator.estimate_distinct_count(edge.node, keys) / 2,
            )
            revisited_row_rate += touched_fraction * mini_batch_rate * mean_state_rows
        revisited_row_rate = max(revisited_row_rate, input_change_rate)

        if node.emits_retractions and isinstance(node, Aggregate | Over):
            rows_per_key = 1 if isinstance(node, Aggregate) else node.rank_limit or math.inf
            replaced_row_rate = min(
                touched_key_rate * rows_per_key, revisited_row_rate, input_change_rate * rows_per_key
            )
            output_change_rate = max(2 * replaced_row_rate - net_output_rate, net_output_rate)
        return output_change_rate, revisited_row_rate

    def _estimate_key_usage(self, stage: Stage) -> _KeyUsage:
        """Return the cache working set, in keys, and the insertion rate of the hash table of `stage`.

        For a table or a stage without keyed state, these are its estimated `key_count` and 0.
        """
        node = stage.node
        estimator = self._estimator
        table_key_count = estimator.estimate(node).key_count
        if node.is_table or not isinstance(node, Aggregate | Over | SessionWindow | BaseJoin):
            return _KeyUsage(table_key_count, 0)
        input_node = stage.edges[0].carried_node
        all_keys = [left for left, _ in node.keys] if isinstance(node, BaseJoin) else node.keys
        keys = [key for key in all_keys if key in input_node.column_set]
        estimate = estimator.estimate(input_node)

        def count_keys(seconds: float) -> float:
            return estimator.estimate_distinct_count(input_node, keys, seconds)

        recent_key_count = count_keys(_CACHE_HORIZON_ROWS / estimate.row_count)
        hot_key_count = recent_key_count / max(1 - (recent_key_count / _CACHE_HORIZON_ROWS) ** 2, 1e-9)
        input_seconds = estimator.estimate_window_seconds(input_node, whole_input=True)
        new_key_rate = count_keys(input_seconds) / input_seconds
        if isinstance(node, Aggregate):
            # One hash table serves all the windows between two watermarks.
            watermark_seconds = min(
                self._config.source_watermark_rows / estimate.row_count, estimate.duration_seconds
            )
            table_key_count = max(table_key_count, count_keys(watermark_seconds))
            # A large table evicts the keys that have left, and inserts them again when they return.
            period = estimator.estimate_window_seconds(node.input)
            keys_in_two_windows = count_keys(min(2 * period, estimate.duration_seconds))
            if keys_in_two_windows > MAX_RETAINED_KEYS:
                returning_keys = keys_in_two_windows - count_keys(min(period, estimate.duration_seconds))
                new_key_rate = max(new_key_rate, returning_keys / period)
        return _KeyUsage(min(hot_key_count, table_key_count), new_key_rate)
