"""Compares the fields of an unbounded input's records with its planned schema, so that none is lost."""

import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import pyarrow as pa

from fedopt.connectors.casting.name_matching import match_keys, normalize_identifier
from fedopt.connectors.casting.schemas import get_member_fields
from fedopt.connectors.source import FieldPath
from fedopt.connectors.source_batch import RowError
from fedopt.errors import InputError, suggest_name
from fedopt.plan.expressions import WEIGHT_COLUMN
from fedopt.plan.usage import ColumnUsage

_MAX_ROWS_WITHOUT_FIELD = 1000
"""After so many rows, a declared column that none has had gets a warning, and is taken to be sparse."""
_MIN_MISSPELLED_LENGTH = 4
"""Shorter words that differ in one letter, such as `id` and `ip`, are different words."""
_MIN_SUBSTITUTED_LENGTH = 6
"""Shorter words with one letter substituted, such as `state` and `stage`, are different words."""


class RecordShapes(Protocol):
    """The structure of some records, as DuckDB's `json_structure` gives it.

    An object is a dict, an array is a list, a null is 'NULL', and a mixture is 'JSON'.
    """

    def is_fully_read(self) -> bool:
        """Return whether a fast test shows that every value of the records is in a column that was read."""

    def find_summary(self, keys_to_inspect: Collection[str]) -> Mapping[str, object]:
        """Return the shape of all records together. It may be shallow, except under `keys_to_inspect`."""

    def group_rows(self) -> Iterator[tuple[object, Sequence[int]]]:
        """Yield each shape, with the rows that have it."""


class _ReaderScope(NamedTuple):
    """The parts of the records in which one query would lose a new field."""

    has_star: bool
    nested_names: list[str]
    """The inferred columns that it reads and that contain a struct."""
    usage: ColumnUsage


def check_weight_column(label: str, schema: pa.Schema, field_names: Iterable[str]) -> None:
    """Raise `InputError` if `field_names` have a `_diff` that `schema` lacks.

    Other fields that planning did not see can be ignored, but that would insert each retracted row.
    """
    has_weight_field = WEIGHT_COLUMN.name in map(normalize_identifier, field_names)
    if has_weight_field and WEIGHT_COLUMN.name not in map(normalize_identifier, schema.names):
        raise InputError(
            f"{label} is a changelog, but its column _diff came after the query was planned."
            " Declare it in CREATE TABLE: _diff BIGINT"
        )


class FieldMonitor:
    """Reports new fields that a query would drop, and declared columns that no record has."""

    def __init__(
        self, label: str, schema: pa.Schema, declared: pa.Schema, unseen_names: Collection[str]
    ) -> None:
        """`unseen_names` are the declared columns that no record has had yet."""
        self._label = label
        self._schema = schema
        self._declared_names = declared.names
        self._inferred_names = {name for name in schema.names if name not in declared.names}
        self._struct_names = {name for name in self._inferred_names if _has_struct(schema.field(name))}
        self.unseen_names = set(unseen_names)
        self._undeclared_keys: dict[str, None] = {}
        self._row_count = 0

    def find_errors(
        self, records: RecordShapes, row_count: int, read_names: Sequence[str], usage: ColumnUsage
    ) -> dict[int, RowError]:
        """Return the errors by row of the `row_count` next `records`, for a query of `read_names`.

        An error is a new field that the query would drop, given its `usage` of `*` and of whole structs, or,
        at row 0, a misspelled declared column. Call it once per batch, since it updates `unseen_names` and
        the row count, and may log a warning.
        """
        unseen_names = [name for name in read_names if name in self.unseen_names]
        scope = self._find_scope(read_names, usage)
        if not row_count or not (unseen_names or scope.has_star or scope.nested_names):
            return {}
        # Another query may read a column that is not in this schema.
        if not unseen_names and set(self._schema.names).issuperset(read_names) and records.is_fully_read():
            return {}
        summary = records.find_summary(scope.nested_names)
        if unseen_names:
            error = self._check_declared_names(summary, row_count, unseen_names, usage)
            if error:
                return {0: error}
        if not list(self._find_dropped_paths(summary, scope)):
            return {}
        errors: dict[int, RowError] = {}
        star_columns = self._inferred_names.intersection(read_names)
        for shape, rows in records.group_rows():
            paths = [path for path in self._find_dropped_paths(shape, scope) if path]
            if paths:
                errors |= dict.fromkeys(rows, _create_dropped_field_error(paths[0], star_columns))
        return errors

    def exclude_columns(self, names: Collection[str]) -> FieldMonitor:
        """Return a monitor to which the columns `names` are new fields."""
        schema = pa.schema(field for field in self._schema if field.name not in names)
        declared = pa.schema(field for field in schema if field.name in self._declared_names)
        return FieldMonitor(self._label, schema, declared, ())

    def warn_about_unseen_columns(self, read_names: Sequence[str]) -> None:
        """Warn about each of `read_names` in `unseen_names`, and remove it from that set.

        Do nothing if no record has been checked.
        """
        if not self._row_count:
            return
        for name in read_names:
            if name in self.unseen_names:
                self.unseen_names.discard(name)
                logging.getLogger("fedopt").warning(
                    f"None of the first {self._row_count:,} rows of {self._label} has the declared"
                    f" column {name}, so it is NULL in them.{suggest_name(name, self._undeclared_keys)}"
                )

    def _find_scope(self, read_names: Sequence[str], usage: ColumnUsage) -> _ReaderScope:
        """Return where a query of `read_names` would lose a new field: under `*`, or in which structs."""
        # A star whose columns are not all read was pruned, since an outer query names its columns.
        reads_all = self._inferred_names.issubset(read_names)
        has_star = usage.has_star and bool(self._inferred_names) and (reads_all or usage.has_partial_star)
        return _ReaderScope(has_star, [name for name in read_names if name in self._struct_names], usage)

    def _check_declared_names(
        self, keys: Collection[str], row_count: int, names: list[str], usage: ColumnUsage
    ) -> RowError | None:
        """Return a fatal error if one of the unseen columns `names` misspells one of `keys`, or None.

        `keys` are the fields of the next `row_count` records, and are removed from `unseen_names`. A key that
        the query itself names, by `usage`, is no misspelling. After `_MAX_ROWS_WITHOUT_FIELD` rows, warn
        about the `names` that remain unseen.
        """
        matches = match_keys(keys, self._schema.names)
        self.unseen_names -= {name for name, matched_keys in matches.items() if matched_keys}
        declared_keys = {key for name in self._declared_names for key in matches[name]}
        undeclared_keys = [key for key in keys if key not in declared_keys]
        # A query that names both takes them for different fields.
        unused_keys = [key for key in undeclared_keys if key.lower() not in usage.value_names]
        for name in self.unseen_names.intersection(names):
            for key in unused_keys:
                if is_misspelling(name, key):
                    advice = f"Did you mean {key}? If they are different fields, declare {key} too."
                    return RowError("no row has had this declared column", advice, name, is_fatal=True)
        self._undeclared_keys |= dict.fromkeys(undeclared_keys)
        self._row_count += row_count
        if self._row_count >= _MAX_ROWS_WITHOUT_FIELD:
            self.warn_about_unseen_columns(names)
        return None

    def _find_dropped_paths(self, shape: object, scope: _ReaderScope) -> Iterator[FieldPath]:
        """Yield the path of each field of `shape` that a query with `scope` would lose.

        An empty path stands for a value of mixed types, which may hide any field.
        """
        if not isinstance(shape, Mapping):
            return
        matches = match_keys(shape, self._schema.names)
        if scope.has_star:
            yield from ((key,) for key in _find_unread_keys(shape, matches))
        for name in scope.nested_names:
            for key in matches[name]:
                field = self._schema.field(name)
                yield from _find_dropped_members(shape[key], field, (name,), scope.has_star, scope.usage)


def _find_dropped_members(
    shape: object, field: pa.Field, path: FieldPath, is_used_whole: bool, usage: ColumnUsage
) -> Iterator[FieldPath]:
    """Yield the paths below `path` of the members of `shape` that `field` lacks, recursively.

    Only a struct that is used whole counts: by `is_used_whole`, or as a value in `usage`. An empty path
    stands for a value of mixed types.
    """
    is_used_whole = is_used_whole or path[-1].lower() in usage.value_names
    members = get_member_fields(field)
    if not members:  # Also for VARIANT, which is stored as a struct.
        return
    if shape == "JSON":
        yield ()
    elif isinstance(shape, list) and pa.types.is_list(field.type):
        yield from _find_dropped_members(shape[0], members[0], path, is_used_whole, usage)
    elif isinstance(shape, Mapping) and pa.types.is_struct(field.type):
        matches = match_keys(shape, [member.name for member in members])
        if is_used_whole:
            yield from ((*path, key) for key in _find_unread_keys(shape, matches))
        for member in members:
            for key in matches[member.name]:
                yield from _find_dropped_members(
                    shape[key], member, (*path, member.name), is_used_whole, usage
                )


def _find_unread_keys(shape: Mapping[str, object], matches: Mapping[str, list[str]]) -> list[str]:
    """Return the non-null keys of `shape` that no column reads.

    `matches` has the keys that match each column, of which only the first is read.
    """
    read_keys = {keys[0] for keys in matches.values() if keys}
    return [key for key, member in shape.items() if key not in read_keys and member != "NULL"]


def _has_struct(field: pa.Field) -> bool:
    """Return whether `field` is a non-empty struct, or contains one at any depth."""
    members = get_member_fields(field)
    return bool(members) and (pa.types.is_struct(field.type) or any(map(_has_struct, members)))


def _create_dropped_field_error(path: FieldPath, star_columns: Collection[str]) -> RowError:
    """Return the error for the new field at `path`.

    A top-level field affects only a query that reads all `star_columns`, and a member only its column.
    """
    if len(path) == 1:
        problem = f"the field {path[0]} was not in the first rows, so * would drop it"
        advice = "Declare it in CREATE TABLE, or name the columns in the query."
        return RowError(problem, advice, star_columns=frozenset(star_columns))
    problem = f"the member {'.'.join(path)} was not in the first rows, so the inferred struct would drop it"
    return RowError(problem, "Declare the column's type in CREATE TABLE.", path[0])


def is_misspelling(name: str, key: str) -> bool:
    """Return whether `name` and `key` differ only in separators, or by one typing error in one word."""
    name_words = _split_words(name)
    key_words = _split_words(key)
    if "".join(name_words) == "".join(key_words):
        return bool(name_words)
    if len(name_words) != len(key_words):
        return False
    differences = [
        (first, second) for first, second in zip(name_words, key_words, strict=True) if first != second
    ]
    return len(differences) == 1 and _is_typing_error(*differences[0])


def _split_words(name: str) -> list[str]:
    """Return the normalized words and numbers of `name`, split at separators and camelCase boundaries."""
    return re.findall(r"[^\W\d_]+|\d+", normalize_identifier(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)))


def _is_typing_error(first: str, second: str) -> bool:
    """Return whether one transposition, insertion, deletion or substitution turns `first` into `second`.

    Numbers never qualify. A substitution requires `_MIN_SUBSTITUTED_LENGTH` letters, and an insertion or
    deletion `_MIN_MISSPELLED_LENGTH`.
    """
    if first.isdigit() or second.isdigit():
        return False
    index = 0
    while index < min(len(first), len(second)) and first[index] == second[index]:
        index += 1
    first_rest = first[index:]
    second_rest = second[index:]
    if first_rest[:2] == second_rest[1::-1] and first_rest[2:] == second_rest[2:]:
        return True
    if len(first) == len(second):
        return first_rest[1:] == second_rest[1:] and len(first) >= _MIN_SUBSTITUTED_LENGTH
    is_insertion = first_rest[1:] == second_rest or first_rest == second_rest[1:]
    return is_insertion and max(len(first), len(second)) >= _MIN_MISSPELLED_LENGTH
