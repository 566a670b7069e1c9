"""Fits unit costs to timed runs."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedopt.costs.cost import WorkUnits

_OUTLIER_LOG_ERROR = 0.2
"""A run with a much larger error was probably disturbed, and gets less weight."""
_MAX_LOG_FACTOR = 20
_MIN_LOG_SPEEDUP = -0.2


class OperatorTiming(NamedTuple):
    """The work units of one operator in one run, and the CPU seconds that they took."""

    work: WorkUnits
    seconds: float


type TimedRun = Sequence[OperatorTiming]


class Speedup(NamedTuple):
    """How many times as fast as one thread a run is."""

    ideal: float
    measured: float


def fit_unit_costs(
    runs: Sequence[TimedRun], priors: Mapping[str, float], prior_weight: float
) -> dict[str, float]:
    """Return the unit cost of each feature in `priors` that best explains `runs`.

    The fit is on logarithms, so that costs stay positive and twice too much is as bad as half. A cost that
    the runs say little about keeps its ratio to the other `priors`. `prior_weight` is the weight of each such
    ratio, relative to that of a run.
    """
    from scipy.optimize import least_squares  # It is slow to import.

    features = sorted(priors)
    predicted_fractions = []
    time_fractions = []
    for run in runs:
        run_seconds = sum(timing.seconds for timing in run)
        for timing in run:
            predicted_fractions.append(
                [timing.work.get(name, 0) * priors[name] / timing.seconds for name in features]
            )
            time_fractions.append(timing.seconds / run_seconds)
    design = np.array(predicted_fractions)
    weights = np.sqrt(time_fractions)
    regularizer = prior_weight * (np.eye(len(features)) - 1 / len(features))

    def compute_residuals(log_factors: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.concatenate([weights * np.log(design @ np.exp(log_factors)), regularizer @ log_factors])

    def compute_jacobian(log_factors: NDArray[np.float64]) -> NDArray[np.float64]:
        contributions = design * np.exp(log_factors)
        return np.vstack([contributions * (weights / contributions.sum(axis=1))[:, None], regularizer])

    solution = least_squares(
        compute_residuals,
        np.zeros(len(features)),
        compute_jacobian,
        (-_MAX_LOG_FACTOR, _MAX_LOG_FACTOR),
        loss="soft_l1",
        f_scale=_OUTLIER_LOG_ERROR,
    )
    factors = np.exp(solution.x)
    return {
        name: round_significant(priors[name] * factor) for name, factor in zip(features, factors, strict=True)
    }


def fit_overlap(speedups: Sequence[Speedup], prior: float) -> float:
    """Return the exponent e, from 0 to 1, that best fits `measured = ideal ** e` over `speedups`.

    The exponent `prior` counts as one run on two cores. Measurements out of range are disturbances, and are
    clipped.
    """
    ideal, measured = np.log([Speedup(2, 2**prior), *speedups]).T
    return round(float(np.clip(ideal @ measured.clip(_MIN_LOG_SPEEDUP, ideal) / (ideal @ ideal), 0, 1)), 2)


def compute_errors(runs: Sequence[TimedRun], unit_costs: Mapping[str, float]) -> dict[str, float]:
    """Return the `median` and `ninth_decile` of the prediction error of `unit_costs` over `runs`.

    A run's error is max(r, 1 / r) - 1, where r is its predicted over its measured seconds, so an error of 1
    is a factor of two. Quantiles are interpolated on logarithms. The result is a `Profile.error`.
    """
    ratios = []
    for run in runs:
        predicted_seconds = 0.0
        for timing in run:
            predicted_seconds += sum(unit_costs[feature] * units for feature, units in timing.work.items())
        ratios.append(predicted_seconds / sum(timing.seconds for timing in run))
    median, p90 = np.expm1(np.quantile(np.abs(np.log(ratios)), [0.5, 0.9])).round(3).tolist()
    return {"median": median, "ninth_decile": p90}


def round_significant(value: float) -> float:
    """Round `value` to three significant digits."""
    return float(f"{value:.3g}")
