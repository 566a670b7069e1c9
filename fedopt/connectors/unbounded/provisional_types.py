"""Checks the columns of an unbounded input that were typed as text because the first rows showed no type.

Text holds any value, so no row would ever be bad, while `max` would silently rank '9' above '10'.
"""

import bisect
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple, Protocol

import pyarrow as pa

from fedopt.connectors.casting.schemas import get_type_name, is_text
from fedopt.connectors.source_batch import ProvenanceSpan, RowError, SourceBatch, add_row_error


class ProvisionalType(Protocol):
    """The immutable inference state of one column whose type later rows may contradict."""

    @property
    def type(self) -> pa.DataType:
        """The type that the rows so far indicate."""

    @property
    def is_provisional(self) -> bool:
        """Whether further rows could still show that a part of `type` which is text has another type."""

    def add_rows(self, span: ProvenanceSpan) -> ProvisionalType:
        """Return the state after the further rows `span`."""


class _Contradiction(NamedTuple):
    row: int
    error: RowError


class TypeValidator:
    """Adds a fatal row error at the first value that contradicts a column's provisional type.

    It repeats the error at row 0 of each later batch, for queries that start reading the column later.
    The first `sampled_row_count` rows are skipped, since `provisional_types` already include them.
    """

    def __init__(
        self, provisional_types: Mapping[str, ProvisionalType], schema: pa.Schema, sampled_row_count: int
    ) -> None:
        self._types = {name: state for name, state in provisional_types.items() if name in schema.names}
        self._rows_to_skip = sampled_row_count
        self._errors: list[RowError] = []

    def validate(self, batch: SourceBatch) -> SourceBatch:
        """Return `batch` with a fatal error for each contradicted column, and update the types.

        Call it once per batch, in input order. `batch` must have a single provenance span.
        """
        first_row = min(self._rows_to_skip, batch.num_rows)
        self._rows_to_skip -= first_row
        if not batch.num_rows:
            return batch
        contradictions = [_Contradiction(0, error) for error in self._errors]
        for name in list(self._types):
            contradiction = self._check_column(name, batch, first_row)
            if contradiction:
                contradictions.append(contradiction)
                self._errors.append(contradiction.error)
        if not contradictions:
            return batch
        errors = dict(batch.errors)
        for row, error in contradictions:
            add_row_error(errors, row, error)
        return replace(batch, errors=errors)

    def _check_column(self, name: str, batch: SourceBatch, first_row: int) -> _Contradiction | None:
        """Update the type of the column `name` with the rows of `batch` from `first_row` on.

        Return the first row that contradicts the type, with its error, or None. A column that is contradicted
        or no longer provisional is not checked again.
        """
        if batch.batch[name].slice(first_row).null_count == batch.num_rows - first_row:
            return None
        state = self._types.pop(name)
        [(provenance, offset, _)] = batch.spans

        def infer_through(row: int) -> ProvisionalType:
            return state.add_rows(ProvenanceSpan(provenance, offset + first_row, offset + row + 1))

        new_state = infer_through(batch.num_rows - 1)
        if not _is_contradiction(new_state.type, state.type):
            if new_state.is_provisional:
                self._types[name] = new_state
            return None
        row = bisect.bisect_left(
            range(batch.num_rows - 1),
            True,
            first_row,
            key=lambda row: _is_contradiction(infer_through(row).type, state.type),
        )
        problem = (
            f"the first rows did not show this column's type, so it was taken for"
            f" {get_type_name(state.type)}, but it holds {get_type_name(infer_through(row).type)}"
        )
        return _Contradiction(
            row, RowError(problem, "Declare its type in CREATE TABLE.", name, is_fatal=True)
        )


def fill_null_types(known_type: pa.DataType, observed_type: pa.DataType | None) -> pa.DataType:
    """Replace each null type in `known_type` from `observed_type`, or by text if that is None."""
    if pa.types.is_null(known_type):
        return pa.string() if observed_type is None else observed_type
    known_members = _get_child_types(known_type)
    members = {}
    for key, member_type in known_members.items():
        observed_member = (
            None if observed_type is None else _get_child_types(observed_type).get(key, pa.null())
        )
        members[key] = fill_null_types(member_type, observed_member)
    if members == known_members:
        return known_type
    return pa.list_(members[None]) if None in members else pa.struct(members)


def find_null_type_paths(data_type: pa.DataType, path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Yield the paths of the null types in `data_type`, which is the type of `path`."""
    if pa.types.is_null(data_type):
        yield path
    for key, member_type in _get_child_types(data_type).items():
        yield from find_null_type_paths(member_type, path if key is None else (*path, key))


def _is_contradiction(observed_type: pa.DataType, provisional_type: pa.DataType) -> bool:
    """Return whether `observed_type` is not text at some position where `provisional_type` is text."""
    if is_text(provisional_type):
        return not is_text(observed_type)
    observed_members = _get_child_types(observed_type)
    return any(
        key in observed_members and _is_contradiction(observed_members[key], member_type)
        for key, member_type in _get_child_types(provisional_type).items()
    )


def _get_child_types(data_type: pa.DataType) -> dict[str | None, pa.DataType]:
    """Return the members of a struct by name, or the element of a list under the key None."""
    if pa.types.is_list(data_type):
        return {None: data_type.value_type}
    return {field.name: field.type for field in data_type} if pa.types.is_struct(data_type) else {}
