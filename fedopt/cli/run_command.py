"""Executes `fedopt run`: chooses where the rows and the progress are shown, and prints a final report."""

import sys
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, nullcontext
from typing import Any

import pyarrow as pa

from fedopt.api.plan import Plan
from fedopt.api.query import Query
from fedopt.api.result import Result
from fedopt.api.runtime import Runtime
from fedopt.cli.progress import show_run_progress
from fedopt.cli.streams import print_message
from fedopt.explain.formatting import format_quantity
from fedopt.runtime.metrics.stats import Stats
from fedopt.sinks.registry import create_sink_factory
from fedopt.sinks.sink import Sink, SinkContext, SinkFactory, SinkState, TerminationReason


def run_plan(plan: Plan, output: str | None, result_format: str | None, **run_arguments: Any) -> None:
    """Run `plan` until it ends, and write its rows to the path `output` in `result_format`.

    Without `output`, rows go to standard output, unless the plan has an INSERT target and `result_format` is
    None. Progress and a final report go to standard error. `run_arguments` are passed to `Plan.execute`.
    """
    insert_target = plan.destination
    result_sink = None
    if output or result_format or not insert_target:
        result_sink = create_sink_factory(output or "-", result_format)
    prints_to_terminal = _has_terminal_output(filter(None, [insert_target, result_sink]))
    with ExitStack() as progress_display:
        if prints_to_terminal and result_sink:
            allow_redraw = result_format in (None, "table")
            result_sink = _adapt_to_terminal(result_sink, progress_display, allow_redraw=allow_redraw)
        result = plan.execute(sink=[result_sink] if result_sink else [], **run_arguments)
        if result_sink or not prints_to_terminal:  # Only `result_sink` can end the display before its rows.
            is_unbounded = any(source.is_unbounded for source in result.dataflow.sources.values())
            progress_display.enter_context(show_run_progress(result, is_unbounded=is_unbounded))
        stats = result.run()
    _report_input_rates(stats, plan.rates)
    if insert_target and not insert_target.is_standard_output:
        print_message(f"Wrote {_format_output_count(result)} to {insert_target.label}.")


def run_statement_set(runtime: Runtime, rates: Mapping[str, float]) -> bool:
    """Run the queries of `runtime` until they end, and return whether none failed.

    Progress and a report on each finished or stopped query go to standard error. `rates` are the target rows
    per second of the rate-limited inputs, for the report.
    """
    is_unbounded = runtime.has_unbounded_input
    prints_to_terminal = any(_has_terminal_output(query.sink_factories) for query in runtime.queries)
    try:
        with nullcontext() if prints_to_terminal else show_run_progress(runtime, is_unbounded=is_unbounded):
            runtime.run()
    finally:
        _report_input_rates(runtime.stats, rates)
        for query in runtime.queries:
            if query.state in ("finished", "stopped"):
                _report_query(query, show_latency=is_unbounded or bool(rates))
    return not any(query.error for query in runtime.queries)


def _has_terminal_output(destinations: Iterable[SinkFactory]) -> bool:
    """Return whether standard output is a terminal, and one of `destinations` writes to it."""
    return sys.stdout.isatty() and any(destination.is_standard_output for destination in destinations)


def _report_query(query: Query, *, show_latency: bool) -> None:
    """Print the output count and the destination of `query` to standard error.

    With `show_latency`, add its response times and slowdowns, if any were recorded.
    """
    message = f"{query.name}: wrote {_format_output_count(query)} to {query.sink_factories[0].label}."
    response = query.stats.response
    slowdown = query.stats.slowdown
    if show_latency and response.count:
        message += (
            f" Response: mean {response.mean * 1e3:,.1f} ms, 99th percentile"
            f" {response.percentile(99) * 1e3:,.1f} ms. Slowdown: mean {slowdown.mean:,.1f},"
            f" maximum {slowdown.max:,.1f}, L2 {slowdown.l2:,.1f}."
        )
    print_message(message)


def _format_output_count(query: Result | Query) -> str:
    """Return the output count of `query` as "1,234 rows", or for a changelog as "1,234 changes"."""
    return f"{query.stats.output_rows:,} {'changes' if query.gives_changes else 'rows'}"


def _report_input_rates(stats: Stats, target_rates: Mapping[str, float]) -> None:
    """Print the achieved rate and the lag in `stats` of each input in `target_rates` to standard error."""
    rates_by_name = {name.lower(): rate for name, rate in target_rates.items()}
    for name, input_stats in stats.inputs.items():
        target_rate = rates_by_name.get(name.lower())
        if input_stats.rate is not None and target_rate is not None:
            print_message(
                f"{name}: fed at {format_quantity(input_stats.rate)} of {format_quantity(target_rate)}"
                f" rows/s. The lag was {input_stats.lag:.2f} s at the end, and"
                f" {input_stats.greatest_lag:.2f} s at most."
            )


def _adapt_to_terminal(
    destination: SinkFactory, progress_display: ExitStack, *, allow_redraw: bool
) -> SinkFactory:
    """Return a copy of `destination` whose sinks close `progress_display` before their first rows.

    With `allow_redraw`, a changelog is drawn as a live table instead of being written by `destination`.
    """

    def create_sink(context: SinkContext, _state: object) -> Sink:
        """Return a `_TerminalSink` around a live table or a new sink of `destination`. Restores no state."""
        from fedopt.cli.live_table import LiveTableSink, MaterializedTable

        sink: Sink
        if allow_redraw and context.query.is_changelog:
            sink = LiveTableSink(MaterializedTable(context.schema, context.query.display_order))
        else:
            sink = destination.create_sink(context, None)
        return _TerminalSink(sink, progress_display)

    return destination._replace(create_sink=create_sink)


class _TerminalSink(Sink):
    """Closes the progress display before `sink` writes anything to the terminal."""

    def __init__(self, sink: Sink, progress_display: ExitStack) -> None:
        self._sink = sink
        self._progress_display = progress_display

    def write(self, batch: pa.RecordBatch) -> None:
        """Close the progress display, then write `batch` to the wrapped sink."""
        self._progress_display.close()
        self._sink.write(batch)

    def prepare(self, reason: TerminationReason | None) -> SinkState:
        """Return the state from the wrapped sink's `prepare(reason)`.

        A `reason` means that the run is ending, and then the progress display is closed first.
        """
        if reason:
            self._progress_display.close()
        return self._sink.prepare(reason)

    def close(self) -> None:
        """Close the wrapped sink."""
        self._sink.close()
