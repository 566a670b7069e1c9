"""Formats the status of a run, as one line or as tables."""

import heapq

from rich.console import Group
from rich.table import Table
from rich.text import Text

from fedopt.errors import sanitize_message
from fedopt.explain.formatting import format_quantity
from fedopt.plan.time_domain import format_duration
from fedopt.runtime.metrics.status import Status

_MAX_LISTED_PARTITIONS = 8
_MAX_LISTED_OPERATORS = 24


def format_status_line(status: Status) -> str:
    """Return `status` as one line, such as "1,000 rows in (50/s), 3 late, 20 out".

    Counts are totals over all inputs. The backlog, late and rejected counts appear unless zero, and so do the
    checkpoint's age and any idle partitions.
    """
    inputs = status.inputs.values()
    row_count = sum(source.rows for source in inputs)
    rate = sum(source.rate for source in inputs)
    counts = {
        "to go": sum(source.backlog for source in inputs),
        "late": sum(source.late_rows for source in inputs),
        "rejected": sum(source.rejected_rows for source in inputs),
    }
    phrases = [f"{row_count:,} rows in ({format_quantity(rate)}/s)"]
    phrases += [f"{count:,} {label}" for label, count in counts.items() if count]
    phrases.append(_format_output(status))
    return "; ".join([", ".join(phrases), *_describe_idle_partitions(status)])


def build_status_tables(status: Status) -> Group:
    """Return the tables of inputs and operators in `status`, above its output count and idle partitions."""
    footer = [_format_output(status), *_describe_idle_partitions(status)]
    return Group(_build_input_table(status), "", _build_operator_table(status), "", *map(Text, footer))


def _build_input_table(status: Status) -> Table:
    """Return a table of each input's rows, rate, backlog, watermark lag, and late and rejected rows."""
    table = _create_table("input", "rows", "rows/s", "backlog", "watermark lag", "late", "rejected")
    for name, source in status.inputs.items():
        table.add_row(
            Text(sanitize_message(name)),
            f"{source.rows:,}",
            format_quantity(source.rate),
            f"{source.backlog:,}",
            "-" if source.watermark_lag is None else _format_seconds(source.watermark_lag),
            f"{source.late_rows:,}",
            f"{source.rejected_rows:,}",
        )
    return table


def _build_operator_table(status: Status) -> Table:
    """Return a table of the rows, state size and utilization of the busiest operators in `status`.

    It lists at most `_MAX_LISTED_OPERATORS`, in their original order.
    """
    operators = status.operators
    busiest_names = heapq.nlargest(
        _MAX_LISTED_OPERATORS, operators, key=lambda name: operators[name].utilization
    )
    table = _create_table("operator", "rows", "state", "utilization")
    for name, operator in operators.items():
        if name in busiest_names:
            table.add_row(
                Text(sanitize_message(name)),
                f"{operator.rows:,}",
                f"{operator.state_bytes / 1e6:,.1f} MB",
                f"{operator.utilization:.0%}",
            )
    return table


def _create_table(name_heading: str, *number_headings: str) -> Table:
    """Return an empty borderless table with a name column, then right-aligned `number_headings`."""
    table = Table(name_heading, box=None, pad_edge=False)
    for heading in number_headings:
        table.add_column(heading, justify="right")
    return table


def _format_output(status: Status) -> str:
    """Return the output row count of `status`, with the age of the last checkpoint if there is one."""
    if status.checkpoint_age is None:
        return f"{status.output_rows:,} out"
    return f"{status.output_rows:,} out, checkpoint {_format_seconds(status.checkpoint_age)} old"


def _describe_idle_partitions(status: Status) -> list[str]:
    """Return a phrase for each input whose watermark is held back by partitions without rows."""
    phrases = []
    for name, source in status.inputs.items():
        if partitions := source.silent_partitions:
            listing = ", ".join(map(str, partitions[:_MAX_LISTED_PARTITIONS]))
            if len(partitions) > _MAX_LISTED_PARTITIONS:
                listing += ", …"
            phrases.append(
                f"results wait for {sanitize_message(name)}, silent in partition {listing} (see idle_timeout)"
            )
    return phrases


def _format_seconds(seconds: float) -> str:
    """Return `seconds` as "12.3 s" below one minute, and otherwise in up to three time units."""
    return f"{seconds:.1f} s" if seconds < 60 else format_duration(round(seconds) * 1_000_000, max_units=3)
