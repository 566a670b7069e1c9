"""Repeats the evaluation of Ji et al. (BTW 2015) on 20 M smart-plug readings.

It measures the peak throughput of each placement, the rate that a rate-limited replay achieves below and
above the predicted maximum, and the time and size of the plan search. The ablation and the search statistics
use the optimizer's internal classes.
"""

import argparse
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
from harness import (
    BENCHMARK_DIRECTORY,
    WORKLOAD_PATHS,
    format_throughput,
    generate_smart_plugs,
    print_header,
    print_row,
    time_best_run,
)
from planning import build_join_query

import fedopt
from fedopt.explain.chart import Axis, render_line_chart
from fedopt.optimizer.join_order import reorder_joins
from fedopt.optimizer.placement.costed_plan import CostedPlan
from fedopt.optimizer.placement.tree_search import TreeSearch
from fedopt.optimizer.plan_search import PhysicalPlan

INPUT_SECONDS = 4_800
REPLAY_SECONDS = 2
CHART_RATE_FRACTIONS = (0.2, 0.4, 0.7, 0.85, 1, 1.2, 1.5)
"""The requested rates in a chart, as fractions of the predicted maximum rate."""
WORKLOADS = {
    **{name: WORKLOAD_PATHS[name].read_text() for name in ("W2", "W3", "W4", "W5")},
    "Sliding load with text": """
        SELECT window_end, house_id, format('{:.1f} W', avg(value)) AS load
        FROM HOP(plugs, ts, INTERVAL 1 SECOND, INTERVAL 5 MINUTES) WHERE property = 1 GROUP BY ALL""",
    "A million keys": """
        SELECT window_end, id % 1_000_000 AS meter, sum(value), max(value)
        FROM TUMBLE(plugs, ts, INTERVAL 10 MINUTES) GROUP BY ALL""",
}
CHART_NAMES = {"W2": "w2", "W3": "w3", "A million keys": "many_keys"}


def measure_throughput(plan: fedopt.Plan) -> str:
    """Return the best throughput of `plan` in M rows/s, without planning."""
    seconds, stats = time_best_run(plan.execute().run)
    return format_throughput(stats.input_rows, seconds)


def describe_duckdb_steps(plan: fedopt.Plan) -> str:
    """Return how many of the steps of `plan` run in DuckDB, as in "1 of 6"."""
    engine_by_step = {}
    for operator in plan.operators:
        engine_by_step.update(dict.fromkeys(operator.steps, operator.engine))
    return f"{list(engine_by_step.values()).count('db')} of {len(engine_by_step)}"


def report_peak_throughput(plugs: pa.Table, profile: fedopt.Profile | Path) -> None:
    print_header("Workload", "Chosen plan", "Its steps in DuckDB", "All in the SPE", "All in DuckDB")
    for name, sql in WORKLOADS.items():
        plan_query = partial(fedopt.optimize, sql, {"plugs": plugs}, costs=profile)
        chosen_plan = plan_query()
        print_row(
            name,
            measure_throughput(chosen_plan),
            describe_duckdb_steps(chosen_plan),
            measure_throughput(plan_query(placement="spe")),
            measure_throughput(plan_query(placement="db")),
        )


def repeat_readings(plugs: pa.Table, min_row_count: float) -> pa.Table:
    """Concatenate time-shifted copies of `plugs`. They share every column except `ts`."""
    timestamps = plugs["ts"].chunk(0).to_numpy()
    copies = [
        plugs.set_column(1, "ts", pa.array(timestamps + np.timedelta64(index * INPUT_SECONDS, "s")))
        for index in range(math.ceil(min_row_count / plugs.num_rows))
    ]
    return pa.concat_tables(copies)


def replay_readings(plan: fedopt.Plan, readings: pa.Table) -> tuple[float, float]:
    """Replay REPLAY_SECONDS of input at the rate of `plan`. Return the achieved rate and the final lag."""
    row_count = int(plan.rates["plugs"] * REPLAY_SECONDS)
    stats = plan.execute({"plugs": readings[:row_count]}, paced=True).run().inputs["plugs"]
    return stats.rate, stats.lag


def replan_without_feasibility_check(plan: fedopt.Plan) -> fedopt.Plan:
    """Return the placement of `plan` with the least total work. At tiny unit costs, every one is feasible."""
    costed_plan = plan._costed_plan
    unit_costs = {feature: seconds * 1e-9 for feature, seconds in costed_plan.profile.seconds.items()}
    placement = replace(costed_plan, profile=fedopt.Profile(unit_costs)).problem.find_best({})
    return fedopt.Plan(replace(plan._compiled, physical_plan=PhysicalPlan(costed_plan, placement)))


def report_replay(plugs: pa.Table, profile: fedopt.Profile | Path, chart_directory: Path) -> None:
    print_header("Workload", "Predicted maximum, M rows/s", "At 0.7: achieved, lag", "At 1.5: achieved, lag")
    for name, sql in WORKLOADS.items():
        plan_query = partial(fedopt.optimize, sql, {"plugs": plugs}, costs=profile)
        fastest_plan = plan_query(rates={"plugs": 1e12})
        max_rate = fastest_plan.max_rate
        readings = repeat_readings(plugs, max(CHART_RATE_FRACTIONS) * max_rate * REPLAY_SECONDS)
        cells = [name, f"{max_rate / 1e6:.1f}"]
        for fraction in (0.7, 1.5):
            requested_rate = fraction * max_rate
            achieved_rate, lag = replay_readings(fastest_plan.at({"plugs": requested_rate}), readings)
            cells.append(f"{achieved_rate / requested_rate:.0%}, {lag:.2f} s")
        print_row(*cells)
        if name in CHART_NAMES:
            write_rate_chart(plan_query, readings, max_rate, chart_directory / f"{CHART_NAMES[name]}.svg")


def write_rate_chart(
    plan_query: Callable[..., fedopt.Plan], readings: pa.Table, max_rate: float, path: Path
) -> None:
    """Plot the achieved against the requested rate of four placement strategies."""
    series: dict[str, list[tuple[float, float]]] = {}
    for fraction in CHART_RATE_FRACTIONS:
        requested_rate = fraction * max_rate
        rates = {"plugs": requested_rate}
        plans = {
            "the chosen plan": plan_query(rates=rates),
            "without the feasibility check": replan_without_feasibility_check(plan_query(rates=rates)),
            "all in the SPE": plan_query(rates=rates, placement="spe"),
            "all in DuckDB": plan_query(rates=rates, placement="db"),
        }
        for label, plan in plans.items():
            points = series.setdefault(label, [(0, 0)])
            previous_requested_rate, achieved_rate = points[-1]
            # A saturated plan keeps its last achieved rate, since a replay would be slow and show the same.
            if achieved_rate >= 0.6 * previous_requested_rate:
                achieved_rate, _ = replay_readings(plan, readings)
            points.append((requested_rate, achieved_rate))
    axis_limit = max(CHART_RATE_FRACTIONS) * max_rate
    x_axis = Axis("requested rows/s", 0, axis_limit)
    y_axis = Axis("achieved rows/s", 0, axis_limit)
    chart = render_line_chart(x_axis, y_axis, series, x_markers=[(max_rate, "predicted limit")])
    path.write_text(f"{chart}\n")


def search_placement(costed_plan: CostedPlan) -> None:
    """Run the placement search on a copy of `costed_plan`, so that no cached estimate is reused."""
    copy: CostedPlan = replace(costed_plan)
    copy.problem.find_best({})


def count_compared_subplans(costed_plan: CostedPlan) -> int:
    drop_dominated = TreeSearch._drop_dominated
    with mock.patch.object(TreeSearch, "_drop_dominated", autospec=True, side_effect=drop_dominated) as spy:
        search_placement(costed_plan)
    return sum(len(call.args[1]) for call in spy.call_args_list)


def report_search_effort(plugs: pa.Table) -> None:
    print_header("Join", "Operators", "Placements", "Subplans compared", "Join ordering, ms", "Placement, ms")
    for input_count in (2, 5, 8):
        plan = fedopt.optimize(build_join_query(input_count), {"plugs": plugs}, join_order="written")
        costed_plan = plan._costed_plan
        order_joins = partial(
            reorder_joins, costed_plan.logical_plan, costed_plan.estimator, costed_plan.profile
        )
        ordering_seconds, _ = time_best_run(order_joins, run_count=5)
        placement_seconds, _ = time_best_run(partial(search_placement, costed_plan), run_count=5)
        placement_count = math.prod(len(task.costs) for task in costed_plan.problem.tasks)
        print_row(
            f"{input_count}-way",
            len(costed_plan.stages),
            f"{placement_count:,}",
            count_compared_subplans(costed_plan),
            f"{ordering_seconds * 1e3:.1f}",
            f"{placement_seconds * 1e3:.1f}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--costs", type=Path, help="cost profile to use instead of calibrating")
    image_directory = BENCHMARK_DIRECTORY.parent / "docs" / "images"
    parser.add_argument("--plots", type=Path, default=image_directory, help="output directory for the charts")
    arguments = parser.parse_args()
    profile = arguments.costs or fedopt.calibrate()
    plugs = generate_smart_plugs(INPUT_SECONDS)
    report_peak_throughput(plugs, profile)
    print()
    report_replay(plugs, profile, arguments.plots)
    print()
    report_search_effort(plugs)


if __name__ == "__main__":
    main()
