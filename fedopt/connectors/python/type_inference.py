"""Type inference and conversion for columns of Python values, without the losses of Arrow's inference."""

import copy
import datetime as dt
import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from fedopt.connectors.casting.json_text import MAX_DEPTH, decode_json_strings, is_json_field
from fedopt.connectors.casting.name_matching import find_case_collisions, group_keys_by_column, match_keys
from fedopt.connectors.casting.schemas import get_member_fields, is_text
from fedopt.connectors.casting.value_format import NULL_MARKERS
from fedopt.connectors.casting.value_text import format_json, format_text
from fedopt.connectors.formats.text.column_inference import ColumnInference

type Record = Mapping[Any, object]

_IMMUTABLE_CLASSES = frozenset((type(None), bool, int, float, str, bytes, Decimal, dt.date, dt.datetime))
_HEAD_VALUE_COUNT = 4096
"""If this many leading values are ordinary text, a long column is not searched for numbers or times."""
_POSSIBLE_TIME = re.compile(r"[ ./:-]\w{1,9}(, |[ ./:-])\d")
"""Every date or time of day has three components, and the last starts with a digit."""


def copy_mutable_values(value: Any) -> Any:
    """Return a copy of `value` that shares nothing which its producer could change."""
    if type(value) is dict or isinstance(value, Mapping):
        if _IMMUTABLE_CLASSES.issuperset(map(type, value.values())):
            return dict(value)
        return dict(zip(value, map(copy_mutable_values, value.values()), strict=True))
    if isinstance(value, list | tuple) and not isinstance(value, pa.MonthDayNano):
        items = value if _IMMUTABLE_CLASSES.issuperset(map(type, value)) else map(copy_mutable_values, value)
        return list(items) if isinstance(value, list) else tuple(items)
    return copy.copy(value) if isinstance(value, set | bytearray | np.ndarray) else value


class RecordColumns:
    """The columns of some dicts. A key that is not a string is named by its text."""

    def __init__(self, records: Sequence[Record]) -> None:
        self._records = records
        self.keys = {str(key): key for key in dict.fromkeys(itertools.chain.from_iterable(records))}
        self._columns: dict[tuple[str, ...], ValueColumn] = {}

    def group_keys_by_column(self, declared_names: Collection[str] = ()) -> dict[str, list[str]]:
        """Return the keys that each column reads, by column name.

        Keys that differ only in case share a column, unless one record has several of them. Such separate
        columns get suffixes as in `a_1`, but one in `declared_names` keeps its name.
        """
        case_sensitive_keys = [
            folded_key
            for folded_key, spellings in find_case_collisions(self.keys).items()
            if any(len(record.keys() & spellings) > 1 for record in self._records)
        ]
        return group_keys_by_column(self.keys, case_sensitive_keys, declared_names)

    def get_column(self, key_names: Sequence[str]) -> ValueColumn:
        """Return a cached column of each record's value for the first of `key_names` that it has.

        A record that has none of `key_names` contributes None.
        """
        cache_key = tuple(key_names)
        if cache_key not in self._columns:
            keys = [self.keys[name] for name in key_names]
            if len(keys) == 1:
                [key] = keys
                values = [record.get(key) for record in self._records]
            else:
                values = [_get_first_value(record, keys) for record in self._records]
            self._columns[cache_key] = ValueColumn(values)
        return self._columns[cache_key]


class ValueColumn:
    """The Python values of one column, or of one nested field or list element of a column."""

    def __init__(self, values: list[Any], list_count: int | None = None) -> None:
        """If `values` are the elements of lists, `list_count` is the number of these lists."""
        self.values = values
        self._list_count = list_count
        self._classes = set(map(type, values)) - {type(None)}
        if np.ndarray in self._classes and len(self._classes) > 1:
            self.values = [value.tolist() if type(value) is np.ndarray else value for value in values]
            self._classes = set(map(type, self.values)) - {type(None)}

    @property
    def is_null(self) -> bool:
        """Whether every value is None, which includes a column without values."""
        return not self._classes

    def infer_type(self) -> pa.DataType:
        """Return the Arrow type of the values, with the null type for any part that has no value.

        Strings and mixed values are inferred as in JSON input. Values nested deeper than `MAX_DEPTH` are
        text.
        """
        try:
            return self._infer_type(MAX_DEPTH)
        except RecursionError:
            return pa.string()

    def _infer_type(self, max_depth: int) -> pa.DataType:
        """Return the Arrow type of the values, with the null type for any part that has no value.

        Raise `RecursionError` beyond `max_depth` levels of nesting.
        """
        if not max_depth and (self._struct_fields or self._elements):
            raise RecursionError("The value is nested too deeply, or contains itself.")
        if struct_fields := self._struct_fields:
            if not struct_fields.keys or not all(isinstance(key, str) for key in struct_fields.keys.values()):
                return pa.string()
            columns = {
                name: struct_fields.get_column(keys)
                for name, keys in struct_fields.group_keys_by_column().items()
            }
            return pa.struct({name: column._infer_type(max_depth - 1) for name, column in columns.items()})
        if self._elements:
            return pa.list_(self._elements._infer_type(max_depth - 1))
        if self._scalars is None or is_text(self._scalars.type):
            return self._infer_from_text()
        return self._scalars.type

    def has_absent_keys(self) -> bool:
        """Return whether a dict, at any depth, lacks a key that another has. A struct would not show that."""
        if struct_fields := self._struct_fields:
            if any(value is not None and len(value) < len(struct_fields.keys) for value in self.values):
                return True
            return any(struct_fields.get_column([key]).has_absent_keys() for key in struct_fields.keys)
        return self._elements is not None and self._elements.has_absent_keys()

    def find_shape(self) -> object:
        """Return the structure of the values, as DuckDB's `json_group_structure` gives it."""
        if self._struct_fields:
            return {
                key: self._struct_fields.get_column([key]).find_shape() for key in self._struct_fields.keys
            }
        if self._elements:
            return [self._elements.find_shape()]
        if any(
            issubclass(value_class, Mapping) or _is_sequence(value_class) for value_class in self._classes
        ):
            return "JSON"
        return "VARCHAR" if self._classes else "NULL"

    def to_array(self, target: pa.Field) -> pa.Array:
        """Convert the values to an Arrow array that can then be cast to `target` without loss.

        Mixed values become text, and the values of a JSON or VARIANT `target` become JSON text.
        """
        if is_json_field(target):
            texts = [None if value is None else format_json(value) for value in self.values]
            text_array = _build_text_array(texts)
            if not is_text(text_array.type):  # An escaped lone surrogate is invalid JSON.
                escaped_texts = [text and text.encode(errors="backslashreplace") for text in texts]
                text_array = pa.array(escaped_texts, pa.string())
            return decode_json_strings(text_array, target)
        fields = get_member_fields(target)
        if pa.types.is_struct(target.type) and self._struct_fields:
            keys = match_keys(self._struct_fields.keys, [field.name for field in fields])
            arrays = [self._struct_fields.get_column(keys[field.name]).to_array(field) for field in fields]
            return pa.StructArray.from_arrays(arrays, list(keys), mask=self._build_null_mask())
        if pa.types.is_list(target.type) and self._elements:
            offsets = pa.array(np.cumsum([0, *(len(value or ()) for value in self.values)]), pa.int32())
            return pa.ListArray.from_arrays(
                offsets, self._elements.to_array(fields[0]), mask=self._build_null_mask()
            )
        if pa.types.is_map(target.type) and self._elements and self._elements._classes == {tuple}:
            pairs = self._elements.values  # This is how Arrow's `to_pylist` gives a map.
            if all(pair is not None and len(pair) == 2 for pair in pairs):
                return ValueColumn([None if value is None else dict(value) for value in self.values])._text
        is_reformatted = is_text(target.type) and not self._classes <= {str, bytes}
        if self._scalars is None or is_reformatted:
            return self._text
        return self._scalars

    @cached_property
    def _struct_fields(self) -> RecordColumns | None:
        """The fields of the values, or None unless there are non-None values and all are mappings."""
        if self._classes and all(issubclass(value_class, Mapping) for value_class in self._classes):
            return RecordColumns([value or {} for value in self.values])
        return None

    @cached_property
    def _elements(self) -> ValueColumn | None:
        """The concatenated elements, or None unless there are non-None values and all are sequences."""
        if self._classes and all(map(_is_sequence, self._classes)):
            arrays = [value for value in self.values if value is not None]
            return ValueColumn(list(itertools.chain.from_iterable(arrays)), len(arrays))
        return None

    @cached_property
    def _text(self) -> pa.Array:
        """The values as `format_text` formats them. The array is binary if one has a lone surrogate."""
        return _build_text_array(list(map(format_text, self.values)))

    @cached_property
    def _scalars(self) -> pa.Array | None:
        """The values as Arrow converts them, or None if they are nested, or mixed and at risk of loss."""
        classes = self._classes
        values = self.values
        if any(issubclass(value_class, Mapping) or _is_sequence(value_class) for value_class in classes):
            return None
        if classes == {dt.date, dt.datetime}:
            values = [
                dt.datetime.combine(value, dt.time()) if type(value) is dt.date else value for value in values
            ]
        elif len(classes) > 1 and not (_are_numbers(classes) or classes == {int, Decimal}):
            return None
        if any(issubclass(value_class, dt.datetime | dt.time) for value_class in classes):
            are_naive = {value.tzinfo is None for value in values if value is not None}
            # Arrow would take naive times for UTC, and drop the offset of a time of day.
            if len(are_naive) > 1 or (dt.time in classes and False in are_naive):
                return None
            if not classes <= _IMMUTABLE_CLASSES and any(getattr(value, "nanosecond", 0) for value in values):
                return None
        try:
            return pa.array(values)
        except pa.ArrowException, OverflowError, TypeError, ValueError:
            return None

    def _infer_from_text(self) -> pa.DataType:
        """Return the type inferred from the text of string or mixed values, or the null type if all are NULL.

        A column of only strings is inferred as a date, a time or text, never as a number.
        """
        if self._is_plain_text:
            return pa.string()
        inference = self.refine_inference(ColumnInference())
        if not inference.value_count:
            return pa.null()
        if self._list_count is None:
            inferred_type = inference.best_candidate.type
        else:
            inferred_type = inference.get_element_type(self._list_count)
        if not self._are_strings and any(issubclass(value_class, str) for value_class in self._classes):
            # A string for NULL or a bad value must not change the type of the others, as Decimal to DOUBLE.
            non_strings = ValueColumn([value for value in self.values if not isinstance(value, str)])
            if all(value in NULL_MARKERS for value in self.values if isinstance(value, str)):
                return non_strings.infer_type()
            if Decimal in self._classes and pa.types.is_floating(inferred_type):
                return non_strings.infer_type()
        return inferred_type

    def refine_inference(self, inference: ColumnInference) -> ColumnInference:
        """Return `inference` updated with the text of `values`.

        A column of only strings can match only times.
        """
        text = self._scalars if self._are_strings and self._scalars is not None else self._text
        if not is_text(text.type):
            text = pa.array(
                [value and value.decode(errors="replace") for value in text.to_pylist()], pa.string()
            )
        for chunk in (text[:_HEAD_VALUE_COUNT], text[_HEAD_VALUE_COUNT:]):
            inference, _ = inference.add_values(chunk, "VARCHAR" if self._are_strings else "JSON")
        return inference

    @property
    def _are_strings(self) -> bool:
        """Whether every value other than None is a `str`."""
        return all(issubclass(value_class, str) for value_class in self._classes)

    @property
    def can_have_date_strings(self) -> bool:
        """Whether the column has strings, and `_is_plain_text` does not rule out dates among them."""
        return any(issubclass(value_class, str) for value_class in self._classes) and not self._is_plain_text

    @cached_property
    def _is_plain_text(self) -> bool:
        """Whether this is a short column of strings without times. Full inference has a high fixed cost."""
        if self._classes != {str} or len(self.values) > _HEAD_VALUE_COUNT:
            return False
        strings = set(self.values) - {None}
        has_value = not set(map(str.strip, strings)).issubset(NULL_MARKERS)
        return has_value and not _POSSIBLE_TIME.search("\n".join(strings))

    def _build_null_mask(self) -> pa.Array:
        return pa.array([value is None for value in self.values], pa.bool_())


def _get_first_value(record: Record, keys: Sequence[object]) -> object:
    """Return the value in `record` of the first of `keys` that it has, or None if it has none."""
    for key in keys:
        if key in record:
            return record[key]
    return None


def _build_text_array(texts: list[str | None]) -> pa.Array:
    """Return `texts` as an array. With a lone surrogate it is binary, so that the cast finds that row."""
    try:
        return pa.array(texts, pa.string())
    except UnicodeEncodeError:
        return pa.array([text and text.encode(errors="surrogatepass") for text in texts], pa.binary())


def _is_sequence(value_class: type) -> bool:
    """Return whether `value_class` is a list, tuple or set class, other than Arrow's interval tuple."""
    return issubclass(value_class, list | tuple | set) and value_class is not pa.MonthDayNano


def _are_numbers(classes: Iterable[type]) -> bool:
    """Return whether all `classes` are `int` or `float` or their subclasses, other than `bool`."""
    return all(issubclass(number_class, int | float) and number_class is not bool for number_class in classes)
