"""Measures unit costs on this machine, or correction factors for one query."""

from collections.abc import Mapping
from typing import Any

from fedopt.api.optimize import optimize
from fedopt.calibrator.machine import ProgressCallback, calibrate_machine
from fedopt.calibrator.query import calibrate_query
from fedopt.costs.profile import Profile
from fedopt.errors import OptionError
from fedopt.optimizer.statistics.declared import parse_positive

DEFAULT_MACHINE_SECONDS = 45
DEFAULT_QUERY_SECONDS = 5
_MAX_SECONDS = 86_400


def calibrate(
    sql: str | None = None,
    inputs: Mapping[str, object] | None = None,
    *,
    seconds: float | None = None,
    progress: ProgressCallback | None = None,
    **options: Any,
) -> Profile:
    """Return a cost profile, to pass to `optimize(costs=)` or to `save()`.

    Args:
        sql: A query to run on the first rows of its inputs, to correct the current profile's estimates for
            it. That consumes and writes nothing. Without one, this machine's unit costs are measured.
        inputs: As for `optimize()`, which also takes the other `options`.
        seconds: The approximate duration. By default, 45 for the machine and 5 for a query.
        progress: A function that is called periodically with the fraction that is done.
    """
    default_seconds = DEFAULT_MACHINE_SECONDS if sql is None else DEFAULT_QUERY_SECONDS
    seconds = parse_positive("seconds", default_seconds if seconds is None else seconds, _MAX_SECONDS)
    report_progress = progress or (lambda _: None)
    if not callable(report_progress):
        raise OptionError(f"progress takes a function, not {progress!r}.")
    if sql is not None:
        return calibrate_query(optimize(sql, inputs, **options)._compiled, seconds, report_progress)
    if inputs or options:
        option_name, *_ = options or ["inputs"]
        raise OptionError(f"{option_name} is for calibrating a query, but there is no SQL.")
    return calibrate_machine(seconds, report_progress)
