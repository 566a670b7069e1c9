"""Lossless casts of one column. A value is preserved exactly or rejected with a `ValueError`."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedopt.common.duckdb_connection import ERRORS, quote_text
from fedopt.connectors.casting.checked_casts import CastError, evaluate_sql, require_all, require_match
from fedopt.connectors.casting.logical_types import (
    convert_to_logical,
    decode_source,
    get_unchanged_values,
    parse_logical,
)
from fedopt.connectors.casting.name_matching import match_keys
from fedopt.connectors.casting.nested_text import split_nested_text, split_objects
from fedopt.connectors.casting.scalar_casts import cast_scalars, parse_scalars
from fedopt.connectors.casting.schemas import get_member_fields, is_text, normalize_type
from fedopt.connectors.casting.value_format import DEFAULT_VALUE_FORMAT, ValueFormat, normalize_nulls
from fedopt.plan.types import SqlType, from_field, get_type_annotation, is_annotated

_EMPTY_STRUCT = pa.struct([])
_SEQUENCE_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


def cast_to_type(
    values: pa.Array, target: pa.DataType, value_format: ValueFormat = DEFAULT_VALUE_FORMAT
) -> pa.Array:
    """Cast `values` to `target` without loss, or raise `ValueError`. `value_format` applies to text."""
    return cast_to_field(values, pa.field("", target), value_format)


def cast_to_field(
    values: pa.Array,
    target: pa.Field,
    value_format: ValueFormat = DEFAULT_VALUE_FORMAT,
    source_field: pa.Field | None = None,
) -> pa.Array:
    """Cast `values` to `target` without loss, or raise `ValueError`.

    The error is a `CastError` if the failing rows are known. `value_format` applies to text. The metadata of
    `target` and of `source_field` identifies types such as VARIANT.
    """
    sql_type = get_type_annotation(target)
    if source_field is None:
        source_field = pa.field("", values.type)
    if values.type == target.type and sql_type is None and not is_annotated(source_field):
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), target.type)
    try:
        if is_annotated(source_field):
            unchanged_values = get_unchanged_values(values, source_field, target)
            if unchanged_values is not None:
                return unchanged_values
            values = decode_source(values, source_field, target)
        return _cast_decoded(values, target, sql_type, value_format)
    except (pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        raise CastError(values.is_valid()) from error
    except ERRORS as error:
        raise ValueError(str(error)) from error


def _cast_decoded(
    values: pa.Array, target: pa.Field, sql_type: SqlType | None, value_format: ValueFormat
) -> pa.Array:
    """Cast `values`, already decoded by `decode_source`, to `target` without loss, or raise `ValueError`.

    `sql_type` is the DuckDB type annotation of `target`, if any. `value_format` applies to scalar text;
    nested and dictionary-encoded values use only its time zone.
    """
    # Only the time zone applies to encoded and nested values.
    inner_format = DEFAULT_VALUE_FORMAT.with_time_zone(value_format.time_zone)
    if pa.types.is_dictionary(values.type):
        dictionary = _cast_children(
            values.dictionary, pa.field("", normalize_type(values.type)), inner_format
        )
        return cast_to_field(dictionary.take(values.indices), target, inner_format)
    if pa.types.is_run_end_encoded(values.type):
        return cast_to_field(pc.run_end_decode(values), target, inner_format)
    if is_text(values.type):
        values = values.cast(pa.string())
    if pa.types.is_union(target.type):
        return _cast_to_union(values, target, inner_format)
    if target.type == _EMPTY_STRUCT and is_text(values.type):
        text = require_match(normalize_nulls(values), r"^(\{\s*\}|\[\s*\]|\(\s*\))$")
        return pa.StructArray.from_buffers(
            target.type, len(text), [text.is_valid().buffers()[1]], children=[]
        )
    if get_member_fields(target):
        return _cast_to_nested(values, target, inner_format)
    if sql_type is not None:
        return _cast_to_logical(values, sql_type, value_format.time_zone).cast(target.type)
    if values.type == target.type:
        return values
    if is_text(values.type):
        return parse_scalars(values, target.type, value_format)
    return cast_scalars(values, target.type, value_format.time_zone)


def _cast_to_logical(values: pa.Array, sql_type: SqlType, time_zone: str) -> pa.Array:
    """Cast `values` to `sql_type`, a scalar type such as UUID that its Arrow type does not identify.

    In text, `NULL_MARKERS` become NULL, except for JSON, VARIANT and the labels of an ENUM.
    """
    if not is_text(values.type):
        return convert_to_logical(values, sql_type, time_zone)
    if sql_type.name.startswith("ENUM"):  # It may have a label such as 'None'.
        labels = evaluate_sql(f"TRY_CAST(value AS {sql_type.name})::VARCHAR", values)
        values = pc.coalesce(labels, normalize_nulls(values))
    elif sql_type.name not in ("JSON", "VARIANT"):
        values = normalize_nulls(values)
    return parse_logical(values, sql_type, time_zone)


def _cast_to_nested(values: pa.Array, target: pa.Field, value_format: ValueFormat) -> pa.Array:
    """Cast `values` to a list, array, map or struct, member by member."""
    if is_text(values.type):
        values = split_nested_text(normalize_nulls(values), target)
    source = values.type
    if pa.types.is_struct(target.type) and pa.types.is_struct(source):
        return _cast_struct(values, target, value_format)
    if pa.types.is_map(target.type) and pa.types.is_map(source):
        return _cast_map(values, target, value_format)
    if _is_sequence(target.type) and _is_sequence(source):
        return _cast_sequence(values, target, value_format)
    if not pa.types.is_nested(source) or _is_sequence(target.type) or _is_sequence(source):
        raise CastError(values.is_valid())
    # A cast between a map and a struct goes through JSON text.
    return _cast_to_nested(cast_scalars(values, pa.string()), target, value_format)


def _is_sequence(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is any Arrow list type other than a map."""
    return isinstance(data_type, _SEQUENCE_TYPES) and not pa.types.is_map(data_type)


def _cast_struct(values: pa.StructArray, target: pa.Field, value_format: ValueFormat) -> pa.Array:
    """Cast `values` to the struct `target`, matching members by name, ignoring case if necessary.

    A member that `values` lack is NULL, and a member that `target` lacks is dropped.
    """
    source_fields = {field.name: field for field in values.type}
    source_members = {field.name: member for field, member in zip(values.type, values.flatten(), strict=True)}
    keys_by_name = match_keys(source_fields, [field.name for field in target.type])
    columns = []
    for field in get_member_fields(target):
        keys = keys_by_name[field.name]
        if keys:  # A struct does not distinguish an absent member from NULL, so only the best match is read.
            columns.append(
                cast_to_field(source_members[keys[0]], field, value_format, source_fields[keys[0]])
            )
        else:
            columns.append(pa.nulls(len(values), field.type))
    return pa.StructArray.from_arrays(columns, fields=list(target.type), mask=values.is_null())


def _cast_map(values: pa.MapArray, target: pa.Field, value_format: ValueFormat) -> pa.Array:
    """Cast the keys and items of `values` to those of the map `target`. A NULL key raises `ValueError`."""
    key_field, item_field = get_member_fields(target)
    values = pa.concat_arrays([values])  # This drops the entries that a slice no longer refers to.
    keys = _cast_children(values.keys, key_field, value_format, values.offsets, values.type.key_field)
    items = _cast_children(values.items, item_field, value_format, values.offsets, values.type.item_field)
    if keys.null_count:
        raise ValueError("a map key is NULL")
    return pa.MapArray.from_arrays(values.offsets, keys, items, target.type, mask=values.is_null())


def _cast_sequence(values: pa.Array, target: pa.Field, value_format: ValueFormat) -> pa.Array:
    """Cast the lists `values` element by element to the list or fixed-size list `target`.

    Raise `CastError` for the lists that have an invalid element or differ from the fixed size.
    """
    [element_field] = get_member_fields(target)
    lengths = pc.list_value_length(values)
    offsets = pa.array(np.concatenate([[0], np.cumsum(lengths.fill_null(0).to_numpy())]), pa.int32())
    elements = _cast_children(values.flatten(), element_field, value_format, offsets, values.type.value_field)
    lists = pa.ListArray.from_arrays(
        offsets, elements, pa.list_(target.type.value_field), mask=values.is_null()
    )
    if pa.types.is_fixed_size_list(target.type):
        require_all(pc.equal(lengths, target.type.list_size))
        return lists.cast(target.type)
    return lists


def _cast_to_union(values: pa.Array, target: pa.Field, value_format: ValueFormat) -> pa.Array:
    """Cast `values` to the union `target`.

    Text names the member as JSON, as in `{"tag": 1}`. Other text goes to the first VARCHAR member, or raises
    `CastError` if there is none. For non-text `values`, their type selects the member.
    """
    if not is_text(values.type):
        sql_type = from_field(target)
        return evaluate_sql(sql_type.build_export_sql(sql_type.build_cast_sql("value")), values)
    fields = get_member_fields(target)
    names = ", ".join(quote_text(field.name) for field in fields)
    tags = evaluate_sql(
        f"CASE WHEN NOT json_valid(value) THEN NULL WHEN len(json_keys(value)) = 1"
        f" THEN (list_position([{names}], json_keys(value)[1]) - 1)::TINYINT END",
        values,
    )
    members = split_objects(pc.if_else(tags.is_valid(), values, None), fields).flatten()
    is_untagged = pc.and_(tags.is_null(), values.is_valid())
    if is_untagged.true_count:
        text_indices = [index for index, field in enumerate(fields) if from_field(field).name == "VARCHAR"]
        if not text_indices:
            raise CastError(is_untagged)
        members[text_indices[0]] = pc.if_else(is_untagged, values, members[text_indices[0]])
        tags = pc.if_else(is_untagged, pa.scalar(text_indices[0], pa.int8()), tags)
    columns = [
        cast_to_field(member, field, value_format) for member, field in zip(members, fields, strict=True)
    ]
    buffers = [None, pa.py_buffer(tags.fill_null(0).to_numpy())]
    return pa.Array.from_buffers(target.type, len(values), buffers, children=columns)


def _cast_children(
    children: pa.Array,
    target: pa.Field,
    value_format: ValueFormat,
    offsets: pa.Array | None = None,
    source_field: pa.Field | None = None,
) -> pa.Array:
    """Cast `children`, the child array of a list, map or dictionary, to `target`.

    `offsets` are the parent's list offsets, by which a `CastError` is mapped to the parent's rows. Without
    `offsets`, a failure raises a plain `ValueError`.
    """
    try:
        return cast_to_field(children, target, value_format, source_field)
    except CastError as error:
        if offsets is None:
            raise ValueError("a dictionary value cannot be cast to the target type") from error
        is_invalid = error.is_invalid.fill_null(False).to_numpy(zero_copy_only=False)
        invalid_counts = np.concatenate([[0], np.cumsum(is_invalid)])
        raise CastError(pa.array(np.diff(invalid_counts[offsets.to_numpy()]) > 0)) from error
