"""EXPLAIN for batch queries over sites: the schedule of their steps and transfers.

The field names of `ScheduleEntry` and `ActivityTiming` are public: they are attributes of the Python API and
keys of the JSON document.
"""

import statistics
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from string.templatelib import Template

from fedopt.cluster.batch.executor import ExecutionRecord
from fedopt.cluster.batch.stage_graph import EMPTY_SOURCE_NAME, SiteStage, Transfer
from fedopt.cluster.batch.workload_planner import WorkloadSchedule
from fedopt.common.stored_schema import get_stored_tag
from fedopt.common.terminal import escape_control_characters
from fedopt.costs.cost import Cost
from fedopt.costs.network import Network, NetworkLink
from fedopt.engines.db.batch_sql import TableSql
from fedopt.explain.formatting import format_quantity, format_table
from fedopt.explain.html import HtmlRow, add_style_sheet, render_document, render_table
from fedopt.explain.json_document import serialize_document
from fedopt.explain.markup import join_markup
from fedopt.explain.timeline import TimelineBar, render_timeline
from fedopt.plan.nodes import Project, Rename, Scan, walk_post_order
from fedopt.plan.physical.job_graph import SINGLE_QUERY_NAME
from fedopt.plan.physical.stages import Stage
from fedopt.plan.stack_depth import estimate_stack_frames, reserve_stack_frames


@dataclass(frozen=True)
class ActivityTiming:
    """The start and the duration, in seconds, of a step or a transfer, and the amount of its data."""

    start: float
    seconds: float
    amount: float
    """The output rows of a step, or the bytes of a transfer."""


@dataclass(frozen=True)
class ScheduleEntry:
    """A step at `site`, or a transfer of a step's rows from `site` to `target`."""

    query: str
    name: str
    site: str
    target: str | None
    action: str
    sql: str | None
    predicted: ActivityTiming
    measured: ActivityTiming | None

    @property
    def location(self) -> str:
        """The site of a step, or "site → target" for a transfer."""
        return f"{self.site} → {self.target}" if self.target else self.site

    def format_amount(self, timing: ActivityTiming) -> str:
        """Return the amount in `timing` with its unit: bytes for a transfer, and rows for a step."""
        if self.target:
            return f"{format_quantity(timing.amount)}B"
        return f"{format_quantity(round(timing.amount))} rows"


class ScheduleExplanation:
    """The `schedule` of batch queries, and optionally the `record` of a run, as text, JSON and HTML."""

    def __init__(
        self, schedule: WorkloadSchedule, network: Network, record: ExecutionRecord | None = None
    ) -> None:
        self._schedule = schedule
        self._network = network
        self._record = record

    @cached_property
    def operators(self) -> tuple[ScheduleEntry, ...]:
        """The steps and the transfers, ordered by their predicted start."""
        entries: list[ScheduleEntry] = []
        for query_name in self._schedule.stage_graphs:
            entries += self._describe_query(query_name)
        return tuple(sorted(entries, key=lambda entry: entry.predicted.start))

    @property
    def seconds(self) -> dict[str, float]:
        """The predicted seconds from each query's arrival to its completion, by query name."""
        return {name: self._schedule.compute_duration(name) for name in self._schedule.arrival_times}

    @property
    def mean_seconds(self) -> float:
        """The mean over all queries of the predicted `seconds`."""
        return statistics.fmean(self.seconds.values())

    @property
    def measured_seconds(self) -> dict[str, float] | None:
        """The measured seconds from each query's arrival to its completion, by name. None without a run."""
        if not self._record:
            return None
        seconds = {}
        for name, arrival in self._schedule.arrival_times.items():
            timings = [
                ActivityTiming(*self._record.measurements[step])
                for step in self._schedule.stage_graphs[name].result_stages
            ]
            seconds[name] = max(timing.start + timing.seconds for timing in timings) - arrival
        return seconds

    @property
    def cost(self) -> Cost:
        """The predicted cost of the whole schedule, in busy seconds.

        `bottleneck` is that of the busiest site or link, `utilization` is the sum over all sites and links in
        use, `workers` is their number, and `seconds` is `mean_seconds`.
        """
        busy_seconds: dict[object, float] = defaultdict(float)
        for activity in self._schedule.start_times:
            busy_seconds[activity.resource] += activity.seconds
        totals = busy_seconds.values()
        return Cost(max(totals), sum(totals), len(totals), seconds=self.mean_seconds)

    @property
    def link_bytes(self) -> dict[NetworkLink, float]:
        """The predicted total bytes transferred, by `(origin, target)` site names. Omits unused links."""
        sites = self._network.sites
        byte_counts: dict[NetworkLink, float] = defaultdict(float)
        for activity in self._schedule.start_times:
            if isinstance(activity, Transfer):
                origin, target = activity.resource
                byte_counts[sites[origin], sites[target]] += activity.byte_count
        return dict(sorted(byte_counts.items()))

    def to_text(self, *, sql: bool = False) -> str:
        """Return the schedule's tables and summary as text. With `sql`, append the SQL of each step."""
        paragraphs = [
            format_table(rows, "<<" + ">" * (len(rows[0]) - 3)) for rows in self._build_tables().values()
        ]
        paragraphs.append("\n".join(self._summarize()))
        if sql:
            paragraphs += [
                f"{title}:\n{textwrap.indent(text, '  ')}" for title, text in self._list_statements()
            ]
        return escape_control_characters("\n\n".join(paragraphs))

    def to_json(self) -> str:
        """Return the schedule as a JSON document, with the SQL of each step."""
        links = [
            {"origin": origin, "target": target, "bytes": byte_count}
            for (origin, target), byte_count in self.link_bytes.items()
        ]
        return serialize_document(
            {
                "cost": asdict(self.cost),
                "seconds": self.seconds,
                "measured_seconds": self.measured_seconds,
                "links": links,
                "operators": [asdict(entry) for entry in self.operators],
            }
        )

    def to_html(self) -> str:
        """Return the schedule as a self-contained HTML page."""
        return render_document(self._repr_html_())

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        """Return the summary, timelines, tables and SQL as a styled HTML fragment, for notebooks."""
        sections = [t"<h1>Plan over sites</h1>"]
        sections += [t"<p>{line}</p>" for line in self._summarize()]
        sections.append(self._render_timeline("Timeline", [entry.predicted for entry in self.operators]))
        sections.append(self._render_timeline("As measured", [entry.measured for entry in self.operators]))
        for title, (headings, *rows) in self._build_tables().items():
            table = render_table(headings, [HtmlRow("words", row) for row in rows])
            sections.append(t"<h2>{title}</h2>{table}")
        sections.append(t"<h2>Generated SQL</h2>")
        for title, sql in self._list_statements():
            sections.append(t'<details class="db"><summary>{title}</summary><pre>{sql}</pre></details>')
        return add_style_sheet(join_markup(sections))

    def _render_timeline(self, title: str, timings: Sequence[ActivityTiming | None]) -> Template:
        """Return a Gantt chart of `timings` under `title`, or an empty template if all are None.

        `timings` correspond by position to `operators`.
        """
        has_several_queries = len(self._schedule.arrival_times) > 1
        bars = []
        for entry, timing in zip(self.operators, timings, strict=True):
            if timing:
                activity_type = "transfer" if entry.target else "step"
                category = entry.query if has_several_queries else activity_type
                label = f"{entry.name}: {entry.format_amount(timing)}"
                bars.append(TimelineBar(entry.location, timing.start, timing.seconds, category, label))
        return t"<h2>{title}</h2>{render_timeline(sorted(bars))}" if bars else t""

    def _describe_query(self, query_name: str) -> Iterator[ScheduleEntry]:
        """Yield an entry for each step and transfer of `query_name`, with its measurements after a run.

        Steps are named `step_1`, `step_2` and so on, prefixed by any explicit query name. A transfer has the
        name of its producer.
        """
        sites = self._network.sites
        activities = self._schedule.stage_graphs[query_name].activities
        name_prefix = "" if query_name == SINGLE_QUERY_NAME else f"{query_name}."
        steps = [activity for activity in activities if isinstance(activity, SiteStage)]
        step_names = {step: f"{name_prefix}step_{number}" for number, step in enumerate(steps, 1)}
        for activity in activities:
            start = self._schedule.start_times[activity]
            origin, target = activity.resource
            measured = ActivityTiming(*self._record.measurements[activity]) if self._record else None
            if isinstance(activity, Transfer):
                yield ScheduleEntry(
                    query=query_name,
                    name=step_names[activity.producer],
                    site=sites[origin],
                    target=sites[target],
                    action=_describe_transfer(activity),
                    sql=None,
                    predicted=ActivityTiming(start, activity.seconds, activity.byte_count),
                    measured=measured,
                )
            elif isinstance(activity, SiteStage):
                yield ScheduleEntry(
                    query=query_name,
                    name=step_names[activity],
                    site=sites[origin],
                    target=None,
                    action=_describe_step(activity, step_names),
                    sql=_render_step_sql(activity),
                    predicted=ActivityTiming(start, activity.seconds, activity.row_count),
                    measured=measured,
                )

    def _build_tables(self) -> dict[str, list[list[str]]]:
        """Return the cells of the tables "Steps and transfers" and "Links", by title.

        The first row of a table is its headings. A table without other rows is omitted.
        """
        measured_headings = ["measured", "seconds", "size"] if self._record else []
        entry_rows = [["step", "where", "start", "seconds", "size", *measured_headings, ""]]
        for entry in self.operators:
            cells = [entry.name, entry.location]
            for timing in (entry.predicted, entry.measured):
                if timing:
                    cells += [f"{timing.start:.2f}", f"{timing.seconds:.2f}", entry.format_amount(timing)]
            entry_rows.append([*cells, entry.action])
        link_rows = [["from", "to", "bytes", "seconds", ""]]
        for link, byte_count in self.link_bytes.items():
            seconds = byte_count / self._network.get_bandwidth(*link)
            link_rows.append([*link, f"{format_quantity(byte_count)}B", f"{seconds:.2f}", ""])
        tables = {"Steps and transfers": entry_rows, "Links": link_rows}
        return {title: rows for title, rows in tables.items() if len(rows) > 1}

    def _summarize(self) -> list[str]:
        """Return a line on each query's predicted and measured duration, then for several their mean."""
        measured_seconds = self.measured_seconds
        lines = []
        for name, seconds in self.seconds.items():
            subject = "The query" if name == SINGLE_QUERY_NAME else name
            line = f"{subject} is predicted to take {seconds:.3g} s."
            if measured_seconds:
                line += f" It took {measured_seconds[name]:.3g} s."
            lines.append(line)
        if len(lines) > 1:
            lines.append(f"The mean is {self.mean_seconds:.3g} s.")
        return lines

    def _list_statements(self) -> list[tuple[str, str]]:
        """Return a title and the SQL of each step."""
        return [(f"{entry.name} runs at {entry.site} as", entry.sql) for entry in self.operators if entry.sql]


def _render_step_sql(step: SiteStage) -> str:
    """Return the DuckDB query that computes the columns of `step` at its site."""
    with reserve_stack_frames(estimate_stack_frames(step.node)):
        return str(TableSql(Stage("", step.node, (), tuple(step.columns))))


def _describe_transfer(transfer: Transfer) -> str:
    """Return which rows `transfer` sends: "all rows", or a hash partition such as "25% by user_id"."""
    _, target = transfer.resource
    fraction = transfer.producer.key_shares.get(target)
    if not fraction:
        return "all rows"
    return f"{fraction:.0%} by {', '.join(key.name for key in transfer.producer.partition_keys)}"


def _describe_step(step: SiteStage, step_names: Mapping[SiteStage, str]) -> str:
    """Return the operators of `step` and what it reads, such as "join of orders, step_1".

    `step_names` has the display name of each step that produces one of its inputs.
    """
    operator_names = []
    input_names = []
    for node in walk_post_order(step.node):
        if isinstance(node, Scan):
            if node.source != EMPTY_SOURCE_NAME:
                producers = step.inputs.get(node.source, ())
                names = [
                    step_names[item if isinstance(item, SiteStage) else item.producer] for item in producers
                ]
                input_names.append(" + ".join(names) or node.source)
        elif not isinstance(node, Project | Rename):
            operator_names.append(get_stored_tag(node).lower())  # As in the names of a streaming plan.
    return f"{', '.join(dict.fromkeys(operator_names)) or 'rows'} of {', '.join(input_names) or 'the query'}"
