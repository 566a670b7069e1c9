"""The flags that set arguments of the Python API. Each is declared once, and commands take them in groups."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from fedopt.cli.flag_groups import HelpSection
from fedopt.cli.flag_values import (
    parse_assignments,
    parse_parameters,
    parse_placement,
    parse_rates,
    read_json,
)


def _declare_flag(section: HelpSection, description: str, *names: str, metavar: str | None = None) -> Any:
    """Return a Typer `Option` with the help text `description`, listed under `section` in `--help`.

    Without `names`, Typer derives the flag's name from the field.
    """
    return Option(*names, help=description, metavar=metavar, rich_help_panel=section)


@dataclass(frozen=True)
class QueryFlags:
    """What every command needs to bind and cost a query."""

    inputs: Annotated[
        list[str] | None,
        Option(
            "--input",
            "-i",
            metavar="NAME=PATH",
            help="Read the table NAME from a file, directory or glob, or from - for standard input.",
        ),
    ] = None
    params: Annotated[
        list[str] | None,
        Option("--param", metavar="NAME=VALUE", help="Set the parameter $NAME to a number, boolean or text."),
    ] = None
    database: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="A DuckDB database to read tables, views and macros from, and to insert into.",
        ),
    ] = None
    changes: Annotated[
        bool, Option("--changes", help="Emit a changelog with a _diff column, also for bounded input.")
    ] = False
    costs: Annotated[
        Path | None,
        _declare_flag(HelpSection.TUNING, "A cost profile from `fedopt calibrate`.", metavar="FILE"),
    ] = None

    def parse_inputs(self) -> dict[str, str]:
        """Return the path of each `--input NAME=PATH` by table name, or raise `OptionError`."""
        return parse_assignments("--input", self.inputs, "NAME=PATH")

    def parse_params(self) -> dict[str, object]:
        """Return the value of each `--param NAME=VALUE` by name, or raise `OptionError`."""
        return parse_parameters(self.params)

    def to_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments for `optimize`, `Runtime` and `calibrate`."""
        return {"database": self.database, "changes": self.changes, "costs": self.costs}


@dataclass(frozen=True)
class ClusterFlags:
    """Where a distributed query runs."""

    sites: Annotated[
        Path | None,
        _declare_flag(
            HelpSection.CLUSTER, "A TOML file of sites, their tables and their links.", metavar="FILE"
        ),
    ] = None
    cluster: Annotated[
        str | None,
        _declare_flag(HelpSection.CLUSTER, "A Dask scheduler, such as tcp://host:8786.", metavar="ADDRESS"),
    ] = None

    @property
    def is_distributed(self) -> bool:
        """Whether `--sites` or `--cluster` is given."""
        return bool(self.sites or self.cluster)


@dataclass(frozen=True)
class PlannerFlags:
    """The options of the optimizer, for `run` and `explain`."""

    rates: Annotated[
        list[str] | None,
        _declare_flag(
            HelpSection.TUNING,
            "The rows per second to plan the input NAME for. A run rate-limits a bounded input to it.",
            "--rate",
            metavar="NAME=N",
        ),
    ] = None
    workers: Annotated[
        int | None, _declare_flag(HelpSection.TUNING, "The number of worker threads. [default: one per core]")
    ] = None
    parts: Annotated[
        str, _declare_flag(HelpSection.TUNING, "The parallelism of each stateful operator.", metavar="auto|N")
    ] = "auto"
    latency: Annotated[
        float, _declare_flag(HelpSection.TUNING, "The latency target for unbounded input.", metavar="SECONDS")
    ] = 0.1
    batch_rows: Annotated[
        int | None, _declare_flag(HelpSection.TUNING, "The maximum number of rows in a source's batch.")
    ] = None
    memory_limit: Annotated[
        str | None,
        _declare_flag(
            HelpSection.TUNING,
            "The limit for operator state, and again for DuckDB, such as 2GB. [default: 40% of the memory]",
            metavar="SIZE",
        ),
    ] = None
    statistics: Annotated[
        Path | None, _declare_flag(HelpSection.TUNING, "A JSON file of statistics, by input.", metavar="FILE")
    ] = None
    placement: Annotated[
        list[str] | None,
        _declare_flag(
            HelpSection.RESEARCH,
            "Force the engine of all operators, or of the operator NAME. [default: auto]",
            metavar="auto|spe|db|NAME=ENGINE",
        ),
    ] = None
    join_order: Annotated[
        str,
        _declare_flag(
            HelpSection.RESEARCH, "Reorder joins by cost, or keep their order.", metavar="auto|written"
        ),
    ] = "auto"
    routing: Annotated[
        str,
        _declare_flag(
            HelpSection.RESEARCH,
            "The routing policy of eddies, which reorder filters and joins at run time.",
            metavar="auto|fixed|rank|naive|lottery|windowed",
        ),
    ] = "auto"
    siting: Annotated[
        str,
        _declare_flag(
            HelpSection.RESEARCH,
            "The site placement strategy. All but auto are baselines.",
            metavar="auto|placement|blind|bytes|central",
        ),
    ] = "auto"

    def to_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments that `optimize` and `Runtime` share: all flags except `siting`.

        This reads the `statistics` file, and raises `OptionError` for a malformed value.
        """
        return {
            "rates": parse_rates(self.rates),
            "workers": self.workers,
            "parts": int(self.parts) if self.parts.isdecimal() else self.parts,
            "latency": self.latency,
            "batch_rows": self.batch_rows,
            "memory_limit": self.memory_limit,
            "statistics": read_json(self.statistics) if self.statistics else None,
            "placement": parse_placement(self.placement),
            "join_order": self.join_order,
            "routing": self.routing,
        }


@dataclass(frozen=True)
class ExecutionFlags:
    """The options of a run. Each field is named as the argument that it sets."""

    as_live: Annotated[
        bool, Option("--as-live", help="Read files as unbounded streams, in which rows can be late.")
    ] = False
    checkpoint: Annotated[
        Path | None,
        _declare_flag(
            HelpSection.CHECKPOINTS, "Write checkpoints to DIR, and resume from them.", metavar="DIR"
        ),
    ] = None
    keep_open: Annotated[
        bool,
        _declare_flag(
            HelpSection.CHECKPOINTS,
            "Emit no final watermark when the input ends, so that a later run continues the open windows.",
            "--keep-open",
        ),
    ] = False
    rebuild: Annotated[
        bool,
        _declare_flag(
            HelpSection.CHECKPOINTS, "Let a changed query resume from the checkpoint.", "--rebuild"
        ),
    ] = False
    metrics_port: Annotated[
        int | None,
        _declare_flag(HelpSection.CHECKPOINTS, "Serve Prometheus metrics on PORT.", metavar="PORT"),
    ] = None
    metrics_host: Annotated[
        str | None,
        _declare_flag(
            HelpSection.CHECKPOINTS, "The address for --metrics-port. [default: 127.0.0.1]", metavar="HOST"
        ),
    ] = None
    adapt: Annotated[
        bool | None,
        _declare_flag(
            HelpSection.TUNING, "Re-optimize the plan while it runs. [default: for unbounded input]"
        ),
    ] = None

    def to_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments for `Plan.execute` and `Runtime`."""
        return asdict(self)
