"""Plans and state as JSON. Decoding runs no stored code, and creates only `stored_as` classes.

A value is a JSON scalar, a JSON array for a list, or an object with one key that names its type. Plan
objects are stored once, in a table, and referenced by index, which preserves the identity of columns.
"""

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from enum import Enum
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

import fedopt.plan.physical.fragments  # noqa: F401 (declares the tags of all plan classes)
from fedopt.common.duckdb_connection import DEFAULT_CONTEXT, SessionContext
from fedopt.common.stored_schema import find_stored_type, get_stored_tag, resolve_stored_tag
from fedopt.execution.batch import Batch
from fedopt.plan.expressions import WEIGHT_COLUMN

type Json = Any
type Blob = NDArray[np.generic] | pa.RecordBatch
"""Binary data that is stored beside the JSON, which refers to it by index."""


class CheckpointEncoder:
    """Converts values to JSON, and collects their plan objects in `objects`, in dependency order."""

    def __init__(self, excluded_keys: Collection[str] = (), contexts: Sequence[SessionContext] = ()) -> None:
        """`excluded_keys` are omitted, each given as `Tag.key`. `contexts` are stored as indexes from 1."""
        self.objects: list[Json] = []
        self._excluded_keys = excluded_keys
        self._context_indexes = {context: index for index, context in enumerate(contexts, 1)}
        self._index_by_id: dict[int, int] = {}
        self._index_by_content: dict[str, int] = {}
        # These references keep the ids in `_index_by_id` from being reused.
        self._visited: list[object] = []

    @classmethod
    def from_known_objects(cls, objects: Sequence[object]) -> CheckpointEncoder:
        """Return an encoder that encodes each of the plan `objects` as a reference to its index.

        `objects` are those that a `CheckpointDecoder` created, in the same order.
        """
        encoder = cls()
        for index, value in enumerate(objects):
            encoder._register_object(value, index)
        return encoder

    @property
    def source_objects(self) -> list[object]:
        """The Python object behind each entry of `objects`."""
        by_index = {self._index_by_id[id(value)]: value for value in self._visited}
        return [by_index[index] for index in range(len(self.objects))]

    def encode(self, value: object, store_blob: Callable[[Blob], int] | None = None) -> Json:
        """Return `value` as JSON, and append the new plan objects in `value` to `objects`.

        Arrays and batches need `store_blob`, which returns a blob's index. Raises `TypeError` for a value of
        an unsupported type.
        """

        def encode_element(element: object) -> Json:
            return self.encode(element, store_blob)

        match value:
            case Enum():
                stored_type = resolve_stored_tag(get_stored_tag(value))
                return {"enum": [stored_type.tag, stored_type.keys[value.name]]}
            case None | bool() | int() | float() | str():
                return value
            case _ if value is WEIGHT_COLUMN:
                return {"diff": True}
            case _ if _is_plan_object(value):
                return {"object": self._add_object_graph(value)}
            case list():
                return [encode_element(element) for element in value]
            case tuple():
                return {"tuple": [encode_element(element) for element in value]}
            case frozenset():
                return {"set": [encode_element(element) for element in sorted(value, key=str)]}
            case Mapping() if all(type(key) is str for key in value):
                return {"dict": {key: encode_element(element) for key, element in value.items()}}
            case Mapping():
                return {"pairs": [encode_element(list(item)) for item in value.items()]}
            case SessionContext():
                return {"environment": self._context_indexes.get(value, value != DEFAULT_CONTEXT)}
            case np.generic():
                return value.item()
            case np.ndarray() if store_blob:
                return {"numbers": store_blob(value)}
            case pa.Array() if store_blob:
                return {"array": store_blob(pa.record_batch([value], [""]))}
            case Batch() if store_blob:
                arrays = [value.get_array(column) for column in value.columns]
                blob_index = store_blob(pa.record_batch(arrays, [""] * len(arrays)))
                return {"batch": [encode_element(list(value.columns)), value.length, blob_index]}
        raise TypeError(f"A checkpoint cannot store a value of type {type(value).__name__}.")

    def _add_object_graph(self, root: object) -> int:
        """Add `root` and the objects that it references, and return its index.

        The traversal is iterative, because plans and expressions can be deep.
        """
        stack = [root]
        while stack:
            value = stack[-1]
            if id(value) in self._index_by_id:
                stack.pop()
                continue
            children = _iter_plan_objects(self._get_stored_fields(value))
            new_children = [child for child in children if id(child) not in self._index_by_id]
            if new_children:
                stack.extend(reversed(new_children))
            else:
                self._register_object(value, self._append_object(value))
        return self._index_by_id[id(root)]

    def _register_object(self, value: object, index: int) -> None:
        """Record that references to `value`, compared by identity, are encoded as `index`."""
        self._index_by_id[id(value)] = index
        self._visited.append(value)

    def _append_object(self, value: object) -> int:
        """Append the entry for `value` to `objects`, and return its index.

        If the type of `value` defines `__eq__`, an existing entry with equal content is reused.
        """
        fields = {key: self.encode(field) for key, field in self._get_stored_fields(value).items()}
        entry = [get_stored_tag(value), fields]
        index = len(self.objects)
        if type(value).__eq__ is not object.__eq__:
            index = self._index_by_content.setdefault(json.dumps(entry), index)
        if index == len(self.objects):
            self.objects.append(entry)
        return index

    def _get_stored_fields(self, value: object) -> dict[str, object]:
        """Return the field values of the plan object `value` by stored key, except the excluded keys."""
        stored_type = resolve_stored_tag(get_stored_tag(value))
        return {
            key: getattr(value, name)
            for name, key in stored_type.keys.items()
            if f"{stored_type.tag}.{key}" not in self._excluded_keys
        }


def _is_plan_object(value: object) -> bool:
    """Return whether `value` has a `stored_as` class and is neither an enum nor `WEIGHT_COLUMN`."""
    return (
        find_stored_type(type(value)) is not None
        and value is not WEIGHT_COLUMN
        and not isinstance(value, Enum)
    )


def _iter_plan_objects(value: object) -> Iterator[object]:
    """Yield the outermost plan objects in `value`, in a deterministic order."""
    if _is_plan_object(value):
        yield value
    elif isinstance(value, Mapping):
        yield from _iter_plan_objects(list(value.items()))
    elif isinstance(value, frozenset):
        yield from _iter_plan_objects(sorted(value, key=str))
    elif isinstance(value, list | tuple):
        for element in value:
            yield from _iter_plan_objects(element)


class CheckpointDecoder:
    """Recreates the plan objects of a `CheckpointEncoder`, and decodes the values that refer to them."""

    def __init__(
        self,
        objects: list[Json],
        contexts: Sequence[SessionContext],
        load_blob: Callable[[int], Any],
        known_objects: Sequence[object] = (),
    ) -> None:
        """Instantiate the encoded `objects`, whose indexes follow those of `known_objects`.

        UDFs cannot be stored, so `contexts` come from the current scripts. `load_blob` returns the blob with
        a given index.
        """
        self._contexts = [DEFAULT_CONTEXT, *contexts]
        self._load_blob = load_blob
        self.objects = list(known_objects)
        for tag, fields in objects:
            stored_type = resolve_stored_tag(tag)
            arguments = {stored_type.get_field_name(key): self.decode(value) for key, value in fields.items()}
            self.objects.append(stored_type.python_type(**arguments))

    def decode(self, value: Json) -> Any:
        """Return the Python value of `value`. Raises `ValueError` for an unknown type key."""
        if isinstance(value, list):
            return [self.decode(element) for element in value]
        if not isinstance(value, dict):
            return value
        [(type_key, content)] = value.items()
        match type_key, content:
            case "enum", [tag, key]:
                stored_type = resolve_stored_tag(tag)
                return stored_type.python_type[stored_type.get_field_name(key)]
            case "diff", _:
                return WEIGHT_COLUMN
            case "object", index:
                return self.objects[index]
            case "tuple", elements:
                return tuple(self.decode(elements))
            case "set", elements:
                return frozenset(self.decode(elements))
            case "dict", items:
                return {key: self.decode(element) for key, element in items.items()}
            case "pairs", pairs:
                return dict(self.decode(pairs))
            case "environment", index:
                return self._contexts[index]
            case "numbers", blob_index:
                return self._load_blob(blob_index)
            case "array", blob_index:
                return self._load_blob(blob_index).column(0)
            case "batch", [columns, row_count, blob_index]:
                arrays = self._load_blob(blob_index).columns
                return Batch(dict(zip(self.decode(columns), arrays, strict=True)), row_count)
        raise ValueError(f"it has the unknown type key {type_key!r}")
