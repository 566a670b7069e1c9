"""Measures the scheduling policies and multi-query sharing.

`virtual` simulates 500 queries under each policy, and `real` runs queries on one core of the runtime. Both
report response time and slowdown relative to round robin, under bursty arrivals. `hops` times fifty hopping
windows that share slices, against one.
"""

import argparse
import logging
import threading
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from harness import (
    check_results,
    generate_smart_plugs,
    prepare_fedopt_query,
    print_header,
    print_row,
    time_best_run,
)

import fedopt
from fedopt.explain.chart import Axis, render_line_chart
from fedopt.scheduling.latency_histogram import Histogram
from fedopt.scheduling.policies import POLICY_NAMES

BASELINE_POLICY = "rr"
VIRTUAL_LOADS = (0.5, 0.7, 0.8, 0.9, 0.95, 0.97)
CHART_NAMES = {"Mean response": "response", "Mean slowdown": "slowdown", "L2 of slowdowns": "l2"}
HOP_INPUT_SECONDS = 4_800
HOP_TEMPLATE = """SELECT window_end, house_id, {keys}avg(value) AS watts
    FROM HOP(plugs, ts, INTERVAL 1 MINUTE, INTERVAL {minutes} MINUTES) WHERE property = 1 GROUP BY ALL"""

type MetricValues = dict[str, dict[float, dict[str, float]]]
"""The value of each metric, by metric name, then load, then policy."""


class PolicyRun(NamedTuple):
    """The statistics of one run of the runtime, after its warm-up."""

    query_stats: list
    cpu_seconds: float
    scheduling_seconds: float


def generate_arrival_times(arrival_count: int) -> np.ndarray:
    """Return times with a mean gap of 1, in bursts of ten on average at three times the mean rate."""
    rng = np.random.default_rng(0)
    gaps = rng.exponential(1 / 3, arrival_count)
    pauses = rng.exponential(20 / 3, arrival_count)
    gaps += np.where(rng.random(arrival_count) < 0.1, pauses, 0)
    return np.cumsum(gaps) / gaps.mean()


def record_metrics(metrics: MetricValues, load: float, policy: str, query_stats: Sequence) -> None:
    """Merge the `response` and `slowdown` histograms of `query_stats`, and add their summary to `metrics`."""
    response = Histogram.merge(stats.response for stats in query_stats)
    slowdown = Histogram.merge(stats.slowdown for stats in query_stats)
    values = {
        "Mean response": response.mean,
        "Mean slowdown": slowdown.mean,
        "Maximum slowdown": slowdown.max,
        "L2 of slowdowns": slowdown.l2,
    }
    for metric, value in values.items():
        metrics.setdefault(metric, {}).setdefault(load, {})[policy] = value


def report_metrics(
    metrics: MetricValues, policies: Sequence[str], clock_name: str, image_directory: Path | None
) -> None:
    """Print a table for each metric, relative to round robin, and write its chart to `image_directory`."""
    compared_policies = [policy for policy in policies if policy != BASELINE_POLICY]
    for metric, values_by_load in metrics.items():
        print(f"\n{metric}, relative to round robin:\n")
        print_header("Load", *compared_policies, "Best", "rr itself")
        series = {policy: [] for policy in reversed(compared_policies)}
        max_ratio = 1.05
        for load, values in values_by_load.items():
            ratios = {policy: values[policy] / values[BASELINE_POLICY] for policy in compared_policies}
            cells = [f"{ratio:.3f}" for ratio in ratios.values()]
            print_row(load, *cells, min(values, key=values.get), f"{values[BASELINE_POLICY]:.3g}")
            for policy, ratio in ratios.items():
                series[policy].append((load, ratio))
            max_ratio = max(max_ratio, *ratios.values())
        if image_directory and metric in CHART_NAMES:
            x_axis = Axis("load", min(values_by_load), max(values_by_load))
            y_axis = Axis(f"{metric.lower()}, as a share of round robin's", 0, max_ratio)
            chart = render_line_chart(x_axis, y_axis, series, level=(1, "round robin"))
            (image_directory / f"{clock_name}-{CHART_NAMES[metric]}.svg").write_text(f"{chart}\n")


def report_simulation(image_directory: Path | None) -> None:
    rng = np.random.default_rng(0)
    costs = 2.0 ** rng.integers(5, size=500)
    selectivities = rng.uniform(0.1, 1, 500)
    queries = [
        [fedopt.Step(cost, selectivity), fedopt.Step(cost, selectivity), fedopt.Step(cost)]
        for cost, selectivity in zip(costs, selectivities, strict=True)
    ]
    cost_per_arrival = (costs * (1 + selectivities + selectivities**2)).sum()
    metrics: MetricValues = {}
    for load in VIRTUAL_LOADS:
        arrival_times = (generate_arrival_times(1_000) * cost_per_arrival / load).tolist()
        for policy in POLICY_NAMES:
            record_metrics(metrics, load, policy, fedopt.simulate(queries, arrival_times, policy))
    report_metrics(metrics, POLICY_NAMES, "virtual", image_directory)


def generate_queries(query_count: int) -> list[str]:
    """Return queries as in Sharaf et al.: a filter of one of five costs, an optional join, a projection."""
    rng = np.random.default_rng(0)
    queries = []
    for index in range(query_count):
        depth = 2 ** int(rng.integers(1, 6))
        selectivity = rng.uniform(0.1, 1)
        if index % 10 == 0:
            condition = f"md5(s || {index}) < '{int(selectivity * 256):02x}'"
        else:
            expression = "x"
            for _ in range(depth):  # Each level adds cost, and leaves the value close to x.
                expression = f"sqrt({expression} * x + {index / 1e9:.9f}::DOUBLE)"
            condition = f"{expression} < {selectivity}"
        if index % 2:
            queries.append(f"SELECT x + {index} AS y, size FROM t JOIN names USING (k) WHERE {condition}")
        else:
            queries.append(f"SELECT x + {index} AS y FROM t WHERE {condition}")
    return queries


def run_policy(sql_queries: list[str], policy: str, arrival_times: np.ndarray, row_count: int) -> PolicyRun:
    """Run `sql_queries` on one worker, pushing `row_count` rows at each of `arrival_times`, in seconds."""
    rng = np.random.default_rng(1)
    keys = rng.integers(1_000, size=row_count)
    batch = pa.table({"k": keys, "x": rng.random(row_count), "s": keys.astype(str)})
    inlet = fedopt.Inlet()
    inlet.push(batch)
    inputs = {"t": inlet, "names": pa.table({"k": np.arange(1_000), "size": np.arange(1_000) % 7})}
    rates = {"t": row_count * len(arrival_times) / arrival_times[-1]}
    runtime = fedopt.Runtime(inputs, policy=policy, workers=1, rates=rates, batch_rows=row_count, adapt=False)
    queries = [runtime.add(sql) for sql in sql_queries]
    warmup_cpu_seconds = warmup_scheduling_seconds = 0.0

    def push_batches() -> None:
        nonlocal warmup_cpu_seconds, warmup_scheduling_seconds
        with inlet:
            for _ in range(6):  # The warm-up, whose statistics are discarded.
                inlet.push(batch)
                time.sleep(0.5)
            for query in queries:
                query.stats.response = Histogram()
                query.stats.slowdown = Histogram()
            start_time = time.monotonic()
            warmup_cpu_seconds = time.process_time()
            warmup_scheduling_seconds = runtime.stats.scheduling_seconds
            for arrival_time in arrival_times:
                time.sleep(max(start_time + arrival_time - time.monotonic(), 0))
                inlet.push(batch)

    threading.Thread(target=push_batches).start()
    stats = runtime.run()
    for query in queries:
        if query.error:
            raise query.error
    return PolicyRun(
        query_stats=[query.stats for query in queries],
        cpu_seconds=time.process_time() - warmup_cpu_seconds,
        scheduling_seconds=stats.scheduling_seconds - warmup_scheduling_seconds,
    )


def report_runtime(
    query_count: int, arrival_count: int, row_count: int, loads: list[float], image_directory: Path | None
) -> None:
    queries = generate_queries(query_count)
    calibration_run = run_policy(queries, BASELINE_POLICY, np.arange(1, 21) * 0.01, row_count)
    arrival_seconds = calibration_run.cpu_seconds / 20
    print(f"{query_count} queries take {arrival_seconds * 1e3:.0f} ms of CPU time per {row_count:,} rows.\n")
    print_header("Load", "Policy", "Measured load", "Scheduling")
    policies = [policy for policy in POLICY_NAMES if policy != "fcfs"]  # Here, fcfs behaves like round robin.
    metrics: MetricValues = {}
    for load in loads:
        arrival_times = generate_arrival_times(arrival_count) * arrival_seconds / load
        for policy in policies:
            run = run_policy(queries, policy, arrival_times, row_count)
            record_metrics(metrics, load, policy, run.query_stats)
            measured_load = run.cpu_seconds / arrival_times[-1]
            print_row(load, policy, f"{measured_load:.2f}", f"{run.scheduling_seconds / run.cpu_seconds:.1%}")
    report_metrics(metrics, policies, "real", image_directory)


def run_shared_hops(inputs: dict[str, pa.Table], keys: str) -> dict[int, pa.Table]:
    """Run hopping windows of 2 to 51 minutes in one runtime, and return their results by window length."""
    runtime = fedopt.Runtime(inputs)
    outputs = {minutes: [] for minutes in range(2, 52)}
    for minutes, batches in outputs.items():
        runtime.add(HOP_TEMPLATE.format(keys=keys, minutes=minutes), sink=batches.append)
    runtime.run()
    return {minutes: pa.Table.from_batches(batches) for minutes, batches in outputs.items()}


def report_sharing() -> None:
    inputs = {"plugs": generate_smart_plugs(HOP_INPUT_SECONDS)}
    minutes = 26
    print(f"{len(inputs['plugs']):,} rows, planning included.\n")
    print_header("Keys", "One hop, s", "Fifty, s", "Ratio")
    for label, keys in (("40 houses", ""), ("2,125 plugs", "household_id, plug_id, ")):
        sql = HOP_TEMPLATE.format(keys=keys, minutes=minutes)
        single_seconds, expected = time_best_run(prepare_fedopt_query(sql, inputs))
        shared_seconds, results = time_best_run(partial(run_shared_hops, inputs, keys))
        check_results(results[minutes], expected)
        ratio = shared_seconds / single_seconds
        print_row(label, f"{single_seconds:.2f}", f"{shared_seconds:.2f}", f"{ratio:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=["virtual", "real", "hops"])
    parser.add_argument("--images", type=Path, help="output directory for the charts")
    parser.add_argument("--queries", type=int, default=100, help="number of queries, for `real`")
    parser.add_argument("--arrivals", type=int, default=60, help="number of input batches, for `real`")
    parser.add_argument("--rows", type=int, default=32_768, help="rows per input batch, for `real`")
    parser.add_argument("--loads", type=float, nargs="+", default=[0.5, 0.7, 0.9, 0.97])
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    if arguments.experiment == "virtual":
        report_simulation(arguments.images)
    elif arguments.experiment == "real":
        report_runtime(
            arguments.queries, arguments.arrivals, arguments.rows, arguments.loads, arguments.images
        )
    else:
        report_sharing()


if __name__ == "__main__":
    main()
