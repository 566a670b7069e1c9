"""The commands `fedopt run`, `explain` and `calibrate`. Each imports the engine only when it is called."""

import re
import sys
from dataclasses import replace
from enum import StrEnum, auto
from pathlib import Path
from typing import Annotated, Any, Protocol

from typer import Argument, Exit, Option, Typer, TyperException
from typer.core import TyperGroup

import fedopt
from fedopt.cli.flag_groups import HelpSection, SectionedCommand, expand_flag_groups
from fedopt.cli.flag_values import parse_rates, read_sql
from fedopt.cli.flags import ClusterFlags, ExecutionFlags, PlannerFlags, QueryFlags
from fedopt.cli.streams import print_message, print_output
from fedopt.errors import sanitize_message

_BROKEN_PIPE_STATUS = 141
"""The exit status that a shell reports for a command that SIGPIPE has ended."""
_LEADING_SQL_COMMENT = re.compile(r"--(?![\w-]+=).*\n")

_SqlArgument = Annotated[
    str, Argument(metavar="SQL_OR_FILE", help="SQL, the path of a SQL file, or - for standard input.")
]


class _Renderable(Protocol):
    """A plan, or the explanation of one."""

    def to_text(self, *, sql: bool = False) -> str:
        """Return the plan as text. With `sql`, append the SQL that DuckDB runs."""

    def to_json(self) -> str:
        """Return the plan as a JSON document."""

    def to_html(self) -> str:
        """Return the plan as a self-contained HTML page."""


class _CommandGroup(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """Run the subcommand, with secrets masked in usage errors and exit status 141 for a broken pipe."""
        try:
            return super().invoke(ctx)
        except TyperException as error:  # Its message quotes arguments, such as SQL and file names.
            error.message = sanitize_message(error.message)
            raise
        except BrokenPipeError:  # Typer would report status 1, as for an error.
            raise Exit(_BROKEN_PIPE_STATUS) from None


app = Typer(
    cls=_CommandGroup,
    help="Continuous SQL, placed by cost across a stream engine and DuckDB.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class ResultFormat(StrEnum):
    TABLE = auto()
    CSV = auto()
    JSONL = auto()
    PARQUET = auto()


class PlanFormat(StrEnum):
    TEXT = auto()
    JSON = auto()
    HTML = auto()


def run_command_line() -> None:
    """Run the Typer application on `sys.argv`, which ends by raising `SystemExit`.

    An argument that starts with a SQL comment is first prefixed with a space in `sys.argv`.
    """
    # A leading space keeps SQL that starts with a comment from being parsed as an option.
    sys.argv[1:] = [
        f" {argument}" if _LEADING_SQL_COMMENT.match(argument) else argument for argument in sys.argv[1:]
    ]
    app(prog_name="fedopt")


def _print_version(is_requested: bool) -> None:
    """Print the package version and raise `Exit` if `is_requested`. The callback of `--version`."""
    if is_requested:
        from importlib.metadata import version

        print_output(f"fedopt {version('fedopt')}")
        raise Exit


@app.callback()
def _declare_global_flags(
    _: Annotated[
        bool, Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Do nothing. Typer reads the flags that precede a subcommand from this callback's signature."""


@app.command("run", cls=SectionedCommand)
@expand_flag_groups
def run_script(
    query: _SqlArgument,
    query_flags: QueryFlags,
    *,
    output: Annotated[
        str | None,
        Option(
            "--output",
            "-o",
            metavar="PATH",
            help="Write the result to a file, or to part files in a directory/.",
        ),
    ] = None,
    result_format: Annotated[
        ResultFormat | None,
        Option("--format", help="[default: by the output's extension; table on a terminal, else csv]"),
    ] = None,
    execution_flags: ExecutionFlags,
    planner_flags: PlannerFlags,
    cluster_flags: ClusterFlags,
    policy: Annotated[
        str,
        Option(
            metavar="rr|fcfs|srpt|hr|hnr|lsf|bsd",
            help="The scheduling policy among several queries.",
            rich_help_panel=HelpSection.RESEARCH,
        ),
    ] = "bsd",
) -> None:
    """Run a query and write its rows, or run several INSERT INTO statements together."""
    from fedopt.cli.run_command import run_plan, run_statement_set
    from fedopt.scheduling.policies import create_policy

    create_policy(policy)  # A single query has no use for the policy, and would not validate it.
    run_arguments = execution_flags.to_arguments() | {"paced": bool(planner_flags.rates)}
    plan = _plan_script(query, query_flags, planner_flags, cluster_flags, policy=policy, **run_arguments)
    if isinstance(plan, fedopt.Plan):
        run_plan(plan, output, result_format and result_format.value, **run_arguments)
    elif output or result_format:
        raise fedopt.OptionError("Each INSERT INTO has its own output, so leave out --output and --format.")
    elif not run_statement_set(plan, parse_rates(planner_flags.rates)):
        raise Exit(1)


@app.command("explain", cls=SectionedCommand)
@expand_flag_groups
def explain_script(
    query: _SqlArgument,
    query_flags: QueryFlags,
    *,
    plan_format: Annotated[PlanFormat, Option("--format", help="The format of the plan.")] = PlanFormat.TEXT,
    show_sql: Annotated[
        bool, Option("--sql", help="Also print the SQL that DuckDB runs. JSON and HTML always have it.")
    ] = False,
    analyze: Annotated[
        bool, Option("--analyze", help="Run the query, and show measurements beside the estimates.")
    ] = False,
    seconds: Annotated[
        float | None,
        Option(help="The time limit for --analyze. [default: 10 for unbounded or rate-limited input]"),
    ] = None,
    planner_flags: PlannerFlags,
    cluster_flags: ClusterFlags,
) -> None:
    """Show the physical plan: each operator's engine, rate and cost."""
    if seconds is not None and not analyze:
        raise fedopt.OptionError("--seconds limits the run of --analyze, so give that too.")
    plan = _plan_script(query, query_flags, planner_flags, cluster_flags)
    explanation: _Renderable
    if analyze:
        explanation = plan.analyze(seconds)
    else:
        explanation = plan if isinstance(plan, fedopt.Plan) else plan.explain()
    match plan_format:
        case PlanFormat.TEXT:
            print_output(explanation.to_text(sql=show_sql))
        case PlanFormat.JSON:
            print_output(explanation.to_json())
        case PlanFormat.HTML:
            print_output(explanation.to_html())


@app.command("calibrate", cls=SectionedCommand)
@expand_flag_groups
def calibrate_costs(
    query: Annotated[
        str | None, Argument(metavar="[SQL_OR_FILE]", help="A query to measure, instead of the machine.")
    ] = None,
    *,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="[default: the profile that later queries load]"),
    ] = None,
    seconds: Annotated[
        float | None, Option(help="How long to measure. [default: 45, or 5 for a query]")
    ] = None,
    query_flags: QueryFlags,
    cluster_flags: ClusterFlags,
) -> None:
    """Measure this machine or one query and save the cost profile, or measure the links between sites."""
    if not cluster_flags.is_distributed:
        _calibrate_profile(query, query_flags, output, seconds)
    elif query or not cluster_flags.sites:
        raise fedopt.OptionError("To measure links, give --sites and --cluster, and no query.")
    else:
        _calibrate_links(cluster_flags.sites, cluster_flags.cluster, output, seconds)


def _calibrate_profile(
    query: str | None, flags: QueryFlags, output: Path | None, seconds: float | None
) -> None:
    """Calibrate this machine, or else `query`, for `seconds`, and save the cost profile to `output`.

    `query` is SQL, a path or "-", and `flags` has its inputs and parameters. `output` defaults to the profile
    that later queries load. Calibrating the machine keeps the query corrections of the profile that it
    replaces, and prints the prediction error.
    """
    from fedopt.cli.progress import show_task_progress
    from fedopt.costs.profile import load_replaceable_profile

    inputs = flags.parse_inputs()
    arguments = flags.to_arguments() | {"params": flags.parse_params()}
    arguments = {name: value for name, value in arguments.items() if value}
    sql = query and read_sql(query, inputs)
    previous_profile = load_replaceable_profile(output)
    with show_task_progress("Calibrating") as report_progress:
        profile = fedopt.calibrate(sql, inputs, seconds=seconds, progress=report_progress, **arguments)
    if not sql:
        profile = replace(profile, corrections=previous_profile.corrections if previous_profile else {})
        print_message(
            f"On runs left out of the fit, CPU time was predicted within {profile.error['median']:.0%} for"
            f" half, and within {profile.error['ninth_decile']:.0%} for nine in ten."
        )
    print_message(f"Saved the cost profile to {profile.save(output)}.")


def _calibrate_links(sites: Path, cluster: str | None, output: Path | None, seconds: float | None) -> None:
    """Measure and print the bandwidth of each link between the sites in the file `sites`.

    `cluster` is the Dask scheduler's address, and `seconds` the approximate time for each direction of a
    link. The result is saved to `output`, or else back to `sites`.
    """
    from fedopt.cli.progress import show_task_progress

    with show_task_progress("Measuring links") as report_progress:
        bandwidths = fedopt.calibrate_sites(
            sites, cluster, output=output, seconds=seconds, progress=report_progress
        )
    for (origin, target), mbps in bandwidths.items():
        print_message(f"{origin} → {target}: {mbps:g} Mbit/s")
    print_message(f"Saved the links to {output or sites}.")


def _plan_script(
    query: str,
    query_flags: QueryFlags,
    planner_flags: PlannerFlags,
    cluster_flags: ClusterFlags,
    **runtime_arguments: Any,
) -> fedopt.Plan | fedopt.Runtime:
    """Return the `Plan` of a single query, or for a statement set a `Runtime` that has not started.

    `query` is SQL, a path or "-". `runtime_arguments` apply only to the `Runtime`. Raise `OptionError` for a
    statement set with `--sites` or `--cluster`.
    """
    from fedopt.sql import split_script

    inputs = query_flags.parse_inputs()
    params = query_flags.parse_params()
    arguments = query_flags.to_arguments() | planner_flags.to_arguments()
    sql = read_sql(query, inputs)
    if len(split_script(sql, params)) == 1:
        return fedopt.optimize(
            sql,
            inputs,
            params=params,
            sites=cluster_flags.sites,
            cluster=cluster_flags.cluster,
            siting=planner_flags.siting,
            **arguments,
        )
    if cluster_flags.is_distributed:
        raise fedopt.OptionError("With --sites or --cluster, a script has one query. Run each by itself.")
    runtime = fedopt.Runtime(inputs, sealed=True, **arguments, **runtime_arguments)
    runtime.add_script(sql, params=params)
    return runtime
