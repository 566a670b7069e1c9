"""A cost-based federated optimizer and engine for continuous SQL.

A query goes one way. `sql` binds its text to a logical `plan`. The `optimizer` rewrites that, orders its
joins, and places each operator in one of the `engines`, the stream engine or DuckDB, by `costs`. The
`runtime` then moves batches from `connectors` through the operators.
"""

import importlib
import logging
from typing import TYPE_CHECKING

from fedopt.errors import (
    CheckpointError,
    Error,
    ExecutionError,
    InputError,
    OptionError,
    OutputError,
    SqlError,
    UnsupportedError,
    sanitize_log_record,
)

if TYPE_CHECKING:
    from fedopt.api.optimize import optimize
    from fedopt.api.plan import Plan
    from fedopt.api.query import Query
    from fedopt.api.result import Result
    from fedopt.api.runtime import Runtime
    from fedopt.api.workload import Workload, optimize_workload
    from fedopt.calibrator import calibrate
    from fedopt.calibrator.links import calibrate_sites
    from fedopt.connectors.python.iterator_source import Inlet
    from fedopt.costs.profile import Profile
    from fedopt.explain.explanation import Explanation
    from fedopt.scheduling.simulator import Step, simulate

__all__ = [
    "CheckpointError",
    "Error",
    "ExecutionError",
    "Explanation",
    "Inlet",
    "InputError",
    "OptionError",
    "OutputError",
    "Plan",
    "Profile",
    "Query",
    "Result",
    "Runtime",
    "SqlError",
    "Step",
    "UnsupportedError",
    "Workload",
    "calibrate",
    "calibrate_sites",
    "optimize",
    "optimize_workload",
    "simulate",
]

# Loaded at first use, so that `fedopt --help` does not wait for DuckDB and Arrow.
_EXPORT_MODULES = {
    "optimize": "api.optimize",
    "Plan": "api.plan",
    "optimize_workload": "api.workload",
    "Workload": "api.workload",
    "calibrate_sites": "calibrator.links",
    "Runtime": "api.runtime",
    "Query": "api.query",
    "Explanation": "explain.explanation",
    "calibrate": "calibrator",
    "Profile": "costs.profile",
    "Result": "api.result",
    "Inlet": "connectors.python.iterator_source",
    "simulate": "scheduling.simulator",
    "Step": "scheduling.simulator",
}

logging.getLogger("fedopt").addFilter(sanitize_log_record)


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> object:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'fedopt' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fedopt.{_EXPORT_MODULES[name]}"), name)
