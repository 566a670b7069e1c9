"""Validation and parsing of the options in `CREATE TABLE … WITH (…)`."""

import fnmatch
import functools
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from fedopt.common import duckdb_connection
from fedopt.connectors.file_system import get_codec, resolve_file_uri
from fedopt.connectors.inference_cache import InferenceCache
from fedopt.errors import OptionError, suggest_name
from fedopt.plan.table_descriptor import is_upsert
from fedopt.plan.table_options import redact_option

_BOOLEAN_VALUES = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


@dataclass(frozen=True)
class SourceOptions:
    """The options that apply to every source, whatever its connector and format."""

    time_zone: str = "UTC"
    """The zone of times without an offset that are read as TIMESTAMPTZ."""
    rejects_path: Path | None = None
    """The dead-letter file for bad and late rows."""
    idle_timeout: float | None = None
    """The seconds without a row after which a partition stops holding back the watermark."""
    refresh_seconds: float | None = None
    """For a table: the seconds after which it is loaded again."""
    is_shared: bool = False
    """Whether several queries may read the source, so that a row can be bad for only some of them."""
    not_null_columns: tuple[str, ...] = ()
    is_upsert: bool = False
    primary_key: tuple[str, ...] = ()

    @property
    def defers_row_errors(self) -> bool:
        """Whether the source marks every bad row in its batch for the consumers, instead of raising."""
        return self.is_shared or self.is_lenient

    @property
    def is_lenient(self) -> bool:
        """Whether reading continues after a bad row."""
        return self.rejects_path is not None


DEFAULT_SOURCE_OPTIONS = SourceOptions()


@dataclass(frozen=True)
class ConnectorOptions:
    """The options of one table. Each getter returns None for an absent key, and raises for a bad value."""

    table: str
    values: Mapping[str, str] = field(repr=False)
    """The text of each option. For a script this is a `TableOptions`, which expands `${NAME}` on access."""
    time_zone: str = "UTC"
    is_shared: bool = False
    primary_key: tuple[str, ...] = ()
    not_null_columns: tuple[str, ...] = ()
    inference_cache: InferenceCache = field(default_factory=InferenceCache, compare=False, repr=False)

    @property
    def is_upsert(self) -> bool:
        """Whether each row replaces the previous row with the same primary key."""
        return is_upsert(self.values)

    @property
    def connector_name(self) -> str:
        """The option `connector` in lower case, which is "file" by default."""
        return self.values.get("connector", "file").lower()

    @functools.cached_property
    def source_options(self) -> SourceOptions:
        """The parsed options that apply to every source."""
        if not is_time_zone(self.time_zone):
            raise OptionError(
                f"There is no time zone {self.time_zone!r}. Use a name such as 'Europe/Berlin'."
            )
        return SourceOptions(
            time_zone=self.time_zone,
            idle_timeout=self.get_seconds("idle_timeout"),
            refresh_seconds=self.get_seconds("refresh"),
            rejects_path=self._get_rejects_path(),
            is_shared=self.is_shared,
            not_null_columns=self.not_null_columns,
            is_upsert=self.is_upsert,
            primary_key=self.primary_key,
        )

    def validate_keys(self, allowed_keys: Collection[str]) -> None:
        """Raise `OptionError` for a key outside `allowed_keys`, where a trailing `*` matches any suffix."""
        for key in self.values:
            if not any(fnmatch.fnmatchcase(key, pattern) for pattern in allowed_keys):
                suggestion = suggest_name(key, allowed_keys, max_listed=24)
                raise OptionError(f"Table {self.table} takes no option {key}.{suggestion}")

    def create_value_error(self, key: str, expected: str) -> OptionError:
        """Return the error for a value of `key` that is not as `expected` describes. It hides secrets."""
        value = redact_option(self.values, key)
        return OptionError(f"Option {key} of table {self.table} must be {expected}, not {value!r}.")

    def get_text(self, key: str) -> str | None:
        """Return option `key` unparsed, or None if absent."""
        return self.values.get(key)

    def get_choice[T](self, key: str, choices: Mapping[str, T]) -> T | None:
        """Return the value in `choices` that option `key` names, ignoring case, or None if absent.

        Raise `OptionError` for a name outside `choices`.
        """
        if key not in self.values:
            return None
        name = self.values[key].lower()
        if name not in choices:
            raise self.create_value_error(key, "one of " + ", ".join(map(repr, choices)))
        return choices[name]

    def get_boolean(self, key: str) -> bool | None:
        """Return option `key`, which is true, yes, 1, false, no or 0 in any case, or None if absent."""
        return self.get_choice(key, _BOOLEAN_VALUES)

    def get_integer(self, key: str, *, minimum: int = 0, maximum: int = 2**31 - 1) -> int | None:
        """Return option `key` as an integer, or None if absent.

        Raise `OptionError` unless it is from `minimum` to `maximum`, both inclusive.
        """
        if key not in self.values:
            return None
        try:
            number = int(self.values[key])
        except ValueError:
            number = None
        if number is None or not minimum <= number <= maximum:
            raise self.create_value_error(key, f"a whole number from {minimum} to {maximum:,}")
        return number

    def get_seconds(self, key: str) -> float | None:
        """Return option `key` in seconds, or None if absent.

        Raise `OptionError` unless it is a positive interval such as '30 seconds'.
        """
        if key not in self.values:
            return None
        seconds = self._cast_to_epoch_seconds(key, "INTERVAL")
        if seconds is None or seconds <= 0:
            raise self.create_value_error(key, "a length of time, such as '30 seconds'")
        return seconds

    def get_epoch_seconds(self, key: str, alternatives: str) -> float:
        """Return option `key`, a timestamp that must be present, in seconds since 1970.

        `alternatives` lists the other valid values for the error message.
        """
        seconds = self._cast_to_epoch_seconds(key, "TIMESTAMPTZ")
        if seconds is None:
            raise self.create_value_error(key, f"{alternatives} or a time, such as '2026-05-01 09:00:00'")
        return seconds

    def get_time_format(self, key: str) -> str | None:
        """Return option `key`, or None if absent. Raise `OptionError` unless it is a strptime format."""
        if key not in self.values:
            return None
        if not _is_time_format(self.values[key]):
            raise self.create_value_error(key, "a strptime format, such as '%d/%m/%Y %H:%M:%S'")
        return self.values[key]

    def get_character(self, key: str, *, allows_empty: bool = False) -> str | None:
        """Return option `key`: one ASCII character, where `\\t` is a tab, or "" if `allows_empty`."""
        if key not in self.values:
            return None
        character = self.values[key].replace("\\t", "\t")
        if allows_empty and not character:
            return character
        if len(character) != 1 or not character.isascii() or character in "\r\n\0":
            raise self.create_value_error(key, "one ASCII character")
        return character

    def _get_rejects_path(self) -> Path | None:
        """Return option `rejects`, or None. Raise `OptionError` unless it is a local, uncompressed path."""
        if "rejects" not in self.values:
            return None
        text = resolve_file_uri(self.values["rejects"])
        path = Path(os.path.expanduser(text))  # noqa: PTH111
        if text in ("", "-") or "://" in text or "\0" in text or get_codec(path):
            raise self.create_value_error(
                "rejects", "the path of an uncompressed local file, such as 'rejects.jsonl'"
            )
        return path

    def _cast_to_epoch_seconds(self, key: str, type_name: str) -> float | None:
        """Return DuckDB's `epoch` of option `key` cast to `type_name`, or None if the cast fails."""
        with open_zoned_cursor(self.time_zone) as connection:
            sql = f"SELECT epoch(TRY_CAST(? AS {type_name}))"
            [(seconds,)] = connection.execute(sql, [self.values[key]]).fetchall()
        return None if seconds is None else float(seconds)


@functools.lru_cache(64)
def is_time_zone(name: str) -> bool:
    """Return whether DuckDB knows the time zone `name`."""
    try:
        if name != "UTC":
            open_zoned_cursor(name).close()
    except duckdb_connection.ERRORS:
        return False
    return True


def open_zoned_cursor(time_zone: str) -> duckdb_connection.Connection:
    """Return a DuckDB cursor whose session has `time_zone`."""
    connection = duckdb_connection.open_cursor()
    if time_zone != "UTC":
        connection.execute(f"SET TimeZone = {duckdb_connection.quote_text(time_zone)}")
    return connection


@functools.lru_cache(64)
def _is_time_format(time_format: str) -> bool:
    """Return whether DuckDB's `strptime` accepts `time_format`, and it has at least one `%` specifier."""
    try:
        duckdb_connection.run_query(f"SELECT try_strptime('', {duckdb_connection.quote_text(time_format)})")
    except duckdb_connection.ERRORS:
        return False
    return "%" in time_format
