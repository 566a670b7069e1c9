"""The sentences and table cells that the text and the HTML of a plan have in common."""

import math

from fedopt.explain.formatting import format_quantity
from fedopt.explain.model import OperatorTotals, PlacedOperator, PlanDescription

_MIN_ROUTE_FRACTION = 0.002
_SHORT_RUN_SECONDS = 0.01


def list_metric_headings(description: PlanDescription) -> list[str]:
    """Return the headings of the operator table's columns for rows, cost and state size.

    If `description` has a measured run, each is followed by a "measured" column, as in `format_metrics`.
    """
    if description.stats:
        return ["rows", "measured", "CPU ms", "measured", "state", "measured"]
    return ["rows/s", "cost", "state"]


def format_metrics(operator: PlacedOperator) -> list[str]:
    """Return the table cells of `operator`: its rows per second, its cost and its state size.

    After a run, they are its total rows, CPU milliseconds and state size, each predicted and then measured.
    """
    if not (operator.predicted and operator.measured):
        if not operator.rate:
            return ["", "", _format_state_size(operator.state_bytes)]
        return [
            format_quantity(operator.rate),
            f"{operator.cost:.4f}",
            _format_state_size(operator.state_bytes),
        ]
    predicted_cells = _format_totals(operator.predicted)
    if not operator.rate:  # A table has no rate from which to predict its rows.
        predicted_cells[0] = ""
    cells: list[str] = []
    for predicted, measured in zip(predicted_cells, _format_totals(operator.measured), strict=True):
        cells += [predicted, measured]
    return cells


def _format_totals(totals: OperatorTotals) -> list[str]:
    """Return the table cells for the rows, the CPU milliseconds and the state size of `totals`."""
    milliseconds = f"{totals.seconds * 1e3:,.1f}"
    return [format_quantity(round(totals.rows)), milliseconds, _format_state_size(totals.state_bytes)]


def _format_state_size(byte_count: float) -> str:
    """Return `byte_count` with an SI prefix, such as "1.5 MB", or "-" if it is below 1,000."""
    return f"{format_quantity(byte_count)}B" if byte_count >= 1e3 else "-"


def describe_eddy(eddy: PlacedOperator) -> str:
    """Return a sentence on the routing policy of `eddy`, and after a run a line for each route.

    Routes with a share below `_MIN_ROUTE_FRACTION` are omitted.
    """
    sentence = f"{eddy.name} is an eddy, which orders its steps as it runs ({eddy.routing})."
    lines = [
        f"  {route.share:6.1%}  {' → '.join((route.input, *route.steps))}"
        for route in eddy.routes
        if route.share >= _MIN_ROUTE_FRACTION
    ]
    return "\n".join([f"{sentence} It took:", *lines]) if lines else sentence


def summarize_plan(description: PlanDescription) -> list[str]:
    """Return the lines on the plan as a whole: its load, its throughput, its links and its measurements."""
    if not description.rates:
        return ["The query reads no stream, so DuckDB runs it once."]
    rates = ", ".join(f"{name} at {format_quantity(rate)} rows/s" for name, rate in description.rates.items())
    lines = [f"Costs are CPU seconds per second, for {rates}."]
    if description.profile_name:
        lines.append(f"Cost profile: {description.profile_name}.")
    lines += [_describe_load(description), _describe_throughput(description)]
    if description.avoids_jit_startup:
        lines.append(
            "The run is too short to be worth loading the SPE's kernels, so DuckDB runs those stages."
        )
    for link in description.links:
        lines.append(
            f"{link.origin} → {link.target} carries {format_quantity(link.bytes_per_second)}B/s,"
            f" at utilization {link.utilization:.3g}."
        )
    if description.stats:
        lines.append(_describe_measurements(description, description.stats.input_rows))
    return lines


def _describe_load(description: PlanDescription) -> str:
    """Return a sentence with the predicted bottleneck operator or link, the utilization and the load."""
    cost = description.cost
    bottleneck_name = description.bottleneck.name
    for link in description.links:
        if link.utilization >= cost.bottleneck:
            bottleneck_name = f"{link.origin} → {link.target}"
            break
    sites = {operator.site for operator in description.operators if operator.site}
    resources = _format_count(len(sites), "site") if sites else _format_count(cost.workers, "worker")
    return (
        f"Bottleneck {cost.bottleneck:.3g} ({bottleneck_name}), utilization {cost.utilization:.3g},"
        f" load {cost.load:.3g} on {resources}."
    )


def _describe_throughput(description: PlanDescription) -> str:
    """Return sentences on the predicted maximum throughput and on whether the plan keeps up.

    For bounded input at full speed, they give the predicted duration instead of the verdict.
    """
    limit = ""
    if math.isfinite(description.max_rate):
        limit = f" Its predicted maximum throughput is {format_quantity(description.max_rate)} rows/s."
    if description.is_rate_limited:
        return f"The plan {_format_verdict(description.cost.feasible)}.{limit}"
    sentences = f"The plan reads its bounded input at full speed.{limit}"
    if not description.run_seconds:
        return sentences
    duration = f"The replay is predicted to take {description.run_seconds * 1e3:,.0f} ms."
    if description.run_seconds < _SHORT_RUN_SECONDS:
        return f"{duration} Start-up is much of that, so its costs per second are high."
    return f"{sentences} {duration}"


def _describe_measurements(description: PlanDescription, input_row_count: int) -> str:
    """Return sentences on the cost measured over `input_row_count` rows, or say that there is none.

    For a rate-limited plan, they also say whether it keeps up.
    """
    cost = description.measured_cost
    if not cost:
        return "No row arrived, so nothing was measured."
    sentence = (
        f"Measured on {input_row_count:,} rows: bottleneck {cost.bottleneck:.3g},"
        f" utilization {cost.utilization:.3g}, load {cost.load:.3g}."
    )
    if not description.is_rate_limited:
        return sentence
    return f"{sentence} It {_format_verdict(not description.is_overloaded)}."


def _format_verdict(keeps_up: bool) -> str:
    """Return "keeps up" or "FALLS BEHIND", for whether a plan sustains its input rate."""
    return "keeps up" if keeps_up else "FALLS BEHIND"


def _format_count(count: float, noun: str) -> str:
    """Return `count` and `noun`, in the plural unless `count` is 1, such as "2 workers"."""
    return f"1 {noun}" if count == 1 else f"{count:g} {noun}s"
