"""`Plan`: a planned query, which can be explained, costed and executed."""

import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from fedopt.api.compiled_query import CompiledQuery, compile_query
from fedopt.api.explain_analyze import analyze_plan
from fedopt.api.options import check_run_options
from fedopt.api.result import Result
from fedopt.catalog.source_opener import SourceOpener
from fedopt.checkpoints.checkpoint import QueryFingerprint
from fedopt.checkpoints.storage import CheckpointStorage
from fedopt.costs.cost import Cost
from fedopt.errors import OptionError, sanitize_exception_chain
from fedopt.explain.explanation import Explanation
from fedopt.explain.model import PlacedOperator
from fedopt.optimizer.plan_search import PhysicalPlan
from fedopt.optimizer.statistics.input_rates import parse_rates, resolve_rates, validate_rate_names
from fedopt.optimizer.validate_streaming import validate_streaming_plan
from fedopt.plan.event_time import StateScope
from fedopt.plan.nodes import collect_scans
from fedopt.plan.physical.job_graph import SINGLE_QUERY_NAME
from fedopt.runtime.backend import BackendFactory
from fedopt.runtime.dataflow import Dataflow
from fedopt.runtime.execution_config import ExecutionConfig
from fedopt.runtime.metrics.server import parse_metrics_address
from fedopt.runtime.planning import build_dataflow
from fedopt.runtime.recovery import RecoveryManager
from fedopt.sinks.registry import create_sink_factories, validate_output_paths
from fedopt.sinks.sink import SinkFactory

if TYPE_CHECKING:
    from fedopt.explain.batch_schedule import ScheduleEntry, ScheduleExplanation


class _RunnablePlan(NamedTuple):
    """A plan that suits the inputs of a run, with the opener of their sources."""

    plan: Plan
    source_opener: SourceOpener


class Plan:
    """A query with a join order, and an engine for each operator. `fedopt.optimize()` creates it.

    A query over tables at sites is explained as a schedule of stages and transfers.
    """

    def __init__(self, compiled: CompiledQuery, *, can_reoptimize: bool = True) -> None:
        self._compiled = compiled
        self._can_reoptimize = can_reoptimize
        self._costed_plan, self._placement = compiled.physical_plan

    @cached_property
    def cost(self) -> Cost:
        """The estimated cost at `rates` or, for a query over tables at sites, the cost of its schedule."""
        if self._compiled.batch_target:
            return self._compiled.batch_target.explain().cost
        return replace(
            self._compiled.physical_plan.cost, seconds=self._costed_plan.estimate_seconds(self._placement)
        )

    @property
    def operators(self) -> tuple[PlacedOperator, ...] | tuple[ScheduleEntry, ...]:
        """The operators in topological order. A DuckDB fragment and its MIG are one operator."""
        return self._explanation.operators

    @property
    def rates(self) -> Mapping[str, float]:
        """The rows per second of each stream, at which the costs hold."""
        return self._costed_plan.rates

    @cached_property
    def max_rate(self) -> float:
        """The highest input rate that the plan is predicted to sustain, in rows per second of all streams."""
        return self._costed_plan.estimate_max_rate(self._placement)

    @property
    def destination(self) -> SinkFactory | None:
        """The target of the query's `INSERT INTO`, if it has one."""
        return self._compiled.bound.destination

    def alternatives(self) -> Iterator[Plan]:
        """Yield the other placements of the same operators, best first. They are never re-optimized."""
        for placement in self._costed_plan.problem.enumerate_by_rank():
            if placement != self._placement:
                physical_plan = PhysicalPlan(self._costed_plan, placement)
                yield Plan(replace(self._compiled, physical_plan=physical_plan), can_reoptimize=False)

    def at(self, rates: Mapping[str, float]) -> Plan:
        """Return the same join order and placement, costed at `rates`, in rows per second by input."""
        costed_plan = self._costed_plan
        catalog = self._compiled.planner.catalog
        declared_rates = parse_rates(rates)
        validate_rate_names(declared_rates, catalog)
        scans = collect_scans(costed_plan.logical_plan.root)
        all_rates = resolve_rates(
            declared_rates, scans, costed_plan.estimator, catalog, is_unbounded=costed_plan.is_rate_limited
        )
        costed_plan = replace(
            costed_plan, rates=all_rates, is_rate_limited=costed_plan.is_rate_limited or bool(declared_rates)
        )
        compiled = replace(self._compiled, physical_plan=PhysicalPlan(costed_plan, self._placement))
        return Plan(compiled, can_reoptimize=self._can_reoptimize)

    def execute(
        self,
        inputs: Mapping[str, object] | None = None,
        *,
        changes: bool | None = None,
        as_live: bool = False,
        paced: bool = False,
        adapt: bool | None = None,
        sink: object = None,
        checkpoint: str | os.PathLike[str] | None = None,
        keep_open: bool = False,
        rebuild: bool = False,
        metrics_port: int | None = None,
        metrics_host: str | None = None,
    ) -> Result:
        """Return the lazy result of the query. Nothing runs until it is read.

        Args:
            inputs: Other data for some of the inputs that the plan was made for.
            changes: As for `optimize()`. If it differs from the value there, the query is planned again.
            as_live: Whether to apply watermark delays to bounded input, and so drop its late rows.
            paced: Whether to limit bounded input to the plan's `rates`.
            adapt: Whether to switch to a clearly better plan during the run. By default, if input is live.
            sink: A function, a file or a directory that also receives the rows, or a list of these.
            checkpoint: A directory for checkpoints. If it already has one, the run resumes from there.
            keep_open: Whether to leave windows open at the end of the input, for another input to continue.
            rebuild: Whether a changed query may resume from the checkpoint, at its oldest open window.
            metrics_port: The port on which to serve the run's status to Prometheus.
            metrics_host: The address on which to serve it. By default, loopback.
        """
        check_run_options(checkpoint, keep_open, rebuild)
        metrics_address = parse_metrics_address(metrics_host, metrics_port)
        with sanitize_exception_chain():
            plan, source_opener = self._adapt_to_run(inputs, changes, keep_open=keep_open)
            config = ExecutionConfig(
                plan._costed_plan.config, as_live=as_live, keep_open=keep_open, adapt=adapt
            )
            dataflow = plan._build_dataflow(source_opener, config, paced=paced)
            create_backend = plan._create_backend_factory()
        compiled = plan._compiled
        catalog = compiled.planner.catalog
        sink_factories = create_sink_factories(plan.destination, sink)
        validate_output_paths(
            sink_factories, dataflow.sources, is_continuous=not dataflow.config.batch_config.is_batch_mode
        )
        recovery = None if checkpoint is None else RecoveryManager(CheckpointStorage(checkpoint), rebuild)
        fingerprint = None
        if recovery:
            fingerprint = QueryFingerprint.from_plan(compiled.bound.query, changes=catalog.changes)
        return Result(
            plan._costed_plan.logical_plan,
            dataflow,
            source_opener=source_opener,
            planner=compiled.planner if plan._can_reoptimize else None,
            create_backend=create_backend,
            sink_factories=sink_factories,
            recovery=recovery,
            fingerprint=fingerprint,
            metrics_address=metrics_address,
            database=catalog.database,
        )

    def analyze(self, seconds: float | None = None) -> Explanation | ScheduleExplanation:
        """Run the query without writing anything, and return the measurements beside the predictions.

        Args:
            seconds: The time after which the input ends. By default, 10 if it is live or has `rates`.
        """
        compiled = self._compiled
        if compiled.batch_target:
            return compiled.batch_target.analyze()
        with sanitize_exception_chain():
            source_opener = SourceOpener(compiled.planner.catalog)
            config = ExecutionConfig(self._costed_plan.config)
            dataflow = self._build_dataflow(source_opener, config, paced=self._costed_plan.is_rate_limited)
        queries = {SINGLE_QUERY_NAME: self._costed_plan.logical_plan}
        return analyze_plan(
            compiled.physical_plan,
            queries,
            dataflow,
            seconds,
            profile_name=compiled.planner.options.profile_name,
            create_backend=self._create_backend_factory(),
        )

    def to_text(self, *, sql: bool = False) -> str:
        """Return the explanation as text. With `sql`, it includes the statements that DuckDB runs."""
        return self._explanation.to_text(sql=sql)

    def to_json(self) -> str:
        """Return the explanation as JSON text."""
        return self._explanation.to_json()

    def to_html(self) -> str:
        """Return the explanation as one self-contained page."""
        return self._explanation.to_html()

    def __repr__(self) -> str:
        return repr(self._explanation)

    def _repr_html_(self) -> str:
        return self._explanation._repr_html_()

    @cached_property
    def _explanation(self) -> Explanation | ScheduleExplanation:
        """The predicted schedule of a batch query over sites, or else the operators and their costs."""
        if self._compiled.batch_target:
            return self._compiled.batch_target.explain()
        profile_name = self._compiled.planner.options.profile_name
        return Explanation(self._costed_plan, self._placement, profile_name=profile_name)

    def _adapt_to_run(
        self, inputs: Mapping[str, object] | None, changes: bool | None, *, keep_open: bool
    ) -> _RunnablePlan:
        """Return a plan that is valid for these arguments of `execute`, with the opener of its sources.

        The query is planned again if `changes` or `keep_open` changes its mode, if `inputs` replaces data at
        sites, or if `_supports_unbounded` rejects the sources. Otherwise the plan is `self`.
        """
        request = self._compiled.request
        catalog = self._compiled.planner.catalog
        if inputs and catalog.is_distributed:  # The new inputs may be at other sites.
            plan = Plan(compile_query(replace(request, inputs=catalog.merge_inputs(inputs))))
            return plan._adapt_to_run(None, changes, keep_open=keep_open)

        source_opener = SourceOpener(catalog, inputs)
        scans = collect_scans(self._costed_plan.logical_plan.root)
        unbounded_names = [
            name for name, source in source_opener.open_sources(scans).items() if source.is_unbounded
        ]
        changes = request.changes if changes is None else bool(changes)
        kept_open = request.kept_open
        if keep_open and not kept_open:
            unbounded_inputs = {catalog.get_entry(name).name for name in unbounded_names}
            kept_open = catalog.find_inputs_to_keep_open(scans) - unbounded_inputs
        is_same_mode = changes == request.changes and bool(kept_open) == bool(request.kept_open)
        if is_same_mode and self._supports_unbounded(unbounded_names):
            return _RunnablePlan(self, source_opener)
        request = replace(request, inputs=catalog.merge_inputs(inputs), changes=changes, kept_open=kept_open)
        return Plan(compile_query(request))._adapt_to_run(None, None, keep_open=keep_open)

    def _supports_unbounded(self, unbounded_names: Collection[str]) -> bool:
        """Return whether the plan is valid if exactly the sources `unbounded_names` are unbounded.

        A source's boundedness may differ from that at planning time only if it is scanned as a stream, and no
        streaming stage has unbounded state or emits retractions.
        """
        catalog = self._compiled.planner.catalog
        depends_on_end = any(
            stage.state_scope is StateScope.UNBOUNDED or stage.node.emits_retractions
            for stage in self._costed_plan.stages
            if not stage.node.is_table
        )
        for scan in collect_scans(self._costed_plan.logical_plan.root):
            planned_source = catalog.get_source(scan.source)
            has_changed = (scan.source in unbounded_names) != bool(
                planned_source and planned_source.is_unbounded
            )
            if has_changed and (depends_on_end or not scan.is_stream):
                return False
        return True

    def _build_dataflow(
        self, source_opener: SourceOpener, config: ExecutionConfig, *, paced: bool
    ) -> Dataflow:
        """Open the sources, build the plan's dataflow, and validate the plan for the unbounded sources.

        `paced` limits bounded input to `rates`, and raises `OptionError` if the plan is not rate-limited.
        """
        dataflow = build_dataflow(self._compiled.physical_plan, source_opener, config, paced=paced)
        unbounded_names = [name for name, source in dataflow.sources.items() if source.is_unbounded]
        validate_streaming_plan(
            self._costed_plan.logical_plan, self._costed_plan.stages, unbounded_names, as_live=config.as_live
        )
        if paced and not self._costed_plan.is_rate_limited:
            raise OptionError("A paced run needs rates. Give them to optimize(), or use plan.at(rates).")
        return dataflow

    def _create_backend_factory(self) -> BackendFactory | None:
        """Return the factory of the backend that runs on the sites, or None for a run in this process."""
        target = self._compiled.streaming_target or self._compiled.batch_target
        return target.create_backend_factory() if target else None
