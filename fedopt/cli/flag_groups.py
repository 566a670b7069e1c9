"""Adds two things to Typer: flags that commands share through a dataclass, and sections in plain help."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from enum import StrEnum
from typing import Any

from typer.core import TyperCommand, TyperOption


class HelpSection(StrEnum):
    """The sections of `--help` after the everyday flags, in order. A flag's `rich_help_panel` names one."""

    CHECKPOINTS = "Checkpoints and monitoring"
    TUNING = "Performance tuning"
    CLUSTER = "Distributed execution"
    RESEARCH = "Research (override the optimizer and scheduler, to compare strategies)"


class SectionedCommand(TyperCommand):
    """Groups the flags in `--help` by `HelpSection`.

    Typer does that only when it renders with Rich, whose import would triple the time that `--help` takes.
    """

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Write the arguments and options to `formatter`, with one section for each `HelpSection` in use."""
        sections: dict[str, list[tuple[str, str]]] = {
            title: [] for title in ("Arguments", "Options", *HelpSection)
        }
        for parameter in self.get_params(ctx):
            title = (
                (parameter.rich_help_panel or "Options")
                if isinstance(parameter, TyperOption)
                else "Arguments"
            )
            if record := parameter.get_help_record(ctx):
                sections[title].append(record)
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)


def expand_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Return a wrapper of `command` whose signature has the fields of each dataclass parameter.

    Typer thus sees one flag for each field. The wrapper takes only keyword arguments, and rebuilds the
    dataclasses from them.
    """
    groups: dict[str, Any] = {}
    parameters = []
    for name, parameter in inspect.signature(command).parameters.items():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            parameters += [
                inspect.Parameter(
                    field.name, parameter.KEYWORD_ONLY, default=field.default, annotation=field.type
                )
                for field in dataclasses.fields(parameter.annotation)
            ]
        else:
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))

    @functools.wraps(command)
    def call_command(**values: Any) -> None:
        """Call `command` with `values`, after collecting the fields of each flag group into its dataclass."""
        for name, group in groups.items():
            values[name] = group(
                **{field.name: values.pop(field.name) for field in dataclasses.fields(group)}
            )
        command(**values)

    call_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return call_command
