"""Corrects the estimates for one query by running it on the first rows of its inputs."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from fedopt.api.compiled_query import CompiledQuery
from fedopt.calibrator.machine import ProgressCallback
from fedopt.calibrator.regression import round_significant
from fedopt.catalog.source_opener import SourceOpener
from fedopt.connectors import Source
from fedopt.connectors.batch_utils import take_first_batches
from fedopt.connectors.casting.schemas import project_schema
from fedopt.connectors.python.table_source import TableSource
from fedopt.connectors.scan import ScanRequest
from fedopt.costs.cost import is_overhead
from fedopt.costs.profile import Profile
from fedopt.errors import InputError
from fedopt.explain.model import compute_input_seconds
from fedopt.optimizer.placement.costed_plan import CostedPlan
from fedopt.optimizer.statistics.cardinality import CardinalityEstimator
from fedopt.plan.fingerprints import compute_fingerprint
from fedopt.plan.nodes import Scan, collect_scans
from fedopt.plan.physical.fragments import EngineId, Fragment
from fedopt.plan.physical.job_graph import SINGLE_QUERY_NAME
from fedopt.runtime.dataflow import Dataflow
from fedopt.runtime.execution_config import ExecutionConfig
from fedopt.runtime.metrics.analyze import measure_queries
from fedopt.runtime.metrics.stats import Stats

_INITIAL_ROW_COUNT = 32
_MAX_ROW_COUNT = 4_000_000
_MAX_GROWTH = 16
_MAX_INPUT_BYTES = 1 << 30
_MIN_MEASURED_SECONDS = 0.003
"""A shorter measurement is mostly noise."""
_MIN_WORK_FACTOR = 0.05

type _Corrections = dict[str, dict[str, float]]


class _EngineRun(NamedTuple):
    fragments: Sequence[Fragment]
    stats: Stats


class _Experiment(NamedTuple):
    """A run in each engine, on the same prefixes of the inputs."""

    sources: Mapping[str, Source]
    runs: Mapping[EngineId, _EngineRun]


def calibrate_query(compiled: CompiledQuery, seconds: float, report_progress: ProgressCallback) -> Profile:
    """Return the cost profile of `compiled`, with measured corrections for that query's rows and work.

    The query is run on growing prefixes of its inputs, within about `seconds`. `report_progress` is called
    with the fraction that is done.
    """
    costed_plan = replace(compiled.physical_plan.costed_plan, fixed_operators=())
    sources = SourceOpener(compiled.planner.catalog).open_sources(
        collect_scans(costed_plan.logical_plan.root)
    )
    _run_experiment(costed_plan, sources, 1)  # Loads the code.
    row_count = _INITIAL_ROW_COUNT
    start_time = time.monotonic()
    while True:
        experiment_start_time = time.monotonic()
        experiment = _run_experiment(costed_plan, sources, row_count)
        now = time.monotonic()
        affordable_growth = (start_time + seconds - now) / (now - experiment_start_time) / 2
        growth = min(affordable_growth, _MAX_GROWTH, _MAX_ROW_COUNT / row_count)
        input_stats = experiment.runs[EngineId.SPE].stats.inputs
        is_exhausted = all(input_stats[name].rows < row_count for name in costed_plan.rates)
        if growth < 2 or is_exhausted:
            break
        row_count = int(row_count * growth)
        report_progress(min((now - start_time) / seconds, 1))
    report_progress(1)
    corrections = _compute_corrections(costed_plan, experiment) if costed_plan.rates else {}
    return replace(costed_plan.profile, corrections={**costed_plan.profile.corrections, **corrections})


def _run_experiment(costed_plan: CostedPlan, sources: Mapping[str, Source], row_count: int) -> _Experiment:
    """Run the query once in each engine, on the first `row_count` rows of each stream in `sources`."""
    scans = collect_scans(costed_plan.logical_plan.root)
    prefixes = {scan.source: _load_prefix(scan, sources[scan.source], row_count) for scan in scans}
    return _Experiment(prefixes, {engine: _run_unfused(costed_plan, prefixes, engine) for engine in EngineId})


def _load_prefix(scan: Scan, source: Source, row_count: int) -> Source:
    """Return an in-memory source with up to the first `row_count` rows of `source`.

    It has the columns that `scan` reads. If `scan` is no stream and `source` is repeatable, `source` is
    returned unchanged. The rows of a source that can be read only once come from the sample that planning has
    buffered. Raises `InputError` if there is no row.
    """
    if not scan.is_stream and source.is_repeatable:
        return source
    columns = list(scan.fields.values()) or source.schema.names[:1]
    schema = project_schema(source.schema, columns)
    if source.is_repeatable:
        request = ScanRequest(columns, min(max(row_count, 1_024), 65_536))
        with closing(source_batch.drop_bad_rows() for source_batch in source.scan(request)) as batches:
            table = pa.Table.from_batches(take_first_batches(batches, row_count, _MAX_INPUT_BYTES), schema)
    else:
        table = source.sample(columns).table
    if not table.num_rows:
        raise InputError(f"{source.label} has no rows yet, so there is nothing to calibrate on.")
    return TableSource(source.label, table[:row_count], schema, source.options)


def _run_unfused(costed_plan: CostedPlan, sources: Mapping[str, Source], engine: EngineId) -> _EngineRun:
    """Run `costed_plan` over `sources` with each stage as a separate operator, in `engine` where possible.

    Return those operators' fragments and the measured statistics.
    """
    placement = costed_plan.problem.find_best(costed_plan.resolve_pins(engine))
    fragments = [
        Fragment(stage_engine, stage, context=costed_plan.logical_plan.context)
        for stage_engine, stage in zip(placement.engines, costed_plan.stages, strict=True)
    ]
    dataflow = Dataflow(costed_plan.build_job_graph(fragments), sources, ExecutionConfig(costed_plan.config))
    return _EngineRun(fragments, measure_queries({SINGLE_QUERY_NAME: costed_plan.logical_plan}, dataflow))


def _compute_corrections(costed_plan: CostedPlan, experiment: _Experiment) -> _Corrections:
    """Return, by subplan fingerprint, factors on the estimated rows and on each engine's work.

    Each factor compares a measurement with the estimate for the rows of `experiment`, so it holds even if
    those rows are atypical.
    """
    estimator = CardinalityEstimator(experiment.sources, {}, {})
    operator_stats = experiment.runs[EngineId.SPE].stats.operators
    corrections: _Corrections = defaultdict(dict)
    for stage in costed_plan.stages:
        node = stage.node
        if stage.is_source or node.emits_retractions or node.is_incremental:
            continue
        estimated_row_count = estimator.estimate(node).row_count * estimator.estimate_window_seconds(
            node, whole_input=True
        )
        factor = (operator_stats[stage.name].rows + 0.5) / (estimated_row_count + 0.5)
        estimator.scale_row_count(node, factor)
        corrections[compute_fingerprint(node)]["rows"] = round_significant(factor)

    rates = {
        scan.source: estimator.estimate(scan).row_count
        for scan in collect_scans(costed_plan.logical_plan.root)
        if scan.is_stream
    }
    experiment_plan = replace(costed_plan, estimator=estimator, rates=rates, is_rate_limited=False)
    for run in experiment.runs.values():
        for fragment in run.fragments:
            if work_factor := _compute_work_factor(experiment_plan, fragment, run.stats):
                corrections[compute_fingerprint(fragment.root.node)][fragment.engine.value] = work_factor
    return corrections


def _compute_work_factor(costed_plan: CostedPlan, fragment: Fragment, stats: Stats) -> float | None:
    """Return the factor on the per-row work of `fragment` that explains its time in `stats`.

    Calls and transfers are assumed to cost what the profile says. Return None for a source (its rows came
    from memory), a table, and a fragment that has no per-row work or is too short to measure.
    """
    if fragment.root.is_source or fragment.root.node.is_table:
        return None
    total_seconds = stats.operators[fragment.name].seconds
    work = costed_plan.estimate_stage_work(fragment.root, fragment.engine)
    row_cost = costed_plan.profile.price(
        {feature: units for feature, units in work.items() if not is_overhead(feature)}
    )
    if total_seconds < _MIN_MEASURED_SECONDS or not row_cost:
        return None
    predicted_cost = costed_plan.profile.price(costed_plan.estimate_work(fragment))
    measured_cost = total_seconds / compute_input_seconds(costed_plan, stats)
    excess_cost = measured_cost - predicted_cost
    # If the per-row work is a small part of the operator, it must not absorb all the noise of the rest.
    attributed_fraction = min(4 * max(row_cost, excess_cost) / max(predicted_cost, measured_cost), 1)
    return round_significant(max(1 + attributed_fraction * excess_cost / row_cost, _MIN_WORK_FACTOR))
