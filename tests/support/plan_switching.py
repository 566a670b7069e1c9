"""Forces running queries to switch to random plans at random points of their input."""

import numpy as np
import pyarrow as pa

import fedopt
from fedopt.execution.batch import Batch
from fedopt.optimizer.plan_search import PhysicalPlan
from fedopt.optimizer.reoptimization import CandidatePlan, OperatorMeasurement, RuntimeStatistics
from fedopt.runtime.adaptive.monitor import ReoptimizationMonitor
from fedopt.runtime.scheduler.task import SourceOutput, SourceTask
from support.datasets import NAMES_TABLE, generate_events
from support.oracle import assert_tables_equal, run_oracle
from support.query_grammar import WindowedQueryGenerator

SMALL_BATCH_OPTIONS = {"rates": {"events": 1e6}, "batch_rows": 4, "latency": 0.001}
"""Planning options for a rate-limited run that has many batches and hardly waits."""
SWITCH_PROBABILITY = 0.3
"""The probability that a source batch is followed by a switch."""
INTERRUPTED_RUN_COUNT = 3


def force_random_switches(monkeypatch, random):
    """Patch the runtime so that subsequent runs switch plans at points, and to plans, drawn from `random`."""
    initialize_monitor = ReoptimizationMonitor.__init__
    switch_plan = ReoptimizationMonitor.switch_plan
    run_step = SourceTask.run_step
    current_monitor = None

    def initialize_and_record_monitor(monitor, *arguments):
        nonlocal current_monitor
        initialize_monitor(monitor, *arguments)
        current_monitor = monitor

    def run_step_and_request_switch(task):
        event = run_step(task)
        if _has_rows(event) and task.is_stream and random.random() < SWITCH_PROBABILITY:
            current_monitor.candidates = [None]  # A placeholder: the plan is drawn at quiescence.
            current_monitor._graph.pause_sources()
        return event

    def switch_to_random_plan(monitor):
        if not monitor.candidates:
            return
        monitor.candidates = []
        job_graph = monitor._build_adaptive_graph()
        if job_graph.output_edges:
            monitor.candidates = [CandidatePlan(_draw_physical_plan(monitor, job_graph, random), "Forced.")]
            monitor._planned_version = monitor._graph.version
            switch_plan(monitor)

    monkeypatch.setattr(ReoptimizationMonitor, "__init__", initialize_and_record_monitor)
    monkeypatch.setattr(ReoptimizationMonitor, "switch_plan", switch_to_random_plan)
    monkeypatch.setattr(SourceTask, "run_step", run_step_and_request_switch)


def _has_rows(event):
    return isinstance(event, SourceOutput) and any(
        isinstance(message, Batch) for _, message in event.messages
    )


def _draw_physical_plan(monitor, job_graph, random):
    """Return a plan for the queries of `job_graph` with a random join order and random engines."""
    search = monitor._reoptimizer._search
    measurements = dict.fromkeys(job_graph.fragments, OperatorMeasurement(1, 0))
    samples = monitor._graph.resources.sources.get_samples()
    statistics = RuntimeStatistics(job_graph, measurements, {}, samples, {}, 1)
    estimator = statistics.create_estimator({})
    join_orders = search.enumerate_join_orders(statistics.logical_plan, estimator)
    join_order = join_orders[random.integers(len(join_orders))]
    (best_plan,) = search.rank_plans([join_order], estimator, statistics.rates, is_rate_limited=True)
    problem = best_plan.costed_plan.problem
    pins = {
        index: list(task.costs)[random.integers(2)]
        for index, task in enumerate(problem.tasks)
        if len(task.costs) > 1
    }
    return PhysicalPlan(best_plan.costed_plan, problem.find_best(pins))


def draw_events_query(random, generator_class):
    """Return the next query of `generator_class` that reads `events` and has no parameter."""
    while True:
        sql = generator_class(random).generate_query()
        if "events" in sql and "$least" not in sql:
            return sql


def generate_nearly_ordered_events(random, row_count):
    """Return events that are nearly in event-time order, so that windows close before the input ends."""
    table = generate_events(random, row_count).sort_by("ts")
    return table.take(np.argsort(np.arange(row_count) + random.normal(0, 2, row_count)))


def check_forced_switches(seed, names_database, monkeypatch, checkpoint_directory=None):
    """Assert that the query generated from `seed` returns the oracle's result. Return its switch count.

    With a `checkpoint_directory`, the run is also stopped and resumed `INTERRUPTED_RUN_COUNT` times.
    """
    random = np.random.default_rng(seed + 3_000_000)
    sql = draw_events_query(random, WindowedQueryGenerator)
    inputs = {
        "events": generate_nearly_ordered_events(random, 100),
        "others": generate_nearly_ordered_events(random, 40),
    }
    plan = fedopt.optimize(sql, inputs, database=names_database, **SMALL_BATCH_OPTIONS)
    interrupted_run_count = INTERRUPTED_RUN_COUNT if checkpoint_directory else 0
    batches = []
    switch_count = 0
    with monkeypatch.context() as patch:
        force_random_switches(patch, random)
        for run_index in range(interrupted_run_count + 1):
            result = plan.execute(paced=True, adapt=True, checkpoint=checkpoint_directory)
            for batch in result:
                batches.append(batch)
                if run_index < interrupted_run_count:
                    result.stop()
            switch_count += result.stats.switches
    actual = pa.Table.from_batches(batches, result.schema)
    assert_tables_equal(actual, run_oracle(sql, inputs | {"names": NAMES_TABLE}), f"{sql}\n{plan}")
    return switch_count
