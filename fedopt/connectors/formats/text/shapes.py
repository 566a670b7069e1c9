"""Operations on shapes, the structures that DuckDB's `json_structure` reports.

An object is a dict, an array is a list of one shape, and a scalar is a type name. `NULL` stands for no
value and `JSON` for a mixture. A *root shape* names only the top level, with `OBJECT` and `ARRAY` for
nested values. Values of a format without types, such as CSV, have the shape None.
"""

from collections.abc import Mapping

import pyarrow as pa

ELEMENT_KEY = "element"
"""The key under which an array's element is treated as its only member."""
SCALAR_SHAPE_TYPES: Mapping[str | None, pa.DataType] = {
    "BOOLEAN": pa.bool_(),
    "DOUBLE": pa.float64(),
    "BIGINT": pa.int64(),
    "UBIGINT": pa.int64(),
    "HUGEINT": pa.int64(),
}
_NUMBER_SHAPES = {"DOUBLE", "BIGINT", "UBIGINT", "HUGEINT"}


def get_root_shape(shape: object) -> str | None:
    """Return `OBJECT` or `ARRAY` for a nested `shape`, the type name of a scalar one, and None for None."""
    if isinstance(shape, dict):
        return "OBJECT"
    if isinstance(shape, list):
        return "ARRAY"
    return None if shape is None else str(shape)


def get_member_shapes(shape: Mapping[str, object] | list[object]) -> Mapping[str, object]:
    """Return the member shapes of an object `shape` by key, or an array's element under `ELEMENT_KEY`."""
    return {ELEMENT_KEY: shape[0]} if isinstance(shape, list) else shape


def merge_root_shapes(first: str | None, second: str | None) -> str | None:
    """Return the root shape of a column that has values of the root shapes `first` and `second`.

    None and `NULL` yield to the other shape, different numbers widen to DOUBLE or BIGINT, and any other
    mixture is `JSON`.
    """
    if first in (None, "NULL") or first == second:
        return second
    if second in (None, "NULL"):
        return first
    if first in _NUMBER_SHAPES and second in _NUMBER_SHAPES:
        return "DOUBLE" if "DOUBLE" in (first, second) else "BIGINT"
    return "JSON"
