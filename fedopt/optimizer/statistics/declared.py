"""The statistics that users declare, and the defaults for inputs with neither statistics nor data."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Real

from fedopt.catalog.identifiers import normalize_keys, to_identifier
from fedopt.errors import OptionError, suggest_name

DEFAULT_ROWS_PER_SECOND = 1_000
DEFAULT_TABLE_ROWS = 10_000
DEFAULT_DISTINCT_COUNT = 100
DEFAULT_TEXT_BYTES = 12
DEFAULT_SELECTIVITY = 1 / 3
_MAX_NUMBER = 1e18


@dataclass(frozen=True)
class DeclaredStatistics:
    """The declared statistics of one input. The field names are the keys of the `statistics` option."""

    rows: float | None = None
    rows_per_second: float | None = None
    """Rows per second of event time."""
    distinct: Mapping[str, float] = field(default_factory=dict)
    """Distinct counts, by column name in the form of `canonicalize_sql`."""
    selectivity: Mapping[str, float] = field(default_factory=dict)
    """The fraction of rows that pass, by condition in the form of `canonicalize_sql`."""


def canonicalize_sql(sql: str) -> str:
    """Return `sql` in lower case, without white space, parentheses and double quotes, and with != as <>."""
    return re.sub(r"[\s()\"]", "", sql).lower().replace("!=", "<>")


def parse_statistics(statistics: object) -> dict[str, DeclaredStatistics]:
    """Return the user's `statistics` argument by input name. Raises `OptionError` if it is malformed."""
    return {
        input_name: _parse_input_statistics(input_name, values)
        for input_name, values in _require_mapping("statistics", statistics).items()
    }


def validate_statistic_names(
    statistics: Mapping[str, DeclaredStatistics],
    column_names: Mapping[str, Sequence[str]],
    conditions: Sequence[str],
) -> None:
    """Raise `OptionError` if `statistics` refer to an input, a column or a condition that no query has.

    Args:
        column_names: The columns of each input that the queries read.
        conditions: The SQL of each filter condition in the queries.
    """
    columns_by_input = normalize_keys(column_names)
    canonical_conditions = set(map(canonicalize_sql, conditions))
    for input_name, declared in statistics.items():
        columns = columns_by_input.get(to_identifier(input_name))
        if columns is None:
            raise OptionError(
                f"The query reads no input {input_name}.{suggest_name(input_name, column_names)}"
            )
        canonical_columns = set(map(canonicalize_sql, columns))
        for column in declared.distinct:
            if column not in canonical_columns:
                raise OptionError(f"{input_name} has no column {column}.{suggest_name(column, columns)}")
        for condition in declared.selectivity:
            if condition not in canonical_conditions:
                available = "; ".join(dict.fromkeys(conditions)) or "none"
                raise OptionError(
                    f"The plan has no condition {condition} to declare a selectivity for. It has: {available}"
                )


def parse_positive(label: str, value: object, maximum: float = math.inf) -> float:
    """Return `value` as a float if it is in (0, `maximum`], or raise an `OptionError` that names `label`."""
    if not isinstance(value, Real) or not 0 < float(value) <= min(maximum, _MAX_NUMBER):
        limit = f" up to {maximum}" if maximum < math.inf else ""
        raise OptionError(f"{label} must be a positive number{limit}, not {value!r}.")
    return float(value)


def parse_non_negative(label: str, value: object, maximum: float = math.inf) -> float:
    """Return `value` as a number if it is in [0, `maximum`], or raise an `OptionError` that names `label`."""
    return 0 if isinstance(value, Real) and value == 0 else parse_positive(label, value, maximum)


def _parse_input_statistics(input_name: str, raw_values: object) -> DeclaredStatistics:
    """Parse `raw_values`, the statistics of `input_name`. Raises `OptionError` if they are invalid."""
    values = _require_mapping(f"The statistics of {input_name}", raw_values)
    known_keys = [statistic.name for statistic in fields(DeclaredStatistics)]
    for key in values:
        if key not in known_keys:
            raise OptionError(f"There is no statistic {key}.{suggest_name(key, known_keys)}")

    def parse_number(key: str) -> float | None:
        return parse_positive(f"{key} of {input_name}", values[key]) if key in values else None

    def parse_numbers(key: str, maximum: float) -> dict[str, float]:
        numbers = _require_mapping(f"{key} of {input_name}", values.get(key, {}))
        return {
            canonicalize_sql(sql): parse_positive(f"{key} of {sql}", value, maximum)
            for sql, value in numbers.items()
        }

    return DeclaredStatistics(
        rows=parse_number("rows"),
        rows_per_second=parse_number("rows_per_second"),
        distinct=parse_numbers("distinct", math.inf),
        selectivity=parse_numbers("selectivity", 1),
    )


def _require_mapping(label: str, value: object) -> Mapping[str, object]:
    """Return `value` if it is a mapping with string keys, or raise an `OptionError` that names `label`."""
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise OptionError(f"{label} must be a dict with names as keys, not {value!r}.")
    return value
