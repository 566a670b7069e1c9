"""Infers the type of one text column, or of one member of a JSON value. See `shapes` for the term shape."""

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from fedopt.connectors.casting.json_text import (
    JsonMember,
    extract_elements,
    extract_members,
    find_case_sensitive_keys,
)
from fedopt.connectors.casting.name_matching import find_case_collisions, group_keys_by_column
from fedopt.connectors.casting.schemas import is_number
from fedopt.connectors.casting.value_format import DEFAULT_VALUE_FORMAT, normalize_nulls
from fedopt.connectors.formats.text.shapes import (
    ELEMENT_KEY,
    SCALAR_SHAPE_TYPES,
    get_member_shapes,
    get_root_shape,
    merge_root_shapes,
)
from fedopt.connectors.formats.text.type_candidates import (
    DEFAULT_CANDIDATES,
    TEXT_CANDIDATE,
    TypeCandidate,
    TypeCandidates,
    add_alternatives,
    filter_scalar_like,
    find_best_fit,
    find_best_formats,
    find_fitting_candidates,
)

MAX_ISOLATED_MISMATCHES = 2
"""So many values of another type count as invalid cells, except in the smallest columns."""
_CONCLUSIVE_MISMATCH_COUNT = 100
_NUMERIC_IDENTIFIER = (
    r"^[+-]?(0\d+|\d{39,})$"  # As a number, it would lose a leading zero or its last digits.
)
_LONG_INTEGER = r"[\[,:]-?\d{19}"


class _FamilyMatch(NamedTuple):
    """The values that one family of candidates fits."""

    value_count: int
    example: str


@dataclass(frozen=True)
class ColumnInference:
    """The immutable inference state of one column. Those of different blocks can be merged."""

    candidates: TypeCandidates = DEFAULT_CANDIDATES
    """Within each family, the candidates that fit all of its matches. With none, the column is text."""
    is_declared: bool = False
    root_shape: str | None = None
    value_count: int = 0
    matches: Mapping[str, _FamilyMatch] = field(default_factory=dict)
    """By family."""
    members: MemberInferences | None = None
    """The members of an OBJECT, or the element of an ARRAY."""

    def add_values(self, text: pa.Array, shape: object) -> tuple[ColumnInference, pa.Array]:
        """Return the state updated with the values `text`, whose JSON shape is `shape`, and the values.

        The values are cast to the inferred type if the fast path applied, and are otherwise `text` itself.
        `text` may also have the type `json_type`, in which case its values are only counted.
        """
        if shape == "JSON" and len(text) and not pc.not_equal(text, "{}").true_count:
            shape = {}
        inference = self._add_shape(shape)
        value_count = len(text) - text.null_count
        if inference.is_final or not value_count:
            return inference, text
        if text.type != pa.string():
            inference = inference._add_matches(inference._leading_candidates, value_count, "")
            return inference._add_count(value_count), text
        if isinstance(shape, dict | list) and not self.is_declared:
            return inference._add_nested_values(text.drop_null(), shape)._add_count(value_count), text
        candidates = self._sort_candidates(shape)
        values = candidates[0].try_fast_cast(text) if candidates else None
        if values is None:
            return inference._add_irregular_values(candidates, normalize_nulls(text).drop_null(), shape), text
        text = text.drop_null()
        fitting = add_alternatives(candidates[0], candidates[1:], text)
        return inference._add_matches(fitting, value_count, str(text[0]))._add_count(value_count), values

    def merge(self, other: ColumnInference) -> ColumnInference:
        """Return the state after the values of both `self` and `other`."""
        if self.is_declared != other.is_declared:  # The declared name turned out to match another key.
            return other if self.is_declared else self
        matches = {**other.matches, **self.matches}
        for family in self.matches.keys() & other.matches.keys():
            value_count = self.matches[family].value_count + other.matches[family].value_count
            matches[family] = matches[family]._replace(value_count=value_count)
        root_shape = merge_root_shapes(self.root_shape, other.root_shape)
        members = self.members or other.members
        if self.members and other.members:
            members = self.members.merge(other.members)
        return replace(
            self,
            candidates=self._merge_candidates(other),
            root_shape=root_shape,
            value_count=self.value_count + other.value_count,
            matches=matches,
            members=None if root_shape == "JSON" else members,
        )

    def reset_counts(self) -> ColumnInference:
        """Return a copy that has counted no value, so that merging it with `self` counts none twice."""
        matches = {family: match._replace(value_count=0) for family, match in self.matches.items()}
        members = self.members and self.members.reset_counts()
        return replace(self, value_count=0, matches=matches, members=members)

    def find_untyped_paths(self, path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
        """Yield the path of this column, or of each nested member, that is undeclared and has had no value.

        `path` names this column, and is the prefix of each result. Array elements add no path component.
        """
        if self.members:
            for name, member in self.members.columns.items():
                yield from member.find_untyped_paths(path if self.root_shape == "ARRAY" else (*path, name))
        elif not self.is_declared and not self.value_count and self.candidates:
            yield path

    @property
    def example(self) -> str | None:
        """A value of the family that fits the most values, for error messages, or None if no value fits."""
        return self.matches[self._leading_family].example if self._leading_family else None

    @property
    def is_final(self) -> bool:
        """Whether no further value could change `best_candidate`."""
        if not self.is_declared:
            return not self.candidates and self.root_shape not in ("OBJECT", "ARRAY")
        return len(self.candidates) == 1 or (self.example is not None and not self.is_ambiguous)

    @property
    def is_provisional(self) -> bool:
        """Whether the column or a member is text only until further values show another type."""
        if self.is_declared:
            return False
        if self.members:
            return any(member.is_provisional for member in self.members.columns.values())
        may_be_typed = self.root_shape is None or self._mismatch_count <= MAX_ISOLATED_MISMATCHES
        return bool(self.candidates) and may_be_typed and not self._is_typed

    @property
    def is_ambiguous(self) -> bool:
        """Whether the values fit several formats of one type, such as day first and month first."""
        if not self._is_typed:
            return False
        best = self._leading_candidates[0]
        if best.value_format == DEFAULT_VALUE_FORMAT or best.is_explicit:
            return False
        return any(
            other.value_format != best.value_format and other.type == best.type for other in self.candidates
        )

    @property
    def json_type(self) -> pa.DataType | None:
        """The type in which a JSON parser can return the values directly, if there is one."""
        if self.root_shape == "VARCHAR":
            return pa.string()
        data_type = SCALAR_SHAPE_TYPES.get(self.root_shape)
        is_direct = (
            self.best_candidate.value_format == DEFAULT_VALUE_FORMAT and self.best_candidate.type == data_type
        )
        return data_type if is_direct else None

    @cached_property
    def best_candidate(self) -> TypeCandidate:
        """The inferred type and value format."""
        if self.is_declared:
            return self.candidates[0]
        if self.members and self.members.columns:
            columns = self.members.columns
            if self.root_shape == "ARRAY":
                return TypeCandidate(pa.list_(columns[ELEMENT_KEY].get_element_type(self.value_count)))
            return TypeCandidate(
                pa.struct({name: member.best_candidate.type for name, member in columns.items()})
            )
        return self._leading_candidates[0] if self._is_typed else TEXT_CANDIDATE

    def get_element_type(self, array_count: int) -> pa.DataType:
        """Return the element type of `array_count` arrays, given that `self` describes their elements.

        It is text if the mismatching elements outnumber half the arrays, as with tuples like `["a", 1, 2]`.
        """
        is_tuple = not self.members and 2 * self._mismatch_count > array_count
        return pa.string() if is_tuple else self.best_candidate.type

    @cached_property
    def _leading_family(self) -> str | None:
        """The remaining candidate family that fits the most values, or None if none has fit a value."""
        families = self.matches.keys() & {candidate.family for candidate in self.candidates}
        return max(sorted(families), key=self._count_matches, default=None)

    @property
    def _leading_candidates(self) -> TypeCandidates:
        """The remaining candidates of `_leading_family`, in order of preference."""
        return _select_family(self.candidates, self._leading_family)

    @property
    def _mismatch_count(self) -> int:
        """The number of non-NULL values that `_leading_family` does not fit."""
        return self.value_count - self._count_matches(self._leading_family)

    @property
    def _is_typed(self) -> bool:
        """Whether `_leading_family` fits enough values for the column to have its type instead of text.

        Up to 5% of the values may mismatch, or one of at least 3 values, or two of at least 8. Text would
        sort 9 after 10, so a few invalid cells are bad rows instead.
        """
        count = self.value_count
        max_mismatches = max(count // 20, min(count // 4, MAX_ISOLATED_MISMATCHES), min(count // 3, 1))
        return self._leading_family is not None and self._mismatch_count <= max_mismatches

    def _count_matches(self, family: str | None) -> int:
        """Return how many values so far fit the candidate `family`, or 0 if it is None."""
        return self.matches[family].value_count if family and family in self.matches else 0

    def _sort_candidates(self, shape: object) -> TypeCandidates:
        """Return the candidates to test for values of `shape`, those of `_leading_family` first.

        JSON strings get only the temporal candidates. A declared column keeps its candidates and their order.
        """
        if self.is_declared:
            return self.candidates
        candidates = list(self.candidates)
        if shape == "VARCHAR":  # A JSON string may be a time, but is never a number.
            candidates = [candidate for candidate in candidates if pa.types.is_temporal(candidate.type)]
        return tuple(sorted(candidates, key=lambda candidate: candidate.family != self._leading_family))

    def _add_shape(self, shape: object) -> ColumnInference:
        """Return the state with `shape` merged into `root_shape`. A mixture of shapes discards `members`."""
        root_shape = merge_root_shapes(self.root_shape, get_root_shape(shape))
        if root_shape == self.root_shape:
            return self
        return replace(self, root_shape=root_shape, members=None if root_shape == "JSON" else self.members)

    def _add_count(self, value_count: int) -> ColumnInference:
        """Return the state with `value_count` further values counted. Their matches must be added first.

        An undeclared column loses all candidates, and so is text for good, once its mismatches exceed both
        `_CONCLUSIVE_MISMATCH_COUNT` and half of its values.
        """
        inference = replace(self, value_count=self.value_count + value_count)
        max_mismatches = max(_CONCLUSIVE_MISMATCH_COUNT, inference.value_count // 2)
        if not self.is_declared and inference._mismatch_count > max_mismatches:
            return replace(inference, candidates=())  # It is text, so later blocks need not be tested.
        return inference

    def _add_matches(self, fitting: TypeCandidates, value_count: int, example: str) -> ColumnInference:
        """Return the state after `value_count` further values matched `fitting`, candidates of one family.

        The other candidates of that family are dropped. `example` is kept only for the family's first match.
        The column's total count is left to `_add_count`.
        """
        if not fitting:
            return self
        family = fitting[0].family
        match = self.matches.get(family, _FamilyMatch(0, example))
        candidates = tuple(
            candidate for candidate in self.candidates if candidate.family != family or candidate in fitting
        )
        matches = {**self.matches, family: _FamilyMatch(match.value_count + value_count, match.example)}
        return replace(self, candidates=candidates, matches=matches)

    def _add_fitting_values(self, fitting: TypeCandidates, text: pa.Array) -> ColumnInference:
        """Return the state with the values `text` counted as matches of `fitting`, candidates of one family.

        The other candidates of that family are dropped. The state is unchanged if either argument is empty.
        """
        if not fitting or not len(text):
            return self
        return self._add_matches(fitting, len(text), _find_example(text, fitting[0]))

    def _add_irregular_values(
        self, candidates: TypeCandidates, text: pa.Array, shape: object
    ) -> ColumnInference:
        """Return the state after testing `candidates` on `text`, values that `try_fast_cast` rejected.

        `text` is trimmed and has no NULL. If no candidate fits all values, each family is credited with those
        that it fits, and an identifier such as 007 rules out the numeric candidates of an undeclared column.
        """
        value_count = len(text)
        if not value_count:
            return self
        fitting = find_fitting_candidates(candidates, text)
        if fitting:
            return self._add_fitting_values(fitting, text)._add_count(value_count)
        if self.is_declared:
            fitting, text = find_best_formats(candidates, text)
            return self._add_fitting_values(fitting, text)._add_count(len(text))
        text = filter_scalar_like(text)
        if not len(text):
            return self._add_count(value_count)
        inference = self
        if shape != "VARCHAR" and pc.match_substring_regex(text, _NUMERIC_IDENTIFIER).true_count:
            inference = replace(self, candidates=_exclude_numbers(self.candidates))
            candidates = _exclude_numbers(candidates)
        for family in dict.fromkeys(candidate.family for candidate in candidates):
            fitting, fitting_text = find_best_fit(_select_family(candidates, family), text)
            inference = inference._add_fitting_values(fitting, fitting_text)
        return inference._add_count(value_count)

    def _add_nested_values(
        self, text: pa.Array, shape: Mapping[str, object] | list[object]
    ) -> ColumnInference:
        """Return the state with `members` updated from `text`, JSON objects or arrays of `shape`.

        The state is unchanged if the column has a mixture of root shapes.
        """
        if self.root_shape == "JSON":
            return self
        members = self.members or MemberInferences()
        member_shapes = get_member_shapes(shape)
        # Parsing is most of the cost, so a member whose shape determines its type is not parsed.
        has_long_integers = bool(pc.match_substring_regex(text, _LONG_INTEGER).true_count)
        by_key = dict(members.by_key)
        parsed_keys = []
        for key, member_shape in member_shapes.items():
            member = by_key.setdefault(key, ColumnInference())
            typed_member = member._infer_from_shape(member_shape, len(text), has_long_integers)
            if typed_member is None:
                parsed_keys.append(key)
            else:
                by_key[key] = typed_member
        if not parsed_keys:
            columns = []
        elif isinstance(shape, list):
            columns = [extract_elements(text).values]
        else:
            columns = extract_members(text, [JsonMember([key]) for key in parsed_keys])
        for key, column in zip(parsed_keys, columns, strict=True):
            by_key[key], _ = by_key[key].add_values(column, member_shapes[key])
        case_sensitive_keys = members.case_sensitive_keys | find_case_sensitive_keys(text, member_shapes)
        return replace(self, members=MemberInferences(by_key, case_sensitive_keys))

    def _infer_from_shape(
        self, shape: object, value_count: int, has_long_integers: bool
    ) -> ColumnInference | None:
        """Return the state after about `value_count` values of `shape`, or None if their text is needed.

        `has_long_integers` tells whether the enclosing JSON has a number of 19 or more digits, which may
        overflow BIGINT.
        """
        inference = self._add_shape(shape)
        if shape == "NULL" or inference.is_final:
            return inference
        if inference.root_shape == "JSON":
            return None
        if isinstance(shape, dict | list):
            members = inference.members or MemberInferences()
            member_shapes = get_member_shapes(shape)
            if find_case_collisions(member_shapes):
                return None
            by_key = dict(members.by_key)
            for key, member_shape in member_shapes.items():
                member = by_key.get(key, ColumnInference())._infer_from_shape(
                    member_shape, value_count, has_long_integers
                )
                if member is None:
                    return None
                by_key[key] = member
            return replace(inference, members=replace(members, by_key=by_key))._add_count(value_count)
        data_type = SCALAR_SHAPE_TYPES.get(get_root_shape(shape))
        if data_type is None or has_long_integers:
            return None
        is_integer = pa.types.is_integer(data_type)
        fitting = tuple(
            candidate
            for candidate in self.candidates
            if candidate.type == data_type or (is_integer and is_number(candidate.type))
        )
        return inference._add_matches(fitting, value_count, "")._add_count(value_count)

    def _merge_candidates(self, other: ColumnInference) -> TypeCandidates:
        """Return the candidates that `self` and `other` have in common.

        If they have no common candidate in a family that both retain, the state with more matches in that
        family supplies the candidates, and the values of the other state become bad rows.
        """
        candidates = [candidate for candidate in self.candidates if candidate in other.candidates]
        common_families = _get_families(self.candidates) & _get_families(other.candidates)
        for family in sorted(common_families - _get_families(candidates)):
            majority = self if self._count_matches(family) >= other._count_matches(family) else other
            candidates += _select_family(majority.candidates, family)
        return tuple(candidates)


@dataclass(frozen=True)
class MemberInferences:
    """The inference states of the keys of some records or JSON objects."""

    by_key: Mapping[str, ColumnInference] = field(default_factory=dict)
    """By exact key, in the input's order."""
    case_sensitive_keys: frozenset[str] = frozenset()
    """The normalized keys of which one record has had several case variants."""

    def merge(self, other: MemberInferences) -> MemberInferences:
        """Return the union of `self` and `other`, merging the states of the keys that occur in both."""
        by_key = dict(self.by_key)
        for key, inference in other.by_key.items():
            by_key[key] = by_key[key].merge(inference) if key in by_key else inference
        return MemberInferences(by_key, self.case_sensitive_keys | other.case_sensitive_keys)

    def reset_counts(self) -> MemberInferences:
        """Return a copy in which every key keeps its candidates but has counted no value."""
        return replace(self, by_key={key: inference.reset_counts() for key, inference in self.by_key.items()})

    def group_columns(self, declared_names: Collection[str]) -> dict[str, ColumnInference]:
        """Return the state of each column by name, merged over the case variants of its key.

        Of names that differ only in case, one in `declared_names` stays unchanged.
        """
        columns = {}
        for name, keys in group_keys_by_column(self.by_key, self.case_sensitive_keys, declared_names).items():
            columns[name] = functools.reduce(ColumnInference.merge, (self.by_key[key] for key in keys))
        return columns

    @cached_property
    def columns(self) -> dict[str, ColumnInference]:
        """The state of each column by name, merged over its key's case variants, as if none were declared."""
        return self.group_columns(())

    @property
    def has_unresolved_case(self) -> bool:
        """Whether two keys differ only in case, and no record has had both yet."""
        return not find_case_collisions(self.by_key).keys() <= self.case_sensitive_keys


def _get_families(candidates: Iterable[TypeCandidate]) -> set[str]:
    return {candidate.family for candidate in candidates}


def _select_family(candidates: TypeCandidates, family: str | None) -> TypeCandidates:
    return tuple(candidate for candidate in candidates if candidate.family == family)


def _exclude_numbers(candidates: TypeCandidates) -> TypeCandidates:
    return tuple(candidate for candidate in candidates if not is_number(candidate.type))


def _find_example(text: pa.Array, candidate: TypeCandidate) -> str:
    """Return a value of `text` to show in error messages about `candidate`.

    It is the first value or, if `candidate` has a decimal separator, the first with a point or comma, if any.
    """
    if not candidate.value_format.decimal_separator:
        return str(text[0])
    row = pc.index(pc.match_substring_regex(text, "[.,]"), True).as_py()
    return str(text[max(row, 0)])
