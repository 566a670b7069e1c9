"""Finds the partition keys of a passthrough query, so that a change re-evaluates only the affected keys.

The analysis is that for windows: a column is a key if, treated as a window bound, it would never be crossed.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from fedopt.plan.event_time import StreamKind, TimeAttributes
from fedopt.plan.expressions import Column
from fedopt.plan.nodes.base import PartitionKeys
from fedopt.plan.passthrough.duckdb_plan import DuckDBPlan
from fedopt.plan.passthrough.window_lineage import WindowLineage, trace_window_lineage
from fedopt.plan.types import SqlType

_MAX_COMBINATIONS_PER_TYPE = 256


def find_partition_keys(
    plan: DuckDBPlan,
    input_columns: Mapping[str, Sequence[Column]],
    candidates: Sequence[Sequence[Column] | None],
    results: Sequence[Column],
) -> PartitionKeys:
    """Return the input columns by which `plan` can be hash-partitioned, and the `results` that copy them.

    `input_columns` has the columns of each input by table name. `candidates` has, in the same order, the
    columns to try as keys, or None for a bounded table, which gets no keys.
    """
    input_keys: list[list[Column]] = [[] for _ in candidates]
    result_keys = []
    for key_type in dict.fromkeys(column.type for column in results if column.type.is_key):
        for combination in _iter_key_combinations(candidates, key_type):
            attributes = [
                TimeAttributes(StreamKind.WINDOWS, {key: 0}) if key else TimeAttributes(StreamKind.TABLE)
                for key in combination
            ]
            lineage = trace_window_lineage(plan, input_columns, attributes, results, traces_keys=True)
            if not isinstance(lineage, WindowLineage) or any(lineage.input_delays):
                continue
            offsets = lineage.time_attributes.offsets
            key_copies = [
                column for column, offset in offsets.items() if offset == 0 and column.type == key_type
            ]
            if key_copies:
                result_keys.append(key_copies[0])
                for keys, key in zip(input_keys, combination, strict=True):
                    if key:
                        keys.append(key)
    return PartitionKeys(tuple(map(tuple, input_keys)), tuple(result_keys))


def _iter_key_combinations(
    candidates: Sequence[Sequence[Column] | None], key_type: SqlType
) -> Iterator[tuple[Column | None, ...]]:
    """Yield tuples with one of the `candidates` of `key_type` per stream input, and None per table.

    At most `_MAX_COMBINATIONS_PER_TYPE` tuples are yielded.
    """
    choices: list[Sequence[Column | None]] = []
    for columns in candidates:
        choices.append(
            [None] if columns is None else [column for column in columns if column.type == key_type]
        )
    return itertools.islice(itertools.product(*choices), _MAX_COMBINATIONS_PER_TYPE)
