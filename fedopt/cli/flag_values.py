"""Parses the values of command-line arguments, and reads the files that they name."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedopt.errors import InputError, OptionError


def read_sql(argument: str, inputs: Mapping[str, str]) -> str:
    """Return the script that `argument` gives: SQL, the path of a file, or "-" for standard input.

    `argument` is a path if it is one word, ends in `.sql` or names an existing file. Raise `InputError` if
    the text cannot be read, and `OptionError` if `argument` and a path in `inputs` are both "-".
    """
    if argument == "-":
        if "-" in inputs.values():
            raise OptionError("Standard input cannot hold both the SQL and an input.")
        try:
            return _decode_text(sys.stdin.buffer.read(), "Standard input")
        except OSError as error:
            raise InputError(f"Cannot read standard input: {error.strerror}.") from error
    is_one_word = len(argument.split()) == 1
    is_path = is_one_word or argument.lower().endswith(".sql") or Path(argument).is_file()
    return _read_text(Path(argument)) if is_path else argument


def read_json(path: Path) -> Any:
    """Parse the file at `path`. Raise `InputError` if it is unreadable, or `OptionError` if not JSON."""
    try:
        return json.loads(_read_text(path))
    except ValueError as error:
        raise OptionError(f"{path} is not JSON: {error}.") from error


def parse_assignments(flag: str, arguments: list[str] | None, expected_form: str) -> dict[str, str]:
    """Return the values in the `NAME=VALUE` `arguments` of the repeated `flag`, by name.

    Raise `OptionError` for an empty name or value, citing `expected_form`, or for a name that repeats in any
    case.
    """
    assignments: dict[str, str] = {}
    for argument in arguments or ():
        name, _, value = argument.partition("=")
        if not name or not value:
            raise OptionError(f"{flag} takes {expected_form}, not {argument!r}.")
        if name.lower() in map(str.lower, assignments):
            raise OptionError(f"{flag} names {name} twice.")
        assignments[name] = value
    return assignments


def parse_parameters(arguments: list[str] | None) -> dict[str, object]:
    """Return the values of the `--param` `arguments` by name, each as a JSON scalar or else as text."""
    assignments = parse_assignments("--param", arguments, "NAME=VALUE")
    return {name: _parse_scalar(text) for name, text in assignments.items()}


def parse_rates(arguments: list[str] | None) -> dict[str, float]:
    """Return the rows per second in the `--rate` `arguments` by input name, or raise `OptionError`."""
    assignments = parse_assignments("--rate", arguments, "NAME=N")
    try:
        return {name: float(text) for name, text in assignments.items()}
    except ValueError as error:
        raise OptionError(f"--rate takes a number of rows per second: {error}.") from error


def parse_placement(arguments: list[str] | None) -> str | dict[str, str]:
    """Return the `--placement` `arguments` as one value for all operators, or as engines by name.

    Without arguments, return "auto". Raise `OptionError` if there are several and one is not `NAME=ENGINE`.
    """
    if not arguments:
        return "auto"
    if len(arguments) == 1 and "=" not in arguments[0]:
        return arguments[0]
    return parse_assignments("--placement", arguments, "one of auto, spe and db, or NAME=ENGINE")


def _parse_scalar(text: str) -> object:
    """Return the value of `text` if it is a JSON scalar. Anything else, such as 007, stays text."""
    try:
        value = json.loads(text, parse_constant=str)
    except ValueError:
        return text
    return text if isinstance(value, list | dict) else value


def _read_text(path: Path) -> str:
    """Return the UTF-8 text of the file at `path`, or raise `InputError`."""
    try:
        return _decode_text(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _decode_text(data: bytes, source_name: str) -> str:
    """Decode `data` as UTF-8 without any byte order mark, or raise `InputError` for `source_name`."""
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{source_name} is not UTF-8 text: {error.reason} at byte {error.start}.") from error
