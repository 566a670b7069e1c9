"""Evaluates expressions and joins on a sample of rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fedopt.engines.registry import evaluate_expression
from fedopt.errors import ExecutionError
from fedopt.execution.batch import Batch, Integers, find_true_rows, to_numpy
from fedopt.execution.timestamps import to_micros
from fedopt.optimizer.statistics.declared import DEFAULT_TEXT_BYTES
from fedopt.optimizer.statistics.distinct_count import assign_key_ids
from fedopt.plan.expressions import Column, Expression, collect_columns, contains_udf_call
from fedopt.plan.nodes import JoinType
from fedopt.plan.time_domain import SECOND

OFFSET_BYTES = 4
"""The size of the offset that Arrow stores for each value of variable width."""
_MIN_SPAN_MICROS = 1_000


class JoinKeyIds(NamedTuple):
    """For the rows of both samples of a join, ids that are equal where the keys match."""

    left: Integers
    right: Integers


class JoinedSample(NamedTuple):
    rows: Batch
    """The left rows that the join keeps, each with one of its matches."""
    fanout: float
    """The mean number of matches of a left row."""


def try_evaluate(expression: Expression, sample: Batch | None) -> pa.Array | None:
    """Return the values of `expression` on `sample`, or None if `sample` is missing, empty or lacks a column.

    Only a run may call a Python UDF or report an error in the data, so a UDF call and an `ExecutionError`
    give None too.
    """
    if not sample or not sample.length or contains_udf_call(expression):
        return None
    if not all(column in sample.columns for column in collect_columns(expression)):
        return None
    try:
        return evaluate_expression(expression, sample)
    except ExecutionError:
        return None


def try_filter(condition: Expression, sample: Batch | None) -> Batch | None:
    """Return the rows of `sample` that satisfy `condition`, or None if it cannot be evaluated."""
    mask = try_evaluate(condition, sample)
    return sample.select(find_true_rows(mask)) if sample and mask is not None else None


def assign_join_key_ids(
    keys: Sequence[tuple[Column, Column]], left: Batch | None, right: Batch | None
) -> JoinKeyIds | None:
    """Return ids for the rows of the samples `left` and `right` that are equal where the `keys` match.

    NULL matches nothing. Return None if there are no `keys`, a sample is missing or empty or lacks a key
    column, or the key types differ or are unhashable.
    """
    if not (keys and left and right and left.length and right.length):
        return None
    for left_key, right_key in keys:
        if left_key not in left.columns or right_key not in right.columns or left_key.type != right_key.type:
            return None
    arrays = [
        pa.concat_arrays([left.get_array(left_key), right.get_array(right_key)])
        for left_key, right_key in keys
    ]
    key_ids = assign_key_ids(arrays, left.length + right.length)
    if key_ids is None:
        return None
    null_masks = [to_numpy(right.get_array(key).is_null().cast(pa.int8()), np.bool_) for _, key in keys]
    right_ids = np.where(np.logical_or.reduce(null_masks), key_ids.max() + 1, key_ids[left.length :])
    return JoinKeyIds(key_ids[: left.length], right_ids)


def join_sample(left: Batch, right: Batch, key_ids: JoinKeyIds, join_type: JoinType) -> JoinedSample:
    """Return the `left` rows that a join of `join_type` keeps, and their mean number of matches in `right`.

    `right` must hold all rows of the right input. Rows match if they have equal `key_ids`. Each kept row
    appears once, with the columns of one `right` row, which is arbitrary if none matches.
    """
    match_counts = np.bincount(key_ids.right, minlength=key_ids.left.max() + 1)[key_ids.left]
    right_row_by_id = np.zeros(max(key_ids.left.max(), key_ids.right.max()) + 1, np.int64)
    right_row_by_id[key_ids.right] = np.arange(len(key_ids.right))
    rows = left.with_columns(right.select(right_row_by_id[key_ids.left]).materialize().columns)
    if join_type is not JoinType.LEFT:
        is_kept = match_counts == 0 if join_type is JoinType.ANTI else match_counts > 0
        rows = rows.select(np.flatnonzero(is_kept))
    return JoinedSample(rows, float(match_counts.mean()))


def estimate_span_seconds(times: pa.Array | None, *, has_gaps: bool) -> float | None:
    """Return the seconds of event time that the sampled `times` cover, or None with under two non-NULL times.

    The outermost 2% at each end are ignored, because real files have rows that are decades off. If the sample
    `has_gaps` between its runs, those rows lie in the first and the last run and cover next to no time.
    Otherwise the result is scaled up to make up for them.
    """
    if times is None or len(times) - times.null_count < 2:
        return None
    micros = to_micros(times.drop_null())
    margin = len(micros) // 50
    micros = np.partition(micros, (margin, -1 - margin))
    covered_fraction = 1 if has_gaps else 1 - 2 * margin / len(micros)
    span_micros = (int(micros[-1 - margin]) - int(micros[margin])) / covered_fraction
    return max(span_micros, _MIN_SPAN_MICROS) / SECOND


def measure_variable_widths(values: pa.Array) -> list[float]:
    """Return the mean bytes of `values`, or of each of its struct fields, where the width is not fixed."""
    if pa.types.is_struct(values.type):
        widths = []
        for index in range(values.type.num_fields):
            widths += measure_variable_widths(values.field(index))
        return widths
    if pa.types.is_primitive(values.type) or pa.types.is_decimal(values.type):
        return []
    return [max(values.nbytes / len(values) - OFFSET_BYTES, 0) if len(values) else DEFAULT_TEXT_BYTES]
