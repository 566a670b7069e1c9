"""The case-insensitive names of inputs."""

from collections.abc import Mapping
from typing import NewType

Identifier = NewType("Identifier", str)
"""The name of an input in normal form. Names that differ only in case have the same identifier."""


def to_identifier(name: str) -> Identifier:
    """Return `name` in lower case, as the key for case-insensitive lookups."""
    return Identifier(name.lower())


def normalize_keys[T](mapping: Mapping[str, T]) -> dict[Identifier, T]:
    """Return `mapping` keyed by identifier. Of two keys with the same identifier, the last one wins."""
    return {to_identifier(name): value for name, value in mapping.items()}
