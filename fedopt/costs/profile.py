"""Cost profiles, which hold the measured unit cost of each cost feature, and their file format."""

import functools
import json
import logging
import os
import platform
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import duckdb
import platformdirs

from fedopt.common.atomic_files import replace_atomically
from fedopt.common.package_data import get_data_directory
from fedopt.costs.cost import WorkUnits
from fedopt.errors import OptionError, OutputError, suggest_name

FORMAT_VERSION = 1
EXECUTION_MODES = ("pipelined", "in_turns")
_REMEDY = "Make a new one with: fedopt calibrate"
_MACHINE_KEYS = ("machine", "processor", "duckdb")
"""The keys of `measured_on` in which a difference changes the unit costs."""
_registered_unit_costs: dict[str, float] = {}

type ProfileSource = Profile | Mapping[str, float] | str | os.PathLike[str]
"""What the option `costs` takes: a profile, some unit costs, or the path of a profile."""


@dataclass(frozen=True)
class Profile:
    """The unit costs of one machine, and corrections that were measured for particular queries."""

    seconds: Mapping[str, float]
    """The CPU seconds per unit of work, by cost feature."""
    measured_on: Mapping[str, str] = field(default_factory=dict)
    error: Mapping[str, float] = field(default_factory=dict)
    """The `median` and `ninth_decile` of the relative error in CPU time, on runs left out of the fit."""
    corrections: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """By a subplan's fingerprint: measured factors for its `rows`, and its work per row in each engine."""
    overlap: Mapping[str, float] = field(default_factory=lambda: dict.fromkeys(EXECUTION_MODES, 1))
    """The `Cost.overlap` for each execution mode."""

    def price(self, work: WorkUnits) -> float:
        """Return the CPU seconds of `work`: the sum of units times unit cost over its cost features.

        Raises `ValueError` for a feature that has no unit cost.
        """
        try:
            return sum([self.seconds[feature] * units for feature, units in work.items()])
        except KeyError as error:
            raise ValueError(
                f"The cost feature {error.args[0]} has no unit cost. Add it to the unit_costs of the"
                " OperatorSpec that uses it, and register that spec before the profile is loaded."
            ) from None

    def with_unit_costs(self, seconds: Mapping[str, float]) -> Profile:
        """Return a copy in which `seconds` overrides the unit costs of the features that it names.

        Raises `OptionError` for an unknown feature, or a cost that is not a non-negative number.
        """
        for feature, unit_cost in seconds.items():
            if feature not in self.seconds:
                raise OptionError(
                    f"There is no cost feature {feature}.{suggest_name(str(feature), self.seconds)}"
                )
            if not _is_amount(unit_cost):
                raise OptionError(f"The cost of {feature} must be a number of seconds, not {unit_cost!r}.")
        return replace(self, seconds={**self.seconds, **seconds})

    def to_json(self) -> str:
        """Return the profile in its file format."""
        document = {
            "version": FORMAT_VERSION,
            "seconds": self.seconds,
            "measured_on": self.measured_on,
            "error": self.error,
            "corrections": self.corrections,
            "overlap": self.overlap,
        }
        return json.dumps(document, indent=2) + "\n"

    def save(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Write the profile atomically to `path`, by default the user's saved profile, and return the path.

        Raises `OutputError` if the write fails, or if an explicit `path` has content that is not a profile.
        """
        target = Path(path or get_saved_profile_path())
        load_replaceable_profile(path)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with replace_atomically(target.resolve()) as file:
                file.write(self.to_json().encode())
        except OSError as error:
            raise OutputError(f"Cannot write {target}: {error.strerror}.") from error
        return target


def resolve_profile(costs: ProfileSource | None) -> Profile:
    """Return the profile for the option `costs`.

    None is the user's saved profile, or else the default one, and a mapping changes some of its unit costs.
    A profile or a file gets the default unit costs for the features that it lacks.
    """
    if costs is None:
        saved_path = get_saved_profile_path()
        return resolve_profile(saved_path) if saved_path.is_file() else load_default_profile()
    if isinstance(costs, Profile):
        return _add_default_unit_costs(costs)
    if isinstance(costs, Mapping):
        return resolve_profile(None).with_unit_costs(costs)
    if not isinstance(costs, str | os.PathLike):
        raise OptionError(
            f"costs takes a profile, the path of one, or a dict of unit costs, not a {type(costs).__name__}."
        )
    stored_profile = _read_profile(Path(costs))
    try:
        profile = _add_default_unit_costs(stored_profile)
    except OptionError as error:
        raise OptionError(f"The cost profile {costs} is damaged. {error}") from None
    _warn_if_other_machine(
        str(costs), tuple(profile.measured_on.get(key, "unknown") for key in _MACHINE_KEYS)
    )
    return profile


def load_replaceable_profile(path: str | os.PathLike[str] | None) -> Profile | None:
    """Return the profile that saving to `path` would replace, if there is one.

    Raises `OutputError` if `path` has any other content. The default path may be overwritten in any case.
    """
    if str(path) == "-":
        raise OutputError("A cost profile is saved to a file, not to standard output.")
    target = Path(path or get_saved_profile_path())
    try:
        return _read_profile(target) if target.exists() else None
    except OptionError:
        if path and (not target.is_file() or target.stat().st_size):
            raise OutputError(
                f"{target} is no cost profile, so it is not replaced. Name another file."
            ) from None
        return None


def get_saved_profile_path() -> Path:
    """Return the path of the user's own profile, which may not exist."""
    return platformdirs.user_config_path("fedopt") / "costs.json"


def register_unit_costs(unit_costs: Mapping[str, float]) -> None:
    """Add `unit_costs`, in CPU seconds by feature, to the default profile of this process.

    A feature that is in the packaged profile keeps its calibrated cost.
    """
    _registered_unit_costs.update(unit_costs)


def load_default_profile() -> Profile:
    """Return the profile that is packaged with fedopt, with the registered cost features that it lacks."""
    profile = _read_packaged_profile()
    return replace(profile, seconds={**_registered_unit_costs, **profile.seconds})


def describe_machine() -> dict[str, str]:
    """Return this machine's OS, CPU, and DuckDB and Python versions, for `Profile.measured_on`."""
    return {
        "machine": f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores",
        "processor": _get_processor_name(),
        "duckdb": duckdb.__version__,
        "python": platform.python_version(),
    }


@functools.cache
def _read_packaged_profile() -> Profile:
    """Read the default cost profile that ships with fedopt, without the registered unit costs."""
    return _read_profile(get_data_directory("cost_models") / "default.json")


def _add_default_unit_costs(profile: Profile) -> Profile:
    """Return `profile` with the default unit cost for each feature that it lacks.

    Raises `OptionError` if `profile` has an unknown feature or an invalid cost.
    """
    return replace(profile, seconds=load_default_profile().with_unit_costs(profile.seconds).seconds)


@functools.cache
def _get_processor_name() -> str:
    """Return the CPU model. On Linux, `platform.processor()` gives only the architecture."""
    cpu_info = Path("/proc/cpuinfo")
    text = cpu_info.read_text() if cpu_info.exists() else ""
    match = re.search(r"^(?:model name|CPU part)\s*: (.*)", text, re.MULTILINE)
    return match[1] if match else platform.processor()


@functools.cache  # Each warning is logged once.
def _warn_if_other_machine(path: str, stored_values: tuple[str, ...]) -> None:
    """Log a warning, once per process, if the profile at `path` was measured on another machine.

    `stored_values` has the profile's value for each of `_MACHINE_KEYS`.
    """
    machine = describe_machine()
    differences = [
        f"{key} {value} (here {machine[key]})"
        for key, value in zip(_MACHINE_KEYS, stored_values, strict=True)
        if value != machine[key]
    ]
    if differences:
        logging.getLogger("fedopt").warning(
            f"The cost profile {path} was measured with {' and '.join(differences)}."
            " Its predictions may be off until you run: fedopt calibrate"
        )


def _read_profile(path: Path) -> Profile:
    """Read the profile at `path`, without checking its unit costs. Raises `OptionError` if it is not one."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise OptionError(f"Cannot read the cost profile {path}: {error.strerror}.") from error
    except ValueError as error:
        raise OptionError(f"The cost profile {path} is not JSON: {error}. {_REMEDY}") from error
    match content:
        case {"version": int(version)} if version > FORMAT_VERSION:
            raise OptionError(f"The cost profile {path} has format {version}, which needs a newer fedopt.")
        case {"version": int(), "seconds": dict(seconds), "measured_on": dict(measured_on)}:
            profile = Profile(
                seconds=seconds,
                measured_on=measured_on,
                error=content.get("error", {}),
                corrections=content.get("corrections", {}),
                overlap=content.get("overlap", dict.fromkeys(EXECUTION_MODES, 1)),
            )
            if _has_valid_values(profile):
                return profile
    raise OptionError(f"{path} is not a cost profile. {_REMEDY}")


def _has_valid_values(profile: Profile) -> bool:
    """Return whether the fields of `profile` other than `seconds` have the types and ranges of the format."""
    return (
        all(isinstance(value, str) for value in profile.measured_on.values())
        and isinstance(profile.corrections, dict)
        and all(map(_is_dict_of_amounts, (profile.error, profile.overlap, *profile.corrections.values())))
        and all(mode in profile.overlap and profile.overlap[mode] <= 1 for mode in EXECUTION_MODES)
    )


def _is_dict_of_amounts(value: object) -> bool:
    """Return whether `value` is a dict whose values are all ints or floats in `[0, 1e18)`."""
    return isinstance(value, dict) and all(map(_is_amount, value.values()))


def _is_amount(value: object) -> bool:
    """Return whether `value` is an int or a float in `[0, 1e18)`, and not a bool."""
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 1e18
