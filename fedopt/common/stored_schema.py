"""Declares the tags and keys under which classes are stored, so that renaming code changes no stored data."""

import dataclasses
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any, NamedTuple


class StoredType(NamedTuple):
    """How the instances of one class appear in checkpoints and fingerprints."""

    python_type: type[Any]
    tag: str
    keys: Mapping[str, str]
    """The stored key of each constructor field or enum member. Digests depend on their order."""

    def get_field_name(self, key: str) -> str:
        """Return the Python name of the field that is serialized as `key`, or raise `ValueError`."""
        for name, stored_key in self.keys.items():
            if stored_key == key:
                return name
        raise ValueError(f"its {self.tag} has the unknown key {key!r}")


_BY_CLASS: dict[type, StoredType] = {}
_BY_TAG: dict[str, StoredType] = {}


def stored_as[T: type](tag: str, /, **keys: str) -> Callable[[T], T]:
    """Declare the stored `tag` of a dataclass, named tuple or enum, and `field="key"` for each field.

    Changing a tag or a key needs a new format version and a migration. A new field needs a default.
    """

    def register(python_type: T) -> T:
        field_names = _list_field_names(python_type)
        if set(keys) != set(field_names):
            raise TypeError(f"{python_type} has the fields {field_names}, but stored keys for {list(keys)}.")
        if tag in _BY_TAG:
            raise TypeError(f"The stored tag {tag!r} is already used by {_BY_TAG[tag].python_type}.")
        _BY_CLASS[python_type] = _BY_TAG[tag] = StoredType(python_type, tag, keys)
        return python_type

    return register


def find_stored_type(python_type: type) -> StoredType | None:
    """Return the serialization tag and keys that `stored_as` declared for `python_type`, or None.

    A subclass does not inherit the declaration.
    """
    return _BY_CLASS.get(python_type)


def get_stored_tag(value: object) -> str:
    """Return the tag of the class of `value`, which must have been declared with `stored_as`."""
    return _BY_CLASS[type(value)].tag


def resolve_stored_tag(tag: str) -> StoredType:
    """Return the class and keys that `stored_as` declared for the serialization `tag`.

    Raises `ValueError` if no imported class has that tag.
    """
    if tag not in _BY_TAG:
        raise ValueError(f"it has the unknown type tag {tag!r}")
    return _BY_TAG[tag]


def _list_field_names(python_type: Any) -> list[str]:
    """Return the member names of an enum, or the constructor fields of a dataclass or named tuple."""
    if issubclass(python_type, Enum):
        return list(python_type.__members__)
    if dataclasses.is_dataclass(python_type):
        return [field.name for field in dataclasses.fields(python_type) if field.init]
    return list(python_type._fields)
