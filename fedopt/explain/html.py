"""Renders a plan as HTML. It has no script and loads nothing, so it works offline and in any notebook."""

from collections.abc import Sequence
from pathlib import Path
from string.templatelib import Template
from typing import NamedTuple

from fedopt.explain.alternatives import AlternativePlan, LoadCurves
from fedopt.explain.chart import Axis, render_line_chart
from fedopt.explain.diagram import render_diagram
from fedopt.explain.formatting import format_quantity
from fedopt.explain.markup import Markup, join_markup, render_markup
from fedopt.explain.model import PlanDescription
from fedopt.explain.summary import describe_eddy, format_metrics, list_metric_headings, summarize_plan


class HtmlRow(NamedTuple):
    """One row of a table. A cell is escaped, unless it is `Markup`."""

    css_class: str
    cells: Sequence[object]


def render_document(body: str) -> str:
    """Return a complete page around the HTML `body`."""
    return render_markup(
        t'<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><title>fedopt plan</title>'
        t'<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
        t"</head>\n<body>{Markup(body)}</body></html>\n"
    )


def add_style_sheet(content: Markup) -> Markup:
    """Return `content` in an element with its own style sheet, so that a notebook can embed it."""
    style_sheet = Markup(Path(__file__).with_suffix(".css").read_text(encoding="utf-8"))
    return render_markup(t'<div class="fedopt"><style>{style_sheet}</style>{content}</div>')


def render_table(headings: Sequence[str], rows: Sequence[HtmlRow]) -> Markup:
    """Return an HTML table of `rows` under `headings`."""
    header = join_markup(t"<th>{heading}</th>" for heading in headings)
    lines = []
    for row in rows:
        cells = join_markup(t"<td>{cell}</td>" for cell in row.cells)
        lines.append(t'<tr class="{row.css_class}">{cells}</tr>')
    return render_markup(t"<table><tr>{header}</tr>{join_markup(lines)}</table>")


def render_html(
    description: PlanDescription,
    recommendations: Sequence[str],
    alternatives: Sequence[AlternativePlan],
    curves: LoadCurves | None,
) -> Markup:
    """Return a styled HTML fragment with the summary, diagram, tables and SQL of `description`.

    `recommendations` are listed below the summary. `alternatives` become a table of other placements, and
    `curves` a chart of load by input rate. If `curves` is None, that table and that chart are omitted.
    """
    operators = description.operators
    sections = [
        t'<h1 class="behind">This plan falls behind</h1>' if description.is_overloaded else t"<h1>Plan</h1>"
    ]
    sections += [t"<p>{line}</p>" for line in summarize_plan(description)]
    if recommendations:
        items = join_markup(t"<li>{line}</li>" for line in recommendations)
        sections.append(t'<ul class="advice">{items}</ul>')
    sections += [t"<pre>{describe_eddy(operator)}</pre>" for operator in operators if operator.routing]

    side_sections = [_render_utilization(description)]
    if curves:
        side_sections += [_render_alternatives(alternatives), _render_load_chart(description, curves)]
    sections.append(
        t'<div class="columns"><div><h2>Operators</h2>{render_diagram(operators)}</div>'
        t"<div>{join_markup(side_sections)}</div></div>"
    )
    statements = [
        t'<details class="db"><summary>{operator.name}</summary><pre>{operator.sql}</pre></details>'
        for operator in reversed(operators)
        if operator.sql
    ]
    if statements:
        sections += [t"<h2>Generated SQL</h2>", *statements]
    return add_style_sheet(join_markup(sections))


def _render_utilization(description: PlanDescription) -> Template:
    """Return a heading and an HTML table of each operator's metrics and utilization, result first.

    Unless `description.is_rate_limited`, utilization is relative to the bottleneck's.
    """
    title = "Utilization"
    full_utilization = 1.0
    if not description.is_rate_limited:
        title += ", relative to the bottleneck"
        full_utilization = description.cost.bottleneck or 1
    rows = []
    for operator in reversed(description.operators):
        fraction = operator.utilization / full_utilization
        meter = render_markup(t'<div class="meter"><div style="width: {min(fraction, 1):.1%}"></div></div>')
        cells = [operator.name, operator.engine_label, *format_metrics(operator), f"{fraction:.0%}", meter]
        rows.append(HtmlRow(operator.engine, cells))
    headings = ["operator", "engine", *list_metric_headings(description), "busy", ""]
    return t"<h2>{title}</h2>{render_table(headings, rows)}"


def _render_alternatives(alternatives: Sequence[AlternativePlan]) -> Template:
    """Return a heading and an HTML table of the cost and maximum throughput of `alternatives`."""
    rows = []
    for label, cost, max_rate in alternatives:
        costs = [f"{value:.3g}" for value in (cost.bottleneck, cost.utilization, cost.load)]
        rows.append(HtmlRow("", [label, *costs, format_quantity(max_rate)]))
    headings = ["placement", "bottleneck", "utilization", "load", "maximum rows/s"]
    return t"<h2>Alternative placements</h2>{render_table(headings, rows)}"


def _render_load_chart(description: PlanDescription, curves: LoadCurves) -> Template:
    """Return a heading, a log-log chart of `curves`, and sentences on the best placement by rate.

    The chart marks load 1, each crossover, and the planned rate of a rate-limited `description`.
    """
    chosen_loads, *_ = curves.loads.values()
    min_load = min(min(loads) for loads in curves.loads.values())
    markers = [(rate, f"{format_quantity(rate)}: the best plan changes") for rate, _ in curves.crossovers]
    if description.is_rate_limited:
        markers.append((sum(description.rates.values()), "planned rate"))
    chart = render_line_chart(
        Axis("input, rows/s", curves.rates[0], curves.rates[-1], is_logarithmic=True),
        Axis("load", min(min_load, 0.1), max(chosen_loads[-1] * 2, 2), is_logarithmic=True),
        {label: list(zip(curves.rates, loads, strict=True)) for label, loads in curves.loads.items()},
        level=(1, "falls behind"),
        x_markers=markers,
    )
    rate_range = "at low rates" if curves.crossovers else "at every rate"
    paragraphs = [t"<p>Best {rate_range}: {curves.initial_best}.</p>"]
    paragraphs += [
        t"<p>From {format_quantity(rate)} rows/s: {label}.</p>" for rate, label in curves.crossovers
    ]
    return t"<h2>Load against input rate</h2>{chart}{join_markup(paragraphs)}"
