"""Fingerprints of subplans, which are equal in every process and at every position in a query.

Cost profiles store their corrections by fingerprint, so the text that is hashed is a stored format.
"""

import dataclasses
import hashlib
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from fedopt.common.duckdb_connection import SessionContext
from fedopt.common.stored_schema import find_stored_type
from fedopt.plan.expressions import Column
from fedopt.plan.nodes import Node

_OMITTED_WHILE_EMPTY = {"Verbatim": ("position",), "View": ("directions",)}
"""By stored tag, the keys added after profile format 1. A plan without them keeps its fingerprint."""

_fingerprints: weakref.WeakKeyDictionary[Node, str] = weakref.WeakKeyDictionary()


def compute_fingerprint(node: Node) -> str:
    """Return the fingerprint of the subplan at `node`, as 16 hexadecimal digits."""
    if node not in _fingerprints:
        _fingerprints[node] = hashlib.blake2s(_format_dataclass(node).encode(), digest_size=8).hexdigest()
    return _fingerprints[node]


def _format_dataclass(value: Any) -> str:
    """Return the stored tag of `value`, then the canonical text of its stored fields with `compare=True`."""
    stored_type = find_stored_type(type(value))
    assert stored_type, f"{type(value)} is in a plan, so it must be declared with stored_as."
    compared_names = {field.name for field in dataclasses.fields(value) if field.compare}
    values_by_key = {
        key: getattr(value, name) for name, key in stored_type.keys.items() if name in compared_names
    }
    return stored_type.tag + _format_fields(stored_type.tag, values_by_key)


def _format_fields(tag: str, values_by_key: Mapping[str, object]) -> str:
    """Return the canonical text of the values in `values_by_key`, in parentheses and without keys.

    An empty value is left out if `_OMITTED_WHILE_EMPTY` lists its key under the stored `tag`.
    """
    optional_keys = _OMITTED_WHILE_EMPTY.get(tag, ())
    return _format_sequence(
        value for key, value in values_by_key.items() if value or key not in optional_keys
    )


def _format_sequence(values: Iterable[object]) -> str:
    """Return the canonical text of `values` for a fingerprint, as `(a, b)`."""
    return f"({', '.join(map(_format_value, values))})"


def _format_value(value: object) -> str:
    """Return the canonical text of `value`. Session contexts and the order within sets do not count."""
    match value:
        case Node():
            return compute_fingerprint(value)
        case Column():
            return value.name
        case SessionContext():
            return ""
        case Mapping():
            return str(sorted(map(_format_value, value.items())))
        case set() | frozenset():
            return str(sorted(map(_format_value, value)))
        case tuple() | list():
            stored_type = find_stored_type(type(value))
            if stored_type is None:
                return _format_sequence(value)
            return _format_fields(stored_type.tag, dict(zip(stored_type.keys.values(), value, strict=True)))
    return _format_dataclass(value) if dataclasses.is_dataclass(value) else str(value)
