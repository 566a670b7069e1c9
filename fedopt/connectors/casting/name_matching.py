"""Matches the keys of records to the names of columns or struct members. An exact match wins."""

import collections
import re
from collections.abc import Collection, Iterable, Sequence

_NUMBERED_NAME = re.compile(r"(.+)_\d+", re.DOTALL)
_BLANK_KEY_NAME = re.compile(r"column\d+")


def normalize_identifier(name: str) -> str:
    """Return `name` trimmed and in lower case, the form in which column names are compared."""
    return name.strip().lower()


def deduplicate_names(names: Iterable[str], preferred_names: Collection[str] = ()) -> list[str]:
    """Return names that SQL can distinguish: `a, A, ''` become `a, A_1, column2`.

    Of names that differ only in case, one in `preferred_names` is the one that stays unchanged.
    """
    stems = [name.strip() or f"column{index}" for index, name in enumerate(names)]
    taken_names: set[str] = set()
    result = list(stems)
    for index in sorted(range(len(stems)), key=lambda index: stems[index] not in preferred_names):
        repeat_count = 0
        while normalize_identifier(result[index]) in taken_names:
            repeat_count += 1
            result[index] = f"{stems[index]}_{repeat_count}"
        taken_names.add(normalize_identifier(result[index]))
    return result


def find_name_indices(available_names: Iterable[str], names: Iterable[str]) -> list[int | None]:
    """Return the index of each of `names` in `available_names`, or None for one that is absent.

    An exact match takes precedence. Otherwise case and surrounding white space are ignored, and a name that
    `deduplicate_names` generates, such as `a_1`, matches the column that it stands for.
    """
    available = list(available_names)
    indices = {normalize_identifier(name): index for index, name in enumerate(deduplicate_names(available))}
    exact_indices = {name: index for index, name in reversed(list(enumerate(available)))}
    collisions = find_case_collisions(available)

    def find_index(name: str) -> int | None:
        """Return the index of `name` in `available`: by exact name, by stem, then by normalized name."""
        if name in exact_indices:
            return exact_indices[name]
        stem = _get_stem(name)
        if (
            stem
            and stem in exact_indices
            and normalize_identifier(stem) in collisions
            and available.count(stem) == 1
        ):
            return exact_indices[stem]
        return indices.get(normalize_identifier(name))

    return list(map(find_index, names))


def select_stored_names(stored_names: Sequence[str], columns: Sequence[str]) -> list[str]:
    """Return those of `stored_names` that must be read so that `find_name_indices` finds `columns`.

    A generated name, such as `a_1` or `column2`, depends on the other columns, so it may require all.
    """

    def resolve_columns(names: Sequence[str]) -> list[str | None]:
        return [None if index is None else names[index] for index in find_name_indices(names, columns)]

    matched_names = resolve_columns(stored_names)
    selected_names = [name for name in matched_names if name is not None]
    return selected_names if resolve_columns(selected_names) == matched_names else list(stored_names)


def find_case_collisions(keys: Iterable[str]) -> dict[str, list[str]]:
    """Return the case variants of each normalized key that has several in `keys`."""
    variants = collections.defaultdict(list)
    for key in dict.fromkeys(keys):
        variants[normalize_identifier(key)].append(key)
    return {normalized_key: keys for normalized_key, keys in variants.items() if len(keys) > 1}


def group_keys_by_column(
    keys: Iterable[str], case_sensitive_keys: Collection[str], declared_names: Collection[str] = ()
) -> dict[str, list[str]]:
    """Return the column names for the record `keys`, each with the keys that it reads.

    Keys that differ only in case share a column, unless their normalized form is in `case_sensitive_keys`.
    Such separate columns get suffixes as in `a_1`, but one in `declared_names` keeps its name.
    """
    groups = collections.defaultdict(list)
    for key in keys:
        normalized_key = normalize_identifier(key)
        variant = key if normalized_key in case_sensitive_keys else None
        groups[normalized_key, variant].append(key)
    names = deduplicate_names((group[0] for group in groups.values()), declared_names)
    return dict(zip(names, groups.values(), strict=True))


def match_keys(keys: Iterable[str], names: Sequence[str]) -> dict[str, list[str]]:
    """Return, for each of `names`, the `keys` that it reads, with an exact match first.

    This inverts `group_keys_by_column`. A name without a matching key has an empty list. `names` must be all
    the columns or members, since each key is assigned to at most one name.
    """
    keys = dict.fromkeys(keys)
    matches = {name: [name] if name in keys else [] for name in names}
    inexact_keys = [key for key in keys if key not in matches]
    if not inexact_keys:
        return matches
    names_by_normalized = {normalize_identifier(name): name for name in names}
    # The names that `deduplicate_names` may have generated, by the key that they would stand for.
    generated_names = collections.defaultdict(list)
    for name in names:
        if not matches[name] and (_get_stem(name) or _BLANK_KEY_NAME.fullmatch(name)):
            generated_names[_get_stem(name)].append(name)
    for key in inexact_keys:
        is_renamed = not key.strip() or normalize_identifier(key) in names_by_normalized
        if is_renamed and generated_names[key.strip()]:
            matches[generated_names[key.strip()].pop(0)].append(key)
        elif normalize_identifier(key) in names_by_normalized:
            matches[names_by_normalized[normalize_identifier(key)]].append(key)
    return matches


def _get_stem(name: str) -> str:
    """Return `name` without a suffix such as `_1`, or an empty string if it has no such suffix."""
    match = _NUMBERED_NAME.fullmatch(name)
    return match[1] if match else ""
