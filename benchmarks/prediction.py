"""Measures the accuracy of the cost model on queries and data that calibration does not run.

For each case, it compares the throughput of the chosen plan with the best of both single-engine placements
and five alternative plans, and with the predicted maximum rate. Planning is not timed.
"""

import argparse
import itertools
import math
import statistics
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from harness import print_header, print_row
from prediction_cases import PredictionCase, generate_public_data_cases, generate_synthetic_cases

import fedopt
from fedopt.costs.profile import load_default_profile

ALTERNATIVE_COUNT = 5
MIN_RUN_COUNT = 5
MIN_SECONDS_PER_PLAN = 0.6

type PlacementKey = tuple[object, ...]


class Accuracy(NamedTuple):
    """The measurements of one case. A relative throughput is a fraction of the fastest plan's."""

    rows_per_second: float
    relative_throughput: float
    default_profile_relative_throughput: float
    predicted_to_measured: float

    @property
    def q_error(self) -> float:
        return max(self.predicted_to_measured, 1 / self.predicted_to_measured)


def get_placement_key(plan: fedopt.Plan) -> PlacementKey:
    """Return a key that is equal for plans that run the same steps in the same engines."""
    return tuple((operator.engine, *operator.steps.items()) for operator in plan.operators)


def measure_throughputs(plans: list[fedopt.Plan]) -> dict[PlacementKey, float]:
    """Return the median input rows/s of each distinct plan, over interleaved runs.

    A plan is run only once if it takes five times as long as the fastest, and twice if it takes double.
    """
    results = {get_placement_key(plan): plan.execute() for plan in plans}
    durations: dict[PlacementKey, list[float]] = {key: [] for key in results}
    for plan in plans[:3]:
        plan.execute().run()  # The warm-up loads the kernels.
    for iteration in itertools.count():
        best_seconds = min(min(seconds, default=math.inf) for seconds in durations.values())
        if iteration >= MIN_RUN_COUNT and iteration * best_seconds > MIN_SECONDS_PER_PLAN:
            break
        max_slowdown = 5 if iteration == 1 else 2
        for key, result in results.items():
            if iteration == 0 or min(durations[key]) < max_slowdown * best_seconds:
                durations[key].append(result.run().seconds)
    return {key: results[key].stats.input_rows / statistics.median_low(durations[key]) for key in results}


def measure_accuracy(case: PredictionCase, profile: fedopt.Profile | Path) -> Accuracy:
    plan_query = partial(fedopt.optimize, case.sql, case.inputs, changes=case.is_changelog)
    chosen_plan = plan_query(costs=profile)
    default_profile_plan = plan_query(costs=load_default_profile())
    plans = [
        chosen_plan,
        default_profile_plan,
        plan_query(costs=profile, placement="spe"),
        plan_query(costs=profile, placement="db"),
        *itertools.islice(chosen_plan.alternatives(), ALTERNATIVE_COUNT),
    ]
    throughputs = measure_throughputs(plans)
    chosen_throughput = throughputs[get_placement_key(chosen_plan)]
    best_throughput = max(throughputs.values())
    # `input_rows` includes the rows of tables, but `max_rate` counts only the rows of streams.
    stats = chosen_plan.execute().run()
    stream_fraction = sum(stats.inputs[name].rows for name in chosen_plan.rates) / stats.input_rows
    stream_throughput = chosen_throughput * stream_fraction
    return Accuracy(
        stream_throughput,
        chosen_throughput / best_throughput,
        throughputs[get_placement_key(default_profile_plan)] / best_throughput,
        chosen_plan.max_rate / stream_throughput,
    )


def print_summary(accuracies: Sequence[Accuracy]) -> None:
    calibrated = [accuracy.relative_throughput for accuracy in accuracies]
    default = [accuracy.default_profile_relative_throughput for accuracy in accuracies]
    q_errors = [accuracy.q_error for accuracy in accuracies]
    label = f"Worst of {len(accuracies)}"
    print_row(label, "", f"{min(calibrated):.0%}", f"{min(default):.0%}", f"{max(q_errors):.2f}× off")
    medians = [f"{statistics.median(values):.0%}" for values in (calibrated, default)]
    print_row("Median", "", *medians, f"{statistics.median(q_errors):.2f}× off")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="directory of the public data sets")
    parser.add_argument("--costs", type=Path, help="cost profile to use instead of calibrating")
    parser.add_argument("patterns", nargs="*", help="run the cases whose names contain one of these")
    arguments = parser.parse_args()
    profile = arguments.costs or fedopt.calibrate()
    print_header(
        "Query and data",
        "M rows/s",
        "Relative to the best",
        "With the default profile",
        "Predicted / measured",
    )
    accuracies = []
    with tempfile.TemporaryDirectory() as directory:
        cases = generate_synthetic_cases(Path(directory))
        if arguments.data:
            cases = itertools.chain(cases, generate_public_data_cases(arguments.data))
        for case in cases:
            if arguments.patterns and not any(pattern in case.name for pattern in arguments.patterns):
                continue
            accuracy = measure_accuracy(case, profile)
            accuracies.append(accuracy)
            print_row(
                case.name,
                f"{accuracy.rows_per_second / 1e6:.1f}",
                f"{accuracy.relative_throughput:.0%}",
                f"{accuracy.default_profile_relative_throughput:.0%}",
                f"{accuracy.predicted_to_measured:.2f}",
            )
    print_summary(accuracies)


if __name__ == "__main__":
    main()
