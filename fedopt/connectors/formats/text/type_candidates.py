"""The candidate types of a text column, and the tests of whether values fit them."""

import itertools
import re
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedopt.connectors.casting.schema_adapter import try_cast_values
from fedopt.connectors.casting.schemas import TIMESTAMPTZ_TYPE, get_time_zone, is_instant, is_number
from fedopt.connectors.casting.strict_cast import cast_to_type
from fedopt.connectors.casting.value_format import DEFAULT_VALUE_FORMAT, ValueFormat
from fedopt.connectors.options import ConnectorOptions
from fedopt.errors import InputError
from fedopt.execution.batch import from_numpy, take_rows

_MAX_DECIMAL_DIGITS = 38
_TIME_SUFFIXES = ("", " %H:%M:%S", " %H:%M", " %H:%M:%S.%f", " %I:%M:%S %p", " %I:%M %p")


def _create_time_format(*date_formats: str) -> ValueFormat:
    """Return the format of the values that are one of `date_formats` with an optional time of day."""
    combinations = itertools.product(date_formats, _TIME_SUFFIXES)
    return ValueFormat(time_formats=tuple(date_format + suffix for date_format, suffix in combinations))


_NUMBER_FORMATS = (ValueFormat(decimal_separator="."), ValueFormat(decimal_separator=","))
_TIME_FORMATS = (
    _create_time_format(
        "%Y/%m/%d", "%Y-%m-%d", "%Y.%m.%d", "%d %b %Y", "%d-%b-%Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"
    ),
    _create_time_format("%d/%m/%Y", "%d.%m.%Y", "%d-%m-%Y"),
    _create_time_format("%m/%d/%Y", "%m-%d-%Y"),
    _create_time_format("%d/%m/%y", "%d-%m-%y", "%d-%b-%y"),
    _create_time_format("%m/%d/%y", "%m-%d-%y"),
    _create_time_format("%y/%m/%d", "%y-%m-%d"),
)

# Casting accepts more than inference should: 007 is an identifier, and 1.0 is not an integer.
_INTEGER = r"[+-]?(0|[1-9]\d*)"
_EXPONENT = r"([eE][+-]?\d+)?"
_NON_FINITE = r"(?i:[+-]?(nan|inf|infinity))"
_REAL = rf"[+-]?((0|[1-9]\d{{0,37}})(\.\d*)?|\.\d+){_EXPONENT}|{_NON_FINITE}"
_GROUPED_INTEGER = "[+-]?(0|[1-9][0-9.,' \u00a0\u202f]*)"
_GROUPED_REAL = rf"({_GROUPED_INTEGER}|[+-]?0[.,]\d+){_EXPONENT}|{_NON_FINITE}"
_ISO_DATE = r"\d{4}-\d\d-\d\d"
_ISO_TIME = rf"{_ISO_DATE}([ T]\d\d:\d\d[\d:.]*)?"
_ISO_ZONED_TIME = rf"{_ISO_TIME} ?(Z|z|UTC|GMT|[+-][\d:]+)?"
_LOCALIZED_DATE = r"\w{1,9}[ ./-]\w{1,9}(, |[ ./-])\d{1,4}"
_NUMBER_OR_TIME = rf"[+-]?[.,]?\d[\d.,:/' \x{{a0}}\x{{202f}}TZeE+-]*|{_LOCALIZED_DATE}([ T]\d.*)?"
_SCALAR_LIKE = rf"^({_NUMBER_OR_TIME}|{_NON_FINITE}|(?i:true|false))$"


@dataclass(frozen=True)
class TypeCandidate:
    """A type and a value format that a text column may have."""

    type: pa.DataType
    value_format: ValueFormat = DEFAULT_VALUE_FORMAT
    pattern: str = ""
    """A regex that each value must match, in addition to being castable."""
    is_explicit: bool = False
    """Whether an option sets the value format, so that no other format makes it ambiguous."""

    @cached_property
    def family(self) -> str:
        """The name of the group of candidates that are alternatives for the same values."""
        if is_number(self.type):
            return "number"
        return "instant" if is_instant(self.type) else str(self.type)

    def filter_fitting(self, text: pa.Array) -> pa.Array:
        """Return the values of `text` that fully match `pattern` and cast to `type`. `text` has no NULL.

        The result is empty if `accepts_all` rejects those values as a whole.
        """
        if self.pattern:
            text = text.filter(pc.match_substring_regex(text, f"^(?:{self.pattern})$"))
        if len(text):
            _, failed_rows = try_cast_values(text, pa.field("", self.type), self.value_format, finds_all=True)
            text = take_rows(text, np.delete(np.arange(len(text)), failed_rows))
        return text if len(text) and self.accepts_all(text) else text.slice(0, 0)

    def accepts_all(self, text: pa.Array) -> bool:
        """Return whether all values of `text` fully match `pattern` and cast to `type` in `value_format`.

        `text` must have at least one value and no NULL. An inferred format with thousands separators also
        requires a comma in some value.
        """
        if self.pattern and not (
            re.fullmatch(self.pattern, text[0].as_py()) and _match_all(text, self.pattern)
        ):
            return False
        if self.pattern == _GROUPED_REAL and not (
            self.is_explicit or pc.match_substring(text, ",").true_count
        ):
            return False  # 192.168.100.200 and 555 123 456 should remain text.
        try:
            cast_to_type(text, self.type, self.value_format)
        except ValueError:
            return False
        return True

    def try_fast_cast(self, text: pa.Array) -> pa.Array | None:
        """Return `text` cast to `type` if all values fit without trimming or NULL markers, else None."""
        if not self.pattern or self.value_format != DEFAULT_VALUE_FORMAT or pa.types.is_decimal(self.type):
            return None
        if not re.fullmatch(self.pattern, text.drop_null()[0].as_py()):
            return None
        try:
            values = text.cast(self.type)
        except pa.ArrowInvalid, pa.ArrowNotImplementedError:
            return None
        unverified = _select_values_to_match(text.drop_null(), self.type)
        return values if not len(unverified) or _match_all(unverified, self.pattern) else None


def _select_values_to_match(text: pa.Array, data_type: pa.DataType) -> pa.Array:
    """Return those values of `text` that still need a regex check after Arrow has cast them to `data_type`.

    They are those that a type's pattern may reject, such as 007. Matching all values is slow.
    """
    offsets = np.frombuffer(text.buffers()[1], np.int32, len(text) + 1, 4 * text.offset)
    lengths = np.diff(offsets)
    if is_number(data_type):
        first_bytes = np.frombuffer(text.buffers()[2], np.uint8).take(offsets[:-1])
        has_prefix = (first_bytes < ord("1")) & (lengths > 1)
        is_selected = has_prefix | (first_bytes > ord("9")) | (lengths > _MAX_DECIMAL_DIGITS)
    elif is_instant(data_type) and not get_time_zone(data_type):
        is_selected = lengths == len("2024-01-13 10")
    else:
        return text
    return take_rows(text, np.flatnonzero(is_selected))


def _match_all(text: pa.Array, pattern: str) -> bool:
    """Return whether the regex `pattern` matches each value of `text` in full. `text` has no NULL."""
    # Starting a match costs more than a short value, so the values are joined. No castable value has a NUL.
    values = pa.ListArray.from_arrays(from_numpy(np.array([0, len(text)], np.int32), pa.int32()), text)
    joined = pc.binary_join(values, "\0")
    return not pc.match_substring_regex(joined, rf"^(?:{pattern})(?:\x00(?:{pattern}))*$").false_count


TEXT_CANDIDATE = TypeCandidate(pa.string())
_BOOLEAN = TypeCandidate(pa.bool_(), pattern="(?i:true|false)")
_BIGINT = TypeCandidate(pa.int64(), pattern=_INTEGER)
_INTEGERS = (_BIGINT, TypeCandidate(pa.decimal128(38, 0), pattern=_INTEGER))
_DEFAULT_NUMBERS = (*_INTEGERS, TypeCandidate(pa.float64(), pattern=_REAL))
_DEFAULT_TIMES = (
    TypeCandidate(pa.date32(), pattern=_ISO_DATE),
    TypeCandidate(pa.timestamp("us"), pattern=_ISO_TIME),
    TypeCandidate(pa.timestamp("ns"), pattern=_ISO_TIME),
    TypeCandidate(TIMESTAMPTZ_TYPE, pattern=_ISO_ZONED_TIME),
    TypeCandidate(pa.timestamp("ns", "UTC"), pattern=_ISO_ZONED_TIME),
    TypeCandidate(pa.time64("us"), pattern=r"\d\d:\d\d:\d\d(\.\d+)?"),
)
DEFAULT_CANDIDATES = (_BOOLEAN, *_DEFAULT_NUMBERS, *_DEFAULT_TIMES)
"""The candidates for values to which no option applies: members of nested values, and Python objects."""

type TypeCandidates = tuple[TypeCandidate, ...]
"""Candidates in order of preference."""


def list_type_candidates(declared_type: pa.DataType | None, options: ConnectorOptions) -> TypeCandidates:
    """Return the types and value formats that inference tests for a column, in order of preference.

    With a `declared_type`, they differ only in their value format. `options` may set the decimal separator
    and the date and timestamp formats.
    """
    separator = options.get_choice("decimal_separator", {".": ".", ",": ","})
    patterns = tuple(filter(None, map(options.get_time_format, ("timestamp_format", "date_format"))))
    if declared_type is None:
        return _list_inferable_candidates(separator, patterns)
    default = TypeCandidate(declared_type)
    if is_number(declared_type):
        if not separator:
            return (
                default,
                *(TypeCandidate(declared_type, value_format) for value_format in _NUMBER_FORMATS),
            )
        explicit = TypeCandidate(declared_type, ValueFormat(decimal_separator=separator), is_explicit=True)
        return (explicit,) if separator == "," else (default, explicit)
    if is_instant(declared_type):
        if not patterns:
            return (default, *(TypeCandidate(declared_type, value_format) for value_format in _TIME_FORMATS))
        return (TypeCandidate(declared_type, ValueFormat(time_formats=patterns), is_explicit=True), default)
    return (default,)


def _list_inferable_candidates(separator: str | None, time_patterns: tuple[str, ...]) -> TypeCandidates:
    """Return the type candidates for an undeclared column, in order of preference.

    `separator` is the option `decimal_separator`, and `time_patterns` are the strptime patterns of the
    options `timestamp_format` and `date_format`. If set, each replaces the formats that would be guessed.
    """
    numbers = list(_INTEGERS if separator == "," else _DEFAULT_NUMBERS)
    number_formats = (ValueFormat(decimal_separator=separator),) if separator else _NUMBER_FORMATS
    for value_format in number_formats:
        numbers.append(TypeCandidate(pa.float64(), value_format, _GROUPED_REAL, is_explicit=bool(separator)))
    if time_patterns:
        explicit_times = [
            TypeCandidate(
                _infer_pattern_type(pattern), ValueFormat(time_formats=(pattern,)), is_explicit=True
            )
            for pattern in time_patterns
        ]
        return (*explicit_times, _BOOLEAN, *numbers, *_DEFAULT_TIMES)
    dates = [TypeCandidate(pa.date32(), value_format, _LOCALIZED_DATE) for value_format in _TIME_FORMATS]
    timestamps = [
        TypeCandidate(pa.timestamp("us"), value_format, _LOCALIZED_DATE + "( .*)?")
        for value_format in _TIME_FORMATS
    ]
    return (_BOOLEAN, *numbers, *_DEFAULT_TIMES, *dates, *timestamps)


def _infer_pattern_type(pattern: str) -> pa.DataType:
    """Return the type of the values that the strptime `pattern` parses."""
    if re.search("%[zZ]", pattern):
        return TIMESTAMPTZ_TYPE
    return pa.timestamp("us") if re.search("%-?[HIMSTXc]", pattern) else pa.date32()


def filter_scalar_like(text: pa.Array) -> pa.Array:
    """Return the values of `text` that look like a boolean, a number or a time in any format."""
    return text.filter(pc.match_substring_regex(text, _SCALAR_LIKE))


def find_fitting_candidates(candidates: TypeCandidates, text: pa.Array) -> TypeCandidates:
    """Return the first of `candidates` that fits all of `text`, then its alternatives, or () if none fits."""
    for index, candidate in enumerate(candidates):
        if candidate.accepts_all(text):
            return add_alternatives(candidate, candidates[index + 1 :], text)
    return ()


def add_alternatives(best: TypeCandidate, others: TypeCandidates, text: pa.Array) -> TypeCandidates:
    """Return `best`, which fits `text`, followed by those of `others` that also fit `text`.

    Values in the default format fit the wider types of their family, so those types are not tested.
    """
    if best == _BIGINT:
        return (best, *(other for other in others if is_number(other.type)))
    if best.value_format == DEFAULT_VALUE_FORMAT:
        return (best, *(other for other in others if _is_widening(best, other)))
    return (best, *(other for other in others if other.accepts_all(text)))


def _is_widening(narrow: TypeCandidate, wide: TypeCandidate) -> bool:
    """Return whether `wide` remains a candidate for values that fit `narrow` in the default format.

    `narrow` and `wide` must both be numbers, without a decimal comma in `wide`, or both dates or timestamps,
    with `wide` in the default format. The widths of their types are not compared.
    """
    if is_number(narrow.type):
        return is_number(wide.type) and wide.value_format.decimal_separator != ","
    return is_instant(narrow.type) and is_instant(wide.type) and wide.value_format == DEFAULT_VALUE_FORMAT


def find_best_fit(candidates: TypeCandidates, text: pa.Array) -> tuple[TypeCandidates, pa.Array]:
    """Return those of one family's `candidates` that fit the most values of `text`, and these values."""
    best_text = text.slice(0, 0)
    for candidate in candidates:
        fitting_text = candidate.filter_fitting(text)
        if len(fitting_text) > len(best_text):
            best_text = fitting_text
        if len(best_text) == len(text):
            break
    if not len(best_text):
        return (), best_text
    return find_fitting_candidates(candidates, best_text), best_text


def find_best_formats(candidates: TypeCandidates, text: pa.Array) -> tuple[TypeCandidates, pa.Array]:
    """Return the `candidates` of a declared type that fit the most values of `text`, and these values.

    An invalid value must not hide the format of the others. Numbers are tested as doubles: among integers,
    0.5 is invalid, but shows that the point in 1.234 does not group thousands.
    """
    originals: dict[TypeCandidate, TypeCandidate] = {}
    for candidate in candidates:
        widened = replace(candidate, type=pa.float64()) if is_number(candidate.type) else candidate
        originals[widened] = candidate
    failures = []
    for widened in originals:
        _, failed_rows = try_cast_values(
            text, pa.field("", widened.type), widened.value_format, finds_all=False
        )
        failures.append(failed_rows)
    text = text.take(np.delete(np.arange(len(text)), min(failures, key=len)))
    fitting = tuple(originals[widened] for widened in find_fitting_candidates(tuple(originals), text))
    return fitting or candidates[:1], text


def create_ambiguity_error(label: str, column: pa.Field, example: str | None) -> InputError:
    """Return the error for a `column` whose values, such as `example`, fit several formats."""
    if is_number(column.type):
        advice = "decimals or thousands. Set decimal_separator to '.' or ','"
    elif pa.types.is_date(column.type):
        advice = "its day or its month first. Set date_format, for example to '%d/%m/%Y'"
    else:
        advice = "its day or its month first. Set timestamp_format, for example to '%d/%m/%Y %H:%M:%S'"
    return InputError(
        f"{label}, column {column.name}: a value such as {example!r} may have {advice},"
        " or declare the column VARCHAR."
    )
