"""Validates the options that `optimize()`, `optimize_workload()` and `Runtime` share."""

import os
from collections.abc import Mapping
from numbers import Integral

from fedopt.api.udf import Functions, parse_functions
from fedopt.common.duckdb_connection import get_default_memory_limit, parse_bytes
from fedopt.common.resources import get_cpu_count
from fedopt.costs.profile import Profile, ProfileSource, get_saved_profile_path, resolve_profile
from fedopt.errors import OptionError
from fedopt.execution.batch_config import DEFAULT_BATCH_ROWS, BatchConfig
from fedopt.optimizer.options import PlannerOptions
from fedopt.optimizer.statistics.declared import parse_non_negative, parse_positive, parse_statistics
from fedopt.optimizer.statistics.input_rates import parse_rates

DEFAULT_JIT_COST = 0.025
"""In seconds. Loading the kernels takes half a second.

The charge is far lower, because the prediction that it is compared with may be wrong by a large factor, and
because a process that runs many queries loads the kernels only once.
"""
MIN_MEMORY_LIMIT = 1_000_000
MAX_WORKERS = 1_024
MAX_BATCH_ROWS = 1 << 24
_MAX_MEMORY_LIMIT = 2**62 - 1
_MAX_LATENCY_SECONDS = 86_400


def parse_planner_options(
    *,
    functions: Functions | None = None,
    rates: Mapping[str, float] | None = None,
    placement: str | Mapping[str, str] = "auto",
    join_order: str = "auto",
    routing: str = "auto",
    parts: int | str = "auto",
    statistics: Mapping[str, Mapping[str, object]] | None = None,
    costs: ProfileSource | None = None,
    workers: int | None = None,
    latency: float = 0.1,
    batch_rows: int | None = None,
    memory_limit: int | str | None = None,
    jit_cost: float | None = None,
) -> PlannerOptions:
    """Validate the arguments of `optimize()` that have these names, and fill in their defaults."""
    batch_config = BatchConfig(
        _parse_count("batch_rows", DEFAULT_BATCH_ROWS if batch_rows is None else batch_rows, MAX_BATCH_ROWS),
        _parse_count("workers", get_cpu_count() if workers is None else workers, MAX_WORKERS),
        parse_positive("latency", latency, _MAX_LATENCY_SECONDS),
        memory_limit=_parse_memory_limit(memory_limit),
    )
    return PlannerOptions(
        profile=resolve_profile(costs),
        profile_name=_describe_profile(costs),
        batch_config=batch_config,
        has_fixed_batch_rows=batch_rows is not None,
        has_fixed_workers=workers is not None,
        placement=placement,
        join_order=join_order,
        routing=routing,
        parts=parts,
        jit_cost=parse_non_negative("jit_cost", DEFAULT_JIT_COST if jit_cost is None else jit_cost),
        functions=parse_functions(functions),
        rates=parse_rates(rates),
        statistics=parse_statistics(statistics or {}),
    )


def check_run_options(checkpoint: object, keep_open: bool, rebuild: bool) -> None:
    """Raise `OptionError` if `keep_open` or `rebuild` is set without a `checkpoint`."""
    if checkpoint is None and (keep_open or rebuild):
        raise OptionError(f"{'keep_open' if keep_open else 'rebuild'} needs a checkpoint directory.")


def _describe_profile(costs: ProfileSource | None) -> str:
    """Return the cost profile's label for the option `costs`: its path, `default` or `custom`.

    For a mapping of unit costs, it is the base profile's label and `, with custom unit costs`.
    """
    if costs is None:
        saved_path = get_saved_profile_path()
        return str(saved_path) if saved_path.is_file() else "default"
    if isinstance(costs, Mapping):
        return f"{_describe_profile(None)}, with custom unit costs"
    return "custom" if isinstance(costs, Profile) else os.fspath(costs)


def _parse_memory_limit(limit: object) -> int:
    """Return `limit`, an integer or text such as `2GB`, in bytes. None gives the default limit.

    Raises `OptionError` if `limit` is malformed or out of range.
    """
    if limit is None:
        return get_default_memory_limit()
    byte_count = limit if isinstance(limit, Integral) else parse_bytes(str(limit))
    if byte_count is None or not MIN_MEMORY_LIMIT <= int(byte_count) <= _MAX_MEMORY_LIMIT:
        raise OptionError(f"memory_limit takes bytes or a size such as '2GB', from 1MB up, not {limit!r}.")
    return int(byte_count)


def _parse_count(name: str, value: object, maximum: int) -> int:
    """Return `value` as an int. Raises `OptionError` for the option `name` unless it is in 1..`maximum`."""
    if not isinstance(value, Integral) or not 1 <= int(value) <= maximum:
        raise OptionError(f"{name} must be a whole number from 1 to {maximum:,}, not {value!r}.")
    return int(value)
