"""The options of a table, with `${NAME}` expanded by the process that reads the value."""

import os
import re
from collections.abc import Iterator, Mapping

from fedopt.common.redaction import DISTINCTIVE_LENGTH, MASK, is_secret_name, redact_secrets, register_secret
from fedopt.errors import SqlError

VARIABLE_REFERENCE = re.compile(r"\$\{(\w+)\}")


class TableOptions(Mapping[str, str]):
    """Options that are stored, compared and pickled unexpanded. Reading one registers its secrets."""

    def __init__(self, templates: Mapping[str, str] = {}, locations: Mapping[str, str] = {}) -> None:
        """`templates` are the unexpanded values, and `locations` their lines and columns in the script."""
        self._templates = _get_templates(templates)
        self._locations = dict(locations)

    def __getitem__(self, key: str) -> str:
        """Return the value of `key` with each `${NAME}` expanded, and register its secrets for redaction.

        Raises `SqlError` if an environment variable is not set.
        """
        template = self._templates[key]
        if is_secret_name(key) and not VARIABLE_REFERENCE.search(template):
            register_secret(template)
        return VARIABLE_REFERENCE.sub(lambda match: self._read_variable(key, match[1]), template)

    def __contains__(self, key: object) -> bool:
        return key in self._templates

    def __iter__(self) -> Iterator[str]:
        return iter(self._templates)

    def __len__(self) -> int:
        return len(self._templates)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mapping) and self._templates == _get_templates(other)

    def __or__(self, other: Mapping[str, str]) -> TableOptions:
        """Return these options overridden by `other`, without expanding any value."""
        locations = {key: location for key, location in self._locations.items() if key not in other}
        return TableOptions(self._templates | _get_templates(other), locations)

    def __repr__(self) -> str:
        return repr({key: redact_option(self, key) for key in self})

    def _read_variable(self, key: str, variable_name: str) -> str:
        """Return the environment variable `variable_name` for the option `key`. Raises `SqlError` if unset.

        The value is registered for redaction if either name denotes a secret, or if it has at least
        `DISTINCTIVE_LENGTH` characters.
        """
        if variable_name not in os.environ:
            location = self._locations.get(key, f"Option {key}")
            raise SqlError(f"{location}: The environment variable {variable_name} is not set.")
        value = os.environ[variable_name]
        is_secret = is_secret_name(key) or is_secret_name(variable_name)
        # Replacing a short value such as `json` or `1000` would corrupt unrelated messages.
        if is_secret or len(value) >= DISTINCTIVE_LENGTH:
            register_secret(value, f"${{{variable_name}}}", match_prefix=is_secret)
        return value


def redact_option(options: Mapping[str, str], key: str) -> str:
    """Return the value of `key` for a message: as written, and masked if it is a literal secret."""
    template = _get_templates(options)[key]
    if is_secret_name(key) and not VARIABLE_REFERENCE.fullmatch(template):
        return MASK
    return redact_secrets(template)


def _get_templates(options: Mapping[str, str]) -> dict[str, str]:
    """Return a copy of `options` with each `${NAME}` unexpanded."""
    return dict(options._templates if isinstance(options, TableOptions) else options)
