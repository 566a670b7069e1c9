"""Times the real operators on the queries in `calibration/`, and fits a unit cost to each cost feature."""

import itertools
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from fedopt.api.optimize import optimize
from fedopt.api.plan import Plan
from fedopt.calibrator.datasets import (
    INPUT_FORMATS,
    CalibrationTables,
    DatasetSpec,
    convert_events,
    generate_tables,
    iter_dataset_specs,
)
from fedopt.calibrator.regression import (
    OperatorTiming,
    Speedup,
    TimedRun,
    compute_errors,
    fit_overlap,
    fit_unit_costs,
)
from fedopt.common.package_data import get_data_directory
from fedopt.costs.profile import EXECUTION_MODES, Profile, describe_machine, load_default_profile
from fedopt.explain.explanation import Explanation

type ProgressCallback = Callable[[float], None]
"""Takes the fraction of a calibration that is done."""

_TARGET_RUN_COUNT = 1_000
"""Each run is sized so that about this many would fill the time, if planning them took none."""
_MAX_RUN_SECONDS = 0.25
_WARM_UP_ROW_COUNT = 100
_INITIAL_ROW_COUNT = 16_384
_MAX_RESIZE_COUNT = 3
_MAX_LOOKUP_KEY_COUNT = 200_000
_HOLDOUT_INTERVAL = 5
"""One run in this many is left out of the fit that the reported error is measured on."""
_SPEEDUP_INTERVAL = 3
"""One run in this many is repeated on all threads."""
_MIN_SPEEDUP_RUN_SECONDS = 0.02
_PRIOR_WEIGHT = 0.1
_VARIANTS_BY_PREFIX = {
    "reading": INPUT_FORMATS,
    "parquet": ("parquet",),
    "generator": ("spe",),
    "function": ("db",),
}


class _CalibrationQuery(NamedTuple):
    path: Path
    variant: str
    """The engine to place the query in, or the format to read its input from."""


def calibrate_machine(seconds: float, report_progress: ProgressCallback) -> Profile:
    """Run calibration queries for about `seconds`, and return the cost profile that fits them best.

    `report_progress` is called after each run with the fraction that is done.
    """
    runs: list[TimedRun] = []
    speedups: dict[str, list[Speedup]] = {mode: [] for mode in EXECUTION_MODES}
    with tempfile.TemporaryDirectory() as directory:
        for plan in itertools.islice(iter_plans(Path(directory), 0), len(_list_queries())):
            plan.execute().run()  # Loads the kernels, or compiles them on first use.
        start_time = time.monotonic()
        for plan in iter_plans(Path(directory), min(seconds / _TARGET_RUN_COUNT, _MAX_RUN_SECONDS)):
            analysis = plan.analyze()
            assert isinstance(analysis, Explanation)
            runs.append(_collect_timings(analysis))
            speedup = _measure_speedup(plan, analysis) if len(runs) % _SPEEDUP_INTERVAL == 0 else None
            if speedup:
                speedups[plan._costed_plan.execution_mode].append(speedup)
            done_fraction = min((time.monotonic() - start_time) / seconds, 1)
            report_progress(done_fraction)
            if done_fraction == 1 and len(runs) >= _HOLDOUT_INTERVAL:
                break
    prior = load_default_profile()
    random.Random(0).shuffle(runs)
    holdout_count = len(runs) // _HOLDOUT_INTERVAL
    training_costs = fit_unit_costs(runs[holdout_count:], prior.seconds, _PRIOR_WEIGHT)
    return Profile(
        fit_unit_costs(runs, prior.seconds, _PRIOR_WEIGHT),
        describe_machine(),
        compute_errors(runs[:holdout_count], training_costs),
        overlap={mode: fit_overlap(speedups[mode], prior.overlap[mode]) for mode in EXECUTION_MODES},
    )


def iter_plans(directory: Path, target_seconds: float) -> Iterator[Plan]:
    """Yield plans without end, each predicted to take at most about `target_seconds` of CPU time.

    Their input files are written to `directory`. With a `target_seconds` of 0, they are tiny warm-up runs.
    """
    for spec in iter_dataset_specs():
        tables = generate_tables(spec if target_seconds else spec._replace(max_row_count=_WARM_UP_ROW_COUNT))
        for query in _list_queries():
            yield _create_sized_plan(query, spec, tables, target_seconds, directory)


def _measure_speedup(plan: Plan, analysis: Explanation) -> Speedup | None:
    """Run `plan` on all threads, and return its speedup over the serial times in `analysis`.

    Return None without running it if it is rate-limited, has no measured cost, or is too short to time.
    """
    cost = analysis.measured_cost
    serial_seconds = sum(operator.measured.seconds for operator in analysis.operators if operator.measured)
    if not cost or plan._costed_plan.is_rate_limited or serial_seconds < _MIN_SPEEDUP_RUN_SECONDS:
        return None
    ideal_speedup = (cost.utilization / cost.ideal_load) ** plan._costed_plan.steady_state_fraction
    return Speedup(ideal_speedup, serial_seconds / plan.execute().run().seconds)


def _collect_timings(analysis: Explanation) -> TimedRun:
    """Return the total work units and the measured seconds of each operator in `analysis`."""
    timings = []
    for operator in analysis.operators:
        if operator.cost and operator.predicted and operator.measured and operator.measured.seconds:
            # `work` and `cost` are per second of input.
            input_seconds = operator.predicted.seconds / operator.cost
            work = {feature: units * input_seconds for feature, units in operator.work.items()}
            timings.append(OperatorTiming(work, operator.measured.seconds))
    return timings


def _list_queries() -> list[_CalibrationQuery]:
    """Return each SQL file in `calibration/`, once for each engine or input format to time it with."""
    queries = []
    for path in sorted(get_data_directory("calibration").glob("*.sql")):
        prefix, *_ = path.stem.split("_")
        queries += [
            _CalibrationQuery(path, variant) for variant in _VARIANTS_BY_PREFIX.get(prefix, ("spe", "db"))
        ]
    return queries


def _create_sized_plan(
    query: _CalibrationQuery,
    spec: DatasetSpec,
    tables: CalibrationTables,
    target_seconds: float,
    directory: Path,
) -> Plan:
    """Plan `query` over as many rows of `tables` as are predicted to take `target_seconds` of CPU time.

    `spec` gives the batch size. If `query.variant` is an input format, any input file is written to
    `directory`, and the plan is run once to warm it up.
    """
    max_row_count = tables.events.num_rows
    min_row_count = 2 * min(spec.batch_rows, 512)
    row_count = min(_INITIAL_ROW_COUNT, max_row_count)
    plan = _create_plan(query, spec, tables, row_count, directory)
    # Few costs are proportional to the row count, so one step may not reach the target.
    for _ in range(_MAX_RESIZE_COUNT):
        first_rate, *_ = plan.rates.values()
        predicted_seconds = plan.cost.utilization * row_count / first_rate
        target_row_count = min(
            max(int(row_count * target_seconds / predicted_seconds), min_row_count), max_row_count
        )
        if 0.6 < target_row_count / row_count < 1.7:
            break
        row_count = target_row_count
        plan = _create_plan(query, spec, tables, row_count, directory)
    if query.variant in INPUT_FORMATS:  # The first run finds rows that planning has already read or parsed.
        plan.execute().run()
    return plan


def _create_plan(
    query: _CalibrationQuery, spec: DatasetSpec, tables: CalibrationTables, row_count: int, directory: Path
) -> Plan:
    """Plan `query` over the first `row_count` events of `tables`, with the default cost profile.

    `spec` gives the batch size. If `query.variant` is a file format, the events are written to `directory`.
    """
    is_updating = query.path.name.startswith("updating")
    is_format_variant = query.variant in INPUT_FORMATS
    events = tables.events[:row_count]
    inputs = {
        "events": convert_events(events, query.variant, directory) if is_format_variant else events,
        "keys": tables.keys[: row_count if is_updating else max(row_count, _MAX_LOOKUP_KEY_COUNT)],
    }
    return optimize(
        query.path.read_text(encoding="utf-8"),
        inputs,
        changes=is_updating,
        placement="auto" if is_format_variant else query.variant,
        functions={"halved": _halve_value} if query.path.stem == "function" else None,
        batch_rows=spec.batch_rows,
        costs=load_default_profile(),
        jit_cost=0,
    )


def _halve_value(value: float) -> float:
    """Return `value / 2`. This is the trivial UDF with which calibration times a Python call."""
    return value / 2
