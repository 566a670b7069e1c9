"""The regression that fits unit costs to measured operator timings."""

import numpy as np
import pytest

from fedopt.calibrator.regression import OperatorTiming, compute_errors, fit_unit_costs

UNIT_COSTS = {"call": 1e-3, "row": 2e-9, "unused": 4e-6}


def simulate_runs(slowdowns):
    """Return a run of one operator for each of `slowdowns`, which scales its time under `UNIT_COSTS`."""
    work = np.exp(np.random.default_rng(0).normal(0, 2, (len(slowdowns), 2))) * [10, 5e6]
    runs = []
    for (call_count, row_count), slowdown in zip(work, slowdowns, strict=True):
        seconds = slowdown * (call_count * UNIT_COSTS["call"] + row_count * UNIT_COSTS["row"])
        runs.append([OperatorTiming({"call": call_count, "row": row_count}, seconds)])
    return runs


def test_fit_recovers_unit_costs_despite_outliers():
    runs = simulate_runs([1] * 90 + [8] * 10)
    actual = fit_unit_costs(runs, {"call": 1e-4, "row": 2e-8, "unused": 4e-6}, prior_weight=0.1)
    assert actual == pytest.approx(UNIT_COSTS, rel=0.08)


def test_unit_cost_without_observations_scales_with_the_others():
    actual = fit_unit_costs(simulate_runs([3] * 20), UNIT_COSTS, prior_weight=0.1)
    expected = {feature: 3 * unit_cost for feature, unit_cost in UNIT_COSTS.items()}
    assert actual == pytest.approx(expected, rel=0.02)


def test_overestimate_and_underestimate_by_the_same_factor_have_the_same_error():
    assert compute_errors(simulate_runs([2, 0.5, 2, 0.5]), UNIT_COSTS) == {"median": 1, "ninth_decile": 1}
