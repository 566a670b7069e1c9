"""Renders a plan as text: a tree of operators with the result at the top, then its summary."""

import textwrap
from collections.abc import Iterator, Sequence

from fedopt.explain.formatting import format_table
from fedopt.explain.model import PlacedOperator, PlanDescription
from fedopt.explain.summary import describe_eddy, format_metrics, list_metric_headings, summarize_plan

_MAX_BAR_LENGTH = 10


def render_text(description: PlanDescription, recommendations: Sequence[str], *, include_sql: bool) -> str:
    """Return the operator tree, the summary and the eddies of `description`, then `recommendations`.

    With `include_sql`, the text ends with the SQL that DuckDB runs.
    """
    paragraphs = [_render_tree(description), "\n".join(summarize_plan(description))]
    paragraphs += [describe_eddy(operator) for operator in description.operators if operator.routing]
    if recommendations:
        paragraphs.append("\n".join(["Recommendations:", *(f"- {line}" for line in recommendations)]))
    if include_sql:
        paragraphs += [
            f"{operator.name} runs in DuckDB as:\n{textwrap.indent(operator.sql, '  ')}"
            for operator in description.operators
            if operator.sql
        ]
    return "\n\n".join(paragraphs)


def _render_tree(description: PlanDescription) -> str:
    """Return a text table of the operators as a tree, with their metrics and the result at the top.

    A shared operator is expanded only at its first occurrence.
    """
    operators = {operator.name: operator for operator in description.operators}
    metric_headings = list_metric_headings(description)
    empty_cells = [""] * (len(metric_headings) + 2)
    max_utilization = description.bottleneck.utilization or 1
    rendered_names = set()

    def render_subtree(operator: PlacedOperator, first_prefix: str, prefix: str) -> Iterator[list[str]]:
        """Yield the table rows of `operator` and its inputs, and add their names to `rendered_names`.

        `first_prefix` indents the first row, and `prefix` the others.
        """
        if operator.name in rendered_names:
            yield [first_prefix + operator.name, *empty_cells, "(shared, see above)"]
            return
        rendered_names.add(operator.name)
        bar = "█" * round(_MAX_BAR_LENGTH * operator.utilization / max_utilization)
        (_, root_label), *fused_stages = reversed(list(operator.steps.items()))
        yield [
            first_prefix + operator.name,
            operator.engine_label,
            *format_metrics(operator),
            bar,
            root_label,
        ]
        for name, label in fused_stages:
            yield [f"{prefix}+ {name}", *empty_cells, label]
        for name in operator.inputs:
            if name == operator.inputs[-1]:
                yield from render_subtree(operators[name], prefix + "└ ", prefix + "  ")
            else:
                yield from render_subtree(operators[name], prefix + "├ ", prefix + "│ ")

    header = ["operator", "engine", *metric_headings, "", ""]
    rows = [header, *render_subtree(description.operators[-1], "", "")]
    return format_table(rows, f"<<{'>' * len(metric_headings)}<")
