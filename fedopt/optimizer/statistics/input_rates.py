"""The input rates at which a plan is costed."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from fedopt.catalog.catalog import Catalog
from fedopt.catalog.identifiers import normalize_keys, to_identifier
from fedopt.errors import OptionError, suggest_name
from fedopt.optimizer.statistics.cardinality import CardinalityEstimator
from fedopt.optimizer.statistics.declared import parse_positive
from fedopt.plan.nodes import Scan

NOMINAL_RATE = 1_000_000
"""Bounded input has no rate, so its costs are stated for this many rows per second over all streams."""


def parse_rates(rates: Mapping[str, float] | None) -> dict[str, float]:
    """Return the user's `rates` argument as rows per second by input name, which is empty for None.

    Raises `OptionError` unless `rates` is a mapping to positive numbers.
    """
    if not isinstance(rates, Mapping | None):
        raise OptionError('rates takes a dict of rows per second, such as {"plugs": 40_000}.')
    return {str(name): parse_positive(f"The rate of {name}", rate) for name, rate in (rates or {}).items()}


def validate_rate_names(rates: Mapping[str, float], catalog: Catalog) -> None:
    """Raise `OptionError` unless each key of `rates` names an input or a partition in `catalog`."""
    for name in rates:
        if catalog.find_entry(name) is None:
            suggestion = suggest_name(name, [entry.name for entry in catalog.entries])
            raise OptionError(f"The query reads no input {name}.{suggestion}")


def has_declared_rate(rates: Mapping[str, float], scans: Sequence[Scan], catalog: Catalog) -> bool:
    """Return whether `rates` names an input or a partition that one of `scans` reads."""
    names = {scan.source for scan in scans}
    names |= {catalog.get_entry(name).name for name in names}
    return not normalize_keys(rates).keys().isdisjoint(map(to_identifier, names))


def resolve_rates(
    rates: Mapping[str, float],
    scans: Sequence[Scan],
    estimator: CardinalityEstimator,
    catalog: Catalog,
    *,
    is_unbounded: bool,
) -> dict[str, float]:
    """Return the rows per second of each stream among `scans`, by `Scan.source`.

    A stream without an entry in `rates` advances in event time as fast as the fastest stream with one. If no
    stream has an entry, event time follows the wall clock if the input `is_unbounded`, and otherwise the
    rates sum to `NOMINAL_RATE`.
    """
    densities = _estimate_densities(scans, estimator)
    declared_rates = _distribute_rates(rates, densities, catalog)
    default_speed = 1 if is_unbounded else NOMINAL_RATE / (sum(densities.values()) or 1)
    speed = max((rate / densities[name] for name, rate in declared_rates.items()), default=default_speed)
    return {name: declared_rates.get(name, density * speed) for name, density in densities.items()}


def _estimate_densities(scans: Sequence[Scan], estimator: CardinalityEstimator) -> dict[str, float]:
    """Return the rows per second of event time of each stream among `scans`, by `Scan.source`."""
    streams = [scan for scan in scans if scan.is_stream]
    densities = {scan.source: estimator.estimate(scan).row_count for scan in streams}
    # Of several scans of one input, those with an event time have the better estimate.
    return densities | {
        scan.source: estimator.estimate(scan).row_count for scan in streams if scan.event_times
    }


def _distribute_rates(
    rates: Mapping[str, float], densities: Mapping[str, float], catalog: Catalog
) -> dict[str, float]:
    """Return `rates` by `Scan.source`. The partitions of an input share its rate by their `densities`."""
    rates_by_identifier = normalize_keys(rates)
    declared_rates = {}
    partition_names: dict[str, list[str]] = defaultdict(list)
    for name in densities:
        if rate := rates_by_identifier.get(to_identifier(name)):
            declared_rates[name] = rate
        partition_names[catalog.get_entry(name).name].append(name)
    for input_name, names in partition_names.items():
        if rate := rates_by_identifier.get(to_identifier(input_name)):
            total_density = sum(densities[name] for name in names)
            for name in names:
                declared_rates.setdefault(name, rate * (densities[name] / total_density))
    return declared_rates
